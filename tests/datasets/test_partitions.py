import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from fedweave.conf.compose import compose_settings
from fedweave.core.settings.inputs import DatasetSettings, Dirichlet, FromFile, Iid, Pathological
from fedweave.datasets.images import ImageSet, Split
from fedweave.datasets.partitions.partition_file import read_client_names, read_partition_file
from fedweave.datasets.partitions.partitioners import make_partition
from fedweave.errors import UsageError
from tests.support.runs import SMALL, metrics, outcome, refusal, run

DEFAULTS = compose_settings([])

class_sizes = st.lists(st.integers(1, 60), min_size=2, max_size=8)
seeds = st.integers(0, 2**32)
schemes = st.just(Iid()) | st.builds(Dirichlet, alpha=st.floats(1e-4, 1e3))


def labelled(train_sizes, test_sizes=None):
    def split(sizes):
        labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
        return Split(np.zeros((len(labels), 1, 1, 1), np.uint8), labels)

    classes = tuple(map(str, range(len(train_sizes))))
    return ImageSet(split(train_sizes), split(test_sizes or train_sizes), classes)


def partition_of(data, scheme, clients=3, **changes):
    changes = {"partition": scheme, "clients": clients, "validation": 0.0} | changes
    return make_partition(data, DEFAULTS.model_copy(update=changes))


def all_rows(*splits):
    return sorted(int(row) for split in splits for rows in split for row in rows)


def class_table(split, hands, classes):
    return np.array([[sum(split.labels[rows] == c) for c in range(classes)] for rows in hands])


@given(class_sizes, schemes, st.integers(1, 40), st.floats(0, 0.99), seeds)
def test_every_row_goes_out_once_and_no_client_is_empty(sizes, scheme, clients, share, seed):
    assume(clients <= sum(sizes))
    found = partition_of(labelled(sizes), scheme, clients, validation=share, seed=seed)
    assert all_rows(found.train, found.validation) == list(range(sum(sizes)))
    assert all_rows(found.test) == list(range(sum(sizes)))
    assert len(found.train) == clients
    for train, validation in zip(found.train, found.validation, strict=True):
        assert len(train) >= 1
        assert abs(len(validation) - share * (len(train) + len(validation))) <= 1


@given(class_sizes, schemes, st.integers(1, 12), st.integers(1, 90), seeds)
def test_test_rows_follow_the_training_proportions(sizes, scheme, clients, per_class, seed):
    assume(clients <= sum(sizes))
    data = labelled(sizes, [per_class] * len(sizes))
    found = partition_of(data, scheme, clients, seed=seed)
    exact = class_table(data.train, found.train, len(sizes)) / sizes * per_class
    assert (abs(class_table(data.test, found.test, len(sizes)) - exact) < 1).all()


@given(st.integers(2, 10), st.integers(1, 10), st.integers(1, 25), seeds)
def test_pathological_clients_hold_exactly_their_classes(classes, each, clients, seed):
    assume(each <= classes <= each * clients)
    data = labelled([30] * classes)
    found = partition_of(data, Pathological(classes_per_client=each), clients, seed=seed)
    holds = class_table(data.train, found.train, classes) > 0
    assert (holds.sum(axis=1) == each).all()
    assert np.ptp(holds.sum(axis=0)) <= 1
    assert all_rows(found.train) == list(range(30 * classes))


@given(class_sizes, st.integers(1, 20))
def test_iid_clients_have_equal_sizes(sizes, clients):
    assume(clients <= sum(sizes))
    assert np.ptp([len(rows) for rows in partition_of(labelled(sizes), Iid(), clients).train]) <= 1


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_variance_of_their_distribution(alpha):
    data, clients = labelled([1000] * 300), 10
    found = partition_of(data, Dirichlet(alpha=alpha), clients)
    shares = np.array([np.bincount(data.train.labels[r], minlength=300) for r in found.train]) / 1e3
    assert shares.var() == pytest.approx(
        (clients - 1) / clients**2 / (clients * alpha + 1), rel=0.1
    )


@pytest.mark.parametrize(("alpha", "clients"), [(0.01, 100), (0.1, 1000), (0.001, 10_000)])
def test_extreme_skew_ends_without_an_empty_client(alpha, clients):
    found = partition_of(labelled([5000] * 10, [1000] * 10), Dirichlet(alpha=alpha), clients)
    assert min(map(len, found.train)) >= 1
    assert all_rows(found.train) == list(range(50_000))


def test_the_seed_decides_the_partition():
    data, scheme = labelled([50] * 4), Dirichlet(alpha=0.5)
    first, again, other = (partition_of(data, scheme, seed=seed).to_json() for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("scheme", "clients", "message"),
    [
        (Iid(), 31, "clients=31 is more than the 30"),
        (Pathological(classes_per_client=4), 3, "more than the 3 classes"),
        (Pathological(classes_per_client=1), 2, "only 2 of the 3 classes"),
        (Pathological(classes_per_client=3), 11, "more clients than it has examples"),
    ],
)
def test_impossible_partitions_are_refused(scheme, clients, message):
    with pytest.raises(UsageError, match=message):
        partition_of(labelled([10, 10, 10]), scheme, clients)


