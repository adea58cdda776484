"""How the round loop reaches its clients, be they simulated or real devices."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from flwr.app import Message
from flwr.serverapp import Grid

from fedweave.federation.devices import DeviceTransport
from fedweave.federation.exchange import Exchange
from fedweave.federation.simulated import SimulatedTransport
from fedweave.federation.state import RunState
from fedweave.models.model import Model
from fedweave.settings.run import Settings


class Transport(Protocol):
    rounds_are_cheap: bool
    """Whether a resume may play rounds again, so that not every one need be committed."""

    clients_read_folder: bool
    """If so, a client finds the global model in the run folder, and need not save its own copy."""

    def check(self) -> None:
        """Refuse settings that these clients cannot follow, or warn. Writes nothing."""

    def discover(self, grid: Grid) -> Settings:
        """The settings, with what only the clients can tell before a model is built."""

    def connect(self, grid: Grid, run: RunState, model: Model) -> None:
        """Fill the run's registry by the handshake."""

    def refresh(self, awaited: Iterable[int] = ()) -> None:
        """Note who has come and gone. Waits only for `awaited` clients, and only for a while."""

    def send(
        self, exchange: Exchange[Any], upcoming: Exchange[Any] | None = None
    ) -> Iterable[Message]:
        """The replies. `upcoming` follows with the state unchanged, and so may go along."""

    def state_files(self, versions: Sequence[int], after: int = 0) -> list[Path]:
        """Of the clients' states since round `after`, those that lie in the run folder."""


def transport_for(settings: Settings) -> Transport:
    if settings.dataset.is_on_devices:
        return DeviceTransport(settings)
    return SimulatedTransport(settings)
