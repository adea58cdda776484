"""Takes the features and the side heads' scores from a `forward`, whatever it returns."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


class Taps:
    """Hooks that make `body` return what reaches `head_slot`, the place where its head was.

    With `needs_two_images`, as after `squeeze()`, a single image goes through twice over.
    """

    def __init__(
        self,
        body: nn.Module,
        head_slot: nn.Module,
        side_heads: Sequence[nn.Module],
        side_weight: float,
        needs_two_images: bool,
    ) -> None:
        self._side_weight, self._needs_two_images = side_weight, needs_two_images
        self.criterion: Callable[[Tensor, Tensor], Tensor] = cross_entropy  # of a side head
        self._count = 0
        self._features: list[Tensor] = []
        self._side_scores: list[Tensor] = []
        # Methods and not closures, so that a copy of the network has taps of its own.
        body.register_forward_pre_hook(self._begin)
        head_slot.register_forward_hook(self._keep_features)
        for layer in side_heads:
            layer.register_forward_hook(self._keep_side_scores)
        body.register_forward_hook(self._give_features)

    def add_side_losses(self, loss: Tensor, labels: Tensor) -> Tensor:
        """Those of the latest forward pass, if that was on the images of these labels."""
        side_scores, self._side_scores = self._side_scores, []
        if self._count != len(labels) or not self._side_weight:
            return loss
        for scores in side_scores:
            loss = loss + self._side_weight * self.criterion(scores[: self._count], labels)
        return loss

    def _begin(self, _body: nn.Module, inputs: Any) -> Tensor:
        images: Tensor = inputs[0]
        self._count, self._features, self._side_scores = len(images), [], []
        return torch.cat([images] * 2) if self._needs_two_images and len(images) == 1 else images

    def _keep_features(self, _slot: nn.Module, _inputs: Any, features: Tensor) -> None:
        self._features.append(features)

    def _keep_side_scores(self, _layer: nn.Module, _inputs: Any, scores: Tensor) -> None:
        self._side_scores.append(scores)

    def _give_features(self, _body: nn.Module, _inputs: Any, _returned: object) -> Tensor:
        return self._features.pop()[: self._count]
