"""Rewrite the tables of the published study in the docs, from its table of runs.

`make figures` runs this, and tests/test_docs.py checks that the page is up to date. Each function
that yields rows makes one table, and yields its header first.

"The paper" is LLM-PRISM (arXiv 2604.10390). The study tests its claims in two ways. The paper's own
method copies a fault's recorded bit flips into a tensor. *Exact mode* sends the model's operands
through the faulty gates. A *sweep* is a named group of runs. A run has *crashed* if its final
perplexity is not finite, and *changed* if the perplexity moved further than rounding explains. The
*NaN check* skips a training step that is not finite.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from page_tables import Rows, rows_of, with_tables
from stuckat.core.study_tables import RUNS
from stuckat.core.trace import PHASES
from stuckat.gates.netlist.faults import split_id
from stuckat.signatures_db.database import Database, bundled_records
from stuckat.study.analysis.estimates import (
    Estimate,
    Event,
    Row,
    changed,
    counted_runs,
    crashed,
    estimate_share,
    grouped,
    harmed,
)
from stuckat.study.analysis.outcomes import FAILURE_MODES
from stuckat.study.report import breakdowns
from stuckat.study.spec.reading import read_spec

ROOT = Path(__file__).resolve().parent.parent
TABLE = ROOT / "examples" / "published" / "runs.csv"
STEPS = read_spec(TABLE.with_name("study.toml")).training.steps
PAGES = [ROOT / "docs" / "results" / "training.md"]
# The paper's figures for GPT-2 Small: the shares of runs that changed and that crashed, and the
# perplexity of the worst run that did not crash.
PAPER = {
    "fp16": ("11.0%", "16.7%", "about +600%"),
    "bf16": ("6.3%", "26.9%", "about +400%"),
    "fp8": ("0.5%", "41.9%", "under +1%"),
}
# Where the errors of each injection mode come from, and where they go.
MODES = {
    "exact": "those of the faulty gates",
    "matched:chain": "dot products' errors, in the outputs that the gates get wrong",
    "matched:mask": "bit masks, in the outputs that the gates get wrong",
    "matched:flip": "random bit flips, in the outputs that the gates get wrong",
    "replay": "dot products' errors, in one tile in each step",
    "replay:mask": "bit masks, in one tile in each step",
}


@functools.cache
def published_rows() -> list[Row]:
    """Return the published study's runs, as rows of `RUNS`."""
    return rows_of(TABLE, RUNS)


def database_behind(rows: Sequence[Row]) -> Database:
    """Return the bundled database, with the netlists that these runs used marked as current."""
    revisions = {parts[0] for row in rows if (parts := split_id(row["fault"]))}
    units = {row["unit"] for row in rows}
    return Database(
        replace(record, info={**record.info, "current": record.name in revisions})
        if record.info["unit"] in units
        else record
        for record in bundled_records()
    )


def runs(sweep: str, **wanted: object) -> list[Row]:
    """Select a sweep's runs. Each keyword names a column, and gives a value or a tuple of them.

    Only runs without the NaN check are selected, unless `nan_check` is among the columns.
    """
    wanted = {"sweep": sweep, "nan_check": False} | wanted
    rows = published_rows()
    for column, value in wanted.items():
        choices = value if isinstance(value, tuple) else (value,)
        rows = [row for row in rows if row[column] in choices]
    return rows


def estimate(rows: Sequence[Row], event: Event) -> Estimate:
    """Estimate the share of some `rows` of one sweep in which an `event` happens."""
    heaviest = max(row["weight"] for row in runs(rows[0]["sweep"]))
    return estimate_share(counted_runs(rows), event, heaviest)


def spell_estimate(share: Estimate, unit: str = "%") -> str:
    """Spell a share as "11% (6 to 20)". With another `unit` it is a difference, and has a sign."""
    sign = "" if unit == "%" else "+"
    low, high = math.floor(100 * share.low), math.ceil(100 * share.high)
    decimals = 1 if 0 < abs(share.value) < 0.01 else 0
    value = round(100 * share.value, decimals) or 0  # The `or` turns -0.0 into 0.
    return f"{value:{sign}g}{unit} ({low} to {high})"


def _outcomes(rows: Sequence[Row]) -> list[object]:
    """Return three cells: the number of counted runs, and the shares that changed and crashed."""
    shares = [spell_estimate(estimate(rows, event)) for event in (changed, crashed)]
    return [len(counted_runs(rows)), *shares]


def _worst(rows: Sequence[Row]) -> str:
    """Spell the largest change of the perplexity among the runs that did not crash."""
    change = max(row["change"] for row in counted_runs(rows) if not crashed(row))
    decimals = 1 if change < 0.1 else 0
    return f"{change:+,.{decimals}%}" if change < 100 else f"{change + 1:.0e} times"


