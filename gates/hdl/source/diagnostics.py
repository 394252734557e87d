"""Turning slang's errors into one message, with the user's own paths and advice on what to do.

slang is the SystemVerilog compiler that reads a user's design. It sees only copies of the files,
under *staged* names such as `src0_.sv`. Both `macros.py` and `mapping/elaborate.py` report its
errors through `design_error`.
"""

import re
from collections.abc import Sequence

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.source.staging import Staged

_RESET_ADVICE = "name each asynchronous signal in the block itself, as in `if (reset) ... else ...`"
# The advice to add to an error, by a phrase in slang's message. The first match is used.
_ADVICE = {
    "unknown module": "give the file that defines it, or its library with --liberty or as a "
    "cell-model file",
    "No such file": "add its folder with -I",
    "unknown macro": "define it with -D, or list the file that defines it first",
    "unknown class or package": "give the file that defines it",
    "interface port": "a top module needs plain ports, so take one that holds the interface",
    "hierarchical reference": "bring the signal out through a port",
    "`force`": "drive the signal through a multiplexer instead",
    "`release`": "drive the signal through a multiplexer instead",
    "`disable`": "leave a loop with `break` or `continue`, and a task with `return`",
    "unsupported language feature": "a task's `inout` argument is one such",
    "an expression here": "it may use a real number, or another type that has no bits",
    "if-else pattern": _RESET_ADVICE,
    "matched to any signal": _RESET_ADVICE,
    "reading net state": "an initial value must be constant, so for logic use `wire` or `assign`",
    "supported after previous": "use `<=` for every assignment to it",
    "non-blocking assignments unsupported": "use `=` in an initial block",
    "unroll limit": "the loop never ends, or the design is far too large",
    "multiple asynchronous": "test each set and reset signal by itself, in one if-else chain",
}
_SHOWN_ERRORS = 5
# slang ends some messages by suggesting one of its own options, which our users cannot give.
_OPTION_HINT = re.compile(r" [(\[](?:[^(\[]*--\w|-W).*")


def _with_statement_named(staged: Staged, cause: str) -> str:
    """Say which statement is meant, where slang says only that a feature is not supported."""
    match = re.fullmatch(r"(\S+?):(\d+)(?::\d+)?: unsupported language feature", cause)
    if not match or match[1] not in staged.texts:
        return cause
    line = "".join(staged.texts[match[1]].split("\n")[int(match[2]) - 1 : int(match[2])])
    keyword = re.search(r"\b(?:force|release|disable|deassign|fork)\b", line)
    return f"{match[1]}:{match[2]}: `{keyword[0]}` cannot be mapped to gates" if keyword else cause


def design_error(staged: Staged, causes: Sequence[str]) -> NetlistError:
    """Return the error to raise for a design that slang has refused.

    Args:
        staged: The sources, whose staged names are replaced by the user's paths.
        causes: slang's messages, each of which starts with its file and line.
    """
    lines = []
    for cause in (_with_statement_named(staged, cause) for cause in causes[:_SHOWN_ERRORS]):
        advice = [f"; {advice}" for phrase, advice in _ADVICE.items() if phrase in cause]
        lines.append(_OPTION_HINT.sub("", cause) + "".join(advice[:1]))
    if len(causes) > len(lines):
        lines.append(f"and {len(causes) - len(lines)} more errors")
    return NetlistError(staged.in_users_terms("\n".join(lines)))
