"""Find the files that hold a run's log, for a folder that is given as the log or to `--clean`.

A `Trainer`'s output folder is one run, and so is a folder of TensorBoard's event files.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import OptionError, TableError, ToolError, join_names
from stuckat.detect.logs.events import Start, goes_past, is_event_file, start_of

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_TEXT_SUFFIXES = (".log", ".out", ".txt")
_STATE = "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# The `Trainer` and torchtitan begin a new folder, named after the time, whenever a job starts.
_ATTEMPT_FOLDER = re.compile(r"[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d.*|\d{8}-\d{4}")
_STATE_END_BYTES = 1 << 16  # A state has its own step before its history, and its settings after.


class RunLog(NamedTuple):
    """The log of one run.

    Attributes:
        path: Its file or folder.
        files: The files to read, from the oldest. Only event files come more than one at a time.
    """

    path: Path
    files: Sequence[Path]

    def holds(self, file: Path) -> bool:
        """Tell whether a file is this log, or lies in its folder."""
        return file.resolve().is_relative_to(self.path.resolve())


def _number_in(state: Path, key: str) -> int | None:
    """Return a whole number from outside the history in a `trainer_state.json`, if it is there."""
    with state.open("rb") as file:
        head = file.read(_STATE_END_BYTES)
        file.seek(max(state.stat().st_size - _STATE_END_BYTES, 0))
        found = re.search(rf'"{key}": *(\d+)'.encode(), head + file.read())
    return int(found[1]) if found else None


def _newest_state(folder: Path) -> Path | None:
    """Return the `trainer_state.json` with the highest step in a `Trainer`'s output folder."""
    states = {
        int(match[1]): state
        for state in folder.glob(f"checkpoint-*/{_STATE}")
        if (match := _CHECKPOINT.fullmatch(state.parent.name))
    }
    if (folder / _STATE).is_file():
        # The folder's own state may be from before a resume.
        step = _number_in(folder / _STATE, "global_step")
        states[max(states, default=0) if step is None else step] = folder / _STATE
    return states[max(states)] if states else None


def _event_files(folder: Path) -> dict[Path, Start]:
    """Return a folder's own event files that hold scalars, from the oldest."""
    files = sorted(file for file in folder.iterdir() if is_event_file(file) and file.is_file())
    starts = {file: start for file in files if (start := start_of(file))}
    return dict(sorted(starts.items(), key=lambda item: item[1].time))


def _joined_attempts(attempts: dict[Path, dict[Path, Start]]) -> Iterator[RunLog]:
    """Yield the runs in sibling folders of event files, each of which is from one start of a job.

    They are one resumed run if all but the oldest begin in mid-run. If several start from scratch,
    nothing says which of them a later folder continues, so each stands alone.
    """
    starts = {folder: next(iter(files.values())) for folder, files in attempts.items()}
    oldest, *later = sorted(starts, key=lambda folder: starts[folder].time)
    if later and all(
        starts[folder].step > starts[oldest].step and not starts[folder].from_scratch
        for folder in later
    ):
        files = [file for folder in (oldest, *later) for file in attempts[folder]]
        yield RunLog(oldest.parent, files)
    else:
        yield from (RunLog(folder, list(files)) for folder, files in attempts.items())


def _runs_in(folder: Path) -> Iterator[RunLog]:
    """Yield the runs that a `Trainer` or a TensorBoard writer left in a folder or below it."""
    if state := _newest_state(folder):
        yield RunLog(folder, [state])
    elif files := _event_files(folder):
        yield RunLog(folder, list(files))
    else:
        attempts: dict[Path, dict[Path, Start]] = {}
        for child in sorted(filter(Path.is_dir, folder.iterdir())):
            if child.is_symlink() and folder.resolve().is_relative_to(child.resolve()):
                continue
            is_attempt = _ATTEMPT_FOLDER.fullmatch(child.name) and not _newest_state(child)
            if is_attempt and (files := _event_files(child)):
                attempts[child] = files
            else:
                yield from _runs_in(child)
        if attempts:
            yield from _joined_attempts(attempts)


