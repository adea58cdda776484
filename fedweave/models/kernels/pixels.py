"""Makes a batch from a data set's bytes in one pass in C, with the bits that torch gives it."""

import torch
from torch import Tensor

from fedweave.datasets.batches.examples import CROP_PADDING, IDENTITY, Examples
from fedweave.models.kernels.compiler import call, library_of
from fedweave.models.kernels.operands import empty_maps


def prepared_in_c(examples: Examples, rows: Tensor, moves: Tensor | None) -> Tensor:
    """Do what `Examples.prepared` does, or call it for what C cannot take."""
    images, scale, shift = examples.images, examples.scale, examples.shift
    _, height, width, stored = images.shape
    channels = max(stored, scale.numel())
    suits = (
        examples.labels.is_cpu
        and (images.dtype, rows.dtype, scale.dtype) == (torch.uint8, torch.int64, torch.float32)
        and stored in (1, channels)
    )
    if not (suits and (library := library_of("pixels", STORED=stored, CHANNELS=channels))):
        return examples.prepared(rows, moves)
    chosen = rows.contiguous()
    if examples.transform != IDENTITY or not images.is_contiguous():
        images, chosen = examples.pixels(rows).contiguous(), torch.arange(len(rows))
    if scale.numel() != channels or shift.numel() != channels:
        scale, shift = scale.expand(channels).contiguous(), shift.expand(channels).contiguous()
    batch = empty_maps(count := rows.shape[0], channels, height, width)
    sizes = count, images.shape[0], height, width, CROP_PADDING
    try:
        call(library.prepare, *sizes, images, chosen, moves, scale, shift, batch)
    except MemoryError:  # or a wrong row, and torch says which
        return examples.prepared(rows, moves)
    return batch
