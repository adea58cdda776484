"""Changes in a small ring. `test_compressed_masks.py` has whole runs."""

import math

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from fedweave.federation.quantizer import OutOfRangeError
from fedweave.federation.ring import BLOCK, FINEST_STEP, MOST_BITS, Group, Ring
from fedweave.federation.ring_sizes import Scale, SizeRecord, Spare

SHAPE = (40, 50)
SCHEMA = {"model": {"w": torch.zeros(SHAPE)}}


def ring_of(bits, step, weight=1):
    group = Group(part="model", names=("w",), bits=bits, step=step, weight=weight)
    return Ring(seed=3, groups=(group,))


def normal(count, seed=0):
    return torch.randn(count, *SHAPE, generator=torch.Generator().manual_seed(seed))


def summed(ring, changes, weights):
    """Add the changes as they travel, and return the opened sum and its values."""
    total = {key: each.copy() for key, each in ring.like(SCHEMA).items()}
    for client, (change, weight) in enumerate(zip(changes, weights, strict=True)):
        packed = ring.pack(ring.encode({"model": {"w": change}}, {}, weight, client))
        assert len(packed) == ring.packed_bytes(SCHEMA)
        for key, each in ring.unpack(packed, SCHEMA).items():
            total[key] += each
    opened = ring.open(total, SCHEMA)
    return opened, ring.decode(opened, SCHEMA)["model"]["w"]


def rms(tensor):
    return float(tensor.square().mean().sqrt())


@pytest.mark.parametrize(("clients", "bits"), [(2, 6), (3, 7), (20, 8), (1000, 11)])
def test_unequal_clients_get_their_mean_within_the_rounding(clients, bits):
    weights = [1 + 10 ** (client % 4) for client in range(clients)]
    changes = normal(clients)
    mean = torch.einsum("c,cij->ij", torch.tensor(weights).double(), changes.double()) / sum(
        weights
    )
    chosen, step = Scale(clients, 1).ring(4.5 * rms(mean), Spare())
    opened, total = summed(ring_of(chosen, step, sum(weights)), changes, weights)
    assert (chosen, opened.has_wrapped) == (bits, False)
    error = rms(total / sum(weights) - mean)
    assert error < step * math.sqrt(clients / 4)  # a rounding has a variance of at most 1/4
    assert error < 0.55 * rms(mean)


@pytest.mark.parametrize("bits", [5, 8, 13, 16, 21, 40, MOST_BITS])
def test_only_the_sum_has_to_fit_the_ring(bits):
    step = max(2.0 ** (3 - bits), FINEST_STEP)
    large, small = 50 * normal(1)[0], normal(1, seed=1)[0] / 4
    opened, total = summed(ring_of(bits, step), [large, small - large], [1, 1])
    assert not opened.has_wrapped
    assert rms(total - small) < step + 1e-4  # float32 rounds too


def test_a_single_value_that_wraps_is_noticed():
    ring = ring_of(8, 1.0)
    for value, has_wrapped in (127, False), (128, True), (-128, False), (-129, True):
        integers = np.zeros((BLOCK, ring.groups[0].columns(SCHEMA)), np.int64)
        integers[7, 2] = value
        whole = {"model": {"w": torch.zeros(integers.size)}}  # with no padding to cut off
        like = ring.open({k: a.copy() for k, a in ring.like(whole).items()}, whole)
        like.integers["model/w"] = integers
        change = {"model": {"w": ring.decode(like, whole)["model"]["w"].float()}}
        assert ring.open(ring.encode(change, {}, 1, 0), whole).has_wrapped == has_wrapped


@pytest.mark.parametrize("step", [1e-9, 1e-3, 1e6])
def test_the_probes_measure_a_sum_at_any_step(step):
    spike = torch.zeros(SHAPE).index_put_((torch.tensor(3), torch.tensor(4)), torch.tensor(40.0))
    for change in normal(1)[0], spike:
        opened, _ = summed(ring_of(8, step), [change], [1])
        assert opened.has_wrapped == (step < 1)
        assert 0.5 < opened.spreads["model/w"] / rms(change) < 1.5


def test_the_widest_ring_holds_the_largest_change():
    ring = Ring(seed=3, groups=(Group(part="model", names=("w",), base="sent"),))
    start = {"sent": {"w": torch.full(SHAPE, -1000.0)}}
    opened = ring.open(ring.encode({"model": {"w": torch.full(SHAPE, 24.0)}}, start, 1, 0), SCHEMA)
    assert not opened.has_wrapped
    assert torch.allclose(ring.decode(opened, SCHEMA)["model"]["w"], torch.tensor(1024.0).double())


def test_a_coarse_step_does_not_single_out_the_largest_client():
    """Rounding to the nearest, or clipping, would leave nothing of the small one."""
    large, small = normal(2)
    totals = [
        summed(ring_of(8, 4.0 + at / 100, 11), [large, small], [10, 1])[1] for at in range(200)
    ]
    left = torch.stack(totals).mean(0) - 10 * large
    assert float((left * small).sum() / small.square().sum()) == pytest.approx(1, abs=0.12)


def test_who_rounds_up_cannot_be_foreseen_without_the_exact_change():
    ring, change = ring_of(8, 4.0), normal(1)[0]
    nearly = change.clone()
    nearly[0, 0] = torch.nextafter(change[0, 0], torch.tensor(9.0))
    first, again, other = (
        ring.encode({"model": {"w": each}}, {}, 1, 0)["model/w"]
        for each in (change, change, nearly)
    )
    assert (first == again).all()
    assert (first != other).mean() > 0.2


@pytest.mark.parametrize(("value", "reason"), [(math.nan, "NaN"), (2e3, "has reached 2e\\+03")])
def test_a_diverged_client_adds_nothing(value, reason):
    with pytest.raises(OutOfRangeError, match=reason):
        ring_of(8, 1.0).encode({"model": {"w": torch.full(SHAPE, value)}}, {}, 1, 0)


@pytest.mark.parametrize(("bits", "step"), [(64, 1.0), (8, 0.0), (8, math.inf), (8, math.nan)])
def test_a_ring_that_cannot_be_computed_in_is_refused(bits, step):
    with pytest.raises(ValidationError):
        ring_of(bits, step)


def test_a_tensor_is_not_summed_under_two_weightings():
    groups = [Group(part="model", names=("w",), is_weighted=each) for each in (True, False)]
    with pytest.raises(ValidationError, match="twice"):
        Ring(seed=0, groups=tuple(groups))


def test_each_doubling_of_the_coarseness_saves_a_bit_until_rounding_fills_the_ring():
    assert [Scale(20, each).bits for each in (1 / 16, 0.5, 1, 2, 4, 16)] == [12, 9, 8, 7, 6, 6]


def test_a_size_rises_at_once_falls_by_halves_and_is_kept_for_the_round_before():
    record = SizeRecord()
    record.note(1, {"rises": 1.0, "falls": 1.0, "stands": 1.0})
    record.note(2, {"rises": 9.0, "falls": 0.1, "stands": 0.0})
    assert record.after(2) == {"rises": 9.0, "falls": 0.5, "stands": 1.0}
    assert record.after(1) == {"rises": 1.0, "falls": 1.0, "stands": 1.0}
