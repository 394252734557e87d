"""Count the outcomes in groups of runs, and decide which groups are large enough to show.

A *group* is the runs of one sweep that have the same injection mode, setting of the NaN check,
fault model and duty. Shares are never pooled across groups. A *breakdown* splits a group by one
column, such as the number format. A share uses each run's sampling *weight*, which corrects for
faults that were sampled more often than they occur. `findings.py`, `page.py` and the tables in the
docs all build on this module.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from stuckat.core.study_tables import DEFECT_COLUMNS, ERROR, OUTCOMES, is_permanent_stuck_at
from stuckat.core.trace import PHASES
from stuckat.study.analysis.estimates import (
    Estimate,
    Row,
    changed,
    counted_runs,
    crashed,
    estimate_share,
    grouped,
    harmed,
)
from stuckat.study.analysis.outcomes import FAILURE_MODES
from stuckat.study.spec.population import SEVERITIES
from stuckat.study.spec.settings import ALL, AXES, CHIP_AXES, FORMATS, REPLAY_AXES
from stuckat.study.storage.folder import RECIPE_KEY, Manifest

GROUP_COLUMNS = ("sweep", "mode", "nan_check", *DEFECT_COLUMNS)
_MAIN_COLUMNS = ("format", "phase", "rate", "start", "unit", "stage", "severity")
# Few studies vary these columns, so a report mentions one only if it has several values.
_RARE_COLUMNS = ("layer", "stop", "density", "spread", "chip")
# The values of a breakdown are shown in this order, and all others are sorted after them.
_POSITION = {value: index for index, value in enumerate((*FORMATS, ALL, *PHASES, *SEVERITIES))}
# The expected weight of a sampled run is 1. So some fault must have a weight of at least 1, even if
# a small sample holds only oversampled faults, whose weights are lower.
_MEAN_WEIGHT = 1.0
_STALLED_SHARE = 0.9  # A run has stalled if it skipped this share of its faulty steps.
_HARMFUL_FAULTS_SHOWN = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Tally:
    """The outcomes of some runs, as plain counts and as weighted shares.

    Attributes:
        label: What the runs have in common.
        counted: The runs in which the fault was active in some step, and no error occurred. The
            next four counts include only these runs.
        crashed: The runs that crashed.
        changed: The runs whose perplexity changed.
        unchanged: The other runs.
        identical: The runs that ended with the same parameters as training without the fault, bit
            for bit.
        never_active: The runs in which the fault never acted.
        errors: The runs that ended in an error.
        crashed_share: The weighted share of the counted runs that crashed, if any are counted.
        changed_share: The weighted share that changed.
        harmed_share: The weighted share that crashed or changed.
    """

    label: str
    counted: int
    crashed: int
    changed: int
    unchanged: int
    identical: int
    never_active: int
    errors: int
    crashed_share: Estimate | None
    changed_share: Estimate | None
    harmed_share: Estimate | None

    @property
    def has_enough_runs(self) -> bool:
        """Whether the shares are worth showing."""
        return self.harmed_share is not None and self.harmed_share.has_enough_runs


def tally(label: str, rows: Sequence[Row], heaviest: float = _MEAN_WEIGHT) -> Tally:
    """Count the outcomes of some runs, and estimate their weighted shares.

    Args:
        label: What the runs have in common.
        rows: The runs, including any that are not counted.
        heaviest: The largest weight that one of them could have had.
    """
    counted = counted_runs(rows)
    errors = sum(row["outcome"] == ERROR for row in rows)
    return Tally(
        label=label,
        counted=len(counted),
        crashed=sum(map(crashed, counted)),
        changed=sum(map(changed, counted)),
        unchanged=sum(not harmed(row) for row in counted),
        identical=sum(row["identical"] for row in counted),
        never_active=len(rows) - len(counted) - errors,
        errors=errors,
        crashed_share=estimate_share(counted, crashed, heaviest) if counted else None,
        changed_share=estimate_share(counted, changed, heaviest) if counted else None,
        harmed_share=estimate_share(counted, harmed, heaviest) if counted else None,
    )


def _value_label(column: str, value: object, rows: Sequence[Row]) -> str:
    if column == "rate":
        steps = sum(row["expected_activations"] for row in rows) / len(rows)
        decimals = 1 if steps < 10 else 0
        return f"{value:g} (about {steps:,.{decimals}f} steps)"
    return "none" if value is None else str(value)


def breakdown(rows: Sequence[Row], column: str) -> list[Tally]:
    """Tally the `rows` of one group separately for each value that they have in a `column`."""
    # All runs of one severity class have the same weight, so a class's interval need not allow for
    # a larger weight that was not drawn.
    heaviest = 0.0 if column == "severity" else max(_MEAN_WEIGHT, *(row["weight"] for row in rows))
    parts = grouped(rows, column)
    values = sorted(
        parts, key=lambda value: (value is None, _POSITION.get(value, len(_POSITION)), value)
    )
    return [
        tally(_value_label(column, value, parts[value]), parts[value], heaviest) for value in values
    ]


def is_worth_showing(enough_runs: Sequence[bool]) -> bool:
    """Tell whether at least half of a breakdown's values, and at least two, have `enough_runs`."""
    return sum(enough_runs) >= max(2, len(enough_runs) / 2)


