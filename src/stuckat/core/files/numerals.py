"""Parsing numbers as spreadsheets write them, such as `1,234.5` and `1.234,5`.

The cell `1,234` could mean 1234 or 1.234. So a reader first asks `decimal_marks` whether a whole
table uses "." or "," as its decimal mark, and then parses each cell with that mark.
"""

import re
from collections.abc import Iterable

# Turns a typeset minus into "-", and deletes the spaces and apostrophes that group thousands.
_TO_PLAIN = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys(" '\xa0\u202f\u2019"))
_NUMERAL = re.compile(r"[+-]?[\d.,]*\d[\d.,]*(e[+-]?\d+)?", re.I)
# For each mark, the numbers in which it could be grouping thousands.
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{other}]\d*)?")
    for mark, other in (".,", ",.")
}


def decimal_marks(cells: Iterable[str]) -> dict[str, str]:
    """Find which of "." and "," some cell must be using as its decimal mark.

    Returns:
        Each such mark, with the first cell that proves it. Two entries mean that the cells
        disagree. An empty result means that either mark would fit.
    """
    examples: dict[str, str] = {}
    for cell in cells:
        for mark in ".,":
            if mark in cell and mark not in examples:
                plain = cell.translate(_TO_PLAIN)
                if _NUMERAL.fullmatch(plain) and not _GROUPED[mark].fullmatch(plain):
                    examples[mark] = cell
    return examples


def parse_number(cell: str, decimal_mark: str) -> float:
    """Parse a cell whose decimal mark is "." or ",". Raise `ValueError` if it is not a number."""
    plain, grouping = cell.translate(_TO_PLAIN), "," if decimal_mark == "." else "."
    if grouping in plain and not _GROUPED[grouping].fullmatch(plain):
        raise ValueError(cell)
    return float(plain.replace(grouping, "").replace(decimal_mark, "."))
