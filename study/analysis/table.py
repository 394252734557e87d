"""Build a study's tables from its plan and its results, and write them into its folder.

`planned_table` has a row for each run before any is trained. `judged_table` adds each run's outcome
to its row. `run/campaign.py` calls `write_tables` once every run has ended.
"""

import dataclasses
import functools
from collections.abc import Sequence

import pyarrow as pa

from stuckat.core.study_tables import ERROR, PLANNED, RUNS, read_runs, write_runs
from stuckat.signatures_db.export.tables import write_file
from stuckat.study.analysis.outcomes import NoiseThresholds, judge, noise_thresholds
from stuckat.study.analysis.scorecard import detections_table
from stuckat.study.analysis.scores import coverage_table
from stuckat.study.spec.plan import Run
from stuckat.study.spec.settings import Training
from stuckat.study.storage.folder import Folder, Manifest, permissions_file
from stuckat.study.training.results import read_result


def planned_table(runs: Sequence[Run], training: Training) -> pa.Table:
    """Return a row of `PLANNED` for each of the `runs`. `training` gives the number of steps."""
    rows = []
    for run in runs:
        active_steps = len(run.conditions.active_span(training.steps))
        row = dataclasses.asdict(run.fault_info) | dataclasses.asdict(run.conditions)
        row |= {"run": run.number, "sweep": run.sweep, "draw": run.draw}
        row |= {"fault_model": run.fault_info.model.name, "near_critical": run.near_critical}
        # A study is resumed only if a digest of this table is unchanged. So round off the last
        # bits of each figure, which may differ between machines.
        row["weight"] = float(f"{run.weight:.9g}")
        row["expected_activations"] = round(run.conditions.rate * active_steps, 9)
        rows.append(row)
    return pa.Table.from_pylist(rows, PLANNED)


def judged_table(folder: Folder, training: Training) -> pa.Table:
    """Judge each run in `folder` that has ended, and return its row of `RUNS`."""

    @functools.cache
    def thresholds_for(set_name: str, fmt: str, start: int) -> NoiseThresholds:
        paths = folder.for_twin_set(set_name)
        nudged = [read_result(paths.resumed(fmt, start, seed)) for seed in range(training.twins)]
        return noise_thresholds(read_result(paths.clean_twin(fmt)), nudged)

    rows = []
    for row in read_runs(folder.plan, PLANNED).to_pylist():
        if not folder.run(row["run"]).exists():
            continue
        result = read_result(folder.run(row["run"]))
        if result.error:
            rows.append(row | {"outcome": ERROR, "error": result.error})
        else:
            verdict = judge(result, thresholds_for(result.twins, row["format"], row["start"]))
            rows.append(row | verdict | {"twins": result.twins or None})
    return pa.Table.from_pylist(rows, RUNS)


def write_tables(folder: Folder, manifest: Manifest) -> pa.Table:
    """Write the tables of the study in `folder` as CSV and Parquet, and return its table of runs.

    runs.parquet is written last, because it marks the study as finished.
    """
    runs, tables = judged_table(folder, manifest.training), {}
    if manifest.detect:
        detections = detections_table(folder, manifest, runs)
        tables[folder.detections] = detections
        tables[folder.coverage] = coverage_table(detections.to_pylist(), runs.to_pylist())
    tables[folder.table] = runs
    for path, table in tables.items():
        for file in (path.with_suffix(".csv"), path):
            placeholder = permissions_file(file)
            if placeholder.exists() and not file.exists():
                placeholder.replace(file)  # The new table inherits the permissions from this.
        write_file(table, "csv", path.with_suffix(".csv"))
        write_runs(path, table)
    return runs
