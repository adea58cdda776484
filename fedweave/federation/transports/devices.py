"""Carries a run's requests to real devices, which may come late, vanish and return."""

import logging
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedweave.core.files import write_text
from fedweave.core.settings.run import Settings
from fedweave.core.tensors import Bundle, count_bytes
from fedweave.errors import RunError, UsageError
from fedweave.federation.exchanges.agreement import Agreement
from fedweave.federation.exchanges.base import Exchange
from fedweave.federation.exchanges.masked import Leg
from fedweave.federation.masking import Roster, threshold
from fedweave.federation.registry import NODE_PATIENCE_SECONDS, needed_for
from fedweave.federation.requests import Assignment, Batch
from fedweave.federation.state import RunState
from fedweave.federation.traffic import Traffic, sends_starting_weights
from fedweave.federation.transports.batches import pack_requests
from fedweave.federation.transports.classes import complete_settings
from fedweave.federation.transports.deliveries import Deliveries, Order
from fedweave.federation.transports.handshakes import Handshakes
from fedweave.federation.transports.nodes import Node, Nodes
from fedweave.federation.transports.starts import Start, initial_body
from fedweave.federation.transports.vouching import Rosters, recipe_of
from fedweave.models.earlier_run import init_folder
from fedweave.models.model import Model
from fedweave.store.fleet_records import FleetRecords
from fedweave.store.run_folder import RunFolder

DEADLINE_SECONDS = 600  # unless the run sets one
REPLY_MARGIN_BYTES = 2**23  # for all that is not a tensor's values

log = logging.getLogger(__name__)


