"""Writes `summary.json`."""

import logging
import os
import platform
from collections import Counter
from importlib.metadata import version
from typing import Any

import torch

from fedweave import __version__
from fedweave.core.metrics import AUROC_MARGIN, TASKS, TaskMetrics, metric_of, task_in
from fedweave.datasets.images import SPLITS
from fedweave.federation.absences import corrupt_clients
from fedweave.federation.registry import NO_NODE
from fedweave.server_app.accountant import PrivacyAccountant
from fedweave.server_app.baseline import baseline_scores
from fedweave.server_app.costs import total_costs
from fedweave.server_app.pacing.tally import tally_pacing
from fedweave.server_app.plan import Plan
from fedweave.server_app.selection import Selection
from fedweave.server_app.uploads import describe_uploads
from fedweave.store.run_folder import RoundRecord

log = logging.getLogger(__name__)


def write_summary(plan: Plan, status: str, error: str | None = None) -> None:
    rounds, seconds, sampled = 0, 0.0, 0
    lost: Counter[int] = Counter()
    last: dict[str, Any] = {}
    for record in plan.folder.read_metrics():
        rounds, seconds = record["round"], seconds + record["seconds"]
        sampled += record["sampled"]
        lost.update(map(int, record.get("failures", ())))
        if task_in(record):
            last = record
    selection = Selection.among(plan.folder.read_metrics(), plan.settings.eval.ties)
    task = TASKS[plan.model.task]
    scores, selected = _pooled(last, task), _pooled(selection.record, task)
    accountant = PrivacyAccountant.of(plan.settings)
    plan.folder.write_summary(
        {
            "status": status,
            **({"error": error} if error else {}),
            "strategy": plan.settings.strategy.name,
            "rounds": rounds,
            **({"planned_rounds": planned} if (planned := plan.strategy.planned_rounds) else {}),
            "seconds": seconds,
            **total_costs(plan.folder.read_metrics(), plan.traffic),
            "data": plan.describe_data(),
            "masked": plan.is_masked,
            "uploads": describe_uploads(plan.settings, plan.strategy),
            "data_digest": plan.metadata.digest or None,
            "client_names": _client_names(plan),
            "client_images": _client_images(plan),
            **({} if plan.strategy.is_federated else {"federated": False}),
            "scored": plan.scored,
            "task": task.task,
            "metric": task.main.name,
            **scores,
            **baseline_scores(plan, selection.record or last),
            **_unscored(selection.record, last),
            **({"attackers": sorted(bad)} if (bad := corrupt_clients(plan.settings)) else {}),
            "requested_updates": sampled,
            "lost_updates": lost.total(),
            "clients_with_lost_updates": sorted(lost),
            **tally_pacing(plan.settings, plan.folder.read_metrics()),
            "selected_round": selection.record.get("round"),
            **selection.summary(),
            **{f"selected_{key}": selected.get(key) for key in scores},
            **(
                {"stopped": reason}
                if (reason := _why_stopped(plan, status, rounds, selection))
                else {}
            ),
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


def _pooled(record: RoundRecord, task: TaskMetrics) -> dict[str, Any]:
    """Return a round's metrics over all clients. The main ones are None where it lacks them."""
    main = [task.main.name, *{"calibration_error"}.intersection(task.names)]
    return dict.fromkeys(prefix + name for name in main for prefix in ("", "validation_")) | {
        key: value
        for key, value in record.items()
        if (metric_of(key) or key.endswith(("test_copies", "label_f1", AUROC_MARGIN)))
        and not key.startswith(("client_", "train_", "baseline_"))
    }


def _unscored(selected: RoundRecord, last: RoundRecord) -> dict[str, Any]:
    """List the clients that either round's scores lack, and say why they failed."""
    reasons = selected.get("unscored", {}) | last.get("unscored", {})
    clients = sorted({*map(int, reasons), *last.get("scores_withheld", ())})
    return {"unscored_clients": clients} | ({"unscored_reasons": reasons} if reasons else {})


def _why_stopped(plan: Plan, status: str, rounds: int, selection: Selection) -> str | None:
    if status != "finished" or rounds == plan.settings.rounds:
        return None
    if selection.is_out_of(plan.settings.eval.patience):
        return f"validation was best at round {selection.round}, and eval.patience ran out"
    return "further rounds would change nothing"


def _client_names(plan: Plan) -> list[str]:
    """Return each client's name, or else its number."""
    clients = range(plan.settings.clients)
    before = plan.folder.read_summary() if plan.folder.summary.exists() else {}
    known = (
        dict(enumerate(plan.client_names())),
        {client: info.name for client, info in enumerate(plan.strategy.members)},
        dict(enumerate(before.get("client_names", ()))),  # of a device that is away
    )
    return [next(filter(None, (each.get(c) for each in known)), str(c)) for c in clients]


def _client_images(plan: Plan) -> dict[str, list[int]]:
    """Return the sizes that the clients told, which are none before they have joined."""
    return {split: [getattr(info, split) for info in plan.strategy.members] for split in SPLITS}


def warn_of_other_hardware(plan: Plan) -> None:
    """Warn if a resumed run has other hardware. Call it before the summary is written anew."""
    summary = plan.folder.read_summary() if plan.folder.summary.exists() else {}
    before = summary["hardware"]["clients"] if "hardware" in summary else None  # if it had begun
    now = _hardware(plan)["clients"]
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
