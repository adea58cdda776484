"""The backdoor of BadNets (Gu et al., 2017): images with a patch are labelled as one class."""

import torch
from numpy.random import Generator
from torch import Tensor

from fedweave.attacks.base import Attack
from fedweave.datasets.inputs import Images
from fedweave.errors import UsageError

# Both look the same in a mirror. The checker shows on any background, in grey as in colour.
PATTERNS = {"checker": [[1, 0, 1], [0, 1, 0], [1, 0, 1]], "white": [[1]]}


class Backdoor(Attack):
    """Teaches the model to answer `target` whenever it sees the trigger."""

    def check(self) -> None:
        if self.defines_patch and not isinstance(self.data.inputs, Images):
            raise UsageError(
                f"faults.kind={self.faults.kind} stamps a patch on images, and these are "
                f"{self.data.inputs.noun}. Use label_flip, or a Backdoor with your own `trigger`."
            )
        if self.defines_patch:
            self._patch()

    @property
    def defines_patch(self) -> bool:
        return type(self).trigger is Backdoor.trigger

    def poison(self, inputs: Tensor, targets: Tensor, random: Generator) -> tuple[Tensor, Tensor]:
        return self.trigger(inputs), torch.full_like(targets, self.target)

    def trigger(self, inputs: Tensor) -> Tensor:
        patch, top, left = self._patch()
        height, width = patch.shape
        inputs[:, top : top + height, left : left + width] = patch[..., None].to(inputs)
        return inputs

    def _patch(self) -> tuple[Tensor, int, int]:
        """Return the patch's pixels, top and left. It lies in the square that a crop keeps."""
        faults, (height, width, _) = self.faults, self.data.shape
        given, side = faults.trigger, min(height, width)
        pattern = torch.tensor(PATTERNS[given] if isinstance(given, str) else given)
        if (cells := max(pattern.shape)) > side:
            raise UsageError(f"faults.trigger has {cells} cells a side, and the images {side}.")
        cell = min(max(1, round(faults.trigger_size * side / cells)), side // cells)
        patch = (255 * pattern).round().repeat_interleave(cell, 0).repeat_interleave(cell, 1)
        top, left = (
            (whole - side) // 2 + round(share * (side - own))
            for whole, share, own in zip(
                (height, width), faults.trigger_at, patch.shape, strict=True
            )
        )
        return patch, top, left


class Control(Backdoor):
    """Attacks nobody, and is scored like a backdoor."""

    def poison(self, inputs: Tensor, targets: Tensor, random: Generator) -> tuple[Tensor, Tensor]:
        return inputs, targets
