"""Words how a table's runs depart from their data set, and from a plain federation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedweave.comparisons.reports.names import listed, setting_name
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.rows import Row
from fedweave.core.settings.inputs import OWN_SOURCES
from fedweave.core.settings.protection import FaultSettings
from fedweave.core.settings.run import Settings
from fedweave.datasets.inputs import noun_of

Departure = tuple[str, str]
"""The key that causes it, and its words."""

ATTACKS = {
    "sign_flip": "flip the sign of their updates",
    "noise": "send noise",
    "nans": "send NaNs",
    "label_flip": "flip their labels",
    "backdoor": "plant a backdoor",
}
TRANSFERS = {"float16": "Models travel as float16", "compressed": "Models travel compressed"}
SHIFTS = {"turn_invert": "turned or inverted", "turn": "turned", "colour": "in other colours"}


def departures(scenarios: Sequence[Scenario]) -> list[str]:
    """Write a sentence for each, but for those that the headings or the rows' names tell."""
    rows = [(scenario, row) for scenario in scenarios for row in scenario.scored_rows]
    axes = {axis for _, row in rows for axis in row.entries[0].axes}
    having: dict[str, list[tuple[Scenario, Row]]] = defaultdict(list)
    has_lengths = len({row.first.settings.rounds for _, row in rows}) > 1
    for scenario, row in rows:
        settings = row.first.settings
        own = [*_of_data(settings), *_of_clients(settings)]
        own += [("rounds", f"The run has {settings.rounds} rounds")] * has_lengths
        if any(row.first.by_client[at] is None for at in row.first.summary.get("attackers", ())):
            own.append(("", "Only honest clients are scored"))
        for key, words in own:
            if axes.isdisjoint([key, key.removesuffix(".name")]):
                having[words].append((scenario, row))

    def where(these: list[tuple[Scenario, Row]]) -> str:
        if len(these) == len(rows):
            return ""
        names = dict.fromkeys(row.name for _, row in these)
        settings = dict.fromkeys(scenario.name for scenario, _ in these)
        if len(these) == sum(row.name in names for _, row in rows):
            return f" under {listed(names)}"
        if len(these) == sum(scenario.name in settings for scenario, _ in rows):
            return f" in the setting{'s' * (len(settings) > 1)} {listed(settings)}"
        return " under " + listed(f"{row.name} ({each.name})" for each, row in these)

    return [f"{words}{where(these)}." for words, these in having.items()]


def _of_data(settings: Settings) -> Iterator[Departure]:
    data, scheme, noun = settings.dataset, settings.partition, noun_of(settings.dataset)
    if data.is_on_devices:
        return
    for key, split in (("train_limit", "training"), ("test_limit", "test")):
        if limit := getattr(data, key):
            yield f"dataset.{key}", f"The {split} set is cut to {limit:,} {noun}"
    if size := data.height_and_width:
        yield "dataset.size", f"Images are resized to {size[0]}×{size[1]}"
    if data.max_size:
        yield "dataset.max_size", f"Images are shrunk to at most {data.max_size} pixels a side"
    if data.channels:
        yield "dataset.channels", f"Images are read in {'grey' if data.channels == 1 else 'colour'}"
    if data.ignore and data.name in OWN_SOURCES:
        yield "dataset.ignore", f"These are left out: {', '.join(data.ignore)}"
    if data.skip_corrupt:
        yield "dataset.skip_corrupt", f"Unreadable {noun} are skipped"
    if scheme.merge and not settings.folds:
        share = _percent(scheme.test_share)
        yield (
            "partition.merge",
            f"All {noun} are pooled, and each client tests on {share} of its own",
        )
    if scheme.shift == "graded":
        yield "partition.shift", "Each client sees its images turned by another angle"
    elif (groups := len(scheme.group_sizes)) > 1:
        yield "partition.groups", f"The clients form {groups} groups"
        yield "partition.shift", f"The groups see their images {SHIFTS[scheme.shift]}"
    if scheme.newcomers:
        yield "partition.newcomers", f"Newcomers are {_percent(scheme.newcomers)} of the clients"
    if settings.train.augment:
        yield "train.augment", f"Training {noun} are augmented"


def _of_clients(settings: Settings) -> Iterator[Departure]:
    if start := settings.init or settings.model.pretrained:
        key = "init" if settings.init else "model.pretrained"
        yield key, f"Training starts from the weights of {Path(start).name}"
    if (share := settings.participation) != 1:
        shares = " to ".join(map(_percent, share if isinstance(share, tuple) else [share]))
        yield "participation", f"A round draws {shares} of the clients"
    if settings.selector.name:
        yield "selector.name", f"Clients are chosen by {settings.selector.name}"
    if models := settings.client_models:
        names = ", ".join(setting_name("model", model.name) for model in models)
        yield "client_models", f"The clients' networks are in turn {names}"
    for unit in ("epochs", "steps"):
        if work := getattr(settings.train, f"client_{unit}"):
            counts = ", ".join(map(str, work))
            yield f"train.client_{unit}", f"The clients' local {unit} are in turn {counts}"
    if settings.fleet:
        yield "fleet", f"The simulated fleet is {Path(settings.fleet).name}"
    if settings.deadline:
        yield "deadline", f"Clients have a deadline of {settings.deadline:g} s"
    if settings.transfer != "float32":
        yield "transfer", TRANSFERS.get(settings.transfer, f"The codec is {settings.transfer}")
    if (privacy := settings.privacy).is_on:
        level = f"ε = {privacy.epsilon or 0:g}, δ = {privacy.delta:g}"
        if not privacy.epsilon:
            level = f"the multiplier σ = {privacy.noise_multiplier:g}"
        yield "privacy.unit", f"Noise hides each {privacy.unit}"
        yield privacy.key, f"The noise has {level}"
    yield from _of_faults(settings.faults)


def _of_faults(faults: FaultSettings) -> Iterator[Departure]:
    if faults.dropout:
        yield "faults.dropout", f"A reply is lost with a chance of {_percent(faults.dropout)}"
    if faults.corrupt and faults.kind == "control":
        yield "faults.kind", "No client attacks"
    elif faults.corrupt:
        yield "faults.corrupt", f"Attackers are {_percent(faults.corrupt)} of the clients"
        yield "faults.kind", f"The attackers {ATTACKS.get(faults.kind, f'run {faults.kind}')}"
        usual = FaultSettings.model_validate({"kind": faults.kind}).model_dump()
        for key, value in faults.model_dump(exclude={"dropout", "corrupt"}).items():
            if value != usual[key]:
                yield f"faults.{key}", f"The attack has {key} = {value}"


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
