"""Gather what a study's report shows from its folder, and write `report.html`.

`stuckat study run` and `stuckat study report` call `write_report`. The study may still be running,
and its runs' logs may have been deleted; the report then shows what there is. The wording and the
layout are in `report.html.jinja`, and the keys of the dicts here are that template's variables.

Each faulty run is compared with its *clean twin*, the same training without the fault. *Nudged
twins* are fault-free runs that measure rounding noise. Machines that round differently each have
their own *set* of these twins, which a row's "twins" column names.
"""

import functools
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pyarrow.parquet import read_schema

from stuckat.core.reports.pages import Report, embedded, write_page
from stuckat.core.study_tables import CRASHED, DEFECT_COLUMNS, DETECTIONS, ERROR, PLANNED, read_runs
from stuckat.study.analysis import outcomes, scores
from stuckat.study.analysis.estimates import MIN_DRAWS, Row, counted_runs, crashed, grouped
from stuckat.study.analysis.table import judged_table
from stuckat.study.report import breakdowns, findings
from stuckat.study.report.plots import COLOURS, example_figure
from stuckat.study.spec.settings import (
    AXES,
    DEFAULT_CHIP,
    DEFAULT_PLACE,
    PRESETS,
    Conditions,
    training_from,
)
from stuckat.study.storage.folder import Folder, Manifest, read_manifest
from stuckat.study.training.results import read_result

REPORT = Report(
    package="stuckat.study.report",
    command="stuckat study report",
    landmark='<h2 id="overview">Overview</h2>',
)
_EXAMPLES_PER_MODE = 3
_ERRORS_SHOWN = 20
# The kinds of run whose curves are drawn, from the most harmful to the least.
_CURVE_ORDER = (CRASHED, outcomes.DEGRADE, outcomes.SILENT, outcomes.RECOVER, outcomes.DRIFT)


def _train_command(row: Row, manifest: Manifest) -> str:
    """Return the `stuckat train` command that repeats a run, leaving out most default options."""
    defaults = Conditions(chip=DEFAULT_CHIP, place=DEFAULT_PLACE)
    options: dict[str, Any] = {"fault": row["fault"]}
    for axis in AXES:
        always_shown = axis in ("mode", "format")
        if row[axis] is not None and (always_shown or row[axis] != getattr(defaults, axis)):
            options[axis] = row[axis]
    training = manifest.training
    preset = training_from({"model": training.model}).in_use() | {"model": "tiny"}
    options |= {key: value for key, value in training.in_use().items() if value != preset.get(key)}
    words = ["stuckat", "train"]
    for key, value in options.items():
        words.append("--" + key.replace("_", "-"))
        if value is not True:
            words.append(str(value))
    for database in manifest.databases:
        words += ["--db", database]
    return shlex.join(words)


