"""The errors that users see, and helpers that word their messages.

All of stuckat raises these for bad input. The command line prints each as one message, without a
traceback.
"""

import difflib
from collections.abc import Iterable, Sequence


class StuckatError(Exception):
    """The base class of the errors that stuckat raises for bad input or a missing tool.

    Its message says what is wrong and what to do about it. An error for a bad argument is also a
    `ValueError`, and one for an unknown name, such as a layer's, is also a `LookupError`. A file
    that cannot be written may raise a plain `OSError` instead.

    The command line prints the message and exits with status 2. The status is 1 if two results that
    must agree do not.
    """


class OptionError(StuckatError, ValueError):
    """An argument is out of range or does not fit the others."""


class UnknownNameError(StuckatError, LookupError):
    """A name, such as that of a hardware unit or of a model's layer, is not known."""


class DatabaseError(StuckatError):
    """A folder is not a database of faults that this release can read."""


class NetlistError(StuckatError):
    """A design cannot be turned into gates that we can simulate."""


class TableError(StuckatError):
    """A CSV file cannot be read without guessing."""


class StudyError(StuckatError):
    """A study's TOML file or its folder of results cannot be used as it is."""


class ToolError(StuckatError):
    """An outside program or package is missing, or failed."""


class CheckFailedError(StuckatError):
    """Two results that must agree do not. The command line exits with status 1."""


class WriteError(OSError):
    """The file or folder in `filename` cannot be written. The command line exits with status 2."""


def join_names(names: Sequence[str], most: int = 40) -> str:
    """Join names with commas for a message. Those beyond the first `most` are only counted."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def unknown_name_error(kind: str, name: str, known: Iterable[str]) -> UnknownNameError:
    """Build the error for a mistyped name. It lists all choices if they are few, else the nearest.

    Args:
        kind: What sort of name it is, such as "layer".
        name: What the user typed.
        known: The valid names.
    """
    choices = list(dict.fromkeys(known))
    if not choices:
        return UnknownNameError(f"unknown {kind} {name!r}; there are none to choose from")
    nearest = difflib.get_close_matches(name[:200].lower(), choices, n=3, cutoff=0)
    if len(choices) <= 12:
        similar = difflib.get_close_matches(name[:200].lower(), nearest, n=1, cutoff=0.4)
        hint = f" (the nearest is {similar[0]})" if similar and len(choices) > 1 else ""
        return UnknownNameError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}{hint}")
    return UnknownNameError(f"unknown {kind} {name!r}; the nearest are {', '.join(nearest)}")
