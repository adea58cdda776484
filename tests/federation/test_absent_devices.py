"""Runs on a fleet whose devices come and go."""

import json
from pathlib import Path

import pytest

from fedweave.engines.local import FIRST_NODE_ID
from fedweave.errors import RunError
from fedweave.server_app.selection import Selection
from fedweave.store.fleet_records import NODE_NAME, SERVER_VARIABLE, FleetRecords
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round
from fedweave.store.tensor_files import load_metadata
from tests.support.fleet import PLAIN, Fleet, deploy, kinds, trains
from tests.support.runs import metrics, summary
from tests.support.sites import write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")

QUICK = ("strategy=fedavg", "train.epochs=1", "train.augment=false")


@pytest.fixture(scope="module")
def six(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), [("zero", "one")] * 6)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"), [("zero", "one")] * 3)


def leaving(count):
    """The first devices that are asked to train go offline, and do not answer."""

    def before(fleet, client, message):
        if leaves := "train" in kinds(message) and len(fleet.online) > len(fleet.configs) - count:
            fleet.online.discard(client)
        return leaves

    return before


def trainers(fleet, server_round):
    return {client for client, message in fleet.asked if trains(message, server_round)}


@pytest.mark.parametrize(
    ("words", "gone", "drawn"),
    [((PLAIN, "participation=0.1"), 2, 1), (("participation=0.5",), 3, 3)],
    ids=["plain", "masked"],
)
@pytest.mark.exhaustive
def test_devices_that_are_online_stand_in_for_those_that_are_not(six, words, gone, drawn):
    fleet = Fleet(six, leaving(gone))
    records = metrics(deploy(fleet, *QUICK, *words, "quorum=1", "deadline=0.3"))
    assert len(fleet.online) == 6 - gone
    assert [(each["sampled"], each["failed"]) for each in records] == [(drawn, 0)] * 3
    assert trainers(fleet, 2) | trainers(fleet, 3) <= fleet.online
    assert len(records[-1]["unscored"]) == gone
    assert records[-1]["accuracy"] is not None


def test_the_quorum_is_a_share_of_the_round_that_was_asked_for(six):
    with pytest.raises(RunError, match=r"4 of 6 answered, and quorum=0\.8 needs 5"):
        deploy(Fleet(six, leaving(2)), *QUICK, PLAIN, "quorum=0.8", "deadline=0.3")


def scripted(monkeypatch, *results):
    """Have each round compare with the best so far as `results` say, from round 2 on."""

    def compare(selection, record):
        told = dict(enumerate(results, start=2)).get(record["round"])
        return {"compared": {"result": told}} if told else {}

    monkeypatch.setattr(Selection, "compare", compare)


def model_of(run, device):
    name = Path(run, "checkpoint/name-on-devices").read_text()
    return served_round(RunFolder(f"device{device}/runs/{name}")).client_model(device)


@pytest.mark.parametrize("strategy", ["fedavg", "fedper"])
def test_a_device_that_missed_the_selected_round_gets_its_model(three, monkeypatch, strategy):
    class Refusing(Fleet):
        """Device 1 never gets the message with round 2's evaluation."""

        def push_messages(self, messages):
            return [
                None
                if message.metadata.dst_node_id == FIRST_NODE_ID + 1 and trains(message, 3)
                else super(Refusing, self).push_messages([message])[0]
                for message in messages
            ]

    words = (*QUICK, f"strategy={strategy}", PLAIN)
    scripted(monkeypatch, "better", "worse", "worse")
    deploy(fleet := Refusing(three), *words, "rounds=4")
    assert (summary("run")["selected_round"], summary("run")["unscored_clients"]) == (2, [1])
    deploy(fleet, *words, "rounds=2", "out=short")
    assert model_of("run", 1).read_bytes() == model_of("short", 1).read_bytes()
    assert load_metadata(model_of("run", 1).parents[1] / "client-1.safetensors")["round"] == 4
    assert "were not kept" not in RunFolder("run").read_warnings()


def test_a_device_that_first_trained_after_the_selected_round_keeps_its_last_model(
    three, monkeypatch
):
    fleet = Fleet(three, lambda fleet, _, message: trains(message, 2) and fleet.online.add(2))
    fleet.online = {0, 1}
    scripted(monkeypatch, "worse", "worse")
    deploy(fleet, *QUICK, "strategy=fedper", PLAIN, "clients=3")
    assert [load_metadata(model_of("run", device))["round"] for device in range(3)] == [1, 1, 3]
    assert "Devices [2] keep the model of the last round" in RunFolder("run").read_warnings()


@pytest.mark.parametrize("shares", [True, False])
def test_a_run_that_loses_a_device_still_selects_a_round_and_stops_early(six, capsys, shares):
    fleet = Fleet(six, lambda fleet, _, message: trains(message, 3) and fleet.online.discard(5))
    for config in fleet.configs[:1]:
        config["policy"] = {"share_scores": shares}
    words = ("train.lr=1e-9", "rounds=9", "eval.patience=2", "eval.ties=first")
    records, told = metrics(deploy(fleet, *QUICK, *words)), summary("run")
    assert "eval.patience ran out" in told["stopped"]
    first = next(each for each in records if "unscored" in each)
    result = "equal" if shares else "open"
    assert first["compared"] == {"with_round": 1, "common_clients": 5, "result": result}
    assert any(first["client_validation_accuracy"]) == shares
    assert told["comparisons"]["open"] == 0 if shares else told["comparisons"]["open"] > 0
    assert "on the clients that they have in common" in " ".join(capsys.readouterr().out.split())


def test_a_device_that_cannot_read_its_data_is_named_with_the_cause(three, capsys, monkeypatch):
    fleet, records = Fleet(three), FleetRecords(Path("server").absolute())
    records.keys.mkdir(parents=True)
    for client in range(4):
        (records.keys / f"{client}.pub").touch()
    monkeypatch.setenv(SERVER_VARIABLE, str(records.keys.parent))
    fleet.key_names = [f"{NODE_NAME}{client}" for client in range(3)]
    fleet.configs[2]["name"] = "north"
    next(Path("device2/data/train").rglob("*.png")).write_bytes(b"junk")
    told = summary(deploy(fleet, *QUICK, PLAIN, "rounds=1"))
    cause = "it cannot read one of its images"
    assert (told["client_names"], told["selected_round"]) == (["0", "1", "north"], 1)
    assert cause in told["unscored_reasons"]["2"]
    assert cause in records.device(2)["last_error"]
    assert f"2 (north): it is online, but could not join: {cause}" in capsys.readouterr().out
    assert "Device 3 is not connected" in RunFolder("run").read_warnings()
    assert "missed the run's end" not in RunFolder("run").read_warnings()
    assert "decision" not in records.device(2)
    assert ".png" not in json.dumps(told) + RunFolder("run").read_warnings()
