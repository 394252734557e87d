"""The file format of a trace, which holds samples of the operands of a real model's matmuls.

`stuckat.record` writes a trace, and fault simulation takes its input values from one. A trace is
one zstd-compressed Arrow IPC file, with a row for each tile. A tile is 4 rows of A and 4 columns of
B from one matmul `A @ B`, over 64 consecutive indices of the inner dimension k.

| Column | Holds |
|---|---|
| step, layer, phase | The matmul's training step, its layer, and its phase (see `ALL_PHASES`) |
| m, n, k | A is (m, k) and B is (k, n); for a batch of matmuls, the shape of one |
| offset | The tile's first index along k |
| length | How many of the 64 indices exist. The rest lie past the end of k, and hold zeros |
| dtype | The operands' torch dtype, such as `bfloat16`; if they differ, A's and B's with a comma |
| a, b | The (4, 64) and (64, 4) operands, row by row, as float32 |
| c | The (4, 4) partial sums before `offset`, without bias. Summed in float64, stored as float32 |
| a_rms, b_rms, a_max, b_max | RMS and largest magnitude of the finite elements of all of A or B |

`a`, `b` and `c` hold NaN or Inf wherever the run did.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from stuckat.core.errors import StuckatError
from stuckat.core.files import atomic as files

TILE = 4  # rows of A, and columns of B, in a tile
DEPTH = 64  # indices of the inner dimension in a tile
# A matmul's phase says what it computes: a layer's outputs, or one of its two gradients.
PHASES = FORWARD, GRAD_INPUTS, GRAD_WEIGHTS = "fwd_outputs", "bwd_grad_inputs", "bwd_grad_weights"
OPTIMIZER = "optimizer"  # the phase of an optimizer's own matmuls, such as Muon's
ALL_PHASES = (*PHASES, OPTIMIZER)
MAX_TILES = 65_536

_VERSION = 1
_MAGIC = b"ARROW1"
_MAX_FILE_BYTES = 4096 * MAX_TILES  # a tile takes about 2,300 bytes before compression
_BLOCK_SHAPES = {"a": (TILE, DEPTH), "b": (DEPTH, TILE), "c": (TILE, TILE)}
_SCALES = ("a_rms", "b_rms", "a_max", "b_max")
_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("layer", pa.string()),
        ("phase", pa.string()),
        *((name, pa.int64()) for name in ("m", "n", "k", "offset", "length")),
        ("dtype", pa.string()),
        *(
            (name, pa.list_(pa.float32(), math.prod(shape)))
            for name, shape in _BLOCK_SHAPES.items()
        ),
        *((name, pa.float64()) for name in _SCALES),
    ]
)


class TraceError(StuckatError):
    """A trace cannot be read, written or recorded."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Tiles:
    """The numeric columns of a trace as arrays, with one entry along the first axis for each tile.

    The module's docstring says what each column holds.
    """

    a: NDArray[np.float32]  # (tiles, TILE, DEPTH)
    b: NDArray[np.float32]  # (tiles, DEPTH, TILE)
    c: NDArray[np.float32]  # (tiles, TILE, TILE)
    length: NDArray[np.int64]  # (tiles,), as are the rest
    a_rms: NDArray[np.float64]
    b_rms: NDArray[np.float64]
    a_max: NDArray[np.float64]
    b_max: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.length)


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    """A trace whose columns have been checked and found valid.

    Attributes:
        tiles: Its numbers, as read-only arrays.
        table: All of its columns.
        description: Free text that says what was recorded.
        digest: The SHA-256 of every column's values, in order. Compression and the description
            do not affect it.
    """

    tiles: Tiles
    table: pa.Table
    description: str
    digest: str


def is_trace(path: str | os.PathLike[str]) -> bool:
    """Tell whether a file starts as Arrow files do. Only `read_trace` checks the rest."""
    try:
        if not Path(path).is_file():  # Reading from a pipe would consume it.
            return False
        with Path(path).open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:
        return False


