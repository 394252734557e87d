"""Write the files of `stuckat train --out`: result.json, log.csv and curves.png.

An existing file is replaced only if its contents show that `stuckat train` wrote it, or with
`--force`. The command checks this before it trains, and again before it writes.
"""

import json
import struct
from pathlib import Path
from typing import TYPE_CHECKING

from stuckat.core.files.atomic import check_folder
from stuckat.core.files.outputs import FileKind, OutputFile, csv_header, read_head
from stuckat.core.reports.plots import save_picture, was_drawn_by
from stuckat.signatures_db.export.tables import as_json, write_table
from stuckat.study.training.results import CURVES, DETECTOR_COLUMNS, without_empty_detector_columns

if TYPE_CHECKING:
    from stuckat.study.run.single import SingleRun

_COMMAND, _KIND, _VERSION = "stuckat train", "training result", 1
_RESULT_FILE = "result.json"
# curves.png is tagged with the command that drew it, but version 0.1.0 wrote no tag. A picture from
# that version has these bytes in its header: a size of 990 x 660 pixels, and Matplotlib's name.
_UNTAGGED_PICTURE = b"IHDR" + struct.pack(">II", 990, 660), b"tEXtSoftware\0Matplotlib"


def _is_result(path: Path) -> bool:
    stored = json.loads(read_head(path))
    return bool(stored["kind"] == _KIND and stored["version"] <= _VERSION)


def _is_log(path: Path) -> bool:
    optional = {*DETECTOR_COLUMNS, "clean_loss"}
    required = [name for name in CURVES.names if name not in optional]
    return [name for name in csv_header(path) if name not in optional] == required


def _is_curves(path: Path) -> bool:
    """Tell whether `stuckat train` drew a picture. An untagged one needs result.json beside it."""
    if was_drawn_by(_COMMAND, path):
        return True
    looks_alike = all(mark in read_head(path) for mark in _UNTAGGED_PICTURE)
    return looks_alike and _RESULT_KIND.matches(path.with_name(_RESULT_FILE))


_RESULT_KIND = FileKind(f"a result from `{_COMMAND}`", _is_result)


def _outputs(folder: Path) -> tuple[OutputFile, OutputFile, OutputFile]:
    return (
        OutputFile(folder / _RESULT_FILE, _RESULT_KIND),
        OutputFile(folder / "log.csv", FileKind(f"a log from `{_COMMAND}`", _is_log)),
        OutputFile(folder / "curves.png", FileKind(f"a picture from `{_COMMAND}`", _is_curves)),
    )


def check_files(folder: Path) -> None:
    """Raise unless all three files may be written into `folder`."""
    check_folder(folder)
    for output in _outputs(folder):
        output.check()


def write_files(folder: Path, single: "SingleRun") -> None:
    """Write the three files of `single` into `folder`, or none if one may not be replaced."""
    from stuckat.study.report.plots import run_figure

    check_files(folder)
    result, log, curves = _outputs(folder)
    with result.draft() as draft:
        stored = {"kind": _KIND, "version": _VERSION} | single.verdict()
        draft.write_text(as_json(stored, indent=2) + "\n", encoding="utf-8")
    with log.draft() as draft:
        write_table(without_empty_detector_columns(single.log()), "csv", draft)
    with curves.draft() as draft:
        save_picture(run_figure(single.twin, single.faulty, single.nudged), draft, "png", _COMMAND)
