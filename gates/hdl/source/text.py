"""Changes to Verilog text that keep its meaning and its line numbers."""

import functools
import re
from collections.abc import Iterator, Sequence

from stuckat.gates.hdl.source.files import IDENTIFIER, STRING

NAME = rf"\\\S+|{IDENTIFIER}"
_QUOTED = rf"{STRING}|\\\S+"  # neither holds comments or keywords
_COMMENT = re.compile(rf"{_QUOTED}|(//.*|/\*[\s\S]*?\*/|`line\b.*)|`define\b")
_REST_OF_MACRO = re.compile(r"(?:/\*[\s\S]*?\*/|//(?:.*\\\n|.*)|\\\n|.)*")
_TRANSLATE = re.compile(
    r"(?:pragma|synopsys|synthesis|xilinx)\s+(?:translate|synthesis)_(on|off)\b"
)
_FULL_CASE = re.compile(r"(?:pragma|synopsys|synthesis|cadence)\s[\w\s,]*\bfull_case\b")
_TOKEN = re.compile(rf"{_QUOTED}|[`$]?\w[\w$]*|\S")
_HEADER_PIECES = 8  # code and blanks: a few comments may lie between `case` and its pragma
_ENCODED = "stuckat_escaped_"
_LOOK_BACK = 1000  # characters, for the condition of a `generate`
_SIMULATOR_TASKS = r"f?(?:display|write|strobe|monitor)[bho]?|dump\w+|timeformat|finish|stop|fflush"
# Balanced, to a depth that no sane call exceeds.
PARENTHESES = functools.reduce(
    lambda inner, _: rf'\((?:{STRING}|[^()"]|{inner})*+\)', range(8), r"\(\)"
)
_CLOSERS = {"(": ")", "begin": "end", **dict.fromkeys(("case", "casez", "casex"), "endcase")}


def _blank(text: str) -> str:
    """Keep only the line ends, with the backslashes that continue a macro."""
    lines = text.split("\n")
    return "\n".join(" \\" if line.endswith("\\") else " " for line in lines)


def _mark_full_case(kept: list[str]) -> None:
    """Put an attribute on the `case (...)` that the text so far ends with, if it does."""
    tail = "".join(kept[-_HEADER_PIECES:])
    header = rf"\b(?:(?:unique0?|priority)\s+)?case[zx]?\s*{PARENTHESES}[\s\\]*\Z"
    kept[-_HEADER_PIECES:] = [re.sub(header, r"(* full_case *) \g<0>", tail)]


def without_comments(text: str) -> str:
    """Drop comments, and what lies between `translate_off` and `translate_on`.

    A `full_case` comment becomes the attribute of that name.
    """
    kept, start, macro_end, translating = [], 0, 0, True
    for match in _COMMENT.finditer(text):
        if match[0] == "`define" and (macro := _REST_OF_MACRO.match(text, match.end())):
            macro_end = macro.end()
        if match[1] is None:
            continue
        pragma = _TRANSLATE.match(match[1][2:].strip())
        if translating:
            in_macro = match.start() < macro_end
            blank = (" \\\n" if in_macro else " \n") * match[1].count("\n")
            blank += " \\" if in_macro and match[1].endswith("\\") else " "
            kept += [text[start : match.start()], blank]
            if _FULL_CASE.match(match[1][2:].strip()):
                _mark_full_case(kept)
            start, translating = match.end(), not (pragma and pragma[1] == "off")
        elif pragma and pragma[1] == "on":
            kept.append("\n" * text.count("\n", start, match.end()) + " ")
            start, translating = match.end(), True
    if not translating:
        raise ValueError(f"{text.count(chr(10), 0, start) + 1}: translate_off is never ended")
    return "".join(kept) + text[start:]


def replace_code(pattern: str, new: str, text: str) -> str:
    """Replace a pattern, but not inside strings and escaped names."""

    def replacement(match: re.Match[str]) -> str:
        return match[0] if match[1] is None else new + _blank(match[1])

    if not re.search(pattern, text):
        return text
    return re.sub(rf"{_QUOTED}|({pattern})", replacement, text)


