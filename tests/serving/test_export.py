"""`fedweave export`, for models of rows and signals."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from fedweave import load_model
from fedweave.cli.main import main
from tests.serving.clinics import FEATURES, TARGETS, patients, train_on_table, windows
from tests.support.runs import mostly_exhaustive, refusal, run

pytestmark = pytest.mark.slow


def awkward_rows():
    rows = patients(30, seed=1)[FEATURES]
    rows.loc[:6, "pain"] = ["DULL  Ache ", "GRÖSSER2", "größer²", "burning", "", "n/a", "Sharp."]
    rows.loc[:2, "ward"] = ["7", "12.0", "999"]
    rows.loc[:2, "weight"] = [np.nan, 1e30, np.inf]
    rows.loc[3, "seen"] = None
    return rows


def under_onnxruntime(file, rows):
    days = pd.to_datetime(rows["seen"], dayfirst=True) - pd.Timestamp("1970-01-01")
    feed = {name: rows[name].to_numpy(object) for name in ("pain", "ward")}
    feed |= {name: rows[name].to_numpy(float) for name in ("age", "weight")}
    session = onnxruntime.InferenceSession(file)
    (answers,) = session.run(None, feed | {"seen": days.dt.days.to_numpy(float)})
    return answers, session


@pytest.mark.parametrize("task", mostly_exhaustive(TARGETS, "regression"))
def test_the_file_takes_raw_columns_and_answers_as_predict_does(task, trained, say):
    say("export", trained(task), "--client", "west", "--out", "west.onnx")
    model, rows = load_model(trained(task), "west"), awkward_rows()
    answers, session = under_onnxruntime("west.onnx", rows)
    wanted = model.predict(rows) if task == "regression" else model.probabilities(rows)
    np.testing.assert_allclose((answers - wanted) / wanted.std(axis=0), 0, atol=1e-4)
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    assert (columns["seen"]["kind"], columns["ward"]["categories"]) == ("date", ["12", "230", "7"])


def test_a_studys_codes_and_doubled_letters_are_exported(say):
    rows = patients(120)[["age", "ill"]].assign(
        age=lambda each: each["age"].mask(each.index % 9 == 0, 999),
        genotype=["SS", "AS", "AA", "refused"] * 30,
        bp=[f"{110 + n % 40}/{60 + n % 30}" for n in range(120)],
    )
    rows.to_csv("study.csv", index=False)
    data = ("dataset=table", "dataset.path=study.csv", "dataset.label_column=ill")
    codes = "dataset.missing={age:999,genotype:refused}"
    folder = run(Path("run"), codes, "strategy=fedavg", "clients=2", "rounds=1", base=data)
    say("export", folder, "--out", "study.onnx")
    feed = {"age": [999.0], "bp (systolic)": [130.0], "bp (diastolic)": [70.0]}
    (answers,) = onnxruntime.InferenceSession("study.onnx").run(
        None, feed | {"genotype": ["Refused"]}
    )
    for age, genotype in ((999, "refused"), (None, None)):
        row = {"age": age, "genotype": genotype, "bp": "130/70"}
        np.testing.assert_allclose(answers, load_model(folder).probabilities([row]), atol=1e-5)


@pytest.mark.exhaustive
def test_a_private_runs_hashed_categories_are_exported(say):
    folder = train_on_table(
        ".", "classes", "strategy=fedavg", "privacy.unit=record", "privacy.epsilon=50"
    )
    say("export", folder, "--out", "private.onnx")
    rows = patients(30, seed=1).assign(pain=["Sharp", "dull ache", ""] * 10, ward="230")
    answers, _ = under_onnxruntime("private.onnx", rows)
    np.testing.assert_allclose(answers, load_model(folder).probabilities(rows), atol=1e-5)


@pytest.mark.exhaustive
def test_a_front_that_differs_from_the_product_is_not_written(trained, monkeypatch, capsys):
    monkeypatch.setattr("fedweave.serving.exporting.tables._spellings", lambda name, _: name)
    assert main(["export", str(trained("classes")), "--client", "0", "--out", "a.onnx"]) == 1
    assert "differs from torch's" in capsys.readouterr().err
    assert not Path("a.onnx").exists()


def test_the_file_takes_raw_signals_and_other_formats_are_refused(trained, say, capsys):
    run, x = trained("signals"), windows(6, seed=1)[0]
    x[0, 1, 4:9] = np.nan
    say("export", run, "--out", "moves.onnx")
    (answers,) = onnxruntime.InferenceSession("moves.onnx").run(["probabilities"], {"signals": x})
    np.testing.assert_allclose(answers, load_model(run).probabilities(x), atol=1e-5)
    assert "only ONNX" in refusal(capsys, "export", run, "--out", "moves.tflite")
