"""Runs the commands of the README and the tutorial at a small size, and follows every link."""

import csv
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from flwr.common.config import parse_config_args
from PIL import Image

from fedweave import open_run
from fedweave.cli.main import main
from fedweave.conf.run_config import RunConfig
from tests.support.backbones import write_backbone

PROJECT = Path(__file__).resolve().parents[1]
README, DOCS = PROJECT / "README.md", PROJECT / "docs"
PAGES = [README, PROJECT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
MAKEFILE = (PROJECT / "Makefile").read_text(encoding="utf-8")

CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SMALL = (
    *("rounds=1", "train.epochs=1", "dataset.train_limit=100", "dataset.test_limit=40"),
    *("device=cpu", "train.native=false", "engine.workers=0"),
)
# These install, or run this suite.
NOT_RUN = {"make install", "make test", "source .venv/bin/activate"}


def blocks(page, language):
    found = CODE_BLOCK.findall(page.read_text(encoding="utf-8"))
    return [code for kind, code in found if kind == language]


def shell_lines(page):
    return "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()


def run_configs(page):
    """What each `flwr run` command on the page gives with -c, as Flower reads it."""
    lines = [shlex.split(line) for line in shell_lines(page) if line.startswith("flwr run")]
    return [parse_config_args([words[words.index("-c") + 1]]) for words in lines]


def commands(page):
    """The arguments of each `fedweave` command on the page, and of those that `make` runs."""
    found = []
    for line in shell_lines(page):
        words = shlex.split(line, comments=True)
        if words[0] == "make":
            recipe = re.search(rf"^{words[1]}:.*\n\t?(.*)", MAKEFILE, re.MULTILINE)
            assert recipe, line
        if shlex.join(words) not in NOT_RUN and words[0] != "flwr":
            program, *arguments = shlex.split(recipe[1]) if words[0] == "make" else words
            assert Path(program).name == "fedweave", line
            found.append(arguments)
    return found


def at_a_small_size(arguments):
    match arguments[0]:
        case "run":
            return [*arguments, *SMALL, "clients=2"]
        case "compare":
            return [*arguments, *SMALL, "clients=2", "seeds=[0]", "jobs=1"]
        case "resume":
            return [re.sub(r"^rounds=\d+$", "rounds=2", argument) for argument in arguments]
    return arguments


def write_images(folder, classes, size):
    random = np.random.default_rng(0)
    for name in classes:
        Path(folder, name).mkdir(parents=True)
        for number in range(5):
            pixels = random.integers(256, size=(*size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(Path(folder, name, f"{number}.png"))


@pytest.mark.slow
def test_the_tutorial_leads_from_a_partition_to_a_report(capsys):
    page = DOCS / "tutorial.md"
    printed = {}
    for arguments in commands(page):
        assert main(at_a_small_size(arguments)) == 0
        printed[arguments[0]] = capsys.readouterr().out

    partition, table = blocks(page, "text")
    shown = partition.removesuffix("...\n").split()
    assert printed["partition"].split()[: len(shown)] == shown

    fedavg = open_run("runs/fedavg")
    assert (fedavg.summary["status"], fedavg.summary["scored"]) == ("finished", "global")
    assert [record["round"] for record in fedavg.metrics] == [1, 2]
    files = re.findall(r"^\| `(\S+)` \|", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert files
    assert all((fedavg.path / file).is_file() for file in files)

    (code,) = blocks(page, "python")
    exec(code, {})
    accuracy, predictions = capsys.readouterr().out.splitlines()
    assert accuracy == f"personal {open_run('runs/fedapa').summary['selected_accuracy']}"
    assert re.fullmatch(r"\['\d'(, '\d'){4}\]", predictions)

    header, *rows = (line.split() for line in table.splitlines())
    lines = [line.split() for line in printed["compare"].splitlines()]
    printed_rows = lines[lines.index(header) + 1 :][: len(rows)]
    assert [row[0] for row in printed_rows] == [row[0] for row in rows]
    with Path("runs/demo/results.csv").open() as file:
        results = {(row["strategy"], row["scored"], row["status"]) for row in csv.DictReader(file)}
    assert results == {
        (name.lower(), "global" if name == "FedAvg" else "personal", "finished")
        for name, *_ in rows[:-1]  # the last is the trivial baseline
    }
    assert all(row[0] in Path("runs/demo/report.html").read_text(encoding="utf-8") for row in rows)
    assert {"results.md", "results.tex"} <= {file.name for file in Path("runs/demo").iterdir()}


def test_the_readmes_demo_is_the_comparison_of_the_tutorial():
    assert commands(README)[0] == commands(DOCS / "tutorial.md")[-1]


def test_the_manuals_flwr_commands_use_declared_keys_and_it_lists_them_all():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text(encoding="utf-8"))
    declared = project["tool"]["flwr"]["app"]["config"].keys()
    configs = [config for page in PAGES for config in run_configs(page)]
    assert configs
    for config in configs:
        assert config.keys() <= declared
        RunConfig.parse(config)
    listed = re.findall(r"^\| (`.*?) \|", prose(DOCS / "engines.md"), re.MULTILINE)
    assert declared <= set(re.findall(r"`(.*?)`", " ".join(listed)))


@pytest.mark.slow
def test_the_settings_of_the_readmes_flwr_command_train_the_main_job():
    """On the local engine, since tests/engines starts Flower's runtime."""
    for split in ("train", "test"):
        write_images(f"cifar10/{split}", "abcdefghij", (32, 32))
    config = run_configs(README)[0]
    arguments = at_a_small_size(["run", *RunConfig.parse(config).overrides])
    assert main([*arguments, "dataset.path=cifar10", "out=run"]) == 0
    run = open_run("run")
    names = [run.settings[group]["name"] for group in ("strategy", "model", "dataset", "partition")]
    assert names == ["fedapa", "resnet18", "cifar10", "dirichlet"]
    assert run.summary["status"] == "finished"


@pytest.mark.slow
def test_the_readmes_command_for_a_table_finds_its_sites():
    rows = (f"{'AB'[n % 2]},{20 + n % 61},{'yes' if n % 61 > 30 else 'no'}" for n in range(200))
    Path("patients.csv").write_text("\n".join(["hospital,age,disease", *rows]))
    assert main([*commands(README)[1], "rounds=1", "engine.workers=0", "out=run"]) == 0
    assert open_run("run").summary["client_names"] == ["A", "B"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_commands_for_photos_train_and_export():
    for site in ("north", "south"):
        write_images(f"photos/{site}", ["cat", "dog"], (48, 80))
    backbone, _ = write_backbone("timm:test_resnet", "weights")
    for arguments in [*commands(README)[2:], *commands(DOCS / "fine-tuning.md")]:
        offline = [backbone if each.startswith("model=timm:") else each for each in arguments]
        assert main(at_a_small_size(offline)) == 0

    def what_ran(run):
        names = (run.settings[group]["name"] for group in ("strategy", "model", "dataset"))
        return *names, run.summary["rounds"], run.summary["status"]

    tiny = backbone.removeprefix("model=")
    assert {folder.name: what_ran(open_run(folder)) for folder in Path("runs").iterdir()} == {
        "photos": ("closed_form", tiny, "folder", 1, "finished"),
        "head": ("closed_form", tiny, "folder", 1, "finished"),
        "tuned": ("fedper", tiny, "folder", 1, "finished"),
    }
    assert sorted(file.name for file in Path("onnx").iterdir()) == ["north.onnx", "south.onnx"]


def test_the_guides_decision_rule_is_saved_and_predicts(monkeypatch):
    page = DOCS / "own-strategy.md"
    method, rule, _ = blocks(page, "python")
    Path("my_method.py").write_text(method + rule, encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())
    halves = yaml.safe_load(blocks(page, "yaml")[0]) | {"client": "my_method.CosineClient"}
    overrides = [f"strategy.{half}={halves[half]}" for half in ("server", "client")]
    assert main(at_a_small_size(["run", "strategy=fedper", *overrides, "out=run"])) == 0
    network = open_run("run").model(client=0, trust="my_method.by_cosine").network
    assert network(torch.full((1, 1, 24, 24), 1e6)).abs().max() <= 1  # as only a cosine would be


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def links(page):
    """The file and the anchor of each relative link."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_resolves(page):
    for file, anchor in links(page):
        assert file.is_file()
        assert not anchor or anchor in anchors(file), f"{file.name} has no #{anchor}"


def test_the_readme_lists_every_page_and_every_plot_is_shown():
    assert set(PAGES) - {file for file, _ in links(README)} == {README}
    assert set(DOCS.rglob("*.png")) <= {file for page in PAGES for file, _ in links(page)}
