"""Settles what kind of data the devices hold, from what each tells of its own."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, get_args

from fedweave.core.settings.inputs import DatasetSettings, TaskName
from fedweave.datasets.device_images import agree_on_pixel_range, agree_on_size
from fedweave.datasets.device_metadata import DeviceData
from fedweave.datasets.names import some_of
from fedweave.datasets.tables.table import Kind, column_key, common_kind
from fedweave.errors import RunError

Told = Mapping[int, DeviceData]


def agree_on_task(devices: Told) -> TaskName:
    """Take the widest task. A few values look like classes, and so do lists of one label."""
    return max((each.task for each in devices.values()), key=get_args(TaskName).index)


def agree_on_inputs(devices: Told, wanted: DatasetSettings, spelt: Iterable[str]) -> dict[str, Any]:
    """Return the `dataset` keys that describe the inputs. `spelt` are earlier names of columns."""
    if doubtful := [client for client in sorted(devices) if devices[client].is_in_doubt]:
        raise RunError(
            f"Device {some_of(doubtful)} would probably misread its data. Run "
            "`fedweave deploy check` there, which says what to correct."
        )
    if found := _differing(devices, lambda each: each.kind):
        raise RunError(f"The devices hold different kinds of input: {found}.")
    first = devices[min(devices)]
    if wanted.kind not in (None, first.kind):
        raise RunError(
            f"The run has dataset.kind={wanted.kind}, and the devices have {first.kind}."
        )
    if first.kind == "table":
        return {"kind": "table", "columns": _agree_on_columns(devices, spelt)}
    if first.kind == "signal":
        if found := _differing(devices, lambda each: "×".join(map(str, each.shape or ()))):
            raise RunError(f"The devices' signals differ in channels × length: {found}.")
        return {"kind": "signal", "shape": first.shape}
    images = {client: each.images for client, each in devices.items()}
    height, width = agree_on_size(each.size for each in images.values())
    size = wanted.size or (height if height == width else (height, width))
    return {"size": size, "pixel_range": agree_on_pixel_range(images)}


def _agree_on_columns(devices: Told, spelt: Iterable[str]) -> dict[str, Kind]:
    names = {column_key(name): name for name in spelt}
    kinds: dict[str, dict[int, Kind]] = defaultdict(dict)
    for client in sorted(devices):
        for name, kind in devices[client].columns.items():
            kinds[names.setdefault(column_key(name), name)][client] = kind
    if not kinds:
        raise RunError("No device names a column.")
    for name, own in kinds.items():
        if found := _differing(own, lambda kind: kind.replace("code", "category")):
            raise RunError(
                f"The devices read the column {name!r} differently: {found}. Correct its cells, or "
                "give all the same kind by types under [dataset] in device.toml."
            )
    return {name: common_kind(own.values()) for name, own in kinds.items()}


def _differing(devices: Mapping[int, Any], key: Callable[[Any], Hashable]) -> str:
    """Say which devices have which value, unless all have the same."""
    clients = defaultdict(list)
    for client in sorted(devices):
        clients[key(devices[client])].append(client)
    found = [f"{value} on device {some_of(own)}" for value, own in clients.items()]
    return "; ".join(found) if len(found) > 1 else ""