def read_trace(path: str | os.PathLike[str]) -> Trace:
    """Read and check a trace of at most `MAX_TILES` tiles, or raise `TraceError`."""
    path = Path(path)
    data = _arrow_bytes(path)
    try:
        reader = pa.ipc.open_file(data)
        metadata = reader.schema.metadata or {}
        _check_header(path, reader.schema, metadata)
        # Count the tiles by the small `step` column, before decompressing the large columns.
        steps = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(included_fields=[0]))
        _check_tile_count(path, steps.read_all().num_rows)
        table = reader.read_all()
        table.validate(full=True)
        description = metadata.get(b"stuckat.description", b"").decode()
    except (pa.ArrowException, OSError, UnicodeDecodeError):
        raise TraceError(f"{path} is cut short or damaged; copy or record it again") from None
    trace = _checked_trace(path, table, description)
    if metadata.get(b"stuckat.digest", trace.digest.encode()) != trace.digest.encode():
        raise TraceError(
            f"{path} does not match its own digest, so it was damaged or edited; "
            "copy it again, or save edited tiles with write_trace"
        )
    return trace


def write_trace(
    path: str | os.PathLike[str], columns: Mapping[str, ArrayLike] | pa.Table, description: str = ""
) -> Trace:
    """Check some tiles, store them atomically, and give the trace as `read_trace` would.

    Args:
        path: The file to write.
        columns: A trace's table, or each column's values by its name, with `a`, `b` and `c` shaped
            as in `Tiles`.
        description: Free text that says what was recorded.

    Raises:
        TraceError: The columns do not make a valid trace, or the file cannot be written.
    """
    path = Path(path)
    table = columns if isinstance(columns, pa.Table) else _table_from_columns(path, columns)
    _check_columns(path, table.schema)
    _check_tile_count(path, table.num_rows)
    trace = _checked_trace(path, table, description)
    metadata = {
        "stuckat.kind": "trace",
        "stuckat.version": str(_VERSION),
        "stuckat.description": description,
        "stuckat.digest": trace.digest,
    }
    table = table.combine_chunks().replace_schema_metadata(metadata)
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    try:
        with (
            files.new_file(path) as draft,
            draft.open("wb") as file,
            pa.ipc.new_file(file, table.schema, options=options) as writer,
        ):
            writer.write_table(table)
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror or error}") from None
    return Trace(tiles=trace.tiles, table=table, description=description, digest=trace.digest)


def _arrow_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise TraceError(f"{path} is not a file; a trace is one .arrow file")
        if size > _MAX_FILE_BYTES:
            raise TraceError(f"{path} is too large for a trace, which holds {MAX_TILES:,} tiles")
        data = path.read_bytes()
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    if not data.startswith(_MAGIC):
        what = "not an Arrow file" if data else "empty"
        raise TraceError(f"{path} is {what}; stuckat.record makes a trace")
    return data


def _check_header(path: Path, schema: pa.Schema, metadata: Mapping[bytes, bytes]) -> None:
    if metadata.get(b"stuckat.kind") != b"trace":
        raise TraceError(f"{path} is an Arrow file but not a trace; stuckat.record makes one")
    version = metadata.get(b"stuckat.version", b"").decode()
    if version != str(_VERSION):
        raise TraceError(
            f"{path} has trace format {version!r}, and this release reads format {_VERSION}; "
            "upgrade stuckat, or record it again"
        )
    _check_columns(path, schema)


def _check_columns(path: Path, schema: pa.Schema) -> None:
    _check_names(path, schema.names)
    for actual, expected in zip(schema, _SCHEMA, strict=True):
        if (actual.name, actual.type) != (expected.name, expected.type):
            raise TraceError(
                f"{path}: found column {actual.name} ({actual.type}) "
                f"where a trace has {expected.name} ({expected.type})"
            )


