"""Kills runs and damages their files, and checks how each ends: `python -m benchmarks.crashes`.

A killed run must end with the bits of an unbroken one. A run with a damaged file must do so too,
or be refused with a message that names the file.
"""

import argparse
import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from fedweave.conf.compose import CONFIG_DIR

STRATEGIES = sorted(file.stem for file in (CONFIG_DIR / "strategy").glob("*.yaml"))
SMALL = (
    *("clients=4", "participation=0.75", "dataset.train_limit=240", "dataset.test_limit=80"),
    *("partition.alpha=0.5", "train.epochs=1", "train.augment=true", "device=cpu"),
)
TARGETS = ("all processes", "the command", "the command, by SIGTERM", "one other process")
SAME_BITS, NAMED = "the same bits", "a named cause"
TIMEOUT_SECONDS = 600

Command = Callable[[Sequence[str], Path], tuple[int, str]]
"""Runs fedweave with these words and this cache, and gives its exit code and its output."""


@dataclass(frozen=True)
class Kill:
    strategy: str
    engine: str
    target: str
    seconds: float
    from_first_write: bool  # imports take most of a short run, and write nothing
    rounds: int = 12

    def words(self, out: Path) -> list[str]:
        chosen = f"strategy={self.strategy}", f"engine={self.engine}", f"rounds={self.rounds}"
        return ["run", *SMALL, *chosen, "engine.workers=2", f"out={out}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--on-flower", type=int, default=20, help="how many of the kills")
    parser.add_argument("--no-damage", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    verdicts: Counter[tuple[str, str]] = Counter()

    def note(kind: str, what: object, verdict: str) -> None:
        verdicts[kind, verdict if verdict in (SAME_BITS, NAMED) else "wrong"] += 1
        print(f"{what}: {verdict}", flush=True)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as threads:
        counts = {"local": options.kills - options.on_flower, "flower": options.on_flower}
        for engine in (engine for engine, count in counts.items() if count > 0):
            folder = Path(scratch, engine)
            spans = list(threads.map(partial(_time_run, engine, folder), range(options.jobs)))
            trial = partial(_kill_at_random, engine, max(spans), folder, options.seed)
            for kill, verdict in threads.map(trial, range(counts[engine])):
                note(f"kills on {engine}", kill, verdict)
        if not options.no_damage:
            for what, verdict in damage_each_file(Path(scratch, "damage"), in_new_process):
                note("damaged files", what, verdict)
    for (kind, verdict), count in sorted(verdicts.items()):
        print(f"{count} {kind}: {verdict}")
    raise SystemExit(any(verdict == "wrong" for _, verdict in verdicts))


def in_new_process(words: Sequence[str], cache: Path) -> tuple[int, str]:
    with _start(words, cache, subprocess.PIPE) as process:
        try:
            output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
        finally:
            process.kill()
    return process.returncode, output


def _start(words: Sequence[str], cache: Path, output: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "fedweave", *words]
    environment = os.environ | {"FEDWEAVE_CACHE": str(cache)}
    return subprocess.Popen(
        command, env=environment, text=True, stdout=output, stderr=subprocess.STDOUT
    )


def results_of(run: Path) -> tuple[object, ...]:
    """The saved models and all the figures but the times."""
    files = sorted([*run.glob("models/**/*.*"), *run.glob("mixing.npy"), run / "holdings.json"])
    digests = {file.relative_to(run): hashlib.sha256(file.read_bytes()).digest() for file in files}
    lines = (run / "metrics.jsonl").read_text().splitlines()
    summary = json.loads((run / "summary.json").read_text())
    figures = [summary[key] for key in ("status", "accuracy", "selected_round", "lost_updates")]
    return digests, [json.loads(line) | {"seconds": None} for line in lines], figures


# Kills


def kill_and_finish(kill: Kill, folder: Path, command: Command = in_new_process) -> str | None:
    """The verdict, or None if the kill found nothing to kill. Each run has a cache to fill."""
    run, unbroken, cache = folder / "killed", folder / "unbroken", folder / "cache"
    with _start(kill.words(run), cache, subprocess.DEVNULL) as process:
        try:
            while kill.from_first_write and not run.exists() and process.poll() is None:
                time.sleep(0.0005)
            with suppress(subprocess.TimeoutExpired):
                process.wait(kill.seconds)
            if process.poll() is not None or not _signal(psutil.Process(process.pid), kill):
                return None
            process.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return "the run hangs"
        finally:
            process.kill()
    words = ["resume", str(run)] if (run / "config.yaml").exists() else kill.words(run)
    code, output = command(words, cache) if process.returncode else (0, "")
    if code:
        return f"`{words[0]}` fails: {output[-500:]}"
    in_process = "engine=local", "engine.workers=0"
    command([*(w for w in kill.words(unbroken) if not w.startswith("engine")), *in_process], cache)
    return SAME_BITS if results_of(run) == results_of(unbroken) else "other bits"


def _signal(command: psutil.Process, kill: Kill) -> bool:
    others = command.children(recursive=True)
    victims = [command, *others] if kill.target == "all processes" else [command]
    if kill.target == "one other process":
        victims = random.Random(kill.seconds).sample(others, min(1, len(others)))
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.send_signal(signal.SIGTERM if "SIGTERM" in kill.target else signal.SIGKILL)
    return bool(victims)


def _time_run(engine: str, folder: Path, number: int) -> float:
    own, started = folder / f"timed-{number}", time.monotonic()
    code, output = in_new_process(Kill("fedapa", engine, "", 0, False).words(own / "run"), own)
    if code:
        raise SystemExit(output)
    return time.monotonic() - started


def _kill_at_random(
    engine: str, span: float, folder: Path, seed: int, number: int
) -> tuple[Kill, str]:
    draw = random.Random(f"{seed} {engine} {number}")
    strategy = (
        draw.choice(STRATEGIES) if engine == "flower" else STRATEGIES[number % len(STRATEGIES)]
    )
    while True:
        from_first_write = draw.random() < 0.6
        # The cube puts a share of these into the first milliseconds.
        seconds = round(span * draw.random() ** (3 if from_first_write else 1), 4)
        kill = Kill(strategy, engine, draw.choice(TARGETS), seconds, from_first_write)
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as own:
            if verdict := kill_and_finish(kill, Path(own)):
                return kill, verdict


# Damage


def _flip_a_bit(content: bytes) -> bytes:
    """In a text, that of a digit, which leaves it well formed."""
    middle = len(content) // 2
    digits = (at for at in range(middle, len(content)) if content[at : at + 1].isdigit())
    at = next(digits, middle) if content.isascii() else middle
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def _zero_a_block(content: bytes) -> bytes:
    middle = len(content) // 2
    return (content[:middle] + bytes(4096) + content[middle + 4096 :])[: len(content)]


DAMAGES: dict[str, Callable[[bytes], bytes]] = {
    "a flipped bit": _flip_a_bit,
    "a block of zeros": _zero_a_block,
    "cut in half": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
}


def damage_each_file(
    folder: Path,
    command: Command,
    within: Sequence[str] = ("run", "cache"),
    damages: Sequence[str] = tuple(DAMAGES),
) -> Iterator[tuple[str, str]]:
    """Each kind of file of a finished run and its cache, damaged before rounds are added."""
    stored, work, whole = folder / "stored", folder / "work", folder / "whole"
    command(["run", *SMALL, "engine.workers=0", "rounds=3", f"out={whole}"], folder)
    command(["run", *SMALL, "engine.workers=0", "rounds=2", f"out={work}/run"], work / "cache")
    work.rename(stored)
    files = [file for part in within for file in sorted((stored / part).rglob("*.*"))]
    # Of files that differ only in their numbers, the last stands for all.
    kinds = {
        (file.suffix, file.stem.strip("0123456789abcdef-")): file.relative_to(stored)
        for file in files
        if file.is_file() and file.stat().st_size
    }
    for file in kinds.values():
        for name in damages:
            shutil.rmtree(work, ignore_errors=True)
            shutil.copytree(stored, work)
            (work / file).write_bytes(DAMAGES[name]((stored / file).read_bytes()))
            code, output = command(["resume", str(work / "run"), "rounds=3"], work / "cache")
            if not code:
                verdict = (
                    SAME_BITS if results_of(work / "run") == results_of(whole) else "other bits"
                )
            else:
                is_named = file.name in output and "Traceback" not in output
                verdict = NAMED if is_named else f"exit code {code}: {output[-500:]}"
            yield f"{file}, {name}", verdict


if __name__ == "__main__":
    main()
