"""Splits and partitions of tables, under every task."""

import csv
from pathlib import Path

import numpy as np
import pytest

from fedweave.cli.main import main
from fedweave.conf.compose import compose_settings
from fedweave.core.metrics import METRICS
from fedweave.datasets.partitions.partitioners import make_partition
from fedweave.datasets.partitions.run_split import load_partitioned
from tests.support.runs import metrics, outcome, refusal, run, summary

TABLE = ("dataset=table", "dataset.path=data.csv")
TARGETS = {"classes": "sick", "labels": "[cough,rash]", "regression": "score"}


def people(count=600, seed=0):
    random = np.random.default_rng(seed)
    a, b = random.standard_normal((2, count)).round(4)
    return {
        "a": a,
        "b": 50 + 10 * b,
        "ward": random.choice(["east", "west"], count),
        "sick": np.where(a + b > 0, "yes", "no"),
        "cough": (a > 0).astype(int),
        "rash": (b > 1.3).astype(int),
        "score": (100 + 20 * a + random.standard_normal(count)).round(2),
    }


def save(task, columns, rows=slice(None)):
    """Write the table without the other tasks' targets, and return the keys that read it."""
    others = {"sick", "cough", "rash", "score"} - set(TARGETS[task].strip("[]").split(","))
    kept = {name: values[rows] for name, values in columns.items() if name not in others}
    with open("data.csv", "w", newline="") as file:  # noqa: PTH123
        csv.writer(file).writerows([kept, *zip(*kept.values(), strict=True)])
    return *TABLE, f"dataset.label_column={TARGETS[task]}"


def dealt(*words):
    """Each client's rows of the file, for training, validation and test."""
    settings = compose_settings(words)
    partition = make_partition(data := load_partitioned(settings), settings)
    train, test = (split.identities["position"] for split in (data.train, data.test))
    parts = (train, partition.train), (train, partition.validation), (test, partition.test)
    return [[positions[rows] for rows in clients] for positions, clients in parts]


