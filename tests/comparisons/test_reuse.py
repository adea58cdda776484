"""A comparison finds its runs by their settings and by the digests of their data and code."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import fedweave
from fedweave.cli.main import main
from fedweave.comparisons import comparison
from fedweave.comparisons.reports.entries import Entry, Manifest
from fedweave.conf import compose
from fedweave.store.digests import code_digests
from fedweave.store.run_folder import RunFolder
from tests.comparisons.test_growth import seconds
from tests.formats.comparisons.write import COMMANDS, DIGITS, HERE, PHOTOS, draw_photos
from tests.formats.write import MASKS, RECIPE, TINY
from tests.store.released import unpack
from tests.support.runs import metrics, refusal

pytestmark = pytest.mark.usefixtures("_without_plots", "_own_files")

ON_PHOTOS = (*PHOTOS.split(), "partition=iid", "strategies=[fedavg]")


@pytest.fixture
def _own_files(monkeypatch):
    draw_photos(Path("photos"))
    shutil.copy(HERE / "tiny.py", ".")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("tiny", None)


@pytest.fixture
def change_default(monkeypatch, tmp_path_factory):
    """Edits a copy of the package's configs, as a later release would."""

    def change(file, old, new):
        configs = shutil.copytree(compose.CONFIG_DIR, tmp_path_factory.mktemp("conf") / "conf")
        text = (configs / file).read_text()
        assert old in text
        (configs / file).write_text(text.replace(old, new))
        monkeypatch.setattr(compose, "CONFIG_DIR", configs)

    return change


def folders(*words, out=("out=out",)):
    return [Path(each) for each in fedweave.compare(*words, *out).results.folder]


def stored_files(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def setting(folder, key):
    return RunFolder(folder).read_settings().deciding()[key]


def released(release, name):
    shutil.copytree(HERE / release / name, "out")
    return [*COMMANDS[release][name].split(), "out=out"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "name"),
    [
        ("0.1", "tuned"),
        ("0.2", "trials"),
        pytest.param("0.2", "tuned", marks=pytest.mark.exhaustive),
    ],
)
def test_a_released_comparison_reports_is_reused_and_grows(capsys, change_default, release, name):
    command = released(release, name)
    as_released, runs = stored_files("out"), stored_files("out/runs")
    before = fedweave.open_run("out").results
    assert before.accuracy.notna().all()
    assert stored_files("out") == as_released

    change_default("config.yaml", "batch_size: 32", "batch_size: 8")
    Path("photos").rename("moved")
    command = [word.replace("=photos", "=moved") for word in command]
    assert main(command) == 0
    assert "train.batch_size=32 (now 8)" in capsys.readouterr().out
    assert stored_files("out/runs") == runs
    assert list(fedweave.open_run("out").results.folder) == list(before.folder)

    grown = fedweave.compare(*command[1:], "rounds=3", "seeds=[0,1]").results
    assert {setting(folder, "train.batch_size") for folder in grown.folder} == {32}
    old = [seconds(folder) for folder in {file.parent for file in runs if file.suffix == ".jsonl"}]
    for folder in grown.folder[grown.seed == 0]:
        assert len(metrics(folder)) == 3
        assert seconds(folder)[:2] in old
    assert len({RunFolder(folder).read_digests()["dataset"] for folder in grown.folder}) == 1
    assert set(fedweave.open_run("out").table["round"]) == {"last"}


@pytest.mark.slow
def test_a_strategy_that_joins_a_released_comparison_gets_its_split():
    command = released("0.2", "tuned")
    old, added = folders(*command[1:-2], "strategies=[fedavg,fedprox]")
    assert (HERE / "0.2/tuned/runs" / old.name).is_dir()
    assert RunFolder(added).read_digests()["dataset"] == RunFolder(old).read_digests()["dataset"]
    assert (added / "partition.json").read_bytes() == (old / "partition.json").read_bytes()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_comparison_keeps_the_strategies_that_it_began_with(capsys):
    words = (*DIGITS.split(), "seeds=[0]", "jobs=1", "rounds=1")
    before = folders(*words, "strategies=[fedavg,local,fedapa]")
    stored = json.loads((file := Path("out/comparison.json")).read_text())
    file.write_text(json.dumps({key: stored[key] for key in ("baseline", "target", "runs")}))
    for _ in range(2):
        assert folders(*words) == before
        assert "keeps strategies=[fedavg,local,fedapa] round=last" in capsys.readouterr().out
    fresh = fedweave.compare(*words, "out=fresh").table
    assert list(fresh.strategy) == ["local", "fedavg", "fedapa", "fedprior"]


