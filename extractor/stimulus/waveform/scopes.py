"""Find the scopes of a waveform that have a design's ports, and the signal that holds each bit.

A *scope* is a module instance in the recorded hierarchy. Simulators record one port in many ways:
as one vector, bit by bit, element by element, or as a scope with a signal for each field. So each
signal's name is turned into the text that would select it in the RTL, such as `rows[2].valid`, and
is looked up among the names of the ports' bits.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stuckat.core.errors import join_names, unknown_name_error
from stuckat.extractor.stimulus.waveform.interface import Interface
from stuckat.extractor.stimulus.waveform.pieces import MARK, WaveformError

_RANGE = re.compile(r"(.+)\[(-?\d+):(-?\d+)\]")
_MOST_COMPARED = 4  # the most scopes with different signals that are read, to see if they agree
_LISTED = 12

Bit = tuple[str, int]  # a port or a signal, and a position in it, where 0 is the lowest bit


@dataclass(slots=True, kw_only=True)
class Match:
    """What one scope records of a design's ports.

    Attributes:
        scope: The scope's path.
        sources: For each bit of a port that is recorded, the bit of a signal that holds it. A
            signal is named by its key in `signals`.
        signals: pywellen's variable for each of those signals, by the text of its `signal_id`.
        recorded_bits: For each port, how many bits the scope records under its name.
        misfits: The ports under whose name something is recorded that is no part of them.
    """

    scope: str
    sources: dict[Bit, Bit] = field(default_factory=dict)
    signals: dict[str, Any] = field(default_factory=dict)
    recorded_bits: dict[str, int] = field(default_factory=dict)
    misfits: set[str] = field(default_factory=set)


def _plain(name: str) -> str:
    """Remove from a name our mark, and the spaces and the backslash of an escaped identifier."""
    if not name.isprintable():  # Names go into messages, which must not steer a terminal.
        name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name.replace(f"]{MARK}", "]").replace(" ", "").removeprefix("\\")


def _root(name: str) -> str:
    return re.split(r"[.\[]", name, maxsplit=1)[0]


def _inside(outer: str, name: str) -> str:
    """Join the name of an array or a struct to that of one of its parts."""
    if not outer or name.startswith("["):
        return outer + name
    prefix, dot, last = outer.rpartition(".")
    if name.startswith(f"{last}["):  # Verilator repeats an array's name in those of its elements.
        return prefix + dot + name
    return f"{outer}.{name}"


class _Matcher:
    """Looks up the signals of scopes among the bits of a design's ports."""

    def __init__(self, interface: Interface) -> None:
        self.interface = interface
        self.ports = {**interface.sampled, **{clock: [clock] for clock in interface.clocks}}
        self._roots = {_root(_plain(port)) for port in self.ports}
        # Every text that selects a port or a part of one, with the bits that it selects.
        self._parts: dict[str, list[Bit]] = {}
        for port, names in self.ports.items():
            for position, name in enumerate(map(_plain, names)):
                ends = [found.start() for found in re.finditer(r"[.\[]", name)] + [len(name)]
                for end in ends:
                    if end >= len(_plain(port)):
                        self._parts.setdefault(name[:end], []).append((port, position))

    def _variables(self, scope: Any, outer: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the variables in and below a scope that are named after a port, with full names."""
        for variable in scope.vars():
            name = _inside(outer, _plain(variable.name))
            if name.lower() in self.interface.other_clock_names:
                name = self.interface.clocks[0]
            if _root(name) in self._roots and variable.is_bit_vector:
                yield name, variable
        for inner in scope.scopes():
            name = _inside(outer, _plain(inner.name))
            if _root(name) in self._roots:
                yield from self._variables(inner, name)

    def _bits_named(self, name: str, width: int) -> list[Bit]:
        """List the ports' bits that a signal holds, lowest first, or none if it does not fit."""
        ranged = _RANGE.fullmatch(name)
        whole = self._parts.get(ranged[1] if ranged else name, [])
        if len(whole) == width:
            return whole
        if not ranged:  # A port of one bit may be recorded as `a[0]`.
            whole = self._parts.get(name.removesuffix("[0]"), [])
            return whole if len(whole) == width == 1 else []
        left, right = int(ranged[2]), int(ranged[3])
        if abs(left - right) >= width:
            return []
        step = 1 if left >= right else -1
        parts = [self._parts.get(f"{ranged[1]}[{at}]") for at in range(right, left + step, step)]
        bits = [bit for part in parts for bit in part or ()]
        return bits if all(parts) and len(bits) == width else []

    def match(self, path: str, scope: Any) -> Match:
        """Find what a scope records of the ports."""
        match = Match(scope=path)
        for name, variable in dict(self._variables(scope)).items():
            width, key = variable.bitwidth, str(variable.signal_id)
            bits = self._bits_named(name, width) if width <= len(self._parts) else []
            for position, bit in enumerate(bits):
                match.sources[bit] = (key, position)
                match.signals[key] = variable
                match.recorded_bits[bit[0]] = match.recorded_bits.get(bit[0], 0) + 1
            if not bits and (port := _root(name)) in self.ports:
                match.misfits.add(port)
                match.recorded_bits[port] = match.recorded_bits.get(port, 0) + width
        return match

    def problems(self, match: Match, *, needs_outputs: bool) -> list[str]:
        """Say in words why a scope is not a recording of the design. The list is empty if it is."""
        optional = {*self.interface.tied, *(() if needs_outputs else self.interface.outputs)}
        optional -= self.interface.inputs.keys()
        missing, problems = [], []
        for port, names in self.ports.items():
            recorded = match.recorded_bits.get(port, 0)
            is_whole = all((port, position) in match.sources for position in range(len(names)))
            if not recorded:
                missing += [] if port in optional else [port]
            elif port in match.misfits or not is_whole or recorded != len(names):
                problems.append(
                    f"{port} has a width of {recorded:,} there, and of {len(names):,} in the design"
                    if recorded != len(names)
                    else f"the bits of {port} have other names there than in the design"
                )
        return [f"it lacks {join_names(missing, _LISTED)}"] * bool(missing) + problems


def ambiguous_error(path: Path, unit: str, matches: Sequence[Match]) -> WaveformError:
    """Build the error for a waveform in which several scopes could be the design."""
    scopes = join_names(sorted(match.scope or "''" for match in matches), _LISTED)
    return WaveformError(
        f"{path} has several scopes with the ports of {unit}; choose one with --scope: {scopes}"
    )


def _named_scopes(path: Path, scopes: Mapping[str, Any], wanted: str) -> Mapping[str, Any]:
    """Select the scope whose path is `wanted`, or else those whose paths end with it."""
    wanted = _plain(wanted)
    if wanted in scopes:
        return {wanted: scopes[wanted]}
    if ending := {name: scope for name, scope in scopes.items() if name.endswith(f".{wanted}")}:
        return ending
    raise WaveformError(f"{path}: {unknown_name_error('scope', wanted, filter(None, scopes))}")


def _foreign_error(path: Path, matcher: _Matcher, nearest: Match, is_named: bool) -> WaveformError:
    """Build the error for a waveform in which no scope has the ports."""
    unit = matcher.interface.unit
    if not nearest.recorded_bits:
        where = f"the scope {nearest.scope}" if is_named else "any scope"
        return WaveformError(
            f"{path} has none of the ports of {unit} ({join_names(list(matcher.ports), _LISTED)}) "
            f"in {where}; record an instance of {unit}"
        )
    problems = "; ".join(matcher.problems(nearest, needs_outputs=not is_named)[:_LISTED])
    advice = f"Record every port of an instance of {unit}, with the parameters that you give here"
    if not matcher.problems(nearest, needs_outputs=False):
        advice += ". To leave those outputs unchecked, name the scope with --scope"
    where = "In the scope" if is_named else "The nearest scope is"
    return WaveformError(
        f"{path} is not a recording of {unit}. {where} {nearest.scope or repr('')}: {problems}. "
        + advice
    )


def find_scopes(path: Path, waveform: Any, interface: Interface, wanted: str | None) -> list[Match]:
    """Find the scopes that could be the design, with the innermost first.

    A testbench often repeats the names of the ports, so there may be several. Those that hold the
    very same signals are listed once. The caller must check that the others record the same values.

    Args:
        path: The waveform's file, for messages.
        waveform: The file, as pywellen has opened it.
        interface: The design's ports.
        wanted: The path that the user gave, or its end. That scope need not have the outputs.

    Raises:
        WaveformError: No scope has the ports, or too many do.
    """
    scopes: Mapping[str, Any] = {
        "": waveform,
        **{_plain(scope.full_name): scope for scope in waveform.all_scopes()},
    }
    if wanted is not None:
        scopes = _named_scopes(path, scopes, wanted)
    matcher = _Matcher(interface)
    matches = [matcher.match(name, scope) for name, scope in scopes.items()]
    # The sort is stable, so the design comes before the `$rootio` that Verilator declares first.
    matches.reverse()
    matches.sort(key=lambda match: (-len(match.recorded_bits), -match.scope.count(".")))
    fitting = [
        match
        for match in matches
        if match.recorded_bits and not matcher.problems(match, needs_outputs=wanted is None)
    ]
    if not fitting:
        raise _foreign_error(path, matcher, matches[0], is_named=wanted is not None)
    distinct: dict[frozenset[tuple[Bit, Bit]], Match] = {}
    for match in fitting:
        distinct.setdefault(frozenset(match.sources.items()), match)
    if len(distinct) > _MOST_COMPARED:
        raise ambiguous_error(path, interface.unit, fitting)
    return list(distinct.values())
