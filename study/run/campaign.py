"""Running or resuming a study: what identifies it, and its runs from the plan to the tables."""

import dataclasses
import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from stuckat.core.files.atomic import digest
from stuckat.core.runs import PLANNED, read_runs, write_runs
from stuckat.core.workers.cluster import open_workers
from stuckat.core.workers.progress import say
from stuckat.signatures_db.database import Database, bundled_records, open_all, records_of
from stuckat.signatures_db.storage.record import UnitRecord
from stuckat.study.analysis.table import planned_table, write_tables
from stuckat.study.run.dispatch import Dispatcher
from stuckat.study.spec.plan import Run, plan
from stuckat.study.spec.reading import Spec, within
from stuckat.study.spec.settings import ALL, Conditions
from stuckat.study.spec.sources import source_digest
from stuckat.study.storage.folder import RECIPE_KEY, Folder, Manifest, claimed, write_manifest
from stuckat.study.storage.stored import Stored
from stuckat.study.training.job import Job
from stuckat.study.training.text import write_windows

# Raise it when a release would give other results for the same spec, so that none are mixed.
RECIPE = 2


def _revisions_of(faults: Iterable[str], db: Database) -> list[UnitRecord]:
    """Give the revisions of units that some faults lie in, as far as the databases have them."""
    records = {record.name: record for record in bundled_records()} | dict(records_of(db))
    names = {fault.strip().lower().rsplit(".", 2)[0] for fault in faults}  # UNIT.REVISION.SITE.saN
    found = [record for name, record in records.items() if name.lower() in names]
    return sorted(found, key=lambda record: (record.info["unit"], record.name))


def _recipe_of(spec: Spec, planned: pa.Table, revisions: Sequence[UnitRecord]) -> int:
    """Give the oldest recipe that has today's results for a study, so that it can be resumed.

    Since recipe 2 the checks see replayed faults; the cast to FP8 takes Inf to the largest finite
    value; and faults reach an optimizer's matmuls and a mixture's experts, which only a user's own
    function has. A systolic fault may carry a sum from tile to tile, or add while its array
    idles, in exact mode and in the chains of replay. And exact mode does not count the rounding of
    a unit's operands as an error.
    """
    modes = planned["mode"].drop_null().to_pylist()
    replays = any(mode.startswith("replay") for mode in modes)
    runs_gates = not all(mode.startswith("replay") for mode in modes)
    for info in (record.info for record in revisions):
        rounds_operands = info["result_format"] == "fp32" != info["format"]
        if info["family"] == "systolic" or (runs_gates and rounds_operands):
            return RECIPE
    formats = {*planned["format"].to_pylist(), *(record.info["format"] for record in revisions)}
    casts_to_fp8 = bool(formats & {"fp8", "e4m3", "e5m2"})
    return RECIPE if spec.training.function or (spec.detect and replays) or casts_to_fp8 else 1


def manifest_of(spec: Spec, planned: pa.Table, db: Database, databases: Sequence[Path]) -> Manifest:
    training, revisions = spec.training, _revisions_of(planned["fault"].to_pylist(), db)
    identity: dict[str, Any] = training.in_use() | {
        "function" if training.function else "text": source_digest(training),
        "sweeps": digest(*(json.dumps(each.to_pylist()) for each in planned.columns)),
        "database": digest(*(str(record.info["stimulus_digest"]) for record in revisions)),
        "[detect]": spec.detect and dataclasses.asdict(spec.detect),
        RECIPE_KEY: _recipe_of(spec, planned, revisions),
    }
    del identity["twins"]  # no run depends on them, and all are judged again at the end
    return Manifest(
        title=spec.title,
        training=training,
        detect=spec.detect,
        databases=[str(each) for each in databases],
        sweeps={each.name: each.in_words() for each in spec.sweeps},
        identity=identity,
    )


def _as_first_sampled(db: Database, spec: Spec, folder: Folder) -> Database:
    """Make current again the revisions that a stored study drew from, so it keeps its faults."""
    if not (folder.plan.exists() and any(folder.path.glob("*/**/*.parquet"))):
        return db
    sampled = {sweep.name for sweep in spec.sweeps if sweep.sample}
    rows = read_runs(folder.plan, PLANNED).select(["sweep", "fault"]).to_pylist()
    drawn = _revisions_of((row["fault"] for row in rows if row["sweep"] in sampled), db)
    earlier = {
        record.name: dataclasses.replace(record, info={**record.info, "current": True})
        for record in drawn
        if not record.info["current"]
    }
    for name in earlier:
        say(f"This study drew its faults from {name}, and keeps them; a newer revision exists.")
    others = [record for name, record in records_of(db).items() if name not in earlier]
    return Database([*others, *earlier.values()])


def checked_plan(spec: Spec, db: Database) -> list[Run]:
    runs = plan(spec, db)
    layers = {(each.conditions.layer, each.conditions.replays) for each in runs}
    if not spec.training.function and (named := sorted(e for e in layers if e[0] != ALL)):
        from stuckat.study.training.gpt2 import check_layer

        with within(spec.path):
            for layer, replays in named:
                check_layer(spec.training, layer, replays=replays)
    return runs


def _clean_jobs(folder: Folder, runs: Sequence[Run], shared: dict[str, Any]) -> dict[str, Job]:
    by_format = defaultdict(list)
    for run in runs:
        by_format[run.conditions.format].append(run.conditions)
    return {
        fmt: Job(
            conditions=Conditions(format=fmt, nan_check=all(each.nan_check for each in own)),
            twin=folder.drafts,  # a worker takes the folder of its own kind of machine instead
            saves=tuple(sorted({each.start for each in own})),
            **shared,
        )
        for fmt, own in by_format.items()
    }


def run_study(
    spec: Spec, out: Path, *, databases: Sequence[Path], jobs: int, scheduler: str | None
) -> pa.Table:
    """Do the runs that have no result in `out`, or that ended in an error. Give the table."""
    training, folder = spec.training, Folder(out.resolve())
    databases = tuple(each.resolve() for each in databases)
    db = _as_first_sampled(open_all(databases), spec, folder)
    runs = checked_plan(spec, db)
    planned = planned_table(runs, training)
    manifest = manifest_of(spec, planned, db, databases)
    shared = {"training": training, "text": folder.text, "databases": databases}
    shared |= {"source": manifest.identity.get("function"), "launch": secrets.token_hex(8)}
    cleans = _clean_jobs(folder, runs, shared | {"watched": spec.detect is not None})
    with open_workers(jobs, scheduler) as workers, claimed(folder, manifest):
        write_runs(folder.plan, planned)
        stored = Stored(folder, manifest, runs)
        if done := len(runs) - len(stored.left):
            say(f"{done:,} of {len(runs):,} runs are already in {out}")
        if (dispatcher := Dispatcher(workers, stored, cleans, runs)).is_needed():
            if not training.function and not folder.text.exists():
                write_windows(training, folder.text)
            dispatcher.run()
        write_manifest(folder, manifest)
        return write_tables(folder, manifest)
