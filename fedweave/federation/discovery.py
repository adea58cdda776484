"""Finds out whether a grid's nodes are a simulation's, and how many they are."""

from flwr.app import Message
from flwr.serverapp import Grid

from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.refusals import worker_failure
from fedweave.federation.registry import NODE_PATIENCE_SECONDS, wait_for_nodes
from fedweave.federation.replies import Identity, OtherProtocolError
from fedweave.federation.requests import Identify


def count_nodes(grid: Grid) -> int:
    """Return the number of nodes in the simulation, or 0 if the nodes are devices.

    It asks the first node to appear, since the others may still be joining.
    """
    request = Message(Identify().to_content(), wait_for_nodes(grid, 1)[0], Identify.kind)
    reply = next(iter(grid.send_and_receive([request], timeout=NODE_PATIENCE_SECONDS)), None)
    try:
        return Identity.read(protocol.check_answered(reply)).nodes
    except OtherProtocolError:  # only a device has code of its own, and the run turns it away
        return 0
    except protocol.BadReplyError as error:
        # Ray's reasons are long, and name the cause at their start.
        raise RunError(
            f"The first node did not start: {(reply and worker_failure(reply)) or error}. "
            "In a simulation, does this machine have what client-resources asks for?"
        ) from error
