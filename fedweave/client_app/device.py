"""The ClientApp of a real device, which trains on its own data and keeps its own models.

The SuperNode's working folder is the device's folder.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from flwr.app import ConfigRecord, Context, Message
from flwr.clientapp import ClientApp
from pydantic import ValidationError

from fedweave.client_app.runtime import Seat, make_learner, read_number
from fedweave.client_app.state import StateStore
from fedweave.datasets.examples import ClientData
from fedweave.datasets.images import ImageSet, Labels, Split
from fedweave.datasets.names import name_key
from fedweave.datasets.partitioners import draw_held_out
from fedweave.datasets.resident import examples_on
from fedweave.datasets.sources import load_dataset
from fedweave.device_folder import Assignment, DeviceConfig, DeviceFolder
from fedweave.errors import FedweaveError, UsageError
from fedweave.federation import protocol
from fedweave.files import replacing
from fedweave.models.model import Model, build_model
from fedweave.run_folder import RunFolder
from fedweave.settings.inputs import DatasetSettings
from fedweave.settings.values import explain
from fedweave.storage import check_format, save_tensors
from fedweave.strategies.base import parcel
from fedweave.strategies.base.loading import build_client_half
from fedweave.training.accelerators import prepare_device
from fedweave.training.threads import using_threads

app = ClientApp()


class Device:
    def __init__(self, context: Context) -> None:
        self.folder, self.config = DeviceFolder(Path.cwd()), DeviceConfig.parse(context.node_config)

    def load(self, wanted: DatasetSettings) -> ImageSet:
        own = self.config.data(self.folder, wanted.size, wanted.channels)
        data = load_dataset(own)
        return ImageSet(
            data.train.first(own.train_limit), data.test.first(own.test_limit), data.classes
        )

    def seat(self, assignment: Assignment, pretrained: Message) -> Seat:
        self.config.check_allowed(assignment)
        client, run = self.config.client, RunFolder(self.folder.runs / assignment.run)
        device = prepare_device(self.config.device, assignment.train)
        data = self.load(assignment.dataset)
        model = _build_model(assignment, data, run.path / "pretrained.safetensors", pretrained)
        half = build_client_half(assignment.strategy)
        return Seat(
            client=client,
            half=half,
            model=model,
            learner=make_learner(model, assignment.train, half, device),
            data=_client_data(data, model, assignment, client, device),
            store=StateStore(run.client_state(client), durable=True),
            model_file=run.client_model(client),
        )

    def mark_latest(self, assignment: Assignment) -> None:
        with replacing(self.folder.runs / "latest", durable=False) as link:
            link.symlink_to(assignment.run)


def on_device(
    handle: Callable[[Message, Device], Message],
) -> Callable[[Message, Context], Message]:
    @functools.wraps(handle)
    def handler(request: Message, context: Context) -> Message:
        try:
            device = Device(context)
            with using_threads(device.config.threads):
                return handle(request, device)
        except FedweaveError as error:
            return protocol.refusal(request, str(error))

    return handler


@app.query("count_nodes")
def count_nodes(request: Message, context: Context) -> Message:
    """A device does not know how many others there are."""
    return protocol.reply_to(request, {}, {"nodes": 0})


@app.query()
@app.train()
@app.evaluate()
@app.evaluate("save_model")
def refuse_to_simulate(request: Message, context: Context) -> Message:
    return protocol.refusal(
        request, "it is a device with its own data, so the run needs dataset=devices"
    )


@app.query("survey")
@on_device
def survey(request: Message, device: Device) -> Message:
    reply = protocol.reply_to(request, {}, {"client-id": device.config.client})
    classes = device.load(_read_assignment(request).dataset).classes
    reply.content["about"] = ConfigRecord({"classes": list(classes)})
    return reply


@app.train("parcel")
@on_device
def answer_parcel(message: Message, device: Device) -> Message:
    assignment = _read_assignment(message)
    seat, replies, label = device.seat(assignment, message), [], {}
    for request in parcel.unpack_requests(message):
        kind = request.metadata.message_type
        if kind != protocol.DESCRIBE and not seat.store.has(
            read_number(request, protocol.STATE_VERSION)
        ):
            request.content.config_records["config"][protocol.STATE_VERSION] = 0
            label["notice"] = "it has lost its state, and starts afresh"
        replies.append(seat.answer(request))
        if kind == protocol.SAVE_MODEL:
            device.mark_latest(assignment)
    return Message(parcel.pack(replies, label), reply_to=message)


def _read_assignment(message: Message) -> Assignment:
    try:
        values = dict(json.loads(str(parcel.read_label(message).get("assignment"))))
        check_format(values.get("format"), Path("The server's message"))
        return Assignment.model_validate(values)
    except ValidationError as error:
        raise UsageError(
            f"it cannot read its settings; is its fedweave older? {explain(error)}"
        ) from error


def _build_model(assignment: Assignment, data: ImageSet, file: Path, message: Message) -> Model:
    if "pretrained" in message.content:
        save_tensors(file, protocol.from_record(message.content.array_records["pretrained"]), {})
    start = {"pretrained": str(file) if assignment.is_pretrained else None}
    classes = tuple(assignment.dataset.classes or ())
    return build_model(
        assignment.model.model_copy(update=start), data.shape, classes, assignment.seed
    )


def _client_data(
    data: ImageSet, model: Model, assignment: Assignment, client: int, device: torch.device
) -> ClientData:
    """With the run's label numbers, and the validation rows that a simulation would hold out."""
    renumbered = _label_numbers(data.classes, model.classes)
    train, test = (
        examples_on(device, Split(split.images, renumbered[split.labels]), model.mean, model.std)
        for split in (data.train, data.test)
    )
    given, share = data.train.held_out, assignment.validation
    held = draw_held_out(len(train), share, assignment.seed, client) if given is None else given
    validation = np.flatnonzero(held & bool(share))
    return ClientData(train.select(np.flatnonzero(~held)), train.select(validation), test)


def _label_numbers(own: tuple[str, ...], of_run: tuple[str, ...]) -> Labels:
    """By the name as it is spelled, or else as a simulation would match it."""
    exact = {name: number for number, name in enumerate(of_run)}
    loose = {name_key(name): number for name, number in exact.items()}
    numbers = [exact.get(name, loose.get(name_key(name))) for name in own]
    if None in numbers:
        raise UsageError(
            f"it has the class {own[numbers.index(None)]!r}, which the run started without. "
            "Start a run with every class in dataset.classes"
        )
    return np.array(numbers, np.int64)
