"""Turning bytes into text, for every file and every program's output that a user supplies.

Text is UTF-8, or UTF-16 if it begins with that encoding's byte-order mark. Anything else is an
error that names the line. No other encoding is guessed and no byte is replaced, since either could
silently change a name in the file.
"""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from stuckat.core.errors import StuckatError

MAX_LINE_CHARS = 1 << 20
_CHUNK_BYTES = 1 << 16
_ZIP_SIGNATURE = b"PK\x03\x04"


def _decoded(chunks: Iterable[bytes], errors: str) -> Iterator[str]:
    pieces, _ = webencodings.iter_decode(chunks, webencodings.UTF8, errors=errors)
    yield from pieces


def _describe_bad_byte(problem: UnicodeDecodeError, lines_before: int) -> str:
    """Say which line could not be decoded, and what to do about it."""
    valid_prefix = problem.object[: problem.start].decode(problem.encoding, "ignore")
    line = lines_before + io.StringIO(valid_prefix, newline=None).read().count("\n") + 1
    byte = problem.object[problem.start]
    return (
        f"line {line}: the byte 0x{byte:02x} is not valid {problem.encoding.upper()} "
        f"({problem.reason}); save the text as UTF-8"
    )


def _text_pieces(
    chunks: Iterable[bytes], source: object, error: type[StuckatError]
) -> Iterator[str]:
    """Decode strictly, and turn every kind of line end into `\\n`."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    lines_before = 0
    try:
        for raw in _decoded(chunks, "strict"):
            piece = newlines.decode(raw)
            # UTF-32, and UTF-16 without its mark, can decode without an error, but full of NULs.
            if (nul := piece.find("\0")) >= 0:
                line = lines_before + piece.count("\n", 0, nul) + 1
                raise error(
                    f"{source}, line {line}: a NUL character is not text; save the text as UTF-8"
                )
            lines_before += piece.count("\n")
            yield piece
    except UnicodeDecodeError as problem:
        raise error(f"{source}, {_describe_bad_byte(problem, lines_before)}") from None
    yield newlines.decode("", final=True)


def _byte_chunks(path: Path, error: type[StuckatError]) -> Iterator[bytes]:
    with path.open("rb") as file:
        if file.peek(len(_ZIP_SIGNATURE)).startswith(_ZIP_SIGNATURE):
            raise error(f"{path} is a workbook or an archive; save it as text, such as CSV")
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def decode_text(data: bytes, source: str, error: type[StuckatError] = StuckatError) -> str:
    """Decode bytes, such as a program's output, by the rules of `read_text`.

    Args:
        data: The bytes.
        source: What a message should call them, such as "the simulator's output".
        error: What to raise if they are not text.
    """
    return "".join(_text_pieces([data], source, error))


def read_text(
    path: Path, error: type[StuckatError] = StuckatError, *, keep_bytes: bool = False
) -> str:
    """Read a whole text file. Its lines end in `\\n`, whatever ended them in the file.

    Args:
        path: The file.
        error: What to raise if the file is not text.
        keep_bytes: Change nothing that the file holds. Line ends stay as they are, and bytes that
            are not UTF-8 become surrogates, which `errors="surrogateescape"` encodes back.
    """
    if not keep_bytes:
        return "".join(_text_pieces(_byte_chunks(path, error), path, error))
    try:
        return "".join(_decoded([b"".join(_byte_chunks(path, error))], "surrogateescape"))
    except UnicodeDecodeError as problem:  # Damaged UTF-16 cannot be passed through.
        raise error(f"{path}, {_describe_bad_byte(problem, 0)}") from None


def text_lines(path: Path, error: type[StuckatError] = StuckatError) -> Iterator[str]:
    r"""Yield the lines of `read_text`, each with its `\n`, without holding the file in memory.

    Args:
        path: The file.
        error: What to raise if the file is not text, or has a line of over `MAX_LINE_CHARS`.
    """
    unfinished = ""
    for piece in _text_pieces(_byte_chunks(path, error), path, error):
        *finished, unfinished = (unfinished + piece).split("\n")
        # A piece is much shorter than the limit, so only its first line can be too long.
        if len(finished[0] if finished else unfinished) > MAX_LINE_CHARS:
            raise error(f"{path} has a line of over {MAX_LINE_CHARS:,} characters")
        for line in finished:
            yield line + "\n"
    if unfinished:
        yield unfinished
