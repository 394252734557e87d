"""A study's tables. docs/outcomes.md and docs/scorecard.md say what each column means.

Within one version, a release may add nullable columns, and nothing else.
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from stuckat.core.errors import StudyError
from stuckat.core.files.outputs import Kind, Output

VERSION = 1

OUTCOMES = UNCHANGED, CHANGED, CRASHED = ("unchanged", "changed", "crashed")
ERROR = "error"  # in place of an outcome

PLANNED = pa.schema(
    [
        ("run", pa.int64()),
        ("sweep", pa.string()),
        ("draw", pa.int64()),
        ("weight", pa.float64()),
        ("fault", pa.string()),
        ("unit", pa.string()),
        ("stage", pa.string()),
        ("severity", pa.string()),
        ("format", pa.string()),
        ("nan_check", pa.bool_()),
        ("mode", pa.string()),
        ("phase", pa.string()),
        ("layer", pa.string()),
        ("rate", pa.float64()),
        ("start", pa.int64()),
        ("stop", pa.int64()),
        ("density", pa.float64()),
        ("spread", pa.float64()),
        ("chip", pa.string()),
        ("place", pa.string()),
        ("site_seed", pa.int64()),
        ("expected_activations", pa.float64()),
    ]
)
RUNS = pa.schema(
    [
        *PLANNED,
        ("outcome", pa.string()),
        ("failure_mode", pa.string()),
        ("activations", pa.int64()),
        ("identical", pa.bool_()),
        ("perplexity", pa.float64()),
        ("change", pa.float64()),
        ("tolerance", pa.float64()),
        ("distance", pa.float64()),
        ("drift_limit", pa.float64()),
        ("distance_growth", pa.float64()),
        ("elements", pa.int64()),
        ("unreachable", pa.int64()),
        ("non_finite_steps", pa.int64()),
        ("skipped_steps", pa.int64()),
        ("same_machine", pa.bool_()),
        ("error", pa.string()),
        ("twins", pa.string()),
    ]
)

# A detector's first alarm in a faulty run, or with no `run`, in a held-out clean one.
DETECTIONS = pa.schema(
    [
        ("detector", pa.string()),
        ("format", pa.string()),
        ("run", pa.int64()),
        ("step", pa.int64()),
        ("delay", pa.int64()),
        ("overhead", pa.float64()),
    ]
)
COVERAGE = pa.schema(
    [
        *(RUNS.field(name) for name in ("sweep", "mode", "chip", "nan_check", "unit")),
        ("detector", pa.string()),
        *(
            (faults + ending, pa.int64() if ending == "_runs" else pa.float64())
            for faults in ("harmful", "all")
            for ending in ("_runs", "", "_low", "_high")
        ),
        *((name, pa.float64()) for name in ("delay", "false_alarm", "overhead")),
    ]
)


def _is_own_table(path: Path) -> bool:
    stamp = pq.read_schema(path).metadata or {}
    return stamp[b"kind"] == path.stem.encode() and int(stamp[b"version"]) <= VERSION


STUDY_TABLE = Kind("this table of a study", _is_own_table)


def write_runs(path: Path, table: pa.Table) -> None:
    stamped = table.replace_schema_metadata({"kind": path.stem, "version": str(VERSION)})
    with Output(path, STUDY_TABLE).draft() as draft:
        pq.write_table(stamped, draft, compression="zstd")


def read_runs(path: Path, schema: pa.Schema = RUNS) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            table = file.read()
        stamp = table.schema.metadata or {}
        if int(stamp.get(b"version", VERSION)) > VERSION:
            raise StudyError(f"{path} has a later format than this release reads; upgrade stuckat")
        if "twins" not in table.column_names:  # the column is younger than the version
            table = table.append_column("twins", pa.nulls(len(table), pa.string()))
        return table.select(schema.names).cast(schema)
    except (pa.ArrowException, OSError, KeyError, ValueError):
        raise StudyError(
            f"{path} is missing, damaged or not a study's table; `stuckat study run` writes one"
        ) from None
