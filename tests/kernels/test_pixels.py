"""The batches that C makes, held against those of torch."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fedweave.datasets.batches.examples import Examples
from fedweave.datasets.partitions.groups import Transform
from fedweave.models.kernels.pixels import prepared_in_c
from tests.support.kernels import run_under_sanitizers
from tests.support.learning import random_examples

EVERY_MOVE = torch.tensor(list(product(range(9), range(9), range(2))))


def normalized(shape, channels):
    raw = random_examples(30, shape)
    mean, std = (0.4, 0.5, 0.6)[:channels], (0.1, 0.2, 0.3)[:channels]
    return Examples.of(raw.images, raw.labels, mean, std)


@pytest.mark.parametrize(
    ("shape", "channels"),
    [((32, 32, 3), 3), ((7, 5, 3), 1), ((2, 3, 3), 3), ((9, 11, 1), 1), ((9, 11, 1), 3)],
)
@pytest.mark.parametrize("moves", [None, EVERY_MOVE], ids=["plain", "augmented"])
def test_every_crop_and_flip_has_torchs_bits(shape, channels, moves, monkeypatch):
    examples, rows = normalized(shape, channels), torch.arange(len(EVERY_MOVE)) * 7 % 30
    expected = examples.prepared(rows, moves)
    monkeypatch.delattr(Examples, "prepared")
    assert_close(prepared_in_c(examples, rows, moves), expected, rtol=0, atol=0)


@pytest.mark.parametrize("transform", [Transform(), Transform(1, True, 2)])
def test_an_epoch_has_the_same_batches(transform):
    examples = replace(normalized((8, 8, 3), 3), transform=transform).select(np.arange(1, 30, 2))
    epochs = (
        list(examples.batches(4, np.random.default_rng(0), True, prepare))
        for prepare in (prepared_in_c, None)
    )
    assert_close(*epochs, rtol=0, atol=0)


@pytest.mark.parametrize("row", [-1, 30])
def test_a_row_outside_the_data_set_gets_torchs_error(row):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        prepared_in_c(normalized((8, 8, 3), 3), torch.tensor([0, row]), None)


EVERY_BUFFER_EXACT = """
int main(void) {
    for (long side = 1; side <= 9; side += 2)
        for (int i = 0; i < 162; i++) {
            const long pixels = side * (side + 1);
            const Move moves[] = {{i / 18, i / 2 % 9, i % 2}, {i / 2 % 9, i / 18, i % 2}};
            if (prepare(2, 2, side, side + 1, 4, calloc(2 * pixels, STORED), (int64_t[]){1, 0},
                        i ? moves : NULL, filled(CHANNELS), filled(CHANNELS),
                        filled(2 * pixels * CHANNELS))) return 1;
        }
}
"""


@pytest.mark.parametrize("stored", [1, 3])
def test_the_kernel_stays_within_its_buffers_under_the_sanitizers(stored):
    run_under_sanitizers("pixels", EVERY_BUFFER_EXACT, STORED=stored, CHANNELS=3)
