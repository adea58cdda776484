"""Migrates from format 3, which knew only images and classes, and no fleet or compression.

The values here are those that such a run goes on with. They never change with today's defaults.
"""

from pathlib import Path
from typing import Any

from fedweave.store.versioning import Content, nested

# By dotted key.
UNWRITTEN: dict[str, Any] = {
    "coarseness": 1.0,
    "faults.poisoned": 1.0,
    "faults.target": None,
    "faults.trigger": "checker",
    "faults.trigger_size": 0.2,
    "faults.trigger_at": [0.85, 0.85],
    "faults.args": {},
    "client_models": None,
    "selector.name": None,
    "selector.args": {},
    "train.client_epochs": None,
    "train.client_steps": None,
    "fleet": None,
    "task": "classes",
    "pacing.name": "sync",
    "pacing.over_select": None,
    "pacing.buffer": None,
}
# By source. A label such as `a|b` or 1.5 was a class.
UNWRITTEN_OF_DATA: dict[str, Content] = {
    "npz": {"kind": None},
    **{name: {"task": "classes"} for name in ("folder", "hub", "devices")},
}


def settings(content: Content, file: Path) -> Content:
    """Write in the keys that came later."""
    values = dict(content)
    for key, unwritten in nested(UNWRITTEN).items():
        is_section = isinstance(unwritten, dict)
        values[key] = unwritten | values.get(key, {}) if is_section else values.get(key, unwritten)
    if unwritten := UNWRITTEN_OF_DATA.get(values.get("dataset", {}).get("name")):
        values["dataset"] = unwritten | values["dataset"]
    if values.get("strategy", {}).get("server") == "fedweave.strategies.flower_rules.FedAdam":
        values["strategy"] = {"bias_correction": True} | values["strategy"]
    return values


def summary(content: Content, file: Path) -> Content:
    if "versions" not in content:  # it has not begun
        return content
    of_task = {"task": "classes", "metric": "accuracy", "client_baseline_accuracy": None}
    return with_costs(content) | of_task


def with_costs(content: Content) -> Content:
    """Mark the bytes and the simulated time as not measured, unless they were."""
    keys = ("wire_up", "wire_down", "simulated_seconds")
    return content | {key: None for key in keys if key not in content}
