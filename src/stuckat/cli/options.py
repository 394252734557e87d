"""Options that mean the same thing in every command that has them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from stuckat.core.files.outputs import forcing
from stuckat.core.workers.parallel import cores

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")
databases = click.option(
    "--db",
    "databases",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="DB",
    help="Use this database; may be repeated. IDs are looked up in the bundled one too.",
)
engine = click.option(
    "--engine",
    type=click.Choice(["fast", "verilator"]),
    default="fast",
    show_default=True,
    help="The bit-parallel engine, or the reference: cocotb and Verilator.",
)
jobs = click.option(
    "--jobs",
    type=click.IntRange(1, 1024),
    default=cores,
    show_default="all cores",
    metavar="N",
    help="Cores to use. Results do not depend on it.",
)
scheduler = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Use the Dask cluster at this address, such as tcp://HOST:8786, and not local cores.",
)
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**63 - 1),
    default=0,
    metavar="N",
    help="Seed of every random choice.  [default: 0]",
)
stimulus_file = click.Path(exists=True, dir_okay=False, path_type=Path)


def _input_files(given: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the files that a command's other arguments name, and those of a database."""
    for name, values in given.items():
        for value in values if isinstance(values, tuple) else (values,):
            if name != "out" and isinstance(value, str | Path):
                with contextlib.suppress(OSError):  # Any other text may be too long for a path.
                    path = Path(value)
                    yield from [path] if path.is_file() else path.glob("*.arrow")


def force(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--force`, which every command that writes a file must have."""

    @functools.wraps(command)
    def wrapped(force: bool, **given: Any) -> None:
        with forcing(force, list(_input_files(given))):
            command(**given)

    text = "Replace output that this kind of command did not write."
    return click.option("--force", is_flag=True, help=text)(wrapped)
