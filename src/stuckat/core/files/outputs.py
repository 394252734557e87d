"""The rule for every `--out`: a command replaces only what the same kind of command wrote there.

Anything else needs `--force`. A file is recognised by its content, and never by its name alone. A
command checks before it starts work, and again at the moment of writing.
"""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import OptionError, StuckatError
from stuckat.core.files.atomic import check_replaceable, check_writable, new_file

HEAD_BYTES = 1 << 16

# These cover a whole command, whose files are written far from the command line.
_FORCED = ContextVar("forced", default=False)
_INPUTS = ContextVar[Sequence[Path]]("inputs", default=())


@contextmanager
def forcing(forced: bool, inputs: Sequence[Path] = ()) -> Iterator[None]:
    """Run a command with `--force`, or without it. Either way, its `inputs` are never replaced."""
    forced_before, inputs_before = _FORCED.set(forced), _INPUTS.set(inputs)
    try:
        yield
    finally:
        _FORCED.reset(forced_before)
        _INPUTS.reset(inputs_before)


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
class Kind:
    """A kind of file that a command writes."""

    description: str  # completes "FILE is not ...", as in "a plot from `stuckat detect`"
    recognises: Callable[[Path], bool]  # given a regular file; it may raise on one of another kind

    def matches(self, path: Path) -> bool:
        try:
            return path.is_file() and self.recognises(path)
        except (StuckatError, OSError, ValueError, LookupError, TypeError, RecursionError):
            return False


@dataclass(frozen=True, slots=True)
class Output:
    """A file that a command is going to write.

    A symbolic link is followed only if the user typed its path. Where we chose the name, as for a
    report beside its input, the link may have come with someone else's folder and lead anywhere.
    """

    path: Path
    kind: Kind
    named_by_user: bool = False

    def check(self) -> None:
        """Raise unless the file may be written, and can be."""
        self._check_content()
        check_writable(self.path, follow_link=self.named_by_user)

    def _check_content(self) -> None:
        path = self.path
        if path.is_symlink() and not self.named_by_user:
            require_force(f"{path} is a symbolic link", "replace the link, and not its target")
            return
        check_replaceable(path)
        for source in _INPUTS.get() if path.exists() else ():
            if source.exists() and path.samefile(source):
                raise OptionError(
                    f"the output would replace {source}, which it reads; give another --out"
                )
        # An empty file, such as `mktemp` makes, has nothing to lose.
        if path.exists() and path.stat().st_size and not self.kind.matches(path):
            require_force(f"{path} exists, and is not {self.kind.description}")

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Yield a scratch path, and move it into place if the rule still allows that."""
        self._check_content()
        with new_file(self.path, follow_link=self.named_by_user) as draft:
            yield draft
            self._check_content()


def head(path: Path) -> bytes:
    """Give enough of a file's start to recognise it by."""
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def csv_header(path: Path) -> list[str]:
    """Give the column names of a CSV file as we write it: in ASCII, and without quotes."""
    return head(path).partition(b"\n")[0].decode("ascii").split(",")


def has_json_lines(path: Path, keys: Collection[str]) -> bool:
    """Tell whether each line of a file is a JSON object with exactly these keys."""
    with path.open("rb") as file:
        lines = iter(lambda: file.readline(HEAD_BYTES), b"")
        return all(set(json.loads(line)) == set(keys) for line in lines)
