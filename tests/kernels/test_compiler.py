"""Where the C sources are found, and where their libraries are kept."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fedweave.cli.main import main
from fedweave.models.kernels import compiler
from tests.support.runs import outcome, run

PACKAGE = compiler.SOURCE_FOLDER.parents[2]
ASK_FOR_A_KERNEL = """
import sys
from fedweave.models.kernels.compiler import library_of
sys.path[1:] = sys.argv[1:]
print(bool(library_of("pooling")))
"""


def test_the_digest_is_that_of_the_sources():
    sources = compiler.read_sources(compiler.SOURCE_FOLDER)
    assert sorted(sources) == [
        "dense",
        "fire",
        "head",
        "norm",
        "pixels",
        "pooling",
        "products",
        "sgd",
        "stage",
        "stem",
        "winograd",
    ]
    found = compiler.digest(sources)
    assert found == compiler.SOURCE_DIGEST, f'In compiler.py, set SOURCE_DIGEST = "{found}"'


def warnings_in_a_bundle(*installed):
    """Those of a copy without C files, as Flower makes it, when it asks for a kernel."""
    without_c = shutil.ignore_patterns("*.c", "*.h", "__pycache__")
    shutil.copytree(PACKAGE, "bundle/fedweave", ignore=without_c, dirs_exist_ok=True)
    command = [sys.executable, "-c", ASK_FOR_A_KERNEL, *installed]
    done = subprocess.run(command, cwd="bundle", capture_output=True, text=True)
    assert done.stdout == f"{not done.stderr}\n", done.stderr
    return done.stderr


@pytest.mark.parametrize("changed", ["pooling.c", "vectors.h"])
def test_a_bundle_takes_only_installed_sources_that_are_its_own(changed):
    other = Path(shutil.copytree(compiler.SOURCE_FOLDER, "other/fedweave/models/kernels/c"))
    (other / changed).write_text("#error another version")
    assert "install the same fedweave here. Until then torch's" in warnings_in_a_bundle("../other")
    assert not warnings_in_a_bundle("../other", PACKAGE.parent)


def test_kernels_are_compiled_once_for_all_processes_and_again_for_another_cpu(monkeypatch):
    Path("noting-cc").write_text('#!/bin/sh\necho "$@" >> calls\nexec cc "$@" $TARGET\n')
    Path("noting-cc").chmod(0o755)
    monkeypatch.setenv("CC", os.fspath(Path("noting-cc").absolute()))
    builds = []
    for target in ("", "", "-D__ANOTHER_CPU__"):
        monkeypatch.setenv("TARGET", target)
        compiler._load.cache_clear()
        compiler._target.cache_clear()
        assert compiler.build_failure() is None
        builds.append(Path("calls").read_text().count("-shared"))
    assert builds == [1, 1, 2]


@pytest.mark.parametrize("fault", ["unwritable", "damaged"])
def test_a_cache_that_cannot_be_used_does_not_cost_the_kernels(fault, monkeypatch):
    monkeypatch.setenv("FEDWEAVE_CACHE", "cache")
    if fault == "damaged":
        compiler._load.cache_clear()
        compiler.build_failure()
        Path("cache").rename("moved")  # the library at the first path is loaded already
        monkeypatch.setenv("FEDWEAVE_CACHE", "moved")
        (library,) = Path("moved/kernels").iterdir()
        whole = library.read_bytes()
        library.unlink()
        library.write_bytes(whole[:-1] + b"?")  # and would still load
    else:
        Path("cache").write_text("not a folder")
    compiler._load.cache_clear()
    assert compiler.build_failure() is None
    if fault == "damaged":
        assert library.read_bytes() == whole


def with_compiler(monkeypatch, first):
    Path("own-cc").write_text(f'#!/bin/sh\n{first}\nexec cc "$@"\n')
    Path("own-cc").chmod(0o755)
    monkeypatch.setenv("CC", os.fspath(Path("own-cc").absolute()))


KILLS = ["kill -9 $$", "echo 'cc: fatal error: Killed signal terminated program cc1' >&2; exit 1"]


@pytest.mark.parametrize("death", KILLS)
def test_a_compiler_that_is_killed_once_is_started_again(death, monkeypatch):
    with_compiler(monkeypatch, f"if mkdir died 2>/dev/null; then {death}; fi")
    assert compiler.build_failure() is None
    assert Path("died").exists()


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (KILLS[0], "memory may be short"),
        ("echo 'error writing to a.s: No space left on device' >&2; exit 1", "No space left"),
    ],
)
def test_the_machines_trouble_never_switches_the_kernels_off(failure, cause, monkeypatch, capsys):
    run("run", "rounds=1")
    with_compiler(monkeypatch, failure)
    assert main(["resume", "run", "rounds=2"]) == 1
    assert cause in capsys.readouterr().err
    monkeypatch.delenv("CC")
    assert main(["resume", "run", "rounds=2"]) == 0
    assert outcome("run") == outcome(run("whole", "rounds=2"))
