"""Rewrite the tables of docs/results/fault-models.md.

The page rests on the bundled database, and on the studies in `STUDIES`. Given the folder that holds
those studies' folders, as `make fault-models` gives it, this first condenses each study into one
small CSV file. tests/study/test_defects.py checks that the page is up to date.

A CSV file has a row for each faulty run, with each detector's delay. For a crashed run, `at_crash`
lists the checks that alarmed in the step that spoilt the weights. The file also has a row for each
held-out clean run, with no `run`, and with the step of each detector's false alarm.
"""

import csv
import functools
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from page_tables import Rows, rows_of, with_tables
from stuckat.core.study_tables import DETECTIONS, RUNS, read_runs
from stuckat.detect.checks.names import SCHEDULED, SUSPICIOUS
from stuckat.gates.netlist.fault_models import FAULT_MODELS
from stuckat.signatures_db.analysis.area import sites_of
from stuckat.signatures_db.analysis.statistics import effects
from stuckat.signatures_db.database import Database, current_units
from stuckat.signatures_db.signature import severity_class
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
from stuckat.study.analysis.outcomes import non_finite_steps
from stuckat.study.analysis.scorecard import COMMAND
from stuckat.study.storage.folder import Folder, read_manifest
from stuckat.study.training.results import (
    DETECTOR_COLUMNS,
    MOMENTS,
    PROBE_AT_NAN,
    WIDER_CHECKS,
    Result,
    read_result,
)
from study_tables import spell_estimate

ROOT = Path(__file__).resolve().parent.parent
PUBLISHED = ROOT / "examples" / "published" / "fault_models"
PAGE = ROOT / "docs" / "results" / "fault-models.md"
STUDIES = ("marginal", "confirming", "other_models", "larger_batch")
UNITS = ("fma_bf16", "systolic_bf16", "tensor_h100_bf16")
RUN_COLUMNS = "run sweep draw weight fault severity duty site_seed outcome activations change"
CHECKS = tuple(name for name in DETECTOR_COLUMNS if name not in MOMENTS)
STATISTICS = {"cusum": "cusum", "bound": "bound", "spike": "spike", "log_scan": COMMAND}
SCHEMA = pa.schema(
    [
        *map(RUNS.field, RUN_COLUMNS.split()),
        *((name, pa.int64()) for name in (*CHECKS, *STATISTICS)),
        ("at_crash", pa.string()),
    ]
)
FORMER, DEFAULT = ("probe", "checksum"), ("probe", PROBE_AT_NAN, "checksum")
# The rivals of `FORMER`, which each cost about as much. A detector alarms when any column does.
RIVALS = {
    "**The default**, which also repeats the probe at a NaN": DEFAULT,
    "`checksum` of 5 matmuls a step": ("checksums",),
    "`recompute` of 5 matmuls a step": ("recomputations",),
    "`rerun`, 1 step in 5": (SCHEDULED,),
    "`rerun`, if suspicious": (SUSPICIOUS,),
    "`rerun`, both": (SCHEDULED, SUSPICIOUS),
    "The default, and `rerun` if suspicious": (*DEFAULT, SUSPICIOUS),
}
DETECTORS = {
    "`probe`, once a step": ("probe",),
    "`checksum`": ("checksum",),
    "`recompute`": ("recompute",),
    "`probe` once a step, and `checksum`": FORMER,
    **RIVALS,
    **{f"`{name}`": (column,) for column, name in STATISTICS.items()},
}
LARGER_BATCH = "larger batch"  # This sweep does not run the `WIDER_CHECKS`.


def _check_delays(log: Result) -> dict[str, int | None]:
    """Count the steps to each check's first alarm, up to and with the first non-finite step."""
    end = min(np.flatnonzero(non_finite_steps(log)), default=len(log.curves)) + 1
    alarms = {name: np.flatnonzero(log.column(name)[:end] > 1) for name in CHECKS}
    return {name: int(steps[0]) if len(steps) else None for name, steps in alarms.items()}


