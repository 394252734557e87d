"""Asking about a reset that is in doubt, before a generated stimulus drives it wrongly."""

import shlex
from collections.abc import Mapping, Sequence

from stuckat.core.errors import OptionError, listed
from stuckat.core.workers.progress import say
from stuckat.gates.hdl.resets.detection import ROLES, Finding
from stuckat.gates.netlist.graph import Netlist


def _role_option(port: str, role: str) -> str:
    return f"--role {shlex.quote(f'{port}={role}')}"


def _reset_options(levels: Mapping[str, int]) -> str:
    words = [shlex.quote(f"{port}={level}") for port, level in levels.items()]
    return " ".join(f"--reset {word}" for word in words or ["none"])


def _choices(netlist: Netlist, port: str, *, is_bench: bool) -> list[str]:
    """Give the options that make a port active low, active high, and data.

    One `--reset` turns inference off, so each choice names the other resets too.
    """
    if is_bench:
        return [_role_option(port, role) for role in (*ROLES, "data")]
    others = {
        other.name: ROLES.index(other.role)
        for other in netlist.inputs
        if other.role in ROLES and other.name != port
    }
    return [_reset_options(levels) for levels in (others | {port: 0}, others | {port: 1}, others)]


def _question(netlist: Netlist, doubt: Finding, *, is_bench: bool) -> str:
    if doubt.width > 1:
        return (
            f"{doubt.port} looks like {doubt.width} resets in one port, since {doubt.reason}, and "
            "only a port of one bit can be pulsed. Hold it idle with --tie, drive it from a CSV "
            f"with --stimulus, or give it random bits with {_role_option(doubt.port, 'data')}"
        )
    low, high, data = _choices(netlist, doubt.port, is_bench=is_bench)
    return (
        f"cannot tell how to drive {doubt.port}, which may be a reset: {doubt.reason}. Give "
        f"`{low}` if it is active low, `{high}` if it is active high, or `{data}` to drive it at "
        "random"
    )


def confirm_resets(netlist: Netlist, findings: Sequence[Finding], *, is_bench: bool) -> None:
    """Refuse to go on with a reset that is in doubt, and name the look-alikes that stay random.

    Args:
        netlist: The design with its port settings applied. Tied and unread ports do not matter.
        findings: Those for the ports that the user gave no role, format or tie.
        is_bench: A `.bench` circuit's resets are named with `--role`, and not with `--reset`.
    """
    read = {port.name for port in netlist.inputs if any(netlist.fanout[n] for n in port.nets)}
    findings = [found for found in findings if found.port in read]
    if doubts := [found for found in findings if not found.is_sure]:
        message = f"{netlist.unit}: {_question(netlist, doubts[0], is_bench=is_bench)}"
        if len(doubts) > 1:
            message += f". The same doubt holds for {listed([found.port for found in doubts[1:]])}"
        raise OptionError(message)
    for found in (found for found in findings if found.level is None):
        advice = "to hold it idle, use --tie"
        if netlist.flip_flops and found.width == 1:
            low, high, _ = _choices(netlist, found.port, is_bench=is_bench)
            advice = f"if it is a reset, give `{low}` or `{high}`"
        say(f"{netlist.unit}: {found.port} is driven at random, though {found.reason}; {advice}")
