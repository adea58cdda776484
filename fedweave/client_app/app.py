"""The ClientApp. It keeps nothing between messages that could change a result."""

from dataclasses import replace
from typing import cast

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedweave.client_app import device, faults
from fedweave.client_app.runtime import read_number
from fedweave.client_app.workspace import Workspace, open_workspace
from fedweave.errors import FedweaveError
from fedweave.federation import protocol
from fedweave.training.accelerators import is_accelerator_fault
from fedweave.training.threads import using_threads


def unless_on_device(request: Message, context: Context, simulate: ClientAppCallable) -> Message:
    """A node with data of its own never acts on the paths in a simulation's settings."""
    has_data = any(key.startswith("dataset.") for key in context.node_config)
    return (device.app if has_data else simulate)(request, context)


app = ClientApp(mods=[unless_on_device])


@app.query("count_nodes")
def count_nodes(request: Message, context: Context) -> Message:
    if "num-partitions" not in context.node_config:
        return name_no_data(request, context)
    return protocol.reply_to(request, {}, {"nodes": int(context.node_config["num-partitions"])})


@app.query("survey")
@app.train("parcel")
def name_no_data(request: Message, context: Context) -> Message:
    return protocol.refusal(request, "its node config has no dataset.name and dataset.path")


@app.query()
@app.train()
@app.evaluate()
@app.evaluate("save_model")
def simulate(request: Message, context: Context) -> Message:
    try:
        space = open_workspace(
            cast(str, request.content["config"][protocol.SETTINGS]), context.run_id
        )
        with using_threads(space.settings.threads):
            return _answer(request, space, int(context.node_config["partition-id"]))
    except FedweaveError as error:
        return protocol.refusal(request, str(error))
    except RuntimeError as error:
        if not is_accelerator_fault(error):
            raise
        cause = str(error).partition("\n")[0]  # the rest is advice on debugging CUDA
        return protocol.refusal(request, f"{protocol.WORKER_FAILED}{cause}")


def _answer(request: Message, space: Workspace, client: int) -> Message:
    if client >= space.settings.clients:
        return protocol.reply_to(request, {}, {"client-id": client})
    seat = space.seat(client)
    if request.metadata.message_type != protocol.TRAIN:
        return seat.answer(request)
    if client in space.corrupt:
        seat = replace(seat, half=faults.Corrupting(honest=seat.half, faults=space.settings.faults))
    # It trains first, so that its state moves on as that of a device would whose reply is lost.
    reply = seat.answer(request)
    turn = read_number(request, protocol.ROUND), read_number(request, protocol.ATTEMPT)
    is_lost = faults.drops_out(space.settings, client, *turn)
    return protocol.refusal(request, protocol.DROPPED_OUT) if is_lost else reply
