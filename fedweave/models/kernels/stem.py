"""The first convolution of ResNet18 and SqueezeNet in C, with SqueezeNet's ReLU and pooling."""

from collections.abc import Sequence
from functools import cache, partial
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import Pullback, are_unhooked, run_kernel
from fedweave.models.kernels.compiler import call, library_of
from fedweave.models.kernels.geometry import Geometry, Size
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE, channels_last, empty_maps, suit_c
from fedweave.models.kernels.pooling import NativePool, pooling_shape
from fedweave.models.kernels.products import INPUTS, KERNELS, ProductPlan, product_for_c
from fedweave.models.kernels.small_maps import StandInConv

MAX_PIXELS = 1024  # of an output map; the patches of a larger one outgrow the cache


class NativeStem(StandInConv):
    """Runs a convolution of images in C. It leaves a gradient by the images to torch."""

    def __init__(self, conv: nn.Conv2d, bf16: bool = False) -> None:
        super().__init__(conv)
        self.bf16 = bf16

    def forward(self, images: Tensor) -> Tensor:
        if self.bias is None and (plan := self._plan_for(images)) is not None:
            return run_kernel(partial(_in_c, plan, None), self._by_torch, images, self.weight)
        return super().forward(images)

    def pooled(self, images: Tensor, pool: NativePool) -> Tensor | None:
        """Run the convolution, a ReLU and `pool` at once. None if C cannot."""
        weight, bias = self.weight, self.bias
        if bias is None or bias.shape != weight.shape[:1] or not pool.has_usual_window():
            return None
        if (plan := self._plan_for(images, bias)) is None:
            return None

        def plain(*operands: Tensor) -> Tensor:
            return nn.MaxPool2d.forward(pool, self._by_torch(*operands).relu())  # type: ignore[no-any-return]

        pooling = pooling_shape((1, *_output_shape(plan)), pool.padding, pool.ceil_mode)
        kernel = partial(_in_c, plan, pooling)
        return run_kernel(kernel, plain, images, weight, bias, reads_output=True)

    def _by_torch(self, images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.conv2d(images, weight, bias, self.stride, self.padding)

    def _plan_for(self, images: Tensor, *bias: Tensor) -> Tensor | None:
        weight = self.weight
        if not suit_c(images, weight, *bias) or images.requires_grad:
            return None
        bf16 = self.bf16 and self.training
        return _plan(images.shape[1:], weight.shape, self.stride, self.padding, bf16)


class StemFirst(nn.Sequential):
    """A sequence that runs its stem, pooling and ReLU at once, if it starts with those."""

    def forward(self, maps: Tensor) -> Tensor:
        layers = list(self)
        match layers:
            case [NativeStem() as stem, NativePool() as pool, nn.ReLU() as relu, *rest]:
                pooled = stem.pooled(maps, pool) if are_unhooked(stem, pool, relu) else None
                if pooled is not None:
                    maps, layers = pooled, rest
        for layer in layers:
            maps = layer(maps)
        return maps


@cache
def _plan(image: Size, weight: Size, stride: Size, padding: Size, bf16: bool) -> Tensor | None:
    """Build the C source's `Plan`. None if torch has to do the work, or to refuse it."""
    filters, channels, *kernel_size = weight
    geometry = Geometry(image[1:], tuple(kernel_size), stride, padding)
    size, is_square = geometry.output_size, all(down == across for down, across in geometry[1:])
    fits = is_square and channels == image[0] and filters % CHANNEL_MULTIPLE == 0
    if not (fits and min(size) > 0 and prod(size) <= MAX_PIXELS):
        return None
    # Planned backwards, from maps to patches, since only a plan's filters may be of any number.
    plan, patch = ProductPlan([size, (1, 1), size], bf16=bf16), prod(weight[1:])
    maps = product_for_c(plan, INPUTS, 1, filters, patch, 0, False)
    kernels = product_for_c(plan, KERNELS, 1, filters, patch, 0, True)
    window = kernel_size[0], stride[0], padding[0]
    return torch.tensor([*image, *window, filters, *size, *maps, *kernels], device="cpu")


def _output_shape(plan: Tensor) -> list[int]:
    return plan.tolist()[6:9]


def _in_c(
    plan: Tensor, pooling: Tensor | None, images: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Pullback]:
    count, (filters, *size), argmax = len(images), _output_shape(plan), None
    images, kernels = channels_last(images), weight.permute(2, 3, 1, 0).contiguous()
    outputs = empty_maps(count, filters, *(size if pooling is None else pooling.tolist()[4:6]))
    if bias is not None:
        bias, argmax = bias.contiguous(), torch.empty_like(outputs, dtype=torch.int32)
    call(library_of("stem").convolve, plan, pooling, count, images, kernels, bias, outputs, argmax)
    activated = None if bias is None else outputs

    def pullback(grads: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        of_kernels, of_bias = torch.zeros_like(kernels), kernels.new_zeros(filters)
        operands = images, activated, argmax, channels_last(grads), of_kernels, of_bias
        call(library_of("stem").differentiate, plan, pooling, count, *operands)
        return (None, channels_last(of_kernels.permute(3, 2, 0, 1)), of_bias)[: len(wanted)]

    return outputs, pullback
