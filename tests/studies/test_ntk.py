import math
from itertools import islice

import pytest
import torch
from torch.nn.functional import normalize

from fedweave.studies.ntk.data import load_problems
from fedweave.studies.ntk.experiments import Descent, grams_at
from fedweave.studies.ntk.kernel import (
    Schedule,
    generalization_term,
    infinite_gram,
    infinite_width_residuals,
    smallest_eigenvalue,
)
from fedweave.studies.ntk.network import WideNetwork
from fedweave.studies.ntk.settings import NtkSettings
from tests.studies.support import ordinary_rounds, study, table

INPUTS = normalize(torch.randn(6, 9, generator=torch.Generator().manual_seed(0)).double())
LABELS = torch.tensor([1.0, -1, -1, 1, 1, 1]).double()
SMALL = (
    *("seeds=0", "samples=12", "width=512", "clients=2,6", "local_steps=2", "lr=0.3"),
    *("drift.widths=32,2048", "drift.clients=2", "generalization.samples=24"),
)


def test_the_closed_form_by_hand():
    sixty_degrees = torch.tensor([[1, 0], [0.5, 0.75**0.5]], dtype=torch.float64)
    gram = infinite_gram(sixty_degrees)
    assert gram.flatten().tolist() == pytest.approx([1 / 2, 1 / 6, 1 / 6, 1 / 2])
    assert smallest_eigenvalue(gram) == pytest.approx(1 / 3)
    # (1, −1) is that eigenvalue's vector, so yᵀH⁻¹y = 6.
    assert generalization_term(gram, LABELS[:2]) == pytest.approx(math.sqrt(6))


def test_the_closed_form_is_the_tangent_kernel_of_a_wide_random_network():
    width, generator = 100_000, torch.Generator().manual_seed(1)
    weights = torch.randn(9, width, generator=generator, requires_grad=True)
    signs = torch.randn(width, generator=generator).sign()
    outputs = (INPUTS.float() @ weights).relu() @ signs / math.sqrt(width)
    slopes = [torch.autograd.grad(f, weights, retain_graph=True)[0].flatten() for f in outputs]
    kernel = torch.stack(slopes).double() @ torch.stack(slopes).double().T
    torch.testing.assert_close(kernel, infinite_gram(INPUTS), rtol=0, atol=0.005)


def test_batched_clients_equal_ordinary_fedavg():
    network = WideNetwork(INPUTS, LABELS, width=16, seed=0)
    first = network.weights()

    def outputs(weights, rows):
        return (INPUTS.float()[rows] @ weights).relu() @ network.outputs

    def loss(weights, rows):
        return (outputs(weights, rows) - LABELS[rows]).square().sum() / 2

    expected = ordinary_rounds(first, loss, torch.arange(6).split(2), steps=4, lr=0.3, rounds=5)
    *_, residual = islice(network.rounds(Schedule(3, 4, 0.3)), 5)
    assert (expected - first).norm() > 1
    torch.testing.assert_close(network.weights(), expected)
    torch.testing.assert_close(residual, LABELS.float() - outputs(expected, slice(None)))
    torch.testing.assert_close(network.predict(INPUTS), outputs(expected, slice(None)))


def test_the_federated_gram_matrix_has_global_rows_and_local_columns():
    overrides = ["data=synthetic", *SMALL, "drift.rounds=1", "drift.local_steps=3", "lr=0.8"]
    settings = NtkSettings.compose(overrides)
    (problem,) = load_problems(settings)
    x, y = problem.train.inputs[:12].float(), problem.train.labels[:12].float()
    network, clients = WideNetwork(x, y, 16, seed=0), torch.arange(12).split(6)

    def loss(weights, rows):
        return ((x[rows] @ weights).relu() @ network.outputs - y[rows]).square().sum() / 2

    shared = ordinary_rounds(network.weights(), loss, clients, 3, 0.8, rounds=1)
    local = [ordinary_rounds(shared, loss, [rows], 3, 0.8, rounds=1) for rows in clients]
    expected = torch.tensor(
        [
            [
                x[i] @ x[j] * ((x[i] @ shared > 0) & (x[j] @ local[j // 6] > 0)).sum() / 16
                for j in range(12)
            ]
            for i in range(12)
        ]
    )
    assert not torch.allclose(expected, expected.T, atol=0.01)
    torch.testing.assert_close(grams_at(settings, problem, 16).federated.float(), expected)


def test_a_wide_network_follows_the_infinite_width_rounds():
    schedule = Schedule(clients=2, local_steps=3, lr=0.2, server_lr=1.5)
    measured = WideNetwork(INPUTS, LABELS, 40_000, seed=0).rounds(schedule)
    predicted = infinite_width_residuals(infinite_gram(INPUTS), LABELS, schedule)
    for ours, theirs in islice(zip(measured, predicted, strict=True), 8):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=0.01)
    assert ours.norm() < LABELS.norm() / 3


def test_rates():
    assert Schedule(4, 5, lr=0.1, server_lr=2).claimed_rate(0.2) == pytest.approx(0.025)
    descent = Descent([1, 0.2, 0.16], "reached")
    assert descent.rounds == 2
    assert descent.rates() == pytest.approx({"rate": 0.6, "slowest_rate": 0.2})


@pytest.mark.slow
def test_convergence_is_linear_and_slows_with_more_clients():
    out = study("ntk", "out", *SMALL)
    results = table(out / "results.csv")
    assert all(float(row["slowest_rate"]) > float(row["claimed_rate"]) > 0 for row in results)
    for data in ("synthetic", "digits 3 vs 8"):
        rounds = {(r["loss"], r["clients"]): int(r["rounds"]) for r in results if r["data"] == data}
        assert 2.5 < rounds["sum", "6"] / rounds["sum", "2"] < 3.5
        assert rounds["mean", "6"] / rounds["mean", "2"] < 1.5
        narrow, wide = (row for row in table(out / "drift.csv") if row["data"] == data)
        assert float(wide["drift"]) < float(narrow["drift"]) / 4
    true, random = table(out / "generalization.csv")[-2:]
    assert float(true["term"]) < float(random["term"])
    assert float(true["test_error"]) < 0.15 < 0.3 < float(random["test_error"])
    assert (out / "report.html").read_text(encoding="utf-8").count("<img") == 5


@pytest.mark.slow
def test_divergence_is_reported_and_gives_no_metrics(capsys):
    out = study("ntk", "out", *SMALL, "data=synthetic", "lr=1000")
    rows = table(out / "results.csv")
    assert {(row["status"], row["rounds"], row["rate"]) for row in rows} == {("diverged", "", "")}
    assert "4 diverged" in capsys.readouterr().out
