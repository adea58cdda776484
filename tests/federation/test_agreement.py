"""Tables and signals on devices, and the agreement on their encoding in whole runs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from fedweave.datasets.encoding import numbers
from fedweave.datasets.encoding.questions import Magnitudes, Schema
from fedweave.datasets.history import Listed
from fedweave.datasets.loading import load_dataset
from fedweave.datasets.partitions.partitioners import newcomers_of
from fedweave.errors import RunError, UsageError
from fedweave.federation.accounting import epsilon_of
from fedweave.federation.device_account import DeviceAccount
from fedweave.federation.requests import Agree
from fedweave.models.saved import ModelMetadata
from fedweave.server_app.app import serve
from fedweave.server_app.ledger import Ledger
from fedweave.store.device_folder import DeviceConfig, DeviceFolder
from fedweave.store.run_folder import RunFolder
from fedweave.store.splits import StoredSplit, Use
from fedweave.training.mechanisms import Release
from tests.support.fleet import Fleet, requests_in
from tests.support.runs import metrics, mostly_exhaustive, refusal, run, saved_bits, summary
from tests.support.table_sites import (
    RARE,
    clinics,
    encoding_of,
    fleet_of,
    on_devices,
    simulated,
    write_table,
)

pytestmark = pytest.mark.slow

TASKS = {"ill": "classes", "cost": "regression", "[old,hurts]": "labels"}
SPLITS = {"split": ["train"] * 40 + ["validation"] * 10 + ["test"] * 10}
PLAIN, SHORT = "secure=false", "rounds=1"


def questions(fleet, client=0):
    asked = (requests_in(message) for to, message in fleet.asked if to == client)
    return [each.question for requests in asked for each in requests if isinstance(each, Agree)]


def sent_by(client):
    lines = Path(f"device{client}/sent.jsonl").read_text().splitlines()
    return [each for each in map(json.loads, lines) if each.get("request") == Agree.kind]


@pytest.mark.parametrize("label", mostly_exhaustive(TASKS, "cost"))
def test_masked_devices_get_the_encoding_and_the_model_of_a_simulation(label):
    tables = [each | SPLITS for each in clinics(*label.strip("[]").split(","))]
    fleet, replies = fleet_of(tables, label), []
    fleet.after = lambda client, message, reply: replies.append(repr(reply))
    devices, alike = on_devices(fleet), run("alike", base=simulated(label))
    assert summary(devices)["task"] == TASKS[label]
    assert (encoding := encoding_of(devices)) == encoding_of(alike)
    assert encoding.features[1].categories == ("kind 0", "kind 1", "kind 2", "none")
    assert (
        ModelMetadata.of(next(Path("device1").rglob("client-1.safetensors"))).encoding == encoding
    )
    assert [each["train_loss"] for each in metrics(devices)] == [
        each["train_loss"] for each in metrics(alike)
    ]
    assert [each["masked"] for each in sent_by(0)] == [True, True]
    assert not any(name in "".join(replies) for name in (RARE, "kind 1"))


def test_only_training_rows_of_members_decide_the_encoding():
    fleet_of(tables := [each | SPLITS for each in clinics("ill")], "ill")
    first = run("first", SHORT, "partition.newcomers=0.3", base=simulated("ill"))
    trained = {0, 1, 2} - newcomers_of(RunFolder(first).read_settings())
    ages = [age for site in trained for age in tables[site]["age"][:40]]
    scale = encoding_of(first).features[0].scale
    assert len(trained) == 2
    assert (scale.centre, scale.deviation) == pytest.approx((np.mean(ages), np.std(ages)))


def test_signals_on_devices_are_scaled_by_channel():
    random, windows = np.random.default_rng(0), []
    for site in range(2):
        Path(f"sites/site{site}").mkdir(parents=True)
        windows.append(random.normal([[0], [500]], [[0.01], [20]], (30, 2, 32)))
        test = {"x_test": windows[-1][:4] * 99, "y_test": [0, 1] * 2}
        np.savez(f"sites/site{site}/w.npz", x_train=windows[-1], y_train=[0, 1] * 15, **test)
    fleet = Fleet(Path("sites"))
    for config in fleet.configs:
        config |= {"dataset.name": "npz", "dataset.path": "data/w.npz", "dataset.kind": "signal"}
    folder = on_devices(
        fleet, SHORT, "validation=0", "dataset.classes=[0,1]", "transfer=compressed"
    )
    assert RunFolder(folder).read_settings().model.name == "cnn1d"
    deviations = [each.deviation for each in encoding_of(folder).channels]
    assert deviations == pytest.approx(np.concatenate(windows).std(axis=(0, 2)))


def test_a_site_whose_targets_look_like_classes_follows_the_others():
    tables = clinics("cost")
    tables[0]["cost"] = [10**6, 10**6 + 1] * 30
    folder = on_devices(fleet_of(tables, "cost"), PLAIN, SHORT)
    assert (summary(folder)["task"], metrics(folder)[0]["sampled"]) == ("regression", 3)


@pytest.mark.parametrize(
    ("label", "column", "values", "message"),
    [
        ("ill", "age", ["young", "old"], "'age' differently: number on device 0, 2; category on"),
        ("ill", "ill", [0, 1], "write yes and no differently"),
        ("cost", "cost", ["cheap", "dear"], "targets of device 1 cannot be read for task=regr"),
    ],
)
def test_devices_that_disagree_are_refused_without_their_cells(label, column, values, message):
    tables = clinics(label)
    tables[1][column] = values * 30
    with pytest.raises(RunError, match=message):
        on_devices(fleet_of(tables, label))
    told = "".join(file.read_text() for file in Path("run").glob("*.*"))
    assert summary("run")["status"] == "failed"
    assert "young" not in told
    assert "cheap" not in told


def test_by_default_a_device_names_no_numeric_targets_as_classes():
    tables = clinics("cost")
    for table in tables:
        table["cost"] = [1000.25 + 3.5 * (row % 15) for row in range(60)]
    with pytest.raises(RunError, match="No device names its classes"):
        on_devices(fleet_of(tables, "cost"), "task=classes")
    assert "1000.25" not in Path("device0/sent.jsonl").read_text()


def test_a_server_cannot_have_a_sites_numeric_targets_named_as_classes():
    fleet = fleet_of(clinics("cost"), "cost")
    for config in fleet.configs:
        config["dataset.task"] = "regression"
    with pytest.raises(RunError, match="cannot be read for task=classes"):
        on_devices(fleet, "task=classes")
    assert "1000" not in str(
        json.loads(Path("device0/sent.jsonl").read_text().splitlines()[-1])["texts"]
    )


@pytest.mark.parametrize(
    "schema",
    [Schema(targets=40), Schema(channels=3), Schema(kinds={"pain": "number"})],
    ids=["each row's class", "columns as channels", "categories as numbers"],
)
def test_a_device_answers_no_question_that_misdescribes_its_data(schema, monkeypatch):
    monkeypatch.setattr(
        "fedweave.server_app.agreeing.Agree", lambda **keys: Agree(**keys | {"of": schema})
    )
    fleet = fleet_of([each | SPLITS for each in clinics("ill")], "ill")
    with pytest.raises(RunError, match="columns, channels or targets that it does not have"):
        on_devices(fleet, PLAIN)
    assert not sent_by(0)


def test_a_column_that_a_site_leaves_out_is_not_read_for_the_run():
    fleet = fleet_of(clinics("ill"), "ill")
    fleet.configs[2]["dataset.ignore"] = '["pain"]'
    pain = encoding_of(on_devices(fleet, PLAIN, SHORT)).features[1]
    assert (pain.categories, pain.flags_missing) == (("kind 0", "kind 1", "none"), True)


def test_a_late_device_and_a_later_run_get_the_stored_encoding():
    def join_late(fleet, client, message):
        if any(each.kind == "train" for each in requests_in(message)):
            fleet.online.add(2)

    fleet = fleet_of(clinics("cost"), "cost", join_late)
    fleet.online.remove(2)
    first = on_devices(fleet, PLAIN, "clients=3", "rounds=3", "deadline=0.2")
    assert metrics(first)[-1]["sampled"] == 3
    assert (encoding := encoding_of(first)).features[1].categories == ("kind 0", "kind 1", "none")
    fleet.asked.clear()
    assert encoding_of(on_devices(fleet, PLAIN, SHORT, "init=run", out="later")) == encoding
    assert not questions(fleet)


@pytest.mark.exhaustive
def test_a_kill_between_the_questions_changes_no_bit():
    def kill(fleet, client, message):
        if client == 1 and any(getattr(each, "step", 0) for each in requests_in(message)):
            fleet.before = lambda *_: False
            raise KeyboardInterrupt

    fleet = fleet_of(clinics("ill"), "ill")
    whole = on_devices(fleet, SHORT, out="whole")
    fleet.before = kill
    with pytest.raises(KeyboardInterrupt):
        on_devices(fleet, SHORT)
    serve(fleet, RunFolder("run"))
    assert saved_bits("run") == saved_bits(whole)


def test_a_subject_keeps_its_split_on_a_device_that_gains_rows():
    def uses():
        own = DeviceConfig.parse(fleet.configs[0]).data(
            folder, RunFolder("run").read_settings().dataset
        )
        listed = Listed(load_dataset(own))
        return listed.uses(StoredSplit.load(next(folder.runs.glob("2*"))))

    whole = clinics("ill", rows=90)[0] | {"patient": [f"p{at % 30}" for at in range(90)]}
    fleet = fleet_of([{name: each[:60] for name, each in whole.items()}, clinics("ill")[1]], "ill")
    folder = DeviceFolder(Path("device0").absolute())
    encoding, before = encoding_of(on_devices(fleet, PLAIN, SHORT)), uses()
    write_table("device0/data/rows.csv", whole)
    run_folder = RunFolder("run")
    run_folder.write_settings(run_folder.read_settings().model_copy(update={"rounds": 2}))
    serve(fleet, run_folder)
    assert set(before.tolist()) == {Use.TRAINED, Use.VALIDATED, Use.TESTED}
    assert uses().tolist() == before[:30].tolist() * 3
    assert encoding_of("run") == encoding


def fixed_width(num_classes):
    return torch.nn.Sequential(torch.nn.Linear(7, 4), torch.nn.Linear(4, num_classes))


def test_an_own_network_is_built_only_for_the_agreed_width():
    fleet, path = fleet_of(clinics("ill"), "ill"), f"{__name__}.fixed_width"
    for config in fleet.configs:
        config["allow"] = path
    assert summary(on_devices(fleet, PLAIN, SHORT, f"model={path}"))["status"] == "finished"


def test_init_keeps_the_encoding_and_refuses_other_columns(capsys):
    fleet_of(tables := clinics("cost"), "cost")
    first = run("first", SHORT, base=simulated("cost"))
    tables[0]["age"] = [age + 1000 for age in tables[0]["age"]]
    write_table("pooled/site0.csv", tables[0])
    later = run("later", SHORT, "init=first", base=simulated("cost"))
    assert encoding_of(later) == encoding_of(first)
    write_table("pooled/site0.csv", tables[0] | {"height": [1.5, 1.75] * 30})
    assert "no input for the column height" in refusal(
        capsys, "run", *simulated("cost"), "init=first"
    )


@pytest.fixture
def noise_seen(monkeypatch):
    """The deviation of the summed counts in bins that no value is in, for each noised series."""
    seen, estimate = [], numbers.noisy_scale

    def watch(counts, noise, origin):
        seen.append(counts[np.abs(numbers.MIDDLES) > 2**20].std())
        return estimate(counts, noise, origin)

    monkeypatch.setattr(numbers, "noisy_scale", watch)
    return seen


def test_private_devices_noise_their_answers_and_both_accounts_have_them(noise_seen):
    fleet = fleet_of(clinics("ill"), "ill")
    for config in fleet.configs:
        config["policy.max_epsilon"] = 50
    folder = on_devices(fleet, SHORT, "privacy.epsilon=40", "train.steps=1")
    asked = questions(fleet)
    assert {type(each) for each in asked} == {Magnitudes}
    # Each of three devices hides what one record adds to two columns.
    assert noise_seen[0] == pytest.approx(asked[0].noise * (3 * 2) ** 0.5, rel=0.3)
    assert all(each["noised"] and each["masked"] for each in sent_by(0))
    assert not any(each.categories for each in encoding_of(folder).features)
    releases = [(Release(each.noise), 1) for each in asked]
    whole = epsilon_of([*releases, (Release(metrics(folder)[0]["noise_multiplier"]), 1)], 1e-5)
    assert whole == pytest.approx(40, rel=0.01)
    assert summary(folder)["privacy"]["epsilon"] == pytest.approx(whole)
    assert DeviceAccount(Path("device0/privacy.json")).epsilon == pytest.approx(whole)


@pytest.mark.parametrize(("unit", "adders"), [("record", 3), ("client", 1)])
def test_a_simulation_adds_the_noise_that_it_charges(unit, adders, noise_seen):
    fleet_of(clinics("ill"), "ill")
    keys = ("privacy.epsilon=5000", f"privacy.unit={unit}", "train.steps=1")
    ledger = RunFolder(run("run", SHORT, *keys, base=simulated("ill"))).privacy
    charged = Ledger.read(ledger).encoding[0]
    assert noise_seen[0] == pytest.approx(charged * (adders * 2) ** 0.5, rel=0.3)


def test_noise_that_hides_whole_clients_is_refused_if_they_are_few():
    with pytest.raises(UsageError, match="No numeric column can be scaled"):
        on_devices(fleet_of(clinics("ill"), "ill"), "privacy.epsilon=1", "privacy.unit=client")
    assert summary("run")["status"] == "failed"
