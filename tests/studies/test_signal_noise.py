import math
import sys
from itertools import islice
from statistics import fmean

import pytest
import torch

from fedweave.cli.main import main
from fedweave.studies.records import Records
from fedweave.studies.signal_noise.data import (
    Samples,
    client_labels,
    draw_samples,
    misalign,
    random_filters,
)
from fedweave.studies.signal_noise.experiments import add_fitted_bound, bound_exponent
from fedweave.studies.signal_noise.networks import Networks, error_rate
from fedweave.studies.signal_noise.settings import SignalNoiseSettings
from tests.studies.support import ordinary_rounds, study, table


@pytest.fixture(scope="module")
def default():
    return SignalNoiseSettings.compose([])


def start_of(settings, seed, h, angle=0):
    data = draw_samples(settings, client_labels(settings, h), seed, "data", angle)
    return random_filters(settings, seed), data


def logistic_loss(weights, data, rows=slice(None)):
    labels = data.labels[rows]
    patches = torch.stack([labels[:, None] * data.signal, data.noise[rows]])
    plus, minus = ((patches @ side.T).relu().sum(0).mean(1) for side in weights)
    return torch.log(1 + torch.exp(-labels * (plus - minus))).mean()


@pytest.mark.parametrize("tau", [1, 12])
def test_weights_rebuilt_from_gamma_and_p_are_those_of_ordinary_fedavg(default, tau):
    starts = [start_of(default, 0, h=0), start_of(default, 1, h=0.3, angle=40)]
    networks = Networks(starts, clients=2, lr=0.5)
    *_, state = islice(networks.rounds(tau), 4)
    for at, (first, data) in enumerate(starts):
        expected = ordinary_rounds(
            first,
            lambda weights, rows, data=data: logistic_loss(weights, data, rows),
            clients=torch.arange(20).split(10),
            steps=tau,
            lr=0.5,
            rounds=4,
        )
        signal = state["gamma"][at][..., None] * data.signal / data.signal.norm() ** 2
        noise = state["p"][at] @ (data.noise / data.noise.norm(dim=1, keepdim=True) ** 2)
        rebuilt = first + torch.stack([signal[0], -signal[1]]) + noise
        assert (expected - first).norm() > 0.1
        torch.testing.assert_close(rebuilt, expected, rtol=0, atol=1e-9)
        torch.testing.assert_close(networks.weights(state)[at], expected, rtol=0, atol=1e-9)


def test_each_network_of_a_batch_ends_at_the_loss_as_it_would_alone(default):
    starts = [start_of(default, 0, h=0), start_of(default, 1, h=0.5)]
    starts[0] = misalign(starts[0][0] * 10, starts[0][1].signal, 1), starts[0][1]
    together = Networks(starts, 2, lr=1.0).train(tau=10, target=0.2, max_rounds=100)
    assert together[0].rounds != together[1].rounds
    for start, network in zip(starts, together, strict=True):
        (alone,) = Networks([start], 2, lr=1.0).train(10, 0.2, 100)
        assert logistic_loss(network.weights, start[1]) == pytest.approx(0.2, abs=1e-6)
        assert (network.rounds, network.reached) == (alone.rounds, True)
        torch.testing.assert_close(network.weights, alone.weights)


@pytest.mark.parametrize("h", [0, 0.2, 0.5])
def test_the_data_has_the_heterogeneity_and_the_geometry_asked_for(default, h):
    _, data = start_of(default, 0, h, angle=60)
    rarer = [min((own > 0).sum(), (own < 0).sum()) for own in data.labels.split(10)]
    assert (sum(rarer), data.labels.sum()) == (20 * h, 0)
    assert data.signal[:2].tolist() == pytest.approx([0.5**0.5 / 2, 1.5**0.5 / 2])
    assert (data.noise @ data.signal).abs().max() < 1e-12
    assert data.noise.var() == pytest.approx(0.1, rel=0.06)


