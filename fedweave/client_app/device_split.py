"""Splits a device's examples for a run, and keeps them there as its owner adds more."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedweave.core.seeding import derive_seed
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.cache import CachedSet
from fedweave.datasets.device_data import check_joining
from fedweave.datasets.history import Listed
from fedweave.datasets.holdout import hold_out, own_validation
from fedweave.datasets.identities import identities_of
from fedweave.errors import DamagedFileError
from fedweave.federation.requests import Assignment
from fedweave.store import position_splits
from fedweave.store.splits import SPLIT_FILE, StoredSplit, Use


def split_for_run(
    data: CachedSet, own: DatasetSettings, runs: Path, assignment: Assignment, client: int
) -> CachedSet:
    """Return the data within its limits, with its validation rows held out, and store the split."""
    listed, folder = Listed(data), runs / assignment.run

    def split_of(name: str, stored: StoredSplit | None) -> StoredSplit | None:
        if not stored and position_splits.stored_no_split(name):
            return _work_out(listed, own, runs / name, assignment, client)
        return stored

    stored, init, earlier = StoredSplit.load(folder), assignment.init, None
    if not (known := split_of(assignment.run, stored)):
        check_joining(data, own, assignment.dataset)
    if known:
        data = listed.as_stored(known, own.test_share)
    elif init and (earlier := split_of(init, StoredSplit.load(runs / init))):
        data = listed.following(earlier, own.test_share)
    elif last := _last_split(runs):  # so that none of the device's models learns a test image
        data = listed.with_tests_of(last, own.test_share)
    listed, train = Listed(data), replace(data.train, held_out=own_validation(data.train))
    train, positions = train.first(own.train_limit), listed.train[: own.train_limit]
    if known and known.listing == listed.digest and np.array_equal(known.train, listed.train):
        held = np.isin(positions, known.validation)
    elif train.held_out is not None:
        held = train.held_out
    else:
        identities, here = identities_of(train), np.full(len(train), client)
        salt = derive_seed(assignment.seed, "validation")
        held = hold_out(identities, train.labels, here, assignment.validation, Use.VALIDATED, salt)
    used = {Use.VALIDATED: positions[held], Use.TRAINED: positions[~held]}
    split = listed.record(listed.train, listed.test, used, known or earlier)
    if not split.equals(stored):
        split.save(folder)
    return replace(data, train=replace(train, held_out=held), test=data.test.first(own.test_limit))


def _last_split(runs: Path) -> StoredSplit | None:
    files = runs.glob(f"[0-9]*/{SPLIT_FILE}")
    if file := max(files, key=lambda each: each.stat().st_mtime_ns, default=None):
        with suppress(DamagedFileError):  # this run does not rest on it
            return StoredSplit.load(file.parent)
    return None


def _work_out(
    listed: Listed, own: DatasetSettings, run: Path, assignment: Assignment, client: int
) -> StoredSplit:
    """Return the split of a run that stored none. No digest of its data is there to confirm it."""
    had = position_splits.older(len(listed.labels), listed.files, run)
    train, test = listed.split_by_position(had, own.test_share)
    rows, given = train[: own.train_limit], listed.data.train.held_out
    if given is None:
        share, seed = assignment.validation, assignment.seed
        held = position_splits.held_out_on_device(len(rows), share, seed, client)
    else:
        held = np.isin(rows, listed.train[given])
    return listed.record(train, test, {Use.VALIDATED: rows[held], Use.TRAINED: rows[~held]})
