"""The convolutions of ResNet18 and SqueezeNet in C, where their maps are small."""

from functools import cache, partial
from itertools import product

from torch import Tensor
from torch.nn import functional

from fedweave.kernels.autograd import Kernel, run_kernel
from fedweave.kernels.operands import CHANNEL_MULTIPLE, suit_c
from fedweave.kernels.products import Meetings, Size, convolve
from fedweave.kernels.small_maps import (
    FEWEST_CHANNELS,
    FEWEST_IMAGES,
    LARGEST_SMALL_MAP,
    SmallMapConv,
)
from fedweave.kernels.winograd import TILE, by_winograd
from fedweave.models.folding import FoldedConv


class NativeConv(SmallMapConv):
    def forward(self, maps: Tensor) -> Tensor:
        if not _suit(maps, self.weight, self.weight.shape[1]):
            return super().forward(maps)
        count, channels, height, width = maps.shape
        form = self.kernel_size, self.stride, self.padding
        is_worth_it = count >= FEWEST_IMAGES and channels >= FEWEST_CHANNELS
        kernel: Kernel
        if form == ((3, 3), (1, 1), (1, 1)) and height == width >= TILE and is_worth_it:
            kernel = by_winograd
        elif meetings := _meetings((height, width), *form):
            kernel = partial(convolve, meetings)
        else:
            return super().forward(maps)
        plain = partial(functional.conv2d, stride=self.stride, padding=self.padding)
        return _biased(run_kernel(kernel, plain, maps, self.weight), self.bias)


class NativeFoldedConv(FoldedConv):
    def forward(self, maps: Tensor) -> Tensor:
        if not _suit(maps, self.weight, self.weight.shape[2]) or maps.shape[2:] != self.input_size:
            return super().forward(maps)
        meetings = _folded_meetings(self.input_size, self.output_size, tuple(self.order.tolist()))

        def plain(maps: Tensor, kernels: Tensor) -> Tensor:
            return self.as_dense(maps, kernels[..., 0].mT, None)

        kernels = self.weight.mT[..., None]  # the taps in one column
        return _biased(run_kernel(partial(convolve, meetings), plain, maps, kernels), self.bias)


def _suit(maps: Tensor, weight: Tensor, channels: int) -> bool:
    return (
        suit_c(maps, weight)
        and maps.shape[1] == channels
        and channels % CHANNEL_MULTIPLE == weight.shape[0] % CHANNEL_MULTIPLE == 0
        and max(maps.shape[2:]) <= LARGEST_SMALL_MAP
    )


def _biased(maps: Tensor, bias: Tensor | None) -> Tensor:
    return maps if bias is None else maps.add_(bias.view(-1, 1, 1))


@cache
def _meetings(size: Size, kernel: Size, stride: Size, padding: Size) -> Meetings | None:
    """None if the kernel is larger than the padded map, which is for torch to refuse."""
    if (kernel, stride, padding) == ((1, 1), (1, 1), (0, 0)):
        return Meetings([size, kernel, size])
    rows, columns = ((size[a] + 2 * padding[a] - kernel[a]) // stride[a] + 1 for a in (0, 1))
    if min(rows, columns) < 1:
        return None
    triples = []
    for output, (row, column) in enumerate(product(range(rows), range(columns))):
        for tap, (down, across) in enumerate(product(*map(range, kernel))):
            y, x = row * stride[0] - padding[0] + down, column * stride[1] - padding[1] + across
            if 0 <= y < size[0] and 0 <= x < size[1]:
                triples.append((y * size[1] + x, tap, output))
    return Meetings([size, kernel, (rows, columns)], triples) if triples else None


@cache
def _folded_meetings(size: Size, output_size: Size, order: tuple[int, ...]) -> Meetings:
    inputs = size[0] * size[1]
    triples = [(at % inputs, tap, at // inputs) for at, tap in enumerate(order)]
    return Meetings([size, (max(order) + 1, 1), output_size], triples)
