"""From a study's plan and its results to its table of runs."""

import dataclasses
import functools
from collections.abc import Sequence

import pyarrow as pa

from stuckat.core.runs import ERROR, PLANNED, RUNS, read_runs, write_runs
from stuckat.signatures_db.export.tables import write_file
from stuckat.study.analysis.outcomes import Yardstick, judge, yardstick_of
from stuckat.study.analysis.scorecard import detections
from stuckat.study.analysis.scores import coverage
from stuckat.study.spec.plan import Run
from stuckat.study.spec.settings import Training
from stuckat.study.storage.folder import Folder, Manifest, access_keeper
from stuckat.study.training.results import read_result


def planned_table(runs: Sequence[Run], training: Training) -> pa.Table:
    rows = [
        dataclasses.asdict(run.member)
        | dataclasses.asdict(run.conditions)
        | {"run": run.number, "sweep": run.sweep, "draw": run.draw}
        | {
            "weight": float(f"{run.weight:.9g}"),  # the last bits may differ between machines
            "expected_activations": round(
                run.conditions.rate * len(run.conditions.active_span(training.steps)), 9
            ),
        }
        for run in runs
    ]
    return pa.Table.from_pylist(rows, PLANNED)


def judged_table(folder: Folder, training: Training) -> pa.Table:
    """Judge the runs that have ended."""

    @functools.cache
    def yardstick(name: str, fmt: str, start: int) -> Yardstick:
        own = folder.of_twins(name)
        nudged = [read_result(own.resumed(fmt, start, each)) for each in range(training.twins)]
        return yardstick_of(read_result(own.clean(fmt)), nudged)

    rows = []
    for row in read_runs(folder.plan, PLANNED).to_pylist():
        if not folder.run(row["run"]).exists():
            continue
        if (result := read_result(folder.run(row["run"]))).error:
            rows.append(row | {"outcome": ERROR, "error": result.error})
        else:
            verdict = judge(result, yardstick(result.twins, row["format"], row["start"]))
            rows.append(row | verdict | {"twins": result.twins or None})
    return pa.Table.from_pylist(rows, RUNS)


def write_tables(folder: Folder, manifest: Manifest) -> pa.Table:
    """Write each table as Parquet and CSV. That of the runs comes last, and marks the end."""
    runs, tables = judged_table(folder, manifest.training), {}
    if manifest.detect:
        tables[folder.detections] = found = detections(folder, manifest, runs)
        tables[folder.coverage] = coverage(found.to_pylist(), runs.to_pylist())
    for path, table in (tables | {folder.table: runs}).items():
        for file in (path.with_suffix(".csv"), path):
            if (keeper := access_keeper(file)).exists() and not file.exists():
                keeper.replace(file)
        write_file(table, "csv", path.with_suffix(".csv"))
        write_runs(path, table)
    return runs
