"""Has a round's clients train, and aggregates their uploads."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

from flwr.app import Message, MetricRecord

from fedweave.core.tensors import Bundle, Parts, same_parts
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.codecs.base import shapes_of
from fedweave.federation.codecs.uploads import Uplink, read_bases
from fedweave.federation.exchanges.base import NoQuorumError
from fedweave.federation.exchanges.summing import SummingExchange
from fedweave.federation.figures import mean_figures, server_figures
from fedweave.federation.privacy import UNPAID, private_upload
from fedweave.federation.protocol import BadReplyError
from fedweave.federation.registry import needed_for
from fedweave.federation.replies import Receipt, Trained
from fedweave.federation.requests import Train
from fedweave.federation.spill import SpillBuffer
from fedweave.federation.state import Cohort, RunState
from fedweave.federation.strategy import SummingStrategy, Upload
from fedweave.federation.summation import (
    Contribution,
    Quantizer,
    Total,
    narrow_tensors,
    quantizer_for,
)
from fedweave.training.tasks.base import ratio


@dataclass(frozen=True)
class Received:
    """Holds what a round's accepted replies gave: their total, or else each upload."""

    receipts: dict[int, Receipt]
    total: Total | None
    uploads: list[Upload]  # in client order
    losses: dict[int, float]  # by client, unless they were masked

    @property
    def is_empty(self) -> bool:
        return not self.receipts

    @property
    def loss(self) -> float:
        if self.total:
            return self.total.loss
        examples = sum(upload.examples for upload in self.uploads)
        return ratio(sum(upload.loss * upload.examples for upload in self.uploads), examples)


