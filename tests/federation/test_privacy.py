"""Client-level differential privacy."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.errors import RunError, UsageError
from fedweave.federation.privacy import noisy_average, sample_in_secret
from fedweave.models.network import Layout
from fedweave.store.run_folder import RunFolder
from fedweave.store.served_round import served_round
from fedweave.strategies.base.server import validate_strategy
from fedweave.strategies.loading import build_server_half
from tests.support.divergences import gaussian_epsilon, renyi_epsilon
from tests.support.federation import TappedGrid, run_on, validating_as
from tests.support.learning import tiny_network
from tests.support.runs import (
    SMALL,
    STRATEGIES,
    metrics,
    refusal,
    run,
    saved_bits,
    summary,
    words_for,
)

PRIVATE = ("strategy=fedavg", "privacy.noise_multiplier=1.2", "privacy.clip=0.01")
MANY = ("clients=40", "partition.alpha=100", "partition.min_size=1")
AVERAGING = {
    *("fedavg", "fedavg_ft", "fedprox", "moon", "fedper", "fedrep", "fedbn", "ditto", "fedphp"),
    *("fedala", "fedrod", "fedavgm", "fedadam", "fedyogi", "fedbabu", "pfedme"),
    *("per_fedavg", "fedprior"),
}


def test_updates_are_clipped_as_a_whole_and_divided_by_the_expected_number():
    current = {"a": torch.ones(1), "b": torch.ones(1)}
    changes = [(30.0, 40.0), (0.3, 0.0)]  # of lengths 50 and 0.3
    trained = [{"a": torch.tensor([1 + a]), "b": torch.tensor([1 + b])} for a, b in changes]
    mean = noisy_average(current, trained, 4, noise=1e-9, clip=1)
    assert [float(mean[name]) for name in "ab"] == pytest.approx([1 + 0.9 / 4, 1 + 0.8 / 4])


def test_the_noise_is_gaussian_with_the_stated_deviation():
    noise = noisy_average({"w": torch.zeros(200_000)}, [], 5, noise=3, clip=0.5)["w"].numpy()
    assert stats.kstest(noise, stats.norm(scale=3 * 0.5 / 5).cdf).statistic < 0.008  # p ≈ 1e-11


def test_each_client_is_drawn_on_its_own():
    sizes = [len(sample_in_secret(range(100), 0.2)) for _ in range(2000)]
    assert np.mean(sizes) == pytest.approx(20, abs=0.7)
    assert np.var(sizes) == pytest.approx(16, abs=4)


def test_the_same_seed_gives_other_noise_and_other_clients():
    first, second = (run(out, *PRIVATE, "participation=0.5", "rounds=16") for out in "ab")
    assert saved_bits(first) != saved_bits(second)
    assert [r["sampled"] for r in metrics(first)] != [r["sampled"] for r in metrics(second)]


def test_a_round_without_clients_still_adds_its_noise():
    folder = run("run", *PRIVATE, "participation=1e-9", "privacy.clip=1e-10", "rounds=1")
    assert (metrics(folder)[0]["sampled"], metrics(folder)[0]["train_loss"]) == (0, None)
    weights = load_file(folder / "models" / "global.safetensors")["fc1.weight"]
    # Initial weights are uniform within ±1/12, and the noise is 1.2e-10 / (1e-9 · 4).
    assert float(weights.var()) == pytest.approx(1 / 12**2 / 3 + 0.03**2, rel=0.05)


def test_a_round_whose_clients_all_drop_out_goes_on():
    records = metrics(run("run", *PRIVATE, "faults.dropout=0.999999"))
    assert [(record["failed"], record["train_loss"]) for record in records] == [(4, None)] * 3


def test_the_budget_is_carried_across_a_resume_and_a_replayed_round_counts(capsys):
    def interrupt(request, reply):
        if (request.metadata.message_type, request.metadata.group_id) == ("evaluate", "2"):
            raise KeyboardInterrupt  # the clients have just been sent round 2's noisy model
        return reply

    with pytest.raises(KeyboardInterrupt):
        run_on(TappedGrid(4, interrupt), "run", *PRIVATE)
    assert main(["resume", "run", "engine.workers=0"]) == 0
    expected = [gaussian_epsilon([1.2] * releases) for releases in (1, 3, 4)]
    assert [record["epsilon"] for record in metrics("run")] == pytest.approx(expected, rel=1e-6)
    spent = {"epsilon": metrics("run")[-1]["epsilon"], "delta": 1e-5, "releases": 4}
    outside = ["scores", "sizes", "personal models"]
    assert summary("run")["privacy"] == spent | {"unit": "client", "outside_epsilon": outside}
    Path("run/checkpoint/privacy.json").unlink()
    assert "the privacy spent is not known" in refusal(capsys, "resume", "run", "rounds=5")


@pytest.mark.parametrize("strategy", [each for each in STRATEGIES if each != "knn_per"])
def test_averaging_strategies_learn_in_private_and_the_others_say_why_not(strategy):
    faint = (*words_for(strategy), "privacy.noise_multiplier=0.001", "eval.every=3")
    if strategy in AVERAGING:
        records = metrics(run("run", *faint))
        assert records[-1]["epsilon"] > records[0]["epsilon"]
        assert records[-1]["train_loss"] != records[0]["train_loss"]
        return
    network = tiny_network()
    server = build_server_half(compose_settings(faint), Layout.of(network))
    with pytest.raises(UsageError, match=r"cannot have privacy.noise_multiplier: its \w+"):
        validate_strategy(server, network.state_dict())


def test_refusals_come_before_the_run(capsys):
    command = ("run", *SMALL, *PRIVATE, "out=run")
    assert "keeps each client's own model" in refusal(capsys, *command, "strategy=fedapa")
    assert "model.norm=group" in refusal(capsys, *command, "model=resnet18")
    assert "features of every training example" in refusal(capsys, *command, "strategy=knn_per")
    assert "clip each upload" in refusal(capsys, *command, "secure=true")
    assert "exact validation counts" in refusal(capsys, *command, "eval.patience=2")
    assert not Path("run").exists()


def test_a_budget_sets_the_noise_that_is_added():
    keys = "strategy=fedavg", "privacy.epsilon=2", "privacy.unit=client", "participation=0.25"
    records = metrics(run("run", *keys, "privacy.clip=0.05", "faults.dropout=0.999999"))
    (noise,) = {record["noise_multiplier"] for record in records}
    assert 1.97 < renyi_epsilon({(noise, 0.25): 3}) <= records[-1]["epsilon"] <= 2
    weights = load_file("run/models/global.safetensors")["fc1.weight"]
    assert float(weights.var()) == pytest.approx(1 / 12**2 / 3 + 3 * (0.05 * noise) ** 2, rel=0.05)


def test_a_quorum_claims_nothing_from_sampling():
    folder = run("run", *PRIVATE, "participation=0.5", "quorum=0.5")
    assert metrics(folder)[-1]["epsilon"] == pytest.approx(gaussian_epsilon([1.2] * 3), rel=1e-6)


def test_a_draw_that_replaces_a_failed_one_claims_nothing_from_sampling():
    def spoil(request, reply):
        if request.metadata.message_type == "train":
            reply.content["metrics"]["train-loss"] = float("nan")
        return reply

    with pytest.raises(RunError, match="diverged in round 1"):
        run_on(TappedGrid(40, spoil), "run", *PRIVATE, *MANY, "participation=0.5", "rounds=2")
    assert main(["resume", "run", "engine.workers=0"]) == 0
    expected = renyi_epsilon({(1.2, 1.0): 1, (1.2, 0.5): 1})
    assert metrics("run")[-1]["epsilon"] == pytest.approx(expected, rel=0.01)


def test_exact_validation_counts_do_not_choose_the_round_that_is_served(capsys):
    folder = run_on(TappedGrid(4, validating_as(1, 0, 0)), "run", *PRIVATE)
    assert [record["validation_accuracy"] for record in metrics(folder)] == [1, 0, 0]
    assert served_round(RunFolder(folder)).number == 3
    assert not (folder / "models" / "best").exists()
    assert "It does not cover the scores" in (printed := capsys.readouterr().out)
    assert "validation" not in printed.replace(str(folder), "")
    assert "is private" in refusal(capsys, "export", "run", "--round", "best", "--out", "m.onnx")
