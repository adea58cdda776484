"""Proves from a run's records, where they allow it, that it used nothing of a device's."""

from fedweave.deployment.withdrawal.states import rebuild_start
from fedweave.store.participants import was_scored
from fedweave.store.run_folder import RoundRecord, RunFolder
from fedweave.strategies.base.server import ServerHalf


def went_without(run: RunFolder, client: int) -> bool:
    """Tell whether the run's own rounds surely used no update, score or statistic of the client.

    Scores count, since they select the round. An unfinished run may be ahead of its records.
    """
    if not (run.read_settings().dataset.is_on_devices and run.is_finished()):
        return False
    if any(_may_have_trained(r, client) or was_scored(r, client) for r in run.read_metrics()):
        return False
    try:
        strategy = rebuild_start(run)[1]
    except Exception:  # a user's network or strategy may raise anything
        return False
    # A client that fails only in a follow-up is among the round's failures too.
    return not strategy.statistics_form() and type(strategy).follow_up is ServerHalf.follow_up


def _may_have_trained(record: RoundRecord, client: int) -> bool:
    if "arrived" in record:
        return client in record["arrived"]
    return str(client) not in record.get("failures", ()) and record["sampled"] > record["failed"]
