"""Migrates from format 2, up to which `fedapa_prior` kept hard groups in place of learned weights.

The values here are those that such a run goes on with. They never change with today's defaults.
"""

from pathlib import Path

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
    tensors = {
        "server/scores": torch.where(groups[:, None] == groups, 0.3, -1.0),
        "server/has_trained": torch.ones(len(groups), dtype=torch.bool),
        "server/rounds": old["history/rounds"],
    }
    suffixes = [f" {group}" if group else "" for group in groups.tolist()]
    for kind, _, name in (key.partition("/") for key in old):
        if kind in STACKS:
            rows = [old[f"{kind}{suffix}/{name}"] for suffix in suffixes]
            tensors[f"{STACKS[kind]}/{name}"] = torch.stack(rows).float()
    return content | {"tensors": tensors, "parts": sorted([*STACKS.values(), "server"])}
