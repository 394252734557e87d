"""Start or resume a study, and take it from its spec to its tables.

`stuckat study run` calls `run_study`, which plans the runs and locks the study's folder. Then
`dispatch.py` trains whatever is missing, and `analysis/table.py` writes the tables. Besides the
faulty runs, a study trains their *clean twin* (the same training without a fault) and *nudged
twins* (fault-free runs that measure rounding noise).

A study's *identity* is a dict of everything that its results depend on. A folder is resumed only if
its stored identity is the same.
"""

import dataclasses
import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from stuckat.core.files.atomic import digest
from stuckat.core.study_tables import (
    DEFECT_COLUMNS,
    PLANNED,
    has_other_defects,
    read_runs,
    write_runs,
)
from stuckat.core.workers.cluster import open_workers
from stuckat.core.workers.progress import print_status
from stuckat.gates.netlist.faults import split_id
from stuckat.signatures_db.database import (
    Database,
    all_records,
    bundled_records,
    open_all,
    records_of,
)
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord
from stuckat.study.analysis.table import planned_table, write_tables
from stuckat.study.run.dispatch import Dispatcher
from stuckat.study.spec.plan import Run, plan
from stuckat.study.spec.reading import Spec, errors_located_at
from stuckat.study.spec.settings import ALL, Conditions
from stuckat.study.spec.sources import source_digest
from stuckat.study.storage.folder import RECIPE_KEY, Folder, Manifest, locked_folder, write_manifest
from stuckat.study.storage.store import ResultStore
from stuckat.study.training.job import Job
from stuckat.study.training.text import write_windows

# The recipe is a version number for the way in which stuckat computes results. Raise it when a
# release would give other results for the same spec, so that a resumed study never mixes the two.
RECIPE = 4


def _revisions_of(faults: Iterable[str], db: Database) -> list[UnitRecord]:
    """Return the records of the revisions and models that these IDs name, where there are any."""
    named = {(parts[0].lower(), parts[1].model) for parts in map(split_id, faults) if parts}
    revisions = []
    for model in {model for _, model in named}:
        records = {record.name: record for record in bundled_records(model)}
        records |= records_of(db, model)
        revisions += [record for name, record in records.items() if (name.lower(), model) in named]
    return sorted(revisions, key=lambda record: (record.info["unit"], record.key))


def _recipe_of(spec: Spec, planned: pa.Table, revisions: Sequence[UnitRecord]) -> int:
    """Return the oldest recipe that gives the same results for this study as the present one.

    A study that no change has affected thus keeps its identity, and can still be resumed.

    Recipe 4 differs from recipe 3 only in a study that scores the detectors. The probe reaches
    every unit of a large chip, and the checksum covers every kind of matmul.

    Recipe 3 differs from recipe 2 only where the gates of a cache or a register file are simulated.
    Such a fault meets the share of the operands that the chip's capacities give it.

    Recipe 2 differs from recipe 1 in these ways:

    - The cast to FP8 turns Inf into the largest finite value.
    - Faults also act in an optimizer's matmuls and in a mixture of experts. Only a user's training
      function has those.
    - A fault in a systolic array may carry a sum from tile to tile, or add while the array is idle.
      This holds both in exact mode and when errors of whole dot products are replayed.
    - Exact mode does not count the rounding of a unit's operands as an error.
    """
    if spec.detect:
        return RECIPE
    storage = {
        record.info["unit"] for record in revisions if record.info["family"] in STORAGE_FAMILIES
    }
    for run in planned.select(["unit", "mode"]).to_pylist():
        if run["unit"] in storage and not run["mode"].startswith("replay"):
            return 3
    modes = planned["mode"].drop_null().to_pylist()
    runs_gates = not all(mode.startswith("replay") for mode in modes)
    for info in (record.info for record in revisions):
        rounds_operands = info["result_format"] == "fp32" and info["format"] != "fp32"
        if info["family"] == "systolic" or (runs_gates and rounds_operands):
            return 2
    formats = {*planned["format"].to_pylist(), *(record.info["format"] for record in revisions)}
    casts_to_fp8 = bool(formats & {"fp8", "e4m3", "e5m2"})
    return 2 if spec.training.function or casts_to_fp8 else 1


def _manifest_of(
    spec: Spec, planned: pa.Table, db: Database, databases: Sequence[Path]
) -> Manifest:
    training, revisions = spec.training, _revisions_of(planned["fault"].to_pylist(), db)
    # A study of permanent stuck-at faults has the identity that it had before there were others.
    hashed = planned if has_other_defects(planned) else planned.drop_columns(list(DEFECT_COLUMNS))
    identity: dict[str, Any] = training.in_use() | {
        "function" if training.function else "text": source_digest(training),
        "sweeps": digest(*(json.dumps(column.to_pylist()) for column in hashed.columns)),
        "database": digest(*(str(record.info["stimulus_digest"]) for record in revisions)),
        "[detect]": spec.detect and spec.detect.in_use(),
        RECIPE_KEY: _recipe_of(spec, planned, revisions),
    }
    # The number of nudged twins may change: no faulty run's training depends on it, and outcomes
    # are decided only at the end.
    del identity["twins"]
    return Manifest(
        title=spec.title,
        training=training,
        detect=spec.detect,
        databases=[str(database) for database in databases],
        sweeps={sweep.name: sweep.description() for sweep in spec.sweeps},
        identity=identity,
    )