def join_words(words: Iterable[str], conjunction: str = "and") -> str:
    """Join words as in "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def why_left_out(one_value: Sequence[str], too_few: Sequence[str]) -> str:
    """Say which breakdowns are left out: the columns with `one_value`, and with `too_few` runs."""
    reasons = {
        "all the runs have the same value": one_value,
        "there are too few runs to compare": too_few,
    }
    return " ".join(
        f"There is no breakdown by {join_words(columns, 'or')}, because {reason}."
        for reason, columns in reasons.items()
        if columns
    )


def useful_breakdowns(rows: Sequence[Row]) -> tuple[dict[str, list[Tally]], str]:
    """Return a group's useful breakdowns by column, and sentences on why the rest are left out."""
    shown, one_value, too_few = {}, [], []
    for column in (*_MAIN_COLUMNS, *_RARE_COLUMNS):
        if len({row[column] for row in rows}) == 1:
            if column in _MAIN_COLUMNS:
                one_value.append(column)
            continue
        tallies = breakdown(rows, column)
        if is_worth_showing([part.has_enough_runs for part in tallies]):
            shown[column] = tallies
        else:
            too_few.append(column)
    return shown, why_left_out(one_value, too_few)


def failure_modes(rows: Sequence[Row]) -> dict[str, tuple[int, Estimate]]:
    """Return each failure mode that occurs in a group, with its count and its weighted share."""
    counted, modes = counted_runs(rows), {}
    for mode in FAILURE_MODES:

        def has_mode(row: Row, mode: str = mode) -> bool:
            return bool(row["failure_mode"] == mode)

        if count := sum(map(has_mode, counted)):
            modes[mode] = count, estimate_share(counted, has_mode, _MEAN_WEIGHT)
    return modes


def matched_pairs(
    rows: Sequence[Row], axis: str, first: object, second: object
) -> list[tuple[Row, Row]]:
    """Pair up the counted runs that have the same fault, and differ only in one setting.

    Args:
        rows: The runs to search.
        axis: The setting's name. If it is "mode", the settings that only some modes use may differ
            too.
        first: The setting's value in the first run of each pair.
        second: Its value in the second run.
    """
    may_differ = (axis, *CHIP_AXES, *REPLAY_AXES) if axis == "mode" else (axis,)
    must_match = [name for name in AXES if name not in may_differ]
    return [
        (one, other)
        for alike in grouped(counted_runs(rows), "sweep", "draw", *must_match).values()
        for one in alike
        for other in alike
        if (one[axis], other[axis]) == (first, second)
    ]


def outcome_matrix(pairs: Sequence[tuple[Row, Row]]) -> dict[str, dict[str, int]]:
    """Count pairs of runs by the first one's outcome, and then by the second one's.

    A row or a column that would hold only zeros is left out.
    """
    counts = Counter((one["outcome"], other["outcome"]) for one, other in pairs)
    firsts, seconds = {first for first, _ in counts}, {second for _, second in counts}
    return {
        first: {second: counts[first, second] for second in OUTCOMES if second in seconds}
        for first in OUTCOMES
        if first in firsts
    }


def stalled(row: Row, steps: int) -> bool:
    """Tell whether the NaN check skipped nine in ten of the `steps` after a fault's start."""
    return bool(row["skipped_steps"] >= _STALLED_SHARE * (steps - row["start"]))


def agreement(pairs: Sequence[tuple[Row, Row]]) -> Estimate:
    """Estimate the share of faults for which both runs of a pair have the same outcome."""
    rows = [{**one, "agrees": one["outcome"] == other["outcome"]} for one, other in pairs]
    return estimate_share(rows, lambda row: row["agrees"])


def _first_run_of_each_fault(ranked: Sequence[Row]) -> list[Row]:
    return [runs[0] for runs in grouped(ranked, "fault").values()][:_HARMFUL_FAULTS_SHOWN]


def worst_survivors(rows: Sequence[Row]) -> list[Row]:
    """List the runs whose perplexity rose most, worst first, with no fault twice."""
    worse = [row for row in rows if changed(row) and row["change"] > 0]
    return _first_run_of_each_fault(sorted(worse, key=lambda row: -row["change"]))


def quickest_crashes(rows: Sequence[Row]) -> list[Row]:
    """List the runs that crashed after the fewest active steps, with no fault twice."""
    crashes = sorted(filter(crashed, rows), key=lambda row: (row["activations"], row["elements"]))
    return _first_run_of_each_fault(crashes)


def nan_check_was_applied(rows: Sequence[Row], manifest: Manifest) -> bool:
    """Tell whether the runs are known to have had the NaN check on or off as their rows say.

    A user's function may have a check of its own, or none. A study that asks for the check now
    begins by testing that the function reads `run.nan_check`. A study whose stored "release's
    recipe" is 1 is older than that test. There, the only evidence is a pair of runs that ended
    differently with and without the check.

    Args:
        rows: All the study's runs.
        manifest: The study's settings.
    """
    if not manifest.training.function:
        return True
    if manifest.identity.get(RECIPE_KEY) != 1:
        return any(row["nan_check"] for row in rows)
    return any(
        (off["outcome"], off["skipped_steps"]) != (on["outcome"], on["skipped_steps"])
        for off, on in matched_pairs(rows, "nan_check", False, True)
    )


def with_defect(label: str, row: Row) -> str:
    """Add a run's kind of defect to a label, unless it is a permanent stuck-at fault."""
    if is_permanent_stuck_at(row):
        return label
    paths = "" if row["near_critical"] is None else "near-critical "
    duty = "" if row["duty"] == 1 else f" at duty {row['duty']:g}"
    return f"{label}, {paths}{row['fault_model']} faults{duty}"


def group_label(row: Row, *, check_was_applied: bool) -> str:
    """Name the group of a run. Say that the NaN check is "on" or "off" only if that is certain."""
    label = f"{row['mode']} mode"
    if check_was_applied:
        label += f", NaN check {'on' if row['nan_check'] else 'off'}"
    elif row["nan_check"]:
        label += ", NaN check asked for"
    return with_defect(label, row)
