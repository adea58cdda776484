"""Times rounds on real devices on this machine, and follows their memory.

It runs `fedweave deploy demo` with 100 training images on each device, and takes its overrides.
"""

import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil
from tabulate import tabulate

from fedweave import open_run, run
from fedweave.conf.compose import compose_settings

SETTING = ("dataset=cifar10", "partition=iid", "clients=3", "rounds=200", "train.epochs=1")
ROLES = {
    "fedweave.engines.supervisor": "supervisors",
    "fedweave.deployment.resident": "ClientApps",
    "fedweave.deployment.supernode": "SuperNodes",
    "flwr-serverapp": "ServerApp",
    "flower-superlink": "SuperLink",
    "kit/server": "gateway",
    "kit/devices": "start scripts",
}
SAMPLE_SECONDS = 2

Usage = dict[str, tuple[float, float]]
"""By role: resident megabytes, and CPU seconds so far."""


def usage(root: psutil.Process) -> Usage:
    found: Usage = defaultdict(lambda: (0, 0))
    for process in root.children(recursive=True):
        with suppress(psutil.Error):
            command = " ".join(process.cmdline())
            role = next((ROLES[word] for word in ROLES if word in command), "others")
            memory, cpu = found[role]
            found[role] = (
                memory + process.memory_info().rss / 1e6,
                cpu + sum(process.cpu_times()[:2]),
            )
    return found


def import_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.perf_counter() - started


def main(overrides: list[str]) -> None:
    clients = compose_settings([*SETTING, *overrides]).clients
    limits = f"dataset.train_limit={100 * clients}", f"dataset.test_limit={25 * clients}"
    words, samples = [*SETTING, *limits, *overrides], {}
    print(f"import torch: {median(import_seconds() for _ in range(5)):.2f} s", flush=True)
    with TemporaryDirectory() as out:
        command = [sys.executable, "-m", "fedweave", "deploy", "demo", *words, f"out={out}/demo"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as demo:
            real, root = Path(out, "demo", "run"), psutil.Process(demo.pid)
            while demo.poll() is None:
                with suppress(OSError, psutil.Error):
                    now = usage(root)
                    samples[(real / "metrics.jsonl").read_bytes().count(b"\n")] = now
                time.sleep(SAMPLE_SECONDS)
        records, local = open_run(real).metrics, run(*words, f"out={out}/local").metrics
    costs = dict.fromkeys(("seconds", "wire_up", "wire_down", "simulated_seconds"))
    is_same = [each | costs for each in records] == [each | costs for each in local]
    print(f"median round: {median(record['seconds'] for record in records[1:]):.2f} s")
    print(f"the metrics {'equal' if is_same else 'DIFFER FROM'} the local engine's")
    first = min(each for each in samples if each >= len(records) / 10)
    last = max(each for each in samples if each < len(records))
    rows = [
        (role, memory, samples[last][role][0], (samples[last][role][1] - cpu) / (last - first))
        for role, (memory, cpu) in sorted(samples[first].items())
    ]
    headers = ("", f"MB at round {first}", f"MB at round {last}", "CPU s a round")
    print(tabulate(rows, headers, floatfmt=("", ".0f", ".0f", ".3f")))


if __name__ == "__main__":
    main(sys.argv[1:])
