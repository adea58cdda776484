"""Shows a run's progress: a bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fedweave.core.settings.inputs import ModelSettings
from fedweave.datasets import description
from fedweave.server_app.closing import counted, describe_score
from fedweave.server_app.closing import describe_accuracy as describe_accuracy
from fedweave.server_app.closing import show_result as show_result
from fedweave.server_app.costs import describe_time
from fedweave.store.run_folder import RoundRecord, RunFolder

# The pace is a running mean that gives the latest round this weight.
PACE_WEIGHT = 0.2


@contextmanager
def showing_progress(folder: RunFolder, done: int) -> Iterator[Callable[[RoundRecord], None]]:
    """Yield a function to call with each finished round."""
    settings, summary = folder.read_settings(), folder.read_summary()
    hardware = summary["hardware"]["clients"]
    networks = " / ".join(map(_described, settings.client_models or [settings.model]))
    rounds = folder.expected_rounds(done)
    print(
        f"{settings.strategy.name}: {networks} on {settings.dataset.name}, "
        f"{counted(settings.clients, 'client')}, {counted(rounds, 'round')}"
        + (f", on {hardware}" if hardware else "")
        + (f", resumed after round {done}" if done else ""),
        flush=True,
    )
    description.show(summary.get("data", ()))
    description.show(summary.get("uploads", ()))
    on_terminal = sys.stdout.isatty()
    bar = Progress(
        "round",
        MofNCompleteColumn(),
        BarColumn(bar_width=None),
        TextColumn("{task.description}"),
        disable=not on_terminal,
        speed_estimate_period=0,  # rich would keep samples for an estimate that is not shown
    )
    task = bar.add_task("starting", total=rounds, completed=done)
    pace: float | None = None
    score = ""

    def show(record: RoundRecord) -> None:
        nonlocal pace, score
        pace = (
            record["seconds"] if pace is None else pace + PACE_WEIGHT * (record["seconds"] - pace)
        )
        if described := describe_score(record):
            score = f"  {record['scored']} {described}"
        elif not on_terminal:
            score = ""
        total = max(rounds, record["round"])  # absent clients may take more than was planned
        left = timedelta(seconds=round(pace * (total - record["round"])))
        loss = "noised" if record["sampled"] > record["failed"] else "no client"
        if record["train_loss"] is not None:
            loss = f"loss {record['train_loss']:.3f}"
        spent = f"  ε {record['epsilon']:.3g}" if "epsilon" in record else ""
        if settings.fleet:
            spent += f"  {describe_time(record['simulated_seconds'])} simulated"
        status = f"{loss}{score}{spent}  {left} left"
        bar.update(task, total=total, completed=record["round"], description=status)
        if not on_terminal:
            print(f"round {record['round']}/{total}  {status}", flush=True)

    if on_terminal:
        bar.start()
    try:
        yield show
    finally:
        if on_terminal:
            bar.stop()


def _described(model: ModelSettings) -> str:
    size = f" at {model.size}×{model.size} pixels" if model.size else ""
    tuned = {"all": "", "head": " (frozen body)", "lora": f" (LoRA of rank {model.rank})"}
    return f"{model.name}{size}{tuned[model.tune]}"
