"""Writes a model as one ONNX file, from raw inputs to the answers that `predict` gives."""

import json
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import ModelProto, helper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedweave.core.files import replacing
from fedweave.errors import RunError, UsageError, describe_os_error, system_fault
from fedweave.models.named import described
from fedweave.serving.exporting.front import OWN, Front, Steps
from fedweave.serving.exporting.images import ImageFront
from fedweave.serving.exporting.signals import SignalFront
from fedweave.serving.exporting.tables import TableFront
from fedweave.serving.prediction import TrainedModel

FRONTS: dict[str, type[Front]] = {"image": ImageFront, "table": TableFront, "signal": SignalFront}
ONNX_FORMAT = 1  # of the inputs, the outputs and the metadata
TOLERANCE = 1e-3
LARGEST_FILE = 2**31  # protobuf's limit
POOLED_AXES = {
    nn.functional.adaptive_max_pool1d: 1,
    nn.functional.adaptive_max_pool2d: 2,
    nn.functional.adaptive_max_pool3d: 3,
}


def export_onnx(model: TrainedModel, out: Path, metadata: dict[str, str]) -> float:
    """Write the model, and return its largest difference from torch. A wrong one is refused."""
    if sum(tensor.nbytes for tensor in model.network.state_dict().values()) >= LARGEST_FILE:
        raise UsageError("The model is larger than the 2 GB that one ONNX file can hold.")
    front = FRONTS[model.reader.model.inputs.kind](model)
    proto = _trace(front)
    _attach(front, proto)
    about = {"classes": list(model.classes), **front.metadata()}
    stated = {key: json.dumps(value, ensure_ascii=False) for key, value in about.items()}
    stated |= {"fedweave_format": str(ONNX_FORMAT), "task": model.task}
    helper.set_model_props(proto, stated | metadata)
    with _quietly():
        difference = _difference(proto, front)
    del proto.graph.output[1:]
    onnx.checker.check_model(content := proto.SerializeToString())
    if not difference <= TOLERANCE:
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


class _Traced(nn.Module):
    """Gives the answers for what a front has prepared, and the scores behind them."""

    def __init__(self, front: Front) -> None:
        super().__init__()
        self.normalization, self.network = front.normalization(), front.model.network
        self.task = front.model.restored.task

    def forward(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        with _PoolingByWindows():
            scores = self.network(self.normalization(prepared))
        return self.task.answers(scores), scores


class _PoolingByWindows(TorchFunctionMode):
    """Spells out adaptive max pooling, which the exporter knows only for windows of one size."""

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in POOLED_AXES:
            return _adaptive_max(POOLED_AXES[func], *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _adaptive_max(axes: int, maps: Tensor, output_size: Any, **_: Any) -> Tensor:
    sizes = [output_size] * axes if isinstance(output_size, int) else output_size
    for axis, wanted in enumerate(sizes, start=-axes):
        length = int(maps.shape[axis])
        count = wanted or length
        windows = ((n * length // count, math.ceil((n + 1) * length / count)) for n in range(count))
        maxima = [maps.narrow(axis, start, end - start).amax(axis) for start, end in windows]
        maps = torch.stack(maxima, axis)
    return maps


def _trace(front: Front) -> ModelProto:
    try:
        with _quietly():
            program = torch.onnx.export(
                _Traced(front).eval(),
                (torch.zeros(2, *front.prepared_shape),),
                dynamic_shapes=({0: "count"},),
                opset_version=front.opset,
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
    return onnx.compose.add_prefix(proto, OWN, rename_functions=False, inplace=True)


def _attach(front: Front, proto: ModelProto) -> None:
    """Put the front before the graph. The outputs are the answers, the scores and what it gives."""
    graph, steps, inputs = proto.graph, Steps(), front.inputs()
    prepared, output = graph.input[0].name, front.model.wording.onnx_output
    first = helper.make_node("Identity", [front.prepare(steps)], [prepared])
    while output in (each.name for each in inputs):
        output += "_"
    last = helper.make_node("Identity", [graph.output[0].name], [output])
    nodes = [*steps.nodes, first, *graph.node, last]
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    graph.output[0].name = output
    graph.output.append(onnx.ValueInfoProto(name=prepared))
    for domain in {each.domain for each in nodes} - {each.domain for each in proto.opset_import}:
        proto.opset_import.append(helper.make_opsetid(domain, 1))


def _difference(proto: ModelProto, front: Front) -> float:
    """Return the largest difference in an answer or a score, as a share of the largest.

    A confident model's probabilities are all 0 or 1, and would hide most faults.
    """
    content, model = proto.SerializeToString(), front.model
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    differences = []
    for feed in front.trials():
        answers, scores, prepared = session.run(None, feed)
        wanted = model.outputs(front.as_predict_reads(feed, prepared))
        for ours, theirs in ((answers, model.restored.task.answers(wanted)), (scores, wanted)):
            finite = theirs.isfinite().numpy()  # a decision rule may rule a class out
            right = theirs.numpy()[finite]
            differences.append(np.abs(ours[finite] - right).max() / np.abs(right).max(initial=1))
    return float(np.max(differences))


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which logs its workings and warns of its own deprecations."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
