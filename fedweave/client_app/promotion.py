"""Scores a finished run's model on a device, and puts it into service unless it is clearly worse.

Each model is read from its file and given the examples in its own shape and scales.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedweave.client_app.judging import ENOUGH_EXAMPLES, Answers, judge
from fedweave.client_app.judging_scores import Outputs, judge_scores
from fedweave.client_app.runtime import RESIZED_SCORING_BATCH
from fedweave.core.metrics import TASKS
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.device_data import for_this_device
from fedweave.datasets.for_model import load_encoded, settings_for
from fedweave.datasets.history import Listed
from fedweave.datasets.holdout import Mask
from fedweave.datasets.images import Rows
from fedweave.datasets.loading import listing_once, load_dataset
from fedweave.datasets.names import label_numbers, some_of
from fedweave.errors import RefusalError, UsageError
from fedweave.federation.requests import Assignment
from fedweave.models.saved import ModelMetadata
from fedweave.store.documents import now
from fedweave.store.fleet_records import timestamp
from fedweave.store.service import Decision, Service, Verdict
from fedweave.store.splits import Use
from fedweave.store.tensor_files import is_intact
from fedweave.training.restored import Restored
from fedweave.training.tasks import task_of

MOST_TRAINING_EXAMPLES = 500  # to score, where validation examples are few

SAID = {
    "promoted": "is now in service.",
    "worse": "is clearly worse, so runs/latest stays.",
    "unjudged": "cannot be compared with the one in service, so runs/latest stays.",
}


def note_run(service: Service, assignment: Assignment, goes_on: bool) -> None:
    """Store a run's settings for `deploy models`. `goes_on` says that a round is being played."""
    if goes_on or not service.note(assignment.run).settings:
        model, train = assignment.model, assignment.train
        settings = {
            "strategy": assignment.strategy.name,
            "model": model.name,
            "model.tune": model.tune,
            **{f"train.{key}": getattr(train, key) for key in ("lr", "epochs", "batch_size")},
            "seed": assignment.seed,
            "privacy.epsilon": assignment.privacy.epsilon,
        }
        init = assignment.init
        service.update_note(assignment.run, settings=settings, init=init, is_under_way=True)


def has_ended(service: Service, name: str, last: int) -> Decision | None:
    """Return the decision on a run that ended at round `last`, and has not gone on since."""
    note = service.note(name)
    is_same = note.decision and note.decision.round == last and not note.is_under_way
    return note.decision if is_same and service.model(name) else None


@dataclass(frozen=True)
class _Scored:
    """Holds a model's outputs for some examples, and their targets in its order and scales."""

    model: ModelMetadata
    outputs: Tensor
    targets: Tensor

    def answers(self, is_unseen: Mask) -> Answers:
        best, answers = self.outputs.max(dim=1)
        is_right, is_known = (
            best.isfinite() & (answers == self.targets),
            self.targets < len(self.model.classes),
        )
        return Answers(is_right.numpy(), is_unseen, is_known.numpy())

    def for_decision(self) -> dict[str, Any]:
        task, count = task_of(self.model.data), len(self.targets)
        if task.has_classes:
            right = int(self.answers(np.ones(count, bool)).is_right.sum())
            return {"images": count, "right": right}
        score = task.score(self.outputs, self.targets) if count else math.nan
        score_if_any = score if math.isfinite(score) else None
        return {"images": count, "metric": task.metric.name, "score": score_if_any}


