"""Read what Megatron-LM, torchtitan or Hugging Face's `Trainer` printed while it trained.

Such a log holds the output of many programs, and only its training lines become rows. The patterns
look anywhere in a line, so whatever comes before it does not matter: a rank, a time, a colour or a
progress bar. A number counts only if the character that ends it is there, so a line that is still
being written gives no wrong value. The text is only ever matched, and never evaluated.
"""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import webencodings

from stuckat.core.workers.progress import print_status
from stuckat.detect.logs.cells import (
    TEXT,
    Column,
    Indices,
    LogFile,
    Mask,
    as_mask,
    matches,
    reading,
)
from stuckat.detect.logs.skipped_steps import most_skips
from stuckat.detect.statistics.baseline import Floats

_CHUNK_BYTES = 1 << 22
_LINES_FOR_NAMES = 1000  # The fields' names come from this many first lines, and as many others.
_MAX_DISTINCT_SHARE = 0.6  # If two nodes print every line, half of the lines are distinct.
_NUMBER = r"-?(?:\d+\.?\d*(?:[eE][+-]?\d+)?|(?i:nan|inf))"
_GROUPED_NUMBER = r"-?(?:\d[\d,]*\.?\d*(?:[eE][+-]?\d+)?|(?i:nan|inf))"  # such as 1,234.56
_CUT = "\x00"  # This is put after a last line that has no end, so that its number has none either.
_BAR = r"\| (?P<value>\d+)/\d+ \["  # as in ` 70%|###  | 168/240 [00:09<00:04, 17.9it/s]`


@dataclass(frozen=True, slots=True, kw_only=True)
class _Tool:
    """How a tool prints a step. The patterns are in the syntax that Python and RE2 share.

    Attributes:
        line: Matches a training line.
        other_line: Matches a line that `line` also matches, but that is not about training.
        name: Captures the name of each numeric field in a training line.
        field: Captures the `value` of the field whose name replaces `NAME`.
        finish: Finds the steps, and applies the tool's own conventions.
    """

    line: str
    other_line: str | None = None
    name: str
    field: str
    finish: Callable[[LogFile, "_Lines"], LogFile]

    def is_training(self, lines: Any) -> Mask:
        """Mark the training lines in an Arrow array."""
        found = matches(lines, self.line)
        return found & ~matches(lines, self.other_line) if self.other_line else found


@dataclass(frozen=True, slots=True, eq=False)
class _Lines:
    """The training lines of a log, as an Arrow array, and the line that follows each."""

    training: Any
    following: Any


def _extract(lines: Any, pattern: str) -> Column:
    """Return the number that a pattern captures as `value`, in the lines that match it."""
    found = pc.extract_regex(lines, pattern)
    cells = pc.struct_field(found.drop_null(), "value").combine_chunks()
    numbers = pc.replace_substring(cells, ",", "").cast(pa.float64())
    return Column(np.flatnonzero(as_mask(found.is_valid())), numbers)


def _dense(column: Column, count: int, missing: float = np.nan) -> Floats:
    """Return a column's value in each of `count` rows, with `missing` where it has none."""
    values = np.full(count, missing, np.float64)
    values[column.rows] = column.cells
    return values


def _with_column(file: LogFile, name: str, column: Column) -> LogFile:
    return replace(
        file,
        names=list(dict.fromkeys([*file.names, name])),
        column=lambda wanted: column if wanted == name else file.column(wanted),
    )


def _stalled(steps: Floats, lines: Indices, skips: Floats) -> Mask:
    """Mark the lines of skipped iterations that a healthy loss scaler does not explain.

    Those are the ones past the limit of `most_skips`, and those after which no update comes.

    Args:
        steps: The iteration of every training line.
        lines: The lines in which every iteration was skipped.
        skips: How many iterations that is in each of them.
    """
    # Several ranks or attempts may print an iteration, which counts once.
    _, first, inverse = np.unique(steps[lines], return_index=True, return_inverse=True)
    too_many = np.cumsum(skips[first])[inverse] > most_skips(np.ptp(steps))
    last_update = np.delete(np.arange(len(steps)), lines).max(initial=-1)
    stalled: Mask = too_many | (lines > last_update)
    return stalled


