"""Running a user's RTL in Verilator, as the independent check of its mapping to gates.

The design is put in a wrapper that has one input vector and one output vector, whose bits are in
the same order as the netlist's input and output bits. `extractor/user_design/rtl_check.py` calls
`simulate_user_rtl`, and compares the outputs with the netlist's.
"""

import inspect
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from stuckat.cocotb_tb.user_rtl.clock_edits import STARTED
from stuckat.cocotb_tb.user_rtl.preparation import disarmed, write_for_verilator
from stuckat.cocotb_tb.verilator.build import Simulator, build_simulator
from stuckat.cocotb_tb.verilator.remote import Remote, Row
from stuckat.core.errors import ToolError
from stuckat.core.files.atomic import digest
from stuckat.gates.hdl.mapping.elaborate import escaped, file_arguments
from stuckat.gates.hdl.mapping.flow import MappedDesign
from stuckat.gates.hdl.source.text import as_ascii, decode_names
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import Bits, from_ints, to_ints

_WRAPPER = "stuckat_wrapper"
_INPUTS, _CLOCK, _OUTPUTS = "vector_i", "clock_i", "response_o"
_READING = "reading_i"  # high in the part of a cycle in which the outputs are read
# `--bbox-sys` makes Verilator skip the system tasks that `disarmed` has renamed.
_IGNORE_NON_HARDWARE = ("--bbox-sys", "--no-timing", "--no-assert", "--timescale", "1ns/1ns")
_X_IS_ZERO = ("--x-assign", "0", "--x-initial", "0")
_NO_WARNINGS = ("-Wno-lint", "-Wno-style", "-Wno-ENUMVALUE", "-Wno-BLKANDNBLK", "-Wno-PROCASSWIRE")
_OPTIONS = (*_IGNORE_NON_HARDWARE, *_X_IS_ZERO, *_NO_WARNINGS)


def _slices(ports: Sequence[Port], vector: str) -> Iterator[tuple[Port, str]]:
    """Yield each port, with the Verilog that selects its bits from `vector`."""
    starts = itertools.accumulate((port.width for port in ports), initial=0)
    for port, start in zip(ports, starts, strict=False):
        yield port, f"{vector}[{start} +: {port.width}]"


def _idle_vector(mapped: MappedDesign) -> int:
    """Return the inputs to drive before the first cycle, with no asynchronous reset active."""
    ports = mapped.netlist.inputs
    return sum(1 << port.nets[0] for port in ports if mapped.asynchronous.get(port.name) == 0)


def _phases(mapped: MappedDesign) -> list[tuple[int, int]]:
    """List the parts of a cycle: the clock's level in each, and the level of `_READING`.

    The inputs change as the first part begins. Where gates or latches read the clock, that must be
    just after the active edge, as it is in the netlist. `_READING` is then high in both phases of
    the clock, once the edge has passed. The outputs are always those of the last but one part, or
    of the only one.
    """
    idle = int(mapped.falling_edge)
    if mapped.netlist.clock is not None:
        return [(1 - idle, 1), (idle, 0), (idle, 1), (1 - idle, 0)]
    return [(idle, 1), (1 - idle, 0)] if mapped.clock else [(idle, 1)]


def _wrapper(mapped: MappedDesign, *, streamed: bool) -> str:
    """Write a module that gives the design one input vector and one output vector.

    With `streamed`, each port is connected through the streaming operator `{>>{...}}`, which is the
    only way to reach a port that is an unpacked array.
    """
    netlist = mapped.netlist
    inputs, outputs = netlist.input_bits, len(netlist.output_nets)
    lines: list[str] = []
    pins: list[str] = []
    for vector, ports in ((_INPUTS, netlist.inputs), (_OUTPUTS, netlist.outputs)):
        for port, bits in _slices(ports, vector):
            name, variable = escaped(port.name), f"port{len(pins)}"
            pins.append(f".{name}({variable if streamed else bits})")
            if streamed:
                stream = f"{{>>{{{variable}}}}}"
                target, value = (stream, bits) if vector == _INPUTS else (bits, stream)
                lines.append(f"  var type(dut.{name}) {variable}; assign {target} = {value};")
    pins += [f".{escaped(port)}({_CLOCK})" for port in mapped.clocks]
    settings = ", ".join(f".{name}({value})" for name, value in mapped.staged.parameters.items())
    return "\n".join(
        [
            f"module {_WRAPPER};",
            f"  logic [{inputs - 1}:0] {_INPUTS} = {inputs}'h{_idle_vector(mapped):x};",
            f"  logic {_CLOCK} = 1'b{_phases(mapped)[0][0]};",
            f"  logic {_READING} = 1'b0;",
            f"  logic has_read = 1'b0; always @(posedge {_READING}) has_read <= 1'b1;",
            f"  wire {STARTED} = has_read | {_READING};",
            f"  logic [{outputs - 1}:0] {_OUTPUTS};",
            *lines,
            f"  {escaped(mapped.top)} #({settings}) dut (",
            ",\n".join(f"    {pin}" for pin in pins),
            "  );",
            "endmodule\n",
        ]
    )


def _build(mapped: MappedDesign, *, streamed: bool = False) -> Simulator:
    """Build the simulator, first with plain connections, and with streamed ones if those fail."""
    staged, wrapper = mapped.staged, _wrapper(mapped, streamed=streamed)

    def write(folder: Path) -> list[str]:
        write_for_verilator(mapped, folder, reading=f"{_WRAPPER}.{_READING}")
        (folder / "wrapper.sv").write_text(disarmed(as_ascii(wrapper)), encoding="ascii")
        return [*_OPTIONS, *file_arguments(staged), "wrapper.sv"]

    # The cache's key includes our own code that prepares the text, since the build depends on it.
    packages = (Path(__file__).parents[1], Path(inspect.getfile(MappedDesign)).parents[1])
    code = (file.read_bytes() for folder in packages for file in sorted(folder.rglob("*.py")))
    try:
        return build_simulator(
            title=f"{mapped.top}: compiling the RTL with Verilator",
            key=digest(json.dumps([staged.texts, staged.files]), wrapper, *code),
            top=_WRAPPER,
            ports=[_INPUTS, _CLOCK, _READING, _OUTPUTS],
            write=write,
        )
    except ToolError as error:
        if not streamed and re.search(r"port which is an array|g\+\+ could not", str(error)):
            return _build(mapped, streamed=True)
        reason = staged.in_users_terms(decode_names(str(error)))
        if mapped.sources.liberty and "MODMISSING" in reason:
            reason += "\nVerilator cannot read Liberty files; give the cells' Verilog models too"
        raise ToolError(reason) from None


def simulate_user_rtl(mapped: MappedDesign, chunks: Iterable[Bits]) -> Iterator[Bits]:
    """Yield the outputs of a user's RTL, for each chunk of input vectors.

    Args:
        mapped: The design.
        chunks: Rows of the netlist's input bits. If the design has a clock, each row is one cycle,
            and its outputs are read just before the clock's active edge.

    Raises:
        ToolError: Verilator cannot build the design. The message gives its reason.
    """
    phases = _phases(mapped)
    read = max(len(phases) - 2, 0)
    with (
        Remote(_build(mapped), [_INPUTS, _CLOCK, _READING], [_OUTPUTS]) as remote,
        remote.connect() as apply,
    ):
        apply([(_idle_vector(mapped), phases[0][0], 0)])
        for bits in chunks:
            rows: list[Row] = [(vector, *phase) for vector in to_ints(bits) for phase in phases]
            readings = apply(rows)[read :: len(phases)]
            yield from_ints([value for (value,) in readings], len(mapped.netlist.output_nets))
