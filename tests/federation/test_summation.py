"""The fixed-point sum, held against exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fedweave.errors import RunError
from fedweave.federation.quantizer import CHUNK, RING_BITS, SMALL, Quantizer
from fedweave.federation.summation import (
    Contribution,
    OutOfRangeError,
    Summation,
    narrow_tensors,
    quantizer_for,
)

LARGEST_LOSS = 1e6


def model(**tensors):
    return {"model": {name: torch.as_tensor(values) for name, values in tensors.items()}}


def summation_for(state, weights, largest_loss=LARGEST_LOSS, **more):
    """As a round makes it. Only "w" is trainable."""
    narrow = narrow_tensors(state, state, ["w"])
    return Summation(quantizer_for(weights, narrow, largest_loss=largest_loss, **more), state)


def total_of(state, uploads, weights, **more):
    summation = summation_for(state, weights, **more)
    for client, (upload, weight) in enumerate(zip(uploads, weights, strict=True)):
        summation.add(client, Contribution(upload, weight))
    return summation.finish()


def exact_mean(uploads, weights, name):
    columns = zip(*(upload["model"][name].flatten().tolist() for upload in uploads), strict=True)
    sums = (sum(Fraction(x) * n for x, n in zip(each, weights, strict=True)) for each in columns)
    return torch.tensor([float(each / sum(weights)) for each in sums], dtype=torch.float64)


def random_uploads(count, size=7):
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(count, 2, size, generator=generator)
    return [model(w=w, running_var=1e7 * v.abs()) for w, v in draws]


@given(
    st.lists(
        st.tuples(st.floats(-1024, 1024, width=32), st.integers(1, 10**9)), min_size=1, max_size=9
    )
)
def test_a_weight_in_range_is_averaged_to_the_resolution_of_one_word(clients):
    uploads, weights = [model(w=[x]) for x, _ in clients], [n for _, n in clients]
    total = total_of(model(w=[1.0]), uploads, weights)
    error = total.sums["model"]["w"] / total.weight - exact_mean(uploads, weights, "w")
    assert error.abs() <= len(clients) * 2**-36 + 2**-42  # half a step each, and float64's own
    assert total.weight == sum(weights)


@pytest.mark.parametrize(
    ("name", "size", "change"),
    [
        ("w", 0.01, 1e-8),  # a tiny learning rate
        ("w", 1e-9, 1e-10),  # a tiny tensor
        ("w", 0.0, 1e-12),  # one that starts at zero
        ("w", 3e4, 1.0),
        ("running_var", 1e11, 1e9),
        ("running_var", 1e-8, 1e-9),
    ],
)
def test_the_mean_is_as_good_as_float32_at_any_usual_size(name, size, change):
    generator, weights = torch.Generator().manual_seed(0), [3, 5000, 70, 1, 811]
    uploads = [
        model(**{name: size + change * torch.rand(40, generator=generator)}) for _ in weights
    ]
    mean = total_of(model(**{name: torch.full([40], size)}), uploads, weights).mean()[name]
    assert mean.dtype == torch.float32
    assert_close(mean.double(), exact_mean(uploads, weights, name), rtol=1e-7, atol=2**-48)


def test_a_thousand_clients_each_move_the_mean_by_a_tiny_update():
    start, step = model(w=[0.1, 0.0]), torch.tensor([0, 1e-6])
    mean = total_of(start, [model(w=start["model"]["w"] + step)] * 1000, [50] * 1000).mean()
    assert mean["w"].tolist() == pytest.approx([0.1, 1e-6], rel=0.01)


def test_a_counter_is_rounded_and_exact_beyond_float32():
    uploads = [model(steps=2**33 + 1), model(steps=2**33 + 4)]
    mean = total_of(model(steps=0), uploads, [1, 4]).mean()["steps"]
    assert (mean.dtype, mean.shape, int(mean)) == (torch.int64, (), 2**33 + 3)


def test_under_an_attack_every_finite_float32_fits_beside_small_ones():
    largest = torch.finfo(torch.float32).max
    uploads = [model(w=[largest, 1e-12, 1.0]), model(w=[-largest, 3e-12, largest])]
    mean = total_of(model(w=[1.0] * 3), uploads, [7, 7], largest_loss=math.inf).mean()["w"]
    assert mean.tolist() == pytest.approx([0, 2e-12, largest / 2], rel=1e-6, abs=0)


def test_parts_are_weighted_as_they_ask():
    def upload(mean, count):
        rows = {"means": torch.tensor([[mean], [9.0]]), "counts": torch.tensor([count, 0.0])}
        return {"rows": rows, "plain": {"x": torch.tensor([mean])}}

    weighting = {"rows": "counts", "plain": "none"}
    uploads = [upload(1.0, 2), upload(5.0, 6)]
    sums = total_of(upload(0.0, 0), uploads, [2, 6], weighting=weighting).sums
    assert sums["rows"]["means"].tolist() == [[32], [0]]
    assert sums["rows"]["counts"].tolist() == [8, 0]
    assert sums["plain"]["x"].tolist() == [6]


def test_neither_the_order_nor_a_trip_through_the_ring_changes_a_bit():
    uploads, weights = random_uploads(6, size=CHUNK + 5), [1, 90, 7, 10**6, 33, 2]
    each = [
        Contribution(*pair, loss=0.1 * at)
        for at, pair in enumerate(zip(uploads, weights, strict=True))
    ]
    forwards, backwards, in_ring = (summation_for(uploads[0], weights) for _ in range(3))
    for client in range(6):
        forwards.add(client, each[client])
        backwards.add(5 - client, each[5 - client])
    sent = Quantizer.model_validate_json(in_ring.quantizer.model_dump_json())
    in_ring.add_integers(range(6), sum(map(sent.encode, each)) % 2**RING_BITS)
    first, *others = (summation.finish() for summation in (forwards, backwards, in_ring))
    assert first.loss == pytest.approx(np.average(0.1 * np.arange(6), weights=weights), rel=1e-12)
    for other in others:
        assert_close(other.sums, first.sums, rtol=0, atol=0)
        assert (other.weight, other.loss, other.clients) == (first.weight, first.loss, [*range(6)])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("weights", [[1], [1] * 1023, [1] * 1024, [2**20 - 2, 1]])
def test_a_whole_cohort_at_the_limits_does_not_wrap_the_ring(weights, sign):
    upload = model(w=[sign * 1024.0], buffer=[sign * 2.0**40, sign * 0.4999999])
    summation = summation_for(model(w=[1.0], buffer=[0.0, 0.0]), weights)
    words = sum(summation.quantizer.encode(Contribution(upload, n, 1e6)) for n in weights)
    summation.add_integers(range(len(weights)), words % 2**RING_BITS)
    total = summation.finish()
    assert_close(total.mean(), upload["model"], rtol=0, atol=0)
    assert total.loss == 1e6


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"w": [1025.0]}, r"w has reached 1.02e\+03, and a sum has room for 1024; is train.lr"),
        ({"w": [math.nan]}, "w holds NaN or infinity"),
        ({"w": [-math.inf]}, "w holds NaN or infinity"),
        ({"running_var": [1e13]}, r"running_var has reached 1e\+13"),
        ({"running_var": [-1.0]}, "running_var is negative"),
        ({"loss": math.nan}, "train-loss is nan"),
        ({"loss": 1e7}, r"train-loss is 1e\+07"),
        ({"weight": 11}, "counts 11 examples"),
    ],
)
def test_what_does_not_fit_is_refused_and_leaves_no_trace(changes, reason):
    good = model(running_var=[2.0], w=[0.5])
    summation, bad = summation_for(good, [5, 5]), {"running_var": [3.0], "w": [1.0]} | changes
    weight, loss = bad.pop("weight", 5), bad.pop("loss", 1.0)
    with pytest.raises(OutOfRangeError, match=reason):
        summation.add(0, Contribution(model(**bad), weight, loss))
    summation.add(1, Contribution(good, 5, 0.25))
    total = summation.finish()
    assert_close(total.mean(), good["model"], rtol=0, atol=0)
    assert (total.weight, total.loss, total.clients) == (5, 0.25, [1])


def test_small_tensors_that_are_summed_together_keep_their_places_and_their_names():
    good = model(a=[0.5], b=[[1.0, -2.0]], c=[0.25] * (SMALL + 1), d=[3.0], e=[-4.0])
    narrow = narrow_tensors(good, good, "abcde")
    summation = Summation(quantizer_for([3, 3], narrow, largest_loss=LARGEST_LOSS), good)
    with pytest.raises(OutOfRangeError, match=r"^e holds NaN"):
        summation.add(0, Contribution(model(**good["model"] | {"e": [math.nan]}), 3))
    summation.add(1, Contribution(good, 3))
    assert_close(summation.finish().mean(), good["model"], rtol=0, atol=0)


def test_a_sum_of_more_than_it_has_room_for_is_no_result():
    summation = summation_for(model(w=[1.0]), [4, 1])
    for client in range(2):
        summation.add(client, Contribution(model(w=[1.0]), 4))
    with pytest.raises(RunError, match="more clients or examples than it was made for"):
        summation.finish()
