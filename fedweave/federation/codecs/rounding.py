"""Defines the two built-in codecs, of `transfer=compressed` and of `transfer=float16`."""

import io
import math
import struct

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from fedweave.core.tensors import Tensors
from fedweave.federation import protocol
from fedweave.federation.codecs.base import SMALL, STRETCH, Codec, flat, root_mean_square
from fedweave.federation.codecs.integers import (
    Integers,
    check_ended,
    read_integers,
    read_numbers,
    type_for,
    write_integers,
)

STEP, SMALL_STEP = 4.0, 0.5  # times the root mean square of a tensor's change
LEAST_STEP = 1e-30
FLOAT16_SCALE = 2.0**10  # or a change below 6e-5 would lose digits


class RandomRounding(Codec):
    """Rounds each tensor's change to a grid without bias (Mitchell et al., 2022)."""

    def encode(
        self, change: Tensors, memory: Tensors, random: Generator
    ) -> tuple[Tensors, Tensors]:
        stream = io.BytesIO()
        for name in sorted(change):
            values = flat(change[name])
            factor = self.coarseness * (STEP if values.size > SMALL else SMALL_STEP)
            step = np.float32(max(factor * root_mean_square(values), LEAST_STEP))
            stream.write(struct.pack("<f", step))
            write_integers(stream, _rounded(values, step, random))
        return {"bytes": torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)}, {}

    def decode(self, payload: Tensors, schema: Tensors) -> Tensors:
        stream, change = io.BytesIO(payload["bytes"].numpy().data), {}
        for name, like in sorted(schema.items()):
            (step,) = read_numbers(stream, "<f")
            integers = torch.from_numpy(read_integers(stream, like.numel()))
            change[name] = integers.float().mul_(step).view(like.shape)
        check_ended(stream)
        return change


def _rounded(values: NDArray[np.float32], step: np.float32, random: Generator) -> Integers:
    """Return ⌊value / step + u⌋, with u uniform from 0 to 1."""
    if not (values.size and math.isfinite(step)):  # the step then tells the server of the NaN
        return np.zeros(values.size, np.int8)
    integers = np.empty(values.size, type_for(max(values.max(), -values.min()) / step + 2))
    # A byte for each value is quick to draw, and one shared fraction takes away its bias.
    fraction, scale = random.random(dtype=np.float32), 256 / step
    for at in range(0, values.size, STRETCH):
        piece = values[at : at + STRETCH] * scale
        piece += random.bit_generator.random_raw(-(-piece.size // 8)).view(np.uint8)[: piece.size]
        piece += fraction
        piece *= np.float32(1 / 256)
        integers[at : at + STRETCH] = np.floor(piece, out=piece)
    return integers


class Float16(Codec):
    """Sends a change with 11 significant bits, however small it is beside its weight."""

    def encode(
        self, change: Tensors, memory: Tensors, random: Generator
    ) -> tuple[Tensors, Tensors]:
        scaled = {name: each * FLOAT16_SCALE for name, each in change.items()}
        return protocol.narrow(scaled, "float16"), {}

    def decode(self, payload: Tensors, schema: Tensors) -> Tensors:
        return {name: each.float() / FLOAT16_SCALE for name, each in payload.items()}
