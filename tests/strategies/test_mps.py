"""The networks use only operations that mps has. The contract checks the same of each strategy."""

from dataclasses import replace

import pytest
import torch

from fedweave.core.settings.framing import FILTERS, Framing
from fedweave.datasets.batches.examples import Examples
from fedweave.datasets.partitions.groups import Transform
from fedweave.models.network import Frame, Resize
from tests.strategies.mps import MissingOnMps
from tests.support.devices import meta_learner

pytestmark = pytest.mark.slow

FRAMINGS = [Framing("shorter", 48, each, "pillow", 40, "even") for each in FILTERS]


def test_operations_without_a_kernel_are_found():
    with MissingOnMps() as missing:
        values = torch.logspace(-2, 2, 5, device="meta") + torch.linspace(0, 1, 5, device="meta")
        values.take(values.argmin())
        torch.logspace(-2, 2, 5).vdot(torch.ones(5))  # on the host
    assert missing.names == {"logspace", "take"}


@pytest.mark.parametrize("model", ["lenet5", "cnn4", "squeezenet", "resnet18"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_training_and_scoring_need_no_kernel_that_mps_lacks(model, optimizer):
    learner = meta_learner(model)
    with MissingOnMps() as missing:
        learner.fit(steps=1, optimizer=optimizer)
        learner.tally(learner.data.test)
    assert not missing.names


def test_shifted_and_resized_images_need_no_kernel_that_mps_lacks():
    pixels = torch.empty(4, 32, 32, 3, dtype=torch.uint8, device="meta")
    examples = Examples.of(pixels, torch.empty(4, dtype=torch.int64, device="meta"))
    hooks = [Resize(16), Resize(64), *(Frame(each, (0.5,) * 3, (0.5,) * 3) for each in FRAMINGS)]
    with MissingOnMps() as missing:
        ((images, _),) = replace(examples, transform=Transform(1, True, 1, 30.0)).batches(4)
        for hook in hooks:
            hook(torch.nn.Identity(), (images,))
    assert not missing.names
