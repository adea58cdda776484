"""Gathers what a finished run hands to a newcomer, from the run's folder or a packed file."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

from pydantic import ValidationError

from fedweave.core.settings.inputs import ModelSettings
from fedweave.core.settings.run import Recipe, Settings, StrategySettings
from fedweave.core.tensors import Bundle, Tensors, omit
from fedweave.datasets.encoding.stored import read_encoding
from fedweave.datasets.metadata import DataMetadata
from fedweave.datasets.partitions.partitioners import newcomers_of
from fedweave.errors import UsageError
from fedweave.federation.registry import ClientInfo
from fedweave.models.libraries.base import Backbone
from fedweave.models.model import Model, model_for
from fedweave.models.network import Layout
from fedweave.models.pretrained import with_metadata
from fedweave.models.saved import ModelData, ModelMetadata
from fedweave.models.start import load_kept_weights
from fedweave.store.formats import SETTINGS
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round
from fedweave.store.tensor_files import load_bundle, load_metadata, save_bundle
from fedweave.strategies.loading import build_server_half

START = "starting weights"  # a part of the file, beside the strategy's


class RunMetadata(ModelData):
    strategy: StrategySettings
    model: ModelSettings
    train: Recipe
    seed: int
    round: int
    backbone: Backbone | None


@dataclass(frozen=True)
class SharedParts:
    metadata: RunMetadata
    sent: Bundle  # by the strategy
    start: Tensors  # the pretrained weights; none if the run began from its seed

    @classmethod
    def of_run(cls, folder: RunFolder, wanted: str | None = None) -> Self:
        """Gather the parts of the `wanted` round, or else of the one that the run serves."""
        settings = folder.read_settings()
        if not folder.is_finished():
            raise UsageError(f"{folder.path} has not finished. Carry it on with `fedweave resume`.")
        file = served_round(folder, wanted).checkpoint
        if wanted == "best" and not file:
            raise UsageError(
                f"{folder.path} has kept no shared parts of a round that validation selected. "
                "Use --round last."
            )
        state, committed = load_bundle(file or folder.checkpoint, lazily=True)
        model = _starting_model(folder, settings)
        strategy = build_server_half(settings, Layout.of(model.network))
        strategy.initial, strategy.state = model.initial, state
        strategy.server_round = committed["round"]
        # The server of real devices keeps no sizes, so those weigh the same.
        sizes = list(map(sum, folder.read_holdings()[1]))
        sizes = sizes if any(sizes) else [1] * len(sizes)
        newcomers = newcomers_of(settings)
        strategy.members = [
            ClientInfo(0, 0 if client in newcomers else size, 0, 0, {})
            for client, size in enumerate(sizes)
        ]
        preprocessing = {"pretrained": None, "mean": list(model.mean), "std": list(model.std)}
        metadata = RunMetadata(
            strategy=settings.strategy,
            model=settings.model.model_copy(update=preprocessing),
            train=settings.train,
            seed=settings.seed,
            round=committed["round"],
            shape=cast(Any, model.inputs.shape),  # whose length is checked here
            classes=model.classes,
            pixel_range=model.pixel_range,
            backbone=model.backbone,
            task=model.task,
            encoding=model.encoding,
            reading=model.reading,
        )
        is_pretrained = settings.model.pretrained or model.backbone or model.frozen
        start = model.starting_weights() if is_pretrained else {}
        if model.frozen and settings.init:  # these may be a mean of the earlier clients' own
            start = omit(start, model.stock_weights({}))
        return cls(metadata, strategy.send_to_newcomer(), start)

    @classmethod
    def load(cls, file: Path) -> Self:
        try:
            metadata = RunMetadata.model_validate(load_metadata(file).get("shared_parts"))
        except ValidationError as error:
            raise UsageError(f"{file} is not a file that `personalize --pack` wrote.") from error
        parts = load_bundle(file)[0]
        return cls(metadata, {part: parts[part] for part in parts if part != START}, parts[START])

    def save(self, file: Path) -> None:
        run = SETTINGS.stamp(self.metadata.model_dump(mode="json"))
        metadata = {"kind": "shared parts", "shared_parts": run}
        save_bundle(file, self.sent | {START: self.start}, metadata)

    def build_model(self) -> Model:
        metadata = self.metadata
        if metadata.model.pretrained or (metadata.model.is_backbone and not metadata.backbone):
            raise UsageError("The shared parts lack their weights, and none are ever fetched.")
        start = with_metadata({"": self.start}, {"kind": "weights"})
        start = replace(start, backbone=metadata.backbone)
        is_pretrained = self.start or metadata.backbone
        model = model_for(
            metadata.model, metadata.data, metadata.seed, start if is_pretrained else None
        )
        return replace(model, reading=metadata.reading)


def _starting_model(folder: RunFolder, settings: Settings) -> Model:
    """Build the run's starting model without its data, or what clients had trained for `init`."""
    saved = (folder.global_model, *map(folder.client_model, range(settings.clients)))
    model, dataset, backbone, reading = settings.model, settings.dataset, None, {}
    if file := next(filter(Path.exists, saved), None):
        metadata = ModelMetadata.of(file)
        data, backbone, reading = metadata.data, metadata.backbone, metadata.reading
        model = model.model_copy(update={"mean": list(metadata.mean), "std": list(metadata.std)})
    elif dataset.is_on_devices:
        data = DataMetadata.declared(dataset).with_encoding(read_encoding(folder))
    else:
        raise UsageError(f"{folder.path} has no models in its models/ folder.")
    has_kept = model.tune != "all" or folder.starting_weights.exists()
    start = load_kept_weights(folder, settings) if has_kept else None
    classes = tuple(folder.read_holdings()[0])
    built = model_for(model, replace(data, classes=classes), settings.seed, start, backbone)
    return replace(built, reading=reading)
