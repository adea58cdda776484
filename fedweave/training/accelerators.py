"""Chooses the CPU or the GPU to compute on, and explains a GPU that is unusable or has failed."""

import logging
import os
import re
import subprocess
import warnings
from dataclasses import dataclass
from functools import cache

import torch

from fedweave.core.settings.run import Recipe
from fedweave.errors import UsageError

SMI_TIMEOUT_SECONDS = 20
BUILDS = "pytorch.org/get-started/locally"

# Only some of these have a class of their own.
FAULT = re.compile(
    r"CUDA (driver )?error|cuDNN error|CU(BLAS|DNN)_STATUS|MPS backend out of memory"
)

FUSED_ATTENTION = (
    torch.backends.cuda.enable_flash_sdp,
    torch.backends.cuda.enable_mem_efficient_sdp,
    torch.backends.cuda.enable_cudnn_sdp,
)

log = logging.getLogger(__name__)


def resolve_device(setting: str) -> torch.device:
    """Return the device that the `device` key names here, or refuse one that cannot be used."""
    if setting == "cpu" or (setting == "mps" and torch.backends.mps.is_available()):
        return torch.device(setting)
    problem = None if setting == "mps" else why_cuda_is_unusable()
    if setting != "mps" and not problem and torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "auto":
        return torch.device("cpu")
    raise UsageError(
        f"device={setting}, but {problem or 'torch finds no such device here'}. "
        "Use device=cpu or device=auto."
    )


def warn_of_unused_gpu(setting: str) -> None:
    if setting == "auto" and (problem := why_cuda_is_unusable()):
        log.warning("This runs on the CPU, since %s.", problem)


def prepare_device(setting: str, recipe: Recipe) -> torch.device:
    """Resolve the device, and set torch's global switches for the precision and for repeating."""
    device = resolve_device(setting)
    torch.backends.cudnn.deterministic = True
    # CUDA's fused attention adds up its gradients in any order. Only torch's strict mode would
    # fix that order, and it refuses every network that has an operation without one.
    for enable in FUSED_ATTENTION:
        enable(device.type != "cuda")
    # Left alone, torch would round the inputs of convolutions to TF32, but not those of products.
    in_tf32 = recipe.precision == "tf32"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = in_tf32
    return device


def memory_format(device: torch.device) -> torch.memory_format:
    # On mps, channels-last breaks BatchNorm's backward pass in some versions of torch.
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the generator that dropout draws from."""
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).manual_seed(seed)


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    mode: str


@cache
def installed_gpus() -> list[Gpu]:
    """List the GPUs that NVIDIA's driver knows, whether or not torch can use them."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_mode", "--format=csv,noheader"]
    try:
        listed = subprocess.check_output(
            query, text=True, stderr=subprocess.DEVNULL, timeout=SMI_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.rsplit(", ", 2) for line in listed.splitlines())
    return [Gpu(*row) for row in rows if len(row) == 3]


def gpus_are_exclusive() -> bool:
    """Tell whether a GPU here admits only one process."""
    return any(gpu.mode == "Exclusive_Process" for gpu in installed_gpus())


def why_cuda_is_unusable() -> str | None:
    """Say why torch cannot use a GPU that is here, with the remedy. None if nothing is wrong."""
    with warnings.catch_warnings(action="ignore"):  # torch says the same, without the remedy
        if torch.cuda.is_available():
            return _lacks_kernels()
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not installed_gpus():
        return None
    gpu = installed_gpus()[0]
    if not torch.version.cuda:
        return (
            f"torch {torch.__version__} is built without CUDA, and cannot use the {gpu.name}; "
            f"install a build with CUDA, as {BUILDS} shows"
        )
    needed = {"12": 525, "13": 580}.get(torch.version.cuda.partition(".")[0], 0)
    if int(gpu.driver.partition(".")[0]) < needed:
        return (
            f"the {gpu.name} has driver {gpu.driver}, and torch's CUDA {torch.version.cuda} needs "
            f"{needed} or later; update the driver, or see whether {BUILDS} has a build for an "
            "older CUDA with kernels for this card"
        )
    return (
        f"torch cannot open the {gpu.name}; check CUDA_VISIBLE_DEVICES, and that "
        "/dev/nvidia-uvm exists"
    )


def _lacks_kernels() -> str | None:
    """Ask torch whether its build has kernels for every GPU here, and say which one lacks them.

    No public call will do. `torch.cuda.init` warns only once in a process, and to try a kernel
    would take a context on each GPU, which in exclusive-process mode shuts the workers out.
    """
    with warnings.catch_warnings(record=True, action="always") as complaints:
        torch.cuda._check_capability()
    for index in range(torch.cuda.device_count()):
        name = torch.cuda.get_device_name(index) if complaints else ""
        if any(f"GPU{index} {name}" in str(each.message) for each in complaints):
            major, minor = torch.cuda.get_device_capability(index)
            return (
                f"torch {torch.__version__} has no kernels for the {name} (sm_{major}{minor}), "
                f"only for {' '.join(torch.cuda.get_arch_list())}; install a build that has, "
                f"from {BUILDS}"
            )
    return None


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def is_accelerator_fault(error: BaseException) -> bool:
    """Tell whether the GPU failed, and not the client. Most CUDA errors last until the exit."""
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(FAULT.search(str(error)))
