"""Writes the notes below a scenario's tables: how to read them, and what went wrong."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from fedweave.comparisons.reports.costs import cost_notes
from fedweave.comparisons.reports.departures import departures
from fedweave.comparisons.reports.entries import Entry
from fedweave.comparisons.reports.metrics import capitalized
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.sites import site_notes
from fedweave.comparisons.reports.variants import COMMUNICATION, is_among
from fedweave.core.intervals import describe_luck, describe_size
from fedweave.core.metrics import WITHOUT_COPIES
from fedweave.datasets.names import some_of
from fedweave.datasets.partitions.run_split import load_split
from fedweave.errors import UsageError
from fedweave.store.faults import replaced_method
from fedweave.store.locations import without_paths
from fedweave.store.participants import WITHDRAWN, of_unknown_size

MOST_WARNINGS = 3


def notes(scenario: Scenario) -> str:
    lines = [
        *_legend(scenario),
        *departures([scenario]),
        *site_notes(scenario),
        *_differences(scenario),
    ]
    return "\n".join(filter(None, lines + _troubles_of_all(scenario.entries)))


def troubles(scenarios: list[Scenario]) -> list[str]:
    """List what went wrong in the runs, but for lost updates, which a table marks."""
    entries = [entry for scenario in scenarios for entry in scenario.entries]
    found = _troubles_of_all(entries, tell_axes=len(scenarios) > 1)
    return [line for line in found if not re.search(r" lost \d+ of its \d+ updates\.$", line)]


def _legend(scenario: Scenario) -> Iterator[str]:
    seeds = [len(row.runs) for row in scenario.rows]
    main, noun, task = scenario.main, scenario.noun, scenario.task
    yield f"Scores are of {scenario.round_words}, on the clients' test data."
    yield from _test_data(scenario)
    if guess := scenario.trivial(main):
        yield f"{capitalized(task.baseline)} scores {main.value(guess.mean)}."
    if main.key + WITHOUT_COPIES in scenario.numbers:
        yield f"Some test {noun} are copies of training {noun}. The score without them is listed."
    if scenario.folds:
        yield (
            f"Each seed pools {len(scenario.folds)} folds, so every example is tested once. The "
            "folds share their training data, and are not counted as repetitions. The interval of "
            f"a difference in {main.words} covers the luck of the subjects."
        )
        yield "Scores that are no sums over examples, such as F1, are means over the folds."
    if max(seeds) > 1:
        yield (
            f"± is {scenario.display.spread_words} over the seeds, and does not cover the luck of "
            f"the test {noun}. Differences are paired by seed. Brackets hold a 95% interval."
        )
    if tested := sum(each.p_holm is not None for each in scenario.contrasts(main).values()):
        corrected = f", under Holm's correction for {tested} comparisons" if tested > 1 else ""
        yield f"* marks a difference that is significant at the 5% level{corrected}."
    if 1 in seeds:
        yield "With one seed there is no interval over seeds."
    if {"global", "personal"} <= {row.scored for row in scenario.rows}:
        yield "A personal model gains from knowing its client's data; a global one cannot."
    for row in scenario.rows:
        if not row.is_federated:
            yield f"{row.name} is not federated: it pools all {noun}, and is never picked."
    if any(entry.finished and "privacy" in entry.summary for entry in scenario.entries):
        yield (
            "A private run's ε covers only its own shared model. These scores, and any choice "
            "that they lead to, are outside it."
        )
    yield from cost_notes(scenario)
    if tried := [trial for trial in scenario.trials if trial.finished]:
        yield (
            f"The candidates were tried for {tried[0].settings.rounds} rounds, "
            f"with seeds {sorted({trial.seed for trial in scenario.trials})}."
        )


def _test_data(scenario: Scenario) -> Iterator[str]:
    """Say whose test examples the scores are of, and what so many can show."""
    if not (row := scenario.picked or next(iter(scenario.scored_rows), None)):
        return
    if row.first.settings.partition.newcomers:
        yield "Newcomers are not in it."
    if withdrawn := {at for each in row.first.evaluations for at in each.get(WITHDRAWN, ())}:
        yield f"The pooled scores still include withdrawn sites: {some_of(sorted(withdrawn))}."
        return  # since it is not known how many examples there were
    unknown = () if row.first.scheme else of_unknown_size(row.first.client_images)
    if unknown:
        yield f"These sites were withdrawn, or did not join: {some_of(unknown)}."
    tested = enumerate(zip(scenario.site_names, row.first.client_images["test"], strict=False))
    if untested := [name for at, (name, images) in tested if not images and at not in unknown]:
        yield f"These sites have no test {scenario.noun}, and are not in it: {some_of(untested)}."
    sizes = [size for client in row.first.scored_subject_sizes for size in client]
    are_named = row.first.folder.names_subjects()
    if sizes and scenario.has_classes:
        accuracy = row.mean(scenario.main.key)
        luck = describe_luck(accuracy, sizes, scenario.noun, are_named)
        yield f"{row.name}'s {accuracy:.1%} rests on {luck}."
    elif sizes:
        yield f"The scores rest on {describe_size(sizes, scenario.noun, are_named)}."


def _differences(scenario: Scenario) -> Iterator[str]:
    """Name the settings, other than the strategies' own, in which the runs of one table differ."""
    used = [
        (row.name, without_paths(run.settings.deciding()))
        for row in scenario.rows
        for run in row.runs.values()
    ]
    # The rows' names tell these.
    named = [axis for axis in scenario.entries[0].axes if is_among(axis, COMMUNICATION)]
    for key in dict.fromkeys(key for _, values in used for key in values):
        if key == "seed" or key.startswith("strategy.") or is_among(key, named):
            continue
        pairs = dict.fromkeys((name, str(values.get(key))) for name, values in used)
        (usual, times), *rarer = Counter(value for _, value in pairs).most_common()
        if rarer:
            each = [f"{name} {value}" for name, value in pairs if times == 1 or value != usual]
            rest = f", the others {usual}" if times > 1 else ""
            yield f"The runs differ in {key}: {', '.join(each)}{rest}."


