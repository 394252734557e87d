"""Tell a loss scaler's skipped steps from a fault, where a log shows that there is a scaler.

In FP16 the gradients overflow now and then by design. The scaler skips that update, and Hugging
Face's `Trainer` logs the step's gradient norm as `inf` or `nan`. A fault can give the same value,
so it is excused only if the log has a loss scale, or if the learning rate's schedule paused there.
"""

from collections.abc import Sequence

import numpy as np

from stuckat.detect.logs.cells import Indices, Mask
from stuckat.detect.statistics.baseline import Floats

# A scaler skips some steps while its scale first settles, and later about one in each 1,000.
_SKIPS_WHILE_SETTLING, _LEAST_STEPS_PER_SKIP = 24, 200
_NEIGHBOURS = 5  # A pause counts only if the rate moved in this many rows on each side.


def most_skips(steps: float) -> float:
    """Return how many updates a healthy loss scaler may skip in a run of so many steps."""
    return _SKIPS_WHILE_SETTLING + steps / _LEAST_STEPS_PER_SKIP


def _pauses_at(rates: Floats, is_broken: Mask, index: int) -> bool:
    """Tell whether a rate that otherwise moves in every row stood still beside this one."""
    start = max(index - _NEIGHBOURS, 0)
    near = slice(start, index + _NEIGHBOURS + 1)
    stands = np.diff(rates[near]) == 0
    is_beside_skip = is_broken[near][1:] | is_broken[near][:-1]
    others = stands[~is_beside_skip]
    # The rate is logged before or after the step, so the pause is on either side of its row.
    has_pause = stands[max(index - start - 1, 0) : index - start + 1].any()
    return bool(has_pause and not others.any())


def skipped_by_scaler(
    steps: Indices, norms: Floats, scales: Sequence[Floats], rates: Sequence[Floats]
) -> Mask:
    """Mark the gradient norms that are not finite because a loss scaler skipped their step.

    Args:
        steps: The steps that have a norm.
        norms: The norm in each of them.
        scales: For each column that holds a loss scale, its value in those steps, or NaN.
        rates: The same for each column that holds a learning rate.
    """
    is_broken, skipped = ~np.isfinite(norms), np.zeros(len(norms), np.bool_)
    if is_broken.sum() > most_skips(steps[-1] - steps[0]):
        return skipped
    # A norm that stays broken to the end of the log may belong to a run that has diverged.
    recovered = len(np.trim_zeros(~is_broken, "b"))
    for index in np.flatnonzero(is_broken[:recovered]):
        skipped[index] = any(scale[index] > 1 for scale in scales) or any(
            _pauses_at(rate, is_broken, int(index)) for rate in rates
        )
    return skipped
