"""The file format of an alarm's evidence: operands, results and wrong positions, bit for bit.

A file is one zstd-compressed Arrow IPC file. Its metadata holds the kind, the version, a SHA-256
digest, and a header in JSON, which `header.py` defines. Its one column, `data`, has a row for each
tensor, in the order in which the header lists them. A row holds the tensor's little-endian bytes.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor

from stuckat.core.errors import StuckatError
from stuckat.core.files.atomic import digest, new_file
from stuckat.core.terminal import printable
from stuckat.detect.evidence.header import (
    MAX_BYTES,
    STORED_DTYPES,
    Header,
    Recording,
    TensorHeader,
    checked_header,
    described,
)
from stuckat.detect.evidence.judging import Window
from stuckat.signatures_db.export.tables import as_json

SUFFIX = ".arrow"

_VERSION = 1
_MAX_FILES = 1000  # that one command examines
_SCHEMA = pa.schema([("data", pa.large_binary())])


class EvidenceError(StuckatError):
    """An alarm's evidence cannot be read or saved."""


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
    windows: Sequence[Window]
    positions: Sequence[Tensor]


def _checked_header(path: Path, text: str) -> Header:
    try:
        return checked_header(text)
    except StuckatError as error:
        raise EvidenceError(printable(f"{path} is not valid evidence: {error!s:.300}")) from None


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
    windows = []
    rows: list[bytes] = []
    for window, positions in zip(evidence.windows, evidence.positions, strict=True):
        entry, tensors = described(window, positions)
        windows.append(entry)
        rows += map(_bytes_of, tensors)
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


def _tensor_of(header: TensorHeader, data: bytes) -> Tensor:
    dtype = STORED_DTYPES[header.dtype]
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
        if path.stat().st_size > 2 * MAX_BYTES:
            raise EvidenceError(f"{name} is too large, since evidence holds {MAX_BYTES:,} bytes")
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
    sizes = [tensor.bytes for tensor in header.tensors]
    if len(batch) != len(sizes) or batch[0].null_count:
        raise damaged
    rows = batch[0].to_pylist()
    stored_digest = metadata.get(b"stuckat.digest")
    if list(map(len, rows)) != sizes or digest(text, *rows).encode() != stored_digest:
        raise damaged
    windows, positions, remaining = [], [], iter(rows)
    for window in header.windows:
        tensors = {key: _tensor_of(item, next(remaining)) for key, item in window.tensors.items()}
        windows.append(window.window(tensors))
        positions.append(tensors["wrong"])
    return Evidence(recording=header.recording, windows=windows, positions=positions)


def evidence_files(paths: Sequence[Path]) -> list[Path]:
    """List some files, and the evidence at any depth in some folders, each file once.

    Raises:
        EvidenceError: A folder holds no evidence, or there are too many files.
    """
    files: dict[Path, Path] = {}
    for path in paths:
        # A hidden file may be a draft that another process is still writing.
        found = sorted(path.rglob(f"[!.]*{SUFFIX}")) if path.is_dir() else [path]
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
