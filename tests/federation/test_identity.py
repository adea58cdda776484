"""Who a device is, and when it has been away."""

import shutil
from pathlib import Path

import pytest
import torch
from flwr.app import ConfigRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from fedweave.cli.main import main
from fedweave.federation import protocol
from fedweave.federation.transports import inlining
from fedweave.store.fleet_records import NODE_NAME
from tests.support.fleet import (
    PLAIN,
    Fleet,
    carries_weights,
    deploy,
    kinds,
    model_on,
    records_of,
    trains,
    write_weights,
)
from tests.support.runs import metrics
from tests.support.sites import write_sites

pytestmark = pytest.mark.usefixtures("_no_waiting")

CLASSES = "dataset.classes=[five,four,one,three,two,zero]"


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    return write_sites(tmp_path_factory.mktemp("sites"))


def bound(fleet):
    fleet.key_names = [f"{NODE_NAME}{client}" for client in range(3)]
    return fleet


def test_a_key_that_claims_the_number_of_an_absent_device_gets_no_round(sites, caplog):
    fleet = bound(Fleet(sites))
    fleet.online, fleet.configs[2]["partition-id"] = {0, 2}, 1
    records = metrics(
        deploy(fleet, "clients=3", CLASSES, "model.tune=head", "strategy=fedavg", PLAIN)
    )
    assert [record["sampled"] for record in records] == [1, 1, 1]
    assert caplog.text.count("claims to be client 1, but its key is that of device 2") == 1
    assert [each.metadata.message_type for client, each in fleet.asked if client == 2] == [
        protocol.IDENTIFY
    ]


def test_a_device_that_comes_back_under_another_number_gets_nothing_more(sites, caplog):
    def change(fleet, client, message):
        if client == 2 and trains(message, 2):
            fleet.starts[2], fleet.configs[2]["partition-id"] = 1, 0
            return True
        return False

    fleet = bound(Fleet(sites, change))
    records = metrics(deploy(fleet, "eval.every=3", PLAIN))
    failures = [record.get("failures") for record in records]
    assert failures == [None, {"2": "it dropped out"}, {"2": "it is offline"}]
    assert not any(trains(message, 3) for client, message in fleet.asked if client == 2)
    assert "Device 2 cannot join: it claims to be client 0" in caplog.text


def test_a_message_that_died_with_a_device_is_not_waited_for_nor_are_weights_sent_again(sites):
    def restart(fleet, client, message):
        if client == 1 and trains(message, 2):
            fleet.starts[1] += 1
            return True
        return False

    fleet = Fleet(sites, restart)
    words = "strategy=fedavg", "model.tune=head", "rounds=4", "eval.every=4", "deadline=100"
    words += (write_weights("weights.pt"),)
    failures = [record.get("failures") for record in metrics(deploy(fleet, *words, PLAIN))]
    assert failures == [None, {"1": "it dropped out"}, None, None]
    assert sorted(client for client, message in fleet.asked if carries_weights(message)) == [
        0,
        1,
        2,
    ]


def test_a_device_that_returns_for_the_last_scores_is_asked_again_to_save_its_model(sites):
    def die_once(fleet, client, message):
        if client == 2 and "evaluate.save_model" in kinds(message) and not fleet.starts[2]:
            fleet.starts[2] += 1
            shutil.copytree("device2/runs", "before")  # the lost message is to leave no model
            return True
        if client == 2 and Path("before").exists():
            shutil.rmtree("device2/runs")
            shutil.move("before", "device2/runs")
        return False

    deploy(Fleet(sites, die_once), "strategy=fedavg", "rounds=1", "train.epochs=1")
    assert model_on(2).read_bytes() == model_on(0).read_bytes()


def test_a_resident_device_gives_the_bits_of_a_fresh_one(sites, monkeypatch):
    class Forgetting(dict):
        def __contains__(self, key):
            return False

    def alone(out):
        fleet.online = {0}
        deploy(fleet, "strategy=moon", "clients=1", f"out={out}")
        return records_of(out), Path("device0/runs/latest/models/client-0.safetensors").read_bytes()

    fleet = Fleet(sites)
    resident = alone("resident")
    monkeypatch.setattr("fedweave.client_app.device._resident", Forgetting())
    assert alone("fresh") == resident


def test_names_reach_the_report_as_text(sites, capsys):
    fleet = Fleet(sites)
    fleet.configs[1]["name"] = "<b>north"
    folder = deploy(fleet, "rounds=1")
    assert main(["report", "run", "out=report"]) == 0
    accuracy = 100 * metrics(folder)[0]["client_accuracy"][1]
    tables = Path("report/results.md").read_text(encoding="utf-8").replace(" ", "")
    assert rf"|\<b\>north|{accuracy:.1f}(" in tables
    assert "&lt;b&gt;north" in Path("report/report.html").read_text()


@pytest.mark.parametrize(
    ("record", "value"),
    [
        ("0/model/inline", [b"[1]", b""]),
        ("folded", [b"ConfigRecord", ConfigRecord({"a": "text"}).deflate()[:-1]]),
    ],
)
def test_a_malformed_inlined_array_or_folded_record_costs_only_that_reply(sites, record, value):
    def spoil(client, message, reply):
        if client == 0 and trains(message, 1):
            reply.content[record] = ConfigRecord({"x": value})

    fleet = Fleet(sites)
    fleet.after = spoil
    (record,) = metrics(deploy(fleet, "rounds=1", PLAIN))
    assert record["failures"] == {"0": "its reply is not in the form asked for"}


@given(sizes=st.lists(st.integers(0, 300), max_size=6))
def test_arrays_come_back_from_inlining_and_no_record_is_too_large(monkeypatch, sizes):
    monkeypatch.setattr(inlining, "MOST_BYTES", 1000)
    tensors = {f"t{at}": torch.arange(size).float() for at, size in enumerate(sizes)}
    content = RecordDict({"part": protocol.to_record(tensors), "config": ConfigRecord({"a": 1})})
    inlined = inlining.inline_arrays(content)
    assert sum(len(data) for _, data in inlined["part/inline"].values()) <= 1000
    restored = inlining.restore_arrays(inlined)
    assert restored.keys() == content.keys()
    torch.testing.assert_close(protocol.from_record(restored["part"]), tensors)
