"""`fedweave study signal_noise`, from start to end."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedweave.errors import RunError
from fedweave.studies.findings import write_findings, write_records
from fedweave.studies.folder import claiming_new
from fedweave.studies.records import Records
from fedweave.studies.signal_noise.experiments import Experiments, add_fitted_bound
from fedweave.studies.signal_noise.findings import about, cost_of_local_steps, reach_of_pretraining
from fedweave.studies.signal_noise.settings import SignalNoiseSettings
from fedweave.training.threads import using_threads

if TYPE_CHECKING:
    from fedweave.reports.plots import Picture


@using_threads(1)
def run(study: SignalNoiseSettings) -> None:
    with claiming_new(study) as out:
        experiments, grid = Experiments(study), Records()
        for tau in study.tau:
            print(f"Training the grid at τ {tau}", flush=True)
            grid += experiments.grid(tau)
        constant = add_fitted_bound(study, grid)
        write_records(out, results=grid)
        if not grid.column("test_error"):
            raise RunError(
                f"No network reached loss={study.loss} in max_steps={study.max_steps}. "
                "Raise one of them, or change lr."
            )
        print("Pre-training at each angle", flush=True)
        filters, angles = experiments.decomposition(grid), experiments.angles()
        write_records(out, decomposition=filters, angles=angles)

        def draw() -> Iterator["Picture"]:
            from fedweave.studies.signal_noise.plots import pictures_of

            return pictures_of(grid, filters, angles)

        findings = [cost_of_local_steps(study, grid, constant), reach_of_pretraining(angles)]
        write_findings(out, about(study, Records(grid + angles)), findings, draw)
