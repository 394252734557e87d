"""The healthy runs that a faulty run is compared with: their jobs, and the checks they must pass.

The *clean twin* is the same training without the fault. It trains from step 0 and saves
checkpoints, from which three other kinds of run resume:

- A *control run* changes nothing, so it must reproduce the clean twin. That shows that a difference
  in a faulty run comes from its fault.
- A *nudged twin* moves every weight by one ulp, which shows how much rounding can change a run.
- A *spot check* is a control run of a few steps, which shows that a worker still trains as the
  clean twin did.

Both a study and `stuckat train` use these. `twin_job` is always the clean twin's job.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from stuckat.core.errors import StudyError
from stuckat.study.analysis.outcomes import MIN_CHANGE, count_skipped_or_non_finite
from stuckat.study.training.job import Job
from stuckat.study.training.results import Result

IGNORED_NAN_CHECK = (
    "the NaN check is asked for, but the training function never reads run.nan_check, not even "
    "when its loss is NaN; have it skip such an update if run.nan_check is true, or leave the NaN "
    "check out"
)


def resumed_job(twin_job: Job, start: int, nudge_seed: int | None) -> Job:
    """Make a nudged twin's job from step `start`, or a control run's if `nudge_seed` is None."""
    return dataclasses.replace(
        twin_job,
        conditions=dataclasses.replace(twin_job.conditions, start=start),
        checkpoint_steps=None,
        nudge_seed=nudge_seed,
        logs_detectors=False,
    )


def control_job_with_nan_check(twin_job: Job, start: int) -> Job:
    """Make the job of a control run that resumes at step `start` with the NaN check on."""
    job = resumed_job(twin_job, start, None)
    return dataclasses.replace(job, conditions=dataclasses.replace(job.conditions, nan_check=True))


def spot_check_job(twin_job: Job) -> Job:
    """Make the job that trains a few healthy steps from the twin's first checkpoint."""
    assert twin_job.checkpoint_steps
    job = resumed_job(twin_job, twin_job.checkpoint_steps[0], None)
    return dataclasses.replace(job, brief=True)


def forced_nan_job(twin_job: Job) -> Job:
    """Make the short job that forces a NaN, to see whether the function reads `run.nan_check`."""
    job = control_job_with_nan_check(twin_job, 0)
    return dataclasses.replace(job, standalone=True, brief=True, forces_nan=True)


def check_healthy(job: Job, result: Result) -> None:
    """Refuse the `result` of a healthy `job` if it failed or diverged."""
    name = f"a healthy run in {job.conditions.format}"
    if result.error:
        raise StudyError(f"{name} failed, so nothing can be judged against it: {result.error}")
    is_built_in = not job.training.function
    # Runs with and without the NaN check share one twin. That is valid only if the check would
    # never have skipped a step of that twin.
    if not 0 < result.last("perplexity") < math.inf or (
        is_built_in and not job.conditions.nan_check and count_skipped_or_non_finite(result)
    ):
        hint = "; lower learning_rate" if is_built_in else ""
        if is_built_in and job.conditions.format == "fp16":
            hint += " or loss_scale"
        raise StudyError(
            f"{name} overflowed or has no finite, positive perplexity, so nothing can be judged "
            f"against it{hint}"
        )


def on_a_gpu(result: Result) -> bool:
    """Tell whether a run trained on a GPU, whose kernels need not repeat to the bit."""
    return "CUDA" in result.machine


def same_figures(first: ArrayLike, second: ArrayLike, *, exactly: bool) -> bool:
    """Tell whether two arrays are equal: `exactly`, or else to within `MIN_CHANGE`."""
    tolerance = 0 if exactly else MIN_CHANGE
    return bool(np.allclose(first, second, rtol=tolerance, atol=0, equal_nan=True))


def same_training(result: Result, twin: Result) -> bool:
    """Tell whether two whole runs logged the very same figures at every step."""
    return all(
        np.array_equal(result.column(name), twin.column(name), equal_nan=True)
        for name in ("loss", "grad_norm", "perplexity")
    )


def same_losses(result: Result, twin: Result, *, exactly: bool = True) -> bool:
    """Tell whether a run had the clean twin's losses, in the steps that it trained."""
    twin_losses = twin.column("loss")[result.column("step")]
    return same_figures(result.column("loss"), twin_losses, exactly=exactly)


def repeats(control: Result, twin: Result) -> bool:
    """Tell whether a control run gave the clean twin's losses, weights and perplexity again."""
    same_end = control.identical and control.last("perplexity") == twin.last("perplexity")
    return same_end and same_losses(control, twin)


def not_repeated_error(result: Result) -> StudyError:
    """Make the error for a control run or a spot check whose `result` differs from the twin's."""
    return StudyError(
        f"resumed at step {result.column('step')[0]} without a fault, the training did not "
        "repeat itself, so any difference could be taken for a fault's; make each batch follow "
        "from the step's number, seed whatever else is random with run.seed, and pass schedulers "
        "and scalers to run.steps as state"
    )


def check_control(control: Result, twin: Result, *, nan_check_differs: bool = False) -> None:
    """Refuse a control run that does not repeat its clean twin.

    A GPU is exempt, since it may be nondeterministic. The nudged twins have the same noise, which
    widens the thresholds that faulty runs are judged by.

    Args:
        control: The control run's result.
        twin: The clean twin's result.
        nan_check_differs: Whether only one of the two runs had the NaN check on. If so, the error
            names the check as the cause.
    """
    if on_a_gpu(twin) or repeats(control, twin):
        return
    if nan_check_differs:
        raise StudyError(
            "even without a fault, the training ends differently with the NaN check than without "
            "it, so the two cannot share a twin; give each value of nan_check a study of its own"
        )
    raise not_repeated_error(control)


def check_clean_run(result: Result, twin: Result) -> None:
    """Refuse a run for calibrating detectors if, despite its new seed, it equals the clean twin."""
    if same_losses(result, twin):
        raise StudyError(
            "a clean run with another seed had the very same losses, so the detectors cannot be "
            "calibrated; have the training function take its seeds from run.seed"
        )
