"""Carries heads and states over from one list of classes to another, by the classes' names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedweave.core.tensors import Bundle, Tensors
from fedweave.datasets.names import name_key

CLASS_AXES = {"head.weight": -2, "head.bias": -1}  # from the end, since a state may stack heads


@dataclass(frozen=True)
class ClassChange:
    before: int  # the earlier number of classes
    rows: tuple[int | None, ...]  # each class's earlier number, or None if it is new

    @classmethod
    def between(cls, before: Sequence[str], now: Sequence[str]) -> Self | None:
        """Match the classes, or return None if the two lists have none in common."""
        alike = {name_key(name): row for row, name in enumerate(before)}
        exact = {name: row for row, name in enumerate(before)}
        rows = tuple(exact.get(name, alike.get(name_key(name))) for name in now)
        return cls(len(before), rows) if any(row is not None for row in rows) else None

    def grow(self, tensor: Tensor, axis: int = 0, fresh: Tensor | None = None) -> Tensor:
        """Keep each class's slice. A new class gets that of `fresh`, or else the others' mean.

        In a head, the mean never scores above the best class, so no prediction changes.
        """
        slices = tensor.unbind(axis)
        kept = torch.stack([slices[row] for row in self.rows if row is not None])
        mean = kept.double().mean(dim=0).to(tensor.dtype)
        new = [mean] * len(self.rows) if fresh is None else fresh.unbind(axis)
        grown = [new[n] if row is None else slices[row] for n, row in enumerate(self.rows)]
        return torch.stack(grown, axis)

    def grow_packed(self, stretches: Tensors) -> Tensor:
        """Lay a model's flattened tensors end to end again, with the head grown."""
        grown = (
            self.grow(each.unflatten(-1, (self.before, -1)), -2).flatten(-2)
            if name in CLASS_AXES
            else each
            for name, each in stretches.items()
        )
        return torch.cat(list(grown), dim=-1)

    def grow_state(self, state: Bundle, fresh: Bundle | None = None) -> Bundle | None:
        """Grow a strategy's state, or return None if some tensor's classes cannot be told.

        `fresh` is the same strategy's initial state for the new classes, where that is known.
        """
        if self.rows == tuple(range(self.before)):
            return state
        grown: Bundle = {part: {} for part in state}
        for part, tensors in state.items():
            for name, tensor in tensors.items():
                like = (fresh or {}).get(part, {}).get(name)
                if (each := self._grow_named(name, tensor, like)) is None:
                    return None
                grown[part][name] = each
        return grown

    def _grow_named(self, name: str, tensor: Tensor, like: Tensor | None) -> Tensor | None:
        if (axis := CLASS_AXES.get(name)) and tensor.shape[axis:][:1] == (self.before,):
            return self.grow(tensor, axis)
        if like is None or like.ndim != tensor.ndim or self.before == len(self.rows):
            # Only a body's weights are sure to be that long for another reason.
            is_clear = name.startswith("body.") or self.before not in tensor.shape
            return tensor if is_clear and not axis else None
        sizes = list(zip(tensor.shape, like.shape, strict=True))
        match [axis for axis, (old, new) in enumerate(sizes) if old != new]:
            case []:
                return tensor
            case [axis] if sizes[axis] == (self.before, len(self.rows)):
                return self.grow(tensor, axis, like)
        return None
