"""`Netlist`: a circuit as flat arrays of gates, with its ports and stages.

A netlist is mapped from RTL by `gates/hdl/`, or read from a `.bench` file. Fault simulation, the
signature database and the injector all work from it. A *unit* is the design that it describes, and
a *stage* is a named part of that design's RTL, such as `multiply` or `round`.

Gate `n` drives net `n`, so one number names both. The input bits come first, as gates of kind
"input", in port order and least significant bit first. A logic gate comes after every net that it
reads, but a flip-flop or a latch may read any net. All of those start at 0.

A plain flip-flop ("dff") stores its pin at the end of each cycle, and in most netlists the clock is
not a net at all. It is one only in a design with clock gates, latches or both clock edges, which
has these further kinds. `clocking.py` says how time passes in such a netlist.

    clock, clock_n      the clock. A cycle ends when it rises, or for "clock_n" when it falls
    latch               passes pin 0 while pin 1 is 1, and holds its value otherwise
    dff_rise, dff_fall  stores pin 0 at that edge of pin 1. If it has a pin 2, its asynchronous
                        reset, it also stores pin 0 at the end of a cycle in which that pin is 1
    dff_rise_n, ...     the same, with a pin 2 that is active at 0

A *vector* is one value for all input bits, in the order of their nets. Output bits are likewise
numbered in port order, least significant bit first.
"""

import functools
import json
import re
from dataclasses import dataclass

from stuckat.core.errors import NetlistError
from stuckat.core.files.atomic import digest
from stuckat.core.formats import Format, IntegerFormat, number_format

_MANY = 1 << 16
CLOCK_KINDS = ("clock_n", "clock")  # by the level that the clock takes at the end of a cycle
# The flip-flops with a clock pin: the level that the pin takes at their edge, and the active level
# of their asynchronous reset.
EDGE_KINDS = {"dff_rise": (1, 1), "dff_fall": (0, 1), "dff_rise_n": (1, 0), "dff_fall_n": (0, 0)}
STATE_KINDS = frozenset({"dff", "latch", *EDGE_KINDS})
# The kinds of gate, each with the least and the greatest number of input pins that it may have.
PINS = {
    **dict.fromkeys(("input", "zero", "one", *CLOCK_KINDS), (0, 0)),
    **dict.fromkeys(EDGE_KINDS, (2, 3)),
    "latch": (2, 2),
    **dict.fromkeys(("buf", "not", "dff"), (1, 1)),
    **dict.fromkeys(("and", "nand", "or", "nor", "xor", "xnor"), (2, _MANY)),
}
REVISION_DIGITS = 6  # how many hex digits of a netlist's digest name its revision
PORT_STAGE = "ports"  # the name of the stage that the input bits belong to
CLOCK_NAMES = {"clk", "clk_i", "clock"}  # what a clock is usually called
MAX_GATES = 500_000
MAX_PORT_BITS = 8_192  # for all inputs together, and again for all outputs together


@dataclass(frozen=True, slots=True, kw_only=True)
class Port:
    """A named group of nets: one input or output of a netlist.

    Attributes:
        name: The name that options and the columns of a CSV use for the port.
        nets: Its nets, least significant bit first.
        role: What the port is for, or None. If an output has no role, as a status flag has none, a
            fault may change it without making the unit's answer wrong. The roles are:

            a, b, addend    a multiplier's operands, and the sum that it adds to
            valid           an input that says that the operands count in this cycle
            valid, valid_n  an output that says when data is read; `valid.py` has the details
            row             selects the row of an array or a memory that the outputs show
            reset, reset_n  a reset, active high or active low
            result          an output that holds one number, or several side by side
            data            any other output that must be right
            corrected       the unit has corrected an error; like a status flag, it may change
            alarm, alarm_n  the unit reports an error, with a 1 or with a 0
        format: The name of the number format of its values, or None for plain bits.
    """

    name: str
    nets: tuple[int, ...]
    role: str | None = None
    format: str | None = None

    @property
    def width(self) -> int:
        return len(self.nets)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    """A group of gates by which faults are reported.

    In a built-in unit, a stage is an RTL instance. In a user's design, it is the part of an
    instance that comes from one source line.
    """

    name: str  # the instance's path
    source: str = ""  # where the stage is written, as file:line

    @property
    def kind(self) -> str:
        """The last part of the instance's path. All copies of a stage in an array share it."""
        return self.name.rpartition(".")[2]


