"""The content of `summary.json`."""

import logging
import os
import platform
from collections import Counter
from importlib.metadata import version
from typing import Any

import torch

from fedweave import __version__
from fedweave.datasets.description import describe
from fedweave.federation.accountant import PrivacyAccountant
from fedweave.federation.registry import NO_NODE
from fedweave.server_app.plan import Plan

log = logging.getLogger(__name__)


def write_summary(plan: Plan, status: str, error: str | None = None) -> None:
    rounds, seconds, sampled = 0, 0.0, 0
    lost: Counter[int] = Counter()
    last: dict[str, Any] = {}
    selected: dict[str, Any] = {}
    for record in plan.folder.read_metrics():
        rounds, seconds = record["round"], seconds + record["seconds"]
        sampled += record["sampled"]
        lost.update(map(int, record.get("failures", ())))
        if "accuracy" in record:
            last = record
            score = record["validation_accuracy"]
            # A round that misses some clients is not comparable with the others.
            if (
                score is not None
                and "unscored" not in record
                and score > selected.get("validation_accuracy", -1)
            ):
                selected = record
    accountant = PrivacyAccountant.of(plan.settings)
    plan.folder.write_summary(
        {
            "status": status,
            **({"error": error} if error else {}),
            "strategy": plan.settings.strategy.name,
            "rounds": rounds,
            "seconds": seconds,
            "data": describe(plan.data, plan.settings.dataset),
            "scored": plan.scored,
            "accuracy": last.get("accuracy"),
            "validation_accuracy": last.get("validation_accuracy"),
            **{key: value for key, value in last.items() if key.startswith("trained_")},
            "unscored_clients": sorted(map(int, last.get("unscored", ()))),
            "requested_updates": sampled,
            "lost_updates": lost.total(),
            "clients_with_lost_updates": sorted(lost),
            "selected_round": selected.get("round"),
            "selected_accuracy": selected.get("accuracy"),
            **({"privacy": accountant.summary()} if accountant else {}),
            "versions": {
                "fedweave": __version__,
                "python": platform.python_version(),
                **{name: version(name) for name in ("flwr", "torch", "torchvision", "numpy")},
            },
            "hardware": _hardware(plan),
            **({"checksums": plan.folder.checksums()} if status == "finished" else {}),
        }
    )


def warn_of_other_hardware(plan: Plan) -> None:
    """For a resume, before the summary is written anew."""
    summary = plan.folder.read_summary() if plan.folder.summary.exists() else {}
    stored, now = summary.get("hardware", {}), _hardware(plan)["clients"]
    # Releases that did not record the kernels left cuDNN's default as it was.
    unrecorded = "CUDA (TF32 in convolutions)" if stored.get("device") == "cuda" else None
    before = stored.get("clients", unrecorded)
    if before and before != now:
        log.warning(
            "The run was on %s, and goes on with %s. Its last bits may differ from an unbroken "
            "run's.",
            *(before, now),
        )


def _hardware(plan: Plan) -> dict[str, Any]:
    # The clients' own word, since Ray may hide from them a GPU that the server sees.
    joined = [info for info in plan.strategy.members if info.node != NO_NODE]
    devices = sorted({info.device for info in joined})
    gpus = range(torch.cuda.device_count() if "cuda" in devices else 0)
    return {
        "system": platform.platform(),
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "device": "+".join(devices),
        "clients": " and ".join(sorted({info.hardware for info in joined})),
        "gpus": [torch.cuda.get_device_name(index) for index in gpus],
    }
