"""Has every client score the model that it predicts with, or save it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from flwr.app import Message, MetricRecord

from fedweave.core.tensors import Bundle, Tensors, same_parts
from fedweave.federation import protocol
from fedweave.federation.exchanges.base import Exchange, Outcome
from fedweave.federation.exchanges.scores import pool_newcomers, pool_scores
from fedweave.federation.exchanges.summing import SummingExchange
from fedweave.federation.replies import Saved
from fedweave.federation.requests import BestRounds, Evaluate, SaveModel
from fedweave.federation.score_sheet import GLOBAL_MODEL, OWN_MODEL, TRAINED_MODEL, ScoreSheet
from fedweave.federation.scored import HISTOGRAMS, TALLIES, OwnScores, Scored
from fedweave.federation.state import RunState
from fedweave.federation.summation import Quantizer, Total, quantizer_for
from fedweave.federation.untrained import hands_out_whole_model
from fedweave.training.tasks.ranking import Floats, Histogram


class _WithPredictors(Exchange[Outcome]):
    def _bundles(self) -> Iterator[tuple[int, Bundle, bool]]:
        """Yield each online client, what it builds its predictor from, and if it is a newcomer."""
        strategy, newcomers = self._strategy, set(self._run.newcomers)
        strategy.server_round = self.server_round
        untrained = self._run.untrained() if strategy.personal else []
        if untrained and hands_out_whole_model(strategy):
            newcomers.update(untrained)
        shared = strategy.send_to_newcomer() if newcomers else {}
        for client in self._largest_first():
            is_new = client in newcomers
            yield client, shared if is_new else strategy.send_for_scoring(client), is_new


class Evaluation(_WithPredictors[MetricRecord], SummingExchange[MetricRecord]):
    consequence = "is not scored"

    def __init__(
        self, run: RunState, server_round: int, best_rounds: BestRounds | None = None
    ) -> None:
        super().__init__(run, server_round, run.registry.expected)
        self.contributors = [client for client in self._clients if client not in run.newcomers]
        self._best_rounds = best_rounds
        # By row, without masks. A small client fills few bins, and a `Summation` adds them all.
        self._histograms: dict[str, Floats] = {}

    def schema(self) -> Bundle:
        sheet = self._sheet
        nothing = Scored(sheet, sheet.rows).contribution(with_histograms=bool(self.unmask)).tensors
        return {part: {n: torch.as_tensor(t) for n, t in nothing[part].items()} for part in nothing}

    def _requests(self) -> Iterator[Message]:
        self._strategy.server_round = self.server_round
        beside = self._global_model()
        # The total, less the scores that the others tell, would be those that one site keeps.
        all_share = all(self._registry.clients[each].shares_scores for each in self.contributors)
        for client, bundle, is_new in self._alike_bundles() if self.unmask else self._bundles():
            part, sent = None, bundle
            if beside is not None and client not in self._run.newcomers:
                part = "model" if bundle.get("model") is beside else protocol.GLOBAL_PART
                sent = bundle | {part: beside}
            yield self._message(
                client,
                sent,
                Evaluate,
                global_part=part,
                best_rounds=self._best_rounds,
                as_newcomer=is_new,
                own_scores=all_share or not self.unmask,
            )

    def _alike_bundles(self) -> Iterator[tuple[int, Bundle, bool]]:
        """Give all contributors also what a site without training examples gets, if that differs.

        Masks cancel only among clients that were sent the same.
        """
        bundles, apart = list(self._bundles()), self._run.newcomers
        untrained = [(c, bundle) for c, bundle, is_new in bundles if is_new and c not in apart]
        both = None
        if untrained:
            site, theirs = untrained[0]
            usual = self._strategy.send_for_scoring(site)
            if not same_parts(usual, theirs):
                both = usual | {protocol.FOR_UNTRAINED + part: theirs[part] for part in theirs}
        for client, bundle, is_new in bundles:
            yield client, bundle if both is None or client in apart else both, is_new

    def _outcome(self, told: dict[int, OwnScores], total: Total | None) -> MetricRecord:
        """Return the metrics pooled over the clients, and the scores of those that tell."""
        sums = total.sums if total else self.schema()
        counts = {row: each.numpy() for row, each in sums.get(HISTOGRAMS, {}).items()}
        histograms = {row: Histogram.of_dense(c) for row, c in (counts | self._histograms).items()}
        pooled = self._sheet.rows_of(sums[TALLIES]["scores"].tolist(), histograms)
        newcomers, clients = self._run.newcomers, self._strategy.clients
        apart = {client: told.pop(client) for client in sorted(newcomers) if client in told}
        metrics = pool_scores(self._sheet, pooled, told, clients)
        if withheld := [client for client, own in told.items() if not self._is_summed(own)]:
            metrics["scores_withheld"] = withheld
        if newcomers:
            metrics.update(pool_newcomers(self._sheet, apart, clients))
        return metrics

    def _make_quantizer(self) -> Quantizer:
        members = map(self._member, self.contributors)
        sizes = [info.test + info.validation for info in members]
        quantizer = quantizer_for(sizes, weighting={TALLIES: "none", HISTOGRAMS: "none"})
        # A count is at most the number of examples, so one word holds it exactly.
        narrow = tuple(f"{HISTOGRAMS}/{row}" for row, _ in self._sheet.histograms({}))
        return quantizer.model_copy(update={"narrow": narrow})

    def _weight_of(self, told: OwnScores) -> int:
        return sum(told.examples.values()) if self._is_summed(told) else 0

    def _is_summed(self, told: OwnScores) -> bool:
        """Tell whether a client is in the total. Only masks can hide a private site in it."""
        return bool(self.unmask or told.rows)

    def _read(self, client: int, reply: Message) -> OwnScores:
        info = self._member(client)
        sizes = {"test": info.test, "validation": info.validation}
        sheet = self._sheet
        if client in self._run.newcomers:
            return OwnScores(
                sizes, Scored.read(reply, sizes, replace(sheet, models=[OWN_MODEL])).rows
            )
        if self.unmask or OwnScores.are_withheld(reply):
            return OwnScores.read(reply, sizes, sheet)
        scored = Scored.read(reply, sizes, sheet)
        self._add(client, scored.contribution(with_histograms=False))
        for row, histogram in sheet.histograms(scored.summed_rows()):
            if row not in self._histograms:
                self._histograms[row] = np.zeros(histogram.size)
            histogram.add_to(self._histograms[row])
        return scored.in_clear()

    def _forget_replies(self) -> None:
        super()._forget_replies()
        self._histograms = {}

    @cached_property
    def _sheet(self) -> ScoreSheet:
        options = self._run.options
        models = [OWN_MODEL, TRAINED_MODEL] if options.after_training else [OWN_MODEL]
        models += [] if self._global_model() is None else [GLOBAL_MODEL]
        return ScoreSheet.of(self._run.task, options, models)

    def _global_model(self) -> Tensors | None:
        """Return the global model if the clients have personal ones beside it."""
        return self._strategy.global_model() if self._strategy.personal else None


class Saving(_WithPredictors[dict[int, Saved]]):
    consequence = "has not saved its model"

    def __init__(
        self, run: RunState, server_round: int, best_rounds: BestRounds, only: Sequence[int] = ()
    ) -> None:
        super().__init__(run, server_round, only or run.registry.expected)
        self.best_rounds = best_rounds

    def _requests(self) -> Iterator[Message]:
        for client, bundle, is_new in self._bundles():
            yield self._message(
                client, bundle, SaveModel, best_rounds=self.best_rounds, as_newcomer=is_new
            )

    def missed_one_who_is_back(self) -> bool:
        gone = protocol.OFFLINE, protocol.DROPPED_OUT
        missed = {client for client, reason in self.refused.items() if reason in gone}
        return bool(missed - self._registry.offline)

    def collect(self, replies: Iterable[Message]) -> dict[int, Saved]:
        return self._accept(replies)

    def _read(self, client: int, reply: Message) -> Saved:
        return Saved.read(reply)
