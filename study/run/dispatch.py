"""Hand a study's jobs to the workers, and check and store the results that they send back.

A faulty run is compared with fault-free runs from a machine that rounds in the same way. Those are
the *clean twin*, which is the same training without the fault, and the other healthy runs that
`twins.py` describes. Together they form a *set of twins*. A worker's *kind* is a digest of all that
decides how its machine rounds.

A worker's kind is known only from its replies, so the work goes in rounds. Each known kind first
trains the clean twins, and then the other healthy runs that its sets of twins lack. Once all known
kinds are ready, the faulty runs go to any worker. A worker of a new kind hands its tasks back
untrained, and the next rounds make that kind ready too. `campaign.py` starts all this.
"""

import dataclasses
import functools
import secrets
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stuckat.core.errors import StudyError
from stuckat.core.seeds import random_words
from stuckat.core.workers.cluster import NO_WORKER, LostTask, Workers
from stuckat.core.workers.progress import progress
from stuckat.study.run import twins
from stuckat.study.run.twin_sets import TwinSets
from stuckat.study.run.worker import Reply, Task, work
from stuckat.study.spec.plan import Run
from stuckat.study.storage.store import ResultStore
from stuckat.study.training.job import Job
from stuckat.study.training.results import Result

# A job is tried again at most this often after all the workers that could train it have gone.
_MAX_RETRIES = 3


@dataclass(frozen=True, slots=True)
class _Assignment:
    """A task, with the function that checks and stores its reply."""

    task: Task
    on_reply: Callable[[Reply | LostTask], None]


