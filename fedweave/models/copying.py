"""Copies a network at any moment, even in the middle of training."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedweave.models.network import Network

Module = TypeVar("Module", bound=nn.Module)


def copy_of(module: Module) -> Module:
    """`copy.deepcopy`, which alone refuses the computed tensors that weight norm, pruning or a
    `forward` leave in attributes. Frozen weights are shared and not copied."""
    frozen = module.frozen if isinstance(module, Network) else ()
    shared = {id(tensor): tensor for name, tensor in module.named_parameters() if name in frozen}
    with _DetachingCopies():
        return copy.deepcopy(module, shared)


class _DetachingCopies(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})
