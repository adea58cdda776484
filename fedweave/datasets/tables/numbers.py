"""Reads numbers as people write them: with either decimal mark, thousands, units and bounds."""

from typing import Any, Self

import numpy as np
import pyarrow.compute as pc

from fedweave.datasets.tables.cells import LETTER, Cells, Floats, Mask, floats, groups, matches
from fedweave.datasets.tables.notation import Readings

PLAIN = r"-?(\d+(\.\d+)?)(e[-+]?\d+)?"
CURRENCY = r"(?:us|r|a|c)?[$£¥₠-₿]|(?-i:USD|EUR|GBP|CHF|JPY|CNY|INR)"
KNOWN_UNIT = rf"%|‰|°[cf]?|{CURRENCY}|[kmµ]?g|[kcm]m|ml|lbs?|mmhg|bpm"
# A letter straight after the digits makes a name such as 2a, or a slip such as 7O.
UNIT = rf"{KNOWN_UNIT}|(?: |{LETTER}){LETTER}(?:{LETTER}|[/²³.])*"
NUMBER = (
    rf"(?P<bound>[<>]=?|[≤≥~≈])? ?(?P<open>\()?(?P<sign>[-+–])? ?(?P<currency>{CURRENCY})? ?"
    r"(?P<inner>[-(])?(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<exponent>e[-+]?\d+)?"
    rf"(?P<last>-)? ?(?P<unit>{UNIT})?(?P<close>\))?"
)
TIME = r"(?P<hour>\d{1,3}):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
YES = "true|yes|y|t|wahr|ja|vrai|oui|verdadero|s[ií]|sim|vero"
NO = "false|no|n|f|falsch|nein|nee|faux|non|falso|não"
BIT = r"[01]([.,]0+)?"


class Numbers(Readings):
    NAMES = ("decimal_point", "decimal_comma")
    QUESTION = "whether its mark is for decimals or for thousands"
    MAY_MIX = True

    how = "numbers"
    units: Any = None  # of each text, unless all are plain
    is_bound: Mask | bool = False

    @classmethod
    def of(cls, cells: Cells) -> Self:
        is_given = cells.has_quantity
        is_plain = cells.matches(PLAIN)
        if (is_plain | ~is_given).all():
            values = floats(cells.texts, is_plain)
            is_open = cells.matches(r"-?[1-9]\d{0,2}\.\d{3}") & bool(cells.sheet.separator)
            whole = np.where(cells.matches(r"[^.]*"), values, np.nan)
            return cls(cells, values, np.where(is_open, np.round(values * 1000), whole))
        for how, read in (("yes or no", _bits), ("times in hours", _times)):
            if (found := read(cells)) is not None:
                numbers = cls(cells, found, found)
                numbers.how = how
                return numbers
        none = np.full(len(cells.texts), np.nan)
        return cls._decorated(cells) if cells.has_digits else cls(cells, none, none)

    @classmethod
    def _decorated(cls, cells: Cells) -> Self:
        parts = groups(cells.texts, NUMBER)
        signs = _joined(*(parts[name] for name in ("open", "sign", "inner", "last", "close")))
        sign = np.select([matches(signs, r"\+?"), matches(signs, r"[-–]|\(\)")], [1, -1], np.nan)
        written = _joined(parts["currency"], parts["unit"])
        units = pc.replace_substring_regex(pc.utf8_lower(written), r"^ |([a-z]{2})s$", r"\1")
        # Another word is a unit only if most rows have it. `01. Mai` was a number once.
        which = units.dictionary_encode().indices.to_numpy()
        uses = np.bincount(which, cells.counts * cells.has_quantity)
        sign[~matches(written, f" ?({KNOWN_UNIT})?") & (2 * uses[which] <= uses.sum())] = np.nan
        numbers = cls(cells, *(sign * _unsigned(parts, *marks) for marks in (".,", ",.")))
        numbers.units = units
        numbers.is_bound = ~matches(parts["bound"], "") & numbers.is_valid
        return numbers

    def usual(self) -> set[str]:
        has_comma = (self.cells.matches(".*,.*") & self.is_valid).any()
        is_english = self.cells.sheet.separator in ("", ",", " ")
        return {"decimal_point"} if is_english and not has_comma else set()


def hours(parts: dict[str, Any]) -> Floats:
    """Convert the groups of `TIME`."""
    hour, minute, second = (
        floats(parts[name], ~matches(parts[name], "")) for name in ("hour", "minute", "second")
    )
    on_dial = hour % 12 + 12 * matches(parts["half"], "pm")
    hour = np.where(matches(parts["half"], "") | (hour > 12), hour, on_dial)
    return hour + minute / 60 + np.nan_to_num(second) / 3600


def _bits(cells: Cells) -> Floats | None:
    # F and N are no pair, and so are names.
    has_two_pairs = cells.matches("[tf]").any() and cells.matches("[yn]").any()
    if has_two_pairs or not cells.matches(f"{YES}|{NO}|{BIT}")[cells.has_quantity].all():
        return None
    return np.where(cells.has_quantity, cells.matches(f"{YES}|1.*"), np.nan)


def _times(cells: Cells) -> Floats | None:
    if 2 * cells.matches(TIME).sum() <= cells.has_quantity.sum():
        return None
    return hours(groups(cells.texts, TIME))


def _unsigned(parts: dict[str, Any], decimal: str, thousands: str) -> Floats:
    grouped = rf"[1-9]\d{{0,2}}([{thousands} ']\d{{3}})+|[1-9]\d?(,\d\d)+[{thousands}]\d{{3}}"
    is_valid = matches(parts["digits"], rf"(\d+|{grouped})([{decimal}]\d*)?|[{decimal}]\d+")
    digits = pc.replace_substring_regex(parts["digits"], f"[{thousands} ']", "")
    return floats(_joined(pc.replace_substring(digits, decimal, "."), parts["exponent"]), is_valid)


def _joined(*texts: Any) -> Any:
    return pc.binary_join_element_wise(*texts, pc.cast("", texts[0].type))
