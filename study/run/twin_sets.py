"""A study's sets of twins: one for each format and each way of rounding.

Whenever a study is started, each kind of machine first trains the clean twin from step 0. If that
gives a stored twin again, to the bit, the machine joins that twin's set. If not, the machine
gets a set of its own, unless it has given a stored twin before: then the training has changed.
"""

import dataclasses
import itertools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from stuckat.core.errors import StudyError
from stuckat.study.analysis.outcomes import tolerance_of
from stuckat.study.run import twins
from stuckat.study.spec.plan import Run
from stuckat.study.storage.stored import Stored
from stuckat.study.training.job import Job
from stuckat.study.training.results import Result, read_result

# Two machines' clean twins may end this many tolerances apart, and still be the same training.
MACHINE_MARGIN = 5


class TwinSets:
    def __init__(self, stored: Stored, cleans: Mapping[str, Job], runs: Sequence[Run]) -> None:
        self._stored, self._folder, self._cleans = stored, stored.folder, cleans
        self.with_nan_check = {run.conditions.format for run in runs if run.conditions.nan_check}
        # By format, the set of each kind of machine that has proved itself since this start.
        self.joined: dict[str, dict[str, str]] = {fmt: {} for fmt in cleans}
        self._twins: dict[tuple[str, str], Result] = {}  # by format and set
        self._spot_perplexities: dict[tuple[str, str], float] = {}

    def twin(self, fmt: str, name: str) -> Result:
        if (fmt, name) not in self._twins:
            self._twins[fmt, name] = read_result(self._folder.of_twins(name).clean(fmt))
        return self._twins[fmt, name]

    def missing(self, fmt: str, name: str) -> dict[Path, Job]:
        """Give the healthy runs that a set still lacks.

        They are the nudged twins; the controls, which resume with no fault and no nudge; and the
        clean runs of other seeds, which the detectors are calibrated on.
        """
        clean, folder, jobs = self._cleans[fmt], self._folder.of_twins(name), {}
        training, starts, detect = clean.training, clean.saves or (), self._stored.manifest.detect
        for start, nudge in itertools.product(starts, [None, *range(training.twins)]):
            jobs[folder.resumed(fmt, start, nudge)] = twins.resumed(clean, start, nudge)
        if training.function and fmt in self.with_nan_check and not clean.conditions.nan_check:
            jobs[folder.checked(fmt)] = twins.with_nan_check(clean, starts[0])
        for number in range(detect.clean_runs if detect else 0):
            seed = (training.seed + 1 + number) % 2**63
            other = dataclasses.replace(training, seed=seed, evaluations=1)
            job = dataclasses.replace(clean, training=other, saves=None, alone=True)
            jobs[folder.other_seed(fmt, number)] = job
        return {path: job for path, job in jobs.items() if not self._stored.has(path)}

    def incomplete(self) -> list[tuple[str, str]]:
        """Give the formats and sets that lack a healthy run which stored runs are judged by."""
        used = [(fmt, name) for fmt, sets in self._stored.kinds.items() for name in sets]
        return [
            (fmt, name)
            for fmt, name in used
            if self.missing(fmt, name) or not self._folder.of_twins(name).clean(fmt).exists()
        ]

    def _tolerance(self, fmt: str, name: str) -> float:
        runs = self._folder.of_twins(name).healthy_runs(fmt)
        nudged = (read_result(path) for path in runs if "nudged" in path.name)
        return tolerance_of(self.twin(fmt, name), nudged)

    def _is_within_gpu_noise(self, fmt: str, name: str, result: Result) -> bool:
        """Tell whether a twin is as near to a set's as a GPU that does not repeat itself gets."""
        clean, folder = self.twin(fmt, name), self._folder.of_twins(name)
        paths = (folder.resumed(fmt, start, None) for start in self._cleans[fmt].saves or ())
        controls = map(read_result, filter(Path.exists, paths))
        if not twins.on_a_gpu(clean) or all(twins.repeats(run, clean) for run in controls):
            return False
        change = result.last("perplexity") / clean.last("perplexity") - 1
        return abs(change) <= self._tolerance(fmt, name)

    def _sets_of(self, fmt: str, kind: str) -> list[str]:
        """Give the sets in use whose twin this kind of machine has given before."""
        used = {name: {name} for name in self.joined[fmt].values()}
        used |= {name: {name, *kinds} for name, kinds in self._stored.kinds[fmt].items()}
        return sorted(name for name, kinds in used.items() if kind in kinds)

    def _restore_if_deleted(self, fmt: str, name: str, result: Result) -> None:
        """Put a fresh twin in place of a set's deleted one, if the set's control agrees with it."""
        folder, first = self._folder.of_twins(name), min(self._cleans[fmt].saves or ())
        if folder.clean(fmt).exists():
            return
        path = folder.resumed(fmt, first, None)
        if not (path.exists() and twins.repeats(read_result(path), result)):
            raise StudyError(
                f"{folder.clean(fmt)} is missing, and training does not give it again here; put "
                "it back, run this where it was trained, or give another --out"
            )
        self._stored.write(folder.clean(fmt), dataclasses.replace(result, twins=name))

    def join(self, kind: str, fmt: str, result: Result, spot_check: Result, draft: Path) -> None:
        """Find or make the set for a machine's fresh clean twin, whose checkpoints are `draft`."""
        if not twins.follows(spot_check, result, exactly=not twins.on_a_gpu(result)):
            raise twins.not_repeated(spot_check)
        own, in_use = self._sets_of(fmt, kind), set(self.joined[fmt].values())
        for name in self._stored.kinds[fmt]:
            self._restore_if_deleted(fmt, name, result)
        known = own or [*self._folder.sets_of_twins(fmt), *sorted(in_use)]
        same = [name for name in known if twins.same_training(result, self.twin(fmt, name))]
        if own and not same:
            self.joined[fmt][kind] = self._rejoined_on_a_gpu(fmt, own[0], result)
            return
        name = same[0] if same else kind
        folder = self._folder.of_twins(name)
        if not same:
            self._twins[fmt, name] = result = dataclasses.replace(result, kind=kind, twins=name)
            for outdated in folder.healthy_runs(fmt):  # no run was judged against them
                outdated.unlink()
            if self._stored.left:
                self._stored.write(folder.clean(fmt), result)
        if name not in in_use and (same or self._stored.left):
            shutil.rmtree(folder.weights(fmt), ignore_errors=True)
            folder.weights(fmt).parent.mkdir(parents=True, exist_ok=True)
            draft.rename(folder.weights(fmt))
        self.joined[fmt][kind] = name
        self.check_spot(fmt, name, spot_check)

    def _rejoined_on_a_gpu(self, fmt: str, name: str, result: Result) -> str:
        """Only such a GPU may go on without giving its twin again. It keeps the old checkpoints."""
        if not self._is_within_gpu_noise(fmt, name, result):
            old, new = (run.last("perplexity") for run in (self.twin(fmt, name), result))
            raise StudyError(
                f"the clean twin in {fmt} no longer trains as it did on this kind of machine (its "
                f"last perplexity was {old!r}, and is now {new!r}), so the code, its data or a "
                f"package has changed. The results in {self._folder.path} are left as they were; "
                "undo the change and run this again, or give another --out"
            )
        job = dataclasses.replace(self._cleans[fmt], twin=self._folder.of_twins(name).weights(fmt))
        if self._stored.left and not all(path.exists() for path in job.saved_files()):
            raise StudyError(
                f"the weights in {job.twin} are gone, and this GPU does not repeat its training "
                "to the bit, so the study cannot go on; give another --out"
            )
        return name

    def check_spot(self, fmt: str, name: str, spot_check: Result) -> None:
        """Refuse a worker whose few healthy steps were not the twin's."""
        clean, found = self.twin(fmt, name), spot_check.last("perplexity")
        expected = self._spot_perplexities.setdefault((fmt, name), found)
        exactly = not twins.on_a_gpu(clean)
        if not (
            twins.follows(spot_check, clean, exactly=exactly)
            and twins.same_figures(found, expected, exactly=exactly)
        ):
            raise StudyError(
                f"a worker no longer repeats the clean twin in {fmt}, so its result was dropped. "
                "Either the code or its data changed while the study ran, or the training differs "
                "from one process to another, as with a generator that has no seed. Undo the "
                "change and run this again, or mend the function and give another --out"
            )

    def check_against_twin(self, fmt: str, name: str, job: Job, result: Result) -> None:
        if job.alone:
            twins.check_other_seed(result, self.twin(fmt, name))
        elif job.nudge is None:
            other = job.conditions.nan_check != self._cleans[fmt].conditions.nan_check
            twins.check_control(result, self.twin(fmt, name), other_check=other)

    def check_new_sets(self) -> None:
        """Refuse a machine whose twin is further from the others' than rounding explains."""
        for fmt, joined in self.joined.items():
            used = self._stored.kinds[fmt]
            for name in sorted(set(joined.values()) - set(used)):
                first = next(iter(used or joined.values()))
                theirs, ours = self.twin(fmt, first), self.twin(fmt, name)
                limit = MACHINE_MARGIN * max(self._tolerance(fmt, key) for key in (first, name))
                if abs(ours.last("perplexity") / theirs.last("perplexity") - 1) > limit:
                    raise StudyError(
                        f"the clean twin in {fmt} ends at a perplexity of "
                        f"{ours.last('perplexity'):.4g} on {ours.machine}, and ended at "
                        f"{theirs.last('perplexity'):.4g} on {theirs.machine}. Rounding does not "
                        "explain that, so the code, the data or a package differs; make them the "
                        "same, or give another --out"
                    )
