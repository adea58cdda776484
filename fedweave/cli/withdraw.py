"""`fedweave deploy withdraw` revokes a device, and purges what the server holds of it alone."""

from argparse import Namespace
from collections.abc import Callable

from fedweave.cli.asking import confirm
from fedweave.deployment.kit import Kit
from fedweave.deployment.withdrawal.plan import Withdrawal, withdrawing
from fedweave.errors import RunError

DELETES = """\
This revokes the device, and deletes its status. From each run, it deletes:
  - its model, weights and other rows in the server's states, and any model file that is its own;
  - its updates that no round has used, and the copies of models that the server sent;
  - its name, its numbers of images, its own scores, and the warnings about it;
  - what the run printed, in flower.log;
  - the run's report, which `fedweave report` writes again."""

INFLUENCE = """\
The shared models still bear the influence of device {client}, and so do the other sites' models.
To train without it, start a new run without `init=`, or from a run that did not learn from it."""

REMAINS = """\
Pooled scores and totals stay. With the others' figures, they can reveal its scores and its sizes.
Kept for audit: its revoked key, the privacy accounts, the rounds that it missed, and its lines in
{audit}, which have its name and address.
The SuperLink stores no messages. It holds the runs' printed output in memory until it restarts."""


def main(options: Namespace, revoke: Callable[[Namespace], None]) -> None:
    kit, client = Kit.open(options.folder), options.device
    with withdrawing(kit, client, options.run) as plan:
        _show(plan)
        # A script that names a device must not take it for withdrawn while its data is still here.
        if not confirm(f"Withdraw device {client}?", options.yes, unattended=True):
            return
        if client in kit.server.clients():
            revoke(options)
        plan.purge()
    if any(plan.runs.values()):
        print(INFLUENCE.format(client=client))
    print(REMAINS.format(client=client, audit=kit.server.records.audit_log))
    if (folder := kit.device_folder(client).path).exists():
        print(f"The device's own folder, {folder}, is left as it is.")
    if plan.left:
        raise RunError(
            "\n  ".join([f"Device {client} is revoked, but not all is purged:", *plan.left])
        )
    print(f"Device {client} is withdrawn.")


def _show(plan: Withdrawal) -> None:
    learnt = [f"  {run.path}: {how}" for run, how in plan.runs.items() if how]
    print(f"Runs that learnt from device {plan.client}, or may have:")
    print(*(learnt or ["  none found"]), sep="\n")
    if others := [f"  {run.path}" for run, how in plan.runs.items() if not how]:
        print("Runs that used none of its updates, scores or statistics, and are purged too:")
        print(*others, sep="\n")
    if plan.gone:
        print("These runs are no longer there. Name any that you moved or copied with --run:")
        print(*(f"  {path}" for path in plan.gone), sep="\n")
    print(DELETES)
