"""Applying a user's port settings to their netlist: formats, roles, ties and ignored outputs.

`extractor/user_design/loading.py` calls `apply_port_settings` with a freshly mapped netlist and the
settings that `port_settings.py` has read. The result is the netlist that is simulated and stored.

A *tied* input is held at a constant. Its bits become constant gates, but the logic that reads them
is not simplified. So if a tie selects one mode of a design, the gates of the other modes remain and
can have faults, as on a real chip.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.core.formats import FORMATS, number_format
from stuckat.core.workers.progress import print_status
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.netlist.ordering import topological_order
from stuckat.gates.netlist.port_settings import (
    INPUT_ROLES,
    OPERAND_ROLES,
    OUTPUT_ROLES,
    PortSetting,
)
from stuckat.gates.netlist.valid import plain_role, settle_valid_flags

# Matches the usual names of an FMA's operands, such as `a`, `i_b` and `operand_c_i`.
_OPERAND_NAME = re.compile(r"(?:i_|in_|io_)?(?:op_?|operand_)?([abc])(?:_i|_in)?", re.IGNORECASE)


def _apply_setting(port: Port, setting: PortSetting, *, is_input: bool) -> Port:
    """Return a port with its setting's role and format, or refuse a setting that does not fit."""
    fmt, role = setting.format, setting.role or port.role
    roles = plain_role(role).split(",") if role else []
    side, allowed = ("input", INPUT_ROLES) if is_input else ("output", OUTPUT_ROLES)
    problem = None
    if roles and roles[0] not in allowed:
        problem = f"is an {side}, so its role is one of {', '.join(allowed)}"
    elif setting.tie is not None and not is_input:
        problem = "is an output, and only inputs can be tied; the role ignore leaves it out"
    elif setting.tie is not None and setting.tie >> port.width:
        problem = f"has {port.width} bits, too few for {setting.tie:#x}"
    elif setting.tie is not None and (fmt or setting.role):
        problem = "is tied, so it can have no format or role"
    elif role in ("reset", "reset_n") and port.width > 1:
        problem = f"has {port.width} bits, and a reset has one"
    elif fmt is None and role == "result":
        problem = "is a result, so it needs a format; plain bits have the role data"
    elif fmt not in FORMATS and roles and roles[0] in OPERAND_ROLES:
        problem = f"is an operand, so it needs one of the formats {', '.join(FORMATS)}"
    elif fmt and role and roles[0] not in (*OPERAND_ROLES, "data" if is_input else "result"):
        problem = f"has the role {role}, which takes no format"
    elif fmt and port.width % (number_format(fmt).width * max(len(roles), 1)):
        problem = f"has {port.width} bits, which is not a whole number of {fmt} values"
        if len(roles) > 1:
            problem += f" for each of {len(roles)} roles"
    if problem:
        raise OptionError(f"port {port.name} {problem}")
    if not is_input:
        if role == "status":
            role = None  # A `Netlist` marks a status flag by giving it no role.
        elif not role:
            role = "result" if fmt else "data"
    return dataclasses.replace(port, role=role, format=fmt)


