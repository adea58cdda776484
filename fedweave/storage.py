"""Tensors on disk, and the version of all that is stored."""

import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedweave.errors import DamagedFileError, UsageError
from fedweave.files import checksum_of, replacing

if TYPE_CHECKING:
    from fedweave.tensors import Bundle, Tensors

FORMAT = 1
"""The version of the run folder and of every file in it: checkpoints, client state and models."""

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


def check_format(found: object, path: Path) -> None:
    if found != FORMAT:
        raise UsageError(
            f"{path} has format {found!r}, and this fedweave reads format {FORMAT}. "
            "Upgrade fedweave to open it."
        )


def save_tensors(
    path: Path, tensors: "Tensors", facts: Mapping[str, Any], durable: bool = True
) -> None:
    """Write a safetensors file, with `facts` as JSON in its `fedweave` metadata entry.

    The library's own writers either copy the whole state, which may be most of the memory, or
    leave a scratch file of their own when killed.
    """
    from fedweave.tensors import ALIGNMENT, as_bytes

    def rank(name: str) -> tuple[bool, int, str]:
        """Equal content gives equal bytes, and as many tensors as can be are aligned."""
        return tensors[name].nbytes % ALIGNMENT > 0, -tensors[name].element_size(), name

    order = sorted(tensors, key=rank)
    header: dict[str, Any] = {}
    end = 0
    for name in order:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        dtype = SAFETENSORS_TYPES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    noted = json.dumps({"format": FORMAT, **facts}, sort_keys=True)
    metadata = {"crc32": "0" * CHECKSUM_DIGITS, "fedweave": noted}
    text = json.dumps({"__metadata__": metadata, **header}).encode()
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


def load_facts(path: Path) -> dict[str, Any]:
    """What fedweave noted in a safetensors file; nothing if another program wrote it."""
    with _opened(path) as file:
        return _read_facts(file, path)


def is_intact(path: Path) -> bool:
    try:
        return bool(load_facts(path))
    except DamagedFileError:
        return False


def load_tensors(path: Path, lazily: bool = False) -> tuple["Tensors", dict[str, Any]]:
    """`lazily` maps the file, and so is for files that are only ever replaced, not rewritten."""
    from fedweave.tensors import ALIGNMENT

    with _opened(path) as file:
        facts = _read_facts(file, path)
        mapped = {name: file.get_tensor(name) for name in sorted(file.keys())}
    return {
        name: tensor if lazily and tensor.data_ptr() % ALIGNMENT == 0 else tensor.clone()
        for name, tensor in mapped.items()
    }, facts


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        _verify_checksum(path)
        with safe_open(path, framework="pt") as file:
            yield file
    except (OSError, SafetensorError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DamagedFileError(f"{path} is missing or damaged: {reason}.") from error


def _verify_checksum(path: Path) -> None:
    """Files of other programs, and of older releases, have none."""
    with path.open("rb") as file:
        opening = file.read(SUMMED_FROM)[LENGTH_BYTES:]
    stored = opening.removeprefix(CHECKSUM_OPENING)
    if stored != opening and stored != b"%08x" % checksum_of(path, SUMMED_FROM):
        raise ValueError("its content does not match its checksum")


def _read_facts(file: Any, path: Path) -> dict[str, Any]:
    facts = dict(json.loads((file.metadata() or {}).get("fedweave", "{}")))
    if facts:
        check_format(facts.get("format"), path)
    return facts


def save_bundle(
    path: Path, bundle: "Bundle", facts: Mapping[str, Any], durable: bool = True
) -> None:
    tensors = {f"{part}/{name}": bundle[part][name] for part in bundle for name in bundle[part]}
    save_tensors(path, tensors, {**facts, "parts": sorted(bundle)}, durable)


def load_bundle(path: Path, lazily: bool = False) -> tuple["Bundle", dict[str, Any]]:
    tensors, facts = load_tensors(path, lazily)
    if "parts" not in facts:
        raise DamagedFileError(f"{path} is not a state file that fedweave wrote.")
    bundle: Bundle = {part: {} for part in facts["parts"]}
    for key, tensor in tensors.items():
        part, name = key.split("/", 1)
        bundle[part][name] = tensor
    return bundle, facts


def prune_rounds(folder: Path, before: float, still_needed: Collection[int] = ()) -> None:
    """Of files that are named by their round. Later ones stay: a client may be answering a round
    that is long over."""
    for file in folder.glob("[0-9]*.safetensors"):
        if int(file.stem) < before and int(file.stem) not in still_needed:
            file.unlink(missing_ok=True)
