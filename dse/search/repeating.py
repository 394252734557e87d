"""Repeating a logged evaluation, to show that a search can go on with the same simulator."""

import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

from stuckat.core.errors import OptionError
from stuckat.core.workers.progress import say
from stuckat.dse.design.evaluation import OBJECTIVES, Evaluation
from stuckat.dse.design.space import A100, SIZES, Design
from stuckat.dse.search.loop import Step

_ROUNDING = 1e-6  # the relative difference that another machine's arithmetic may make
_DEVIATIONS = 5  # how far from its repetitions a noisy figure may lie, in standard deviations
_MOST_RUNS = 6
_RUNS_WITHOUT_NOISE = 3  # A figure that is the same in so many runs is taken to have no noise.


def _most_telling(steps: Sequence[Step]) -> Step:
    """Choose the latest of the designs that differ from the A100 in the most parameters.

    A simulator is often calibrated on the A100, so that a change to it shows least there.
    """
    return max(
        reversed(steps), key=lambda step: sum(step.result.design[n] != A100[n] for n in SIZES)
    )


def _agrees(logged: float, repeated: Sequence[float]) -> bool:
    noise = statistics.stdev(repeated) if len(repeated) > 1 else 0
    mean = statistics.fmean(repeated)
    return math.isclose(logged, mean, rel_tol=_ROUNDING, abs_tol=_DEVIATIONS * noise)


def check_repeatable(
    steps: Sequence[Step], evaluate: Callable[[Design], Evaluation], source: str, log: Path
) -> None:
    """Evaluate one logged design again, and raise `OptionError` unless it has the logged figures.

    An evaluation may take hours, so one is enough if it agrees. Only if it does not are there a few
    more, which tell a change from the simulator's noise.

    Args:
        steps: The log's evaluations; at least one.
        evaluate: Gives a design's figures as they are now.
        source: What gives them, for the messages, as in "the simulator".
        log: The log's path, for the messages.
    """
    step = _most_telling(steps)
    logged = step.result.values
    repeated: dict[str, list[float]] = {name: [] for name in OBJECTIVES}
    for runs in range(1, _MOST_RUNS + 1):
        for name, value in evaluate(step.result.design).values.items():
            repeated[name].append(value)
        differing = [name for name in OBJECTIVES if not _agrees(logged[name], repeated[name])]
        if not differing:
            if runs > 1:
                say(f"{source} is noisy, and the logged figures are within its noise")
            return
        if runs == 1:
            say(f"evaluation {step.number} came out differently; repeating it, in case of noise")
        if runs >= _RUNS_WITHOUT_NOISE and any(len({*repeated[name]}) == 1 for name in differing):
            break
    name = differing[0]
    raise OptionError(
        f"{source} has changed since {log} was written: evaluation {step.number} had {name} "
        f"{logged[name]:.7g}, and now has {statistics.fmean(repeated[name]):.7g} (the mean of "
        f"{runs} runs). The log is left as it is. Go on with {source} as it was, or start a new "
        "search with another --out"
    )
