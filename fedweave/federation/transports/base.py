"""Defines how the round loop reaches its clients, be they simulated or real devices."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol

from flwr.app import Message
from flwr.serverapp import Grid

from fedweave.core.settings.run import Settings
from fedweave.federation.exchanges.base import Exchange, NoQuorumError, Outcome
from fedweave.federation.exchanges.masked import Leg
from fedweave.federation.masking import Roster
from fedweave.federation.state import RunState
from fedweave.federation.transports.devices import DeviceTransport
from fedweave.federation.transports.simulated import SimulatedTransport
from fedweave.models.model import Model

ATTEMPTS = 3  # at an exchange that too few clients were there for

log = logging.getLogger(__name__)


class Transport(Protocol):
    rounds_are_cheap: bool
    """Whether a resume may play rounds again, so that not every one need be committed."""

    clients_read_folder: bool
    """Whether the clients share the run folder, and so find the global model there."""

    trips_are_dear: bool
    """Whether requests are best sent together, as all that is queued then is."""

    @property
    def run_name(self) -> str:
        """The name by which the clients know the run, once they are connected."""

    def check(self) -> None:
        """Refuse settings that these clients cannot follow, or warn. Writes nothing."""

    def discover(self, grid: Grid, is_masked: bool) -> Settings:
        """Return the settings, with what only the clients can tell before a model is built."""

    def connect(self, grid: Grid, run: RunState, model: Model) -> None:
        """Fill the run's registry by the handshake."""

    def refresh(self, awaited: Iterable[int] = ()) -> None:
        """Note who has come and gone. Waits only for `awaited` clients, and only for a while."""

    def submit(self, exchange: Exchange[Any] | Leg) -> Iterator[Message]:
        """Queue the exchange, and return an iterator that waits for its replies.

        Nothing is sent until some replies are awaited. The transport may then send all that is
        queued, so the strategy's state must not change while an exchange is in the queue.
        It may also hand replies to the exchange's `take` itself, as they come.
        """

    def roster(self) -> Roster:
        """Return the clients' signing keys as they are now, for a masked sum."""

    def recipe(self) -> str:
        """Return what the clients were told of the run outside its requests, for a masked sum."""

    def forget_sums(self) -> None:
        """Remove what clients stored of their masked sums, if that lies in the run folder."""

    def state_files(self, versions: Sequence[int], after: int = 0) -> list[Path]:
        """List the clients' states since round `after` that lie in the run folder."""


class Posting(Transport, Protocol):
    """Adds what pacing needs of real devices: single requests, whose replies come at any time."""

    def post(self, take: Callable[[Message], object], request: Message) -> None:
        """Send a request now. A later `wait` calls `take` once, with the reply or a refusal."""

    def wait(self, until: Callable[[], bool], seconds: float = math.inf) -> None:
        """Hand over replies and note who comes and goes, until the condition holds."""

    def recall(self) -> None:
        """Give up on all posted requests that have no reply yet."""


class Pending(Generic[Outcome]):
    """Submits an exchange to a transport, and gives its outcome when that is needed."""

    def __init__(self, transport: Transport, exchange: Exchange[Outcome]) -> None:
        self.exchange, self._transport = exchange, transport
        self._replies = transport.submit(exchange)

    def result(self) -> Outcome:
        """Wait for the replies, and ask again if too few clients were there."""
        exchange = self.exchange
        while True:
            try:
                return exchange.collect(self._replies)
            except NoQuorumError as error:
                if exchange.attempt == ATTEMPTS:
                    raise
                log.warning("%s. They are asked again.", error)
                exchange.attempt += 1
                self._transport.refresh()
                if not exchange.replace_offline():
                    self._transport.refresh(awaited=exchange.failures)
                self._replies = self._transport.submit(exchange)


def transport_for(settings: Settings) -> Transport:
    if settings.dataset.is_on_devices:
        return DeviceTransport(settings)
    return SimulatedTransport(settings)