def _with_original_revisions(db: Database, spec: Spec, folder: Folder) -> Database:
    """Return a database from which a resumed study draws the same faults as it did before.

    A unit may have had a new revision since the study began. The revisions that the stored plan
    sampled from are therefore marked as current again.
    """
    if not (folder.plan.exists() and any(folder.path.glob("*/**/*.parquet"))):
        return db
    sampled = {sweep.name for sweep in spec.sweeps if sweep.sample}
    rows = read_runs(folder.plan, PLANNED).select(["sweep", "fault"]).to_pylist()
    drawn = _revisions_of((row["fault"] for row in rows if row["sweep"] in sampled), db)
    earlier = {
        record.key: dataclasses.replace(record, info={**record.info, "current": True})
        for record in drawn
        if not record.info["current"]
    }
    for name in earlier:
        print_status(
            f"This study drew its faults from {name}, and keeps them; a newer revision exists."
        )
    others = [record for record in all_records(db) if record.key not in earlier]
    return Database([*others, *earlier.values()])


def checked_plan(spec: Spec, db: Database) -> list[Run]:
    """List a spec's runs as `plan` does, and check that GPT-2 has the layers that they name."""
    runs = plan(spec, db)
    layers = {(run.conditions.layer, run.conditions.replays) for run in runs}
    named_layers = sorted((layer, replays) for layer, replays in layers if layer != ALL)
    if named_layers and not spec.training.function:
        from stuckat.study.training.gpt2 import check_layer

        with errors_located_at(spec.path):
            for layer, replays in named_layers:
                check_layer(spec.training, layer, replays=replays)
    return runs


def _twin_jobs(folder: Folder, manifest: Manifest, runs: Sequence[Run]) -> dict[str, Job]:
    """Make the clean twin's job for each format. It saves a checkpoint at each fault's start."""
    runs_by_format = defaultdict(list)
    for run in runs:
        runs_by_format[run.conditions.format].append(run)
    launch_id, jobs = secrets.token_hex(8), {}
    for fmt, format_runs in runs_by_format.items():
        nan_check = all(run.conditions.nan_check for run in format_runs)
        jobs[fmt] = Job(
            training=manifest.training,
            conditions=Conditions(format=fmt, nan_check=nan_check),
            text=folder.text,
            checkpoint_folder=folder.drafts,  # a placeholder, which each worker replaces
            checkpoint_steps=tuple(sorted({run.conditions.start for run in format_runs})),
            has_transients=not all(run.fault_info.model.is_permanent for run in format_runs),
            detect=manifest.detect,
            logs_detectors=manifest.detect is not None,
            databases=tuple(map(Path, manifest.databases)),
            function_digest=manifest.identity.get("function"),
            launch_id=launch_id,
        )
    return jobs


def run_study(
    spec: Spec, out: Path, *, databases: Sequence[Path], jobs: int, scheduler: str | None
) -> pa.Table:
    """Train the runs that have no result yet or ended in an error, and write the study's tables.

    Args:
        spec: The study.
        out: Its folder, which is new or holds earlier results of the same study.
        databases: The folders of the user's databases, which are searched beside the bundled one.
        jobs: The number of local worker processes.
        scheduler: The address of a Dask scheduler to use instead, or None.

    Returns:
        The table of runs, with the schema `RUNS`.

    Raises:
        StudyError: The folder holds a different study or is in use, or a fault-free run failed or
            did not reproduce the clean twin.
    """
    training, folder = spec.training, Folder(out.resolve())
    databases = tuple(database.resolve() for database in databases)
    db = _with_original_revisions(open_all(databases), spec, folder)
    runs = checked_plan(spec, db)
    planned = planned_table(runs, training)
    manifest = _manifest_of(spec, planned, db, databases)
    twin_jobs = _twin_jobs(folder, manifest, runs)
    with open_workers(jobs, scheduler) as workers, locked_folder(folder, manifest):
        write_runs(folder.plan, planned)
        store = ResultStore(folder, manifest, runs)
        if done := len(runs) - len(store.pending):
            print_status(f"{done:,} of {len(runs):,} runs are already in {out}")
        dispatcher = Dispatcher(workers, store, twin_jobs, runs)
        if dispatcher.is_needed():
            if not training.function and not folder.text.exists():
                write_windows(training, folder.text)
            dispatcher.run()
        write_manifest(folder, manifest)
        return write_tables(folder, manifest)
