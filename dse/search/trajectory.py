"""Write and read the log of a search, which is JSON Lines with one line for each evaluation.

Each evaluation is a *step*. Its line holds the design, its figures, why the search tried it (the
*move*), and the search's settings. `exploration.py` appends to the log through `open_log`, and
resumes from it. `stuckat dse report` reads it with `read_trajectory`. A user may have edited the
file, so every line is checked as it is read.
"""

import contextlib
import io
import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from stuckat.core.errors import OptionError, join_names
from stuckat.core.files.atomic import (
    check_replaceable,
    check_writable,
    digest,
    new_file,
    reporting_write_errors,
)
from stuckat.core.files.cache import cache_folder
from stuckat.core.files.outputs import require_force
from stuckat.core.files.text import read_text
from stuckat.dse.design.evaluation import OBJECTIVES, SDC, Evaluation, evaluation_from
from stuckat.dse.design.space import A100, PARAMETERS, design_key
from stuckat.dse.search.loop import Move, Step

VERSION = 1
ADVISER_SETTING = "language model"  # The setting that names the language model, if one is used.
_MAX_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class Trajectory:
    """A search as its log records it.

    Attributes:
        settings: All that decides the search's moves, from `Exploration.settings`.
        steps: The evaluations, in order. The first is the A100's.
        complete_text: The text that was read from the log, without a last line that was cut short.
    """

    settings: dict[str, Any]
    steps: list[Step]
    complete_text: str = ""


def _encode_line(settings: dict[str, Any], step: Step, better: bool) -> bytes:
    data = {
        "version": VERSION,
        "evaluation": step.number,
        **step.result.as_data(),
        "better": better,
        "kind": step.move.kind,
        "reason": step.move.reason,
        "parent": step.move.parent,
        "predicted": step.move.predicted,
        "llm": step.move.llm,
        "search": settings,
    }
    return json.dumps(data).encode() + b"\n"


def _is_plausible(result: Evaluation, number: int) -> bool:
    """Tell whether a search could have logged this result as its evaluation `number`."""
    if not all(result.design[name] in values for name, values in PARAMETERS.items()):
        return False
    if number == 1 and result.design != A100:
        return False
    for name, value in result.values.items():
        # A design may have no risk at all, but the A100 must have some: it is the divisor.
        may_be_zero = name == SDC and number > 1
        if not (0 < value < 1e300 or (value == 0 and may_be_zero)):
            return False
        if not math.isclose(sum(result.parts[name].values()), value, rel_tol=1e-6):
            return False
    return True


def _parse_step(data: dict[str, Any], number: int, seen_designs: set[Any]) -> Step:
    """Read one line's JSON as step `number`, and add its design to `seen_designs`.

    A line that cannot be that step raises `ValueError`, or an error such as `KeyError`.
    """
    result, parent, predicted = evaluation_from(data), data["parent"], data["predicted"]
    key = design_key(result.design)
    if not _is_plausible(result, number) or key in seen_designs:
        raise ValueError
    if data["evaluation"] != number or parent not in (None, *range(1, number)):
        raise ValueError
    seen_designs.add(key)
    if predicted:
        predicted = {name: float(predicted[name]) for name in OBJECTIVES if name in predicted}
    move = Move(
        design=result.design,
        kind=str(data["kind"]),
        reason=str(data["reason"]),
        parent=parent,
        predicted=predicted,
        llm=data["llm"] and str(data["llm"]),
    )
    return Step(number, move, result)


def _is_cut_short(line: str, number: int) -> bool:
    """Tell whether a line that is not JSON is the beginning of the line of evaluation `number`."""
    opening = f'{{"version": {VERSION}, "evaluation": {number},'
    return not line.endswith("\n") and opening.startswith(line[: len(opening)])


def _same_but_for_adviser(settings: dict[str, Any], others: dict[str, Any]) -> bool:
    return settings | {ADVISER_SETTING: None} == others | {ADVISER_SETTING: None}


