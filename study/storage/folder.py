"""The layout of a study's folder, its `study.json`, and the lock that keeps two processes apart.

    study.json      the settings, and the digests that a resumed study must match
    plan.parquet    the runs to do
    code.json       the digests of the modules that a user's training function imports
    runs/           the log of each faulty run
    twins/SET/      the logs of the clean twins, nudged twins and control runs
    clean/SET/      the logs of the clean runs, which have other seeds and calibrate the detectors
    work/           the text's tokens and the twins' checkpoints, which can be made again
    runs.parquet    the table of outcomes, once every run has ended

Twins are the fault-free runs that faulty runs are compared with. The clean twin is the same
training without the fault. A control run resumes from the clean twin's checkpoint, and a nudged
twin does so with every weight moved by one ulp. Machines that round differently each have their
own set of twins, and SET is the name of that set.
"""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stuckat.core.errors import StudyError, join_names
from stuckat.core.files.atomic import new_file
from stuckat.core.files.text import read_text
from stuckat.study.spec.settings import Detect, Training, detect_from, training_from

KIND, VERSION = "study", 2
_MAX_MANIFEST_BYTES = 16 << 20
RECIPE_KEY = "release's recipe"  # the key in `Manifest.identity` for `RECIPE` of campaign.py
_SET_NAME = re.compile(r"[0-9a-f]{12}|")  # 12 hex digits, or empty


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    """The contents of `study.json`.

    Attributes:
        title: The heading of the report.
        training: What every run trains.
        detect: How the detectors are scored, or None if they are not.
        databases: The absolute paths that were given as `--db`.
        sweeps: By name, a description of how each sweep chose its faults.
        identity: All that the results depend on, as values or digests. A study is resumed only if
            its identity is the stored one.
    """

    title: str
    training: Training
    detect: Detect | None
    databases: list[str]
    sweeps: dict[str, str]
    identity: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Folder:
    """The paths in a study's folder. In each method, `fmt` is a number format such as "bf16".

    Attributes:
        path: The folder.
        twin_set: The set of twins whose paths the methods give. Each set has its own subfolders.
            Version 1 of this layout had a single set and no such subfolders, so that set's name is
            empty.
    """

    path: Path
    twin_set: str = ""

    def for_twin_set(self, name: str | None) -> "Folder":
        """Return the same folder, with the paths of the set of twins called `name`."""
        if not _SET_NAME.fullmatch(str(name or "")):
            raise StudyError(f"{self.path} is damaged: {name!r:.40} cannot name a set of twins")
        return Folder(self.path, name or "")

    def twin_sets(self, fmt: str) -> list[str]:
        """List the names of the sets that have a clean twin in a format."""
        names = ["", *sorted(path.name for path in self.path.glob("twins/*/"))]
        valid = filter(_SET_NAME.fullmatch, names)
        return [name for name in valid if self.for_twin_set(name).clean_twin(fmt).exists()]

    @property
    def code(self) -> Path:
        return self.path / "code.json"

    @property
    def drafts(self) -> Path:
        """The folder for the checkpoints of clean twins that have not passed their checks yet."""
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

    def checkpoints(self, fmt: str) -> Path:
        """Return the folder of the clean twin's checkpoints and weights."""
        return self.path / "work" / self.twin_set / fmt

    def run(self, number: int) -> Path:
        """Return the result file of the faulty run with this `number`."""
        return self.path / "runs" / f"{number:06}.parquet"

    def clean_twin(self, fmt: str) -> Path:
        """Return the result file of the clean twin."""
        return self.path / "twins" / self.twin_set / f"{fmt}.parquet"

    def clean_run(self, fmt: str, number: int) -> Path:
        """Return the result file of the detectors' clean run with this `number`."""
        return self.path / "clean" / self.twin_set / f"{fmt}-{number:05}.parquet"

    def resumed(self, fmt: str, start: int, nudge_seed: int | None) -> Path:
        """Return the result file of a healthy run that resumes at step `start`.

        That is a nudged twin, or the control run if `nudge_seed` is None.
        """
        name = "control" if nudge_seed is None else f"nudged-{nudge_seed}"
        return self.path / "twins" / self.twin_set / f"{fmt}-from-{start}-{name}.parquet"

    def control_with_nan_check(self, fmt: str) -> Path:
        """Return the result file of the control run that has the NaN check on."""
        return self.path / "twins" / self.twin_set / f"{fmt}-control-with-nan-check.parquet"

    def reference_runs(self, fmt: str) -> list[Path]:
        """List the result files that exist of the nudged twins, control runs and clean runs."""
        subfolders = (self.path / name / self.twin_set for name in ("twins", "clean"))
        return [
            path for subfolder in subfolders for path in sorted(subfolder.glob(f"{fmt}-*.parquet"))
        ]

    def tables(self) -> list[Path]:
        """List the files that are made from the results once every run has ended."""
        parquet = [self.table, self.detections, self.coverage]
        return [*(path.with_suffix(".csv") for path in parquet), *parquet]


def read_manifest(folder: Folder) -> Manifest:
    """Read the `study.json` of a folder, or raise a `StudyError` that says why it cannot be."""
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
            databases=[str(database) for database in stored["databases"]],
            sweeps=dict(stored["sweeps"]),
            identity=dict(stored["identity"]),
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise StudyError(f"{path} is damaged, or is not a study's") from None


def permissions_file(table: Path) -> Path:
    """Return the empty file that keeps a `table`'s permissions until the table is rewritten."""
    return table.with_name(f".{table.name}.access")


def write_manifest(folder: Folder, manifest: Manifest) -> None:
    """Write `manifest` as the folder's `study.json`, in this release's format."""
    stored = {"kind": KIND, "version": VERSION} | {
        name: getattr(manifest, name) for name in Manifest.__slots__
    }
    stored["training"] = manifest.training.in_use()
    stored["detect"] = manifest.detect and manifest.detect.in_use()
    with new_file(folder.manifest) as draft:
        draft.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


def _check_same_study(folder: Folder, manifest: Manifest) -> None:
    """Refuse a folder that holds another study's results. If it has no results yet, reuse it."""
    old, new = read_manifest(folder).identity, manifest.identity
    if not (changed := [key for key in old | new if old.get(key) != new.get(key)]):
        return
    if not any(folder.path.glob("*/**/*.parquet")):  # The other study never had a result.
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
            f"{folder.path} holds a study that differs in its {join_names(changed)}, and the two "
            "are never mixed; give another --out, or undo the change"
        )


@contextlib.contextmanager
def locked_folder(folder: Folder, manifest: Manifest) -> Iterator[None]:
    """Create or reopen the `folder` of the study in `manifest`, and keep other processes out.

    Raises:
        StudyError: Another process holds the folder, or it has the results of a different study.
    """
    path = folder.path
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path / ".lock", timeout=0))
        except Timeout:
            raise StudyError(f"another process is running the study in {path}") from None
        if folder.manifest.exists():
            _check_same_study(folder, manifest)
        else:
            write_manifest(folder, manifest)
        for draft in path.rglob(".*.stuckat-*"):  # A killed process left these half written.
            draft.unlink(missing_ok=True)
        yield
