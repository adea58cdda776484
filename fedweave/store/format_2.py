"""Migrates from format 2, up to which `fedapa_prior` kept hard groups in place of learned weights.

The values here are those that such a run goes on with. They never change with today's defaults.
"""

from pathlib import Path

import psutil

from fedweave.errors import UsageError
from fedweave.store.versioning import Content

HALVES = {
    "server": "fedweave.strategies.fedapa_prior.FedAPAPrior",
    "client": "fedweave.strategies.fedapa_prior.FedAPAPriorClient",
}
STACKS = {"model": "models", "velocity": "velocities", "average": "averages"}


def settings(content: Content, file: Path) -> Content:
    """Replace the keys of the groups. The clients had no blend, and one group learned nothing."""
    strategy = dict(content.get("strategy", {}))
    is_ours = any(strategy.get(side) == path for side, path in HALVES.items())
    if not is_ours or "max_groups" not in strategy:
        return content
    strategy.pop("contrast", None)
    strategy |= {"lr": 0.0 if strategy.pop("max_groups") == 1 else 5.0, "goodwill": 0.02}
    return content | {"strategy": strategy | {"blend": 0.0}}


def state(content: Content, file: Path) -> Content:
    """Give each client its group's models, full trust in that group, and none in the others."""
    old = content.get("tensors", {})
    if not {"clusters/of_client", "history/contrast"} <= old.keys():
        return content
    import torch

    groups = old["clusters/of_client"]
    stacked = [key for key in old if key.partition("/")[0] in STACKS]
    needed = len(groups) * (sum(old[key].nbytes for key in stacked) + 4 * len(groups))
    if needed > psutil.virtual_memory().total / 2:
        raise UsageError(
            f"{file} has fedapa_prior's groups, which become three models for each of "
            f"{len(groups)} clients. That takes {needed / 1e9:.1f} GB, more than half of this "
            "machine's memory. The run's saved models still predict."
        )
    tensors = {
        "server/scores": torch.where(groups[:, None] == groups, 0.3, -1.0),
        "server/has_trained": torch.ones(len(groups), dtype=torch.bool),
        "server/rounds": old["history/rounds"],
    }
    suffixes = [f" {group}" if group else "" for group in groups.tolist()]
    for kind, name in (key.split("/", 1) for key in stacked):
        rows = [old[f"{kind}{suffix}/{name}"] for suffix in suffixes]
        tensors[f"{STACKS[kind]}/{name}"] = torch.stack(rows).float()
    return content | {"tensors": tensors, "parts": sorted([*STACKS.values(), "server"])}
