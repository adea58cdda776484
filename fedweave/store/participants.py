"""Tells from a stored run which devices took part in it."""

from fedweave.store.fleet_records import FleetRecords
from fedweave.store.run_folder import RunFolder

WITHDRAWN = "withdrawn"  # in a round's record: the clients whose own scores were deleted


def participants(run: RunFolder) -> set[int]:
    """Return the clients that told their sizes, or that some round drew or scored."""
    summary = run.read_summary() if run.summary.exists() else {}
    sizes = (summary.get("client_images") or {}).values()
    found = {client for each in sizes for client, size in enumerate(each) if size}
    for record in run.read_metrics():
        found.update(map(int, record.get("failures", ())))
        for key in ("client_accuracy", "client_validation_accuracy"):
            found.update(c for c, each in enumerate(record.get(key, ())) if each is not None)
        images = record.get("client_validation_images", ())
        found.update(client for client, size in enumerate(images) if size)
    return found


def remaining_participants(run: RunFolder) -> set[int]:
    """Return those of a run's devices that this server has not shut out since."""
    records = FleetRecords.of_this_server()
    return participants(run) - (records.shut_out() if records else set())
