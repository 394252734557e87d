"""Finding a design's resets and their active levels, from its logic and its ports' names.

`mapping/flow.py` runs `ResetFinder` on a user's RTL, and `with_bench_resets` runs it on a netlist
in the ISCAS `.bench` format. The result is a list of `ResetFinding`s, and `doubts.py` asks the user
about the uncertain ones.

A level is 0 or 1. Inputs *force* a flip-flop if they fix its value, whatever the other inputs and
the earlier state are. A level of a port *clears* a flip-flop if three things hold:

1. Holding the port at that level forces the flip-flop to a constant, through any number of
   registers.
2. The other level does not force the flip-flop. This rules out the flip-flops of a reset
   synchroniser, which both levels force.
3. At the other level, the flip-flop can leave that constant. This rules out a bit of a register
   into which only that same constant is ever loaded.

An enable or a mask can clear flip-flops too, so the port's name counts as evidence as well.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stuckat.core.errors import OptionError
from stuckat.core.workers.progress import print_status
from stuckat.gates.hdl.resets.names import read_name
from stuckat.gates.netlist.constant_propagation import ConstantPropagator, NetValues
from stuckat.gates.netlist.graph import Netlist

ROLE_BY_LEVEL = ("reset_n", "reset")  # the role of a reset that is active at 0, and at 1

_LEVEL_NAMES = ("low", "high")
_MAX_CONDITIONS = 64  # how many other inputs are tried as the condition for a reset to act
# If both levels clear flip-flops, one counts as the active level only if it clears more than the
# other by at least this factor.
_CLEAR_MAJORITY = 4

Cleared = tuple[set[int], set[int]]  # the flip-flops that level 0 clears, and those that 1 clears


@dataclass(frozen=True, slots=True, kw_only=True)
class ResetFinding:
    """A port that is a reset, or looks like one.

    Attributes:
        port: The port's name.
        level: Its active level, or the best guess at it. With None, the port is driven as data.
        reason: The evidence, as a clause for messages. It is empty if the user gave the level.
        is_sure: False if the user must confirm the finding before a stimulus is generated.
        width: The port's width in bits.
    """

    port: str
    level: int | None
    reason: str = ""
    is_sure: bool = True
    width: int = 1


def _count_text(flip_flops: Collection[int]) -> str:
    return f"{len(flip_flops):,} flip-flop{'' if len(flip_flops) == 1 else 's'}"


class ResetFinder:
    """Finds resets by working out what each input port does to the design's flip-flops.

    Args:
        propagator: Propagates constants through the logic that reaches an output.
        inputs: The nets of each input port, except the clock.
        asynchronous: The ports that set or reset flip-flops asynchronously, with their active
            levels.
        memory_bits: The flip-flops of memories, which a reset is not expected to clear. The other
            flip-flops are called *registers* here.
    """

    def __init__(
        self,
        propagator: ConstantPropagator,
        inputs: Mapping[str, Sequence[int]],
        asynchronous: Mapping[str, int],
        memory_bits: Collection[int] = (),
    ) -> None:
        self._propagator, self._inputs, self._asynchronous = propagator, inputs, asynchronous
        self._registers = propagator.flip_flops.difference(memory_bits)
        self._used_ports = [
            port for port, nets in inputs.items() if any(net in propagator.readers for net in nets)
        ]
        self._one_bit_ports = [port for port in self._used_ports if len(inputs[port]) == 1]

    def _port_at(self, port: str, level: int) -> dict[int, int]:
        """Return the values that hold every bit of a port at a level."""
        return dict.fromkeys(self._inputs[port], level)

    def _forced_state(self, fixed: NetValues, edges: int | None = None) -> dict[int, int]:
        """Return the value of each flip-flop that is forced while the nets in `fixed` are held.

        The nets are held for `edges` clock edges or, with None, until nothing more is forced.
        """
        known = self._propagator.forced_nets(fixed, edges)
        return {net: known[net] for net in known.keys() & self._propagator.flip_flops}

    def _cleared(self, port: str, condition: NetValues | None = None) -> Cleared:
        """Return the flip-flops that each level of a port clears, while `condition` holds."""
        inputs = [{**(condition or {}), **self._port_at(port, level)} for level in (0, 1)]
        states = [self._forced_state(values) for values in inputs]

        def cleared_by(level: int) -> set[int]:
            state, other_state = states[level], states[1 - level]
            forced_only_here = state.keys() - other_state.keys()
            if not forced_only_here:
                return set()
            stuck = self._propagator.stuck_in_state(state | other_state, inputs[1 - level])
            return forced_only_here - stuck

        return cleared_by(0), cleared_by(1)

    def _feedback_registers(self, port: str, level: int) -> set[int]:
        """Return the registers that depend on their own past while the port is at a level."""
        forced = self._propagator.forced_nets(self._port_at(port, level))
        return self._propagator.feedback_flip_flops(forced) & self._registers

    def _cleared_in_any_mode(self, port: str) -> Cleared:
        """Return the flip-flops that each level clears, with another input's help if need be.

        A reset may act only together with a clock enable, or only outside a scan or test mode. So
        if the port clears nothing alone, the other one-bit inputs are held at each level in turn.
        """
        cleared = self._cleared(port)
        if any(cleared):
            return cleared
        others = [other for other in self._one_bit_ports if other != port][:_MAX_CONDITIONS]
        conditions = [self._port_at(other, level) for other in others for level in (0, 1)]
        low: set[int] = set()
        high: set[int] = set()
        for condition in conditions:
            cleared_while_low, cleared_while_high = self._cleared(port, condition)
            low |= cleared_while_low
            high |= cleared_while_high
        return low - high, high - low

    def _judge(self, port: str, *, named_by_user: bool = False) -> ResetFinding:
        """Find the active level of a port whose name suggests a reset, or that --reset names."""
        name, finding = read_name(port), functools.partial(ResetFinding, port=port)
        if port in self._asynchronous:
            level = self._asynchronous[port]
            if name.level in (None, level):
                return finding(level=level, reason="asynchronous")
            reason = (
                f"its name says active {_LEVEL_NAMES[1 - level]}, but it is an asynchronous reset "
                f"while {_LEVEL_NAMES[level]}"
            )
            return finding(level=level, reason=reason, is_sure=False)
        low, high = cleared = self._cleared_in_any_mode(port)
        # A name that marks no level, such as `rst`, suggests active high.
        expected = 1 if name.level is None else name.level
        if not low and not high:
            return self._judge_without_clearing(port, expected, named_by_user=named_by_user)
        level = expected if len(low) == len(high) else int(len(high) > len(low))
        most, fewest = cleared[level], cleared[1 - level]
        clears = f"it clears {_count_text(most)} while {_LEVEL_NAMES[level]}"
        if fewest and (level != expected or len(most) < _CLEAR_MAJORITY * len(fewest)):
            reason = f"{clears}, and {_count_text(fewest)} while {_LEVEL_NAMES[1 - level]}"
        elif name.level not in (None, level):
            reason = f"its name says active {_LEVEL_NAMES[expected]}, but {clears}"
        elif (
            name.is_reset and level != expected and self._feedback_registers(port, expected) - most
        ):
            # This may be an active-high reset with a debouncer, whose counter is cleared while
            # the reset is low.
            reason = f"its name suggests active high, but {clears}, and leaves other state as it is"
        else:
            return finding(level=level, reason=f"it clears {_count_text(most)}")
        return finding(level=level, reason=reason, is_sure=False)

    def _judge_without_clearing(
        self, port: str, expected: int, *, named_by_user: bool
    ) -> ResetFinding:
        """Judge a port that clears no flip-flop. `expected` is the level that its name suggests."""
        name, finding = read_name(port), functools.partial(ResetFinding, port=port)
        if not name.is_reset:
            raise OptionError(
                f"neither the logic nor the name shows the active level of the reset {port!r}; "
                f"write {port}=0 or {port}=1"
            )
        reason = "it is named like one, but neither level clears a flip-flop"
        if not (name.is_main_reset or named_by_user):
            return finding(level=None, reason=reason, is_sure=False)
        # A reset that loads a seed or a start address forces no flip-flop. It does cut feedback
        # loops. So the set of registers that are on a loop while it is active is a proper subset
        # of those that are on a loop while it is idle.
        active, idle = (self._feedback_registers(port, level) for level in (expected, 1 - expected))
        # A register that only copies the reset, as in `valid <= !rst`, does not count as cleared,
        # but the two levels then force different states.
        while_low, while_high = (self._forced_state(self._port_at(port, level)) for level in (0, 1))
        is_copied = while_low != while_high
        has_other_evidence = named_by_user or is_copied or name.level is not None
        if active < idle or (active == idle and has_other_evidence):
            return finding(level=expected, reason="by its name")
        return finding(level=expected, reason=reason, is_sure=False)

    @functools.cached_property
    def _ports_forcing_every_register(self) -> list[ResetFinding]:
        """The ports that force every register at one level but not at the other.

        Names play no part. If some ports do so at the first clock edge, the ports that take longer
        are left out.
        """
        needed = self._registers - self._propagator.constants.keys()
        if len(self._registers) < 2:
            return []
        direct, delayed = list[ResetFinding](), list[ResetFinding]()
        for port in self._one_bit_ports:
            levels = [
                level
                for level in (0, 1)
                if needed <= self._forced_state(self._port_at(port, level)).keys()
            ]
            if len(levels) != 1:
                continue
            finding = ResetFinding(port=port, level=levels[0], reason="it forces every register")
            if needed <= self._forced_state(self._port_at(port, levels[0]), edges=1).keys():
                # Accept the port only if some register reads another. Otherwise it is more likely
                # a mask on the data.
                if self._state_feeds_state:
                    direct.append(finding)
            elif self._feedback_registers(port, 1 - levels[0]):
                # This needs feedback, or the port might only mask the first stage of a pipeline.
                delayed.append(finding)
        return direct or delayed

    @functools.cached_property
    def _state_feeds_state(self) -> bool:
        """Whether some register has a path to a flip-flop."""
        worklist = list(self._registers)
        reached: set[int] = set()
        for net in worklist:
            new_readers = set(self._propagator.readers[net]) - reached
            worklist += new_readers
            reached |= new_readers
        return not reached.isdisjoint(self._propagator.flip_flops)

    def _inferred(self, *, need_names: bool) -> Iterator[ResetFinding]:
        """Yield a finding for each port that resets asynchronously, or is named like a reset.

        If that gives no reset, fall back on the port that forces every register, provided that
        there is only one such port and that `need_names` is false.
        """
        ports = [
            port
            for port in self._one_bit_ports
            if port in self._asynchronous or read_name(port).is_reset
        ]
        judged = list(map(self._judge, ports))
        yield from judged
        if need_names or any(finding.level is not None for finding in judged):
            return
        candidates = self._ports_forcing_every_register
        if len(candidates) == 1 and read_name(candidates[0].port).is_enable:
            reason = "it is named like an enable, but one of its levels forces every register"
            yield dataclasses.replace(candidates[0], reason=reason, is_sure=False)
        elif len(candidates) == 1:
            yield candidates[0]

    def _left_as_data(self, port: str) -> ResetFinding | None:
        """Return a finding for a port that will be driven as data, if it looks like a reset."""
        name, width = read_name(port), len(self._inputs[port])
        may_clear = name.may_clear or name.mentions_reset  # such as `flush` or `soft_reset_req`
        if port in self._asynchronous:
            reason = "it sets or resets flip-flops asynchronously"
        elif any(finding.port == port for finding in self._ports_forcing_every_register):
            reason = "one of its levels forces every register"
        elif name.is_reset and width == 1:
            reason = "it is named like a reset"
        elif name.is_reset or (may_clear and width == 1):
            cleared = self._cleared(port)
            if not any(cleared):
                return None
            level = int(len(cleared[1]) > len(cleared[0]))
            reason = f"it clears {_count_text(cleared[level])} while {_LEVEL_NAMES[level]}"
        else:
            return None
        return ResetFinding(port=port, level=None, reason=reason, width=width)

    def findings(
        self, named: Mapping[str, int | None] | None, *, need_names: bool = False
    ) -> list[ResetFinding]:
        """Return a finding for each reset, and for each other port that looks like one.

        Args:
            named: The resets that the user named, each with its level if they gave one. With
                None, the resets are inferred.
            need_names: Infer no reset from the logic alone: it must be named like one too.

        Raises:
            OptionError: Nothing shows the active level of a reset that the user named.
        """
        if named is not None:
            results = [
                self._judge(port, named_by_user=True)
                if level is None
                else ResetFinding(port=port, level=level)
                for port, level in named.items()
            ]
        elif self._propagator.flip_flops:
            results = list(self._inferred(need_names=need_names))
        else:
            results = []
        judged_ports = {finding.port for finding in results}
        for port in self._used_ports:
            if port not in judged_ports and (lookalike := self._left_as_data(port)):
                is_in_doubt = named is None and (
                    lookalike.width > 1 or read_name(port).mentions_reset
                )
                results.append(dataclasses.replace(lookalike, is_sure=not is_in_doubt))
        return results


def reset_levels(findings: Sequence[ResetFinding]) -> dict[str, int]:
    """Return the active level of each port that the findings take for a reset."""
    return {finding.port: finding.level for finding in findings if finding.level is not None}


def announce_resets(unit: str, findings: Sequence[ResetFinding]) -> None:
    """Report on stderr the resets of `unit` that were inferred and are not in doubt."""
    for finding in findings:
        if finding.level is not None and finding.reason and finding.is_sure:
            level = _LEVEL_NAMES[finding.level]
            print_status(f"{unit}: {finding.port} is a reset, active {level} ({finding.reason})")


def with_bench_resets(
    netlist: Netlist, described: Collection[str]
) -> tuple[Netlist, list[ResetFinding]]:
    """Find the resets of a `.bench` circuit, and give their ports a reset's role.

    Only a port that is named like a reset counts. The published figures for the ISCAS circuits
    drive every numbered input as data, and ours must stay comparable with them.

    Args:
        netlist: The circuit, as `read_bench` returns it.
        described: The names of the ports for which the user gave settings, such as a role. These
            ports are left alone.

    Returns:
        The netlist with the roles, and the findings.
    """
    inputs = {port.name: port.nets for port in netlist.inputs if port.name not in described}
    findings = ResetFinder(ConstantPropagator.of(netlist), inputs, {}).findings(
        None, need_names=True
    )
    announce_resets(netlist.unit, findings)
    levels = reset_levels(findings)
    ports = tuple(
        dataclasses.replace(port, role=ROLE_BY_LEVEL[levels[port.name]])
        if port.name in levels
        else port
        for port in netlist.inputs
    )
    if levels:
        netlist = dataclasses.replace(netlist, inputs=ports)
    return netlist, findings
