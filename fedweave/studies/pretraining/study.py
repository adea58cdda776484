"""`fedweave study pretraining`, from start to end. The same command carries on where it stopped."""

import hashlib
import json
from functools import partial
from pathlib import Path

from fedweave.conf.default_out import RUNS, numbered
from fedweave.errors import RunError
from fedweave.experiments.folder import in_first_free
from fedweave.experiments.marker import Marker
from fedweave.reports.formats import as_text
from fedweave.run_folder import RunFolder
from fedweave.settings.run import Settings
from fedweave.studies.pretraining import findings
from fedweave.studies.pretraining.results import correlations, gather_results, rank_starts
from fedweave.studies.pretraining.runs import (
    Cell,
    Start,
    carry_out,
    cells_of,
    place_cell,
    place_pretraining,
)
from fedweave.studies.pretraining.settings import PretrainingSettings
from fedweave.studies.records import Records
from fedweave.studies.report import write_findings, write_records
from fedweave.training.threads import using_threads


def run(study: PretrainingSettings) -> None:
    if study.out:
        _run_in(study, RunFolder(study.out).path)
        return
    digest = hashlib.sha256(json.dumps(study.deciding(), sort_keys=True).encode()).hexdigest()[:8]
    in_first_free(numbered(Path(RUNS, f"pretraining-{digest}").absolute()), partial(_run_in, study))


def _run_in(study: PretrainingSettings, out: Path) -> None:
    marker = Marker(out, "study", study.name, study.deciding())
    marker.check()
    pretraining = place_pretraining(study, out)
    for cell in cells_of(study, study.seeds[:1]):  # any mistake is refused before any training
        place_cell(study, cell, pretraining, out)
    try:
        with marker.claiming():
            _train(study, pretraining, out)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("The same command carries on from here.") from None


def _train(study: PretrainingSettings, pretraining: dict[Start, Settings], out: Path) -> None:
    if carry_out(pretraining, study.jobs, "pre-training runs"):
        raise RunError("Pre-training failed. Try a lower source.train.lr, with another out.")
    runs = {
        cell: place_cell(study, cell, pretraining, out) for cell in cells_of(study, study.seeds)
    }
    with using_threads(1):
        ranking = rank_starts(runs, study.probe_images)
    write_records(out, ranking=ranking)
    if study.rank_only:
        print(f"{as_text([findings.ranked_starts(ranking)])}\n\nRanking: {out / 'ranking.csv'}")
        return
    failures = carry_out(runs, study.jobs, "runs")
    _report(runs, ranking, out)
    if failures:
        raise RunError(f"{failures} of {len(runs)} runs failed.")


def _report(runs: dict[Cell, Settings], ranking: Records, out: Path) -> None:
    results, signs = gather_results(runs, ranking)
    correlated = correlations(results)
    write_records(out, results=results, sign_stability=signs, correlations=correlated)
    found = [
        findings.non_iid_gap(results),
        findings.sign_stability(results),
        findings.ranked_starts(ranking),
        findings.prediction(correlated),
    ]
    write_findings(out, "pretraining", findings.about(runs, results), found, results, signs)
