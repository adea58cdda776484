"""FedPrior: its shared model, and each client's blend."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import dirichlet_multinomial
from torch.testing import assert_close

from fedweave.strategies.base.prior import fitting_smoothing
from fedweave.strategies.fedprior import FedPrior, FedPriorClient, fitting_blend
from tests.support.by_hand import (
    EXAMPLES,
    LABELS,
    descend,
    features,
    moved,
    new_learner,
    scores,
    train,
    vector,
)
from tests.support.learning import (
    as_floats,
    learner_for,
    opened,
    play_round,
    random_examples,
    random_weights,
    tiny_network,
)
from tests.support.runs import metrics, run

START = random_weights(0)
SHARES = torch.tensor([4.5, 4.5, 3.5]) / 12.5  # of the 11 labels, smoothed by a half
CLIENT = FedPriorClient(smoothing=0.5, dropout=0.0)


def balanced_softmax(w):
    odds = SHARES * scores(w).exp()
    return -(odds[range(len(LABELS)), LABELS] / odds.sum(dim=1)).log().mean()


def update_from(start):
    trained = descend(balanced_softmax, start)
    return {name: trained[name] - start[name] for name in start}


def test_the_server_steps_with_momentum_and_hands_out_the_average():
    server = opened(FedPrior, [1, 3], momentum=0.5)
    start = server.initial
    play_round(server, {0: {"model": moved(start, 4, 0, 0)}, 1: {"model": start}})
    play_round(server, {0: {"model": moved(start, 3.5, 0, 0)}})
    # v = 1 and w = 1.5; then v = 0.5 + 2 and w = 3.5 + 1.25, of which the average takes 4/5.
    assert_close(server.send(0), {"model": moved(start, 4.75, 0, 0)})
    for sent in (server.send_for_scoring(0), server.send_to_newcomer()):
        assert_close(sent, {"model": moved(start, 4.1, 0, 0)})


@pytest.mark.parametrize(("second_round", "kept"), [(4, 0.8), (6, 0.512), (1, 0.8)])
def test_the_drift_averages_a_clients_updates_and_fades_with_the_rounds(second_round, kept):
    later = random_weights(1)
    upload, state = train(CLIENT, {"model": START}, server_round=3)
    assert_close(upload, {"model": descend(balanced_softmax, START)})
    _, state = train(CLIENT, {"model": later}, state, server_round=second_round)
    first, second = update_from(START), update_from(later)
    assert_close(state["drift"], {n: kept * first[n] + (1 - kept) * second[n] for n in first})


@pytest.mark.parametrize(
    ("given", "server_round", "weight"),
    [
        (None, 50, 0),
        (None, 60, 1 / 320),
        (None, 100, 1 / 64),
        (None, 300, 1 / 64),
        (0.0, 300, 0),
        (0.4, 75, 0.2),
    ],
)
def test_the_penalty_on_the_mean_features_is_phased_in(given, server_round, weight):
    def loss(w):
        return balanced_softmax(w) + weight * features(w).mean(dim=0).norm() ** 2

    client = FedPriorClient(smoothing=0.5, dropout=0.0, feature_penalty=given)
    sent, _ = train(client, {"model": START}, server_round=server_round)
    assert_close(sent, {"model": descend(loss, START)})


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize(("key", "unaugmented"), [("dropout", 0.5), ("feature_penalty", 1 / 64)])
def test_by_default_only_images_without_augmentation_are_regularized(key, unaugmented, augment):
    def trained(value):
        client = FedPriorClient(**{key: value})
        sent, _ = train(client, {"model": START}, augment=augment, server_round=100)
        return vector(sent["model"])

    default, other = (0.0, unaugmented) if augment else (unaugmented, 0.0)
    assert trained(None).equal(trained(default))
    assert not trained(None).equal(trained(other))


@pytest.mark.parametrize("counts", [[0, 0, 0, 0], [2, 1, 0, 0], [900, 0, 0, 0], [40, 35, 52, 47]])
def test_the_smoothing_is_the_posteriors_geometric_mean(counts):
    alphas = np.logspace(-2, 2, 17)
    odds = [dirichlet_multinomial.pmf(counts, [alpha] * 4, sum(counts)) for alpha in alphas]
    expected = np.exp(np.average(np.log(alphas), weights=odds))
    assert fitting_smoothing(torch.tensor(counts)) == pytest.approx(expected, rel=1e-2)


def test_it_predicts_with_the_blend_and_its_prior():
    drift = {"head.bias": torch.tensor([2.0, 0.0, -4.0])}
    model = replace(CLIENT, blend=0.25).model(new_learner(), {"model": START}, {"drift": drift})
    assert_close(model, moved(moved(START, 0.5, 0, -1), *SHARES.log()))


@pytest.mark.parametrize(
    ("rows", "right"),
    [([], [0, 0, 0, 0]), ([0, 3, 6, 9], [4, 0, 0, 0]), ([0, 1, 4, 7], [1, 3, 3, 3])],
)
def test_the_blend_follows_the_validation_images_alone(rows, right):
    """The shared model always names class 0, and any blend with the drift names class 1."""
    learner = new_learner()
    learner.data = replace(learner.data, validation=EXAMPLES.select(np.array(rows, np.int64)))
    drift = {"head.bias": torch.tensor([-200.0, 200.0, 0.0])}
    blend = fitting_blend(learner, moved(START, 50, 0, 0), drift)
    expected = np.average([0, 0.5, 1, 1.5], weights=np.exp(np.array(right) / 2))
    assert float(blend) == pytest.approx(expected)


@pytest.mark.parametrize(("count", "share"), [(31, 0.0), (32, 0.5)])
def test_it_predicts_with_statistics_halfway_to_those_of_its_training_images(count, share):
    examples, start = random_examples(count), random_weights(0, norm=True)
    learner = learner_for(tiny_network(norm=True), examples)
    learner.data = replace(learner.data, validation=EXAMPLES, test=EXAMPLES)
    drift = {"body.1.bias": torch.full((5,), 4.0)}
    model = replace(CLIENT, blend=0.25).model(learner, {"model": start}, {"drift": drift})
    hidden = as_floats(examples)[0].flatten(1) @ start["body.1.weight"].T + start["body.1.bias"] + 1
    assert_close(model["body.2.running_mean"], share * hidden.mean(dim=0))
    assert_close(model["body.2.running_var"], 1 - share + share * hidden.var(dim=0))


def test_predicting_with_its_own_statistics_changes_no_later_training():
    received = {"model": random_weights(0, norm=True)}
    fresh, used = (learner_for(tiny_network(norm=True), random_examples(40)) for _ in range(2))
    upload, state = CLIENT.train(fresh, received, {})
    CLIENT.model(used, received, state)
    assert_close(CLIENT.train(used, received, {})[0], upload)


def test_a_newcomer_blends_in_its_own_fine_tuning():
    served = replace(CLIENT, blend=1.0).serve_newcomer(new_learner(), {"model": START})
    assert_close(served.weights, moved(descend(balanced_softmax, START), *SHARES.log()))


@pytest.mark.slow
def test_it_is_fedapa_prior_without_learning_and_both_have_fedavgs_traffic():
    ours = run("ours", "strategy=fedprior")
    theirs = run("theirs", "strategy=fedapa_prior", "strategy.lr=0")
    for model in ("global", "client-1"):
        models = (load_file(each / f"models/{model}.safetensors") for each in (ours, theirs))
        assert_close(*models, rtol=0, atol=1e-4)
    plain = metrics(run("plain", "strategy=fedavg", "rounds=1"))[0]
    for each in (ours, theirs):
        assert all(metrics(each)[0][key] == plain[key] for key in ("bytes_up", "bytes_down"))
