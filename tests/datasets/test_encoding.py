"""Scales and categories that are agreed from sums, against numpy on the pooled rows."""

import math
from statistics import fmean, pstdev

import numpy as np
import pytest

from fedweave.datasets.encoding.agreement import agree, agree_privately
from fedweave.datasets.encoding.encoding import Encoding
from fedweave.datasets.encoding.questions import Details, Magnitudes, Sample, Schema, Survey
from fedweave.datasets.tables.table import Column
from fedweave.errors import UsageError


def column(values):
    if not any(isinstance(each, str) for each in values):
        return Column("number", np.array(values, np.float64))
    names = tuple(dict.fromkeys(filter(None, values)))
    codes = {name: code for code, name in enumerate(names)}
    return Column("category", np.array([codes.get(each, -1) for each in values]), names)


def site(units=None, **values):
    columns = {name: column(each) for name, each in values.items()}
    schema = Schema(kinds={name: each.kind for name, each in columns.items()})
    rows = len(next(iter(values.values())))
    return Sample(schema, np.arange(rows) if units is None else np.array(units), columns)


def summed(sites):
    def ask(question):
        answers = [question.contribute(each) for each in sites]
        return {name: sum(each[name] for each in answers) for name in answers[0]}

    return ask


def agreed(*sites):
    return agree(sites[0].schema, summed(sites))


def scale_of(values):
    (feature,) = agreed(*(site(x=part) for part in np.array_split(values, 3))).features
    return feature.scale


@pytest.mark.parametrize(
    ("centre", "deviation"), [(0, 1), (1e9, 1), (-54, 9), (3e-21, 1e-21), (6e23, 1e22)]
)
def test_a_scale_is_the_pooled_mean_and_deviation(centre, deviation):
    values = np.random.default_rng(0).normal(centre, deviation, 300)
    scale = scale_of(values)
    assert scale.centre == pytest.approx(fmean(values), abs=1e-5 * deviation)
    assert scale.deviation == pytest.approx(pstdev(values), rel=1e-5, abs=0)


@pytest.mark.parametrize("absurd", [0, -1, 1e15, 1e300, -np.inf])
def test_an_absurd_value_does_not_move_a_scale(absurd):
    values = np.random.default_rng(0).normal(1e9, 1, 300)
    assert scale_of(np.append(values, absurd)) == scale_of(values)


def test_a_rare_flag_and_a_constant_stay_small_and_apart():
    encoding = agreed(site(flag=[1] * 3 + [0] * 997, same=[7.3] * 1000))
    inputs = encoding.encode({"flag": column([0, 1, 1e30]), "same": column([7.3, 8, -1e300])}, 3)
    zero = -0.003 / math.sqrt(0.003 * 0.997)
    assert inputs == pytest.approx(np.array([[zero, 0], [10, 0.7 / 7.3], [10, -10]]), abs=1e-6)


def test_the_order_of_rows_and_sites_changes_no_bit():
    random = np.random.default_rng(1)
    values = random.lognormal(0, 3, 900) * random.choice([-1, 1], 900)
    assert scale_of(values) == scale_of(random.permutation(values))


def test_only_categories_that_are_common_at_a_site_are_named():
    first = site(c=["b"] * 5 + ["rare"] * 4 + [None], x=[np.nan, *range(9)])
    second = site(c=["größe " * 20] * 6 + ["rare"] * 4, x=range(10))
    one_person = site(units=[0] * 9, c=["secret"] * 9, x=range(9))
    encoding = agreed(first, second, one_person)
    assert encoding.features[0].categories == ("b", "größe " * 20)
    inputs = encoding.encode({"c": column(["new", "b", None])}, 3)  # and x is absent
    assert inputs.tolist() == [[0, 0, 0, 0, 1], [1, 0, 0, 0, 1], [0, 0, 1, 0, 1]]
    assert Encoding.model_validate_json(encoding.model_dump_json()) == encoding


