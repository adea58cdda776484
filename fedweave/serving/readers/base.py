"""Defines how a model is given examples."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from numpy.typing import NDArray

from fedweave.core.settings.inputs import DatasetSettings
from fedweave.errors import UsageError
from fedweave.models.saved import ModelData

Batches = Iterable[NDArray[Any]]
"""Pixels in a model's shape, or its encoded inputs."""
Columns = dict[str, Sequence[Any]]


class Found(NamedTuple):
    """The examples in a file or a folder."""

    names: Columns  # which tell them apart in the output
    batches: Batches


@dataclass(frozen=True)
class Reader(ABC):
    model: ModelData
    framing: str | None  # without one, images are stretched to the model's shape

    source: ClassVar[str]  # the usual `dataset` of labelled examples
    has_files: ClassVar[bool] = False  # each example is a file of its own

    @abstractmethod
    def read(self, examples: Any) -> Batches:
        """Read what a Python caller gives."""

    @abstractmethod
    def open(self, paths: Sequence[str]) -> Iterable[Found]:
        """Read the files and folders that a command names, in their order."""

    def with_pixel_range(self, black: float, white: float) -> Self:
        raise UsageError(f"A model of {self.model.inputs.noun} takes no pixel range.")

    def expecting(self, absent: Sequence[str], **keys: Any) -> Self:
        """Return a reader of tables that may lack some columns, and are read with these keys."""
        if given := "--absent" if absent else next((f"dataset.{key}" for key in keys), None):
            raise UsageError(
                f"{given} is for tables, and this model takes {self.model.inputs.noun}."
            )
        return self

    def usual_dataset(self) -> DatasetSettings:
        """Return the keys that read labelled data like the model's own."""
        return DatasetSettings.model_validate({"name": self.source, **self.model.reading})

    def source_at(self, path: str) -> str | None:
        """Name the source that reads labelled data at `path`, if its files tell."""
        return self.source

    def checked(self, dataset: DatasetSettings, typed: Collection[str]) -> DatasetSettings:
        """Refuse labelled data that lacks an input. Keys that are not `typed` may be dropped."""
        return dataset
