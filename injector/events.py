"""The log of what faults did, which users read as `Injection.events`.

Each event is one row. Exact mode, which runs matmuls through the faulty gates, adds hundreds in a
step. Replay, which copies recorded errors into tensors, adds its rows through `replay/draws.py`.

A row is packed at once into a *record* of 72 bytes. Its names, such as those of its layer and its
phase, recur in every step. So each combination of them, a *kind* of event, is stored only once, and
a record holds the kind's number. Records are compressed in blocks, which `spill.py` keeps in a
temporary file. A pyarrow Table is built only when someone reads the log.

This module also words the warnings that both modes give about a fault that did less than was asked.
"""

import struct
import threading
import warnings
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.core.errors import join_names
from stuckat.injector.spill import SpilledBlocks

# `Injection.events` describes these columns.
EVENT_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("site", pa.int64()),
        ("fault", pa.string()),
        ("rank", pa.int64()),
        ("layer", pa.string()),
        ("phase", pa.string()),
        ("outcome", pa.string()),
        ("elements", pa.int64()),
        ("non_finite", pa.int64()),
        ("max_error", pa.float64()),
        ("fault_format", pa.string()),
        ("tensor_format", pa.string()),
        ("tile_row", pa.int64()),
        ("tile_column", pa.int64()),
        ("operation", pa.string()),
        ("severity", pa.float64()),
        ("mode", pa.string()),
        ("chip", pa.string()),
        ("strike", pa.int64()),
        ("recomputed", pa.bool_()),
    ]
)
# Each of these warnings continues a sentence that begins "the fault NAME".
NEVER_ACTIVE = "REACHED NOTHING: it was active in no step; check start, stop, rate and optimizer"
STALLED = "acted again and again in one step, since its optimizer never stepped"
STALLED_STRIKE = "had only one step to strike, since its optimizer never stepped"

ALL_STEPS = range(2**63 - 1)

# The fields of a record, and those of a kind, in the order in which `add_row` lists them.
_NULLABLE = ("tile_row", "tile_column", "strike")
_INTEGERS = ("step", "kind", "elements", "non_finite", *_NULLABLE)
_FLOATS = ("max_error", "severity")
_RECORD = np.dtype([(name, "i8") for name in _INTEGERS] + [(name, "f8") for name in _FLOATS])
_pack_record = struct.Struct(f"={len(_INTEGERS)}q{len(_FLOATS)}d").pack
_NULL = -1  # stands for null in a record's `_NULLABLE` fields
# A severity may be any float, even NaN, so the kind says whether it is null.
_KIND = pa.schema(
    [field for field in EVENT_SCHEMA if field.name not in _INTEGERS + _FLOATS]
    + [("lacks_severity", pa.bool_())]
)

_BLOCK_BYTES = 8000 * _RECORD.itemsize  # A power of two would be slower to transpose.
# A table is built in batches, because one array of strings can hold no more than 2 GB.
_BATCH_ROWS = 1 << 20

Row = dict[str, Any]  # some or all of an event's columns
Records = NDArray[np.void]  # (rows,) of the type `_RECORD`


def unreachable_message(calls: Counter[str]) -> str:
    """Write the warning about operations that no fault could be injected into.

    `calls` maps each operation, as "name (reason)", to the number of times that it ran.
    """
    operations = join_names([f"{count:,} x {operation}" for operation, count in calls.items()], 5)
    return f"could not reach these operations, which ran on healthy hardware: {operations}"


def _compress(records: Records) -> bytes:
    """Compress records. Their bytes are transposed first, which puts like bytes side by side."""
    planes = records.view(np.uint8).reshape(-1, _RECORD.itemsize).T.copy()
    block: bytes = pa.compress(planes.ravel(), "zstd", asbytes=True)
    return block


def _decompress(block: bytes) -> Records:
    planes = np.frombuffer(pa.decompress(block, _BLOCK_BYTES, "zstd"), np.uint8)
    return planes.reshape(_RECORD.itemsize, -1).T.copy().view(_RECORD).ravel()


def _within(records: Records, steps: range) -> Records:
    is_wanted = (records["step"] >= steps.start) & (records["step"] < steps.stop)
    return records if is_wanted.all() else records.compress(is_wanted)


