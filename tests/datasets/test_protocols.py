"""The partition keys that other benchmarks need: merge, min_size and balance."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from fedweave import load_model
from fedweave.conf.compose import compose_settings
from fedweave.core.settings.inputs import Dirichlet
from fedweave.datasets.partitions.partitioners import make_partition
from fedweave.server_app.plan import make_plan
from tests.datasets.test_partitions import all_rows, class_sizes, labelled, partition_of, seeds
from tests.support.images import load, write
from tests.support.runs import SMALL, outcome, refusal, run, summary


@given(
    class_sizes, st.floats(1e-3, 10), st.integers(1, 12), st.integers(1, 30), st.booleans(), seeds
)
def test_every_client_has_its_least_and_every_row_goes_out(
    sizes, alpha, clients, least, even, seed
):
    assume(clients * least <= sum(sizes))
    scheme = Dirichlet(alpha=alpha, min_size=least, balance=even)
    found = partition_of(labelled(sizes), scheme, clients, seed=seed)
    assert min(map(len, found.train)) >= least
    assert all_rows(found.train) == list(range(sum(sizes)))


def test_a_least_that_the_draw_meets_changes_nothing():
    data = labelled([50] * 4)
    plain, bounded = (partition_of(data, Dirichlet(alpha=5, min_size=n)) for n in (None, 10))
    assert plain.to_json() == bounded.to_json()


@given(seeds)
def test_balance_gives_a_client_that_has_reached_the_mean_size_no_further_class(seed):
    data = labelled([30] * 20)
    for rows in partition_of(data, Dirichlet(alpha=0.1, balance=True), 5, seed=seed).train:
        labels = data.train.labels[rows]
        assert (labels < labels.max()).sum() < 600 / 5


def test_merge_pools_the_limited_splits_and_scores_a_quarter_of_each_client():
    folder, digits = run("run", "partition.merge=true", "train.epochs=6"), load(None, "digits")
    images = np.concatenate([digits.train.images[:240], digits.test.images[:80]])
    labels = np.concatenate([digits.train.labels[:240], digits.test.labels[:80]])
    rows, right = json.loads((folder / "partition.json").read_text()), 0
    assert all_rows(*rows.values()) == list(range(320))
    for client, (train, validation, test) in enumerate(zip(*rows.values(), strict=True)):
        assert len(test) == round(len(train + validation + test) / 4)
        answers = load_model(folder, client).probabilities(list(images[test])).argmax(axis=1)
        right += (answers == labels[test]).sum()
    assert summary(folder)["accuracy"] == right / len(all_rows(rows["test"])) > 0.3

    base = ["strategy=fedapa", *(word for word in SMALL if "alpha" not in word)]
    from_file = ("partition=file", "partition.path=run/partition.json", "partition.merge=true")
    assert outcome(run("again", *from_file, "train.epochs=6", base=base)) == outcome(folder)


def test_merged_sites_keep_their_own_images():
    places = [(site, split) for site in "ab" for split in ("train", "test")]
    write(
        {
            f"{s}/{split}/c{n % 2}/{n}.png": 100 * "ab".index(s) + n
            for s, split in places
            for n in range(4)
        }
    )
    settings = compose_settings(
        ["dataset=folder", "dataset.path=data", "partition.merge=true", "dataset.size=16"]
    )
    data = (plan := make_plan(settings)).data
    assert len(plan.source.train) == len(plan.source.test) == 8
    found = make_partition(data, settings)
    shades = [
        [set(data.test.images[rows, 0, 0, 0] // 100) for rows in part]
        for part in (found.train, found.test)
    ]
    assert (shades, list(map(len, found.test))) == ([[{0}, {1}]] * 2, [2, 2])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("partition.min_size=145", "need more than the 1442 examples"),
        ("partition=pathological partition.min_size=144", "fewer than partition.min_size=144"),
        ("partition.test_share=0.5", "no effect without partition.merge"),
        ("partition=file partition.path=rows.json partition.merge=true", "both training and test"),
        ("partition.newcomers=0.5 clients=1", "at least two clients"),
    ],
)
def test_what_cannot_be_done_is_named(capsys, words, message):
    Path("rows.json").write_text('{"train": [[0, 1]], "test": [[1]]}')
    assert message in refusal(capsys, "partition", *words.split())
