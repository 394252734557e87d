"""`Result`: what one run logged, and the Parquet file that stores it.

The file has a row for each step that was trained, and the other fields as JSON in its metadata.
Workers return results, `storage/` writes them, and `analysis/` and `report/` read them. A run's
*clean twin* is the same training without the fault.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from stuckat.core.errors import StudyError
from stuckat.core.files.atomic import new_file
from stuckat.detect.checks.names import CHECKS, SCHEDULED, SUSPICIOUS

MOMENTS = ("moment_mean", "moment_max")  # the signals that are read from the optimizer
# The checks that a study can also run on several matmuls in each step, by their key in `[detect]`.
WIDER_CHECKS = {"checksums": "checksum", "recomputations": "recompute"}
PROBE_AT_NAN = "probe_at_nan"  # the further probes in a step whose gradients are not finite
# These are null unless the study scores detectors.
DETECTOR_COLUMNS = (*MOMENTS, *CHECKS, PROBE_AT_NAN, *WIDER_CHECKS, SCHEDULED, SUSPICIOUS)
STEP_TIME = "step"  # the key in `Result.seconds` for the training itself
CURVES = pa.schema(
    [
        ("step", pa.int64()),
        ("loss", pa.float64()),
        ("grad_norm", pa.float64()),
        ("loss_scale", pa.float64()),
        ("skipped", pa.bool_()),
        ("active", pa.bool_()),  # whether the faulty hardware computed part of the step
        ("injections", pa.int64()),  # the tensors that the fault changed
        ("elements", pa.int64()),  # the elements that it changed
        ("unreachable", pa.int64()),  # operations that the fault could not be put into
        # The next two are measured after the update, and are null in steps without an evaluation.
        ("distance", pa.float64()),  # from the clean twin's weights, as a share of their norm
        ("perplexity", pa.float64()),
        *((name, pa.float64()) for name in DETECTOR_COLUMNS),
    ]
)
_METADATA_FIELDS = ("identical", "machine", "error", "seconds", "kind", "twins")


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """What one run logged.

    Attributes:
        curves: A row of `CURVES` for each step, from the step at which the run resumed. It is
            empty if the fault's rate selected no step, because such a run is not trained.
        identical: Whether the last weights are the clean twin's, bit for bit.
        machine: The processor and the packages that trained the run, in words.
        kind: A digest of all that decides how that machine rounds. It is empty in a study's folder
            of the old layout (version 1).
        twins: The name of the set of fault-free runs that this run is compared with. Machines that
            round differently have different sets. Version 1 had a single set, whose name is empty.
        error: The message or traceback, if the code failed. The run then has no outcome.
        seconds: The time spent on each of `DETECTOR_COLUMNS`, and under `STEP_TIME` on training.
    """

    curves: pa.Table = field(default_factory=CURVES.empty_table)
    identical: bool = False
    machine: str = ""
    kind: str = ""
    twins: str = ""
    error: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    def column(self, name: str) -> NDArray[Any]:
        """Return the column of `curves` called `name`, with NaN for null."""
        values: NDArray[Any] = np.asarray(self.curves[name])
        return values

    def last(self, name: str) -> float:
        """Return the value that the column called `name` has in the last step."""
        return float(self.column(name)[-1])


def without_empty_detector_columns(curves: pa.Table) -> pa.Table:
    """Drop from a run's `curves` the detectors' columns that hold nothing but nulls."""
    empty = [name for name in DETECTOR_COLUMNS if curves[name].null_count == len(curves)]
    return curves.drop_columns(empty)


def write_result(path: Path, result: Result) -> None:
    """Write a result to `path`. A symbolic link there is replaced, and its target is left alone."""
    fields = json.dumps({name: getattr(result, name) for name in _METADATA_FIELDS})
    curves = without_empty_detector_columns(result.curves)
    with new_file(path, follow_link=False) as draft:
        pq.write_table(curves.replace_schema_metadata({"stuckat": fields}), draft)


def read_result(path: Path) -> Result:
    """Read the result at `path`, or raise a `StudyError` that says how to get it back."""
    try:
        with pq.ParquetFile(path) as file:
            table = file.read(use_threads=False)
        fields = json.loads(table.schema.metadata[b"stuckat"])
        for name in set(DETECTOR_COLUMNS) - set(table.column_names):
            table = table.append_column(name, pa.nulls(len(table), pa.float64()))
        curves = table.select(CURVES.names).cast(CURVES)
        return Result(
            curves=curves, **{name: fields[name] for name in _METADATA_FIELDS if name in fields}
        )
    except FileNotFoundError:
        raise StudyError(f"{path} is missing; run the study again, which will make it") from None
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        raise StudyError(f"{path} is damaged; delete it, and run the study again") from None
