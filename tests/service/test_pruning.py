"""`fedweave deploy prune`, on a device and on its server."""

import io
import os
import shutil
from pathlib import Path

import pytest

from fedweave.errors import RunError
from fedweave.store import position_splits
from tests.store.released import contents, unpack
from tests.support.fleet import trains
from tests.support.runs import refusal


def with_tensors(*folders):
    return {Path(each).name for each in folders if any(Path(each).rglob("*.safetensors"))}


def records_in(*folders):
    files = {path: bits for each in folders for path, bits in contents(each).items() if bits}
    return {
        p: bits for p, bits in files.items() if p.suffix != ".safetensors" and "lock" not in p.name
    }


def test_it_frees_only_what_nothing_needs_and_only_after_a_yes(operator, capsys):
    names = {out: operator.train(out, "strategy=fedper") for out in ("a", "b", "c", "d")}
    # `e` starts from `b`, and stops because every device leaves.
    operator.fleet.before = lambda fleet, _, message: trains(message, 2) and fleet.online.clear()
    with pytest.raises(RunError):
        operator.train("e", "strategy=fedper", "init=b", "rounds=3", "deadline=0.05")
    names["e"] = operator.name_of("e")
    operator.fleet.online, operator.fleet.before = {0, 1}, lambda *_: False
    on_device = [f"device0/runs/{name}" for name in names.values()]
    records = records_in("device0/runs", *names)

    assert f"Delete  {Path(on_device[0]).absolute()}" in operator.say("deploy", "prune", "device0")
    assert "Nothing is deleted" in operator.say("deploy", "prune", "kit")
    assert len(with_tensors(*on_device)) == len(with_tensors(*names)) == 5

    operator.say("deploy", "prune", "device0", "--yes")
    assert with_tensors(*on_device) == {names[out] for out in "bcde"}
    operator.say("deploy", "prune", "kit", "--yes", "--keep", "a")
    assert with_tensors(*names) == set("acde")  # `e` has its own copy of `b`
    assert records.items() <= records_in("device0/runs", *names).items()
    assert "has no model" in refusal(capsys, "deploy", "promote", names["a"], "device0")
    for words in (["resume", "b"], ["run", "init=b"], ["evaluate", "b"]):
        assert "prune` has deleted" in refusal(capsys, *words)
    operator.say("deploy", "rollback", "device0")
    assert operator.in_service == names["c"]

    shutil.copytree("device0", "other", symlinks=True)
    operator.say("deploy", "prune", "other", "--yes", "--abandon", names["e"])
    assert with_tensors(*Path("other/runs").glob("[0-9]*")) == {names[out] for out in "bcd"}
    assert "unfinished run" in refusal(capsys, "deploy", "prune", "kit", "--abandon", "d")
    operator.resume("e")
    assert "starts afresh" not in Path("e/warnings.log").read_text()


def test_what_serves_stays_although_later_runs_were_held_back(operator, monkeypatch):
    good, bad = operator.train("good"), operator.spoil("bad")
    last = operator.train("last")
    monkeypatch.setattr("sys.stdin", io.StringIO("no\ny\n"))
    assert "Nothing is deleted" in operator.say("deploy", "prune", "device0")
    operator.say("deploy", "prune", "device0")
    assert with_tensors(*Path("device0/runs").glob("[0-9]*")) == {good, last}
    assert operator.models()[bad]["state"] == "no model"
    operator.say("deploy", "prune", "kit", "--yes")
    assert "good" in with_tensors("good", "bad", "last")


def test_a_stored_backbone_goes_with_the_last_run_that_links_to_it(operator):
    runs = [operator.train(out) for out in "abc"]
    (store := Path("device0/weights")).mkdir()
    for name, run in (("old", runs[0]), ("used", runs[2])):
        (store / f"{name}.safetensors").write_bytes(bytes(10**6))
        os.link(store / f"{name}.safetensors", f"device0/runs/{run}/pretrained.safetensors")
    assert "Freed 1.0 MB" in operator.say("deploy", "prune", "device0", "--yes")
    assert [file.stem for file in store.iterdir()] == ["used"]


def test_a_released_run_still_tells_which_photos_it_had(operator):
    shutil.rmtree("kit")
    unpack("0.2")
    runs = Path("kit/devices/0/runs")
    oldest = runs / "20200101-000000-00000000"
    for each in (oldest, runs / "20210101-000000-00000000"):
        shutil.copytree(runs / "latest", each)
    photos = [Path("old.png"), Path("new.png")]
    for file, time in (
        *((f, 200) for f in oldest.rglob("*.*")),
        *zip(photos, (100, 300), strict=True),
    ):
        file.touch()
        os.utime(file, (time, time))
    operator.say("deploy", "prune", "kit/devices/0", "--yes")
    assert with_tensors(*runs.glob("[0-9]*")) == {each.name for each in runs.glob("202[1-9]*")}
    assert position_splits.older(2, list(map(str, photos)), oldest).tolist() == [0]


def test_the_run_that_a_rollback_left_stays_until_another_serves(operator):
    first, second, third = (operator.train(out) for out in "abc")
    for _ in range(2):
        said = operator.say("deploy", "rollback", "device0")
    assert f"promote {second}" in said
    operator.say("deploy", "promote", first, "device0")  # which is in service already
    operator.say("deploy", "prune", "device0", "--yes")
    assert second in with_tensors(*Path("device0/runs").glob("[0-9]*"))
    operator.say("deploy", "promote", third, "device0")
    operator.say("deploy", "prune", "device0", "--yes")
    assert with_tensors(*Path("device0/runs").glob("[0-9]*")) == {first, third}
