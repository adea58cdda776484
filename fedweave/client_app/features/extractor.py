"""Runs a frozen body so that an image's features depend on nothing but the image and a digest."""

import hashlib
import json
import platform
from contextlib import nullcontext, suppress
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import torch
from torch import Tensor

from fedweave import __version__
from fedweave.client_app.features.folding import folded_body
from fedweave.core.tensors import as_bytes
from fedweave.datasets.batches.examples import Examples
from fedweave.models.model import Model
from fedweave.store.digests import code_digests
from fedweave.training.accelerators import memory_format, name_of, seed_device
from fedweave.training.learner import Learner

LIBRARIES = ("torch", "torchvision", "timm", "transformers")
BATCH_ON_GPU, BATCH_ON_CPU, BATCH_OF_LARGE_IMAGES = 64, 16, 8  # more would leave a CPU's cache
LARGE_SIDE = 160


class Extractor:
    """Computes features in batches of one fixed size, since kernels round differently for each."""

    @torch.no_grad()
    def __init__(self, model: Model, learner: Learner, in_bf16: bool) -> None:
        self._device, self._in_bf16 = learner.device, in_bf16
        self._noise = noise = _noise(model, learner.device)
        network = learner.network.eval()
        # A user's code may do what two images do not show.
        self._body = network.body if model.settings.is_imported else folded_body(network, noise)
        self.batch = _batch_size(model, learner.device)
        # What the body makes of noise covers what has no name, such as an attribute or a variable
        # of the environment.
        seed_device(self._device, 0)
        shown = as_bytes(self._body(noise)).hex()
        described = [_describe_body(model), _describe_machine(learner), in_bf16, self.batch, shown]
        self.digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).digest()

    def __call__(self, images: Tensor) -> list[bytes]:
        """Return the float32 features of up to `batch` images."""
        if self._treats_all_alike:
            return self._run(images, self.batch)
        return [self._run(image, 1)[0] for image in images.split(1)]

    @cached_property
    def _treats_all_alike(self) -> bool:
        """Whether an image gets the same bits in every place of a batch, and beside any others."""
        (first, second), size = self._noise.split(1), self.batch
        same = self._run(torch.cat([first] * size), size)
        beside, *others = self._run(torch.cat([first, *[second] * (size - 1)]), size)
        return set(same) == {beside} and len(set(others)) == 1

    @torch.no_grad()
    def _run(self, images: Tensor, size: int) -> list[bytes]:
        shape, layout = (size, *images.shape[1:]), memory_format(self._device)
        padded = torch.empty(shape, device=self._device, memory_format=layout).zero_()
        padded[: len(images)] = images
        seed_device(self._device, 0)
        with torch.autocast(self._device.type, torch.bfloat16) if self._in_bf16 else nullcontext():
            features = self._body(padded)
        return [row.tobytes() for row in features[: len(images)].float().cpu().numpy()]


def can_be_told_apart(model: Model) -> bool:
    """Tell whether an edit of the network would show. A notebook's has no source to digest."""
    return not model.settings.is_imported or bool(_code_of(model))


def _noise(model: Model, device: torch.device) -> Tensor:
    pixels = np.random.default_rng(0).integers(256, size=(2, *model.image_shape), dtype=np.uint8)
    labels = torch.zeros(2, dtype=torch.int64, device=device)
    examples = Examples.of(torch.from_numpy(pixels).to(device), labels, model.mean, model.std)
    return next(examples.batches(2))[0]


def _batch_size(model: Model, device: torch.device) -> int:
    if device.type != "cpu":
        return BATCH_ON_GPU
    side = model.settings.size or max(model.image_shape[:2])
    return BATCH_OF_LARGE_IMAGES if side > LARGE_SIDE else BATCH_ON_CPU


def _code_of(model: Model) -> dict[str, str]:
    return code_digests({"model.name": model.settings.name}) if model.settings.is_imported else {}


def _describe_body(model: Model) -> list[object]:
    """List what decides the body's function. Where its weights came from does not."""
    places = {"pretrained", *(["name"] if model.backbone else [])}
    settings = model.settings.model_dump(mode="json", exclude={"mean", "std", *places})
    inputs = model.image_shape, model.mean, model.std
    return [model.frozen, settings, model.backbone_metadata(), _code_of(model), inputs]


def _describe_machine(learner: Learner) -> list[object]:
    versions = {"fedweave": __version__}
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    cpu = platform.machine(), torch.backends.cpu.get_cpu_capability(), _name_of_cpu()
    in_tf32 = learner.device.type == "cuda" and learner.recipe.precision == "tf32"
    return [versions, cpu, torch.get_num_threads(), name_of(learner.device), in_tf32]


def _name_of_cpu() -> list[str]:
    """Name the CPU's model where Linux tells it. Machines may share a home folder."""
    keys = ("vendor_id", "cpu family", "model", "cache size", "CPU implementer", "CPU part")
    with suppress(OSError), open("/proc/cpuinfo") as lines:  # noqa: PTH123
        return sorted({line for line in lines if line.startswith(keys)})
    return []
