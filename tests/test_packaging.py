import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import fedweave
from tests.support.processes import PROJECT


def test_the_version_is_the_same_in_both_places():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    assert project["version"] == fedweave.__version__


def needed_by(name, extra="", seen=None):
    seen = set() if seen is None else seen
    try:
        lines = requires(name) or []
    except PackageNotFoundError:
        lines = []
    for needed in map(Requirement, lines):
        if needed.marker is None or needed.marker.evaluate({"extra": extra}):
            for wanted in {"", *needed.extras}:
                if (needed.name.lower(), wanted) not in seen:
                    seen.add((needed.name.lower(), wanted))
                    needed_by(needed.name, wanted, seen)
    return {name for name, _ in seen}


def test_only_the_extras_bring_ray_wandb_and_plotting():
    heavy = {"ray", "wandb", "matplotlib", "pandas"}
    assert not heavy & needed_by("fedweave")
    assert heavy <= needed_by("fedweave", "all")


@pytest.mark.slow
def test_the_client_imports_nothing_heavy():
    script = "import sys, fedweave.client_app.app; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ray", "wandb", "matplotlib", "hydra", "torchvision", "sklearn"} & set(modules)


def test_settings_are_composed_without_torch_so_that_the_workers_can_start_first():
    script = (
        "import sys, fedweave.cli.run as run; run.compose_settings(['model=resnet18']); "
        "print(*sys.modules)"
    )
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


@pytest.mark.slow
def test_flowers_bundle_holds_the_whole_package():
    from flwr.cli.build import build_fab_from_disk

    Path("app.fab").write_bytes(build_fab_from_disk(PROJECT))
    sources = [*PROJECT.glob("fedweave/**/*.py"), *PROJECT.glob("fedweave/**/*.yaml")]
    with zipfile.ZipFile("app.fab") as bundle:
        assert {file.relative_to(PROJECT).as_posix() for file in sources} <= set(bundle.namelist())


@pytest.mark.slow
def test_onnx_runtime_starts_no_telemetry(tmp_path):
    """With it, the import stores an identifier in the home folder, and then calls its maker."""
    home = tmp_path / "home"
    home.mkdir()
    script = "import fedweave, onnxruntime"
    env = {"HOME": str(home), "PYTHONPATH": str(PROJECT)}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
    assert not list(home.rglob("*"))
