"""List a design's ports as a simulator names them, so that they can be found in a waveform.

The netlist's own ports are not enough for that. It has no clock, no tied input and no names for the
parts of an array or a struct, and a built-in unit's netlist splits and renames its ports.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stuckat.extractor.user_design.loading import UserDesign
from stuckat.gates.hdl.built_in_units import BuiltInDesign, Bus
from stuckat.gates.netlist.graph import CLOCK_NAMES, Netlist, Port

BitNames = Mapping[
    str, Sequence[str]
]  # for each port, its bits as in `rows[2].valid`, lowest first


@dataclass(frozen=True, slots=True, kw_only=True)
class Interface:
    """The ports to look for in a waveform.

    Attributes:
        unit: The design's name.
        inputs: The inputs, whose bits are in the order of the netlist's.
        outputs: The outputs, likewise.
        tied: The inputs that are held at a constant, and that some gate reads.
        clocks: The ports of the clock. Without any, a vector lasts until an input changes.
        other_clock_names: For a circuit that does not name its clock, what the clock may be called,
            in lower case.
        falling_edge: Whether a cycle ends at the clock's falling edge.
        asynchronous: The active level of each input that resets flip-flops without the clock.
    """

    unit: str
    inputs: BitNames
    outputs: BitNames
    tied: BitNames = field(default_factory=dict)
    clocks: Sequence[str] = ()
    other_clock_names: frozenset[str] = frozenset()
    falling_edge: bool = False
    asynchronous: Mapping[str, int] = field(default_factory=dict)

    @property
    def sampled(self) -> BitNames:
        """The ports whose values make up a sample, in the order of their bits there."""
        return {**self.inputs, **self.outputs, **self.tied}


def _vector(name: str, width: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(width)] if width > 1 else [name]


def _buses(buses: Sequence[Bus], ports: Sequence[Port]) -> BitNames:
    widths = {port.name: port.width for port in ports}
    return {bus.port: _vector(bus.port, sum(map(widths.__getitem__, bus.columns))) for bus in buses}


def interface_of(design: UserDesign | BuiltInDesign, netlist: Netlist) -> Interface:
    """List the ports that a recording of `design` has, for those that `netlist` has kept."""
    if isinstance(design, BuiltInDesign):
        return Interface(
            unit=netlist.unit,
            inputs=_buses(design.inputs, netlist.inputs),
            outputs=_buses(design.outputs, netlist.outputs),
            clocks=[design.clock] if design.clock else [],
        )
    mapped = design.mapped
    if mapped is None:
        inputs, outputs = (
            {port.name: _vector(port.name, port.width) for port in ports}
            for ports in (netlist.inputs, netlist.outputs)
        )
        taken = {name.lower() for name in (*inputs, *outputs)}
        clock_names = sorted((CLOCK_NAMES | {"ck"}) - taken, key=lambda name: name != "clk")
        return Interface(
            unit=netlist.unit,
            inputs=inputs,
            outputs=outputs,
            clocks=clock_names[:1] if netlist.flip_flops else [],
            other_clock_names=frozenset(clock_names if netlist.flip_flops else ()),
        )
    names = mapped.port_bit_names
    inputs = {port.name: list(names[port.name]) for port in netlist.inputs}
    return Interface(
        unit=netlist.unit,
        inputs=inputs,
        outputs={port.name: names[port.name] for port in netlist.outputs},
        tied={
            port.name: names[port.name]
            for port in mapped.netlist.inputs
            if port.name not in inputs and any(mapped.netlist.fanout[net] for net in port.nets)
        },
        clocks=mapped.clocks,
        falling_edge=mapped.falling_edge,
        asynchronous={name: level for name, level in mapped.asynchronous.items() if name in inputs},
    )
