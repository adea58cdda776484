"""SGD and its clipping in C, held against torch's own in float64."""

import pytest
import torch
from torch.testing import assert_close

from fedweave.strategies import Recipe
from fedweave.training.optimizers import NativeSgd, optimizer_for, pull_towards
from tests.support.kernels import run_under_sanitizers


def weights(dtype=torch.float32):
    torch.manual_seed(0)
    shapes = {"scalar": (), "short": (7,), "long": (3, 4099), "kernel": (5, 3, 2, 2), "idle": (20,)}
    found = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    found["kernel"] = found["kernel"].contiguous(memory_format=torch.channels_last)
    return {name: value.requires_grad_() for name, value in found.items()}


def loss_of(values, skipped):
    return sum(value.sin().sum() for name, value in values.items() if name != skipped)


@pytest.mark.parametrize("skipped", [None, "idle"])
@pytest.mark.parametrize("pull", [0, 0.5])
@pytest.mark.parametrize("most", [None, 2.0, 1e4])
@pytest.mark.parametrize(("momentum", "decay"), [(0, 0), (0.9, 0), (0.9, 0.1)])
def test_steps_equal_torchs(momentum, decay, most, pull, skipped):
    ours, theirs, anchor = weights(), weights(torch.float64), weights()
    recipe = Recipe(native=True, lr=0.1, momentum=momentum, weight_decay=decay, max_grad_norm=most)
    optimizer = optimizer_for(ours, recipe, pull_towards(anchor, pull) if pull else None)
    assert type(optimizer) is NativeSgd
    textbook = torch.optim.SGD(theirs.values(), 0.1, momentum, weight_decay=decay)
    for _ in range(3):
        optimizer.step(loss_of(ours, skipped))
        textbook.zero_grad()
        loss_of(theirs, skipped).backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), most or torch.inf)
        for name in theirs.keys() - {skipped}:
            theirs[name].grad += pull * (theirs[name] - anchor[name]).detach()
        textbook.step()
    assert_close(ours, theirs, rtol=1e-5, atol=1e-5, check_dtype=False)


def test_clipping_spreads_a_nan_as_in_torch():
    values = weights()
    optimizer = optimizer_for(values, Recipe(native=True, max_grad_norm=1), None)
    optimizer.step(loss_of(values, None) + values["scalar"] * torch.nan)
    assert values["long"].isnan().all()


def test_a_restart_forgets_the_momentum():
    values = {"w": torch.zeros(20, requires_grad=True)}
    optimizer = optimizer_for(values, Recipe(native=True, lr=1, momentum=0.5), None)
    optimizer.step(values["w"].sum())
    optimizer.restart(2)
    optimizer.step(values["w"].sum())
    assert values["w"].tolist() == [-3] * 20


def test_other_types_are_left_to_torch():
    assert type(optimizer_for(weights(torch.float64), Recipe(native=True), None)) is not NativeSgd


def test_a_parameter_that_changes_its_size_is_refused():
    values = weights()
    optimizer = optimizer_for(values, Recipe(native=True), None)
    values["long"].data = torch.zeros(2)
    with pytest.raises(RuntimeError, match="changed its size"):
        optimizer.step(loss_of(values, None))


EVERY_BUFFER_EXACT = """
int main(void) {
    for (long size = 0; size < 4200; size += size < 70 ? 1 : 1031) {
        const long sizes[] = {3, size};
        const float *grads[] = {filled(3), filled(size)};
        float *values[] = {filled(3), filled(size)};
        sum_of_squares(2, sizes, grads);
        descend(2, sizes, grads, values, filled(16 + size), 0, 1, 0.1, 0.9, 0.1);
        descend(2, sizes, grads, values, NULL, 1, 1, 0.1, 0, 0);
    }
}
"""


def test_the_kernel_stays_within_its_buffers_under_the_sanitizers():
    run_under_sanitizers("sgd", EVERY_BUFFER_EXACT)
