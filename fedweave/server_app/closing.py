"""Words the result of a finished run, and what a reader must know to trust it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fedweave.core.intervals import describe_luck, describe_size
from fedweave.core.metrics import (
    AUROC_MARGIN,
    METRICS,
    TASKS,
    WITHOUT_COPIES,
    Metric,
    clients_that_told,
    task_in,
)
from fedweave.datasets import description
from fedweave.datasets.inputs import noun_of
from fedweave.datasets.names import some_of
from fedweave.server_app.costs import describe_costs
from fedweave.server_app.pacing.tally import describe_pacing
from fedweave.store.participants import WITHDRAWN, of_unknown_size
from fedweave.store.run_folder import RoundRecord, RunFolder
from fedweave.store.served_round import served_round

PRIVATE_UNITS = {
    "record": "one subject, or one example if the data names no subjects",
    "client": "one client",
}


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def describe_score(record: RoundRecord) -> str:
    """Word a round's main score, as in "RMSE 10.17". It is empty if the round has none."""
    if not (task := task_in(record)) or record.get(task.main.name) is None:
        return ""
    return _as_measured(task.main, record).describe(record[task.main.name])


def _as_measured(metric: Metric, record: RoundRecord) -> Metric:
    """Name an AUROC for which no histograms were pooled as what it is."""
    is_within = metric.name == "auroc" and AUROC_MARGIN not in record
    return METRICS["within_auroc"] if is_within else metric


def _clients(names: Sequence[object]) -> str:
    return f"client{'s' * (len(names) > 1)} {some_of(names)}"


def describe_accuracy(folder: RunFolder) -> str:
    """Word the result of a finished run, which is that of the models that it serves."""
    summary, served = folder.read_summary(), served_round(folder)
    record, rounds = served.record, counted(summary["rounds"], "round")
    result = f"no test data to score after {rounds}"
    if (kept := record.get("scores_withheld")) or record.get("loss") is not None:
        result = f"no score after {rounds}"
    if score := describe_score(record):
        when = f"after {rounds}"
        if served.number != summary["rounds"]:
            when = f"in round {served.number} of {summary['rounds']} ({served.reason})"
        task = TASKS[summary["task"]]
        for name in task.selects_by:  # alone, an accuracy says little where a class is rare
            if name in task.beside and record.get(name) is not None:
                score += f" and {_as_measured(METRICS[name], record).describe(record[name])}"
        result = f"{summary['scored']} {score} {when}"
        if spent := summary.get("privacy"):
            result += f", at ε {spent['epsilon']:.3g} and δ {spent['delta']:g}"
            if unpaid := spent.get("unpaid_rounds"):
                result += f", which could not pay for all clients in rounds {unpaid}"
    if lost := summary.get("lost_updates"):
        result += f", with {lost} of {summary['requested_updates']} updates lost"
    if absent := sorted(map(int, record.get("unscored", ()))):
        result += f", without clients {absent}, which failed to be scored"
    return f"{result}, without clients {kept}, which keep their scores" if kept else result


def _describe_copies(record: RoundRecord, main: Metric, noun: str) -> str:
    found = f"Test {noun} with a copy or their subject in training: {record['test_copies']}."
    if (score := record[main.name + WITHOUT_COPIES]) is None:
        return f"{found} There are no others to score, so the {main.label} measures only memory."
    return f"{found} Without them, the {main.label} is {main.show(score)}."


