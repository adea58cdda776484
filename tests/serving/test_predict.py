"""`fedweave predict` and the Python interface, on rows and signals."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import accuracy_score, roc_auc_score, root_mean_squared_error

from fedweave import FedweaveError, load_model
from tests.serving.clinics import FEATURES, SITES, TARGETS, table_for, windows
from tests.support.runs import metrics, refusal, summary

NORTH = ("--client", "north")
BY_HAND = {
    "classes": lambda rows, out: accuracy_score(rows["ill"], out["predicted"]),
    "labels": lambda rows, out: roc_auc_score(rows[TARGETS["labels"]], out.filter(like="prob")),
    "regression": lambda rows, out: root_mean_squared_error(
        rows[TARGETS["regression"]], out[["predicted_cost", "predicted_dose"]]
    ),
}


def saved(rows, name="rows.csv", **options):
    rows.to_csv(name, index=False, **options)
    return name


@pytest.mark.parametrize("task", TARGETS)
def test_raw_rows_in_any_order_get_the_score_that_the_run_reported(task, trained, predict):
    run, table = trained(task), table_for(task)
    reported = metrics(run)[-1][f"client_{summary(run)['metric']}"]
    for site, score in zip(SITES, reported, strict=True):
        rows = table.query(f"clinic == '{site}' and split == 'test'").sample(frac=1, random_state=0)
        given = rows[[*FEATURES[::-1], "patient_id"]].assign(remark="seen twice")
        out = predict(run, saved(given), "--client", site, "--round", "last")
        assert out["patient_id"].tolist() == rows["patient_id"].tolist()
        assert out["row"].tolist() == list(range(2, len(rows) + 2))
        assert BY_HAND[task](rows, out) == pytest.approx(score, rel=1e-4)


def test_a_row_is_read_alike_alone_and_in_every_form(trained, predict):
    run, rows = trained("classes"), table_for("classes", 40, seed=1)
    rows.loc[0, ["seen", "ward", "weight"]] = "03/04/2024", "007", np.nan
    wanted = predict(run, saved(rows), *NORTH)["probability_yes"].to_numpy()
    assert wanted.std() > 0.05
    typed = rows.assign(seen=pd.to_datetime(rows["seen"], dayfirst=True))
    typed.to_parquet("rows.parquet")
    german = saved(rows.rename(columns=str.upper), "de.csv", sep=";", decimal=",")
    for file in (saved(rows[:1], "one.csv"), german, "rows.parquet"):
        found = predict(run, file, *NORTH)["probability_yes"]
        np.testing.assert_allclose(found, wanted[: len(found)], atol=2e-6)
    model, records = load_model(run, "north"), rows.to_dict("records")
    del records[0]["weight"]
    for form in (rows, typed, pa.Table.from_pandas(typed), records, "rows.csv"):
        np.testing.assert_allclose(model.probabilities(form)[:, 1], wanted, atol=2e-6)
    assert model.predict(records) == np.where(wanted > 0.5, "yes", "no").tolist()
    assert model.predict([]) == []


def test_python_gets_lists_of_labels_and_values(trained):
    rows = table_for("labels", 30, seed=1)
    model = load_model(trained("labels"), "north")
    names = np.array(["cough", "fever"])
    assert model.predict(rows) == [names[p > 0.5].tolist() for p in model.probabilities(rows)]
    model = load_model(trained("regression"), "north")
    assert model.predict(rows).mean(axis=0) == pytest.approx([1e6, -0.075], rel=0.1)
    with pytest.raises(FedweaveError, match="gives no probabilities"):
        model.probabilities(rows)


def test_a_misspelt_header_is_refused_and_an_absent_column_is_missing(trained, predict, capsys):
    run, rows = trained("classes"), table_for("classes", 9, seed=1)
    file = saved(rows.rename(columns={"weight": "wieght"}))
    message = refusal(capsys, "predict", run, file, *NORTH)
    assert all(each in message for each in ("no column 'weight'", "wieght", "--absent weight"))
    assert "Did you mean weight?" in refusal(capsys, "predict", run, file, *NORTH, "--absent=wight")
    empty = predict(run, saved(rows.assign(weight="?"), "empty.csv"), *NORTH)
    assert predict(run, file, *NORTH, "--absent", "weight").equals(empty)

    Path("folder").mkdir()
    saved(rows, "folder/a.csv")
    saved(rows.drop(columns="age"), "folder/b.csv")
    assert "no column 'age'" in refusal(capsys, "predict", run, "folder", *NORTH)
    out = predict(run, "folder", "empty.csv", *NORTH, "--absent", "age")
    assert [Path(each).name for each in out["file"][::9]] == ["a.csv", "b.csv", "empty.csv"]

    model, records = load_model(run, "north"), rows.to_dict("records")
    lacking = model.with_absent("weight").probabilities(rows.drop(columns="weight"))
    np.testing.assert_allclose(lacking[:, 1], empty["probability_yes"], atol=2e-6)
    records[3]["aeg"] = records[3].pop("age")
    for given, words in ((records, "Row 3 has no column 'age'"), (records[0], "a list of rows")):
        with pytest.raises(FedweaveError, match=words):
            model.predict(given)


def test_new_categories_and_absurd_values_are_answered_and_told_of(trained, predict, caplog):
    rows = table_for("classes", 3, seed=1).assign(
        pain=["burning", "sharp", "Sharp "], age=[5e4, 50, 50]
    )
    assert len(predict(trained("classes"), saved(rows), *NORTH)) == 3
    assert "In 'pain', 1 of 3 rows have a category" in caplog.text
    assert "In 'age', 1 of 3 rows lie" in caplog.text


def test_the_file_is_safe_in_a_spreadsheet_and_replaces_no_data(trained, say, capsys):
    run, rows = trained("regression"), table_for("regression", 2, seed=1)
    words = ("predict", run, saved(rows.assign(patient_id=["=1+1", "007"])), *NORTH)
    for _ in range(2):
        say(*words, "--out", "out.csv")
    out = pd.read_csv("out.csv", dtype={"patient_id": str})
    assert out["patient_id"].tolist() == ["'=1+1", "007"]
    assert (out["predicted_dose"] < 0).all()
    saved(rows, "other.csv")
    for name in ("rows.csv", "other.csv"):
        assert "holds other data" in refusal(capsys, *words, "--out", name)
    for more, message in {
        ("--top", "2"): "Leave --top out",
        ("--pixel-range", "0", "9"): "takes no pixel range",
        ("dataset.path=x",): "takes no dataset.path",
        (saved(rows.assign(age="old"), "old.csv"),): "'old' in the column 'age'",
        ("nowhere.csv",): "nowhere.csv",
    }.items():
        assert message in refusal(capsys, *words, *more)


@pytest.mark.parametrize("total", ["Total,,,,,", "Total (n=2),110,150,-,-,-", "Sum: 2 rows,,,,,"])
def test_a_line_of_totals_gets_no_prediction_and_is_told_of(total, trained, predict, caplog):
    rows = "a,50,70,sharp,007,01/02/2023\nb,60,80,sharp,012,02/02/2023\nc,,,,,\n"
    Path("rows.csv").write_text(f"id,{','.join(FEATURES)}\n{rows}{total}\n")
    assert predict(trained("classes"), "rows.csv", *NORTH)["id"].tolist() == ["a", "b", "c"]
    assert "The totals from row 5 of rows.csv are left out." in caplog.text


def test_a_file_of_another_kind_is_named_as_such(trained, capsys):
    np.save("x.npy", windows(2)[0])
    message = refusal(capsys, "predict", trained("classes"), "x.npy", *NORTH)
    assert "x.npy holds arrays, and this model takes rows, from files such as .csv" in message
    message = refusal(capsys, "predict", trained("signals"), saved(table_for("classes", 2)))
    assert "rows.csv holds a table, and this model takes windows" in message


def test_raw_windows_get_the_accuracy_that_the_run_reported(trained, predict, capsys):
    run, (x, y) = trained("signals"), windows(30, seed=1)
    np.save("x.npy", x)
    out = predict(run, "x.npy")
    assert np.mean(out["predicted"] == y) == summary(run)["selected_accuracy"]
    assert load_model(run).predict(list(x)) == out["predicted"].tolist()
    np.savez("x.npz", x=x[::-1].astype(np.float64), y=y, subject=np.arange(30) + 100)
    again = predict(run, "x.npz")
    assert again["subject"].tolist() == list(range(100, 130))
    np.testing.assert_allclose(again["probability_run"][::-1], out["probability_run"], atol=2e-6)

    np.save("swapped.npy", x.transpose(0, 2, 1))
    np.save("infinite.npy", np.where(np.arange(30)[:, None, None] == 7, np.inf, x))
    np.savez("pickled.npz", x=np.array([{}]))
    Path("text.npz").write_text(json.dumps([1]))
    for words, message in {
        ("swapped.npy",): "2 channels × 32 steps",
        ("infinite.npy",): "Window 7 holds infinity",
        ("pickled.npz",): "not a readable npy or npz",
        ("text.npz",): "not a readable npy or npz",
        ("x.npy", "--absent", "age"): "is for tables",
    }.items():
        assert message in refusal(capsys, "predict", run, *words)
