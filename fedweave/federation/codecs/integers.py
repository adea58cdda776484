"""Writes small integers in little more than their entropy, with Zstandard.

Its Huffman codes spend at least a bit on a byte. So where most integers are −1, 0 or 1, four share
a byte, and the others follow apart. A reader says how many it expects, and never holds more.
"""

import struct
from functools import cache
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.signedinteger[Any]]

WIDTHS = (1, 2, 4)  # in bytes
MOST_LARGE = 0.3  # the share of other integers, up to which four to a byte pays
LARGE = -2  # stands for one of those, in two bits
GATHER = np.uint32(0x01041040)  # moves the two low bits of four bytes into the highest
SPREAD = np.array([0, 1, LARGE, -1], np.int8)[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3]


def type_for(largest: float) -> np.dtype[Any]:
    """Return the narrowest type that holds the integers up to ±`largest`."""
    return np.dtype(f"<i{next(width for width in WIDTHS if largest < 2 ** (8 * width - 1))}")


def write_integers(stream: IO[bytes], values: Integers) -> None:
    is_large = (values + 1).view(f"u{values.itemsize}") > 2
    is_sparse = np.count_nonzero(is_large) <= MOST_LARGE * values.size
    stream.write(struct.pack("B?", values.itemsize, is_sparse))
    if is_sparse:
        where = np.flatnonzero(is_large)
        codes = np.zeros(values.size + -values.size % 4, np.int8)
        np.bitwise_and(values, 3, out=codes[: values.size], casting="unsafe")
        codes[where] = LARGE & 3
        words = codes.view("<u4")
        words *= GATHER
        words >>= 24
        _write_bytes(stream, words.astype(np.uint8))
        values = values[where]
    # With the sign in the lowest bit, the high bytes of small integers are all zero.
    folded = (values << 1) ^ (values >> 8 * values.itemsize - 1)
    for plane in folded.view(np.uint8).reshape(-1, values.itemsize).T:
        _write_bytes(stream, np.ascontiguousarray(plane))


def read_integers(stream: IO[bytes], count: int) -> Integers:
    """Read `count` integers, or raise ValueError."""
    width, is_sparse = read_numbers(stream, "B?")
    if width not in WIDTHS:
        raise ValueError(f"no integer has {width} bytes")
    if not is_sparse:
        return _read_planes(stream, count, width)
    codes = SPREAD.view("<u4").ravel().take(_read_bytes(stream, -(-count // 4)))
    values: Integers = codes.view(np.int8)[:count].astype(f"<i{width}", copy=False)
    where = np.flatnonzero(values == LARGE)
    values[where] = _read_planes(stream, len(where), width)
    return values


def read_numbers(stream: IO[bytes], layout: str) -> tuple[Any, ...]:
    if len(data := stream.read(size := struct.calcsize(layout))) < size:
        raise ValueError("a payload is cut short")
    return struct.unpack(layout, data)


def check_ended(stream: IO[bytes]) -> None:
    if stream.read(1):
        raise ValueError("a payload holds more than its tensors")


def _read_planes(stream: IO[bytes], count: int, width: int) -> Integers:
    planes = np.stack([_read_bytes(stream, count) for _ in range(width)], axis=1)
    folded = planes.view(f"<u{width}").ravel()
    values: Integers = ((folded >> 1) ^ -(folded & 1)).view(f"<i{width}")
    return values


def _write_bytes(stream: IO[bytes], data: NDArray[np.uint8]) -> None:
    if data.size:
        shorter = min(data.data, _zstandard().compress(data, asbytes=True), key=len)
        stream.writelines([struct.pack("<I", len(shorter)), shorter])


def _read_bytes(stream: IO[bytes], size: int) -> NDArray[np.uint8]:
    (length,) = read_numbers(stream, "<I") if size else (0,)
    if length > size or len(data := stream.read(length)) < length:
        raise ValueError("a payload is not of the size of its tensor")
    try:
        return np.frombuffer(data if length == size else _zstandard().decompress(data, size), "u1")
    except OSError as error:
        raise ValueError("a payload does not unpack to the size of its tensor") from error


@cache
def _zstandard() -> Any:
    import pyarrow  # which a run without compression need not wait for

    return pyarrow.Codec("zstd", 1)
