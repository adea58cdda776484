"""Finds the stored runs whose results are known to be wrong, through faults of earlier releases.

A folder cannot say whether its data was misread, so it is held against the data as read today.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedweave.store.format_1 import logged_rounds, read_config
from fedweave.store.format_2 import HALVES

Numbers = NDArray[np.int64]

OTHER_READING = (
    "fedweave 0.1 misread its data, unless the files have changed since: 0.1 took masks for "
    "images, passed over splits and missing values, and read some 16-bit pixels too dark"
)
LATER_CORRECTIONS = (
    "If its files have not changed, fedweave 0.1 or 0.2 misread them: they took names that differ "
    "only in separators for different classes or sites, and passed over a TIFF's tags for white, "
    "for signed bytes and for a quarter turn."
)
OWN_SOURCES = ("folder", "hub", "npz", "leaf")


class SplitAsRead(Protocol):
    @property
    def sites(self) -> Numbers | None: ...
    @property
    def held_out(self) -> NDArray[np.bool_] | None: ...


class DataAsRead(Protocol):
    @property
    def digest(self) -> str: ...
    @property
    def train(self) -> SplitAsRead: ...
    @property
    def test(self) -> SplitAsRead: ...


def scoring_faults(run: Path) -> list[str]:
    """Return what is wrong with the run's logged scores."""
    client = read_config(run).get("strategy", {}).get("client")
    rounds = logged_rounds(run) if client == "fedweave.strategies.dbe.DBEClient" else ()
    # Only 0.1 logged no loss, so this holds for its rounds even after a resume.
    if any("trained_accuracy" in line and "loss" not in line for line in rounds):
        return ["fedweave 0.1 scored DBE without its bias under eval.after_training"]
    return []


def replaced_method(run: Path) -> str | None:
    """Say so if the run's result is right, but of a method that its name no longer stands for."""
    is_ours = read_config(run).get("strategy", {}).get("server") == HALVES["server"]
    if is_ours and any("clusters" in line for line in logged_rounds(run)):
        return "trained with hard groups, and fedapa_prior now learns weights"
    return None


def may_be_misread(run: Path) -> bool:
    """Tell whether the run's own data was read as 0.1 read it. 0.2 did so under reading=1."""
    config = read_config(run)
    dataset = config.get("dataset", {})
    is_first_reading = "format" not in config and dataset.get("reading", 1) == 1
    return is_first_reading and dataset.get("name") in OWN_SOURCES


def why_data_may_differ(run: Path) -> str | None:
    """Return why the run's data may have another digest today, though no file has changed."""
    config = read_config(run)
    is_affected = "format" not in config and config.get("dataset", {}).get("name") in OWN_SOURCES
    return LATER_CORRECTIONS if is_affected else None


def misreading(run: Path, digest: str | None, data: DataAsRead) -> str | None:
    """Return what is wrong with a run that `may_be_misread`, given its data's digest if known."""
    config = read_config(run)
    if digest not in (None, data.digest):
        # The other sources are read as they always were, so their files have changed.
        return OTHER_READING if config["dataset"]["name"] in ("folder", "hub") else None
    with suppress(OSError, ValueError, LookupError, TypeError):  # its reader reports the damage
        rows = json.loads((run / "partition.json").read_bytes())
        if count := _count_scored_elsewhere(config["partition"], rows, data):
            return f"fedweave 0.1 scored its clients on {count} images of other clients' sites"
    return None


def _count_scored_elsewhere(
    scheme: dict[str, Any], rows: dict[str, list[list[int]]], data: DataAsRead
) -> int:
    """0.1 shared out these images by class, even where the clients held sites."""
    if data.train.sites is None or scheme["name"] not in ("file", "flwr_datasets"):
        return 0
    held = [set(data.train.sites[own].tolist()) for own in rows["train"]]
    trained = set().union(*held)
    holds_whole_sites = sum(map(len, held)) == len(trained)
    usual = "client" if "NaturalId" in scheme.get("partitioner", "") else "label"
    goes_by_site = (scheme.get("args") or {}).get("partition_by", usual) == "client"
    if not (holds_whole_sites or goes_by_site):
        return 0

    def count(sites: Numbers | None, scored: Sequence[list[int]]) -> int:
        if sites is None:
            return 0
        pairs = zip(held, scored, strict=True)
        return sum(int(np.isin(sites[each], list(trained - own)).sum()) for own, each in pairs)

    # Validation images that a client draws from its own are never another's.
    given_validation = None if data.train.held_out is None else data.train.sites
    return count(data.test.sites, rows["test"]) + count(given_validation, rows["validation"])
