"""Trains and scores a network that predicts one number or several."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from fedweave.core.tensors import Tensors
from fedweave.training.tasks.base import Scores, Sums, Task, mean_of_known, ratio

LARGEST_ERROR = 1e15  # in scales; a sum has room for its square
LEAST_VARIANCE = 1e-12  # of a target's mean square; less is what rounding leaves of none


@dataclass(frozen=True)
class Regression(Task):
    """Takes targets as (target − centre) / scale, and gives metrics in their own unit.

    The sums stay scaled too, so fixed point holds prices in millions as well as it holds 10⁻⁴.
    A metric of several targets is the mean of theirs, as in scikit-learn.
    """

    centre: tuple[float, ...]
    scale: tuple[float, ...]

    name = "regression"
    told = ("loss", "squares")
    masks_hide_details = True  # the scales were agreed from the same sums over training examples

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Halve the mean squared error, so that its gradient is the error, as in other tasks."""
        return mse_loss(outputs.float(), targets) / 2

    def answers(self, outputs: Tensor) -> Tensor:
        values = outputs.double()
        return values * values.new_tensor(self.scale) + values.new_tensor(self.centre)

    def constant(self, targets: Tensor) -> Tensor:
        return targets.mean(dim=0)

    def some_targets(self, count: int) -> Tensor:
        return torch.linspace(-1, 1, count * self.outputs).view(count, -1)

    def tally(self, batches: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> Tensors:
        tally = super().tally(batches, device)
        return tally | {"loss": tally["loss"].nan_to_num(math.nan, posinf=math.nan)}

    def schema(self, is_detailed: bool) -> Sums:
        names = ("squares", "distances", *(("targets", "target-squares") if is_detailed else ()))
        return {"examples": 0, "loss": 0.0} | {name: [0.0] * self.outputs for name in names}

    def sums(self, tally: Tensors, is_detailed: bool) -> Sums:
        targets = tally["targets"].numpy().astype(np.float64)
        errors = np.fmin(np.abs(tally["outputs"].numpy() - targets), LARGEST_ERROR)
        terms = {"squares": errors**2, "distances": errors}
        terms |= {"targets": targets, "target-squares": targets**2} if is_detailed else {}
        sums: Sums = {name: each.sum(axis=0).tolist() for name, each in terms.items()}
        loss = math.nan if math.isnan(tally["loss"]) else sum(sums["squares"]) / self.outputs / 2
        return {"examples": len(targets), "loss": loss} | sums

    def metrics(self, sums: Sums) -> Scores:
        count = sums["examples"]
        each = {"rmse": self._in_own_unit(math.sqrt(ratio(s, count)) for s in sums["squares"])}
        if "distances" in sums:
            each["mae"] = self._in_own_unit(ratio(total, count) for total in sums["distances"])
        if "targets" in sums:
            moments = zip(sums["squares"], sums["targets"], sums["target-squares"], strict=True)
            each["r2"] = [_r2(count, *of_target) for of_target in moments]
        scores: Scores = {name: mean_of_known(values) for name, values in each.items()}
        if self.outputs > 1:
            scores |= {f"target_{name}": values for name, values in each.items()}
        return scores | ({"loss": ratio(sums["loss"], count)} if "loss" in sums else {})

    def fault_in(self, sums: Sums) -> str | None:
        unsigned = (sums.get(name, ()) for name in ("squares", "distances", "target-squares"))
        least = min([sums.get("loss", 0), *(value for each in unsigned for value in each)])
        return "sums of errors" if least < 0 else None

    def _in_own_unit(self, errors: Iterable[float]) -> list[float]:
        return [error * scale for error, scale in zip(errors, self.scale, strict=True)]


def _r2(count: int, squared_errors: float, total: float, squares: float) -> float:
    """Return a target's R², or NaN if it has only one value."""
    spread = squares - ratio(total**2, count)
    return 1 - squared_errors / spread if spread > LEAST_VARIANCE * squares else math.nan
