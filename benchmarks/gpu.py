"""The CUDA checks, and each GPU path against a plain PyTorch loop: `python -m benchmarks.gpu`.

It needs no Ray and no data set. Without a GPU it times a small size, to show that it works.
"""

import argparse
import hashlib
import io
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch

import fedweave
from benchmarks.launches import count_round
from benchmarks.plain_loop import time_plain_loop
from benchmarks.workloads import WORKLOADS, Workload
from fedweave.conf.compose import compose_settings
from fedweave.errors import RunError
from fedweave.training.accelerators import name_of, resolve_device
from fedweave.training.threads import usable_cores

PROJECT = Path(__file__).parents[1]
WARM_UP_ROUNDS = 3  # a client's short batch is recorded when it comes for the third time
COUNTED = ("A", "D")

PATHS = {
    "step by step": "cuda.graphs=false engine.workers=1",
    "four processes": "cuda.graphs=false engine.workers=4",
    "graphs": "cuda.graphs=true cuda.streams=1 engine.workers=1",
    "streams": "cuda.graphs=true",
    "tf32": "cuda.graphs=true train.precision=tf32",
    "bf16": "cuda.graphs=true train.precision=bf16",
}

Note = Callable[..., None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--strategy", default="fedavg", help="the plain loop is always FedAvg")
    parser.add_argument("--no-checks", action="store_true", help="leave out `pytest -m cuda`")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-benchmark.jsonl"))
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def note(**metrics: object) -> None:
        with options.out.open("a", encoding="utf-8") as file:
            print(json.dumps(metrics), file=file)
        print(", ".join(f"{key}: {value}" for key, value in metrics.items()), flush=True)

    device = resolve_device("auto")
    note(device=name_of(device), cores=usable_cores(), torch=torch.__version__)
    all_right = options.no_checks or device.type != "cuda" or _run_checks(note)
    for name in options.workloads:
        workload = WORKLOADS[name] if device.type == "cuda" else _cut_down(WORKLOADS[name])
        with tempfile.TemporaryDirectory() as scratch:
            if name in COUNTED:
                whole = compose_settings(_overrides(WORKLOADS[name], Path(scratch, "all.npz")))
                note(workload=name, path="graphs", **count_round(whole))
            all_right &= _compare_paths(
                workload,
                options.strategy,
                options.paths,
                Path(scratch),
                partial(note, workload=name),
            )
    if not all_right:
        raise SystemExit("A check or a path failed, or a path changed the result.")


def _run_checks(note: Note) -> bool:
    processes = str(max(1, usable_cores() // 2))
    arguments = ["-q", "-n", processes, "-m", "cuda and not flower", "tests/training/test_cuda.py"]
    passed = not subprocess.call([sys.executable, "-m", "pytest", *arguments], cwd=PROJECT)
    note(checks="passed" if passed else "failed")
    return passed


def _compare_paths(
    workload: Workload, strategy: str, paths: Sequence[str], scratch: Path, note: Note
) -> bool:
    """Time each path. Tell whether all have run, and those in float32 to the same bits."""
    longer = replace(workload, rounds=workload.rounds + WARM_UP_ROUNDS - 1)
    overrides = _overrides(longer, scratch / "images.npz")
    settings = compose_settings(overrides)
    plain = median(time_plain_loop(settings, 1 + workload.rounds)[1:])
    note(path="plain loop", seconds=round(plain, 4))
    results, all_ran = set(), True
    for path in paths:
        words = [*overrides, f"strategy={strategy}", *PATHS[path].split(), f"out={scratch / path}"]
        try:
            with redirect_stdout(io.StringIO()):
                run = fedweave.run(*words)
            if any(record["failed"] for record in run.metrics):
                raise RunError("Clients failed, so the rounds were too short.")
        except RunError as error:  # the other paths are still worth timing
            note(path=path, strategy=strategy, error=str(error))
            all_ran = False
            continue
        seconds = median(record["seconds"] for record in run.metrics[WARM_UP_ROUNDS:-1])
        bits, speed = _digest(run.path / "models"), round(plain / seconds, 1)
        note(path=path, strategy=strategy, seconds=round(seconds, 4), speed=speed, bits=bits)
        if run.settings["train"]["precision"] == "float32":
            results.add(bits)
    return all_ran and len(results) <= 1


def _digest(models: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(models.rglob("*.safetensors")):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:8]


def _overrides(workload: Workload, file: Path) -> list[str]:
    data = f"dataset.path={_random_images(workload.images, file)}"
    return [*workload.overrides(), "dataset=npz", data, "strategy=fedavg"]


def _random_images(count: int, file: Path) -> Path:
    """In CIFAR-10's shape, since the time of a step does not depend on what an image shows."""
    images = np.random.default_rng(0).integers(256, size=(count + 100, 32, 32, 3), dtype=np.uint8)
    (x_test, x), (y_test, y) = (
        np.split(each, [100]) for each in (images, np.arange(len(images)) % 10)
    )
    np.savez(file, x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    return file


def _cut_down(workload: Workload) -> Workload:
    return replace(workload, clients=2, sampled=2, images=100, partition="iid", rounds=1)


if __name__ == "__main__":
    main()
