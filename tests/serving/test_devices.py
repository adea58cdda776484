"""Tables and signals on devices: promotion, `deploy check`, `deploy models` and the demo's data."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import root_mean_squared_error

from fedweave import load_model
from fedweave.conf.compose import compose_settings
from fedweave.deployment import demo
from fedweave.deployment.check import DeviceCheck
from fedweave.deployment.kit import Kit, ServerSettings
from fedweave.server_app.app import serve
from fedweave.server_app.plan import create_run, validate_new_run
from fedweave.store.device_folder import DeviceFolder
from tests.serving.clinics import TARGETS, table_for, windows
from tests.support.fleet import Fleet
from tests.support.runs import metrics, mostly_exhaustive, refusal, run
from tests.support.table_sites import clinics, fleet_of, on_devices, write_table

pytestmark = pytest.mark.usefixtures("_no_waiting")

LEARNS = ("strategy=fedavg", "model=linear", "secure=false", "train.epochs=8", "train.lr=0.1")


def with_toml(label):
    for client in range(3):
        keys = f'name = "table"\npath = "data/rows.csv"\nlabel_column = {json.dumps(label)}'
        Path(f"device{client}/device.toml").write_text(
            f"partition-id = {client}\n[dataset]\n{keys}"
        )


def models_of(say, client):
    return json.loads(say("deploy", "models", f"device{client}", "--json"))


@pytest.mark.parametrize("targets", [["cost"], ["old", "hurts"]], ids=["rmse", "auroc"])
@pytest.mark.exhaustive
def test_an_untrained_model_is_held_back_and_one_as_good_is_not(targets, say):
    fleet = fleet_of(clinics(*targets, rows=160), label := f"[{','.join(targets)}]")
    with_toml(label)
    on_devices(fleet, *LEARNS, out="good")
    on_devices(fleet, *LEARNS, "train.lr=1e-7", "rounds=1", out="bad")
    on_devices(fleet, *LEARNS, out="again")
    for client in (0, 1):  # of which the second lacks a column
        good, bad, _ = runs = models_of(say, client)
        assert [each["verdict"] for each in runs] == ["promoted", "worse", "promoted"]
        if targets == ["cost"]:
            assert (good["metric"], good["score"] < 10 < bad["score"]) == ("rmse", True)
        else:
            assert (good["metric"], good["score"] > 0.9 > bad["score"]) == ("auroc", True)
    assert f"{good['metric'].upper()} " in say("deploy", "models", "device1")


def test_each_model_is_judged_on_its_own_scales_and_columns(say):
    fleet = fleet_of(tables := clinics("cost", rows=160), "cost")
    with_toml("cost")
    on_devices(fleet, *LEARNS, out="first")
    say("evaluate", "device1/runs/latest", "out=out")
    lines = pd.read_csv("out/predictions.csv")
    assert len(lines) == 32  # its test rows, and none that it has trained on
    rmse = root_mean_squared_error(lines["actual_cost"], lines["predicted_cost"])
    assert rmse == pytest.approx(metrics("first")[-1]["client_rmse"][1], rel=1e-3)

    # Another site's rows move the agreed scales, and bring a column.
    older = {"age": np.add(tables[2]["age"], 40), "cost": np.add(tables[2]["cost"], 120)}
    write_table("device2/data/rows.csv", tables[2] | older | {"pulse": tables[2]["pressure"]})
    on_devices(fleet, *LEARNS, out="second")
    first, second = models_of(say, 0)
    assert load_model("device0/runs/" + second["run"]).columns.keys() > {"pulse"}
    assert f"and was {first['score']:#.4g} on {first['images']}" in second["reason"]


def test_a_model_for_another_task_is_not_compared(say):
    fleet = fleet_of(clinics("cost", "ill"), "cost")
    with_toml("cost")
    on_devices(fleet, *LEARNS, "rounds=1", out="first")
    for config in fleet.configs:
        config["dataset.label_column"] = "ill"
    on_devices(fleet, *LEARNS, "rounds=1", out="second")
    first, second = models_of(say, 0)
    assert (first["state"], second["verdict"]) == ("in service", "unjudged")
    assert "it is for task=regression on rows" in second["reason"]


def test_a_kit_for_tables_needs_only_the_files(say, capsys):
    words = (
        "deploy",
        "init",
        "kit",
        "--devices",
        "1",
        "--address",
        "127.0.0.1:1",
        "--label-column",
    )
    assert "different ones" in refusal(capsys, *words, "[a,a]")
    say(*words, 'is "ill"')
    say("deploy", "add", "kit")
    Path("kit/devices/1/data").mkdir()
    rows = table_for("classes", 40).drop(columns="clinic").rename(columns={"ill": 'is "ill"'})
    rows.to_csv("kit/devices/1/data/rows.csv", index=False)
    found = DeviceCheck(DeviceFolder(Path("kit/devices/1").absolute())).data()
    assert found.startswith("30 training and 10 test rows of no, yes")
    assert all(name in found for name in ("patient_id", "dates", "pain"))


def table_words(task):
    table_for(task).to_csv("rows.csv", index=False)
    keys = (f"label_column=[{','.join(TARGETS[task])}]", "client_column=clinic", "path=rows.csv")
    return ["dataset=table", *(f"dataset.{each}" for each in keys)]


def signal_words(_):
    x, _ = windows()
    np.savez("moves.npz", x=x, y=x[:, 0].std(axis=1))
    return ["dataset=npz", "dataset.path=moves.npz", "partition=iid", "clients=3"]


def image_words(_):
    random, names = np.random.default_rng(0), [f"{n}.png" for n in range(60)]
    for name in names:
        Image.fromarray(random.integers(256, size=(32, 32), dtype=np.uint8)).save(name)
    findings = random.choice(["Nodule", "Mass|Nodule", "Mass", "No Finding"], 60)
    pd.DataFrame({"image": names, "label": findings}).to_csv("list.csv", index=False)
    return [
        "dataset=folder",
        "dataset.path=list.csv",
        "partition=iid",
        "clients=3",
        "train.augment=false",
    ]


CASES = {**dict.fromkeys(TARGETS, table_words), "signals": signal_words, "images": image_words}


@pytest.mark.parametrize("case", mostly_exhaustive(CASES, "regression"))
@pytest.mark.exhaustive
def test_the_demos_devices_reach_the_scores_of_the_simulation(case):
    words = [*CASES[case](case), "rounds=2", "device=cpu", "train.epochs=1", "eval.per_class=false"]
    settings = compose_settings([*words, "out=demo"])
    plan, partition = validate_new_run(settings)
    kit = Kit.create(Path("kit"), ServerSettings.of("127.0.0.1:1", "site", None), 3)
    demo._give_data(kit, plan.data, partition, settings)
    for client in range(3):
        Path(f"sites/site{client}").mkdir(parents=True)
    fleet = Fleet(Path("sites"))
    for client in range(3):
        folder = kit.device_folder(client)
        config = folder.read_node_config()
        fleet.configs[client] = config | {"dataset.path": str(folder.path / config["dataset.path"])}
    serve(fleet, create_run(demo._on_devices(settings, plan.data, Path("fleet").absolute())).folder)
    on_fleet, simulated = (metrics(each)[-1] for each in ("fleet", run("alone", base=words)))
    for key in ("loss", "validation_loss"):
        assert on_fleet[key] == pytest.approx(simulated[key], rel=1e-6)