def _with_last_steps(run: RunLog) -> RunLog:
    """Swap a `Trainer`'s state for the event files in `runs/`, if those go further.

    A state ends at its checkpoint, so the steps in which a run crashed are only in the events.
    """
    state, events = run.files[0], run.path / "runs"
    if state.name != _STATE or not any(map(is_event_file, events.rglob("*"))):
        return run
    step = _number_in(state, "global_step") or 0
    if 0 < (_number_in(state, "max_steps") or 0) <= step:
        return run
    try:
        attempts = list(_runs_in(events))
    except ToolError as error:
        raise ToolError(
            f"{events} may have steps after the last checkpoint, and {error}. To scan only up to "
            f"step {step}, give {state}"
        ) from None
    starts = {start.time: log for log in attempts if (start := start_of(log.files[-1]))}
    files = starts[max(starts)].files if starts else []
    return RunLog(run.path, files) if any(goes_past(file, step) for file in files[::-1]) else run


def find_log(path: Path) -> RunLog:
    """Return the log of the one run in a file or a folder.

    Raises:
        TableError: The folder holds no run, or several.
        ToolError: Event files have to be read, and TensorBoard is not installed.
    """
    if not path.is_dir():
        return RunLog(path, [path])
    runs = list(_runs_in(path))
    if not runs:
        raise TableError(
            f"{path} holds no {_STATE} and no TensorBoard event file with scalars; give the log's "
            "own file"
        )
    if len(runs) > 1:
        names = [str(run.path.relative_to(path)) for run in runs]
        raise TableError(
            f"{path} holds {len(runs)} runs or ranks: {join_names(names, 10)}; "
            "give the folder of one"
        )
    return _with_last_steps(runs[0])


def _logs_like(watched: RunLog, folder: Path) -> list[RunLog]:
    """Return one log for each run in a folder. A run may have left several, in different formats.

    The logs that are most like `watched` are preferred, since they have the same columns.
    """
    model = watched.files[0]
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    if (model.name == _STATE or is_event_file(model)) and (runs := list(_runs_in(folder))):
        return runs
    # If several files have the watched log's name, each run has a folder of its own. The other
    # files there, such as a config.json, are then not logs.
    same_name = [file for file in files if file.name == model.name]
    same_suffix = [file for file in files if file.suffix == model.suffix]
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    if len(same_name) > 1:
        files = same_name
    elif model.suffix.lower() not in TABLE_SUFFIXES and same_suffix:
        files = same_suffix
    elif not tables or any(file.name == _STATE for file in tables):
        # The JSON files in a `Trainer`'s folder are its settings and the states of its checkpoints.
        others = [file for file in tables if file.suffix.lower() != ".json"]
        runs = [run for run in _runs_in(folder) if not any(map(run.holds, others))]
        texts = [file for file in files if file.suffix.lower() in _TEXT_SUFFIXES]
        return runs + [RunLog(file, [file]) for file in others or ([] if runs else texts)]
    else:
        files = tables
    return [RunLog(file, [file]) for file in files]


def find_clean_logs(paths: Sequence[Path], watched: RunLog) -> list[RunLog]:
    """List each run that `--clean` names once, leaving out `watched`, the run being checked.

    Raises:
        OptionError: A folder holds no log, or there is no run but `watched`.
    """
    runs: dict[Path, RunLog] = {}  # keyed by the resolved path of a run's last file
    for path in paths:
        found = _logs_like(watched, path) if path.is_dir() else [RunLog(path, [path])]
        if not found:
            raise OptionError(
                f"{path} holds no event file, and no file that ends in "
                f"{', '.join(TABLE_SUFFIXES + _TEXT_SUFFIXES)}"
            )
        runs |= {run.files[-1].resolve(): run for run in found}
    others = [run for run in runs.values() if not any(map(run.holds, watched.files))]
    if paths and not others:
        raise OptionError("--clean needs logs of other runs than the one being checked")
    return others
