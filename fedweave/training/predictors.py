"""What a client predicts with: it is scored, saved, and loaded again by `fedweave predict`."""

from dataclasses import dataclass

from fedweave.models.decision_rule import DecisionRule as DecisionRule
from fedweave.tensors import Tensors


@dataclass(frozen=True)
class Predictor:
    weights: Tensors  # those left out are the initial ones
    rule: DecisionRule | None = None  # without one, the head's scores decide
