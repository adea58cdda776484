"""`fedweave evaluate` and `fedweave personalize`, on rows and signals."""

import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, r2_score, roc_auc_score, root_mean_squared_error

from fedweave import load_model
from tests.serving.clinics import FEATURES, TARGETS, patients, table_for, windows
from tests.support.runs import refusal, summary


def written(name):
    return pd.read_csv(f"out/{name}.csv", keep_default_na=False, na_values={"r2": ""})


@pytest.mark.parametrize("task", [*TARGETS, "signals"])
def test_a_runs_own_data_gives_its_score_and_its_baseline(task, trained, say):
    assert "The baseline has" in say("evaluate", trained(task), "out=out")
    pooled, told = written("metrics").iloc[0], summary(trained(task))
    metric = told["metric"]
    assert float(pooled[metric]) == pytest.approx(told[f"selected_{metric}"], rel=1e-4)
    assert float(pooled[f"baseline_{metric}"]) == pytest.approx(
        told[f"baseline_{metric}"], rel=1e-4
    )


def test_other_rows_are_scored_in_their_own_unit_without_those_that_were_trained_on(trained, say):
    run, new = trained("regression"), table_for("regression", 50, seed=1)
    seen = table_for("regression").query("split == 'train'")[:7]
    columns = ["dose", "cost", *FEATURES[::-1], "patient_id"]
    pd.concat([new, seen])[columns].to_csv("new.csv", index=False)
    said = say("evaluate", run, "dataset.path=new.csv", "--client", "west", "out=out")
    assert "7 of the 57 rows are left out" in " ".join(said.split())
    values, lines = load_model(run, "west").predict(new), written("predictions")
    assert lines["actual_cost"].tolist() == new["cost"].tolist()
    assert lines["row"][0].endswith("new.csv:2")
    each = written("targets").query("client == ''")
    for name, score in (("rmse", root_mean_squared_error), ("r2", r2_score)):
        wanted = score(new[["cost", "dose"]], values, multioutput="raw_values")
        np.testing.assert_allclose(each[name], wanted, rtol=1e-4)
    spread = new[["cost", "dose"]].std(ddof=0).mean()
    assert written("metrics")["baseline_rmse"][0] == pytest.approx(spread, rel=1e-4)


def test_a_model_file_scores_listed_labels_and_refuses_what_would_mislead(trained, say, capsys):
    file = shutil.copy(trained("labels") / "models/client-0.safetensors", ".")
    new = patients(80, seed=1)
    listed = (
        new["cough"].map({0: "", 1: "Cough|"}) + new["fever"].map({0: "", 1: "Fever|"}) + "rash"
    )
    new[FEATURES].assign(signs=listed).to_csv("new.csv", index=False)
    words = ("evaluate", file, "dataset.path=new.csv", "out=out")
    assert "has no label rash" in " ".join(say(*words, "dataset.label_column=signs").split())
    shares, truth = load_model(file).probabilities(new), new[TARGETS["labels"]]
    each = written("labels").query("client == ''")
    np.testing.assert_allclose(each["auroc"], roc_auc_score(truth, shares, average=None), atol=2e-3)
    np.testing.assert_allclose(each["f1"], f1_score(truth, shares > 0.5, average=None))

    new.rename(columns={"age": "aeg"}).to_csv("new.csv", index=False)
    assert "no column 'age'" in refusal(capsys, *words)
    say(*words, "--absent", "age")
    assert "has the label fever" in refusal(
        capsys, *words, "--absent=age", "dataset.label_column=cough"
    )


def test_other_windows_are_scored_if_they_have_the_models_shape(trained, say, capsys):
    run, (x, y) = trained("signals"), windows(20, seed=2)
    np.savez("new.npz", x=x, y=y)
    say("evaluate", run, "dataset.path=new.npz", "out=out")
    assert written("predictions")["predicted"].tolist() == load_model(run).predict(x)
    np.savez("short.npz", x=x[..., :20], y=y)
    assert "20 steps" in refusal(capsys, "evaluate", run, "dataset.path=short.npz", "out=out")


@pytest.mark.parametrize("task", TARGETS)
def test_a_newcomer_gets_a_model_from_the_packed_parts_and_raw_rows(task, trained, say):
    rows = table_for(task, 60, seed=2).drop(columns="clinic")
    rows[rows.columns[::-1]].to_csv("own.csv", index=False)
    say("personalize", trained(task), "--pack", "shared.safetensors")
    say("personalize", "shared.safetensors", "dataset.path=own.csv", "out=own", "device=cpu")
    model, test, told = load_model("own"), rows.query("split == 'test'"), summary("own")["test"]
    truth = test[TARGETS[task]]
    name, score = {
        "classes": lambda: ("accuracy", np.mean(model.predict(test) == truth["ill"])),
        "labels": lambda: ("auroc", roc_auc_score(truth, model.probabilities(test))),
        "regression": lambda: ("rmse", root_mean_squared_error(truth, model.predict(test))),
    }[task]()
    assert (told["rows"], told[name]) == (15, pytest.approx(score, rel=1e-4))
    assert summary("own")["validation"]["rows"] == 45


def test_a_newcomer_gets_a_model_of_signals(trained, say):
    (x, y), (x_test, y_test) = windows(10, seed=2), windows(10, seed=3)
    np.savez("own.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    say("personalize", trained("signals"), "dataset.path=own.npz", "out=own", "train.steps=5")
    right = np.mean(load_model("own").predict(x_test) == y_test)
    assert summary("own")["test"].items() >= {"windows": 10, "accuracy": right}.items()
