"""The file format of an alarm's evidence: operands, results and wrong positions, bit for bit.

A file is one zstd-compressed Arrow IPC file. Its metadata holds the kind, the version, a SHA-256
digest, and a header in JSON that describes the alarm, the device and each *window*, which is a part
of one operation that the device computed. Its one column, `data`, has a row for each tensor, in the
order in which the header lists them. A row holds the tensor's little-endian bytes, row by row.

docs/reference/evidence.md describes the header's keys and the limits.
"""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import torch
from pydantic import Field
from torch import Tensor

from stuckat.core.dtypes import DTYPES, FORMAT_OF
from stuckat.core.errors import StuckatError
from stuckat.core.files.atomic import digest, new_file
from stuckat.core.validation import Number, OneOf, WholeNumber, validated
from stuckat.detect.checks.products import Product
from stuckat.detect.checks.tolerance import Rounding
from stuckat.signatures_db.export.tables import as_json

SUFFIX = ".arrow"
MAX_VALUES = 1 << 24  # in one tensor
MAX_MACS = 1 << 34  # in one window, which bounds the time that FP64 takes
MAX_TEXT_CHARS = 4096

_VERSION = 1
_MAX_BYTES = 1 << 30  # of all the tensors of one file, before compression
_MAX_WINDOWS = 64
_MAX_FILES = 1000  # that one command examines
_SCHEMA = pa.schema([("data", pa.large_binary())])
_DTYPES = DTYPES | {"int64": torch.int64, "bool": torch.bool}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

_Text = Annotated[str, Field(max_length=MAX_TEXT_CHARS, strict=True)]
_Count = Annotated[int, WholeNumber(0, 2**62, from_float=False)]
_Index = Annotated[int, WholeNumber(0, 2**31, from_float=False)]
_Error = Annotated[float, Number(0, 1)]


class EvidenceError(StuckatError):
    """An alarm's evidence cannot be read or saved."""


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Which alarm a file belongs to, and which device raised it.

    Attributes:
        step: The step of the alarm.
        rank: The rank of the process.
        check: The check that raised it.
        layer: The layer whose operation was checked, if any.
        phase: That operation's phase, if any.
        score: The check's score.
        host: The machine's name.
        device: The torch device, such as "cuda:3".
        device_name: The device's make, such as "NVIDIA H100".
        device_id: A GPU's UUID, which stays the same when its number changes. A CPU has "".
        torch: The version of torch.
    """

    step: _Count
    rank: _Count
    check: _Text
    layer: _Text | None
    phase: _Text | None
    score: float
    host: _Text
    device: _Text
    device_name: _Text
    device_id: _Text
    torch: _Text


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """The contents of one file.

    Attributes:
        recording: The alarm and the device.
        windows: What the device computed. The tensors are on the CPU.
        positions: For each window, the wrong outputs as they were found when the file was saved, of
            shape (outputs, 3). They serve other programs. stuckat judges the windows afresh, since
            the CPU that saved them may have been the faulty device.
    """

    recording: Recording
    windows: Sequence[Product]
    positions: Sequence[Tensor]


@dataclass(frozen=True)
class _TensorHeader:
    dtype: Annotated[str, OneOf(tuple(_DTYPES), any_case=False)]
    shape: Annotated[tuple[_Index, ...], Field(max_length=8)]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class _RoundingHeader:
    accumulator: Annotated[str, OneOf(("fp32", "fp64"), any_case=False)]
    per_step: _Error
    once: _Error
    of_result: _Error
    underflow: Annotated[float, Field(gt=0, le=1)]
    overflow_limit: Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class _WindowHeader:
    kind: Annotated[str, OneOf(("matmul",), any_case=False)]
    rounding: _RoundingHeader
    shape: tuple[_Index, _Index, _Index]
    origin: tuple[_Index, _Index, _Index]
    tensors: dict[str, _TensorHeader]


@dataclass(frozen=True)
class _Header:
    recording: Recording
    windows: Annotated[list[_WindowHeader], Field(min_length=1, max_length=_MAX_WINDOWS)]


def printable(text: object) -> str:
    """Escape the characters of a file's text that a terminal would act on, such as ESC."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undo `expand`, by keeping one index of each dimension along which a tensor only repeats."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _tensors_of(window: Product) -> dict[str, Tensor]:
    # B is stored transposed, so that a column which repeats is a run of bytes that repeats.
    tensors = {"a": window.a, "b_transposed": window.b.T, "result": window.result}
    optional = {"bias": window.bias, "slack": window.slack}
    return tensors | {
        name: _without_repeats(tensor) for name, tensor in optional.items() if tensor is not None
    }


