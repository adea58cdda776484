"""How many workers a run gets, and on which GPUs."""

import math
import os

import torch

from fedweave.core.settings.run import FlowerEngine, Settings
from fedweave.errors import UsageError
from fedweave.training.accelerators import gpus_are_exclusive, resolve_device
from fedweave.training.graphs import wants_graphs
from fedweave.training.threads import usable_cores

# Without graphs, Python sets the pace of a small client, so several processes share a GPU.
WORKERS_PER_GPU = 4
WORKERS_WITH_STREAMS = 1
STREAMS = 16
WORKERS_ON_MPS = 2


def visible_gpus(settings: Settings) -> list[str]:
    """List the GPUs that the run uses, by the names that CUDA_VISIBLE_DEVICES knows them by."""
    if resolve_device(settings.device).type != "cuda":
        return []
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else list(map(str, range(count)))


def room_for_workers(settings: Settings, gpus: int) -> int:
    on_cores = max(1, usable_cores() // settings.threads)
    if settings.device == "mps":
        return min(on_cores, WORKERS_ON_MPS)
    if not gpus:
        return on_cores
    return min(max(on_cores, gpus), gpus * (1 if gpus_are_exclusive() else WORKERS_PER_GPU))


def count_workers(settings: Settings, gpus: int) -> int:
    wanted = settings.engine.workers
    if wanted is None:
        wanted = room_for_workers(settings, gpus)
        if gpus and _wanted_streams(settings) > 1:
            wanted = min(wanted, gpus * WORKERS_WITH_STREAMS)
    check_sharing(f"engine.workers={wanted}", min(wanted, settings.clients), gpus)
    return min(wanted, settings.clients)


def check_sharing(setting: str, processes: int, gpus: int) -> None:
    if processes > gpus > 0 and gpus_are_exclusive():
        raise UsageError(
            f"{setting} would put several processes on a GPU, and in exclusive-process mode it "
            "admits one. Leave that out."
        )


def count_streams(settings: Settings, workers: int, gpus: int) -> int:
    """Count the clients that each of the local engine's workers trains at the same time."""
    if not gpus or not workers:
        return 1
    return min(_wanted_streams(settings), math.ceil(settings.clients / workers))


def _wanted_streams(settings: Settings) -> int:
    # A deadline ends a late client's process, and Ray gives an actor one message at a time.
    if settings.real_deadline or settings.engine.name != "local":
        return 1
    return settings.cuda.streams or (STREAMS if wants_graphs(settings) else 1)


def gpu_share(engine: FlowerEngine, workers: int, gpus: int) -> float:
    if engine.gpu_share and not gpus:
        raise UsageError(
            f"engine.gpu_share={engine.gpu_share}, but the run has no GPU. Leave it out."
        )
    if not gpus:
        return 0.0
    # Ray counts in ten-thousandths. Rounding down keeps the last worker on its GPU.
    return engine.gpu_share or math.floor(1e4 / math.ceil(workers / gpus)) / 1e4