class DeviceTransport:
    rounds_are_cheap = clients_read_folder = False
    trips_are_dear = True

    def __init__(self, settings: Settings) -> None:
        self._settings, self._folder = settings, RunFolder(settings.out)
        self._deadline = settings.deadline or DEADLINE_SECONDS
        self._traffic = Traffic()
        self._largest_reply = 0
        self._queue: list[Exchange[Any] | Leg] = []

    @property
    def run_name(self) -> str:
        return self._assignment.run

    def check(self) -> None:
        faults = self._settings.faults
        if faults.dropout or faults.corrupt or self._settings.eval.sign_stability:
            raise UsageError(
                "faults.* and eval.sign_stability are for simulations. Leave them out on devices."
            )

    def discover(self, grid: Grid, is_masked: bool) -> Settings:
        if not self._settings.awaits_devices:
            return self._settings
        named = self._settings.dataset.devices
        fleet = len(Rosters(named or 1).latest()) if is_masked else 1
        least = threshold(0, fleet) if fleet > 1 else 1
        nodes = self._open(grid, len(set(range(named)) - _shut_out()) if named else least, {})
        nodes.wait_until(lambda: not nodes.is_identifying, self._deadline)
        settings = complete_settings(self._settings, nodes, is_masked)
        # Or a device that happens to be alone would be taken for a fleet of one, and not masked.
        if settings.clients < least:
            joined = sum(not node.obstacle for node in nodes.identified)
            raise _too_few_to_mask(joined, fleet, nodes)
        return settings

    def connect(self, grid: Grid, run: RunState, model: Model) -> None:
        self._run, self._traffic = run, run.traffic
        start = Start.of(model) if sends_starting_weights(self._settings) else None
        self._assignment = self._assign(model, start)
        self._held = initial_body(model) if start else ArrayRecord()  # by a device that has joined
        run.registry.note_revoked(_shut_out())
        clients = len(run.registry.expected)
        nodes = self._open(grid, clients, run.strategy.statistics_form())
        self._handshakes = Handshakes(nodes, run, str(self._folder.path), start, self._batch)
        self._posted = Deliveries(nodes, run, self._batch)
        run.registry.on_failure = self._handshakes.note_failure

        def wait_while(is_busy: Callable[[], object]) -> None:
            def is_done() -> bool:
                self._handshakes.advance(is_start=True)
                return not is_busy()

            nodes.wait_until(is_done, self._deadline)

        wait_while(lambda: nodes.is_identifying)
        wait_while(lambda: self._handshakes.in_flight)
        wait_while(lambda: self._handshakes.is_supplying)  # which is a further message
        joined, needed = len(run.registry.joined), needed_for(self._settings.quorum, clients)
        if joined < needed:
            shortfall = f"{joined} of {clients} devices joined, and the run needs {needed}."
            raise RunError(f"{shortfall} {nodes.obstacles()}".strip())
        if run.options.is_masked and joined < threshold(0, fleet := len(self.roster())):
            raise _too_few_to_mask(joined, fleet, nodes)
        if joined < clients:
            log.warning("The run starts with %d of %d devices.", joined, clients)

    def refresh(self, awaited: Iterable[int] = ()) -> None:
        registry = self._run.registry

        def are_back() -> bool:
            self._note_who_is_there()
            greeted = {call.node.id for call in self._handshakes.in_flight}
            return not any(
                client in registry.offline or registry.clients[client].node in greeted
                for client in awaited
            )

        self._nodes.look()
        self._nodes.wait_until(are_back, NODE_PATIENCE_SECONDS, awaited)

    def submit(self, exchange: Exchange[Any] | Leg) -> Iterator[Message]:
        self._queue.append(exchange)

        def wait_for_replies() -> Iterator[Message]:
            if self._queue:
                self._send_queue()
            yield from ()  # the exchange has taken each as it came

        return wait_for_replies()

    def post(self, take: Callable[[Message], object], request: Message) -> None:
        self._allow_replies(count_bytes(self._run.strategy.upload_form()))
        self._posted.send([Order(take, request)], self._handshakes.ready())

    def wait(self, until: Callable[[], bool], seconds: float = math.inf) -> None:
        def is_done() -> bool:
            self._note_who_is_there()
            self._posted.hand_over()
            return until()

        self._nodes.wait_until(is_done, seconds)

    def recall(self) -> None:
        self._posted.recall()

    def roster(self) -> Roster:
        return self._handshakes.rosters.latest()

    def recipe(self) -> str:
        return recipe_of(self._assignment)

    def forget_sums(self) -> None:
        """Do nothing, since a device must remember which survivors it has confirmed."""

    def state_files(self, versions: Sequence[int], after: int = 0) -> list[Path]:
        return []

    def _note_who_is_there(self) -> None:
        self._handshakes.advance()
        registry, ready = self._run.registry, self._handshakes.ready()
        registry.offline = {
            client for client, info in enumerate(registry.clients) if info.node not in ready
        }

    def _open(self, grid: Grid, wanted: int, reply_schema: Bundle) -> Nodes:
        self._nodes = Nodes(grid, self._deadline, self._traffic, self._folder.path)
        self._allow_replies(count_bytes(reply_schema))
        fleet = self._nodes.records.clients() if self._nodes.records else range(wanted)
        patience = min(self._deadline, NODE_PATIENCE_SECONDS)
        self._nodes.wait_until(lambda: len(self._nodes.online) >= wanted, patience, fleet)
        return self._nodes

    def _allow_replies(self, tensor_bytes: int) -> None:
        """Tell the gateway how large a reply may be. It refuses any that is much larger."""
        size = tensor_bytes + REPLY_MARGIN_BYTES
        if size > self._largest_reply and (records := self._nodes.records):
            records.open_run(self._nodes.grid.run.run_id, self._folder.path, size)
            self._largest_reply = size

    def _send_queue(self) -> None:
        """Send each device all its queued requests as one message, and take the replies in."""
        queue, self._queue = self._queue, []
        masked = sum(each.reply_bytes for each in queue if isinstance(each, Leg))
        plain = sum(count_bytes(each.schema()) for each in queue if isinstance(each, Agreement))
        self._allow_replies(max(masked, plain, count_bytes(self._run.strategy.upload_form())))
        orders = [Order(each.take, request) for each in queue for request in each.requests()]
        deliveries = Deliveries(self._nodes, self._run, self._batch)
        deliveries.send(orders, self._handshakes.ready())

        def all_have_answered() -> bool:
            self._handshakes.advance()  # so that a device that comes now is in the next round
            return deliveries.hand_over()

        self._nodes.wait_until(all_have_answered)

    def _batch(
        self, node: Node, requests: Sequence[Message], extra: RecordDict | None = None
    ) -> Message:
        content = pack_requests(self._assignment, requests, extra, self._held)
        # It expires, so that a slow device does not work through rounds that are long over.
        group = requests[0].metadata.group_id
        return Message(content, node.id, Batch.kind, ttl=self._deadline, group_id=group)

    def _name_of_init(self) -> str | None:
        """Return the name by which devices know the run that `init` names, if it ran on them."""
        return init_folder(self._settings).read_name_on_devices() if self._settings.init else None

    def _assign(self, model: Model, start: Start | None) -> Assignment:
        settings, name = self._settings, self._folder.name_on_devices
        if not name.exists():
            write_text(name, f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(6)}")
        known = {"pretrained": None, "mean": list(model.mean), "std": list(model.std)}
        return Assignment(
            run=name.read_text().strip(),
            strategy=settings.strategy,
            model=model.settings.model_copy(update=known),
            start=start.manifest.digest if start else None,
            init=self._name_of_init(),
            dataset=settings.dataset,
            encoding=model.encoding,
            train=settings.train,
            validation=settings.validation,
            seed=settings.seed,
            secure=self._run.options.is_masked,
            privacy=settings.privacy,
        )


def _shut_out() -> set[int]:
    records = FleetRecords.of_this_server()
    return records.shut_out() if records else set()


def _too_few_to_mask(joined: int, fleet: int, nodes: Nodes) -> RunError:
    lines = [
        f"{joined} of the fleet's {fleet} devices joined, and a masked sum needs "
        f"{threshold(0, fleet)}.",
        nodes.obstacles(),
    ]
    if joined + len(nodes.turned_away) < fleet:
        lines.append(
            "Start more of them, or begin a run with secure=false, which shows the server each "
            "device's update."
        )
    return RunError(" ".join(filter(None, lines)))
