import csv
import json
import re
import signal
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from fedweave.cli.main import main
from fedweave.comparisons.grid import expand_grid, parse_grid
from fedweave.strategies import Selector
from tests.support.processes import fedweave, living, started, wait_until
from tests.support.runs import SMALL, metrics, outcome, refusal, run
from tests.support.wandb_files import records

GRID = ("strategies=[fedavg,fedapa]", "seeds=[0,1]", *SMALL, "participation=0.5", "rounds=12")


def results(folder):
    with Path(folder, "results.csv").open() as file:
        return list(csv.DictReader(file))


def accuracies(folder):
    return {(row["strategy"], row["seed"]): row["accuracy"] for row in results(folder)}


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    assert main(["compare", *GRID, f"out={out}"]) == 0
    return out


@pytest.mark.slow
def test_a_cell_equals_the_same_run_made_alone(compared):
    cell = results(compared)[3]
    alone = run("alone", "strategy=fedapa", "seed=1", "participation=0.5", "rounds=12")
    assert outcome(cell["folder"]) == outcome(alone)
    assert float(cell["accuracy"]) == metrics(alone)[-1]["accuracy"]


@pytest.mark.slow
def test_within_a_seed_strategies_start_alike_and_meet_the_same_clients(compared):
    def start(row):
        # Round 1 is plain SGD under both, so its loss shows the weights and the clients drawn.
        return Path(row["folder"], "partition.json").read_text(), metrics(row["folder"])[0][
            "train_loss"
        ]

    fedavg0, fedavg1, fedapa0, fedapa1 = map(start, results(compared))
    assert fedavg0 == fedapa0 != fedavg1 == fedapa1


@pytest.mark.slow
@pytest.mark.usefixtures("_without_plots")
@pytest.mark.exhaustive
def test_a_comparison_that_is_killed_carries_on_to_the_same_accuracies(compared, capsys):
    def rounds_logged():
        return sum(
            len(file.read_bytes().splitlines()) for file in Path("out").rglob("metrics.jsonl")
        )

    with started("compare", *GRID, "jobs=1", "out=out") as process:
        wait_until(lambda: rounds_logged() >= 15 or process.poll() is not None)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not living(workers))
    (first,) = Path("out/runs").glob("fedavg-seed0-*/summary.json")
    written = first.stat().st_mtime_ns
    assert main(["compare", *GRID, "out=out"]) == 0
    assert re.search(r"4 runs, of which (1 is|[23] are) to do", capsys.readouterr().out)
    assert first.stat().st_mtime_ns == written
    assert accuracies("out") == accuracies(compared)


@pytest.mark.slow
def test_a_comparison_that_is_still_going_keeps_its_folder(compared, capsys):
    manifest = (compared / "comparison.json").read_bytes()
    with FileLock(compared / ".lock"):
        message = refusal(capsys, "compare", *GRID, "seeds=[0]", f"out={compared}")
    assert "in use by a comparison that is still going" in message
    assert (compared / "comparison.json").read_bytes() == manifest


@pytest.mark.slow
@pytest.mark.usefixtures("_without_plots")
def test_changed_settings_or_files_never_meet_old_results():
    def compare(rows, *changes):
        Path("split.json").write_text(json.dumps({"train": [list(range(rows))]}))
        setting = ["partition=file", "partition.path=split.json", "rounds=1", *changes]
        grid = ["strategies=[local]", "seeds=[0]", "jobs=2", "engine.workers=0", "out=out"]
        assert main(["compare", *grid, *setting]) == 0
        (row,) = results("out")
        return row["folder"]

    folders = [compare(50), compare(60), compare(50, "train.lr=0.1"), compare(50)]
    assert len(set(folders[:3])) == 3
    assert folders[3] == folders[0]


@pytest.mark.slow
def test_runs_that_fail_or_refuse_show_as_failed_and_the_rest_go_on(capsys):
    trouble = ["fedavg.train.lr=1e30", "pfedhn.max_gigabytes=0.001"]
    grid = ["strategies=[fedavg,pfedhn,local]", "seeds=[0]", *SMALL, *trouble, "out=out"]
    assert main(["compare", *grid]) == 1
    assert [row["status"] for row in results("out")] == ["failed", "failed", "finished"]
    printed = capsys.readouterr()
    assert "fedavg, seed 0, failed: The run diverged in round 1" in printed.out
    assert "pfedhn, seed 0, failed: pFedHN's output layer" in printed.out
    assert "2 of 3 runs failed" in printed.err


@pytest.mark.slow
@pytest.mark.usefixtures("_without_plots")
def test_variants_differ_in_how_they_communicate_and_a_refused_one_is_told_first(capsys):
    grid = ["strategies=[fedavg,fedavg@half,fedapa]", "seeds=[0]", *SMALL, "jobs=1", "out=out"]
    own = ["fedavg@half.transfer=float16", "fedavg@half.rounds=1", "fedapa.secure=true"]
    assert main(["compare", *grid, *own, "rounds=2"]) == 1
    before = capsys.readouterr().out.partition("are to do")[0]
    assert "fedapa will not run: secure=true cannot be kept" in before
    whole, half, _ = results("out")
    assert int(whole["bytes_up"]) == pytest.approx(4 * int(half["bytes_up"]), rel=0.01)
    assert main(["report", "out", "out/runs", "out=again"]) == 0
    assert "vs FedAvg" in Path("again/results.md").read_text(encoding="utf-8")
    assert "transfer" not in results("again")[0]


