from types import SimpleNamespace

import torch

from fedweave.federation.pacing.staleness import Staleness

LAYOUT = SimpleNamespace(names=("weight", "running_var", "batches"), parameters=("weight",))


def model(weight, variance, batches):
    values = {"weight": float(weight), "running_var": float(variance), "batches": batches}
    return {name: torch.tensor(value) for name, value in values.items()}


def test_a_stale_upload_is_carried_over_part_by_part():
    rules = {"model": "trained", "step": "change", "counts": "as_is"}
    staleness = Staleness(rules, SimpleNamespace(layout=LAYOUT))
    others = {"step": {"weight": torch.tensor(6.0)}, "counts": {"seen": torch.tensor(6.0)}}
    change = staleness.to_change({"model": model(5, 2, 7), **others}, {"model": model(1, 9, 3)})
    upload = staleness.to_upload(change, {"model": model(10, 1, 20)}, staleness=3)
    # Half of the variance's change, from 9 to 2, would take the present 1 below zero.
    assert upload == {
        "model": model(10 + 4 / 2, 1.5, 7),
        "step": {"weight": 3},
        "counts": {"seen": 6},
    }
