"""The rule for every `--out`: a command replaces only what the same kind of command wrote there.

Replacing anything else needs `--force`. A file is recognised by its content, and never by its name
alone. A command checks each output before it starts work, and again at the moment of writing.
`atomic.py` then does the writing.
"""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import OptionError, StuckatError
from stuckat.core.files.atomic import check_replaceable, check_writable, new_file

HEAD_BYTES = 1 << 16  # how much of a file is read to recognise it

# The running command's `--force` and input files. They are context variables, because the code that
# writes a file lies many calls below the code that parses the options.
_FORCED = ContextVar("forced", default=False)
_INPUTS = ContextVar[Sequence[Path]]("inputs", default=())


@contextmanager
def overwrite_policy(forced: bool, inputs: Sequence[Path] = ()) -> Iterator[None]:
    """Set what the command within the block may overwrite.

    Args:
        forced: Whether the user gave `--force`.
        inputs: The files that the command reads. They are never replaced, even with `--force`.
    """
    forced_token, inputs_token = _FORCED.set(forced), _INPUTS.set(inputs)
    try:
        yield
    finally:
        _FORCED.reset(forced_token)
        _INPUTS.reset(inputs_token)


def require_force(problem: str, effect: str = "replace it") -> None:
    """Refuse to go on, unless the command was given `--force`.

    Args:
        problem: What is in the way, as a clause that names its path.
        effect: What `--force` would do about it.
    """
    if not _FORCED.get():
        raise OptionError(
            f"{problem}; it will not be overwritten. Move it away, choose another output, or give "
            f"--force to {effect}"
        )


@dataclass(frozen=True, slots=True)
class FileKind:
    """A kind of file that a command writes, and how to recognise one.

    Attributes:
        description: Completes the message "FILE is not ...", as in "a plot from `stuckat detect`".
        recognises: Tells whether a regular file is of this kind. It may raise an error on a file of
            another kind.
    """

    description: str
    recognises: Callable[[Path], bool]

    def matches(self, path: Path) -> bool:
        """Tell whether a path leads to a readable file of this kind."""
        try:
            return path.is_file() and self.recognises(path)
        except (StuckatError, OSError, ValueError, LookupError, TypeError, RecursionError):
            return False


@dataclass(frozen=True, slots=True)
class OutputFile:
    """A file that a command is going to write.

    Attributes:
        path: Where the file goes.
        kind: What may be replaced there without `--force`.
        named_by_user: Whether the user typed the path. Only then is a symbolic link followed. If
            stuckat chose the name, as for a report beside its input, a link there is not trusted:
            it may have come with someone else's folder, and may lead anywhere.
    """

    path: Path
    kind: FileKind
    named_by_user: bool = False

    def check(self) -> None:
        """Raise an error if the file may not be replaced, or cannot be written."""
        self._check_content()
        check_writable(self.path, follow_link=self.named_by_user)

    def _check_content(self) -> None:
        path = self.path
        if path.is_symlink() and not self.named_by_user:
            require_force(f"{path} is a symbolic link", "replace the link, and not its target")
            return
        check_replaceable(path)
        if not path.exists():
            return
        for source in _INPUTS.get():
            if source.exists() and path.samefile(source):
                raise OptionError(
                    f"the output would replace {source}, which it reads; give another --out"
                )
        # An empty file, such as `mktemp` makes, has nothing to lose.
        if path.stat().st_size and not self.kind.matches(path):
            require_force(f"{path} exists, and is not {self.kind.description}")

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Yield a path to write to, and then move it onto `path` if that may still be replaced."""
        self._check_content()
        with new_file(self.path, follow_link=self.named_by_user) as draft:
            yield draft
            self._check_content()


def read_head(path: Path) -> bytes:
    """Give enough of a file's start to recognise it by."""
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def csv_header(path: Path) -> list[str]:
    """Give the column names of a CSV file as we write it: in ASCII, and without quotes."""
    return read_head(path).partition(b"\n")[0].decode("ascii").split(",")


def has_json_lines(path: Path, keys: Collection[str]) -> bool:
    """Tell whether each line of a file is a JSON object with exactly these keys."""
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(HEAD_BYTES), b"")
        return all(set(json.loads(line)) == set(keys) for line in lines)