def from_file(content, encoding="utf-8", **changes):
    text = content if isinstance(content, str) else json.dumps(content)
    Path("split.json").write_text(text, encoding)
    return json.loads(
        partition_of(labelled([5, 5]), FromFile(path="split.json"), **changes).to_json()
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_taken_as_it_stands_and_its_validation_wins(encoding):
    content = {"train": [[4, 1], []], "validation": [[], [7.0]], "test": [[0], [9, 2]]}
    assert from_file(content | {"alpha": 0.1}, encoding, validation=0.5) == content


@pytest.mark.parametrize("prefix", ["", "client_"])
def test_numbered_clients_are_in_the_order_of_their_numbers(prefix):
    content = {f"{prefix}10": [3], f"{prefix}2": [5, 0], f"{prefix}9": [], "alpha": 0.5}
    found = from_file(content, "utf-16")
    assert found["train"] == [[5, 0], [], [3]]
    assert all_rows(found["test"]) == list(range(10))


@pytest.mark.parametrize(
    "content",
    [
        {"train": {"south": [4, 1], "north": [2]}, "test": {"north": [7]}},
        {"south": {"train": [4, 1]}, "north": {"test": [7], "train": [2]}},
    ],
)
def test_named_clients_keep_their_order_and_their_own_test_rows(content):
    assert from_file(content) == {"train": [[4, 1], [2]], "validation": [[], []], "test": [[], [7]]}
    assert read_client_names(Path("split.json")) == ["south", "north"]


def test_a_file_without_validation_gets_it_from_the_key():
    found = from_file({"train": [[0, 1, 2, 3]], "test": [[0]]}, validation=0.25)
    assert len(found["validation"][0]) == 1
    assert all_rows(found["train"], found["validation"]) == [0, 1, 2, 3]


def test_limits_cap_the_rows_of_a_file():
    limited = DatasetSettings(name="digits", train_limit=5, test_limit=2)
    found = from_file({"train": [[4, 5], [0, 9]], "test": [[1], [2]]}, dataset=limited)
    assert (found["train"], found["test"]) == ([[4], [0]], [[1], []])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ('{"train": [[0]], "train": [[1]]}', "stands twice"),
        ([[0]], "should hold"),
        ({"train": []}, "lists no client"),
        ({"train": [0, 1]}, "one list of row numbers for each client"),
        ({"train": [[0], [0]]}, "training row 0 more than once"),
        ({"train": [[0]], "validation": [[0]]}, "training row 0 more than once"),
        ({"train": [[0], [1]], "test": [[0]]}, 'has 2 clients but "test" 1'),
        ({"train": [[10]]}, "row 10, but the data has rows 0 to 9"),
        ({"train": [[-1]]}, "client 0 holds -1"),
        ({"train": [[0], [1.5]]}, "client 1 holds 1.5"),
        ({"train": [[True]]}, "holds true"),
        ({"train": [[0]], "Test": [[0]]}, "Did you mean test"),
        ({"train": [[]]}, "no client any training row"),
        ({"Train": [[0]]}, 'has "Train", but no "train"'),
        ('{"a": [0], "a": [1]}', '"a" stands twice'),
        ({"a": [0], "b": [0]}, "training row 0 more than once"),
        ({"a": [0], "b": ["1.jpg"]}, 'client b holds "1.jpg"'),
        ({"a": [0], "b": "1,2"}, 'client "b" should have a list'),
        ({"0": 1, "1": 0}, 'client "0" should have a list'),
        ({"a": {"train": [0], "tset": [1]}}, "Did you mean test"),
        ({"train": {"a": [0]}, "val": {"a": [1]}}, '"val" is not a split'),
        ({"train": {"a": [0]}, "test": {"A": [1]}}, 'the client "A", and "train" has not'),
        ({"train": {"a": [0]}, "test": [[1]]}, "should name its clients"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(content, message):
    with pytest.raises(UsageError, match=message):
        from_file(content)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3),
)


@given(st.integers(0, 50), st.integers(0, 3), st.binary(max_size=4))
def test_any_damage_to_a_file_gives_rows_or_a_message(at, lost, inserted):
    whole = b'{"train": [[0, 5], [1]], "validation": [[3], []], "test": [[0], [4]]}'
    Path("split.json").write_bytes(whole[:at] + inserted + whole[at + lost :])
    try:
        found = partition_of(labelled([5, 5]), FromFile(path="split.json"))
    except UsageError as error:
        assert "split.json" in str(error)  # noqa: PT017
    else:
        stated = json.loads(Path("split.json").read_bytes())
        assert all_rows(found.train) == all_rows(stated["train"])


@given(st.dictionaries(st.sampled_from(["train", "validation", "test", "x"]), json_values))
def test_any_json_gives_rows_or_a_message(content):
    Path("split.json").write_text(json.dumps(content))
    try:
        splits = read_partition_file(Path("split.json"))
    except UsageError as error:
        assert "split.json" in str(error)  # noqa: PT017
    else:
        stated = content.get("train", [content.get("x")])  # or x is a client
        assert [rows.tolist() for rows in splits["train"]] == stated


def test_a_runs_partition_file_reproduces_it():
    first = run("first", "validation=0.2")
    base = [word for word in SMALL if not word.startswith(("partition", "clients"))]
    again = run(
        "again",
        "partition=file",
        "partition.path=first/partition.json",
        base=[*base, "strategy=fedapa"],
    )
    assert outcome(again) == outcome(first)


def test_a_client_without_training_rows_is_scored_but_never_sampled():
    content = {"train": [list(range(40)), [], [50]], "test": [[0, 1], [2, 3], []]}
    Path("split.json").write_text(json.dumps(content))
    (record,) = metrics(
        run("run", "partition=file", "partition.path=split.json", base=["rounds=1"])
    )
    assert (record["sampled"], record["failed"]) == (2, 0)
    assert [value is None for value in record["client_accuracy"]] == [False, False, True]


def test_a_file_that_disagrees_with_clients_is_refused(capsys):
    Path("split.json").write_text('{"train": [[0], [1]]}')
    message = refusal(capsys, "run", "partition=file", "partition.path=split.json", "clients=3")
    assert "clients=3" in message
    assert "lists 2" in message
