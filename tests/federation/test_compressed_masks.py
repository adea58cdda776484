"""Runs with `transfer=compressed` under masks and under noise."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest
import torch
from flwr.app import Array
from safetensors.torch import load_file

from fedweave.errors import RunError, UsageError
from fedweave.federation import protocol
from fedweave.federation.exchanges import compressed_sum
from fedweave.federation.mask_messages import MASKED, PACKED, MaskOrder
from fedweave.federation.ring import MOST_BITS, Ring
from fedweave.server_app.app import serve
from fedweave.store.run_folder import RunFolder
from fedweave.store.tensor_files import load_bundle
from fedweave.strategies.fedavg import FedAvg, FedAvgClient
from tests.federation.test_masked_devices import SHORT, confirmed_lists, kill_server_at
from tests.federation.test_masked_runs import SUMMING, TINY, client_of
from tests.support.federation import TappedGrid, is_training, run_on, step_of
from tests.support.fleet import Fleet, deploy
from tests.support.runs import (
    metrics,
    mostly_exhaustive,
    outcome,
    run,
    saved_bits,
    summary,
    words_for,
)
from tests.support.sites import in_simulation, write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")

COMPRESSED = ("secure=true", "transfer=compressed")
HERE = "tests.federation.test_compressed_masks"
AGAIN, WRAPPED, TOO_SMALL = "asked again", "outgrew its ring", "too small for its step"


@dataclass(frozen=True, kw_only=True)
class Stepping(FedAvgClient):
    """Adds the round's one of `steps` to every weight, so that the true model is known."""

    steps: list[float]

    def train(self, learner, received, state):
        step = self.steps[learner.server_round - 1]
        learner.mean_loss = torch.zeros(())
        return {"model": {name: each + step for name, each in received["model"].items()}}, {}


@dataclass(kw_only=True, eq=False)
class Unweighted(FedAvg):
    weighting: ClassVar = {"model": "none"}

    def apply(self, total):
        sums = total.sums["model"]
        self.state["model"] = {name: (sums[name] / len(total.clients)).float() for name in sums}


@dataclass(kw_only=True, eq=False)
class WithExtras(FedAvg):
    """Is also sent two parts that are shaped like the model, and whose schema is zeros."""

    def upload_form(self):
        zeros = {name: torch.zeros_like(each) for name, each in self.initial.items()}
        return super().upload_form() | {"squares": zeros, "signed": zeros}

    def apply(self, total):
        super().apply(total)
        assert all((each >= 0).all() for each in total.sums["squares"].values())


@dataclass(frozen=True, kw_only=True)
class ExtrasClient(FedAvgClient):
    def train(self, learner, received, state):
        model = super().train(learner, received, state)[0]["model"]
        return {"model": model, "signed": model, "squares": {n: t**2 for n, t in model.items()}}, {}


@dataclass(kw_only=True, eq=False)
class AddsChanges(FedAvg):
    def apply(self, total):
        model = self.state["model"]
        self.state["model"] = {name: model[name] + each for name, each in total.mean().items()}


@dataclass(frozen=True, kw_only=True)
class SendsChanges(Stepping):
    def train(self, learner, received, state):
        zeros = {name: torch.zeros_like(each) for name, each in received["model"].items()}
        return super().train(learner, {"model": zeros}, state)


def stepping(*steps):
    return f"strategy.client={HERE}.Stepping", f"+strategy.steps={list(steps)}".replace(" ", "")


def weights(folder):
    """The server's own model. The one that it saves is rounded, as the clients get it."""
    model = load_bundle(RunFolder(folder).checkpoint)[0]["model"]
    return torch.cat([model[name].flatten() for name in sorted(model)]).double()


def rms(tensor):
    return float(tensor.square().mean().sqrt())


def listening(clients, tap=lambda request, reply: reply):
    """A grid, and the orders to mask an update that it has carried, by round and attempt."""
    orders = defaultdict(dict)

    def note(request, reply):
        if is_training(request):
            order = MaskOrder.of(request)
            orders[order.ask.slot.round][order.ask.setup.attempt] = order
        return tap(request, reply)

    return TappedGrid(clients, note), orders


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    out = tmp_path_factory.mktemp("start") / "run"
    return weights(run(out, *stepping(0), "rounds=1", base=TINY))


@pytest.mark.exhaustive
def test_twenty_clients_send_eight_bits_a_weight_and_under_twelve_at_first(caplog):
    folder = run("run", *COMPRESSED, "clients=20", "partition.alpha=100", "eval.every=2", base=TINY)
    first, second = (8 * each["bytes_up"] / 20 / len(weights(folder)) for each in metrics(folder))
    assert 8 < second < 9  # with the small tensors, the padding and the checks
    assert first < 12
    assert AGAIN not in caplog.text


@pytest.mark.parametrize("strategy", mostly_exhaustive(SUMMING, "scaffold"))
def test_every_summing_strategy_follows_its_uncompressed_run(strategy):
    words = *words_for(strategy), "clients=3", "eval.every=2"
    masked, plain = run("masked", *words, *COMPRESSED, base=TINY), run("plain", *words, base=TINY)
    assert metrics(masked)[1]["train_loss"] == pytest.approx(metrics(plain)[1]["train_loss"], 0.03)
    if strategy in ("fedavg", "fedprior", "fedper", "scaffold"):
        assert metrics(masked)[1]["bytes_up"] < metrics(plain)[1]["bytes_up"] / 3


