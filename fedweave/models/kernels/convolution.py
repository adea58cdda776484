"""The convolutions of ResNet18 and SqueezeNet in C, where their maps are small."""

from functools import cache, partial

from torch import Tensor, nn
from torch.nn import functional

from fedweave.models.kernels.autograd import run_kernel
from fedweave.models.kernels.folding import FoldedConv
from fedweave.models.kernels.geometry import Geometry, Size
from fedweave.models.kernels.operands import CHANNEL_MULTIPLE, is_float32_on_cpu, suit_c
from fedweave.models.kernels.products import KERNELS, ProductPlan, convolve
from fedweave.models.kernels.small_maps import MAX_SIDE, SmallMapConv
from fedweave.models.kernels.winograd import TILE, by_winograd

MIN_DEPTH_FOR_BF16 = 256  # products in each output


class NativeConv(SmallMapConv):
    """Runs a convolution on small maps in C, by Winograd's method if that is allowed and pays.

    With `bf16` it rounds the factors of its products while it trains, and never while it scores.
    """

    def __init__(self, conv: nn.Conv2d, winograd: bool, bf16: bool = False) -> None:
        super().__init__(conv)
        self.winograd, self.bf16 = winograd, bf16

    def forward(self, maps: Tensor) -> Tensor:
        if not (suit_c(maps, self.weight) and (plan := self.plan_for(maps.shape))):
            return self._outside_c(maps)
        if self.suits_winograd(maps.shape):
            kernel = partial(by_winograd, bf16=plan.bf16)
        else:
            kernel = partial(convolve, plan)
        return _biased(run_kernel(kernel, self.by_torch, maps, self.kernels), self.bias)

    @property
    def kernels(self) -> Tensor:
        """The weight, as the products take it."""
        return self.weight

    def by_torch(self, maps: Tensor, kernels: Tensor) -> Tensor:
        return functional.conv2d(maps, kernels, None, self.stride, self.padding)

    def plan_for(self, shape: Size) -> ProductPlan | None:
        """Plan the products for maps of this shape. None if C cannot take them."""
        filters, channels, *taps = self.weight.shape  # which `functional_call` may change
        fits = _fits(shape, channels, filters) and tuple(taps) == self.kernel_size
        return _plan(Geometry.of(self, shape[2:]), self.bf16 and self.training) if fits else None

    def suits_winograd(self, shape: Size) -> bool:
        _, _, height, width = shape
        return self.winograd and height == width >= TILE and self._suits_products(shape, stride=1)

    def _outside_c(self, maps: Tensor) -> Tensor:
        """Leave it to torch, in bf16 if the products save more than the conversions cost."""
        is_deep = self.weight[0].numel() >= MIN_DEPTH_FOR_BF16
        if self.bf16 and self.training and is_deep and is_float32_on_cpu(maps):
            return _biased(
                self.by_torch(maps.bfloat16(), self.weight.bfloat16()).float(), self.bias
            )
        return super().forward(maps)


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
        fits = _fits(shape, channels, filters) and shape[2:] == self.geometry.input_size
        return plan if fits and taps == plan.positions[KERNELS] else None


def _fits(shape: Size, channels: int, filters: int) -> bool:
    return (
        shape[1] == channels
        and channels % CHANNEL_MULTIPLE == filters % CHANNEL_MULTIPLE == 0
        and max(shape[2:]) <= MAX_SIDE
    )


def _biased(maps: Tensor, bias: Tensor | None) -> Tensor:
    return maps if bias is None else maps.add_(bias.view(-1, 1, 1))


@cache
def _plan(geometry: Geometry, bf16: bool) -> ProductPlan | None:
    """Plan a convolution's products. None if the kernel outgrows the map, which torch refuses."""
    sizes = geometry.input_size, geometry.kernel_size, geometry.output_size
    if (geometry.kernel_size, geometry.stride, geometry.padding) == ((1, 1), (1, 1), (0, 0)):
        return ProductPlan(sizes, bf16=bf16)
    return (
        ProductPlan(sizes, connections, bf16) if (connections := geometry.connections()) else None
    )


@cache
def _folded_plan(geometry: Geometry, bf16: bool) -> ProductPlan:
    """Plan the products of a folded convolution, whose kernel is one column of the live taps."""
    live = geometry.live_taps()
    connections = [(at, live.index(tap), output) for at, tap, output in geometry.connections()]
    sizes = geometry.input_size, (len(live), 1), geometry.output_size
    return ProductPlan(sizes, connections, bf16)
