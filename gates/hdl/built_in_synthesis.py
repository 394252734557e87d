"""Mapping a built-in unit's RTL to a `Netlist` with Yosys's own synthesis.

Faults are reported by stage: an instance in the unit's RTL, such as `multiply` or `round`. Each
instance is mapped by itself, so that every gate still belongs to a stage afterwards.

The extractor calls `synthesise` when it has no stored netlist that matches a unit's sources. A
user's RTL is mapped by `mapping/` instead, which takes only `run_yosys` and `yosys_version` from
this module.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stuckat.core.errors import NetlistError
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import scratch_folder
from stuckat.core.workers.progress import progress
from stuckat.gates.hdl.built_in_units import BuiltInDesign, Bus
from stuckat.gates.netlist.graph import PORT_STAGE, Netlist, Port, Stage
from stuckat.gates.netlist.ordering import topological_order

# The gates that ABC, Yosys's logic optimiser, may use. Multiplexer cells are left out, so that a
# multiplexer is built from gates and the faults inside it are on the fault list too.
_LIBRARY = ("AND", "NAND", "OR", "NOR", "XOR", "XNOR")
_KINDS = {f"$_{name}_": name.lower() for name in (*_LIBRARY, "NOT", "BUF")} | {"$_DFF_P_": "dff"}
_CONSTANTS = {"0": "zero", "1": "one"}

# An error in Yosys ends the whole Python process, so this script runs Yosys in a child process.
_RUN_PASSES = """
import sys
from pyosys import libyosys
design = libyosys.Design()
for command in sys.argv[1:]:
    libyosys.run_pass(command, design)
"""

Json = dict[str, Any]
Wire = int | str  # In Yosys's JSON, a wire bit is a number and a constant is a string.


class _Cell(NamedTuple):
    """A gate from Yosys's output. Its pins hold Yosys's wire numbers, and not yet our nets."""

    kind: str
    pins: list[Wire]
    stage: str


def yosys_version() -> str:
    """Return the version of the installed `pyosys` package."""
    return importlib.metadata.version("pyosys")


def run_yosys(passes: Sequence[str], folder: Path) -> subprocess.CompletedProcess[str]:
    """Run Yosys in a child process. A failure sets the return code, and raises nothing.

    Args:
        passes: Yosys commands, run in order. They must hold no text from a user, since Yosys
            would read it as part of its script.
        folder: A scratch folder, which is the working directory and takes the temporary files.

    Returns:
        The finished process, with the whole log in `stdout`.
    """
    return subprocess.run(
        [sys.executable, "-P", "-c", _RUN_PASSES, *passes],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def synthesise(design: BuiltInDesign) -> Netlist:
    """Map a built-in unit to two-input gates, inverters and flip-flops.

    Raises:
        NetlistError: Yosys failed, or the design holds something other than logic and flip-flops
            on the rising edge of its clock.
    """
    require_extra("rtl", "pyosys")
    with scratch_folder() as scratch, progress(f"{design.name}: mapping to gates"):
        sources = design.copy_sources(scratch)
        passes = [
            " ".join(["read_slang --keep-hierarchy --top", design.top, *sources]),
            # A module marked (* part_of_stage *) is flattened into its parent. Every other
            # module is kept as a stage.
            "setattr -mod -set keep_hierarchy 1 * A:part_of_stage %d",
            "flatten -noscopeinfo",
            # ABC forgets where a gate came from, so each instance is mapped before flattening.
            "synth -noabc",
            "dffunmap",  # enables and synchronous resets become gates
            f"abc -g {','.join(_LIBRARY)}",
            "opt_clean -purge",
            "rename -hide t:$_*",
            "rename -enumerate t:$_*",  # only cells with public names get an instance path
            "setattr -unset hdlname t:$_*",
            "setattr -mod -unset keep_hierarchy",
            "flatten",
            "opt_clean",
            "check -assert",
            "write_json netlist.json",
        ]
        run = run_yosys(passes, scratch)
        if run.returncode != 0:
            log = run.stdout.splitlines()
            causes = [line for line in log if "error" in line.lower()] or log[-5:]
            raise NetlistError(f"Yosys could not map {design.name}: " + "\n".join(causes[:5]))
        modules = json.loads((scratch / "netlist.json").read_bytes())["modules"]
    return _read_module(design, modules[design.top])


def _source(attribute: str) -> str:
    """Turn Yosys's `folder/file.sv:2.8` into `file.sv:2`."""
    file, _, position = attribute.split("|")[0].rpartition(":")
    return f"{Path(file).name}:{position.split('.')[0]}"


