"""The tables of docs/scorecard.md, computed from the published scorecard's tables."""

import functools
from pathlib import Path

from page_tables import Rows, rows_of, with_tables
from stuckat.core.runs import DETECTIONS, RUNS
from stuckat.study.analysis import scores
from stuckat.study.analysis.estimates import Row, grouped
from stuckat.study.analysis.scorecard import COMBINED
from study_tables import spelled

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "examples" / "published" / "scorecard"
PAGE = ROOT / "docs" / "scorecard.md"
ONE_CORE, MANY_CORES = "1x16x16", "32x8x4"


@functools.cache
def _detections() -> list[Row]:
    return rows_of(FOLDER / "detections.csv", DETECTIONS)


def _found(sweep: str, chip: str) -> dict[str, list[Row]]:
    rows = scores.with_runs(_detections(), rows_of(FOLDER / "runs.csv", RUNS))
    return grouped([e for e in rows if (e["sweep"], e["chip"]) == (sweep, chip)], "detector")


def _label(name: str) -> str:
    own, comma, rest = name.partition(",")
    return f"**{name}**" if name == COMBINED else f"`{own}`{comma}{rest}"


def _count(recall: scores.Recall) -> str:
    return f"{recall.found} of {recall.runs}"


def _recall(sweep: str, chip: str, only: tuple[str, ...] | None = None) -> Rows:
    yield "Detector", "Changed", "Crashed", "Harmful, weighted", "Median delay", "Harmless"
    for name, rows in _found(sweep, chip).items():
        found = scores.recalls(rows)
        harmful = found["harmful"]
        if only is None or name in only:
            yield (
                _label(name),
                _count(found["changed"]),
                _count(found["crashed"]),
                spelled(harmful.share) if harmful.share else "-",
                "-" if harmful.delay is None else f"{harmful.delay:g}",
                _count(found["harmless"]),
            )


def _starts() -> Rows:
    chips = {chip: _found("compute", chip)[COMBINED] for chip in (ONE_CORE, MANY_CORES)}
    yield "Harmful faults found", *(f"`{chip}`" for chip in chips)
    for key, label in (("start", "from step {}"), ("unit", "in `{}`")):
        for value in sorted(grouped(chips[ONE_CORE], key)):
            own = (grouped(rows, key)[value] for rows in chips.values())
            yield label.format(value), *(_count(scores.recalls(e)["harmful"]) for e in own)


def _clean() -> Rows:
    yield "Detector", "Clean runs with an alarm", "Share"
    for name, (alarms, _) in scores.on_clean_runs(_detections()).items():
        assert alarms.share
        yield _label(name), _count(alarms), spelled(alarms.share)


def with_current_tables(page: str) -> str:
    some = (COMBINED, "probe", "checksum", "recompute", "cusum", "bound", "spike")
    tables = {
        "one_core": lambda: _recall("compute", ONE_CORE),
        "many_cores": lambda: _recall("compute", MANY_CORES, some),
        "storage": lambda: _recall("storage", ONE_CORE, some),
        "starts": _starts,
        "clean": _clean,
    }
    return with_tables(page, tables)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"rewrote {PAGE}")
