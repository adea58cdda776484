"""Refuses a new run whose keys contradict each other, or would have no effect."""

from fedweave.core.settings.protection import UPDATE_ATTACKS, FaultSettings, PrivacySettings
from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError

LARGEST_DELTA = 0.01
REPLACED_BY = {
    "client_epochs": ("epochs", "steps", "client_steps"),
    "client_steps": ("steps", "min_steps"),  # under DP-SGD, the epochs still size the batches
}
BACKDOOR_KEYS = ("target", "trigger", "trigger_size", "trigger_at")
UNUSED_BY = {"label_flip": BACKDOOR_KEYS, "control": ("scale", "poisoned")} | dict.fromkeys(
    UPDATE_ATTACKS, ("poisoned", *BACKDOOR_KEYS)
)


def check_combination(settings: Settings, given_keys: set[str]) -> None:
    recipe = settings.train
    if "model.rank" in given_keys and settings.model.tune != "lora" and not settings.init:
        raise UsageError("model.rank has no effect without model.tune=lora.")
    if "partition.test_share" in given_keys and not settings.partition.merge:
        raise UsageError("partition.test_share has no effect without partition.merge=true.")
    if recipe.decay and recipe.schedule not in ("step", "exponential"):
        raise UsageError(f"train.decay has no effect under train.schedule={recipe.schedule}.")
    if recipe.steps and recipe.min_steps:
        raise UsageError("train.min_steps has no effect with train.steps. Leave one out.")
    if settings.coarseness != 1 and not settings.is_compressed:
        raise UsageError("coarseness has no effect without transfer=compressed.")
    for key in ("init_round", "init_head"):
        if getattr(settings, key) and not settings.init:
            raise UsageError(f"{key} has no effect without init.")
    if settings.pacing.buffer and not settings.pacing.is_buffered:
        raise UsageError("pacing.buffer has no effect without pacing=buffered.")
    if settings.pacing.is_buffered and settings.pacing.over_select not in (None, 1):
        raise UsageError(
            "pacing.over_select has no effect under pacing=buffered, which leaves no client out. "
            "Raise participation to have more clients train at a time."
        )
    if settings.selector.args and not settings.selector.name:
        raise UsageError("selector.args has no effect without selector.name.")
    _check_local_work(settings, given_keys)
    _check_folds(settings, given_keys)
    _check_privacy(settings, given_keys)
    _check_faults(settings.faults, given_keys)


def _check_local_work(settings: Settings, given_keys: set[str]) -> None:
    recipe = settings.train
    for own, names in REPLACED_BY.items():
        for name in names:
            if getattr(recipe, own) and getattr(recipe, name) and f"train.{name}" in given_keys:
                raise UsageError(f"train.{name} has no effect with train.{own}. Leave one out.")


def _check_faults(faults: FaultSettings, given_keys: set[str]) -> None:
    # faults.corrupt=0 may be the control of a sweep.
    if faults.kind != FaultSettings().kind and not (
        faults.corrupt or "faults.corrupt" in given_keys
    ):
        raise UsageError(
            f"faults.kind={faults.kind} has no effect without faults.corrupt=0.2, say."
        )
    for name in UNUSED_BY.get(faults.kind, ()):
        if f"faults.{name}" in given_keys:
            raise UsageError(f"faults.{name} has no effect under faults.kind={faults.kind}.")


def _check_privacy(settings: Settings, given_keys: set[str]) -> None:
    privacy = settings.privacy
    if not privacy.is_on:
        _check_noise_is_not_forgotten(privacy, given_keys)
        return
    if privacy.delta > LARGEST_DELTA:
        raise UsageError(
            f"privacy.delta={privacy.delta:g} would allow that share of the {privacy.unit}s to be "
            f"published. It can be at most {LARGEST_DELTA}, and the default is 1e-5."
        )
    if settings.eval.patience:
        raise UsageError(
            f"eval.patience stops by exact validation counts, which {privacy.key} does not cover. "
            "Leave it out, and choose the rounds beforehand."
        )
    if privacy.per_record and "train.max_grad_norm" in given_keys and settings.train.max_grad_norm:
        raise UsageError(
            "train.max_grad_norm has no effect under privacy.unit=record. Set privacy.clip."
        )


def _check_noise_is_not_forgotten(privacy: PrivacySettings, given_keys: set[str]) -> None:
    if given_keys & {"privacy.epsilon", "privacy.noise_multiplier"}:
        return  # it is off on purpose, as for the control in privacy.epsilon=null,1,8
    for name in ("unit", "clip", "delta"):
        is_changed = getattr(privacy, name) != getattr(PrivacySettings(), name)  # by an experiment
        if is_changed or f"privacy.{name}" in given_keys:
            raise UsageError(
                f"privacy.{name} has no effect without privacy.epsilon or "
                "privacy.noise_multiplier. The run would train without noise."
            )


def _check_folds(settings: Settings, given_keys: set[str]) -> None:
    folds, fold = settings.folds, settings.fold
    if folds is None:
        if fold is not None:
            raise UsageError("fold has no effect without folds.")
        return
    if settings.dataset.is_on_devices:
        raise UsageError("folds is for simulations. Each device keeps its own test examples.")
    for key, chooses_test_images in {
        "partition=file": settings.partition.name == "file",
        "partition.merge": settings.partition.merge,
        "dataset.test_share": "dataset.test_share" in given_keys,
    }.items():
        if chooses_test_images:
            raise UsageError(f"folds and {key} both choose the test examples. Leave one out.")
    if fold is None or fold >= folds:
        raise UsageError(
            f"A run with folds={folds} needs a fold from 0 to {folds - 1}, as in fold=0. "
            "`fedweave compare` runs them all."
        )
