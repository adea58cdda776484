"""Reads a saved model's metadata and weights.

The file of a model with a frozen body holds only what was trained. The frozen weights lie once
beside the models of the run, and the file has their hash.
"""

from pathlib import Path
from typing import Annotated, Any, Literal, cast

from annotated_types import Le
from pydantic import AliasChoices, BaseModel, Field, JsonValue, ValidationError, field_validator

from fedweave.core.settings.framing import FramingText
from fedweave.core.settings.inputs import ModelSettings, PixelRange, TaskName
from fedweave.core.settings.values import LONGEST_SIDE, Count
from fedweave.core.tensors import Tensors, omit
from fedweave.datasets.encoding.encoding import Encoding
from fedweave.datasets.images import ImageShape
from fedweave.datasets.inputs import Inputs, inputs_of
from fedweave.datasets.metadata import DataMetadata
from fedweave.errors import DamagedFileError, UsageError
from fedweave.models.decision_rule import split_file_tensors
from fedweave.models.libraries.base import Backbone
from fedweave.models.tuning import digest_of, with_trained
from fedweave.store.tensor_files import FROZEN_FILE, load_metadata, load_tensors

Side = Annotated[Count, Le(LONGEST_SIDE)]

# These need no trust. Model files hold the paths, so the functions must stay where they are.
OWN_RULES = (
    "fedweave.strategies.fedcp.two_heads",
    "fedweave.strategies.gpfl.gated",
    "fedweave.strategies.knn_per.with_label_vote",
    "fedweave.strategies.knn_per.with_mean",
    "fedweave.strategies.knn_per.with_vote",
)


class ModelData(BaseModel):
    """Says what a stored model takes and gives."""

    shape: tuple[Side, Side, Literal[1, 3]] | tuple[Count, Count] | tuple[Count] = Field(
        validation_alias=AliasChoices("shape", "image_shape")
    )
    classes: tuple[str, ...]  # or the labels, or the targets
    task: TaskName = "classes"
    encoding: Encoding | None = None
    reading: dict[str, JsonValue] = {}  # the `dataset.*` keys that name a table's columns
    pixel_range: PixelRange | None

    @field_validator("encoding", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        return value and Encoding.model_validate(value, strict=False)

    @property
    def data(self) -> DataMetadata:
        return DataMetadata(
            self.classes, self.shape, "", self.pixel_range, self.task, self.encoding
        )

    @property
    def inputs(self) -> Inputs:
        return inputs_of(self.shape)

    @property
    def image_shape(self) -> ImageShape:
        """The shape of a model that is known to take images."""
        return cast(ImageShape, self.shape)


class ModelMetadata(ModelData):
    """Describes a saved model well enough to build its network again."""

    model: str
    norm: Literal["batch", "group"] | None
    args: dict[str, JsonValue] | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: Side | None
    framing: FramingText | None
    stem: Literal["imagenet", "cifar"]
    fold: bool  # the file holds whole kernels either way
    head: str | None  # if the user had to choose
    rule: str | None  # the import path of a decision rule
    backbone: Backbone | None
    frozen: str | None  # the hash of the weights that the file leaves out
    round: int | None

    @classmethod
    def of(cls, file: Path) -> "ModelMetadata":
        try:
            return cls.model_validate(load_metadata(file))
        except ValidationError as error:
            raise UsageError(f"{file} is not a model that fedweave saved.") from error

    @property
    def settings(self) -> ModelSettings:
        same = self.model_dump(include={"norm", "head", "args", "size", "framing", "stem", "fold"})
        return ModelSettings(name=self.model, **same)

    @property
    def imports(self) -> list[str]:
        """The import paths of the code that loading it runs, other than fedweave's."""
        rule = None if self.rule in OWN_RULES else self.rule
        return [path for path in (self.settings.is_imported and self.model, rule) if path]


def read_model_file(file: Path) -> tuple[Tensors, Tensors, dict[str, Any]]:
    """Return the plain network's weights, the state of its decision rule, and the metadata."""
    tensors, metadata = load_tensors(file)
    weights, rule_state = split_file_tensors(tensors)
    if digest := metadata.get("frozen"):
        weights = with_trained(frozen_weights(file, digest, weights), weights)
    return weights, rule_state, metadata


def frozen_weights(file: Path, digest: str, trained: Tensors) -> Tensors:
    """Return the frozen weights of the model in `file`, which holds `trained`."""
    places = (file.parent / FROZEN_FILE, file.parent.parent / FROZEN_FILE)  # as from models/best
    if not (found := next(filter(Path.is_file, places), None)):
        raise UsageError(
            f"{file} holds only what was trained. Put its run's {FROZEN_FILE} beside it."
        )
    weights = omit(load_tensors(found)[0], trained)
    if digest_of(weights) != digest:
        raise DamagedFileError(f"{found} does not hold the weights that {file} was trained on.")
    return weights
