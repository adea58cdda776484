import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from fedweave.cli.main import main
from fedweave.conf.compose import CONFIG_DIR, compose_settings
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.core.settings.run import Recipe
from fedweave.datasets.loading import load_dataset
from tests.support.runs import SMALL, metrics, outcome, refusal, run, summary


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("roudns=3", "roudns is not a setting. Did you mean rounds?"),
        ("epochs=3", "Did you mean train.epochs?"),
        ("+train.nesterov=true", "train.nesterov is not a setting"),
        ("+strategy.mu=1", "strategy.mu is not a setting of fedprior"),
        ("strategy=fedavg strategy.sign=corrected", "not a setting of strategy=fedavg"),
        ("strategy=fedapaa", "Did you mean fedapa?"),
        ("experiment=paper", "experiment=paper is not known"),
        ("strategy=fedapa strategy.sign=minus", "strategy.sign=minus is refused"),
        ("strategy=fedapa strategy.self_weight=0", "strategy.self_weight=0 is refused"),
        ("strategy.client=os.system", "not a subclass of ClientHalf"),
        ("rounds=0", "rounds=0 is refused"),
        ("rounds=2.5", "rounds=2.5 is refused"),
        ("clients=true", "clients=True is refused"),
        ("clients=2000", "clients=2000 is more than the 1442"),
        ("train.lr=nan", "train.lr=nan is refused"),
        ("train=3", "train is a group of keys"),
        ("partition.alpha=-1", "partition.alpha=-1 is refused"),
        ("partition=file", "partition.path needs a value"),
        ("partition.path=a.json", "partition.path is not a setting of partition=dirichlet"),
        ("participation=[0.9,0.1]", "participation=[0.9, 0.1] is refused"),
        ("participation=20", "participation=20 is refused"),
        ("participation=[0.5", "cannot be parsed"),
        ("validation=1", "validation=1 is refused"),
        ("model.norm=group", "model.norm is not a setting of model=lenet5"),
        ("model=resnet5", "model=resnet5 is not known. Did you mean resnet50?"),
        ("model=resnet50 model.norm=group", "model.norm is not a setting of model=resnet50"),
        ("model=nets/mine.py", "It should be module.Class"),
        ("model.args.width=2", "model=lenet5 takes no model.args"),
        ("model=__main__.Net", "Move it into a module, or add engine.workers=0"),
        ("clients=20001", "more than the limit of 20000"),
        ("dataset.size=5000", "dataset.size=5000 is refused"),
        ("dataset.size=8", "8×8 are too small for this model"),
        ("dataset.size=8 model=squeezenet", "cannot take 8×8 images"),
        ("dataset.layout=class", "dataset.layout is not a setting of dataset=digits"),
        ("dataset=folder", "dataset=folder needs dataset.path"),
        ("dataset=hub dataset.path=uoft-cs/cifar10", "goes in dataset.repo"),
        ("dataset=npz dataset.pixel_range=[1,0]", "should be [black,white]"),
        ("partition=natural", "needs data that names its clients"),
        ("partition.groups=9", "more than the 8 transforms"),
        ("partition.groups=4 clients=3", "more than the 3 clients"),
        ("model.mean=[0,0]", "model.mean has 2 values for 1 channels"),
        ("engine=flower engine.workers=0", "engine.workers=0 is refused"),
        ("engine.workers=0 deadline=3", "deadline needs worker processes"),
        ("hydra.run.dir=x", "Choose the folder with out="),
        (f"out={'x' * 300}", "cannot be used"),
        ("seed=1,2", "Add --multirun"),
        ("seed=${nowhere}", "nowhere"),
        ("fedavg", "'fedavg' is not of the form KEY=VALUE"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(capsys, overrides, expected):
    assert expected in refusal(capsys, "run", *overrides.split())
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "choice",
    [f"{file.parent.name}={file.stem}" for file in sorted(CONFIG_DIR.glob("*/[!_]*.yaml"))],
)
def test_every_choice_composes(choice):
    Path("split.json").write_text('{"train": [[0]]}')
    np.savez("sites.npz", x=np.zeros((1, 2, 2)), y=[0], client=["north"])
    np.savez("signals.npz", x=np.zeros((2, 9, 128)), y=[0, 1], client=["north", "south"])
    Path("heart.csv").write_text("hospital,age,disease,split\na,50,yes,train\nb,61,no,test\n")
    needs = {
        "experiment=flamby_heart": ["dataset.path=heart.csv"],
        "experiment=gpfl_har": ["dataset.path=signals.npz"],
        "partition=file": ["partition.path=split.json"],
        "partition=natural": ["dataset=npz", "dataset.path=sites.npz"],
    }.get(choice, [])
    group, name = choice.split("=")
    settings = compose_settings([choice, *needs])
    if group == "experiment":
        published = {"pfllib": 10, "gpfl_har": 10, "flamby_heart": 4}
        assert settings.train.batch_size == published.get(name, 64)
    else:
        assert getattr(settings, group).name == name