def _finish_megatron(file: LogFile, lines: _Lines) -> LogFile:
    """Put back the NaNs that Megatron-LM does not print.

    It prints the mean loss since the last line, over the iterations that the loss scaler did not
    skip. It leaves the field out if the mean is NaN. If every iteration was skipped, as is normal
    at the start of FP16 training, it leaves the field out too, or since version 0.19 prints 0.
    """
    count = len(file.row_numbers)
    steps = _dense(_extract(lines.training, r"iteration +(?P<value>\d+)/"), count)
    losses = [name for name in file.names if "loss" in name and name != "loss scale"]
    name = "lm loss" if "lm loss" in losses or not losses else losses[0]
    printed = file.column(name)
    loss, has_loss = _dense(printed, count), np.isin(np.arange(count), printed.rows)
    # The counters end the line. Only the few lines with something amiss need them.
    (amiss,) = np.nonzero(~(loss > 0) | matches(lines.training, r"nan iterations: +[1-9]"))
    skipped, nans = (
        _dense(
            _extract(lines.training.take(amiss), rf"{kind} iterations: +(?P<value>\d+) \|"),
            len(amiss),
        )
        for kind in ("skipped", "nan")
    )
    all_skipped = skipped >= np.maximum(np.diff(steps, prepend=steps[0])[amiss], 1)
    is_nan = (nans > 0) | (np.isfinite(nans) & ~has_loss[amiss] & ~all_skipped)
    has_loss[amiss[all_skipped & (loss[amiss] == 0)]] = False
    stalled = amiss[all_skipped][_stalled(steps, amiss[all_skipped], skipped[all_skipped])]
    broken = np.union1d(amiss[is_nan], stalled)
    has_loss[broken], loss[broken] = True, np.nan
    if len(stalled):
        print_status(
            f"{file.locate(stalled[0])}: Megatron-LM skips more updates than a healthy loss "
            f"scaler, or makes none after this, so {name} is read as NaN"
        )
    if is_nan.any():
        print_status(
            f"{file.locate(amiss[is_nan][0])}: Megatron-LM counted a NaN iteration or printed no "
            f"{name}, so that is read as NaN"
        )
    column = Column(np.flatnonzero(has_loss), pa.array(loss[has_loss]))
    return replace(_with_column(file, name, column), steps=steps, step_name="iteration")


def _finish_torchtitan(file: LogFile, lines: _Lines) -> LogFile:
    """Leave out the negative loss that every pipeline stage but the last prints as a stand-in."""
    steps = _dense(file.column("step"), len(file.row_numbers))
    rows, cells = file.column("loss")
    is_real = ~as_mask(pc.and_(pc.less(cells, 0), pc.is_finite(cells)))
    if len(rows) and not is_real.any():
        print_status(f"{file.path} has no loss; add the last pipeline stage's rank to LOG_RANK")
    file = _with_column(file, "loss", Column(rows[is_real], cells.filter(is_real)))
    return replace(file, steps=steps, step_name="step")


def _counted_steps(file: LogFile) -> Floats:
    """Number a `Trainer`'s lines from 0, so that a line about the same step gets the same number.

    A resumed run shows as an epoch that goes back. Its first line is about the same step as the
    earlier line with that epoch and learning rate. Copies of a line come from other nodes.
    """
    count = len(file.row_numbers)
    epochs, rates, losses = (
        _dense(file.column(name), count, 0) for name in ("epoch", "learning_rate", "loss")
    )
    # Two steps may print the same numbers by chance, but not in so many lines.
    originals = np.arange(count)
    if epochs.any() and len(np.unique(epochs + rates + losses)) <= _MAX_DISTINCT_SHARE * count:
        fields = np.column_stack([epochs, rates, losses]).view("V24")[:, 0]
        _, first, inverse = np.unique(fields, return_index=True, return_inverse=True)
        originals = first[inverse]
    rows = np.flatnonzero(originals == np.arange(count))
    starts = np.flatnonzero(np.diff(epochs[rows]) < 0) + 1
    steps, row_of_step, end = np.zeros(count), np.zeros(count, np.int64), 0
    for attempt in np.split(rows, starts):
        step = 0
        if end:
            earlier = row_of_step[:end]
            step = int(np.argmax(epochs[earlier] >= epochs[attempt[0]]))
            is_same = (epochs[earlier] == epochs[attempt[0]]) & (
                rates[earlier] == rates[attempt[0]]
            )
            step = int(is_same.argmax()) if is_same.any() else step
        end = step + len(attempt)
        steps[attempt], row_of_step[step:end] = np.arange(step, end), attempt
    return steps[originals]


def _finish_trainer(file: LogFile, lines: _Lines) -> LogFile:
    """Find the steps, which the `Trainer` does not print.

    Its progress bar is drawn again after each line, and shows the step. But the bar goes to stderr,
    so it may be missing, or be out of step with a buffered stdout. The lines are then counted.
    """
    if {"step", "global_step"} & set(file.names):
        return file
    count = len(file.row_numbers)
    steps = _dense(_extract(lines.following, _BAR), count)
    gaps = np.diff(steps[:-1])
    if len(gaps) and np.isfinite(gaps).all() and np.median(gaps) > 0:
        if np.isnan(steps[-1]):  # The log ends before the last bar.
            steps[-1] = steps[-2] + np.median(gaps).round()
        return replace(file, steps=steps, step_name="progress bar")
    return replace(file, steps=_counted_steps(file))


