"""The coders and the rounding, by themselves."""

import io
import itertools
import struct
import tracemalloc

import numpy as np
import pyarrow
import pytest
import torch

from fedweave.errors import RefusalError
from fedweave.federation import protocol
from fedweave.federation.codecs.grids import NOTHING, Rounded
from fedweave.federation.codecs.integers import read_integers, write_integers
from fedweave.federation.codecs.receiving import receive
from fedweave.federation.codecs.rounding import RandomRounding
from fedweave.federation.codecs.shelf import Shelf
from fedweave.federation.codecs.uploads import Uplink
from fedweave.federation.requests import RunOptions

SHAPES = {"w": (50, 40)}


def normal(seed, scale=1.0):
    return {"w": scale * torch.randn(SHAPES["w"], generator=torch.Generator().manual_seed(seed))}


def written(values):
    write_integers(stream := io.BytesIO(), values)
    return stream.getvalue()


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def bomb():
    """Dense integers of one byte, which unpack to 50 MB."""
    frame = pyarrow.Codec("zstd", 1).compress(bytes(50_000_000), asbytes=True)
    assert len(frame) < 2000
    return struct.pack("B?", 1, False) + struct.pack("<I", len(frame)) + frame


@pytest.mark.parametrize("dtype", ["<i1", "<i2", "<i4"])
def test_integers_come_back_as_they_were(dtype):
    random, ends = np.random.default_rng(0), np.iinfo(dtype)
    for count, large in itertools.product([0, 1, 3, 4, 5, 999], [0, 0.1, 0.9]):
        values = random.integers(-1, 2, count, dtype)
        where = random.random(count) < large
        values[where] = random.choice([ends.min, ends.max, -2, 2, 77], where.sum())
        found = read_integers(io.BytesIO(written(values)), count)
        assert (found.dtype, found.tolist()) == (values.dtype, values.tolist())


@pytest.mark.parametrize("spread", [0.2, 0.5, 6])
def test_integers_take_little_more_than_their_entropy(spread):
    values = np.random.default_rng(0).laplace(0, spread, 200_000).round().astype(np.int8)
    shares = np.unique(values, return_counts=True)[1] / len(values)
    entropy = -(shares * np.log2(shares)).sum()
    assert entropy < 8 * len(written(values)) / len(values) < entropy + 0.25


def test_random_rounding_has_no_bias():
    change, codec, trials = normal(0, 1e-4), RandomRounding(), 400
    total = sum(
        codec.decode(codec.encode(change, {}, np.random.default_rng(seed))[0], change)["w"]
        for seed in range(trials)
    )
    error = total / trials - change["w"]
    # One rounding to steps of 4e-4 has a standard deviation of at most 2e-4.
    assert error.square().mean().sqrt() < 2e-4 / trials**0.5
    assert abs(error.mean()) < 3 * 2e-4 / (trials * error.numel()) ** 0.5


@pytest.mark.parametrize("drift", [0, 1e-6, 1e-3, 1, 1e6])
def test_a_change_leads_to_the_same_model_from_any_base(drift):
    initial = normal(0)
    exact = {"w": initial["w"] + normal(1, drift)["w"]}
    model = Rounded.of(exact, initial, 1)
    for base in (NOTHING, *(Rounded.of(normal(2, s), initial, 1) for s in (1e-20, 1, 1e12))):
        found = base.changed_by(model.change_from(base, SHAPES), SHAPES)
        assert found.weights["w"].equal(model.weights["w"])
    error = (model.weights["w"] - exact["w"]).square().mean().sqrt()
    assert error < (drift / 4 if drift else 0.02)


def test_a_payload_that_unpacks_beyond_its_schema_is_refused_unheld():
    payload, pool = (
        {"bytes": as_tensor(struct.pack("<f", 1) + bomb())},
        pyarrow.default_memory_pool(),
    )
    before = pool.total_bytes_allocated()
    tracemalloc.start()
    with pytest.raises(ValueError, match="does not unpack to the size"):
        RandomRounding().decode(payload, normal(0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + pool.total_bytes_allocated() - before < 1_000_000


def test_a_client_refuses_a_model_that_is_too_large_or_is_not_the_one_named():
    model, other = (Rounded.of(normal(seed), normal(0), 1) for seed in (1, 2))

    def received(change):
        request = {
            protocol.VERSIONS: {"model": as_tensor(bytes.fromhex(model.digest))},
            protocol.CODED: {"model": as_tensor(bytes.fromhex(NOTHING.digest) + change)},
        }
        return receive(request, SHAPES, Shelf(), lambda _: None)

    whole = model.change_from(NOTHING, SHAPES)
    assert received(whole)["model"]["w"].equal(model.weights["w"])
    for change, reason in {
        b"\0" + bomb(): "does not unpack to the size",
        whole + b"\0": "holds more than its tensors",
        whole[:-1]: "not of the size of its tensor",
        other.change_from(NOTHING, SHAPES): "does not match its digest",
    }.items():
        with pytest.raises(RefusalError, match=reason):
            received(change)


def round_trip(upload, received, **options):
    uplink = Uplink(RunOptions(seed=0, transfer="compressed", **options), SHAPES, is_summed=True)
    packed, _ = uplink.pack(upload, received, {}, np.random.default_rng(0))
    return uplink.unpack(packed, upload, received), packed.bases


def test_what_is_no_model_travels_exactly():
    others = {"norm.running_var": torch.rand(2000), "count": torch.tensor(7)}
    upload = {"model": normal(1) | others, "fisher": {"w": normal(2)["w"].square()}}
    upload |= {"prototypes": {"means": normal(3)["w"]}, "listed": normal(4)}
    found, bases = round_trip(upload, {"model": normal(1)}, exact_parts=("listed",))
    assert bases == {"model": "model"}
    torch.testing.assert_close(found, upload, rtol=0, atol=0)


def test_an_upload_is_a_change_to_the_nearest_model_or_is_a_change_already():
    received = {"model": normal(0), "model 1": normal(1)}
    step = normal(2, 1e-3)
    for upload, base in (({"w": normal(1)["w"] + step["w"]}, "model 1"), (step, "")):
        found, bases = round_trip({"model": upload}, received)
        assert bases == {"model": base}
        assert (found["model"]["w"] - upload["w"]).abs().max() < 5e-3
