"""Makes an ONNX file take raw windows of a signal."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto, helper

from fedweave.datasets.encoding.encoding import CHANNEL_LIMIT
from fedweave.serving.exporting.front import Feed, Front, Steps
from fedweave.serving.readers.base import Batches

INPUT = "signals"


class SignalFront(Front):
    def inputs(self) -> list[ValueInfoProto]:
        shape: list[str | int] = ["count", *self.prepared_shape]
        return [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, shape)]

    def prepare(self, steps: Steps) -> str:
        values = steps.add("Cast", INPUT, to=TensorProto.DOUBLE)
        return steps.standardize(values, *self._scales(), CHANNEL_LIMIT)

    def metadata(self) -> dict[str, object]:
        return {"shape": self.prepared_shape}

    def trials(self) -> Iterator[Feed]:
        centre, deviation = self._scales()
        usual = self.model.reader.model.inputs.noise(5)
        odd = usual[:1].copy()
        odd[..., 0], odd[..., -1] = np.nan, 2 * CHANNEL_LIMIT
        for each in (usual, odd):
            yield {INPUT: (each * deviation + centre).astype(np.float32)}

    def as_predict_reads(self, feed: Feed, prepared: NDArray[Any]) -> Batches:
        return self.model.reader.read(feed[INPUT])

    def _scales(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the centres and the deviations, as channels × 1."""
        encoding = self.model.reader.model.encoding
        assert encoding
        scales = np.array([[each.centre, each.deviation] for each in encoding.channels])
        return scales[:, :1], scales[:, 1:]
