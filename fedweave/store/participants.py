"""Tells from a stored run which devices took part in it."""

from collections.abc import Mapping, Sequence

from fedweave.core.metrics import clients_that_told, task_in
from fedweave.store.fleet_records import FleetRecords
from fedweave.store.run_folder import RoundRecord, RunFolder

WITHDRAWN = "withdrawn"  # in a round's record: the clients whose own scores were deleted


def participants(run: RunFolder) -> set[int]:
    """Return the clients that told their sizes, or that some round drew or scored."""
    summary = run.read_summary() if run.summary.exists() else {}
    sizes = (summary.get("client_images") or {}).values()
    found = {client for each in sizes for client, size in enumerate(each) if size}
    for record in run.read_metrics():
        found.update(map(int, record.get("failures", ())))
        found.update(clients_that_told(record), clients_that_told(record, "validation_"))
        images = record.get("client_validation_images", ())
        found.update(client for client, size in enumerate(images) if size)
    return found


def was_scored(record: RoundRecord, client: int) -> bool:
    """Tell whether a round was scored, and does not list this client as missing from it."""
    return bool(task_in(record)) and str(client) not in record.get("unscored", ())


def of_unknown_size(images: Mapping[str, Sequence[int]]) -> list[int]:
    """List the devices without images in any split: they were withdrawn, or have not joined."""
    return [at for at, sizes in enumerate(zip(*images.values(), strict=False)) if not any(sizes)]


def remaining_participants(run: RunFolder) -> set[int]:
    """Return those of a run's devices that this server has not shut out since."""
    records = FleetRecords.of_this_server()
    return participants(run) - (records.shut_out() if records else set())
