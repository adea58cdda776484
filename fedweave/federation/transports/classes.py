"""Asks the devices how many they are and what they hold, before a model is built."""

import logging
from collections import Counter

from flwr.app import Message

from fedweave.core.settings.run import Settings
from fedweave.datasets.device_images import agree_on_size, check_readings
from fedweave.datasets.names import name_key, number_names, some_of
from fedweave.datasets.splits import MOST_CLASSES
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.registry import DuplicateClientError
from fedweave.federation.replies import ClassList
from fedweave.federation.requests import ListClasses
from fedweave.federation.transports.nodes import Nodes
from fedweave.models.earlier_run import EarlierRun
from fedweave.store.fleet_records import FleetRecords, why_away
from fedweave.store.participants import remaining_participants

log = logging.getLogger(__name__)


def complete_settings(settings: Settings, nodes: Nodes, is_masked: bool) -> Settings:
    """Fill in the classes, the size and the number of devices that the settings leave open."""
    wanted = settings.dataset
    request = ListClasses(
        dataset=wanted, strategy=settings.strategy, secure=is_masked, privacy=settings.privacy
    )
    if not (held := _ask_for_classes(nodes, request)):
        absent = nodes.records and _why_absent(nodes.records, nodes.records.clients())
        silence = "None answered." if nodes.online else absent or "None is connected."
        trouble = nodes.obstacles() or silence
        raise RunError(f"The run found no device. {trouble}")
    pixel_range = check_readings({client: listed.images for client, listed in held.items()})
    named = [held[client].classes for client in sorted(held)]
    known, classes_before = _earlier_fleet(settings)
    if not all(client in held and held[client].classes for client in known):
        named.append(classes_before)  # which a device that has not named its own may hold
    if not (wanted.classes or any(named)):
        raise RunError(
            "No device names its classes, by share_scores under [policy]. "
            "List them yourself, as in dataset.classes=[cat,dog]."
        )
    if len(classes := wanted.classes or _agree_on(named)) < 2:
        raise RunError("The devices name one class between them. Name all in dataset.classes.")
    # Also those that refused, so that the results name them and they may still join.
    connected = [node.identity.client for node in nodes.identified if node.identity]
    connected += [node.client for node in nodes.online.values() if node.client is not None]
    clients = wanted.devices or max([*held, *connected, *known]) + 1
    if not wanted.devices and nodes.records:
        _warn_of_left_out(nodes.records, clients)
    height, width = agree_on_size(listed.images.size for listed in held.values())
    size = wanted.size or (height if height == width else (height, width))
    agreed = {"classes": classes, "devices": clients, "size": size, "pixel_range": pixel_range}
    dataset = wanted.model_copy(update=agreed)
    return settings.model_copy(update={"dataset": dataset, "clients": clients})


def _earlier_fleet(settings: Settings) -> tuple[set[int], list[str]]:
    """Return the devices of the run that `init` names, which keep their places, and its classes."""
    if settings.init and (earlier := EarlierRun.of(settings)).settings.dataset.is_on_devices:
        return remaining_participants(earlier.folder), list(earlier.classes)
    return set(), []


def _warn_of_left_out(records: FleetRecords, clients: int) -> None:
    if left_out := [client for client in records.clients() if client >= clients]:
        log.warning(
            "%s So this run has no room for %s. With clients=%d, a run keeps a place for later.",
            _why_absent(records, left_out),
            *("it" if len(left_out) == 1 else "them", left_out[-1] + 1),
        )


def _why_absent(records: FleetRecords, clients: list[int]) -> str:
    """Say which of these devices are outside their hours, and which are just not connected."""
    away = {client: why_away(records.device(client)) for client in clients}
    said = [f"Device {client} is {why}." for client, why in away.items() if why]
    if rest := [client for client in clients if not away[client]]:
        who = "Device {} is" if len(rest) == 1 else "Devices {} are"
        said.append(f"{who.format(some_of(rest))} not connected.")
    return " ".join(said)


def _ask_for_classes(nodes: Nodes, request: ListClasses) -> dict[int, ClassList]:
    asked, content = nodes.identified, request.to_content()
    messages = [Message(content, node.id, request.kind, ttl=nodes.deadline) for node in asked]
    calls = nodes.send(asked, messages)
    nodes.wait_until(lambda: all(call.reply for call in calls))
    node_of: dict[int, int] = {}
    held = {}
    for call in calls:
        try:
            listed = ClassList.read(protocol.check_answered(call.reply), MOST_CLASSES)
            nodes.check_claim(call.node, listed.client)
        except protocol.BadReplyError as error:
            nodes.turn_away(call.node, error)
            continue
        if node_of.setdefault(listed.client, call.node.id) != call.node.id:
            raise DuplicateClientError(listed.client, node_of[listed.client], call.node.id)
        held[listed.client] = listed
    return held


def _agree_on(held: list[list[str]]) -> list[str]:
    """Merge the devices' classes. Cat and cat are one class, unless some device has both."""
    told_apart = {
        key for names in held for key, count in Counter(map(name_key, names)).items() if count > 1
    }
    names = [name for own in held for name in own]
    merged = [name for name in names if name_key(name) not in told_apart]
    kept = [name for name in names if name_key(name) in told_apart]
    kept += number_names(merged, range(len(merged)), exact=False)[0]
    return list(number_names(kept, range(len(kept)), exact=True)[0])
