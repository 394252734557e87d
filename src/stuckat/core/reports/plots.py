"""Helpers for the commands that draw curves: colours, shortening a curve, and saving a picture.

A saved picture's metadata names the command that drew it. The same command may later replace
the picture without `--force`.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stuckat.core.files.outputs import HEAD_BYTES, read_head

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from numpy.typing import NDArray

FAULTY, HEALTHY = "#c8402b", "#20639b"  # red and blue
MOST_POINTS = 1000
PICTURE_FORMATS = ("png", "svg", "pdf")
DPI = 110


def thinned(steps: "NDArray[Any]", values: "NDArray[Any]") -> "tuple[NDArray[Any], NDArray[Any]]":
    """Shorten a curve to at most `MOST_POINTS` points without losing a spike.

    The steps are cut into equal stretches. Each stretch gives its first step and its largest finite
    value, or NaN if it has none.
    """
    import numpy as np  # The command line imports this module, and must start without numpy.

    starts = np.arange(0, len(steps), -(-len(steps) // MOST_POINTS))
    return steps[starts], np.fmax.reduceat(np.where(np.isfinite(values), values, np.nan), starts)


def save_picture(figure: "Figure", path: Path, picture_format: str, command: str) -> None:
    """Save a figure, with `command`, such as "stuckat detect", as the creator in its metadata."""
    figure.savefig(path, format=picture_format, dpi=DPI, metadata={"Creator": command})


def was_drawn_by(command: str, path: Path) -> bool:
    """Tell whether a PNG, SVG or PDF file was saved by `save_picture` with this command."""
    start, creator = read_head(path), command.encode()
    if start.startswith(b"\x89PNG"):
        return b"tEXtCreator\0" + creator in start
    if start.startswith(b"<?xml"):
        return b"<dc:title>" + creator + b"</dc:title>" in start
    if not start.startswith(b"%PDF"):
        return False
    with path.open("rb") as file:  # A PDF's metadata is near its end.
        file.seek(-min(path.stat().st_size, HEAD_BYTES), os.SEEK_END)
        return b"/Creator (" + creator + b")" in file.read()
