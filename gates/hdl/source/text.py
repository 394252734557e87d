"""Removing comments from Verilog text, and encoding its escaped names and strings in plain ASCII.

These changes keep the text's meaning and its line numbers. They come before parsing, when the text
may still hold macros and characters outside ASCII, so they scan for single tokens with regular
expressions. Every change that depends on the structure of the code is made in `rewrites.py`
instead, on the syntax tree from the SystemVerilog compiler slang.
"""

import bisect
import re
from collections.abc import Sequence

from stuckat.gates.hdl.source.files import IDENTIFIER, STRING
from stuckat.gates.hdl.source.slang import Lexeme, tokenise

NAME = rf"\\\S+|{IDENTIFIER}"  # an escaped name or a plain one
# Text inside a string or an escaped name is never a comment or a keyword, so scans skip both.
_STRING_OR_ESCAPED_NAME = rf"{STRING}|\\\S+"
_COMMENT = re.compile(
    rf"{_STRING_OR_ESCAPED_NAME}|(?P<comment>//.*|/\*[\s\S]*?(?:\*/|\Z)|`line\b.*)|`define\b"
)
_REST_OF_MACRO = re.compile(r"(?:/\*[\s\S]*?(?:\*/|\Z)|//(?:.*\\\n|.*)|\\\n|.)*")
_TRANSLATE_PRAGMA = re.compile(
    r"(?:pragma|synopsys|synthesis|xilinx)\s+(?:translate|synthesis)_(on|off)\b"
)
_FULL_CASE_PRAGMA = re.compile(r"(?:pragma|synopsys|synthesis|cadence)\s[\w\s,]*\bfull_case\b")
_ENCODED_PREFIX = "stuckat_escaped_"


def _blank_for(comment: str, *, in_macro: bool) -> str:
    """Return white space with as many lines as a comment. In a macro, the lines stay continued."""
    line_ends = comment.count("\n")
    if not in_macro:
        return " \n" * line_ends + " "
    return " \\\n" * line_ends + (" \\" if comment.endswith("\\") else " ")


def _case_start(tokens: Sequence[Lexeme], last: int) -> int | None:
    """Return the offset of the `case (...)` header that ends with token `last`, if one does."""
    if last < 0 or tokens[last].text != ")":
        return None
    index, depth = last - 1, 1
    while index >= 0 and depth:
        depth += {")": 1, "(": -1}.get(tokens[index].text, 0)
        index -= 1
    if index < 0 or tokens[index].text not in ("case", "casez", "casex"):
        return None
    if index > 0 and tokens[index - 1].text in ("unique", "unique0", "priority"):
        index -= 1
    return tokens[index].offset


def _with_full_case_attributes(text: str, pragma_offsets: Sequence[int]) -> str:
    """Put `(* full_case *)` before each `case (...)` that comes just before one of the offsets."""
    tokens = tokenise(text)
    offsets = [token.offset for token in tokens]
    starts = {_case_start(tokens, bisect.bisect_left(offsets, end) - 1) for end in pragma_offsets}
    for start in sorted((start for start in starts if start is not None), reverse=True):
        text = f"{text[:start]}(* full_case *) {text[start:]}"
    return text


def without_comments(text: str) -> str:
    """Remove the comments, and the code between `translate_off` and `translate_on` comments.

    A `full_case` comment changes what its `case` means, so it becomes the attribute of that name.

    Raises:
        ValueError: A comment or a `translate_off` is never ended. The message starts with a line.
    """
    pieces: list[str] = []
    full_case_offsets: list[int] = []  # where those comments were, in the new text
    length = 0  # of the new text so far
    copied_to = macro_end = 0  # offsets into the old text
    is_translating = True
    for match in _COMMENT.finditer(text):
        if match[0] == "`define" and (macro := _REST_OF_MACRO.match(text, match.end())):
            macro_end = macro.end()
        comment = match["comment"]
        if comment is None:
            continue
        if comment.startswith("/*") and not comment.endswith("*/", 2):
            line = text.count("\n", 0, match.start()) + 1
            raise ValueError(f"{line}: this comment is never ended")
        words = comment[2:].strip()
        pragma = _TRANSLATE_PRAGMA.match(words)
        switch = pragma[1] if pragma else None
        if is_translating:
            blank = _blank_for(comment, in_macro=match.start() < macro_end)
            piece = text[copied_to : match.start()] + blank
            if _FULL_CASE_PRAGMA.match(words):
                full_case_offsets.append(length + len(piece))
        elif switch == "on":
            piece = "\n" * text.count("\n", copied_to, match.end()) + " "
        else:
            continue
        pieces.append(piece)
        length += len(piece)
        copied_to, is_translating = match.end(), switch != "off"
    if not is_translating:
        line = text.count("\n", 0, copied_to) + 1
        raise ValueError(f"{line}: translate_off is never ended")
    code = "".join(pieces) + text[copied_to:]
    return _with_full_case_attributes(code, full_case_offsets) if full_case_offsets else code


def replace_words(text: str, words: Sequence[str], new: str) -> str:
    """Replace each of `words` in `text` by `new`, except inside strings and escaped names."""
    if not any(word in text for word in words):
        return text
    pattern = rf"{_STRING_OR_ESCAPED_NAME}|({'|'.join(map(re.escape, words))})\b"
    return re.sub(pattern, lambda match: f"{new} " if match[1] else match[0], text)


def encode_names(text: str) -> str:
    """Replace each escaped name in `text` by a plain name that holds its bytes in hex.

    slang's front end for Yosys cannot keep the hierarchy under an escaped name.
    """

    def encode(match: re.Match[str]) -> str:
        name = match[0][1:]
        is_string, has_macro = match[0].startswith('"'), "`" in name
        if is_string or has_macro or re.fullmatch(IDENTIFIER, name):
            return match[0]
        return f"{_ENCODED_PREFIX}{name.encode(errors='surrogateescape').hex()}_"

    return re.sub(_STRING_OR_ESCAPED_NAME, encode, text)


def decode_names(text: str, *, quoted: bool = False) -> str:
    """Undo `encode_names`.

    Args:
        text: Any text that may hold encoded names, such as a tool's output.
        quoted: The text is the inside of a string, so backslashes in the names are doubled.
    """

    def decode(match: re.Match[str]) -> str:
        name = bytes.fromhex(match[1]).decode(errors="replace")
        return name.replace("\\", "\\\\") if quoted else name

    if _ENCODED_PREFIX not in text:
        return text
    return re.sub(rf"{_ENCODED_PREFIX}((?:[0-9a-f]{{2}})+)_", decode, text)


def octal_escapes(text: str) -> str:
    """Write each byte of `text` as an octal escape, for use in a Verilog string."""
    return "".join(f"\\{byte:03o}" for byte in text.encode(errors="surrogateescape"))


def as_ascii(text: str) -> str:
    """Return `text` in ASCII, with other characters as hex in names and as escapes in strings.

    slang counts positions in bytes and Python in characters, and the two agree only in ASCII.
    """

    def respell(match: re.Match[str]) -> str:
        if match[0].isascii():
            return match[0]
        if match[0].startswith("\\"):
            return encode_names(match[0].replace("`", "'"))
        return "".join(char if char.isascii() else octal_escapes(char) for char in match[0])

    if text.isascii():
        return text
    # Outside names and strings, such a character is an error. We put a control character in its
    # place, so that slang still reports an error there.
    return re.sub(r"[^\0-\x7f]", "\a", re.sub(_STRING_OR_ESCAPED_NAME, respell, text))
