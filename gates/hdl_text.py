"""Changes to Verilog text that keep its meaning and its line numbers."""

import re
from collections.abc import Iterator, Sequence

from stuckat.gates.sources import IDENTIFIER, STRING

NAME = rf"\\\S+|{IDENTIFIER}"
_QUOTED = rf"{STRING}|\\\S+"  # neither holds comments or keywords
_COMMENT = re.compile(rf"{_QUOTED}|(//.*|/\*[\s\S]*?\*/|`line\b.*)")
_TRANSLATE = re.compile(
    r"(?:pragma|synopsys|synthesis|xilinx)\s+(?:translate|synthesis)_(on|off)\b"
)
_TOKEN = re.compile(rf"{_QUOTED}|[`$]?\w[\w$]*|\S")
_CLOSERS = {"(": ")", "begin": "end", **dict.fromkeys(("case", "casez", "casex"), "endcase")}


def _blank(text: str) -> str:
    """Keep only the line ends, with the backslashes that continue a macro."""
    lines = text.split("\n")
    return "\n".join(" \\" if line.endswith("\\") else " " for line in lines)


def without_comments(text: str) -> str:
    """Drop comments, and what lies between `translate_off` and `translate_on`."""
    kept, start, translating = [], 0, True
    for match in _COMMENT.finditer(text):
        if match[1] is None:
            continue
        pragma = _TRANSLATE.match(match[1][2:].strip())
        if translating:
            kept += [text[start : match.start()], _blank(match[1])]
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
        return match[0] if match[1] is None else new + "\n" * match[1].count("\n")

    if not re.search(pattern, text):
        return text
    return re.sub(rf"{_QUOTED}|({pattern})", replacement, text)


def without_plusargs(text: str) -> str:
    """Answer every question about the simulator's command line with "absent"."""
    call = rf"\$(?:value|test)\$plusargs\s*\((?:{STRING}|[^()\"]|\([^()]*\))*\)"
    return replace_code(call, "0", replace_code(rf"void\s*'\s*\(\s*{call}\s*\)", "", text))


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


def _merge_loads(words: Sequence[str], wire: str) -> Iterator[tuple[int, int, str]]:
    """Yield (first word, last word + 1, new text) for the `always` that `words` start with."""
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
    yield 0, body, f"wire {wire} = {either}; {words[0]} @({clocks[0]} or posedge {wire})"
    yield first, first + 1, f"if ({wire}) begin if"
    yield last, statement, ""
    yield at - 1, at, "end else"


def with_single_loads(text: str, prefix: str) -> str:
    """Give a register with an asynchronous set and reset one load signal, all that slang takes.

    The new wires' names start with `prefix`. A block in an unusual form is left to be refused.
    """
    edits = []
    edge = r"(?:posedge|negedge)[^();@]+?"
    for block in re.finditer(rf"\balways(?:_ff)?\s*@\s*\(\s*(?:{edge}){{3,}}\)", text):
        end = text.find("endmodule", block.start())
        tokens = list(_TOKEN.finditer(text, block.start(), end + 1 if end > 0 else len(text)))
        try:
            changes = list(_merge_loads([token[0] for token in tokens], f"{prefix}{len(edits)}"))
        except (ValueError, IndexError, KeyError):
            continue
        edits += [(tokens[a].start(), tokens[b - 1].end(), new) for a, b, new in changes]
    for start, end, new in reversed(edits):
        text = text[:start] + new + "\n" * text.count("\n", start, end) + text[end:]
    return text
