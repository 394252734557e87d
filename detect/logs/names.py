"""Recognise a log's columns by their names: the steps, the signals to watch, and their context.

Tools spell one name in many ways, such as `grad_norm` and `train/gradNorm`, so names are compared
as lower-case words. If two columns could number the steps, the user has to choose.
"""

import re
from collections.abc import Sequence

from stuckat.core.errors import TableError, join_names, unknown_name_error
from stuckat.detect.logs.cells import LogFile

# These patterns match a column's name after `words_of` has made it plain lower-case words.
_STEP_NAME = re.compile(r"(\w+ )?(global )?(steps?|iter|iteration)( num(ber)?)?|num updates")
_SIGNAL_NAME = re.compile(r"\b(loss|grad(ient)? ?norm|gnorm|moment|exp avg|m (mean|max))\b")
# A name that looks like a signal is still not watched if it matches this, as `eval_loss` does.
_EXCLUDED_NAME = re.compile(
    r"\b(scaler?|clean|eval|val|valid|validation|test|time|epoch)\b|(loss|norm) m(in|ax)$"
)
_TOTAL_LOSS_NAME = re.compile(r"((train(ing)?|total|lm) )*loss( step)?")
LEARNING_RATE_NAME = re.compile(r"\b(lr|learning rate)\b")
NORM_NAME = re.compile(r"\b(grad(ient)? ?norm|gnorm)\b")
SCALE_NAME = re.compile(r"(\w+ )?(loss|grad|amp) scaler?( scale)?")
WRITER_NAME = re.compile(r"((global|local) )?rank|run( name)?|seed|trial")
EPOCH_NAME = re.compile(r"(\w+ )?epoch")


def words_of(name: str) -> str:
    """Split a name such as `train/gradNorm` into lower-case words: `train grad norm`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def metric_of(name: str) -> str:
    """Return a column's name as lower-case words, without the name of its run.

    Weights & Biases exports a column as `RUN - METRIC`.
    """
    return words_of(name.rpartition(" - ")[2])


def _find_column(file: LogFile, name: str) -> str:
    """Return the column called `name`, ignoring case and punctuation if there is no exact match."""
    # The `Trainer` calls a column `loss` in its state, and `train/loss` in its event files.
    for spelling in (name, name.removeprefix("train/"), f"train/{name}"):
        if spelling in file.names:
            return spelling
    alike = [column for column in file.names if words_of(column) == words_of(name)]
    if len(alike) != 1:
        raise TableError(f"{file.path}: {unknown_name_error('column', name, file.names)}")
    return alike[0]


def find_step_column(file: LogFile, requested: str | None) -> str | None:
    """Return the column that numbers the steps, or None if none does or the format fixes them."""
    if file.steps is not None and requested in (None, file.step_name):
        return None
    if requested is not None:
        return _find_column(file, requested)
    matches = [name for name in file.names if _STEP_NAME.fullmatch(words_of(name))]
    # Prefer a global step. In a log that has one, a plain `step` column counts the logger's calls,
    # or the steps within an epoch.
    global_steps = [name for name in matches if words_of(name).endswith("global step")]
    plain_steps = [name for name in matches if words_of(name) == "step"]
    matches = global_steps or plain_steps or matches
    if len(set(matches)) > 1:
        raise TableError(
            f"{file.path}: {join_names(matches)} may each count the steps; "
            "name one with --step-column"
        )
    return matches[0] if matches else None


def watched_columns(file: LogFile, requested: Sequence[str], step: str | None) -> list[str]:
    """Return the requested columns, or else those named like a loss, a gradient norm or a moment.

    If none is named like that, and the log has only one column besides `step`, return that one.
    TensorBoard's export calls its one column `Value`.
    """
    if requested:
        return list(dict.fromkeys(_find_column(file, name) for name in requested))
    others = [name for name in file.names if name != step]
    signals = [
        name
        for name in others
        if _SIGNAL_NAME.search(metric_of(name)) and not _EXCLUDED_NAME.search(metric_of(name))
    ]
    if not signals and {"wall time", "value"} <= set(map(words_of, others)):
        return [_find_column(file, "value")]
    if not signals and len(others) != 1:
        raise TableError(
            f"{file.path} has no column that is named as a training loss, a gradient norm or a "
            f"moment; choose from {join_names(file.names)} with --column"
        )
    return signals or others


def is_loss(name: str) -> bool:
    """Tell whether a column holds a loss, or a part of one."""
    return "loss" in metric_of(name)


def is_total_loss(name: str) -> bool:
    """Tell whether a column holds the whole training loss, and not a part such as `aux_loss`."""
    return bool(_TOTAL_LOSS_NAME.fullmatch(metric_of(name)))


def continues_alone(name: str, other: str) -> bool:
    """Tell whether a healthy log may go on with the column `other` after `name` has ended.

    That is so if `other` belongs to another training run, or is the total loss of which `name` is a
    part.
    """
    run, other_run = name.rpartition(" - ")[0], other.rpartition(" - ")[0]
    if run and other_run and run != other_run:
        return True
    return is_loss(name) and not is_total_loss(name) and is_total_loss(other)