def _examples(folder: Folder, manifest: Manifest, rows: Sequence[Row]) -> list[tuple[Row, str]]:
    """Plot three of the runs in `rows` (a mild, a middling and a severe one), if their logs exist.

    Returns:
        Each run's row with its picture, as SVG in base 64. No fault appears twice.
    """
    measure = "activations" if crashed(rows[0]) else "change"
    ranked = sorted(rows, key=lambda row: (row[measure], row["run"]))
    ranked = [runs[0] for runs in grouped(ranked, "fault").values()]
    # Cut the ranking into equal parts, and take the middle of each.
    parts = _EXAMPLES_PER_MODE
    indices = sorted({len(ranked) * (2 * part + 1) // (2 * parts) for part in range(parts)})
    examples = []
    for row in (ranked[index] for index in indices):
        twin_set, fmt = folder.for_twin_set(row["twins"]), row["format"]
        paths = [twin_set.clean_twin(fmt), folder.run(row["run"])]
        for seed in range(manifest.training.twins):
            paths.append(twin_set.resumed(fmt, row["start"], seed))
        if all(path.exists() for path in paths):
            twin, faulty, *nudged = map(read_result, paths)
            examples.append((row, embedded(example_figure(twin, faulty, nudged))))
    return examples


def _curves(folder: Folder, manifest: Manifest, counted: Sequence[Row]) -> list[dict[str, Any]]:
    """Plot examples of crashes and of each failure mode. If there are none, plot other runs."""
    runs = grouped(counted, "failure_mode") | {CRASHED: list(filter(crashed, counted))}
    kinds = [kind for kind in _CURVE_ORDER if runs.get(kind)]
    if counted and not kinds:
        kinds = [outcomes.NO_FAILURE_MODE]
    return [
        {"kind": kind, "runs": len(runs[kind]), "examples": _examples(folder, manifest, runs[kind])}
        for kind in kinds
    ]


def _sweep_section(rows: Sequence[Row], steps: int, *, check_was_applied: bool) -> dict[str, Any]:
    """Describe one sweep: its groups, the effect of the NaN check, and how its modes compare."""
    groups = []
    for group in grouped(rows, *breakdowns.GROUP_COLUMNS).values():
        label = breakdowns.group_label(group[0], check_was_applied=check_was_applied)
        shown, left_out = breakdowns.useful_breakdowns(group)
        groups.append(
            {
                "tally": breakdowns.tally(label, group),
                "breakdowns": shown,
                "left_out": left_out,
                "failure_modes": breakdowns.failure_modes(group),
            }
        )
    nan_check_effects, comparisons = {}, {}
    by_defect = grouped(rows, *DEFECT_COLUMNS)
    for (mode, *defect), mode_rows in grouped(rows, "mode", *DEFECT_COLUMNS).items():
        pairs = breakdowns.matched_pairs(mode_rows, "nan_check", False, True)
        if check_was_applied and pairs:
            nan_check_effects[breakdowns.with_defect(f"{mode} mode", mode_rows[0])] = {
                "matrix": breakdowns.outcome_matrix(pairs),
                "stalled": sum(breakdowns.stalled(checked, steps) for _, checked in pairs),
            }
        if mode == "exact":
            continue
        for nan_check, check_rows in grouped(by_defect[tuple(defect)], "nan_check").items():
            if pairs := breakdowns.matched_pairs(check_rows, "mode", "exact", mode):
                label = f"{mode}, NaN check on" if nan_check else mode
                comparisons[breakdowns.with_defect(label, mode_rows[0])] = {
                    "agreement": breakdowns.agreement(pairs),
                    "pairs": len(pairs),
                    "agreeing": sum(one["outcome"] == other["outcome"] for one, other in pairs),
                    "matrix": breakdowns.outcome_matrix(pairs),
                }
    return {"groups": groups, "nan_check_effects": nan_check_effects, "comparisons": comparisons}


def _recall_by(column: str, rows: Sequence[Row]) -> dict[object, dict[str, scores.Recall]]:
    parts = grouped(rows, column)
    return {value: scores.recall_by_outcome(parts[value]) for value in sorted(parts, key=str)}


def _detector_group(rows: Sequence[Row]) -> dict[str, Any]:
    """Score each detector on one group of runs, and by unit and stage where that is useful."""
    by_detector = grouped(rows, "detector")
    runs = list({row["run"]: row for row in rows}.values())
    shown, one_value, too_few = [], [], []
    for column in ("unit", "stage"):
        parts = breakdowns.breakdown(runs, column)
        if len(parts) == 1:
            one_value.append(column)
        elif breakdowns.is_worth_showing([part.has_enough_runs for part in parts]):
            shown.append(column)
        else:
            too_few.append(column)
    return {
        "recalls": {name: scores.recall_by_outcome(group) for name, group in by_detector.items()},
        "breakdowns": {
            name: {column: _recall_by(column, group) for column in shown}
            for name, group in by_detector.items()
            if shown
        },
        "left_out": breakdowns.why_left_out(one_value, too_few),
    }


def _detectors_section(folder: Folder, runs: Sequence[Row]) -> dict[str, Any] | None:
    """Describe the detectors' scores, or return None if the study has none, or none yet."""
    if not (folder.table.exists() and folder.detections.exists()):
        return None
    detections = read_runs(folder.detections, DETECTIONS).to_pylist()
    if not detections:
        return None
    joined, groups = scores.join_with_runs(detections, runs), {}
    for key, rows in grouped(joined, *scores.GROUP_COLUMNS).items():
        sweep, mode, chip, nan_check, *_ = key
        label = f'the sweep "{sweep}": {mode} mode'
        if chip:
            label += f", chip {chip}"
        if nan_check:
            label += ", NaN check on"
        groups[breakdowns.with_defect(label, rows[0])] = _detector_group(rows)
    return {"clean_runs": scores.false_alarms_and_overhead(detections), "groups": groups}


def _method_section(folder: Folder, rows: Sequence[Row]) -> dict[str, Any]:
    """Describe the clean twins, and the thresholds that the runs were judged by."""
    sets = {(row["format"], row["twins"] or "") for row in rows if row["outcome"] != ERROR}
    paths = {(fmt, name): folder.for_twin_set(name).clean_twin(fmt) for fmt, name in sorted(sets)}
    twins = {key: read_result(path) for key, path in paths.items() if path.exists()}
    by_thresholds = grouped(counted_runs(rows), "format", "start", "twins")
    return {
        "twins": twins,
        "machines": {name: twin.machine for (_, name), twin in twins.items()},
        "thresholds": {
            (fmt, start, name or ""): (runs[0]["tolerance"], runs[0]["drift_limit"])
            for (fmt, start, name), runs in by_thresholds.items()
        },
        # A table without the column "twins" is from a folder in the old layout (version 1). There,
        # the tolerance was the largest change of any nudged twin, not multiplied by `MARGIN`.
        "has_margin": not folder.table.exists() or "twins" in read_schema(folder.table).names,
        "rules": outcomes,
        "min_draws": MIN_DRAWS,
    }


def _contents(folder: Folder, manifest: Manifest) -> dict[str, Any]:
    if folder.table.exists():
        rows = read_runs(folder.table).to_pylist()
        planned = len(rows)
    else:
        planned = len(read_runs(folder.plan, PLANNED))
        rows = judged_table(folder, manifest.training).to_pylist()
    counted, training = counted_runs(rows), manifest.training
    applied = breakdowns.nan_check_was_applied(rows, manifest)
    return {
        "manifest": manifest,
        "training": training,
        "preset": PRESETS[training.model],
        "findings": findings.findings(rows, manifest),
        "planned": planned,
        "ended": len(rows),
        "total": breakdowns.tally("all", rows),
        "from_another_machine": sum(not row["same_machine"] for row in counted),
        "unreachable": sum(row["unreachable"] > 0 for row in counted),
        "unproved_nan_check": not applied and any(row["nan_check"] for row in rows),
        "curves": _curves(folder, manifest, counted),
        "colours": COLOURS,
        "sweeps": {
            name: _sweep_section(sweep_rows, training.steps, check_was_applied=applied)
            for name, sweep_rows in grouped(rows, "sweep").items()
        },
        "detectors": _detectors_section(folder, rows),
        "worst_survivors": breakdowns.worst_survivors(counted),
        "quickest_crashes": breakdowns.quickest_crashes(counted),
        "errors": [row for row in rows if row["outcome"] == ERROR][:_ERRORS_SHOWN],
        **_method_section(folder, rows),
    }


def write_report(path: Path) -> Path:
    """Write report.html into the study's folder at `path`, and return the report's path."""
    folder = Folder(path)
    manifest = read_manifest(folder)
    output = REPORT.output(folder.report)
    output.check()
    filters: dict[str, Callable[..., str]] = {
        "of": findings.count_of,
        "share": findings.spell_share,
        "bounds": findings.spell_bounds,
        "change": findings.spell_change,
        "outcomes": findings.spell_outcomes,
        "words": breakdowns.join_words,
        "command": functools.partial(_train_command, manifest=manifest),
    }
    write_page(output, REPORT, filters, _contents(folder, manifest))
    return folder.report
