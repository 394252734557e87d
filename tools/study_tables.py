"""The tables of docs/results.md, computed from the published study's table of runs."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from page_tables import Rows, rows_of, with_tables
from stuckat.core.runs import RUNS
from stuckat.core.trace import PHASES
from stuckat.gates.netlist.faults import split_id
from stuckat.signatures_db.database import Database, bundled_records
from stuckat.study.analysis.estimates import (
    Estimate,
    Event,
    Row,
    changed,
    counted,
    crashed,
    grouped,
    harmed,
    share,
)
from stuckat.study.analysis.outcomes import FAILURE_MODES
from stuckat.study.report import findings
from stuckat.study.spec.reading import read_spec

ROOT = Path(__file__).resolve().parent.parent
TABLE = ROOT / "examples" / "published" / "runs.csv"
STEPS = read_spec(TABLE.with_name("study.toml")).training.steps
PAGES = [ROOT / "docs" / "results.md"]
# LLM-PRISM's GPT-2 Small: changed, crashed, and the worst survivor's perplexity.
PAPER = {
    "fp16": ("11.0%", "16.7%", "about +600%"),
    "bf16": ("6.3%", "26.9%", "about +400%"),
    "fp8": ("0.5%", "41.9%", "under +1%"),
}
MODES = {
    "exact": "the gates",
    "matched:chain": "chains' errors, in the same outputs",
    "matched:mask": "bit masks, in the same outputs",
    "matched:flip": "uniform bit flips, in the same outputs",
    "replay": "chains' errors, in one tile a step",
    "replay:mask": "bit masks, in one tile a step",
}


@functools.cache
def published_rows() -> list[Row]:
    return rows_of(TABLE, RUNS)


def database_behind(rows: Sequence[Row]) -> Database:
    """Give the bundled database as a study saw it: the revisions that it ran are current."""
    ran = {found[0] for row in rows if (found := split_id(row["fault"]))}
    units = {row["unit"] for row in rows}
    return Database(
        replace(record, info={**record.info, "current": record.name in ran})
        if record.info["unit"] in units
        else record
        for record in bundled_records()
    )


def runs(sweep: str, **wanted: object) -> list[Row]:
    """Select rows by a value or a tuple of them. The NaN check is off unless it is named."""
    wanted = {"sweep": sweep, "nan_check": False} | wanted
    choices = {key: each if isinstance(each, tuple) else (each,) for key, each in wanted.items()}
    return [row for row in published_rows() if all(row[k] in own for k, own in choices.items())]


def estimate(rows: Sequence[Row], event: Event) -> Estimate:
    return share(counted(rows), event, max(row["weight"] for row in runs(rows[0]["sweep"])))


def spelled(found: Estimate, unit: str = "%") -> str:
    sign = "+" * (unit != "%")
    low, high = math.floor(100 * found.low), math.ceil(100 * found.high)
    value = round(100 * found.value, int(0 < abs(found.value) < 0.01)) or 0
    return f"{value:{sign}g}{unit} ({low} to {high})"


def _outcomes(rows: Sequence[Row]) -> list[object]:
    return [len(counted(rows)), *(spelled(estimate(rows, each)) for each in (changed, crashed))]


def _worst(rows: Sequence[Row]) -> str:
    change = max(row["change"] for row in counted(rows) if not crashed(row))
    return f"{change:+,.{int(change < 0.1)}%}" if change < 100 else f"{change + 1:.0e} times"


def _headline() -> Rows:
    yield "Faults", "Runs", "Changed", "Crashed", "Bit-identical"
    every = runs("permanent")
    groups = {"all": every} | {fmt.upper(): runs("permanent", format=fmt) for fmt in PAPER}
    for family, name in (("fma", "FMA"), ("systolic", "systolic array"), ("tensor", "tensor core")):
        groups[name] = [row for row in every if row["unit"].startswith(family)]
    groups["all, with the NaN check"] = runs("permanent", nan_check=True)
    for name, rows in groups.items():
        yield name, *_outcomes(rows), sum(row["identical"] for row in counted(rows))


def _severity() -> Rows:
    yield "Severity in the database", "Share of the faults", "Runs", "Changed", "Crashed"
    every = runs("permanent")
    for each in findings.breakdown(every, "severity"):
        assert each.changed
        assert each.crashed
        weight = sum(row["weight"] for row in runs("permanent", severity=each.label))
        part = weight / sum(row["weight"] for row in every)
        yield each.label, f"{part:.0%}", each.counted, spelled(each.changed), spelled(each.crashed)


def _modes() -> Rows:
    columns = {
        f"{name}, check {'on' if check else 'off'}": runs(sweep, nan_check=check)
        for name, sweep in (("Exact", "permanent"), ("The paper's method", "paper"))
        for check in (False, True)
    }
    yield "Runs", *columns
    for mode in FAILURE_MODES:
        yield mode, *(Counter(row["failure_mode"] for row in own)[mode] for own in columns.values())


def _formats() -> Rows:
    yield "Format", "From", "Changed", "Crashed", "Worst survivor's perplexity"
    for fmt, figures in PAPER.items():
        yield fmt.upper(), "the paper", *figures
        for name, sweep in (("its method, here", "paper"), ("exact and permanent", "permanent")):
            yield "", name, *_outcomes(rows := runs(sweep, format=fmt))[1:], _worst(rows)


def _rates() -> Rows:
    header = ("Runs", "Changed", "Crashed")
    yield (
        "Rate",
        "Expected steps",
        *(f"Masks: {header[0].lower()}", *header[1:]),
        *(f"Exact: {header[0].lower()}", *header[1:]),
    )
    for rate, own in grouped(runs("paper"), "rate").items():
        exact = runs("permanent" if rate == 1 else "rates", rate=rate)
        steps = sum(row["expected_activations"] for row in own) / len(own)
        yield f"{rate:g}", f"{steps:.3g}", *_outcomes(own), *_outcomes(exact)


@dataclass(frozen=True, slots=True)
class Method:
    """The sweeps that answer each question."""

    general: str
    phases: str
    rates: str


def _rescued(method: Method, event: Event) -> Estimate:
    matched = findings.pairs(
        runs(method.general, nan_check=(False, True)), "nan_check", False, True
    )
    return share([on for off, on in matched if crashed(off)], event)


def _gap(sweep: str, event: Event, key: str, first: object, second: object) -> Estimate:
    one, other = (estimate(runs(sweep, **{key: each}), event) for each in (first, second))
    return one - other


def _steady(method: Method) -> Estimate:
    moved = [row for row in runs(method.general, rate=1.0) if row["distance_growth"] is not None]
    moved = [row for row in moved if row["distance"] > row["drift_limit"]]
    return estimate(moved, lambda row: row["distance_growth"] >= 0.8)


# Each claim, with a measure and the range in which that must lie for the claim to hold.
_POSITIVE, _RARE, _MOST = (0.0, math.inf), (-1.0, 0.05), (0.5, 2.0)
CLAIMS: list[tuple[str, str, tuple[float, float], Callable[[Method], Estimate]]] = [
    (
        "FP16 runs change more often than FP8 runs",
        "FP16's share less FP8's is above 0",
        _POSITIVE,
        lambda m: _gap(m.general, changed, "format", "fp16", "fp8"),
    ),
    (
        "FP8 runs crash more often than FP16 runs",
        "FP8's share less FP16's is above 0",
        _POSITIVE,
        lambda m: _gap(m.general, crashed, "format", "fp8", "fp16"),
    ),
    (
        "An FP8 run crashes or is unharmed",
        "under 5% change",
        _RARE,
        lambda m: estimate(runs(m.general, format="fp8"), changed),
    ),
    (
        "Rates up to 0.01 leave the perplexity alone",
        "under 5% change or crash, at our rates up to 0.1",
        _RARE,
        lambda m: estimate(runs(m.rates, rate=(0.01, 0.05, 0.1)), harmed),
    ),
    (
        "Earlier faults hurt more",
        "changed or crashed from step 0, less from step 140, is above 0",
        _POSITIVE,
        lambda m: _gap(m.general, harmed, "start", 0, 140),
    ),
    (
        "Forward and input-gradient faults crash about 60% of runs",
        "45 to 75% crash",
        (0.45, 0.75),
        lambda m: estimate(runs(m.phases, phase=PHASES[:2]), crashed),
    ),
    (
        "Weight-gradient faults mostly heal",
        "over half are unchanged",
        _MOST,
        lambda m: estimate(runs(m.phases, phase=PHASES[2]), lambda row: not harmed(row)),
    ),
    (
        "... more than the others do",
        "the others' share of changed or crashed, less theirs, is above 0",
        _POSITIVE,
        lambda m: _gap(m.phases, harmed, "phase", PHASES[:2], PHASES[2]),
    ),
    (
        "The NaN check turns crashes into recoveries",
        "with it, over half of the crashed runs survive and take over a tenth of their steps",
        _MOST,
        lambda m: _rescued(m, lambda row: not (crashed(row) or findings.stalled(row, STEPS))),
    ),
    (
        "... but not into clean results",
        "over half of them are still changed or crashed",
        _MOST,
        lambda m: _rescued(m, harmed),
    ),
    (
        "The weights' distance grows steadily",
        "at rate 1, it rises over 80% of the intervals in over half of the survivors that drift",
        _MOST,
        _steady,
    ),
]


def verdict(found: Estimate, least: float, most: float) -> str:
    if least < found.low and found.high < most:
        return "holds"
    return "does not hold" if found.high < least or most < found.low else "too few runs to tell"


def _claims() -> Rows:
    yield "The paper's claim", "Holds if", "By its own method", "In exact mode"
    methods = Method("paper", "paper", "paper"), Method("permanent", "phases", "rates")
    for claim, test, bounds, measure in CLAIMS:
        unit = " points" if bounds == _POSITIVE else "%"
        found = map(measure, methods)
        yield claim, test, *(f"**{verdict(e, *bounds)}**: {spelled(e, unit)}" for e in found)


def _methods() -> Rows:
    yield "Errors from", "Mode", "Changed", "Crashed", "Same outcome", "Harm found", "Harm invented"
    for mode, name in MODES.items():
        matched = findings.pairs(runs("methods"), "mode", "exact", mode)
        harmful = [harmed(other) for exact, other in matched if harmed(exact)]
        harmless = [harmed(other) for exact, other in matched if not harmed(exact)]
        counts = [f"{sum(each)} of {len(each)}" for each in (harmful, harmless)]
        compared = ["-"] * 3 if mode == "exact" else [spelled(findings.agreement(matched)), *counts]
        yield name, f"`{mode}`", *_outcomes(runs("methods", mode=mode))[1:], *compared


def _counts() -> Rows:
    yield "Sweep", "Runs", "Never active", "Bit-identical", "Errors"
    for name, rows in [*grouped(published_rows(), "sweep").items(), ("all", published_rows())]:
        each = findings.tally(name, rows)
        yield name, f"{len(rows):,}", each.never_active, each.identical, each.errors


def with_current_tables(page: str) -> str:
    tables = (_headline, _severity, _modes, _formats, _rates, _claims, _methods, _counts)
    return with_tables(page, {each.__name__.lstrip("_"): each for each in tables})


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
        print(f"rewrote {page}")
