"""Doing a job in this process, and a study's task in a worker."""

import dataclasses
import functools
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from stuckat.core.errors import OptionError, StuckatError
from stuckat.core.workers.cluster import worker_name
from stuckat.core.workers.parallel import Advance
from stuckat.injector.site import FaultSite
from stuckat.signatures_db.database import open_all
from stuckat.study.run import twins
from stuckat.study.spec.settings import site_of
from stuckat.study.spec.sources import imported_code, load_function, source_digest
from stuckat.study.training.job import Job
from stuckat.study.training.results import Result

if TYPE_CHECKING:  # the process that only plans and collects needs no torch
    from stuckat.study.training.training_run import TrainingRun

_one_at_a_time = threading.Lock()  # a fault is in the whole process, and so is an import
_open_all = functools.lru_cache(maxsize=1)(lambda paths, _: open_all(paths))


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """What one worker does in a row. Without jobs, it only asks for the worker's kind."""

    clean: Job  # of the clean twin in the jobs' format
    jobs: tuple[Job, ...] = ()  # one, or two that differ only in the NaN check, with it first
    # For each kind of machine that may do the jobs, the folder of its twin's checkpoints.
    checkpoints: Mapping[str, Path] = field(default_factory=dict)
    tries_nan_check: bool = False  # find out whether the function reads `run.nan_check`


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    worker: str
    kind: str
    results: tuple[Result, ...] = ()  # none, if the task was not for this kind of machine
    spot_check: Result | None = None  # a few healthy steps, trained just after the jobs
    code: Mapping[str, str] = field(default_factory=dict)  # see `imported_code`
    ignores_nan_check: bool = False


def _prepared(
    job: Job, site: FaultSite | None, advance: Advance = lambda _: None
) -> tuple["TrainingRun", Callable[["TrainingRun"], object]]:
    import torch

    from stuckat.study.training.machines import device_for
    from stuckat.study.training.training_run import TrainingRun

    function: Callable[[TrainingRun], object]
    if job.training.function:
        if job.source not in (None, source_digest(job.training)):
            raise OptionError(f"{job.training.function} has changed since the study began")
        function = load_function(job.training, job.launch)
    else:
        from stuckat.study.training import gpt2

        function = functools.partial(gpt2.train, training=job.training, text=job.text)
    torch.set_num_threads(job.training.threads)
    return TrainingRun(job, site, device_for(job.training.device), advance), function


def train(job: Job, site: FaultSite | None, advance: Advance = lambda _: None) -> Result:
    from stuckat.study.training.training_run import drive

    return drive(*_prepared(job, site, advance))


def reads_nan_check(clean: Job) -> bool:
    """Tell whether the function reads `run.nan_check`, at the latest when its loss is NaN."""
    from stuckat.study.training.training_run import asks_for_nan_check

    return asks_for_nan_check(*_prepared(twins.provoking(clean), None))


def _attempt(job: Job) -> Result:
    """A diverged run ends like any other. So whatever is raised is an error, and never a crash."""
    try:
        if not job.twin.is_dir():
            raise OptionError(f"a worker cannot see {job.twin}; put --out on a shared file system")
        if not job.conditions.fault:
            return train(job, None)
        site = site_of(job.conditions, _open_all(job.databases, job.launch))
        drawn = any(map(site.draws, job.conditions.active_span(job.training.steps)))
        return train(job, site) if drawn else Result(identical=True)
    except StuckatError as error:
        return Result(error=str(error))
    except (Exception, SystemExit):
        return Result(error=traceback.format_exc().strip())


_passed: dict[Job, Result] = {}  # the built-in GPT-2's spot checks


def _spot_check(clean: Job) -> Result:
    """A user's function may read files, which can change at any time, so it is checked after
    each task. The built-in GPT-2 is checked once in each process."""
    result = _passed.get(clean) or _attempt(twins.spot_check(clean))
    if not clean.training.function and not result.error:
        _passed[clean] = result
    return result


def work(task: Task) -> Reply:
    from stuckat.study.training.machines import machine_kind

    with _one_at_a_time:
        reply = Reply(worker=worker_name(), kind=machine_kind(task.clean.training))
        if reply.kind not in task.checkpoints:
            return reply
        folder, own = task.checkpoints[reply.kind], bool(task.clean.training.function)
        clean, *jobs = (dataclasses.replace(job, twin=folder) for job in (task.clean, *task.jobs))
        first = _attempt(jobs[0])
        # If our own NaN check never skipped a step, the run without it is the same run.
        same = not (first.error or own or first.column("skipped").any())
        results = (first, *(first if same else _attempt(job) for job in jobs[1:]))
        trained = any(len(result.curves) for result in results)
        return dataclasses.replace(
            reply,
            results=results,
            spot_check=_spot_check(clean) if trained else None,
            ignores_nan_check=trained and task.tries_nan_check and not reads_nan_check(clean),
            code=imported_code() if own else {},
        )
