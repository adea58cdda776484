"""Dropout with torch's own masks, in a third of the time."""

import math

import torch
from torch import Tensor, nn

from fedweave.models.kernels.operands import suit_c

FRACTIONS = 2**53  # torch makes a uniform double of the lowest 53 bits of a draw


class QuickDropout(nn.Dropout):
    """Compares the draws all at once. Torch branches on each, which a CPU cannot foresee."""

    def forward(self, maps: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and not self.inplace and suit_c(maps)):
            return super().forward(maps)
        draws = torch.empty_like(maps, dtype=torch.int64).random_().bitwise_and_(FRACTIONS - 1)
        is_kept = draws.lt_(math.ceil((1 - self.p) * FRACTIONS))
        return maps * is_kept.float().div_(1 - self.p)
