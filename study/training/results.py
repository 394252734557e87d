"""What one run logged, and its file: Parquet, with a row for each step that it trained."""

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
from stuckat.detect.checks.names import CHECKS

MOMENTS, WHOLE_STEP = ("moment_mean", "moment_max"), "step"
WATCHED = (*MOMENTS, *CHECKS)  # null unless the study scores detectors
CURVES = pa.schema(
    [
        ("step", pa.int64()),
        ("loss", pa.float64()),
        ("grad_norm", pa.float64()),
        ("loss_scale", pa.float64()),
        ("skipped", pa.bool_()),
        ("active", pa.bool_()),  # the faulty hardware had a part in the step
        ("injections", pa.int64()),  # tensors that it changed
        ("elements", pa.int64()),
        ("unreachable", pa.int64()),  # operations that ran on healthy hardware instead
        # After the step's update, and null but for the evaluated steps.
        ("distance", pa.float64()),
        ("perplexity", pa.float64()),
        *((name, pa.float64()) for name in WATCHED),
    ]
)
_FACTS = ("identical", "machine", "error", "seconds", "kind", "twins")


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    # From the fault's start. It is empty if no step drew the fault, and so none was trained.
    curves: pa.Table = field(default_factory=CURVES.empty_table)
    identical: bool = False  # its last weights are the clean twin's, bit for bit
    machine: str = ""  # its processor and libraries, in words
    kind: str = ""  # its kind of machine; format 1 of a study's folder did not record that
    twins: str = ""  # the set of twins that it is judged against; format 1 had one, with no name
    error: str | None = None  # what broke the run, which then says nothing of its fault
    seconds: dict[str, float] = field(default_factory=dict)  # by `WATCHED` and `WHOLE_STEP`

    def column(self, name: str) -> NDArray[Any]:
        """Give a curve, with NaN for null."""
        values: NDArray[Any] = np.asarray(self.curves[name])
        return values

    def last(self, name: str) -> float:
        return float(self.column(name)[-1])


def without_unwatched(curves: pa.Table) -> pa.Table:
    return curves.drop_columns([each for each in WATCHED if curves[each].null_count == len(curves)])


def write_result(path: Path, result: Result) -> None:
    facts = json.dumps({name: getattr(result, name) for name in _FACTS})
    with new_file(path, follow_link=False) as draft:
        pq.write_table(
            without_unwatched(result.curves).replace_schema_metadata({"stuckat": facts}), draft
        )


def read_result(path: Path) -> Result:
    try:
        with pq.ParquetFile(path) as file:
            table = file.read(use_threads=False)
        facts = json.loads(table.schema.metadata[b"stuckat"])
        for name in set(WATCHED) - set(table.column_names):
            table = table.append_column(name, pa.nulls(len(table), pa.float64()))
        curves = table.select(CURVES.names).cast(CURVES)
        return Result(curves=curves, **{name: facts[name] for name in _FACTS if name in facts})
    except FileNotFoundError:
        raise StudyError(f"{path} is missing; run the study again, which will make it") from None
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        raise StudyError(f"{path} is damaged; delete it, and run the study again") from None
