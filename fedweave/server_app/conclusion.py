"""Ends a run on devices: each decides whether its new model goes into service, and says so."""

import logging
from collections import defaultdict
from collections.abc import Collection

from fedweave.datasets.names import some_of
from fedweave.federation.exchanges.conclusion import Conclusion
from fedweave.federation.state import RunState
from fedweave.federation.transports.base import Pending
from fedweave.server_app.plan import Plan
from fedweave.store.documents import now
from fedweave.store.fleet_records import FleetRecords
from fedweave.store.outcomes import OUTCOMES_FILE, Outcomes, describe_outcome
from fedweave.store.participants import was_scored

MOST_NAMED = 20

log = logging.getLogger(__name__)


def conclude(plan: Plan, run: RunState, last: int, unsaved: Collection[int]) -> None:
    """Ask the devices that have saved their models of round `last`, and record their answers."""
    clients, file = run.registry.expected, plan.folder.path / OUTCOMES_FILE
    asking = Conclusion(run, last, [client for client in clients if client not in unsaved])
    heard = Pending(plan.transport, asking).result()
    if (known := Outcomes.read(file)).round != last:  # or this end is only being sent again
        known = Outcomes(round=last, time=now())
    devices, records = dict(known.devices), FleetRecords.of_this_server()
    name, by_outcome = plan.folder.name_on_devices.read_text().strip(), defaultdict(list)
    for client in clients:
        before = devices.get(str(client))
        if not (before or _was_in(plan, run, client)):
            continue  # it has no model of this run to decide on
        devices[str(client)] = outcome = heard.get(client) or before or "missed"
        by_outcome[outcome].append(run.registry.label(client))
        if records and outcome != before:
            decision = {"outcome": outcome, "run": name, "folder": str(plan.folder.path)}
            records.update_device(client, decision=decision)
    known.model_copy(update={"devices": devices}).write(file)
    for outcome, labels in by_outcome.items():
        if outcome not in ("promoted", "private"):
            said = describe_outcome(outcome, some_of(labels, MOST_NAMED), len(labels))
            log.warning("%s%s.", said[0].upper(), said[1:])


def _was_in(plan: Plan, run: RunState, client: int) -> bool:
    """Tell whether a device has joined the run, now or before a resume."""
    if client in run.registry.joined or run.versions[client]:
        return True
    return any(was_scored(record, client) for record in plan.folder.read_metrics())
