"""Check that a search's simulator still gives the figures that are in its log.

Figures from two versions of a simulator must not be compared. So before `exploration.py` resumes a
search, it calls `check_repeatable`, which evaluates one logged design again.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from stuckat.core.errors import OptionError
from stuckat.core.workers.progress import print_status
from stuckat.dse.design.evaluation import OBJECTIVES, Evaluation
from stuckat.dse.design.space import A100, SIZES, Design
from stuckat.dse.search.loop import Step

_ROUNDING = 1e-6  # Another machine's arithmetic may change a figure by this share.
_DEVIATIONS = 5  # A noisy figure may lie this many standard deviations from its repetitions' mean.
_MAX_RUNS = 6
_RUNS_WITHOUT_NOISE = 3  # A figure that is the same in this many runs is taken to have no noise.


def _step_to_repeat(steps: Sequence[Step]) -> Step:
    """Choose the latest of the designs that differ from the A100 in the most parameters.

    A simulator is often calibrated on the A100, so a change to the simulator shows least there.
    """
    return max(
        reversed(steps),
        key=lambda step: sum(step.result.design[name] != A100[name] for name in SIZES),
    )


def _agrees(logged: float, repeated: Sequence[float]) -> bool:
    """Tell whether a logged figure matches its repetitions, to within rounding or their noise."""
    noise = statistics.stdev(repeated) if len(repeated) > 1 else 0
    mean = statistics.fmean(repeated)
    return math.isclose(logged, mean, rel_tol=_ROUNDING, abs_tol=_DEVIATIONS * noise)


def check_repeatable(
    steps: Sequence[Step], evaluate: Callable[[Design], Evaluation], source: str, log: Path
) -> None:
    """Evaluate one logged design again, and raise `OptionError` unless it has the logged figures.

    An evaluation may take hours, so one that agrees with the log is enough. If the first disagrees,
    a few more are made, to tell a real change from the simulator's noise.

    Args:
        steps: The log's evaluations; at least one.
        evaluate: Gives a design's figures as they are now.
        source: What the messages call `evaluate`, such as "the simulator".
        log: The log's path, for the messages.
    """
    step = _step_to_repeat(steps)
    logged = step.result.values
    repeated: dict[str, list[float]] = {name: [] for name in OBJECTIVES}
    for runs in range(1, _MAX_RUNS + 1):
        for name, value in evaluate(step.result.design).values.items():
            repeated[name].append(value)
        differing = [name for name in OBJECTIVES if not _agrees(logged[name], repeated[name])]
        if not differing:
            if runs > 1:
                print_status(f"{source} is noisy, and the logged figures are within its noise")
            return
        if runs == 1:
            print_status(
                f"evaluation {step.number} came out differently; repeating it, in case of noise"
            )
        differs_without_noise = any(len(set(repeated[name])) == 1 for name in differing)
        if runs >= _RUNS_WITHOUT_NOISE and differs_without_noise:
            break
    name = differing[0]
    raise OptionError(
        f"{source} has changed since {log} was written: evaluation {step.number} had {name} "
        f"{logged[name]:.7g}, and now has {statistics.fmean(repeated[name]):.7g} (the mean of "
        f"{runs} runs). The log is left as it is. Go on with {source} as it was, or start a new "
        "search with another --out"
    )
