"""Writes the files of `fedweave evaluate`: each answer, and the metrics beside the baseline."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fedweave.comparisons.reports.classes import describe_classes
from fedweave.comparisons.reports.findings import NOTHING, Finding, Table
from fedweave.comparisons.reports.formats import as_csv
from fedweave.comparisons.reports.report import write_page
from fedweave.core.files import write_text
from fedweave.core.metrics import METRICS, TASKS
from fedweave.serving.answers import wording_of
from fedweave.serving.evaluation import Evaluation, Predictions

PREDICTIONS_FILE = "predictions.csv"
MOST_SHOWN = 100  # clients, labels or targets
NOT_SHOWN = ("loss", "within_auroc")

Record = dict[str, Any]


def write_evaluation(evaluation: Evaluation, about: str, out: Path) -> None:
    task, clients = evaluation.task, evaluation.clients
    # The lines for all clients together have an empty name.
    groups = [("", clients), *((each.client, [each]) for each in clients)]
    scores = [(name, _scores(evaluation, members)) for name, members in groups]
    records = [{"client": name, **_metrics(evaluation, each)} for name, each in scores]
    write_text(out / PREDICTIONS_FILE, as_csv(list(_predictions(evaluation))))
    write_text(out / "metrics.csv", as_csv(records))

    finding = DETAILS[task.name](evaluation, scores, out)
    pooled, main = records[0], task.metric
    ours, trivial = (_show(main.name, pooled[key + main.name]) for key in ("", "baseline_"))
    baseline = f"The baseline has {trivial}, by {evaluation.baseline}."
    count = f"{pooled[evaluation.noun]} test {evaluation.noun}"
    finding.answer = f"{finding.answer or f'The {main.label} is {ours} on {count}.'} {baseline}"
    finding.tables.insert(0, _metric_table(evaluation, records))
    write_page([finding], out, about)


def _scores(evaluation: Evaluation, clients: list[Predictions]) -> Record:
    """Score these clients together, and their baselines under `baseline_NAME`."""
    task, targets = evaluation.task, torch.cat([each.targets for each in clients])
    constants = [each.constant.expand(len(each.targets), -1) for each in clients]
    trivial = task.measure(torch.cat(constants), targets)
    scores = task.measure(torch.cat([each.outputs for each in clients]), targets)
    return {"examples": len(targets), **scores, **{f"baseline_{k}": v for k, v in trivial.items()}}


def _names(evaluation: Evaluation, scores: Record) -> list[str]:
    known = TASKS[evaluation.task.name].names
    return [name for name in known if name in scores and name not in NOT_SHOWN]


def _metrics(evaluation: Evaluation, scores: Record) -> Record:
    keys = [kind + name for kind in ("", "baseline_") for name in _names(evaluation, scores)]
    return {evaluation.noun: scores["examples"], **{key: _known(scores[key]) for key in keys}}


def _predictions(evaluation: Evaluation) -> Iterator[Record]:
    wording, heading = wording_of(evaluation.data), evaluation.noun.removesuffix("s")
    for each in evaluation.clients:
        answers = evaluation.task.answers(each.outputs).numpy()
        columns = {heading: each.names, **wording.beside_targets(answers, each.actual)}
        for cells in zip(*columns.values(), strict=True):
            yield {"client": each.client, **dict(zip(columns, cells, strict=True))}


def _metric_table(evaluation: Evaluation, records: list[Record]) -> Table:
    names, main = _names(evaluation, records[0]), evaluation.task.metric.name

    def line(record: Record) -> list[str]:
        shown = [_show(name, record[name]) for name in names]
        baseline = _show(main, record[f"baseline_{main}"])
        return [record["client"] or "all", str(record[evaluation.noun]), *shown, baseline]

    labels = [*(METRICS[name].label for name in names), f"baseline's {METRICS[main].label}"]
    shown = records if 2 < len(records) <= 1 + MOST_SHOWN else records[:1]
    header = ["Client", evaluation.noun.capitalize(), *labels]
    return Table(header, list(map(line, shown)), 1, "The metrics")


def _describe_outputs(
    evaluation: Evaluation, scores: list[tuple[str, Record]], out: Path
) -> Finding:
    """Write each label's or target's figures. The metrics above are their means."""
    noun, outputs = TASKS[evaluation.task.name].output, evaluation.data.classes
    keys = {key: key.partition("_")[2] for key in scores[0][1] if key.startswith(f"{noun}_")}
    if not keys:  # one target, whose figures are the metrics
        return Finding("", "", [], "metrics.csv has each client's figures.")
    records: list[Record] = [
        {"client": client, noun: output, **{name: _known(own[k][at]) for k, name in keys.items()}}
        for client, own in scores
        for at, output in enumerate(outputs)
    ]
    write_text(out / f"{noun}s.csv", as_csv(records))
    metrics = {name: name if name in METRICS else f"macro_{name}" for name in keys.values()}
    header = [
        noun.capitalize(),
        *(METRICS[m].label.removeprefix("macro ") for m in metrics.values()),
    ]
    lines = [
        [each[noun], *(_show(metric, each[name]) for name, metric in metrics.items())]
        for each in records[: min(len(outputs), MOST_SHOWN)]
    ]
    notes = f"A metric is the mean of the {noun}s' own. {noun}s.csv has each client's too."
    return Finding("", "", [Table(header, lines, 1, f"Each {noun}")], notes)


DETAILS: dict[str, Callable[[Evaluation, list[tuple[str, Record]], Path], Finding]] = {
    "classes": lambda evaluation, _, out: describe_classes(evaluation, out),
    "labels": _describe_outputs,
    "regression": _describe_outputs,
}


def _known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _show(metric: str, value: float | None) -> str:
    return NOTHING if value is None else METRICS[metric].show(value)
