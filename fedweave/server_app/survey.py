"""Asks the devices how many they are and which classes they hold, before a model is built."""

import logging

from flwr.app import ConfigRecord, Message
from flwr.serverapp import Grid

from fedweave.datasets.assembly import MOST_CLASSES
from fedweave.datasets.names import name_key, number_names
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.run_folder import RunFolder
from fedweave.server_app.devices import DEADLINE_SECONDS, ask_devices, label_for, wait_for_devices
from fedweave.settings.inputs import MOST_CLIENTS
from fedweave.settings.run import Settings
from fedweave.strategies.base import parcel
from fedweave.strategies.base.roster import rival_claims

log = logging.getLogger(__name__)


def complete_settings(grid: Grid, folder: RunFolder) -> Settings:
    """The run's settings. What they left to the devices is asked once, and then written in."""
    settings = folder.read_settings()
    wanted = settings.dataset
    if not settings.awaits_survey:
        return settings
    try:
        held = _survey(grid, folder, settings)
        if len(classes := wanted.classes or _agree_on(held)) < 2:
            raise RunError("The devices hold one class between them. Name all in dataset.classes.")
    except RunError as error:
        folder.write_summary({"status": "failed", "error": str(error), "rounds": 0})
        raise
    clients = wanted.devices or max(held) + 1
    dataset = wanted.model_copy(update={"classes": list(classes), "devices": clients})
    settings = settings.model_copy(update={"dataset": dataset, "clients": clients})
    folder.partition.unlink(missing_ok=True)  # it is written again, for these clients
    folder.write_settings(settings)
    return settings


def _agree_on(held: dict[int, list[str]]) -> tuple[str, ...]:
    """Cat on one device and cat on another are one class, unless some device has both."""
    exact = any(len(set(map(name_key, names))) < len(names) for names in held.values())
    names = [name for client in sorted(held) for name in held[client]]
    return number_names(names, range(len(names)), exact)[0]


def _survey(grid: Grid, folder: RunFolder, settings: Settings) -> dict[int, list[str]]:
    deadline, label = settings.deadline or DEADLINE_SECONDS, label_for(folder, settings)
    wait_for_devices(grid, settings.dataset.devices or 1, deadline)
    requests = [
        Message(parcel.pack([], label), node, protocol.SURVEY, ttl=deadline)
        for node in grid.get_node_ids()
    ]
    nodes: dict[int, int] = {}
    held, trouble = {}, "None answered." if requests else "None is connected."
    for node, reply in ask_devices(grid, requests, deadline):
        try:
            client = protocol.read_count(
                protocol.check_answered(reply), "client-id", most=MOST_CLIENTS - 1
            )
            about = reply.content.config_records.get("about", ConfigRecord())
            if not 0 < len(classes := protocol.read_texts(about, "classes")) <= MOST_CLASSES:
                raise protocol.BadReplyError(f"it names {len(classes)} classes")
            if nodes.setdefault(client, node) != node:
                raise RunError(rival_claims(client, nodes[client], node))
            held[client] = classes
        except protocol.BadReplyError as error:
            trouble = f"Node {node} cannot join: {error}"
            log.warning("%s", trouble)
    if not held:
        raise RunError(f"The run found no device. {trouble}")
    return held
