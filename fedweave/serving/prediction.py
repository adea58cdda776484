"""Predicts with a saved model. The model's file is all that it needs."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from fedweave.core.settings.inputs import PixelRange
from fedweave.datasets.for_model import needed_columns
from fedweave.datasets.images import ImageShape
from fedweave.errors import RunError, UsageError
from fedweave.models.saved import ModelMetadata
from fedweave.serving.answers import Wording, wording_of
from fedweave.serving.model_files import model_file
from fedweave.serving.readers import reader_for
from fedweave.serving.readers.base import Batches, Reader
from fedweave.store.served_round import RoundChoice
from fedweave.training.restored import Restored
from fedweave.training.tasks import Task


@dataclass(frozen=True)
class TrainedModel:
    """A saved model, with the preprocessing of its run.

    It takes a list of images, a table of raw rows, or an array of count × channels × length.

    >>> load_model("runs/heart", "cleveland").predict([{"age": 63, "pain": "typical"}])
    ['no']
    """

    restored: Restored
    reader: Reader

    def predict(self, examples: Any) -> Any:
        """Return each example's likeliest class, its list of labels, or an array of values."""
        return self.wording.predictions(self.answers(self.reader.read(examples)))

    def probabilities(self, examples: Any) -> NDArray[np.float32]:
        """Return the probabilities, as examples × classes or labels."""
        return self.wording.probabilities(self.answers(self.reader.read(examples)))

    def with_pixel_range(self, black: float, white: float) -> Self:
        """Return the model for images of more than 8 bits whose range is this."""
        return replace(self, reader=self.reader.with_pixel_range(black, white))

    def with_absent(self, *columns: str) -> Self:
        """Return the model for tables that may lack these columns, which then count as missing."""
        return replace(self, reader=self.reader.expecting(columns))

    def answers(self, batches: Batches) -> NDArray[Any]:
        """Return the probabilities or the values for what a reader has read."""
        return self.restored.task.answers(self.outputs(batches)).numpy()

    def outputs(self, batches: Batches) -> Tensor:
        return checked_outputs(self.restored.outputs(batches), self.restored.task)

    @property
    def wording(self) -> Wording:
        return wording_of(self.reader.model.data)

    @property
    def network(self) -> nn.Module:
        """The module from normalized or encoded inputs to scores."""
        return self.restored.network

    @property
    def task(self) -> str:
        return self.reader.model.task

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes, the labels or the targets."""
        return self.reader.model.classes

    @property
    def columns(self) -> dict[str, str]:
        """The kind of each column that it reads from a table."""
        return dict(needed_columns(self.reader.model.encoding))

    @property
    def image_shape(self) -> ImageShape:
        return self.reader.model.image_shape

    @property
    def mean(self) -> tuple[float, ...]:
        return self.restored.metadata.mean

    @property
    def std(self) -> tuple[float, ...]:
        return self.restored.metadata.std

    @property
    def pixel_range(self) -> PixelRange | None:
        """Black and white, in images of more than 8 bits."""
        return self.reader.model.pixel_range


Classifier = TrainedModel


def checked_outputs(outputs: Tensor, task: Task) -> Tensor:
    """Refuse outputs that make no answer. A class may be ruled out with −∞, but not all."""
    if not task.answers(outputs).isfinite().all():
        raise RunError(
            "The model gives scores that are not finite, so its run diverged. "
            "Train again with a lower train.lr."
        )
    return outputs


def load_model(
    path: str | os.PathLike[str],
    client: int | str | None = None,
    trust: str | None = None,
    round: RoundChoice | None = None,
) -> TrainedModel:
    """Load the model in a file, or a run's global model or that of `client`, a number or a name.

    It is of the round that validation selected, or else the last, unless `round` is "last" or
    "best". A network or a decision rule of your own is imported only if `trust` repeats its import
    path. For both, it has a comma between them.
    """
    return load_file(model_file(Path(path), client, round), trust)


def load_file(file: Path, trust: str | None, fold: bool = True) -> TrainedModel:
    metadata = ModelMetadata.of(file)
    if not set(metadata.imports) <= set((trust or "").split(",")):
        paths = ",".join(metadata.imports)
        raise UsageError(
            f"{file} needs {paths!a}, and loading it runs that code. "
            f"If you trust it, add --trust {paths!a}, or trust={paths!a} in Python."
        )
    metadata = metadata.model_copy(update={"fold": fold and metadata.fold})
    return TrainedModel(Restored.of(file, metadata), reader_for(metadata, metadata.framing))
