"""Makes an ONNX file take bytes of any size, and resize them as Pillow does in a run."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto, helper
from torch import Tensor, nn

from fedweave.core.settings.framing import Framing
from fedweave.datasets.decoding.image import decode_image
from fedweave.datasets.images import Pixels
from fedweave.errors import RunError
from fedweave.serving.exporting.front import Feed, Front, Steps
from fedweave.serving.prediction import TrainedModel
from fedweave.serving.readers.base import Batches

INPUT = "images"
FRAMING_TOLERANCE = 2  # steps between byte values: one for each of the two passes
SMOOTH = {"antialias": 1, "exclude_outside": 1, "axes": [2, 3]}
RESIZING: dict[str, dict[str, Any]] = {
    "bilinear": {"mode": "linear", **SMOOTH},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, **SMOOTH},
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil", "axes": [2, 3]},
}


class ImageFront(Front):
    def inputs(self) -> list[ValueInfoProto]:
        shape: list[str | int] = ["count", "height", "width", self.model.image_shape[2]]
        return [helper.make_tensor_value_info(INPUT, TensorProto.UINT8, shape)]

    def prepare(self, steps: Steps) -> str:
        floats = steps.add("Cast", INPUT, to=TensorProto.FLOAT)
        planes = steps.add("Transpose", floats, perm=[0, 3, 1, 2])
        if self._framing:
            return _frame(steps, planes, self._framing)
        size = steps.constant(self.model.image_shape[:2])
        return steps.add("Resize", planes, "", "", size, **RESIZING["bilinear"])

    def metadata(self) -> dict[str, object]:
        pixel_range = {"pixel_range": self.model.pixel_range} if self.model.pixel_range else {}
        return {"image_shape": self.model.image_shape, **pixel_range}

    def trials(self) -> Iterator[Feed]:
        return ({INPUT: _samples(self.model, self._framing, count)} for count in (1, 5))

    def as_predict_reads(self, feed: Feed, prepared: NDArray[Any]) -> Batches:
        if not self._framing:
            return [feed[INPUT]]
        # It is rounded to bytes, which may fall either way, so it is checked apart.
        framed = np.ascontiguousarray(prepared.transpose(0, 2, 3, 1), np.uint8)
        _check_framing(framed, feed[INPUT], self._framing)
        return [framed]

    @property
    def prepared_shape(self) -> tuple[int, ...]:
        height, width, channels = self.model.image_shape
        if self._framing:
            height = width = self._framing.side
        return channels, height, width

    def normalization(self) -> nn.Module:
        return _Normalization(self.model)

    @property
    def _framing(self) -> Framing | None:
        return Framing.of(self.model.reader.framing)


class _Normalization(nn.Module):
    """Normalizes floats between 0 and 255, with the channels first."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        mean, std = (torch.tensor(each)[:, None, None] for each in (model.mean, model.std))
        self.scale, self.shift = nn.Buffer(1 / (255 * std)), nn.Buffer(-mean / std)

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels * self.scale + self.shift


def _frame(steps: Steps, planes: str, framing: Framing) -> str:
    """Resize across and then down, with whole bytes after each, and crop the centre."""
    add, constant = steps.add, steps.constant
    own, size = add("Shape", planes, start=2), constant([framing.resized] * 2)
    if framing.fit == "shorter":
        size = add("Div", add("Mul", own, size), add("ReduceMin", own))
    half, black, white = (constant(each, np.float32) for each in (0.5, 0, 255))
    only_across = add("Add", add("Mul", own, constant([1, 0])), add("Mul", size, constant([0, 1])))
    for each in (only_across, size):
        resized = add("Resize", planes, "", "", each, **RESIZING[framing.filter])
        planes = add("Clip", add("Floor", add("Add", resized, half)), black, white)
    side = constant([framing.side] * 2)
    margin = add("Mul", add("Cast", add("Sub", size, side), to=TensorProto.FLOAT), half)
    rounded = add("Round" if framing.rounding == "even" else "Floor", margin)
    start = add("Cast", rounded, to=TensorProto.INT64)
    return add("Slice", planes, start, add("Add", start, side), constant([2, 3]))


def _check_framing(framed: Pixels, images: Pixels, framing: Framing) -> None:
    wanted = np.stack([decode_image(each, framing, each.shape[2]) for each in images])
    if (steps := np.abs(framed.astype(int) - wanted).max()) > FRAMING_TOLERANCE:
        raise RunError(
            f"Nothing is written: under onnxruntime, a resized pixel is off by {steps} of 255."
        )


def _samples(model: TrainedModel, framing: Framing | None, count: int) -> Pixels:
    """Make blotches under some noise, which are nearer to photos than noise alone."""
    height, width, channels = model.image_shape
    if framing:  # a wide one to shrink, or tall ones to enlarge
        quarters = (5, 7) if count == 1 else (3, 2)
        height, width = (framing.resized * each // 4 | 1 for each in quarters)
    random = np.random.default_rng(count)
    coarse = torch.from_numpy(random.uniform(0, 223, (count, channels, 4, 4)))
    smooth = nn.functional.interpolate(coarse, (height, width), mode="bilinear").permute(0, 2, 3, 1)
    pixels: Pixels = (smooth.numpy() + random.uniform(0, 32, smooth.shape)).astype(np.uint8)
    return np.ascontiguousarray(pixels)
