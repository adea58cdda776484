"""The server optimizers and robust means, against their equations and Flower's own classes."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from scipy.stats import trim_mean

from fedweave.errors import UsageError
from fedweave.strategies import flower_rules
from tests.support.learning import opened, play_round, random_weights, tiny_network

SIZES = [1, 2, 3, 4, 10]
NAME = "body.1.weight"


def uploads(server_round):
    models = [random_weights(10 * server_round + client, norm=True) for client in range(5)]
    models[3] = {name: t + 50 if t.is_floating_point() else t for name, t in models[3].items()}
    for client, model in enumerate(models):
        model["body.2.running_mean"] = torch.full((5,), float(client))
        model["body.2.num_batches_tracked"] = torch.tensor(client)
    return models


def after_each_round(rule, **hyper_parameters):
    """For three rounds: the tensor before, the uploads of it, and the tensor after."""
    server = opened(rule, SIZES, tiny_network(norm=True), **hyper_parameters)
    buffer = 2 if issubclass(rule, flower_rules.RobustRule) else 3  # the median, or the plain mean
    for number in (1, 2, 3):
        before, models = server.global_model()[NAME].numpy(), uploads(number)
        play_round(server, {client: {"model": model} for client, model in enumerate(models)})
        after = server.global_model()
        assert after[NAME].dtype == torch.float32
        assert after["body.2.running_mean"].tolist() == pytest.approx([buffer] * 5)
        assert torch.equal(after["body.2.num_batches_tracked"], torch.tensor(buffer))
        yield before, np.stack([model[NAME] for model in models]), after[NAME].numpy()


def assert_near(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_fedavgm():
    velocity = 0
    for before, theirs, after in after_each_round(flower_rules.FedAvgM, lr=0.7, momentum=0.6):
        velocity = 0.6 * velocity + before - np.average(theirs, 0, SIZES)
        assert_near(after, before - 0.7 * velocity)


@pytest.mark.parametrize("is_corrected", [True, False])
def test_fedadam(is_corrected):
    m = v = 0
    rounds = after_each_round(flower_rules.FedAdam, bias_correction=is_corrected)
    for number, (before, theirs, after) in enumerate(rounds, 1):
        change = np.average(theirs, 0, SIZES) - before
        m, v = 0.9 * m + 0.1 * change, 0.99 * v + 0.01 * change**2
        correction = np.sqrt(1 - 0.99 ** (number + 1)) / (1 - 0.9 ** (number + 1))  # Flower's
        rate = 0.01 * correction if is_corrected else 0.01
        assert_near(after, before + rate * m / (np.sqrt(v) + 0.001))


def test_fedyogi():
    m = v = 0
    for before, theirs, after in after_each_round(flower_rules.FedYogi):
        change = np.average(theirs, 0, SIZES) - before
        m, v = 0.9 * m + 0.1 * change, v - 0.01 * change**2 * np.sign(v - change**2)
        assert_near(after, before + 0.01 * m / (np.sqrt(v) + 0.001))


def test_fedmedian():
    for _, theirs, after in after_each_round(flower_rules.FedMedian):
        assert_near(after, np.sort(theirs, axis=0)[2])


def test_fedtrimmedavg():
    for _, theirs, after in after_each_round(flower_rules.FedTrimmedAvg):
        assert_near(after, trim_mean(theirs, 0.2))


def test_multikrum_drops_the_outlier():
    for _, theirs, after in after_each_round(flower_rules.MultiKrum):
        assert_near(after, np.average(theirs, 0, [1, 2, 3, 0, 10]))


def as_reply(model, examples):
    metrics = MetricRecord({"num-examples": examples})
    return Message(RecordDict({"arrays": ArrayRecord(model), "metrics": metrics}), 0, "train")


ADAPTIVE = {"beta_1": 0.8, "beta_2": 0.95, "tau": 0.01}


@pytest.mark.parametrize("count", [1, 4, 7])
@pytest.mark.parametrize(
    ("rule", "ours", "theirs"),
    [
        ("FedAvgM", {"lr": 0.7}, {"server_learning_rate": 0.7, "server_momentum": 0.5}),
        ("FedAvgM", {"lr": 0.7, "momentum": 0.0}, {"server_learning_rate": 0.7}),
        ("FedAdam", {"lr": 0.1, **ADAPTIVE}, {"eta": 0.1, **ADAPTIVE}),
        ("FedYogi", {"lr": 0.1, **ADAPTIVE}, {"eta": 0.1, **ADAPTIVE}),
        ("FedMedian", {}, {}),
        ("FedTrimmedAvg", {"trim": 0.3}, {"beta": 0.3}),
        ("MultiKrum", {"malicious": 0.25}, {}),
    ],
)
def test_it_gives_what_flowers_class_gives(rule, ours, theirs, count):
    sizes = range(1, count + 1)
    server = opened(getattr(flower_rules, rule), sizes, **ours)
    if rule == "MultiKrum":
        dropped = {1: 0, 4: 1, 7: 2}[count]
        theirs = {"num_malicious_nodes": dropped, "num_nodes_to_select": count - dropped}
    reference, expected = (
        getattr(flower, rule)(fraction_train=0, **theirs),
        ArrayRecord(server.initial),
    )
    for number in range(1, 6):
        models = [random_weights(10 * number + client) for client in range(count)]
        reference.configure_train(number, expected, ConfigRecord(), grid=None)
        expected, _ = reference.aggregate_train(number, list(map(as_reply, models, sizes)))
        play_round(server, {client: {"model": model} for client, model in enumerate(models)})
        assert server.global_model().keys() == expected.keys()
        for name, tensor in server.global_model().items():
            assert_near(tensor, expected[name].numpy())


@pytest.mark.parametrize("far", [1e6, 1e30])
def test_a_huge_outlier_does_not_hide_a_small_one_from_multikrum(far):
    server = opened(flower_rules.MultiKrum, [1] * 7, malicious=0.25)
    shifts = [far, 1.0, 0.01, 0.02, 0.03, 0.04, 0.05]
    models = [{name: t + shift for name, t in server.initial.items()} for shift in shifts]
    play_round(server, {client: {"model": model} for client, model in enumerate(models)})
    assert_near(server.global_model()[NAME], server.initial[NAME] + 0.03)


@pytest.mark.parametrize(
    ("clients", "keys", "fewest"),
    [
        (5, {"participation": 0.8}, 4),
        (10, {"participation": (0.3, 1.0)}, 3),
        (2, {"at_least_one": True}, 2),
    ],
)
def test_a_trim_that_trims_nobody_is_refused(clients, keys, fewest):
    with pytest.raises(UsageError, match=f"of {fewest} clients a round trims nobody"):
        opened(flower_rules.FedTrimmedAvg, [1] * clients, **keys).check({})


@pytest.mark.parametrize(("at_least_one", "mean"), [(True, 2.5), (False, 26.5)])
def test_a_round_that_is_short_of_replies_is_still_trimmed(at_least_one, mean):
    server = opened(flower_rules.FedTrimmedAvg, [1] * 5, at_least_one=at_least_one)
    server.check({})
    models = [{name: t + by for name, t in server.initial.items()} for by in (1, 2, 3, 100)]
    play_round(server, {client: {"model": model} for client, model in enumerate(models)})
    torch.testing.assert_close(server.global_model()[NAME], server.initial[NAME] + mean)