def _bytes_of(tensor: Tensor) -> bytes:
    # `contiguous` would leave a dimension of size 1 with any stride, which `view` may refuse.
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def write_evidence(path: Path, evidence: Evidence) -> None:
    """Store evidence atomically.

    Raises:
        EvidenceError: It is past a limit, so that `read_evidence` would refuse it.
        OSError: The file cannot be written.
    """
    windows, rows = [], []
    for window, positions in zip(evidence.windows, evidence.positions, strict=True):
        tensors = _tensors_of(window) | {"wrong": positions}
        rounding = window.rounding._asdict()
        windows.append(
            {
                "kind": "matmul",
                "rounding": rounding | {"accumulator": FORMAT_OF[window.rounding.accumulator]},
                "shape": window.shape,
                "origin": window.origin,
                "tensors": {
                    name: {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape}
                    for name, tensor in tensors.items()
                },
            }
        )
        rows += map(_bytes_of, tensors.values())
    header = as_json({"recording": dataclasses.asdict(evidence.recording), "windows": windows})
    _checked_header(path, header)
    metadata = {
        "stuckat.kind": "evidence",
        "stuckat.version": str(_VERSION),
        "stuckat.header": header,
        "stuckat.digest": digest(header, *rows),
    }
    table = pa.table({"data": rows}, schema=_SCHEMA.with_metadata(metadata))
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with (
        new_file(path, follow_link=False) as draft,
        draft.open("wb") as file,
        pa.ipc.new_file(file, table.schema, options=options) as writer,
    ):
        writer.write_table(table)


def _flaws_of(window: _WindowHeader) -> Iterator[str]:
    """Yield what is wrong with a window's header. Only the first flaw may be asked for."""
    tensors, required = window.tensors, {"a", "b_transposed", "result", "wrong"}
    if not required <= set(tensors) <= required | {"bias", "slack"}:
        yield "a matmul does not have the tensors of one"
    if any(len(tensors[name].shape) != 2 for name in required):
        yield "a matmul's tensors are not matrices"
    (rows, k), (columns, b_length) = tensors["a"].shape, tensors["b_transposed"].shape
    if k != b_length or tensors["result"].shape != (rows, columns) or not rows * columns * k:
        yield "the shapes of a matmul's tensors do not fit together"
    for name in set(tensors) - required:
        shape = tensors[name].shape
        sizes = zip(reversed(shape), (columns, rows), strict=False)
        if len(shape) > 2 or any(size not in (1, wanted) for size, wanted in sizes):
            yield f"a matmul's {name} does not fit its result"
    if any(tensors[name].dtype not in DTYPES for name in set(tensors) - {"wrong"}) or any(
        _DTYPES[tensors[name].dtype].itemsize == 1 for name in set(tensors) & {"result", "slack"}
    ):
        yield "a matmul's tensors have the wrong types"
    ends = zip(window.origin, (1, rows, columns), window.shape, strict=True)
    if any(start + size > end for start, size, end in ends):
        yield "a window lies outside its matmul"
    if max(rows * k, columns * k, rows * columns) > MAX_VALUES or rows * columns * k > MAX_MACS:
        yield (
            f"a window may have {MAX_VALUES:,} values in a tensor and {MAX_MACS:,} multiply-adds, "
            "and one has more"
        )


def _checked_header(path: Path, text: str) -> _Header:
    try:
        header: _Header = validated(_Header, json.loads(text))
    except (StuckatError, ValueError, RecursionError) as error:
        flaw = str(error)
    else:
        total = sum(item.bytes for window in header.windows for item in window.tensors.values())
        flaw = next((flaw for window in header.windows for flaw in _flaws_of(window)), "")
        if not flaw and total > _MAX_BYTES:
            flaw = f"its tensors take {total:,} bytes, and the limit is {_MAX_BYTES:,}"
    if flaw:
        raise EvidenceError(printable(f"{path} is not valid evidence: {flaw[:300]}"))
    return header


