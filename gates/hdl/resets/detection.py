"""Finding a design's resets and their active levels, from its logic and its ports' names.

A level *clears* a flip-flop if holding it forces the flip-flop to a constant, through any number of
registers, and the flip-flop can leave that constant at the other level. The second half keeps out
the constant bits of a register that is loaded only while the design runs, and a synchroniser's own
flip-flops. An enable or a mask can clear flip-flops too, so the name has its say as well.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stuckat.core.errors import OptionError
from stuckat.core.workers.progress import say
from stuckat.gates.hdl.resets.names import read_name
from stuckat.gates.netlist.constants import Forcing, Known
from stuckat.gates.netlist.graph import Netlist

ROLES = ("reset_n", "reset")  # by active level

_LEVELS = ("low", "high")
_MOST_CONDITIONS = 64  # other inputs that are tried as the condition for a reset to act
_CLEAR_MAJORITY = 4  # times as many flip-flops as the other level clears

Cleared = tuple[set[int], set[int]]  # the flip-flops that each level clears


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """A port that is a reset, or looks like one."""

    port: str
    level: int | None  # the active one, or our best guess; None leaves the port as data
    reason: str = ""  # empty if the user gave the level
    is_sure: bool = True
    width: int = 1


def _count(flip_flops: Collection[int]) -> str:
    return f"{len(flip_flops):,} flip-flop{'' if len(flip_flops) == 1 else 's'}"


class Controls:
    """What a design's input ports do to its flip-flops.

    Args:
        forcing: The logic that reaches an output.
        inputs: The nets of each input port but the clock.
        asynchronous: The ports that set or reset at once, with their active levels.
        memory_bits: The flip-flops of memories, which a reset is not expected to clear.
    """

    def __init__(
        self,
        forcing: Forcing,
        inputs: Mapping[str, Sequence[int]],
        asynchronous: Mapping[str, int],
        memory_bits: Collection[int] = (),
    ) -> None:
        self._forcing, self._inputs, self._asynchronous = forcing, inputs, asynchronous
        self._registers = forcing.flip_flops.difference(memory_bits)
        self._used = [
            port for port, nets in inputs.items() if any(n in forcing.readers for n in nets)
        ]
        self._single = [port for port in self._used if len(inputs[port]) == 1]

    def _at(self, port: str, level: int) -> dict[int, int]:
        return dict.fromkeys(self._inputs[port], level)

    def _state(self, given: Known, edges: int | None = None) -> dict[int, int]:
        known = self._forcing.held(given, edges)
        return {net: known[net] for net in known.keys() & self._forcing.flip_flops}

    def _cleared(self, port: str, condition: Known | None = None) -> Cleared:
        given = [{**(condition or {}), **self._at(port, level)} for level in (0, 1)]
        states = [self._state(each) for each in given]

        def by(level: int) -> set[int]:
            own, other = states[level], states[1 - level]
            only = own.keys() - other.keys()
            return only and only - self._forcing.staying(own | other, given[1 - level])

        return by(0), by(1)

    def _looping(self, port: str, level: int) -> set[int]:
        """Give the registers that depend on their own past while the port is at a level."""
        return self._forcing.looping(self._forcing.held(self._at(port, level))) & self._registers

    def _evidence(self, port: str) -> Cleared:
        """A reset may act only with a clock enable, or only outside a scan or test mode."""
        if any(cleared := self._cleared(port)):
            return cleared
        others = [other for other in self._single if other != port][:_MOST_CONDITIONS]
        conditions = [self._at(other, level) for other in others for level in (0, 1)]
        found = [self._cleared(port, condition) for condition in conditions]
        low, high = (set[int]().union(*(each[level] for each in found)) for level in (0, 1))
        return low - high, high - low

    def _judge(self, port: str, *, is_given: bool = False) -> Finding:
        """Find the active level of a port that is named as a reset, or that the user called one."""
        name, finding = read_name(port), functools.partial(Finding, port=port)
        if port in self._asynchronous:
            level = self._asynchronous[port]
            if name.level in (None, level):
                return finding(level=level, reason="asynchronous")
            reason = f"its name says active {_LEVELS[1 - level]}, but it is an asynchronous reset"
            return finding(level=level, reason=f"{reason} while {_LEVELS[level]}", is_sure=False)
        low, high = cleared = self._evidence(port)
        usual = 1 if name.level is None else name.level
        if not low and not high:
            return self._judge_without_clearing(port, usual, is_given=is_given)
        level = usual if len(low) == len(high) else int(len(high) > len(low))
        most, fewest = cleared[level], cleared[1 - level]
        clears = f"it clears {_count(most)} while {_LEVELS[level]}"
        if fewest and (level != usual or len(most) < _CLEAR_MAJORITY * len(fewest)):
            reason = f"{clears}, and {_count(fewest)} while {_LEVELS[1 - level]}"
        elif name.level not in (None, level):
            reason = f"its name says active {_LEVELS[usual]}, but {clears}"
        elif name.is_reset and level != usual and self._looping(port, usual) - most:
            # The counter that debounces an active-high reset is cleared while that is low.
            reason = f"its name suggests active high, but {clears}, and leaves other state as it is"
        else:
            return finding(level=level, reason=f"it clears {_count(most)}")
        return finding(level=level, reason=reason, is_sure=False)

    def _judge_without_clearing(self, port: str, usual: int, *, is_given: bool) -> Finding:
        name, finding = read_name(port), functools.partial(Finding, port=port)
        if not name.is_reset:
            raise OptionError(
                f"neither the logic nor the name shows the active level of the reset {port!r}; "
                f"write {port}=0 or {port}=1"
            )
        reason = "it is named like one, but neither level clears a flip-flop"
        if not (name.is_plain or is_given):
            return finding(level=None, reason=reason, is_sure=False)
        # A reset that loads a seed or a start address forces nothing, but it cuts feedback.
        active, idle = (self._looping(port, level) for level in (usual, 1 - usual))
        # One that a register only copies, as in `valid <= !rst`, clears it at one level or both.
        is_copied = self._state(self._at(port, 0)) != self._state(self._at(port, 1))
        if active < idle or (active == idle and (is_given or is_copied or name.level is not None)):
            return finding(level=usual, reason="by its name")
        return finding(level=usual, reason=reason, is_sure=False)

    @functools.cached_property
    def _clearing_everything(self) -> list[Finding]:
        """Find the ports that force every register, whatever they are called."""
        needed = self._registers - self._forcing.constants.keys()
        if len(self._registers) < 2:
            return []
        direct, delayed = list[Finding](), list[Finding]()
        for port in self._single:
            levels = [at for at in (0, 1) if needed <= self._state(self._at(port, at)).keys()]
            if len(levels) != 1:
                continue
            found = Finding(port=port, level=levels[0], reason="it forces every register")
            if needed <= self._state(self._at(port, levels[0]), edges=1).keys():
                # Where no register reads another, such a port is more likely a mask on the data.
                direct += [found] if self._reads_state else []
            elif self._looping(port, 1 - levels[0]):  # or else it masks a pipeline's first stage
                delayed.append(found)
        return direct or delayed

    @functools.cached_property
    def _reads_state(self) -> bool:
        forcing, waiting, seen = self._forcing, list(self._registers), set[int]()
        for net in waiting:
            waiting += (fresh := set(forcing.readers[net]) - seen)
            seen |= fresh
        return not seen.isdisjoint(forcing.flip_flops)

    def _inferred(self, *, need_names: bool) -> Iterator[Finding]:
        ports = [p for p in self._single if p in self._asynchronous or read_name(p).is_reset]
        judged = list(map(self._judge, ports))
        yield from judged
        if need_names or any(finding.level is not None for finding in judged):
            return
        found = self._clearing_everything
        if len(found) == 1 and read_name(found[0].port).is_enable:
            reason = "it is named like an enable, but one of its levels forces every register"
            yield dataclasses.replace(found[0], reason=reason, is_sure=False)
        elif len(found) == 1:
            yield found[0]

    def _left_as_data(self, port: str) -> Finding | None:
        """Give a finding for a port that is not taken for a reset, if it looks like one."""
        name, width = read_name(port), len(self._inputs[port])
        may_clear = name.may_clear or name.mentions_reset
        if port in self._asynchronous:
            reason = "it sets or resets flip-flops asynchronously"
        elif any(found.port == port for found in self._clearing_everything):
            reason = "one of its levels forces every register"
        elif name.is_reset and width == 1:
            reason = "it is named like a reset"
        elif (name.is_reset or (may_clear and width == 1)) and any(cleared := self._cleared(port)):
            level = int(len(cleared[1]) > len(cleared[0]))
            reason = f"it clears {_count(cleared[level])} while {_LEVELS[level]}"
        else:
            return None
        return Finding(port=port, level=None, reason=reason, width=width)

    def findings(
        self, named: Mapping[str, int | None] | None, *, need_names: bool = False
    ) -> list[Finding]:
        """Describe the resets, and the other ports that look like one.

        Args:
            named: The user's resets, each with its level if they gave one. None infers them.
            need_names: Infer no reset from the logic alone.
        """
        if named is not None:
            found = [
                self._judge(port, is_given=True)
                if level is None
                else Finding(port=port, level=level)
                for port, level in named.items()
            ]
        else:
            found = list(self._inferred(need_names=need_names)) if self._forcing.flip_flops else []
        taken = {finding.port for finding in found}
        for port in self._used:
            if port not in taken and (other := self._left_as_data(port)):
                is_in_doubt = named is None and (other.width > 1 or read_name(port).mentions_reset)
                found.append(dataclasses.replace(other, is_sure=not is_in_doubt))
        return found


def levels_of(findings: Sequence[Finding]) -> dict[str, int]:
    """Give the ports that are taken for resets, with their active levels."""
    return {found.port: found.level for found in findings if found.level is not None}


def announce(unit: str, findings: Sequence[Finding]) -> None:
    """Say which resets were inferred."""
    for found in findings:
        if found.level is not None and found.reason and found.is_sure:
            say(f"{unit}: {found.port} is a reset, active {_LEVELS[found.level]} ({found.reason})")


def with_bench_resets(
    netlist: Netlist, described: Collection[str]
) -> tuple[Netlist, list[Finding]]:
    """Give a `.bench` circuit's resets their roles, but for the ports in `described`.

    Only a port that is named as a reset counts, since published figures for the ISCAS circuits
    treat all of their numbered inputs alike.
    """
    inputs = {port.name: port.nets for port in netlist.inputs if port.name not in described}
    findings = Controls(Forcing.of(netlist), inputs, {}).findings(None, need_names=True)
    announce(netlist.unit, findings)
    levels = levels_of(findings)
    ports = tuple(
        dataclasses.replace(port, role=ROLES[levels[port.name]]) if port.name in levels else port
        for port in netlist.inputs
    )
    return dataclasses.replace(netlist, inputs=ports) if levels else netlist, findings
