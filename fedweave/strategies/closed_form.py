"""Fits a Gaussian head on a frozen body, from sums that each client adds to once.

With the class means M and the pooled covariance Σ of the features, row c of the head is Σ⁻¹M_c and
its bias is −½ M_cᵀΣ⁻¹M_c + log π_c. Each client takes the prior π from its own class counts. Sums
do not depend on who holds which image, so this is the head that the pooled data would give.
Fed3R (Fanì et al., 2024) does the same with ridge regression, and has no prior.

A round is three sums. The counts decide what is withheld. The sums of features give candidate
heads. Their losses choose how far Σ is shrunk, and the temperature that divides the scores.
Under record-level privacy, the three noised sums of `noised_head` take their place.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch.nn.functional import cross_entropy, linear

from fedweave.core.settings.values import Count, NonNegative, Positive, PositiveShare
from fedweave.core.tensors import Bundle, Tensors
from fedweave.errors import RunError
from fedweave.federation.quantizer import Weighting
from fedweave.strategies.base import noised_head
from fedweave.strategies.base.client import ClientHalf
from fedweave.strategies.base.gaussian_head import (
    Candidates,
    gaussian_head,
    sums_of,
    training_losses,
    validation_losses,
)
from fedweave.strategies.base.prior import with_prior
from fedweave.strategies.base.summing import SummingServer, Total
from fedweave.strategies.base.withholding import Floors, from_blocks, in_blocks, spare_of
from fedweave.training.learner import Learner
from fedweave.training.mechanisms import GaussianSums
from fedweave.training.predictors import Predictor

SCALES = [2 ** (-step / 4) for step in range(21)]  # from 1 to 1/32
SHRINKAGE_ALONE = 0.9  # a few images say little of a covariance
TRIES = 5  # at the sums of features, each on terms that bear the loss of more clients

# Each names what the server sends for an exchange, and what the clients return.
COUNTS, SUMS, LOSSES = "counts", "sums", "losses"
SURVEY, NOISED_SUMS, EXCESS = "survey", "noised sums", "excess"
SHARES = {
    SURVEY: noised_head.SURVEY_SHARE,
    NOISED_SUMS: noised_head.SUMS_SHARE,
    EXCESS: noised_head.CALIBRATION_SHARE,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ask:
    """Describes one exchange, and what follows if it has a total and if it has none."""

    part: str | None  # None only calls the roll
    clients: list[int]  # of a follow-up
    then: Callable[[Tensors, list[int]], "Ask | None"]  # given the total, and who is in it
    form: Tensors = field(default_factory=dict)
    sent: Tensors = field(default_factory=dict)
    survivors: int = 0  # the fewest clients whose total may be seen
    otherwise: Callable[[], "Ask | None"] = lambda: None


@dataclass(kw_only=True, eq=False)
class ClosedForm(SummingServer):
    shrinkage: PositiveShare | None = None
    temperature: Positive | None = None
    smoothing: Positive = 0.1
    min_examples: Count = 5
    examples_per_feature: NonNegative = 8.0

    obstacle_to_privacy = "its clients send sums over their examples, and not a model"
    broadcast_parts = ("model",)
    exact_parts = ("model",)  # it is solved for once, and no later round would mend it
    planned_rounds = 1
    weighting: ClassVar[Mapping[str, Weighting]] = dict.fromkeys(
        (COUNTS, SUMS, LOSSES, *SHARES), "none"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._floors = Floors(self.min_examples, self.examples_per_feature)
        self._pending: Ask | None = None  # only within a round, so no checkpoint needs it
        self._is_asked = False  # whether `follow_up` has handed that out
        self._present: list[int] = []  # at this round's first exchange
        self._figures: dict[str, float] = {}  # of the latest fit

    def shared(self) -> tuple[str, ...]:
        return self.layout.head

    def initial_state(self) -> Bundle:
        self._pending, sums = None, self._no_sums()
        return {
            "sums": {"counts": sums["counts"]} if self.privacy.per_record else sums,
            "model": {name: torch.zeros_like(self.initial[name]) for name in self.shared()},
            "server": {"counted": torch.zeros(self.clients, dtype=torch.bool)},
        }

    def wanted(self, clients: Sequence[int]) -> list[int]:
        """Ask all, whoever was drawn: each sends once, and a larger sum withholds less."""
        if self._pending:
            return self._pending.clients
        return [client for client, info in enumerate(self.members) if info.train]

    def upload_form(self) -> Bundle:
        ask = self._ask()
        return {ask.part: ask.form} if ask.part else {}

    def send(self, client: int) -> Bundle:
        ask = self._ask()
        return self.broadcast() | ({ask.part: ask.sent} if ask.part else {})

    def send_for_scoring(self, client: int) -> Bundle:
        return self.broadcast()

    def least_survivors(self, cohort: int) -> int:
        return self._pending.survivors if self._pending else 0

    def release_share(self) -> float:
        return SHARES[self._ask().part or ""]

    def apply(self, total: Total) -> None:
        ask = self._ask()
        if not self._pending:
            self._present = total.clients
        if len(total.clients) < ask.survivors:
            self.abandon()
        else:
            self._is_asked = False
            self._pending = ask.then(total.sums.get(ask.part or "", {}), total.clients)

    def abandon(self) -> None:
        self._is_asked = False
        self._pending = self._ask().otherwise()

    def follow_up(self) -> list[int]:
        if self._is_asked:  # and no client took part
            self.abandon()
        self._is_asked = self._pending is not None
        return self._pending.clients if self._pending else []

    def figures(self) -> dict[str, float | list[int]]:
        if self.privacy.per_record or not self._counted.any():
            return {**self._figures}
        unseen = (self.state["sums"]["counts"] == 0).nonzero().flatten().tolist()
        examples = self._withheld_examples()
        return {**self._figures, "withheld_classes": unseen, "withheld_examples": examples}

    def is_complete(self) -> bool:
        if self.privacy.per_record:  # whoever was asked has spent its budget
            return bool(self._counted.any())
        return int((self.may_train() & ~self._counted).sum()) < self.least_cohort

    def global_model(self) -> Tensors:
        counts = self.state["sums"]["counts"]
        return self.initial | with_prior(self.state["model"], counts, self.smoothing)

    @property
    def _counted(self) -> torch.Tensor:
        return self.state["server"]["counted"]

    def _ask(self) -> Ask:
        """Return the exchange that is under way, or else the one that opens a round."""
        if self._pending:
            return self._pending
        if self.privacy.per_record:
            form = noised_head.survey_form(self.layout.features)
            return Ask(SURVEY, [], self._take_survey, form)
        if self.state and self._counted.any():
            return Ask(None, [], self._take_roll)
        return self._ask_counts([])

    # Without noise

    def _take_roll(self, _: Tensors, clients: list[int]) -> Ask | None:
        late = [client for client in clients if not self._counted[client]]
        return self._ask_counts(late) if len(late) >= self.least_cohort else None

    def _ask_counts(self, clients: list[int]) -> Ask:
        form = self._floors.tell(torch.zeros(self.layout.classes))
        return Ask(COUNTS, clients, self._ask_sums, form)

    def _ask_sums(self, told: Tensors, clients: list[int], tries: int = 1, lost: int = 0) -> Ask:
        sizes = [self.members[client].train for client in clients]
        terms = self._floors.terms(told, sizes, self.layout.features, lost)
        most_lost = len(clients) - self.least_cohort

        def again() -> Ask | None:
            if terms.spare >= most_lost:
                self._go_without_sums()
                return None
            more = most_lost if tries + 1 == TRIES else min(most_lost, 3 * terms.spare + 1)
            return self._ask_sums(told, clients, tries + 1, more)

        form, survivors = in_blocks(self._no_sums(), terms.blocks), len(clients) - terms.spare
        sent = {"pooled": terms.pooled, "blocks": torch.tensor(terms.blocks)}
        return Ask(SUMS, clients, self._take_sums, form, sent, survivors, again)

    def _take_sums(self, total: Tensors, clients: list[int]) -> Ask | None:
        sums, blocks = self._floors.add(self.state["sums"], from_blocks(total))
        self._figures = {"product_blocks": len(total["products"])}
        self._count(clients, sums)
        self._tell_what_is_missing()
        if self.shrinkage and self.temperature:
            self._fit(self.shrinkage, self.temperature)
            return None
        candidates = Candidates.of(sums, self.shrinkage, self.temperature, blocks)
        self._fit(*candidates.choose())
        scoring = [client for client in self._present if self._counted[client]]
        sizes = [self.members[client].train for client in scoring]
        if sum(sizes) < self.min_examples:
            return None

        def take_losses(total: Tensors, _: list[int]) -> None:
            self._fit(*candidates.choose(total["table"]))

        survivors = len(scoring) - spare_of(sizes, lambda left: left >= self.min_examples)
        form = {"table": candidates.estimates}
        return Ask(LOSSES, scoring, take_losses, form, candidates.tensors, survivors)

    def _fit(self, shrinkage: float, temperature: float) -> None:
        self.state |= {"model": gaussian_head(self.state["sums"], shrinkage, temperature)}
        self._figures |= {"shrinkage": shrinkage, "temperature": temperature}

    def _tell_what_is_missing(self) -> None:
        counts, rule = self.state["sums"]["counts"], f"strategy.min_examples={self.min_examples}"
        withheld, classes = self._withheld_examples(), int((counts > 0).sum())
        if not classes or (classes == 1 and withheld and self.is_complete()):
            raise RunError(
                f"Fewer than two classes have {rule} training examples, so no head can be fitted. "
                "A smaller sum would give its examples away. Lower that key only for public data."
            )
        if withheld:
            log.warning(
                "Round %d: the head is fitted without %d of the training examples, since a sum "
                "would have held fewer than %s of their class.",
                *(self.server_round, withheld, rule),
            )
        if self.is_complete() and (late := (self.may_train() & ~self._counted).nonzero()).numel():
            log.warning(
                "The head is fitted without clients %s, since a masked sum of their own needs %d.",
                *(late.flatten().tolist(), self.least_cohort),
            )

    def _withheld_examples(self) -> int:
        sizes = torch.tensor([info.train for info in self.members])
        return max(0, round(float(sizes[self._counted].sum() - self.state["sums"]["counts"].sum())))

    def _no_sums(self) -> Tensors:
        nothing = torch.zeros(0, self.layout.features), torch.zeros(0, dtype=torch.int64)
        return sums_of(*nothing, self.layout.classes)

    # With noise

    def _take_survey(self, survey: Tensors, clients: list[int]) -> Ask:
        frame = noised_head.frame_of(survey)
        form = noised_head.sums_form(self.layout.features, self.layout.classes)
        then = partial(self._take_noised_sums, frame)
        return Ask(NOISED_SUMS, clients, then, form, frame, otherwise=self._go_without_sums)

    def _take_noised_sums(self, frame: Tensors, sums: Tensors, clients: list[int]) -> Ask | None:
        self._count(clients, {"counts": sums["counts"].clamp(min=1)})
        shrinkage = self.shrinkage or noised_head.SHRINKAGE
        trial, first = noised_head.trial_head(frame, sums, shrinkage)

        def fit(temperature: float) -> None:
            head = {
                f"head.{name}": trial[name] * (first / temperature) for name in ("weight", "bias")
            }
            self.state |= {"model": head}
            self._figures |= {"shrinkage": shrinkage, "temperature": temperature}

        def take_excess(total: Tensors, _: list[int]) -> None:
            fit(first * noised_head.calibrating_factor(total["excess"]))

        fit(self.temperature or first)
        form = {"excess": torch.zeros(len(noised_head.OCTAVES), dtype=torch.float64)}
        return None if self.temperature else Ask(EXCESS, clients, take_excess, form, trial)

    # Either way

    def _count(self, clients: list[int], sums: Tensors) -> None:
        counted = self._counted.index_fill(0, torch.tensor(clients), True)
        self.state |= {"sums": sums, "server": {"counted": counted}}

    def _go_without_sums(self) -> None:
        if not self._counted.any():
            raise RunError(
                f"Round {self.server_round}: too few clients sent their sums, so there is no head."
            )


@dataclass(frozen=True, kw_only=True)
class ClosedFormClient(ClientHalf):
    temperature: Positive | None = None
    smoothing: Positive = 0.1
    min_examples: Count = 5
    examples_per_feature: NonNegative = 8.0

    needs_plain_head = needs_frozen_body = noises_sums = True
    follow_ups = TRIES + 2  # the counts after a roll call, and the losses

    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        learner.load(self.model(learner, received, state))
        learner.mean_loss = torch.zeros(())
        if learner.mechanism:
            return _noised_upload(learner, learner.mechanism, received), {}
        floors = Floors(self.min_examples, self.examples_per_feature)
        if SUMS in received:
            return {SUMS: self._sums(learner, floors, received[SUMS])}, {}
        if LOSSES in received:
            return {LOSSES: {"table": self._losses(learner, received[LOSSES])}}, {}
        features, labels = learner.features()
        if len(labels) >= self.min_examples:  # or the loss would tell which examples they are
            learner.mean_loss = cross_entropy(learner.network.head(features).detach(), labels)
        if COUNTS in received:
            return {COUNTS: floors.tell(learner.class_counts(), learner.is_exposed)}, {}
        return {}, {}

    def _sums(self, learner: Learner, floors: Floors, sent: Tensors) -> Tensors:
        """Sum what the terms allow. An unmasked device is a sum of its own, with its own floors."""
        features, labels = learner.features()
        pooled, blocks = sent["pooled"], int(sent["blocks"])
        is_sent = (learner.class_counts() >= self.min_examples) | (
            pooled & (not learner.is_exposed)
        )
        rows = is_sent[labels]
        sums = sums_of(features[rows], labels[rows], learner.layout.classes)
        if learner.is_exposed:
            own_blocks = floors.blocks(int(rows.sum()), learner.layout.features)
            sums = from_blocks(in_blocks(sums, own_blocks))
        return in_blocks(sums, blocks)

    def _losses(self, learner: Learner, candidates: Tensors) -> torch.Tensor:
        least, seen = self.min_examples if learner.is_exposed else 0, candidates["seen"]
        table = torch.zeros(len(candidates["weights"]), len(candidates["factors"])).double()
        splits = {training_losses: learner.data.train, validation_losses: learner.data.validation}
        for losses, examples in splits.items():
            if seen[labels := examples.labels[examples.rows]].sum() >= least:
                table += losses(candidates, learner.features_of(examples), labels)
        return table

    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        return with_prior(received["model"], learner.class_counts(), self.smoothing)

    def serve_newcomer(self, learner: Learner, received: Bundle) -> Predictor:
        """Scale the head to fit this client's examples, which it has not seen, and add the prior.

        The head may be too sure of images unlike the members'. A client that is sent nothing fits
        such a head to its own images.
        """
        features, labels = (each.cpu() for each in learner.features())
        counts = learner.class_counts().cpu()
        if received:
            shared = {name: tensor.cpu() for name, tensor in received["model"].items()}
            heads = [{name: scale * shared[name] for name in shared} for scale in SCALES]
        else:
            sums = sums_of(features, labels, len(counts))
            chosen = Candidates.of(sums, SHRINKAGE_ALONE, self.temperature).choose()
            heads = [gaussian_head(sums, *chosen)]

        def loss(head: Tensors) -> float:
            scores = linear(features, head["head.weight"], head["head.bias"])
            return float(cross_entropy(scores, labels))

        best = min((with_prior(head, counts, self.smoothing) for head in heads), key=loss)
        return Predictor(learner.to_device(best))


def _noised_upload(learner: Learner, mechanism: GaussianSums, received: Bundle) -> Bundle:
    (features, labels), classes = learner.features(), learner.layout.classes
    if frame := received.get(NOISED_SUMS):
        return {NOISED_SUMS: noised_head.noised_sums(mechanism, frame, features, labels, classes)}
    if trial := received.get(EXCESS):
        return {EXCESS: noised_head.noised_excess(mechanism, trial, features, labels, classes)}
    return {SURVEY: noised_head.noised_survey(mechanism, features)}