def _headline() -> Rows:
    yield "Faults", "Runs", "Changed", "Crashed", "Bit-identical"
    permanent = runs("permanent")
    groups = {"all": permanent} | {fmt.upper(): runs("permanent", format=fmt) for fmt in PAPER}
    for family, name in (("fma", "FMA"), ("systolic", "systolic array"), ("tensor", "tensor core")):
        groups[name] = [row for row in permanent if row["unit"].startswith(family)]
    groups["all, with the NaN check"] = runs("permanent", nan_check=True)
    for name, rows in groups.items():
        yield name, *_outcomes(rows), sum(row["identical"] for row in counted_runs(rows))


def _severity() -> Rows:
    yield "Severity in the database", "Share of the faults", "Runs", "Changed", "Crashed"
    permanent = runs("permanent")
    for tally in breakdowns.breakdown(permanent, "severity"):
        assert tally.changed_share
        assert tally.crashed_share
        weight = sum(row["weight"] for row in runs("permanent", severity=tally.label))
        share_of_faults = weight / sum(row["weight"] for row in permanent)
        shares = spell_estimate(tally.changed_share), spell_estimate(tally.crashed_share)
        yield tally.label, f"{share_of_faults:.0%}", tally.counted, *shares


def _modes() -> Rows:
    columns = {
        f"{name}, NaN check {'on' if check else 'off'}": runs(sweep, nan_check=check)
        for name, sweep in (("Exact mode", "permanent"), ("The paper's method", "paper"))
        for check in (False, True)
    }
    yield "Failure mode", *columns
    for mode in FAILURE_MODES:
        yield mode, *(sum(row["failure_mode"] == mode for row in rows) for rows in columns.values())


def _formats() -> Rows:
    yield "Format", "Source", "Changed", "Crashed", "Largest rise in perplexity without a crash"
    sources = {"our runs, by the paper's method": "paper", "our runs, in exact mode": "permanent"}
    for fmt, figures in PAPER.items():
        yield fmt.upper(), "the paper", *figures
        for name, sweep in sources.items():
            rows = runs(sweep, format=fmt)
            yield "", name, *_outcomes(rows)[1:], _worst(rows)


def _rates() -> Rows:
    yield "Rate", "Faulty steps expected", "Method", "Runs", "Changed", "Crashed"
    for rate, replayed in grouped(runs("paper"), "rate").items():
        exact = runs("permanent" if rate == 1 else "rates", rate=rate)
        steps = sum(row["expected_activations"] for row in replayed) / len(replayed)
        yield f"{rate:g}", f"{steps:.3g}", "the paper's method", *_outcomes(replayed)
        yield "", "", "exact mode", *_outcomes(exact)


@dataclass(frozen=True, slots=True)
class Method:
    """For one way of injecting faults, the names of the sweeps that test the paper's claims.

    Attributes:
        general: The sweep for the claims about formats, starts and the NaN check.
        phases: The sweep that varies the phase.
        rates: The sweep that varies the rate.
    """

    general: str
    phases: str
    rates: str


def _share_of_crashes_with_check(method: Method, event: Event) -> Estimate:
    """Estimate the share of the crashes that end in `event` once the NaN check is turned on."""
    pairs = breakdowns.matched_pairs(
        runs(method.general, nan_check=(False, True)), "nan_check", False, True
    )
    return estimate_share([on for off, on in pairs if crashed(off)], event)


def _difference(sweep: str, event: Event, key: str, first: object, second: object) -> Estimate:
    """Estimate an event's share in the runs whose `key` is `first`, minus that for `second`."""
    one, other = (estimate(runs(sweep, **{key: value}), event) for value in (first, second))
    return one - other


def _share_drifting_steadily(method: Method) -> Estimate:
    """Estimate the share of the drifting runs that drift steadily.

    A run drifts if its weights end further from the healthy run's than rounding explains. It drifts
    steadily if that distance rose in at least 80% of the intervals between evaluations.
    """
    drifted = [row for row in runs(method.general, rate=1.0) if row["distance_growth"] is not None]
    drifted = [row for row in drifted if row["distance"] > row["drift_limit"]]
    return estimate(drifted, lambda row: row["distance_growth"] >= 0.8)


