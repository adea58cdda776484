"""Keeps features on disk under the digests of what they came from, for all processes of a user.

The cache only saves time. If it is damaged, full, busy or read-only, features are computed.
"""

import fcntl
import os
import sqlite3
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from fedweave.core.files import close_to_others

MOST_BYTES = 2**31  # about 900,000 images of ResNet18
PATIENCE_SECONDS = 5  # with another process, which may have been suspended
POLL_SECONDS = 0.01
DROPPED_AT_A_TIME = 16
CHECKSUM_BYTES = 4

SETUP = """
PRAGMA page_size = 32768;  -- a smaller page would be half empty
PRAGMA synchronous = OFF;  -- the checksums find what a power cut has spoilt
CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, value BLOB);
"""
USED_BYTES = """SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
DROP_OLDEST = """DELETE FROM features
WHERE rowid IN (SELECT rowid FROM features ORDER BY rowid LIMIT ?)"""
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)

Compute = Callable[[list[bytes]], list[bytes]]
"""Gives the features for some keys."""


def find_or_compute(
    folder: Path | None, keys: Iterable[bytes], compute: Compute, batch: int
) -> dict[bytes, bytes]:
    """Return each key's features, and compute up to `batch` at a time of those that none has.

    Processes that want the same features share the work. Without a `folder`, nothing is kept.
    """
    found: dict[bytes, bytes] = {}
    wanted, waited = deque(keys), 0.0
    with ExitStack() as stack:
        folder = _private(folder)
        table, claims = _Table(folder, stack), _Claims(folder, stack)
        while wanted:
            ours: list[bytes] = []
            theirs: list[bytes] = []
            while wanted and len(ours) < batch:
                features = table.read(key := wanted.popleft())
                if not (features or claims.take(key) or waited > PATIENCE_SECONDS):
                    theirs.append(key)
                elif features := features or table.read(key):  # another may just have finished
                    found[key] = features
                else:
                    ours.append(key)
            wanted += theirs
            if ours:
                found |= (computed := dict(zip(ours, compute(ours), strict=True)))
                table.write(computed)
                claims.release()
            elif theirs:
                time.sleep(POLL_SECONDS)
                waited += POLL_SECONDS
    return found


def _private(folder: Path | None) -> Path | None:
    """Make the folder, and return it if it is this user's alone. Features reveal images."""
    with suppress(OSError):
        if folder:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if folder.stat().st_uid == os.geteuid() and close_to_others(folder):
                return folder
    return None


class _Table:
    """Reads and writes the database, and leaves off whichever of the two fails."""

    def __init__(self, folder: Path | None, stack: ExitStack) -> None:
        self._reader: sqlite3.Connection | None = None
        self._writer: sqlite3.Connection | None = None
        if not folder:
            return
        self._file = folder / "features.sqlite"
        with self._forgiving():
            if not self._file.exists():
                self._file.touch(mode=0o600)
            database = stack.enter_context(closing(sqlite3.connect(self._file, PATIENCE_SECONDS)))
            database.executescript(SETUP)
            self._reader = self._writer = database

    def read(self, key: bytes) -> bytes | None:
        if not self._reader:
            return None
        with self._forgiving():
            query = "SELECT CAST(value AS BLOB) FROM features WHERE key = ? AND value NOTNULL"
            for (value,) in self._reader.execute(query, [key]).fetchall():
                if value == _sealed(key, features := bytes(value[CHECKSUM_BYTES:])):
                    return features
            return None
        self._reader = self._writer = None
        return None

    def write(self, computed: dict[bytes, bytes]) -> None:
        if not (database := self._writer):
            return
        rows = [(key, _sealed(key, features)) for key, features in computed.items()]
        with self._forgiving(), database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)
            while database.execute(USED_BYTES).fetchone()[0] > MOST_BYTES:
                if not database.execute(DROP_OLDEST, [DROPPED_AT_A_TIME]).rowcount:
                    raise sqlite3.DatabaseError("it is full, and yet has no rows")
            database.commit()
            return
        self._writer = None

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        """Swallow a failure. A damaged file is deleted, so that the next caller starts anew."""
        try:
            yield
        except (OSError, MemoryError):  # a damaged length can ask for any amount
            pass
        except (sqlite3.Error, UnicodeError) as error:  # its message may quote the damage
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in DAMAGE:
                with suppress(OSError):
                    self._file.unlink()


def _sealed(key: bytes, features: bytes) -> bytes:
    return zlib.crc32(key + features).to_bytes(CHECKSUM_BYTES) + features


class _Claims:
    """Tells other processes which keys this one is computing.

    A claim is a lock on one byte of an empty file, so the system frees those of a killed process.
    """

    def __init__(self, folder: Path | None, stack: ExitStack) -> None:
        self._file: int | None = None
        with suppress(OSError):
            if folder:
                self._file = os.open(folder / "claims", os.O_RDWR | os.O_CREAT, 0o600)
                stack.callback(os.close, self._file)

    def take(self, key: bytes) -> bool:
        """Claim a key, and tell whether it is ours. Where locks do not work, every key is."""
        if self._file is not None:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int.from_bytes(key[:7]))
            except OSError as error:
                return not isinstance(error, BlockingIOError | PermissionError)
        return True

    def release(self) -> None:
        if self._file is not None:
            with suppress(OSError):
                fcntl.lockf(self._file, fcntl.LOCK_UN)
