"""Recognise a VCD or FST file, and cut it into small waveforms that pywellen reads one by one.

pywellen streams a file's changes, but it maps a whole VCD file into memory and loads all the times
of an FST file. So it is given one *piece* at a time: a temporary file with all the declarations and
a short stretch of the changes. Making the pieces also guards against two habits of the library:

- It accepts a truncated file.
- It joins `a[0]` and `a[1]` into one vector with `a[1]` on top, whatever range `a` was declared
  with, and it hides the indices. A name that ends in `MARK` is passed on as it was written.
"""

import contextlib
import gzip
import os
import re
import shutil
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from stuckat.core.errors import StuckatError

MARK = "~"
PIECE_BYTES = 8 << 20  # of a VCD file's changes. An FST file is cut where its writer ended a block.
MAX_BYTES_AT_ONCE = 1 << 30  # for the declarations, and for one time step

_SUFFIXES = (".vcd", ".fst", ".vcd.gz", ".ghw", ".fsdb", ".vpd", ".wlf", ".trn", ".lxt", ".lxt2")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_GZIP_START = b"\x1f\x8b"
_VCD_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*\$(?:date|version|timescale|comment|scope|var)\b")
_END_OF_DECLARATIONS = re.compile(rb"\$enddefinitions\s+\$end\s")
_INDEX = rb"\[ *-?\d+ *(?:: *-?\d+ *)?\]"

# An FST file is a row of blocks. Each starts with its kind, and its length without that first byte.
_BLOCK_START = struct.Struct(">BQ")
_FST_START = _BLOCK_START.pack(0, 329)
_WRAPPED_FST_START = b"\xfe\0\0"  # one block that holds a whole FST file, compressed with gzip
_CHANGES, _GEOMETRY, _UNFINISHED = (1, 5, 8), 3, 255
_NAMES_GZIP, _NAMES_LZ4, _NAMES_LZ4_TWICE = 4, 6, 7


class WaveformError(StuckatError):
    """A waveform cannot be read, or is not a recording of the design."""


def is_waveform(path: Path) -> bool:
    """Tell whether a file is named like a waveform, or starts like one."""
    if path.name.lower().endswith(_SUFFIXES):
        return True
    if not path.is_file():  # Reading from a pipe would consume it.
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith((_FST_START, _WRAPPED_FST_START)) or bool(_VCD_START.match(start))


def damaged_error(path: Path, reason: str) -> WaveformError:
    """Build the error for a waveform whose content makes no sense."""
    return WaveformError(f"{path} is damaged ({reason}); record it again")


def _truncated_error(path: Path, where: str) -> WaveformError:
    return WaveformError(
        f"{path} is truncated: it ends {where}. Record it again, and let the simulator finish and "
        "close the file"
    )


def _vcd_declarations(path: Path, file: BinaryIO) -> tuple[bytes, bytes]:
    """Read past a VCD file's declarations. Return them, and what was read after them."""
    text = file.read(4096)
    if not _VCD_START.match(text):
        what = "is neither a VCD nor an FST waveform" if text else "is empty"
        raise WaveformError(f"{path} {what}; have the simulator write VCD or FST")
    while not (end := _END_OF_DECLARATIONS.search(text)):
        if len(text) > MAX_BYTES_AT_ONCE:
            raise WaveformError(f"{path} has over 1 GiB of declarations; record fewer signals")
        more = file.read(len(text))
        if not more:
            raise _truncated_error(path, "before its declarations do")
        text += more
    declarations = text[: end.end()].removeprefix(_BYTE_ORDER_MARK)
    marked = re.sub(rb"(%s)(?=\s+\$end)" % _INDEX, rb"\1" + MARK.encode(), declarations)
    return marked + b"\n", text[end.end() :]


def _vcd_pieces(path: Path, file: BinaryIO, piece: Path) -> Iterator[None]:
    """Write each piece of a VCD file to `piece` in turn. Every cut is before a time step."""
    declarations, waiting = _vcd_declarations(path, file)
    # The library parses the declarations again for each piece, so that must be the lesser work.
    size = max(PIECE_BYTES, 8 * len(declarations))
    while True:
        more = file.read(size)
        waiting += more
        cut = waiting.rfind(b"\n#") + 1 if more else len(waiting)
        if not more:
            _check_last_line(path, waiting)
        if cut or not more:
            piece.write_bytes(declarations + waiting[:cut])
            waiting = waiting[cut:]
            yield
        elif len(waiting) > MAX_BYTES_AT_ONCE:
            raise damaged_error(path, "one time step takes over 1 GiB")
        if not more:
            return


def _check_last_line(path: Path, ending: bytes) -> None:
    """Refuse a VCD file that stops within a line. The format has no other sign of being cut."""
    last_line = ending.rpartition(b"\n")[2].strip()
    if last_line and not last_line.endswith(b"$end"):
        raise WaveformError(
            f"{path} is truncated: it ends in the middle of a line. Record it again, and let the "
            "simulator finish and close the file. To use what is there, delete that line"
        )