@pytest.mark.parametrize(
    ("steps", "faults"),
    [
        ((1e-3, 1e-3), []),
        ((1e-3, 0.1), [WRAPPED]),
        ((1e-7, 1e-7), [TOO_SMALL]),
        ((0, 1e-3), []),
    ],
)
def test_a_sum_that_does_not_suit_its_step_is_asked_for_again(start, caplog, steps, faults):
    folder = run("run", *COMPRESSED, *stepping(*steps), "eval.every=2", base=TINY)
    moved = weights(folder) - start
    assert float(moved.mean()) == pytest.approx(sum(steps), rel=0.02)
    assert rms(moved - sum(steps)) < 0.6 * sum(steps)
    said = [each for each in caplog.messages if AGAIN in each]
    assert len(said) == len(faults)
    assert all(fault in each for fault, each in zip(faults, said, strict=True))


def test_a_part_that_is_not_weighted_is_compressed_too(start):
    words = *stepping(1e-3, 1e-3), f"strategy.server={HERE}.Unweighted"
    folder = run("run", *COMPRESSED, *words, base=TINY)
    assert float((weights(folder) - start).mean()) == pytest.approx(2e-3, rel=0.02)
    assert metrics(folder)[1]["bytes_up"] < 4 * len(start)


def test_a_strategy_that_uploads_changes_as_its_model_is_found_out_once(start, caplog):
    halves = f"strategy.server={HERE}.AddsChanges", f"strategy.client={HERE}.SendsChanges"
    folder = run("run", *COMPRESSED, *halves, "+strategy.steps=[0.001,0.001]", base=TINY)
    assert rms(weights(folder) - start - 2e-3) < 1e-3
    assert caplog.text.count("wrong model") == 1


def test_a_part_of_zeros_is_compressed_once_a_sum_has_shown_that_it_has_signs():
    grid, orders = listening(4)
    halves = f"strategy.server={HERE}.WithExtras", f"strategy.client={HERE}.ExtrasClient"
    run_on(grid, "run", *COMPRESSED, *halves, base=TINY)
    parts = [
        {(g.part, g.base) for order in orders[at].values() for g in order.ring.groups}
        for at in (1, 2)
    ]
    assert parts == [{("model", "model")}, {("model", "model"), ("signed", "model")}]


def test_a_second_wrap_around_is_followed_by_a_ring_that_holds_anything(start, monkeypatch):
    monkeypatch.setattr(compressed_sum, "PEAK", 1e-3)
    grid, orders = listening(4)
    folder = run_on(grid, "run", *COMPRESSED, *stepping(5), "rounds=1", base=TINY)
    assert [order.ring.groups[0].bits for order in orders[1].values()] == [10, 10, MOST_BITS]
    assert rms(weights(folder) - start - 5) < 1e-5


def test_a_sum_is_repeated_only_with_its_survivors_and_they_keep_their_failures():
    def lose(request, reply):
        return None if is_training(request, 1, 2) else reply

    grid, orders = listening(5, lose)
    words = *stepping(1e-3, 0.1), "clients=5", "deadline=600"
    folder = run_on(grid, "run", *COMPRESSED, *words, base=TINY)
    first, second = (order.ask.setup for order in orders[2].values())
    assert (first.cohort, second.cohort, second.least) == ((0, 1, 2, 3, 4), (0, 2, 3, 4), 4)
    assert metrics(folder)[1]["failures"] == {"1": protocol.TOO_LATE}


def test_a_wrapped_sum_whose_survivor_is_gone_is_neither_used_nor_opened_again(start, caplog):
    confirmed = []

    def lose(request, reply):
        if step_of(request) == ("confirmation", "train", 2):
            confirmed.append(client_of(request))
        return None if confirmed and is_training(request, 1, 2) else reply

    words = *stepping(1e-3, 0.1, 0.1), "rounds=3", "deadline=600"
    folder = run_on(TappedGrid(4, lose), "run", *COMPRESSED, *words, base=TINY)
    assert sorted(confirmed) == [0, 1, 2, 3]
    assert [each["failed"] for each in metrics(folder)] == [0, 4, 0]
    assert float((weights(folder) - start).mean()) == pytest.approx(0.101, rel=0.02)
    assert caplog.text.count(WRAPPED) == 1  # round 3 has learnt from it


def test_a_spoilt_upload_stops_the_run_and_reaches_no_model():
    def spoil(request, reply):
        if is_training(request, 1):
            packed = reply.content[MASKED][PACKED].numpy().copy()
            packed[-1] ^= 1
            reply.content[MASKED][PACKED] = Array(packed)
        return reply

    with pytest.raises(RunError, match="does not match its checksum"):
        run_on(TappedGrid(4, spoil), "run", *COMPRESSED, base=TINY)
    assert not RunFolder("run").checkpoint.exists()