class _Kinds(dict[tuple[Any, ...], int]):
    """The number of each kind of event. Looking up a new kind gives it the next number."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self._table = _KIND.empty_table()

    def __missing__(self, kind: tuple[Any, ...]) -> int:
        with self._lock:
            return self.setdefault(kind, len(self))

    def table(self) -> pa.Table:
        """Return a table whose row `n` describes the kind with the number `n`."""
        with self._lock:
            if len(self._table) < len(self):
                self._table = pa.table(list(zip(*self, strict=True)), schema=_KIND)
            return self._table


def _unpack(records: Records, kinds: pa.Table) -> pa.Table:
    """Turn records into a table of events."""
    named = kinds.take(records["kind"])
    is_null = {name: records[name] == _NULL for name in _NULLABLE}
    is_null["severity"] = named["lacks_severity"].to_numpy()
    columns = [
        named[name] if name in _KIND.names else pa.array(records[name], mask=is_null.get(name))
        for name in EVENT_SCHEMA.names
    ]
    return pa.table(columns, schema=EVENT_SCHEMA)


class EventLog:
    """The events of one `inject` block on this rank.

    Several threads may use it at once, as autograd's threads do for a model on several GPUs.
    """

    def __init__(self) -> None:
        self._kinds = _Kinds()
        self._latest = bytearray()  # the records that are in no block yet
        self._blocks = SpilledBlocks()
        # For each block, its index and its lowest and highest step. Steps are not always in order,
        # since a backward pass may run long after its forward pass.
        self._block_steps = array("q")
        self._lock = threading.RLock()  # held while records move from `_latest` to a block

    def add_row(
        self,
        *,
        step: int,
        site: int,
        fault: str,
        rank: int,
        layer: str | None,
        phase: str | None,
        outcome: str,
        mode: str | None,
        elements: int = 0,
        non_finite: int = 0,
        max_error: float = 0.0,
        fault_format: str | None = None,
        tensor_format: str | None = None,
        tile_row: int | None = None,
        tile_column: int | None = None,
        operation: str | None = None,
        severity: float | None = None,
        chip: str | None = None,
        strike: int | None = None,
        recomputed: bool = False,
    ) -> None:
        """Log an event, given by its columns. This runs for every matmul, so it must be quick."""
        kind = (
            site,
            fault,
            rank,
            layer,
            phase,
            outcome,
            fault_format,
            tensor_format,
            operation,
            mode,
            chip,
            recomputed,
            severity is None,
        )
        self._latest.extend(
            _pack_record(
                step,
                self._kinds[kind],
                elements,
                non_finite,
                _NULL if tile_row is None else tile_row,
                _NULL if tile_column is None else tile_column,
                _NULL if strike is None else strike,
                max_error,
                0.0 if severity is None else severity,
            )
        )
        if len(self._latest) >= _BLOCK_BYTES:
            self._store_block()

    def _store_block(self) -> None:
        with self._lock:
            if len(self._latest) < _BLOCK_BYTES:  # Another thread has stored it.
                return
            records = np.frombuffer(self._latest[:_BLOCK_BYTES], _RECORD)
            steps = int(records["step"].min()), int(records["step"].max())
            # A block counts only once it is listed. So if Ctrl-C interrupts the slow part, which
            # is this line, no row is lost or repeated.
            problem = self._blocks.append(_compress(records))
            self._block_steps.extend((len(self._blocks) - 1, *steps))
            del self._latest[:_BLOCK_BYTES]
        if problem:
            warnings.warn(problem, stacklevel=1)

    def _records_in(self, steps: range) -> Iterator[Records]:
        """Yield the records of some steps, in the order in which they were added."""
        with self._lock:
            latest = np.frombuffer(self._latest[:], _RECORD)
            indices, lowest, highest = np.array(self._block_steps).reshape(-1, 3).T
        for index in indices[(highest >= steps.start) & (lowest < steps.stop)].tolist():
            yield _within(_decompress(self._blocks[index]), steps)
        yield _within(latest, steps)

    def table(self, steps: range = ALL_STEPS, provisional: Iterable[Row] = ()) -> pa.Table:
        """Return the events of some steps, sorted by step.

        Within a step, replay's rows come last. Otherwise rows stay in the order of their logging.

        Args:
            steps: The steps to read. Only the blocks that hold some of them are unpacked.
            provisional: Rows that belong in the table, but are not logged since they may change.
        """
        scratch = EventLog()
        scratch._kinds = self._kinds
        for row in provisional:
            scratch.add_row(**row)
        records = np.concatenate([*self._records_in(steps), *scratch._records_in(steps)])
        kinds = self._kinds.table()
        is_replayed = kinds["mode"].to_numpy() == "replay"
        order = np.lexsort((is_replayed[records["kind"]], records["step"]))
        batches = np.split(order, range(_BATCH_ROWS, len(order), _BATCH_ROWS))
        return pa.concat_tables(_unpack(records.take(batch), kinds) for batch in batches)
