"""States how large a table may be."""

from fedweave.errors import UsageError

MOST_ROWS = 20_000_000
MOST_COLUMNS = 50_000
MOST_CELLS = 500_000_000
MOST_TEXT_BYTES = 4_000_000_000
MOST_CATEGORIES = 10_000


def check_size(name: object, rows: int = 0, columns: int = 0, text_bytes: int = 0) -> None:
    for count, most, unit in (
        (rows, MOST_ROWS, "rows"),
        (columns, MOST_COLUMNS, "columns"),
        (rows * columns, MOST_CELLS, "cells"),
        (text_bytes, MOST_TEXT_BYTES, "bytes of text"),
    ):
        if count > most:
            raise UsageError(
                f"{name} has more than {most:,} {unit}, which is the limit. Use a part of it."
            )
