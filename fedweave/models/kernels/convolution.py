"""The convolutions of ResNet18 and SqueezeNet in C."""

from functools import cache, partial
from math import prod

from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import run_kernel
from fedweave.models.kernels.folding import FoldedConv
from fedweave.models.kernels.geometry import Geometry, Size
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE, suit_c
from fedweave.models.kernels.products import KERNELS, ProductPlan, convolve
from fedweave.models.kernels.small_maps import MAX_SIDE, MIN_CHANNELS, SmallMapConv
from fedweave.models.kernels.winograd import TILE, by_winograd, count_tiles

MIN_TILES = 24  # that pay for transforming the kernels
MIN_DEPTH_FOR_BF16 = 256  # products in each output, that pay for converting the maps for torch


class NativeConv(SmallMapConv):
    """Runs a convolution in C, by Winograd's method if that pays, or else if its maps are small.

    With `bf16` it rounds the factors of its products while it trains, and never while it scores.
    """

    def __init__(self, conv: nn.Conv2d, winograd: bool, bf16: bool = False) -> None:
        super().__init__(conv)
        self.winograd, self.bf16 = winograd, bf16

    def forward(self, maps: Tensor) -> Tensor:
        if not suit_c(maps, self.weight):
            return super().forward(maps)
        if self.suits_winograd(maps.shape):
            kernel = partial(by_winograd, bf16=self._rounds)
        elif plan := self.plan_for(maps.shape):
            kernel = partial(convolve, plan)
        elif self._rounds and prod(self.weight.shape[1:]) >= MIN_DEPTH_FOR_BF16:
            return _biased(
                self.by_torch(maps.bfloat16(), self.weight.bfloat16()).float(), self.bias
            )
        else:
            return super().forward(maps)
        return _biased(run_kernel(kernel, self.by_torch, maps, self.kernels), self.bias)

    @property
    def kernels(self) -> Tensor:
        """The weight, as the products take it."""
        return self.weight

    def by_torch(self, maps: Tensor, kernels: Tensor) -> Tensor:
        return functional.conv2d(maps, kernels, None, self.stride, self.padding)

    def plan_for(self, shape: Size) -> ProductPlan | None:
        """Plan the products for maps of this shape. None if C cannot take them."""
        fits = self._fits(shape) and max(shape[2:]) <= MAX_SIDE
        return _plan(Geometry.of(self, shape[2:]), self._rounds) if fits else None

    def suits_winograd(self, shape: Size) -> bool:
        is_usual = (self.kernel_size, self.stride, self.padding) == ((3, 3), (1, 1), (1, 1))
        if not (self.winograd and is_usual and self._fits(shape) and min(shape[2:]) >= TILE):
            return False
        pays = shape[1] >= MIN_CHANNELS or max(shape[2:]) > MAX_SIDE  # where torch is the rival
        return pays and count_tiles(shape) >= MIN_TILES

    @property
    def _rounds(self) -> bool:
        return self.bf16 and self.training

    def _fits(self, shape: Size) -> bool:
        filters, channels, *taps = self.weight.shape  # which `functional_call` may change
        return _fills_vectors(shape, channels, filters) and tuple(taps) == self.kernel_size


class NativeFoldedConv(FoldedConv):
    """Runs a folded convolution in C. Its methods are those of `NativeConv`."""

    def __init__(self, conv: FoldedConv, bf16: bool = False) -> None:
        super().__init__(conv.geometry, conv.weight, conv.bias)
        self.bf16 = bf16

    def forward(self, maps: Tensor) -> Tensor:
        if not (suit_c(maps, self.weight) and (plan := self.plan_for(maps.shape))):
            return super().forward(maps)
        kernel = partial(convolve, plan)
        return _biased(run_kernel(kernel, self.by_torch, maps, self.kernels), self.bias)

    @property
    def kernels(self) -> Tensor:
        return self.weight.mT[..., None]

    def by_torch(self, maps: Tensor, kernels: Tensor) -> Tensor:
        return self.as_dense(maps, kernels[..., 0].mT, None)

    def plan_for(self, shape: Size) -> ProductPlan | None:
        filters, taps, channels = self.weight.shape
        plan = _folded_plan(self.geometry, self.bf16 and self.training)
        fits = _fills_vectors(shape, channels, filters) and shape[2:] == self.geometry.input_size
        return plan if fits and taps == plan.positions[KERNELS] else None


def _fills_vectors(shape: Size, channels: int, filters: int) -> bool:
    return shape[1] == channels and channels % CHANNEL_MULTIPLE == filters % CHANNEL_MULTIPLE == 0


def _biased(maps: Tensor, bias: Tensor | None) -> Tensor:
    return maps if bias is None else maps.add_(bias.view(-1, 1, 1))


@cache
def _plan(geometry: Geometry, bf16: bool) -> ProductPlan | None:
    """Plan a convolution's products. None if the kernel outgrows the map, which torch refuses."""
    sizes = geometry.input_size, geometry.kernel_size, geometry.output_size
    if (geometry.kernel_size, geometry.stride, geometry.padding) == ((1, 1), (1, 1), (0, 0)):
        return ProductPlan(sizes, bf16=bf16)
    connections = geometry.connections()
    return ProductPlan(sizes, connections, bf16) if connections else None


@cache
def _folded_plan(geometry: Geometry, bf16: bool) -> ProductPlan:
    """Plan the products of a folded convolution, whose kernel is one column of the live taps."""
    live = geometry.live_taps()
    connections = [(at, live.index(tap), output) for at, tap, output in geometry.connections()]
    sizes = geometry.input_size, (len(live), 1), geometry.output_size
    return ProductPlan(sizes, connections, bf16)
