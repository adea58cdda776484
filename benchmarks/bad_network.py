"""Runs a fleet over links with delay, cuts two of them and kills a device, and counts its bytes.

It fails if a committed round is lost, if a second run on a backbone sends a device 1 MB before
round 1, or if an idle device would cost 5 MB a day. Further words are overrides for the long run.
"""

import os
import subprocess
import sys
import threading
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import tomli_w

from benchmarks.namespaces import SERVER, Line, isolate, line_for
from fedweave.deployment.kit import Kit, ServerSettings
from fedweave.deployment.status import online_clients
from fedweave.engines.programs import LOOPBACK, flower_environment, is_listening
from fedweave.store.run_folder import RunFolder

PORT, SIDE = 8443, 32
MOST_BEFORE_ROUND_1, MOST_A_DAY = 1e6, 5e6
PATIENCE_SECONDS = 900
FEDWEAVE = [sys.executable, "-P", "-m", "fedweave"]
ON_SITE = (
    *("engine=flower", "engine.connection=site", f"dataset.size={SIDE}", "dataset.channels=1"),
    *("dataset.classes=[0,1,2,3,4,5,6,7,8,9]", "train.epochs=1", "train.min_steps=null"),
)


class Fleet:
    def __init__(self, out: Path, options: Namespace, ending: ExitStack) -> None:
        settings = ServerSettings.of(f"{SERVER}:{PORT}", "site", None)
        settings = settings.model_copy(update={"listen": LOOPBACK})  # so that no link is bypassed
        self.out, self.kit = out, Kit.create(out / "kit", settings, options.devices)
        self._environment = flower_environment(os.environ, self.kit.server.flower_home)
        self._programs: dict[Path, psutil.Popen] = {}
        self.lines = [
            ending.enter_context(line_for(client, PORT, options.mbit, options.rtt / 2000))
            for client in range(options.devices)
        ]
        ending.callback(self._kill_all)
        self._start(self.kit.server.path, [])
        self._give_data()
        wait_until(lambda: is_listening(PORT))
        for client in range(options.devices):
            self.start_device(client)
        self.wait_for_all()

    def online(self) -> set[int]:
        return online_clients(self.kit.server) or set()

    def wait_for_all(self) -> None:
        wait_until(lambda: len(self.online()) == len(self.lines), pause=2)

    def start_device(self, client: int) -> None:
        self._start(self.kit.device_folder(client).path, self.lines[client].enter)

    def kill_device(self, client: int) -> None:
        self._kill(self.kit.device_folder(client).path)

    def carried(self) -> np.ndarray:
        return np.array(list(map(Line.carried, self.lines)))

    @contextmanager
    def running(self, name: str, *words: str) -> Iterator[tuple[RunFolder, Callable[[], bool]]]:
        """Yield a run's folder, and a function that tells whether the run has ended."""
        run = RunFolder(self.out / name)
        command = [*FEDWEAVE, "run", *ON_SITE, f"clients={len(self.lines)}", *words]
        with subprocess.Popen([*command, f"out={run.path}"], env=self._environment) as launcher:
            yield run, lambda: launcher.poll() is not None
        if launcher.returncode:
            raise SystemExit(f"The run in {run.path} failed.")

    def _give_data(self) -> None:
        from fedweave.core.settings.inputs import DatasetSettings
        from fedweave.datasets.loading import load_dataset

        digits = load_dataset(DatasetSettings(name="digits")).train
        for client, line in enumerate(self.lines):
            folder, rows = self.kit.device_folder(client), slice(70 * client, 70 * (client + 1))
            np.savez(
                folder.path / "data.npz", x_train=digits.images[rows], y_train=digits.labels[rows]
            )
            own = {"superlink": line.link.address, "device": "cpu"}
            own["dataset"] = {"name": "npz", "path": "data.npz"}
            folder.config.write_text(tomli_w.dumps(folder.read_tables() | own))

    def _start(self, folder: Path, enter: list[str]) -> None:
        command = [*enter, *FEDWEAVE, "deploy", "start", str(folder)]
        with (folder / "output.log").open("ab") as log:
            self._programs[folder] = psutil.Popen(
                command, stdout=log, stderr=log, env=self._environment
            )

    def _kill_all(self) -> None:
        for folder in list(self._programs):
            self._kill(folder)

    def _kill(self, folder: Path) -> None:
        """End a program with all that it has started, as a power cut would."""
        program = self._programs.pop(folder)
        for process in [*program.children(recursive=True), program]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        program.wait()


def wait_until(condition: Callable[[], bool], pause: float = 0.05) -> float:
    """Return the seconds that it took."""
    started = time.monotonic()
    while not condition():
        if time.monotonic() > started + PATIENCE_SECONDS:
            raise SystemExit("The fleet has come to a halt.")
        time.sleep(pause)
    return time.monotonic() - started


