"""Has a round's clients train, and aggregates their uploads."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from flwr.app import Message, MetricRecord

from fedweave.core.tensors import Bundle, Parts, same_parts
from fedweave.errors import RunError
from fedweave.federation import protocol
from fedweave.federation.exchanges.base import NoQuorumError
from fedweave.federation.exchanges.scores import ratio
from fedweave.federation.exchanges.summing import SummingExchange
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


@dataclass(frozen=True)
class Received:
    """Holds what a round's accepted replies gave: their total, or else each upload."""

    receipts: dict[int, Receipt]
    total: Total | None
    uploads: list[Upload]  # in client order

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

    def _requests(self) -> Iterator[Message]:
        strategy = self._strategy
        strategy.server_round = self.server_round
        is_noised = strategy.privacy.per_record and self._clients and self._has_uploads
        noise = self._spend(self._largest_first()) if is_noised else None
        previous: Bundle = {}
        kept: Parts = {}
        for block in strategy.in_blocks(self._largest_first()):
            for client, bundle in zip(block, strategy.send_to_each(block), strict=True):
                if not (self._summing or same_parts(bundle, previous)):
                    previous = bundle
                    kept = self._buffer.keep(protocol.as_received(bundle, strategy.transfer))
                self._sent[client] = kept
                request = self._message(client, bundle, Train, attempt=self.attempt, noise=noise)
                self._bytes_down += protocol.count_bytes(request)
                yield request

    def collect(self, replies: Iterable[Message]) -> Received:
        """Return what the good replies gave, without yet touching the strategy's state."""
        strategy = self._strategy
        try:
            return super().collect(replies)
        except RunError as error:
            if strategy.privacy.per_client:
                if isinstance(error, NoQuorumError) and not strategy.quorum:
                    return Received({}, None, [])  # a private round can do without clients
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
        self._buffer.close()
        self._sent, self._encoded = {}, {}
        for client, receipt in received.receipts.items():
            self._run.versions[client] = self.server_round if receipt.kept_state else 0
        return MetricRecord(
            {
                "train_loss": math.nan if strategy.privacy.per_record else received.loss,
                "bytes_up": self._bytes_up,
                "bytes_down": self._bytes_down,
                "sampled": len(self._clients),
                "failed": len(self.failures),
                **({"noise_multiplier": self._noise} if self._noise > 0 else {}),
                **self._unpaid,
                **strategy.figures(),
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
            receipt = self._keep(client, Trained.read(reply, self.schema(), transfer, held))
        elif self.unmask:
            receipt = Receipt.read(reply, held)
        else:
            upload = protocol.view_bundle(reply, self.schema(), transfer)
            receipt, loss = Receipt.read(reply, held), protocol.read_finite(reply, "train-loss")
            self._add(client, Contribution(upload, receipt.examples, loss))
        self._bytes_up += protocol.count_bytes(reply)
        return receipt

    def _weight_of(self, told: Receipt) -> int:
        return told.examples

    def _outcome(self, told: dict[int, Receipt], total: Total | None) -> Received:
        return Received(told, total, [self._uploads[client] for client in sorted(self._uploads)])

    def _forget_replies(self) -> None:
        super()._forget_replies()
        self._uploads = {}

    def _keep(self, client: int, trained: Trained) -> Receipt:
        if trained.loss > self._run.largest_loss:
            raise BadReplyError(f"its train-loss is {trained.loss:.3g}{protocol.DIVERGED}")
        sent, returned = self._sent[client], self._buffer.keep(trained.upload)
        self._uploads[client] = Upload(client, trained.examples, trained.loss, sent, returned)
        return trained.in_clear()
