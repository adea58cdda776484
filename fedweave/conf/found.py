"""Composes a run on devices again, once they have said what data they hold."""

from fedweave.conf.compose import compose_settings
from fedweave.core.settings.run import Settings

# Where the run is, and what a resume may have changed since its overrides were given.
KEPT = ("out", "engine", "wandb", "clients", "rounds", "deadline", "quorum")


def with_defaults_for_data(found: Settings) -> Settings:
    """Give the run the model and the recipe that a simulation of the same data would have."""
    given, dataset = found.dataset.given, found.dataset.model_copy(update={"given": None})
    if given is None or (dataset.input_kind, found.task) == ("image", "classes"):
        return found.model_copy(update={"dataset": dataset})
    # Paths were made absolute in another working folder.
    known = {"init": found.init, "model.pretrained": found.model.pretrained, "out": found.out}
    known |= {"dataset.kind": dataset.kind, "task": found.task}
    settings = compose_settings([*given, *(f"{k}={value}" for k, value in known.items() if value)])
    kept = {key: getattr(found, key) for key in KEPT}
    return settings.model_copy(update=kept | {"dataset": dataset})
