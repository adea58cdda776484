"""Chooses the noise of each exchange of a private run, and adds up what the run has spent.

Whatever is released counts, so an exchange that is repeated counts again. Under a budget, the rest
of the run then gets more noise. A client that cannot pay even with that is no longer asked.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from fedweave.core.settings.run import Settings
from fedweave.datasets.encoding.stored import read_encoding
from fedweave.errors import RunError
from fedweave.federation.accounting import Spending, epsilon_of, least_noise
from fedweave.federation.privacy import UNPAID
from fedweave.federation.state import Cohort, RunState
from fedweave.models.earlier_run import init_folder
from fedweave.server_app.ledger import Ledger, Times
from fedweave.store.run_folder import RunFolder
from fedweave.training.dp_sgd import release_of
from fedweave.training.mechanisms import Release

OUTSIDE = ("scores", "sizes", "personal models")  # what no ε covers
MOST_NOISE_RISE = 2.0  # over that of an unbroken run; more would undo what the model has learnt
SPENT = 0.99  # the share of its budget with which a run has nothing left worth a round
ENCODING_SHARE = 0.15  # of the run's μ², for the first question on scales
ONCE = np.ones(1, np.int64)

Cost = tuple[Release, Times]

log = logging.getLogger(__name__)


class PrivacyAccountant:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._privacy = settings, settings.privacy
        self._folder = RunFolder(settings.out)
        self._ledger = Ledger.read(self._folder.privacy)
        self._cohorts: dict[int, list[int]] = {}  # by round, since drawing them all takes long
        self._members = 0  # when they were drawn
        self._noise = math.nan  # the latest that was worked out
        self._inherited: list[Cost] = []
        if settings.init:
            earlier = Ledger.read(init_folder(settings).privacy).spent
            self._inherited = [(each, times.max(keepdims=True)) for each, times in earlier.items()]
        if not self._folder.privacy.exists():
            self._ledger.spent = dict(self._inherited)

    @classmethod
    def of(cls, settings: Settings) -> Self | None:
        """Open the accountant of a run, or return None unless the run is private."""
        return cls(settings) if settings.privacy.is_on else None

    @property
    def releases(self) -> int:
        return self._ledger.exchanges

    @property
    def epsilon(self) -> float:
        """The ε of the client that has spent the most, with that of the run that `init` names."""
        return epsilon_of(self._ledger.spent.items(), self._privacy.delta)

    @property
    def is_spent(self) -> bool:
        return self.epsilon >= SPENT * (self._privacy.epsilon or math.inf)

    def is_behind(self) -> bool:
        """Tell whether the run has made more noised releases than the ledger knows of."""
        is_own = not (self._settings.init or self._settings.model.pretrained)
        encoding = read_encoding(self._folder)
        if is_own and encoding and encoding.has_scales and not self._ledger.encoding:
            return True
        return self.releases < sum(map(self._is_noised, self._folder.read_metrics()))

    def summary(self) -> dict[str, Any]:
        privacy = self._privacy
        unpaid = [record["round"] for record in self._folder.read_metrics() if UNPAID in record]
        return {
            "epsilon": self.epsilon,
            "delta": privacy.delta,
            "unit": privacy.unit,
            "releases": self.releases,
            "outside_epsilon": list(OUTSIDE),
            **({"unpaid_rounds": unpaid} if unpaid else {}),
        }

    def encoding_noise(self) -> float:
        """Return the noise at which a question on scales costs its share of the whole run."""
        privacy, settings = self._privacy, self._settings
        if not (budget := privacy.epsilon):
            assert privacy.noise_multiplier
            rate, times = float(np.max(settings.participation)), ONCE * settings.rounds
            rounds = self._rounds(privacy.noise_multiplier, rate, times)
            budget = epsilon_of([*self._inherited, *rounds], privacy.delta)
        noise = least_noise(lambda n: [*self._inherited, (Release(n), ONCE)], budget, privacy.delta)
        return noise / math.sqrt(ENCODING_SHARE)

    def spend_on_encoding(self, noise: float) -> None:
        """Record a question that all clients answer, before it is asked."""
        if not self._fits((Release(noise), ONCE)):
            raise RunError(
                f"privacy.epsilon={self._privacy.epsilon:g} is spent on scales, since a question "
                "that is asked again counts again. Start a new run in which fewer clients fail."
            )
        self._ledger.add(Release(noise), ONCE)
        self._ledger.encoding.append(noise)
        self._ledger.write(self._folder.privacy)

    def payers(self, run: RunState, cohort: Cohort, clients: list[int]) -> list[int] | None:
        """Return those of these clients that the budget has room for, or None if it is spent."""
        if self._fits(*self._costs(run, cohort, clients)):
            return clients
        at_most, payers = partial(self._exchange, run, cohort, self._most_noise(run)), []
        if self._privacy.per_record:
            payers = [each for each in clients if self._fits(*at_most(self._times([each])))]
        if len(payers) >= run.strategy.least_cohort:  # fewer could not form a masked sum
            return payers
        if cohort.server_round == 1:
            raise self._stop_in(cohort)
        return None

    def warn_of_unpaid(self, cohort: Cohort, clients: int) -> None:
        log.warning("%s %d clients are not asked to train.", self._spent_in(cohort), clients)

    def spend(self, run: RunState, cohort: Cohort, clients: Sequence[int]) -> float:
        """Record an exchange with these of the cohort's clients, and return its noise multiplier.

        Call this before the release exists, so that no kill hides one.
        """
        if not self._fits(*(costs := self._costs(run, cohort, clients))):
            raise self._stop_in(cohort)
        for release, times in costs:
            self._ledger.add(release, times)
        self._ledger.exchanges += 1
        self._ledger.is_draw_biased = False
        self._ledger.write(self._folder.privacy)
        return release.noise

    def note_failed_draw(self) -> None:
        """Claim nothing from the next draw, which is only made because this one has failed."""
        self._ledger.is_draw_biased = True
        self._ledger.write(self._folder.privacy)

    def _costs(self, run: RunState, cohort: Cohort, clients: Sequence[int]) -> list[Cost]:
        """Price an exchange, with what is left of the budget spread over it and those to come."""
        times = self._times(clients) if self._privacy.per_record else ONCE

        def now(noise: float) -> list[Cost]:
            return self._exchange(run, cohort, noise, times)

        if given := self._privacy.noise_multiplier:
            return now(given)
        spent = list(self._ledger.spent.items())
        if run.strategy.release_share():
            if self._fits(*now(self._noise_of_one_release)):
                return now(self._noise_of_one_release)
            noise = self._least_noise(lambda noise: [*spent, *now(noise)], times > 0)
            return now(min(noise, self._most_noise(run)))
        later = self._rounds_from(run, cohort.server_round + 1)
        if not (self._noise > 0 and self._fits(*now(self._noise), *later(self._noise))):
            noise = self._least_noise(lambda noise: [*spent, *now(noise), *later(noise)])
            self._noise = min(noise, self._most_noise(run)) if self.releases else noise
        return now(self._noise)

    def _most_noise(self, run: RunState) -> float:
        if run.strategy.release_share():
            return MOST_NOISE_RISE * self._noise_of_one_release
        whole = self._rounds_from(run, 1)
        return MOST_NOISE_RISE * self._least_noise(
            lambda noise: [*self._before_rounds, *whole(noise)]
        )

    @cached_property
    def _noise_of_one_release(self) -> float:
        return self._least_noise(lambda noise: [*self._before_rounds, (Release(noise), ONCE)])

    @property
    def _before_rounds(self) -> list[Cost]:
        return [*self._inherited, *((Release(noise), ONCE) for noise in self._ledger.encoding)]

    def _rounds_from(self, run: RunState, first: int) -> Callable[[float], list[Cost]]:
        """Return the cost of all rounds from `first` on, for any noise."""
        rounds, rate = range(first, self._settings.rounds + 1), np.max(run.strategy.participation)
        times = ONCE * len(rounds)
        if self._privacy.per_record:  # its cohorts follow from the seed, and from who has joined
            if self._members != (members := len(run.registry.joined)):
                self._members, self._cohorts = members, {}
            self._cohorts |= {at: run.draw(at).clients for at in rounds - self._cohorts.keys()}
            times = self._times([each for at in rounds for each in self._cohorts[at]])
        return lambda noise: self._rounds(noise, float(rate), times)

    def _exchange(self, run: RunState, cohort: Cohort, noise: float, times: Times) -> list[Cost]:
        """Describe the exchange that is about to be sent, given the noise of the whole run."""
        if share := run.strategy.release_share():
            return [(Release(noise / math.sqrt(share)), times)]
        return self._rounds(noise, 1.0 if self._ledger.is_draw_biased else cohort.rate, times)

    def _rounds(self, noise: float, rate: float, times: Times) -> list[Cost]:
        if self._privacy.per_record:  # the server knows the cohort, so its rate hides nothing
            recipes = self._settings.train.by_client()
            taken = np.arange(self._settings.clients) % len(recipes)
            return [(release_of(r, noise), times * (taken == at)) for at, r in enumerate(recipes)]
        # Rounds that miss a quorum are not released, so the others are not a Poisson sample.
        return [(Release(noise, 1.0 if self._settings.quorum else rate), times)]

    def _least_noise(self, spending: Callable[[float], Spending], among: Any = 1) -> float:
        """Return the least noise that keeps the clients that `among` marks within the budget."""
        assert self._privacy.epsilon

        def theirs(noise: float) -> Spending:
            return [(release, np.multiply(times, among)) for release, times in spending(noise)]

        return least_noise(theirs, self._privacy.epsilon, self._privacy.delta)

    def _fits(self, *costs: Cost) -> bool:
        if not (budget := self._privacy.epsilon):
            return True
        if any(math.isinf(release.noise) for release, _ in costs):
            return False
        return epsilon_of([*self._ledger.spent.items(), *costs], self._privacy.delta) <= budget

    def _times(self, clients: Sequence[int]) -> Times:
        return np.bincount(np.array(clients, np.int64), minlength=self._settings.clients)

    def _is_noised(self, record: dict[str, Any]) -> bool:
        if self._privacy.per_record:
            return "noise_multiplier" in record
        return bool(record["sampled"]) or UNPAID not in record  # an empty round is all noise

    def _stop_in(self, cohort: Cohort) -> RunError:
        advice = "Resume the run to finish it with what it has learnt."
        if cohort.server_round == 1:
            advice = "It has no model yet, so start a new run in which fewer clients fail."
        return RunError(f"{self._spent_in(cohort)} {advice}")

    def _spent_in(self, cohort: Cohort) -> str:
        return (
            f"Round {cohort.server_round}: privacy.epsilon={self._privacy.epsilon:g} is spent, "
            "since clients that are asked again count again."
        )