def survive_faults(fleet: Fleet, options: Namespace, overrides: list[str]) -> dict[str, bool]:
    def later(seconds: float, action: Callable[..., None], *arguments: object) -> None:
        timers.append(threading.Timer(seconds, action, arguments))
        timers[-1].start()

    def reset_link() -> None:
        fleet.lines[0].link.cut(options.outage / 4)

    def pull_cable() -> None:
        fleet.lines[1].plug(False)
        later(options.outage, fleet.lines[1].plug, True)

    def kill_device() -> None:
        fleet.kill_device(2)
        later(options.outage / 4, fleet.start_device, 2)

    faults, timers = [reset_link, pull_cable, kill_device], list[threading.Timer]()
    due = [max(n, n * options.rounds // 5) for n in (1, 2, 3)]  # after these rounds
    words = "strategy=fedper", "model=lenet5", f"rounds={options.rounds}", *overrides
    seen, is_kept = b"", True
    with fleet.running("faults", *words) as (run, has_ended):
        while not has_ended():
            logged = run.metrics.read_bytes() if run.metrics.exists() else b""
            is_kept, seen = is_kept and logged.startswith(seen), logged
            if faults and seen.count(b"\n") >= due[-len(faults)]:
                print(f"-- {faults[0].__name__.replace('_', ' ')}", flush=True)
                faults.pop(0)()
            time.sleep(0.05)
    for timer in timers:
        timer.join()
    records = list(run.read_metrics())
    seconds = [record["seconds"] for record in records]
    print(f"-- median round {median(seconds):.1f} s, longest {max(seconds):.0f} s")
    for client in range(len(fleet.lines)):
        if missed := [r["round"] for r in records if str(client) in r.get("failures", ())]:
            print(f"-- device {client} failed in rounds {missed}")
    warnings = run.warnings.read_text() if run.warnings.exists() else ""
    name = run.name_on_devices.read_text()
    folders = [RunFolder(fleet.kit.device_folder(c).runs / name) for c in range(len(fleet.lines))]
    return {
        "all three faults happened": not faults,
        "every round that was logged is still there": is_kept
        and run.metrics.read_bytes().startswith(seen),
        "each round was committed once": [r["round"] for r in records]
        == [*range(1, options.rounds + 1)],
        "no device lost its state": "lost its state" not in warnings,
        "every device came back for its model": all(
            folder.client_model(client).exists() for client, folder in enumerate(folders)
        ),
    }


def reuse_backbone(fleet: Fleet, network: str) -> dict[str, bool]:
    """Run twice on one frozen body, with other seeds. Its weights are random."""
    from fedweave.core.settings.inputs import ModelSettings
    from fedweave.models.model import build_model

    file, before_round_1 = fleet.out / "backbone.safetensors", []
    model = build_model(ModelSettings(name=network), (SIDE, SIDE, 1), ("a", "b"), seed=99)
    model.save_starting_weights(file)
    words = "strategy=closed_form", f"model={network}", f"model.pretrained={file}"
    for seed in (0, 1):
        fleet.wait_for_all()
        before = fleet.carried()
        with fleet.running(f"backbone-{seed}", *words, f"model.size={SIDE}", f"seed={seed}") as (
            run,
            has_ended,
        ):
            wait_until(lambda: has_ended() or _is_running(run))
            before_round_1.append((fleet.carried() - before)[:, 0].max())
    first, second = before_round_1
    print(f"-- most down before round 1: {first / 1e3:,.0f} kB, and then {second / 1e3:,.0f} kB")
    return {"only the first run sends 1 MB": first > MOST_BEFORE_ROUND_1 > second}


def _is_running(run: RunFolder) -> bool:
    """Tell whether the handshakes are over, which is when round 1 begins."""
    return run.summary.exists() and run.read_summary()["status"] == "running"


def idle(fleet: Fleet, seconds: float) -> dict[str, bool]:
    fleet.wait_for_all()
    before, stayed, end = fleet.carried(), True, time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        stayed &= len(fleet.online()) == len(fleet.lines)
        time.sleep(min(5, left))
    daily = (fleet.carried() - before).sum(axis=1) * 86400 / seconds
    print(f"-- idle: {daily.mean() / 1e6:.1f} MB a day, and at most {daily.max() / 1e6:.1f}")
    fleet.lines[0].plug(False)
    noticed = wait_until(lambda: 0 not in fleet.online(), pause=1)
    print(f"-- an idle device is offline {noticed:.0f} s after its cable is pulled")
    return {
        "idle devices stay online": stayed,
        "they cost under 5 MB a day": daily.max() < MOST_A_DAY,
    }


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    for flag, usual, meaning in (
        ("--devices", 20, "from 3 to 20"),
        ("--rounds", 50, "of the run with faults; 0 leaves it out"),
        ("--rtt", 100, "milliseconds of a round trip"),
        ("--mbit", 20, "of each link, in each direction"),
        ("--outage", 80, "seconds without the cable; the other two faults last a quarter of it"),
        ("--idle", 270, "seconds of idling; 0 leaves it out"),
        ("--backbone", "cnn4", "the network of the two short runs; '' leaves them out"),
    ):
        parser.add_argument(flag, type=type(usual), default=usual, help=f"{meaning} ({usual})")
    parser.add_argument("--out", type=Path, help="a folder in which to keep the kit and the runs")
    options, overrides = parser.parse_known_args()
    isolate()
    with ExitStack() as ending:
        out = options.out or Path(ending.enter_context(TemporaryDirectory()))
        fleet = Fleet(out.absolute(), options, ending)
        checks = survive_faults(fleet, options, overrides) if options.rounds else {}
        checks |= reuse_backbone(fleet, options.backbone) if options.backbone else {}
        checks |= idle(fleet, options.idle) if options.idle else {}
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':8}{claim}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
