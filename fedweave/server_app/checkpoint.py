"""The server's checkpoint: one file, whose replacement is the commit of a round."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fedweave.errors import DamagedFileError, UsageError
from fedweave.federation.accountant import PrivacyAccountant
from fedweave.federation.state import RunState
from fedweave.files import checksum_of_json, make_durable
from fedweave.run_folder import RoundRecord, RunFolder
from fedweave.server_app.plan import Plan
from fedweave.settings.run import LATER_DEFAULTS
from fedweave.storage import is_intact, load_bundle, load_facts, save_bundle

# A checkpoint waits until this many times its own cost has passed, or the longest gap.
PATIENCE = 50
LONGEST_GAP_SECONDS = 300


class Checkpoints:
    """Commits rounds by the clock: a large state, or short rounds, would spend the run on it."""

    def __init__(self, plan: Plan, run: RunState) -> None:
        self._folder, self._strategy, self._transport = plan.folder, plan.strategy, plan.transport
        self._run, self._identity = run, run_identity(plan)
        # A round that is played again costs a private run its budget.
        is_private = bool(plan.settings.privacy.noise_multiplier)
        self._every_round = is_private or not plan.transport.rounds_are_cheap
        self._due = -math.inf
        self._committed = 0
        self._logged: int | None = None  # the round that both the state and the log are at

    def restore(self) -> int:
        """Bring the state and the metrics to the last committed round, and return that."""
        folder, strategy, run = self._folder, self._strategy, self._run
        if folder.checkpoint.exists():
            strategy.state = {}  # or both would be in memory
            strategy.state, facts = load_bundle(folder.checkpoint, lazily=True)
            self._committed = strategy.server_round = facts["round"]
            run.versions, run.committed_versions = facts["versions"], list(facts["versions"])
        folder.cut_metrics(self._committed)
        self._metrics_checksum = folder.metrics_checksum(self._committed)
        folder.remove_partial_files()
        return self._committed

    @property
    def committed(self) -> int:
        return self._committed

    def note_state_ahead(self) -> None:
        """From now until the round is logged, there is nothing to commit."""
        self._logged = None

    def commit_if_due(self, record: RoundRecord) -> None:
        """`record` has just been logged."""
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
            files = self._transport.state_files(self._run.versions, after=self._committed)
            with suppress(OSError):
                if all(map(is_intact, files)):
                    self._commit_logged()
            raise
        self._commit_logged()

    def _commit_logged(self) -> None:
        if self._logged and self._logged != self._committed:
            self.commit(self._logged)

    def commit(self, server_round: int) -> None:
        folder, versions, started = self._folder, self._run.versions, time.monotonic()
        for file in (folder.metrics, *self._transport.state_files(versions, after=self._committed)):
            make_durable(file)
        facts = {"round": server_round, "versions": versions, "identity": self._identity}
        facts |= {"metrics": self._metrics_checksum, "name": _name_on_devices(folder)}
        save_bundle(folder.checkpoint, self._strategy.state, facts)
        self._committed, self._run.committed_versions = server_round, list(versions)
        now = time.monotonic()
        self._due = now + min(PATIENCE * (now - started), LONGEST_GAP_SECONDS)


def check_resumable(plan: Plan) -> None:
    """Refuse, without changing a file, if further rounds would not belong to those committed."""
    folder = plan.folder
    try:
        obstacle = _obstacle(plan)
    except DamagedFileError as error:
        obstacle = (
            f"{error}\nPut back a copy, or delete {folder.metrics.name} and "
            f"{folder.checkpoint.relative_to(folder.path)} to resume from round 1."
        )
    if obstacle:
        raise UsageError(f"{folder.path} cannot be resumed: {obstacle}")


def _obstacle(plan: Plan) -> str | None:
    folder, identity = plan.folder, run_identity(plan)
    nothing_yet: dict[str, Any] = {"round": 0, "versions": [], "identity": identity}
    facts = load_facts(folder.checkpoint) if folder.checkpoint.exists() else nothing_yet
    if "identity" not in facts:
        raise DamagedFileError(f"{folder.checkpoint} is not a checkpoint.")
    digests = ("partition.json", *plan.inputs())
    for key, value in (LATER_DEFAULTS | facts["identity"]).items():
        if (LATER_DEFAULTS | identity).get(key) != value:
            where = "" if key in digests else f" in {folder.config.name}"
            return f"{key} is not what the run started with. Put it back{where}, or start anew."
    for file in plan.transport.state_files(facts["versions"]):
        load_facts(file)
    logged = _check_metrics(folder, facts)
    if (accountant := PrivacyAccountant.of(plan.settings)) and accountant.releases < logged:
        return f"{folder.privacy} is missing or older, so the privacy spent is not known."
    if (name := facts.get("name")) and name != _name_on_devices(folder):
        return f"{folder.name_on_devices} is missing or damaged. Write {name} into it."
    return None


def _check_metrics(folder: RunFolder, facts: dict[str, Any]) -> int:
    """The number of logged rounds, if they include those of the checkpoint."""
    logged, committed = sum(1 for _ in folder.read_metrics()), facts["round"]
    if logged < committed:
        raise DamagedFileError(f"{folder.metrics} has {logged} of its {committed} rounds.")
    if logged > 1 and not committed:  # the first round is always committed
        raise DamagedFileError(f"{logged} rounds are logged, but {folder.checkpoint} is missing.")
    if facts.get("metrics") not in (None, folder.metrics_checksum(committed)):
        raise DamagedFileError(f"{folder.metrics} is damaged: it does not match its checksum.")
    return logged


def _name_on_devices(folder: RunFolder) -> str | None:
    """Under another name, devices would not find their state."""
    file = folder.name_on_devices
    return file.read_text(errors="replace").strip() if file.exists() else None


def run_identity(plan: Plan) -> dict[str, Any]:
    """What must not change within a run."""
    # The paths may change, since the digests cover what they name.
    free = ("rounds", "deadline", "quorum", "eval.patience", "partition.path", "model.pretrained")
    fixed = {key: value for key, value in plan.settings.deciding().items() if key not in free}
    rows = plan.partition.to_json()
    return fixed | plan.inputs() | {"partition.json": hashlib.sha256(rows.encode()).hexdigest()}
