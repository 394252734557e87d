"""Options that mean the same thing in every command that has them.

Each is a decorator, so a command takes one by writing, for example, `@options.seed`. The options
that describe an RTL design are in `designs.py`, and those of `stuckat dse` are in `dse_options.py`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from stuckat.core.files.outputs import overwrite_policy
from stuckat.core.workers.parallel import available_cores
from stuckat.gates.netlist.fault_models import FAULT_MODELS, STUCK_AT

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
databases = click.option(
    "--db",
    "databases",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="DB",
    help="Use this signature database instead of the bundled one. Repeat it for several. "
    "A fault's ID that none of them holds is still looked up in the bundled database.",
)
fault_model = click.option(
    "--fault-model",
    "model",
    type=click.Choice(list(FAULT_MODELS), case_sensitive=False),
    default=STUCK_AT.name,
    show_default=True,
    callback=lambda _context, _option, name: FAULT_MODELS[name],
    help="The kind of defect."
    + "".join(f" A {model} fault {model.description}." for model in FAULT_MODELS.values()),
)
engine = click.option(
    "--engine",
    type=click.Choice(["fast", "verilator"]),
    default="fast",
    show_default=True,
    help="Simulate with the fast bit-parallel engine, or with the reference engine, which runs "
    "cocotb and Verilator.",
)
jobs = click.option(
    "--jobs",
    type=click.IntRange(1, 1024),
    default=available_cores,
    show_default="all cores",
    metavar="N",
    help="Use this many cores. The results do not depend on the number.",
)
scheduler = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Run on the Dask cluster at this address, such as tcp://HOST:8786, not on local cores.",
)
scan = click.option(
    "--scan",
    is_flag=True,
    help="Treat flip-flops as inputs and outputs, as a scan chain does. The unit is then named "
    "UNIT_scan, and takes the vectors of `stuckat atpg --scan`.",
)
scope = click.option(
    "--scope",
    metavar="PATH",
    help="Name the design's instance in the waveform, as in --scope tb.dut.  [default: the scope "
    "that has the design's ports]",
)
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**63 - 1),
    default=0,
    metavar="N",
    help="Seed every random choice with this number.  [default: 0]",
)
stimulus_file = click.Path(exists=True, dir_okay=False, path_type=Path)


def combine(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make one decorator from several options, which `--help` then lists in the order given."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _input_files(arguments: Mapping[str, Any]) -> Iterator[Path]:
    """Yield the files that a command's arguments name, apart from `--out`.

    For an argument that names a database's folder, yield the Arrow files in that folder.
    """
    for name, values in arguments.items():
        for value in values if isinstance(values, tuple) else (values,):
            if name != "out" and isinstance(value, str | Path):
                # An argument that is not a path may be too long to be looked up as one.
                with contextlib.suppress(OSError):
                    path = Path(value)
                    yield from [path] if path.is_file() else path.glob("*.arrow")


def force(command: Callable[..., None]) -> Callable[..., None]:
    """Add the `--force` option, which every command that writes a file must have.

    The command does not receive the flag. Instead the command runs inside `overwrite_policy`, which
    passes the flag to the code that writes outputs. That policy also keeps an output from replacing
    one of the command's input files.
    """

    @functools.wraps(command)
    def wrapped(force: bool, **arguments: Any) -> None:
        with overwrite_policy(force, list(_input_files(arguments))):
            command(**arguments)

    text = "Overwrite an existing output even if this command did not write it."
    return click.option("--force", is_flag=True, help=text)(wrapped)
