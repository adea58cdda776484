"""Says where a run's encoding comes from: its folder, an earlier model, or the clients' sums."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from fedweave.core.settings.inputs import DatasetSettings, ModelSettings
from fedweave.core.settings.run import Settings
from fedweave.datasets.encoding.agreement import WHY_EXACT, WHY_NOISED, agree
from fedweave.datasets.encoding.encoding import Encoding, Feature, Scale
from fedweave.datasets.encoding.questions import Question, Schema, Sums
from fedweave.datasets.encoding.samples import sample_of, schema_of
from fedweave.datasets.encoding.stored import read_encoding
from fedweave.datasets.images import ImageSet
from fedweave.datasets.metadata import TRIAL_COLUMNS, DataMetadata
from fedweave.datasets.names import some_of
from fedweave.datasets.partitions.partition import Partition
from fedweave.datasets.partitions.trainers import trainers_of
from fedweave.datasets.tables.table import Kind
from fedweave.errors import UsageError
from fedweave.models.earlier_run import EarlierRun
from fedweave.models.saved import ModelMetadata
from fedweave.store.run_folder import RunFolder

SIGNAL_MODELS = ("cnn1d", "har_cnn")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """Holds what is known of an encoding before any client is asked."""

    schema: Schema  # of what the clients must still agree on
    known: Encoding = field(default_factory=Encoding)  # the inputs, if the schema leaves them out
    targets: tuple[Scale | None, ...] = ()  # None for one that is to be agreed on

    @classmethod
    def of(cls, settings: Settings, data: DataMetadata, kinds: dict[str, Kind]) -> Self | None:
        """Return None if the data needs no encoding. `kinds` are those of a table's columns."""
        if settings.out and (stored := read_encoding(RunFolder(settings.out))):
            return cls(Schema(), stored, stored.targets)
        schema = schema_of(data, kinds)
        subject, earlier, names = _earlier_encoding(settings)
        if subject and not settings.awaits_devices:
            _check_same_inputs(subject, earlier, schema)
        if not (subject and earlier):
            return cls(schema, targets=(None,) * schema.targets) if schema else None
        had = dict(zip(names, earlier.targets, strict=False))
        targets = tuple(had.get(name) for name in data.classes[: schema.targets])
        inputs = Encoding(features=earlier.features, channels=earlier.channels)
        draft = cls(Schema(targets=len(targets) * (None in targets)), inputs, targets)
        return draft if inputs.features or inputs.channels or targets else None

    def completed(self, agreed: Encoding) -> Encoding:
        targets = (own or agreed.targets[at] for at, own in enumerate(self.targets))
        return Encoding(
            features=self.known.features or agreed.features,
            channels=self.known.channels or agreed.channels,
            targets=tuple(targets),
        )

    def provisional(self) -> Encoding:
        """Return the encoding, with stand-ins for what is open. They pass on no column's values."""
        kinds, schema = sorted(self.schema.kinds.items()), self.schema
        features = tuple(Feature(name=name, kind=kind, flags_missing=True) for name, kind in kinds)
        channels, targets = (Scale(),) * schema.channels, (Scale(),) * schema.targets
        return self.completed(Encoding(features=features, channels=channels, targets=targets))

    def agreed_exactly(self, settings: Settings, data: ImageSet, partition: Partition) -> Self:
        """Settle it on a simulation's rows, to the bits that devices with those rows would get."""
        ask = asking_simulated(settings, self.schema, data, partition)
        encoding = self.completed(agree(self.schema, ask))
        return type(self)(Schema(), encoding, encoding.targets)


def asking_simulated(
    settings: Settings, schema: Schema, data: ImageSet, partition: Partition
) -> Callable[[Question], Sums]:
    """Return a function that sums the answers of the simulated clients that train."""

    def ask(question: Question) -> Sums:
        total: Sums = {}
        for client in trainers_of(partition, settings):
            rows = partition.train[client]
            sums = question.contribute(sample_of(data, rows, schema, settings.dataset.min_subjects))
            total = {name: total.get(name, 0) + each for name, each in sums.items()}
        if not total:
            raise UsageError("No client has any training data.")
        return total

    return ask


def declared_kinds(dataset: DatasetSettings) -> dict[str, Kind]:
    return (dataset.columns or TRIAL_COLUMNS) if dataset.kind == "table" else {}


def with_stand_in(settings: Settings, draft: Draft | None) -> Settings:
    """Put a plain network in the place of one that may not take a provisional input."""
    model, dataset = settings.model, settings.dataset
    is_guessed = settings.awaits_devices and not (dataset.size or dataset.kind == "image")
    is_open = is_guessed or bool(draft and draft.schema.kinds)
    may_misfit = model.is_imported or model.name in SIGNAL_MODELS or (draft and settings.init)
    if not (is_open and may_misfit):
        return settings
    return settings.model_copy(update={"model": ModelSettings(name="mlp"), "init": None})


def warn_of_unused(encoding: Encoding | None, settings: Settings) -> None:
    if encoding and (unused := encoding.unused):
        why = WHY_NOISED if settings.privacy.is_on else WHY_EXACT
        log.warning("The model does not see the values of %s: %s.", some_of(unused), why)


def _earlier_encoding(settings: Settings) -> tuple[str, Encoding | None, tuple[str, ...]]:
    """Name the model that the run starts from, and return its encoding and its outputs."""
    if settings.init:
        earlier = EarlierRun.of(settings)
        return f"init={settings.init}", read_encoding(earlier.folder), earlier.classes
    file = Path(settings.model.pretrained or "")
    if file.suffix == ".safetensors" and file.is_file():
        try:
            saved = ModelMetadata.of(file)
        except UsageError:  # weights from elsewhere, which bring no encoding
            return "", None, ()
        return f"model.pretrained={file}", saved.encoding, saved.classes
    return "", None, ()


def _check_same_inputs(subject: str, earlier: Encoding | None, schema: Schema) -> None:
    """Refuse data in which an earlier model's inputs would lose their meaning."""
    earlier = earlier or Encoding()
    if (bool(earlier.features), len(earlier.channels)) != (bool(schema.kinds), schema.channels):
        raise UsageError(f"{subject} takes another kind of input, or other channels.")
    if new := sorted(schema.kinds.keys() - earlier.kinds.keys()):
        raise UsageError(
            f"{subject} has no input for the column {some_of(new)}. Leave it out by "
            "dataset.ignore, or start anew."
        )
    for feature in earlier.features:
        if (kind := schema.kinds.get(feature.name)) is None and not feature.flags_missing:
            raise UsageError(f"{subject} needs the column {feature.name}, which the data lacks.")
        if kind and kind != feature.kind and {kind, feature.kind} != {"category", "code"}:
            raise UsageError(
                f"{subject} takes the column {feature.name} as a {feature.kind}, and this data "
                f"has a {kind}. Say how to read it by dataset.types."
            )