def _read_cells(design: BuiltInDesign, module: Json) -> tuple[dict[Wire, _Cell], dict[str, str]]:
    """Return the cell that drives each wire, and each stage's file:line, from Yosys's JSON."""
    top_source = _source(module["attributes"]["src"])
    sources = {PORT_STAGE: top_source, design.top: top_source}
    clock = module["ports"][design.clock]["bits"] if design.clock else None
    drivers: dict[Wire, _Cell] = {}
    for name, cell in module["cells"].items():
        path, wires = cell["attributes"].get("hdlname", name).split(), cell["connections"]
        if cell["type"] == "$scopeinfo":
            sources[".".join(path)] = _source(cell["attributes"]["module_src"])
            continue
        if cell["type"] not in _KINDS or wires.get("C", clock) != clock:
            raise NetlistError(
                f"{design.name}: {name} ({cell['type']}) is neither a logic gate nor a flip-flop "
                "on the rising edge of the unit's clock"
            )
        pins = [wires[pin][0] for pin in "ABD" if pin in wires]
        stage = ".".join(path[:-1]) or design.top
        drivers[(wires.get("Y") or wires["Q"])[0]] = _Cell(_KINDS[cell["type"]], pins, stage)
        for pin in pins:  # A constant gate belongs to the stage of the first cell that reads it.
            if pin in _CONSTANTS:
                drivers.setdefault(pin, _Cell(_CONSTANTS[pin], [], stage))
    for wire, kind in _CONSTANTS.items():
        drivers.setdefault(wire, _Cell(kind, [], PORT_STAGE))
    return drivers, sources


def _in_order(
    unit: str, drivers: dict[Wire, _Cell], inputs: list[Wire], outputs: list[Wire]
) -> dict[Wire, _Cell]:
    """Return the inputs and the cells that the outputs depend on, in the netlist's order."""
    cells = drivers | {wire: _Cell("input", [], PORT_STAGE) for wire in inputs}

    def holds_state(wire: Wire) -> bool:
        if wire not in cells:
            raise NetlistError(f"{unit}: an output depends on a net that nothing drives")
        return cells[wire].kind == "dff"

    order = topological_order(outputs, lambda wire: cells[wire].pins, holds_state, first=inputs)
    return {wire: cells[wire] for wire in order}


def _read_module(design: BuiltInDesign, module: Json) -> Netlist:
    """Build the netlist from the flattened top module of Yosys's JSON."""

    def wires_of(buses: Sequence[Bus]) -> list[Wire]:
        return [wire for bus in buses for wire in module["ports"][bus.port]["bits"]]

    drivers, sources = _read_cells(design, module)
    cells = _in_order(design.name, drivers, wires_of(design.inputs), wires_of(design.outputs))
    net_of = {wire: net for net, wire in enumerate(cells)}

    def ports_of(buses: Sequence[Bus]) -> Iterator[Port]:
        for bus in buses:
            nets = tuple(net_of[wire] for wire in wires_of([bus]))
            width = len(nets) // len(bus.columns)
            for index, column in enumerate(bus.columns):
                column_nets = nets[index * width : (index + 1) * width]
                yield Port(name=column, nets=column_nets, role=bus.role, format=bus.format)

    stage_names = dict.fromkeys(cell.stage for cell in cells.values())
    stages = {name: index for index, name in enumerate(stage_names)}
    return Netlist(
        unit=design.name,
        kinds=tuple(cell.kind for cell in cells.values()),
        fanin=tuple(tuple(net_of[pin] for pin in cell.pins) for cell in cells.values()),
        stage_of=tuple(stages[cell.stage] for cell in cells.values()),
        stages=tuple(Stage(name=name, source=sources[name]) for name in stages),
        inputs=tuple(ports_of(design.inputs)),
        outputs=tuple(ports_of(design.outputs)),
    )
