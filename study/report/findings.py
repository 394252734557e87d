"""The three sentences that sum up a study, at the top of its report and in the terminal.

They say what happened to the runs, how often a fault does harm, and how bad the worst case was. The
first gives plain counts, which hold for any number of runs. The second gives an estimate only if
the faults were sampled and there are enough runs, and otherwise says why there is none.
"""

import math
from collections.abc import Sequence

from stuckat.core.reports.spelling import percent
from stuckat.core.study_tables import DEFECT_COLUMNS
from stuckat.study.analysis.estimates import Estimate, Row, counted_runs, crashed, grouped
from stuckat.study.report import breakdowns
from stuckat.study.report.breakdowns import Tally, join_words
from stuckat.study.spec.reading import GRID_PREFIX
from stuckat.study.storage.folder import Manifest


def count_of(count: int, noun: str) -> str:
    """Spell a count with its noun, as in "1 run" and "1,200 runs"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def spell_share(estimate: Estimate) -> str:
    """Spell an estimate in whole percent, but never round it to 0% or to 100%."""
    if 0 < estimate.value < 0.01:
        return "<1%"
    return ">99%" if 0.99 < estimate.value < 1 else percent(estimate.value, 0)


def spell_bounds(estimate: Estimate) -> str:
    """Spell an estimate's interval in whole percent, rounded outwards, as in "6 to 20%"."""
    return f"{math.floor(100 * estimate.low)} to {math.ceil(100 * estimate.high)}%"


def spell_change(change: float) -> str:
    """Spell a relative change of the perplexity, as in "12.5% above" or "4.1 times"."""
    if change == 0:
        return "equal to"
    if change >= 1e6:
        return f"{change + 1:.1e} times"
    if change >= 1:
        decimals = 1 if change < 9 else 0
        return f"{change + 1:,.{decimals}f} times"
    size = "less than 0.1%" if abs(change) < 0.001 else f"{abs(change):.1%}"
    return f"{size} {'above' if change > 0 else 'below'}"


def spell_outcomes(tally: Tally) -> str:
    """Spell the counts of a tally that are not zero, as in "2 crashed and 1 was unchanged"."""
    parts = []
    if tally.crashed:
        parts.append(f"{tally.crashed:,} crashed")
    if tally.changed:
        parts.append(f"{tally.changed:,} ended with a changed perplexity")
    if tally.unchanged:
        parts.append(f"{tally.unchanged:,} {'was' if tally.unchanged == 1 else 'were'} unchanged")
    return join_words(parts)


def _why_nothing_counts(total: Tally) -> str:
    reasons = []
    if total.never_active:
        reasons.append(f"the fault never acted in {count_of(total.never_active, 'run')}")
    if total.errors:
        reasons.append(f"{count_of(total.errors, 'run')} ended in an error")
    return f"There is nothing to conclude, because {' and '.join(reasons) or 'no run has ended'}."


def _what_happened(total: Tally, counted: Sequence[Row]) -> str:
    runs = count_of(total.counted, "run")
    pooled = ""
    if len(grouped(counted, *DEFECT_COLUMNS)) > 1:
        pooled = ", over all the fault models and duties together"
    acted = "acted" if all(row["duty"] == 1 for row in counted) else "could act"
    sentence = f"Of the {runs} in which a fault {acted}{pooled}, {spell_outcomes(total)}"
    if any(not math.isclose(row["weight"], 1) for row in counted):
        return f"{sentence}; some faults were oversampled, so these counts are not typical."
    return f"{sentence}."


def _how_often(rows: Sequence[Row], manifest: Manifest) -> str:
    """Give the estimate of the first sampled group with enough runs, or say why there is none."""
    grids = {name for name, text in manifest.sweeps.items() if text.startswith(GRID_PREFIX)}
    sampled = [row for row in rows if row["sweep"] not in grids]
    if not sampled:
        return (
            "These faults were picked in the spec and not sampled, so the counts do not say how "
            "often faults do harm in general."
        )
    applied = breakdowns.nan_check_was_applied(rows, manifest)
    for (sweep, *_), group in grouped(sampled, *breakdowns.GROUP_COLUMNS).items():
        label = breakdowns.group_label(group[0], check_was_applied=applied)
        tally = breakdowns.tally(label, group)
        if tally.harmed_share and tally.has_enough_runs:
            return (
                f'In the sweep "{sweep}" ({label}), a fault that acts has an estimated '
                f"{spell_share(tally.harmed_share)} chance of changing or crashing its run "
                f"(95% confidence interval {spell_bounds(tally.harmed_share)}, from "
                f"{count_of(tally.counted, 'run')})."
            )
    return "There are too few comparable runs to estimate how often a fault does harm."


def _worst_case(counted: Sequence[Row]) -> str:
    survivors = [row for row in counted if not crashed(row)]
    if not survivors:
        steps = count_of(max(row["activations"] for row in counted), "step")
        return f"No run survived: each crashed after its fault had acted in at most {steps}."
    among = "Among the runs that did not crash, " if len(survivors) < len(counted) else ""
    if worst := breakdowns.worst_survivors(survivors):
        sentence = (
            f"the worst perplexity was {spell_change(worst[0]['change'])} that of the same "
            f"training without the fault (run {worst[0]['run']})."
        )
    elif all(row["identical"] for row in survivors):
        sentence = "the final weights were those of training without the fault, bit for bit."
    else:
        sentence = "no final perplexity rose by more than the study's tolerance for rounding."
    return among + sentence if among else sentence[0].upper() + sentence[1:]


def findings(rows: Sequence[Row], manifest: Manifest) -> list[str]:
    """Sum up a study in three sentences, or in one if no run's outcome can be counted.

    Args:
        rows: The runs that have ended, in the order of the plan.
        manifest: The study's settings.
    """
    total = breakdowns.tally("all", rows)
    if not total.counted:
        return [_why_nothing_counts(total)]
    counted = counted_runs(rows)
    return [_what_happened(total, counted), _how_often(rows, manifest), _worst_case(counted)]