def condense(folder: Folder, path: Path) -> None:
    """Write what the page needs of the finished study in `folder` to the CSV file at `path`."""
    runs, detect = read_runs(folder.table).to_pylist(), read_manifest(folder).detect
    [twin_set] = {run["twins"] for run in runs}  # The study ran on one kind of machine.
    detections = read_runs(folder.detections, DETECTIONS).to_pylist() if detect else []
    alarms, clean_runs = grouped(detections, "run", "detector"), detect.clean_runs if detect else 0
    rows = []
    for run in runs:
        row = {name: run[name] for name in RUN_COLUMNS.split()}
        row |= {name: f"{run[name]:.4g}" for name in ("weight", "duty", "change")}
        if detect and run["activations"]:
            row |= _check_delays(log := read_result(folder.run(run["run"])))
            if crashed(run):
                row["at_crash"] = " ".join(name for name in CHECKS if log.last(name) > 1)
            row |= {key: alarms[run["run"], name][0]["delay"] for key, name in STATISTICS.items()}
        rows.append(row)
    for index, number in enumerate(range(clean_runs // 2, clean_runs)):
        log = read_result(folder.for_twin_set(twin_set).clean_run("bf16", number))
        steps = {key: alarms[None, name][index]["step"] for key, name in STATISTICS.items()}
        rows.append(_check_delays(log) | steps)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, SCHEMA.names, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


@functools.cache
def published(study: str) -> list[Row]:
    """Return the rows of a study's CSV file."""
    return rows_of(PUBLISHED / f"{study}.csv", SCHEMA)


def runs(sweep: str, keeps_duty: Callable[[float], bool] = bool) -> list[Row]:
    """Select the counted runs of a sweep, at some duties."""
    rows = [row for study in STUDIES for row in published(study) if row["sweep"] == sweep]
    return counted_runs(row for row in rows if keeps_duty(row["duty"]))


def _delay(row: Row, columns: Sequence[str]) -> int | None:
    return min((row[column] for column in columns if row[column] is not None), default=None)


def _finder(columns: Sequence[str]) -> Callable[[Row], bool]:
    return lambda row: _delay(row, columns) is not None


def _share(rows: Sequence[Row], event: Callable[[Row], bool], heaviest: float = 0.0) -> str:
    return spell_estimate(estimate_share(rows, event, heaviest)) if rows else "-"


def paired_gain(rows: Sequence[Row], rival: Sequence[str], former: Sequence[str]) -> Estimate:
    """Estimate the share of runs that only `rival` finds, less that which only `former` does."""
    finds, found = _finder(rival), _finder(former)
    gain = estimate_share(rows, lambda row: finds(row) and not found(row))
    if set(former) <= set(rival):  # The rival includes the former detector, so it cannot lose.
        return gain
    return gain - estimate_share(rows, lambda row: found(row) and not finds(row))


def _spell_duty(duty: float) -> str:
    return "1" if duty == 1 else f"{duty:.0e}".replace("e-0", "e-")


def _bits_table() -> Rows:
    kinds = {"1": "1 bit", "2 to 3": "2 to 3", "4 to 7": "4 to 7", "8+": "8 or more"}
    yield "Unit", "Model", "Faults", *kinds.values(), "Catastrophic faults"
    for unit in UNITS:
        for model in FAULT_MODELS.values():
            record = current_units(Database([]), model)[unit]
            found = effects(record.signatures, sites_of(record))
            assert found
            cells = [
                f"{100 * found.results[kind]:.0f}% ± {100 * (found.margins[kind] or math.nan):.0f}"
                for kind in kinds
            ]
            severities = record.signatures["severity"].filter(record.corrupting).to_pylist()
            weights = sites_of(record)[record.corrupting]
            faults = [
                {"sweep": "", "draw": draw, "site_seed": 0, "weight": weight, "size": size}
                for draw, (weight, size) in enumerate(zip(weights, severities, strict=True))
            ]
            worst = _share(faults, lambda fault: severity_class(fault["size"]) == "catastrophic")
            yield f"`{unit}`", model.name, len(faults), *cells, worst


def _harm_cells(rows: Sequence[Row]) -> list[object]:
    heaviest = max(row["weight"] for row in runs(rows[0]["sweep"]))
    shares = [_share(rows, event, heaviest) for event in (changed, crashed, harmed)]
    return [len(rows), *shares]


def _models_table() -> Rows:
    yield "Faults", "Runs", "Changed", "Crashed", "Either", "Catastrophic faults that did harm"
    for sweep in ("stuck-at", "transition", "near-critical transition", "transient"):
        rows = runs(sweep, lambda duty: duty == 1)
        worst = [row for row in rows if row["severity"] == "catastrophic"]
        count = f"{sum(map(harmed, worst))} of {len(worst)}: {_share(worst, harmed)}"
        yield sweep, *_harm_cells(rows), count


def _duties_table() -> Rows:
    yield "Faults", "Duty", "Changed", "Crashed", "Either", "Harmful runs", "Missed by the default"
    for sweep in ("stuck-at", "transition"):
        for duty, rows in grouped(runs(sweep), "duty").items():
            harmful = list(filter(harmed, rows))
            missed = sum(not _finder(DEFAULT)(row) for row in harmful)
            counts = f"{len(harmful)} of {len(rows)}", missed
            yield sweep, _spell_duty(duty), *_harm_cells(rows)[1:], *counts


def _by_duty(
    sweep: str, keeps: Callable[[Row], bool], cell: Callable[[list[Row], Sequence[str]], str]
) -> Rows:
    """Yield a table with a row for each detector, and a column for each duty."""
    by_duty = {
        duty: list(filter(keeps, rows)) for duty, rows in grouped(runs(sweep), "duty").items()
    }
    yield "Detector", *(f"{_spell_duty(duty)} ({len(rows)} runs)" for duty, rows in by_duty.items())
    for name, columns in DETECTORS.items():
        yield name, *(cell(rows, columns) for rows in by_duty.values())


def _found(rows: Sequence[Row], columns: Sequence[str]) -> str:
    return _share(rows, _finder(columns))


def _found_and_delay(rows: Sequence[Row], columns: Sequence[str]) -> str:
    if not (found := list(filter(_finder(columns), rows))):
        return _found(rows, columns)
    delays, weights = np.array([[_delay(row, columns), row["weight"]] for row in found]).T
    median = np.quantile(delays, 0.5, weights=weights, method="inverted_cdf")
    return f"{_found(rows, columns)}, *{median:g}*"


def _ran(columns: Sequence[str], rows: Sequence[Row]) -> bool:
    return rows[0]["sweep"] != LARGER_BATCH or WIDER_CHECKS.keys().isdisjoint(columns)


def _rivals_table() -> Rows:
    samples = {
        "Marginal stuck-at": runs("stuck-at", lambda duty: duty < 1),
        "Marginal transition": runs("transition", lambda duty: duty < 1),
        "Larger batch": runs(LARGER_BATCH),
        "Permanent stuck-at": runs("stuck-at", lambda duty: duty == 1),
    }
    samples = {name: list(filter(harmed, rows)) for name, rows in samples.items()}
    yield (
        "Detector",
        *(
            f"{name}: {len(rows)} runs of {len(grouped(rows, 'draw'))} faults"
            for name, rows in samples.items()
        ),
    )
    yield (
        "`probe` once a step, and `checksum`",
        *(_found(rows, FORMER) for rows in samples.values()),
    )
    for name, columns in RIVALS.items():
        yield (
            name,
            *(
                spell_estimate(paired_gain(rows, columns, FORMER), "")
                if _ran(columns, rows)
                else "-"
                for rows in samples.values()
            ),
        )


def _alarms_at_crash(columns: Sequence[str], row: Row) -> bool:
    return not set(columns).isdisjoint((row["at_crash"] or "").split())


def _crashes_table() -> Rows:
    """Yield how often each check alarms in the very step in which a seldom fault ends the run."""
    samples = {
        sweep: list(filter(crashed, runs(sweep, lambda duty: duty <= 1e-4)))
        for sweep in ("stuck-at", LARGER_BATCH)
    }
    yield "Detector", *(f"{sweep}: {len(rows)} crashes" for sweep, rows in samples.items())
    for name, columns in {"`probe` once a step, and `checksum`": FORMER, **RIVALS}.items():
        alarms = functools.partial(_alarms_at_crash, columns)
        yield (
            name,
            *(_share(rows, alarms) if _ran(columns, rows) else "-" for rows in samples.values()),
        )


def _false_alarms_table() -> Rows:
    clean = [row for row in published("marginal") if row["run"] is None]
    yield "Detector", "Clean runs with an alarm"
    statistics = {f"`{name}`": (column,) for column, name in STATISTICS.items()}
    for name, columns in {"any check": CHECKS, **statistics}.items():
        yield name, f"{sum(map(_finder(columns), clean))} of {len(clean)}"


def with_current_tables(page: str) -> str:
    """Return the text of the `page` with each of its marked tables computed afresh."""
    tables = {
        "bits": _bits_table,
        "models": _models_table,
        "duties": _duties_table,
        "harmful": lambda: _by_duty("stuck-at", harmed, _found_and_delay),
        "all": lambda: _by_duty("stuck-at", bool, _found_and_delay),
        "rivals": _rivals_table,
        "crashes": _crashes_table,
        "clean": _false_alarms_table,
    }
    return with_tables(page, tables)


if __name__ == "__main__":
    for name in STUDIES if sys.argv[1:] else ():
        condense(Folder(Path(sys.argv[1]) / name), PUBLISHED / f"{name}.csv")
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"rewrote {PAGE}")
