"""The results that a study's folder holds, and adding to them without mixing two studies."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from stuckat.core.errors import StudyError, listed
from stuckat.core.files.atomic import copy_access, new_file
from stuckat.core.files.text import read_text
from stuckat.core.workers.progress import say
from stuckat.study.analysis.outcomes import from_another_machine
from stuckat.study.spec.plan import Run
from stuckat.study.storage.folder import Folder, Manifest, access_keeper, write_manifest
from stuckat.study.training.results import Result, read_result, write_result


class Stored:
    """Nothing in the folder is changed until a result is written, so a refusal loses nothing."""

    def __init__(self, folder: Folder, manifest: Manifest, runs: Sequence[Run]) -> None:
        self.folder, self.manifest = folder, manifest
        self.left: dict[int, Run] = {}  # the runs that have no result, or ended in an error
        # By format and set of twins, the kinds of machine whose runs are judged against that set.
        self.kinds: dict[str, dict[str, set[str]]] = defaultdict(dict)
        self._written = False
        self._superseded = self._mixed_healthy_runs({run.conditions.format for run in runs})
        mixed = {path.name.partition("-")[0] for path in self._superseded}
        unnamed = {
            fmt: read_result(folder.clean(fmt))
            for fmt in {run.conditions.format for run in runs}
            if folder.clean(fmt).exists()
        }
        redone = 0
        for run in runs:
            path, fmt = folder.run(run.number), run.conditions.format
            if not path.exists() or (result := read_result(path)).error:
                self.left[run.number] = run
            elif not result.twins and (
                fmt in mixed or from_another_machine(result, unnamed.get(fmt, result))
            ):
                self.left[run.number], redone = run, redone + 1
                self._superseded.append(path)
            else:
                self.kinds[fmt].setdefault(result.twins, set()).add(result.kind)
        if redone:
            say(
                f"{redone:,} runs were judged against twins from another kind of machine, and will "
                f"be trained again. Their old results are kept in {folder.path / 'superseded'}."
            )
        self._code = self._read_code() if any(self.kinds.values()) else {}
        self._code_on_disk: dict[str, str] | None = None

    def _mixed_healthy_runs(self, formats: set[str]) -> list[Path]:
        """Find the nudged twins and calibration runs that format 1 let another machine train."""
        found = []
        for fmt in sorted(formats):
            if self.folder.clean(fmt).exists():
                clean, paths = read_result(self.folder.clean(fmt)), self.folder.healthy_runs(fmt)
                found += [path for path in paths if from_another_machine(read_result(path), clean)]
        return found

    def _read_code(self) -> dict[str, str]:
        if not (path := self.folder.code).exists():
            return {}
        try:
            return dict(json.loads(read_text(path, StudyError))["modules"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise StudyError(f"{path} is damaged, so the study cannot be resumed") from None

    def has(self, path: Path) -> bool:
        return path.exists() and path not in self._superseded

    def check_code(self, code: Mapping[str, str]) -> None:
        """Refuse a worker whose modules are not those that the other results were trained with."""
        known = self._code
        if changed := sorted(name for name in code if known.get(name, code[name]) != code[name]):
            raise StudyError(
                f"the training function imports {listed(changed)}, whose code has changed since "
                f"the study in {self.folder.path} began. Results of different code are never "
                "mixed; undo the change and run this again, or give another --out"
            )
        known.update(code)

    def _begin_writing(self) -> None:
        write_manifest(self.folder, self.manifest)
        for table in filter(Path.is_file, self.folder.tables()):
            (keeper := access_keeper(table)).unlink(missing_ok=True)
            keeper.touch(0o600, exist_ok=False)
            copy_access(table, keeper)
        if self._superseded:
            # The runs go first: without the healthy ones, they would no longer look unsound.
            for path in filter(Path.exists, [*self.folder.tables(), *self._superseded[::-1]]):
                kept = self.folder.path / "superseded" / path.relative_to(self.folder.path)
                kept.parent.mkdir(parents=True, exist_ok=True)
                path.replace(kept)
            self._superseded = []
        for table in self.folder.tables():
            table.unlink(missing_ok=True)  # it would pass for the finished study's
        self._written = True

    def write(self, path: Path, result: Result) -> None:
        if not self._written:
            self._begin_writing()
        if self.manifest.training.function and self._code != self._code_on_disk:
            text = json.dumps({"modules": self._code}, indent=2, sort_keys=True)
            with new_file(self.folder.code) as draft:
                draft.write_text(text + "\n", encoding="utf-8")
            self._code_on_disk = dict(self._code)
        write_result(path, result)

    def write_run(self, run: Run, result: Result) -> None:
        self.write(self.folder.run(run.number), result)
        del self.left[run.number]
        if not result.error:
            self.kinds[run.conditions.format].setdefault(result.twins, set()).add(result.kind)
