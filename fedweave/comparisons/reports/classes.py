"""Reports an evaluation of classes: each class's figures, and the confusions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import precision_recall_fscore_support

from fedweave.comparisons.reports.findings import NOTHING, Finding, Table
from fedweave.comparisons.reports.formats import as_csv
from fedweave.comparisons.reports.report import can_plot
from fedweave.core.files import write_text
from fedweave.datasets.images import Labels
from fedweave.serving.evaluation import Evaluation

MOST_SHOWN_CLASSES = 100
MOST_CONFUSIONS = 10


def describe_classes(evaluation: Evaluation, out: Path) -> Finding:
    classes, noun = evaluation.data.classes, evaluation.noun
    clients = [(c.client, c.actual, c.outputs.argmax(dim=1).numpy()) for c in evaluation.clients]
    labels, predicted = (np.concatenate([each[at] for each in clients]) for at in (1, 2))
    # The lines for all clients together have an empty name.
    groups = [("", labels, predicted), *clients]
    figures = [line for group in groups for line in _figures(*group, classes, noun)]
    confusions = [line for group in groups for line in _confusions(*group, classes, noun)]
    write_text(out / "classes.csv", as_csv(figures))
    write_text(out / "confusion.csv", as_csv(confusions))

    pooled = [line for line in figures if not line["client"]]
    mistakes = [
        each for each in confusions if not each["client"] and each["label"] != each["predicted"]
    ]
    right, tables = (
        int((labels == predicted).sum()),
        [_class_table(pooled, noun), _mistake_table(mistakes, noun)],
    )
    finding = Finding(
        "",
        f"{right} of the {len(labels)} test {noun} are right, which is {right / len(labels):.1%}.",
        [table for table in tables if table.rows],
        f"Recall is the share of a class's {noun} that are found, and precision the share of the "
        "answers with that class that are right. classes.csv has every class, and each client's.",
    )
    if can_plot("matplotlib", quietly=True):  # a device is installed without it
        from fedweave.comparisons.reports.confusion import confusion_plots
        from fedweave.comparisons.reports.drawing import save_plots

        finding.plots = save_plots(confusion_plots(groups, classes, noun), out)
    return finding


def _figures(
    client: str, labels: Labels, predicted: Labels, classes: Sequence[str], noun: str
) -> Iterator[dict[str, Any]]:
    """List the figures of the classes that have examples or are ever the answer."""
    present = np.union1d(labels, predicted)
    found = precision_recall_fscore_support(labels, predicted, labels=present, zero_division=np.nan)
    for label, *shares, count in zip(present, *found, strict=True):
        known = (None if np.isnan(share) else float(share) for share in shares)
        named = dict(zip(("precision", "recall", "f1"), known, strict=True))
        yield {"client": client, "class": classes[label], noun: int(count), **named}


def _confusions(
    client: str, labels: Labels, predicted: Labels, classes: Sequence[str], noun: str
) -> Iterator[dict[str, Any]]:
    """List the cells of the confusion matrix that are not zero."""
    pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    for (label, answer), count in sorted(pairs.items()):
        yield {
            "client": client,
            "label": classes[label],
            "predicted": classes[answer],
            noun: count,
        }


def _class_table(figures: list[dict[str, Any]], noun: str) -> Table:
    def line(each: dict[str, Any]) -> list[str]:
        shares = (each[key] for key in ("recall", "precision", "f1"))
        shown = (NOTHING if share is None else f"{100 * share:.1f}" for share in shares)
        return [each["class"], str(each[noun]), *shown]

    header, title = ["Class", noun.capitalize(), "Recall %", "Precision %", "F1 %"], "Each class"
    if len(figures) > MOST_SHOWN_CLASSES:
        figures = sorted(figures, key=lambda each: each["f1"])[:MOST_SHOWN_CLASSES]
        title = f"The {MOST_SHOWN_CLASSES} worst classes"
    return Table(header, list(map(line, figures)), 1, title)


def _mistake_table(mistakes: list[dict[str, Any]], noun: str) -> Table:
    commonest = sorted(mistakes, key=lambda each: -each[noun])[:MOST_CONFUSIONS]
    lines = [[each["label"], each["predicted"], str(each[noun])] for each in commonest]
    return Table(["Class", "Taken for", noun.capitalize()], lines, title="The commonest mistakes")
