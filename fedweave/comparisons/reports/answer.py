"""Answers a comparison in plain words: which strategy to take, and what it is worth."""

from dataclasses import replace
from statistics import fmean

from fedweave.comparisons.reports.costs import speedup, spent
from fedweave.comparisons.reports.metrics import SIMULATED, capitalized
from fedweave.comparisons.reports.names import listed
from fedweave.comparisons.reports.options import ATTACK
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.rows import Row
from fedweave.comparisons.reports.sites import GAINS, LOSES, UNCLEAR, sites_of

MOST_NAMES = 8
OF_SITES = {
    GAINS: "Federating helps",
    LOSES: "It hurts",
    UNCLEAR: "The difference is within noise at",
}


def answers(scenarios: list[Scenario]) -> str:
    """Answer for one scenario in full, or for several in a line each."""
    if len(scenarios) == 1:
        return answer(scenarios[0])
    parts = _ranking, _choice, _if_trivial, _attack, _worth, _race
    texts = ((each, " ".join(filter(None, (part(each) for part in parts)))) for each in scenarios)
    return "\n".join(f"{each.name}: {text}" for each, text in texts if text)


def answer(scenario: Scenario) -> str:
    """Answer each question in a line."""
    parts = _ranking, _choice, _trivial, _attack, _lead, _worth, _advice, _sites, _race
    return "\n".join(filter(None, (part(scenario) for part in parts)))


def _ranking(scenario: Scenario) -> str:
    """Name the best by a number that has no twin on validation data, and so picks nothing."""
    metric = scenario.metric
    if metric is scenario.judge or not scenario.leaders:
        return ""
    best, most = scenario.leaders[0], "highest" if metric.sign > 0 else "lowest"
    return f"{best.name} has the {most} {metric.words}: {metric.value(best.mean(metric.key))}."


def _choice(scenario: Scenario) -> str:
    metric, picked = scenario.judge, scenario.picked
    if not (row := _subject(scenario)):
        return ""
    score = f"{'test ' * metric.is_tested}{metric.words} is {metric.value(row.mean(metric.key))}."
    if len(scenario.scored_rows) == 1:
        return f"{row.name}'s {score}"
    if picked is None:
        return f"No strategy is picked, since none has {metric.words} on validation data."
    name = "training alone (local)" if picked is scenario.alone else picked.name
    sentences = f"Validation picks {name}. Its {score}", _choice_in_each_fold(scenario, picked)
    return " ".join(filter(None, sentences))


def _subject(scenario: Scenario) -> Row | None:
    rows = (row for row in scenario.rows if row.by_seed(scenario.judge.key))
    return scenario.picked or next(rows, None)


def _trivial(scenario: Scenario) -> str:
    if not (guess := scenario.trivial(scenario.judge)):
        return ""
    how, score = capitalized(scenario.task.baseline), scenario.judge.value(guess.mean)
    return _if_trivial(scenario) or f"{how} scores {score}."


def _if_trivial(scenario: Scenario) -> str:
    metric, guess = scenario.judge, scenario.trivial(scenario.judge)
    row = scenario.picked if len(scenario.scored_rows) > 1 else _subject(scenario)
    if not (row and guess) or metric.sign * (row.mean(metric.key) - guess.mean) > 0:
        return ""
    return (
        f"That is no better than {scenario.task.baseline}, which scores {metric.value(guess.mean)}."
    )


def _attack(scenario: Scenario) -> str:
    """Tell of a backdoor in the pick, which its score hides."""
    row = _subject(scenario)
    if not (row and row.by_seed(ATTACK)) or row.first.settings.faults.kind == "control":
        return ""
    share = scenario.named(ATTACK).value(row.mean(ATTACK))
    return f"Under {row.name}, the attack succeeds on {share} of the triggered {scenario.noun}."


