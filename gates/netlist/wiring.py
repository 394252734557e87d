"""Applying port settings to a user's netlist: formats, roles, ties, and outputs to leave out.

A tie is not propagated. The logic of the other modes stays, as it does on the chip.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from stuckat.core.errors import OptionError, unknown_name
from stuckat.core.formats import FORMATS, number_format
from stuckat.core.workers.progress import say
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.netlist.ordering import walk_back
from stuckat.gates.netlist.port_settings import (
    INPUT_ROLES,
    OPERAND_ROLES,
    OUTPUT_ROLES,
    PortSetting,
)

_OPERAND_NAME = re.compile(r"(?:i_|in_|io_)?(?:op_?|operand_)?([abc])(?:_i|_in)?", re.IGNORECASE)


def _describe(port: Port, setting: PortSetting, *, is_input: bool) -> Port:
    fmt, role = setting.format, setting.role or port.role
    roles = role.split(",") if role else []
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
        each = f" for each of {len(roles)} roles" if len(roles) > 1 else ""
        problem = f"has {port.width} bits, which is not a whole number of {fmt} values{each}"
    if problem:
        raise OptionError(f"port {port.name} {problem}")
    if not is_input:  # a netlist's own output without a role is one that may change harmlessly
        role = None if role == "status" else role or ("result" if fmt else "data")
    return dataclasses.replace(port, role=role, format=fmt)


def _guess_operands(inputs: list[Port], outputs: list[Port]) -> list[Port]:
    """Take floating-point inputs named a, b and c for an FMA's, if no operand has a role."""
    floats = [port for port in inputs if port.format in FORMATS]
    names = [found[1].lower() for port in floats if (found := _OPERAND_NAME.fullmatch(port.name))]
    named = len(floats) == 3 and sorted(names) == ["a", "b", "c"]
    results = [port for port in outputs if port.format in FORMATS]
    if not named or any(port.role for port in floats) or len(results) != 1:
        return inputs
    ports = dict(zip(names, floats, strict=True))
    counts = [
        port.width // FORMATS[str(port.format)].width
        for port in (*map(ports.__getitem__, "abc"), *results)
    ]
    if counts != [counts[0], counts[0], 1, 1]:  # several FMAs side by side, perhaps
        return inputs
    roles = {p.name: OPERAND_ROLES["abc".index(n)] for p, n in zip(floats, names, strict=True)}
    a, b, c = (ports[name].name for name in "abc")
    say(f"the design is taken for the multiply-add {a} * {b} + {c}")
    return [dataclasses.replace(port, role=roles.get(port.name, port.role)) for port in inputs]


def _needed(netlist: Netlist, outputs: Sequence[Port]) -> set[int]:
    shown = [net for port in outputs for net in port.nets]
    return set(walk_back(shown, netlist.fanin.__getitem__, lambda _: False, allow_loops=True))


def _rebuild(
    netlist: Netlist, inputs: Sequence[Port], outputs: Sequence[Port], tied: Mapping[int, int]
) -> Netlist:
    """Renumber the nets, without the logic that only the dropped outputs need."""
    pruned = len(outputs) < len(netlist.outputs)
    needed = _needed(netlist, outputs) if pruned else range(len(netlist))
    order = [net for port in inputs for net in port.nets]
    order += [net for net in tied if net in needed and netlist.fanout[net]]
    order += [net for net in range(netlist.input_bits, len(netlist)) if net in needed]
    new = {net: index for index, net in enumerate(order)}
    stages = {old: at for at, old in enumerate(dict.fromkeys(netlist.stage_of[n] for n in order))}

    def moved(ports: Sequence[Port]) -> tuple[Port, ...]:
        return tuple(dataclasses.replace(p, nets=tuple(new[net] for net in p.nets)) for p in ports)

    return Netlist(
        unit=netlist.unit,
        kinds=tuple(("zero", "one")[tied[n]] if n in tied else netlist.kinds[n] for n in order),
        fanin=tuple(tuple(new[pin] for pin in netlist.fanin[net]) for net in order),
        stage_of=tuple(stages[netlist.stage_of[net]] for net in order),
        stages=tuple(netlist.stages[stage] for stage in stages),
        inputs=moved(inputs),
        outputs=moved(outputs),
        names=tuple(netlist.names[net] for net in order) if netlist.names else (),
    )


def _check_whole(netlist: Netlist) -> None:
    results = netlist.ports_with("result")
    if len(formats := {str(port.format) for port in results}) > 1:
        raise OptionError(
            f"{netlist.unit}'s results have the formats {' and '.join(sorted(formats))}, and a "
            "signature describes one; leave the other ports without a format"
        )
    counts = Counter({role: len(netlist.ports_with(role)) for role in OPERAND_ROLES})
    if counts.total() and not (counts["a"] == counts["b"] > 0 and counts["addend"] <= 1):
        found = ", ".join(f"{count} {role}" for role, count in counts.items())
        raise OptionError(
            f"{netlist.unit}'s operands are {found}; a multiplier needs as many a as b, "
            "and at most one addend"
        )
    if counts.total() and (len(netlist.result_words) != 1 or not formats & set(FORMATS)):
        raise OptionError(
            f"{netlist.unit} has operands, so it needs one floating-point result; "
            "give that output a format"
        )


def wire(netlist: Netlist, settings: Mapping[str, PortSetting]) -> Netlist:
    """Give the netlist that is simulated. By default every output is data, which must be right."""
    known = [port.name for port in netlist.inputs + netlist.outputs]
    for name in settings:
        if name not in known:
            raise unknown_name(f"port of {netlist.unit}", name, known)
    input_names = {port.name for port in netlist.inputs}
    output_names = {port.name for port in netlist.outputs}

    def described(port: Port, *, is_input: bool) -> Port:
        setting = settings.get(port.name, PortSetting())
        # In a .bench circuit one name can be on both sides, and then the role says which is meant.
        both = port.name in input_names and port.name in output_names
        if both and is_input == (setting.role in OUTPUT_ROLES):
            setting = PortSetting()
        return _describe(port, setting, is_input=is_input)

    inputs = [described(port, is_input=True) for port in netlist.inputs]
    outputs = [described(port, is_input=False) for port in netlist.outputs]
    ties = {name: each.tie for name, each in settings.items() if each.tie is not None}
    tied = {
        net: ties[port.name] >> bit & 1
        for port in inputs
        if port.name in ties
        for bit, net in enumerate(port.nets)
    }
    inputs = [port for port in inputs if port.name not in ties]
    outputs = [port for port in outputs if port.role != "ignore"]
    if not inputs:
        raise OptionError(f"every input of {netlist.unit} is tied; leave one for the stimulus")
    if not any(port.role in ("result", "data") for port in outputs):
        raise OptionError(f"no output of {netlist.unit} is a result or data, so none can be wrong")
    wired = _rebuild(netlist, _guess_operands(inputs, outputs), outputs, tied)
    _check_whole(wired)
    return wired