def _check_names(path: Path, names: list[str]) -> None:
    if sorted(names) != sorted(_SCHEMA.names):
        raise TraceError(
            f"{path}: a trace has the columns {', '.join(_SCHEMA.names)}; found {', '.join(names)}"
        )


def _check_tile_count(path: Path, count: int) -> None:
    if not 1 <= count <= MAX_TILES:
        raise TraceError(f"{path}: a trace holds 1 to {MAX_TILES:,} tiles, not {count:,}")


def _table_from_columns(path: Path, columns: Mapping[str, ArrayLike]) -> pa.Table:
    _check_names(path, list(columns))
    try:
        arrays = [_arrow_column(field, columns[field.name]) for field in _SCHEMA]
        return pa.Table.from_arrays(arrays, schema=_SCHEMA)
    except (pa.ArrowException, ValueError, TypeError) as error:
        raise TraceError(f"{path}: these columns do not make a trace: {error}") from None


def _arrow_column(field: pa.Field, values: ArrayLike) -> pa.Array:
    if field.name not in _BLOCK_SHAPES:
        return pa.array(np.asarray(values)).cast(field.type)
    blocks, shape = np.asarray(values, np.float32), _BLOCK_SHAPES[field.name]
    if blocks.shape[1:] != shape:
        raise ValueError(f"each tile's {field.name} must be {shape}, not {blocks.shape[1:]}")
    return pa.FixedSizeListArray.from_arrays(blocks.ravel(), type=field.type)


def _numpy_column(path: Path, table: pa.Table, name: str) -> NDArray[Any]:
    column = table[name].combine_chunks()
    flat = column.flatten() if name in _BLOCK_SHAPES else column
    if column.null_count or flat.null_count:
        raise TraceError(f"{path}: column {name} has missing values")
    values: NDArray[Any] = flat.to_numpy(zero_copy_only=False).reshape(
        -1, *_BLOCK_SHAPES.get(name, ())
    )
    values.setflags(write=False)
    return values


def _checked_trace(path: Path, table: pa.Table, description: str) -> Trace:
    columns = {name: _numpy_column(path, table, name) for name in _SCHEMA.names}
    offset, length = columns["offset"], columns["length"]
    scales = np.stack([columns[name] for name in _SCALES], axis=1)
    is_nonzero = (columns["a"] != 0).any(axis=1) | (columns["b"] != 0).any(axis=2)  # (tiles, DEPTH)
    is_padding = np.arange(DEPTH) >= length[:, None]  # (tiles, DEPTH)
    is_valid_scale = np.isfinite(scales) & (scales >= 0)
    # Each message comes with a mask of the tiles that it is true of.
    flaws = {
        f"its phase is not one of {', '.join(ALL_PHASES)}": ~np.isin(columns["phase"], ALL_PHASES),
        f"its length is not from 1 to {DEPTH}": (length < 1) | (length > DEPTH),
        "it lies outside its matmul": (
            (offset < 0)
            | (offset > columns["k"] - length)
            | (columns["m"] < 1)
            | (columns["n"] < 1)
        ),
        "it is not zero past its length": (is_nonzero & is_padding).any(axis=1),
        "an RMS or maximum is negative or not finite": ~is_valid_scale.all(axis=1),
    }
    for flaw, is_flawed in flaws.items():
        if is_flawed.any():
            raise TraceError(f"{path}, tile {is_flawed.argmax()}: {flaw}")
    return Trace(
        tiles=Tiles(**{field.name: columns[field.name] for field in fields(Tiles)}),
        table=table,
        description=description,
        digest=files.digest(*map(_digest_input, columns.values())),
    )


def _digest_input(values: NDArray[Any]) -> str | bytes:
    """Give a column's content in a form that is the same on every machine."""
    if values.dtype == object:
        return files.digest(*values)
    return values.astype(values.dtype.newbyteorder("<")).tobytes()
