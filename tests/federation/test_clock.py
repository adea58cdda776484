"""Simulated time follows from work and bytes, and every byte is counted."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.errors import RunError, UsageError
from fedweave.federation.clock.clock import Clock
from fedweave.federation.clock.fleet import make_fleet
from fedweave.federation.clock.profile import Profile
from fedweave.federation.requests import Train, read_client_request
from fedweave.federation.traffic import Traffic
from fedweave.server_app.plan import create_run
from fedweave.training.flops import count_flops
from fedweave.training.work import Flops
from tests.support.federation import TappedGrid, is_training, run_on
from tests.support.networks import build
from tests.support.runs import metrics, mostly_exhaustive, outcome, refusal, run, summary

FEDAVG = ("strategy=fedavg", "rounds=2")
STEPS = ("train.steps=3", "train.batch_size=4", "train.drop_last=true")


def fleet(text):
    Path("fleet.csv").write_text(text)
    return "fleet=fleet.csv"


def times(folder):
    return [record["simulated_seconds"] for record in metrics(folder)]


class Attending(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.attention = nn.MultiheadAttention(32, 4, batch_first=True)
        self.head = nn.Linear(32, num_classes)

    def forward(self, images):
        rows = images.flatten(1, 2)
        rows, _ = self.attention(rows, rows, rows)
        heads = rows[:, None]
        return self.head(nn.functional.scaled_dot_product_attention(*[heads] * 3).mean((1, 2)))


def test_operations_are_those_of_the_layers():
    convolutions = 6 * 28 * 28 * 3 * 25 + 16 * 10 * 10 * 6 * 25
    assert count_flops(build("lenet5")) == (2 * (convolutions + 400 * 120 + 120 * 84), 2 * 84 * 10)
    projections, attention = 4 * 96 * 32 * 32, 2 * 96 * 96 * 32
    assert count_flops(build(f"{__name__}.Attending")).body == 2 * (projections + 2 * attention)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["squeezenet", "resnet18"])
def test_operations_are_those_that_torch_counts(name):
    model = build(name)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.network.eval()(torch.zeros(1, 3, 32, 32))
    assert sum(count_flops(model)) == counter.get_total_flops()


def test_a_round_takes_as_long_as_its_slowest_client_computes_and_sends():
    table = fleet("speed,uplink,downlink\n1,100,100\n0.1,0.5,2")
    folder = run("run", *FEDAVG, *STEPS, table, "dataset.size=32", "dataset.channels=3")
    weights, forward = 62_006, 1_303_440  # of LeNet-5
    computing = (3 * 0.01 + 3 * 4 * 3 * forward / 1e10) / 0.1
    sending = (4 * weights + 500) * 8 / 0.5e6 + (4 * weights + 1100) * 8 / 2e6
    one = 0.1 + computing + sending
    assert times(folder) == pytest.approx([one, 2 * one], rel=1e-3)
    assert summary(folder)["simulated_seconds"] == times(folder)[-1]


@pytest.mark.parametrize(
    ("words", "steps", "passes"),
    [
        ("strategy=ditto", 2, 2),
        ("strategy=pfedme strategy.inner_steps=4", 1, 4),
        ("strategy=moon", 1, 5 / 3),
        ("train.batch_size=8", 1, 2),
    ],
)
def test_every_pass_of_a_strategy_takes_time(words, steps, passes):
    table = fleet("speed,uplink,downlink\n1,1e9,1e9")
    folder = run(
        "run", *FEDAVG, *STEPS, table, "dataset.size=32", "dataset.channels=3", *words.split()
    )
    expected = 0.1 + steps * 0.03 + passes * 3 * 4 * 3 * 1_303_440 / 1e10
    assert np.diff(times(folder)) == pytest.approx([expected], rel=1e-4)


def test_uniform_is_the_clock_of_a_run_without_a_fleet_and_masks_take_further_trips(capsys):
    plain = run("plain", *FEDAVG)
    assert "simulated" not in capsys.readouterr().out
    assert outcome(run("uniform", *FEDAVG, "fleet=uniform")) == outcome(plain)
    assert f"took {times(plain)[-1]:.3g} s of simulated time" in capsys.readouterr().out
    assert times(run("masked", *FEDAVG, "secure=true"))[0] > times(plain)[0] + 3 * 0.1


@pytest.mark.parametrize(
    "words",
    mostly_exhaustive(
        ["strategy=ditto transfer=compressed", "strategy=fedper secure=true clients=6"],
        "strategy=ditto transfer=compressed",
    ),
)
def test_neither_scoring_nor_paths_nor_a_resume_change_the_costs(words):
    def stop(request, reply):
        if is_training(request, server_round=3):
            raise KeyboardInterrupt
        return reply

    words = (*words.split(), "fleet=phones", "rounds=4")
    unbroken = run("unbroken", *words)
    with pytest.raises(KeyboardInterrupt):
        run_on(TappedGrid(6 if "clients=6" in words else 4, stop), "a much longer path", *words)
    assert main(["resume", "a much longer path", "engine.workers=0"]) == 0
    assert outcome("a much longer path") == outcome(unbroken)
    assert summary("a much longer path")["wire_down"] == summary(unbroken)["wire_down"]
    assert times(run("seldom", *words, "eval.every=3")) == times(unbroken)


@pytest.mark.parametrize("secure", ["false", "true"])
def test_a_late_client_is_left_out_and_keeps_its_state_and_the_round_takes_the_deadline(secure):
    versions = []

    def note(request, reply):
        if is_training(request, client=3):
            versions.append(Train.read(request).state.current)
        return reply

    words = fleet("speed\n1\n1\n1\n0.001"), "deadline=5", "strategy=fedper", f"secure={secure}"
    folder = run_on(TappedGrid(4, note), "run", *words)
    assert [each["failures"] for each in metrics(folder)] == [{"3": "no reply by the deadline"}] * 3
    assert versions == [0, 0, 0]
    trips = 4 if secure == "true" else 0  # for keys, shares, confirmations and releases
    assert times(folder)[0] == pytest.approx(5 + 0.1 * trips, abs=0.02)


def test_a_round_in_which_all_are_late_is_tried_with_others_and_stops_without_any(caplog):
    words = *FEDAVG, fleet("speed\n0.001\n1\n0.001\n1"), "participation=0.25", "rounds=6"
    folder = run("run", *words, "deadline=5")
    assert all(record["failed"] == 0 for record in metrics(folder))
    assert times(folder)[-1] // 5 == caplog.text.count("They are asked again") > 0
    with pytest.raises(RunError, match="no reply by the deadline"):
        run_on(TappedGrid(4), "never", *words, "deadline=0.01")
    assert "No client met deadline=0.01" in caplog.text


def test_absent_clients_are_not_drawn_and_others_stand_in_and_all_are_scored():
    trained = []

    def note(request, reply):
        trained.extend(client for client in range(4) if is_training(request, client))
        return reply

    words = *FEDAVG, fleet("availability\n1\n0"), "participation=0.5", "rounds=4"
    folder = run_on(TappedGrid(4, note), "run", *words)
    assert sorted(trained) == [0] * 4 + [2] * 4
    for record in metrics(folder):
        assert (record["absent"], record["failed"]) == (2, 0)
        assert None not in record["client_accuracy"]


@pytest.mark.parametrize(("secure", "least"), [("false", 1), ("true", 3)])
def test_a_round_waits_for_the_clients_that_it_cannot_do_without(secure, least):
    folder = run("run", *FEDAVG, fleet("availability\n0.01"), f"secure={secure}", "quorum=1")
    assert all(each["sampled"] >= least and not each["failed"] for each in metrics(folder))
    assert times(folder)[-1] > 60


def test_a_strategy_that_asks_everyone_waits_for_the_absent_and_a_centralized_one_has_no_fleet():
    table = fleet("speed,availability\n0.1,0.001\n1,1")
    (record,) = metrics(run("run", "strategy=closed_form", "model.tune=head", table))
    assert (record["sampled"], record["failed"]) == (4, 0)
    assert record["simulated_seconds"] > 60
    words = "strategy=centralized", "rounds=1"
    assert outcome(run("central", *words, table, "deadline=0.01")) == outcome(run("plain", *words))


def test_clients_are_there_as_often_as_their_availability_says():
    clock = Clock([Profile(), Profile(availability=0.3)], [Flops(0, 0)] * 2, seed=0, deadline=None)
    assert 250 < sum(1 in clock.present(at, [0, 1]) for at in range(1000)) < 350


def test_phones_have_the_measured_spread_and_follow_the_seed():
    def drawn(*words):
        return np.array(make_fleet(compose_settings(["fleet=phones", *words])))[:, :3]

    phones = drawn("clients=5000")
    assert np.log(phones).std(axis=0) == pytest.approx([1.36, 0.68, 0.47], rel=0.04)
    assert np.median(phones, axis=0) == pytest.approx([1, 3.3 * 8, 4.3 * 8], rel=0.07)
    assert (drawn() == phones[:10]).all()
    assert (drawn("seed=1") != phones[:10]).all()


def test_a_run_resumes_without_its_fleet_file_and_not_with_another(capsys):
    table = fleet("speed\n0.5\n2")
    unbroken = run("unbroken", *FEDAVG, table)
    run("run", *FEDAVG, table, "rounds=1")
    fleet("speed\n9")
    assert "the file fleet is not what" in refusal(capsys, "resume", "run", "rounds=2")
    Path("fleet.csv").unlink()
    assert main(["resume", "run", "rounds=2"]) == 0
    assert outcome("run") == outcome(unbroken)
    stored = Path("run/fleet.json")
    assert [each["speed"] for each in json.loads(stored.read_text())["clients"]] == [0.5, 2] * 2
    stored.write_text(stored.read_text().replace("0.5", "0.6"))
    assert "fleet.json is missing or damaged" in refusal(capsys, "resume", "run", "rounds=3")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fleet=fleet.csv strategy=closed_form model.tune=head", "a round needs 10"),
        ("fleet=phone", "Did you mean phones?"),
        ("fleet=fleet.csv secure=true strategy=fedavg clients=4", "gives 2 of the clients"),
    ],
)
def test_a_fleet_that_cannot_work_is_refused_before_anything_is_written(words, cause, capsys):
    fleet("availability\n1\n0")
    assert cause in refusal(capsys, "run", *words.split(), "out=run")
    assert not Path("run").exists()


def test_real_devices_take_no_fleet():
    with pytest.raises(UsageError, match="fleet is for simulations"):
        create_run(compose_settings(["dataset=devices", "fleet=phones", "out=run"]))


@pytest.mark.parametrize("secure", ["false", "true"])
def test_the_count_is_near_the_size_of_all_messages_as_flower_encodes_them(secure):
    found = {"wire_down": 0, "wire_up": 0}

    def weigh(request, reply):
        found["wire_down"] -= len(json.dumps(read_client_request(request).run.simulation))
        for key, message in zip(found, (request, reply), strict=True):
            for record in message.content.values():  # a nested part may recur in another record
                found[key] += sum(len(o.deflate()) for o in get_all_nested_objects(record).values())
        return reply

    folder = run_on(TappedGrid(4, weigh), "run", "strategy=fedper", f"secure={secure}")
    for key, size in found.items():
        assert summary(folder)[key] == pytest.approx(size, rel=0.03)
        assert sum(record[key] for record in metrics(folder)) < summary(folder)[key]  # the saving


def test_pretrained_weights_are_downloaded_once_before_a_client_trains():
    start = run("first", *FEDAVG, "rounds=1") / "models/global.safetensors"
    size = metrics("first")[0]["bytes_down"] / 4
    folder = run("run", *FEDAVG, *STEPS, f"model.pretrained={start}", fleet("downlink\n1"))
    first, second = metrics(folder)
    assert first["wire_down"] - second["wire_down"] == 4 * (size + 1100)
    assert 2 * times(folder)[0] - times(folder)[1] == pytest.approx(size * 8 / 1e6)


def test_bytes_that_travel_early_count_in_their_own_round():
    traffic = Traffic()
    traffic.add(up=10, down=100)
    traffic.postpone(2, up=3, down=30)
    assert traffic.take(1) == {"wire_up": 7, "wire_down": 70}
    assert traffic.take(2) == {"wire_up": 3, "wire_down": 30}
    assert traffic.untaken() == {"wire_up": 0, "wire_down": 0}
