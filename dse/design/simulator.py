"""Get a design's times and area from a user's simulator, for the option `--simulator`.

The simulator is a command that is run once for each design. It reads the design and the workload as
one JSON object on stdin, and ends its output with a JSON object of its results. `Evaluator` calls
the simulator in place of our GPU model. The results are the time to first token, the time per
output token and the area. A simulator may also break each time down into named *parts*.
"""

import dataclasses
import json
import math
import shlex
import subprocess
from typing import Any

from stuckat.core.errors import OptionError, ToolError
from stuckat.core.files.text import decode_text
from stuckat.dse.design.evaluation import PERFORMANCE, WHOLE, Parts
from stuckat.dse.design.space import SIZES, Design
from stuckat.dse.gpu.layer import PHASES
from stuckat.dse.gpu.workload import Workload

_TOLERANCE = 0.01  # A time's parts may miss its total by this share, to allow for rounding.


def _is_amount(value: Any) -> bool:
    """Tell whether a JSON value is a finite number that is not negative."""
    return type(value) in (int, float) and 0 <= value < 1e300 and math.isfinite(value)


def _parts_of(objective: str, reply: dict[str, Any]) -> dict[str, float]:
    """Read one objective from a simulator's reply, as parts that add up to its total.

    If the simulator's parts add up to less than the total, the rest becomes the part "other". Only
    the two times may have parts. A bad reply raises `ValueError`.
    """
    total = reply.get(objective)
    if total is None or not _is_amount(total) or total == 0:
        raise ValueError(f"{objective} must be a positive number, and is {json.dumps(total)[:40]}")
    breakdowns = reply.get("parts")
    parts = None
    if isinstance(breakdowns, dict) and objective in PHASES:
        parts = breakdowns.get(objective)
    if parts is None:
        parts = {WHOLE: total}
    if (
        not isinstance(parts, dict)
        or not all(map(_is_amount, parts.values()))
        or not any(parts.values())
    ):
        raise ValueError(f"parts.{objective} must map names to seconds")
    remainder = total - sum(parts.values())
    if remainder < -_TOLERANCE * total:
        raise ValueError(f"parts.{objective} add up to more than {objective}")
    if remainder > _TOLERANCE * total:
        parts = parts | {"other": parts.get("other", 0) + remainder}
    return {part: amount * total / sum(parts.values()) for part, amount in parts.items()}


def _parse_output(text: str) -> Parts:
    # The simulator may print a log first, so its reply starts at the last line that opens with "{".
    reply = json.loads(text[text.rfind("\n{") + 1 :])
    if not isinstance(reply, dict):
        raise ValueError("it is not an object")
    return {objective: _parts_of(objective, reply) for objective in PERFORMANCE}


def run_simulator(command: str, workload: Workload, design: Design) -> Parts:
    """Run a simulator on one design, and give the parts of its two times and its area.

    Args:
        command: The command line. It is split as a shell would split it, but no shell runs it.
        workload: The transformer layer to time.
        design: The design. Only its sizes are sent, and not its protection.

    Raises:
        OptionError: The command is empty, or its quotes do not match.
        ToolError: The simulator cannot start, fails, or does not print a valid reply.
    """
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise OptionError(f"cannot split the simulator's command: {error}") from None
    if not words:
        raise OptionError("the simulator's command is empty")
    request = json.dumps({name: design[name] for name in SIZES} | dataclasses.asdict(workload))
    try:
        process = subprocess.run(words, input=request.encode(), stdout=subprocess.PIPE)
    except OSError as error:
        raise ToolError(f"cannot run the simulator {words[0]}: {error.strerror}") from None
    if process.returncode:
        raise ToolError(f"the simulator exited with {process.returncode} on the input {request}")
    text = decode_text(process.stdout, "the simulator's output", ToolError).strip()
    try:
        return _parse_output(text)
    except (ValueError, RecursionError) as error:
        raise ToolError(
            f"the simulator's output must end with a JSON object that has "
            f"{', '.join(PERFORMANCE)} ({error}); it ends with {text[-80:]!r}"
        ) from None
