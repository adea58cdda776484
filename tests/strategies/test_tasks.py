"""Every strategy serves each task and each network for rows and signals, or is refused."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from fedweave.strategies import ClientData, Examples, Learner, Network, Recipe
from fedweave.strategies.base.prior import OFFSET_PENALTY, fitting_offset
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.strategies.knn_per import KnnPerClient
from fedweave.training.tasks import Labels, Regression
from tests.support.runs import STRATEGIES, metrics, refusal, run, summary

NEED_CLASSES = {"closed_form", "fedgh", "fedpac", "fedproto", "fedrod", "gpfl", "pfedfda"}
NEED_A_BODY = {"fedapa", "fedapa_plus", "fedbabu", "fedper", "fedrep", "gpfl", "moon", "pfedfda"}
TARGETS = {"classes": "kind", "labels": "[high,wide]", "regression": "price"}
CASES = [("labels", "mlp"), ("regression", "cnn1d"), ("classes", "linear")]
SHORT = ("rounds=2", "train.steps=4", "train.batch_size=16", "eval.every=2", "device=cpu")
NUMBER = Regression(1, (0.0,), (1.0,))


@dataclass(frozen=True, kw_only=True)
class Undeclared(FedAvgClient):
    """Stands for a user's half that was written for classes."""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Give the keys of four sites, where the price is ten times `a` plus the site's surcharge."""
    folder, site = tmp_path_factory.mktemp("sites"), np.arange(400) % 4
    x = np.random.default_rng(0).normal(size=(400, 2))
    x[:, 0] += 1.5 - site
    a, b = x.T
    targets = {
        "classes": (a > 0).astype(int),
        "labels": np.column_stack([a > 0, b > 1]).astype(int),
        "regression": 1000 + 10 * a + 10 * (site % 2),
    }
    for task, y in targets.items():
        header = f"site,a,b,{TARGETS[task].strip('[]')}"
        rows = np.column_stack([site, x, y])
        np.savetxt(folder / f"{task}.csv", rows, "%g", ",", header=header, comments="")
        np.savez(folder / f"{task}.npz", x=x[..., None].repeat(8, axis=2), y=y, client=site)

    def keys(task, model="mlp"):
        source = ["dataset=npz", "dataset.kind=signal", f"dataset.path={folder}/{task}.npz"]
        if model != "cnn1d":
            source = ["dataset=table", f"dataset.path={folder}/{task}.csv"]
            source += [f"dataset.label_column={TARGETS[task]}", "dataset.client_column=site"]
        return [*source, f"task={task}", f"model={model}"]

    return keys


def learner_of(task, inputs, targets):
    """Make a learner whose one output is its one input."""
    network = Network(nn.Sequential(nn.Flatten(), nn.Linear(1, 1)), head="1")
    network.load_state_dict({"head.weight": torch.ones(1, 1), "head.bias": torch.zeros(1)})
    examples = Examples.of(torch.tensor(inputs).view(-1, 1), torch.tensor(targets).view(-1, 1))
    learner = Learner(network, Recipe(epochs=1, batch_size=4, lr=0.1), task=task)
    learner.begin(ClientData(examples, examples, examples), 0, 0, 1, "train")
    return learner


@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param(name, marks=[] if name in ("fedprior", "gpfl") else pytest.mark.exhaustive)
        for name in STRATEGIES
    ],
)
@pytest.mark.parametrize(("task", "model"), CASES)
def test_a_strategy_trains_or_is_refused_before_the_run(
    strategy, task, model, data, tmp_path, capsys
):
    words = [*SHORT, *data(task, model), f"strategy={strategy}"]
    reasons = {
        "needs classes": strategy in NEED_CLASSES and task != "classes",
        "model=linear, which is only a head": strategy in NEED_A_BODY and model == "linear",
        "no norm layers": strategy == "fedbn",
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        assert reason in refusal(capsys, "run", *words, f"out={tmp_path / 'run'}")
        assert not (tmp_path / "run/metrics.jsonl").exists()
        return
    last = metrics(run(tmp_path / "run", base=words))[-1]
    assert last["validation_loss"] < 2  # neither NaN nor diverged


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", ["labels", "regression"])
@pytest.mark.parametrize(
    "keys",
    [
        "privacy.noise_multiplier=0.2 privacy.unit=record",
        "transfer=compressed secure=true",
        "pacing=buffered pacing.buffer=2 fleet=phones",
        "partition.newcomers=0.25",
    ],
)
def test_the_default_learns_with_noise_compression_pacing_and_newcomers(task, keys, data, tmp_path):
    words = [*data(task), "rounds=6", "eval.every=6", "train.steps=10", *keys.split()]
    result = summary(run(tmp_path, base=words))
    for prefix in ("", "newcomer_") if "newcomers" in keys else ("",):
        if task == "labels":
            assert result[f"{prefix}auroc"] > 0.85
        else:
            assert result[f"{prefix}rmse"] < 0.7 * result["baseline_rmse"]


def test_a_users_half_needs_classes_until_it_says_otherwise(data, tmp_path, capsys):
    own = [*SHORT, "strategy=fedavg", f"strategy.client={__name__}.Undeclared"]
    assert summary(run(tmp_path / "a", *data("classes"), base=own))["selected_accuracy"] > 0.5
    said = refusal(capsys, "run", *own, *data("labels"), f"out={tmp_path / 'b'}")
    assert "needs_classes = False" in said


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fedprior", "fedapa_prior", "centralized"])
def test_the_offset_finds_a_surcharge_that_one_model_cannot(strategy, data, tmp_path):
    words = [*data("regression", "linear"), "rounds=8", "eval.every=8", f"strategy={strategy}"]
    last = metrics(run(tmp_path, base=words))[-1]
    assert last["rmse"] < 2.5
    assert 4 < last["global_rmse"] < 7  # the surcharge has a spread of 5


def test_a_regressions_offset_is_the_shrunk_mean_error():
    learner = learner_of(NUMBER, [1.0, 2.0, 3.0, 4.0], [6.0, 8.0, 7.0, 9.0])
    assert float(fitting_offset(learner, {})) == pytest.approx(20 / (4 + OFFSET_PENALTY))
    assert float(fitting_offset(learner_of(NUMBER, [], []), {})) == 0


@pytest.mark.parametrize(("output", "positives"), [(0.0, 5), (0.0, 0), (9.0, 50)])
def test_a_labels_offset_makes_the_expected_count_the_true_one(output, positives):
    learner = learner_of(Labels(1), [output] * 100, [1.0] * positives + [0.0] * (100 - positives))
    offset = fitting_offset(learner, {})
    expected = 100 * (output + offset).sigmoid() + OFFSET_PENALTY * offset
    assert float(expected) == pytest.approx(positives, abs=0.01)


@pytest.mark.parametrize(
    ("task", "expected"), [(NUMBER, 0.5), (Labels(1), np.log(0.75 / 0.25))], ids=["number", "label"]
)
def test_the_nearest_neighbours_target_is_blended_with_the_answer(task, expected):
    learner = learner_of(task, [0.1, 5.0], [1.0, 0.0])
    rule = KnnPerClient(neighbours=1, lam=0.5).build_predictor(learner, {"model": {}}, {}).rule
    zero = torch.zeros(1, 1)
    assert float(rule.function(zero, zero, **rule.state)) == pytest.approx(expected)


def test_equal_rows_vote_with_their_mean():
    learner = learner_of(NUMBER, [1.0, 1.0, 5.0], [2.0, 4.0, 9.0])
    rule = KnnPerClient(neighbours=1, lam=1).build_predictor(learner, {"model": {}}, {}).rule
    assert float(rule.function(torch.ones(1, 1), torch.zeros(1, 1), **rule.state)) == 3