@pytest.mark.parametrize("question", [Survey(), Details(windows=[], cells=9, name_bytes=32)])
def test_nothing_that_a_site_sends_depends_on_a_rare_category(question):
    one, other = (
        question.contribute(site(c=["common"] * 9 + rare))
        for rare in (["hiv"] * 4, ["a", "b", "c", "a much longer name"])
    )
    assert all(np.array_equal(one[name], other[name]) for name in one)


def test_a_table_of_votes_grows_until_it_can_be_read():
    names = [f"name {at}" for at in range(120)]
    values = [name for at, name in enumerate(names) for _ in range(5 + (at < 100))]
    encoding = agreed(site(**{f"c{at}": values for at in range(12)}))
    assert {each.categories for each in encoding.features} == {tuple(sorted(names[:100]))}


def test_too_few_values_are_not_given_away_by_their_mean():
    few, many = agreed(site(few=[123.0] + [np.nan] * 9, many=range(10))).features
    assert (few.scale, many.scale.centre) == (None, 4.5)
    with pytest.raises(UsageError, match="min_subjects"):
        agreed(site(c=list("abcdefgh")))


def test_channels_and_targets_are_scaled_each_by_itself():
    random, schema = np.random.default_rng(2), Schema(channels=2, targets=1)
    signals = (random.normal(size=(40, 2, 16)) * [[1e-3], [50]] + [[0], [1000]]).astype(np.float32)
    targets = random.normal(1e9, 1, (40, 1))
    encoding = agreed(Sample(schema, np.arange(40), {}, signals, targets))
    inputs, scaled = encoding.encode_signals(signals), encoding.scale_targets(targets)
    assert [*inputs.mean((0, 2)), scaled.mean()] == pytest.approx([0, 0, 0], abs=1e-4)
    assert [*inputs.std((0, 2)), scaled.std()] == pytest.approx([1, 1, 1], abs=1e-4)


@pytest.mark.parametrize("unit", ["record", "client"])
def test_one_unit_moves_the_private_answer_by_at_most_its_sensitivity(unit):
    question = Magnitudes(origins={0: 0.0, 1: 5.0}, noise=1.0, unit=unit)
    subject = {"x": [1e30] * 50, "y": [-3.0] * 50}
    others = {"x": [1.0, 2.0], "y": [3.0, 4.0]} if unit == "record" else {"x": [], "y": []}
    before = question.contribute(site(units=np.arange(len(others["x"])), **others))
    units = [*range(len(others["x"])), *[len(others["x"])] * 50] if unit == "record" else None
    after = question.contribute(site(units, **{n: others[n] + subject[n] for n in subject}))
    change = np.linalg.norm(after["magnitudes"] - before["magnitudes"])
    assert change == pytest.approx(question.deviation)


def privately(sample, noise):
    random = np.random.default_rng(3)

    def ask(question):
        counts = question.contribute(sample)["magnitudes"]
        return {"magnitudes": random.normal(counts, question.deviation)}, question.deviation

    return agree_privately(sample.schema, ask, noise, "record")


def test_noised_scales_need_no_bounds_and_name_no_category():
    random = np.random.default_rng(4)
    values = {"tiny": (0, 1e-9), "weight": (70, 15), "year": (2015, 6)}
    values = {name: random.normal(*each, 5000) for name, each in values.items()}
    sample = site(**values, c=["common"] * 5000)
    encoding = privately(sample, noise=5.0)
    inputs = encoding.encode(sample.columns, 5000)
    assert "common" not in encoding.model_dump_json()
    assert inputs[:, :65].sum(axis=1).tolist() == [2] * 5000
    assert np.abs(inputs[:, 65::2].mean(axis=0)).max() < 1
    assert all(0.3 < each < 2 for each in inputs[:, 65::2].std(axis=0))


def test_noise_that_hides_every_column_is_refused():
    with pytest.raises(UsageError, match="larger ε"):
        privately(site(x=range(20)), noise=50.0)
