"""Keep a set of twins for each number format and each way of rounding.

A *set of twins* holds the fault-free runs that faulty runs are compared with. The main one is the
*clean twin*, the same training without a fault. The others are the nudged twins and control runs,
which `twins.py` describes, and the *clean runs*, which have other seeds and calibrate the
detectors. A *kind of machine* is a digest of all that decides how a machine rounds.

Each time a study starts, every kind of machine first trains the clean twin from step 0. If the
result equals a stored clean twin bit for bit, the machine joins that twin's set. Otherwise the
machine gets a new set. But if this kind of machine matched a stored twin earlier and no longer
does, the training has changed, and the study stops.

`dispatch.py` asks this module what is still to be trained, and hands it each healthy result to
check. In the methods, `fmt` is a number format and `name` is the name of a set.
"""

import dataclasses
import itertools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from stuckat.core.errors import StudyError
from stuckat.study.analysis.outcomes import perplexity_tolerance
from stuckat.study.run import twins
from stuckat.study.spec.plan import Run
from stuckat.study.storage.store import ResultStore
from stuckat.study.training.job import Job
from stuckat.study.training.results import Result, read_result

# Two machines' clean twins may differ in perplexity by this many times `perplexity_tolerance`. A
# larger difference is not put down to rounding.
MACHINE_MARGIN = 5


