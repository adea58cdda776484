"""Lets autograd differentiate a C kernel, and hands to torch whatever C cannot do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

PullBack = Callable[[Tensor, Sequence[bool]], Sequence[Tensor | None]]
"""From the gradient by the output to those by the inputs, of which some are wanted."""

Kernel = Callable[..., tuple[Tensor, PullBack]]


def run_kernel(kernel: Kernel, plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`plain` computes the same with torch's operations."""
    return InC.apply(kernel, plain, *inputs)  # type: ignore[no-any-return]


class InC(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        output, ctx.pull_back = kernel(*inputs)
        ctx.plain = plain
        ctx.save_for_backward(*inputs)
        return output

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        goes_on = torch.is_grad_enabled()  # to a second derivative
        if not goes_on and torch._C._has_storage(slopes):  # which a batch of gradients lacks
            return None, None, *ctx.pull_back(slopes, wanted)
        with torch.enable_grad():
            inputs = [each.view_as(each) for each in inputs]  # one may be made from another
            output, chosen = ctx.plain(*inputs), [each for each in inputs if each.requires_grad]
        found = iter(torch.autograd.grad(output, chosen, slopes, create_graph=goes_on))
        return None, None, *(next(found) if each.requires_grad else None for each in inputs)
