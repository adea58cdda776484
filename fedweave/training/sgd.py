"""Fused SGD, and corrections to its gradients."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from fedweave.settings.run import Recipe
from fedweave.tensors import Tensors

Correction = Callable[[str, Tensor, Tensor], object]
"""Given a parameter's name, value and gradient, changes the gradient in place."""


def pull_towards(anchor: Tensors, strength: float) -> Correction:
    """Adds the gradient of strength/2 · ‖w − anchor‖²."""
    return lambda name, value, gradient: gradient.add_(value - anchor[name], alpha=strength)


class Sgd:
    """`torch.optim.SGD` through its functional form. The class would import the compiler, which
    costs every fresh client process seconds."""

    def __init__(self, parameters: Tensors, recipe: Recipe, correction: Correction | None) -> None:
        self._names = list(parameters)
        self.parameters = list(parameters.values())
        self._velocities: list[Tensor | None] = [None] * len(parameters)
        self.recipe = recipe
        self._correction = correction

    def step(self, loss: Tensor) -> None:
        # backward() lays each gradient out like its parameter, which the fused kernel relies on.
        loss.backward(inputs=self.parameters)
        with torch.no_grad():
            if self.recipe.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(self.parameters, self.recipe.max_grad_norm)
            self.apply([self._take_gradient(parameter) for parameter in self.parameters])

    def apply(self, gradients: list[Tensor]) -> None:
        """Correct them, and step along them."""
        if self._correction:
            for triple in zip(self._names, self.parameters, gradients, strict=True):
                self._correction(*triple)
        sgd(
            self.parameters,
            gradients,
            self._velocities,
            fused=gradients[0].device.type in ("cpu", "cuda"),
            lr=self.recipe.lr,
            momentum=self.recipe.momentum,
            weight_decay=self.recipe.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )

    def zero_momentum(self) -> None:
        if velocities := [velocity for velocity in self._velocities if velocity is not None]:
            torch._foreach_zero_(velocities)

    def _take_gradient(self, parameter: Tensor) -> Tensor:
        gradient, parameter.grad = parameter.grad, None
        # As in torch, what the loss does not reach is not decayed: this cancels the decay.
        return parameter * -self.recipe.weight_decay if gradient is None else gradient
