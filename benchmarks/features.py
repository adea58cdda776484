"""One run on a frozen ResNet18, against a comparison of six: `python -m benchmarks.features`.

It uses a cache of its own. Each command finds the decoded images there, and no features.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from fedweave.models.backbones import backbone_folder

MODEL = "timm:resnet18.a1_in1k"
SETTING = (f"model={MODEL}", "model.size=128", "model.tune=head", "clients=20", "rounds=5")
COMMANDS = {
    "One run": ("run", "strategy=fedavg"),
    "Six runs": ("compare", "strategies=[fedavg,closed_form]", "seeds=[0,1,2]"),
}


def fedweave(words: list[str], cache: Path) -> float:
    """Give a command, and return the seconds that it took."""
    command = [sys.executable, "-m", "fedweave", *words]
    environment = os.environ | {"FEDWEAVE_CACHE": str(cache)}
    start = time.perf_counter()
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def backbone_bytes(out: Path) -> int:
    """Count the disk that the frozen weights take, where links to one file count once."""
    files = map(Path.stat, out.rglob("frozen.safetensors"))
    return sum({file.st_ino: file.st_size for file in files}.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with CIFAR-10; by default it is downloaded")
    parser.add_argument("--images", type=int, default=7000, help="of which 2 in 7 are for testing")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="further keys")
    options = parser.parse_args()
    tests = options.images * 2 // 7
    data = ["dataset=cifar10", *([f"dataset.path={options.data}"] if options.data else [])]
    data += [f"dataset.train_limit={options.images - tests}", f"dataset.test_limit={tests}"]
    backbone_folder(MODEL)  # so that no download is timed
    seconds, megabytes = [], []
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        fedweave(["partition", *data, f"out={scratch}/partition"], cache)
        for command in COMMANDS.values():
            shutil.rmtree(cache / "features", ignore_errors=True)
            shutil.rmtree(cache / "weights", ignore_errors=True)
            out = Path(scratch, command[0])
            seconds.append(fedweave([*command, *data, *SETTING, *options.set, f"out={out}"], cache))
            megabytes.append(backbone_bytes(out) / 1e6)
    rows = zip(COMMANDS, seconds, megabytes, strict=True)
    print(tabulate(rows, ["", "Seconds", "Backbones, MB"], "github", ".1f"))
    print(f"\nSix runs take {seconds[1] / seconds[0]:.2f} times as long as one.")


if __name__ == "__main__":
    main()
