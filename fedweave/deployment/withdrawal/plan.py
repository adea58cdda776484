"""Holds a kit's runs still, works out which a withdrawal concerns, and carries it out."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fedweave.deployment.kit import Kit
from fedweave.deployment.withdrawal.runs import detach, purge_run, runs_concerned
from fedweave.errors import FedweaveError, UsageError
from fedweave.store.participants import participants
from fedweave.store.run_folder import RunFolder


@dataclass
class Withdrawal:
    kit: Kit
    client: int
    runs: dict[RunFolder, str | None] = field(default_factory=dict)  # and how each learnt, if so
    left: list[str] = field(default_factory=list)  # what may remain of the device, and why
    gone: list[Path] = field(default_factory=list)  # runs that are not where they were served

    def purge(self) -> None:
        """Purge the runs and the device's status. After a kill, another call does the rest."""
        records = self.kit.server.records
        for run in self.runs:  # first, since a purged run no longer shows who took part
            records.audit("withdrawn", device=self.client, run=str(run.path))
            detach(run)
        for run in self.runs:
            try:
                self.left += [f"{run.path}: {each}" for each in purge_run(run, self.client)]
            except FedweaveError as error:
                self.left.append(f"{run.path} is not purged: {error}")
        records.forget_device(self.client)


@contextmanager
def withdrawing(kit: Kit, client: int, moved: Sequence[Path] = ()) -> Iterator[Withdrawal]:
    """Lock the runs that the server has served and the `moved` ones, and yield what is to do."""
    server, plan = kit.server, Withdrawal(kit, client)
    if client not in (*server.clients(), *server.clients(revoked=True)):
        raise UsageError(f"{kit.path} has no device {client}.")
    named = [RunFolder.open(path).path for path in moved]
    with ExitStack() as locks:
        readable = []
        for path in dict.fromkeys(each.resolve() for each in (*server.records.runs(), *named)):
            if not (run := RunFolder(path)).config.exists():
                plan.gone.append(path)
                continue
            try:
                locks.enter_context(run.locked())
            except UsageError as error:
                raise UsageError(
                    f"{error} Nothing is withdrawn. `fedweave deploy revoke` shuts the device "
                    "out now, and withdraw works once the run has ended."
                ) from error
            try:
                run.read_settings(), participants(run)
                readable.append(run)
            except FedweaveError as error:
                plan.left.append(f"{path} cannot be read, and is not purged: {error}")
        audited = {path.resolve() for path in server.records.runs_of(client)}
        plan.runs = runs_concerned(readable, client, audited)
        yield plan