def splits(*words):
    return list(map(np.concatenate, dealt(*words)))


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("words", [(), ("folds=4", "fold=1"), ("partition=dirichlet",)])
def test_every_row_is_used_once_and_a_patient_in_one_split(task, words):
    columns = people() | {"patient": np.arange(600) // 3}
    parts = splits(*save(task, columns), *words)
    assert sorted(np.concatenate(parts)) == list(range(600))
    patients = [set(rows // 3) for rows in parts]
    assert all(patients)
    assert sum(map(len, patients)) == 200


@pytest.mark.parametrize("task", TARGETS)
def test_sites_become_clients_and_a_stated_split_is_kept(task):
    site, split = np.arange(600) // 200, np.array(["train"] * 4 + ["val", "test"] * 1)
    columns = people() | {"site": np.array(list("abc"))[site], "split": np.tile(split, 100)}
    for clients, remainders in zip(
        dealt(*save(task, columns)), ([0, 1, 2, 3], [4], [5]), strict=True
    ):
        for client, rows in enumerate(clients):
            wanted = (site == client) & np.isin(np.arange(600) % 6, remainders)
            assert sorted(rows) == np.flatnonzero(wanted).tolist()


def test_the_test_rows_have_the_targets_in_proportion():
    columns = people()
    test = splits(*save("regression", columns))[2]
    tenths = columns["score"].argsort().argsort() // 60
    assert np.abs(np.bincount(tenths[test]) - 12).max() <= 1
    test = splits(*save("labels", columns))[2]
    assert columns["rash"][test].sum() == pytest.approx(columns["rash"].sum() / 5, abs=1)


def test_dirichlet_skews_a_regression_and_iid_does_not(capsys):
    words = *save("regression", columns := people()), "clients=4"
    spreads = [
        np.std([columns["score"][rows].mean() for rows in dealt(*words, scheme)[0]])
        for scheme in ("partition=iid", "partition=dirichlet")
    ]
    assert spreads[0] < 1.5 < 5 < spreads[1]
    assert "needs classes" in refusal(capsys, "run", *words, "partition=pathological")


def test_the_order_of_rows_and_columns_does_not_choose_the_test_rows():
    columns, order = people(), np.random.default_rng(1).permutation(600)
    first = splits(*save("classes", columns))[2]
    second = splits(*save("classes", dict(reversed(columns.items())), order))[2]
    assert set(first) == set(order[second])


def test_rows_that_were_copied_stay_together():
    copied = np.arange(600) % 200
    train, validation, test = (
        set(copied[rows]) for rows in splits(*save("classes", people(), copied))
    )
    assert len(train) + len(validation) + len(test) == 200
    assert len(test) == 40


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_rows_that_are_equal_by_chance_are_different_people(is_one_hot):
    answers = np.random.default_rng(0).integers(3, size=(2, 600))
    columns = {f"q{at}": each for at, each in enumerate(answers)}
    if is_one_hot:
        columns = {
            f"{name}_{n}": (q == n).astype(int) for name, q in columns.items() for n in range(3)
        }
    words = save("classes", columns | {"sick": np.where(answers.sum(axis=0) > 2, "yes", "no")})
    train, _, test = splits(*words)
    assert len(test) == 120
    kinds = 3 * answers[0] + answers[1]
    assert set(kinds[train]) == set(kinds[test]) == set(range(9))


def test_pupils_of_one_school_with_one_score_are_different_people():
    """The school's columns depend on each other, so they tell less than they seem to."""
    random, school = np.random.default_rng(0), np.arange(600) % 30
    columns = {f"x{at}": random.integers(100, size=30)[school] for at in range(5)}
    train, _, test = splits(*save("regression", columns | {"score": random.integers(70, size=600)}))
    assert set(school[test]) <= set(school[train])


@pytest.mark.parametrize("names_test", [False, True])
def test_a_limit_takes_its_share_of_each_site_of_a_sorted_table(names_test):
    columns = people() | {"site": np.repeat(list("abc"), [300, 200, 100])}
    splits = np.resize(["train"] * 3 + ["val", "test"], 600)
    columns |= {"split": splits} if names_test else {}
    words = *save("regression", columns), "dataset.train_limit=120", "dataset.test_limit=30"
    train, validation, test = parts = dealt(*words)
    held = list(map(np.concatenate, zip(train, validation, strict=True)))
    assert [len(rows) for rows in held] == pytest.approx([60, 40, 20], abs=1)
    assert [len(rows) for rows in test] == pytest.approx([15, 10, 5], abs=1)
    assert [set(columns["site"][rows]) for rows in held] == [{"a"}, {"b"}, {"c"}]
    assert not names_test or set(splits[np.concatenate(validation)]) == {"val"}
    run("out", "rounds=1", base=words)
    for again in (("out=out",), ("partition=file", "partition.path=out/partition.json")):
        np.testing.assert_equal(dealt(*words, *again), parts)


def test_copies_are_not_called_subjects(capsys):
    words = save("classes", people(), np.repeat(np.arange(100), 2))
    run("out", "rounds=1", "clients=1", base=words)
    assert "rests on 40 test rows in 20 groups of copies" in capsys.readouterr().out


def test_the_digest_knows_the_names_of_categories():
    columns, digests = people(), set()
    for west in ("west", "south"):
        words = save("classes", columns | {"ward": np.char.replace(columns["ward"], "west", west)})
        digests.add(load_partitioned(compose_settings([*words, "dataset.test_share=0"])).digest)
    assert len(digests) == 2


@pytest.mark.parametrize("task", ["labels", "regression"])
def test_partition_shows_who_holds_what(task, capsys):
    words = *save(task, columns := people()), "clients=3", "validation=0", "dataset.test_share=0"
    assert main(["partition", *words, "out=shown"]) == 0
    lines = capsys.readouterr().out.splitlines()
    (total,) = (line.split()[4:] for line in lines if line.split()[:1] == ["all"])
    held = [columns["cough"].sum(), columns["rash"].sum()] if task == "labels" else [60] * 10
    assert list(map(int, total)) == pytest.approx(held, abs=task == "regression")
    assert any(line.startswith("Read 600 rows of 3 columns") for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "key", "low", "high"),
    [("classes", "accuracy", 0.9, 1), ("labels", "auroc", 0.95, 1), ("regression", "rmse", 0.5, 5)],
)
def test_a_run_learns_each_task_with_a_newcomer(task, key, low, high, capsys):
    words = save(task, people() | {"site": np.array(list("abcd")).repeat(150)})
    found = summary(run("out", "rounds=8", "partition.newcomers=0.25", base=words))
    assert found["task"] == task
    assert low < found[f"selected_{key}"] <= high
    score = metrics(Path("out"))[found["selected_round"] - 1][f"newcomer_{key}"]
    assert f"in no other score, have {METRICS[key].describe(score)}." in capsys.readouterr().out


def test_measurements_under_another_source_are_sent_to_dataset_table(capsys):
    Path("rows.csv").write_text("age,label\n50,ill\n60,well\n")
    for source in ("digits", "folder"):
        assert main(["run", f"dataset={source}", "dataset.path=rows.csv"]) == 2
        assert "dataset=table" in capsys.readouterr().err


@pytest.mark.slow
def test_a_resumed_run_has_the_same_bits_and_init_tests_on_nothing_trained():
    words = *save("regression", columns := people(), slice(400)), "clients=2"
    straight, resumed = (run(out, f"rounds={n}", base=words) for out, n in (("a", 2), ("b", 1)))
    assert main(["resume", "b", "rounds=2"]) == 0
    assert outcome(resumed) == outcome(straight)
    train, validation, test = splits(*words)
    save("regression", columns)
    later = set(splits(*words, "init=a")[2])
    assert later >= set(test)
    assert later.isdisjoint([*train, *validation])
