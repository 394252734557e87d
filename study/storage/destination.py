"""What `stuckat study run` may replace in the folder that it is given."""

import json
from collections.abc import Iterator
from pathlib import Path

from stuckat.core.errors import StudyError
from stuckat.core.files.atomic import check_folder, new_file
from stuckat.core.files.outputs import Kind, Output, require_force
from stuckat.core.runs import COVERAGE, DETECTIONS, RUNS, STUDY_TABLE
from stuckat.signatures_db.export.tables import study_csv
from stuckat.study.report.page import REPORT
from stuckat.study.storage.folder import Folder, read_manifest

_SUBFOLDERS = ("runs", "twins", "clean", "work", "superseded")
_CODE = Kind(
    "a study's record of its code", lambda path: "modules" in json.loads(path.read_bytes())
)


def _links(folder: Folder) -> Iterator[Path]:
    """Find the symbolic links through which a study's own writing would leave its folder.

    A run's result may be a link, as under git-annex, since `write_result` never follows one.
    """
    waiting = [folder.manifest, folder.code]
    waiting += [folder.path / name for name in (".lock", *_SUBFOLDERS)]
    while waiting:
        path = waiting.pop()
        if path.is_symlink() and path.suffix != ".parquet":
            yield path
        elif path.is_dir() and not path.is_symlink():
            waiting += path.iterdir()


def _check_without_study(folder: Folder) -> None:
    """A study clears and fills its subfolders as it likes, so it never shares them."""
    if all(entry.name.startswith(".") for entry in folder.path.iterdir()):
        return
    problem = f"{folder.path} is not empty, and holds no study"
    for name in (*_SUBFOLDERS, folder.code.name):
        if (taken := folder.path / name).exists():
            raise StudyError(
                f"{problem}; a study needs the name {taken}, which not even --force takes over. "
                "Move it away, or give --out a new folder"
            )
    require_force(problem, "put the study beside the files that are there")


def prepare_folder(path: Path) -> None:
    """Refuse a folder in which a study would replace what no study wrote, or follow a link.

    With `--force` the links are removed, and what they lead to is left alone.
    """
    check_folder(path)
    if not path.exists():
        return
    folder = Folder(path)
    if folder.manifest.exists():
        try:
            read_manifest(folder)
        except StudyError as error:
            raise StudyError(
                f"{error}. Not even --force takes over a folder whose results may be another "
                "study's; give --out a new folder"
            ) from None
    else:
        _check_without_study(folder)
    Output(folder.plan, STUDY_TABLE).check()
    tables = {folder.table: RUNS, folder.detections: DETECTIONS, folder.coverage: COVERAGE}
    for table, layout in tables.items():
        Output(table, STUDY_TABLE).check()
        Output(table.with_suffix(".csv"), study_csv(layout.names)).check()
    REPORT.output(folder.report).check()
    for link in list(_links(folder)):
        require_force(f"{link} is a symbolic link", "remove the link, and not its target")
        # A study cannot go on without these two, so it gets copies of its own.
        if link.exists() and (
            link == folder.manifest or (link == folder.code and _CODE.matches(link))
        ):
            with new_file(link, follow_link=False) as draft:
                draft.write_bytes(link.read_bytes())
        else:
            link.unlink()
