"""The apps' side of real devices, on a grid where a test decides who is there and who answers.

`test_deployment.py` has Flower's own programs.
"""

import json
import shutil
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict
from safetensors.torch import load_file

from fedweave import load_model
from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.errors import RunError, UsageError
from fedweave.federation.requests import REQUEST_KEY
from fedweave.server_app.app import app, serve
from fedweave.server_app.plan import create_run
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round
from tests.federation.test_sums import NEED_SINGLE_UPLOADS
from tests.support.backbones import write_backbone
from tests.support.fleet import (
    PLAIN,
    Fleet,
    carries_weights,
    deploy,
    kinds,
    model_on,
    records_of,
    requests_in,
    trains,
)
from tests.support.prior import WITH_PRIOR
from tests.support.runs import FEDERATED, NORMED, SMALL, metrics, refusal, run, summary, words_for
from tests.support.sites import in_simulation, write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", FEDERATED)
def test_every_strategy_gives_on_devices_what_it_gives_in_simulation(sites, strategy):
    short = (*words_for(strategy), "rounds=2", "train.epochs=1")
    is_masked = strategy not in NEED_SINGLE_UPLOADS
    simulated = run("simulated", *short, f"secure={is_masked}", base=in_simulation(sites))
    fleet = Fleet(sites)
    for config in fleet.configs:
        config["allow"] = NORMED
    assert records_of(deploy(fleet, *short)) == records_of(simulated)
    assert summary("run")["masked"] == is_masked
    is_personal = summary(simulated)["scored"] == "personal"
    for client in range(3):
        twin = f"client-{client}" if is_personal else "global"
        assert (
            model_on(client).read_bytes() == (simulated / f"models/{twin}.safetensors").read_bytes()
        )
    assert not list(Path("run").rglob("client*"))


def masked(sites):
    return (*in_simulation(sites), "secure=true")


def bits_below(folder, pattern):
    return {file.name: file.read_bytes() for file in Path(folder).glob(pattern)}


