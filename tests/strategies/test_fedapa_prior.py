"""FedAPA Prior: each of its equations, and what they give together."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fedweave.errors import UsageError
from fedweave.strategies import fedapa_prior
from fedweave.strategies.fedapa_prior import FedAPAPrior, FedAPAPriorClient
from tests.support.by_hand import EXAMPLES, moved, vector
from tests.support.learning import learner_for, opened, play_round, random_weights, tiny_network
from tests.support.runs import metrics, refusal, run

START = random_weights(0)


def play_steps(server, steps):
    """Play a round in which each of these clients moves its head's bias by three numbers."""
    play_round(server, {k: {"model": moved(server.send(k)["model"], *steps[k])} for k in steps})


def position(model):
    return (model["head.bias"] - START["head.bias"]).tolist()


class OneByOne:
    """The rule in float64, with a loop for every index."""

    def __init__(self, sizes):
        self.n, self.known, self.rounds = sizes, set(), 0
        self.w = np.tile(vector(START).double().numpy(), (len(sizes), 1))
        self.v, self.served = 0 * self.w, self.w.copy()
        self.scores = np.zeros((len(sizes), len(sizes)))

    def update(self, trained):
        n, w = self.n, self.w.copy()
        change = {i: trained[i] - w[i] for i in trained}
        for i in trained:
            for peers in (trained.keys() - {i}, self.known - trained.keys()):
                ways = {j: trained.get(j, w[j]) - w[i] for j in peers}
                g = {j: cos(change[i], way) for j, way in ways.items()}
                for j in peers:
                    self.scores[[i, j], [j, i]] += 8 / 2 * (g[j] - np.mean([*g.values()]) + 0.02)
        self.scores, self.known = self.scores.clip(-1, 0.3), self.known | trained.keys()
        for i in range(len(n)):
            trust = {j: min(1, 1 + self.scores[i, j]) for j in trained}
            total, reach = sum(n[j] * trust[j] for j in trained), max(trust.values())
            a = {j: n[j] * trust[j] / total for j in trained if total}
            share = 1 / sum(a[j] ** 2 / n[j] for j in a) / sum(n[j] for j in a) if a else 0
            beta = 0.75 * share**0.5
            self.v[i] = beta * self.v[i] + reach * sum(a[j] * change[j] for j in a)
            self.w[i] += reach * sum(a[j] * (trained[j] - w[i]) for j in a) + beta * self.v[i]
        kept = self.rounds / (self.rounds + 4)
        self.served, self.rounds = kept * self.served + (1 - kept) * self.w, self.rounds + 1


def cos(one, other):
    lengths = np.linalg.norm(one) * np.linalg.norm(other)
    return one @ other / lengths if lengths else 0


def test_the_server_follows_its_equations_as_clients_come_and_go(monkeypatch):
    monkeypatch.setattr(fedapa_prior, "STRETCH", 7)
    sizes, random = [3, 8, 5, 1, 6, 4], torch.Generator().manual_seed(0)
    server, expected = opened(FedAPAPrior, sizes, lr=8.0), OneByOne(sizes)
    for cohort in ([0, 1, 2, 3], [1, 2, 4], [0], [0, 3, 4], [2, 5], range(6), [0, 2, 3], [1, 5]):
        trained = {
            k: {
                name: tensor + torch.randn(tensor.shape, generator=random)
                for name, tensor in server.send(k)["model"].items()
            }
            for k in cohort
        }
        play_round(server, {k: {"model": model} for k, model in trained.items()})
        expected.update({k: vector(model).double().numpy() for k, model in trained.items()})
        for send, rows in ((server.send, expected.w), (server.send_for_scoring, expected.served)):
            found = [vector(send(k)["model"]) for k in range(6)]
            np.testing.assert_allclose(found, rows, atol=2e-3)
    weights = (1 + expected.scores).clip(max=1) * sizes
    np.testing.assert_allclose(server.mixing(), weights / weights.sum(1, keepdims=True), atol=1e-4)
    assert (expected.scores.min(), expected.scores.max()) == (-1, 0.3)


def test_one_step_of_the_scores():
    """Client 0's cosines are 1 and 0, so 0.5 and −0.5 about their mean. Client 2's are both 0."""
    server = opened(FedAPAPrior, [1, 1, 2], lr=2.0, goodwill=0.05, momentum=0.0)
    play_steps(server, {0: (1, 0, 0), 1: (1, 0, 0), 2: (0, 1, 0)})
    assert_close(server.trust(), torch.tensor([[1, 1, 0.6], [1, 1, 0.6], [0.6, 0.6, 1]]))
    assert position(server.send(0)["model"]) == pytest.approx([2 / 3.2, 1.2 / 3.2, 0], abs=1e-6)
    assert server.figures() == {"trust": pytest.approx(7.4 / 9)}


def test_peers_that_agree_take_torchs_nesterov_steps_and_are_served_their_moving_average():
    server = opened(FedAPAPrior, [1, 3], average=0.4)
    where = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([where], lr=1, momentum=0.75, nesterov=True)
    averaged, random = torch.zeros(3), np.random.default_rng(0)
    for kept in (0, 1 / 5, 2 / 6, 0.4, 0.4):
        steps = random.normal(size=(2, 3))
        play_steps(server, dict(enumerate(steps)))
        where.grad = -torch.tensor((steps[0] + 3 * steps[1]) / 4).float()
        optimizer.step()
        averaged = kept * averaged + (1 - kept) * where.detach()
        assert_close(server.send(1), {"model": moved(START, *where.tolist())})
        assert_close(server.send_for_scoring(1), {"model": moved(START, *averaged.tolist())})
    assert server.mixing().tolist() == [[0.25, 0.75]] * 2


