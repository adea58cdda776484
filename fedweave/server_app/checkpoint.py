"""The server's checkpoint: one file, whose replacement is the commit of a round."""

import hashlib
import math
import time
from pathlib import Path
from typing import Any

from fedweave.datasets.partition import Partition
from fedweave.datasets.partition_file import read_partition_file
from fedweave.errors import UsageError
from fedweave.files import make_durable
from fedweave.run_folder import RunFolder
from fedweave.server_app.ledger import Ledger
from fedweave.server_app.plan import Plan
from fedweave.storage import load_bundle, load_facts, save_bundle

# A checkpoint waits until this many times its own cost has passed, or the longest gap.
PATIENCE = 50
LONGEST_GAP_SECONDS = 300


class Checkpoints:
    """Commits rounds by the clock: a large state, or short rounds, would spend the run on it."""

    def __init__(self, folder: RunFolder, plan: Plan) -> None:
        self._folder, self._strategy = folder, plan.strategy
        self._identity = run_identity(folder, plan)
        self._due = -math.inf
        self._on_devices = plan.settings.dataset.is_on_devices
        # A round that is played again costs a device its time, and a private run its budget.
        self._every_round = self._on_devices or bool(plan.settings.privacy.noise_multiplier)
        self.committed = 0

    def restore(self) -> None:
        """Bring the opened strategy and the metrics to the last committed round."""
        folder, strategy = self._folder, self._strategy
        if folder.checkpoint.exists():
            strategy.state = {}  # or both would be in memory
            strategy.state, facts = load_bundle(folder.checkpoint, lazily=True)
            self.committed = strategy.server_round = facts["round"]
            strategy.versions = facts["versions"]
            strategy.committed_versions = list(strategy.versions)
        folder.cut_metrics(self.committed)
        folder.remove_partial_files()

    def commit_if_due(self, server_round: int) -> None:
        if self._every_round or time.monotonic() >= self._due:
            self.commit(server_round)

    def commit(self, server_round: int) -> None:
        """`server_round` is the latest that is logged, and the one that the state is from."""
        if server_round == self.committed:
            return
        folder, strategy, started = self._folder, self._strategy, time.monotonic()
        make_durable(folder.metrics)
        for client, version in enumerate(strategy.versions):
            if version > self.committed and not self._on_devices:
                make_durable(_state_file(folder, client, version))
        facts = {"round": server_round, "versions": strategy.versions, "identity": self._identity}
        save_bundle(folder.checkpoint, strategy.state, facts)
        self.committed, strategy.committed_versions = server_round, list(strategy.versions)
        now = time.monotonic()
        self._due = now + min(PATIENCE * (now - started), LONGEST_GAP_SECONDS)


def check_resumable(folder: RunFolder, plan: Plan) -> None:
    """Refuse, without changing a file, if further rounds would not belong to those committed."""

    def refuse(reason: str) -> UsageError:
        return UsageError(f"{folder.path} cannot be resumed: {reason}")

    nothing_yet: dict[str, Any] = {"round": 0, "versions": [], "identity": {}}
    facts = load_facts(folder.checkpoint) if folder.checkpoint.exists() else nothing_yet
    identity = run_identity(folder, plan)
    for key, value in facts["identity"].items():
        if identity.get(key) != value:
            raise refuse(f"{key} is not what the run started with. Put it back, or start anew.")
    simulated = not plan.settings.dataset.is_on_devices
    for client, version in enumerate(facts["versions"] if simulated else ()):
        if version and not (state := _state_file(folder, client, version)).exists():
            raise refuse(f"{state} is missing.")
    logged = sum(1 for _ in folder.read_metrics())
    if logged < facts["round"]:
        raise refuse(f"{folder.metrics} has {logged} of its {facts['round']} rounds.")
    privacy = plan.settings.privacy
    if privacy.noise_multiplier and Ledger(folder, privacy).releases < logged:
        raise refuse(f"{folder.ledger} is missing or older, so the privacy spent is not known.")
    if logged > 1 and not facts["round"]:  # the first round is always committed
        raise refuse(f"{logged} rounds are logged, but {folder.checkpoint} is missing.")


def run_identity(folder: RunFolder, plan: Plan) -> dict[str, Any]:
    """What must not change within a run."""
    # The two paths may change, since the digests cover what they name.
    free = ("rounds", "deadline", "quorum", "partition.path", "model.pretrained")
    fixed = {key: value for key, value in plan.settings.deciding().items() if key not in free}
    rows = Partition(**read_partition_file(folder.partition)).to_json()
    return fixed | plan.inputs() | {"partition.json": hashlib.sha256(rows.encode()).hexdigest()}


def _state_file(folder: RunFolder, client: int, version: int) -> Path:
    return folder.client_state(client) / f"{version}.safetensors"
