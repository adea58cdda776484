import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sklearn.covariance import shrunk_covariance

from fedweave import load_model
from fedweave.cli.main import main
from fedweave.strategies.closed_form import ClosedForm, ClosedFormClient
from tests.support.learning import (
    as_floats,
    learner_for,
    opened,
    play_round,
    random_examples,
    tiny_network,
)
from tests.support.runs import metrics, run, summary

EXAMPLES = random_examples(40)


def centralized_head():
    images, labels = as_floats(EXAMPLES)
    features, labels = tiny_network().body(images).detach().double().numpy(), labels.numpy()
    means = np.stack([features[labels == label].mean(axis=0) for label in range(3)])
    covariance = shrunk_covariance(np.cov((features - means[labels]).T, bias=True), 0.1)
    weight = means @ np.linalg.inv(covariance)
    return weight, -np.diag(weight @ means.T) / 2


def uploads_of(server, parts):
    def upload(client):
        learner = learner_for(tiny_network(), EXAMPLES.select(parts[client]), client)
        return ClosedFormClient().train(learner, server.send(client), {})[0]

    return {client: upload(client) for client, rows in enumerate(parts) if len(rows)}


@given(st.lists(st.integers(0, 5), min_size=40, max_size=40), st.integers(0, 6))
def test_the_head_is_the_centralized_one_under_any_partition_and_any_sampling(owners, first):
    parts = [np.flatnonzero(np.array(owners) == client) for client in range(6)]
    server = opened(ClosedForm, list(map(len, parts)))
    uploads = uploads_of(server, parts)
    if early := {client: upload for client, upload in uploads.items() if client < first}:
        play_round(server, early)
        assert server.is_complete() == (early.keys() == uploads.keys())
    play_round(server, uploads)  # those of the first round count once
    assert server.is_complete()
    head, (weight, bias) = server.send(0)["model"], centralized_head()
    np.testing.assert_allclose(head["head.weight"], weight, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(head["head.bias"], bias, rtol=1e-4, atol=1e-4)


def test_a_client_adds_its_own_prior_and_a_class_of_nobodys_never_wins():
    rows = np.array([0, 3, 6, 1])  # three of class 0, and one of class 1
    server = opened(ClosedForm, [4])
    play_round(server, uploads_of(server, [rows]))
    sent, learner = server.send(0), learner_for(tiny_network(), EXAMPLES.select(rows))
    own = ClosedFormClient().model(learner, sent, {})
    added = own["head.bias"] - sent["model"]["head.bias"]
    assert added.exp().tolist() == pytest.approx([3.1 / 4.3, 1.1 / 4.3, 0.1 / 4.3], rel=1e-3)
    scores = 10 * torch.randn(500, 5) @ own["head.weight"].T + own["head.bias"]
    assert set(scores.argmax(dim=1).tolist()) == {0, 1}


def test_whole_runs_on_two_partitions_end_after_one_round_with_one_head():
    words = ("strategy=closed_form", "validation=0")
    skewed, even = run("skewed", *words), run("even", *words, "clients=7", "partition.alpha=100")
    assert [len(metrics(each)) for each in (skewed, even)] == [1, 1]
    assert summary(skewed)["stopped"] == "further rounds would change nothing"
    images = list(np.random.default_rng(0).integers(256, size=(9, 24, 24, 1), dtype=np.uint8))
    heads = [load_file(each / "models/global.safetensors") for each in (skewed, even)]
    torch.testing.assert_close(*heads, rtol=1e-3, atol=1e-2)
    assert load_model(skewed).predict(images) == load_model(even).predict(images)
    assert main(["resume", "skewed", "rounds=9"]) == 0
    assert len(metrics(skewed)) == 1


def test_with_partial_participation_it_goes_on_until_every_client_is_counted():
    words = ("strategy=closed_form", "rounds=40", "eval.every=40")
    partial, full = run("partial", *words, "participation=0.5"), run("full", *words)
    assert 1 < summary(partial)["rounds"] < 40
    assert metrics(partial)[-1]["client_accuracy"] == metrics(full)[-1]["client_accuracy"]
