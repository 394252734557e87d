"""`ResultStore`: which results a study's folder already holds, and adding new ones to it.

`run/campaign.py` opens the store, and `run/dispatch.py` trains the pending runs and writes their
results. The store refuses results from changed code.

A *set of twins* holds the fault-free runs that faulty runs are compared with. Machines that round
differently each need their own set, but version 1 of the folder's layout had one set for all
machines. In such a folder, a run that was compared with another machine's twins is *superseded*:
the store moves its result aside, and the run is trained again.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from stuckat.core.errors import StudyError, join_names
from stuckat.core.files.atomic import copy_permissions, new_file
from stuckat.core.files.text import read_text
from stuckat.core.workers.progress import print_status
from stuckat.study.analysis.outcomes import from_another_machine
from stuckat.study.spec.plan import Run
from stuckat.study.storage.folder import Folder, Manifest, permissions_file, write_manifest
from stuckat.study.training.results import Result, read_result, write_result


class ResultStore:
    """The results in a study's folder.

    Nothing in the folder changes until the first result is written, so a study that is refused
    before then loses nothing.

    Args:
        folder: The study's folder, which the caller has locked.
        manifest: The study's settings, which are written with the first result.
        runs: All the planned runs.

    Attributes:
        pending: By number, the runs that have no valid result yet, or that ended in an error.
        sets_in_use: By format, the sets of twins that stored runs are compared with. Each set's
            name maps to the kinds of machine that trained those runs.
    """

    def __init__(self, folder: Folder, manifest: Manifest, runs: Sequence[Run]) -> None:
        self.folder, self.manifest = folder, manifest
        self.pending: dict[int, Run] = {}
        self.sets_in_use: dict[str, dict[str, set[str]]] = defaultdict(dict)
        self._has_written = False
        formats = sorted({run.conditions.format for run in runs})
        format_1_twins = {
            fmt: read_result(folder.clean_twin(fmt))
            for fmt in formats
            if folder.clean_twin(fmt).exists()
        }
        # In version 1, a set's other fault-free runs could come from another machine than its main
        # run, the clean twin. Those are superseded, and so is every faulty run of their format.
        self._superseded: list[Path] = []
        mixed_formats = set()
        for fmt, twin in format_1_twins.items():
            for path in folder.reference_runs(fmt):
                if from_another_machine(read_result(path), twin):
                    self._superseded.append(path)
                    mixed_formats.add(fmt)
        superseded_runs = 0
        for run in runs:
            path, fmt = folder.run(run.number), run.conditions.format
            if not path.exists() or (result := read_result(path)).error:
                self.pending[run.number] = run
            elif not result.twins and (
                fmt in mixed_formats
                or from_another_machine(result, format_1_twins.get(fmt, result))
            ):
                self.pending[run.number] = run
                self._superseded.append(path)
                superseded_runs += 1
            else:
                self.sets_in_use[fmt].setdefault(result.twins, set()).add(result.kind)
        if superseded_runs:
            print_status(
                f"{superseded_runs:,} runs were judged against twins from another kind of machine, "
                "and will be trained again. Their old results are kept in "
                f"{folder.path / 'superseded'}."
            )
        self._module_digests = self._read_module_digests() if any(self.sets_in_use.values()) else {}
        self._digests_on_disk: dict[str, str] | None = None

    def _read_module_digests(self) -> dict[str, str]:
        if not (path := self.folder.code).exists():
            return {}
        try:
            return dict(json.loads(read_text(path, StudyError))["modules"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise StudyError(f"{path} is damaged, so the study cannot be resumed") from None

    def has(self, path: Path) -> bool:
        """Tell whether there is a result at `path` that is not about to be superseded."""
        return path.exists() and path not in self._superseded

    def check_code(self, digests: Mapping[str, str]) -> None:
        """Refuse a worker whose module `digests` differ from those that earlier workers sent."""
        known = self._module_digests
        changed = sorted(name for name in digests if name in known and known[name] != digests[name])
        if changed:
            raise StudyError(
                f"the training function imports {join_names(changed)}, whose code has changed "
                f"since the study in {self.folder.path} began. Results of different code are never "
                "mixed; undo the change and run this again, or give another --out"
            )
        known.update(digests)

    def _begin_writing(self) -> None:
        """Mark the study as unfinished by removing its tables, and move superseded results away."""
        write_manifest(self.folder, self.manifest)
        for table in filter(Path.is_file, self.folder.tables()):
            placeholder = permissions_file(table)
            placeholder.unlink(missing_ok=True)
            placeholder.touch(0o600, exist_ok=False)
            copy_permissions(table, placeholder)
        if self._superseded:
            # Move the faulty runs before the healthy ones. If the process were killed in between,
            # the healthy ones would still show that the remaining faulty runs are invalid.
            for path in filter(Path.exists, [*self.folder.tables(), *self._superseded[::-1]]):
                new_path = self.folder.path / "superseded" / path.relative_to(self.folder.path)
                new_path.parent.mkdir(parents=True, exist_ok=True)
                path.replace(new_path)
            self._superseded = []
        for table in self.folder.tables():
            table.unlink(missing_ok=True)
        self._has_written = True

    def write(self, path: Path, result: Result) -> None:
        """Store a result at `path`, together with any module digests that are new."""
        if not self._has_written:
            self._begin_writing()
        if self.manifest.training.function and self._module_digests != self._digests_on_disk:
            text = json.dumps({"modules": self._module_digests}, indent=2, sort_keys=True)
            with new_file(self.folder.code) as draft:
                draft.write_text(text + "\n", encoding="utf-8")
            self._digests_on_disk = dict(self._module_digests)
        write_result(path, result)

    def write_run(self, run: Run, result: Result) -> None:
        """Store the result of a faulty run, which is then no longer pending."""
        self.write(self.folder.run(run.number), result)
        del self.pending[run.number]
        if not result.error:
            self.sets_in_use[run.conditions.format].setdefault(result.twins, set()).add(result.kind)
