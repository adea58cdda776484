"""Chooses the quickest way to take a step: C kernels, a CUDA graph, or plain autograd."""

from collections.abc import Hashable, Iterator

from torch import nn

from fedweave.core.settings.run import Recipe
from fedweave.core.tensors import Tensors
from fedweave.datasets.batches.examples import Batch
from fedweave.models.kernels.chain import NativeChain
from fedweave.models.kernels.swap import runs_natively, trains_in_bf16
from fedweave.models.network import Network
from fedweave.training.accelerators import name_of
from fedweave.training.direct import DirectSteps
from fedweave.training.graphs import GraphedStep, Graphs
from fedweave.training.losses import SoftmaxLoss
from fedweave.training.optimizers import Correction, optimizer_for
from fedweave.training.step import Loss, Step


class Stepper:
    """Makes the steps of one network, and keeps what the next client can use again."""

    def __init__(self, network: Network, graphs: Graphs | None) -> None:
        self._network, self._graphs, self._direct = network, graphs, DirectSteps()
        self._device = next(network.head.parameters()).device
        self._batch_norms = [
            each for each in network.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)
        ]

    def direct_step(
        self, loss: Loss, trained: Tensors, recipe: Recipe, correction: Correction | None
    ) -> Step | None:
        """Return a step that needs no autograd, if the C kernels know this network and loss."""
        if type(loss) is not SoftmaxLoss:
            return None
        return self._direct.step_for(loss, trained, recipe, correction)

    def autograd_step(
        self,
        loss: Loss,
        trained: Tensors,
        recipe: Recipe,
        correction: Correction | None,
        reused_for: Hashable | None,
    ) -> Step | GraphedStep:
        """Return a step for any loss. Those with an equal `reused_for` share their CUDA graphs."""
        optimizer = optimizer_for(trained, recipe, correction)
        unfrozen = [layer for layer in self._batch_norms if layer.training]
        step = Step(loss, optimizer, unfrozen, self._device, self._network.taps)
        return self._graphs.graphed(step, reused_for) if self._graphs else step

    def compile_kernels(self, loss: SoftmaxLoss, recipe: Recipe, batches: Iterator[Batch]) -> None:
        """Compile the C kernels that are built on first use, so that no deadline counts it."""
        if not (recipe.native and self._device.type == "cpu"):
            return
        trained, (batch, _) = self._network.trained_parameters(), next(batches)
        optimizer_for(trained, recipe, None)
        if step := self._direct.step_for(loss, trained, recipe, None):
            step.prepare_for(batch)
        elif isinstance(self._network.body, NativeChain) and not recipe.compile:
            self._network.body(batch)

    def hardware(self, recipe: Recipe) -> str:
        """Name the device and the kernels, as in "NVIDIA H200 (float32, CUDA graphs)"."""
        precision, kernels, kind = recipe.precision, "torch's kernels", self._device.type
        if precision == "tf32" and kind != "cuda":
            precision = "float32"
        if self._graphs:
            kernels = "CUDA graphs"
        elif recipe.compile:
            kernels = "torch.compile"
        elif kind == "cpu" and precision == "float32" and runs_natively(self._network):
            precision, kernels = "bf16" if trains_in_bf16(self._network) else precision, "C kernels"
        return f"{name_of(self._device)} ({precision}, {kernels})"
