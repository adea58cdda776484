"""Fills in the defaults that depend on other keys.

They are settled before a run, so that it records them and keeps them wherever it is resumed.
"""

from typing import Any

from fedweave.conf.combinations import check_combination
from fedweave.conf.fine_tuning import with_fine_tuning
from fedweave.conf.input_keys import check_input_keys
from fedweave.core.settings.framing import LIBRARY, Framing
from fedweave.core.settings.inputs import OWN_SOURCES
from fedweave.core.settings.run import Settings
from fedweave.errors import UsageError
from fedweave.models.kernels.compiler import NATIVE_MODELS, build_failure, has_amx

EPOCHS, MIN_STEPS = 2, 20
UNDER_INIT = {"init_round": "best", "init_head": "grow"}
MAX_GRAD_NORMS = {"resnet18": 5.0, "squeezenet": 1.0}  # SqueezeNet has no norm layers
SMALL_MODELS = ("linear", "mlp", "cnn1d")
MAX_GRAD_NORMS |= dict.fromkeys(SMALL_MODELS, 5.0)  # their inputs have no bounds
LABELS_LR = 0.1  # the loss is a mean over the labels, so each gets a small part of a step
IMAGE_MODEL, MODELS = "lenet5", {"table": "mlp", "signal": "cnn1d"}
ADAM_LR = 0.001
CLOSED_FORM = "fedweave.strategies.closed_form.ClosedFormClient"


def fill_in_defaults(values: dict[str, Any], given_keys: set[str]) -> Settings:
    """Complete and validate composed values. Refuse a given key that would have no effect."""
    train = values["train"]
    _fill_in_steps(train, given_keys)
    _fill_in_batches(train, given_keys)
    _fill_in_tuning(values, given_keys)
    _fill_in_clipping(values, given_keys)
    if train.get("native") is None:
        train["native"] = _suits_native_kernels(values)
    if values.get("init"):
        values |= {key: value for key, value in UNDER_INIT.items() if values.get(key) is None}
    settings = Settings.parse(values)
    check_input_keys(settings, given_keys)
    check_combination(settings, given_keys)
    settings = _with_sizes(_with_schedule(with_fine_tuning(settings, given_keys)))
    return settings.with_framing(_framing(settings, given_keys))


def model_for_inputs(values: dict[str, Any], given_keys: set[str]) -> str | None:
    """Name the network that rows or signals get, unless a key or an experiment has chosen one."""
    dataset = values["dataset"]
    if "model" in given_keys or values["model"].get("name") != IMAGE_MODEL:
        return None
    return MODELS.get(dataset.get("kind") or dataset.get("name"))


def _fill_in_steps(train: dict[str, Any], given_keys: set[str]) -> None:
    """Give a small client enough steps to learn, unless the length of a round was chosen."""
    if train.get("epochs") is not None:
        return
    train["epochs"] = EPOCHS
    is_chosen = any(map(train.get, ("steps", "min_steps", "client_epochs", "client_steps")))
    if not (is_chosen or "train.min_steps" in given_keys):
        train["min_steps"] = MIN_STEPS


def _fill_in_batches(train: dict[str, Any], given_keys: set[str]) -> None:
    """Skip an epoch's short last batch, unless an experiment gives the recipe.

    A step on one or two images is as long as any other, and far noisier. On a client with 33
    images, every second step would be one, and the network would stay at chance.
    """
    if train.get("drop_last") is None:
        train["drop_last"] = "experiment" not in given_keys


def _fill_in_tuning(values: dict[str, Any], given_keys: set[str]) -> None:
    """Choose which weights are trained, and at what rate."""
    train, model = values["train"], values["model"]
    if not given_keys & {"train.lr", "experiment"}:
        if train.get("optimizer", "sgd") != "sgd":
            train["lr"] = ADAM_LR
        elif values.get("task") == "labels" and model.get("name") in SMALL_MODELS:
            train["lr"] = LABELS_LR
    if model.get("tune") is None:
        model["tune"] = "head" if values["strategy"].get("client") == CLOSED_FORM else "all"


def _fill_in_clipping(values: dict[str, Any], given_keys: set[str]) -> None:
    """Clip the gradients of the networks that can diverge on a client with a few examples."""
    train, norm = values["train"], MAX_GRAD_NORMS.get(str(values["model"].get("name")))
    is_chosen = given_keys & {"train.max_grad_norm", "experiment"}
    if norm and not is_chosen and train.get("max_grad_norm") is None:
        train["max_grad_norm"] = norm


def _with_sizes(settings: Settings) -> Settings:
    """Give a backbone its own image size, and keep photos only as large as the network needs."""
    model, dataset = settings.model, settings.dataset
    if model.is_backbone and not model.size:
        from fedweave.models.backbones import describe_backbone  # which imports torch

        model = model.model_copy(update={"size": describe_backbone(model.name).size})
    if "max_size" in OWN_SOURCES.get(dataset.name, ()) and not (dataset.size or dataset.max_size):
        dataset = dataset.model_copy(update={"max_size": model.size})
    return settings.model_copy(update={"model": model, "dataset": dataset})


def _framing(settings: Settings, given_keys: set[str]) -> str | None:
    """Frame a backbone's images as `init` did, or else as its library does, at `model.size`."""
    model, dataset, text = settings.model, settings.dataset, settings.model.framing
    if not (text and model.size):
        return None
    is_given, square = "model.framing" in given_keys, (model.size, model.size)
    if dataset.height_and_width not in (None, square) or dataset.max_size not in (None, model.size):
        if is_given:
            raise UsageError(
                "model.framing needs the images as they are, and "
                f"dataset.{'size' if dataset.size else 'max_size'} stretches them. Leave one out."
            )
        return None
    if settings.init and not is_given:
        from fedweave.models.earlier_run import EarlierRun  # which imports torch

        text = EarlierRun.of(settings).settings.model.framing
    elif text == LIBRARY:
        from fedweave.models.backbones import framing_of_backbone  # likewise

        text = str(framing_of_backbone(model.name))
    return text and str(Framing.parse(text).scaled_to(model.size))


def _suits_native_kernels(values: dict[str, Any]) -> bool:
    train, model = values["train"], values["model"]
    if train.get("compile") or values.get("threads") != 1:
        return False  # each C kernel runs on one thread
    if train.get("precision") == "bf16" and has_amx():
        return False
    return model.get("name") in NATIVE_MODELS and model["tune"] == "all" and not build_failure()


def _with_schedule(settings: Settings) -> Settings:
    recipe = settings.train
    if recipe.schedule == "constant" or recipe.schedule_rounds:
        return settings
    recipe = recipe.model_copy(update={"schedule_rounds": settings.rounds})
    return settings.model_copy(update={"train": recipe})
