"""When a run has the C kernels, and what becomes of them later."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from tests.support.runs import SMALL, outcome, run, summary


@pytest.mark.slow
def test_a_run_stays_close_to_torchs_and_has_the_same_bits_on_workers():
    plain, fast = run("plain", "train.native=false"), run("fast")
    ours, theirs = (load_file(folder / "models/client-0.safetensors") for folder in (fast, plain))
    assert_close(ours, theirs, rtol=0, atol=1e-4)
    assert outcome(fast)[0] != outcome(plain)[0]
    assert outcome(fast) == outcome(run("workers", "engine.workers=2"))


@pytest.mark.slow
def test_resnet18_has_them_with_all_and_keeps_torchs_bits_with_true():
    overrides = (
        "model=resnet18",
        "strategy=fedavg",
        "rounds=1",
        "clients=2",
        "dataset.train_limit=60",
    )
    plain, stored = (run(f"{on}", *overrides, f"train.native={on}") for on in ("false", "true"))
    assert outcome(stored) == outcome(plain)
    fast = run("fast", *overrides)
    assert summary(fast)["hardware"]["clients"] == "CPU (float32, C kernels)"
    assert outcome(fast)[0] != outcome(plain)[0]
    assert outcome(fast) == outcome(run("workers", *overrides, "engine.workers=2"))


def test_a_gpu_run_that_recorded_no_kernels_is_told_that_its_precision_changes():
    file = run("run") / "summary.json"
    file.write_text(json.dumps(summary("run") | {"hardware": {"device": "cuda"}}))
    assert main(["resume", "run", "rounds=4"]) == 0
    assert "was on CUDA (TF32 in convolutions)" in Path("run/warnings.log").read_text()


@pytest.mark.parametrize(
    ("overrides", "cc", "native"),
    [
        ("model=cnn4", "cc", True),
        ("model=resnet18", "cc", "all"),
        ("model=squeezenet", "cc", "all"),
        ("model=mobilenet_v2", "cc", False),
        ("threads=2", "cc", False),
        ("train.precision=bf16", "cc", False),
        ("model=lenet5", "no-such-compiler", False),
        ("model=lenet5", "false", False),
    ],
)
def test_a_new_run_has_the_kernels_where_they_can_be_built(overrides, cc, native, monkeypatch):
    monkeypatch.setenv("CC", cc)
    assert compose_settings([overrides]).train.native == native


def test_a_resume_without_the_compiler_says_that_the_kernels_change(monkeypatch):
    assert summary(run("run"))["hardware"]["clients"] == "CPU (float32, C kernels)"
    monkeypatch.setenv("CC", "gone-compiler")
    assert main(["resume", "run", "rounds=4"]) == 0
    warnings = Path("run/warnings.log").read_text()
    assert "gone-compiler is missing" in warnings
    assert "was on CPU (float32, C kernels), and goes on with CPU (float32, torch's" in warnings


@pytest.mark.slow
def test_runs_from_before_the_kernels_are_reused_and_share_a_table_with_new_ones(capsys):
    overrides = ["compare", *SMALL, "rounds=1", "seeds=[0]", "jobs=1", "out=both"]
    assert main([*overrides, "strategies=[fedavg]", "train.native=false"]) == 0
    assert main([*overrides, "strategies=[fedavg,local]"]) == 0
    assert "2 runs, of which 1 are to do" in capsys.readouterr().out
    assert main(["report", *map(str, Path("both/runs").iterdir()), "out=joined"]) == 0
    assert capsys.readouterr().out.count("Only some runs have train.native") == 1
