"""`fedweave study ntk`, from start to end."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fedweave.studies.findings import write_findings, write_records
from fedweave.studies.folder import claiming_new
from fedweave.studies.ntk import experiments
from fedweave.studies.ntk.data import load_problems
from fedweave.studies.ntk.findings import (
    about,
    generalization_bound,
    gram_drift,
    linear_convergence,
)
from fedweave.studies.ntk.settings import NtkSettings
from fedweave.studies.records import Records
from fedweave.training.threads import using_threads

if TYPE_CHECKING:
    from fedweave.reports.plots import Picture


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

        def draw() -> Iterator["Picture"]:
            from fedweave.studies.ntk.plots import pictures_of

            grams = experiments.grams_at(study, problems[0], min(study.drift.widths))
            return pictures_of(results, curves, drift, generalization, grams)

        findings = [
            linear_convergence(study, results),
            gram_drift(study, drift),
            generalization_bound(generalization),
        ]
        write_findings(out, about(study, results), findings, draw)