def test_a_client_that_is_given_a_step_of_its_own_is_in_no_sum(monkeypatch):
    attach = MaskOrder.attach

    def single_out(order, request):
        if order.ring and client_of(request) == 1:
            finer = tuple(g.model_copy(update={"step": g.step / 99}) for g in order.ring.groups)
            order = order.model_copy(update={"ring": Ring(seed=order.ring.seed, groups=finer)})
        attach(order, request)

    monkeypatch.setattr(MaskOrder, "attach", single_out)
    with pytest.raises(RunError, match="masked its upload for another model, settings"):
        run_on(TappedGrid(4), "run", *COMPRESSED, *stepping(1e-3), "rounds=1", base=TINY)


def test_a_client_does_not_round_its_share_of_the_noise(monkeypatch):
    monkeypatch.setattr(
        compressed_sum.CompressedSum, "next_ring", lambda _: Ring(seed=0, groups=())
    )
    words = "strategy=closed_form", "model.tune=head", "privacy.epsilon=4"
    with pytest.raises(RunError, match="only its share of the noise"):
        run_on(TappedGrid(4), "run", *COMPRESSED, *words, base=TINY)


def test_statistics_and_closed_form_stay_exact():
    words = (
        "model=tests.federation.test_compressed_masks.batch_normed",
        "rounds=1",
        "train.lr=1e-30",
    )
    masked, plain = run("masked", *words, *COMPRESSED, base=TINY), run("plain", *words, base=TINY)
    ours, theirs = (load_file(each / "models/global.safetensors") for each in (masked, plain))
    buffers = [name for name in theirs if "running" in name or "tracked" in name]
    assert len(buffers) == 3
    assert all(torch.equal(ours[name], theirs[name]) for name in buffers)
    grid, orders = listening(4)
    run_on(grid, "head", *COMPRESSED, "strategy=closed_form", "model.tune=head", base=TINY)
    assert {order.ring for order in orders[1].values()} == {None}


def batch_normed(num_classes):
    nn = torch.nn
    return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.LazyLinear(num_classes))


def test_a_resume_keeps_the_steps():
    def die(request, reply):
        if step_of(request) == ("confirmation", "scores", 3):
            raise KeyboardInterrupt
        return reply

    words = *COMPRESSED, "clients=5", "faults.dropout=0.2", "rounds=4"
    with pytest.raises(KeyboardInterrupt):
        run_on(TappedGrid(5, die), "run", *words, base=TINY)
    serve(TappedGrid(5), RunFolder("run"))
    unbroken = run("unbroken", *words, base=TINY)
    assert saved_bits("run") == saved_bits(unbroken)
    assert [each["bytes_up"] for each in outcome("run")[1]] == [
        each["bytes_up"] for each in outcome(unbroken)[1]
    ]


@pytest.mark.exhaustive
def test_devices_repeat_a_sum_and_resume_to_the_bits_of_a_simulation(tmp_path, caplog):
    sites, words = (
        write_sites(tmp_path / "sites"),
        (*SHORT, *COMPRESSED, "train.max_grad_norm=1e-4"),
    )
    fleet = Fleet(sites, kill_server_at(("confirmation", "train", 2), client=1))
    with pytest.raises(KeyboardInterrupt):
        deploy(fleet, *words)
    fleet.before = lambda *_: False
    serve(fleet, RunFolder("run"))
    assert TOO_SMALL in caplog.text
    assert all(lists == {(0, 1, 2)} for lists in confirmed_lists(fleet).values())
    simulated = run("simulated", *words, "rounds=3", base=in_simulation(sites))
    assert saved_bits("run")["global.safetensors"] == saved_bits(simulated)["global.safetensors"]
    assert "model/head.weight" in Path("device0/sent.jsonl").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("secure", ["true", "false"])
def test_compression_spends_none_of_a_records_budget(secure):
    words = "privacy.epsilon=4", "train.steps=2", "clients=3", f"secure={secure}"
    ours, plain = run("a", *words, "transfer=compressed", base=TINY), run("b", *words, base=TINY)
    assert summary(ours)["privacy"] == summary(plain)["privacy"]
    assert metrics(ours)[1]["bytes_up"] < metrics(plain)[1]["bytes_up"] / 3


def test_a_clients_change_is_clipped_after_it_is_decoded(start):
    noise = "privacy.noise_multiplier=1e-6", "privacy.clip=0.5", "transfer=compressed"
    folder = run("run", *noise, *stepping(1.0), "rounds=1", base=TINY)
    assert 0.2 < float((weights(folder) - start).norm()) <= 0.5 + 1e-3


def test_a_codec_of_ones_own_is_refused_under_masks(tmp_path):
    codec = "transfer=fedweave.federation.codecs.rounding.RandomRounding"
    advice = "Use transfer=compressed, or secure=false"
    with pytest.raises(UsageError, match=f"asked for by secure=true. {advice}"):
        run_on(TappedGrid(4), "run", codec, "secure=true", base=TINY)
    with pytest.raises(UsageError, match=f"the default on devices. {advice}"):
        deploy(Fleet(write_sites(tmp_path / "sites")), *SHORT, codec)
    assert not Path("run").exists()
