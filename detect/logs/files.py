"""Open a training log, whichever kind of file it is.

`open_log` refuses a log that is too large before anything parses it. It then works out the format,
and calls that format's reader. Every reader returns a `LogFile`, whose cells `series.py` turns into
numbers.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from stuckat.core.errors import TableError
from stuckat.core.files.text import text_lines
from stuckat.detect.logs.cells import TEXT, Column, LogFile
from stuckat.detect.logs.console import open_console_log
from stuckat.detect.logs.csv_logs import open_csv
from stuckat.detect.logs.events import is_event_file, open_events
from stuckat.detect.logs.folders import TABLE_SUFFIXES
from stuckat.detect.logs.json_logs import open_json_document, open_json_lines

MAX_BYTES, MAX_ROWS = 4 << 30, 10_000_000
_CHUNK_BYTES = 1 << 20
_HEAD_BYTES = 1 << 12
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


def _check_rows(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise TableError(f"{path} has over {MAX_ROWS:,} rows; split it, or keep every tenth")


def _check_count_of(mark: bytes, path: Path) -> None:
    """Refuse a file in which `mark`, a byte that every row has, occurs too often."""
    count = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            count += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord(mark)))
            _check_rows(path, count)


def _open_parquet(path: Path) -> LogFile:
    damaged = TableError(f"{path} is a damaged or unfinished Parquet file")
    try:
        with pq.ParquetFile(path) as file:
            no_rows, count = file.schema_arrow.empty_table(), file.metadata.num_rows
    except (pa.ArrowException, OSError):
        raise damaged from None
    _check_rows(path, count)
    while any(map(pa.types.is_struct, no_rows.schema.types)):
        no_rows = no_rows.flatten()
    names, rows = no_rows.column_names, np.arange(count)
    if len(set(names)) < len(names):
        raise TableError(f"{path} has two columns with the same name")

    def column(name: str) -> Column:
        try:
            cells = pq.read_table(path, columns=[name])[0].combine_chunks()
        except (pa.ArrowException, OSError):
            raise damaged from None
        if pa.types.is_dictionary(cells.type):
            cells = cells.dictionary_decode()
        if cells.type in (pa.string(), TEXT):
            cells = pc.utf8_trim_whitespace(cells.cast(TEXT))
        elif pa.types.is_primitive(cells.type) and not pa.types.is_temporal(cells.type):
            cells = cells.cast(pa.float64(), safe=False)
        return Column(rows, cells)

    return LogFile(path=path, names=names, column=column, row_numbers=rows + 1, row_word="row")


def _open_text(path: Path, head: bytes) -> LogFile:
    """Open a text file, given its first bytes."""
    suffix = path.suffix.lower()
    # Without its byte-order mark and zeros, the start of a JSON file is ASCII in any encoding.
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    is_one_value = start.startswith((b"[", b"{\n", b"{\r")) or b'"log_history"' in start
    if suffix not in TABLE_SUFFIXES and not (is_one_value and b'"' in start[:20]):
        _check_count_of(b"\n", path)
        if log := open_console_log(path):
            return log
    if is_one_value or suffix == ".json":
        _check_count_of(b"{", path)
        if log := open_json_document(path):
            return log
    _check_count_of(b"\r" if b"\r" in head and b"\n" not in head else b"\n", path)
    if not any(map(str.strip, text_lines(path, TableError))):
        raise TableError(f"{path} is empty")
    if start.startswith((b"{\n", b"{\r")) or b'"log_history"' in start:
        raise TableError(
            f"{path} is unfinished, or is JSON without a list of records such as log_history"
        )
    if start.startswith(b"{") or suffix in _JSON_SUFFIXES:
        return open_json_lines(path)
    try:
        return open_csv(path)
    except TableError as error:
        if suffix in TABLE_SUFFIXES:
            raise
        raise TableError(
            f"{error}. Nor does it have a training line of Megatron-LM, torchtitan or Trainer"
        ) from None


def open_log(path: Path, files: Sequence[Path] = ()) -> LogFile:
    """Open a log, and work out its format, mainly from its contents.

    Args:
        path: The log's file or folder.
        files: For a folder, the files to read, as `folders.py` finds them.

    Raises:
        TableError: The file is empty, compressed, damaged, too large, or not a regular file.
    """
    files = files or [path]
    file = files[0]
    if not file.is_file():
        raise TableError(f"{file} is not a plain file; a log is read twice, so save it first")
    if sum(part.stat().st_size for part in files) > MAX_BYTES:
        raise TableError(
            f"{path} is over {MAX_BYTES >> 30} GiB; split it, or keep only what is to be watched"
        )
    with file.open("rb") as raw:
        head = raw.read(_HEAD_BYTES)
    has_event_header = b"brain.Event:" in head[:40]
    if has_event_header or (is_event_file(file) and file.suffix.lower() not in TABLE_SUFFIXES):
        return open_events(path, files)
    if head.startswith(b"PAR1"):
        return _open_parquet(file)
    if head.startswith(b"\x1f\x8b"):
        raise TableError(f"{file} is compressed; run gunzip on it first")
    return _open_text(file, head)
