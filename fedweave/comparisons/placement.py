"""Finds the stored run that answers a request, or else names a folder for a new one.

A run is known by its settings and by the digests of its data, weights and code. Its folder's name
only sets it apart from the others.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedweave.comparisons.catalogue import Catalogue, Digests, ListedRun
from fedweave.comparisons.kept_defaults import LENGTH_KEYS, KeptDefaults
from fedweave.comparisons.request import Request
from fedweave.conf.compose import with_out
from fedweave.conf.default_out import numbered
from fedweave.core.settings.run import Settings
from fedweave.datasets.partitions.partition import Partition
from fedweave.engines.launch import check_engine
from fedweave.errors import UsageError
from fedweave.server_app.checks import validate
from fedweave.server_app.dealing import dealing
from fedweave.server_app.plan import Plan, check_data, make_plan
from fedweave.server_app.private_run import check_private_inputs
from fedweave.server_app.uploads import is_masked
from fedweave.store.digests import SUBJECTS, first_change
from fedweave.store.faults import replaced_method
from fedweave.store.run_folder import RunFolder


class Place(NamedTuple):
    settings: Settings  # with their folder
    digests: Digests
    refusal: str = ""  # why the strategy does not take these settings
    beginnings: tuple[Path, ...] = ()  # runs that it may start from a copy of, the longest first
    not_reused: str = ""  # why a stored run with these settings does not serve
    split_of: RunFolder | None = None  # the stored run whose split it takes


class Placer:
    """Places the runs of one command in the folder `out`."""

    def __init__(self, out: Path, others: Sequence[Path] = (), trains_here: bool = True) -> None:
        """Read the stored runs. Those of the comparisons in `others` may be copied."""
        self.catalogue, self._trains_here = Catalogue(out), trains_here
        self._elsewhere: list[ListedRun] = []
        for other in others:
            with suppress(UsageError):  # which its own command reports
                self._elsewhere += Catalogue(other).stored.values() if other != out else []
        self.defaults = KeptDefaults(self.catalogue.stored.values(), self._elsewhere)

    def place(self, request: Request, subfolder: str = "runs", validated_for: str = "") -> Place:
        """Place a request that `defaults` has been applied to.

        `validated_for` names what needs validation data, if anything does.
        """
        _check_is_simulated(request.settings)
        if self._trains_here:  # a login node has no GPU
            check_engine(request.settings)
        plan, partition = _make_plan(request.settings, validated_for)
        plan, digests = self._with_kept_split(plan, plan.digests(partition))
        parent, usable, not_reused = self.catalogue.out / subfolder, [], ""
        for run in self._same_but_for_length(request):
            if not (reason := _reason_not_to_reuse(run, plan, digests)):
                usable.append(run)
            elif run.folder.path.parent == parent:
                not_reused = reason
        same = [run for run in usable if not request.differing(run.values)]
        here = (run.folder.path for run in same if run.folder.path.parent == parent)
        folder = next(here, None) or self._new_folder(request, digests, parent)
        settings = with_out(request.settings, folder)
        self.catalogue.claim(replace(request, settings=settings), digests)
        beginnings = [run for run in same if _would_be_repeated(run, settings)]
        shorter = (run for run in usable if run.settings.rounds < settings.rounds)
        beginnings += sorted(shorter, key=lambda run: -run.settings.rounds)
        paths = tuple(dict.fromkeys(run.folder.path for run in beginnings))
        # What a new run is refused for does not stop one that has begun.
        refusal = ""
        if not (paths or RunFolder(folder).config.exists()):
            check_data(plan)
            refusal = _refusal(plan, partition)
        return Place(settings, digests, refusal, paths, not_reused, plan.split_of)

    def _with_kept_split(self, plan: Plan, digests: Digests) -> tuple[Plan, Digests]:
        """Plan anew with the split of the comparison's stored runs, if they had this data.

        A run that is added must be tested on the same images, however a new split would fall.
        """
        wanted = dealing(plan.settings)
        neighbours = [
            run
            for run in self.catalogue.stored.values()
            if dealing(run.settings) | {"seed": wanted["seed"]} == wanted
            and run.digests.get(SUBJECTS) in (None, digests.get(SUBJECTS))
            and run.folder.partition.exists()
        ]
        same_seed = [run for run in neighbours if run.settings.seed == plan.settings.seed]
        names = ["dataset", "partition.json"] if same_seed else ["dataset"]
        splits = {tuple(map(run.digests.get, names)): run for run in same_seed or neighbours}
        own = tuple(map(digests.get, names))
        for split, run in () if own in splits else splits.items():
            with suppress(UsageError):  # a damaged run is run again
                kept = make_plan(plan.settings, run.folder)
                if kept.metadata.digest == split[0]:
                    found = kept.digests(kept.make_partition())
                    if tuple(map(found.get, names)) == split:
                        return kept, found
        return plan, digests

    def _same_but_for_length(self, request: Request) -> Iterator[ListedRun]:
        """Yield such runs, and first those that name the very same pretrained file."""
        runs = (*self.catalogue.stored.values(), *self.catalogue.claimed.values(), *self._elsewhere)
        of_seed = (run for run in runs if run.settings.seed == request.settings.seed)
        alike = (run for run in of_seed if request.differing(run.values) <= LENGTH_KEYS)
        weights = request.settings.model.pretrained
        yield from sorted(alike, key=lambda run: run.settings.model.pretrained != weights)

    def _new_folder(self, request: Request, digests: Digests, parent: Path) -> Path:
        content = json.dumps([request.values, digests], sort_keys=True).encode()
        strategy = re.sub(r"[^\w-]", "_", request.settings.strategy.name)
        fold = "" if request.settings.fold is None else f"-fold{request.settings.fold}"
        digest = hashlib.sha256(content).hexdigest()[:10]
        name = f"{strategy}-seed{request.settings.seed}{fold}-{digest}"
        return next(each for each in numbered(parent / name) if not RunFolder(each).config.exists())


def _check_is_simulated(settings: Settings) -> None:
    if settings.connection:
        raise UsageError(
            "A comparison is simulated. On devices, use `fedweave run --multirun` and then "
            "`fedweave report`."
        )


def _make_plan(settings: Settings, validated_for: str) -> tuple[Plan, Partition]:
    plan = make_plan(settings)
    partition = plan.make_partition()
    if validated_for and not any(map(len, partition.validation)):
        raise UsageError(
            f"{validated_for} needs validation data. "
            "Set validation=0.1, or list some in the partition file."
        )
    return plan, partition


def _refusal(plan: Plan, partition: Partition) -> str:
    try:
        validate(plan)
        is_masked(plan.settings, plan.strategy)
        check_private_inputs(plan.settings, plan.data, partition)
    except UsageError as refusal:
        return str(refusal)
    return ""


def _reason_not_to_reuse(run: ListedRun, plan: Plan, digests: Digests) -> str:
    if run.was_altered:
        return "`fedweave resume` has changed the stored run's settings"
    try:
        if faults := run.folder.known_faults(plan.data):
            return "; ".join(faults)
    except UsageError as damage:
        return str(damage).rstrip(".")
    if replaced := replaced_method(run.folder.path):
        return f"the stored run {replaced}"
    if "dataset" not in run.digests:
        return "the stored run has no checkpoint, which would tell what data it had"
    changed = first_change(run.digests, digests)
    return f"{changed} has changed" if changed else ""


def _would_be_repeated(run: ListedRun, settings: Settings) -> bool:
    """Tell whether another comparison has finished this run, in the way that is asked for."""

    def way(each: Settings) -> tuple[object, ...]:
        return each.engine.name, each.device, each.cuda, each.wandb.mode

    with suppress(UsageError):  # a damaged one is no loss
        return way(run.settings) == way(settings) and run.folder.is_finished()
    return False
