"""Decides how long a client trains that never took part in a run."""

import math

from fedweave.core.settings.run import ALIKE, Recipe

# Epochs, and the least number of steps. Alone, a network has more to learn.
FINE_TUNING, ALONE = (5, 10), (20, 35)


def newcomer_steps(images: int, batch_size: int, is_alone: bool) -> int:
    epochs, least = ALONE if is_alone else FINE_TUNING
    return max(least, epochs * math.ceil(images / batch_size))


def newcomer_recipe(of_run: Recipe, images: int, is_alone: bool) -> Recipe:
    """Return the run's recipe at a constant rate, for as many steps as suit these few images."""
    steps = newcomer_steps(images, of_run.batch_size, is_alone)
    return of_run.model_copy(update=ALIKE | {"schedule": "constant", "steps": steps})
