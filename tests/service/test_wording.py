"""What an operator is told of several devices, and on a device without the extras."""

import importlib.util

from fedweave.comparisons.reports.report import can_plot
from fedweave.store.fleet_records import FleetRecords
from tests.support.photos import NETWORK


def test_several_devices_are_told_of_in_the_plural(operator):
    for client in range(2):
        decision = {"outcome": "worse", "run": "1", "folder": "run"}
        FleetRecords.of_this_server().update_device(client, decision=decision)
    assert "devices 0, 1 kept their model" in operator.say("deploy", "status", "kit")


def test_evaluate_does_not_ask_for_the_plots_extra(operator, monkeypatch, caplog):
    operator.train("run")
    find = importlib.util.find_spec
    monkeypatch.setattr("fedweave.comparisons.reports.classes.can_plot", can_plot)
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "matplotlib" and find(name, *rest)
    )
    monkeypatch.chdir("device0")
    said = operator.say("evaluate", "runs/latest", "out=evaluation", "--trust", NETWORK)
    assert "test images are right" in said
    assert "matplotlib" not in caplog.text
