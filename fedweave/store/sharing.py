"""Lets runs that store the same large file share it on disk, through hard links.

The cache holds only a symbolic link to one run's file. So each run's folder is whole without the
cache, and the file is gone with the last run that has it.
"""

import filecmp
import os
import stat
from contextlib import suppress
from pathlib import Path

from fedweave.core.files import cache_root, checksum_of, make_private, replacing

READ_RIGHTS = stat.S_IRUSR | stat.S_IRGRP | stat.S_IROTH


def share_with_other_runs(file: Path) -> None:
    """Make `file` a link to another run's equal file, or else offer it to later runs.

    Where that cannot be done, the file stays as it is.
    """
    with suppress(OSError):
        make_private(index := cache_root() / "weights")
        for link in index.iterdir():
            if not link.exists():  # its run has been moved or deleted
                link.unlink(missing_ok=True)
        link = index / "-".join(map(str, (checksum_of(file), *_access(file))))
        with suppress(FileExistsError):
            link.symlink_to(file.absolute())
        with suppress(OSError):
            _link_if_equal(file, link.resolve())
        # The newest run is the likeliest to be there still, and its file is known to be sound.
        with replacing(link, durable=False) as scratch:
            scratch.symlink_to(file.absolute())


def _link_if_equal(file: Path, other: Path) -> None:
    if file.samefile(other):
        return
    with replacing(file) as scratch:
        os.link(other, scratch)
        if _access(scratch) != _access(file) or not filecmp.cmp(file, scratch, shallow=False):
            raise OSError(f"{other} has changed")
        # A write through one link would reach them all.
        scratch.chmod(scratch.stat().st_mode & READ_RIGHTS)


def _access(file: Path) -> tuple[int, ...]:
    """Return what all links to a file have in common: its disk, its owners and its readers."""
    status = file.stat()
    return status.st_dev, status.st_uid, status.st_gid, status.st_mode & READ_RIGHTS