class TwinSets:
    """The sets of twins of one study, and the kinds of machine that belong to each.

    Args:
        store: The study's results.
        twin_jobs: By format, the job of the clean twin.
        runs: All the planned runs.

    Attributes:
        formats_with_nan_check: The formats in which some run has the NaN check on.
        joined: By format, the set that each kind of machine has joined since this command started.
    """

    def __init__(
        self, store: ResultStore, twin_jobs: Mapping[str, Job], runs: Sequence[Run]
    ) -> None:
        self._store, self._folder, self._twin_jobs = store, store.folder, twin_jobs
        self.formats_with_nan_check = {
            run.conditions.format for run in runs if run.conditions.nan_check
        }
        self.joined: dict[str, dict[str, str]] = {fmt: {} for fmt in twin_jobs}
        # Both of these are keyed by the format and the set's name.
        self._twins: dict[tuple[str, str], Result] = {}
        self._spot_perplexities: dict[tuple[str, str], float] = {}

    def twin(self, fmt: str, name: str) -> Result:
        """Return the result of a set's clean twin."""
        if (fmt, name) not in self._twins:
            self._twins[fmt, name] = read_result(self._folder.for_twin_set(name).clean_twin(fmt))
        return self._twins[fmt, name]

    def missing(self, fmt: str, name: str) -> dict[Path, Job]:
        """Return the jobs of the nudged twins, control runs and clean runs that a set still lacks.

        Each is keyed by the file that its result belongs in.
        """
        twin_job, folder = self._twin_jobs[fmt], self._folder.for_twin_set(name)
        training, starts = twin_job.training, twin_job.checkpoint_steps or ()
        jobs = {}
        for start, seed in itertools.product(starts, [None, *range(training.twins)]):
            jobs[folder.resumed(fmt, start, seed)] = twins.resumed_job(twin_job, start, seed)
        # If runs with and without the NaN check share this twin, one more control run must show
        # that the check in the user's function changes nothing in healthy training.
        mixes_nan_check = fmt in self.formats_with_nan_check and not twin_job.conditions.nan_check
        if training.function and mixes_nan_check:
            control = twins.control_job_with_nan_check(twin_job, starts[0])
            jobs[folder.control_with_nan_check(fmt)] = control
        detect = self._store.manifest.detect
        for number in range(detect.clean_runs if detect else 0):
            seed = (training.seed + 1 + number) % 2**63
            reseeded = dataclasses.replace(training, seed=seed, evaluations=1)
            jobs[folder.clean_run(fmt, number)] = dataclasses.replace(
                twin_job, training=reseeded, checkpoint_steps=None, standalone=True
            )
        return {path: job for path, job in jobs.items() if not self._store.has(path)}

    def incomplete(self) -> list[tuple[str, str]]:
        """List (format, name) for each set that stored runs use but that still lacks a result."""
        in_use = [(fmt, name) for fmt, sets in self._store.sets_in_use.items() for name in sets]
        return [
            (fmt, name)
            for fmt, name in in_use
            if self.missing(fmt, name)
            or not self._folder.for_twin_set(name).clean_twin(fmt).exists()
        ]

    def _tolerance(self, fmt: str, name: str) -> float:
        paths = self._folder.for_twin_set(name).reference_runs(fmt)
        nudged = (read_result(path) for path in paths if "nudged" in path.name)
        return perplexity_tolerance(self.twin(fmt, name), nudged)

    def _is_within_gpu_noise(self, fmt: str, name: str, new_twin: Result) -> bool:
        """Tell whether a GPU's nondeterminism explains why `new_twin` differs from the set's."""
        twin, folder = self.twin(fmt, name), self._folder.for_twin_set(name)
        starts = self._twin_jobs[fmt].checkpoint_steps or ()
        paths = (folder.resumed(fmt, start, None) for start in starts)
        controls = map(read_result, filter(Path.exists, paths))
        if not twins.on_a_gpu(twin) or all(twins.repeats(control, twin) for control in controls):
            return False
        change = new_twin.last("perplexity") / twin.last("perplexity") - 1
        return abs(change) <= self._tolerance(fmt, name)

    def _sets_matched_before(self, fmt: str, kind: str) -> list[str]:
        """List the sets in use whose clean twin this kind of machine has produced before."""
        # A set is named after the kind of machine that started it.
        members = {name: {name} for name in self.joined[fmt].values()}
        members |= {name: {name, *kinds} for name, kinds in self._store.sets_in_use[fmt].items()}
        return sorted(name for name, kinds in members.items() if kind in kinds)

    def _restore_if_deleted(self, fmt: str, name: str, new_twin: Result) -> None:
        """Replace a set's deleted clean twin by a new one, if the set's control run agrees."""
        folder = self._folder.for_twin_set(name)
        if folder.clean_twin(fmt).exists():
            return
        control = folder.resumed(fmt, min(self._twin_jobs[fmt].checkpoint_steps or ()), None)
        if not (control.exists() and twins.repeats(read_result(control), new_twin)):
            raise StudyError(
                f"{folder.clean_twin(fmt)} is missing, and training does not give it again here; "
                "put it back, run this where it was trained, or give another --out"
            )
        self._store.write(folder.clean_twin(fmt), dataclasses.replace(new_twin, twins=name))

    def join(self, kind: str, fmt: str, new_twin: Result, spot_check: Result, draft: Path) -> None:
        """Find or start the set for a kind of machine that has just trained the clean twin.

        Args:
            kind: The kind of machine.
            fmt: The twin's number format.
            new_twin: The twin's result.
            spot_check: The result of a few steps that resumed from the new twin's checkpoint.
            draft: The folder of the new twin's checkpoints. It is moved if the set needs them.

        Raises:
            StudyError: The training does not repeat itself, or has changed since the study began.
        """
        if not twins.same_losses(spot_check, new_twin, exactly=not twins.on_a_gpu(new_twin)):
            raise twins.not_repeated_error(spot_check)
        matched_before = self._sets_matched_before(fmt, kind)
        joined_sets = set(self.joined[fmt].values())
        for name in self._store.sets_in_use[fmt]:
            self._restore_if_deleted(fmt, name, new_twin)
        candidates = matched_before or [*self._folder.twin_sets(fmt), *sorted(joined_sets)]
        matches = [
            name for name in candidates if twins.same_training(new_twin, self.twin(fmt, name))
        ]
        if matched_before and not matches:
            self._check_may_rejoin(fmt, matched_before[0], new_twin)
            self.joined[fmt][kind] = matched_before[0]
            return
        name = matches[0] if matches else kind
        folder = self._folder.for_twin_set(name)
        if not matches:
            new_twin = dataclasses.replace(new_twin, kind=kind, twins=name)
            self._twins[fmt, name] = new_twin
            for outdated in folder.reference_runs(fmt):  # No stored run was compared with these.
                outdated.unlink()
            if self._store.pending:
                self._store.write(folder.clean_twin(fmt), new_twin)
        if name not in joined_sets and (matches or self._store.pending):
            shutil.rmtree(folder.checkpoints(fmt), ignore_errors=True)
            folder.checkpoints(fmt).parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder.checkpoints(fmt))
        self.joined[fmt][kind] = name
        self.verify_spot_check(fmt, name, spot_check)

    def _check_may_rejoin(self, fmt: str, name: str, new_twin: Result) -> None:
        """Refuse a machine that no longer reproduces its set's clean twin.

        A nondeterministic GPU is allowed a small difference. It cannot make the set's checkpoints
        again, so the old ones must still exist.
        """
        if not self._is_within_gpu_noise(fmt, name, new_twin):
            old, new = self.twin(fmt, name).last("perplexity"), new_twin.last("perplexity")
            raise StudyError(
                f"the clean twin in {fmt} no longer trains as it did on this kind of machine "
                f"(its last perplexity was {old!r}, and is now {new!r}), so the code, its data or "
                f"a package has changed. The results in {self._folder.path} are left as they were; "
                "undo the change and run this again, or give another --out"
            )
        checkpoints = self._folder.for_twin_set(name).checkpoints(fmt)
        job = dataclasses.replace(self._twin_jobs[fmt], checkpoint_folder=checkpoints)
        if self._store.pending and not all(path.exists() for path in job.saved_files()):
            raise StudyError(
                f"the weights in {checkpoints} are gone, and this GPU does not repeat its training "
                "to the bit, so the study cannot go on; give another --out"
            )

    def verify_spot_check(self, fmt: str, name: str, spot_check: Result) -> None:
        """Refuse a worker whose `spot_check`, a few healthy steps from a checkpoint, went wrong.

        The losses must be the clean twin's, and the perplexity that of the set's first spot check.
        """
        twin, perplexity = self.twin(fmt, name), spot_check.last("perplexity")
        expected = self._spot_perplexities.setdefault((fmt, name), perplexity)
        exactly = not twins.on_a_gpu(twin)
        if not (
            twins.same_losses(spot_check, twin, exactly=exactly)
            and twins.same_figures(perplexity, expected, exactly=exactly)
        ):
            raise StudyError(
                f"a worker no longer repeats the clean twin in {fmt}, so its result was dropped. "
                "Either the code or its data changed while the study ran, or the training differs "
                "from one process to another, as with a generator that has no seed. Undo the "
                "change and run this again, or mend the function and give another --out"
            )

    def check_against_twin(self, fmt: str, name: str, job: Job, result: Result) -> None:
        """Check the `result` of a `job` that the method `missing` returned.

        A control run must reproduce the clean twin. A clean run has another seed, so it must not.
        """
        if job.standalone:
            twins.check_clean_run(result, self.twin(fmt, name))
        elif job.nudge_seed is None:
            differs = job.conditions.nan_check != self._twin_jobs[fmt].conditions.nan_check
            twins.check_control(result, self.twin(fmt, name), nan_check_differs=differs)

    def check_new_sets(self) -> None:
        """Refuse a new set whose twin is further from the first set's than rounding explains."""
        for fmt, joined in self.joined.items():
            in_use = self._store.sets_in_use[fmt]
            for name in sorted(set(joined.values()) - set(in_use)):
                first_name = next(iter(in_use or joined.values()))
                first, new = self.twin(fmt, first_name), self.twin(fmt, name)
                tolerance = max(self._tolerance(fmt, first_name), self._tolerance(fmt, name))
                change = new.last("perplexity") / first.last("perplexity") - 1
                if abs(change) > MACHINE_MARGIN * tolerance:
                    raise StudyError(
                        f"the clean twin in {fmt} ends at a perplexity of "
                        f"{new.last('perplexity'):.4g} on {new.machine}, and ended at "
                        f"{first.last('perplexity'):.4g} on {first.machine}. Rounding does not "
                        "explain that, so the code, the data or a package differs; make them the "
                        "same, or give another --out"
                    )
