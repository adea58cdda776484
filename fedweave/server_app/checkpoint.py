"""Commits a round by replacing the server's checkpoint, and checks that a run can go on from it."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fedweave.core.files import checksum_of_json, make_durable
from fedweave.core.settings.run import deciding
from fedweave.errors import DamagedFileError, UsageError
from fedweave.federation.pacing.in_flight import InFlight, Update, files_of, versions_of
from fedweave.federation.state import RunState
from fedweave.server_app.plan import Plan
from fedweave.server_app.private_run import why_not_resumable
from fedweave.store.digests import first_change
from fedweave.store.faults import why_data_may_differ
from fedweave.store.formats import SETTINGS
from fedweave.store.locations import without_paths
from fedweave.store.run_folder import RoundRecord, RunFolder
from fedweave.store.tensor_files import is_intact, load_bundle, load_metadata, save_bundle
from fedweave.store.versioning import VERSION_KEY, nested

# A checkpoint waits until this many times its own cost has passed, or the longest gap.
PATIENCE = 50
LONGEST_GAP_SECONDS = 300

# The paths among these may change, since the digests cover what they name.
MAY_CHANGE = (
    *("rounds", "deadline", "quorum", "eval.patience"),
    *("partition.path", "model.pretrained", "init"),
)
STARTS = ("init", "model.pretrained")
NOT_AS_STARTED = "{} is not what the run started with. Put it back{}, or start anew."


class Checkpoints:
    """Commits rounds by the clock: a large state, or short rounds, would spend the run on it."""

    def __init__(self, plan: Plan, run: RunState, in_flight: InFlight) -> None:
        self._folder, self._strategy, self._transport = plan.folder, plan.strategy, plan.transport
        self._plan, self._run, self._in_flight = plan, run, in_flight
        self._identity = run_identity(plan)
        # A round that is played again costs a private run its budget.
        is_private = plan.settings.privacy.is_on
        self._every_round = is_private or not plan.transport.rounds_are_cheap
        self._due = -math.inf
        self._committed = 0
        self._logged: int | None = None  # the round that both the state and the log are at

    def restore(self) -> int:
        """Bring the state and the metrics to the last committed round, and return that."""
        folder, strategy, run = self._folder, self._strategy, self._run
        metadata: dict[str, Any] = {}
        if folder.checkpoint.exists():
            strategy.state = {}  # or both would be in memory
            strategy.state, metadata = load_bundle(folder.checkpoint, lazily=True)
            self._committed = strategy.server_round = metadata["round"]
            run.versions, run.committed_versions = metadata["versions"], list(metadata["versions"])
            if run.downlink:
                run.downlink.restore(metadata["downlink"])
                run.change_sizes.note(self._committed, metadata["change_sizes"])
        self._in_flight.restore(metadata)
        folder.cut_metrics(self._committed)
        self._metrics_checksum = folder.metrics_checksum(self._committed)
        folder.remove_partial_files()
        return self._committed

    @property
    def committed(self) -> int:
        return self._committed

    def note_state_ahead(self) -> None:
        """Commit nothing from now until the round is logged."""
        self._logged = None

    def commit_if_due(self, record: RoundRecord) -> None:
        """Commit the round of `record`, which has just been logged, if it is time to."""
        self._metrics_checksum = checksum_of_json(record, self._metrics_checksum)
        self._logged = server_round = record["round"]
        if self._every_round or time.monotonic() >= self._due:
            self.commit(server_round)

    @contextmanager
    def committing_on_exit(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # A damaged state may be what stopped the run. The last commit lets a resume remake it.
            with suppress(OSError):
                if all(map(is_intact, self._new_files())):
                    self._commit_logged()
            raise
        self._commit_logged()

    def _new_files(self) -> list[Path]:
        """List the states and updates that the next checkpoint needs, and the last did not."""
        updates = [each for each in self._in_flight.updates if each.started > self._committed]
        states = self._transport.state_files(self._run.versions, after=self._committed)
        return states + _files_of(updates, self._plan)

    def _commit_logged(self) -> None:
        if self._logged and self._logged != self._committed:
            self.commit(self._logged)

    def commit(self, server_round: int) -> None:
        folder, versions, started = self._folder, self._run.versions, time.monotonic()
        for file in (folder.metrics, *self._new_files()):
            make_durable(file)
        metadata = {"round": server_round, "versions": versions, "identity": self._identity}
        metadata |= {"metrics": self._metrics_checksum, "name": folder.read_name_on_devices()}
        metadata |= self._in_flight.metadata()
        if self._run.downlink:
            metadata["downlink"] = self._run.downlink.commit()
            metadata["change_sizes"] = self._run.change_sizes.after(server_round)
        save_bundle(folder.checkpoint, self._strategy.state, metadata | {"kind": "checkpoint"})
        self._committed, self._run.committed_versions = server_round, list(versions)
        self._in_flight.note_commit()
        now = time.monotonic()
        self._due = now + min(PATIENCE * (now - started), LONGEST_GAP_SECONDS)


def _files_of(updates: Sequence[Update], plan: Plan) -> list[Path]:
    """List the files of updates in flight, and those of the states that go with them."""
    states = plan.transport.state_files(versions_of(updates, plan.settings.clients))
    return files_of(updates, plan.folder.in_flight) + states


def check_resumable(plan: Plan) -> None:
    """Refuse, without changing a file, if further rounds would not belong to those committed."""
    folder = plan.folder
    try:
        reason = _reason_to_refuse(plan)
    except DamagedFileError as error:
        reason = (
            f"{error}\nPut back a copy, or delete {folder.metrics.name} and "
            f"{folder.checkpoint.relative_to(folder.path)} to resume from round 1."
        )
    if reason:
        raise UsageError(f"{folder.path} cannot be resumed: {reason}")


def _reason_to_refuse(plan: Plan) -> str | None:
    folder = plan.folder
    nothing_yet: dict[str, Any] = {"round": 0, "versions": [], "name": None}
    metadata = load_metadata(folder.checkpoint) if folder.checkpoint.exists() else nothing_yet
    if metadata is not nothing_yet and metadata.get("kind") != "checkpoint":
        raise DamagedFileError(f"{folder.checkpoint} is not a checkpoint.")
    if misreading := folder.misreading(plan.data):
        return f"{misreading}. To go on would build on that, so start a new run."
    if metadata is nothing_yet:
        if folder.may_be_misread() and not _has_todays_partition(plan):
            return f"{folder.partition.name} does not fit the data as it is read. Start a new run."
        # The partition was made for that data. The rest may be mended, as no round rests on it.
        if first_change(folder.read_digests(), {"dataset": plan.metadata.digest}):
            return NOT_AS_STARTED.format("dataset", "")
    elif changed := _changed_since(metadata["identity"], run_identity(plan), folder):
        return changed
    states = plan.transport.state_files(metadata["versions"])
    for file in states + _files_of(Update.all_in(metadata), plan):
        load_metadata(file)
    _check_metrics(folder, metadata)
    if reason := why_not_resumable(plan.settings):
        return reason
    if (name := metadata["name"]) and name != folder.read_name_on_devices():
        return f"{folder.name_on_devices} is missing or damaged. Write {name} into it."
    return None


def _changed_since(stored: dict[str, Any], now: dict[str, Any], folder: RunFolder) -> str | None:
    """Name the first setting or digest in which two identities differ."""
    before, after = _fixed(stored["settings"]), _fixed(now["settings"])
    for key in before | after:
        if before.get(key) != after.get(key):
            return NOT_AS_STARTED.format(key, f" in {folder.config.name}")
    digests = {name: each for name, each in stored.items() if name != "settings"}
    added_or_dropped = (key for key in STARTS if (key in stored) != (key in now))
    changed = first_change(digests, now) or next(added_or_dropped, None)
    if changed == "dataset" and (cause := why_data_may_differ(folder.path)):
        return f"{NOT_AS_STARTED.format(changed, '')} {cause}"
    return changed and NOT_AS_STARTED.format(changed, "")


def _fixed(values: dict[str, Any]) -> dict[str, Any]:
    fixed = without_paths(deciding(values)).items()
    return {key: value for key, value in fixed if key not in (*MAY_CHANGE, VERSION_KEY)}


def _has_todays_partition(plan: Plan) -> bool:
    return plan.make_partition().to_json() == plan.partition.to_json()


def _check_metrics(folder: RunFolder, metadata: dict[str, Any]) -> None:
    """Refuse logged rounds that do not include those of the checkpoint."""
    logged, committed = sum(1 for _ in folder.read_metrics()), metadata["round"]
    if logged < committed:
        raise DamagedFileError(f"{folder.metrics} has {logged} of its {committed} rounds.")
    if logged > 1 and not committed:  # the first round is always committed
        raise DamagedFileError(f"{logged} rounds are logged, but {folder.checkpoint} is missing.")
    if committed and metadata["metrics"] != folder.metrics_checksum(committed):
        raise DamagedFileError(f"{folder.metrics} is damaged: it does not match its checksum.")


def run_identity(plan: Plan) -> dict[str, Any]:
    """Return what must not change within a run: its settings, and the digests of its inputs."""
    settings = SETTINGS.stamp(nested(_fixed(plan.settings.as_dict())))
    return {"settings": settings, **plan.digests(plan.partition)}