def test_devices_keep_the_selected_models_stop_by_patience_and_give_their_names(sites):
    words = ("strategy=fedper", "rounds=9", "train.lr=1e-7", "eval.patience=2")
    simulated, fleet = run("simulated", *words, base=masked(sites)), Fleet(sites)
    fleet.configs[1]["name"] = "north"
    real = deploy(fleet, *words)
    assert records_of(real) == records_of(simulated)
    assert (summary(real)["selected_round"], summary(real)["rounds"]) == (1, 3)
    for models in ("models/*.*", "models/best/*"):
        assert bits_below(".", f"device?/runs/latest/{models}") == bits_below(simulated, models)
    assert summary(real)["client_names"] == ["0", "north", "2"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_devices_get_a_backbone_once_and_fine_tune_from_the_closed_form(sites):
    model, _ = write_backbone("hf:vit", "weights")
    fleet, base = Fleet(sites), in_simulation(sites)

    def hide_the_servers_files(fleet, client, message):
        if carries_weights(message) and Path("weights").exists():
            Path("weights").rename("hidden")

    first = ("strategy=closed_form", model)
    second = ("strategy=fedper", "model.tune=lora", "rounds=2")
    run("simulated", *first, base=base)
    simulated = run("tuned", *second, "init=simulated", base=masked(sites))
    fleet.before = hide_the_servers_files
    deploy(fleet, *first).rename("first")
    carriers = [client for client, message in fleet.asked if carries_weights(message)]
    assert carriers == [0, 1, 2]
    held = Path("device0/runs/latest").rglob("*.safetensors")
    assert [file.name for file in held if "backbone.model" in " ".join(load_file(file))] == [
        "frozen.safetensors"
    ]
    assert records_of(deploy(fleet, *second, "init=first")) == records_of(simulated)
    assert model_on(1).read_bytes() == (simulated / "models/client-1.safetensors").read_bytes()
    assert load_model("device1/runs/latest").image_shape == (24, 24, 1)


def test_devices_go_on_from_their_own_state_and_only_with_the_same_strategy(sites):
    base, fleet = in_simulation(sites), Fleet(sites)
    short = ("strategy=fedapa", "rounds=2")
    run("simulated", *short, base=base)
    simulated = run("second", *short, "init=simulated", base=base)
    deploy(fleet, *short).rename("first")
    assert records_of(deploy(fleet, *short, "init=first")) == records_of(simulated)
    with pytest.raises(UsageError, match="left its models on the devices"):
        deploy(fleet, "strategy=fedavg", "init=first", "out=other")


def test_devices_are_scored_after_training_as_in_simulation(sites):
    overrides = ("strategy=fedavg", "rounds=2", "train.epochs=1", "eval.after_training=true")
    simulated, real = (
        run("simulated", *overrides, base=masked(sites)),
        deploy(Fleet(sites), *overrides),
    )
    assert records_of(real) == records_of(simulated)
    assert summary(real)["trained_accuracy"] != summary(real)["accuracy"]


def test_a_plain_round_is_one_message_and_a_device_keeps_two_states_and_the_selected_rounds(sites):
    fleet = Fleet(sites)
    deploy(fleet, "rounds=4", "train.lr=1e-7", PLAIN)  # the last round is not the selected one
    assert [kinds(message) for client, message in fleet.asked if client == 0] == [
        *([], [], [], ["query"], ["train"]),  # who it is and what it holds; who it is again
        *[["evaluate", "train"]] * 3,
        ["evaluate", "evaluate.save_model"],
        ["query.conclude"],
    ]
    states = Path("device0/runs/latest").rglob("[0-9]*.safetensors")
    assert sorted(file.stem for file in states) == ["1", "3", "4"]


def test_one_more_message_keeps_the_last_round_if_it_is_the_best(sites):
    fleet = Fleet(sites)
    deploy(fleet, "rounds=1", PLAIN)
    assert [kinds(message) for client, message in fleet.asked if client == 0][-3:-1] == [
        ["evaluate", "evaluate.save_model"],
        ["evaluate.save_model"],
    ]
    assert (model_on(0).parent / "best" / model_on(0).name).read_bytes() == model_on(0).read_bytes()


def test_devices_agree_on_the_classes_however_they_spell_them_and_predict_with_them(sites, capsys):
    fleet = Fleet(sites)
    for split in ("train", "test"):
        Path(f"device2/data/{split}/one").rename(f"device2/data/{split}/ONE")
    deploy(fleet, "rounds=8", "train.augment=false")
    assert RunFolder("run").read_settings().dataset.classes == sorted(
        ["zero", "one", "two", "three", "four", "five"]
    )
    capsys.readouterr()
    assert main(["predict", "device2/runs/latest", "device2/data/test"]) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    right = [Path(path).parent.name.lower() == label for path, label, _ in lines]
    assert (
        sum(right) / len(right) == served_round(RunFolder("run")).record["client_accuracy"][2] > 0.7
    )


@pytest.mark.exhaustive
def test_a_plain_flwr_run_notices_the_devices_and_follows_their_number(sites):
    fleet = Fleet(sites)
    app(fleet, Context(1, 0, {}, RecordDict(), {"overrides": "rounds=1 out=run"}))
    assert len(metrics("run")[0]["client_accuracy"]) == 3
    assert main(["report", "run"]) == 0


@pytest.mark.exhaustive
def test_pretrained_weights_come_from_the_server_and_no_path_does(sites):
    start = run("start", "strategy=fedavg", "rounds=1", base=in_simulation(sites)).absolute()
    setting = (f"model.pretrained={start}/models/global.safetensors", "strategy=local", "rounds=1")
    simulated, fleet = run("simulated", *setting, base=in_simulation(sites)), Fleet(sites)
    deploy(fleet, *setting)
    assert model_on(1).read_bytes() == (simulated / "models/client-1.safetensors").read_bytes()
    assert not any(str(Path.cwd()) in str(m.content.config_records) for _, m in fleet.asked)


def test_a_slow_device_misses_its_round_and_keeps_the_state_from_before(sites):
    fleet = Fleet(sites, lambda _, client, message: client == 1 and trains(message, 2))
    folder = deploy(fleet, "deadline=0.05", "eval.every=3", PLAIN)
    assert [record.get("failures") for record in metrics(folder)] == [
        None,
        {"1": "no reply by the deadline"},
        None,
    ]
    third = next(message for client, message in fleet.asked if client == 1 and trains(message, 3))
    assert requests_in(third)[0].state.current == 1


def test_an_offline_device_is_not_waited_for_and_a_late_one_joins(sites, caplog):
    def come_and_go(fleet, client, message):
        for server_round, online in ((1, {0, 2}), (3, {0, 1, 2})):
            if trains(message, server_round):
                fleet.online = online

    fleet = Fleet(sites, come_and_go)
    fleet.online = {0, 1}
    classes = "dataset.classes=[five,four,one,three,two,zero]"
    records = metrics(deploy(fleet, "clients=3", classes, "rounds=4", "eval.every=4", PLAIN))
    assert "starts with 2 of 3 devices" in caplog.text
    assert [record["sampled"] for record in records] == [2, 3, 3, 3]
    offline = {"1": "it is offline"}
    assert [record.get("failures") for record in records] == [None, offline, offline, None]
    assert None not in records[-1]["client_accuracy"]


def test_a_late_device_with_a_new_class_is_told_why_it_cannot_join(sites, caplog):
    fleet = Fleet(sites, lambda fleet, _, message: trains(message, 1) and fleet.online.add(2))
    fleet.online = {0, 1}
    records = metrics(deploy(fleet, "clients=3", PLAIN))
    assert [record["sampled"] for record in records] == [2, 2, 2]
    assert summary("run")["unscored_clients"] == [2]
    assert "it has a class which the run started without" in caplog.text


def test_a_device_that_lost_its_disk_or_gained_data_takes_part_again(sites, caplog):
    def change(fleet, client, message):
        if trains(message, 2) and client == 0:
            shutil.rmtree("device0/runs")
        if trains(message, 2) and client == 1:
            for split in ("train", "test"):
                folder = Path(f"device1/data/{split}/two")
                for number, image in enumerate(sorted(folder.iterdir())):
                    shutil.copy(image, folder / f"new{number}.png")

    records = metrics(deploy(Fleet(sites, change), "rounds=5", PLAIN))
    assert "it has lost its state, and starts afresh" in caplog.text
    assert records[0]["unscored"] == {"1": "its data has changed since it joined"}
    assert "num-examples" in records[1]["failures"]["1"]
    assert (records[-1]["failed"], "unscored" in records[-1]) == (0, False)


def test_a_device_does_not_train_on_from_a_damaged_state(sites, caplog):
    def damage(fleet, client, message):
        if trains(message, 2) and client == 0:
            for file in Path("device0/runs").glob("*/checkpoint/clients/0/*.safetensors"):
                file.write_bytes(file.read_bytes()[:-4] + b"junk")

    assert summary(deploy(Fleet(sites, damage)))["lost_updates"] == 0
    assert "it has lost its state, and starts afresh" in caplog.text


def test_a_resume_after_the_server_died_gives_the_same_bits(sites):
    def die(fleet, client, message):
        if trains(message, 3) and client == 0:  # the last to be asked: the others are ahead
            raise KeyboardInterrupt

    fleet = Fleet(sites, die)
    with pytest.raises(KeyboardInterrupt):
        deploy(fleet)
    fleet.before = lambda *_: False
    serve(fleet, RunFolder("run"))
    simulated = run("simulated", "rounds=3", base=masked(sites))
    assert records_of("run") == records_of(simulated)
    assert model_on(2).read_bytes() == (simulated / "models/client-2.safetensors").read_bytes()


def test_two_devices_with_one_number_and_too_few_devices_are_refused(sites):
    fleet = Fleet(sites)
    fleet.configs[2]["partition-id"] = 1
    with pytest.raises(RunError, match="both claim to be client 1"):
        deploy(fleet)
    fleet.online = {0}
    with pytest.raises(RunError, match="1 of 3 devices joined, and the run needs 2"):
        deploy(fleet, "clients=3", "quorum=0.5", "out=other")


@pytest.mark.parametrize(
    "foreign", ["strategy.client=tests.support.faulty.Stalls", "model=tests.support.networks.Net"]
)
def test_a_device_imports_only_what_its_owner_allows(sites, caplog, foreign):
    fleet, name = Fleet(sites), foreign.partition("=")[2]
    fleet.configs[0]["allow"] = f"something.Else {name}"
    assert metrics(deploy(fleet, "strategy=fedapa", foreign, "rounds=1"))[0]["sampled"] == 1
    assert caplog.text.count(f"cannot join: {name} is not under `allow`") == 2


def test_a_device_opens_no_path_that_the_server_names(sites):
    def meddle(fleet, client, message):
        if not kinds(message):
            return
        config = message.content["config"]
        told = (batch := json.loads(config[REQUEST_KEY]))["assignment"]
        told["dataset"] |= {"name": "folder", "path": str(sites)}
        told["model"]["pretrained"] = str(sites / "weights")
        told["run"] = "../../elsewhere" if client == 2 else told["run"]
        config[REQUEST_KEY] = json.dumps(batch)

    classes = "dataset.classes=[one,three,two,zero]"
    fleet = Fleet(sites, meddle)
    assert metrics(deploy(fleet, "clients=3", classes, "rounds=1", PLAIN))[0]["sampled"] == 2
    assert not Path("elsewhere").exists()
    fleet.before = lambda *_: False
    with pytest.raises(RunError, match="it is a device with its own data"):
        serve(fleet, create_run(compose_settings([*SMALL, "clients=3", "out=simulated"])).folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dataset=devices"], "go together"),
        (["engine=flower", "engine.connection=site", "dataset=cifar10"], "go together"),
        (["engine=flower", "engine.connection=absent"], "engine.connection=absent is not in"),
        (["engine=flower", "engine.connection=site", "faults.dropout=0.1"], "for simulations"),
        (["dataset=devices", "dataset.classes=[a,a]"], "dataset.classes"),
    ],
)
def test_what_cannot_run_on_devices_is_refused(capsys, monkeypatch, overrides, message):
    Path("config.toml").write_text('[superlink.site]\naddress = "127.0.0.1:1"\n')
    monkeypatch.setenv("FLWR_HOME", str(Path.cwd()))
    assert message in refusal(capsys, "run", *overrides, "out=run")
    assert not Path("run").exists()


