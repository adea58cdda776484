"""Chooses the CPU or the GPU to compute on, and explains a GPU that is unusable or has failed."""

import logging
import os
import re
import subprocess
import warnings
from dataclasses import dataclass
from functools import cache

import torch

from fedweave.errors import UsageError
from fedweave.settings.run import Recipe

SMI_TIMEOUT_SECONDS = 20
OLDER_BUILD = "install PyTorch's build for CUDA 12.6, as pytorch.org/get-started/locally shows"

# Only some of these have a class of their own.
FAULT = re.compile(
    r"CUDA (driver )?error|cuDNN error|CU(BLAS|DNN)_STATUS|MPS backend out of memory"
)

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
    """As NVIDIA's driver lists them, whatever torch makes of them."""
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
    """Whether a GPU here admits only one process."""
    return any(gpu.mode == "Exclusive_Process" for gpu in installed_gpus())


def cuda_obstacle() -> str | None:
    """Why torch cannot use a GPU that is here, and the remedy. None if it can, or none is."""
    with warnings.catch_warnings(action="ignore"):  # torch says the same, without the remedy
        if torch.cuda.is_available():
            return next(filter(None, map(_lacks_kernels, range(torch.cuda.device_count()))), None)
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not installed_gpus():
        return None
    gpu = installed_gpus()[0]
    if not torch.version.cuda:
        return (
            f"torch {torch.__version__} is built without CUDA, and cannot use the {gpu.name}; "
            "install a build with CUDA, as pytorch.org/get-started/locally shows"
        )
    needed = {"12": 525, "13": 580}.get(torch.version.cuda.partition(".")[0], 0)
    if int(gpu.driver.partition(".")[0]) < needed:
        return (
            f"the {gpu.name} has driver {gpu.driver}, and torch's CUDA {torch.version.cuda} needs "
            f"{needed} or later; update the driver, or {OLDER_BUILD}"
        )
    return (
        f"torch cannot open the {gpu.name}; check CUDA_VISIBLE_DEVICES, and that "
        "/dev/nvidia-uvm exists"
    )


def _lacks_kernels(index: int) -> str | None:
    """A build runs on the compute capabilities that it lists, and on later ones."""
    built = [
        int(found) for found in re.findall(r"(?:sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    ]
    major, minor = torch.cuda.get_device_capability(index)
    if not built or 10 * major + minor >= min(built):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(sm_{major}{minor}), only from sm_{min(built)} on; {OLDER_BUILD}"
    )


def name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def is_accelerator_fault(error: BaseException) -> bool:
    """Such an error is not the client's, and most of CUDA's last as long as the process."""
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(FAULT.search(str(error)))