def _guess_operands(inputs: list[Port], outputs: list[Port]) -> list[Port]:
    """Give floating-point inputs named a, b and c the roles of a multiply-add's operands.

    The inputs are returned unchanged unless those three are the only floating-point inputs, none
    of them has a role, and there is one floating-point output.
    """
    floats = [port for port in inputs if port.format in FORMATS]
    matches = [_OPERAND_NAME.fullmatch(port.name) for port in floats]
    letters = [match[1].lower() for match in matches if match]
    are_named_abc = len(floats) == 3 and sorted(letters) == ["a", "b", "c"]
    results = [port for port in outputs if port.format in FORMATS]
    if not are_named_abc or any(port.role for port in floats) or len(results) != 1:
        return inputs
    by_letter = dict(zip(letters, floats, strict=True))
    a, b, c = (by_letter[letter] for letter in "abc")
    # A dot product has as many numbers in a as in b, one addend and one result. Other counts may
    # mean several FMAs side by side.
    counts = [port.width // FORMATS[str(port.format)].width for port in (a, b, c, results[0])]
    if counts != [counts[0], counts[0], 1, 1]:
        return inputs
    roles = {a.name: "a", b.name: "b", c.name: "addend"}
    print_status(f"the design is taken for the multiply-add {a.name} * {b.name} + {c.name}")
    return [dataclasses.replace(port, role=roles.get(port.name, port.role)) for port in inputs]


def _fan_in_cone(netlist: Netlist, outputs: Sequence[Port]) -> set[int]:
    """Return the nets that these outputs depend on, through flip-flops too."""
    nets = [net for port in outputs for net in port.nets]
    return set(
        topological_order(nets, netlist.fanin.__getitem__, lambda _: False, allow_loops=True)
    )


def _rebuild(
    netlist: Netlist, inputs: Sequence[Port], outputs: Sequence[Port], tied: Mapping[int, int]
) -> Netlist:
    """Build the netlist with these ports, leaving out the logic that only dropped outputs need.

    The nets are renumbered: first the inputs, then the constants that replace the `tied` input
    nets, then the gates in their old order.
    """
    pruned = len(outputs) < len(netlist.outputs)
    needed = _fan_in_cone(netlist, outputs) if pruned else range(len(netlist))
    order = [net for port in inputs for net in port.nets]
    order += [net for net in tied if net in needed and netlist.fanout[net]]
    order += [net for net in range(netlist.input_bits, len(netlist)) if net in needed]
    new_net = {net: index for index, net in enumerate(order)}
    used_stages = dict.fromkeys(netlist.stage_of[net] for net in order)
    new_stage = {stage: index for index, stage in enumerate(used_stages)}

    def kind_of(net: int) -> str:
        if net in tied:
            return "one" if tied[net] else "zero"
        return netlist.kinds[net]

    def renumbered(ports: Sequence[Port]) -> tuple[Port, ...]:
        return tuple(
            dataclasses.replace(port, nets=tuple(new_net[net] for net in port.nets))
            for port in ports
        )

    return Netlist(
        unit=netlist.unit,
        kinds=tuple(kind_of(net) for net in order),
        fanin=tuple(tuple(new_net[pin] for pin in netlist.fanin[net]) for net in order),
        stage_of=tuple(new_stage[netlist.stage_of[net]] for net in order),
        stages=tuple(netlist.stages[stage] for stage in new_stage),
        inputs=renumbered(inputs),
        outputs=renumbered(outputs),
        names=tuple(netlist.names[net] for net in order) if netlist.names else (),
    )


def _check_results_and_operands(netlist: Netlist) -> None:
    """Refuse settings that fit each port by itself, but do not fit together."""
    results = netlist.ports_with("result")
    formats = {str(port.format) for port in results}
    if len(formats) > 1:
        raise OptionError(
            f"{netlist.unit}'s results have the formats {' and '.join(sorted(formats))}, and a "
            "signature describes one; leave the other ports without a format"
        )
    counts = Counter({role: len(netlist.ports_with(role)) for role in OPERAND_ROLES})
    if counts.total() and not (counts["a"] == counts["b"] > 0 and counts["addend"] <= 1):
        summary = ", ".join(f"{count} {role}" for role, count in counts.items())
        raise OptionError(
            f"{netlist.unit}'s operands are {summary}; a multiplier needs as many a as b, "
            "and at most one addend"
        )
    if counts.total() and (len(netlist.result_words) != 1 or not formats & set(FORMATS)):
        raise OptionError(
            f"{netlist.unit} has operands, so it needs one floating-point result; "
            "give that output a format"
        )


def apply_port_settings(netlist: Netlist, settings: Mapping[str, PortSetting]) -> Netlist:
    """Apply port settings to a user's netlist, and return the netlist that is simulated.

    Args:
        netlist: The design as it was mapped or read.
        settings: The user's settings, by port name. An output with neither a role nor a format
            gets the role "data", which means that it must be right.

    Raises:
        UnknownNameError: A setting names a port that the design does not have.
        OptionError: A setting does not fit its port, or the settings do not fit together.
    """
    port_names = [port.name for port in netlist.inputs + netlist.outputs]
    for name in settings:
        if name not in port_names:
            raise unknown_name_error(f"port of {netlist.unit}", name, port_names)
    input_names = {port.name for port in netlist.inputs}
    output_names = {port.name for port in netlist.outputs}

    def configured(port: Port, *, is_input: bool) -> Port:
        setting = settings.get(port.name, PortSetting())
        # In a .bench circuit, an input and an output can share a name. A setting then applies to
        # the output if its role is one that outputs can have, and otherwise to the input.
        is_on_both_sides = port.name in input_names and port.name in output_names
        if is_on_both_sides and is_input == (plain_role(setting.role) in OUTPUT_ROLES):
            setting = PortSetting()
        return _apply_setting(port, setting, is_input=is_input)

    inputs = [configured(port, is_input=True) for port in netlist.inputs]
    outputs = [configured(port, is_input=False) for port in netlist.outputs]
    ties = {name: setting.tie for name, setting in settings.items() if setting.tie is not None}
    tied = {
        net: ties[port.name] >> bit & 1
        for port in inputs
        if port.name in ties
        for bit, net in enumerate(port.nets)
    }
    inputs = [port for port in inputs if port.name not in ties]
    outputs = [port for port in settle_valid_flags(outputs) if port.role != "ignore"]
    if not inputs:
        raise OptionError(f"every input of {netlist.unit} is tied; leave one for the stimulus")
    if not any(port.role in ("result", "data") for port in outputs):
        raise OptionError(f"no output of {netlist.unit} is a result or data, so none can be wrong")
    wired = _rebuild(netlist, _guess_operands(inputs, outputs), outputs, tied)
    _check_results_and_operands(wired)
    return wired
