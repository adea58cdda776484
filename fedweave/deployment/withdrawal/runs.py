"""Finds the runs that learnt from a device, and purges each as one change."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fedweave.comparisons.reports.report import PAGE, PLOTS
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


def runs_that_learnt(
    runs: Sequence[RunFolder], client: int, audited: Collection[Path]
) -> dict[RunFolder, str]:
    """Say how each run came by the device's data. `audited` are those that it is known to be in."""
    found = {run: "it took part" for run in runs if run.path in audited or _is_in(run, client)}
    starts = {run: start for run in runs if (start := _start_of(run))}
    for _ in runs:  # as long as a chain of runs can be
        names = {_name_on_devices(run) for run in found} - {None}
        later = [
            run
            for run, start in starts.items()
            if run not in found and (_is_in(start, client) or _name_on_devices(start) in names)
        ]
        if not later:
            break
        found |= dict.fromkeys(later, "it started from a run that learnt from the device")
    return {run: found[run] for run in runs if run in found}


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
    doomed = [run.in_flight, run.checkpoint.with_name("sent")]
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


def _name_on_devices(run: RunFolder) -> str | None:
    return run.name_on_devices.read_text().strip() if run.name_on_devices.exists() else None
