"""A study's folder. docs/studies.md lists what it holds."""

import contextlib
import dataclasses
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stuckat.core.errors import StudyError, listed
from stuckat.core.files.atomic import new_file
from stuckat.core.files.text import read_text
from stuckat.study.spec.settings import Detect, Training, detect_from, training_from

KIND, VERSION = "study", 2
_MAX_MANIFEST_BYTES = 16 << 20
RECIPE_KEY = "release's recipe"
_SET_NAME = re.compile(r"[0-9a-f]{12}|")


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    title: str
    training: Training
    detect: Detect | None
    databases: list[str]
    sweeps: dict[str, str]  # how each one chose its faults, in words
    identity: dict[str, Any]  # all that the results depend on


@dataclass(frozen=True, slots=True)
class Folder:
    """The paths of twins are those of one set, which `of_twins` chooses.

    Each kind of machine has a set in subfolders of its own. Format 1 had a single set and no
    subfolders, so it is the set whose name is empty.
    """

    path: Path
    twins: str = ""

    def of_twins(self, name: str | None) -> "Folder":
        if not _SET_NAME.fullmatch(str(name or "")):
            raise StudyError(f"{self.path} is damaged: {name!r:.40} is no name of a set of twins")
        return Folder(self.path, name or "")

    def sets_of_twins(self, fmt: str) -> list[str]:
        """Name the sets that have a clean twin in a format."""
        names = ["", *sorted(path.name for path in self.path.glob("twins/*/"))]
        valid = filter(_SET_NAME.fullmatch, names)
        return [name for name in valid if self.of_twins(name).clean(fmt).exists()]

    @property
    def code(self) -> Path:
        return self.path / "code.json"

    @property
    def drafts(self) -> Path:
        """The checkpoints of twins that are trained, and not yet known to be sound."""
        return self.path / "work" / "drafts"

    @property
    def manifest(self) -> Path:
        return self.path / "study.json"

    @property
    def plan(self) -> Path:
        return self.path / "plan.parquet"

    @property
    def table(self) -> Path:
        return self.path / "runs.parquet"

    @property
    def detections(self) -> Path:
        return self.path / "detections.parquet"

    @property
    def coverage(self) -> Path:
        return self.path / "coverage.parquet"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def text(self) -> Path:
        return self.path / "work" / "text.npy"

    def weights(self, fmt: str) -> Path:
        return self.path / "work" / self.twins / fmt

    def run(self, number: int) -> Path:
        return self.path / "runs" / f"{number:06}.parquet"

    def clean(self, fmt: str) -> Path:
        return self.path / "twins" / self.twins / f"{fmt}.parquet"

    def other_seed(self, fmt: str, number: int) -> Path:
        return self.path / "clean" / self.twins / f"{fmt}-{number:05}.parquet"

    def resumed(self, fmt: str, start: int, nudge: int | None) -> Path:
        name = "control" if nudge is None else f"nudged-{nudge}"
        return self.path / "twins" / self.twins / f"{fmt}-from-{start}-{name}.parquet"

    def checked(self, fmt: str) -> Path:
        return self.path / "twins" / self.twins / f"{fmt}-control-with-nan-check.parquet"

    def healthy_runs(self, fmt: str) -> list[Path]:
        """List the results of the set that are there in a format, but for the clean twin's."""
        places = (self.path / name / self.twins for name in ("twins", "clean"))
        return [path for place in places for path in sorted(place.glob(f"{fmt}-*.parquet"))]

    def tables(self) -> list[Path]:
        """List the files that are made from the results once every run has ended."""
        parquet = [self.table, self.detections, self.coverage]
        return [*(path.with_suffix(".csv") for path in parquet), *parquet]


def read_manifest(folder: Folder) -> Manifest:
    path = folder.manifest
    if not path.is_file():
        raise StudyError(f"{folder.path} holds no study; `stuckat study run` makes one")
    try:
        if path.stat().st_size > _MAX_MANIFEST_BYTES:
            raise ValueError
        stored = json.loads(read_text(path, StudyError))
        if stored["kind"] != KIND:
            raise ValueError
        if stored["version"] > VERSION:
            raise StudyError(
                f"{folder.path} has study format {stored['version']}, and this release reads up to "
                f"{VERSION}; upgrade stuckat"
            )
        return Manifest(
            title=str(stored["title"]),
            training=training_from(stored["training"]),
            detect=stored.get("detect") and detect_from(stored["detect"]),
            databases=[str(each) for each in stored["databases"]],
            sweeps=dict(stored["sweeps"]),
            identity=dict(stored["identity"]),
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        raise StudyError(f"{path} is damaged, or is not a study's") from None


def access_keeper(table: Path) -> Path:
    """Give the empty file that keeps a table's permissions while a resumed study has no table."""
    return table.with_name(f".{table.name}.access")


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    stored = {"kind": KIND, "version": VERSION} | {
        name: getattr(manifest, name) for name in Manifest.__slots__
    }
    stored["training"] = manifest.training.in_use()
    stored["detect"] = manifest.detect and dataclasses.asdict(manifest.detect)
    with new_file(folder.manifest) as draft:
        draft.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


def _take_over(folder: Folder, manifest: Manifest) -> None:
    old, new = read_manifest(folder).identity, manifest.identity
    if not (changed := [key for key in old | new if old.get(key) != new.get(key)]):
        return
    if not any(folder.path.glob("*/**/*.parquet")):  # the study never had a result
        shutil.rmtree(folder.text.parent, ignore_errors=True)
        write_manifest(folder, manifest)
    elif changed == [RECIPE_KEY]:
        raise StudyError(
            f"{folder.path} holds a study that another release of stuckat began, and this release "
            "would give other results for it; finish it with that release, or give another --out. "
            "`stuckat study report` still reads it"
        )
    else:
        raise StudyError(
            f"{folder.path} holds a study that differs in its {listed(changed)}, and the two are "
            "never mixed; give another --out, or undo the change"
        )


@contextlib.contextmanager
def claimed(folder: Folder, manifest: Manifest) -> Iterator[None]:
    """Hold a folder that is new or has this very study, and keep other processes out of it."""
    path = folder.path
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FileLock(path / ".lock", timeout=0))
        except Timeout:
            raise StudyError(f"another process is running the study in {path}") from None
        if folder.manifest.exists():
            _take_over(folder, manifest)
        else:
            write_manifest(folder, manifest)
        for draft in path.rglob(".*.stuckat-*"):  # what a killed process was writing
            draft.unlink(missing_ok=True)
        yield