def divided(first, second, absent=0, **keys):
    """Return a server after a round in which two camps of these sizes went their own ways."""
    server = opened(FedAPAPrior, [1] * (first + second + absent), **{"momentum": 0.0} | keys)
    play_steps(server, dict(enumerate([(1, 0, 0)] * first + [(0, 1, 0)] * second)))
    return server


def test_the_momentum_falls_with_the_root_of_the_share_of_the_images():
    server = divided(9, 16, momentum=0.5)
    assert position(server.send(0)["model"]) == pytest.approx([1.3, 0, 0], abs=1e-6)
    assert position(server.send(9)["model"]) == pytest.approx([0, 1.4, 0], abs=1e-6)


def test_an_absent_client_follows_its_peers_and_keeps_its_model_among_strangers():
    server = divided(3, 3)
    play_steps(server, {0: (1, 0, 0)})
    assert position(server.send(1)["model"]) == pytest.approx([2, 0, 0], abs=1e-6)
    assert position(server.send(3)["model"]) == pytest.approx([0, 1, 0], abs=1e-6)


def test_a_late_client_starts_from_the_mean_and_finds_its_peers_in_their_absence():
    server = divided(3, 3, absent=1)
    assert position(server.send(6)["model"]) == pytest.approx([0.5, 0.5, 0], abs=1e-6)
    play_steps(server, {6: (-0.5, 0.5, 0)})
    assert server.mixing()[6].tolist() == [0, 0, 0, 0.25, 0.25, 0.25, 0.25]


@pytest.mark.parametrize(("smaller", "offered"), [(3, [[0, 1, 0], [1, 0, 0]]), (2, [[0, 1, 0]])])
def test_a_newcomer_is_offered_the_model_of_each_camp_of_three_or_more(smaller, offered):
    server = divided(smaller, 4, absent=5)
    found = list(map(position, server.send_to_newcomer().values()))
    np.testing.assert_allclose(found, offered, atol=1e-6)
    assert_close(server.global_model(), server.send_to_newcomer()["model"])


def test_a_newcomer_chooses_by_its_loss_under_its_prior():
    """A model that favours its commonest class would count the prior twice."""
    learner = learner_for(tiny_network(), EXAMPLES.select(np.array([0, 3, 6, 9, 1, 2])))
    blind = {name: 0 * tensor for name, tensor in START.items()}
    received = {"model": moved(blind, np.log(4), 0, 0), "model 1": blind}
    client = FedAPAPriorClient(smoothing=0.1, blend=0.0)
    shares = torch.tensor([4.1, 1.1, 1.1]) / 6.3
    assert_close(client.serve_newcomer(learner, received).weights, moved(blind, *shares.log()))

    learner.data = replace(learner.data, train=EXAMPLES.select(np.array([], np.int64)))
    found = client.serve_newcomer(learner, received).weights["head.bias"].softmax(dim=0)
    assert_close(found, torch.tensor([4, 1, 1]) / 6)  # without images, it takes the first


def test_batchnorms_statistics_are_mixed_but_are_no_evidence_and_take_no_momentum():
    server = opened(FedAPAPrior, [1, 1, 2], tiny_network(norm=True))
    variance, batches = "body.2.running_var", "body.2.num_batches_tracked"

    def with_statistics(value, count):
        changed = {variance: torch.full((5,), value), batches: torch.tensor(count)}
        return {"model": server.initial | changed}

    play_round(server, {k: with_statistics(*v) for k, v in enumerate([(0.1, 4), (0.1, 4), (3, 9)])})
    assert_close(server.send(0), with_statistics(1.55, 6))


def test_what_was_sent_is_not_changed_by_a_later_round():
    server = opened(FedAPAPrior, [1, 1])
    sent = [server.send(0)["model"], server.global_model()]
    play_steps(server, {0: (1, 0, 0)})
    assert_close(sent, [START, START])


def test_too_many_clients_are_refused_before_anything_is_allocated():
    server = replace(opened(FedAPAPrior, [1]), clients=10**6)
    with pytest.raises(UsageError, match="three models for each of 1000000 clients"):
        server.check(START)


@pytest.mark.parametrize("key", ["max_groups", "contrast"])
def test_the_keys_of_hard_groups_are_refused(key, capsys):
    message = refusal(capsys, "run", "strategy=fedapa_prior", f"strategy.{key}=1")
    assert f"strategy.{key} is not a setting" in message


@pytest.mark.slow
@pytest.mark.exhaustive
def test_it_finds_hidden_groups_under_label_skew_and_none_where_there_are_none():
    base = ("strategy=fedapa_prior", "clients=10", "partition.alpha=0.5", "rounds=12", "device=cpu")
    assert metrics(run("plain", "eval.every=12", base=base))[-1]["trust"] > 0.7
    grouped = run("grouped", "eval.every=12", "partition.groups=2", base=base)
    within = np.load(grouped / "mixing.npy") * np.kron(np.eye(2), np.ones((5, 5)))
    assert within.sum(axis=1).min() > 0.9


@pytest.mark.parametrize(("clients", "is_told"), [(2, True), (3, False)])
def test_a_run_is_told_if_its_rounds_are_too_small_to_learn_weights(clients, is_told, caplog):
    server = opened(FedAPAPrior, [4] * clients)
    caplog.clear()
    server.check(server.initial)
    assert ("learns no weights" in caplog.text) == is_told
