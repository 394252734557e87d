"""The DESIGN arguments of `simulate` and `extract`, and the options that describe a user's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.core.errors import OptionError

if TYPE_CHECKING:
    from stuckat.extractor.user_design.loading import UserDesign
    from stuckat.gates.hdl.built_in_units import Design

_VERILOG = (".v", ".sv", ".vh", ".svh", ".vg", ".gv")
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _repeated(*names: str, **settings: Any) -> Any:
    return click.option(*names, multiple=True, **settings)


_FOR_VERILOG = [
    click.option("--top", metavar="MODULE", help="The top module, if there are several."),
    _repeated("-I", "include_dirs", type=Path, metavar="DIR", help="Look for includes here."),
    _repeated("-D", "defines", metavar="NAME[=VALUE]", help="Define a macro."),
    _repeated("-G", "parameters", metavar="NAME=VALUE", help="Set a parameter of the top."),
    _repeated("-f", "lists", type=_FILE, help="Read files and options from a list."),
    _repeated("--liberty", type=_FILE, help="A Liberty library of the netlist's cells."),
    _repeated("--cells", "cell_models", type=_FILE, help="Verilog models of the netlist's cells."),
    click.option("--clock", metavar="PORT", help="The clock.  [default: inferred]"),
    _repeated(
        "--reset",
        "resets",
        metavar="PORT[=LEVEL]",
        help="A reset, and its active level; or none.  [default: inferred]",
    ),
]
_FOR_PORTS = [
    _repeated("--format", metavar="PORT=FORMAT", help="A port's numbers, such as bf16 or int8."),
    _repeated(
        "--role",
        metavar="PORT=ROLE",
        help="For an input: a, b or addend. For an output: data, alarm, alarm_n, status or ignore.",
    ),
    _repeated("--tie", metavar="PORT=VALUE", help="Hold an input at a constant, such as 0x3."),
    click.option("--ports", type=_FILE, help="A TOML file of formats, roles and ties."),
]


def design_options(command: Any) -> Any:
    for option in reversed(_FOR_VERILOG + _FOR_PORTS):
        command = option(command)
    return command


def _sort(names: Sequence[str]) -> tuple[list["Design"], list[Path], list[Path]]:
    """Give the built-in units, the .bench files and the Verilog files."""
    from stuckat.gates.hdl.built_in_units import built_in_unit, built_in_units

    units: list[Design] = []
    benches: list[Path] = []
    verilog: list[Path] = []
    for name in dict.fromkeys(names):
        path, suffix = Path(name), Path(name).suffix.lower()
        if name in built_in_units() or not (suffix or "/" in name or path.exists()):
            units.append(built_in_unit(name))
        elif not path.is_file():
            raise OptionError(f"{name} {'is not a file' if path.exists() else 'does not exist'}")
        elif suffix in (".bench", *_VERILOG):
            (benches if suffix == ".bench" else verilog).append(path)
        else:
            option = {".f": "-f", ".lib": "--liberty", ".toml": "--ports"}.get(suffix)
            hint = f"give it with {option}" if option else "a design is .v, .sv or .bench files"
            raise OptionError(f"{name} is not a design; {hint}")
    return units, benches, verilog


def load_designs(
    names: Sequence[str], options: dict[str, Any]
) -> tuple[list["Design"], list["UserDesign"]]:
    """Give the built-in units and the user's designs. All Verilog files together are one."""
    from stuckat.extractor.user_design.loading import load_design
    from stuckat.gates.hdl.source.files import Sources, with_file_lists
    from stuckat.gates.netlist.port_settings import read_settings

    units, benches, files = _sort(names)
    ports = {key: options.pop(key) for key in ("format", "role", "tie")}
    settings, lists = read_settings(options.pop("ports"), **ports), options.pop("lists")
    sources: list[Path | Sources] = list(benches)
    if files or lists:
        options["resets"] = () if options["resets"] == ("none",) else options["resets"] or None
        sources.append(with_file_lists(Sources(files=tuple(files), **options), lists))
    elif any(options.values()):
        raise OptionError(
            "--top, -I, -D, -G, --liberty, --cells, --clock and --reset describe Verilog files, "
            "and none is given; in a .bench circuit, name a reset with --role PORT=reset"
        )
    if not units and not sources:
        raise OptionError("name a design: a unit from `stuckat units`, or .v, .sv or .bench files")
    if settings and len(sources) != 1:
        raise OptionError("--format, --role, --tie and --ports describe one design of your own")
    return units, [load_design(source, settings) for source in sources]
