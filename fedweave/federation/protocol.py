"""Names the kinds of messages, and encodes and checks the tensors and numbers in them.

`requests.py` and `replies.py` build the typed messages from these.
"""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from numpy.typing import NDArray
from torch import Tensor

from fedweave.core.flower_internals import record_of
from fedweave.core.tensors import Bundle, Tensors
from fedweave.federation.refusals import printable

HANDSHAKE = "query"
TRAIN = "train"
EVALUATE = "evaluate"
# Only fedweave's own apps exchange these.
SAVE_MODEL = "evaluate.save_model"
LIST_CLASSES = "query.list_classes"
BATCH = "train.batch"
MASK_STEP = "query.masks"
IDENTIFY = "query.count_nodes"  # the same in every protocol, since its reply names the protocol

GLOBAL_PART = "global model"  # a part of a bundle that no half sees
FOR_UNTRAINED = "for untrained "  # before the parts of a bundle that only such a site scores with

# The records of a compressed message, beside those of the tensors that travel as they are.
CODED = "fedweave-coded"  # the payloads, which depend on what the receiver holds
VERSIONS = "fedweave-versions"  # the digests of what a request's payloads decode to
BASES = "fedweave-bases"  # the parts that a reply's payloads are changes to

TOO_LATE = "no reply by the deadline"
OFFLINE = "it is offline"
DROPPED_OUT = "it dropped out"
LOST_MODEL = "it has lost the model that it was sent a change of"
ABSENCES = (TOO_LATE, OFFLINE, DROPPED_OUT, LOST_MODEL)

DIVERGED = "; is train.lr too high?"  # ends the reason for a reply that is not finite

LARGEST_FLOAT16 = torch.finfo(torch.float16).max

Values = Mapping[str, Mapping[str, Tensor | NDArray[Any]]]
"""A bundle that is only read, and whose values may still lie in a message."""


class BadReplyError(Exception):
    """Says why a reply is left out."""


def to_record(tensors: Tensors) -> ArrayRecord:
    return record_of({name: _encode(tensor) for name, tensor in tensors.items()})


def from_record(record: ArrayRecord) -> Tensors:
    # Sorted and copied, so that no result depends on a transport's order or alignment.
    return {name: _decode(array) for name, array in sorted(record.items())}


def narrow(tensors: Tensors, transfer: object) -> Tensors:
    """Convert tensors to the type that they travel in, except those that it cannot hold."""

    def fits(tensor: Tensor) -> bool:
        return tensor.dtype == torch.float32 and bool((tensor.abs() <= LARGEST_FLOAT16).all())

    if transfer != "float16":
        return tensors
    return {name: tensor.half() if fits(tensor) else tensor for name, tensor in tensors.items()}


def widen(tensors: Tensors, transfer: object) -> Tensors:
    if transfer != "float16":
        return tensors
    return {name: t.float() if t.dtype == torch.float16 else t for name, t in tensors.items()}


def as_received(bundle: Bundle, transfer: object) -> Bundle:
    """Return a bundle as its receiver gets it."""
    return {part: widen(narrow(tensors, transfer), transfer) for part, tensors in bundle.items()}


def count_bytes(message: Message) -> int:
    """Count the bytes of the values of a message's tensors."""
    return sum(
        math.prod(array.shape) * np.dtype(array.dtype).itemsize
        for record in _array_records(message).values()
        for array in record.values()
    )


def _array_records(message: Message) -> dict[str, ArrayRecord]:
    # Flower's own view of them is built anew, with checks, at each use.
    return {key: each for key, each in message.content.items() if type(each) is ArrayRecord}


class _Encoding(NamedTuple):
    """Holds what is the same for all arrays of one type and shape."""

    dtype: np.dtype
    header: bytes  # of the .npy format
    size: int  # in bytes, with the header


def _encode(tensor: Tensor) -> tuple[str, tuple[int, ...], bytes]:
    """Encode as `Array(tensor)` does, with one copy and without writing the .npy header anew."""
    values = tensor.contiguous().numpy(force=True)
    dtype, shape = _type_name(values.dtype), values.shape
    return dtype, shape, b"".join([_encoding(dtype, shape).header, values.data])


def _decode(array: Array) -> Tensor:
    values = _view(array)
    tensor = torch.empty(values.shape, dtype=_torch_type(values.dtype))
    tensor.numpy()[...] = values
    return tensor