_TOOLS = (
    _Tool(  # ` iteration  10/ 250 | consumed samples: 40 | ... | lm loss: 5.562847E+00 | ...`
        line=r"iteration +\d+/ *\d+ \| ",
        name=rf"\| ([^|:]+): +{_NUMBER} (?=\|)",
        field=rf"\| NAME: +(?P<value>{_NUMBER}) \|",
        finish=_finish_megatron,
    ),
    _Tool(  # `step: 10  loss:  5.5628  grad_norm:  0.9417  ...  tps: 1,234`, in colours
        line=r"step: +[\d,]+ +(?:\S*\[[\d;]*m)?loss: ",
        other_line=r"validate step: ",
        name=r"(?:\s|\dm)([a-z_]+): +-?(?:\d|(?i:nan|inf))",
        field=rf"NAME: +(?P<value>{_GROUPED_NUMBER})(?:[,.]?(?:\s|$)|[^\d,.eE{_CUT}])",
        finish=_finish_torchtitan,
    ),
    _Tool(  # `{'loss': 5.5628, 'grad_norm': tensor(0.94), ...}`, with quoted numbers since 5.0
        line=rf"[{{ ]'loss': (?:[\w.]+\()?'?{_NUMBER}.*\}}",
        name=rf"'([^']+)': (?:[\w.]+\()?'?{_NUMBER}'?[,)}}]",
        field=rf"'NAME': (?:[\w.]+\()?'?(?P<value>{_NUMBER})'?[,)}}]",
        finish=_finish_trainer,
    ),
)


def _blocks(path: Path) -> Iterator[Any]:
    """Yield a file's lines in Arrow arrays. A carriage return, as in a progress bar, ends no line.

    When processes share a file, one may cut another's character in two. Such bytes are replaced,
    which cannot change a number.
    """
    with path.open("rb") as file:
        chunks = iter(functools.partial(file.read, _CHUNK_BYTES), b"")
        pieces, _ = webencodings.iter_decode(chunks, webencodings.UTF8, errors="replace")
        unfinished = ""
        for piece in pieces:
            text = unfinished + piece
            line_end = "\n" if "\n" in text else "\r"
            if line_end == "\n" and "}\r" in text:  # Two dictionaries must not share a line.
                text = text.replace("}\r\n", "}\n").replace("}\r", "}\n")
            *lines, unfinished = text.split(line_end)
            unfinished = unfinished[-_CHUNK_BYTES:]
            yield pa.array(lines, TEXT)
        yield pa.array([unfinished + _CUT], TEXT)


def _find_lines(path: Path) -> tuple[_Tool, Indices, _Lines] | None:
    """Return the tool that wrote a log, and the numbers and the text of its training lines."""
    tool, first_number, awaits_line = None, 1, False
    numbers, training, following = [], [], []
    with reading(path, path.stat().st_size) as advance:
        for lines in filter(len, _blocks(path)):
            tool = tool or next((tool for tool in _TOOLS if tool.is_training(lines).any()), None)
            if tool:
                is_training = tool.is_training(lines)
                numbers.append(first_number + np.flatnonzero(is_training))
                training.append(lines.filter(is_training))
                if tool.finish is _finish_trainer:
                    following.append(lines.filter(np.append(awaits_line, is_training[:-1])))
                    awaits_line = is_training[-1]
            first_number += len(lines)
            advance(pc.sum(pc.binary_length(lines)).as_py() + len(lines))
    if not tool:
        return None
    found = _Lines(pa.chunked_array(training, TEXT), pa.chunked_array(following, TEXT))
    return tool, np.concatenate(numbers), found


def open_console_log(path: Path) -> LogFile | None:
    """Open a text log, or return None if it has no training line of a known tool."""
    if not (found := _find_lines(path)):
        return None
    tool, numbers, lines = found
    spread = np.linspace(0, len(numbers) - 1, _LINES_FOR_NAMES).astype(int)
    sample = np.union1d(np.arange(min(len(numbers), _LINES_FOR_NAMES)), spread)
    text = "\n".join(lines.training[row].as_py() for row in sample)

    @functools.cache
    def column(name: str) -> Column:
        return _extract(lines.training, tool.field.replace("NAME", rf"\Q{name}\E"))

    names = [
        name
        for name in dict.fromkeys(re.findall(tool.name, text))
        if name.isprintable() and "\\" not in name
    ]
    file = LogFile(path=path, names=names, column=column, row_numbers=numbers, row_word="line")
    return tool.finish(file, lines)
