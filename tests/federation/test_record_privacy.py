"""Whole runs under a budget for each record."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.engines.local import FIRST_NODE_ID
from fedweave.errors import RunError
from fedweave.federation.requests import Train
from fedweave.strategies.loading import build_client_half
from fedweave.training import dp_sgd
from tests.support.audit import epsilon_lower_bound, plant_images
from tests.support.divergences import gaussian_epsilon, renyi_epsilon
from tests.support.federation import TappedGrid, is_training, run_on
from tests.support.runs import (
    NORMED,
    SMALL,
    STRATEGIES,
    metrics,
    mostly_exhaustive,
    refusal,
    run,
    summary,
)

QUICK = ("strategy=fedavg", f"model={NORMED}", "train.steps=1")
PRIVATE = (*QUICK, "privacy.epsilon=3")
ASKING_AGAIN = ("quorum=1", "deadline=600")  # without a deadline, a lost reply stops the run
BEARING = [
    *("apple", "cfl", "ditto", "fedadam", "fedamp", "fedapa", "fedapa_plus", "fedavg", "fedavg_ft"),
    *("fedavgm", "fedbabu", "fedbn", "fedmedian", "fedper", "fedprior", "fedprox", "fedtrimmedavg"),
    *("fedyogi", "moon", "multikrum", "pfedgraph", "pfedhn", "pfedla", "scaffold", "fedapa_prior"),
]


class Listening(TappedGrid):
    """Notes the noise that each client is asked for, and loses the replies that `loses` names."""

    def __init__(self, loses=lambda client, request: False):
        super().__init__(4, self._note)
        self.noises, self._loses = [[] for _ in range(4)], loses

    def _note(self, message, reply):
        if not is_training(message):
            return reply
        client, request = message.metadata.dst_node_id - FIRST_NODE_ID, Train.read(message)
        self.noises[client].append(request.noise)
        return None if self._loses(client, request) else reply


def interrupting(server_round):
    def loses(client, request):
        if (client, request.server_round) == (3, server_round):
            raise KeyboardInterrupt

    return loses


def resume(*changes):
    assert main(["resume", "run", "engine.workers=0", *changes]) == 0


def test_the_printed_epsilon_is_that_of_what_the_busiest_client_was_asked():
    keys = "participation=0.5", "rounds=6", "train.steps=4"
    run_on(grid := Listening(), "run", *PRIVATE, *keys)
    busiest = max(grid.noises, key=len)
    assert len(busiest) < 6
    expected = renyi_epsilon(Counter((noise, 0.25) for noise in busiest * 4))
    assert 2.96 < expected <= summary("run")["privacy"]["epsilon"] <= 3
    assert [record["train_loss"] for record in metrics("run")] == [None] * 6


def test_a_repeated_attempt_counts_and_the_rest_gets_more_noise():
    grid = Listening(lambda client, asked: (client, asked.server_round, asked.attempt) == (0, 2, 1))
    run_on(grid, "run", *PRIVATE, *ASKING_AGAIN)
    first, lost, again, last = grid.noises[1]
    assert first == lost < again == last
    spent = summary("run")["privacy"]["epsilon"]
    assert spent == pytest.approx(gaussian_epsilon(grid.noises[1]), rel=1e-6)
    assert 2.99 < spent <= 3


def test_a_run_whose_last_round_is_lost_ends_within_its_budget_and_says_so(capsys):
    grid = Listening(lambda client, asked: (client, asked.server_round) == (0, 3))
    with pytest.raises(RunError, match=r"privacy.epsilon=3 is spent.*Resume"):
        run_on(grid, "run", *PRIVATE, *ASKING_AGAIN)
    assert len(grid.noises[0]) == 3
    resume("deadline=null")
    assert [(r["sampled"], r.get("unpaid")) for r in metrics("run")[1:]] == [(4, None), (0, 4)]
    assert metrics("run")[-1]["accuracy"] == metrics("run")[-2]["accuracy"]
    assert summary("run")["privacy"]["unpaid_rounds"] == [3]
    assert summary("run")["privacy"]["epsilon"] <= 3
    assert "could not pay for all clients in rounds [3]" in capsys.readouterr().out
    resume()


def test_a_resume_counts_the_round_that_was_killed_and_adds_no_rounds(capsys):
    with pytest.raises(KeyboardInterrupt):
        run_on(grid := Listening(interrupting(2)), "run", *PRIVATE)
    assert "spread over its 3 rounds" in refusal(capsys, "resume", "run", "rounds=4")
    resume()
    noises = grid.noises[3] + [record["noise_multiplier"] for record in metrics("run")[1:]]
    assert len(noises) == 4
    assert summary("run")["privacy"]["epsilon"] == pytest.approx(gaussian_epsilon(noises), rel=1e-6)
    assert gaussian_epsilon(noises) <= 3


def test_a_masked_run_that_is_killed_in_its_last_round_ends_within_its_budget():
    with pytest.raises(KeyboardInterrupt):
        run_on(Listening(interrupting(3)), "run", *PRIVATE, "secure=true")
    resume()
    assert [record.get("unpaid") for record in metrics("run")] == [None, None, 4]
    assert 2.99 < summary("run")["privacy"]["epsilon"] <= 3


def test_a_budget_that_dropouts_spend_in_the_first_round_is_named_and_no_resume_is_advised(capsys):
    keys = "strategy=closed_form", "secure=true", "privacy.epsilon=2", "faults.dropout=0.4"
    spent = []
    for command in (["run", *SMALL, *keys, "clients=5", "out=run"], ["resume", "run"]):
        assert main([*command, "engine.workers=0"]) == 1
        error = capsys.readouterr().err.partition("Error: ")[2]
        assert "privacy.epsilon=2 is spent" in error
        assert "start a new run" in error
        assert "resume" not in error.lower()
        spent.append(Path("run/checkpoint/privacy.json").read_text())
    assert spent[0] == spent[1]


def test_rounds_that_are_added_under_a_given_noise_are_counted():
    run("run", *QUICK, "privacy.unit=record", "privacy.noise_multiplier=2")
    resume("rounds=5")
    assert metrics("run")[-1]["epsilon"] == pytest.approx(gaussian_epsilon([2] * 5), rel=1e-6)


def test_init_counts_towards_the_budget_or_is_refused(capsys):
    keys = *PRIVATE, "strategy=fedprior"
    run("first", *keys)
    run("plain", *QUICK, "rounds=1")
    command = "run", *SMALL, *keys, "out=second"
    assert "has spent ε 3" in refusal(capsys, *command, "init=first")
    assert "trained without noise" in refusal(capsys, *command, "init=plain")
    assert "hides a client" in refusal(capsys, *command, "init=first", "privacy.unit=client")
    run("second", *keys, "init=first", "privacy.epsilon=5")
    noises = [record["noise_multiplier"] for record in metrics("first") + metrics("second")]
    assert 4.99 < gaussian_epsilon(noises) <= 5
    assert summary("second")["privacy"]["epsilon"] == pytest.approx(gaussian_epsilon(noises))


def test_a_comparison_does_not_tune_by_exact_counts(capsys):
    command = "compare", *SMALL, "privacy.epsilon=3", "strategies=fedprox", "out=compared"
    assert "exact validation counts" in refusal(capsys, *command, "fedprox.mu=0.1,1")


def test_a_subject_at_several_clients_is_refused(capsys):
    images = np.random.default_rng(0).integers(256, size=(60, 8, 8), dtype=np.uint8)
    np.savez("data.npz", x=images, y=np.arange(60) % 2, person=np.arange(60) // 10)
    data = "dataset=npz", "dataset.path=data.npz", "dataset.group_column=person"
    dealt = "partition=iid", "clients=8", "validation=0"  # more clients than subjects
    assert "subjects are at several" in refusal(capsys, "run", *PRIVATE, *data, *dealt)


@pytest.mark.parametrize("strategy", mostly_exhaustive(BEARING, "fedprior", "ditto", "scaffold"))
def test_these_strategies_learn_by_dp_sgd(strategy):
    faint = "privacy.unit=record", "privacy.noise_multiplier=0.01", "privacy.clip=5"
    folder = run("run", *QUICK, *faint, "train.steps=5", "clients=5", f"strategy={strategy}")
    first, *_, last = metrics(folder)
    assert not last["failed"]
    assert last["loss"] < first["loss"]


def test_each_other_strategy_says_why_not(capsys):
    for strategy in sorted(set(STRATEGIES) - {*BEARING, "closed_form", "knn_per", "local"}):
        half = build_client_half(compose_settings([f"strategy={strategy}"]).strategy)
        assert half.obstacle_to_dp_sgd.startswith(("it", "each")), strategy
        assert "does not set" not in half.obstacle_to_dp_sgd, strategy
    command = "run", *SMALL, "privacy.epsilon=1"
    assert "exact class counts" in refusal(capsys, *command, "strategy=fedrod")
    assert "features of every training example" in refusal(capsys, *command, "strategy=knn_per")
    said = refusal(capsys, *command, "strategy=closed_form", "privacy.unit=client")
    assert "strategy=closed_form cannot have privacy.epsilon" in said
    said = refusal(capsys, *command, "strategy=fedbn", "model=resnet18")
    assert said.strip().endswith("Use model.norm=group.")


def test_local_trains_as_without_a_budget_and_its_replies_hold_nothing_of_it():
    replies = []

    def keep(request, reply):
        if is_training(request):
            replies.append(reply.content)
        return reply

    keys = "strategy=local", "rounds=2", "train.steps=1"
    run_on(TappedGrid(4, keep), "run", *keys, "privacy.epsilon=1")
    assert len(replies) == 8
    assert not any(len(record) for each in replies for record in each.array_records.values())
    assert replies[0]["metrics"]["train-loss"] == 0
    assert all(dict(each["metrics"]) == dict(replies[0]["metrics"]) for each in replies)
    resume("rounds=3")
    plain = metrics(run("plain", *keys, "rounds=3"))
    assert [(r["loss"], r["train_loss"], r["epsilon"]) for r in metrics("run")] == [
        (r["loss"], None, 0) for r in plain
    ]
    assert metrics(run("masked", *keys, "privacy.epsilon=1", "secure=true"))[-1]["epsilon"] == 0


@pytest.mark.exhaustive
def test_a_comparison_sets_private_runs_against_training_alone(capsys):
    keys = "strategies=[local,fedavg]", "seeds=[0]", "privacy.epsilon=1,8", "train.steps=1"
    quick = "rounds=1", "jobs=1", "engine.workers=0"
    assert main(["compare", *SMALL, *keys, *quick, "out=compared"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert said.count("training alone") >= 2
    assert "Add local" not in said


def test_a_clients_size_does_not_weigh_in_the_shared_model():
    uploads = []

    def keep(request, reply):
        if is_training(request):
            uploads.append(reply.content["model"]["head.bias"].numpy())
        return reply

    folder = run_on(TappedGrid(4, keep), "run", *PRIVATE, "rounds=1", "train.lr=1")
    assert len(set(summary(folder)["client_images"]["train"])) > 1
    bias = load_file(folder / "models/global.safetensors")["4.bias"]
    np.testing.assert_allclose(bias, np.mean(uploads, axis=0), atol=1e-6)


def test_the_c_kernels_give_the_steps_of_torchs_own():
    keys = "strategy=fedavg", "privacy.unit=record", "privacy.noise_multiplier=1e-9", "rounds=1"
    recipe = "train.steps=3", "train.epochs=3", "train.lr=0.5", "dataset.train_limit=60"
    ours, torchs = (
        load_file(run(out, *keys, *recipe, *kernels) / "models/global.safetensors")
        for out, kernels in {"ours": (), "torchs": ("train.native=false",)}.items()
    )
    for name, weights in torchs.items():
        np.testing.assert_allclose(ours[name], weights, atol=1e-4)


@pytest.mark.parametrize(
    ("cause", "said"),
    [
        ("privacy.clip=100", "likely cause is the noise of privacy.noise_multiplier, which hides"),
        ("train.lr=1e30", "is train.lr too high?"),  # before any noise
    ],
)
def test_a_run_that_diverges_names_the_noise_once_it_has_had_some(cause, said):
    with pytest.raises(RunError, match="The run diverged") as caught:
        run_on(TappedGrid(4), "run", "strategy=fedavg", "privacy.noise_multiplier=1", cause)
    assert said in str(caught.value)


def test_masks_and_faults_go_with_the_noise():
    faults = "faults.corrupt=0.25", "faults.kind=sign_flip"
    last = metrics(run("run", *PRIVATE, "secure=true", *faults))[-1]
    assert (last["failed"], summary("run")["masked"]) == (0, True)
    assert 2.99 < last["epsilon"] <= 3


def audited(*keys):
    """Train one client on planted images, and score them and as many others in the saved model."""
    is_in, labels = plant_images("planted.npz")
    data = "dataset=npz", "dataset.path=planted.npz", "clients=1", "validation=0", "rounds=2"
    recipe = "train.epochs=1", "train.momentum=0", "train.lr=0.001", "train.batch_size=4096"
    model = "model=tests.support.audit.marking_network", "strategy=fedavg", "privacy.epsilon=2"
    weights = load_file(run("run", *keys, base=data + recipe + model) / "models/global.safetensors")
    head = weights["1.weight"][:, 0]
    scores = weights["0.marks"] * np.sign(head[labels] - head[1 - labels])
    return scores[is_in], scores[~is_in], summary("run")["privacy"]["epsilon"]


@pytest.mark.parametrize("steps", mostly_exhaustive([1, 4], 1))
def test_an_audit_with_planted_examples_finds_no_epsilon_above_the_stated_one(steps):
    inside, outside, stated = audited(f"train.steps={steps}")
    assert epsilon_lower_bound(inside, outside, 1e-5) <= stated <= 2
    # A sharper look: ε = 2 lets the scores differ by 0.50 deviations. The standard error is 0.03.
    assert 0.15 < (inside.mean() - outside.mean()) / outside.std() < 0.66


def test_that_audit_finds_the_leak_when_the_noise_is_cut(monkeypatch):
    secret_normal = dp_sgd.secret_normal
    monkeypatch.setattr(dp_sgd, "secret_normal", lambda count: secret_normal(count) / 10)
    inside, outside, stated = audited("train.steps=1")
    assert epsilon_lower_bound(inside, outside, 1e-5) > stated
