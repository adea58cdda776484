"""Reports on regression and on several labels, from runs whose numbers are made up."""

import math
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import fedweave
from fedweave.comparisons.reports.entries import Entry, Manifest
from fedweave.comparisons.reports.luck import variance_of
from fedweave.core.settings.inputs import Natural
from fedweave.store.run_folder import RunFolder
from tests.comparisons.reports.test_answers import read
from tests.comparisons.reports.test_report import DEFAULTS, printed, report

pytestmark = pytest.mark.usefixtures("_without_plots")


def erring(path, name, rounds, tested=(200, 200), **changes):
    """Each of `rounds` is the validation RMSE, and each site's on test data."""
    strategy = DEFAULTS.strategy.model_copy(update={"name": name})
    changes |= {"out": path, "strategy": strategy, "clients": 2, "partition": Natural()}
    folder = RunFolder.create(DEFAULTS.model_copy(update=changes | {"task": "regression"}))
    folder.write_holdings(["price"], [[500], [500]])
    for number, (validation, sites) in enumerate(rounds, 1):
        scores = {"rmse": math.sqrt(np.average(np.square(sites), weights=tested))}
        scores["validation_rmse"] = validation
        usual = {"round": number, "bytes_up": 1, "bytes_down": 1, "client_rmse": sites}
        folder.append_metrics(usual | scores)
    folder.write_summary(
        scores
        | {"status": "finished", "scored": "personal", "versions": {}, "hardware": {}}
        | {"selected_round": 1 + int(np.argmin([each for each, _ in rounds]))}
        | {"client_names": ["north", "south"], "baseline_rmse": 30.0}
        | {"client_images": {"train": [500] * 2, "validation": [50] * 2, "test": list(tested)}}
    )
    return str(folder.path)


def test_a_lower_error_wins_everywhere(capsys):
    erring("all/a", "local", [(25.0, [28.0, 28.0]), (20.6, [24.0, 7.0])])
    erring("all/b", "fedper", [(12.0, [14.0, 10.0]), (22.0, [40.0, 40.0])])
    text, lines = report(capsys, "all", "out=out")
    assert "Validation picks FedPer. Its test RMSE is 12.17." in text  # √((14² + 10²) / 2)
    assert "Predicting each client's training mean scores 30.00." in text
    assert "FedPer is 5.51 (4.03 to 7.00) better than training alone, which is more than" in text
    assert "Federating helps 1 of the 2 sites: north. It hurts 1 of the 2 sites: south." in text
    north, _ = read("out/sites.csv")
    assert float(north["gain"]) == 10
    assert float(north["gain_margin"]) == pytest.approx(1.96 * math.hypot(24, 14) / 20, rel=1e-4)
    assert ["FedPer", "personal", "1", "12.17", "-5.51 (-7.00 to -4.03)*", "12.00", "14.00"] in [
        line[:7] for line in lines
    ]
    costs = next(at for at, line in enumerate(lines) if "Rounds to 21" in line)
    assert [line[1] for line in lines[costs + 1 :][:2]] == ["2.0", "1.0"]
    assert [line["rank"] for line in read("out/table.csv")] == ["2", "1"]
    assert r"FedPer & \textbf{12.17} \\" in Path("out/table.tex").read_text(encoding="utf-8")
    for file in ("results.md", "table.md", "table.csv", "results.csv", "sites.csv"):
        content = Path("out", file).read_text(encoding="utf-8").replace(str(Path.cwd()), "")
        assert not any(word in content.lower() for word in ("accuracy", "class", "f1"))

    printed(capsys, "all", "target=15", "out=out")
    assert [line["rounds_to_target"] for line in read("out/results.csv")] == ["", "1"]


def test_tuning_takes_the_lowest_validation_error_and_folds_pool_their_squares(capsys):
    entries = []
    for fold, (tested, error) in enumerate([((10, 10), 3.0), ((30, 30), 5.0)]):
        for candidate, rounds in (("lr=1", [(9.0, [1.0, 1.0])]), ("lr=2", [(8.0, [error] * 2)])):
            path = erring(f"out/{candidate}-{fold}", "fedavg", rounds, tested, folds=2, fold=fold)
            entries.append(Entry(path, "fedavg", 0, {}, candidate, fold=fold))
    Manifest(entries).save(Path("out").absolute())
    printed(capsys, "out")
    (line,), (north, _) = read("out/table.csv"), read("out/sites.csv")
    assert line["tuned"] == "lr=2"
    assert float(line["rmse"]) == float(north["federated"]) == pytest.approx(math.sqrt(21))


@pytest.mark.parametrize("score", ["rmse", "mae", "auroc"])
def test_the_luck_of_a_score_is_its_variance_over_test_sets(score):
    random, positive = np.random.default_rng(0), np.arange(200) < 20
    errors = random.normal(size=(400, 200))
    found = {
        "rmse": lambda: np.sqrt((errors**2).mean(axis=1)),
        "mae": lambda: np.abs(errors).mean(axis=1),
        "auroc": lambda: np.array([roc_auc_score(positive, positive + each) for each in errors]),
    }[score]()
    luck = variance_of(score, 200, lambda: [0.1])
    assert math.sqrt(luck(found.mean())) == pytest.approx(found.std(), rel=0.2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "metric"), [("cost", "rmse"), ("[ill,old]", "auroc")])
def test_the_default_strategies_compare_on_a_table_under_each_task(target, metric):
    random = np.random.default_rng(0)
    lines = [
        f"s{row % 2},{a:.3f},{b:.3f},{100 + 20 * (a + noise):.2f},{int(a > noise)},{int(b > noise)}"
        for row, (a, b, noise) in enumerate(random.normal(size=(300, 3)))
    ]
    Path("rows.csv").write_text("\n".join(["site,a,b,cost,ill,old", *lines]))
    data = "dataset=table", "dataset.path=rows.csv", f"dataset.label_column={target}"
    found = fedweave.compare(*data, "seeds=[0]", "rounds=2", "jobs=1", "engine.workers=0")
    summaries = [fedweave.open_run(folder).summary for folder in found.results.folder]
    assert list(found.table[metric]) == [each[f"selected_{metric}"] for each in summaries]
    assert (len(found.table), set(found.sites.metric)) == (4, {metric})
    assert "accuracy" not in found.results
