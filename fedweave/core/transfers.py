"""Moves many tensors between the host and a GPU in one copy, through page-locked memory.

A plain `Tensor.to` makes the host wait for all the work that the GPU has queued.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from fedweave.core.tensors import Bundle

HOST = torch.device("cpu")
ALIGNMENT = 512  # bytes, as CUDA's allocator has it; the choice of a kernel can depend on it


def move_bundles(bundles: Sequence[Bundle], device: torch.device) -> list[Bundle]:
    parts = (part for bundle in bundles for part in bundle.values())
    moved = iter(move([tensor for part in parts for tensor in part.values()], device))
    return [
        {part: {name: next(moved) for name in tensors} for part, tensors in bundle.items()}
        for bundle in bundles
    ]


def move(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Move the tensors that are elsewhere to `device`. The host waits only for a download."""
    if device == HOST and all(tensor.is_cpu for tensor in tensors):  # much quicker than `.device`
        return list(tensors)
    away = [tensor for tensor in tensors if tensor.device.type != device.type]
    if not away:
        return list(tensors)
    if "mps" in (device.type, away[0].device.type):  # which shares the host's memory
        return [tensor.to(device) for tensor in tensors]
    flat = pack(away, pinned=device.type == "cuda")
    arrived = torch.empty(len(flat), dtype=torch.uint8, device=device, pin_memory=flat.is_cuda)
    moved = iter(unpack(arrived.copy_(flat, non_blocking=flat.is_cpu), away))
    return [next(moved) if each.device.type != device.type else each for each in tensors]


@torch.no_grad()
def pack(tensors: Sequence[Tensor], pinned: bool = False) -> Tensor:
    """Copy the tensors' bytes into one buffer on their device."""
    size = max(ALIGNMENT, _offsets(tensors)[-1])
    flat = torch.empty(size, dtype=torch.uint8, device=tensors[0].device, pin_memory=pinned)
    copy_all(unpack(flat, tensors), tensors)
    return flat


def unpack(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Split a packed buffer into contiguous tensors with the shapes and types of `like`."""
    typed = {dtype: flat.view(dtype) for dtype in {tensor.dtype for tensor in like}}
    # Without `.data`, autograd would take a change to any one for a change to all.
    return [
        typed[each.dtype].narrow(0, start // each.itemsize, each.numel()).view(each.shape).data
        for each, start in zip(like, _offsets(like), strict=False)
    ]


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target. On a GPU, pairs of one type and layout share a launch."""
    alike: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for target, source in zip(targets, sources, strict=True):
        if not target.is_cpu and _layout(target) == _layout(source):
            alike[target.dtype][0].append(target)
            alike[target.dtype][1].append(source)
        else:
            target.copy_(source)
    for group in alike.values():
        torch._foreach_copy_(*group)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _offsets(tensors: Sequence[Tensor]) -> list[int]:
    return [0, *accumulate(tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors)]
