"""The store of features: among several processes, and when its files fail."""

import hashlib
import os
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from fedweave.client_app.features import cache as module
from fedweave.client_app.features.cache import find_or_compute

FOLDER, DATABASE = Path("features"), Path("features/features.sqlite")
KEYS = [hashlib.sha256(bytes([number])).digest() for number in range(200)]
# Stops within its first batch until it is sent a line.
OTHER_PROCESS = """
import hashlib, pathlib, sys
from fedweave.client_app.features.cache import find_or_compute
def compute(keys):
    print(len(keys), flush=True)
    sys.stdin.readline()
    return [key * 64 for key in keys]
keys = [hashlib.sha256(bytes([number])).digest() for number in range(8)]
find_or_compute(pathlib.Path("features"), keys, compute, 8)
"""


def missed(keys=KEYS, after_batch=lambda done: None):
    """Ask for the keys, check the answers, and return the keys that had to be computed."""
    done = []

    def compute(batch):
        assert 0 < len(batch) <= 8
        done.extend(batch)
        after_batch(done)
        return [key * 64 for key in batch]

    assert find_or_compute(FOLDER, keys, compute, 8) == {key: key * 64 for key in keys}
    return done


@contextmanager
def another_at_the_first_eight():
    command = [sys.executable, "-c", OTHER_PROCESS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"8\n"
        yield other


def test_only_what_is_missing_is_computed():
    assert missed(KEYS[:50]) == KEYS[:50]
    assert missed(KEYS[30:90]) == KEYS[50:90]
    assert missed(KEYS[:90]) == []


def test_two_processes_share_the_work(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 60)
    with another_at_the_first_eight() as other:
        assert missed(KEYS[:24], lambda done: len(done) == 16 and other.stdin.close()) == KEYS[8:24]


def test_the_work_of_a_killed_process_is_taken_over(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 60)
    with another_at_the_first_eight() as other:
        done = missed(KEYS[:16], lambda _: other.kill())
    assert (done[:8], sorted(done[8:])) == (KEYS[8:16], sorted(KEYS[:8]))


def test_a_process_that_hangs_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.05)
    with another_at_the_first_eight():
        assert missed(KEYS[:16]) == KEYS[8:16] + KEYS[:8]


def test_a_changed_byte_costs_only_its_own_image():
    missed()
    content = bytearray(DATABASE.read_bytes())
    content[content.index(KEYS[77] * 64) + 1000] ^= 1
    DATABASE.write_bytes(content)
    assert missed() == [KEYS[77]]
    assert missed() == []


@pytest.mark.parametrize("kept", [0, 50, 40_000, 200_000])
def test_a_file_that_is_cut_short_is_made_again(kept):
    missed()
    os.truncate(DATABASE, kept)
    assert missed()
    missed()
    assert missed() == []


def test_no_damage_gives_a_wrong_answer():
    missed(keys := KEYS[:24])
    sound, random = DATABASE.read_bytes(), np.random.default_rng(0)
    # What SQLite trusts is at either end of a page.
    edges = [
        (page + at) % len(sound) for page in range(0, len(sound), 2**15) for at in range(-150, 110)
    ]
    noticed = 0
    for _ in range(150):
        content = np.frombuffer(sound, np.uint8).copy()
        content[random.choice(edges, 4)] = random.integers(256, size=4)
        DATABASE.write_bytes(content)
        noticed += bool(missed(keys))
    assert noticed > 50


def test_a_full_disk_leaves_what_is_there_in_use(monkeypatch):
    missed(KEYS[:50])
    monkeypatch.setattr(module, "SETUP", module.SETUP + "PRAGMA max_page_count = 1;")
    assert missed() == KEYS[50:]
    assert set(KEYS[100:]) <= set(missed()) <= set(KEYS[50:])


def test_a_read_only_cache_is_still_read(monkeypatch):
    missed(KEYS[:50])
    monkeypatch.setattr(module, "SETUP", "PRAGMA query_only = ON;" + module.SETUP)  # even for root
    (FOLDER / "claims").unlink()
    (FOLDER / "claims").mkdir()
    assert missed() == missed() == KEYS[50:]


def test_a_cache_that_is_locked_or_cannot_be_made_is_done_without(monkeypatch):
    FOLDER.touch()
    assert missed() == missed() == KEYS
    FOLDER.unlink()
    missed()
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.01)
    with closing(sqlite3.connect(DATABASE)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert missed() == KEYS
    assert missed() == []


def test_the_oldest_features_make_room(monkeypatch):
    monkeypatch.setattr(module, "MOST_BYTES", 2**18)
    missed()
    assert DATABASE.stat().st_size <= 2**18 + 2**16 < len(KEYS) * 2048
    assert missed(KEYS[-40:]) == []
    assert missed(KEYS[:40]) == KEYS[:40]


def test_the_files_are_for_their_user_alone(monkeypatch):
    FOLDER.mkdir(mode=0o755)
    missed()
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (FOLDER, *FOLDER.iterdir())}
    assert modes == {"features": 0o700, "features.sqlite": 0o600, "claims": 0o600}
    monkeypatch.setattr(os, "geteuid", lambda: FOLDER.stat().st_uid + 1)
    assert missed() == KEYS
