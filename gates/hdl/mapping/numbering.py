"""The last step of mapping: numbering a `Circuit`'s gates, and grouping them into stages.

A *stage* is the part of an instance that comes from one source line. Faults are reported by stage.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.hdl.resets.detection import ROLE_BY_LEVEL
from stuckat.gates.netlist.graph import PORT_STAGE, Netlist, Port, Stage, unit_name


def _file_labels(files: Iterable[Path]) -> dict[Path, str]:
    """Label each file with its name, and enough parent folders to make the label unique."""
    paths = {file: file.absolute().parts for file in set(files)}
    labels = {}
    for file, own_parts in paths.items():
        others = [
            parts for parts in paths.values() if parts != own_parts and parts[-1] == own_parts[-1]
        ]
        depth = 1
        while any(parts[-depth:] == own_parts[-depth:] for parts in others):
            depth += 1
        labels[file] = str(Path(*own_parts[-depth:]))
    return labels


def _stage_name(instance: str, top: str) -> str:
    """Return the name of the stage under which the faults of an instance's gates are reported.

    That is the instance's path or, for the top module's own logic, the module's name. The input
    ports have a stage called "ports". An instance with either of those two names gets a prefix, so
    that its faults are counted separately.
    """
    if instance in (top, PORT_STAGE):
        return f"{top}.{instance}"
    return instance or top


def build_netlist(
    circuit: Circuit,
    top: str,
    inputs: Mapping[str, Word],
    outputs: Mapping[str, Word],
    resets: Mapping[str, int],
) -> Netlist:
    """Number the nodes that the outputs depend on, and make a netlist of them.

    `inputs` and `outputs` give each port's nodes, and `resets` each reset's active level.
    """
    outputs = {
        name: [circuit.skip_wires(node) for node in nodes] for name, nodes in outputs.items()
    }
    output_nodes = [node for nodes in outputs.values() for node in nodes]
    order = circuit.in_order(
        output_nodes, first=[node for nodes in inputs.values() for node in nodes]
    )
    net_of = {node: net for net, node in enumerate(order)}
    locations = {node: circuit.location(node) for node in order}
    for node in reversed(order):  # A constant gate belongs to the stage of its first reader.
        locations |= {pin: locations[node] for pin in circuit.pins[node] if pin < 2}
    stages: dict[tuple[str, str], int] = {}
    stage_of = []
    labels = _file_labels(part.location.file for part in circuit.parts)
    for node, location in locations.items():
        name = PORT_STAGE if circuit.kinds[node] == "input" else _stage_name(location.instance, top)
        source = f"{labels[location.file]}:{location.line}"
        stage_of.append(stages.setdefault((name, source), len(stages)))

    def ports(side: Mapping[str, Word]) -> Iterator[Port]:
        for name, nodes in side.items():
            role = ROLE_BY_LEVEL[resets[name]] if name in resets else None
            yield Port(name=name, nets=tuple(net_of[node] for node in nodes), role=role)

    return Netlist(
        unit=unit_name(top),
        kinds=tuple(circuit.kinds[node] for node in order),
        fanin=tuple(tuple(net_of[pin] for pin in circuit.pins[node]) for node in order),
        stage_of=tuple(stage_of),
        stages=tuple(Stage(name=name, source=source) for name, source in stages),
        inputs=tuple(ports(inputs)),
        outputs=tuple(ports(outputs)),
        names=tuple(circuit.names.get(node, "") for node in order),
    )