def _window_of(header: _WindowHeader, tensors: Mapping[str, Tensor]) -> Product:
    terms: dict[str, Any] = dataclasses.asdict(header.rounding)
    return Product(
        a=tensors["a"],
        b=tensors["b_transposed"].T,
        bias=tensors.get("bias"),
        result=tensors["result"],
        rounding=Rounding(**terms | {"accumulator": DTYPES[header.rounding.accumulator]}),
        shape=header.shape,
        origin=header.origin,
        slack=tensors.get("slack"),
    )


def _tensor_of(header: _TensorHeader, data: bytes) -> Tensor:
    dtype = _DTYPES[header.dtype]
    if not data:
        return torch.empty(header.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(header.shape)


def _check_kind(path: Path, metadata: Mapping[bytes, bytes]) -> None:
    name = printable(path)
    if metadata.get(b"stuckat.kind") != b"evidence":
        raise EvidenceError(
            f"{name} is an Arrow file but not evidence; watch(evidence=FOLDER) saves that"
        )
    if (version := metadata.get(b"stuckat.version", b"").decode()) != str(_VERSION):
        raise EvidenceError(
            f"{name} has evidence format {version[:20]!r}, and this release reads format "
            f"{_VERSION}; upgrade stuckat"
        )


def read_evidence(path: Path) -> Evidence:
    """Read a file and check all of it. Nothing in it is unpickled or run.

    Raises:
        EvidenceError: The file is damaged, is not evidence, is too new or is past a limit.
        OSError: It cannot be read.
    """
    name = printable(path)
    damaged = EvidenceError(f"{name} is cut short, damaged or edited; copy it again")
    if not path.is_file():
        raise EvidenceError(f"{name} is not a file")
    with path.open("rb") as file:
        if not file.peek(6).startswith(b"ARROW1"):
            raise EvidenceError(
                f"{name} is not an alarm's evidence; watch(evidence=FOLDER) saves that"
            )
        if path.stat().st_size > 2 * _MAX_BYTES:
            raise EvidenceError(f"{name} is too large, since evidence holds {_MAX_BYTES:,} bytes")
        data = file.read()
    try:
        reader = pa.ipc.open_file(data)
        metadata = reader.schema.metadata or {}
        _check_kind(path, metadata)
        text = metadata.get(b"stuckat.header", b"").decode()
        header = _checked_header(path, text)  # This applies the limits before decompression.
        if not reader.schema.equals(_SCHEMA) or reader.num_record_batches != 1:
            raise damaged
        batch = reader.get_batch(0)
        batch.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeDecodeError):
        raise damaged from None
    sizes = [item.bytes for window in header.windows for item in window.tensors.values()]
    if len(batch) != len(sizes) or batch[0].null_count:
        raise damaged
    rows = batch[0].to_pylist()
    stored_digest = metadata.get(b"stuckat.digest")
    if list(map(len, rows)) != sizes or digest(text, *rows).encode() != stored_digest:
        raise damaged
    windows, positions, remaining = [], [], iter(rows)
    for window in header.windows:
        tensors = {key: _tensor_of(item, next(remaining)) for key, item in window.tensors.items()}
        windows.append(_window_of(window, tensors))
        positions.append(tensors["wrong"])
    return Evidence(recording=header.recording, windows=windows, positions=positions)


def evidence_files(paths: Sequence[Path]) -> list[Path]:
    """List some files, and the evidence in some folders, each file once.

    Raises:
        EvidenceError: A folder holds no evidence, or there are too many files.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        # A hidden file may be a draft that another process is still writing.
        found = sorted(path.glob(f"[!.]*{SUFFIX}")) if path.is_dir() else [path]
        if not found:
            raise EvidenceError(
                f"{printable(path)} holds no evidence (*{SUFFIX}); watch(evidence=FOLDER) saves it "
                "when a check raises an alarm"
            )
        files |= {file.resolve(): file for file in found}
    if len(files) > _MAX_FILES:
        raise EvidenceError(
            f"{len(files):,} files are too many; give at most {_MAX_FILES:,}, such as one rank's"
        )
    return list(files.values())