def test_a_strategys_own_key_wins_over_that_of_a_run():
    Path("conf/strategy").mkdir(parents=True)
    Path("conf/strategy/mine.yaml").write_text("name: mine\nserver: a.B\nclient: a.C\nrounds: 2\n")
    keys = ["strategies=[mine,fedavg]", "seeds=[0]", "mine.rounds=3", "fedavg.rounds=4"]
    mine, fedavg = expand_grid(*parse_grid([*keys, f"hydra.searchpath=[file://{Path.cwd()}/conf]"]))
    assert "strategy.rounds=3" in mine.overrides
    assert "rounds=4" in fedavg.overrides


def test_axes_and_candidates_span_the_grid():
    axes = ["strategies=[fedavg,fedprox]", "seeds=[7]", "partition.alpha=0.1,1", "rounds=3"]
    cells = list(expand_grid(*parse_grid([*axes, "fedprox.mu=0.1,1", "tune.train.lr=0.1,0.2"])))
    assert len(cells) == 2 * (2 + 4)
    last = cells[-1]
    assert (last.axes, last.candidate) == ({"partition.alpha": "1"}, "train.lr=0.2 mu=1")
    assert set(last.overrides) == {
        *("partition.alpha=1", "rounds=3", "strategy=fedprox"),
        *("train.lr=0.2", "strategy.mu=1", "seed=7"),
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("strategies=[fedavg,fedavg]", "names one twice"),
        ("strategies=[fedavgg]", "Did you mean fedavg?"),
        ("seeds=[a]", "seeds=a is refused"),
        ("seed=1", "takes seeds=[...]"),
        ("baseline=ditto", "baseline=ditto is not among"),
        ("fedapa.self_weight=0.5,2", "strategy.self_weight=2 is refused"),
        ("fedapa.partition.alpha=1", "could not be paired"),
        ("target=baseline validation=0", "target=baseline needs validation data"),
        ("target=best", "above 0, or baseline"),
        ("target=80", "Write 80% as 0.8"),
        ("metric=acuracy", "Did you mean accuracy?"),
        ("metric=acuracy better=higher", "metric names acuracy, which no run will have"),
        ("columns=[bytes_up,macro_f]", "Did you mean macro_f1?"),
        ("plots=[accuracy:simulated_second]", "Did you mean simulated_seconds?"),
        ("plots=[partition.alfa] partition.alpha=0.1,1", "Did you mean partition.alpha?"),
        ("columns=[rmse]", "task=classes has accuracy, balanced_accuracy"),
        ("better=lower", "needs metric=NAME"),
        ("names={fedper:Mine}", "names has fedper, which is not among local, fedavg"),
        ("names=Mine", "Write it as {topk:Top-k}"),
        ("strategies=[fedavg] rows=secure", "not an axis"),
        ("fedapa.lr=0.1,1 validation=0", "needs validation data"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(capsys, overrides, message):
    assert message in refusal(capsys, "compare", "seeds=[0]", *overrides.split())
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_wandb_gets_one_group_with_the_table(flower_env):
    grid = ["strategies=[fedavg,local]", "seeds=[0]", *SMALL, "wandb.mode=offline", "out=my-group"]
    assert fedweave("compare", *grid, env=flower_env).returncode == 0
    logs = list(Path("my-group").rglob("offline-run-*/*.wandb"))
    groups = [{r.run.run_group for r in records(log) if r.HasField("run")} for log in logs]
    assert groups == [groups[0]] * 3
    (group,) = groups[0]
    assert group.startswith("comparison-")
    assert "my-group" not in group
    table = json.loads(next(Path("my-group/wandb").rglob("results*.table.json")).read_text())
    assert [(row[0], str(row[2])) for row in table["data"]] == [
        (row["strategy"], row["accuracy"]) for row in results("my-group")
    ]


@dataclass(frozen=True, kw_only=True)
class First(Selector):
    count: int

    def select(self, candidates, count, server_round, random):
        return candidates[: self.count]


def test_a_selector_may_be_a_rows_own(capsys, monkeypatch):
    monkeypatch.setattr("fedweave.comparisons.reports.report.can_plot", lambda *_: False)
    words = "strategies=[fedavg,fedavg@first]", "seeds=[0]", *SMALL, "rounds=1", "participation=0.5"
    own = f"fedavg@first.selector.name={__name__}.First", "fedavg@first.selector.args.count=1"
    assert main(["compare", *words, *own, "jobs=1", "engine.workers=0", "out=out"]) == 0
    assert [metrics(row["folder"])[0]["sampled"] for row in results("out")] == [2, 1]
    assert "vs FedAvg" in capsys.readouterr().out
