"""Fused SGD and Adam, and corrections to their gradients.

They use torch's functional forms. Its classes would import the compiler, which costs every fresh
client process seconds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedweave.core.settings.run import Recipe
from fedweave.core.tensors import Tensors
from fedweave.models.kernels.sgd import Descent

Correction = Callable[[str, Tensor, Tensor], object]
"""Changes a gradient in place, given its parameter's name and value."""

ADAM_BETA2, ADAM_EPSILON = 0.999, 1e-8
CLIP_EPSILON = 1e-6  # as in torch's `clip_grad_norm_`


def pull_towards(anchor: Tensors, strength: float) -> Correction:
    """Make the correction that adds the gradient of strength/2 · ‖w − anchor‖²."""
    return lambda name, value, gradient: gradient.add_(value - anchor[name], alpha=strength)


def optimizer_for(
    parameters: Tensors, recipe: Recipe, correction: Correction | None
) -> "Optimizer":
    if recipe.optimizer != "sgd":
        return Adam(parameters, recipe, correction)
    if recipe.native and (descent := Descent.of(list(parameters.values()), recipe.momentum)):
        return NativeSgd(parameters, recipe, correction, descent)
    return Sgd(parameters, recipe, correction)


class Optimizer(ABC):
    def __init__(self, parameters: Tensors, recipe: Recipe, correction: Correction | None) -> None:
        self._names = list(parameters)
        self.parameters = list(parameters.values())
        self.recipe = recipe
        self._correction = correction
        device = self.parameters[0].device
        self._is_fused = device.type in ("cpu", "cuda")
        # In a tensor, so that a CUDA graph follows a schedule without being recorded again.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self._rate = torch.full((), recipe.lr, dtype=dtype, device=device)

    @property
    def _lr(self) -> Any:
        return self._rate if self._is_fused else self.recipe.lr

    def step(self, loss: Tensor) -> None:
        # backward() lays each gradient out like its parameter, which the fused kernel relies on.
        loss.backward(inputs=self.parameters)
        gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        with torch.no_grad():
            self.descend(gradients)

    def descend(self, gradients: Sequence[Tensor | None]) -> None:
        """Clip the gradients, and apply them."""
        found = [gradient for gradient in gradients if gradient is not None]
        if (most := self.recipe.max_grad_norm) and found:
            norm = torch.nn.utils.get_total_norm(found)
            torch._foreach_mul_(found, (most / (norm + CLIP_EPSILON)).clamp(max=1.0))
        self.apply(gradients)

    @abstractmethod
    def apply(self, gradients: Sequence[Tensor | None]) -> None:
        """Correct the gradients and take a step. As in torch, one that is None brings no decay."""

    def restart(self, lr: float) -> None:
        """Set the rate and zero the state, in place, where a CUDA graph finds them again."""
        self._rate.fill_(lr)
        if state := self._state():
            torch._foreach_zero_(state)

    @abstractmethod
    def _state(self) -> list[Tensor]: ...

    def _correct(self, gradients: Sequence[Tensor | None]) -> None:
        if self._correction:
            for name, value, gradient in zip(self._names, self.parameters, gradients, strict=True):
                if gradient is not None:
                    self._correction(name, value, gradient)


class Sgd(Optimizer):
    def __init__(self, parameters: Tensors, recipe: Recipe, correction: Correction | None) -> None:
        super().__init__(parameters, recipe, correction)
        self._velocities: list[Tensor | None] = [None] * len(parameters)

    def _state(self) -> list[Tensor]:
        return [velocity for velocity in self._velocities if velocity is not None]

    def apply(self, gradients: Sequence[Tensor | None]) -> None:
        whole = self._filled_in(gradients)
        self._correct(whole)
        sgd(
            self.parameters,
            whole,
            self._velocities,
            fused=self._is_fused,
            lr=self._lr,
            momentum=self.recipe.momentum,
            weight_decay=self.recipe.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )

    def _filled_in(self, gradients: Sequence[Tensor | None]) -> list[Tensor]:
        """Replace each missing gradient by one that cancels the decay."""
        pairs, decay = zip(self.parameters, gradients, strict=True), self.recipe.weight_decay
        return [value * -decay if gradient is None else gradient for value, gradient in pairs]


class NativeSgd(Sgd):
    """SGD in C, which clips the gradients as it applies them."""

    def __init__(
        self, parameters: Tensors, recipe: Recipe, correction: Correction | None, descent: Descent
    ) -> None:
        super().__init__(parameters, recipe, correction)
        self._descent, self._plain_rate = descent, recipe.lr

    def descend(self, gradients: Sequence[Tensor | None]) -> None:
        if not (most := self.recipe.max_grad_norm):
            return self.apply(gradients)
        if len(found := [each for each in gradients if each is not None]) < len(gradients):
            return super().descend(gradients)
        # `min` keeps a NaN that comes first.
        return self.apply(found, min(most / (self._descent.norm(found) + CLIP_EPSILON), 1.0))

    def apply(self, gradients: Sequence[Tensor | None], scale: float = 1.0) -> None:
        whole = self._filled_in(gradients)
        if self._correction and scale != 1:  # a correction is not clipped
            torch._foreach_mul_(whole, scale)
            scale = 1.0
        self._correct(whole)
        self._descent.step(whole, scale, self._plain_rate, self.recipe.weight_decay)

    def restart(self, lr: float) -> None:
        super().restart(lr)
        self._descent.is_at_rest, self._plain_rate = True, lr


class Adam(Optimizer):
    """Adam or AdamW, with `train.momentum` as β₁."""

    def __init__(self, parameters: Tensors, recipe: Recipe, correction: Correction | None) -> None:
        super().__init__(parameters, recipe, correction)
        self._means = [torch.zeros_like(each) for each in self.parameters]
        self._squares = [torch.zeros_like(each) for each in self.parameters]
        counts_on = self.parameters[0].device if self._is_fused else "cpu"
        self._counts = [torch.zeros((), device=counts_on) for _ in self.parameters]

    def _state(self) -> list[Tensor]:
        return self._means + self._squares + self._counts

    def apply(self, gradients: Sequence[Tensor | None]) -> None:
        self._correct(gradients)
        reached = [gradient is not None for gradient in gradients]
        adam(
            list(compress(self.parameters, reached)),
            [gradient for gradient in gradients if gradient is not None],
            list(compress(self._means, reached)),
            list(compress(self._squares, reached)),
            [],
            list(compress(self._counts, reached)),
            fused=self._is_fused,
            decoupled_weight_decay=self.recipe.optimizer == "adamw",
            amsgrad=False,
            beta1=self.recipe.momentum,
            beta2=ADAM_BETA2,
            lr=self._lr,
            weight_decay=self.recipe.weight_decay,
            eps=ADAM_EPSILON,
            maximize=False,
        )
