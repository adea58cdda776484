import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from fedweave import load_model
from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.errors import UsageError
from tests.support.plugins import CountsSteps
from tests.support.runs import SMALL, metrics, mostly_exhaustive, outcome, refusal, run, summary
from tests.support.table_sites import clinics, fleet_of, on_devices

BASE = [each for each in SMALL if not each.startswith("train.epochs")]
COUNTING = "strategy=fedavg", "strategy.client=tests.support.plugins.CountsSteps", "rounds=2"
NEEDIEST = "tests.support.plugins.Neediest"
NETWORKS = "client_models=[lenet5,{name:tests.support.plugins.narrow,args:{features:84}}]"


def steps_in(server_round):
    return [CountsSteps.steps[server_round, client] for client in range(4)]


def test_clients_take_their_own_steps():
    run("run", *COUNTING, "train.client_steps=[1,7,3]", "train.schedule=cosine", base=BASE)
    assert steps_in(1) == steps_in(2) == [1, 7, 3, 1]


def test_clients_take_their_own_epochs():
    folder = run("run", *COUNTING, "train.client_epochs=[1,3]", "train.drop_last=false", base=BASE)
    sizes = summary(folder)["client_images"]["train"]
    assert steps_in(2) == [e * math.ceil(n / 16) for e, n in zip([1, 3, 1, 3], sizes, strict=True)]


@pytest.mark.usefixtures("_no_waiting")
def test_devices_take_their_own_steps_and_can_be_chosen():
    words = "strategy=fedavg", "rounds=1", "secure=false", "selector.name=" + NEEDIEST
    fleet = fleet_of(clinics("cost"), "cost")
    mixed, few, many = (
        metrics(on_devices(fleet, *words, word, out=f"run{at}"))[0]["client_train_loss"]
        for at, word in enumerate(["train.client_steps=[1,9]", "train.steps=1", "train.steps=9"])
    )
    assert mixed[:2] == [few[0], many[1]] != [many[0], few[1]]


def test_the_clock_waits_for_the_client_with_the_most_steps():
    def seconds(out, word):
        folder = run(out, "strategy=fedavg", "rounds=1", "train.batch_size=1", word, base=BASE)
        return summary(folder)["simulated_seconds"]

    mixed = seconds("mixed", "train.client_steps=[1,9]")
    assert seconds("short", "train.steps=1") < mixed == seconds("long", "train.steps=9")


def test_scaffold_divides_by_each_clients_own_steps():
    def controls(out, word):
        folder = run(out, "strategy=scaffold", "rounds=1", word, base=BASE)
        files = sorted(folder.rglob("1.safetensors"), key=lambda file: file.parent.name)
        return [load_file(file) for file in files if file.parent.parent.name == "clients"]

    mixed = controls("mixed", "train.client_steps=[2,5]")
    alike = controls("two", "train.steps=2"), controls("five", "train.steps=5")
    assert len(mixed) == 4
    for client, own in enumerate(mixed):
        assert all(own[name].equal(alike[client % 2][client][name]) for name in own)


@pytest.mark.slow
def test_the_account_charges_each_client_its_own_steps():
    def epsilon(out, *words):
        private = "strategy=fedavg", "rounds=1", "privacy.unit=record", "model=linear"
        return summary(run(out, *private, *words, base=BASE))["privacy"]["epsilon"]

    noise, mixed = "privacy.noise_multiplier=2", "train.client_epochs=[1,4]"
    most = epsilon("most", noise, "train.epochs=4")
    assert epsilon("least", noise, "train.epochs=1") < epsilon("mixed", noise, mixed) == most
    assert 2.9 < epsilon("budget", "privacy.epsilon=3", mixed) <= 3
    spent = json.loads(Path("mixed/checkpoint/privacy.json").read_text())["account"]["spent"]
    assert sorted(spent) == [[2, 1 / 20, 20, [1, 0, 1, 0]], [2, 4 / 20, 20, [0, 1, 0, 1]]]


