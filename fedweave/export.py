"""Writes a model as one ONNX file, from the bytes of images to probabilities."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fedweave.datasets.decoding import Pixels
from fedweave.errors import RunError, UsageError, describe_os_error, system_fault
from fedweave.files import replacing
from fedweave.models.named import described
from fedweave.prediction import Classifier, scores_of

if TYPE_CHECKING:
    from onnx import ModelProto

FORMAT = 1  # of the inputs, the outputs and the metadata
OPSET = 18  # the first whose Resize can antialias
INPUT, OUTPUT, RESIZED = "images", "probabilities", "resized"
TOLERANCE = 1e-3
LARGEST_FILE = 2**31  # protobuf's limit


def export_onnx(model: Classifier, out: Path, metadata: dict[str, str]) -> float:
    """Returns the largest difference from torch. A wrong file is not written."""
    import onnx

    if sum(tensor.nbytes for tensor in model.network.state_dict().values()) >= LARGEST_FILE:
        raise UsageError("The model is larger than the 2 GB that one ONNX file can hold.")
    proto = _trace(model)
    _take_bytes_of_any_size(proto, model)
    facts = {"classes": list(model.classes), "image_shape": model.image_shape}
    facts |= {"pixel_range": model.pixel_range} if model.pixel_range else {}
    stated = {key: json.dumps(value, ensure_ascii=False) for key, value in facts.items()}
    onnx.helper.set_model_props(proto, {"fedweave_format": str(FORMAT)} | stated | metadata)
    onnx.checker.check_model(content := proto.SerializeToString())
    if not (difference := _difference(proto, model)) <= TOLERANCE:
        raise RunError(
            f"{out} is not written: under onnxruntime, a score differs from torch's by "
            f"{difference:.2g}."
        )
    try:
        with replacing(out) as scratch:
            scratch.write_bytes(content)
    except OSError as error:
        if system_fault(error):
            raise
        raise UsageError(f"--out {out} cannot be written: {describe_os_error(error)}.") from error
    return difference


class _FromPixels(nn.Module):
    """From floats between 0 and 255, in the run's size and with the channels first."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.network = model.network
        mean, std = (torch.tensor(each)[:, None, None] for each in (model.mean, model.std))
        self.scale, self.shift = nn.Buffer(1 / (255 * std)), nn.Buffer(-mean / std)

    def forward(self, pixels: Tensor) -> Tensor:
        scores: Tensor = self.network(pixels * self.scale + self.shift)
        return scores.softmax(dim=1)


def _trace(model: Classifier) -> "ModelProto":
    height, width, channels = model.image_shape
    try:
        with _quietly():
            program = torch.onnx.export(
                _FromPixels(model).eval(),
                (torch.zeros(2, channels, height, width),),
                input_names=[RESIZED],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "count"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise UsageError(f"torch cannot turn this model into ONNX: {described(cause)}.") from error
    assert program
    proto: ModelProto = program.model_proto
    # They hold stack traces, with the paths of this machine.
    for part in (proto.graph, *proto.graph.node, *proto.graph.value_info, *proto.graph.output):
        del part.metadata_props[:]
    return proto


def _take_bytes_of_any_size(proto: "ModelProto", model: Classifier) -> None:
    """Resizes as Pillow does when a run reads its images."""
    from onnx import TensorProto, helper

    graph, (height, width, channels) = proto.graph, model.image_shape
    resizing: dict[str, Any] = {
        "mode": "linear",
        "antialias": 1,
        "exclude_outside": 1,
        "axes": [2, 3],
    }
    steps = [
        helper.make_node("Constant", [], ["input.size"], value_ints=[height, width]),
        helper.make_node("Cast", [INPUT], ["input.floats"], to=TensorProto.FLOAT),
        helper.make_node("Transpose", ["input.floats"], ["input.planes"], perm=[0, 3, 1, 2]),
        helper.make_node("Resize", ["input.planes", "", "", "input.size"], [RESIZED], **resizing),
    ]
    for position, step in enumerate(steps):
        graph.node.insert(position, step)
    shape: list[str | int] = ["count", "height", "width", channels]
    graph.input[0].CopyFrom(helper.make_tensor_value_info(INPUT, TensorProto.UINT8, shape))


def _difference(proto: "ModelProto", model: Classifier) -> float:
    """In a probability, or in a score as a share of the largest.

    A confident model's probabilities are all 0 or 1, and would hide most faults.
    """
    import onnx
    import onnxruntime

    before_softmax = next(node.input[0] for node in proto.graph.node if OUTPUT in node.output)
    proto.graph.output.append(onnx.ValueInfoProto(name=before_softmax))
    content, _ = proto.SerializeToString(), proto.graph.output.pop()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    differences = []
    for images in (_samples(model, count) for count in (1, 5)):
        probabilities, scores = session.run(None, {INPUT: images})
        wanted = scores_of(model, images)
        finite = wanted.isfinite().numpy()  # a decision rule may rule a class out
        ours, theirs = scores[finite], wanted.numpy()[finite]
        differences.append(np.abs(ours - theirs).max() / np.abs(theirs).max(initial=1))
        differences.append(np.abs(probabilities - wanted.softmax(dim=1).numpy()).max())
    return float(np.max(differences))


def _samples(model: Classifier, count: int) -> Pixels:
    """Blotches under some noise, which are nearer to photos than noise alone."""
    height, width, channels = model.image_shape
    random = np.random.default_rng(count)
    coarse = torch.from_numpy(random.uniform(0, 223, (count, channels, 4, 4)))
    smooth = nn.functional.interpolate(coarse, (height, width), mode="bilinear").permute(0, 2, 3, 1)
    pixels: Pixels = (smooth.numpy() + random.uniform(0, 32, smooth.shape)).astype(np.uint8)
    return np.ascontiguousarray(pixels)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter logs its workings, and warns of its own deprecations."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
