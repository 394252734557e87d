"""Numbers as spreadsheets spell them, with either decimal mark and with thousands grouped."""

import re
from collections.abc import Iterable

_SPACES = str.maketrans({"\N{MINUS SIGN}": "-"} | dict.fromkeys(" '\xa0\u202f\u2019"))
_NUMERAL = re.compile(r"[+-]?[\d.,]*\d[\d.,]*(e[+-]?\d+)?", re.I)
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{other}]\d*)?")
    for mark, other in (".,", ",.")
}


def decimal_marks(cells: Iterable[str]) -> dict[str, str]:
    """Give the marks that some cell can only have as its decimal one, each with such a cell."""
    found: dict[str, str] = {}
    for cell in cells:
        for mark in ".,":
            if mark in cell and mark not in found:
                plain = cell.translate(_SPACES)
                if _NUMERAL.fullmatch(plain) and not _GROUPED[mark].fullmatch(plain):
                    found[mark] = cell
    return found


def number_of(cell: str, decimal_mark: str) -> float:
    """Raise `ValueError` for a cell that is no number."""
    plain, grouping = cell.translate(_SPACES), "," if decimal_mark == "." else "."
    if grouping in plain and not _GROUPED[grouping].fullmatch(plain):
        raise ValueError(cell)
    return float(plain.replace(grouping, "").replace(decimal_mark, "."))
