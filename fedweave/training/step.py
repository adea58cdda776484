"""One step of training on one batch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fedweave.core.settings.run import Recipe
from fedweave.models.taps import Taps
from fedweave.training.optimizers import Optimizer

Loss = Callable[[Tensor, Tensor], Tensor]
"""Computes a scalar loss from a batch's inputs and targets."""

# On small maps, BatchNorm over fewer samples makes gradients up to thousands of times too large.
SMALLEST_BATCH_FOR_STATISTICS = 8


class Step:
    """Trains on one batch. All that changes is in tensors, so that a CUDA graph can repeat it."""

    def __init__(
        self,
        loss: Loss,
        optimizer: Optimizer,
        batch_norms: Sequence[nn.Module],
        device: torch.device,
        taps: Taps | None = None,
    ) -> None:
        self.optimizer, self.recipe = optimizer, optimizer.recipe
        self.total_loss = torch.zeros((), device=device)  # over the examples
        self._loss, self._batch_norms, self._taps = loss, batch_norms, taps

    def __call__(self, inputs: Tensor, targets: Tensor) -> None:
        too_few = self._set_norm_mode(len(targets))
        with autocast(self.recipe, targets.device):
            value = self._loss(inputs, targets)
            whole = self._taps.add_side_losses(value, targets) if self._taps else value
        # Running statistics lag, so a step on them counts only as much as its batch.
        self.optimizer.step(whole * (len(targets) / self.recipe.batch_size) if too_few else whole)
        self.total_loss.add_(value.detach(), alpha=len(targets))

    def restart(self, lr: float) -> None:
        self.total_loss.zero_()
        self.optimizer.restart(lr)

    def _set_norm_mode(self, samples: int) -> bool:
        """Put BatchNorm on its running statistics if `samples` are too few, and tell if so."""
        too_few = samples < SMALLEST_BATCH_FOR_STATISTICS and bool(self._batch_norms)
        for layer in self._batch_norms:
            if layer.training == too_few:
                layer.train(not too_few)
        return too_few


def autocast(
    recipe: Recipe, device: torch.device, enabled: bool = True
) -> AbstractContextManager[Any]:
    if recipe.precision == "bf16":
        return torch.autocast(device.type, torch.bfloat16, enabled)
    return nullcontext()