@pytest.mark.slow
def test_a_run_whose_data_was_misread_reports_the_reason_and_is_run_again(capsys):
    unpack("0.1")
    misread = Path(shutil.copytree("runs/masks", "out/runs/masks")).absolute()
    Manifest([Entry(str(misread), "fedavg", 0)]).save(misread.parents[1])
    Path("data").rename("away")
    assert main(["report", "out"]) == 0
    assert "may have misread its data" in capsys.readouterr().out
    Path("away").rename("data")
    assert main(["report", "out"]) == 0
    assert "has a wrong result: fedweave 0.1 misread its data" in capsys.readouterr().out

    words = (*RECIPE.split(), *MASKS.split(), "strategies=[fedavg]", "seeds=[0]", "jobs=1")
    assert folders(*words) != [misread]
    printed = capsys.readouterr().out
    assert "will be run again, since fedweave 0.1 misread its data" in printed
    assert "wrong result" not in printed


def test_a_run_with_hard_groups_is_marked_and_not_taken_for_one_with_learned_weights(capsys):
    unpack("0.2")
    old = Path(shutil.copytree("runs/hard_groups", "out/runs/hard_groups")).absolute()
    Manifest([Entry(str(old), "fedapa_prior", 0)]).save(old.parents[1])
    assert main(["report", "out"]) == 0
    assert "trained with hard groups" in capsys.readouterr().out

    words = (*RECIPE.split(), "clients=6", "partition=iid", "partition.groups=2", "seeds=[0]")
    words += (*TINY.split(), "dataset.train_limit=240", "dataset.test_limit=24", "jobs=1")
    words += ("strategies=[fedapa_prior]",)
    assert folders(*words) != [old]
    printed = capsys.readouterr().out
    assert "will be run again, since the stored run trained with hard groups" in printed
    assert printed.count("hard groups") == 1


@pytest.mark.parametrize("release", COMMANDS)
def test_a_released_multirun_reports(release):
    released(release, "multirun")
    assert main(["report", "out", "out=report"]) == 0
    assert Path("report/results.csv").read_text().count("finished") == 2


@pytest.mark.slow
def test_a_released_multirun_carries_on_under_its_own_defaults(capsys, change_default):
    command = released("0.2", "multirun")  # the first release that could carry one on
    shutil.rmtree("out/1")
    finished = Path("out/0/metrics.jsonl").read_bytes()
    change_default("config.yaml", "lr: 0.02 ", "lr: 0.5 ")
    assert "run 0 differs in train.lr" in refusal(capsys, *command, "train.lr=0.5")
    assert main(command) == 0
    assert Path("out/0/metrics.jsonl").read_bytes() == finished
    assert setting("out/1", "train.lr") == 0.02

    Path("tiny.py").write_text(Path("tiny.py").read_text().replace("tanh", "relu"))
    assert "the module tiny has changed" in refusal(capsys, *command)


@pytest.mark.parametrize("release", COMMANDS)
def test_a_released_study_that_was_stopped_starts_over(capsys, release):
    command = released(release, "study")
    assert "other settings" in refusal(capsys, *command, "lr=1")
    assert main(command) == 0


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_released_run_that_asked_for_kernels_and_got_none_is_found(capsys):
    words = ("strategies=[local]", "seeds=[0]", "model=squeezenet", "dataset.size=32", "jobs=1")
    words = (*DIGITS.split()[1:], *words, "rounds=1", "train.epochs=1")
    (first,) = folders(*words, "train.native=false")
    config = first / "config.yaml"
    as_released = config.read_text().replace("native: false", "native: true")
    config.write_text(as_released.replace("format: 4\n", ""))
    Path("out/runs.json").unlink()
    assert folders(*words, "train.native=true") == folders(*words) == [first]


@pytest.mark.slow
def test_a_changed_default_reaches_only_those_who_ask_or_start_anew(change_default):
    words = (*ON_PHOTOS, "strategies=[fedprox]")
    (first,) = folders(*words)
    (slow,) = folders(*words, "train.momentum=0.1")
    change_default("config.yaml", "momentum: 0.9 ", "momentum: 0.1 ")
    change_default("strategy/fedprox.yaml", "mu: 0.01", "mu: 0.5")
    assert folders(*words) == [first]
    assert folders(*words, "train.momentum=0.1") == [slow]

    again, added = folders(*words, "strategies=[fedprox,fedper]")
    assert (again, setting(added, "train.momentum")) == (first, 0.9)
    (asked,) = folders(*words, "fedprox.mu=0.5")
    assert setting(asked, "strategy.mu") == 0.5
    (fresh,) = folders(*words, out=["out=fresh"])
    assert (setting(fresh, "train.momentum"), setting(fresh, "strategy.mu")) == (0.1, 0.5)


@pytest.mark.slow
def test_a_key_that_is_added_and_another_default_choice_train_nothing_again(change_default):
    change_default("strategy/fedprox.yaml", "mu: 0.01", "")
    words = (*PHOTOS.split(), "strategies=[fedprox]")
    change_default("config.yaml", "partition: dirichlet", "partition: iid")
    before = folders(*words)
    change_default("strategy/fedprox.yaml", "name: fedprox", "name: fedprox\nmu: 0.7")
    change_default("config.yaml", "partition: iid", "partition: pathological")
    assert folders(*words) == before


