"""A search's log: JSON Lines, with one line for each evaluation. docs/exploring.md has the keys."""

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

from stuckat.core.errors import OptionError, listed
from stuckat.core.files.atomic import check_replaceable, check_writable, digest, new_file, writing
from stuckat.core.files.cache import cache_folder
from stuckat.core.files.outputs import require_force
from stuckat.core.files.text import read_text
from stuckat.dse.design.evaluation import OBJECTIVES, SDC, evaluation_from
from stuckat.dse.design.space import A100, VALUES, key_of
from stuckat.dse.search.loop import Move, Step

VERSION = 1
ADVISER = "language model"  # the setting that names it, in a search that has one
_MOST_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class Trajectory:
    settings: dict[str, Any]  # all that decides the search's moves
    steps: list[Step]
    whole_lines: str = ""  # the log's text, without a last line that was cut short


def _line(settings: dict[str, Any], step: Step, better: bool) -> bytes:
    move = {
        key: getattr(step.move, key) for key in ("kind", "reason", "parent", "predicted", "llm")
    }
    data = {"version": VERSION, "evaluation": step.number, **step.result.as_data()}
    return json.dumps(data | {"better": better, **move, "search": settings}).encode() + b"\n"


def _step(data: dict[str, Any], number: int, seen: set[Any]) -> Step:
    result, parent, predicted = evaluation_from(data), data["parent"], data["predicted"]
    sound = all(result.design[name] in values for name, values in VALUES.items())
    sound &= key_of(result.design) not in seen and (number > 1 or result.design == A100)
    for name, value in result.values.items():
        sound &= 0 < value < 1e300 or (value == 0 and name == SDC and number > 1)
        sound &= math.isclose(sum(result.parts[name].values()), value, rel_tol=1e-6)
    seen.add(key_of(result.design))
    if not sound or data["evaluation"] != number or parent not in (None, *range(1, number)):
        raise ValueError
    move = Move(
        design=result.design,
        kind=str(data["kind"]),
        reason=str(data["reason"]),
        parent=parent,
        predicted=predicted and {e: float(predicted[e]) for e in OBJECTIVES if e in predicted},
        llm=data["llm"] and str(data["llm"]),
    )
    return Step(number, move, result)


def read_trajectory(path: Path) -> Trajectory:
    """A last line that was cut short, as by a full disk, is left out."""
    if path.stat().st_size > _MOST_BYTES:
        raise OptionError(f"{path} is too large for a search's log: the limit is 256 MiB")
    settings: dict[str, Any] = {}
    steps: list[Step] = []
    text, end, seen = read_text(path, OptionError), 0, set[Any]()
    for at, line in enumerate(io.StringIO(text), 1):
        try:
            if line.strip():
                data = json.loads(line)
                if data["version"] > VERSION:
                    break
                steps.append(_step(data, len(steps) + 1, seen))
                earlier, settings = settings, dict(data["search"])
                if earlier and earlier | {ADVISER: None} != settings | {ADVISER: None}:
                    raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            opening = f'{{"version": {VERSION}, "evaluation": {len(steps) + 1},'
            cut = isinstance(error, json.JSONDecodeError) and not line.endswith("\n")
            if cut and opening.startswith(line[: len(opening)]):
                return Trajectory(settings, steps, text[:end])
            raise OptionError(
                f"line {at} of {path} is not the next evaluation of a `stuckat dse explore`"
            ) from None
        end += len(line)
    else:
        return Trajectory(settings, steps, text[:end])
    raise OptionError(f"{path} has a later format than this release reads; upgrade stuckat")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = cache_folder("locks") / digest(str(path.resolve()))[:32]
    try:
        with FileLock(lock, timeout=0):
            yield
    except Timeout:
        raise OptionError(f"another process is writing {path}") from None


def _differences(old: Trajectory, settings: dict[str, Any]) -> list[str]:
    """Name the settings in which a logged search differs from the one that is asked for."""
    logged, moves = dict(old.settings), [step.move for step in old.steps]
    if any(move.llm for move in moves):
        # The first release did not name its adviser, so any model may go on, but the rules may not.
        logged.setdefault(ADVISER, settings.get(ADVISER, "unnamed"))
    elif ADVISER not in logged and not any(move.kind == "move" for move in moves):
        logged[ADVISER] = settings.get(ADVISER)  # Nothing has been chosen yet.
    return [key for key in settings | logged if settings.get(key) != logged.get(key)]


def _own_log(path: Path, settings: dict[str, Any]) -> Trajectory:
    """Read this very search's log. Any other file needs `--force`, and the search starts again."""
    check_replaceable(path)
    try:
        old = read_trajectory(path) if path.exists() else Trajectory({}, [])
    except OptionError as error:
        require_force(str(error))
        return Trajectory({}, [])
    if old.steps and (other := _differences(old, settings)):
        require_force(f"{path} holds a search that differs in its {listed(other)}")
        return Trajectory({}, [])
    return old


@contextlib.contextmanager
def continued(
    path: Path, settings: dict[str, Any]
) -> Iterator[tuple[list[Step], Callable[[Step, bool], None]]]:
    """Give the steps of this very search that are in a log, and a function that adds one."""
    check_writable(path)
    with _locked(path):
        settings = json.loads(json.dumps(settings))
        old = _own_log(path, settings)
        size: int | None = None  # of the file, once this process has written to it

        def add(step: Step, better: bool) -> None:
            nonlocal size
            line = _line(settings, step, better)
            if size is None:
                # The first line goes into a new file. That drops a line that was cut short, and
                # undoes an editor's UTF-16, to which nothing could be appended.
                kept = old.whole_lines.encode()
                with new_file(path) as draft:
                    separator = b"\n" if kept and not kept.endswith(b"\n") else b""
                    size = draft.write_bytes(kept + separator + line)
                    _own_log(path, settings)
                return
            if not path.is_file() or path.stat().st_size != size:
                raise OptionError(f"another program changed {path}, so the search has stopped")
            with writing(path), path.open("ab") as file:
                size += file.write(line)
                file.flush()
                os.fsync(file.fileno())

        yield list(old.steps), add
