"""Chooses and prepares the device that a process computes on."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from fedweave.errors import UsageError
from fedweave.settings.run import Recipe
from fedweave.training.accelerators import cuda_obstacle

Piece = TypeVar("Piece")
Result = TypeVar("Result")

log = logging.getLogger(__name__)


def resolve_device(setting: str) -> torch.device:
    if setting == "cpu" or (setting == "mps" and torch.backends.mps.is_available()):
        return torch.device(setting)
    obstacle = None if setting == "mps" else cuda_obstacle()
    if setting != "mps" and not obstacle and torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "auto":
        return torch.device("cpu")
    raise UsageError(
        f"device={setting}, but {obstacle or 'torch finds no such device here'}. "
        "Use device=cpu or device=auto."
    )


def warn_of_unused_gpu(setting: str) -> None:
    if setting == "auto" and (obstacle := cuda_obstacle()):
        log.warning("Training runs on the CPU, since %s.", obstacle)


def prepare_device(setting: str, recipe: Recipe) -> torch.device:
    torch.backends.cudnn.deterministic = True
    # Left alone, torch would round the inputs of convolutions to TF32, but not those of products.
    in_tf32 = recipe.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = in_tf32
    return resolve_device(setting)


def memory_format(device: torch.device) -> torch.memory_format:
    # On mps, channels-last breaks BatchNorm's backward pass in some versions of torch.
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """The last bits of torch's sums depend on the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_all_cores(work: Callable[[Piece], Result], pieces: Iterable[Piece]) -> list[Result]:
    """Each piece is done by one thread, so the bits do not depend on the number of cores."""
    with (
        using_threads(1),
        ThreadPoolExecutor(
            usable_cores(), initializer=torch.set_num_threads, initargs=(1,)
        ) as pool,
    ):
        return list(pool.map(work, pieces))


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the generator that dropout draws from."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).manual_seed(seed)
