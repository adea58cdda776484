"""Counts the bytes of a simulation's messages, and the time that its training takes."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict

from fedweave.core.settings.run import Settings
from fedweave.core.tensors import count_bytes
from fedweave.federation import protocol
from fedweave.federation.exchanges.base import Exchange
from fedweave.federation.exchanges.training import Training
from fedweave.federation.mask_messages import MASKS
from fedweave.federation.replies import Reply
from fedweave.federation.state import RunState
from fedweave.federation.traffic import (
    ENVELOPE_BYTES,
    sends_starting_weights,
    value_bytes,
    wire_bytes,
)
from fedweave.models.model import Model
from fedweave.training.work import Work

WORK = "work"  # a record of a simulated reply, which only the clock reads

# A simulated request's own text holds this machine's paths, and rounds that were committed by its
# clock. So it counts as the usual size of a device's.
REQUEST_BYTES = 600
INTRODUCTION_BYTES = 200  # likewise, since it names the hardware

Send = Callable[[Iterator[Message]], Iterator[Message]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WithWork:
    """Adds to a simulated client's reply what it has computed. A device never tells that."""

    reply: Reply
    work: Work

    def to_content(self) -> RecordDict:
        content = self.reply.to_content()
        content[WORK] = MetricRecord(vars(self.work))
        return content


class Trips:
    """Stands between the simulated clients and the exchanges, as a network would."""

    def __init__(self, run: RunState) -> None:
        assert run.clock
        self._registry, self._strategy = run.registry, run.strategy
        self._clock, self._traffic = run.clock, run.traffic
        self._client_at = {info.node: client for client, info in run.registry.joined.items()}

    def set_up(self, settings: Settings, model: Model, is_resumed: bool) -> None:
        """Charge what comes before round 1. To the simulated clients, a run never broke off."""
        weights = 0
        if sends_starting_weights(settings):
            weights = count_bytes({"weights": model.starting_weights()})
        for client, info in enumerate(self._registry.clients):
            self._clock.set_up(client, weights, info.train if settings.model.tune == "head" else 0)
            if not is_resumed:
                told = 0 if self._registry.is_masked else count_bytes(info.statistics)
                self._traffic.add(down=ENVELOPE_BYTES + REQUEST_BYTES + weights)
                self._traffic.add(up=ENVELOPE_BYTES + INTRODUCTION_BYTES + told)

    def make(
        self, exchange: Exchange[Any], requests: Iterable[Message], send: Send
    ) -> Iterator[Message]:
        """Send an exchange's requests, or those of a step of its masks. Yield timely replies."""
        if isinstance(exchange, Training):
            yield from self._make_timed(exchange, requests, send)
            return
        for reply in send(map(self._count_request, requests)):
            self._count_reply(reply)
            yield reply

    def _make_timed(
        self, training: Training, requests: Iterable[Message], send: Send
    ) -> Iterator[Message]:
        clock, downloads, durations = self._clock, dict[int, int](), dict[int, float]()

        def note(request: Message) -> Message:
            client = self._client_at[request.metadata.dst_node_id]
            # As if scoring had brought it nothing, so that `eval.every` changes no time.
            is_training = request.metadata.message_type == protocol.TRAIN
            payload = training.bytes_down_of(client) if is_training else 0
            downloads[client] = REQUEST_BYTES + _framed(request, payload)
            return self._count_request(request)

        clock.begin_trip(training.server_round, self._strategy.wanted(training.cohort.clients))
        is_any_in_time = False
        for reply in send(map(note, requests)):
            client, work = self._client_at[reply.metadata.src_node_id], self._count_reply(reply)
            up = (
                ENVELOPE_BYTES if reply.has_error() else _framed(reply, protocol.count_bytes(reply))
            )
            durations[client] = clock.duration(client, downloads[client], work, up)
            if clock.is_in_time(client, durations[client]) or reply.has_error():
                is_any_in_time = True
                yield reply
        if durations and not is_any_in_time:
            log.warning(
                "No client met deadline=%g. The quickest request took %.3g s of simulated time.",
                *(clock.deadline, min(clock.from_now(*each) for each in durations.items())),
            )
        clock.end_trip(durations)

    def _count_request(self, request: Message) -> Message:
        self._traffic.add(down=REQUEST_BYTES + wire_bytes(request, without=("config",)))
        return request

    def _count_reply(self, reply: Message) -> Work:
        """Count a reply, and take out of it the work that it tells of."""
        told: Any = {} if reply.has_error() else reply.content.pop(WORK, {})
        self._traffic.add(up=wire_bytes(reply))
        return Work(**told)


def _framed(message: Message, payload: int) -> int:
    """Count the bytes that take time: the envelope, the masks' keys and the tensors' values."""
    masks = message.content.get(MASKS)
    keys = sum(map(value_bytes, masks.values())) if isinstance(masks, ConfigRecord) else 0
    return ENVELOPE_BYTES + keys + payload
