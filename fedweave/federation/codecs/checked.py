"""Runs a user's codec, and names it and the cause when it goes wrong."""

import traceback
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from numpy.random import Generator

from fedweave.core.tensors import Tensors
from fedweave.errors import UsageError, system_fault
from fedweave.federation.codecs.base import Codec, import_codec
from fedweave.federation.protocol import BadReplyError, check_schema
from fedweave.federation.refusals import printable, short_text

LONGEST_ERROR = 300  # characters


@dataclass(frozen=True, kw_only=True)
class CheckedCodec(Codec):
    path: str

    def encode(
        self, change: Tensors, memory: Tensors, random: Generator
    ) -> tuple[Tensors, Tensors]:
        subject = f"{self.path}.encode"
        try:
            found: object = self._build().encode(change, memory, random)
        except Exception as error:
            if system_fault(error):
                raise
            raise UsageError(f"{subject} raised {_describe(error)}") from error
        if not (isinstance(found, tuple | list) and len(found) == 2):
            raise UsageError(
                f"{subject} must return a payload and a memory, and returned {_kind(found)}. "
                "Without a memory, return `payload, {}`."
            )
        payload, kept = found
        if fault := _fault_in(payload, "payload", is_sent=True) or _fault_in(kept, "memory"):
            raise UsageError(f"{subject} {fault}.")
        return dict(payload), dict(kept)

    def decode(self, payload: Tensors, schema: Tensors) -> Tensors:
        """Refuse only the reply, since the fault may be its payload's."""
        subject = f"{self.path}.decode"
        try:
            change = self._build().decode(payload, schema)
        except Exception as error:
            raise BadReplyError(f"{subject} raised {_describe(error)}") from error
        if fault := _fault_in(change, "change"):
            raise BadReplyError(f"{subject} {fault}")
        try:
            check_schema({"change": change}, {"change": schema})
        except BadReplyError as error:
            raise BadReplyError(f"{subject} returned a change in which {error}") from error
        return dict(change)

    def _build(self) -> Codec:
        return import_codec(self.path)(coarseness=self.coarseness)


def _describe(error: Exception) -> str:
    """Word an error with its place: the innermost line in the file that was called."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename != __file__]
    own = [frame for frame in own if frame.filename == own[0].filename]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {printable(str(error)[:LONGEST_ERROR])}{place}"


def _fault_in(tensors: object, what: str, is_sent: bool = False) -> str | None:
    if not isinstance(tensors, Mapping):
        return f"returned {_kind(tensors)} as its {what}, and not a dict of tensors"
    for name, each in tensors.items():
        found = f"returned a {what} whose {short_text(repr(name))} is"
        if not isinstance(name, str):
            return f"{found} a name that is no string"
        if not isinstance(each, torch.Tensor):
            return f"{found} {_kind(each)}, and not a torch.Tensor"
        if each.layout != torch.strided:
            return f"{found} {each.layout}, and not dense"
        try:
            if is_sent:
                each.numpy(force=True)
        except TypeError:
            return f"{found} {each.dtype}, which NumPy lacks"
    return None


def _kind(value: object) -> str:
    kind = type(value)
    name = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
    return "None" if value is None else f"a value of type {name}"