def _fst_blocks(path: Path, file: BinaryIO) -> Iterator[tuple[int, int, int]]:
    """Yield the kind, the position and the size in bytes of each block of an FST file."""
    position, end = 0, file.seek(0, os.SEEK_END)
    while position < end:
        file.seek(position)
        kind, length = _BLOCK_START.unpack(file.read(_BLOCK_START.size).ljust(9, b"\xff"))
        if position + 1 + length > end or (kind == _UNFINISHED and length == 0):
            raise _truncated_error(path, "in the middle of a block")
        if length < 8:
            raise damaged_error(path, f"the block at byte {position:,} has no length")
        yield kind, position, 1 + length
        position += 1 + length


def _marked_names(path: Path, block: bytes) -> bytes:
    """Rewrite the block that holds an FST file's names, with `MARK` after each final index."""
    import pyarrow as pa

    size, data = int.from_bytes(block[9:17]), block[17:]
    if size > MAX_BYTES_AT_ONCE:
        raise damaged_error(path, "its names take over 1 GiB")
    if block[0] == _NAMES_GZIP:
        names = zlib.decompressobj(wbits=31).decompress(data, size + 1)
    else:
        sizes = [size]
        if block[0] == _NAMES_LZ4_TWICE:  # The size in between comes first, 7 bits to a byte.
            digits = next((index + 1 for index, byte in enumerate(data[:4]) if byte < 128), 0)
            sizes.insert(0, sum((byte & 127) << 7 * at for at, byte in enumerate(data[:digits])))
            data = data[digits:]
        try:
            for size in sizes:
                data = pa.decompress(data, size, "lz4_raw", asbytes=True)
        except OSError:
            raise damaged_error(path, "its names cannot be decompressed") from None
        names = data
    names = re.sub(rb"(%s)\0" % _INDEX, rb"\1" + MARK.encode() + b"\0", names)
    data = len(names).to_bytes(8) + gzip.compress(names, compresslevel=1)
    return _BLOCK_START.pack(_NAMES_GZIP, 8 + len(data)) + data


def _fst_pieces(path: Path, file: BinaryIO, piece: Path) -> Iterator[None]:
    """Write each piece of an FST file to `piece` in turn. Each has one block of changes."""

    def read(position: int, size: int) -> bytes:
        file.seek(position)
        return file.read(size)

    blocks = list(_fst_blocks(path, file))
    places = {kind: place for kind, *place in blocks}
    names = places.keys() & {_NAMES_GZIP, _NAMES_LZ4, _NAMES_LZ4_TWICE}
    if not names or _GEOMETRY not in places:  # The writer adds these two last.
        raise _truncated_error(path, "before the names of its signals")
    ending = read(*places[_GEOMETRY]) + _marked_names(path, read(*places[names.pop()]))
    for kind, position, size in blocks:
        if kind in _CHANGES:
            with piece.open("wb") as output:
                output.write(read(*blocks[0][1:]))
                output.write(read(position, size))
                output.write(ending)
            yield


def _unwrapped(path: Path, file: BinaryIO, copy: BinaryIO) -> BinaryIO:
    """Decompress an FST file that was compressed as a whole into `copy`, and return that."""
    next(_fst_blocks(path, file))  # This checks that the one block is whole.
    file.seek(_BLOCK_START.size + 8)
    shutil.copyfileobj(gzip.GzipFile(fileobj=file), copy)
    return copy


def pieces(path: Path, folder: Path) -> Iterator[tuple[Path, int]]:
    """Yield the pieces of a waveform in order, each with how many bytes of `path` are done by then.

    Args:
        path: A VCD file, which may be compressed with gzip, or an FST file.
        folder: A scratch folder. Each piece replaces the one before it there.

    Raises:
        WaveformError: The file is not a waveform, or is truncated or damaged.
    """
    if not path.is_file():
        raise WaveformError(f"{path} is not a regular file; save the waveform to one first")
    piece, total = folder / "piece", path.stat().st_size
    with contextlib.ExitStack() as stack:
        file: BinaryIO = stack.enter_context(path.open("rb"))
        start = file.read(len(_FST_START))
        file.seek(0)
        try:
            if start.startswith(_WRAPPED_FST_START):
                file = _unwrapped(path, file, stack.enter_context((folder / "whole").open("w+b")))
                written = _fst_pieces(path, file, piece)
            elif start and _FST_START.startswith(start):
                written = _fst_pieces(path, file, piece)
            elif start.startswith(_GZIP_START):
                written = _vcd_pieces(path, cast(BinaryIO, gzip.GzipFile(fileobj=file)), piece)
            else:
                if _VCD_START.match(file.read(4096)):  # Say so now, and not after a gigabyte.
                    file.seek(0)
                    _vcd_declarations(path, file)
                    file.seek(max(0, total - 4096))
                    _check_last_line(path, file.read())
                file.seek(0)
                written = _vcd_pieces(path, file, piece)
            for _ in written:
                yield piece, total * file.tell() // os.fstat(file.fileno()).st_size
        except EOFError:
            raise _truncated_error(path, "in the middle of its compressed data") from None
        except (zlib.error, gzip.BadGzipFile):
            raise damaged_error(path, "it cannot be decompressed") from None