def _lead(scenario: Scenario) -> str:
    """Say which rows the best one's lead is noise over, as the bold of the table does."""
    if len(scenario.leaders) < 2:
        return ""
    best, *close = scenario.leaders
    words = "test " * scenario.metric.is_tested + scenario.metric.words
    gaps = [scenario.difference(row, best, scenario.metric) for row in close]
    names = listed(row.name for row in close)
    others = names if len(close) <= MOST_NAMES else f"{len(close)} others"
    if len({scenario.metric.value(row.mean(scenario.metric.key)) for row in scenario.leaders}) == 1:
        return f"In {words}, {best.name} ties with {others}."
    if all(gap is None or gap.margin is None for gap in gaps):
        return f"In {words}, one seed cannot tell {best.name}'s lead from noise."
    return f"In {words}, {best.name}'s lead over {others} is within noise."


def _choice_in_each_fold(scenario: Scenario, picked: Row) -> str:
    """Score the picking itself, since one fold validates with what another tests on."""
    picks = [row for fold in scenario.folds if (row := scenario.of_fold(fold).picked)]
    if len(picks) < len(scenario.folds) or all(row.strategy == picked.strategy for row in picks):
        return ""
    scores = [row.mean(scenario.judge.key) for row in picks]
    tested = [sum(map(sum, row.first.scored_subject_sizes)) for row in picks]
    return (
        f"The folds pick differently. Each with its own pick, in which its test {scenario.noun} "
        f"had no say, they score {scenario.judge.value(fmean(scores, tested))}."
    )


def _worth(scenario: Scenario) -> str:
    if not (row := scenario.federated):
        return ""
    pooled = next((each for each in scenario.scored_rows if not each.is_federated), None)
    others = {"training alone": scenario.alone, "pooling all data (centralized)": pooled}
    gaps = (_against(scenario, row, other, what) for what, other in others.items() if other)
    subjects = row.name, "It"
    sentences = [f"{who} is {gap}" for who, gap in zip(subjects, filter(None, gaps), strict=False)]
    if scenario.picked is scenario.alone is not None and len(scenario.contenders) > 2:
        sentences.insert(0, f"Of the federated strategies, validation picks {row.name}.")
    return " ".join(sentences)


def _against(scenario: Scenario, row: Row, other: Row, what: str) -> str:
    metric = scenario.judge
    if (lead := scenario.difference(row, other, metric)) is None:
        return ""
    size = metric.gap(replace(lead, mean=abs(lead.mean)), "", " points" * metric.is_share)
    side = "better" if metric.sign * lead.mean >= 0 else "worse"
    if lead.margin is None:
        noise = "and one seed cannot tell that from noise"
    else:
        noise = f"which is {'more than' if lead.excludes_zero else 'within'} noise"
    return f"{size} {side} than {what}, {noise}."


def _advice(scenario: Scenario) -> str:
    if len(scenario.scored_rows) < 2 or scenario.alone or scenario.varies_communication:
        return ""
    return "Add local to the strategies to see what federating gains."


def _sites(scenario: Scenario) -> str:
    sites = sites_of(scenario)
    sentences: list[str] = []
    for outcome, opening in OF_SITES.items():
        if names := [site.name for site in sites if site.outcome == outcome]:
            opening = "Federating hurts" if outcome == LOSES and not sentences else opening
            which = f": {listed(names)}" if len(names) <= MOST_NAMES else ""
            sentences.append(f"{opening} {len(names)} of the {len(sites)} sites{which}.")
    if guessing := sum(site.outcome == GAINS and site.guesses_alone for site in sites):
        sentences.append(
            f"Alone, {guessing} of the sites that gain did no better than naming their commonest "
            "class."
        )
    return " ".join(sentences)


def _race(scenario: Scenario) -> str:
    """Answer `target=baseline`."""
    target, baseline = scenario.target, scenario.baseline
    if not (target and target.source == "baseline" and baseline):
        return ""
    time = "simulated" if scenario.clock == SIMULATED else "real"

    def outcome(row: Row) -> str:
        if ratio := speedup(scenario, row):
            return f"{row.name} reaches it {ratio} times as soon, in {time} time."
        if (rounds := spent(scenario, row, "round")) and not rounds.is_exact:
            return f"{row.name} reaches it in {rounds.reached} of {rounds.seeds} seeds."
        return ""

    outcomes = " ".join(filter(None, map(outcome, scenario.rows)))
    return outcomes and f"The target is the {target.metric.words} of {baseline.name}. {outcomes}"