def without_simulator_calls(text: str) -> str:
    """Drop printing and dumping, and answer questions about the command line with "absent"."""
    plusargs = rf"\$(?:value|test)\$plusargs\s*{PARENTHESES}"
    text = replace_code(rf"void\s*'\s*\(\s*{plusargs}\s*\)", "", text)
    text = replace_code(plusargs, "0", text)
    call = rf"\$(?:{_SIMULATOR_TASKS})\b(?:\s*{PARENTHESES})?(?=\s*;)"
    text = replace_code(rf"\bfinal(?=\s*{call})", "initial", text)  # `final;` is not legal
    return replace_code(call, "", text)


def with_priority_cases(text: str) -> str:
    """slang heeds `full_case` only in `always_comb`, but its synonym `priority` anywhere."""
    attribute = r"\(\*[\w\s,=]+\*\)\s*"
    marked = rf"\(\*[\w\s,=]*\bfull_case\b(?!\s*=\s*0)[\w\s,=]*\*\)\s*(?:{attribute})*"
    return replace_code(rf"{marked}(?=case[zx]?\b)", "priority ", text)


def with_counted_loops(text: str) -> str:
    """Make `repeat`, which slang cannot unroll, a `for` loop."""

    def loop(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        left = "stuckat_repeats"
        return f"for (integer {left} = $unsigned{match[1]}; {left} > 0; {left} = {left} - 1)"

    pattern = rf"{_QUOTED}|(?<![\w$`])repeat(\s*{PARENTHESES})(?!\s*@)"
    return re.sub(pattern, loop, text) if "repeat" in text else text


def without_attributes(text: str) -> str:
    """A netlist that Yosys wrote has `src` and `hdlname` attributes, which would replace ours."""
    kept = r"\s*(?:\)|blackbox|full_case|init\b)"
    return replace_code(rf"\(\*(?!{kept})(?:{STRING}|[^\"])*?\*\)", "", text)


def without_reports(text: str) -> str:
    return replace_code(rf"\$(?:fatal|error|warning|info)\b(?:\s*{PARENTHESES})?", "", text)


def without_timing_checks(text: str) -> str:
    """Drop `specify` blocks, but connect the delayed copies of pins that their checks drive."""

    def connections(block: re.Match[str]) -> str:
        if not block[1]:
            return block[0]
        delayed: dict[str, str] = {}
        for call in re.findall(rf"\$(?:setuphold|recrem)\s*({PARENTHESES})", block[1]):
            arguments = re.sub(PARENTHESES, "", call[1:-1]).split(",")
            for event, copy in zip(arguments[:2], arguments[7:], strict=False):
                pin = re.sub(r"\b(?:pos|neg)edge\b|&&&[\s\S]*", "", event)
                delayed["".join(copy.split())] = "".join(pin.split())
        assigns = (f"assign {copy} = {pin} ;" for copy, pin in delayed.items() if copy)
        return " ".join(assigns) + _blank(block[1])

    pattern = rf"{_QUOTED}|(\bspecify\b[\s\S]*?\bendspecify\b)"
    return re.sub(pattern, connections, text) if "endspecify" in text else text


def without_supplies(text: str) -> str:
    """Make `supply0` and `supply1` nets, on which slang's front end crashes, constant wires."""

    def wires(match: re.Match[str]) -> str:
        if not match[1]:
            return match[0]
        return "wire" + re.sub(NAME, rf"\g<0> = '{match[1]}", match[2])

    declaration = rf"\bsupply([01])(\s+(?:{NAME})(?:\s*,\s*(?:{NAME}))*\s*;)"
    return re.sub(rf"{_QUOTED}|{declaration}", wires, text) if "supply" in text else text


def encode_names(text: str) -> str:
    """Spell escaped names plainly: slang cannot keep the hierarchy under one."""

    def encode(match: re.Match[str]) -> str:
        name = match[0][1:]
        if match[0][0] == '"' or "`" in name or re.fullmatch(IDENTIFIER, name):
            return match[0]
        return f"{_ENCODED}{name.encode(errors='surrogateescape').hex()}_"

    return re.sub(_QUOTED, encode, text)


def octal(text: str) -> str:
    """Spell characters as the escapes that stand for them in a string."""
    return "".join(f"\\{byte:03o}" for byte in text.encode(errors="surrogateescape"))


def as_ascii(text: str) -> str:
    """Respell the names and strings that are not ASCII, since slang counts positions in bytes."""

    def respell(match: re.Match[str]) -> str:
        if match[0].isascii():
            return match[0]
        if match[0].startswith("\\"):
            return encode_names(match[0].replace("`", "'"))
        return "".join(char if char.isascii() else octal(char) for char in match[0])

    # Anywhere else such a character is an error, and so is the control character that we put there.
    return text if text.isascii() else re.sub(r"[^\0-\x7f]", "\a", re.sub(_QUOTED, respell, text))


def decode_names(text: str, *, quoted: bool = False) -> str:
    """Undo `encode_names`; for the inside of a string, with backslashes doubled."""

    def decode(match: re.Match[str]) -> str:
        name = bytes.fromhex(match[1]).decode(errors="replace")
        return name.replace("\\", "\\\\") if quoted else name

    return re.sub(rf"{_ENCODED}((?:[0-9a-f]{{2}})+)_", decode, text) if _ENCODED in text else text


def _after_group(words: Sequence[str], at: int) -> int:
    closer, depth = _CLOSERS[words[at]], 1
    while depth:
        at += 1
        depth += (_CLOSERS.get(words[at]) == closer) - (words[at] == closer)
    return at + 1


def _after_label(words: Sequence[str], at: int) -> int:
    return at + 2 if words[at] == ":" else at


def _after_statement(words: Sequence[str], at: int) -> int:
    while words[at] != ";":
        if words[at] == "if":
            at = _after_statement(words, _after_group(words, at + 1))
            return _after_statement(words, at + 1) if words[at] == "else" else at
        if words[at] == "(":
            at = _after_group(words, at)
        elif words[at] in _CLOSERS:
            return _after_label(words, _after_group(words, at))
        else:
            at += 1
    return at + 1


def _merge_loads(words: Sequence[str], wire: str, *, alone: bool) -> Iterator[tuple[int, int, str]]:
    """Yield (first word, last word + 1, new text) for the `always` that `words` start with.

    One that is `alone` in a branch of a `generate` needs a block, to hold the wire too.
    """
    body = _after_group(words, 2)
    events = re.split(r" (?:or|,) ", " ".join(words[3 : body - 1]))
    at = _after_label(words, body + 1) if words[body] == "begin" else body
    first, conditions = at, []
    for _ in events[1:]:
        last, statement = at, _after_group(words, at + 1)
        conditions.append(" ".join(words[at + 1 : statement]))
        at = _after_statement(words, statement) + 1
        if (words[last], words[at - 1]) != ("if", "else"):
            raise ValueError("not a chain of if and else")
    clocks = list(events)
    for condition in conditions:
        # Each must test one event's signal, at the level that its edge leads to.
        test = re.fullmatch(r"\( ([!~] )?(.+?)(?: = = (?:1 ' [bdh])?([01]))? \)", condition)
        low = test and bool(test[1]) != (test[3] == "0")
        clocks.remove(f"{'neg' if low else 'pos'}edge {test and test[2]}")
    either = " || ".join(conditions).replace("= =", "==").replace(" ' ", "'")
    header = f"wire {wire} = {either}; {words[0]} @({clocks[0]} or posedge {wire})"
    yield 0, body, f"begin {header}" if alone else header
    yield first, first + 1, f"if ({wire}) begin if"
    yield last, statement, ""
    yield at - 1, at, "end else"
    if alone:
        end = _after_statement(words, body)
        yield end - 1, end, f"{words[end - 1]} end"


def with_single_loads(text: str, prefix: str) -> str:
    """Give a register with an asynchronous set and reset one load signal, all that slang takes.

    The new wires' names start with `prefix`. A block in an unusual form is left to be refused.
    """
    edits: list[tuple[int, int, str]] = []
    edge = r"(?:posedge|negedge)[^();@]+?"
    for block in re.finditer(rf"\balways(?:_ff)?\s*@\s*\(\s*(?:{edge}){{3,}}\)", text):
        end = text.find("endmodule", block.start())
        tokens = list(_TOKEN.finditer(text, block.start(), end + 1 if end > 0 else len(text)))
        before = text[max(block.start() - _LOOK_BACK, 0) : block.start()]
        alone = bool(re.search(rf"(?:\b(?:if|for)\s*{PARENTHESES}|(?<!`)\belse|:)\s*\Z", before))
        words = [token[0] for token in tokens]
        try:
            changes = list(_merge_loads(words, f"{prefix}{len(edits)}", alone=alone))
        except (ValueError, IndexError, KeyError):
            continue
        edits += [(tokens[a].start(), tokens[b - 1].end(), new) for a, b, new in changes]
    for start, end, new in reversed(edits):
        text = text[:start] + new + "\n" * text.count("\n", start, end) + text[end:]
    return text