def test_misaligning_only_mirrors_filters(default):
    first, data = start_of(default, 0, 0)
    mirrored = misalign(first, data.signal, 0.3)
    assert ((mirrored[0, :, 0] < 0).sum(), (mirrored[1, :, 0] > 0).sum()) == (3, 3)
    torch.testing.assert_close(mirrored.abs(), first.abs())


def test_the_error_counts_the_samples_whose_noise_outweighs_the_signal():
    weights = torch.tensor([[[1.0, 0.0]], [[-1.0, 1.0]]])  # f = y − ReLU(ξ₂), or less if y = −1
    noise = torch.tensor([[0, 2.0], [0, 0.5], [0, 2.0], [0, -3.0]])
    data = Samples(torch.tensor([1.0, 0.0]), noise, torch.tensor([1.0, 1.0, -1.0, 1.0]))
    assert error_rate(weights, data) == 0.25


def test_the_bound_and_its_fitted_constant(default):
    # n/d = 0.1 and SNR² = 0.025. Half the filters learn 0.2 + 0.8 / 4 of the signal.
    assert bound_exponent(default, 0.5, 0.2, 4) == pytest.approx(0.1 * (0.025 * 0.7) ** 2)
    grid = Records(
        {"misaligned": share, "h": 0.5, "tau": 10**9, "test_error": error}
        for share, error in ((0, math.exp(-8)), (1, math.exp(-1)))
    )
    add_fitted_bound(default, grid)  # the second has a quarter of the exponent, and is the tighter
    assert grid.column("fitted_bound") == pytest.approx([math.exp(-4), math.exp(-1)])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_local_steps_cost_only_misaligned_filters_and_pretraining_aligns_them():
    overrides = ("misaligned=0,1", "h=0", "tau=1,100", "seeds=0,1", "angles=0,180")
    out = study("signal_noise", "<b>out", *overrides)
    rows = table(out / "results.csv")

    def error(share, tau):
        cell = (row for row in rows if (row["misaligned"], row["tau"]) == (share, tau))
        return fmean(float(row["test_error"]) for row in cell)

    assert list(rows[0])[:5] == ["misaligned", "h", "tau", "seed", "test_error"]
    assert [float(row["train_loss"]) for row in rows] == pytest.approx([0.1] * 8, abs=1e-6)
    assert abs(error("0.0", "100") - error("0.0", "1")) < 0.005
    assert error("1.0", "100") - error("1.0", "1") > 0.04
    angles = table(out / "angles.csv")
    shares = {(row["angle"], row["misaligned"]) for row in angles if row["start"] != "random"}
    assert shares == {("0.0", "0.0"), ("180.0", "1.0")}
    filters = [row for row in table(out / "decomposition.csv") if row["tau"] == "100"]
    assert {row["gamma"] for row in filters if row["round"] == "0"} == {"0.0"}
    assert all(float(row["gamma"]) > 0.3 for row in filters[-20:])
    page = (out / "report.html").read_text(encoding="utf-8")
    assert (page.count("<img"), page.count("<b>")) == (3, 0)
    assert "up to constants" in page


def test_without_pandas_only_the_plots_are_left_out(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pandas", None)
    out = study(
        "signal_noise", "out", "misaligned=0", "h=0", "tau=5", "seeds=0", "angles=0", "lr=2"
    )
    assert 'The plots need pandas. In the checkout, run: pip install ".[plots]"' in caplog.text
    page = (out / "report.html").read_text(encoding="utf-8")
    assert (page.count("<table>"), page.count("<img")) == (2, 0)


def test_a_loss_that_is_not_reached_gives_no_test_error(capsys):
    overrides = ["misaligned=0", "h=0", "tau=1", "seeds=0", "max_steps=5", "out=out"]
    assert main(["study", "signal_noise", *overrides]) == 1
    assert "max_steps=5" in capsys.readouterr().err
    assert [(row["test_error"], row["rounds"]) for row in table("out/results.csv")] == [("", "5")]
