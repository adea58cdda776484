"""Which tensors the kernels take. GPUs, autocast and `torch.compile` keep torch's own."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

CHANNEL_MULTIPLE = 16  # floats in the widest vector


def is_float32_on_cpu(maps: Tensor) -> bool:
    # A compiler does better with the plain operation.
    is_transformed = torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu")
    return maps.is_cpu and maps.dtype == torch.float32 and not is_transformed


def suit_c(maps: Tensor, *weights: Tensor, dimensions: int = 4) -> bool:
    """Whether C can take these operands. It cannot follow `torch.func` or forward-mode autodiff."""
    return (
        is_float32_on_cpu(maps)
        and maps.dim() == dimensions
        and maps.numel() > 0
        and all(weight.is_cpu and weight.dtype == torch.float32 for weight in weights)
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def empty_maps(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last)
