"""Reads what `torch.save` wrote, without importing or running anything that the file names.

torch's `weights_only` loader refuses a whole file for one foreign object. Its `safe_globals` can
put stand-ins in their place, but not for subclasses of dict, nor in files of the format before
torch 1.6, nor in later pickle protocols.
"""

import pickle
import tarfile
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch


class StandIn:
    """Takes the place of any class, function or object, and only keeps what it is given."""

    dtype, dump_patches = torch.uint8, False  # torch asks these of storage and module classes
    arguments: tuple[object, ...]
    entries: dict[object, object]  # its attributes, and its items if it was a dict

    def __new__(cls, *arguments: object, **_: object) -> Self:
        made = super().__new__(cls)
        made.arguments, made.entries = arguments, {}
        return made

    def __call__(self, *arguments: object) -> "StandIn":
        return StandIn(*arguments)

    def __setstate__(self, state: object) -> None:  # so a file cannot set attributes, either
        if isinstance(state, dict):
            self.entries.update(state)

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def extend(self, items: Iterable[object]) -> None:
        self.entries.update(enumerate(items, len(self.entries)))

    def append(self, item: object) -> None:
        self.extend([item])


class _Tensor(StandIn):
    def __new__(cls, *arguments: Any) -> Any:
        storage, offset, shape, strides = arguments[:4]
        return torch.empty(0, dtype=storage.dtype).set_(storage, offset, shape, strides)


class _Parameter(StandIn):
    def __new__(cls, tensor: object, *_: object) -> Any:
        return tensor


class _TensorSubclass(StandIn):
    def __new__(cls, rebuild: Any, _type: object, arguments: Any, _state: object) -> Any:
        return rebuild(*arguments)


class _NestedClass(StandIn):
    def __new__(cls, *_: object) -> Any:
        return StandIn


REBUILT: dict[str, type] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _Tensor,
    "torch._utils._rebuild_tensor_v2": _Tensor,
    "torch._utils._rebuild_parameter": _Parameter,
    "torch._utils._rebuild_parameter_with_state": _Parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _Parameter,
    "torch._tensor._rebuild_from_type_v2": _TensorSubclass,
    "__builtin__.getattr": _NestedClass,
    "builtins.getattr": _NestedClass,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return REBUILT.get(f"{module}.{name}", StandIn)


_PICKLE_MODULE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)


def unpickle(path: Path) -> object:
    """The file's tensors and plain values, with a `StandIn` for every other object."""
    # Given a name, torch would choose the format by its suffix.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        with suppress(Exception):  # a pickle can raise nearly anything
            return torch.load(file, map_location="cpu", weights_only=True)
        _check_no_program(path)
        file.seek(0)
        return torch.load(file, "cpu", _PICKLE_MODULE, weights_only=False, encoding="latin1")


def _check_no_program(path: Path) -> None:
    """torch would open these two kinds of file without our unpickler."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    if is_zip:
        # torch's own reader, since another might see other members in the same bytes.
        archive: Any = torch._C.PyTorchFileReader(str(path))
        if "constants.pkl" in archive.get_all_records():
            raise pickle.UnpicklingError("it is a TorchScript program")
    elif tarfile.is_tarfile(path):
        raise pickle.UnpicklingError("it is a tar archive")
