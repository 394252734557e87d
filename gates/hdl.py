"""Mapping a user's Verilog or SystemVerilog to a netlist."""

import dataclasses
import json
from dataclasses import dataclass

from stuckat.core.errors import NetlistError
from stuckat.core.files import digest, scratch_folder
from stuckat.gates.netlist import Netlist, unit_name
from stuckat.gates.sources import Sources
from stuckat.gates.synthesis import run_yosys, synthesise, yosys_version
from stuckat.gates.units import Bus, Design


@dataclass(frozen=True, slots=True, kw_only=True)
class Mapped:
    netlist: Netlist
    sources: Sources
    top: str
    clock: str | None
    mapped_by: str
    source_digest: str


def map_design(sources: Sources) -> Mapped:
    with scratch_folder() as scratch:
        (scratch / "all.sv").write_bytes(b"\n".join(path.read_bytes() for path in sources.files))
        run = run_yosys(["read_slang all.sv", "write_json out.json"], scratch)
        if run.returncode != 0:
            raise NetlistError(run.stdout[-500:])
        top, module = json.loads((scratch / "out.json").read_bytes())["modules"].popitem()
    clock = sources.clock or ("clk" if "clk" in module["ports"] else None)
    inputs, outputs = (
        tuple(
            Bus(port=name, columns=(name,), role=None, format=None)
            for name, port in module["ports"].items()
            if port["direction"] == direction and name != clock
        )
        for direction in ("input", "output")
    )
    design = Design(
        name=unit_name(top),
        family="",
        format="",
        top=top,
        sources=sources.files,
        parameters={},
        inputs=inputs,
        outputs=outputs,
        clock=clock,
    )
    netlist = synthesise(design)
    return Mapped(
        netlist=dataclasses.replace(netlist, names=("",) * len(netlist)),
        sources=sources,
        top=top,
        clock=clock,
        mapped_by=f"Yosys {yosys_version()}",
        source_digest=digest(*(path.read_bytes() for path in sources.files)),
    )
