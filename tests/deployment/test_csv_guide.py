"""Follows docs/csv-to-devices.md in a shell, with a real SuperLink and three SuperNodes."""

import json
import subprocess
from pathlib import Path

import onnxruntime
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer

from tests.support.processes import PATIENCE, free_port, kill_all
from tests.support.runs import summary
from tests.test_manual import DOCS, blocks

pytestmark = [pytest.mark.deployment, pytest.mark.slow, pytest.mark.exhaustive]


def test_the_guide_leads_from_csv_files_to_a_model_on_three_devices(flower_env):
    script = "".join(blocks(DOCS / "csv-to-devices.md", "sh"))
    script = script.replace(":8443", f":{free_port()} --control-port {free_port()}")
    try:
        with Path("shell.log").open("w") as log:
            shell = subprocess.run(
                ["bash", "-ec", f"{script}wait"],
                env=flower_env,
                stdout=log,
                stderr=log,
                timeout=4 * PATIENCE,
                check=False,
            )
    finally:
        kill_all(flower_env)
    assert shell.returncode == 0, Path("shell.log").read_text()

    assert "Traceback" not in Path("server.log").read_text()
    assert summary("runs/clinics")["selected_accuracy"] > 0.9
    for client in range(3):
        lines = Path(f"kit/devices/{client}/sent.jsonl").read_text().splitlines()
        assert any(json.loads(each)["masked"] for each in lines)
    answers, data = pd.read_csv("answers.csv"), load_breast_cancer()
    assert (answers["predicted"] == data.target_names[data.target[answers["id"]]]).sum() >= 9
    new = pd.read_csv("new.csv").drop(columns="id")
    feed = {name: new[name].to_numpy(float) for name in new}
    (shares,) = onnxruntime.InferenceSession("clinic0.onnx").run(None, feed)
    assert shares[:, 1] == pytest.approx(answers["probability_malignant"].to_numpy(), abs=1e-5)
    scores = pd.read_csv("evaluation/metrics.csv").iloc[0]
    assert scores["accuracy"] > 0.9 > scores["baseline_accuracy"]