def read_trajectory(path: Path) -> Trajectory:
    """Read the log at `path`. A last line that was cut short, as by a full disk, is left out.

    Raises:
        OptionError: The file is not the log of one search, is too large, or has a newer format.
    """
    if path.stat().st_size > _MAX_BYTES:
        raise OptionError(f"{path} is too large for a search's log: the limit is 256 MiB")
    text = read_text(path, OptionError)
    settings: dict[str, Any] = {}
    steps: list[Step] = []
    seen_designs: set[Any] = set()
    end = 0  # The length of the text that has been accepted.
    for line_number, line in enumerate(io.StringIO(text), 1):
        try:
            if line.strip():
                data = json.loads(line)
                if data["version"] > VERSION:
                    break
                steps.append(_parse_step(data, len(steps) + 1, seen_designs))
                earlier_settings, settings = settings, dict(data["search"])
                if earlier_settings and not _same_but_for_adviser(earlier_settings, settings):
                    raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and _is_cut_short(line, len(steps) + 1):
                return Trajectory(settings, steps, text[:end])
            raise OptionError(
                f"line {line_number} of {path} is not the next evaluation of a search by "
                "`stuckat dse explore`"
            ) from None
        end += len(line)
    else:
        return Trajectory(settings, steps, text[:end])
    raise OptionError(f"{path} has a later format than this release reads; upgrade stuckat")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep other searches from writing this log. The lock file is in the cache folder."""
    lock = cache_folder("locks") / digest(str(path.resolve()))[:32]
    try:
        with FileLock(lock, timeout=0):
            yield
    except Timeout:
        raise OptionError(f"another process is writing {path}") from None


def _differing_settings(trajectory: Trajectory, settings: dict[str, Any]) -> list[str]:
    """Name the settings in which a logged search differs from the one that is asked for."""
    logged, moves = dict(trajectory.settings), [step.move for step in trajectory.steps]
    if any(move.llm for move in moves):
        # A log from the first release does not name its language model. Such a search may resume
        # with any language model, but not without one.
        logged.setdefault(ADVISER_SETTING, settings.get(ADVISER_SETTING, "unnamed"))
    elif ADVISER_SETTING not in logged and not any(move.kind == "move" for move in moves):
        # The log has no move that a language model could have chosen, so one may still be added.
        logged[ADVISER_SETTING] = settings.get(ADVISER_SETTING)
    return [key for key in settings | logged if settings.get(key) != logged.get(key)]


def _resumable_log(path: Path, settings: dict[str, Any]) -> Trajectory:
    """Read the log at `path` if it is of a search with these settings.

    Any other file at `path` raises an error, unless `--force` was given. With `--force`, or if
    there is no file, the result is an empty trajectory.
    """
    check_replaceable(path)
    try:
        trajectory = read_trajectory(path) if path.exists() else Trajectory({}, [])
    except OptionError as error:
        require_force(str(error))
        return Trajectory({}, [])
    if trajectory.steps and (differences := _differing_settings(trajectory, settings)):
        require_force(f"{path} holds a search that differs in its {join_names(differences)}")
        return Trajectory({}, [])
    return trajectory


@contextlib.contextmanager
def open_log(
    path: Path, settings: dict[str, Any]
) -> Iterator[tuple[list[Step], Callable[[Step, bool], None]]]:
    """Lock a search's log, to start or to resume the search.

    Args:
        path: The log. It is not touched until the first step is appended.
        settings: The search's settings, from `Exploration.settings`.

    Yields:
        The steps that the log already has, and a function that appends one. That function takes the
        step, and whether its design is better than the A100.

    Raises:
        OptionError: `path` holds something else and `--force` was not given, or another process is
            writing it.
    """
    check_writable(path)
    with _locked(path):
        settings = json.loads(json.dumps(settings))  # Tuples become lists, as they are in the log.
        logged = _resumable_log(path, settings)
        size: int | None = None  # The file's size after this process last wrote to it.

        def append(step: Step, better: bool) -> None:
            nonlocal size
            line = _encode_line(settings, step, better)
            if size is None:
                # The first write makes a new copy of the log. That drops a line that was cut short,
                # and turns a file that an editor saved as UTF-16 back into UTF-8.
                earlier_lines = logged.complete_text.encode()
                if earlier_lines and not earlier_lines.endswith(b"\n"):
                    earlier_lines += b"\n"
                with new_file(path) as draft:
                    size = draft.write_bytes(earlier_lines + line)
                    # Check again, since a user's file may have appeared during the evaluation.
                    _resumable_log(path, settings)
                return
            if not path.is_file() or path.stat().st_size != size:
                raise OptionError(f"another program changed {path}, so the search has stopped")
            with reporting_write_errors(path), path.open("ab") as file:
                size += file.write(line)
                file.flush()
                os.fsync(file.fileno())

        yield list(logged.steps), append
