"""Answers a comparison in plain words: which strategy to take, and what it is worth."""

from dataclasses import replace
from statistics import fmean

from fedweave.comparisons.reports.costs import speedup, spent
from fedweave.comparisons.reports.entries import SIMULATED
from fedweave.comparisons.reports.metrics import BASELINE
from fedweave.comparisons.reports.results import Row, Scenario
from fedweave.comparisons.reports.sites import GAINS, LOSES, UNCLEAR, sites_of
from fedweave.comparisons.reports.statistics import Estimate

MOST_NAMES = 8
OF_SITES = {
    GAINS: "Federating helps",
    LOSES: "It hurts",
    UNCLEAR: "The difference is within noise at",
}


def answer(scenario: Scenario) -> str:
    """Answer each question in a line, or say nothing if there is nothing to compare."""
    if len(scenario.scored_rows) < 2:
        return ""
    return "\n".join(filter(None, (each(scenario) for each in (_choice, _worth, _sites, _race))))


def _race(scenario: Scenario) -> str:
    """Answer `target=baseline`."""
    if not (scenario.target and scenario.target.is_baselines and scenario.baseline):
        return ""
    time = "simulated" if scenario.clock == SIMULATED else "real"

    def outcome(row: Row) -> str:
        if ratio := speedup(scenario, row):
            return f"{row.strategy} reaches it {ratio} times as soon, in {time} time."
        if (rounds := spent(scenario, row, "round")) and not rounds.is_exact:
            return f"{row.strategy} reaches it in {rounds.reached} of {rounds.seeds} seeds."
        return ""

    outcomes = " ".join(filter(None, map(outcome, scenario.rows)))
    return outcomes and f"The target is the accuracy of {scenario.baseline.strategy}. {outcomes}"


def _choice(scenario: Scenario) -> str:
    metric, picked = scenario.metric, scenario.picked
    if picked is None:
        return f"No strategy is picked, since none has {metric.words} on validation data."
    name = "training alone (local)" if picked is scenario.alone else picked.strategy
    mean = fmean(picked.by_seed(metric.key).values())
    sentences = [f"Validation picks {name}. Its test {metric.words} is {_shown(scenario, mean)}."]
    if metric.is_hit_rate and (guess := picked.estimate(BASELINE)) and mean <= guess.mean:
        sentences.append("That is no better than naming each client's commonest class.")
    return " ".join(filter(None, [*sentences, _choice_in_each_fold(scenario, picked)]))


def _choice_in_each_fold(scenario: Scenario, picked: Row) -> str:
    """Score the picking itself, since one fold validates with what another tests on."""
    picks = [row for fold in scenario.folds if (row := scenario.of_fold(fold).picked)]
    if len(picks) < len(scenario.folds) or all(row.strategy == picked.strategy for row in picks):
        return ""
    scores = [fmean(row.by_seed(scenario.metric.key).values()) for row in picks]
    images = [sum(map(sum, row.first.scored_subject_sizes)) for row in picks]
    return (
        "The folds pick differently. Each with its own pick, in which its test images had no say, "
        f"they score {_shown(scenario, fmean(scores, images))}."
    )


def _shown(scenario: Scenario, value: float) -> str:
    return scenario.metric.show(Estimate(value, None)) + "%" * scenario.metric.is_share


def _worth(scenario: Scenario) -> str:
    if not (row := scenario.federated):
        return ""
    pooled = next((each for each in scenario.scored_rows if not each.is_federated), None)
    others = {"training alone": scenario.alone, "pooling all images (centralized)": pooled}
    gaps = (_against(scenario, row, other, what) for what, other in others.items() if other)
    subjects = row.strategy, "It"
    sentences = [f"{who} is {gap}" for who, gap in zip(subjects, filter(None, gaps), strict=False)]
    if scenario.picked is scenario.alone is not None and len(scenario.contenders) > 2:
        sentences.insert(0, f"Of the federated strategies, it picks {row.strategy}.")
    if not (scenario.alone or scenario.varies_communication):
        sentences.append("Add local to the strategies to see what federating gains.")
    return " ".join(sentences)


def _against(scenario: Scenario, row: Row, other: Row, what: str) -> str:
    metric = scenario.metric
    if (lead := scenario.difference(row, other, metric)) is None:
        return ""
    size = metric.show(replace(lead, mean=abs(lead.mean))) + " points" * metric.is_share
    side = "better" if metric.sign * lead.mean >= 0 else "worse"
    if lead.margin is None:
        noise = "and one seed cannot tell that from noise"
    else:
        noise = f"which is {'more than' if lead.excludes_zero else 'within'} noise"
    return f"{size} {side} than {what}, {noise}."


def _sites(scenario: Scenario) -> str:
    sites = sites_of(scenario)
    sentences: list[str] = []
    for outcome, opening in OF_SITES.items():
        if names := [site.name for site in sites if site.outcome == outcome]:
            opening = "Federating hurts" if outcome == LOSES and not sentences else opening
            listed = f": {', '.join(names)}" if len(names) <= MOST_NAMES else ""
            sentences.append(f"{opening} {len(names)} of the {len(sites)} sites{listed}.")
    if guessing := sum(site.outcome == GAINS and site.guesses_alone for site in sites):
        sentences.append(
            f"Alone, {guessing} of the sites that gain did no better than naming their commonest "
            "class."
        )
    return " ".join(sentences)