def test_a_recipe_has_the_same_defaults_in_python_and_yaml(monkeypatch):
    assert compose_settings([]).train == Recipe(native=True, min_steps=20, drop_last=True)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert compose_settings(["train.epochs=2", "train.drop_last=false"]).train == Recipe()


def test_cfg_job_prints_the_papers_setting(capsys):
    assert main(["run", "experiment=fedapa_paper", "--cfg", "job", "seed=4"]) == 0
    printed = yaml.safe_load(capsys.readouterr().out)
    assert printed["partition"] == {
        "name": "dirichlet",
        "groups": 1,
        "shift": "turn_invert",
        "merge": False,
        "test_share": 0.25,
        "min_size": None,
        "newcomers": 0.0,
        "alpha": 0.1,
        "balance": False,
    }
    assert (printed["participation"], printed["rounds"], printed["seed"]) == ([0.6, 1.0], 50, 4)
    assert not list(Path().iterdir())


def test_help_lists_the_choices_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fedweave", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "model=cnn1d|cnn4|har_cnn|lenet5|linear|mlp|resnet18|squeezenet" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.parametrize("name", ["a b,c=d [1] (ü) 'x' ${HOME} \\ #?", "007", "???"])
def test_a_path_needs_no_second_quoting(name):
    run(name, "rounds=1")
    assert main(["resume", name, "rounds=2"]) == 0
    assert [record["round"] for record in metrics(name)] == [1, 2]
    settings = compose_settings(["partition=file", f"partition.path={name}/partition.json"])
    assert settings.clients == 4


def test_nothing_is_ever_overwritten(capsys):
    before = outcome(run("run"))
    assert "already holds a run" in refusal(capsys, "run", "out=run")
    assert "not an empty folder" in refusal(capsys, "run", "out=run/models")
    assert "already holds a run" in refusal(capsys, "partition", "out=run")
    assert "already holds a run" in refusal(capsys, "run", "-m", "seed=0,1", "out=run")
    assert outcome("run") == before


@pytest.mark.slow
def test_multirun_runs_each_combination_as_it_would_run_alone(capsys):
    sweep = ["strategy=fedavg,fedapa", "seed=range(2)", "participation=[0.5,1]"]
    assert main(["run", "--multirun", *SMALL, "engine.workers=0", *sweep, "out=a,b"]) == 0
    table = capsys.readouterr().out.splitlines()[-4:]
    alone = run("alone", "strategy=fedapa", "seed=0", "participation=[0.5,1]")
    assert outcome("a,b/2") == outcome(alone)
    assert table[2].startswith("strategy=fedapa seed=0")
    assert f"personal accuracy {summary(alone)['selected_accuracy']:.1%}" in table[2]


def test_multirun_checks_every_run_first_and_outlasts_a_failure(capsys):
    assert "clients=9999" in refusal(capsys, "run", "-m", "clients=2,9999", "out=never")
    assert not Path("never").exists()
    assert main(["run", "-m", *SMALL, "engine.workers=0", "train.lr=1e30,0.01", "out=runs"]) == 1
    assert [summary(f"runs/{number}")["status"] for number in (0, 1)] == ["failed", "finished"]


def test_piped_output_is_a_plain_line_per_round(capsys):
    run("run", "strategy=fedavg")
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert [line.split()[1] for line in output.splitlines()[1:4]] == ["1/3", "2/3", "3/3"]
    assert f"global accuracy {summary('run')['accuracy']:.1%}" in output
    assert str(Path("run").absolute()) in output


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_accuracy_and_time_left():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "fedweave", "run", *SMALL, "engine.workers=0"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=theirs, env=environment) as process:
        output = b""
        while b"Results are in" not in output:
            output += os.read(ours, 4096)
    assert process.returncode == 0
    assert all(part in output.decode() for part in ("━", "personal accuracy", "0:00:00 left"))


def test_partition_shows_what_a_run_would_use(capsys):
    assert main(["partition", *SMALL, "out=shown"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    used = json.loads((run("run") / "partition.json").read_text())
    assert json.loads(Path("shown/partition.json").read_text()) == used
    labels = load_dataset(DatasetSettings(name="digits")).train.labels
    counts = np.bincount(labels[used["train"][2]], minlength=10)
    sizes = [len(used[split][2]) for split in ("train", "validation", "test")]
    assert lines[3] == [str(cell or ".") for cell in (2, *sizes, *counts)]
    with Image.open("shown/partition.png") as plot:
        assert plot.convert("L").getextrema() == (0, 255)