class Training(SummingExchange[Received]):
    consequence = "is left out"
    is_training = True

    def __init__(self, run: RunState, cohort: Cohort) -> None:
        super().__init__(run, cohort.server_round, [])
        strategy = run.strategy
        self._has_uploads = any(strategy.upload_form().values())  # or else records cost nothing
        is_summed = strategy.needs_only_sums and not strategy.privacy.per_client
        self._summing = cast(SummingStrategy, strategy) if is_summed else None
        self._noise = math.nan
        self._enlist(cohort)
        self._buffer = SpillBuffer(run.scratch)
        self._sent: dict[int, Parts] = {}
        self._uploads: dict[int, Upload] = {}
        self._losses: dict[int, float] = {}
        self._downloads: dict[int, int] = {}  # bytes, by client
        self._on_rounded: set[int] = set()  # whose model is summed as a change to a float16 one
        self._bytes_down = self._bytes_up = 0

    def _enlist(self, cohort: Cohort) -> None:
        """Ask those of the cohort that the strategy wants, and that the budget has room for."""
        run, wanted = self._run, self._strategy.wanted(cohort.clients)
        payers: list[int] | None = wanted
        if run.accountant and (self._has_uploads or self._strategy.privacy.per_client):
            payers = run.accountant.payers(run, cohort, wanted)
        self.cohort, self._clients, self._is_paid = cohort, payers or [], payers is not None
        self._unpaid = {} if payers == wanted else {UNPAID: len(wanted) - len(self._clients)}
        self.contributors = self._clients if self._summing else []

    def replace_offline(self) -> bool:
        before, cohort = set(self._clients), self._run.with_stand_ins(self.cohort)
        if cohort != self.cohort and not cohort.step:  # a follow-up needs its round's own clients
            self._enlist(cohort)
        return not before.issuperset(self._clients)

    def schema(self) -> Bundle:
        return self._strategy.upload_form()

    def needed(self) -> int:
        strategy, cohort = self._strategy, len(self._clients)
        return max(needed_for(strategy.quorum, cohort), strategy.least_survivors(cohort))

    def sent_to_all(self) -> Bundle:
        """Return what a summing strategy has sent, before any rounding."""
        return dict(next(iter(self._sent.values()), {}))

    def base_of(self, client: int) -> Bundle:
        """Return what a client's decoded upload differs from by the client's own change."""
        sent = dict(self._sent[client])
        return protocol.as_received(sent, self._strategy.transfer) if self._summing else sent

    def bytes_down_of(self, client: int) -> int:
        """Count the payload that a client needs to train, even if scoring has brought it ahead."""
        return self._downloads[client]

    def note_trained(self, clients: Iterable[int]) -> None:
        """Note that these clients' uploads count, and so that they hold what they were sent."""
        if self._run.downlink:
            self._run.downlink.note_trained(clients)

    def _requests(self) -> Iterator[Message]:
        strategy = self._strategy
        strategy.server_round = self.server_round
        is_noised = strategy.privacy.per_record and self._clients and self._has_uploads
        noise = self._spend(self._largest_first()) if is_noised else None
        previous: Bundle = {}
        kept: Parts = {}
        is_alike = self._summing and strategy.transfer == "float32"  # or no upload needs its base
        own = {"attempt": self.attempt, "noise": noise, "is_summed": bool(self._summing)}
        for block in strategy.in_blocks(self._largest_first()):
            for client, bundle in zip(block, strategy.send_to_each(block), strict=True):
                if not ((is_alike and kept) or same_parts(bundle, previous)):
                    previous, kept = bundle, self._buffer.keep(bundle)
                self._sent[client] = kept
                request = self._message(client, bundle, Train, **own)
                self._downloads[client] = protocol.count_bytes(request) + self._spared[client]
                self._bytes_down += self._downloads[client]
                yield request

    def collect(self, replies: Iterable[Message]) -> Received:
        """Return what the good replies gave, without yet touching the strategy's state."""
        strategy = self._strategy
        try:
            return super().collect(replies)
        except RunError as error:
            if strategy.privacy.per_client:
                if isinstance(error, NoQuorumError) and not strategy.quorum:
                    return Received({}, None, [], {})  # a private round can do without clients
                if self._run.accountant:
                    self._run.accountant.note_failed_draw()
            raise

    def aggregate(self, received: Received) -> MetricRecord:
        """Update the strategy, and move each of these clients on to its new state."""
        strategy = self._strategy
        strategy.server_round = self.server_round
        if strategy.privacy.per_client and self._is_paid:
            noise, expected = self._spend(self._clients), self.cohort.expected
            strategy.update([private_upload(strategy, received.uploads, expected, noise)])
        elif self._summing and received.total:
            self._summing.apply(received.total)
        elif received.uploads:
            strategy.update(received.uploads)
        if self._unpaid and self._run.accountant:
            self._run.accountant.warn_of_unpaid(self.cohort, self._unpaid[UNPAID])
        self.note_trained(received.receipts)
        self._buffer.close()
        self._sent, self._encoded = {}, {}
        for client, receipt in received.receipts.items():
            self._run.versions[client] = self.server_round if receipt.kept_state else 0
        return MetricRecord(
            {
                "train_loss": math.nan if strategy.privacy.per_record else received.loss,
                **mean_figures((r.examples, r.figures) for r in received.receipts.values()),
                "bytes_up": self._bytes_up,
                "bytes_down": self._bytes_down,
                "sampled": len(self._clients),
                "failed": len(self.failures),
                **({"noise_multiplier": self._noise} if self._noise > 0 else {}),
                **self._unpaid,
                **server_figures(strategy.figures()),
            }
        )

    def _spend(self, clients: Sequence[int]) -> float:
        """Charge a release to the run's budget, and return its noise multiplier."""
        run, given = self._run, self._strategy.privacy.noise_multiplier
        noise = run.accountant.spend(run, self.cohort, clients) if run.accountant else given
        assert noise
        self._noise = noise
        return noise

    def _make_quantizer(self) -> Quantizer:
        assert self._summing
        strategy = self._summing
        return quantizer_for(
            [self._member(client).train for client in self._clients],
            narrow_tensors(self.schema(), strategy.state, strategy.layout.parameters),
            strategy.weighting,
            self._run.largest_loss,
        )

    def _read(self, client: int, reply: Message) -> Receipt:
        held, transfer = self._member(client).train, self._strategy.transfer
        if not self._summing:
            receipt = self._keep(client, Trained.read(reply, self._decode(client, reply), held))
        elif self.unmask:
            receipt = Receipt.read(reply, held)
        else:
            upload: protocol.Values
            if transfer == "float32":
                upload = protocol.view_bundle(reply, self.schema())
            else:
                upload = self._decode(client, reply)
            receipt, loss = Receipt.read(reply, held), protocol.read_finite(reply, "train-loss")
            self._add(client, Contribution(upload, receipt.examples, loss))
            self._losses[client] = loss
        if transfer == "float16" and (self.unmask or read_bases(reply).get("model") == "model"):
            self._on_rounded.add(client)
        self._bytes_up += protocol.count_bytes(reply)
        return receipt

    def _decode(self, client: int, reply: Message) -> Bundle:
        is_rounded = self._summing and self._strategy.transfer == "float16"
        base = self.base_of(client) if is_rounded else self._sent[client]
        return self._uplink.read(reply, self._strategy.upload_form_of(client), base)

    @cached_property
    def _uplink(self) -> Uplink:
        shapes = shapes_of(self._strategy.initial, self._strategy.layout.parameters)
        return Uplink(self._run.options, shapes, bool(self._summing))

    def _restore_rounding(self, total: Total, told: dict[int, Receipt]) -> None:
        """Add to a sum what float16 took from the model on its way down.

        A masked client knows only the rounded model, and masks must change no bit.
        """
        assert self._summing
        is_weighted = self._summing.weighting.get("model") != "none"
        weights, sent = Counter[int](), {id(each): each for each in self._sent.values()}
        for client in self._on_rounded & told.keys():
            weights[id(self._sent[client])] += told[client].examples if is_weighted else 1
        for key in filter(weights.get, sent):
            self._uplink.restore_rounding(total.sums, sent[key], weights[key])

    def _weight_of(self, told: Receipt) -> int:
        return told.examples

    def _outcome(self, told: dict[int, Receipt], total: Total | None) -> Received:
        if total and self._on_rounded:
            self._restore_rounding(total, told)
        uploads = [self._uploads[client] for client in sorted(self._uploads)]
        return Received(told, total, uploads, self._losses)

    def _forget_replies(self) -> None:
        super()._forget_replies()
        self._uploads, self._losses = {}, {}

    def _keep(self, client: int, trained: Trained) -> Receipt:
        if trained.loss > self._run.largest_loss:
            raise BadReplyError(f"its train-loss is {trained.loss:.3g}{protocol.DIVERGED}")
        sent, returned = self._sent[client], self._buffer.keep(trained.upload)
        self._uploads[client] = Upload(client, trained.examples, trained.loss, sent, returned)
        self._losses[client] = trained.loss
        return trained.in_clear()
