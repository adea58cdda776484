"""Asks the devices how many they are and what they hold, before a model is built."""

import logging
import re
from collections import Counter

from flwr.app import Message

from fedweave.core.settings.inputs import TaskName
from fedweave.core.settings.run import Settings
from fedweave.datasets.encoding.stored import read_encoding
from fedweave.datasets.names import WHOLE_NUMBER, name_key, number_names, some_of
from fedweave.datasets.numbering import MOST_CLASSES
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.registry import DuplicateClientError
from fedweave.federation.replies import ClassList
from fedweave.federation.requests import ListClasses
from fedweave.federation.transports.inputs import agree_on_inputs, agree_on_task
from fedweave.federation.transports.nodes import Nodes
from fedweave.models.earlier_run import EarlierRun
from fedweave.store.fleet_records import FleetRecords, why_away
from fedweave.store.participants import remaining_participants

log = logging.getLogger(__name__)


def complete_settings(settings: Settings, nodes: Nodes, is_masked: bool) -> Settings:
    """Fill in the task, the classes, the inputs and the number of devices, where they are open."""
    wanted = settings.dataset.model_copy(update={"given": None})
    request = ListClasses(
        dataset=wanted, strategy=settings.strategy, secure=is_masked, privacy=settings.privacy
    )
    if not (held := _ask_for_classes(nodes, request)):
        absent = nodes.records and _why_absent(nodes.records, nodes.records.clients())
        silence = "None answered." if nodes.online else absent or "None is connected."
        trouble = nodes.obstacles() or silence
        raise RunError(f"The run found no device. {trouble}")
    task = wanted.task or agree_on_task({client: listed.data for client, listed in held.items()})
    if others := [client for client in sorted(held) if held[client].data.task != task]:
        held = _ask_under(task, others, nodes, request)
    known, classes_before, columns_before = _earlier_fleet(settings)
    inputs = agree_on_inputs({c: each.data for c, each in held.items()}, wanted, columns_before)
    named = [held[client].classes for client in sorted(held)]
    if not all(client in held and held[client].classes for client in known):
        named.append(classes_before)  # which a device that has not named its own may hold
    if not (wanted.classes or any(named)):
        raise RunError(
            "No device names its classes, by share_scores under [policy] or as they are numbers. "
            "List them yourself, as in dataset.classes=[cat,dog]."
        )
    classes = wanted.classes or _agree_on_outputs(named, task)
    if task == "classes" and len(classes) < 2:
        raise RunError("The devices name one class between them. Name all in dataset.classes.")
    if task == "classes" and inputs.get("kind") and not (wanted.task or wanted.classes):
        _check_plain_classes(named, classes)
    # Also those that refused, so that the results name them and they may still join.
    connected = [node.identity.client for node in nodes.identified if node.identity]
    connected += [node.client for node in nodes.online.values() if node.client is not None]
    clients = wanted.devices or max([*held, *connected, *known]) + 1
    if not wanted.devices and nodes.records:
        _warn_of_left_out(nodes.records, clients)
    # Images of classes are read as they were for this answer, and so come from the cache.
    asked = wanted.task if task == "classes" and "kind" not in inputs else task
    agreed = inputs | {"classes": classes, "devices": clients, "task": asked}
    dataset = settings.dataset.model_copy(update=agreed)
    return settings.model_copy(update={"dataset": dataset, "clients": clients, "task": task})


def _ask_under(
    task: TaskName, others: list[int], nodes: Nodes, request: ListClasses
) -> dict[int, ClassList]:
    """Ask again with the task fixed, since the devices `others` took their targets otherwise."""
    dataset = request.dataset.model_copy(update={"task": task})
    held = _ask_for_classes(nodes, request.model_copy(update={"dataset": dataset}))
    if unfit := [c for c in others if c not in held or held[c].data.task != task]:
        raise RunError(
            f"The targets of device {some_of(unfit)} cannot be read for task={task}. Correct "
            "label_column or task in its device.toml, or give the run another task."
        )
    log.warning("Device %s reads its targets for task=%s, as the others do.", some_of(others), task)
    return held


def _earlier_fleet(settings: Settings) -> tuple[set[int], list[str], list[str]]:
    """Return the devices of the run that `init` names, its classes and its columns."""
    if not settings.init:
        return set(), [], []
    earlier = EarlierRun.of(settings)
    columns = list(encoding.kinds) if (encoding := read_encoding(earlier.folder)) else []
    if not earlier.settings.dataset.is_on_devices:
        return set(), [], columns
    return remaining_participants(earlier.folder), list(earlier.classes), columns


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


def _agree_on_outputs(held: list[list[str]], task: TaskName) -> list[str]:
    """Merge the devices' names. Labels or targets that all have keep the first device's order."""
    merged, first = _agree_on(held), next(filter(None, held))
    if task == "regression" and any(0 < len(own) < len(merged) for own in held):
        raise RunError(
            f"The devices have different targets: {some_of(merged, 10)}. Give those columns the "
            "same names, and list them in each device's label_column."
        )
    return first if task != "classes" and len(first) == len(merged) else merged


def _check_plain_classes(held: list[list[str]], classes: list[str]) -> None:
    """Refuse classes that each device finds plain, and that one pooled table would not have."""
    from fedweave.datasets.tables.numbers import BIT, NO, YES  # which imports pyarrow
    from fedweave.datasets.tables.targets import FEW_CLASSES

    are_answers = all(re.fullmatch(f"(?i){YES}|{NO}|{BIT}", name) for name in classes)
    if are_answers and len(classes) > 2 >= max(map(len, held)):
        raise RunError(
            f"The devices write yes and no differently: {some_of(classes, 6)}. Write them alike."
        )
    are_numbers = all(WHOLE_NUMBER.fullmatch(name) for name in classes)
    if are_numbers and len(classes) > FEW_CLASSES >= max(map(len, held)):
        raise RunError(
            f"The devices' targets are {len(classes)} whole numbers between them. Add "
            "task=classes if they name classes, or task=regression if they measure something."
        )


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
