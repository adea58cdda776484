"""The first convolution of ResNet18 and SqueezeNet in C, with SqueezeNet's ReLU and pooling."""

from functools import cache, partial
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import Pullback, run_kernel
from fedweave.models.kernels.compiler import call, library_of
from fedweave.models.kernels.geometry import Geometry, Size
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE, channels_last, empty_maps, suit_c
from fedweave.models.kernels.pooling import NativePool
from fedweave.models.kernels.products import INPUTS, KERNELS, ProductPlan, product_for_c
from fedweave.models.kernels.small_maps import StandInConv

MAX_PIXELS = 1024  # of an output map; the patches of a larger one outgrow the cache
PATCH_MULTIPLE = 2 * CHANNEL_MULTIPLE


class NativeStem(StandInConv):
    """Runs a convolution of images in C. It leaves a gradient by the images to torch."""

    def __init__(self, conv: nn.Conv2d, bf16: bool = False) -> None:
        super().__init__(conv)
        self.bf16 = bf16

    def forward(self, images: Tensor) -> Tensor:
        if self.bias is None and (plan := self._plan_for(images)) is not None:
            return run_kernel(partial(_in_c, plan), self._by_torch, images, self.weight)
        return super().forward(images)

    def fused(self, images: Tensor, pool: NativePool) -> Tensor | None:
        """Run the convolution, a ReLU and `pool` at once. None if C cannot."""
        weight, bias = self.weight, self.bias
        if bias is None or bias.shape != weight.shape[:1] or not pool.has_usual_window():
            return None
        if (plan := self._plan_for(images, bias)) is None:
            return None

        def plain(*operands: Tensor) -> Tensor:
            return pool.by_torch(self._by_torch(*operands).relu())

        pooling = pool.shape_for((1, *_output_shape(plan)))
        kernel = partial(_pooled_in_c, plan, pooling)
        return run_kernel(kernel, plain, images, weight, bias, reads_output=True)

    def _by_torch(self, images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.conv2d(images, weight, bias, self.stride, self.padding)

    def _plan_for(self, images: Tensor, *bias: Tensor) -> Tensor | None:
        weight = self.weight
        if not suit_c(images, weight, *bias) or images.requires_grad:
            return None
        bf16 = self.bf16 and self.training
        return _plan(images.shape[1:], weight.shape, self.stride, self.padding, bf16)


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
    gap = -patch % PATCH_MULTIPLE
    maps = product_for_c(plan, INPUTS, 1, filters, patch, gap, False)
    kernels = product_for_c(plan, KERNELS, 1, filters, patch, gap, True)
    window = kernel_size[0], stride[0], padding[0]
    numbers = [*image, *window, filters, *size, patch + gap, *maps, *kernels]
    return torch.tensor(numbers, device="cpu")


def _output_shape(plan: Tensor) -> list[int]:
    return plan.tolist()[6:9]


def _in_c(plan: Tensor, images: Tensor, weight: Tensor) -> tuple[Tensor, Pullback]:
    count, library = len(images), library_of("stem")
    images, kernels = channels_last(images), _by_patch(weight)
    outputs = empty_maps(count, *_output_shape(plan))
    call(library.convolve, plan, None, count, images, kernels, None, outputs, None)

    def pullback(grads: Tensor, _: object) -> list[Tensor | None]:
        of_kernels = torch.zeros_like(kernels)
        call(library.differentiate, plan, count, images, channels_last(grads), of_kernels)
        return [None, channels_last(of_kernels.permute(3, 2, 0, 1))]

    return outputs, pullback


def _pooled_in_c(
    plan: Tensor, pooling: Tensor, images: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Pullback]:
    count, (filters, channels, *size), library = len(images), weight.shape, library_of("stem")
    given = plan, pooling, count, channels_last(images)
    outputs = empty_maps(count, filters, *pooling.tolist()[4:6])
    argmax = torch.empty_like(outputs, dtype=torch.int32)
    call(library.convolve, *given, _by_patch(weight), bias.contiguous(), outputs, argmax)

    def pullback(grads: Tensor, _: object) -> list[Tensor | None]:
        patch = channels * prod(size)
        sums = weight.new_zeros(filters, patch + -patch % PATCH_MULTIPLE), bias.new_zeros(filters)
        call(library.differentiate_pooled, *given, outputs, argmax, channels_last(grads), *sums)
        of_kernels = sums[0][:, :patch].contiguous().view(filters, *size, channels)
        return [None, of_kernels.permute(0, 3, 1, 2), sums[1]]

    return outputs, pullback


def _by_patch(weight: Tensor) -> Tensor:
    return weight.permute(2, 3, 1, 0).contiguous()
