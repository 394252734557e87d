"""Check that a study can write into `--out` without harming any of the user's other files.

`stuckat study run` calls `prepare_folder` before it trains anything, so that a refusal comes at
once and not after hours of work.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from stuckat.core.errors import StudyError
from stuckat.core.files.atomic import check_folder, new_file
from stuckat.core.files.outputs import FileKind, OutputFile, require_force
from stuckat.core.study_tables import COVERAGE, DETECTIONS, RUNS, STUDY_TABLE
from stuckat.signatures_db.export.tables import study_csv
from stuckat.study.report.page import REPORT
from stuckat.study.storage.folder import Folder, read_manifest

_SUBFOLDERS = ("runs", "twins", "clean", "work", "superseded")
_CODE_FILE = FileKind(
    "a study's record of its code", lambda path: "modules" in json.loads(path.read_bytes())
)


def _symbolic_links(folder: Folder) -> Iterator[Path]:
    """Find the symbolic links through which a study would write outside its folder.

    A run's result may be a link, as under git-annex, since `write_result` never follows one.
    """
    unvisited = [folder.manifest, folder.code]
    unvisited += [folder.path / name for name in (".lock", *_SUBFOLDERS)]
    while unvisited:
        path = unvisited.pop()
        if path.is_symlink() and path.suffix != ".parquet":
            yield path
        elif path.is_dir() and not path.is_symlink():
            unvisited += path.iterdir()


def _check_folder_without_study(folder: Folder) -> None:
    """Refuse a folder that holds other files, unless `--force` is given.

    A study deletes files in its subfolders, so even with `--force` it refuses a folder that already
    has a subfolder with one of those names.
    """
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
    """Refuse the folder at `path` if a study would replace a user's file there, or follow a link.

    With `--force`, the links are removed and their targets are left alone.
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
        _check_folder_without_study(folder)
    OutputFile(folder.plan, STUDY_TABLE).check()
    tables = {folder.table: RUNS, folder.detections: DETECTIONS, folder.coverage: COVERAGE}
    for table, layout in tables.items():
        OutputFile(table, STUDY_TABLE).check()
        OutputFile(table.with_suffix(".csv"), study_csv(layout.names)).check()
    REPORT.output(folder.report).check()
    for link in list(_symbolic_links(folder)):
        require_force(f"{link} is a symbolic link", "remove the link, and not its target")
        # A study cannot resume without study.json and code.json, so copies replace their links.
        if link.exists() and (
            link == folder.manifest or (link == folder.code and _CODE_FILE.matches(link))
        ):
            with new_file(link, follow_link=False) as draft:
                draft.write_bytes(link.read_bytes())
        else:
            link.unlink()
