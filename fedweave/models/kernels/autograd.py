"""Lets autograd differentiate a C kernel, and hands to torch whatever C cannot do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Pullback = Callable[[Tensor, Sequence[bool]], Sequence[Any]]
"""Maps the output's gradient to the inputs' gradients, with None for those not wanted."""

Kernel = Callable[..., tuple[Tensor, Pullback]]


def run_kernel(
    kernel: Kernel, plain: Callable[..., Tensor], *inputs: Tensor, reads_output: bool = False
) -> Tensor:
    """Run a C kernel under autograd. `plain` computes the same with torch's operations.

    A kernel whose pullback reads the output must say so.
    """
    return CFunction.apply(kernel, plain, reads_output, *inputs)  # type: ignore[no-any-return]


def are_unhooked(*layers: nn.Module) -> bool:
    """Tell whether calling these layers would do no more than their classes' `forward`."""
    return not nn.modules.module._has_any_global_hook() and not any(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in vars(layer)
        for layer in layers
    )


class CFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, plain: Callable[..., Tensor], reads_output: bool, *inputs: Tensor
    ) -> Tensor:
        output, ctx.pullback = kernel(*inputs)
        ctx.plain, ctx.output = plain, output if reads_output else None
        ctx.save_for_backward(*inputs)
        return output.detach() if reads_output else output  # or it would keep itself alive

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted, pullback = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.pullback
        is_overwritten = ctx.output is not None and ctx.output._version > 0
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.pullback = ctx.output = None  # frees their tensors early, as torch does its own
        goes_on = torch.is_grad_enabled()  # to a second derivative
        # A batch of gradients has no storage.
        if not (goes_on or is_overwritten) and torch._C._has_storage(grads):
            return None, None, None, *pullback(grads, wanted)
        with torch.enable_grad():
            inputs = [each.view_as(each) for each in inputs]  # one may be made from another
            output, chosen = ctx.plain(*inputs), [each for each in inputs if each.requires_grad]
        found = iter(torch.autograd.grad(output, chosen, grads, create_graph=goes_on))
        return None, None, None, *(next(found) if each.requires_grad else None for each in inputs)
