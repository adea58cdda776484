"""`fedweave study signal_noise`, from start to end."""

from fedweave.errors import RunError
from fedweave.studies.folder import claiming_new
from fedweave.studies.records import Records
from fedweave.studies.report import write_findings, write_records
from fedweave.studies.signal_noise.experiments import Experiments, add_fitted_bound
from fedweave.studies.signal_noise.findings import about, cost_of_local_steps, reach_of_pretraining
from fedweave.studies.signal_noise.settings import SignalNoiseSettings
from fedweave.training.threads import using_threads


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
        findings = [cost_of_local_steps(study, grid, constant), reach_of_pretraining(angles)]
        text = about(study, Records(grid + angles))
        write_findings(out, study.name, text, findings, grid, filters, angles)
