"""The figures that a strategy logs, in real runs."""

import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import MetricRecord, RecordDict

from fedweave.cli.main import main
from fedweave.errors import RunError
from fedweave.federation.figures import mean_figures, read_figures, server_figures
from fedweave.federation.protocol import BadReplyError
from fedweave.strategies.fedavg import FedAvg, FedAvgClient
from tests.comparisons.reports.test_answers import read
from tests.support.runs import SMALL, metrics, run, summary


class Logging(FedAvgClient):
    obstacle_to_dp_sgd = None

    def train(self, learner, received, state):
        learner.log(number=torch.tensor(learner.client), odd=math.nan)
        if learner.client == 1:
            learner.log(accuracy=1e300)
        return super().train(learner, received, state)


LOGGING = "strategy=fedavg", f"strategy.client={__name__}.Logging", "rounds=1"


@pytest.mark.parametrize("keys", [(), ("pacing=buffered", "pacing.buffer=4")])
def test_a_figure_is_the_mean_by_size_over_those_that_log_it(keys):
    folder = run("run", *LOGGING, *keys)
    (record,), sizes = metrics(folder), summary(folder)["client_images"]["train"]
    expected = sum(client * size for client, size in enumerate(sizes)) / sum(sizes)
    assert record["train_number"] == pytest.approx(expected)
    assert (record["train_accuracy"], "train_odd" in record) == (1e300, False)
    assert record["accuracy"] <= 1


class Measuring(FedAvg):
    def figures(self):
        return {"norm": torch.tensor(1.5), "gap": np.float32(2), "ranks": np.arange(2), "on": True}


@pytest.mark.parametrize("keys", [(), ("pacing=buffered", "pacing.buffer=4")])
def test_a_server_half_may_log_tensors_and_arrays(keys):
    (record,) = metrics(run("run", *LOGGING, f"strategy.server={__name__}.Measuring", *keys))
    assert [record[key] for key in ("norm", "gap", "ranks", "on")] == [1.5, 2, [0, 1], 1]


@pytest.mark.parametrize("value", ["high", None, torch.eye(2)])
def test_a_server_halfs_figure_that_is_no_number_is_named(value):
    with pytest.raises(RunError, match=r"figures\(\) returns 'phase'"):
        server_figures({"phase": value})


@pytest.mark.slow
@pytest.mark.parametrize("key", ["secure=true", "privacy.unit=record privacy.noise_multiplier=1"])
def test_no_figure_leaves_a_client_under_masks_or_private_records(key):
    (record,) = metrics(run("run", *LOGGING, *key.split()))
    assert "train_number" not in record


@pytest.mark.parametrize(
    "figures",
    [
        {"train-a b": 1},
        {"train-a": math.inf},
        {"train-a": [1]},
        {f"train-a{n}": 1 for n in range(33)},
    ],
)
def test_a_reply_with_impossible_figures_is_refused(figures):
    reply = SimpleNamespace(content=RecordDict({"metrics": MetricRecord(figures)}))
    with pytest.raises(BadReplyError):
        read_figures(reply)


def test_a_mean_depends_on_no_order():
    told = [(1, {"a": 1e20}), (1, {"a": 3.0}), (1, {"a": -1e20})]
    assert mean_figures(told) == mean_figures(told[::-1]) == {"train_a": 1.0}


@pytest.mark.slow
def test_a_users_figure_and_title_reach_the_table_and_a_new_title_runs_nothing(capsys, monkeypatch):
    monkeypatch.setattr("fedweave.comparisons.reports.report.can_plot", lambda *_: False)
    (folder := Path("conf/strategy")).mkdir(parents=True)
    halves = f"name: mine\nserver: fedweave.strategies.fedavg.FedAvg\nclient: {__name__}.Logging\n"
    words = "compare", "--config-dir", "conf", *SMALL, "strategies=[mine]", "seeds=[0]", "rounds=1"
    words += "jobs=1", "engine.workers=0", "columns=[train_number]", "out=out"
    for title, state in (("Top-k", "to do"), ("Ours", "done")):
        (folder / "mine.yaml").write_text(f"{halves}title: {title}\n")
        assert main(list(words)) == 0
        assert f"1 run, which is {state}." in capsys.readouterr().out
        (line,) = read("out/table.csv")
        assert line["name"] == title
        assert 0 < float(line["train_number"]) < 3