@pytest.mark.slow
def test_what_a_users_config_sets_is_no_default():
    Path("conf/experiment").mkdir(parents=True)
    words = (*ON_PHOTOS, f"hydra.searchpath=['file://{Path('conf').absolute()}']", "experiment=my")
    for rate in (0.1, 0.2):
        Path("conf/experiment/my.yaml").write_text(f"# @package _global_\ntrain:\n  lr: {rate}\n")
        assert [setting(folder, "train.lr") for folder in folders(*words)] == [rate]


@pytest.mark.slow
def test_changed_data_or_code_is_run_again(capsys):
    (first,) = folders(*ON_PHOTOS)
    code = Path("tiny.py").read_text()
    Path("tiny.py").write_text(f"# A remark.\n{code}")
    assert folders(*ON_PHOTOS) == [first]
    Path("tiny.py").write_text(code.replace("tanh", "sigmoid"))
    (edited,) = folders(*ON_PHOTOS)
    assert "run again, since the module tiny has changed" in capsys.readouterr().out
    assert metrics(edited)[0]["train_loss"] != metrics(first)[0]["train_loss"]
    shutil.copy("photos/kind0/0.png", "photos/kind0/2.png")
    assert folders(*ON_PHOTOS) not in ([first], [edited])
    assert "run again, since dataset has changed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_moved_partition_file_is_known_and_an_edited_strategy_is_run_again(capsys):
    method = Path("my_fedavg.py")
    method.write_text(
        "from fedweave.strategies.fedavg import FedAvg\n\nclass Mine(FedAvg):\n    pass\n"
    )
    Path("a.json").write_text(json.dumps({"train": [list(range(20)), list(range(20, 48))]}))
    words = (*ON_PHOTOS, "partition=file", "fedavg.server=my_fedavg.Mine")
    before = folders(*words, "partition.path=a.json")
    Path("a.json").rename("b.json")
    assert folders(*words, "partition.path=b.json") == before
    method.write_text(method.read_text().replace("pass", "edited = True"))
    assert folders(*words, "partition.path=b.json") != before
    assert "since the module my_fedavg has changed" in capsys.readouterr().out


@pytest.mark.slow
def test_without_out_a_moved_data_folder_is_not_trained_on_again():
    (first,) = folders(*ON_PHOTOS, out=())
    Path("photos").rename("moved")
    words = [word.replace("=photos", "=moved") for word in ON_PHOTOS]
    (second,) = folders(*words, out=())
    assert metrics(second) == metrics(first)  # with their seconds


@pytest.mark.slow
def test_data_that_changes_while_a_run_waits_fails_that_run(capsys, monkeypatch):
    start = comparison.run_side_by_side

    def change_a_photo_and_start(*arguments):
        shutil.copy("photos/kind0/0.png", "photos/kind0/2.png")
        return start(*arguments)

    monkeypatch.setattr(comparison, "run_side_by_side", change_a_photo_and_start)
    assert main(["compare", *ON_PHOTOS, "out=out"]) == 1
    assert "seed 0, failed: dataset has changed since the command began" in capsys.readouterr().out
    assert not list(Path("out").glob("runs/*"))


@pytest.mark.slow
def test_a_run_that_was_given_more_rounds_by_hand_is_left_alone(change_default):
    change_default("config.yaml", "rounds: 20", "rounds: 2")
    words = [word for word in ON_PHOTOS if word != "rounds=2"]
    (first,) = folders(*words)
    assert main(["resume", str(first), "rounds=3"]) == 0
    (second,) = folders(*words)
    assert (len(metrics(first)), len(metrics(second))) == (3, 2)


@pytest.mark.parametrize("file", ["comparison.json", "runs.json"])
def test_a_damaged_or_newer_file_is_named(capsys, file):
    command = released("0.2", "tuned")
    command = command if file == "runs.json" else ["report", "out"]
    Path("out", file).write_text("[1")
    assert f"{file} is damaged" in refusal(capsys, *command)
    Path("out", file).write_text(json.dumps({"format": 99}))
    assert f"{file} has comparison format 99" in refusal(capsys, *command)


def test_code_is_followed_through_the_users_imports_without_being_run():
    Path("mine/parts").mkdir(parents=True)  # without __init__.py
    sources = {
        "mine/__init__.py": "raise SystemExit",
        "mine/method.py": "import json, torch, fedweave\nfrom .parts import sizes",
        "mine/parts/sizes.py": "def width():\n    from constants import WIDTH",
        "mine/unused.py": "",
        "constants.py": "WIDTH = 4",
    }
    for file, source in sources.items():
        Path(file).write_text(source)
    values = {"model.name": "lenet5", "strategy.server": "fedweave.strategies.fedavg.FedAvg"}
    assert code_digests(values) == {}
    before = code_digests(values := values | {"strategy.client": "mine.method.Client"})
    modules = {"mine", "mine.method", "mine.parts.sizes", "constants"}
    assert set(before) == {f"the module {name}" for name in modules}
    Path("constants.py").write_text("WIDTH = 5")
    changed = before.items() - code_digests(values).items()
    assert [name for name, _ in changed] == ["the module constants"]
