"""Chooses the old runs of a device or a server that nothing needs, and frees them.

Only tensor files go. What says who trained on what, and what privacy it cost, is small and stays.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fedweave.core.files import write_text
from fedweave.errors import UsageError
from fedweave.store import position_splits
from fedweave.store.fleet_records import FleetRecords
from fedweave.store.locations import input_paths
from fedweave.store.outcomes import OUTCOMES_FILE, Outcomes
from fedweave.store.run_folder import RunFolder
from fedweave.store.service import Service

PRUNED_FILE = "pruned"

IN_SERVICE, FOR_ROLLBACK = "in service", "for a rollback"
UNFINISHED, NEWEST, ASKED = "unfinished", "the last to end", "--keep names it"


@dataclass
class Pruning:
    """Lists the runs that stay, each with its reason, and the files that go with each other one."""

    kept: dict[Path, str] = field(default_factory=dict)
    freed: dict[Path, list[Path]] = field(default_factory=dict)

    def keep(self, runs: Iterable[Path], reason: str) -> None:
        for run in runs:
            self.kept.setdefault(run, reason)

    def free_others(self, runs: Iterable[Path]) -> None:
        others = {run: _tensor_files(run) for run in runs if run not in self.kept}
        self.freed |= {run: files for run, files in others.items() if files}

    @property
    def files(self) -> list[Path]:
        return [file for files in self.freed.values() for file in files]

    def gain(self) -> int:
        """Count the bytes that come free. A file with a link elsewhere takes its room still."""
        return sum(file.lstat().st_size for file in _last_links(self.files).values())


class DevicePruner:
    def __init__(self, folder: Path, keep: Collection[str], abandon: Collection[str]) -> None:
        self._service, self._weights = Service(folder / "runs"), folder / "weights"
        self._keep, self._abandon = (set(map(self._service.find, each)) for each in (keep, abandon))

    def plan(self) -> Pruning:
        service, plan = self._service, Pruning()
        notes = {name: service.note(name) for name in service.names()}

        def keep(names: Iterable[str | None], reason: str) -> None:
            plan.keep((service.runs / name for name in names if name in notes), reason)

        def is_unfinished(name: str) -> bool:
            if notes[name].settings:
                return notes[name].is_under_way
            return not service.model(name) and bool(_tensor_files(service.runs / name))

        def end_of(name: str) -> tuple[str, str]:
            return (decision.time if (decision := notes[name].decision) else ""), name

        unfinished = list(filter(is_unfinished, notes))
        _check_unfinished(self._abandon, unfinished)
        keep([service.in_service()], IN_SERVICE)
        keep([service.previous()], FOR_ROLLBACK)
        keep([service.rolled_back_from()], "to undo the rollback")
        keep((name for name in unfinished if name not in self._abandon), UNFINISHED)
        ended = [name for name in notes if name not in unfinished and service.model(name)]
        keep(sorted(ended, key=end_of)[-1:], NEWEST)
        keep(self._keep, ASKED)
        for name in [run.name for run in plan.kept]:
            keep([notes[name].init], f"{name} starts from it")
            if name in unfinished and not notes[name].settings:  # so its init is not known
                keep((each for each in notes if each < name), f"{name} may start from it")
        plan.free_others(service.runs / name for name in notes)
        # A run that uses a stored backbone has a link to it.
        stored = list(self._weights.glob("*.safetensors"))
        unused = _last_links([*plan.files, *stored])
        plan.freed |= {file: [file] for file in stored if file.lstat().st_ino in unused}
        return plan

    def free(self, agreed: Pruning) -> None:
        """Delete what was agreed, except what has come to be needed since."""
        with self._service.locked():
            for run, files in self.plan().freed.items():
                if run in agreed.freed:
                    position_splits.keep_time(run)
                    _delete(files)
            for name in self._abandon:
                self._service.update_note(name, is_under_way=False)


class ServerPruner:
    def __init__(
        self, records: FleetRecords, keep: Collection[str], abandon: Collection[str]
    ) -> None:
        self._records = records
        self._keep, self._abandon = (set(map(self._find, each)) for each in (keep, abandon))

    def plan(self) -> Pruning:
        plan, runs = Pruning(), [run for run in self._runs() if not is_pruned(run)]
        unfinished = [run.path for run in runs if not run.is_finished()]
        _check_unfinished(self._abandon, unfinished)
        plan.keep((path.resolve() for path in self._records.running()), "under way")
        plan.keep((path for path in unfinished if path not in self._abandon), UNFINISHED)
        outcomes = {run.path: Outcomes.read(run.path / OUTCOMES_FILE) for run in runs}
        began = {run.path: run.read_name_on_devices() or "" for run in runs}
        ended = sorted(began.keys() - unfinished, key=lambda run: (outcomes[run].time, began[run]))
        served = defaultdict(list)
        for run in ended:
            for client in self._records.clients():
                # A run without outcomes is from a time when every run went into service.
                outcome = outcomes[run].devices.get(str(client))
                if outcome in ("promoted", "private") or not outcomes[run].round:
                    served[client].append(run)
        plan.keep((each[-1] for each in served.values()), IN_SERVICE)
        plan.keep((run for each in served.values() for run in each[-2:]), FOR_ROLLBACK)
        plan.keep(ended[-1:], NEWEST)
        plan.keep(self._keep, ASKED)
        for kept in [each for each in runs if each.path in plan.kept]:
            needed = [run for file in _inputs(kept) for run in began if file.is_relative_to(run)]
            plan.keep(needed, f"{kept.path.name} starts from it")
        plan.free_others(run.path for run in self._runs())
        return plan

    def free(self, agreed: Pruning) -> None:
        """Delete what was agreed, except what has come to be needed since."""
        for run in agreed.freed:
            with RunFolder(run).locked():
                if files := self.plan().freed.get(run):
                    self._abandon.discard(run)
                    _prune(run, files, "`fedweave deploy prune`")

    def _runs(self) -> list[RunFolder]:
        """List the server's runs. A folder that now holds something else is not among them."""
        runs = map(RunFolder, dict.fromkeys(path.resolve() for path in self._records.runs()))
        return [r for r in runs if r.config.exists() and r.read_settings().dataset.is_on_devices]

    def _find(self, typed: str) -> Path:
        if (path := RunFolder(typed).path.resolve()) not in [run.path for run in self._runs()]:
            raise UsageError(f"{typed} is not the folder of one of this kit's runs.")
        return path