def _troubles_of_all(entries: list[Entry], tell_axes: bool = False) -> list[str]:
    """List what went wrong in each run, and only once what went wrong in all."""
    of_each = [list(_troubles(entry)) for entry in entries]
    first, *others = of_each
    common = [each for each in first if others and all(each in theirs for theirs in others)]
    return [f"Every run {trouble}" for trouble in common] + [
        f"{entry.row}, seed {entry.seed}, "
        + "".join(f"{key}={value}, " for key, value in entry.axes.items() if tell_axes)
        + ("" if entry.fold is None else f"fold {entry.fold}, ")
        + trouble
        for entry, own in zip(entries, of_each, strict=True)
        for trouble in own
        if trouble not in common
    ]


def _faults(entry: Entry) -> Iterator[str]:
    """Say why a result is known to be wrong. Whether its data was misread, only that can show."""
    data, dataset = None, entry.settings.dataset
    if entry.folder.may_be_misread():
        with suppress(UsageError):  # a report must work without the data, and downloads none
            data = load_split(entry.settings) if dataset.path else None
        if data is None:
            yield "may have misread its data, which is not at hand to check."
    for fault in entry.folder.known_faults(data):
        yield f"has a wrong result: {fault}. Run it again."
    if replaced := replaced_method(entry.folder.path):
        yield f"{replaced}."


def _troubles(entry: Entry) -> Iterator[str]:
    if not entry.finished:
        error = entry.summary.get("error")
        yield entry.summary["status"] + (f": {error}" if error else ".")
        return
    if unscored := entry.summary.get("unscored_clients"):
        yield f"leaves out clients {unscored}, which were not scored."
    if reason := entry.summary.get("stopped"):
        yield f"ended at round {entry.summary['rounds']}, since {reason}."
    if lost := entry.summary.get("lost_updates"):
        yield f"lost {lost} of its {entry.summary['requested_updates']} updates."
    yield from _faults(entry)
    for name in entry.folder.changed_results():
        yield f"has a {name} that was changed or damaged after the run."
    if entry.folder.warnings.exists():
        warnings = entry.folder.warnings.read_text("utf-8", errors="replace").splitlines()
        yield from (f"warned: {warning}" for warning in warnings[:MOST_WARNINGS])
        if len(warnings) > MOST_WARNINGS:
            yield "has more in its warnings.log."