def _view(array: Array) -> NDArray[Any]:
    """Return an array's values for reading, where they lie if that can be done."""
    shape, data = tuple(array.shape), array.data
    dtype, header, size = _encoding(array.dtype, shape)
    if len(data) == size and data.startswith(header):
        return np.ndarray(shape, dtype, data, len(header))
    values = array.numpy().copy(order="C")  # another app's, perhaps in column order
    if (values.dtype, values.shape) != (dtype, shape) or data.startswith(header):
        raise ValueError("an array is not of the type and shape that it states")
    return values


@lru_cache(maxsize=1024)
def _encoding(type_name: str, shape: tuple[int, ...]) -> _Encoding:
    dtype, header = np.dtype(type_name), io.BytesIO()
    if dtype.hasobject:  # its bytes would be taken for addresses
        raise ValueError("an array holds objects")
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return _Encoding(dtype, header.getvalue(), header.tell() + math.prod(shape) * dtype.itemsize)


@lru_cache(maxsize=64)
def _torch_type(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


@lru_cache(maxsize=64)
def _type_name(dtype: np.dtype) -> str:
    return dtype.name  # which numpy works out anew each time


def read_bundle(message: Message, transfer: object = None) -> Bundle:
    records = _array_records(message)
    return {part: widen(from_record(record), transfer) for part, record in records.items()}


def read_texts(record: ConfigRecord, key: str) -> list[str]:
    texts = record.get(key)
    return [text for text in texts if isinstance(text, str)] if isinstance(texts, list) else []


def check_answered(reply: Message | None) -> Message:
    if reply is None:
        raise BadReplyError(TOO_LATE)
    if reply.has_error():
        raise BadReplyError(printable(reply.error.reason or f"error {reply.error.code}"))
    return reply


def read_number(reply: Message, key: str) -> float:
    metrics = reply.content.get("metrics")
    value = metrics.get(key) if isinstance(metrics, MetricRecord) else None
    if not isinstance(value, int | float):
        raise BadReplyError(f"its reply has no {key}")
    return value


def read_finite(reply: Message, key: str) -> float:
    if not abs(value := read_number(reply, key)) < math.inf:
        raise BadReplyError(f"its {key} is {value}{DIVERGED}")
    return value


def read_count(reply: Message, key: str, least: int = 0, most: float = float("inf")) -> int:
    value = read_number(reply, key)
    if value % 1 or not least <= value <= most:
        raise BadReplyError(f"its {key} is {value}, which cannot be")
    return int(value)


def read_checked_bundle(reply: Message, schema: Bundle) -> Bundle:
    with decoding():
        return checked(read_bundle(reply), schema)


def checked(found: Bundle, schema: Bundle) -> Bundle:
    """Return a reply's tensors, which must be finite and match `schema` in name, shape and type."""
    empty: Bundle = {part: {} for part in schema}
    check_schema(bundle := empty | found, schema)
    for part in sorted(bundle):
        for name, tensor in bundle[part].items():
            # The extremes carry any NaN, and take a tenth of the time of isfinite().
            if tensor.numel() and not all(map(math.isfinite, tensor.aminmax())):
                raise BadReplyError(f"{name} holds NaN or infinity{DIVERGED}")
            if name.endswith("running_var") and (tensor < 0).any():
                raise BadReplyError(f"{name} is negative")
    return bundle


def view_bundle(reply: Message, schema: Bundle) -> Values:
    """Return a reply's tensors without a copy. They must match `schema`, and may hold anything."""
    with decoding():
        records = _array_records(reply).items()
        bundle = {part: {n: _view(a) for n, a in each.items()} for part, each in records}
        check_schema(bundle, schema)
    return bundle


@contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, EOFError, MemoryError) as error:
        raise BadReplyError(f"its arrays cannot be decoded ({error})") from error


def check_schema(bundle: Values, schema: Bundle) -> None:
    for part in sorted(schema.keys() | bundle.keys()):
        expected, found = schema.get(part, {}), bundle.get(part, {})
        if expected.keys() != found.keys():
            odd = min(expected.keys() ^ found.keys())
            raise BadReplyError(
                f"{printable(odd)} is {'missing' if odd in expected else 'unexpected'}"
            )
        for name, like in expected.items():
            values = found[name]
            dtype = values.dtype if isinstance(values, Tensor) else _torch_type(values.dtype)
            if (values.shape, dtype) != (like.shape, like.dtype):
                raise BadReplyError(
                    f"{name} is {dtype} {tuple(values.shape)}, not {like.dtype} {tuple(like.shape)}"
                )
