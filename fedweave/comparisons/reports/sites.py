"""Works out what federating does for each site, where the sites are the same in every run."""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from fedweave.comparisons.reports.findings import NOTHING, Table
from fedweave.comparisons.reports.luck import interval_of, variance_of
from fedweave.comparisons.reports.metrics import Metric
from fedweave.comparisons.reports.results import Scenario
from fedweave.comparisons.reports.statistics import Estimate, difference_with_luck
from fedweave.core.intervals import effective_size

FEW_TEST_EXAMPLES = 50
MOST_SITES = 100  # in a table or a plot; sites.csv has all
GAINS, LOSES, UNCLEAR, UNTESTED = "gains", "loses", "within noise", "not tested"


class Score(NamedTuple):
    mean: float  # over the seeds
    low: float
    high: float

    def show(self, metric: Metric) -> str:
        if metric.is_share:
            return f"{100 * self.mean:.1f} ({100 * self.low:.0f} to {100 * self.high:.0f})"
        return "{} ({} to {})".format(*map(metric.value, self))


@dataclass(frozen=True)
class Site:
    name: str
    train_images: int
    test_images: int
    test_subjects: int
    alone: Score | None
    federated: Score | None
    gain: Estimate | None  # positive if federating is better
    commonest: float | None  # the share of its commonest class, if there are classes and it tells

    @property
    def outcome(self) -> str:
        if self.gain is None:
            return UNTESTED
        return (GAINS if self.gain.mean > 0 else LOSES) if self.gain.excludes_zero else UNCLEAR

    @property
    def guesses_alone(self) -> bool:
        return bool(self.alone and self.commonest and self.alone.mean <= self.commonest)

    @property
    def is_small(self) -> bool:
        return self.test_subjects < FEW_TEST_EXAMPLES


def sites_of(scenario: Scenario) -> list[Site]:
    """List each site's results under the scenario's federated strategy, if there are both."""
    if not ((federated := scenario.federated) and scenario.site_names):
        return []
    held, main = federated.first.folder.read_holdings()[1], scenario.main

    def site(client: int, name: str) -> Site:
        counts = [run.client_images for run in federated.runs.values()]
        train, test = (
            round(fmean(each[part][client] for each in counts)) for part in ("train", "test")
        )
        ours, theirs = (row.of_client(client) if row else {} for row in (federated, scenario.alone))
        sizes = federated.first.subject_sizes[client]
        independent = effective_size(sizes)
        luck = variance_of(main.key, independent, partial(federated.first.label_shares, client))

        def score(by_seed: dict[int, float]) -> Score | None:
            if not (by_seed and luck):
                return None
            mean = fmean(by_seed.values())
            return Score(mean, *interval_of(main.key, mean, independent, luck))

        better, worse = (ours, theirs) if main.sign > 0 else (theirs, ours)
        gain = difference_with_luck(better, worse, luck) if luck else None
        commonest = max(held[client]) / max(1, sum(held[client])) if scenario.has_classes else None
        return Site(name, train, test, len(sizes), score(theirs), score(ours), gain, commonest)

    return [site(client, name) for client, name in enumerate(scenario.site_names)]


def gain_table(scenario: Scenario) -> Table:
    metric, noun = scenario.main, scenario.noun

    def line(site: Site) -> list[str]:
        alone, federated = (s.show(metric) if s else NOTHING for s in (site.alone, site.federated))
        gain = [site.outcome, metric.gap(site.gain), alone]
        tested = f"{site.test_images}{' (few)' if site.is_small else ''}"
        own = [federated, str(site.train_images), tested]
        return [site.name, *(gain if scenario.alone else ()), *own]

    if not (scenario.federated and (sites := sites_of(scenario))):
        return Table([], [])
    header = ["Site", *(("Outcome", "Gain", "Alone") if scenario.alone else ())]
    header += ["Federated", f"Training {noun}", f"Test {noun}"]
    title = f"{metric.title} of each site under {scenario.federated.name}"
    return Table(header, list(map(line, sites[:MOST_SITES])), 2 if scenario.alone else 1, title)


def site_notes(scenario: Scenario) -> list[str]:
    if not (sites := sites_of(scenario)):
        return []
    noun, words = scenario.noun, scenario.main.words
    notes = [
        f"Every seed has the same test {noun}. So the 95% intervals of a site's {words}, and of "
        f"every difference in {words}, also cover the luck of those {noun}."
    ]
    has_subjects = any(site.test_subjects < site.test_images for site in sites)
    if has_subjects:
        notes.append(f"The {noun} of one subject count as one in them.")
    if any(site.is_small for site in sites):
        few = f"{FEW_TEST_EXAMPLES} test {'subjects' if has_subjects else noun}"
        notes.append(f"(few) marks under {few}, which show only a large gain.")
        scheme = scenario.scored_rows[0].first.scheme
        if scheme and scheme.name == "natural" and not (scheme.merge or scenario.folds):
            notes.append(f"With folds=5, a comparison tests on all of a site's {noun}.")
    if len(sites) > MOST_SITES:
        notes.append(f"The first {MOST_SITES} of {len(sites)} sites are shown. sites.csv has all.")
    return notes


def site_records(scenarios: list[Scenario]) -> list[dict[str, Any]]:
    def bounds(name: str, score: Score | None) -> dict[str, float | None]:
        keys = (name, f"{name}_low", f"{name}_high")
        return dict(zip(keys, score or [None] * 3, strict=True))

    return [
        {
            "site": site.name,
            **scenario.axes,
            "strategy": scenario.federated and scenario.federated.strategy,
            "train_images": site.train_images,
            "test_images": site.test_images,
            "test_subjects": site.test_subjects,
            "few_test_images": site.is_small,
            "metric": scenario.main.key,
            **bounds("alone", site.alone),
            **bounds("federated", site.federated),
            "gain": site.gain and site.gain.mean,
            "gain_margin": site.gain and site.gain.margin,
            "outcome": site.outcome if scenario.alone else None,
        }
        for scenario in scenarios
        for site in sites_of(scenario)
    ]
