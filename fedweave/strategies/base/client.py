"""Defines `ClientHalf`, the base of every method's client side."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from fedweave.core.tensors import Bundle, Tensors
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor

UNDECLARED = "its client half does not set `obstacle_to_dp_sgd = None`"


@dataclass(frozen=True, kw_only=True)
class ClientHalf(ABC):
    """Decides how a client trains and predicts.

    It holds only hyperparameters. Each call finds the learner at the initial weights, and `state`
    as the last accepted `train` returned it. Before the first, the state is empty.
    """

    private: ClassVar[tuple[str, ...]] = ()
    """The parts of the state that no reply holds or gives away."""

    is_federated: ClassVar[bool] = True
    """Whether it trains on its own data, and not on a simulation's `learner.data.pool`."""

    serves_newcomers_untrained: ClassVar[bool] = False
    """Whether `build_predictor` needs no state, so that a newcomer need not fine-tune."""

    copies_network: ClassVar[bool] = False
    """Whether it calls `frozen_body`. A network whose copy is not independent is then refused."""

    needs_plain_head: ClassVar[bool] = False
    """Whether the method takes the scores to be `head.weight` · features + `head.bias`."""

    needs_classes: ClassVar[bool] = True
    """Whether it works only under `task=classes`.

    False if it takes its loss from `learner.task`, and counts no classes. A subclass does not
    inherit False.
    """

    needs_sgd: ClassVar[str | None] = None
    """Why the method is wrong under Adam, if it is."""

    needs_frozen_body: ClassVar[bool] = False
    """Whether it works only under `model.tune=head`."""

    needs_trained_body: ClassVar[str | None] = None
    """Why the method has no point under `model.tune=head` or `model=linear`, if it has none."""

    follow_ups: ClassVar[int] = 0
    """The most follow-ups in a round. Under masks, a client joins no more sums than that."""

    obstacle_to_dp_sgd: ClassVar[str | None] = UNDECLARED
    """Why the method refuses `privacy.unit=record`.

    None if `train` reaches the examples only by one call of `fit`, whose loss takes each on its own
    and keeps nothing of it. A subclass does not inherit None.
    """

    noises_sums: ClassVar[bool] = False
    """Whether it protects records by `learner.mechanism`, and so needs no DP-SGD."""

    trains_alone: ClassVar[bool] = False
    """Whether it uploads nothing, and so protects records without any noise."""

    stores_examples: ClassVar[bool] = False
    """Whether its saved models hold single examples, so that no run with it is private."""

    def __init_subclass__(cls) -> None:
        cls.needs_classes = vars(cls).get("needs_classes", True)
        if "obstacle_to_dp_sgd" not in vars(cls):
            cls.obstacle_to_dp_sgd = cls.obstacle_to_dp_sgd or UNDECLARED

    @abstractmethod
    def train(self, learner: Learner, received: Bundle, state: Bundle) -> tuple[Bundle, Bundle]:
        """Train on what was received, and return the upload and the new state."""

    @abstractmethod
    def model(self, learner: Learner, received: Bundle, state: Bundle) -> Tensors:
        """Return the weights to predict with. Those left out are the initial ones."""

    def build_predictor(self, learner: Learner, received: Bundle, state: Bundle) -> Predictor:
        """Return what is scored and saved. Override this to add a decision rule to the weights."""
        return Predictor(self.model(learner, received, state))

    def trained_predictor(
        self, learner: Learner, received: Bundle, upload: Bundle, state: Bundle
    ) -> Predictor:
        """Return what `eval.after_training` scores.

        It is called right after `train`, with its results. A decision rule must have the same
        function as that of `build_predictor`.
        """
        return Predictor(learner.weights())

    def serve_newcomer(self, learner: Learner, received: Bundle) -> Predictor:
        """Fit a predictor for a client that never took part. Sent nothing, it trains alone."""
        if received and self.serves_newcomers_untrained:
            return self.build_predictor(learner, received, {})
        shared = received.get("model", {})
        learner.load(shared)
        if shared:  # first what was not shared, since a random head's gradients spoil a body
            own = (name for name in learner.layout.names if name not in shared)
            learner.fit(parameters=learner.parameters(own))
        learner.fit()
        return Predictor(learner.weights())

    def describe(self, learner: Learner) -> Bundle:
        """Return the statistics that this client reports in the handshake."""
        return {}
