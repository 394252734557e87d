"""Asking the user about a reset that is in doubt, before a generated stimulus drives it wrongly.

`detection.py` gives a *finding* for each port that is or looks like a reset, and marks it as sure
or not. The extractor calls `confirm_resets` only when it generates the input vectors (the stimulus)
itself. A user's CSV of vectors drives every input, so it leaves nothing to ask. Each message lists
the command-line options that settle the doubt.
"""

import shlex
from collections.abc import Mapping, Sequence

from stuckat.core.errors import OptionError, join_names
from stuckat.core.workers.progress import print_status
from stuckat.gates.hdl.resets.detection import ROLE_BY_LEVEL, ResetFinding
from stuckat.gates.netlist.graph import Netlist


def _role_option(port: str, role: str) -> str:
    return f"--role {shlex.quote(f'{port}={role}')}"


def _reset_options(levels: Mapping[str, int]) -> str:
    words = [shlex.quote(f"{port}={level}") for port, level in levels.items()]
    return " ".join(f"--reset {word}" for word in words or ["none"])


def _choices(netlist: Netlist, port: str, *, is_bench: bool) -> list[str]:
    """Return the three options that make a port an active-low reset, an active-high one, or data.

    Once any `--reset` is given, no other reset is inferred, so each choice names the design's other
    resets too.
    """
    if is_bench:
        return [_role_option(port, role) for role in (*ROLE_BY_LEVEL, "data")]
    others = {
        other.name: ROLE_BY_LEVEL.index(other.role)
        for other in netlist.inputs
        if other.role in ROLE_BY_LEVEL and other.name != port
    }
    return [_reset_options(levels) for levels in (others | {port: 0}, others | {port: 1}, others)]


def _question(netlist: Netlist, doubt: ResetFinding, *, is_bench: bool) -> str:
    """Write the message that explains a doubt and says how to settle it."""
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


def confirm_resets(netlist: Netlist, findings: Sequence[ResetFinding], *, is_bench: bool) -> None:
    """Stop at a reset that is in doubt, and report the reset-like ports that get random bits.

    Args:
        netlist: The design with its port settings applied. Ports that are tied to a constant, or
            that nothing reads, are passed over.
        findings: The findings for the ports to which the user gave no role, format or tie.
        is_bench: Whether the design came from a `.bench` file, whose resets are named with `--role`
            instead of `--reset`.

    Raises:
        OptionError: A finding is not sure. The message lists the options to choose from.
    """
    used_ports = {
        port.name for port in netlist.inputs if any(netlist.fanout[net] for net in port.nets)
    }
    findings = [finding for finding in findings if finding.port in used_ports]
    if doubts := [finding for finding in findings if not finding.is_sure]:
        message = f"{netlist.unit}: {_question(netlist, doubts[0], is_bench=is_bench)}"
        if len(doubts) > 1:
            message += (
                f". The same doubt holds for {join_names([finding.port for finding in doubts[1:]])}"
            )
        raise OptionError(message)
    for finding in findings:
        if finding.level is not None:
            continue
        advice = "to hold it idle, use --tie"
        if netlist.flip_flops and finding.width == 1:
            low, high, _ = _choices(netlist, finding.port, is_bench=is_bench)
            advice = f"if it is a reset, give `{low}` or `{high}`"
        print_status(
            f"{netlist.unit}: {finding.port} is driven at random, though {finding.reason}; {advice}"
        )
