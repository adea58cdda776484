"""Replays a training step as a CUDA graph: one launch, where the step has dozens or hundreds.

A graph repeats the kernels of the step that it recorded, on the same memory. No Python runs.
"""

import gc
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from fedweave.core.settings.run import Settings
from fedweave.models.kernels.compiler import NATIVE_MODELS
from fedweave.training.step import Step

# Steps on a size of batch before it is recorded. They let cuDNN choose its kernels, and the
# optimizer make its buffers, and they spare a size that is rare the cost of a recording.
WARM_UP_STEPS = 2
MAX_BATCH_SIZES = 64
MAX_STEPS = 2  # FedRep alternates between two


def wants_graphs(settings: Settings) -> bool:
    """Follow `cuda.graphs`, or else record only steps that are known to repeat under a graph.

    A user's code may keep state in Python, which a replay would pass over without an error.
    """
    if settings.cuda.graphs is not None:
        return settings.cuda.graphs
    return (
        settings.engine.name == "local"
        and settings.model.name in NATIVE_MODELS
        and settings.model.tune == "all"
        and settings.strategy.client.startswith("fedweave.strategies.")
        and not (settings.train.compile or settings.privacy.per_record)
    )


class Graph(Protocol):
    def replay(self) -> None: ...

    def reset(self) -> None: ...


Record = Callable[[Callable[[], None]], Graph]


class GraphedStep:
    """Runs a step, and records a graph of it for each size of batch that it often meets."""

    def __init__(self, step: Step, record: Record) -> None:
        self.step, self._record = step, record
        self.total_loss = step.total_loss
        self.graphs: dict[int, tuple[Graph, Tensor, Tensor]] = {}
        self._seen: Counter[int] = Counter()
        self._inputs: tuple[Tensor, Tensor] | None = None

    def __call__(self, images: Tensor, labels: Tensor) -> None:
        size = len(labels)
        self._seen[size] += 1
        if size in self.graphs:
            graph, *inputs = self.graphs[size]
            inputs[0].copy_(images)
            inputs[1].copy_(labels)
            graph.replay()
        elif self._seen[size] <= WARM_UP_STEPS or len(self.graphs) == MAX_BATCH_SIZES:
            self.step(images, labels)
        else:
            fixed = self._as_inputs(images, labels)
            graph = self._record(lambda: self.step(*fixed))
            self.graphs[size] = graph, *fixed
            graph.replay()

    def _as_inputs(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Copy the batch into the memory that all of this step's graphs read."""
        if self._inputs is None:
            most = self.step.recipe.batch_size
            shape = most, *images.shape[1:]
            self._inputs = images.new_empty_strided(shape, images.stride()), labels.new_empty(most)
        size = len(labels)
        return self._inputs[0][:size].copy_(images), self._inputs[1][:size].copy_(labels)


class Graphs:
    """Keeps the latest steps of one CUDA stream, for later clients to replay."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._steps: dict[Hashable, GraphedStep] = {}

    def graphed(self, step: Step, reused_for: Hashable | None) -> GraphedStep:
        """Return a kept step that does what `step` does, or else keep this one.

        `reused_for` stands for the loss and its images' shape. None is for a single use.
        """
        trained = tuple(map(id, step.optimizer.parameters))
        recipe = step.recipe.model_copy(
            update={"epochs": 1, "steps": None, "min_steps": None, "lr": 1.0}
        )
        key = step if reused_for is None else (reused_for, trained, recipe)
        if key in self._steps:
            self._steps[key].step.restart(step.recipe.lr)
            return self._steps[key]
        if len(self._steps) == MAX_STEPS:
            self._release_all()
        return self._steps.setdefault(key, GraphedStep(step, self._record))

    def _release_all(self) -> None:
        # With any graph, torch frees the cuBLAS workspace that the stream's others still use.
        for step in self._steps.values():
            for graph, *_ in step.graphs.values():
                graph.reset()
        self._steps.clear()


class CudaRecorder:
    """Records graphs that never run at the same time, and so can share their memory."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        # The default stream cannot record.
        self._stream = torch.cuda.Stream() if stream == torch.cuda.default_stream() else stream
        self._pool = torch.cuda.graph_pool_handle()
        # A pool ends with its last graph.
        self._keeps_pool = self(lambda: torch.zeros(1, device="cuda"))

    def __call__(self, work: Callable[[], object]) -> Graph:
        # `torch.cuda.graph` would wait for every stream, and empty the allocator's cache.
        graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        collects = gc.isenabled()
        gc.disable()  # freeing CUDA's objects would spoil the recording
        try:
            with torch.cuda.stream(self._stream):
                self._capture(graph, work)
        finally:
            if collects:
                gc.enable()
        caller.wait_stream(self._stream)
        return graph

    def _capture(self, graph: torch.cuda.CUDAGraph, work: Callable[[], object]) -> None:
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        except RuntimeError as error:
            with suppress(RuntimeError):
                graph.capture_end()
            raise torch.AcceleratorError(
                f"a step could not be recorded as a CUDA graph; try cuda.graphs=false. {error}"
            ) from error
        graph.capture_end()


@cache
def graphs_of(stream: torch.cuda.Stream) -> Graphs:
    return Graphs(CudaRecorder(stream))
