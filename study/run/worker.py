"""The code that runs in a worker's process: it takes a `Task`, trains its jobs, and replies.

`dispatch.py` sends the tasks, and has the workers call `work`. `stuckat train` calls `train`
directly. Torch is imported only inside the functions, because the process that plans a study and
collects its results imports this module too, and has no use for torch.

Most jobs resume from a checkpoint of the *clean twin*, the same training without a fault. A *spot
check* trains a few healthy steps from such a checkpoint, to test that the worker still reproduces
the clean twin. A worker's *kind of machine* is a digest of all that decides how it rounds.
"""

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
from stuckat.signatures_db.database import Database, open_all
from stuckat.study.run import twins
from stuckat.study.spec.settings import site_of
from stuckat.study.spec.sources import imported_code, load_function, source_digest
from stuckat.study.training.job import Job
from stuckat.study.training.results import Result

if TYPE_CHECKING:
    from stuckat.study.training.training_run import TrainingRun

# An injected fault and an imported training function affect every thread of the process.
_one_task_at_a_time = threading.Lock()
# The spot checks that the built-in GPT-2 has trained in this process, keyed by `twin_job`.
_gpt2_spot_checks: dict[Job, Result] = {}


@dataclass(frozen=True, slots=True, kw_only=True)
class Task:
    """The jobs that one worker trains in a row. A task without jobs asks for the worker's kind.

    Attributes:
        twin_job: The clean twin's job in the jobs' format, from which spot checks are made.
        jobs: One job, or two that differ only in the NaN check. The one with the check is first.
        checkpoints: For each kind of machine that may train the jobs, the folder of its twin's
            checkpoints.
        tests_nan_check: Whether to find out if the user's function reads `run.nan_check`.
    """

    twin_job: Job
    jobs: tuple[Job, ...] = ()
    checkpoints: Mapping[str, Path] = field(default_factory=dict)
    tests_nan_check: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """A worker's answer to a `Task`.

    Attributes:
        worker: The worker's name.
        kind: Its kind of machine.
        results: One for each job, or none if the task was not for this kind of machine.
        spot_check: A few healthy steps that were trained after the jobs, if any job trained.
        module_digests: The digest of each of the user's modules that the function imported.
        ignores_nan_check: Whether the function was tested, and never read `run.nan_check`.
    """

    worker: str
    kind: str
    results: tuple[Result, ...] = ()
    spot_check: Result | None = None
    module_digests: Mapping[str, str] = field(default_factory=dict)
    ignores_nan_check: bool = False


@functools.lru_cache(maxsize=1)
def _open_databases(paths: tuple[Path, ...], launch_id: str) -> Database:
    """Open the user's databases once per `stuckat study run`. `launch_id` only keys the cache."""
    return open_all(paths)


def _run_and_function(
    job: Job, site: FaultSite | None, advance: Advance = lambda _: None
) -> tuple["TrainingRun", Callable[["TrainingRun"], object]]:
    """Make a job's `TrainingRun`, and find the training function that is to be called with it."""
    import torch

    from stuckat.study.training.machines import device_for
    from stuckat.study.training.training_run import TrainingRun

    function: Callable[[TrainingRun], object]
    if job.training.function:
        if job.function_digest not in (None, source_digest(job.training)):
            raise OptionError(f"{job.training.function} has changed since the study began")
        function = load_function(job.training, job.launch_id)
    else:
        from stuckat.study.training import gpt2

        function = functools.partial(gpt2.train, training=job.training, text=job.text)
    torch.set_num_threads(job.training.threads)
    return TrainingRun(job, site, device_for(job.training.device), advance), function


def train(job: Job, site: FaultSite | None, advance: Advance = lambda _: None) -> Result:
    """Train one run in this process. Whatever the training function raises is passed on.

    Args:
        job: The run to train.
        site: The fault to inject, or None for a healthy run.
        advance: It is called with the number of steps just finished, for a progress bar.
    """
    from stuckat.study.training.training_run import run_function

    return run_function(*_run_and_function(job, site, advance))


def reads_nan_check(twin_job: Job) -> bool:
    """Tell whether a job's function reads `run.nan_check`, at the latest when its loss is NaN."""
    from stuckat.study.training.training_run import function_reads_nan_check

    return function_reads_nan_check(*_run_and_function(twins.forced_nan_job(twin_job), None))


def _result_or_error(job: Job) -> Result:
    """Train a job, and turn any exception into a result with an error.

    A run that diverges raises nothing, so an exception is never counted as a crash.
    """
    try:
        if not job.checkpoint_folder.is_dir():
            raise OptionError(
                f"a worker cannot see {job.checkpoint_folder}; put --out on a shared file system"
            )
        if not job.conditions.fault:
            return train(job, None)
        site = site_of(job.conditions, _open_databases(job.databases, job.launch_id))
        if any(map(site.draws, job.conditions.active_span(job.training.steps))):
            return train(job, site)
        return Result(identical=True)  # No step has the fault, so the run equals its twin.
    except StuckatError as error:
        return Result(error=str(error))
    except (Exception, SystemExit):
        return Result(error=traceback.format_exc().strip())


def _spot_check(twin_job: Job) -> Result:
    """Train a few healthy steps from the twin's checkpoint, for comparison with the twin.

    A user's function may read files that can change at any time, so it is checked after each
    task. The built-in GPT-2 is checked only once in each process.
    """
    result = _gpt2_spot_checks.get(twin_job) or _result_or_error(twins.spot_check_job(twin_job))
    if not twin_job.training.function and not result.error:
        _gpt2_spot_checks[twin_job] = result
    return result


def work(task: Task) -> Reply:
    """Train the jobs of a `task`, if it has checkpoints for this kind of machine."""
    from stuckat.study.training.machines import machine_kind

    with _one_task_at_a_time:
        reply = Reply(worker=worker_name(), kind=machine_kind(task.twin_job.training))
        if reply.kind not in task.checkpoints:
            return reply
        folder = task.checkpoints[reply.kind]
        twin_job = dataclasses.replace(task.twin_job, checkpoint_folder=folder)
        jobs = [dataclasses.replace(job, checkpoint_folder=folder) for job in task.jobs]
        is_built_in = not twin_job.training.function
        first = _result_or_error(jobs[0])
        # If the built-in NaN check never skipped a step, the run without it would be the same run.
        reuses_first = is_built_in and not first.error and not first.column("skipped").any()
        others = [first if reuses_first else _result_or_error(job) for job in jobs[1:]]
        results = (first, *others)
        trained = any(len(result.curves) for result in results)
        return dataclasses.replace(
            reply,
            results=results,
            spot_check=_spot_check(twin_job) if trained else None,
            ignores_nan_check=trained and task.tests_nan_check and not reads_nan_check(twin_job),
            module_digests={} if is_built_in else imported_code(),
        )
