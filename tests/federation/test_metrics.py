"""The pooled metrics, held to scikit-learn on the saved models' own predictions."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score, log_loss

from fedweave import load_model
from fedweave.errors import RunError
from fedweave.strategies.replies import Responder
from tests.support.federation import TappedGrid, run_on
from tests.support.fleet import Fleet, deploy
from tests.support.images import load
from tests.support.runs import metrics, run, summary
from tests.support.sites import write_sites

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")


def predictions(folder, split, personal=True):
    digits, parts = load(None, "digits"), json.loads((folder / "partition.json").read_text())[split]
    source = digits.test if split == "test" else digits.train
    shares = [
        load_model(folder, client if personal else None).probabilities(list(source.images[rows]))
        for client, rows in enumerate(parts)
    ]
    return source.labels[np.concatenate(parts)], np.concatenate(shares)


@pytest.mark.parametrize("strategy", ["ditto", "closed_form"])
def test_they_are_scikit_learns(strategy):
    # So few images that a class is missing from a split.
    words = ("dataset.test_limit=37", "validation=0.05", "train.epochs=5")
    folder = run("run", f"strategy={strategy}", *words, "eval.every=3")  # so the last is served
    for split, prefix in (("test", ""), ("validation", "validation_")):
        labels, shares = predictions(folder, split)
        answers, of_global = shares.argmax(1), predictions(folder, split, False)[1].argmax(1)
        expected = {
            f"{prefix}accuracy": accuracy_score(labels, answers),
            f"{prefix}balanced_accuracy": balanced_accuracy_score(labels, answers),
            f"{prefix}macro_f1": f1_score(labels, answers, average="macro"),
            f"global_{prefix}accuracy": accuracy_score(labels, of_global),
        }
        if strategy == "ditto":  # the other is so sure that scikit-learn clips its probabilities
            expected[f"{prefix}loss"] = log_loss(labels, shares, labels=range(10))
            assert split != "test" or len(set(expected.values())) == 5
        for found in (metrics(folder)[-1], summary(folder)):
            assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert len(set(labels)) < 10


@pytest.mark.parametrize("strategy", ["fedavg", "fedper"])
def test_global_accuracy_is_only_where_there_are_both_kinds_of_model(strategy):
    assert "global_accuracy" not in metrics(run("run", f"strategy={strategy}", "rounds=1"))[0]


@pytest.mark.usefixtures("_no_waiting")
@pytest.mark.parametrize(("asks", "masks"), [(False, False), (True, False), (True, True)])
def test_devices_send_their_class_counts_only_if_the_run_asks(asks, masks):
    fleet, sent = Fleet(write_sites("sites")), set()
    fleet.after = lambda client, message, reply: sent.update(map(str, [*reply.content.items()]))
    fleet_words = ("strategy=fedavg", "rounds=1", *(["eval.per_class=true"] if asks else []))
    (record,) = metrics(deploy(fleet, *fleet_words, f"secure={masks}"))
    assert any("test-classes" in each for each in sent) == (asks and not masks)
    assert ("macro_f1" in record, record["loss"] > 0) == (asks, True)


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("test-loss", "its reply has no test-loss"),
        ("global-test-correct", "its reply has no global-test-correct"),
        ("test-classes", "its reply has no test-classes"),
        ("test-bins", "its reply has no test-bins"),
    ],
)
def test_a_reply_that_lacks_a_score_is_refused(key, reason):
    def spoil(request, reply):
        if request.metadata.message_type == "evaluate" and not tapped:
            tapped.append(reply.content["metrics"].pop(key))
        return reply

    tapped = []
    with pytest.raises(RunError, match=f"failed: {reason}"):
        run_on(TappedGrid(4, spoil), "run", "strategy=ditto", "rounds=1")


def test_an_infinite_loss_is_null_and_the_accuracy_stands():
    def diverge(request, reply):
        if request.metadata.message_type == "evaluate":
            reply.content["metrics"]["test-loss"] = float("inf")
        return reply

    (record,) = metrics(run_on(TappedGrid(4, diverge), "run", "rounds=1"))
    (plain,) = metrics(run_on(TappedGrid(4), "plain", "rounds=1"))
    assert (record["loss"], record["accuracy"]) == (None, plain["accuracy"])


def test_counts_that_do_not_add_up_are_refused():
    def spoil(request, reply):
        if request.metadata.message_type == "evaluate" and not tapped:
            tapped.append(counts := reply.content["metrics"]["test-classes"])
            counts[0] += 1
        return reply

    tapped = []
    with pytest.raises(RunError, match="its counts for each class cannot be"):
        run_on(TappedGrid(4, spoil), Path("run"), "rounds=1")


@pytest.mark.usefixtures("_no_waiting")
def test_a_device_whose_scores_are_not_finite_is_unscored_and_selects_nothing(
    monkeypatch,
):
    def evaluate(self, request, received):
        is_hit = (self.client, request.server_round) == (1, 1)
        return replace(honestly(self, request, received), has_diverged=is_hit)

    honestly = Responder.evaluate
    monkeypatch.setattr(Responder, "evaluate", evaluate)
    words = ("strategy=fedavg", "rounds=2", "train.lr=1e-7", "secure=false")  # masks need all three
    folder = deploy(Fleet(write_sites("sites")), *words)
    assert "scores are not finite" in metrics(folder)[0]["unscored"]["1"]
    assert summary(folder)["selected_round"] == 2
