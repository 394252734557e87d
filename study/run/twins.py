"""The healthy runs that faulty ones are held against, and what must be true of them."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from stuckat.core.errors import StudyError
from stuckat.study.analysis.outcomes import LEAST_CHANGE, upsets_in
from stuckat.study.training.job import Job
from stuckat.study.training.results import Result

IGNORED_NAN_CHECK = (
    "the NaN check is asked for, but the training function never reads run.nan_check, not even "
    "when its loss is NaN; have it skip such an update if run.nan_check is true, or leave the NaN "
    "check out"
)


def resumed(clean: Job, start: int, nudge: int | None) -> Job:
    conditions = dataclasses.replace(clean.conditions, start=start)
    return dataclasses.replace(clean, conditions=conditions, saves=None, nudge=nudge, watched=False)


def with_nan_check(clean: Job, start: int) -> Job:
    job = resumed(clean, start, None)
    return dataclasses.replace(job, conditions=dataclasses.replace(job.conditions, nan_check=True))


def spot_check(clean: Job) -> Job:
    """Give the job that trains a few healthy steps from the twin's first checkpoint."""
    assert clean.saves
    return dataclasses.replace(resumed(clean, clean.saves[0], None), brief=True)


def provoking(clean: Job) -> Job:
    return dataclasses.replace(with_nan_check(clean, 0), alone=True, brief=True, provoking=True)


def check_healthy(job: Job, result: Result) -> None:
    name = f"a healthy run in {job.conditions.format}"
    if result.error:
        raise StudyError(f"{name} failed, so nothing can be judged against it: {result.error}")
    own = not job.training.function
    # Runs with the NaN check and without it share a twin, which is sound only if it is moot.
    if not 0 < result.last("perplexity") < math.inf or (
        own and not job.conditions.nan_check and upsets_in(result)
    ):
        hint = "; lower learning_rate" if own else ""
        if own and job.conditions.format == "fp16":
            hint += " or loss_scale"
        raise StudyError(
            f"{name} overflowed or has no finite, positive perplexity, so nothing can be judged "
            f"against it{hint}"
        )


def on_a_gpu(result: Result) -> bool:
    """A GPU's kernels need not repeat to the bit, so less is asked of a run there."""
    return "CUDA" in result.machine


def same_figures(ours: ArrayLike, theirs: ArrayLike, *, exactly: bool) -> bool:
    share = 0 if exactly else LEAST_CHANGE
    return bool(np.allclose(ours, theirs, rtol=share, atol=0, equal_nan=True))


def same_training(result: Result, clean: Result) -> bool:
    """Tell whether two whole runs logged the very same figures at every step."""
    return all(
        np.array_equal(result.column(name), clean.column(name), equal_nan=True)
        for name in ("loss", "grad_norm", "perplexity")
    )


def follows(result: Result, clean: Result, *, exactly: bool = True) -> bool:
    """Tell whether a healthy run had the clean twin's losses in the steps that it trained."""
    theirs = clean.column("loss")[result.column("step")]
    return same_figures(result.column("loss"), theirs, exactly=exactly)


def repeats(control: Result, clean: Result) -> bool:
    """Tell whether a healthy run gave the clean twin's losses, weights and perplexity again."""
    same_end = control.identical and control.last("perplexity") == clean.last("perplexity")
    return same_end and follows(control, clean)


def not_repeated(result: Result) -> StudyError:
    return StudyError(
        f"resumed at step {result.column('step')[0]} without a fault, the training did not "
        "repeat itself, so any difference could be taken for a fault's; make each batch follow "
        "from the step's number, seed whatever else is random with run.seed, and pass schedulers "
        "and scalers to run.steps as state"
    )


def check_control(control: Result, clean: Result, *, other_check: bool = False) -> None:
    """A run that resumes with no fault and no nudge must end as its twin did. What a GPU does not
    repeat, the nudged twins measure too."""
    if on_a_gpu(clean) or repeats(control, clean):
        return
    if other_check:
        raise StudyError(
            "without a fault, the training ends otherwise with the NaN check than without it, so "
            "the two cannot share a twin; give each value of nan_check a study of its own"
        )
    raise not_repeated(control)


def check_other_seed(result: Result, clean: Result) -> None:
    if follows(result, clean):
        raise StudyError(
            "a clean run with another seed had the very same losses, so the detectors cannot be "
            "calibrated; have the training function take its seeds from run.seed"
        )
