"""Scores a finished run's model on a device, and puts it into service unless it is clearly worse.

Each model is read from its file and given the images in its own shape, as `predict` would.
"""

import sys
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from fedweave.client_app.judging import ENOUGH_IMAGES, Answers, judge
from fedweave.client_app.runtime import RESIZED_SCORING_BATCH
from fedweave.core.settings.inputs import DatasetSettings
from fedweave.datasets.batches.examples import Examples
from fedweave.datasets.history import Listed
from fedweave.datasets.holdout import Mask
from fedweave.datasets.images import Rows
from fedweave.datasets.loading import load_dataset
from fedweave.datasets.names import label_numbers, some_of
from fedweave.errors import RefusalError, UsageError
from fedweave.federation.requests import Assignment
from fedweave.models.decision_rule import WithRule
from fedweave.models.model import restore_model
from fedweave.models.saved import ModelMetadata
from fedweave.store.documents import now
from fedweave.store.fleet_records import timestamp
from fedweave.store.service import Decision, Service, Verdict
from fedweave.store.splits import Use
from fedweave.store.tensor_files import is_intact

MOST_TRAINING_IMAGES = 500  # to score, where validation images are few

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
        with service.locked():
            if decided := has_ended(service, name, last):
                return decided.verdict
            if not (file := service.model(name)):
                raise RefusalError("it has not saved the run's model")
            self._listed = Listed(load_dataset(self._own(self._wanted)))
            uses = self._uses(name)
            validation = np.flatnonzero(uses == Use.VALIDATED)
            scored, _ = self._score(file, validation)
            verdict, reason = self._compare(file, uses, scored)
            if verdict == "promoted":
                service.serve(name)
            score = {"right": int(scored.sum()), "images": len(validation)}
            decision = Decision(verdict=verdict, reason=reason, round=last, time=now(), **score)
            service.update_note(name, decision=decision, is_under_way=False)
        remedy = "" if verdict == "promoted" else f" To overrule: fedweave deploy promote {name}"
        line = f"{timestamp()} The model of run {name} {SAID[verdict]} {reason}{remedy}"
        print(line, file=sys.stderr, flush=True)
        return verdict

    def _compare(self, file: Path, uses: Rows, scored: Mask) -> tuple[Verdict, str]:
        """Compare the new model, which was right on `scored` of its validation images."""
        current = self._service.in_service()
        if not current or current == self._name or not (old_file := self._service.model(current)):
            return "promoted", "No other model was in service."
        if not is_intact(old_file):
            return "promoted", "The model before it is damaged."
        try:
            old_uses = self._uses(current)
            rows = self._rows(uses, old_uses)
            old_right, is_known = self._score(old_file, rows)
        except UsageError as error:
            return "unjudged", f"That one cannot be scored: {error}"
        is_unseen, is_right = uses[rows] == Use.VALIDATED, np.zeros(len(rows), bool)
        is_right[is_unseen] = scored[np.isin(np.flatnonzero(uses == Use.VALIDATED), rows)]
        is_right[~is_unseen] = self._score(file, rows[~is_unseen])[0]
        new = Answers(is_right, is_unseen, np.ones_like(is_known))
        verdict, reason = judge(new, Answers(old_right, old_uses[rows] != Use.TRAINED, is_known))
        had = ModelMetadata.of(old_file).classes
        numbers = label_numbers(had, ModelMetadata.of(file).classes)
        gone = [name for name, number in zip(had, numbers, strict=True) if number is None]
        return verdict, reason + (f" It no longer has the class {some_of(gone)}." if gone else "")

    def _uses(self, name: str) -> Rows:
        """Say what a run did with each image. If that is not known, it may have trained on all."""
        share = self._own(self._wanted).test_share
        split = self._listed.split_on_device(self._service.runs / name, share)
        return self._listed.uses(split) if split else np.full_like(self._listed.labels, Use.TRAINED)

    def _rows(self, uses: Rows, old_uses: Rows) -> Rows:
        """Choose the images to compare on. None is a test image of either run."""
        may_decide = old_uses != Use.TESTED
        validation = np.flatnonzero(may_decide & (uses == Use.VALIDATED))
        training = np.flatnonzero(may_decide & (uses == Use.TRAINED))
        # Images that the old run validated with are of its classes, so these will be enough.
        if np.sum(old_uses[validation] == Use.VALIDATED) >= ENOUGH_IMAGES:
            return validation
        order = np.argsort(self._listed.identities["content"][training], kind="stable")
        return np.sort(np.concatenate([validation, training[order[:MOST_TRAINING_IMAGES]]]))

    @torch.no_grad()
    def _score(self, file: Path, rows: Rows) -> tuple[Mask, Mask]:
        """Tell for each image whether the model in `file` is right, and has its class at all."""
        metadata, listed = ModelMetadata.of(file), self._listed
        if (metadata.image_shape, metadata.framing) != (listed.data.shape, self._wanted.framing):
            *size, channels = metadata.image_shape
            shape = {"size": tuple(size), "channels": channels, "framing": metadata.framing}
            listed = Listed(load_dataset(self._own(self._wanted.model_copy(update=shape))))
        model, rule = restore_model(metadata, file)
        network = (WithRule(model.network, rule) if rule else model.network).to(self._device).eval()

        def answer(pixels: torch.Tensor) -> list[int]:
            examples = Examples.of(pixels, pixels.new_zeros(len(pixels)), model.mean, model.std)
            ((images, _),) = examples.batches(len(pixels))
            best, labels = network(images).max(dim=1)
            return list(labels.where(best.isfinite(), -1).tolist())

        batches = map(torch.from_numpy, listed.batches(rows, RESIZED_SCORING_BATCH))
        answers = chain.from_iterable(answer(each.to(self._device)) for each in batches)
        numbers = label_numbers(listed.data.classes, model.classes)
        labels = [numbers[label] for label in listed.labels[rows]]
        is_right = [answer == label for answer, label in zip(answers, labels, strict=True)]
        return np.array(is_right, bool), np.array([each is not None for each in labels], bool)
