"""Says which figures a client half may log."""

import re

MOST_FIGURES = 32


def is_figure_name(name: str) -> bool:
    return name != "loss" and bool(re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,47}", name))
