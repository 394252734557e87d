"""Handing a study's runs to workers, whose kinds of machine are learnt from their replies.

The work goes in rounds. A kind of machine first trains the clean twins, and then the other healthy
runs of its sets. Faulty runs go to any worker once all known kinds are ready. A worker of a new
kind hands its tasks back untouched, and the next rounds make it ready too.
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
from stuckat.core.workers.cluster import NO_WORKER, Lost, Workers
from stuckat.core.workers.progress import progress
from stuckat.study.run import twins
from stuckat.study.run.twin_sets import TwinSets
from stuckat.study.run.worker import Reply, Task, work
from stuckat.study.spec.plan import Run
from stuckat.study.storage.stored import Stored
from stuckat.study.training.job import Job
from stuckat.study.training.results import Result

_MOST_ABANDONED = 3  # times that one healthy run may lose all the workers that could do it


@dataclass(frozen=True, slots=True)
class _Order:
    task: Task
    take: Callable[[Reply | Lost], None]  # checks and stores what comes of it


class Dispatcher:
    def __init__(
        self, workers: Workers, stored: Stored, cleans: Mapping[str, Job], runs: Sequence[Run]
    ) -> None:
        self._workers, self._stored, self._cleans = workers, stored, cleans
        self._folder, self._sets = stored.folder, TwinSets(stored, cleans, runs)
        self._kinds: dict[str, str] = {}  # by worker
        self._apart: set[int] = set()  # the runs of pairs that were lost; one of two may be sound
        self._abandoned: Counter[Job] = Counter()

    def is_needed(self) -> bool:
        """A finished study of a user's function is proved too: its table may be of older code."""
        own = self._stored.manifest.training.function
        return bool(own or self._stored.left or self._sets.incomplete())

    def run(self) -> None:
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
        if not self._kinds:
            return self._meet_another_worker()
        if orders := self._clean_twins():
            self._do("clean twins", orders)
        elif orders := self._healthy_runs():
            self._do("nudged twins and other healthy runs", orders)
        else:
            self._sets.check_new_sets()
            if not self._stored.left:
                return bool(self._sets.incomplete()) and self._meet_another_worker()
            self._do("faulty runs", self._faulty_runs())
        return True

    def _meet_another_worker(self) -> bool:
        task = Task(clean=next(iter(self._cleans.values())))
        [(_, reply)] = self._workers.run(work, [task], [set(self._kinds)])
        if reply is NO_WORKER:
            return False
        if isinstance(reply, Lost):
            raise StudyError(f"the study could not begin: {reply.reason}")
        self._kinds[reply.worker] = reply.kind
        return True

    def _do(self, title: str, orders: Sequence[_Order]) -> None:
        tasks = [order.task for order in orders]
        sizes = [task.clean.training.steps - task.jobs[0].conditions.start for task in tasks]
        avoid = [
            {worker for worker, kind in self._kinds.items() if kind not in task.checkpoints}
            for task in tasks
        ]
        gone: set[str] = set()
        count = sum(len(task.jobs) for task in tasks)
        with progress(f"{title} ({count:,})", sum(sizes)) as advance:
            for index, reply in self._workers.run(work, tasks, avoid):
                job = tasks[index].jobs[0]
                if isinstance(reply, Reply):
                    self._kinds[reply.worker] = reply.kind
                    self._stored.check_code(reply.code)
                if reply is NO_WORKER and self._abandoned[job] < _MOST_ABANDONED:
                    self._abandoned[job] += 1
                    gone |= set(tasks[index].checkpoints)
                elif isinstance(reply, Lost) or reply.results:
                    orders[index].take(reply)
                    advance(sizes[index])
        self._kinds = {worker: kind for worker, kind in self._kinds.items() if kind not in gone}

    def _checkpoints(self, fmt: str, name: str | None = None) -> dict[str, Path]:
        """Give the checkpoints of each kind of machine that has joined a set, or any set."""
        joined, present = self._sets.joined[fmt], set(self._kinds.values())
        return {
            kind: self._folder.of_twins(own).weights(fmt)
            for kind, own in joined.items()
            if kind in present and name in (None, own)
        }

    def _clean_twins(self) -> list[_Order]:
        orders = []
        for kind in dict.fromkeys(self._kinds.values()):
            for fmt, clean in self._cleans.items():
                if kind not in self._sets.joined[fmt]:
                    (draft := self._folder.drafts / secrets.token_hex(8)).mkdir(parents=True)
                    tries = bool(clean.training.function) and fmt in self._sets.with_nan_check
                    task = Task(
                        clean=clean, jobs=(clean,), checkpoints={kind: draft}, tries_nan_check=tries
                    )
                    orders.append(_Order(task, functools.partial(self._take_twin, clean, draft)))
        return orders

    def _take_twin(self, clean: Job, draft: Path, reply: Reply | Lost) -> None:
        result = _sound_result(clean, reply)
        assert isinstance(reply, Reply)
        assert reply.spot_check
        if reply.ignores_nan_check:
            raise StudyError(twins.IGNORED_NAN_CHECK)
        self._sets.join(reply.kind, clean.conditions.format, result, reply.spot_check, draft)
        shutil.rmtree(draft, ignore_errors=True)

    def _healthy_runs(self) -> list[_Order]:
        orders = []
        for fmt, clean in self._cleans.items():
            for name in dict.fromkeys(self._sets.joined[fmt].values()):
                checkpoints = self._checkpoints(fmt, name)
                if checkpoints and (self._stored.left or name in self._stored.kinds[fmt]):
                    orders += [
                        _Order(
                            Task(clean=clean, jobs=(job,), checkpoints=checkpoints),
                            functools.partial(self._take_healthy, name, path, job),
                        )
                        for path, job in self._sets.missing(fmt, name).items()
                    ]
        return orders

    def _take_healthy(self, name: str, path: Path, job: Job, reply: Reply | Lost) -> None:
        result, fmt = _sound_result(job, reply), job.conditions.format
        assert isinstance(reply, Reply)
        assert reply.spot_check
        self._sets.check_spot(fmt, name, reply.spot_check)
        self._sets.check_against_twin(fmt, name, job, result)
        self._stored.write(path, dataclasses.replace(result, kind=reply.kind, twins=name))

    def _faulty_runs(self) -> list[_Order]:
        """Pair the runs that differ only in the NaN check. Shuffle them, so that those that have
        ended are a fair sample, and the time left can be told."""
        pairs: dict[object, list[Run]] = defaultdict(list)
        for run in sorted(self._stored.left.values(), key=lambda run: not run.conditions.nan_check):
            key = run.sweep, run.draw, dataclasses.replace(run.conditions, nan_check=False)
            pairs[run.number if run.number in self._apart else key].append(run)
        orders, checkpoints = [], {fmt: self._checkpoints(fmt) for fmt in self._cleans}
        for runs in pairs.values():
            clean = self._cleans[fmt := runs[0].conditions.format]
            jobs = [dataclasses.replace(clean, conditions=r.conditions, saves=None) for r in runs]
            task = Task(clean=clean, jobs=tuple(jobs), checkpoints=checkpoints[fmt])
            orders.append(_Order(task, functools.partial(self._take_faulty, runs)))
        return [orders[index] for index in np.argsort(random_words(0, "order", len(orders)))]

    def _take_faulty(self, runs: Sequence[Run], reply: Reply | Lost) -> None:
        if isinstance(reply, Lost):
            if len(runs) == 1:
                self._stored.write_run(runs[0], Result(error=reply.reason))
            self._apart |= {run.number for run in runs}
            return
        fmt, results = runs[0].conditions.format, reply.results
        name = self._sets.joined[fmt][reply.kind]
        if reply.spot_check and reply.spot_check.error:  # so the runs are not known to be sound
            results = (reply.spot_check,) * len(runs)
        elif reply.spot_check:
            self._sets.check_spot(fmt, name, reply.spot_check)
        for run, result in zip(runs, results, strict=True):
            self._stored.write_run(run, dataclasses.replace(result, kind=reply.kind, twins=name))


def _sound_result(job: Job, reply: Reply | Lost) -> Result:
    """Give a healthy run's result, or refuse it if it or its spot check failed."""
    if isinstance(reply, Lost):
        result = Result(error=reply.reason)
    elif reply.spot_check and reply.spot_check.error:
        result = reply.spot_check
    else:
        result = reply.results[0]
    twins.check_healthy(job, result)
    return result
