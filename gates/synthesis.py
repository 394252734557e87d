"""Mapping RTL to gates with Yosys, keeping each gate's stage."""

import importlib.metadata
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stuckat.core.errors import NetlistError, require_extra
from stuckat.core.progress import progress
from stuckat.gates.netlist import Netlist, Port, Stage
from stuckat.gates.units import Design

# Without multiplexer cells, the faults inside a multiplexer are on the list too.
_LIBRARY = ("AND", "NAND", "OR", "NOR", "XOR", "XNOR")
_KINDS = {f"$_{name}_": name.lower() for name in (*_LIBRARY, "NOT", "BUF")}
_CONSTANTS = {"0": "zero", "1": "one"}
PORT_STAGE = "ports"

# An error in Yosys ends the interpreter, so it gets one of its own.
_RUN_PASSES = """
import sys
from pyosys import libyosys
design = libyosys.Design()
for command in sys.argv[1:]:
    libyosys.run_pass(command, design)
"""

Json = dict[str, Any]


def yosys_version() -> str:
    return importlib.metadata.version("pyosys")


def synthesise(design: Design) -> Netlist:
    """Map a design to two-input gates and inverters. Raises `NetlistError` if Yosys refuses it."""
    require_extra("rtl", "pyosys")
    with tempfile.TemporaryDirectory() as scratch, progress(f"{design.name}: mapping to gates"):
        sources = design.copy_sources(Path(scratch))
        parameters = [f"-G{name}={value:d}" for name, value in design.parameters.items()]
        passes = [
            " ".join(["read_slang --keep-hierarchy --top", design.top, *parameters, *sources]),
            # A module marked (* part_of_stage *) melts into its parent. The rest are stages.
            "setattr -mod -set keep_hierarchy 1 * A:part_of_stage %d",
            "flatten -noscopeinfo",
            # ABC forgets where a gate came from, so each instance is mapped before flattening.
            "synth -noabc",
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
        command = [sys.executable, "-c", _RUN_PASSES, *passes]
        run = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if run.returncode != 0:
            log = (run.stdout + run.stderr).splitlines()
            causes = [line for line in log if "error" in line.lower()] or log[-5:]
            raise NetlistError(f"Yosys could not map {design.name}: " + "\n".join(causes[:5]))
        modules = json.loads((Path(scratch) / "netlist.json").read_bytes())["modules"]
    return _read_module(design, modules[design.top])


def _source(attribute: str) -> str:
    """Turn Yosys's `folder/file.sv:2.8` into `file.sv:2`."""
    file, _, place = attribute.split("|")[0].rpartition(":")
    return f"{Path(file).name}:{place.split('.')[0]}"


def _read_module(design: Design, module: Json) -> Netlist:
    """Number the gates by a walk back from the outputs, so that Yosys's names do not matter."""
    top_source = _source(module["attributes"]["src"])
    sources = {PORT_STAGE: top_source, design.top: top_source}
    drivers: dict[int | str, tuple[str, list[int | str], str]] = {
        bit: (kind, [], design.top) for bit, kind in _CONSTANTS.items()
    }
    for name, cell in module["cells"].items():
        path = cell["attributes"].get("hdlname", name).split()
        if cell["type"] == "$scopeinfo":
            sources[".".join(path)] = _source(cell["attributes"]["module_src"])
        elif cell["type"] in _KINDS:
            wires = cell["connections"]
            pins = [wires[pin][0] for pin in ("A", "B") if pin in wires]
            drivers[wires["Y"][0]] = (_KINDS[cell["type"]], pins, ".".join(path[:-1]) or design.top)
        else:
            raise NetlistError(f"{design.name}: {name} is a {cell['type']}, not a logic gate")

    def bits_of(ports: Mapping[str, str]) -> list[int | str]:
        return [bit for port in ports.values() for bit in module["ports"][port]["bits"]]

    nets = {bit: net for net, bit in enumerate(bits_of(design.operands))}
    gates: list[tuple[str, tuple[int, ...], str]] = [("input", (), PORT_STAGE)] * len(nets)
    waiting = bits_of(design.results)[::-1]
    while waiting:
        bit = waiting.pop()
        if bit in nets:
            continue
        if bit not in drivers:
            raise NetlistError(f"{design.name}: an output depends on a net that nothing drives")
        kind, pins, stage = drivers[bit]
        if unnumbered := [pin for pin in pins if pin not in nets]:
            waiting += [bit, *reversed(unnumbered)]
        else:
            nets[bit] = len(gates)
            gates.append((kind, tuple(nets[pin] for pin in pins), stage))

    def ports_of(ports: Mapping[str, str]) -> tuple[Port, ...]:
        return tuple(
            Port(
                name=column,
                nets=tuple(nets[bit] for bit in module["ports"][port]["bits"]),
                format=design.format,
            )
            for column, port in ports.items()
        )

    kinds, fanin, stage_names = zip(*gates, strict=True)
    stages = {name: index for index, name in enumerate(dict.fromkeys(stage_names))}
    return Netlist(
        unit=design.name,
        kinds=kinds,
        fanin=fanin,
        stage_of=tuple(stages[name] for name in stage_names),
        stages=tuple(Stage(name=name, source=sources[name]) for name in stages),
        inputs=ports_of(design.operands),
        outputs=ports_of(design.results),
    )