@pytest.mark.parametrize("strategy", ["fedproto", "fedgh", "local"])
@pytest.mark.parametrize("transfer", mostly_exhaustive(["float32", "float16"], "float32"))
def test_clients_with_other_networks_resume_to_the_same_bits(strategy, transfer):
    words = f"strategy={strategy}", NETWORKS, f"transfer={transfer}"
    whole, broken = run("whole", *words), run("broken", *words, "rounds=2")
    assert main(["resume", "broken", "rounds=3"]) == 0
    assert outcome(broken) == outcome(whole)
    files = [whole / "models" / f"client-{client}.safetensors" for client in range(4)]
    assert ["conv1.weight" in load_file(file) for file in files] == [True, False, True, False]


@pytest.mark.slow
def test_each_clients_own_network_predicts_and_is_exported():
    import onnxruntime

    folder = run("run", "strategy=fedgh", NETWORKS, "rounds=1")
    trust = "tests.support.plugins.narrow"
    image = np.random.default_rng(0).integers(256, size=(1, 24, 24, 1), dtype=np.uint8)
    wanted = load_model(folder, client=1, trust=trust).probabilities(image)
    assert main(["export", "run", "--out", "one.onnx", "--client", "1", "--trust", trust]) == 0
    session = onnxruntime.InferenceSession("one.onnx")
    found = session.run(None, {session.get_inputs()[0].name: image})[0]
    assert found == pytest.approx(np.asarray(wanted), abs=1e-4)
    assert main(["evaluate", "run", "out=scored", "--trust", trust]) == 0
    with Path("scored/predictions.csv").open() as file:
        right = [row["label"] == row["predicted"] for row in csv.DictReader(file)]
    assert np.mean(right) == pytest.approx(summary(folder)["accuracy"])


def test_a_client_trains_and_is_timed_as_in_a_run_of_its_network():
    words = "strategy=local", "rounds=1", "train.steps=3", "train.batch_size=1"
    mixed = metrics(run("mixed", *words, "client_models=[linear,lenet5]", "train.native=false"))[0]
    small, large = (
        metrics(run(name, *words, f"model={name}", "train.native=false"))[0]
        for name in ("linear", "lenet5")
    )
    assert mixed["client_accuracy"][::2] == small["client_accuracy"][::2]
    assert mixed["client_accuracy"][1::2] == large["client_accuracy"][1::2]
    assert small["simulated_seconds"] < mixed["simulated_seconds"] == large["simulated_seconds"]


def test_devices_have_one_network():
    with pytest.raises(UsageError, match="cannot go with real devices"):
        compose_settings(["dataset=devices", "strategy=local", "client_models=[lenet5,cnn4]"])


def test_a_run_of_several_networks_is_no_start_for_another(capsys):
    run("first", "strategy=local", "client_models=[lenet5,linear]", "rounds=1")
    assert "have different networks" in refusal(capsys, "run", *SMALL, "init=first", "out=run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("client_models=[lenet5,cnn4] strategy=fedavg", "the same network at every client"),
        ("client_models=[lenet5,cnn4]", "lenet5 has 84, cnn4 has 512"),
        ("client_models=[lenet5,cnn4] model=cnn4", "model has no effect"),
        ("client_models=[lenet5,cnn4] model.tune=head", "cannot go with model.tune=head"),
        (
            "client_models=[cnn4,resnet18] strategy=fedgh transfer=compressed",
            "Use transfer=float16",
        ),
        ("client_models=[lenet5,lenet6]", "lenet6"),
        ("client_models=cnn4", "should list networks"),
        ("client_models=[{norm:group}]", "should list networks"),
        ("train.client_steps=[1,2,3,4,5]", "lists 5, and there are 4 clients"),
        ("train.client_steps=[]", "train.client_steps"),
        ("train.client_epochs=[1,0]", "train.client_epochs=0"),
        ("train.client_epochs=[1,2] train.epochs=3", "train.epochs has no effect"),
        ("train.client_epochs=[1,2] train.client_steps=[3]", "has no effect"),
    ],
)
def test_a_mistake_is_refused(capsys, words, message):
    assert message in refusal(capsys, "run", *BASE, "strategy=fedproto", *words.split(), "out=run")
