"""Makes batches from examples that stay on the accelerator, by whole-tensor operations."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fedweave.core.transfers import move
from fedweave.datasets.partitions.groups import Transform

Batch = tuple[Tensor, Tensor]
Prepare = Callable[["Examples", Tensor, Tensor | None], Tensor]
"""Does what `Examples.prepared` does."""

# Bytes of pixels prepared at a time. On a CPU, enough to spread the cost of a call and still in
# cache. On a GPU, where each call is a launch, a whole epoch of most clients.
CPU_BLOCK_BYTES = 2**18
GPU_BLOCK_BYTES = 2**23
CROP_PADDING = 4
IMAGE_AXES = 4
IDENTITY = Transform()


@dataclass(frozen=True)
class Examples:
    """Some rows of a resident data set."""

    images: Tensor  # count × `Inputs.shape`, and images in bytes; on the host if they are too many
    labels: Tensor
    rows: Tensor  # where the images are
    scale: Tensor
    shift: Tensor
    transform: Transform = IDENTITY
    features: Tensor | None = None  # of a frozen body, for each of `rows`

    @classmethod
    def of(
        cls,
        images: Tensor,
        labels: Tensor,
        mean: Sequence[float] = (0.5,),
        std: Sequence[float] = (0.5,),
    ) -> "Examples":
        """Take all rows, as (pixel / 255 − mean) / std. Grey ones get the channels of `mean`.

        Rows of a table and windows of a signal are float32, and are taken as they are.
        """
        centre, spread = (torch.tensor(values, device=labels.device) for values in (mean, std))
        rows = torch.arange(len(labels), device=images.device)
        kind = cls if images.ndim == IMAGE_AXES else EncodedExamples
        return kind(images, labels, rows, scale=1 / (255 * spread), shift=-centre / spread)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Join parts of one data set. Pixels are copied only if the parts have their own."""
        first, rows = parts[0], torch.cat([part.rows.to(parts[0].rows.device) for part in parts])
        known = [part.features for part in parts if part.features is not None]
        whole = replace(first, rows=rows, features=torch.cat(known) if known else None)
        if all(part.transform == first.transform and part.images is first.images for part in parts):
            return whole
        images = torch.cat([part.pixels(part.rows).to(rows.device) for part in parts])
        labels = torch.cat([part.labels[part._on_device(part.rows)] for part in parts])
        in_order = torch.arange(len(rows)).to(rows)
        return replace(whole, images=images, labels=labels, rows=in_order, transform=IDENTITY)

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, positions: NDArray[np.int64]) -> Self:
        (chosen,) = move([torch.from_numpy(positions)], self.rows.device)
        features = None if self.features is None else self.features[self._on_device(chosen)]
        return replace(self, rows=self.rows[chosen], features=features)

    def batches(
        self,
        size: int,
        shuffle: np.random.Generator | None = None,
        augment: bool = False,
        prepare: Prepare | None = None,
    ) -> Iterator[Batch]:
        """Yield one pass, whose last batch may be smaller. `shuffle` also draws the augmentation.

        Where there are features, they take the place of images that are not augmented.
        """
        rows, features, moves = self.rows, self.features, None
        if shuffle is not None:
            # Drawn on the host, so that every kind of device sees the same batches.
            drawn = [shuffle.permutation(len(self))]
            if augment:
                reach = 2 * CROP_PADDING + 1
                drawn.append(shuffle.integers((reach, reach, 2), size=(len(self), 3)))
            order, *rest = move(list(map(torch.from_numpy, drawn)), self.rows.device)
            rows, moves = rows.index_select(0, order), rest[0] if augment else None
            if features is not None:
                features = None if augment else features[self._on_device(order)]
        labels = self.labels.index_select(0, self._on_device(rows))
        if not len(self):
            return
        if features is not None:
            yield from zip(features.split(size), labels.split(size), strict=True)
            return
        room = CPU_BLOCK_BYTES if self.labels.is_cpu else GPU_BLOCK_BYTES
        step = size * max(1, room // (size * self.images.shape[1:].numel()))
        prepare, blocks = self._preparer(prepare), rows.split(step) if step < len(self) else [rows]
        moves_of = [None] * len(blocks) if moves is None else moves.split(step)
        made = (prepare(self, *block) for block in zip(blocks, moves_of, strict=True))
        batches = made if step == size else (each for block in made for each in block.split(size))
        yield from zip(batches, labels.split(size), strict=True)

    def prepared(self, rows: Tensor, moves: Tensor | None) -> Tensor:
        """Return these rows of the data set as a network takes them, after any `crop_and_flip`."""
        pixels = self.pixels(rows)
        if moves is not None:
            pixels = crop_and_flip(pixels, self._on_device(moves))
        return self._normalize(pixels)

    def pixels(self, rows: Tensor) -> Tensor:
        """Return these rows of the data set as the client sees them, in bytes on its device."""
        pixels = self._on_device(self.images.index_select(0, rows.to(self.images.device)))
        return pixels if self.transform == IDENTITY else transformed(pixels, self.transform)

    def _preparer(self, faster: Prepare | None) -> Prepare:
        return faster or Examples.prepared

    def _normalize(self, pixels: Tensor) -> Tensor:
        count, height, width, channels = pixels.shape
        channels = max(channels, len(self.scale))
        # Whole image rows against tiled constants vectorize; a last axis of three does not.
        lines = pixels.expand(-1, -1, -1, channels).reshape(count, height, -1).float()
        scale, shift = (part.expand(width, channels).flatten() for part in (self.scale, self.shift))
        # The permutation only renames axes: the memory is already channels-last.
        images = lines.mul_(scale).add_(shift).view(count, height, width, -1).permute(0, 3, 1, 2)
        return images.contiguous() if images.is_mps else images

    def _on_device(self, tensor: Tensor) -> Tensor:
        return move([tensor], self.labels.device)[0]


class EncodedExamples(Examples):
    """Rows or windows, which the run's encoding has made ready for a network."""

    def prepared(self, rows: Tensor, moves: Tensor | None) -> Tensor:
        return self.pixels(rows)

    def _preparer(self, faster: Prepare | None) -> Prepare:
        return lambda examples, rows, moves: examples.prepared(rows, moves)


def transformed(pixels: Tensor, transform: Transform) -> Tensor:
    turns, inverted, colour_steps, degrees = transform
    if degrees is not None:
        pixels = turned_in_disc(pixels, degrees)
    if turns % 2 and pixels.shape[1] != pixels.shape[2]:
        pixels = pixels.flip(2 if turns == 1 else 1)  # a quarter turn would change the shape
    else:
        pixels = pixels.rot90(turns, (1, 2))
    return (255 - pixels if inverted else pixels).roll(colour_steps, 3).contiguous()


def turned_in_disc(pixels: Tensor, degrees: float) -> Tensor:
    """Turn the central disc anticlockwise. The corners go black, or they would show the angle."""
    count, height, width, _ = pixels.shape
    down, across = (torch.arange(n, device=pixels.device) - (n - 1) / 2 for n in (height, width))
    y, x = torch.meshgrid(down, across, indexing="ij")
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    sources = torch.stack([(cos * x - sin * y) * 2 / width, (sin * x + cos * y) * 2 / height], -1)
    grid, images = sources.expand(count, -1, -1, -1), pixels.permute(0, 3, 1, 2).float()
    turned = functional.grid_sample(images, grid, align_corners=False).permute(0, 2, 3, 1)
    is_inside = x.square() + y.square() <= (min(height, width) / 2) ** 2
    return (turned * is_inside[..., None]).round().to(pixels.dtype)


def crop_and_flip(pixels: Tensor, moves: Tensor) -> Tensor:
    """Crop each zero-padded image at its (top, left), and mirror it if its third move is 1."""
    count, height, width, channels = pixels.shape
    padded = functional.pad(pixels, (0, 0, *[CROP_PADDING] * 4))
    top, left, mirrored = moves.T[..., None]
    image, down, across = (torch.arange(n, device=pixels.device) for n in (count, height, width))
    ys = image[:, None] * padded.shape[1] + top + down
    xs = left + torch.where(mirrored == 1, width - 1 - across, across)
    sources = ys[:, :, None] * padded.shape[2] + xs[:, None, :]
    return padded.reshape(-1, channels).index_select(0, sources.flatten()).view(pixels.shape)


@dataclass(frozen=True)
class ClientData:
    train: Examples
    validation: Examples
    test: Examples
    pool: Examples | None = None  # all clients' training examples, for a half that is not federated
    seen: NDArray[np.bool_] | None = None  # test examples whose copy or subject is in training
    subjects: NDArray[np.uint64] | None = None  # of the training examples; 0 where one has none
    triggered: Examples | None = None  # test examples with an attack's trigger, and its target
