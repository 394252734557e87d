"""A circuit as flat arrays of gates.

Gate `n` drives net `n`, so one number names both. The input bits come first, as gates of kind
"input", in port order and least significant bit first. A logic gate follows all that it reads.
A flip-flop ("dff") may read any net; it starts at 0, and all share one clock, which is not a net.

    kinds[n]     "and", "not", ...
    fanin[n]     the nets on its pins, in pin order
    stage_of[n]  an index into `stages`
    names[n]     what the user's source calls the net, or ""; built-in units have no names

A *vector* is one value for all input bits, in that order; output bits are numbered the same way.
"""

import functools
import json
import re
from dataclasses import dataclass

from stuckat.core.errors import NetlistError
from stuckat.core.files.atomic import digest
from stuckat.core.formats import Format, Integer, number_format

# The least and the most pins that each kind of gate has.
_MANY = 1 << 16
PINS = {
    **dict.fromkeys(("input", "zero", "one"), (0, 0)),
    **dict.fromkeys(("buf", "not", "dff"), (1, 1)),
    **dict.fromkeys(("and", "nand", "or", "nor", "xor", "xnor"), (2, _MANY)),
}
REVISION_DIGITS = 6
PORT_STAGE = "ports"  # holds the input bits
MAX_GATES = 500_000
MAX_PORT_BITS = 8_192  # of all inputs, and of all outputs


@dataclass(frozen=True, slots=True, kw_only=True)
class Port:
    """A named group of nets. Its role, if it has one, tells the extractor what it means:

    a, b, addend   a multiplier's operands, and the sum that it adds to
    valid          the operands count in this cycle
    row            which row of the unit's grid the results come from
    reset, reset_n a reset, active high or low
    result         data: one number of `format`, or several side by side
    data           any other output that must be right; one without a role may change harmlessly
    alarm, alarm_n the unit reports an error, with a 1 or with a 0
    """

    name: str
    nets: tuple[int, ...]  # least significant first
    role: str | None = None
    format: str | None = None

    @property
    def width(self) -> int:
        return len(self.nets)


@dataclass(frozen=True, slots=True, kw_only=True)
class Stage:
    """An RTL instance. In a user's design, the part of one that comes from one source line."""

    name: str  # the instance's path
    source: str = ""  # file:line

    @property
    def kind(self) -> str:
        """The last name of the path, which the copies of a stage in an array share."""
        return self.name.rpartition(".")[2]


def check_size(design: str, *, gates: int = 0, inputs: int = 0, outputs: int = 0) -> None:
    """Refuse a design that is past a limit, as soon as a count or a low estimate is known."""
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
    """Make a module's or a file's name fit for IDs and file names."""
    return re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[:60] or "design"


