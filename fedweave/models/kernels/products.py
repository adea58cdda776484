"""A convolution as a sum of matrix products in C: one for each input position and tap that meet.

No time goes into padding, which on a 3×3 map is two fifths of a convolution's work.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fedweave.models.kernels.autograd import Pullback
from fedweave.models.kernels.compiler import call, library_of
from fedweave.models.kernels.geometry import Size
from fedweave.models.kernels.operands import channels_last, empty_maps

# Each of the three is a sum of products of the other two, as a value or as a gradient.
INPUTS, KERNELS, OUTPUTS = ROLES = range(3)
# For each, the left and the right factor, and whether that one is transposed.
FACTORS = {
    OUTPUTS: ((INPUTS, False), (KERNELS, True)),
    INPUTS: ((OUTPUTS, False), (KERNELS, False)),
    KERNELS: ((OUTPUTS, True), (INPUTS, False)),
}


class ProductPlan:
    """The products to sum for each role, from a convolution's connections and its operands' sizes.

    A position is a matrix of images (or filters) × channels. Without `connections`, all positions
    are treated alike, as by a 1×1 kernel, and all make one matrix. With `bf16`, which needs
    `has_bf16()`, the factors are rounded to it. Operands, sums and results stay float32.
    """

    def __init__(
        self, sizes: Sequence[Size], connections: Sequence[Sequence[int]] = (), bf16: bool = False
    ) -> None:
        self.sizes, self.bf16 = sizes, bf16
        self.positions = [height * width if connections else 1 for height, width in sizes]
        self.terms = [_terms(connections or [(0, 0, 0)], role) for role in ROLES]
        self.adding_terms = [terms * terms.new_tensor([1, 1, 1, 0]) for terms in self.terms]
        self.is_covered = [int(self.terms[r][:, 3].sum()) == self.positions[r] for r in ROLES]


def products_in(bf16: bool) -> Any:
    """Load the C library that multiplies in bf16, or else in float32."""
    return library_of("products", BF16=int(bf16))


def address_of_multiply(bf16: bool) -> int:
    """Give the `Multiply` of c/products.h, for another kernel to call."""
    return ctypes.c_void_p.from_buffer(products_in(bf16).multiply).value or 0


def _terms(connections: Sequence[Sequence[int]], role: int) -> Tensor:
    """List the products that sum to the operand with this role, as the C source takes them."""
    (left, _), (right, _) = FACTORS[role]
    terms, started = [], set()
    for triple in sorted(connections, key=lambda triple: triple[right]):
        terms.append((triple[left], triple[right], triple[role], triple[role] not in started))
        started.add(triple[role])
    return torch.tensor(terms, dtype=torch.int32, device="cpu")


def convolve(plan: ProductPlan, maps: Tensor, kernels: Tensor) -> tuple[Tensor, Pullback]:
    """Convolve in C. Channels and filters must be multiples of 16, and the sizes the plan's."""

    def pullback(grads: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        operands = maps, kernels, channels_last(grads)
        return [_multiply(plan, r, operands) if wanted[r] else None for r in (INPUTS, KERNELS)]

    return _multiply(plan, OUTPUTS, (maps, kernels)), pullback


def _multiply(plan: ProductPlan, role: int, operands: Sequence[Tensor]) -> Tensor:
    """Compute the operand with this role from the other two."""
    left, right = (channels_last(operands[each]) for each, _ in FACTORS[role])
    size, shape = _shapes(plan, role, left.shape, right.shape)
    result, terms = empty_maps(*size), plan.terms[role]
    if not plan.is_covered[role]:
        result.zero_()
    call(products_in(plan.bf16).multiply, shape, terms, terms.shape[0], left, right, result)
    return result


def product_for_c(
    plan: ProductPlan, role: int, count: int, channels: int, filters: int, gap: int, adds: bool
) -> tuple[int, ...]:
    """Describe a multiplication that another kernel calls: the function and its first arguments.

    The outputs have `gap` more channels, which are skipped. If it `adds`, it overwrites nothing.
    The addresses stay valid, since `_shapes` keeps its plans and results.
    """
    pairs = (count, channels), (filters, channels), (count, filters)
    left, right = ((*pairs[each], *plan.sizes[each]) for each, _ in FACTORS[role])
    _, shape = _shapes(plan, role, left, right, gap)
    terms = (plan.adding_terms if adds else plan.terms)[role]
    return address_of_multiply(plan.bf16), shape.data_ptr(), terms.data_ptr(), len(terms)


@cache
def _shapes(
    plan: ProductPlan, role: int, left: Size, right: Size, gap: int = 0
) -> tuple[tuple[int, ...], Tensor]:
    """Work out the result's shape, and the C source's `Shape`."""

    def matrices(role: int, shape: Size, transposed: bool) -> Tensor:
        width = shape[1] + (gap if role == OUTPUTS else 0)
        pixels = torch.empty(shape[0], *shape[2:], width, device="meta")
        stack = pixels.view(-1, plan.positions[role], width)[..., : shape[1]]
        return stack.permute(1, 2, 0) if transposed else stack.permute(1, 0, 2)

    (left_role, flips_left), (right_role, flips_right) = FACTORS[role]
    size = left[int(flips_left)], right[int(not flips_right)], *plan.sizes[role]
    factors = matrices(left_role, left, flips_left), matrices(right_role, right, flips_right)
    strides = (step for each in (*factors, matrices(role, size, False)) for step in each.stride())
    return size, torch.tensor([*factors[0].shape[1:], size[1], *strides], device="cpu")
