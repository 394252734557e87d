"""Running a user's RTL as it is written: the independent check of its mapping to gates."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from stuckat.cocotb_tb.build import Simulator, build_simulator
from stuckat.cocotb_tb.remote import Remote, Row
from stuckat.core.errors import ToolError
from stuckat.core.files import digest
from stuckat.gates.bits import Bits, from_ints, to_ints
from stuckat.gates.hdl.elaborate import escaped
from stuckat.gates.hdl.mapping import Mapped
from stuckat.gates.hdl.text import PARENTHESES, replace_code
from stuckat.gates.netlist import Port

_WRAPPER = "stuckat_wrapper"
_INPUTS, _CLOCK, _OUTPUTS = "vector_i", "clock_i", "response_o"
_READING = "reading_i"  # high in the half of a cycle in which the outputs are read
_OPTIONS = (
    *("-DSYNTHESIS", "--no-timing", "--no-assert", "--timescale", "1ns/1ns"),
    *("--x-assign", "0", "--x-initial", "0"),
    *("-Wno-lint", "-Wno-style", "-Wno-ENUMVALUE", "-Wno-BLKANDNBLK", "-Wno-PROCASSWIRE"),
)


def _slices(ports: Sequence[Port], vector: str) -> Iterator[tuple[Port, str]]:
    starts = itertools.accumulate((port.width for port in ports), initial=0)
    for port, start in zip(ports, starts, strict=False):
        yield port, f"{vector}[{start} +: {port.width}]"


def _idle_vector(mapped: Mapped) -> int:
    """Resets must not act before the first row."""
    ports = mapped.netlist.inputs
    return sum(1 << port.nets[0] for port in ports if mapped.asynchronous.get(port.name) == 0)


def _wrapper(mapped: Mapped, *, streamed: bool) -> str:
    """Give the design one input and one output vector. Only streaming reaches unpacked ports."""
    netlist = mapped.netlist
    inputs, outputs = netlist.input_bits, len(netlist.output_nets)
    lines: list[str] = []
    pins: list[str] = []
    for vector, ports in ((_INPUTS, netlist.inputs), (_OUTPUTS, netlist.outputs)):
        for port, bits in _slices(ports, vector):
            name, own = escaped(port.name), f"port{len(pins)}"
            pins.append(f".{name}({own if streamed else bits})")
            if streamed:
                stream = f"{{>>{{{own}}}}}"
                target, value = (stream, bits) if vector == _INPUTS else (bits, stream)
                lines.append(f"  var type(dut.{name}) {own}; assign {target} = {value};")
    if mapped.clock:
        pins.append(f".{escaped(mapped.clock)}({_CLOCK})")
    settings = ", ".join(f".{name}({value})" for name, value in mapped.staged.parameters.items())
    return "\n".join(
        [
            f"module {_WRAPPER};",
            f"  logic [{inputs - 1}:0] {_INPUTS} = {inputs}'h{_idle_vector(mapped):x};",
            f"  logic {_CLOCK} = 1'b{mapped.falling_edge:d};",
            f"  logic {_READING} = 1'b0;",
            f"  logic [{outputs - 1}:0] {_OUTPUTS};",
            *lines,
            f"  {escaped(mapped.top)} #({settings}) dut (",
            ",\n".join(f"    {pin}" for pin in pins),
            "  );",
            "endmodule\n",
        ]
    )


def _also_on_levels(block: re.Match[str]) -> str:
    """An asynchronous reset acts for as long as it is active, but Verilog sees only its edge: not
    one that is active from power-up, nor a set that outlasts a reset."""
    events = re.split(r"\bor\b|,", block[1][1:-1].replace("\\\n", " ").replace("\n", " "))
    edges = [re.fullmatch(r"\s*(pos|neg)edge\b(.*)", event) for event in events]
    if len(edges) < 2 or not all(edges) or re.search(r"\biff\b", block[1]):
        return block[0]
    # The clock is idle while outputs are read, so its own term never fires.
    active = " || ".join(f"{'!' * (edge[1] == 'neg')}({edge[2]} )" for edge in edges if edge)
    return f"{block[0][:-1]} or posedge ({_WRAPPER}.{_READING} && ({active})))"


def _for_simulation(_: str, text: str) -> str:
    text = re.sub(rf"\balways(?:_ff)?\s*@\s*({PARENTHESES})", _also_on_levels, text)
    # Random inputs trip a design's own checks, which must not end the run.
    return replace_code(r"\$(?:finish|stop|fatal|error)\b", "$info", text)


def _build(mapped: Mapped, *, streamed: bool = False) -> Simulator:
    staged, wrapper = mapped.staged, _wrapper(mapped, streamed=streamed)

    def write(folder: Path) -> list[str]:
        staged.write(folder, _for_simulation)
        (folder / "wrapper.sv").write_bytes(wrapper.encode())
        models = [word for name in staged.cell_models for word in ("-v", name)]
        return [*_OPTIONS, *staged.files, "wrapper.sv", *models]

    try:
        return build_simulator(
            title=f"{mapped.top}: compiling the RTL with Verilator",
            key=digest(
                json.dumps([staged.texts, staged.files]), wrapper, Path(__file__).read_bytes()
            ),
            top=_WRAPPER,
            ports=[_INPUTS, _CLOCK, _READING, _OUTPUTS],
            write=write,
        )
    except ToolError as error:
        if not streamed and re.search(r"port which is an array|g\+\+ could not", str(error)):
            return _build(mapped, streamed=True)
        reason = staged.in_users_terms(str(error))
        if mapped.sources.liberty and "MODMISSING" in reason:
            reason += "\nVerilator cannot read Liberty files; give the cells' Verilog models too"
        raise ToolError(reason) from None


def simulate_user_rtl(mapped: Mapped, chunks: Iterable[Bits]) -> Iterator[Bits]:
    """Yield the RTL's outputs for each chunk of the netlist's input vectors.

    A row is a cycle, read just before the clock's active edge. Raises `ToolError`, with
    Verilator's reason, if it cannot take the design.
    """
    idle = int(mapped.falling_edge)
    phases = [(idle, 1), (1 - idle, 0)] if mapped.clock else [(idle, 1)]
    with (
        Remote(_build(mapped), [_INPUTS, _CLOCK, _READING], [_OUTPUTS]) as remote,
        remote.connect() as apply,
    ):
        apply([(_idle_vector(mapped), idle, 0)])
        for bits in chunks:
            rows: list[Row] = [(vector, *phase) for vector in to_ints(bits) for phase in phases]
            readings = apply(rows)[:: len(phases)]
            yield from_ints([value for (value,) in readings], len(mapped.netlist.output_nets))
