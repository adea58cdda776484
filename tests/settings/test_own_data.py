"""The defaults and the checks of the keys for a user's own data."""

import pytest

from fedweave.conf.compose import compose_settings, parse_overrides
from fedweave.errors import UsageError
from tests.support.images import write_digits

FOLDER = ("dataset=folder", "dataset.path=data")


@pytest.mark.parametrize(
    ("given", "scheme"),
    [
        ("", "iid"),
        ("partition.groups=2", "iid"),
        ("partition.alpha=0.5", "dirichlet"),
        ("partition.balance=true", "dirichlet"),
        ("partition=dirichlet", "dirichlet"),
        ("partition=pathological", "pathological"),
        ("experiment=fedapa_paper", "dirichlet"),
    ],
)
def test_own_data_without_sites_gets_no_skew_unless_asked(given, scheme):
    write_digits(lambda row, label: f"{label}/{row}.png", 30)
    assert compose_settings([*FOLDER, *given.split()]).partition.name == scheme


def test_a_benchmark_keeps_its_label_skew():
    assert compose_settings([]).partition.name == "dirichlet"


@pytest.mark.parametrize("pattern", [r"^(\w{2,3})_[a-z]", r"p(\d+)${x}", "a,b"])
def test_a_group_pattern_is_taken_as_typed(pattern):
    words = [*FOLDER, "partition=iid", f"dataset.group_pattern={pattern}"]
    assert parse_overrides(words).as_dict()["dataset"]["group_pattern"] == pattern


@pytest.mark.parametrize("pattern", ["(a", "*.png", "a{99999999999999999999}"])
def test_a_group_pattern_must_be_a_regular_expression(pattern):
    with pytest.raises(UsageError, match=r"dataset\.group_pattern=.* a regular expression"):
        compose_settings([*FOLDER, f"dataset.group_pattern={pattern}"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("fold=0", "fold has no effect without folds"),
        ("folds=3", "needs a fold from 0 to 2"),
        ("folds=3 fold=3", "needs a fold from 0 to 2"),
        ("folds=3 fold=0 dataset=devices", "folds is for simulations"),
        ("folds=3 fold=0 partition.merge=true", "folds and partition.merge"),
        ("folds=3 fold=0 partition=file partition.path=rows.json", "folds and partition=file"),
        ("folds=3 fold=0 dataset=folder dataset.test_share=0.5", "folds and dataset.test_share"),
    ],
)
def test_folds_are_refused_where_they_cannot_choose_the_test_images(given, message):
    with pytest.raises(UsageError, match=message):
        compose_settings(given.split())


@pytest.mark.parametrize("typed", ["[fold,7]", "'fold, 7'"])
def test_what_to_ignore_is_a_list_of_names(typed):
    settings = parse_overrides([*FOLDER, f"dataset.ignore={typed}"])
    assert settings.dataset.ignore == ["fold", "7"]
