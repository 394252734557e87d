"""The schemas of a study's Parquet tables, and how those tables are read and written.

A study is many training runs, each with a fault. It writes these tables, and its report and the
explorer of GPU designs read them. docs/reference/outcomes.md and docs/how-to/score-detectors.md say
what each column means. A release that keeps `VERSION` may add nullable columns, and may change
nothing else.

A table is stamped with version 2 only if it has runs of other defects than permanent stuck-at
faults. A release that knows only version 1 would take them for such faults, and so must refuse it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from stuckat.core.errors import StudyError
from stuckat.core.files.outputs import FileKind, OutputFile

VERSION = 2

# A run has "crashed" if its final perplexity is not finite, and has "changed" if that perplexity
# moved further than rounding explains.
OUTCOMES = UNCHANGED, CHANGED, CRASHED = ("unchanged", "changed", "crashed")
ERROR = "error"  # the outcome of a run that could not be completed

# The columns that say what kind of defect a run had, with their values for a permanent stuck-at
# fault. Runs that differ in these are never pooled.
PERMANENT_STUCK_AT: dict[str, Any] = {"fault_model": "stuck-at", "near_critical": None, "duty": 1.0}
DEFECT_COLUMNS = tuple(PERMANENT_STUCK_AT)
# Some files of version 1 lack these columns, and are read as if they had these values.
ADDED_COLUMNS = PERMANENT_STUCK_AT | {"twins": None}
_DEFECT = [
    ("fault_model", pa.string()),  # A random bit flip, which has no model, has the default.
    ("near_critical", pa.float64()),  # the sweep's bound on the depth of its faults' paths
    ("duty", pa.float64()),
]

# What is known of each run before it starts.
PLANNED = pa.schema(
    [
        ("run", pa.int64()),
        ("sweep", pa.string()),  # the group of runs that it belongs to
        ("draw", pa.int64()),  # which of the sweep's faults the run has
        ("weight", pa.float64()),  # how much the run counts when shares of runs are computed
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
        *_DEFECT,
    ]
)
# Each run's plan, followed by its result.
RUNS = pa.schema(
    [
        *(field for field in PLANNED if field.name not in DEFECT_COLUMNS),
        ("outcome", pa.string()),
        ("failure_mode", pa.string()),
        ("activations", pa.int64()),  # the number of steps in which the fault acted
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
        ("twins", pa.string()),  # names the fault-free runs that it was compared with
        *_DEFECT,
    ]
)

# A detector's first alarm in each faulty run. A row whose `run` is null is for a fault-free run
# that was not used to calibrate the detectors.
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
# The share of the harmful faults, and of all faults, that each detector catches. A fault is harmful
# if its run changed or crashed. Each share comes with its number of runs and its confidence
# interval.
COVERAGE = pa.schema(
    [
        *(RUNS.field(name) for name in ("sweep", "mode", "chip", "nan_check", "unit")),
        ("detector", pa.string()),
        ("harmful_runs", pa.int64()),
        ("harmful", pa.float64()),
        ("harmful_low", pa.float64()),
        ("harmful_high", pa.float64()),
        ("all_runs", pa.int64()),
        ("all", pa.float64()),
        ("all_low", pa.float64()),
        ("all_high", pa.float64()),
        ("delay", pa.float64()),
        ("false_alarm", pa.float64()),
        ("overhead", pa.float64()),
        *_DEFECT,
    ]
)


def is_permanent_stuck_at(row: Mapping[str, Any]) -> bool:
    """Tell whether a row is of stuck-at faults, on any path, that act in every operation."""
    return all(row.get(name, value) == value for name, value in PERMANENT_STUCK_AT.items())


def has_other_defects(table: pa.Table) -> bool:
    """Tell whether any row of a table is not of permanent stuck-at faults."""
    defects = table.select([name for name in DEFECT_COLUMNS if name in table.column_names])
    return not all(map(is_permanent_stuck_at, defects.to_pylist()))


def _is_study_table(path: Path) -> bool:
    metadata = pq.read_schema(path).metadata or {}
    return metadata[b"kind"] == path.stem.encode() and int(metadata[b"version"]) <= VERSION


STUDY_TABLE = FileKind("this table of a study", _is_study_table)


def write_runs(path: Path, table: pa.Table) -> None:
    """Write any of a study's tables atomically, stamped with the version and the file's stem."""
    version = VERSION if has_other_defects(table) else 1
    stamped = table.replace_schema_metadata({"kind": path.stem, "version": str(version)})
    with OutputFile(path, STUDY_TABLE).draft() as draft:
        pq.write_table(stamped, draft, compression="zstd")


def read_runs(path: Path, schema: pa.Schema = RUNS) -> pa.Table:
    """Read one of a study's tables, with the columns and types of `schema`.

    Raises:
        StudyError: The file is missing, damaged, or of a later version.
    """
    try:
        with pq.ParquetFile(path) as file:
            table = file.read()
        metadata = table.schema.metadata or {}
        if int(metadata.get(b"version", VERSION)) > VERSION:
            raise StudyError(f"{path} has a later format than this release reads; upgrade stuckat")
        for name in ADDED_COLUMNS.keys() - set(table.column_names):
            value = pa.scalar(ADDED_COLUMNS[name], RUNS.field(name).type)
            table = table.append_column(name, pa.repeat(value, len(table)))
        return table.select(schema.names).cast(schema)
    except (pa.ArrowException, OSError, KeyError, ValueError):
        raise StudyError(
            f"{path} is missing, damaged or not a study's table; `stuckat study run` writes one"
        ) from None
