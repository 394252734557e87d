"""The DESIGN arguments of `stuckat simulate` and `stuckat extract`, and their options.

A design is a built-in unit, a file of gates (`.bench`, BLIF or AIGER), or a set of Verilog files.
`design_options` adds the options that describe a user's design to a command, and `load_designs`
turns the arguments and those options into designs that the extractor can take.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli.options import combine
from stuckat.core.errors import OptionError

if TYPE_CHECKING:
    from stuckat.extractor.user_design.loading import UserDesign
    from stuckat.gates.hdl.built_in_units import BuiltInDesign
    from stuckat.gates.hdl.source.files import Sources

_VERILOG_SUFFIXES = (".v", ".sv", ".vh", ".svh", ".vg", ".gv")
_GATE_SUFFIXES = (".bench", ".blif", ".eblif", ".aig", ".aag")
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
# A file with one of these suffixes belongs after an option, and the error message says which.
_OPTION_FOR_SUFFIX = {".f": "-f", ".lib": "--liberty", ".toml": "--ports"}
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _repeatable(*names: str, **settings: Any) -> Any:
    """Declare an option that may be given several times."""
    return click.option(*names, multiple=True, **settings)


_VERILOG_OPTIONS = [
    click.option(
        "--top",
        metavar="MODULE",
        help="Name the top module. This is needed only if several modules could be the top.",
    ),
    _repeatable(
        "-I",
        "include_dirs",
        type=Path,
        metavar="DIR",
        help="Look for included files in this folder.",
    ),
    _repeatable("-D", "defines", metavar="NAME[=VALUE]", help="Define a Verilog macro."),
    _repeatable(
        "-G",
        "parameters",
        metavar="NAME=VALUE",
        help="Set a parameter of the top module, as in -G Width=16.",
    ),
    _repeatable("-f", "lists", type=_FILE, help="Read file names and options from this file list."),
    _repeatable(
        "--liberty",
        type=_FILE,
        help="Read the cells of a structural netlist from this Liberty library, which may "
        "be compressed.",
    ),
    _repeatable(
        "--cells",
        "cell_models",
        type=_FILE,
        help="Read the cells of a structural netlist from these Verilog models.",
    ),
    _repeatable(
        "--clock",
        "clocks",
        metavar="PORT",
        help="Name the clock. If several ports carry the same clock, repeat it for each.  "
        "[default: the input that clocks the flip-flops]",
    ),
    _repeatable(
        "--reset",
        "resets",
        metavar="PORT[=LEVEL]",
        help="Name a reset and its active level, as in --reset rst_n=0. Repeat it for every reset, "
        "or write --reset none if there is none.  [default: inferred from the design]",
    ),
]
_PORT_OPTIONS = [
    _repeatable(
        "--format",
        metavar="PORT=FORMAT",
        help="Give the format of the numbers on a port, as in --format y=bf16 or --format a=int8.",
    ),
    _repeatable(
        "--role",
        metavar="PORT=ROLE",
        help="Say what a port is for. A multiply-add's inputs have the roles a, b and addend. An "
        "output is data (it must be right), alarm or alarm_n (it reports errors, at 1 or at 0), "
        "valid or valid_n (data counts only while it is 1, or 0; write valid:PORT,PORT to name "
        "that data), corrected (it reports a corrected error), status (it may change without harm) "
        "or ignore (it is left out).",
    ),
    _repeatable(
        "--tie",
        metavar="PORT=VALUE",
        help="Hold an input at a constant value, as in --tie mode=0x3.",
    ),
    click.option(
        "--ports", type=_FILE, help="Read the ports' formats, roles and ties from this TOML file."
    ),
]

# A decorator that adds all these options to a command.
design_options = combine(*_VERILOG_OPTIONS, *_PORT_OPTIONS)


def _classify(names: Sequence[str]) -> tuple[list["BuiltInDesign"], list[Path], list[Path]]:
    """Split the DESIGN arguments into built-in units, files of gates and Verilog files."""
    from stuckat.gates.hdl.built_in_units import built_in_unit, built_in_units

    units: list[BuiltInDesign] = []
    gate_files: list[Path] = []
    verilog_files: list[Path] = []
    for name in dict.fromkeys(names):
        path = Path(name)
        suffix = path.suffix.lower()
        inner_suffix = Path(path.stem).suffix.lower() if suffix in _COMPRESSED_SUFFIXES else suffix
        looks_like_path = bool(suffix) or "/" in name or path.exists()
        if not looks_like_path or (not suffix and name in built_in_units()):
            units.append(built_in_unit(name))
        elif not path.is_file():
            raise OptionError(f"{name} {'is not a file' if path.exists() else 'does not exist'}")
        elif suffix in _GATE_SUFFIXES:
            gate_files.append(path)
        elif inner_suffix in _GATE_SUFFIXES:
            raise OptionError(f"{name} is compressed; expand it first")
        elif inner_suffix in _VERILOG_SUFFIXES:
            verilog_files.append(path)
        elif option := _OPTION_FOR_SUFFIX.get(inner_suffix):
            raise OptionError(f"{name} is not a design; give it with {option}")
        else:
            raise OptionError(
                f"{name} is not a design; a design's files end in .v, .sv, .bench, .blif, .aig "
                "or .aag"
            )
    return units, gate_files, verilog_files


def load_designs(
    names: Sequence[str], options: dict[str, Any]
) -> tuple[list["BuiltInDesign"], list["UserDesign"]]:
    """Load the designs that a command line names.

    All Verilog files together are one design, and each file of gates is another.

    Args:
        names: The DESIGN arguments: names of built-in units, and paths of files.
        options: The values of the options in `design_options`, under the names that click gives
            them. This function changes the dictionary.

    Returns:
        The built-in units, and the user's designs.

    Raises:
        OptionError: No design is named, or an option does not apply to the designs that are.
    """
    from stuckat.extractor.user_design.loading import load_design
    from stuckat.gates.netlist.port_settings import read_settings

    units, gate_files, verilog_files = _classify(names)
    port_options = {key: options.pop(key) for key in ("format", "role", "tie")}
    port_settings = read_settings(options.pop("ports"), **port_options)
    file_lists = options.pop("lists")
    sources: list[Path | Sources] = list(gate_files)
    if verilog_files or file_lists:
        from stuckat.gates.hdl.source import files

        # For `Sources`, an empty tuple means that there is no reset, and None that it is inferred.
        if options["resets"] == ("none",):
            options["resets"] = ()
        elif not options["resets"]:
            options["resets"] = None
        given = files.Sources(files=tuple(verilog_files), **options)
        sources.append(files.with_file_lists(given, file_lists))
    elif any(options.values()):
        raise OptionError(
            "--top, -I, -D, -G, --liberty, --cells, --clock and --reset describe Verilog files, "
            "but no Verilog file is named. In a .bench, BLIF or AIGER circuit, name a reset "
            "with --role PORT=reset"
        )
    if not units and not sources:
        raise OptionError(
            "name a design: a unit from `stuckat units`, or files such as .v, .sv or .bench"
        )
    if port_settings and len(sources) != 1:
        raise OptionError(
            "--format, --role, --tie and --ports describe one design of your own, so name exactly "
            "one file of gates or one set of Verilog files"
        )
    return units, [load_design(source, port_settings) for source in sources]