def _describe_test_data(
    folder: RunFolder, record: RoundRecord, main: Metric, noun: str
) -> Iterator[str]:
    """Say whose test examples the score is of, and how far their luck may have moved it."""
    summary, known = folder.read_summary(), folder.read_subject_sizes()
    names, tested = summary["client_names"], summary["client_images"]["test"]
    scored, absent = clients_that_told(record), {*map(int, record.get("unscored", ()))}
    if withdrawn := record.get(WITHDRAWN):  # so it is not known how many examples there were
        yield f"The {main.label} still includes withdrawn {_clients(withdrawn)}."
        return
    if folder.read_settings().dataset.is_on_devices:
        unknown = {*of_unknown_size(summary["client_images"])} - {*absent, *scored}
        if gone := [names[at] for at in sorted(unknown)]:
            yield f"Withdrawn, or not joined: {_clients(gone)}."
        absent |= unknown
    if not scored:  # the scores came only as a sum
        scored = [at for at, n in enumerate(tested) if n and at not in absent]
    if untested := [names[at] for at, n in enumerate(tested) if not n and at not in absent]:
        why = f"{'has' if len(untested) == 1 else 'have'} no test {noun}"
        if any(not tested[at] for at in summary.get("attackers", ())):
            why = f"attack{'s' * (len(untested) == 1)} or {why}"
        yield (
            f"The {main.label} covers {len(scored)} of {len(names)} clients. "
            f"It leaves out {_clients(untested)}, which {why}."
        )
    sizes = [size for at in scored for size in (known[at] if known else [1] * tested[at])]
    are_named = folder.names_subjects()
    if sizes and "accuracy" in record:
        unless = "" if known else ", and wider if some are of one subject"
        luck = describe_luck(record["accuracy"], sizes, noun, are_named)
        yield f"The score rests on {luck}{unless}."
    elif sizes:
        yield f"The score rests on {describe_size(sizes, noun, are_named)}."


def _describe_outputs(folder: RunFolder, record: RoundRecord, noun: str) -> Iterator[str]:
    """Give each target's error, and name the labels that have no AUROC."""
    if (errors := record.get("target_rmse")) and None not in errors:
        each = zip(folder.read_holdings()[0], map(METRICS["rmse"].show, errors), strict=True)
        yield f"The RMSE is the mean of: {some_of([' '.join(pair) for pair in each])}."
    if None in (scores := record.get("label_auroc", ())) and record["loss"] is not None:
        labels = zip(folder.read_holdings()[0], scores, strict=True)
        left_out = some_of([name for name, score in labels if score is None])
        yield f"Left out of the AUROC, since all test {noun} have the same value: {left_out}."


def _describe_baseline(summary: dict[str, Any], record: RoundRecord) -> Iterator[str]:
    """Give the baseline's main score, and the further metrics with the baseline's beside them."""
    task, further = TASKS[summary["task"]], {}
    for name in task.beside:
        if record.get(name) is not None:
            metric, trivial = _as_measured(METRICS[name], record), summary.get(f"baseline_{name}")
            beside = "" if trivial is None else f" (baseline {metric.show(trivial)})"
            further[metric] = metric.describe(record[name]) + beside
    further.pop(main := _as_measured(task.main, record), None)
    if (success := record.get("attack_success")) is not None:
        further[METRICS["attack_success"]] = METRICS["attack_success"].describe(success)
    if (score := record.get(f"newcomer_{task.main.name}")) is not None:
        yield f"The newcomers, who are in no other score, have {main.describe(score)}."
    if further:
        yield f"Further scores: {', '.join(further.values())}."
    if (trivial := summary.get(f"baseline_{task.main.name}")) is not None:
        score = main.show(trivial) if main.unit == "%" else main.describe(trivial)
        yield f"{task.baseline.capitalize()} would score {score}."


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
            f"{counted(counts['on_common_clients'], 'round')} had other clients than the best "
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
    main, noun = METRICS[summary["metric"]], noun_of(folder.read_settings().dataset)
    if record[main.name] is not None:
        description.show(list(_describe_test_data(folder, record, main, noun)))
    description.show(list(_describe_outputs(folder, record, noun)))
    description.show(list(_describe_absences(summary)))
    if "test_copies" in record:
        print(_describe_copies(record, main, noun))
    for line in _describe_baseline(summary, record):
        print(line)
    if withheld := record.get("withheld_classes"):
        names = folder.read_holdings()[0]
        print(f"Withheld, and so never predicted: {', '.join(names[int(n)] for n in withheld)}.")
    if (blocks := record.get("product_blocks", 1)) > 1:
        print(f"With so few examples, products of features were summed only in {blocks} blocks.")
    if "privacy" in summary:
        unit = PRIVATE_UNITS[folder.read_settings().privacy.unit]
        print(
            f"In what is shared, ε covers {unit}. It does not cover the scores, the clients' "
            "sizes or their personal models."
        )
    print(f"{summary['strategy']}: {describe_accuracy(folder)}")
    print(f"Results are in {folder.path}", flush=True)
