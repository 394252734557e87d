"""Rewrite the tables of docs/results/scorecard.md, from the published study's CSV files.

The scorecard runs every detector on the same faulty and fault-free training runs. A *sweep* is a
group of those runs. `make scorecard` runs this script, and tests/test_docs.py checks that the page
is up to date. Each function that yields rows makes one table, and yields its header first.
"""

import functools
from pathlib import Path

from page_tables import Rows, rows_of, with_tables
from stuckat.core.study_tables import DETECTIONS, RUNS
from stuckat.study.analysis import scores
from stuckat.study.analysis.estimates import Row, grouped, harmed
from stuckat.study.analysis.scorecard import COMBINED
from study_tables import spell_estimate

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "examples" / "published" / "scorecard"
PAGE = ROOT / "docs" / "results" / "scorecard.md"
ONE_CORE = "1x16x16"  # a simulated chip, as cores x rows x columns of units
SOON = 10  # steps


@functools.cache
def _detections() -> list[Row]:
    return rows_of(FOLDER / "detections.csv", DETECTIONS)


def _rows_by_detector(sweep: str, chip: str) -> dict[str, list[Row]]:
    rows = scores.join_with_runs(_detections(), rows_of(FOLDER / "runs.csv", RUNS))
    return grouped(
        [row for row in rows if (row["sweep"], row["chip"]) == (sweep, chip)], "detector"
    )


def _label(name: str) -> str:
    """Write a detector's name as Markdown code, up to any comma. `COMBINED` is in bold instead."""
    detector, comma, rest = name.partition(",")
    return f"**{name}**" if name == COMBINED else f"`{detector}`{comma}{rest}"


def _count(recall: scores.Recall) -> str:
    return f"{recall.detected} of {recall.runs}"


def _recall_table(sweep: str, chip: str, only: tuple[str, ...] | None = None) -> Rows:
    """Yield the detectors' recall on one sweep and chip. If given, `only` names those to show."""
    yield (
        "Detector",
        "Changed runs found",
        "Crashed runs found",
        "Harmful faults found, weighted",
        "Median delay, in steps",
        "Harmless faults found",
    )
    for name, rows in _rows_by_detector(sweep, chip).items():
        recalls = scores.recall_by_outcome(rows)
        harmful = recalls["harmful"]
        if only is None or name in only:
            yield (
                _label(name),
                _count(recalls["changed"]),
                _count(recalls["crashed"]),
                spell_estimate(harmful.share) if harmful.share else "-",
                "-" if harmful.delay is None else f"{harmful.delay:g}",
                _count(recalls["harmless"]),
            )


def _chips_table() -> Rows:
    """Yield what the checks found on each chip, among the faults that were harmful on one core."""
    runs = [run for run in rows_of(FOLDER / "runs.csv", RUNS) if run["sweep"] == "compute"]
    harmful = {run["draw"] for run in runs if run["chip"] == ONE_CORE and harmed(run)}
    delays = {(row["detector"], row["run"]): row["delay"] for row in _detections()}

    def found(detector: str, among: list[Row], steps: int = SOON) -> str:
        # A run without a row, in which the model never used the faulty unit, counts as a miss.
        waits = [delays.get((detector, run["run"])) for run in among]
        return f"{sum(wait is not None and wait < steps for wait in waits)} of {len(among)}"

    yield (
        "Chip",
        "Found by the default",
        "In the first step",
        "By the probe",
        "By the checksum",
        "Still harmful on this chip",
        "Other faults found by the default",
    )
    for chip, on_chip in grouped(runs, "chip").items():
        chosen = [run for run in on_chip if run["draw"] in harmful]
        yield (
            f"`{chip}`",
            f"**{found(COMBINED, chosen)}**",
            found(COMBINED, chosen, 1),
            found("probe", chosen),
            found("checksum", chosen),
            f"{sum(map(harmed, chosen))} of {len(chosen)}",
            found(COMBINED, [run for run in on_chip if run["draw"] not in harmful]),
        )


def _false_alarms_table() -> Rows:
    yield "Detector", "Clean runs with an alarm", "Share, with its 95% interval"
    for name, (alarms, _) in scores.false_alarms_and_overhead(_detections()).items():
        assert alarms.share
        yield _label(name), _count(alarms), spell_estimate(alarms.share)


def with_current_tables(page: str) -> str:
    """Return the text of the `page` with each of its marked tables computed afresh."""
    main_detectors = (COMBINED, "probe", "checksum", "recompute", "cusum", "bound", "spike")
    tables = {
        "one_core": lambda: _recall_table("compute", ONE_CORE),
        "storage": lambda: _recall_table("storage", ONE_CORE, main_detectors),
        "chips": _chips_table,
        "clean": _false_alarms_table,
    }
    return with_tables(page, tables)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"rewrote {PAGE}")
