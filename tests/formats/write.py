"""Has a released commit write its fixtures: `python -m tests.formats.write COMMIT`.

They go into the folder of its version, such as `0.2/`. In it, `predictions.json` has what the
release predicts with each model, as stored and after it has resumed the run for one more round.
The runs on own data read `data/`: synthetic images of two sites, some of them again with masks, and
a partition that gives each client a site. It starts a SuperLink and two SuperNodes on 127.0.0.1.
"""

import io
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import time
import zlib
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tests.formats import FORMATS, IMAGES, NETWORK, WRITTEN_IN

RECIPE = "rounds=2 train.epochs=1 train.batch_size=4 train.lr=0.2 validation=0.25"
TINY = f"model={NETWORK} dataset.size=8 dataset.channels=1"
HERE = "engine.workers=0 device=cpu"
DIGITS = "clients=2 partition.alpha=1 dataset.train_limit=40 dataset.test_limit=20"
PHOTOS = f"{TINY} dataset=folder dataset.path=data/photos"
MASKS = f"{TINY} dataset=folder dataset.path=data/with_masks clients=2 partition=iid"
SQUEEZENET = f"{DIGITS} strategy=local model=squeezenet dataset.size=32 train.lr=0.01"

RUNS = {
    "fedavg": f"{DIGITS} strategy=fedavg dataset.size=16",  # with LeNet-5
    "fedapa": f"{DIGITS} {TINY} strategy=fedapa",
    "fedadam": f"{DIGITS} {TINY} strategy=fedadam",
    "fedpac": f"{DIGITS} {TINY} strategy=fedpac",
    "fedproto": f"{DIGITS} {TINY} strategy=fedproto",
    "dbe": f"{DIGITS} {TINY} strategy=dbe eval.after_training=true",
    "private": f"{DIGITS} {TINY} strategy=fedavg privacy.noise_multiplier=0.01",
    "photos": f"{PHOTOS} strategy=fedavg",
    "masks": f"{MASKS} strategy=fedavg",
    "by_site": f"{PHOTOS} strategy=fedavg partition=file partition.path=data/by_site.json",
}
SINCE_0_2 = {
    "knn_per": f"{DIGITS} {TINY} strategy=knn_per",
    "frozen": f"{DIGITS} {TINY} strategy=fedavg_ft model.tune=head",
    "init": f"{DIGITS} {TINY} strategy=fedapa init=runs/fedapa",
    "fedapa_prior": f"{DIGITS} {TINY} strategy=fedapa_prior",
}
ONLY_0_2 = {
    "masks_as_0.1": f"{MASKS} strategy=fedavg dataset.reading=1",
    "hard_groups": f"{TINY} strategy=fedapa_prior strategy.contrast=0.01 clients=6 partition=iid "
    "partition.groups=2 dataset.train_limit=240 dataset.test_limit=24",
}

ADDRESS, DEVICES = "127.0.0.1:18443", 2
LEFT_OUT = shutil.ignore_patterns("flower", "flower.log", "lock", ".gitignore", "__pycache__")


def command(words):
    from fedweave.cli.main import main

    assert main(words.split()) == 0, words


def predictions_below(folder):
    import fedweave

    files = sorted(Path(folder).glob("**/models/**/*.safetensors"))
    return {
        file.as_posix(): fedweave.load_model(file, trust=NETWORK).probabilities(IMAGES).tolist()
        for file in files
        if file.name != "frozen.safetensors"
    }


def write_runs(release):
    runs = RUNS | ({} if release == "0.1" else SINCE_0_2) | (ONLY_0_2 if release == "0.2" else {})
    for name, words in runs.items():
        command(f"run {RECIPE} {HERE} {words} out=runs/{name}")
    # Their weights are large, so only the settings and the server's checkpoint are kept.
    for native in ("true", "all") if release == "0.2" else ("true",):
        command(f"run {RECIPE} {HERE} {SQUEEZENET} train.native={native} out=kernels/{native}")
        for large in ("models", "checkpoint/clients"):
            shutil.rmtree(f"kernels/{native}/{large}")
    if release != "0.1":
        Path("newcomer").mkdir()
        command("personalize runs/photos --pack newcomer/shared.safetensors")
        own = f"dataset.path=data/photos/site0 device=cpu --trust {NETWORK}"
        command(f"personalize newcomer/shared.safetensors out=newcomer/own {own}")
    return runs


