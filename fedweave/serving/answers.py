"""Words a model's answers for a reader, as each task has them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedweave.datasets.metadata import DataMetadata
from fedweave.errors import UsageError
from fedweave.serving.readers.base import Columns

DIGITS = 6  # after the point in a probability, and in deviations for a value
MOST_CLASSES = 100  # that each get a column in `fedweave evaluate`


@dataclass(frozen=True)
class Wording(ABC):
    """Answers are examples × outputs: probabilities, or values in the targets' own unit."""

    data: DataMetadata

    onnx_output = "probabilities"

    @abstractmethod
    def predictions(self, answers: NDArray[Any]) -> Any:
        """Return what `predict` gives in Python."""

    @abstractmethod
    def columns(self, answers: NDArray[Any]) -> Columns:
        """Return the columns of `fedweave predict`."""

    @abstractmethod
    def beside_targets(self, answers: NDArray[Any], targets: NDArray[Any]) -> Columns:
        """Return the columns of `fedweave evaluate`. The targets are as the data has them."""

    def probabilities(self, answers: NDArray[Any]) -> NDArray[np.float32]:
        return answers

    def _each_probability(self, answers: NDArray[Any]) -> Columns:
        named = zip(self.data.classes, answers.T, strict=True)
        return {f"probability_{name}": _rounded(each) for name, each in named}


class OneClass(Wording):
    def predictions(self, answers: NDArray[Any]) -> list[str]:
        return self._named(answers.argmax(axis=1))

    def columns(self, answers: NDArray[Any]) -> Columns:
        return {"predicted": self.predictions(answers), **self._each_probability(answers)}

    def beside_targets(self, answers: NDArray[Any], targets: NDArray[Any]) -> Columns:
        return {
            "label": self._named(targets),
            "predicted": self.predictions(answers),
            "probability": _rounded(answers.max(axis=1)),
            **(self._each_probability(answers) if len(self.data.classes) <= MOST_CLASSES else {}),
        }

    def _named(self, numbers: NDArray[Any]) -> list[str]:
        return [self.data.classes[number] for number in numbers]


class SeveralLabels(Wording):
    def predictions(self, answers: NDArray[Any]) -> list[list[str]]:
        return [list(compress(self.data.classes, row)) for row in (answers > 0.5).tolist()]

    def columns(self, answers: NDArray[Any]) -> Columns:
        return {"predicted": self._listed(answers), **self._each_probability(answers)}

    def beside_targets(self, answers: NDArray[Any], targets: NDArray[Any]) -> Columns:
        return {"label": self._listed(targets), **self.columns(answers)}

    def _listed(self, answers: NDArray[Any]) -> list[str]:
        return ["|".join(names) for names in self.predictions(answers)]


class Values(Wording):
    onnx_output = "values"

    def predictions(self, answers: NDArray[Any]) -> NDArray[np.float64]:
        return answers[:, 0] if answers.shape[1] == 1 else answers

    def probabilities(self, answers: NDArray[Any]) -> NDArray[np.float32]:
        raise UsageError("A regression gives no probabilities. Use predict.")

    def columns(self, answers: NDArray[Any]) -> Columns:
        assert self.data.encoding
        named = zip(self.data.classes, answers.T, self.data.encoding.targets, strict=True)
        return {
            f"predicted_{name}": _rounded(values, DIGITS - math.floor(math.log10(scale.deviation)))
            for name, values, scale in named
        }

    def beside_targets(self, answers: NDArray[Any], targets: NDArray[Any]) -> Columns:
        named = zip(self.data.classes, targets.T.tolist(), strict=True)
        return {**{f"actual_{name}": values for name, values in named}, **self.columns(answers)}


WORDINGS: dict[str, type[Wording]] = {
    "classes": OneClass,
    "labels": SeveralLabels,
    "regression": Values,
}


def wording_of(data: DataMetadata) -> Wording:
    return WORDINGS[data.task](data)


def _rounded(values: NDArray[Any], digits: int = DIGITS) -> list[float]:
    return [round(value, digits) for value in values.tolist()]
