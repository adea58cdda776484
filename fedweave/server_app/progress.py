"""Shows a run's progress: a bar on a terminal, and plain lines anywhere else."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fedweave.core.intervals import describe_luck
from fedweave.core.settings.inputs import ModelSettings
from fedweave.datasets import description
from fedweave.datasets.names import some_of
from fedweave.server_app.costs import describe_costs, describe_time
from fedweave.server_app.pacing.tally import describe_pacing
from fedweave.store.participants import WITHDRAWN, of_unknown_size
from fedweave.store.run_folder import RoundRecord, RunFolder
from fedweave.store.served_round import served_round

# The pace is a running mean that gives the latest round this weight.
PACE_WEIGHT = 0.2


@contextmanager
def showing_progress(folder: RunFolder, done: int) -> Iterator[Callable[[RoundRecord], None]]:
    """Yield a function to call with each finished round."""
    settings, summary = folder.read_settings(), folder.read_summary()
    hardware = summary["hardware"]["clients"]
    rounds = folder.expected_rounds(done)
    print(
        f"{settings.strategy.name}: {_described(settings.model)} on {settings.dataset.name}, "
        f"{_counted(settings.clients, 'client')}, {_counted(rounds, 'round')}"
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
    accuracy = ""

    def show(record: RoundRecord) -> None:
        nonlocal pace, accuracy
        pace = (
            record["seconds"] if pace is None else pace + PACE_WEIGHT * (record["seconds"] - pace)
        )
        if record.get("accuracy") is not None:
            accuracy = f"  {record['scored']} accuracy {record['accuracy']:.1%}"
        elif not on_terminal:
            accuracy = ""
        total = max(rounds, record["round"])  # absent clients may take more than was planned
        left = timedelta(seconds=round(pace * (total - record["round"])))
        loss = "noised" if record["sampled"] > record["failed"] else "no client"
        if record["train_loss"] is not None:
            loss = f"loss {record['train_loss']:.3f}"
        spent = f"  ε {record['epsilon']:.3g}" if "epsilon" in record else ""
        if settings.fleet:
            spent += f"  {describe_time(record['simulated_seconds'])} simulated"
        status = f"{loss}{accuracy}{spent}  {left} left"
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


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _clients(names: Sequence[object]) -> str:
    return f"client{'s' * (len(names) > 1)} {some_of(names)}"


def describe_accuracy(folder: RunFolder) -> str:
    """Word the result of a finished run, which is that of the models that it serves."""
    summary, served = folder.read_summary(), served_round(folder)
    record, rounds = served.record, _counted(summary["rounds"], "round")
    result = f"no test data to score after {rounds}"
    if kept := record.get("scores_withheld"):
        result = f"no score after {rounds}"
    if record["accuracy"] is not None:
        when = f"after {rounds}"
        if served.number != summary["rounds"]:
            when = f"in round {served.number} of {summary['rounds']} ({served.reason})"
        result = f"{summary['scored']} accuracy {record['accuracy']:.1%} {when}"
        if spent := summary.get("privacy"):
            result += f", at ε {spent['epsilon']:.3g} and δ {spent['delta']:g}"
            if unpaid := spent.get("unpaid_rounds"):
                result += f", which could not pay for all clients in rounds {unpaid}"
    if lost := summary.get("lost_updates"):
        result += f", with {lost} of {summary['requested_updates']} updates lost"
    if absent := sorted(map(int, record.get("unscored", ()))):
        result += f", without clients {absent}, which failed to be scored"
    return f"{result}, without clients {kept}, which keep their scores" if kept else result


def _describe_copies(record: RoundRecord) -> str:
    found = f"Test images with a copy or their subject in training: {record['test_copies']}."
    if (accuracy := record["accuracy_without_copies"]) is None:
        return f"{found} There are no others, so the accuracy measures only memory."
    return f"{found} Without them, the accuracy is {accuracy:.1%}."


def _describe_test_data(folder: RunFolder, record: RoundRecord) -> Iterator[str]:
    """Say whose test images the accuracy is of, and how far their luck may have moved it."""
    summary, known = folder.read_summary(), folder.read_subject_sizes()
    names, images = summary["client_names"], summary["client_images"]["test"]
    scored = [at for at, each in enumerate(record.get("client_accuracy", ())) if each is not None]
    absent = {*map(int, record.get("unscored", ()))}
    if withdrawn := record.get(WITHDRAWN):  # so it is not known how many images there were
        yield f"The accuracy still includes withdrawn {_clients(withdrawn)}."
        return
    if folder.read_settings().dataset.is_on_devices:
        unknown = {*of_unknown_size(summary["client_images"])} - {*absent, *scored}
        if gone := [names[at] for at in sorted(unknown)]:
            yield f"Withdrawn, or not joined: {_clients(gone)}."
        absent |= unknown
    if not scored:  # the scores came only as a sum
        scored = [at for at, n in enumerate(images) if n and at not in absent]
    if untested := [names[at] for at, n in enumerate(images) if not n and at not in absent]:
        has = "has" if len(untested) == 1 else "have"
        yield (
            f"The accuracy covers {len(scored)} of {len(names)} clients. "
            f"It leaves out {_clients(untested)}, which {has} no test images."
        )
    sizes = [size for at in scored for size in (known[at] if known else [1] * images[at])]
    if sizes:
        unless = "" if known else ", and wider if some are of one subject"
        yield f"The score rests on {describe_luck(record['accuracy'], sizes)}{unless}."


def _describe_absences(summary: dict[str, Any]) -> Iterator[str]:
    """Say who is missing from the scores and why, and how the rounds were then compared."""
    names, by_reason = summary["client_names"], defaultdict(list)
    for client, reason in summary.get("unscored_reasons", {}).items():
        name = names[int(client)]
        by_reason[reason].append(client if name == client else f"{client} ({name})")
    for reason, clients in by_reason.items():
        yield f"Not scored: {_clients(clients)}: {reason.rstrip('.')}."
    if counts := summary.get("comparisons"):
        yield (
            f"{_counted(counts['on_common_clients'], 'round')} had other clients than the best "
            "one so far. Each was compared with it on the clients that they have in common."
        )
        if counts["open"]:
            yield (
                f"The scores that are known left {counts['open']} of those comparisons open, so "
                "an earlier round may be better than the selected one."
            )


def show_result(folder: RunFolder) -> None:
    summary, record = folder.read_summary(), served_round(folder).record
    if reason := summary.get("stopped"):
        print(f"The run ends early, since {reason}.")
    description.show(list(describe_pacing(summary)))
    for line in describe_costs(summary, has_fleet=bool(folder.read_settings().fleet)):
        print(line)
    if record["accuracy"] is not None:
        description.show(list(_describe_test_data(folder, record)))
    description.show(list(_describe_absences(summary)))
    if "test_copies" in record:
        print(_describe_copies(record))
    if (baseline := summary.get("baseline_accuracy")) is not None:
        print(f"Naming each client's commonest class would score {baseline:.1%}.")
    if withheld := record.get("withheld_classes"):
        names = folder.read_holdings()[0]
        print(f"Withheld, and so never predicted: {', '.join(names[int(n)] for n in withheld)}.")
    if (blocks := record.get("product_blocks", 1)) > 1:
        print(f"With so few examples, products of features were summed only in {blocks} blocks.")
    if "privacy" in summary:
        unit = folder.read_settings().privacy.unit
        print(
            f"ε covers one {unit} in what is shared. It does not cover the scores, the clients' "
            "sizes or their personal models."
        )
    print(f"{summary['strategy']}: {describe_accuracy(folder)}")
    print(f"Results are in {folder.path}", flush=True)
