"""Lists the lines of `results.csv` and `table.csv`, with every number that the runs logged."""

from typing import Any

from fedweave.comparisons.reports.costs import TO_TARGET, cost_record
from fedweave.comparisons.reports.entries import OF_WHOLE_RUN, TOTALS, Entry
from fedweave.comparisons.reports.metrics import OVER_CLIENTS, scores_of
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.rows import Row
from fedweave.comparisons.reports.statistics import deviation

MIXING = ("peer_weight", "in_group_share", "similarity_correlation")


def result_records(scenarios: list[Scenario]) -> list[dict[str, Any]]:
    """List a line for each run. Candidates that were not chosen have none.

    As in a run's summary, a number is the last round's, and a `selected_` one the selected's.
    """
    has_folds = any(scenario.folds for scenario in scenarios)
    mains = dict.fromkeys(scenario.main.key for scenario in scenarios)
    of_main = (f"{prefix}_{main}" for main in mains for prefix in ("validation", "baseline"))
    usual = [*_scores(scenarios), *of_main, *MIXING, *OVER_CLIENTS, "selected_round"]
    entries = [entry for scenario in scenarios for entry in scenario.entries]
    keys = list(dict.fromkeys([*usual, *(key for entry in entries for key in entry.numbers)]))
    keys = [key for key in keys if key not in (*OF_WHOLE_RUN, "round")]
    twins = [key for key in keys if _has_twin(key)]

    def record(entry: Entry, scenario: Scenario) -> dict[str, Any]:
        last, best = entry.at("last").metrics, entry.at("best")
        selected = best.metrics if best.has_result and best.is_at_selected_round else {}
        target, reached = scenario.target, scenario.at_target(entry)
        head = {
            "strategy": entry.strategy,
            "seed": entry.seed,
            **{main: last.get(main) for main in mains},
            "scored": last.get("scored"),
            "status": entry.summary["status"],
            **({"fold": entry.fold} if has_folds else {}),
            **entry.axes,
            "tuned": entry.candidate,
        }
        numbers = {key: last.get(key) for key in keys}
        for key in twins:
            numbers[f"selected_{key}"] = selected.get(key, last.get(f"selected_{key}"))
        tail = {
            "beat_local": scenario.better_than_alone(entry),
            "target": target and target.levels.get(entry.seed),
            "target_metric": target and target.key,
            **{name: reached.get(key) for key, name in TO_TARGET.items()},
            **{key: last.get(key) for key in OF_WHOLE_RUN},
            "error": entry.summary.get("error"),
            "folder": entry.path,
        }
        return head | numbers | tail | head

    return [record(entry, scenario) for scenario in scenarios for entry in scenario.entries]


def overview_records(scenarios: list[Scenario]) -> list[dict[str, Any]]:
    """List a line for each row of each scenario, with the scores and all that was asked for."""
    display, mains = scenarios[0].display, dict.fromkeys(each.main.key for each in scenarios)
    keys = [*_scores(scenarios), "worst_tenth", scenarios[0].metric.key]
    keys += display.columns or [key for key in display.shown for s in scenarios if key in s.numbers]
    keys += [f"best_test_{main}" for main in mains if display.best_test_round]

    def spreads(row: Row, key: str) -> dict[str, float | None]:
        found = row.estimate(key)
        return {
            key: found.mean if found else None,
            f"{key}_std": deviation(list(row.by_seed(key).values())),
            f"{key}_margin": found.margin if found else None,
        }

    def record(row: Row, scenario: Scenario) -> dict[str, Any]:
        contrast = scenario.contrasts(scenario.metric).get(row.strategy)
        guesses = (f"baseline_{main}" for main in mains)
        head = {
            "strategy": row.entries[0].strategy,
            "name": row.name,
            **row.entries[0].axes,
            "seeds": len(row.runs),
            "scored": row.scored,
            "federated": row.is_federated,
            "tuned": "; ".join(dict.fromkeys(row.chosen)),
            "round": display.round,
        }
        rest = {
            **{name: value for key in keys for name, value in spreads(row, key).items()},
            **{key: spreads(row, key)[key] for key in guesses},
            "metric": scenario.metric.key,
            "rank": scenario.ranks.get(row.strategy),
            "picked": row is scenario.picked,
            "baseline": scenario.baseline and scenario.baseline.strategy,
            "difference": contrast and contrast.difference.mean,
            "difference_margin": contrast and contrast.difference.margin,
            "p": contrast and contrast.difference.p,
            "p_holm": contrast and contrast.p_holm,
            "epsilon": row.epsilon,
            **cost_record(scenario, row),
        }
        return head | rest | head

    return [record(row, scenario) for scenario in scenarios for row in scenario.rows]


def _scores(scenarios: list[Scenario]) -> list[str]:
    return list(dict.fromkeys(key for each in scenarios for key in scores_of(each.task)))


def _has_twin(key: str) -> bool:
    """Tell whether a number differs from round to round, and so has a `selected_` twin."""
    of_run = ("rounds", "planned_rounds", "requested_updates", "lost_updates", *MIXING, *TOTALS)
    return not (key in of_run or key.startswith(("selected_", "baseline_")))
