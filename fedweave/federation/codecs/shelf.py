"""Keeps the rounded models that later changes build on, each in a file named by its digest."""

from collections.abc import Collection
from pathlib import Path

import torch

from fedweave.errors import DamagedFileError
from fedweave.federation.codecs.grids import NOTHING, Rounded
from fedweave.store.tensor_files import is_intact, load_tensors, save_tensors

FOLDER = "sent"  # beside the server's checkpoint
IN_MEMORY = 4  # two models and their bases


class Shelf:
    """Holds rounded models. One that is lost or damaged only has the next one sent whole."""

    def __init__(self, beside: Path | None) -> None:
        self._folder = beside and beside / FOLDER
        self._recent: dict[str, Rounded] = {}

    def file(self, digest: str) -> Path:
        assert self._folder
        return self._folder / f"{digest}.safetensors"

    def recall(self, digest: str) -> Rounded | None:
        """Return a model if it is in memory."""
        return NOTHING if digest == NOTHING.digest else self._recent.get(digest)

    def get(self, digest: str) -> Rounded | None:
        if (found := self.recall(digest)) or not self._folder:
            return found
        try:
            tensors, metadata = load_tensors(self.file(digest))
        except DamagedFileError:
            return None
        integers = {name: each.numpy() for name, each in tensors.items()}
        found = Rounded(integers, metadata.get("exponents", {}))
        is_right = found.exponents.keys() == integers.keys() and found.digest == digest
        return self.remember(found) if is_right else None

    def remember(self, model: Rounded) -> Rounded:
        self._recent.pop(model.digest, None)
        self._recent = dict([*self._recent.items(), (model.digest, model)][-IN_MEMORY:])
        return model

    def add(self, model: Rounded) -> None:
        self.remember(model)
        if self._folder and not is_intact(file := self.file(model.digest)):
            tensors = {name: torch.from_numpy(each) for name, each in model.integers.items()}
            save_tensors(file, tensors, {"exponents": model.exponents}, durable=False)

    def keep_only(self, digests: Collection[str]) -> None:
        for file in self._folder.glob("*.safetensors") if self._folder else ():
            if file.stem not in digests:
                file.unlink(missing_ok=True)
