import io
from functools import cache

import pandas as pd
import pytest

from fedweave.cli.main import main
from tests.serving.clinics import train_on_signals, train_on_table


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Give the run of a task on the clinics' table, or that on `signals`. Each is made once."""

    @cache
    def of(task):
        folder = tmp_path_factory.mktemp(task)
        if task == "signals":
            return train_on_signals(folder, "strategy=fedavg")
        return train_on_table(folder, task)

    return of


@pytest.fixture
def say(capsys, monkeypatch):
    monkeypatch.setattr("fedweave.comparisons.reports.classes.can_plot", lambda *_, **__: False)

    def printed(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return printed


@pytest.fixture
def predict(say):
    return lambda *words: pd.read_csv(io.StringIO(say("predict", *words)), keep_default_na=False)
