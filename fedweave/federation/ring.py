"""Codes a client's change in a few bits a weight, so that masked uploads can still be added.

A change is rotated at random, which leaves it without outliers, and rounded at random to a step
that the whole cohort shares. Nothing is clipped: the integers are added modulo a small ring, which
only their sum has to fit (Bonawitz et al., 2019).

Each client also adds a checksum of its integers, and a few exact *probes* of its change. Both are
linear, so their totals depend on the sum alone. The checksum shows a wrap-around, and the probes
give the sum's size even then.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import torch
from annotated_types import Ge, Le, MinLen
from numpy.typing import NDArray
from pydantic import field_validator
from torch import Tensor

from fedweave.core.settings.values import Section
from fedweave.core.tensors import Bundle
from fedweave.federation.quantizer import OutOfRangeError, largest_of

BLOCK = 256  # values that one rotation mixes
PROBES = 16  # of each group
CHECKS = "checks"  # the array of the checksum and the probes
FINEST_STEP, COARSEST_STEP = 2.0**-40, 2.0**40
LARGEST_CHANGE = 2.0**10  # beyond which a client has diverged; its rotation is at most 2¹⁴
MOST_BITS = 56  # which hold any such sum, even at the finest step

Arrays = dict[str, NDArray[Any]]


class Group(Section):
    """Names the tensors of one part that share a ring and a step."""

    part: str
    names: Annotated[tuple[str, ...], MinLen(1)]
    base: str | None = None  # the part of the request that they are changes to
    bits: Annotated[int, Ge(2), Le(MOST_BITS)] = MOST_BITS
    step: Annotated[float, Ge(FINEST_STEP), Le(COARSEST_STEP)] = FINEST_STEP  # of the mean change
    weight: Annotated[int, Ge(1)] = 1  # of the whole cohort
    is_weighted: bool = True  # by examples; if not, each client weighs 1

    @property
    def key(self) -> str:
        return f"{self.part}/{self.names[0]}" + (f" from {self.base}" if self.base else "")

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(2**self.bits - 1)

    def on(self, base: str | None) -> Self:
        return self.model_copy(update={"base": base})

    def start_of(self, name: str, sent: Bundle) -> Tensor:
        return sent.get(self.base or "", {}).get(name, torch.zeros(()))

    def count(self, schema: Bundle) -> int:
        return sum(schema[self.part][name].numel() for name in self.names)

    def columns(self, schema: Bundle) -> int:
        """Count the blocks. If they are odd, a block does not follow one input through a layer."""
        return math.ceil(self.count(schema) / BLOCK) | 1


@dataclass(frozen=True)
class Opened:
    """Holds a sum whose masks are off. Its sizes are those of the rotated mean change, by group."""

    integers: Arrays  # signed
    has_wrapped: bool
    spreads: dict[str, float]  # the root mean square, as the probes estimate it


class Ring(Section):
    """Fixes how the changes of one masked sum are coded. All its clients sign the same."""

    seed: Annotated[int, Ge(0)]  # of the rotation and the checksum, which are public
    groups: tuple[Group, ...]

    @field_validator("groups")
    @classmethod
    def _check_apart(cls, groups: tuple[Group, ...]) -> tuple[Group, ...]:
        """Refuse to sum a tensor twice. Two weightings of it could single a client out."""
        coded = [f"{group.part}/{name}" for group in groups for name in group.names]
        if len(set(coded)) < len(coded):
            raise ValueError("hold a tensor twice")
        return groups

    def rest_of(self, bundle: Bundle) -> Bundle:
        """Return the tensors that are in no group, and so are summed exactly."""
        coded = {(group.part, name) for group in self.groups for name in group.names}
        return {
            part: {name: tensor for name, tensor in tensors.items() if (part, name) not in coded}
            for part, tensors in bundle.items()
        }

    def like(self, schema: Bundle) -> Arrays:
        """Return arrays with the names, types and shapes of an encoded change."""
        checks = {CHECKS: np.zeros(1 + PROBES * len(self.groups), np.uint64)}
        return checks | {
            group.key: np.broadcast_to(group.dtype.type(0), BLOCK * group.columns(schema))
            for group in self.groups
        }

    def encode(self, upload: Bundle, received: Bundle, examples: int, client: int) -> Arrays:
        """Code a client's change to what it received, or raise `OutOfRangeError`."""
        rounding = np.random.default_rng([self._secret_of(upload), client])
        arrays, probes, checksum = {}, [], 0
        for group, signs, factors in self._drawn(upload):
            if (weight := examples if group.is_weighted else 1) > group.weight:
                raise OutOfRangeError(f"it counts {weight} examples, more than all said they had")
            values = np.zeros(signs.shape, np.float32)
            for name, place in _places(group, upload, values):
                place[:] = (upload[group.part][name] - group.start_of(name, received)).numpy()
                largest_of(f"the change of {name}", place, LARGEST_CHANGE, is_signed=True)
            values = _rotated(values * signs) * np.float32(weight / group.weight)
            probes += list(values[:PROBES].sum(1, np.float64) / math.sqrt(values.shape[1]))
            values /= np.float32(group.step)
            below = np.floor(values)
            is_up = rounding.random(values.shape, np.float32) < values - below
            integers = below.astype(np.int64) + is_up
            checksum += _checksum(integers, factors)
            arrays[group.key] = integers.astype(group.dtype).ravel()
        checks = [checksum, *(round(probe / FINEST_STEP) for probe in probes)]
        return arrays | {CHECKS: np.array([each % 2**64 for each in checks], np.uint64)}

    def open(self, total: Arrays, schema: Bundle) -> Opened:
        """Read the sum of some clients' encoded changes."""
        integers, checksum = {}, 0
        for group, _, factors in self._drawn(schema):
            spare = 8 * group.dtype.itemsize - group.bits
            signed = (total[group.key] << spare).view(f"i{group.dtype.itemsize}") >> spare
            integers[group.key] = signed = signed.reshape(BLOCK, -1)
            checksum += _checksum(signed.astype(np.int64), factors)
        probes = total[CHECKS][1:].view(np.int64).reshape(-1, PROBES) * FINEST_STEP
        spreads = dict(zip(integers, np.sqrt((probes**2).mean(1)).tolist(), strict=True))
        return Opened(integers, checksum % 2**64 != int(total[CHECKS][0]), spreads)

    def decode(self, opened: Opened, schema: Bundle) -> Bundle:
        """Return the sum of the changes, each times its weight, in float64."""
        change: Bundle = {group.part: {} for group in self.groups}
        for group, signs, _ in self._drawn(schema):
            values = _rotated(opened.integers[group.key] * (group.step * group.weight)) * signs
            for name, place in _places(group, schema, values):
                change[group.part][name] = torch.from_numpy(place)
        return change

    def pack(self, arrays: Arrays) -> NDArray[np.uint8]:
        """Lay masked arrays end to end, without the bits that are outside their rings."""
        pieces = []
        for key, bits in self._bits().items():
            digits = arrays[key].view(np.uint8).reshape(len(arrays[key]), -1)
            pieces.append(digits[:, : bits // 8].ravel())
            pieces += [np.packbits(digits[:, bits // 8] & 1 << bit) for bit in range(bits % 8)]
        return np.concatenate(pieces)

    def packed_bytes(self, schema: Bundle) -> int:
        like = self.like(schema)
        return sum(len(like[key]) * bits // 8 for key, bits in self._bits().items())

    def unpack(self, packed: NDArray[np.uint8], schema: Bundle) -> Arrays:
        arrays = {key: np.zeros(each.shape, each.dtype) for key, each in self.like(schema).items()}
        for key, bits in self._bits().items():
            count, whole = len(arrays[key]), bits // 8
            digits = arrays[key].view(np.uint8).reshape(count, -1)
            low, planes, packed = np.split(packed, [count * whole, count * bits // 8])
            digits[:, :whole] = low.reshape(count, whole)
            for bit, plane in enumerate(np.unpackbits(planes).reshape(-1, count)):
                digits[:, whole] |= plane << bit
        return arrays

    def _bits(self) -> dict[str, int]:
        return {CHECKS: 64} | {group.key: group.bits for group in self.groups}

    def _drawn(
        self, schema: Bundle
    ) -> Iterator[tuple[Group, NDArray[np.int8], NDArray[np.uint64]]]:
        """Yield each group with its random signs, and the factors of its checksum."""
        stream = np.random.PCG64(self.seed)  # whose raw numbers no release of numpy changes
        for group in self.groups:
            columns = group.columns(schema)
            flips = np.unpackbits(stream.random_raw(BLOCK // 64 * columns).view(np.uint8))
            signs = 1 - 2 * flips.view(np.int8).reshape(BLOCK, columns)
            yield group, signs, stream.random_raw(BLOCK + columns)

    def _secret_of(self, upload: Bundle) -> int:
        """Derive the seed of the rounding from the upload itself.

        A server that knew the seed could tell which client had rounded a value up. It cannot know
        this one, and yet the same run gives the same bits.
        """
        hashed = hashlib.sha256(self.model_dump_json().encode())
        for group in self.groups:
            for name in group.names:
                tensor = upload.get(group.part, {}).get(name)
                if tensor is None or tensor.dtype != torch.float32:
                    raise OutOfRangeError(f"it has no float32 tensor {name} to compress")
                hashed.update(tensor.contiguous().numpy().data)
        return int.from_bytes(hashed.digest())


def _places(
    group: Group, schema: Bundle, values: NDArray[Any]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield each tensor's name, and its view of the group's values."""
    at = 0
    for name in group.names:
        like = schema[group.part][name]
        yield name, values.ravel()[at : at + like.numel()].reshape(like.shape)
        at += like.numel()


def _rotated(values: NDArray[Any]) -> NDArray[Any]:
    """Apply Hadamard's rotation, which is its own inverse, to each column. Overwrites `values`."""
    spare = np.empty_like(values)
    for _ in range(BLOCK.bit_length() - 1):
        np.add(values[::2], values[1::2], out=spare[: BLOCK // 2])
        np.subtract(values[::2], values[1::2], out=spare[BLOCK // 2 :])
        values, spare = spare, values
    values /= math.sqrt(BLOCK)
    return values


def _checksum(integers: NDArray[np.int64], factors: NDArray[np.uint64]) -> int:
    """Add the integers modulo 2⁶⁴, each times a factor for its row and one for its column."""
    return int(factors[:BLOCK] @ (integers.view(np.uint64) @ factors[BLOCK:]))