def check_size(design: str, *, gates: int = 0, inputs: int = 0, outputs: int = 0) -> None:
    """Refuse a design that is too large to simulate.

    Call this as soon as a count, or a low estimate of one, is known, so that the user does not
    wait while a design that will be refused is mapped to gates.

    Args:
        design: What the message calls the design.
        gates: The number of gates and flip-flops.
        inputs: The number of input bits.
        outputs: The number of output bits.

    Raises:
        NetlistError: A count is over `MAX_GATES` or `MAX_PORT_BITS`.
    """
    for count, limit, what in (
        (gates, MAX_GATES, "gates"),
        (inputs, MAX_PORT_BITS, "input bits"),
        (outputs, MAX_PORT_BITS, "output bits"),
    ):
        if count > limit:
            raise NetlistError(
                f"{design} has {count:,} {what} or more, and the limit is {limit:,}; "
                "take one block of it at a time, or make its parameters smaller"
            )


def unit_name(text: str) -> str:
    """Turn a module's or a file's name into one that is safe in fault IDs and file names."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[:60] or "design"


@dataclass(frozen=True, kw_only=True, eq=False)
class Netlist:
    """A circuit of gates and flip-flops. Creating a malformed one raises `NetlistError`.

    Attributes:
        unit: The design's name, with which its fault IDs start.
        kinds: For each gate, its kind: a key of `PINS`, such as "and".
        fanin: For each gate, the nets on its input pins, in pin order.
        stage_of: For each gate, an index into `stages`.
        stages: The stages that the gates belong to.
        inputs: The input ports, without the clock.
        outputs: The output ports.
        names: For each net, its name in the user's source, or "" if it has none. The tuple is
            empty for a built-in unit.
    """

    unit: str
    kinds: tuple[str, ...]
    fanin: tuple[tuple[int, ...], ...]
    stage_of: tuple[int, ...]
    stages: tuple[Stage, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # A netlist may come from a file, and compiled kernels use its net numbers as unchecked
        # memory indices, so every net number is checked here.
        if not len(self) == len(self.fanin) == len(self.stage_of) == len(self.names or self.kinds):
            raise NetlistError(f"{self.unit}: the gate arrays differ in length")
        for net, (kind, pins) in enumerate(zip(self.kinds, self.fanin, strict=True)):
            if kind not in PINS or not PINS[kind][0] <= len(pins) <= PINS[kind][1]:
                raise NetlistError(f"{self.unit}: n{net} is a {kind!r} gate with {len(pins)} pins")
            limit = len(self) if kind in STATE_KINDS else net
            if not all(0 <= pin < limit for pin in pins):
                raise NetlistError(f"{self.unit}: n{net} reads a net that does not precede it")
        if sum(map(self.kinds.count, CLOCK_KINDS)) > 1:
            raise NetlistError(f"{self.unit}: it has several clocks")
        if self.clock is None and not STATE_KINDS.intersection(self.kinds) <= {"dff"}:
            raise NetlistError(f"{self.unit}: it has latches or clock pins, but no clock")
        port_nets = [net for port in self.inputs for net in port.nets]
        input_gates = [net for net, kind in enumerate(self.kinds) if kind == "input"]
        if not port_nets or not port_nets == input_gates == list(range(len(input_gates))):
            raise NetlistError(f"{self.unit}: the input ports must be the first nets, in order")
        if not self.output_nets or not all(0 <= net < len(self) for net in self.output_nets):
            raise NetlistError(f"{self.unit}: it needs outputs, each driven by one of its nets")

    def __len__(self) -> int:
        """Count the nets, inputs included."""
        return len(self.kinds)

    @functools.cached_property
    def input_bits(self) -> int:
        """The number of input bits, which is the width of a vector."""
        return sum(port.width for port in self.inputs)

    @functools.cached_property
    def output_nets(self) -> tuple[int, ...]:
        """For each output bit, the net that drives it."""
        return tuple(net for port in self.outputs for net in port.nets)

    @property
    def gate_count(self) -> int:
        """The number of gates, with flip-flops and constants but without inputs."""
        return len(self) - self.input_bits

    @functools.cached_property
    def flip_flops(self) -> tuple[int, ...]:
        """The nets that flip-flops and latches drive, in rising order."""
        return tuple(net for net, kind in enumerate(self.kinds) if kind in STATE_KINDS)

    @functools.cached_property
    def clock(self) -> int | None:
        """The clock's net, or None if the netlist has only logic and plain flip-flops."""
        return next((self.kinds.index(kind) for kind in CLOCK_KINDS if kind in self.kinds), None)

    @functools.cached_property
    def operands(self) -> list[Port]:
        """The inputs that have a number format, split into one port for each number.

        An input may have several roles, which divide its bits equally, lowest bits first. For
        example, a 48-bit BF16 input with the role "a,b,addend" gives `a` in bits 15:0, `b` in bits
        31:16 and `addend` in bits 47:32.
        """
        numbers = []
        for port in (port for port in self.inputs if port.format):
            size, roles = number_format(str(port.format)).width, (port.role or "").split(",")
            numbers += [
                Port(
                    name=f"{port.name}[{low + size - 1}:{low}]" if port.width > size else port.name,
                    nets=port.nets[low : low + size],
                    role=roles[low * len(roles) // port.width] or None,
                    format=port.format,
                )
                for low in range(0, port.width, size)
            ]
        return numbers

    @property
    def operand_format(self) -> str | None:
        """The format of operand `a`, or else of the first input that has a format, or else None."""
        return next((port.format for port in self.ports_with("a") + self.operands), None)

    def ports_with(self, role: str) -> list[Port]:
        """List the ports that have a role. An input with a format is split as in `operands`."""
        plain = [port for port in self.inputs if not port.format]
        return [port for port in (*self.operands, *plain, *self.outputs) if port.role == role]

    def output_bits(self, role: str | None) -> list[int]:
        """List the positions, among all output bits, of those whose port has this role."""
        roles = [port.role for port in self.outputs for _ in port.nets]
        return [bit for bit, bit_role in enumerate(roles) if bit_role == role]

    @property
    def result_nets(self) -> list[int]:
        """The nets that drive the outputs whose role is "result"."""
        return [self.output_nets[bit] for bit in self.output_bits("result")]

    @property
    def idle_resets(self) -> dict[int, int]:
        """A map from each reset's net to its inactive level."""
        roles = enumerate(("reset", "reset_n"))
        return {port.nets[0]: idle for idle, role in roles for port in self.ports_with(role)}

    @functools.cached_property
    def alarms(self) -> list[tuple[int, int]]:
        """For each alarm bit, its position among the output bits and its level with no error."""
        roles = enumerate(("alarm", "alarm_n"))
        return [(bit, quiet) for quiet, role in roles for bit in self.output_bits(role)]

    @functools.cached_property
    def result_numbers(self) -> Format | IntegerFormat | None:
        """The format of the results, for any unit: floating-point, integer or None.

        It is None if no output has the role "result". All "data" bits together then count as one
        result, which has no format.
        """
        names = {str(port.format) for port in self.ports_with("result")}
        if len(names) > 1:
            raise NetlistError(f"{self.unit}: its results must share one number format")
        return number_format(names.pop()) if names else None

    @property
    def result_format(self) -> Format:
        """The same as `result_numbers`, but only for a unit whose results are floating-point.

        It asserts that they are, so that the caller need not handle an integer format or None.
        """
        assert isinstance(self.result_numbers, Format)
        return self.result_numbers

    @functools.cached_property
    def result_words(self) -> list[list[int]]:
        """For each number in the outputs, the positions of its bits among all output bits."""
        if self.result_numbers is None:
            return [self.output_bits("data")]
        bits, width = self.output_bits("result"), self.result_numbers.width
        return [bits[start : start + width] for start in range(0, len(bits), width)]

    @property
    def grid(self) -> tuple[int, int]:
        """How many rows and columns of results the unit computes or holds.

        The outputs show one row at a time, with a column for each entry of `result_words`.
        """
        return 2 ** sum(port.width for port in self.ports_with("row")), len(self.result_words)

    @functools.cached_property
    def readers(self) -> list[list[tuple[int, int]]]:
        """For each net, the (gate, pin) pairs that read it."""
        readers: list[list[tuple[int, int]]] = [[] for _ in self.kinds]
        for gate, pins in enumerate(self.fanin):
            for pin, net in enumerate(pins):
                readers[net].append((gate, pin))
        return readers

    @functools.cached_property
    def feeds_state(self) -> list[bool]:
        """For each gate, whether it is a flip-flop or has a path to one."""
        feeds = [kind in STATE_KINDS for kind in self.kinds]
        # A flip-flop may read a later net, which the backward sweep below would already have
        # passed, so the flip-flops' inputs are marked first.
        for flip_flop in self.flip_flops:
            for net in self.fanin[flip_flop]:
                feeds[net] = True
        for gate in reversed(range(len(self))):
            if feeds[gate]:
                for net in self.fanin[gate]:
                    feeds[net] = True
        return feeds

    @functools.cached_property
    def fanout(self) -> list[int]:
        """For each net, how many pins and output bits read it."""
        counts = [len(readers) for readers in self.readers]
        for net in self.output_nets:
            counts[net] += 1
        return counts

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the gates, their stages' names and the ports.

        Every fault ID depends on it, so what is hashed here must never change.
        """
        stages = [self.stages[stage].name for stage in self.stage_of]
        inputs, outputs = (
            [(port.name, port.nets, port.role, port.format) for port in ports]
            for ports in (self.inputs, self.outputs)
        )
        return digest(json.dumps([self.kinds, self.fanin, stages, inputs, outputs]))

    @property
    def revision(self) -> str:
        """The first digits of `digest`, which tell this netlist from others of the same unit."""
        return self.digest[:REVISION_DIGITS]

    @property
    def name(self) -> str:
        """The unit and its revision, such as `fma_bf16.3fa9c1`: the start of its faults' IDs."""
        return f"{self.unit}.{self.revision}"