class Dispatcher:
    """Trains whatever a study's folder still lacks.

    Args:
        workers: Local processes, or a Dask cluster.
        store: The study's results, to which the new ones are added.
        twin_jobs: By format, the job of the clean twin.
        runs: All the planned runs.
    """

    def __init__(
        self,
        workers: Workers,
        store: ResultStore,
        twin_jobs: Mapping[str, Job],
        runs: Sequence[Run],
    ) -> None:
        self._workers, self._store, self._twin_jobs = workers, store, twin_jobs
        self._folder, self._sets = store.folder, TwinSets(store, twin_jobs, runs)
        self._kind_of_worker: dict[str, str] = {}
        # Two runs may share a task. If its worker dies, each run is tried again alone, because
        # only one of them may have caused that.
        self._unpaired_runs: set[int] = set()
        self._retries: Counter[Job] = Counter()

    def is_needed(self) -> bool:
        """Tell whether there is anything to train.

        With a user's training function, the answer is always yes. Even a finished study then trains
        its clean twins again, to check that the present code still gives the stored results.
        """
        function = self._store.manifest.training.function
        return bool(function or self._store.pending or self._sets.incomplete())

    def run(self) -> None:
        """Train until every run has a result and every set of twins in use is complete."""
        try:
            while self._next_round():
                pass
        finally:
            shutil.rmtree(self._folder.drafts, ignore_errors=True)
        for fmt, name in self._sets.incomplete():
            raise StudyError(
                f"some runs are judged against twins from {self._sets.twin(fmt, name).machine}, "
                f"which lack {next(iter(self._sets.missing(fmt, name)))}, and no worker rounds as "
                "that machine did; run this on such a machine, or set twins back to what it was"
            )

    def _next_round(self) -> bool:
        """Do the most urgent kind of work. Return False once nothing more can be done."""
        if not self._kind_of_worker:
            return self._find_another_worker()
        if assignments := self._clean_twins():
            self._dispatch("clean twins", assignments)
        elif assignments := self._reference_runs():
            self._dispatch("nudged twins and other healthy runs", assignments)
        else:
            self._sets.check_new_sets()
            if not self._store.pending:
                return bool(self._sets.incomplete()) and self._find_another_worker()
            self._dispatch("faulty runs", self._faulty_runs())
        return True

    def _find_another_worker(self) -> bool:
        """Find a new worker and learn its kind. Return False if all the workers are known."""
        task = Task(twin_job=next(iter(self._twin_jobs.values())))
        [(_, reply)] = self._workers.run(work, [task], [set(self._kind_of_worker)])
        if reply is NO_WORKER:
            return False
        if isinstance(reply, LostTask):
            raise StudyError(f"the study could not begin: {reply.reason}")
        self._kind_of_worker[reply.worker] = reply.kind
        return True

    def _dispatch(self, title: str, assignments: Sequence[_Assignment]) -> None:
        """Send out one round of tasks under a progress bar, and handle each reply as it comes."""
        tasks = [assignment.task for assignment in assignments]
        steps = [task.twin_job.training.steps - task.jobs[0].conditions.start for task in tasks]
        unsuitable_workers = [
            {name for name, kind in self._kind_of_worker.items() if kind not in task.checkpoints}
            for task in tasks
        ]
        gone_kinds: set[str] = set()
        job_count = sum(len(task.jobs) for task in tasks)
        with progress(f"{title} ({job_count:,})", sum(steps)) as advance:
            for index, reply in self._workers.run(work, tasks, unsuitable_workers):
                job = tasks[index].jobs[0]
                if isinstance(reply, Reply):
                    self._kind_of_worker[reply.worker] = reply.kind
                    self._store.check_code(reply.module_digests)
                if reply is NO_WORKER and self._retries[job] < _MAX_RETRIES:
                    self._retries[job] += 1
                    gone_kinds |= set(tasks[index].checkpoints)
                elif isinstance(reply, LostTask) or reply.results:
                    assignments[index].on_reply(reply)
                    advance(steps[index])
        self._kind_of_worker = {
            name: kind for name, kind in self._kind_of_worker.items() if kind not in gone_kinds
        }

    def _checkpoints(self, fmt: str, set_name: str | None = None) -> dict[str, Path]:
        """Return, for each kind of machine among the workers, the checkpoints of its set of twins.

        With a `set_name`, only the kinds that joined that set are included.
        """
        present_kinds = set(self._kind_of_worker.values())
        return {
            kind: self._folder.for_twin_set(name).checkpoints(fmt)
            for kind, name in self._sets.joined[fmt].items()
            if kind in present_kinds and set_name in (None, name)
        }

    def _clean_twins(self) -> list[_Assignment]:
        """Assign each format's clean twin to each kind of machine that has not trained it."""
        assignments = []
        for kind in dict.fromkeys(self._kind_of_worker.values()):
            for fmt, twin_job in self._twin_jobs.items():
                if kind in self._sets.joined[fmt]:
                    continue
                draft = self._folder.drafts / secrets.token_hex(8)
                draft.mkdir(parents=True)
                needs_nan_check = fmt in self._sets.formats_with_nan_check
                task = Task(
                    twin_job=twin_job,
                    jobs=(twin_job,),
                    checkpoints={kind: draft},
                    tests_nan_check=bool(twin_job.training.function) and needs_nan_check,
                )
                on_reply = functools.partial(self._on_clean_twin, twin_job, draft)
                assignments.append(_Assignment(task, on_reply))
        return assignments

    def _on_clean_twin(self, twin_job: Job, draft: Path, reply: Reply | LostTask) -> None:
        result = _healthy_result(twin_job, reply)
        assert isinstance(reply, Reply)
        assert reply.spot_check
        if reply.ignores_nan_check:
            raise StudyError(twins.IGNORED_NAN_CHECK)
        self._sets.join(reply.kind, twin_job.conditions.format, result, reply.spot_check, draft)
        shutil.rmtree(draft, ignore_errors=True)

    def _reference_runs(self) -> list[_Assignment]:
        """Assign the healthy runs, other than the clean twin, that the sets of twins still lack."""
        assignments = []
        for fmt, twin_job in self._twin_jobs.items():
            for name in dict.fromkeys(self._sets.joined[fmt].values()):
                checkpoints = self._checkpoints(fmt, name)
                if checkpoints and (self._store.pending or name in self._store.sets_in_use[fmt]):
                    for path, job in self._sets.missing(fmt, name).items():
                        task = Task(twin_job=twin_job, jobs=(job,), checkpoints=checkpoints)
                        on_reply = functools.partial(self._on_reference_run, name, path, job)
                        assignments.append(_Assignment(task, on_reply))
        return assignments

    def _on_reference_run(
        self, set_name: str, path: Path, job: Job, reply: Reply | LostTask
    ) -> None:
        result, fmt = _healthy_result(job, reply), job.conditions.format
        assert isinstance(reply, Reply)
        assert reply.spot_check
        self._sets.verify_spot_check(fmt, set_name, reply.spot_check)
        self._sets.check_against_twin(fmt, set_name, job, result)
        self._store.write(path, dataclasses.replace(result, kind=reply.kind, twins=set_name))

    def _faulty_runs(self) -> list[_Assignment]:
        """Assign the pending runs. Two that differ only in the NaN check share a task.

        The tasks are shuffled, so that the runs that have ended at any moment are a fair sample,
        and the progress bar can estimate the time that is left.
        """
        pending = sorted(self._store.pending.values(), key=lambda run: not run.conditions.nan_check)
        pairs: dict[object, list[Run]] = defaultdict(list)
        for run in pending:
            key = run.sweep, run.draw, dataclasses.replace(run.conditions, nan_check=False)
            pairs[run.number if run.number in self._unpaired_runs else key].append(run)
        checkpoints = {fmt: self._checkpoints(fmt) for fmt in self._twin_jobs}
        assignments = []
        for runs in pairs.values():
            fmt = runs[0].conditions.format
            twin_job = self._twin_jobs[fmt]
            jobs = tuple(
                dataclasses.replace(twin_job, conditions=run.conditions, checkpoint_steps=None)
                for run in runs
            )
            task = Task(twin_job=twin_job, jobs=jobs, checkpoints=checkpoints[fmt])
            assignments.append(_Assignment(task, functools.partial(self._on_faulty_runs, runs)))
        order = np.argsort(random_words(0, "order", len(assignments)))
        return [assignments[index] for index in order]

    def _on_faulty_runs(self, runs: Sequence[Run], reply: Reply | LostTask) -> None:
        if isinstance(reply, LostTask):
            if len(runs) == 1:
                self._store.write_run(runs[0], Result(error=reply.reason))
            self._unpaired_runs |= {run.number for run in runs}
            return
        fmt, results = runs[0].conditions.format, reply.results
        name = self._sets.joined[fmt][reply.kind]
        if reply.spot_check and reply.spot_check.error:
            # The spot check, a few healthy steps that test the worker, has failed. The runs cannot
            # be trusted without it, so they get its error.
            results = (reply.spot_check,) * len(runs)
        elif reply.spot_check:
            self._sets.verify_spot_check(fmt, name, reply.spot_check)
        for run, result in zip(runs, results, strict=True):
            self._store.write_run(run, dataclasses.replace(result, kind=reply.kind, twins=name))


def _healthy_result(job: Job, reply: Reply | LostTask) -> Result:
    """Return a healthy job's result, or stop the study if the job or its spot check failed."""
    if isinstance(reply, LostTask):
        result = Result(error=reply.reason)
    elif reply.spot_check and reply.spot_check.error:
        result = reply.spot_check
    else:
        result = reply.results[0]
    twins.check_healthy(job, result)
    return result
