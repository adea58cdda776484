"""Reads dates, with or without a time, as days since 1970 in UTC."""

import re
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc

from fedweave.datasets.tables.cells import LETTER, Cells, Floats, floats, groups, matches
from fedweave.datasets.tables.notation import Readings
from fedweave.datasets.tables.numbers import TIME, hours

MONTHS = (
    *("jan(uary?|v|vier)?|ene(ro)?", "feb(ruary?|rero)?|févr?(ier)?", "mar(ch|s|zo)?|märz?|mrz"),
    *("apr(il)?|avr(il)?|abr(il)?", "mayo?|mai", "jun(e|io?)?|juin", "jul(y|io?)?|juil(let)?"),
    *("aug(ust)?|août|ago(sto)?", "sep(t|tember|tembre|tiembre)?", "o[ck]t(ober|obre|ubre)?"),
    *("nov(ember|embre|iembre)?", "de[cz](ember)?|déc(embre)?|dic(iembre)?"),
)
MONTH = re.compile("|".join(f"(?P<m{n}>{each})" for n, each in enumerate(MONTHS, 1)), re.IGNORECASE)
PART = rf"\d{{1,4}}|{LETTER}{{3}}{LETTER}*"
GAP = r"(?:st|nd|rd|th)?(?:[-/.,年月] ?| )"
DATE = (
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<a>{PART}){GAP}(?P<b>{PART})(?:{GAP}(?P<c>\d{{1,4}})[.日]?)?"
    rf"(?:(?:t|,? ){TIME} ?(?:z|utc|gmt)?(?:(?P<zone>[-+]\d\d):?(?P<offset>\d\d)?)?)?"
)
RUN_TOGETHER = r"^(\d\d?)([A-Za-z]{3})(\d+)|^((?:19|20)\d\d)(\d\d)(\d\d)$"  # 31JAN2020, 20200131
SERIAL = r"[1-6]\d{4}(\.\d+)?"  # a spreadsheet's count of days, from 1927 to 2091
SERIAL_OF_1970 = 25569
LAST_SHORT_YEAR = 2035  # so 35 is 2035, and 36 is 1936
DOUBTFUL_YEARS = 8  # up to that one; births in them are sooner of the last century


class Dates(Readings):
    NAMES = ("day_first", "month_first")
    QUESTION = "whether the day or the month comes first"
    MAY_MIX = False

    short_years: Floats  # those of two digits

    @classmethod
    def of(cls, cells: Cells, last_year: int = LAST_SHORT_YEAR) -> Self:
        texts = pc.replace_substring_regex(cells.texts, RUN_TOGETHER, r"\1\4-\2\5-\3\6")
        parts = groups(texts, DATE)
        a, b, c = (floats(parts[name], matches(parts[name], r"\d+")) for name in "abc")
        named_a, named_b = _months(parts["a"]), _months(parts["b"])
        has_two, is_short = matches(parts["c"], ""), matches(parts["c"], r"\d\d")
        year = np.where(is_short, last_year - (last_year - c) % 100, c)
        plain = _first_of(
            _days(a, np.fmin(b, named_b), np.where(has_two, 1, c)),
            _days(year, named_b, a),
            _days(year, named_a, b),
            _days(np.where(has_two, b, np.nan), np.fmin(a, named_a), np.ones_like(a)),
            floats(cells.texts, cells.matches(SERIAL)) - SERIAL_OF_1970,
        )
        time = (np.nan_to_num(hours(parts)) - _zone(parts)) / 24
        orders = (_days(year, b, a), _days(year, a, b))
        dates = cls(cells, *(_first_of(plain, each) + time for each in orders))
        dates.short_years = c[is_short & (np.nan_to_num(a) < 100) & dates.is_valid]
        return dates

    def usual(self) -> set[str]:
        is_dotted = self.cells.matches(r"\d+\. ?\d+\..*")[self.is_valid].all()
        return {"day_first"} if is_dotted else set()

    @property
    def straddles_centuries(self) -> bool:
        """Whether neighbouring years of two digits would be read a century apart."""
        years, last = np.unique(self.short_years), LAST_SHORT_YEAR % 100
        late, early = years[years <= last], years[years > last]
        if not (len(late) and len(early) and late[-1] > last - DOUBTFUL_YEARS):
            return False
        # The century turns in a wide gap between the years, if they have one.
        widest = np.diff([*early, *(late + 100)]).max()
        return bool(early[0] - late[-1] < max(widest, 10))


def _months(texts: Any) -> Floats:
    encoded = texts.dictionary_encode()
    found = map(MONTH.fullmatch, encoded.dictionary.to_pylist())
    numbers = [int(str(each.lastgroup)[1:]) if each else np.nan for each in found]
    return np.asarray(np.take(numbers, encoded.indices.to_numpy()), float)


def _days(year: Floats, month: Floats, day: Floats) -> Floats:
    """Count the days since 1970, with NaN for a date that the calendar lacks."""
    is_valid = (year >= 1800) & (month >= 1) & (month <= 12) & (day >= 1)
    months = np.where(is_valid, (year - 1970) * 12 + month - 1, 0).astype(np.int64)
    start, end = (
        each.astype("M8[M]").astype("M8[D]").astype(float) for each in (months, months + 1)
    )
    return np.where(is_valid & (day <= end - start), start + day - 1, np.nan)


def _zone(parts: dict[str, Any]) -> Floats:
    whole, minutes = (
        np.nan_to_num(floats(parts[name], ~matches(parts[name], ""))) for name in ("zone", "offset")
    )
    return whole + np.copysign(minutes / 60, whole)


def _first_of(*choices: Floats) -> Floats:
    return np.select([np.isfinite(each) for each in choices], choices, np.nan)
