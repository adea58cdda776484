"""Keeps rounded models on disk, each in a file that is named by its digest."""

from collections.abc import Collection
from pathlib import Path

import torch

from fedweave.core.files import make_durable
from fedweave.errors import DamagedFileError
from fedweave.federation.codecs.grids import Rounded
from fedweave.federation.codecs.shelf import Shelf
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import is_intact, load_tensors, save_tensors


class FolderShelf(Shelf):
    """Holds models in a run folder. One that is lost or damaged only has the next sent whole."""

    is_lasting = True

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder = folder.sent_models

    def get(self, digest: str) -> Rounded | None:
        if found := self.recall(digest):
            return found
        try:
            tensors, metadata = load_tensors(self._file(digest))
        except DamagedFileError:
            return None
        integers = {name: each.numpy() for name, each in tensors.items()}
        found = Rounded(integers, metadata.get("exponents", {}))
        is_right = found.exponents.keys() == integers.keys() and found.digest == digest
        return self.remember(found) if is_right else None

    def add(self, model: Rounded) -> None:
        super().add(model)
        if not is_intact(file := self._file(model.digest)):
            tensors = {name: torch.from_numpy(each) for name, each in model.integers.items()}
            save_tensors(file, tensors, {"exponents": model.exponents}, durable=False)

    def keep_only(self, digests: Collection[str]) -> None:
        for file in self._folder.glob("*.safetensors"):
            if file.stem not in digests:
                file.unlink(missing_ok=True)

    def make_durable(self, digests: Collection[str]) -> None:
        for file in filter(Path.exists, map(self._file, digests)):
            make_durable(file)

    def _file(self, digest: str) -> Path:
        return self._folder / f"{digest}.safetensors"
