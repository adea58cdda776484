"""Fits a run to the nodes that Flower has started for it, which an app cannot choose."""

import logging
import sys

from flwr.serverapp import Grid

from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.federation.discovery import count_nodes
from fedweave.federation.registry import wait_for_nodes
from fedweave.federation.shared_nodes import SharedNodesGrid
from fedweave.federation.transports.simulated import ray_cluster
from fedweave.training.accelerators import resolve_device

FLOWERS_DEFAULT_NODES = 2
GPU_REMEDY = 'Add --federation-config "client-resources-num-gpus=0.25".'

log = logging.getLogger(__name__)


def chosen_nodes(nodes: int) -> int | None:
    """Return the number of nodes if the user chose it. Flower's default says nothing of a run."""
    return None if nodes == FLOWERS_DEFAULT_NODES else nodes


def grid_for(settings: Settings, grid: Grid) -> Grid:
    """Return the grid to run on. Simulated clients share nodes if there are too few."""
    if settings.dataset.is_on_devices:  # they may come later
        return grid
    if not (nodes := count_nodes(grid)):
        raise UsageError("These nodes are devices with their own data. Add dataset='devices'.")
    _check_gpu_is_given(settings.device)
    if not ray_cluster(settings):
        resolve_device(settings.device)  # which refuses one that this machine lacks
    if nodes >= settings.clients:
        return grid
    return SharedNodesGrid(grid, wait_for_nodes(grid, nodes), settings.clients)


def _check_gpu_is_given(device: str) -> None:
    """Refuse or warn if Ray has a GPU and hides it from the clients, as it does by default."""
    ray = sys.modules.get("ray")  # Flower's simulation runs it in this process
    if device not in ("auto", "cuda") or not (ray and ray.is_initialized()):
        return
    gpus = ray.cluster_resources().get("GPU", 0)
    if not gpus or ray.available_resources().get("GPU", 0) < gpus:  # the clients hold a share
        return
    if device == "cuda":
        raise UsageError(f"device=cuda, but Flower gives its clients no GPU. {GPU_REMEDY}")
    log.warning("Training runs on the CPU, since Flower gives its clients no GPU. %s", GPU_REMEDY)
