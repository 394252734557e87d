"""What a study's `report.html` shows."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyarrow.parquet import read_schema

from stuckat.core.reports.pages import Report, embedded, write_page
from stuckat.core.runs import CRASHED, DETECTIONS, ERROR, OUTCOMES, PLANNED, read_runs
from stuckat.study.analysis import outcomes, scores
from stuckat.study.analysis.estimates import Row, counted, grouped
from stuckat.study.analysis.table import judged_table
from stuckat.study.report import findings
from stuckat.study.report.plots import examples_figure
from stuckat.study.spec.settings import PRESETS
from stuckat.study.storage.folder import RECIPE_KEY, Folder, Manifest, read_manifest
from stuckat.study.training.results import read_result

REPORT = Report(
    package="stuckat.study.report",
    command="stuckat study report",
    landmark='<h2 id="overview">Overview</h2>',
)
_EXAMPLES = 3
_MOST_ERRORS = 20


def _signed(change: float) -> str:
    return f"{change:+,.1%}" if abs(change) < 100 else f"×{change + 1:.3g}"  # noqa: RUF001


def _picture(folder: Folder, manifest: Manifest, rows: Sequence[Row]) -> str | None:
    """Draw runs from across a mode's range, if their curves are still in the folder."""
    key = "activations" if rows[0]["outcome"] == CRASHED else "change"
    ranked, runs = sorted(rows, key=lambda row: (row[key], row["run"])), {}
    ranked = [own[0] for own in grouped(ranked, "fault").values()]
    for at in sorted(
        {len(ranked) * (2 * part + 1) // (2 * _EXAMPLES) for part in range(_EXAMPLES)}
    ):
        row, twins = ranked[at], range(manifest.training.twins)
        own = folder.of_twins(row["twins"])
        paths = [own.clean(row["format"]), folder.run(row["run"])]
        paths += [own.resumed(row["format"], row["start"], each) for each in twins]
        if all(each.exists() for each in paths):
            clean, faulty, *nudged = map(read_result, paths)
            ending = (
                CRASHED if row["outcome"] == CRASHED else f"perplexity {_signed(row['change'])}"
            )
            title = f"run {row['run']}: {row['format']}, {row['mode']}, rate {row['rate']:g}"
            runs[f"{title}\n{ending}{', NaN check on' * row['nan_check']}"] = clean, faulty, nudged
    if not runs:
        return None
    return embedded(examples_figure(runs))


def _nan_check_was_applied(manifest: Manifest, rows: Sequence[Row]) -> bool:
    """Tell whether the runs are known to have had the NaN check as their rows say.

    A user's function may have a check of its own, or none. Since recipe 2, a study that asks for
    the check proves that the function reads the setting. In an older one, only an effect shows it.
    """
    if not manifest.training.function:
        return True
    if manifest.identity.get(RECIPE_KEY) != 1:
        return any(row["nan_check"] for row in rows)
    return any(
        (off["outcome"], off["skipped_steps"]) != (on["outcome"], on["skipped_steps"])
        for off, on in findings.pairs(rows, "nan_check", False, True)
    )


def _sweep(rows: Sequence[Row], steps: int, *, applied: bool) -> dict[str, Any]:
    kinds = []
    for (mode, check), own in grouped(rows, "mode", "nan_check").items():
        label = f"{mode}, NaN check {'on' if check else 'off'}"
        if not applied:
            label = f"{mode}, NaN check asked for" if check else mode
        kinds.append(
            {
                "tally": findings.tally(label, own),
                "breakdowns": findings.breakdowns(own),
                "modes": findings.failure_modes(own),
            }
        )
    checks, comparisons = {}, {}
    for mode, own in grouped(rows, "mode").items():
        if applied and (matched := findings.pairs(own, "nan_check", False, True)):
            stalled = sum(findings.stalled(on, steps) for _, on in matched)
            checks[mode] = findings.transitions(matched), stalled
        for check, alike in grouped(rows, "nan_check").items():
            if mode != "exact" and (matched := findings.pairs(alike, "mode", "exact", mode)):
                comparisons[mode + ", NaN check on" * check] = {
                    "agreement": findings.agreement(matched),
                    "transitions": findings.transitions(matched),
                }
    return {"kinds": kinds, "checks": checks, "comparisons": comparisons}


def _scorecard(folder: Folder, runs: Sequence[Row]) -> dict[str, Any] | None:
    if not (folder.table.exists() and folder.detections.exists()):
        return None
    found, kinds = read_runs(folder.detections, DETECTIONS).to_pylist(), {}
    for key, own in grouped(scores.with_runs(found, runs), *scores.KIND_KEYS).items():
        sweep, mode, chip, check = key
        label = f"{sweep}: {mode}{f', chip {chip}' * bool(chip)}{', NaN check on' * check}"
        kinds[label] = {
            name: {
                "all": scores.recalls(rows),
                "by": {
                    by: {
                        value: scores.recalls(part)
                        for value, part in sorted(
                            grouped(rows, by).items(), key=lambda e: str(e[0])
                        )
                    }
                    for by in ("unit", "stage")
                },
            }
            for name, rows in grouped(own, "detector").items()
        }
    return {"clean": scores.on_clean_runs(found), "kinds": kinds}


def _contents(folder: Folder, manifest: Manifest) -> dict[str, Any]:
    if folder.table.exists():
        planned = len(rows := read_runs(folder.table).to_pylist())
    else:
        planned = len(read_runs(folder.plan, PLANNED))
        rows = judged_table(folder, manifest.training).to_pylist()
    own = counted(rows)
    shown = grouped(own, "failure_mode") | {CRASHED: grouped(own, "outcome").get(CRASHED, [])}
    sets = {(row["format"], row["twins"] or "") for row in rows if row["outcome"] != ERROR}
    clean = {(fmt, name): folder.of_twins(name).clean(fmt) for fmt, name in sorted(sets)}
    twins = {key: read_result(path) for key, path in clean.items() if path.exists()}
    applied = _nan_check_was_applied(manifest, rows)
    errors = [row for row in rows if row["outcome"] == ERROR]
    return {
        "planned": planned,
        # Folder format 1, whose table names no twins, judged by the furthest nudged twin itself.
        "has_margin": not folder.table.exists() or "twins" in read_schema(folder.table).names,
        "all": findings.tally("", rows),
        "ended": len(rows),
        "sweeps": {
            name: _sweep(each, manifest.training.steps, applied=applied)
            for name, each in grouped(rows, "sweep").items()
        },
        "curves": {
            mode: (len(each), each and _picture(folder, manifest, each))
            for mode in (*outcomes.FAILURE_MODES, CRASHED)
            for each in [shown.get(mode, [])]
        },
        "harmful": findings.most_harmful(own),
        "errors": errors[:_MOST_ERRORS],
        "elsewhere": sum(not row["same_machine"] for row in own),
        "unreachable": sum(row["unreachable"] > 0 for row in own),
        "twins": twins,
        "machines": {name: twin.machine for (_, name), twin in twins.items()},
        "unproved_nan_check": not applied and any(row["nan_check"] for row in rows),
        "scorecard": _scorecard(folder, rows),
        "limits": {
            (fmt, start, name or ""): (each[0]["tolerance"], each[0]["drift_limit"])
            for (fmt, start, name), each in grouped(own, "format", "start", "twins").items()
        },
    }


def write_report(path: Path) -> Path:
    manifest = read_manifest(folder := Folder(path))
    (output := REPORT.output(folder.report)).check()
    training = manifest.training
    command = functools.partial(findings.command, training=training, databases=manifest.databases)
    contents = _contents(folder, manifest) | {
        "manifest": manifest,
        "training": training,
        "preset": PRESETS[training.model],
        "rules": outcomes,
        "outcomes": OUTCOMES,
    }
    write_page(output, REPORT, {"signed": _signed, "command": command}, contents)
    return folder.report
