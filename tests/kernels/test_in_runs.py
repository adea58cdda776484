"""When a run has the C kernels, and what becomes of them later."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from fedweave.cli.main import main
from fedweave.client_app.runtime import make_learner
from fedweave.conf.compose import compose_settings
from fedweave.core.transfers import HOST
from fedweave.models.kernels.compiler import has_bf16
from fedweave.models.model import build_model
from fedweave.strategies.fedavg import FedAvgClient
from fedweave.training.step import autocast
from tests.support.runs import SMALL, outcome, run, summary


@pytest.mark.slow
def test_a_run_stays_close_to_torchs_and_has_the_same_bits_on_workers():
    plain, fast = run("plain", "train.native=false"), run("fast")
    ours, theirs = (load_file(folder / "models/client-0.safetensors") for folder in (fast, plain))
    assert_close(ours, theirs, rtol=0, atol=1e-4)
    assert outcome(fast)[0] != outcome(plain)[0]
    assert outcome(fast) == outcome(run("workers", "engine.workers=2"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_resnet18_has_them_with_true_and_the_same_bits_on_workers():
    overrides = ("model=resnet18", "strategy=fedavg", "rounds=1", "clients=2")
    overrides += ("dataset.train_limit=60", "train.native=true")
    plain, fast = run("plain", *overrides, "train.native=false"), run("fast", *overrides)
    assert summary(fast)["hardware"]["clients"] == "CPU (float32, C kernels)"
    assert outcome(fast)[0] != outcome(plain)[0]
    assert outcome(fast) == outcome(run("workers", *overrides, "engine.workers=2"))


@pytest.mark.parametrize(
    ("overrides", "cc", "native"),
    [
        ("model=cnn4", "cc", True),
        ("model=resnet18", "cc", True),
        ("model=squeezenet", "cc", True),
        ("model=mobilenet_v2", "cc", False),
        ("train.native=all", "cc", True),
        ("threads=2", "cc", False),
        ("train.precision=bf16", "cc -U__AMX_BF16__", True),
        ("train.precision=bf16", "cc -D__AMX_BF16__", False),
        ("model=lenet5", "no-such-compiler", False),
        ("model=lenet5", "false", False),
    ],
)
def test_a_new_run_has_the_kernels_where_they_can_be_built(overrides, cc, native, monkeypatch):
    monkeypatch.setenv("CC", cc)
    assert compose_settings([overrides]).train.native is native


@pytest.mark.parametrize(
    ("overrides", "cc", "said"),
    [
        ("model=squeezenet", "cc", "bf16, C kernels" if has_bf16() else "float32, C kernels"),
        ("model=lenet5", "cc", "float32, C kernels"),
        ("model=squeezenet train.native=false", "cc", "bf16, torch's kernels"),
        ("model=mobilenet_v2", "cc", "bf16, torch's kernels"),
        ("model=squeezenet", "cc -U__AVX512BF16__", "float32, C kernels"),
    ],
)
def test_a_learner_in_bf16_names_what_runs(overrides, cc, said, monkeypatch):
    monkeypatch.setenv("CC", cc)
    settings = compose_settings(["train.precision=bf16", "train.native=true", *overrides.split()])
    model = build_model(settings.model, (32, 32, 3), ("cat", "dog"), 0)
    learner = make_learner(model, settings.train, FedAvgClient(), HOST)
    assert learner.hardware() == f"CPU ({said})"
    with autocast(learner.recipe, HOST):
        assert torch.is_autocast_enabled("cpu") is ("torch" in said)


def test_a_resume_without_the_compiler_says_that_the_kernels_change(monkeypatch):
    assert summary(run("run"))["hardware"]["clients"] == "CPU (float32, C kernels)"
    monkeypatch.setenv("CC", "gone-compiler")
    assert main(["resume", "run", "rounds=4"]) == 0
    warnings = Path("run/warnings.log").read_text()
    assert "gone-compiler is missing" in warnings
    assert "was on CPU (float32, C kernels), and goes on with CPU (float32, torch's" in warnings


@pytest.mark.slow
@pytest.mark.exhaustive
def test_runs_without_the_kernels_are_reused_and_share_a_table_with_new_ones(capsys):
    overrides = ["compare", *SMALL, "rounds=1", "seeds=[0]", "jobs=1", "out=both"]
    assert main([*overrides, "strategies=[fedavg]", "train.native=false"]) == 0
    assert main([*overrides, "strategies=[fedavg,local]"]) == 0
    assert "2 runs, of which 1 is to do" in capsys.readouterr().out
    assert main(["report", *map(str, Path("both/runs").iterdir()), "out=joined"]) == 0
    assert (
        Path("joined/results.md").read_text("utf-8").count("The runs differ in train.native") == 1
    )
