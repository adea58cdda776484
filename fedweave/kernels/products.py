"""A convolution as a sum of matrix products in C: one for each input position and tap that meet.

No time goes into padding, which on a 3×3 map is two fifths of a convolution's work.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fedweave.kernels.autograd import PullBack
from fedweave.kernels.c.products import SOURCE
from fedweave.kernels.compiler import call, library_of
from fedweave.kernels.operands import channels_last, empty_maps

Size = tuple[int, int]

# Each of the three is a sum of products of the other two, as a value or as a gradient.
INPUTS, KERNELS, OUTPUTS = ROLES = range(3)
# For each, the left and the right factor, and whether that one is transposed.
FACTORS = {
    OUTPUTS: ((INPUTS, False), (KERNELS, True)),
    INPUTS: ((OUTPUTS, False), (KERNELS, False)),
    KERNELS: ((OUTPUTS, True), (INPUTS, False)),
}


class Meetings:
    """Which input position meets which tap for which output position, and the maps' sizes.

    A position is a matrix of images (or filters) × channels. Without `triples`, every position is
    treated alike, as by a 1×1 kernel, and all make one matrix.
    """

    def __init__(self, sizes: Sequence[Size], triples: Sequence[Sequence[int]] = ()) -> None:
        self.sizes = sizes
        self.positions = [height * width if triples else 1 for height, width in sizes]
        self.terms = [_terms(triples or [(0, 0, 0)], role) for role in ROLES]
        self.is_covered = [self.terms[role][:, 3].sum() == self.positions[role] for role in ROLES]


def _terms(triples: Sequence[Sequence[int]], role: int) -> Tensor:
    """As the C source takes them, for the sums that give the operand with this role."""
    (left, _), (right, _) = FACTORS[role]
    terms, started = [], set()
    for triple in sorted(triples, key=lambda triple: triple[right]):
        terms.append((triple[left], triple[right], triple[role], triple[role] not in started))
        started.add(triple[role])
    return torch.tensor(terms, dtype=torch.int32, device="cpu")


def library() -> Any:
    return library_of(SOURCE)


def convolve(meetings: Meetings, maps: Tensor, kernels: Tensor) -> tuple[Tensor, PullBack]:
    """Channels and filters must be multiples of 16, and the sizes those of `meetings`."""

    def pull_back(slopes: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        operands = maps, kernels, channels_last(slopes)
        return [_multiply(meetings, r, operands) if wanted[r] else None for r in (INPUTS, KERNELS)]

    return _multiply(meetings, OUTPUTS, (maps, kernels)), pull_back


def _multiply(meetings: Meetings, role: int, operands: Sequence[Tensor]) -> Tensor:
    """The operand with this role, from the other two."""
    left, right = (channels_last(operands[each]) for each, _ in FACTORS[role])
    size, shape = _shapes(meetings, role, left.shape, right.shape)
    result, terms = empty_maps(*size), meetings.terms[role]
    if not meetings.is_covered[role]:
        result.zero_()
    call(library().multiply, shape, terms, terms.shape[0], left, right, result)
    return result


@cache
def _shapes(
    meetings: Meetings, role: int, left: torch.Size, right: torch.Size
) -> tuple[tuple[int, ...], Tensor]:
    """The result's shape, and the C source's `Shape`."""

    def matrices(role: int, shape: Sequence[int], transposed: bool) -> Tensor:
        stack = torch.empty(shape, device="meta").view(-1, meetings.positions[role], shape[1])
        return stack.permute(1, 2, 0) if transposed else stack.permute(1, 0, 2)

    (left_role, flips_left), (right_role, flips_right) = FACTORS[role]
    size = left[int(flips_left)], right[int(not flips_right)], *meetings.sizes[role]
    factors = matrices(left_role, left, flips_left), matrices(right_role, right, flips_right)
    strides = (step for each in (*factors, matrices(role, size, False)) for step in each.stride())
    return size, torch.tensor([*factors[0].shape[1:], size[1], *strides], device="cpu")
