"""Plays rounds that end once enough updates have come, with over-selection or a buffer."""

from typing import cast

from fedweave.federation.exchanges.evaluation import Evaluation
from fedweave.federation.figures import server_figures
from fedweave.federation.pacing.devices import DeviceTrainers
from fedweave.federation.pacing.in_flight import InFlight
from fedweave.federation.pacing.rounds import PacedRound, Trainers
from fedweave.federation.pacing.scoring import DeviceScoring, PiecemealEvaluation
from fedweave.federation.pacing.simulated import SimulatedTrainers
from fedweave.federation.requests import BestRounds
from fedweave.federation.state import RunState
from fedweave.federation.transports.base import Pending, Posting
from fedweave.server_app.pacing.base import Scoring, as_json
from fedweave.server_app.plan import Plan
from fedweave.store.run_folder import RoundRecord


class PacedSimulation:
    def __init__(self, plan: Plan, run: RunState, in_flight: InFlight) -> None:
        self._plan, self._run, self._in_flight = plan, run, in_flight
        self._trainers = self._make_trainers()

    def queue(self, server_round: int) -> None:
        pacing = self._plan.settings.pacing
        self._round = PacedRound(self._run, pacing, self._trainers, self._in_flight, server_round)

    def gather(self) -> None:
        self._round.gather()

    def aggregate(self) -> RoundRecord:
        return self._round.aggregate() | as_json(server_figures(self._plan.strategy.figures()))

    def score(self, server_round: int, best_rounds: BestRounds | None) -> Scoring:
        return Pending(self._plan.transport, Evaluation(self._run, server_round, best_rounds))

    def stop(self) -> None:
        """Do nothing, since a longer run goes on with the work in flight."""

    def _make_trainers(self) -> Trainers:
        return SimulatedTrainers(self._plan.transport, self._run, self._in_flight)


class PacedDevices(PacedSimulation):
    """Waits for slow devices only once the run's training is over."""

    _trainers: DeviceTrainers
    _is_stopped = False

    def score(self, server_round: int, best_rounds: BestRounds | None) -> Scoring:
        if self._is_stopped:
            return super().score(server_round, best_rounds)
        run, transport = self._run, cast(Posting, self._plan.transport)
        exchange = PiecemealEvaluation(run, server_round, best_rounds)
        updates = self._round.quota.updates
        return DeviceScoring(transport, self._trainers, run, exchange, updates, self.gather)

    def stop(self) -> None:
        self._trainers.stop()
        self._is_stopped = True

    def _make_trainers(self) -> DeviceTrainers:
        return DeviceTrainers(cast(Posting, self._plan.transport), self._run, self._in_flight)
