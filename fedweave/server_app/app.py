"""The ServerApp."""

import shlex

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from fedweave.conf.compose import compose_settings
from fedweave.errors import FedweaveError, RunError, UsageError
from fedweave.federation import protocol
from fedweave.run_folder import RunFolder
from fedweave.server_app.console import show_warnings
from fedweave.server_app.loop import serve
from fedweave.server_app.plan import create_run
from fedweave.strategies.base.roster import NODE_PATIENCE_SECONDS, wait_for_nodes

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    show_warnings()
    try:
        serve(grid, _folder_to_serve(grid, context))
    except FedweaveError as error:
        # Flower records a failure only if this raises, and then prints the traceback.
        raise error.with_traceback(None) from None


def _folder_to_serve(grid: Grid, context: Context) -> RunFolder:
    overrides, resume = (str(context.run_config.get(key, "")) for key in ("overrides", "resume"))
    if resume and overrides:
        raise UsageError("The run config takes resume or overrides, not both.")
    if resume:
        folder = RunFolder.open(resume)
        if not (settings := folder.read_settings()).dataset.is_on_devices:
            _check_enough(_count_nodes(grid), settings.clients)
        return folder
    try:
        words = ["engine=flower", *shlex.split(overrides)]
    except ValueError as error:
        raise UsageError(f"overrides={overrides!r} cannot be split into words: {error}.") from error
    nodes = 0 if "dataset=devices" in words else _count_nodes(grid)
    settings = compose_settings(words if nodes else ["dataset=devices", *words], nodes)
    if not settings.dataset.is_on_devices:
        _check_enough(nodes, settings.clients)
    folder = create_run(settings)
    print(f"Writing to {folder.path}", flush=True)
    return folder


def _count_nodes(grid: Grid) -> int:
    """Asks the first node to appear, since the others may still be joining. Devices say 0."""
    request = Message(RecordDict(), wait_for_nodes(grid, 1)[0], protocol.COUNT_NODES)
    reply = next(iter(grid.send_and_receive([request], timeout=NODE_PATIENCE_SECONDS)), None)
    try:
        return protocol.read_count(protocol.check_answered(reply), "nodes")
    except protocol.BadReplyError as error:
        raise RunError(
            f"The first node did not start: {error}. "
            "In a simulation, does this machine have what client-resources asks for?"
        ) from error


def _check_enough(nodes: int, clients: int) -> None:
    if not nodes:
        raise UsageError("These nodes are devices with their own data. Add dataset=devices.")
    if nodes < clients:
        raise UsageError(
            f"The run has clients={clients}, but Flower has {nodes} nodes. "
            f'Add --federation-config "num-supernodes={clients}".'
        )
