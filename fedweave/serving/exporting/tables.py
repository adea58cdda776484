"""Makes an ONNX file take a table's raw columns, each as an input of its name."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto, helper

from fedweave.datasets.encoding.encoding import BUCKETS, COLUMN_LIMIT, Feature, Scale
from fedweave.datasets.tables.cells import MISSING, tidy
from fedweave.datasets.tables.kinds import category_name
from fedweave.datasets.tables.missing_codes import codes_of, is_number, pattern_of
from fedweave.serving.exporting.front import Feed, Front, Steps
from fedweave.serving.readers.base import Batches

FORMS = {
    "number": "double; NaN if missing; 1 for yes and 0 for no; a time of day in hours",
    "date": "double; days since 1970-01-01; NaN if missing",
    "category": "string; empty if missing",
    "code": "string; empty if missing",
}
SPACE = r"[\s\p{Z}]"
NEW_CATEGORY = "never seen before"
FEWEST_ROWS = 8
DAYS = (-25_000, 45_000)  # of made-up dates


class TableFront(Front):
    opset = 20  # the first with RegexFullMatch

    def inputs(self) -> list[ValueInfoProto]:
        types = {False: TensorProto.DOUBLE, True: TensorProto.STRING}
        return [
            helper.make_tensor_value_info(each.name, types[_is_text(each)], ["count"])
            for each in self._features
        ]

    def prepare(self, steps: Steps) -> str:
        second_axis, parts = steps.constant([1]), []
        for each in self._features:
            column = steps.add("Unsqueeze", each.name, second_axis)
            encode = self._categories if _is_text(each) else _numbers
            codes = codes_of(each.name, self.model.reader.usual_dataset())
            values, is_missing = encode(steps, column, each, codes)
            parts += [*values, *[is_missing] * each.flags_missing]
        floats = (steps.add("Cast", each, to=TensorProto.FLOAT) for each in parts)
        return steps.add("Concat", *floats, axis=1)

    def metadata(self) -> dict[str, object]:
        return {
            "columns": {
                each.name: {"kind": each.kind, "form": FORMS[each.kind]}
                | ({"categories": each.categories} if each.categories else {})
                for each in self._features
            }
        }

    def trials(self) -> Iterator[Feed]:
        random = np.random.default_rng(0)
        count = FEWEST_ROWS + 2 * max(len(each.categories) for each in self._features)
        feed = {each.name: _some_values(each, count, random) for each in self._features}
        yield feed
        yield {name: values[:1] for name, values in feed.items()}

    def as_predict_reads(self, feed: Feed, prepared: NDArray[Any]) -> Batches:
        dates = {
            each.name: feed[each.name].astype("timedelta64[D]") + np.datetime64("1970-01-01")
            for each in self._features
            if each.kind == "date"
        }
        return self.model.reader.read(feed | dates)

    @property
    def _features(self) -> list[Feature]:
        encoding = self.model.reader.model.encoding
        assert encoding
        return [each for each in encoding.features if each.width]

    def _categories(
        self, steps: Steps, column: str, feature: Feature, codes: list[str]
    ) -> tuple[list[str], str]:
        """Return the inputs of a column of text, and where it is missing."""
        is_exact = bool(self.model.reader.model.reading.get("exact_names"))

        def matches(pattern: str) -> str:
            return steps.add("RegexFullMatch", column, pattern=f"{SPACE}*(?:{pattern}){SPACE}*")

        usual = "" if feature.kind == "code" else MISSING
        is_missing = matches(f"(?i:{usual}|{pattern_of(codes)})")
        if not feature.is_hashed:
            return [matches(_spellings(name, is_exact)) for name in feature.categories], is_missing
        is_given = steps.add("Not", is_missing)
        halves = _buckets(steps, feature.name, is_exact)
        return [steps.add("And", each, is_given) for each in halves], is_missing


def _is_text(feature: Feature) -> bool:
    return feature.kind in ("category", "code")


def _numbers(
    steps: Steps, column: str, feature: Feature, codes: list[str]
) -> tuple[list[str], str]:
    """Return the input of a column of numbers, and where it is missing. Infinity is, too."""
    is_void = steps.add("IsInf", column)
    for code in filter(is_number, codes):
        is_code = steps.add("Equal", column, steps.constant(float(code), float))
        is_void = steps.add("Or", is_void, is_code)
    given = steps.add("Where", is_void, steps.constant(np.nan, float), column)
    scales = filter(None, [feature.scale])
    values = [steps.standardize(given, s.centre, s.deviation, COLUMN_LIMIT) for s in scales]
    return values, steps.add("IsNaN", given)


def _buckets(steps: Steps, texts: str, is_exact: bool) -> list[str]:
    """Do what `buckets_of` does. Only the locale C is on every machine, and it lowers A to Z."""
    add, constant = steps.add, steps.constant
    if not is_exact:
        texts = add("StringNormalizer", texts, case_change_action="LOWER", locale="C")
    hashed = add("MurmurHash3", texts, domain="com.microsoft", seed=0, positive=1)
    hashed = add("Unsqueeze", add("Cast", hashed, to=TensorProto.INT64), constant([1]))
    size, slots = constant(BUCKETS), constant(np.arange(BUCKETS))
    halves = hashed, add("Div", hashed, size)
    return [add("Equal", add("Mod", each, size), slots) for each in halves]


def _spellings(name: str, is_exact: bool) -> str:
    """Return a pattern for the texts that `category_name` turns into this name."""
    if is_exact:
        return f"{SPACE}+".join(map(_literal, name.split(" ")))
    if number := re.fullmatch(r"(-?)([0-9]+)", name):
        return rf"{number[1] or '[+]?'}0*{number[2]}(?:[.,]00?)?\.*"

    def alternatives(part: str) -> str:
        forms = map(_literal, (part, *_other_forms().get(part, ())))
        return f"{SPACE}+" if part == " " else f"(?:{'|'.join(forms)})"

    return rf"(?i:{''.join(map(alternatives, re.findall('ss|.', name)))})\.*"


def _literal(text: str) -> str:
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in text)


@cache
def _other_forms() -> dict[str, list[str]]:
    """List the characters that a category's name has in another form, such as ß, ² and ’."""
    forms = defaultdict(list)
    for character in map(chr, (*range(0xA0, 0x2300), *range(0xFF01, 0xFFEF))):
        if (plain := category_name(tidy(character))) != character.lower():
            forms[plain].append(character)
    return forms


def _some_values(feature: Feature, count: int, random: np.random.Generator) -> NDArray[Any]:
    """Make up a column with every category, and with values that are missing, new or absurd."""
    if _is_text(feature):
        names = [*feature.categories, NEW_CATEGORY, "7"]
        texts = [*names, *(name.upper() for name in names if name.isascii()), "", "?"]
        return random.permutation(np.resize(np.array(texts, object), count))
    scale, standard = feature.scale or Scale(), random.standard_normal(count)
    standard[:2] = np.nan, 2 * COLUMN_LIMIT
    values: NDArray[np.float64] = random.permutation(standard) * scale.deviation + scale.centre
    return values.round().clip(*DAYS) if feature.kind == "date" else values
