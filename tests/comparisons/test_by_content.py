"""Runs are told apart by the content of their data, weights and code, and never by a path."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fedweave
from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.engines.launch import execute, prepare_new
from fedweave.errors import RunError
from tests.comparisons.reports.test_report import results
from tests.formats.comparisons.write import HERE, draw_photos
from tests.support.backbones import write_backbone
from tests.support.runs import metrics, outcome, refusal, run

pytestmark = pytest.mark.usefixtures("_without_plots", "_project")

PHOTOS = ("dataset=folder", "dataset.path=photos", "dataset.size=8", "device=cpu", "rounds=1")
OWN = (*PHOTOS, "model=tiny.Net", "clients=2", "train.epochs=1", "strategy=fedavg")
METHOD = "from fedweave.strategies.fedavg import FedAvg\n\nclass Mine(FedAvg):\n    rate = 1\n"
ROWS = {"train": [list(range(20)), list(range(20, 44))]}


@pytest.fixture
def _project(monkeypatch):
    shutil.copy(HERE / "tiny.py", ".")
    Path("own_method.py").write_text(METHOD)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("project").mkdir()
    monkeypatch.chdir("project")
    draw_photos(Path("photos"))
    Path("rows.json").write_text(json.dumps(ROWS))
    yield
    for module in ("tiny", "own_method"):
        sys.modules.pop(module, None)


def replace_in(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def move_project():
    os.chdir(Path.cwd().rename(Path.cwd().with_name("moved")))


EDITS = {
    "the module tiny": lambda: replace_in("../tiny.py", "tanh", "relu"),
    "the module own_method": lambda: replace_in("../own_method.py", "rate = 1", "rate = 2"),
    "dataset": lambda: shutil.copy("photos/kind0/0.png", "photos/kind0/2.png"),
}


@pytest.mark.parametrize("edited", EDITS)
def test_a_resume_after_an_edit_is_refused(capsys, edited):
    folder = run("run", "strategy.server=own_method.Mine", base=OWN)
    EDITS[edited]()
    assert f"{edited} is not what the run started" in refusal(capsys, "resume", folder, "rounds=2")
    assert len(metrics(folder)) == 1


def test_a_comment_is_no_edit():
    folder = run("run", base=OWN)
    replace_in("../tiny.py", "class Net", "# A remark.\nclass Net")
    assert main(["resume", str(folder), "rounds=2"]) == 0


@pytest.mark.parametrize("edited", EDITS)
def test_a_worker_that_reads_other_inputs_than_its_server_stops_the_run(edited):
    words = [*OWN, "strategy.server=own_method.Mine", "engine.workers=0", "out=run"]
    plan = prepare_new(compose_settings(words))
    EDITS[edited]()
    with pytest.raises(RunError, match=f"{edited} has changed since the run started"):
        execute(plan)
    assert not list(plan.folder.read_metrics())


def test_before_the_first_round_code_may_be_mended_but_not_data(capsys):
    for out in ("a", "b"):
        prepare_new(compose_settings([*OWN, "engine.workers=0", f"out={out}"]))
    EDITS["the module tiny"]()
    assert main(["resume", "a"]) == 0
    EDITS["dataset"]()
    assert "dataset is not what the run started with" in refusal(capsys, "resume", "b")


@pytest.mark.slow
@pytest.mark.parametrize("inputs", ["files", "init", "backbone"])
@pytest.mark.exhaustive
def test_a_moved_project_resumes_evaluates_and_compares_without_training_again(capsys, inputs):
    words = [*PHOTOS, "clients=2", "train.epochs=1", "engine.workers=0"]
    if inputs == "backbone":
        write_backbone("timm:test_resnet", ".")
        Path("test_resnet (local)").rename("backbone")
        words += ["model=timm:./backbone", "model.tune=lora"]
    else:
        run("first", base=OWN)
        shutil.copy("first/models/global.safetensors", "start.safetensors")
        files = ["partition=file", "partition.path=rows.json", "model.pretrained=start.safetensors"]
        words += ["model=tiny.Net", *(files if inputs == "files" else ["init=first"])]
    unbroken = outcome(run("unbroken", "strategy=fedper", "rounds=2", base=words))
    run("runs/short", "strategy=fedper", base=words)
    grid = [*words, "strategies=[fedper]", "seeds=[0]", "jobs=1"]
    (before,) = map(metrics, fedweave.compare(*grid).results.folder)

    move_project()
    assert main(["evaluate", "runs/short", "--trust", "tiny.Net"]) == 0
    assert main(["resume", "runs/short", "rounds=2"]) == 0
    assert outcome("runs/short")[1] == unbroken[1]
    capsys.readouterr()
    assert list(map(metrics, fedweave.compare(*grid).results.folder)) == [before]  # and seconds
    assert "1 run, which is done." in capsys.readouterr().out


def test_other_data_in_the_place_of_a_moved_projects_is_refused(capsys):
    shutil.rmtree(run("run", base=OWN) / "checkpoint")
    move_project()
    EDITS["dataset"]()
    assert "The data is not what" in refusal(capsys, "evaluate", "run")


def tables(*keys):
    """The strategies of each table of a report on all runs."""
    assert main(["report", "runs", "out=report"]) == 0
    found = {}
    for line in results("report"):
        found.setdefault(tuple(line[key] for key in keys), []).append(line["strategy"])
    return sorted(found.values())


@pytest.mark.parametrize(("edited", "axis"), [("dataset", "data"), ("the module tiny", "network")])
@pytest.mark.exhaustive
def test_a_report_pairs_runs_by_content(edited, axis):
    run("runs/a", base=OWN)
    shutil.copytree("photos", "same photos")
    run("runs/b", "strategy=fedper", "dataset.path=same photos", base=OWN)
    assert tables() == [["fedavg", "fedper"]]
    assert axis not in results("report")[0]
    EDITS[edited]()
    run("runs/c", "strategy=fedprox", base=OWN)
    assert tables(axis) == [["fedavg", "fedper"], ["fedprox"]]


def test_a_report_knows_a_partition_file_by_its_content_and_an_edited_strategy():
    words = (*OWN, "partition=file", "partition.path=rows.json")
    run("runs/a", "strategy.server=own_method.Mine", base=words)
    EDITS["the module own_method"]()
    shutil.copy("rows.json", "copy.json")
    run("runs/b", "strategy.server=own_method.Mine", "partition.path=copy.json", base=words)
    Path("rows.json").write_text(json.dumps({"train": ROWS["train"][::-1]}))
    run("runs/c", "strategy=fedper", base=words)
    (first, second), other = tables("partition.path")
    assert other == ["fedper"]
    assert first != second
    assert first.startswith("fedavg code=")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_read_only_run_is_reported_on_elsewhere_and_refused_in_words():
    folder = run("theirs", base=OWN)
    # Root may write anywhere, unless it gives that up.
    as_user = [] if os.getuid() else ["setpriv", "--bounding-set=-dac_override"]
    script = "import sys; from fedweave.cli.main import main\n"
    script += "sys.modules['matplotlib'] = None\n"
    script += "print([main(words.split()) for words in sys.argv[1:]])"
    commands = ["report theirs", "resume theirs rounds=2", "report theirs out=theirs"]
    commands.append("evaluate theirs")
    subprocess.run(["chmod", "-R", "a-w", folder], check=True)
    try:
        words = [*as_user, sys.executable, "-c", script, *commands]
        done = subprocess.run(words, capture_output=True, text=True, check=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", folder], check=True)
    assert done.stdout.splitlines()[-1] == "[0, 2, 2, 2]"
    assert "theirs cannot be written: Permission denied. Work on a copy" in done.stderr
    assert len(list(Path("runs").glob("*-report/report.html"))) == 1