# Ranges for a claim: a difference above 0, a share under 5%, and a share over one half.
_POSITIVE, _RARE, _MOST = (0.0, math.inf), (-1.0, 0.05), (0.5, 2.0)
# Each entry is a claim, its test in words, the range in which a measure must lie for the claim to
# hold, and the function that takes that measure.
CLAIMS: list[tuple[str, str, tuple[float, float], Callable[[Method], Estimate]]] = [
    (
        "FP16 runs change more often than FP8 runs",
        "the share that change is larger in FP16 than in FP8",
        _POSITIVE,
        lambda m: _difference(m.general, changed, "format", "fp16", "fp8"),
    ),
    (
        "FP8 runs crash more often than FP16 runs",
        "the share that crash is larger in FP8 than in FP16",
        _POSITIVE,
        lambda m: _difference(m.general, crashed, "format", "fp8", "fp16"),
    ),
    (
        "An FP8 run either crashes or is unharmed",
        "under 5% of FP8 runs change",
        _RARE,
        lambda m: estimate(runs(m.general, format="fp8"), changed),
    ),
    (
        "Rates up to 0.01 leave the perplexity alone",
        "under 5% of the runs change or crash, at our rates of up to 0.1",
        _RARE,
        lambda m: estimate(runs(m.rates, rate=(0.01, 0.05, 0.1)), harmed),
    ),
    (
        "Earlier faults hurt more",
        "faults that start at step 0 harm a larger share of runs than those that start at step 140",
        _POSITIVE,
        lambda m: _difference(m.general, harmed, "start", 0, 140),
    ),
    (
        "Faults in the forward pass or the input gradients crash about 60% of runs",
        "between 45% and 75% of those runs crash",
        (0.45, 0.75),
        lambda m: estimate(runs(m.phases, phase=PHASES[:2]), crashed),
    ),
    (
        "Most runs recover from a fault in the weight gradients",
        "over half of those runs are unchanged",
        _MOST,
        lambda m: estimate(runs(m.phases, phase=PHASES[2]), lambda row: not harmed(row)),
    ),
    (
        "Faults in the weight gradients do less harm than the others",
        "faults in the other two phases harm a larger share of runs",
        _POSITIVE,
        lambda m: _difference(m.phases, harmed, "phase", PHASES[:2], PHASES[2]),
    ),
    (
        "The NaN check turns crashes into recoveries",
        "over half of the runs that crashed survive with the check, and skip under 90% of the "
        "steps after the fault starts",
        _MOST,
        lambda m: _share_of_crashes_with_check(
            m, lambda row: not (crashed(row) or breakdowns.stalled(row, STEPS))
        ),
    ),
    (
        "The runs that the NaN check saves are still harmed",
        "over half of the runs that crashed are changed or crashed with the check",
        _MOST,
        lambda m: _share_of_crashes_with_check(m, harmed),
    ),
    (
        "The weights move steadily away from those of the healthy run",
        "the distance rises between at least 80% of evaluations, in over half of the drifting runs "
        "at rate 1",
        _MOST,
        _share_drifting_steadily,
    ),
]


def verdict(measured: Estimate, least: float, most: float) -> str:
    """Judge a claim by whether the `measured` interval lies between `least` and `most`."""
    if least < measured.low and measured.high < most:
        return "holds"
    return (
        "does not hold" if measured.high < least or most < measured.low else "too few runs to tell"
    )


def _claims() -> Rows:
    yield "The paper's claim", "It holds if", "By the paper's method", "In exact mode"
    methods = Method("paper", "paper", "paper"), Method("permanent", "phases", "rates")
    for claim, test, bounds, measure in CLAIMS:
        unit = " points" if bounds == _POSITIVE else "%"
        cells = [
            f"**{verdict(measured, *bounds)}**: {spell_estimate(measured, unit)}"
            for measured in map(measure, methods)
        ]
        yield claim, test, *cells


def _methods() -> Rows:
    yield (
        "Errors",
        "Mode",
        "Changed",
        "Crashed",
        "Same outcome as in exact mode",
        "Harmful faults that also harm here",
        "Harmless faults that harm here",
    )
    for mode, name in MODES.items():
        pairs = breakdowns.matched_pairs(runs("methods"), "mode", "exact", mode)
        # Whether this mode did harm, for the faults that exact mode finds harmful and harmless.
        harmful = [harmed(other) for exact, other in pairs if harmed(exact)]
        harmless = [harmed(other) for exact, other in pairs if not harmed(exact)]
        counts = [f"{sum(harms)} of {len(harms)}" for harms in (harmful, harmless)]
        compared = (
            ["-", "-", "-"]
            if mode == "exact"
            else [spell_estimate(breakdowns.agreement(pairs)), *counts]
        )
        yield name, f"`{mode}`", *_outcomes(runs("methods", mode=mode))[1:], *compared


def _counts() -> Rows:
    yield "Sweep", "Runs", "Fault never acted", "Bit-identical", "Ended in an error"
    for name, rows in [*grouped(published_rows(), "sweep").items(), ("all", published_rows())]:
        tally = breakdowns.tally(name, rows)
        yield name, f"{len(rows):,}", tally.never_active, tally.identical, tally.errors


def with_current_tables(page: str) -> str:
    """Return the text of the `page` with each of its marked tables computed afresh."""
    tables = {
        "headline": _headline,
        "severity": _severity,
        "modes": _modes,
        "formats": _formats,
        "rates": _rates,
        "claims": _claims,
        "methods": _methods,
        "counts": _counts,
    }
    return with_tables(page, tables)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text(encoding="utf-8")), encoding="utf-8")
        print(f"rewrote {page}")
