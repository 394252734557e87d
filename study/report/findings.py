"""What a table of runs shows, as rows for a report. Runs of different kinds are never pooled."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stuckat.core.runs import ERROR, OUTCOMES
from stuckat.core.trace import PHASES
from stuckat.study.analysis.estimates import (
    Estimate,
    Row,
    changed,
    counted,
    crashed,
    grouped,
    harmed,
    share,
)
from stuckat.study.analysis.outcomes import FAILURE_MODES
from stuckat.study.spec.population import CLASSES
from stuckat.study.spec.settings import (
    ALL,
    CONDITION_CHECKS,
    DEFAULT_CHIP,
    FORMATS,
    Conditions,
    Training,
    training_from,
)

_ALWAYS = ("format", "phase", "rate", "start", "unit", "stage", "severity")
_WHERE_THEY_VARY = ("layer", "stop", "density", "spread", "chip")
_ORDER = {name: at for at, name in enumerate((*FORMATS, ALL, *PHASES, *CLASSES))}
_MOST_HARMFUL = 10
STALLED = 0.9


@dataclass(frozen=True, slots=True, kw_only=True)
class Tally:
    """A group of runs. The counts are plain, and the shares are weighted."""

    label: str
    counted: int
    never_active: int
    errors: int
    identical: int
    changed: Estimate | None
    crashed: Estimate | None
    harmed: Estimate | None


def tally(label: str, rows: Sequence[Row], heaviest: float = 0.0) -> Tally:
    own, errors = counted(rows), sum(row["outcome"] == ERROR for row in rows)
    return Tally(
        label=label,
        counted=len(own),
        never_active=len(rows) - len(own) - errors,
        errors=errors,
        identical=sum(row["identical"] for row in own),
        **{
            each.__name__: share(own, each, heaviest) if own else None
            for each in (changed, crashed, harmed)
        },
    )


def _label(key: str, value: object, rows: Sequence[Row]) -> str:
    if key == "rate":
        expected = sum(row["expected_activations"] for row in rows) / len(rows)
        return f"{value:g} ({expected:,.{int(expected < 10)}f} steps expected)"
    return "none" if value is None else str(value)


def breakdown(rows: Sequence[Row], key: str) -> list[Tally]:
    # A class has no heavier draws than its own.
    heaviest = 0.0 if key == "severity" else max(row["weight"] for row in rows)
    groups = grouped(rows, key)
    order = sorted(groups, key=lambda each: (each is None, _ORDER.get(each, len(_ORDER)), each))
    return [tally(_label(key, each, groups[each]), groups[each], heaviest) for each in order]


def breakdowns(rows: Sequence[Row]) -> dict[str, list[Tally]]:
    varying = [key for key in _WHERE_THEY_VARY if len({row[key] for row in rows}) > 1]
    return {key: breakdown(rows, key) for key in (*_ALWAYS, *varying)}


def failure_modes(rows: Sequence[Row]) -> dict[str, tuple[int, Estimate]]:
    """Give each mode's runs, and its share of all the counted ones."""
    own = counted(rows)
    return {
        mode: (
            sum(row["failure_mode"] == mode for row in own),
            share(own, lambda row, mode=mode: row["failure_mode"] == mode),  # type: ignore[misc]
        )
        for mode in (FAILURE_MODES if own else ())
    }


def pairs(rows: Sequence[Row], key: str, first: object, second: object) -> list[tuple[Row, Row]]:
    """Match the counted runs that differ only in `key`, and in what a mode has no use for."""
    free = {key, *(("chip", "place", "density", "spread") if key == "mode" else ())}
    same = ["sweep", "draw", *(each for each in CONDITION_CHECKS if each not in free)]
    return [
        (one, other)
        for own in grouped(counted(rows), *same).values()
        for one in own
        for other in own
        if (one[key], other[key]) == (first, second)
    ]


def transitions(matched: Sequence[tuple[Row, Row]]) -> dict[str, list[int]]:
    """Count, for each outcome of the first runs, each outcome of the second."""
    counts = Counter((one["outcome"], other["outcome"]) for one, other in matched)
    return {before: [counts[before, after] for after in OUTCOMES] for before in OUTCOMES}


def stalled(row: Row, steps: int) -> bool:
    """Tell whether the NaN check skipped so many of a run's steps that it hardly trained."""
    return bool(row["skipped_steps"] >= STALLED * (steps - row["start"]))


def agreement(matched: Sequence[tuple[Row, Row]]) -> Estimate:
    rows = [{**one, "agrees": one["outcome"] == other["outcome"]} for one, other in matched]
    return share(rows, lambda row: row["agrees"])


def most_harmful(rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Give the faults that raised a perplexity most, and those that crashed a run soonest, each
    with that run."""

    def first_of_each(ranked: list[Row]) -> list[Row]:
        return [own[0] for own in grouped(ranked, "fault").values()][:_MOST_HARMFUL]

    worse = [row for row in rows if changed(row) and row["change"] > 0]
    crashes = [row for row in rows if crashed(row)]
    return (
        first_of_each(sorted(worse, key=lambda row: -row["change"])),
        first_of_each(sorted(crashes, key=lambda row: (row["activations"], row["elements"]))),
    )


def command(row: Row, training: Training, databases: Sequence[str]) -> str:
    """Give the command that trains a run again, to the same bits on the same kind of machine."""
    usual = Conditions(chip=DEFAULT_CHIP, place="0,0,0")
    flags: dict[str, Any] = {"fault": row["fault"]}
    for key in CONDITION_CHECKS:
        if row[key] is not None and (key in ("mode", "format") or row[key] != getattr(usual, key)):
            flags[key] = row[key]
    preset = training_from({"model": training.model}).in_use() | {"model": "tiny"}
    flags |= {key: each for key, each in training.in_use().items() if each != preset.get(key)}
    words = ["stuckat", "train"]
    for key, value in [*flags.items(), *(("db", each) for each in databases)]:
        words += ["--" + key.replace("_", "-"), *([] if value is True else [str(value)])]
    return shlex.join(words)
