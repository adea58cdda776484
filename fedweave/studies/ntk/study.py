"""`fedweave study ntk`, from start to end."""

from fedweave.studies.folder import claiming_new
from fedweave.studies.ntk import experiments, findings
from fedweave.studies.ntk.data import load_problems
from fedweave.studies.ntk.settings import NtkSettings
from fedweave.studies.records import Records
from fedweave.studies.report import write_findings, write_records
from fedweave.training.threads import using_threads


@using_threads(1)
def run(study: NtkSettings) -> None:
    problems = load_problems(study)
    with claiming_new(study) as out:
        results, curves, drift, generalization = Records(), Records(), Records(), Records()
        for problem in problems:
            print(f"Training on {problem.data}, seed {problem.seed}", flush=True)
            rows, residuals = experiments.convergence(study, problem)
            results += rows
            curves += residuals
            drift += experiments.drift(study, problem)
            generalization += experiments.generalization(study, problem)
        write_records(
            out, results=results, residuals=curves, drift=drift, generalization=generalization
        )
        found = [
            findings.linear_convergence(study, results),
            findings.gram_drift(study, drift),
            findings.generalization_bound(generalization),
        ]
        grams = experiments.grams_at(study, problems[0], min(study.drift.widths))
        to_plot = results, curves, drift, generalization, grams
        write_findings(out, study.name, findings.about(study, results), found, *to_plot)
