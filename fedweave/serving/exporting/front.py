"""Defines the front of an ONNX file: the steps from raw inputs to those of the network."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import nn

from fedweave.serving.prediction import TrainedModel
from fedweave.serving.readers.base import Batches

Feed = dict[str, NDArray[Any]]

OWN = "fedweave/"  # begins every inner name, so that a column may be called anything else


class Steps:
    """Collects nodes, and names what each gives."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{OWN}input.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, value: object, dtype: type = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def standardize(self, values: str, centre: object, deviation: object, limit: float) -> str:
        """Do what `Scale.standardize` does to doubles, and give floats."""
        centre, deviation, low, high, zero = (
            self.constant(each, np.float64) for each in (centre, deviation, -limit, limit, 0)
        )
        scaled = self.add("Div", self.add("Sub", values, centre), deviation)
        known = self.add("Where", self.add("IsNaN", values), zero, scaled)
        return self.add("Cast", self.add("Clip", known, low, high), to=TensorProto.FLOAT)


@dataclass(frozen=True)
class Front(ABC):
    model: TrainedModel

    opset: ClassVar[int] = 18  # the first whose Resize can antialias

    @abstractmethod
    def inputs(self) -> list[ValueInfoProto]:
        """Declare the file's inputs."""

    @abstractmethod
    def prepare(self, steps: Steps) -> str:
        """Add the steps, and return the name of the floats that `normalization` takes."""

    @abstractmethod
    def metadata(self) -> dict[str, object]:
        """Return what a caller must know of the inputs."""

    @abstractmethod
    def trials(self) -> Iterator[Feed]:
        """Make up inputs that reach every step."""

    @abstractmethod
    def as_predict_reads(self, feed: Feed, prepared: NDArray[Any]) -> Batches:
        """Read a trial's inputs with fedweave's own code. The file has made `prepared` of them."""

    @property
    def prepared_shape(self) -> tuple[int, ...]:
        return self.model.reader.model.inputs.network_shape

    def normalization(self) -> nn.Module:
        """Return what torch does between the steps and the network."""
        return nn.Identity()