class LongAgo(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime(2020, 1, 1, tzinfo=UTC)


def write_kit():
    """Its certificates hold from 2020 for a century, so that no test depends on the date."""
    century = {"AUTHORITY_DAYS": 36500, "SERVER_DAYS": 36500, "datetime": LongAgo}
    with patch.multiple("fedweave.deployment.credentials", **century):
        command(f"deploy init kit --devices {DEVICES} --address {ADDRESS}")
    devices = [Path("kit/devices", str(client)) for client in range(DEVICES)]
    for client, folder in enumerate(devices):
        text = (folder / "device.toml").read_text().replace('allow = ""', f'allow = "{NETWORK}"')
        text = text.replace('path = "data"', f'path = "../../../data/photos/site{client}"')
        (folder / "device.toml").write_text(text)


def on_devices(words):
    os.environ["FLWR_HOME"] = str(Path("kit/server/flower").absolute())
    with ExitStack() as running:
        for folder in (Path("kit/server"), *sorted(Path("kit/devices").iterdir())):
            log = running.enter_context(Path(f"{folder.name}.log").open("w+"))
            script = subprocess.Popen([folder.absolute() / "start.sh"], stdout=log, stderr=log)
            running.callback(script.wait)
            running.callback(script.terminate)
            while folder.name == "server" and "Serving" not in Path(log.name).read_text():
                assert script.poll() is None
                time.sleep(0.2)
        command(words)


def write_with_this_release():
    """Runs in `WRITTEN_IN`, with the release first on the import path."""
    import fedweave

    release = fedweave.__version__.rpartition(".")[0]
    platform.platform = platform.system  # which says less of this machine
    shutil.copytree(FORMATS / "data", "data")
    runs = write_runs(release)
    write_kit()
    site = f"engine=flower engine.connection=site clients={DEVICES} strategy=fedper quorum=1"
    on_devices(f"run {site} {RECIPE} {TINY} out=on_devices")
    without_hardware(Path("on_devices/summary.json"))

    shutil.rmtree(target := FORMATS / release, ignore_errors=True)
    for name in ("runs", "kernels", "newcomer", "kit", "on_devices"):
        if Path(name).exists():
            shutil.copytree(name, target / name, symlinks=True, ignore=LEFT_OUT)
    stored = predictions_below(".")
    for name in runs:
        # What it started from is then as stored.
        shutil.copytree(f"runs/{name}", f"resumed/{name}")
        command(f"resume resumed/{name} rounds=3")
    on_devices("resume on_devices rounds=3")
    resumed = predictions_below("resumed") | predictions_below("kit")
    resumed = {file.replace("resumed/", "runs/"): each for file, each in resumed.items()}
    (target / "predictions.json").write_text(json.dumps({"stored": stored, "resumed": resumed}))


def without_hardware(file):
    """The ServerApp is another process, which has described this machine in full."""
    summary = json.loads(file.read_text())
    summary["hardware"]["system"] = platform.system()
    if summary.pop("crc32", None) is not None:
        summary["crc32"] = zlib.crc32(json.dumps(summary).encode())
    file.write_text(json.dumps(summary, indent=2) + "\n")


def write_with(commit):
    project = FORMATS.parents[1]
    wanted = ["fedweave", "pyproject.toml", "README.md", "LICENSE"]
    archive = subprocess.check_output(["git", "archive", commit, *wanted], cwd=project)
    with TemporaryDirectory() as scratch, ExitStack() as cleanup:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(f"{scratch}/release", filter="data")
        Path(WRITTEN_IN).mkdir()
        cleanup.callback(shutil.rmtree, WRITTEN_IN)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([f"{scratch}/release", str(project)]),
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
            "FEDWEAVE_CACHE": f"{scratch}/cache",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_TELEMETRY_ENABLED": "0",
        }
        code = "from tests.formats.write import write_with_this_release as write; write()"
        subprocess.run([sys.executable, "-c", code], cwd=WRITTEN_IN, env=environment, check=True)


if __name__ == "__main__":
    write_with(sys.argv[1])