@dataclass(frozen=True, kw_only=True, eq=False)
class Netlist:
    unit: str
    kinds: tuple[str, ...]
    fanin: tuple[tuple[int, ...], ...]
    stage_of: tuple[int, ...]
    stages: tuple[Stage, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # Generated code indexes memory with these numbers, and they may come from a file.
        if not len(self) == len(self.fanin) == len(self.stage_of) == len(self.names or self.kinds):
            raise NetlistError(f"{self.unit}: the gate arrays differ in length")
        for net, (kind, pins) in enumerate(zip(self.kinds, self.fanin, strict=True)):
            if kind not in PINS or not PINS[kind][0] <= len(pins) <= PINS[kind][1]:
                raise NetlistError(f"{self.unit}: n{net} is a {kind!r} gate with {len(pins)} pins")
            limit = len(self) if kind == "dff" else net
            if not all(0 <= pin < limit for pin in pins):
                raise NetlistError(f"{self.unit}: n{net} reads a net that does not precede it")
        declared = [net for port in self.inputs for net in port.nets]
        actual = [net for net, kind in enumerate(self.kinds) if kind == "input"]
        if not declared or not declared == actual == list(range(len(actual))):
            raise NetlistError(f"{self.unit}: the input ports must be the first nets, in order")
        if not self.output_nets or not all(0 <= net < len(self) for net in self.output_nets):
            raise NetlistError(f"{self.unit}: it needs outputs, each driven by one of its nets")

    def __len__(self) -> int:
        """Count the nets, inputs included."""
        return len(self.kinds)

    @functools.cached_property
    def input_bits(self) -> int:
        return sum(port.width for port in self.inputs)

    @functools.cached_property
    def output_nets(self) -> tuple[int, ...]:
        return tuple(net for port in self.outputs for net in port.nets)

    @property
    def gate_count(self) -> int:
        return len(self) - self.input_bits

    @functools.cached_property
    def flip_flops(self) -> tuple[int, ...]:
        return tuple(net for net, kind in enumerate(self.kinds) if kind == "dff")

    @functools.cached_property
    def operands(self) -> list[Port]:
        """Each number among the inputs, as a port of its own. Roles share a port evenly."""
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
        return next((port.format for port in self.ports_with("a") + self.operands), None)

    def ports_with(self, role: str) -> list[Port]:
        plain = [port for port in self.inputs if not port.format]
        return [port for port in (*self.operands, *plain, *self.outputs) if port.role == role]

    def output_bits(self, role: str) -> list[int]:
        """Number the bits of the outputs that have a role."""
        roles = [port.role for port in self.outputs for _ in port.nets]
        return [bit for bit, each in enumerate(roles) if each == role]

    @property
    def result_nets(self) -> list[int]:
        return [self.output_nets[bit] for bit in self.output_bits("result")]

    @property
    def idle_resets(self) -> dict[int, int]:
        """Each reset's net, with its value while it does not act."""
        roles = enumerate(("reset", "reset_n"))
        return {port.nets[0]: idle for idle, role in roles for port in self.ports_with(role)}

    @functools.cached_property
    def alarms(self) -> list[tuple[int, int]]:
        """Each alarm's output bit, with its value while all is well."""
        roles = enumerate(("alarm", "alarm_n"))
        return [(bit, quiet) for quiet, role in roles for bit in self.output_bits(role)]

    @functools.cached_property
    def result_numbers(self) -> Format | Integer | None:
        """The results' format. Without one, all data bits together are the result."""
        names = {str(port.format) for port in self.ports_with("result")}
        if len(names) > 1:
            raise NetlistError(f"{self.unit}: its results must share one number format")
        return number_format(names.pop()) if names else None

    @property
    def result_format(self) -> Format:
        """The same, for a unit that is known to compute in floating point."""
        assert isinstance(self.result_numbers, Format)
        return self.result_numbers

    @functools.cached_property
    def result_words(self) -> list[list[int]]:
        """The output bits of each number in a result: the columns of the unit's grid."""
        if self.result_numbers is None:
            return [self.output_bits("data")]
        bits, width = self.output_bits("result"), self.result_numbers.width
        return [bits[start : start + width] for start in range(0, len(bits), width)]

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of results that the unit computes or holds."""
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
        feeds = [kind == "dff" for kind in self.kinds]
        for flip_flop in self.flip_flops:  # these may read later nets, which the sweep has passed
            feeds[self.fanin[flip_flop][0]] = True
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
        """Hash the gates, their stages' names and the ports. IDs depend on it: never change it."""
        stages = [self.stages[stage].name for stage in self.stage_of]
        inputs, outputs = (
            [(port.name, port.nets, port.role, port.format) for port in ports]
            for ports in (self.inputs, self.outputs)
        )
        return digest(json.dumps([self.kinds, self.fanin, stages, inputs, outputs]))

    @property
    def revision(self) -> str:
        return self.digest[:REVISION_DIGITS]

    @property
    def name(self) -> str:
        """The unit and its revision, such as `fma_bf16.3fa9c1`: the start of its faults' IDs."""
        return f"{self.unit}.{self.revision}"
