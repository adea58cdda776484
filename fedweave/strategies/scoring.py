"""Scores a client's models, and the trivial baseline, on its test and validation examples."""

import math

import numpy as np

from fedweave.core.tensors import Bundle
from fedweave.core.transfers import HOST, move_bundles
from fedweave.datasets.batches.examples import ClientData
from fedweave.federation.score_sheet import (
    BASELINE,
    OWN_MODEL,
    TRAINED_MODEL,
    TRIGGERED,
    UNSEEN,
    ScoreSheet,
    row_of,
)
from fedweave.federation.scored import Scored
from fedweave.training.learner import Learner
from fedweave.training.predictors import Predictor
from fedweave.training.streams import wait_for_stream
from fedweave.training.tasks import Sums


def score(
    learner: Learner, data: ClientData, sheet: ScoreSheet, own: Predictor, others: Bundle
) -> Scored:
    """Score the client's `own` predictor, and the `others`' tensors in its place."""
    splits = {"test": data.test, "validation": data.validation}
    further = {TRIGGERED: data.triggered} if data.triggered else {}
    if data.seen is not None and data.seen.any():
        further[UNSEEN] = data.test.select(np.flatnonzero(~data.seen))
    predictors = {OWN_MODEL: own} | {name: own.with_tensors(t) for name, t in others.items()}
    tallies: Bundle = {}
    for model, predictor in predictors.items():
        learner.load(learner.initial | predictor.weights)
        for split, examples in (splits | further if model == OWN_MODEL else splits).items():
            tallies[row_of(model, split)] = learner.tally(examples, predictor.rule)
    found = {row: sheet.task.sums(t, sheet.is_detailed) for row, t in to_host(tallies).items()}
    served = (row_of(m, split) for m in predictors if m != TRAINED_MODEL for split in splits)
    has_diverged = any(math.isnan(found[row]["loss"]) for row in served)
    rows = {row: {name: sums[name] for name in sheet.rows[row]} for row, sums in found.items()}
    if sheet.sums_baseline and (baseline := score_baseline(data, sheet)):
        rows[BASELINE] = baseline
    return Scored(sheet, rows, has_diverged)


def score_baseline(data: ClientData, sheet: ScoreSheet) -> Sums | None:
    """Score the best constant for the client's training targets on its test examples."""
    if not len(data.test):
        return sheet.shared
    if not len(data.train):  # its model comes from the others' data, whose targets it lacks
        return None
    train, test = (each.labels[each.rows] for each in (data.train, data.test))
    return sheet.task.baseline(train, test, sheet.is_detailed)


def to_host(bundle: Bundle) -> Bundle:
    wait_for_stream()
    return move_bundles([bundle], HOST)[0]
