"""The forecast of a sweep's time, from made-up rounds on a made-up clock."""

import json
import os
from pathlib import Path

from fedweave.comparisons.forecast import Forecast
from fedweave.conf.compose import compose_settings

DEFAULTS = compose_settings([])


def planned(out, rounds=100, every=1):
    evaluation = DEFAULTS.eval.model_copy(update={"every": every})
    return DEFAULTS.model_copy(update={"out": out, "rounds": rounds, "eval": evaluation})


def log(out, seconds, began=0, now=0):
    Path(out).mkdir(exist_ok=True)
    lines = (json.dumps({"round": at, "seconds": each}) for at, each in enumerate(seconds, 1))
    Path(out, "metrics.jsonl").write_text("".join(f"{line}\n" for line in lines))
    Path(out, "partition.json").touch()
    os.utime(Path(out, "partition.json"), (began, began))
    os.utime(Path(out, "metrics.jsonl"), (now, now))


def test_the_first_round_and_the_first_evaluation_set_no_pace():
    forecast = Forecast([planned("a", every=3)], 1)
    log("a", [600])
    assert forecast.time_left() == ""
    log("a", [600, 1, 300])
    assert forecast.time_left() == "about 97 seconds"
    log("a", [600, 1, 300, 1, 1, 7])  # two rounds of 1 s for each of 7 s
    assert forecast.time_left() == "about 5 minutes"


def test_each_run_is_charged_its_own_start_and_not_that_of_the_sweep(monkeypatch):
    now = 0
    monkeypatch.setattr("fedweave.comparisons.forecast.time", lambda: now)
    forecast = Forecast([planned(out, rounds=4) for out in "abcd"], 1)
    log("a", [300, 1, 1, 1], began=100, now=(now := 403))
    forecast.note_end("a")
    assert forecast.time_left() == "about 12 seconds"
    log("b", [6, 1, 1, 1], began=418, now=(now := 427))  # 20 s beside its four rounds
    forecast.note_end("b")
    assert forecast.time_left() == "about 48 seconds"