def test_a_client_is_scored_with_its_own_predictor_and_predicts_with_it(sites):
    short = (*WITH_PRIOR, "rounds=1", "train.epochs=1", "train.lr=0.001")
    simulated, fleet = run("simulated", *short, base=masked(sites)), Fleet(sites)
    for config in fleet.configs:
        config["allow"] = "tests.support.prior.PriorClient"
    assert records_of(deploy(fleet, *short)) == records_of(simulated)
    assert model_on(2).read_bytes() == (simulated / "models/client-2.safetensors").read_bytes()
    images = sorted(Path("device2/data/test").rglob("*.png"))
    own = load_model(model_on(2), trust="tests.support.prior.with_prior")
    counts = json.loads((simulated / "holdings.json").read_text())["train"][2]
    posterior = load_model(simulated / "models/global.safetensors").probabilities(images) * counts
    posterior /= posterior.sum(axis=1, keepdims=True)
    assert own.probabilities(images) == pytest.approx(posterior, abs=1e-6)
    right = [
        own.classes[row.argmax()] == i.parent.name for row, i in zip(posterior, images, strict=True)
    ]
    assert sum(right) / len(right) == metrics(simulated)[-1]["client_accuracy"][2]
    plain = run("plain", *short[3:], "strategy=fedavg", base=in_simulation(sites))
    assert summary(simulated)["accuracy"] > summary(plain)["accuracy"]
