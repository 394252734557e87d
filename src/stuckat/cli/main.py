"""The `stuckat` command, which gathers all the others.

This is the one place where an error becomes a message and an exit status. The status is 1 if a
check failed, and 2 if the input was bad or a file could not be read or written. After Ctrl-C or a
closed pipe it is 128 plus the signal's number, as in a shell.
"""

import errno
import importlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click

from stuckat.cli.startup import claim_process
from stuckat.core.errors import CheckFailedError, StuckatError, WriteError
from stuckat.core.terminal import printable

# The module of this package that defines each command.
_MODULE_OF = {
    "units": "rtl",
    "verify": "rtl",
    "simulate": "simulate",
    "extract": "extract",
    "atpg": "atpg",
    "db": "db",
    "train": "train",
    "study": "study",
    "detect": "detect",
    "screen": "screen",
    "dse": "dse",
    "bundle": "rtl",
}


def _describe_os_error(error: OSError) -> str:
    disk_is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if isinstance(error, WriteError) or disk_is_full:
        destination = error.filename or f"stdout, or the temporary folder {tempfile.gettempdir()}"
        return f"cannot write {destination}: {error.strerror}"
    reason = str(error.strerror or error)
    return f"{reason}: {error.filename}" if error.filename else reason


def _print_error(message: str) -> None:
    """Print an error, which may quote a user's file. Only line breaks are left unescaped."""
    lines = map(printable, message.expandtabs().split("\n"))
    click.echo("Error: " + "\n".join(lines), err=True)


def _drop_broken_stdout() -> None:
    """Point stdout at the null device if it cannot be written.

    Otherwise Python would try to flush it again on exit, and print a second error.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextmanager
def _errors_as_messages() -> Iterator[None]:
    """Turn an expected error within the block into a message on stderr and an exit status."""
    try:
        yield
    except StuckatError as error:
        _print_error(str(error))
        sys.exit(1 if isinstance(error, CheckFailedError) else 2)
    except BrokenPipeError:  # The reader of the pipe, such as `head`, has stopped reading.
        _drop_broken_stdout()
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        _print_error(_describe_os_error(error))
        _drop_broken_stdout()
        sys.exit(2)
    except KeyboardInterrupt:
        click.echo("Interrupted.", err=True)
        sys.exit(128 + signal.SIGINT)


class _MainGroup(click.Group):
    """A click group that reports errors both while it parses and while a command runs."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        claim_process()  # The program calls the group itself, while click's test runner does not.
        return super().__call__(*arguments, **options)

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        with _errors_as_messages():  # `--help` prints during parsing, and printing can fail.
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with _errors_as_messages():
            return super().invoke(ctx)


def _keep_summaries_whole(command: click.Command) -> None:
    """Make `--help` list each command with its whole first sentence, which click would shorten."""
    command.short_help = command.get_short_help_str(limit=sys.maxsize)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            _keep_summaries_whole(subcommand)


class _Commands(Mapping[str, click.Command]):
    """The commands by name. Each is imported when it is first used, so a run loads only its own."""

    def __getitem__(self, name: str) -> click.Command:
        module = importlib.import_module(f"stuckat.cli.{_MODULE_OF[name]}")
        command: click.Command = getattr(module, name)
        _keep_summaries_whole(command)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULE_OF)

    def __len__(self) -> int:
        return len(_MODULE_OF)


@click.group(
    cls=_MainGroup, commands=_Commands(), context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="stuckat")
def main() -> None:
    """Follow a stuck-at fault from the gate to the loss curve.

    stuckat simulates faults in a unit's gates, and stores the errors that each causes as a
    signature. It can then inject those errors into PyTorch training, try to detect them, and weigh
    their risk in the design of a GPU.

    The exit status is 0 on success, 1 if a check fails, and 2 if the input is bad.

    \b
    Example:
      stuckat db list --unit fma_bf16 --severity catastrophic
    """
