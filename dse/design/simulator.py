"""A user's simulator in place of our model: a command that reads JSON, and prints JSON."""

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

_ROUNDING = 0.01  # of a total, by which its parts may miss it


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e300 and math.isfinite(value)


def _parts_in(reply: Any) -> Parts:
    if not isinstance(reply, dict):
        raise ValueError("it is no object")
    parts = {}
    for name in PERFORMANCE:
        if not _is_amount(total := reply.get(name)) or not total:
            raise ValueError(f"{name} must be a positive number, and is {json.dumps(total)[:40]}")
        given = reply.get("parts") or {}
        own = given.get(name) if isinstance(given, dict) and name in PHASES else None
        if own is None:
            own = {WHOLE: total}
        if (
            not isinstance(own, dict)
            or not all(map(_is_amount, own.values()))
            or not any(own.values())
        ):
            raise ValueError(f"parts.{name} must map names to seconds")
        if (rest := total - sum(own.values())) < -_ROUNDING * total:
            raise ValueError(f"parts.{name} add up to more than {name}")
        if rest > _ROUNDING * total:
            own = own | {"other": own.get("other", 0) + rest}
        parts[name] = {key: each * total / sum(own.values()) for key, each in own.items()}
    return parts


def simulated(command: str, workload: Workload, design: Design) -> Parts:
    """The command is split as a shell would, but no shell runs it."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise OptionError(f"cannot split the simulator's command: {error}") from None
    if not words:
        raise OptionError("the simulator's command is empty")
    request = {name: design[name] for name in SIZES} | dataclasses.asdict(workload)
    try:
        done = subprocess.run(words, input=json.dumps(request).encode(), stdout=subprocess.PIPE)
    except OSError as error:
        raise ToolError(f"cannot run the simulator {words[0]}: {error.strerror}") from None
    if done.returncode:
        raise ToolError(f"the simulator exited with {done.returncode} on {json.dumps(request)}")
    text = decode_text(done.stdout, "the simulator's output", ToolError).strip()
    try:
        # A simulator may print its own log first.
        return _parts_in(json.loads(text[text.rfind("\n{") + 1 :]))
    except (ValueError, RecursionError) as error:
        raise ToolError(
            f"the simulator's output must end with a JSON object that has "
            f"{', '.join(PERFORMANCE)} ({error}); it ends with {text[-80:]!r}"
        ) from None
