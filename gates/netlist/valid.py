"""Valid flags: the outputs that say in which cycles a design's data outputs are read.

A flag has the role "valid", or "valid_n" if it is active low. In a netlist, the role goes on to
name the outputs that the flag *qualifies*, as in "valid:sum,tag". A flag of several bits divides
each of those outputs into as many equal *lanes*, with one bit for each. An output that several
flags qualify is read only while all of them are active.

A user may leave the names out, and `wiring.py` then fills them in with `settle_valid_flags`.
`gates/simulate/reading.py` applies the flags to the results of a simulation.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from stuckat.core.errors import OptionError, join_names, unknown_name_error
from stuckat.core.formats import number_format
from stuckat.gates.netlist.graph import Netlist, Port

VALID_ROLES = ("valid", "valid_n")
DATA_ROLES = ("result", "data")

# Matches the names of handshakes, such as `in_ready_o` and `s_axis_tready`. Those are read in every
# cycle, so a flag qualifies one only if its role names it.
_HANDSHAKE = re.compile(r"(?<!al)ready|rdy|valid|vld|busy|stall", re.IGNORECASE)


class ValidBit(NamedTuple):
    """One bit of a valid flag. Bits are given by their positions among all output bits."""

    name: str  # as in "out_valid[2]"
    bit: int
    active: int  # its level while the data is read
    data_bits: list[int]


def plain_role(role: str | None) -> str:
    """Return a role without the outputs that it names, or "" for no role."""
    return (role or "").partition(":")[0]


def _named_by(flag: Port) -> list[str]:
    names = str(flag.role).partition(":")[2]
    return names.split(",") if names else []


def valid_flags(outputs: Sequence[Port]) -> list[Port]:
    """List the valid flags among some outputs."""
    return [port for port in outputs if plain_role(port.role) in VALID_ROLES]


def qualified_by(flag: Port, outputs: Sequence[Port]) -> list[Port]:
    """List the outputs that a valid flag qualifies."""
    listed = f",{str(flag.role).partition(':')[2]},"  # An escaped name may hold a comma itself.
    return [port for port in outputs if port.role in DATA_ROLES and f",{port.name}," in listed]


def valid_bits(netlist: Netlist) -> list[ValidBit]:
    """List every bit of a netlist's valid flags."""
    starts = itertools.accumulate((port.width for port in netlist.outputs), initial=0)
    start_of = {port.name: start for port, start in zip(netlist.outputs, starts, strict=False)}
    bits = []
    for flag in valid_flags(netlist.outputs):
        ports = qualified_by(flag, netlist.outputs)
        for lane in range(flag.width):
            data_bits = [
                start_of[port.name] + lane * port.width // flag.width + offset
                for port in ports
                for offset in range(port.width // flag.width)
            ]
            name = f"{flag.name}[{lane}]" if flag.width > 1 else flag.name
            active = int(plain_role(flag.role) == "valid")
            bits.append(ValidBit(name, start_of[flag.name] + lane, active, data_bits))
    return bits


def _check_names(flag: Port, outputs: Sequence[Port]) -> None:
    """Refuse a flag that names anything but data."""
    role_of = {port.name: port.role for port in outputs}
    for name in _named_by(flag):
        if name not in role_of:
            data = [other for other, role in role_of.items() if role in DATA_ROLES]
            raise unknown_name_error(f"data output for {flag.name}", name, data)
        if role_of[name] not in DATA_ROLES:
            raise OptionError(
                f"port {flag.name} cannot qualify {name}, which has the role "
                f"{plain_role(role_of[name]) or 'status'}; name only results and data"
            )


def _check_lanes(flag: Port, outputs: Sequence[Port]) -> None:
    """Refuse a flag whose bits do not divide its data evenly."""
    for port in qualified_by(flag, outputs):
        parts = port.width // number_format(port.format).width if port.format else port.width
        if parts % flag.width:
            raise OptionError(
                f"port {flag.name} has {flag.width} bits, one for each lane, but {port.name} has "
                f"{parts} {f'{port.format} values' if port.format else 'bits'}, which do not make "
                f"{flag.width} equal lanes; name the outputs that it qualifies, as in "
                f"--role {flag.name}={plain_role(flag.role)}:PORT,PORT"
            )


def _with_names(flag: Port, outputs: Sequence[Port]) -> Port:
    """Check the outputs that a flag names. If there are none, name all data but the handshakes."""
    if _named_by(flag):
        _check_names(flag, outputs)
        return flag
    data = [port for port in outputs if port.role in DATA_ROLES]
    payload = [port for port in data if port.format or not _HANDSHAKE.search(port.name)]
    names = sorted(port.name for port in payload or data)
    return dataclasses.replace(flag, role=f"{flag.role}:{','.join(names)}")


def settle_valid_flags(outputs: Sequence[Port]) -> list[Port]:
    """Check the valid flags among a user's outputs, and return the outputs as they are stored.

    Raises:
        UnknownNameError: A flag names an output that the design does not have.
        OptionError: It is unclear which outputs a flag qualifies, or it does not fit them.
    """
    flags = valid_flags(outputs)
    if len(flags) > 1 and (vague := [flag for flag in flags if not _named_by(flag)]):
        raise OptionError(
            f"{join_names([flag.name for flag in flags])} are all valid flags, so each must name "
            f"the outputs that it qualifies, as in --role {vague[0].name}={vague[0].role}:PORT,PORT"
        )
    settled = {flag.name: _with_names(flag, outputs) for flag in flags}
    for flag in settled.values():
        _check_lanes(flag, outputs)
    return [settled.get(port.name, port) for port in outputs]
