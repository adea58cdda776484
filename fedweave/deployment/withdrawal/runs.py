"""Finds the runs that a device was in or that go back to one, and purges each as one change."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fedweave.comparisons.reports.report import PAGE, PLOTS
from fedweave.deployment.withdrawal.influence import went_without
from fedweave.deployment.withdrawal.records import purge_records
from fedweave.deployment.withdrawal.states import purge_states
from fedweave.errors import DamagedFileError, UsageError
from fedweave.models.earlier_run import EarlierRun
from fedweave.models.start import keep_init
from fedweave.store.participants import participants
from fedweave.store.run_folder import RunFolder
from fedweave.store.staging import staging
from fedweave.store.tensor_files import load_bundle, load_metadata, save_bundle

REPORT = (PLOTS, "sites.csv", "results.csv", "results.md", "results.tex", PAGE)


def runs_concerned(
    runs: Sequence[RunFolder], client: int, audited: Collection[Path]
) -> dict[RunFolder, str | None]:
    """Say how each run to purge may have learnt from the device, or None if it surely did not.

    `audited` are those that the device is known to be in.
    """
    named = {name: run for run in runs if (name := run.read_name_on_devices())}

    def lineage(run: RunFolder) -> list[RunFolder]:
        """List the run and those that it goes back to, each in its own folder if that is here."""
        found = [run]
        while start := _start_of(found[-1]):
            start = named.get(start.read_name_on_devices() or "", start)
            if start.path in [each.path for each in found]:  # a later run took its folder
                break
            found.append(start)
        return found

    def has_it(run: RunFolder) -> bool:
        return run.path in audited or _is_in(run, client)

    def how(run: RunFolder) -> str | None:
        line = lineage(run)
        if has_it(run) and not went_without(run, client):
            return "it took part"
        if any(has_it(each) and not went_without(each, client) for each in line[1:]):
            return "it started from a run that may have learnt from the device"
        # A copy or a path may no longer show what it once did, and a file of weights never does.
        first = line[-1].read_settings()
        if first.init or first.model.pretrained or not set(line) <= set(runs):
            return "it started from weights whose history is not known here"
        return None

    def is_concerned(run: RunFolder) -> bool:
        start = _start_of(run)
        return any(map(has_it, lineage(run))) or bool(start and _is_in(start, client))

    return {run: how(run) for run in runs if is_concerned(run)}


def detach(run: RunFolder) -> None:
    """Give a run its own copy of the one that it started from, which is about to change."""
    with suppress(UsageError, DamagedFileError):
        keep_init(run.read_settings())


def purge_run(run: RunFolder, client: int) -> list[str]:
    """Delete what is the client's alone, and say what may be left. The caller holds the lock."""
    run.remove_partial_files()
    if run.read_settings().dataset.is_on_devices:
        _delete_dispensable(run)
    left: list[str] = []
    with staging(run.path, list(_files_of(run))) as staged:
        into = RunFolder(staged)
        for old, new in ((RunFolder(run.init), RunFolder(into.init)), (run, into)):
            if old.config.exists() and old.read_settings().dataset.is_on_devices:
                purge_records(old, new, client)
                try:
                    left += purge_states(old, new, client)
                except Exception as error:  # a user's network or strategy may raise anything
                    left.append(f"The states in {old.checkpoint.parent} are not purged: {error}")
            if old.checkpoint.exists():
                with suppress(DamagedFileError):  # which is said above
                    _reseal(old, new)
    return left


def _delete_dispensable(run: RunFolder) -> None:
    """Delete the files about single devices that a resume or a report makes again."""
    doomed = [run.in_flight, run.sent_models]
    if (run.path / PAGE).exists():
        doomed += [run.path / name for name in REPORT]
    for path in filter(Path.exists, doomed):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _reseal(old: RunFolder, new: RunFolder) -> None:
    """Bring the checksums that a resume checks up to date, but not those that were wrong."""
    was = load_metadata(old.checkpoint)
    state, noted = load_bundle(new.checkpoint, lazily=True)
    is_whole = was["metrics"] == old.metrics_checksum(was["round"])
    noted["metrics"] = new.metrics_checksum(was["round"]) if is_whole else was["metrics"]
    renewed = dict(zip(_digests_of_init(old), _digests_of_init(new), strict=True))
    for key, digest in noted["identity"].items():
        if isinstance(digest, str):
            noted["identity"][key] = renewed.get(digest, digest)
    save_bundle(new.checkpoint, state, noted)
    if renewed and old.digests.exists():
        new.write_digests(
            {key: renewed.get(each, each) for key, each in old.read_digests().items()}
        )


def _digests_of_init(run: RunFolder) -> list[str]:
    if not run.init.is_dir():
        return []
    earlier = EarlierRun.open(str(run.init), run.read_settings().init_round)
    return [str(earlier.folder.metrics_checksum()), earlier.digest()]


def _files_of(run: RunFolder) -> Iterator[Path]:
    """Yield the files that a purge reads or replaces."""
    yield from filter(Path.exists, (run.config, run.summary, run.metrics, run.holdings, run.mixing))
    yield from filter(Path.exists, (run.checkpoint, run.name_on_devices))
    yield from filter(Path.is_file, run.init.rglob("*"))


def _is_in(run: RunFolder, client: int) -> bool:
    return run.read_settings().dataset.is_on_devices and client in participants(run)


def _start_of(run: RunFolder) -> RunFolder | None:
    if not (init := run.read_settings().init):
        return None
    start = RunFolder(run.init if run.init.is_dir() else init)
    return start if start.config.exists() else None