class Promotion:
    """Decides on one run. `own` turns a run's `dataset` keys into those of the device's data."""

    def __init__(
        self,
        service: Service,
        assignment: Assignment,
        own: Callable[[DatasetSettings], DatasetSettings],
        device: torch.device,
    ) -> None:
        self._service, self._name, self._own = service, assignment.run, own
        self._wanted, self._device = assignment.dataset, device

    def decide(self, last: int) -> Verdict:
        """Decide once, so that an end which is sent again does not undo a rollback."""
        service, name = self._service, self._name
        with service.locked(), listing_once():
            if decided := has_ended(service, name, last):
                return decided.verdict
            if not (file := service.model(name)):
                raise RefusalError("it has not saved the run's model")
            self._listed = Listed(load_dataset(self._own(self._wanted)))
            uses = self._uses(name)
            scored = self._score(file, np.flatnonzero(uses == Use.VALIDATED))
            verdict, reason = self._compare(file, uses, scored)
            if verdict == "promoted":
                service.serve(name)
            score = scored.for_decision()
            decision = Decision(verdict=verdict, reason=reason, round=last, time=now(), **score)
            service.update_note(name, decision=decision, is_under_way=False)
        remedy = "" if verdict == "promoted" else f" To overrule: fedweave deploy promote {name}"
        line = f"{timestamp()} The model of run {name} {SAID[verdict]} {reason}{remedy}"
        print(line, file=sys.stderr, flush=True)
        return verdict

    def _compare(self, file: Path, uses: Rows, scored: _Scored) -> tuple[Verdict, str]:
        """Compare the new model, whose validation examples are `scored` already."""
        current = self._service.in_service()
        if not current or current == self._name or not (old_file := self._service.model(current)):
            return "promoted", "No other model was in service."
        if not is_intact(old_file):
            return "promoted", "The model before it is damaged."
        try:
            old_uses = self._uses(current)
            rows = self._rows(uses, old_uses)
            old = self._score(old_file, rows, like=scored.model)
        except UsageError as error:
            return "unjudged", f"That one cannot be scored: {error}"
        is_unseen, is_unseen_by_old = uses[rows] == Use.VALIDATED, old_uses[rows] != Use.TRAINED
        kept = torch.from_numpy(np.isin(np.flatnonzero(uses == Use.VALIDATED), rows))
        trained = self._score(file, rows[~is_unseen])
        order = torch.from_numpy(np.concatenate([rows[is_unseen], rows[~is_unseen]])).argsort()
        outputs = torch.cat([scored.outputs[kept], trained.outputs])[order]
        new = _Scored(
            scored.model, outputs, torch.cat([scored.targets[kept], trained.targets])[order]
        )
        verdict, reason = _judge(new, old, is_unseen, is_unseen_by_old)
        had, output = old.model.classes, TASKS[old.model.task].output
        numbers = label_numbers(had, new.model.classes)
        gone = [name for name, number in zip(had, numbers, strict=True) if number is None]
        return verdict, reason + (
            f" It no longer has the {output} {some_of(gone)}." if gone else ""
        )

    def _uses(self, name: str) -> Rows:
        """Say what a run did with each example. If that is unknown, it may have trained on all."""
        share = self._own(self._wanted).test_share
        split = self._listed.split_on_device(self._service.runs / name, share)
        return self._listed.uses(split) if split else np.full(len(self._listed.labels), Use.TRAINED)

    def _rows(self, uses: Rows, old_uses: Rows) -> Rows:
        """Choose the examples to compare on. None is a test example of either run."""
        may_decide = old_uses != Use.TESTED
        validation = np.flatnonzero(may_decide & (uses == Use.VALIDATED))
        training = np.flatnonzero(may_decide & (uses == Use.TRAINED))
        # Examples that the old run validated with are of its classes, so these will be enough.
        if np.sum(old_uses[validation] == Use.VALIDATED) >= ENOUGH_EXAMPLES:
            return validation
        order = np.argsort(self._listed.identities["content"][training], kind="stable")
        return np.sort(np.concatenate([validation, training[order[:MOST_TRAINING_EXAMPLES]]]))

    def _score(self, file: Path, rows: Rows, like: ModelMetadata | None = None) -> _Scored:
        """Run the model in `file`, which must take and give the same kind of thing as `like`."""
        model = ModelMetadata.of(file)
        if like and (model.task, model.inputs.kind) != (like.task, like.inputs.kind):
            raise UsageError(f"it is for task={model.task} on {model.inputs.noun}.")
        dataset = self._own(self._wanted)
        if like:  # decoding takes long, so the data is read anew only in another shape
            wanted = settings_for(dataset, replace(model.data, classes=like.classes), model.framing)
            if wanted != settings_for(dataset, like.data, like.framing):
                dataset = for_this_device(wanted)
        listed = Listed(load_encoded(dataset, model.data))
        if len(listed.labels) != len(self._listed.labels):
            raise UsageError(f"it would be given other {model.inputs.noun}.")
        restored = Restored.of(file, model)
        restored.network.to(self._device)
        outputs = restored.outputs(listed.batches(rows, RESIZED_SCORING_BATCH))
        return _Scored(model, outputs, torch.from_numpy(listed.labels[rows]))


def _judge(new: _Scored, old: _Scored, of_new: Mask, of_old: Mask) -> tuple[Verdict, str]:
    """Judge on what both predict. The masks say which examples each has not trained on."""
    data = new.model.data
    if task_of(data).has_classes:
        return judge(new.answers(of_new), old.answers(of_old), data.inputs.noun)
    numbers = label_numbers(old.model.classes, data.classes)
    theirs = [at for at, number in enumerate(numbers) if number is not None]
    if not (ours := [number for number in numbers if number is not None]):
        return "unjudged", f"The two have no {TASKS[data.task].output} in common."
    before = old.outputs[:, theirs]
    if data.encoding and data.encoding.targets:  # the runs have scaled them differently
        encoding = data.encoding.model_copy(
            update={"targets": [data.encoding.targets[n] for n in ours]}
        )
        values = task_of(old.model.data).answers(old.outputs)[:, theirs].numpy()
        data, before = (
            replace(data, encoding=encoding),
            torch.from_numpy(encoding.scale_targets(values)),
        )
    task = task_of(replace(data, classes=tuple(data.classes[n] for n in ours)))
    outputs = Outputs(new.outputs[:, ours], of_new), Outputs(before, of_old)
    return judge_scores(task, new.targets[:, ours], *outputs, data.inputs.noun)
