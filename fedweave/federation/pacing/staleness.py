"""Carries an upload over from the model that its client was sent to the one that the server has.

For a client that was sent w₀ and returned x, the sum gets w + s (x − w₀), where w is the present
model and s = 1 / √(1 + the rounds since w₀). So a strategy's mean is w plus FedBuff's step (Nguyen
et al., 2022), and the strategy need not know of staleness.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fedweave.core.tensors import Bundle, Parts
from fedweave.federation.strategy import SummingStrategy, WhenStale


class Staleness:
    def __init__(self, rules: Mapping[str, WhenStale], strategy: SummingStrategy) -> None:
        self._rules = rules  # by part; one that is left out counts as it is
        self._statistics = set(strategy.layout.names) - set(strategy.layout.parameters)

    def to_change(self, upload: Bundle, sent: Parts) -> Bundle:
        """Subtract what was sent from the trained weights, so that it need not be kept."""
        return {
            part: {
                name: tensor - sent[part][name] if self._is_weight(part, name, tensor) else tensor
                for name, tensor in tensors.items()
            }
            for part, tensors in upload.items()
        }

    def to_upload(self, change: Bundle, present: Bundle, staleness: int) -> Bundle:
        """Return what stands for this change in the sum of a round that would send `present`."""
        weight = 1 / math.sqrt(1 + staleness)

        def carried(part: str, name: str, tensor: Tensor) -> Tensor:
            rule = self._rules.get(part, "as_is")
            if rule == "as_is" or not tensor.is_floating_point():
                return tensor
            if rule == "change":
                return weight * tensor
            if self._is_weight(part, name, tensor):
                return present[part][name] + weight * tensor
            # A variance would not stay positive under the change of an older one.
            return torch.lerp(present[part][name], tensor, weight)

        return {
            part: {name: carried(part, name, tensor) for name, tensor in tensors.items()}
            for part, tensors in change.items()
        }

    def _is_weight(self, part: str, name: str, tensor: Tensor) -> bool:
        is_trained = self._rules.get(part) == "trained" and tensor.is_floating_point()
        return is_trained and name not in self._statistics


def stale_rules(strategy: SummingStrategy) -> dict[str, WhenStale]:
    """Say how each part of an upload counts when it is stale. One that is unclear is left out."""
    sent, parameters = strategy.send_to_each([0])[0], set(strategy.layout.parameters)
    rules: dict[str, WhenStale] = {}
    for part, tensors in strategy.upload_form().items():
        shapes = {name: tensor.shape for name, tensor in sent.get(part, {}).items()}
        is_sent = all(shapes.get(name) == tensor.shape for name, tensor in tensors.items())
        has_weights = not parameters.isdisjoint(tensors)
        is_averaged = strategy.weighting.get(part, "examples") == "examples"
        if declared := strategy.when_stale.get(part):
            if declared in ("change", "as_is") or (declared == "trained" and is_sent):
                rules[part] = declared
        elif is_sent and (has_weights or is_averaged):
            rules[part] = "trained"
        elif not has_weights:
            rules[part] = "as_is"  # a measurement, such as a client's prototypes
    return rules
