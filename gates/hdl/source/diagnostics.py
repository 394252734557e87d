"""Turning slang's errors into one message, with the user's own paths and what to do next."""

import re
from collections.abc import Sequence

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.source.staging import Staged

_ADVICE = {
    "unknown module": "give the file that defines it, or its library with --liberty or as a "
    "cell-model file",
    "No such file": "add its folder with -I",
    "unknown macro": "define it with -D, or list the file that defines it first",
    "unknown class or package": "give the file that defines it",
    "interface port": "a top module needs plain ports, so take one that holds the interface",
    "hierarchical reference": "bring the signal out through a port",
    "unsupported language feature": "`disable`, and a task's `inout` argument, are two such",
    "if-else pattern": "write the block as `if (reset) ... else ...`",
    "matched to any signal": "test the asynchronous reset by itself, and the rest under `else`",
    "unroll limit": "the loop never ends, or the design is far too large",
    "multiple asynchronous": "test each set and reset signal by itself, in one if-else chain",
}
_SHOWN_ERRORS = 5


def design_error(staged: Staged, causes: Sequence[str]) -> NetlistError:
    """Each cause is a message of slang's, after its place in the staged sources."""
    lines = []
    for cause in causes[:_SHOWN_ERRORS]:
        advice = [f"; {advice}" for sign, advice in _ADVICE.items() if sign in cause]
        lines.append(re.sub(r" [(\[](?:[^(\[]*--\w|-W).*", "", cause) + "".join(advice[:1]))
    if len(causes) > len(lines):
        lines.append(f"and {len(causes) - len(lines)} more errors")
    return NetlistError(staged.in_users_terms("\n".join(lines)))
