"""Writes and reads tensor files, which carry their own checksum, kind and version."""

import json
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedweave.core.files import checksum_of, replacing
from fedweave.errors import DamagedFileError
from fedweave.store.formats import TENSOR_FILES, upgrade_tensor_file

if TYPE_CHECKING:
    from fedweave.core.tensors import Bundle, Tensors

FROZEN_FILE = "frozen.safetensors"

SAFETENSORS_TYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    "uint8": "U8",
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
}

# A header opens with this and the checksum of all that follows. The safetensors library writes no
# spaces, so a file that another program changed and saved with our metadata is not held to it.
CHECKSUM_OPENING = b'{"__metadata__": {"crc32": "'
LENGTH_BYTES, CHECKSUM_DIGITS = 8, 8
SUMMED_FROM = LENGTH_BYTES + len(CHECKSUM_OPENING) + CHECKSUM_DIGITS


def save_tensors(
    path: Path, tensors: "Tensors", metadata: Mapping[str, Any], durable: bool = True
) -> None:
    """Write a safetensors file, with `metadata` as JSON in its `fedweave` entry.

    The `kind` in the metadata chooses the file's format, and is `state` if it is not given.
    The library's own writers either copy the whole state, which may be most of the memory, or
    leave a scratch file of their own when killed.
    """
    from fedweave.core.tensors import ALIGNMENT, as_bytes

    def rank(name: str) -> tuple[bool, int, str]:
        """Order the tensors so that equal content gives equal bytes, and most are aligned."""
        return tensors[name].nbytes % ALIGNMENT > 0, -tensors[name].element_size(), name

    order = sorted(tensors, key=rank)
    header: dict[str, Any] = {}
    end = 0
    for name in order:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        dtype = SAFETENSORS_TYPES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    kind = metadata.get("kind", "state")
    noted = json.dumps(TENSOR_FILES[kind].stamp({**metadata, "kind": kind}), sort_keys=True)
    entries = {"crc32": "0" * CHECKSUM_DIGITS, "fedweave": noted}
    text = json.dumps({"__metadata__": entries, **header}).encode()
    text += b" " * (-(LENGTH_BYTES + len(text)) % ALIGNMENT)
    head = len(text).to_bytes(LENGTH_BYTES, "little") + text
    checksum = zlib.crc32(head[SUMMED_FROM:])
    with replacing(path, durable) as scratch, scratch.open("wb") as file:
        file.write(head)
        for name in order:
            file.write(values := as_bytes(tensors[name]))
            checksum = zlib.crc32(values, checksum)
        file.seek(SUMMED_FROM - CHECKSUM_DIGITS)
        file.write(b"%08x" % checksum)


def load_metadata(path: Path) -> dict[str, Any]:
    """Return what fedweave noted in a safetensors file, or nothing if another program wrote it."""
    return _read(path, with_tensors=False)[1]


def is_intact(path: Path) -> bool:
    try:
        return bool(load_metadata(path))
    except DamagedFileError:
        return False


def load_tensors(path: Path, lazily: bool = False) -> tuple["Tensors", dict[str, Any]]:
    """Return a file's tensors and metadata. `lazily` maps it, so it must never be rewritten."""
    from fedweave.core.tensors import ALIGNMENT

    mapped, metadata = _read(path)
    return {
        name: tensor if lazily and tensor.data_ptr() % ALIGNMENT == 0 else tensor.clone()
        for name, tensor in mapped.items()
    }, metadata


def _read(path: Path, with_tensors: bool = True) -> tuple["Tensors", dict[str, Any]]:
    """Map a file's tensors, and bring them and its metadata up to date."""
    from safetensors import SafetensorError, safe_open

    try:
        _verify_checksum(path)
        with safe_open(path, framework="pt") as file:
            metadata = dict(json.loads((file.metadata() or {}).get("fedweave", "{}")))
            names = sorted(file.keys()) if with_tensors else []
            tensors = {name: file.get_tensor(name) for name in names}
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DamagedFileError(f"{path} is missing or damaged: {reason}.") from error
    if not metadata:
        return tensors, {}
    upgraded = upgrade_tensor_file(metadata | {"tensors": tensors}, path)
    return upgraded.pop("tensors"), upgraded


def _verify_checksum(path: Path) -> None:
    """Refuse a file that has a checksum and does not match it."""
    with path.open("rb") as file:
        opening = file.read(SUMMED_FROM)[LENGTH_BYTES:]
    stored = opening.removeprefix(CHECKSUM_OPENING)
    if stored != opening and stored != b"%08x" % checksum_of(path, SUMMED_FROM):
        raise ValueError("its content does not match its checksum")


def save_bundle(
    path: Path, bundle: "Bundle", metadata: Mapping[str, Any], durable: bool = True
) -> None:
    tensors = {f"{part}/{name}": bundle[part][name] for part in bundle for name in bundle[part]}
    save_tensors(path, tensors, {**metadata, "parts": sorted(bundle)}, durable)


def load_bundle(path: Path, lazily: bool = False) -> tuple["Bundle", dict[str, Any]]:
    tensors, metadata = load_tensors(path, lazily)
    if "parts" not in metadata:
        raise DamagedFileError(f"{path} is not a state file that fedweave wrote.")
    bundle: Bundle = {part: {} for part in metadata["parts"]}
    for key, tensor in tensors.items():
        part, name = key.split("/", 1)
        bundle[part][name] = tensor
    return bundle, metadata


def prune_rounds(folder: Path, before: float, still_needed: Collection[int] = ()) -> None:
    """Delete the files of the rounds before `before`.

    Later ones stay, since a client may be answering a round that is long over.
    """
    for file in folder.glob("[0-9]*.safetensors"):
        if int(file.stem) < before and int(file.stem) not in still_needed:
            file.unlink(missing_ok=True)
