"""The compiled loop that takes a signal's values through a statistic, and the state that it keeps.

`Detector` runs this one loop on a single value for `update`, and on a whole run for `scores`, so
the two give the same alarms. It is compiled when a statistic is first used, and is then cached.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from stuckat.detect.statistics.baseline import Baseline, Floats
from stuckat.detect.statistics.compiled import Numbers, State, clip, pick
from stuckat.detect.statistics.envelope import Envelope
from stuckat.detect.statistics.published import PUBLISHED
from stuckat.detect.statistics.scores import RESIDUAL_RULES
from stuckat.detect.statistics.whitening import HUGE, MEMORIES, Follower, Usual, Whitener
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value

_NAMES = (*RESIDUAL_RULES, "nan", *PUBLISHED)


class _Steps(NamedTuple):
    """The kernel's FP64 arrays with an entry for each value. The last two are the baseline's."""

    values: Any
    missing: Any  # how many steps without a value come just before this one
    scores: Any
    levels: Any
    noises: Any


@Kernel
def _score(
    flow: Flow,
    count: Value,
    arrays: _Steps,
    whitener_array: Array,
    envelope_array: Array,
    sums_array: Array,
    settings: Array,
    *,
    statistic: int,
    has_baseline: int,
    is_calibrated: int,
) -> None:
    """Fill in `arrays.scores`, with the statistic `_NAMES[statistic]`."""
    steps, sums = _Steps(*map(Numbers, arrays)), Numbers(sums_array)
    whitener = Whitener(flow, Numbers(whitener_array))
    envelope = Envelope(flow, Numbers(envelope_array))
    warm_up, autocorrelation = Numbers(settings)[0], Numbers(settings)[1]
    rule, published = RESIDUAL_RULES.get(_NAMES[statistic]), PUBLISHED.get(_NAMES[statistic])
    with flow.each(count) as index:
        value = steps.values[index]
        is_finite = abs(value) < math.inf
        missing = steps.missing[index] + pick(is_finite, 0, 1)
        with flow.when(missing > 0):
            whitener.skip(missing)
        # A published statistic is a plain comparison with its threshold, which NaN never passes.
        is_alarm = abs(value).equals(math.inf) if published else ~is_finite
        steps.scores[index] = pick(is_alarm, math.inf, 0)
        with flow.when(is_finite):
            value = clip(value, HUGE)
            if published:
                steps.scores[index] = published.update(sums, value)
            elif rule:
                usual, previous = None, pick(whitener.seen > 0, whitener.last, value)
                if has_baseline:
                    usual = Usual(steps.levels[index], steps.noises[index], autocorrelation)
                residual, size = whitener.residual(value, usual)
                with flow.when(whitener.seen > warm_up):
                    steps.scores[index] = rule.update(sums, residual, size)
                if not is_calibrated:
                    with flow.when(whitener.has_resolution):
                        # A 0 may be a small value that was rounded when it was logged.
                        nonzero = pick(value.equals(0), whitener.resolution, value)
                        score, change = steps.scores[index], abs(value - previous)
                        steps.scores[index] = envelope.limit(score, nonzero, change, rule.tail)


def _named(kind: type[State], numbers: list[float]) -> dict[str, Any]:
    """Give each of a state's numbers its field's name and type."""
    fields = kind.fields().items()
    return {name: type(initial)(x) for (name, initial), x in zip(fields, numbers, strict=True)}


@dataclass(frozen=True, slots=True, eq=False)
class RunState:
    """All that a statistic remembers of a run so far, in arrays that the kernel changes in place.

    Attributes:
        name: The statistic's name.
        whitener: The fields of the `Whitener`, and then those of each `Follower`.
        envelope: The fields of the `Envelope`, which only a self-calibrating detector uses.
        sums: The statistic's own state.
    """

    name: str
    whitener: Floats
    envelope: Floats
    sums: Floats

    @classmethod
    def at_start(cls, name: str) -> Self:
        """Return the state of a statistic that has seen no value."""
        rule = RESIDUAL_RULES.get(name) or PUBLISHED.get(name)
        fields = [*Whitener.fields().values(), *list(Follower.fields().values()) * len(MEMORIES)]
        envelope = np.array([*Envelope.fields().values()], np.float64)
        sums = np.zeros(rule.state_size if rule else 0)
        return cls(name, np.array(fields, np.float64), envelope, sums)

    @classmethod
    def from_dict(cls, name: str, saved: dict[str, Any]) -> Self:
        """Rebuild a state from the result of `as_dict`."""
        fields = [saved["whitener"][key] for key in Whitener.fields()]
        for follower in saved["whitener"]["followers"]:
            fields += [follower[key] for key in Follower.fields()]
        envelope = [saved["envelope"][key] for key in Envelope.fields()]
        return cls(
            name, *(np.array(part, np.float64) for part in (fields, envelope, saved["sums"]))
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the state as plain numbers, under the names of their fields."""
        own, followers = np.split(self.whitener, [len(Whitener.fields())])
        rows = followers.reshape(len(MEMORIES), -1).tolist()
        whitener = _named(Whitener, own.tolist())
        whitener["followers"] = [_named(Follower, row) for row in rows]
        envelope = _named(Envelope, self.envelope.tolist())
        return {"sums": self.sums.tolist(), "whitener": whitener, "envelope": envelope}

    def advance(
        self,
        values: Floats,
        missing: Floats,
        baseline: Baseline | None,
        warm_up: int,
        is_calibrated: bool,
    ) -> Floats:
        """Take the next values, and return their scores.

        Args:
            values: The signal, as a contiguous array. NaN and infinity count as missing steps.
            missing: For each value, how many steps without a value come just before it.
            baseline: What clean runs have in common, if that is known.
            warm_up: How many finite values at the start of the run get a score of 0.
            is_calibrated: Whether clean runs set the threshold. If not, the envelope is used.
        """
        scores = levels = noises = np.empty(len(values))
        if baseline:
            next_step = self.whitener[list(Whitener.fields()).index("step")]
            levels, noises = baseline.at(next_step - 1 + np.cumsum(missing + 1))
        _score(
            len(values),
            _Steps(values, missing, scores, levels, noises),
            self.whitener,
            self.envelope,
            self.sums,
            np.array([warm_up, baseline.autocorrelation if baseline else 0.0]),
            statistic=_NAMES.index(self.name),
            has_baseline=baseline is not None,
            is_calibrated=is_calibrated,
        )
        return scores
