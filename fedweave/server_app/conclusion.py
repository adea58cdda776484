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
from fedweave.store.outcomes import OUTCOMES, OUTCOMES_FILE, Outcomes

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
        devices[str(client)] = outcome = heard.get(client) or before or "missed"
        by_outcome[outcome].append(run.registry.label(client))
        if records and outcome != before:
            decision = {"outcome": outcome, "run": name, "folder": str(plan.folder.path)}
            records.update_device(client, decision=decision)
    known.model_copy(update={"devices": devices}).write(file)
    for outcome, labels in by_outcome.items():
        if outcome not in ("promoted", "private"):
            log.warning("Device %s %s.", some_of(labels, MOST_NAMED), OUTCOMES[outcome])
