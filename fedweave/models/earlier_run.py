"""Reads what a finished run hands on to a new one under `init=RUN`, and copies it into that one."""

import hashlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fedweave.core.files import link_or_copy
from fedweave.core.settings.inputs import ModelSettings
from fedweave.core.settings.run import Settings
from fedweave.core.tensors import Tensors, average
from fedweave.errors import UsageError
from fedweave.models.class_change import ClassChange
from fedweave.models.decision_rule import split_file_tensors
from fedweave.models.model import Model
from fedweave.models.pretrained import Pretrained, with_metadata
from fedweave.models.saved import frozen_weights, read_model_file
from fedweave.models.tuning import with_trained
from fedweave.store.pruning import check_not_pruned
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import ServedRound, served_round
from fedweave.store.tensor_files import load_metadata, load_tensors

SAME_NETWORK = ("name", "norm", "stem", "args")


@dataclass(frozen=True)
class EarlierRun:
    path: str  # as `init` gives it, for messages
    folder: RunFolder
    settings: Settings
    served: ServedRound  # the round to start from

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Open the run that `settings.init` names, in the new run's own copy once that has one."""
        earlier = cls.open(str(init_folder(settings).path), settings.init_round)
        return replace(earlier, path=str(settings.init))

    @classmethod
    def open(cls, path: str, init_round: str | None = None) -> Self:
        try:
            folder = RunFolder.open(path)
            check_not_pruned(folder)
            settings = folder.read_settings()
        except (UsageError, OSError) as error:
            raise UsageError(f"init={path} cannot be used: {error}") from error
        if settings.client_models:
            raise UsageError(f"init={path} cannot be used: its clients have different networks.")
        if not folder.is_finished():
            raise UsageError(f"init={path} has not finished. Carry it on with `fedweave resume`.")
        served = served_round(folder, "last" if init_round == "last" else None)
        if not (served.has_models() or served.checkpoint):  # the server kept nothing of that round
            served = served_round(folder, "last")
        return cls(path, folder, settings, served)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.folder.read_holdings()[0])

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and the width of the images that it trained on."""
        if stated := self.settings.dataset.height_and_width:
            return stated
        height, width, _ = load_metadata(next(iter(self._sizes_of_models())))["image_shape"]
        return height, width

    def digest(self) -> str:
        """Digest the models and the server's state that a run starts from."""
        digest = hashlib.sha256()
        for file in filter(None, (*self._models(), self.served.checkpoint)):
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        return digest.hexdigest()

    def copy_into(self, run: RunFolder) -> None:
        """Give `run` its own copy of all that it reads here, whole or not at all."""
        scratch = run.init.with_name("init.incomplete")
        shutil.rmtree(scratch, ignore_errors=True)
        for file in filter(Path.exists, set(self._files_to_copy())):
            link_or_copy(file, scratch / file.relative_to(self.folder.path))
        scratch.rename(run.init)

    def shares_adapters_with(self, model: ModelSettings) -> bool:
        own = self.settings.model
        return own.tune == model.tune == "lora" and own.rank == model.rank

    def shared_start(self, model: ModelSettings) -> Pretrained | None:
        """Return its global model, or else its clients' mean, or None if devices hold them all."""
        for key in SAME_NETWORK:
            own, wanted = (getattr(each, key) or None for each in (self.settings.model, model))
            if own != wanted and not (key == "name" and _differ_in_place(str(own), str(wanted))):
                raise UsageError(
                    f"init={self.path} has model.{key}={own}, and this run has {wanted}. "
                    "Leave model out, to take that run's."
                )
        if not (sizes := self._sizes_of_models()):
            return None
        weights = average(map(_saved_weights, sizes), list(sizes.values()))
        metadata = load_metadata(file := next(iter(sizes)))
        if metadata.get("frozen"):
            frozen = frozen_weights(file, metadata["frozen"], weights)
            keeps = self.shares_adapters_with(model)
            weights = frozen | weights if keeps else with_trained(frozen, weights)
        return replace(with_metadata({"": weights}, metadata), source=f"init={self.path}")

    def _models(self) -> list[Path]:
        served = self.served
        files = served.global_model, *map(served.client_model, served.personal_clients())
        return list(filter(Path.exists, files))

    def _sizes_of_models(self) -> dict[Path, int]:
        """Return the files to average, each with its weight in the mean."""
        if self.served.global_model.exists():
            return {self.served.global_model: 1}
        if self.settings.dataset.is_on_devices:
            return {}
        sizes = enumerate(map(sum, self.folder.read_holdings()[1]))
        files = {self.served.client_model(client): size for client, size in sizes if size}
        if not (saved := {file: size for file, size in files.items() if file.exists()}):
            raise UsageError(f"init={self.path} has no models in its models/ folder.")
        return saved

    def _files_to_copy(self) -> Iterator[Path]:
        folder = self.folder
        yield from (folder.config, folder.summary, folder.metrics, folder.digests)
        yield from (folder.partition, folder.holdings, folder.name_on_devices, folder.checkpoint)
        yield from (folder.frozen_weights, folder.privacy, folder.encoding, *self._models())
        if checkpoint := self.served.checkpoint:
            yield checkpoint
            for client, version in enumerate(load_metadata(checkpoint)["versions"]):
                yield folder.client_state(client) / f"{version}.safetensors"


def init_folder(settings: Settings) -> RunFolder:
    """Return the run's own copy of the run that `init` names, or that run while there is none."""
    copy = RunFolder(settings.out).init
    return RunFolder(copy if settings.out and copy.is_dir() else str(settings.init))


def own_start(model: Model, file: Path) -> Tensors:
    """Return what `model` trains, as a client's own model of the earlier run has it."""
    fresh = model.stock_weights({})
    saved = _saved_weights(file) if model.frozen else read_model_file(file)[0]
    before = tuple(load_metadata(file)["classes"])
    if before != model.classes and (change := ClassChange.between(before, model.classes)):
        head = f"{model.architecture.head}."
        saved |= {
            name: change.grow(saved[name])
            for name in saved.keys() & fresh
            if name.startswith(head) or saved[name].shape != fresh[name].shape  # a side head
        }
    return model.from_stock(fresh | saved)


def _saved_weights(file: Path) -> Tensors:
    return split_file_tensors(load_tensors(file)[0])[0]


def _differ_in_place(*names: str) -> bool:
    """Tell whether these may be one local backbone that was moved. The weights come from `init`."""
    libraries, _, sources = zip(*(name.partition(":") for name in names), strict=True)
    folders = list(map(Path, sources))
    is_local = all(folder.is_absolute() for folder in folders)
    return is_local and len(set(libraries)) == 1 and not all(map(Path.exists, folders))