def is_pruned(run: RunFolder) -> bool:
    return (run.path / PRUNED_FILE).exists()


def check_not_pruned(run: RunFolder) -> None:
    if is_pruned(run):
        cause = (run.path / PRUNED_FILE).read_text("utf-8", "replace").strip()
        raise UsageError(f"{cause} has deleted the models and state of {run.path}.")


def keep_only_metrics(run: RunFolder) -> None:
    """Delete the tensors of a finished simulation. A report needs none of them."""
    with run.locked():
        _prune(run.path, _tensor_files(run.path), "keep=metrics")


def _prune(run: Path, files: Iterable[Path], cause: str) -> None:
    write_text(run / PRUNED_FILE, f"{cause}\n")
    _delete(files)


def _check_unfinished(abandoned: Iterable[object], unfinished: Collection[object]) -> None:
    for run in abandoned:
        if run not in unfinished:
            raise UsageError(f"--abandon is for an unfinished run, and {run} is none.")


def _inputs(run: RunFolder) -> Iterator[Path]:
    """Yield what a resume reads elsewhere, since the run has no copy of it."""
    settings = run.read_settings()
    named = {
        "init": not run.init.is_dir() and settings.init,
        "model.pretrained": not run.starting_weights.exists() and settings.model.pretrained,
    }
    return (path.resolve() for path in input_paths(named).values())


def _tensor_files(run: Path) -> list[Path]:
    """List a run's own tensors, and none that its user may have put beside them."""
    places = ("pretrained", "models/**/*", "checkpoint/**/*")
    return sorted(file for place in places for file in run.glob(f"{place}.safetensors"))


def _last_links(files: list[Path]) -> dict[int, Path]:
    """Return, by its inode, each file that has no link but these."""
    status = {file: file.lstat() for file in files}
    links = Counter(each.st_ino for each in status.values())
    return {s.st_ino: file for file, s in status.items() if links[s.st_ino] >= s.st_nlink}


def _delete(files: Iterable[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
