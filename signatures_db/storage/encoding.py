"""Netlists and stimuli as Arrow tables, and back."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stuckat.gates.netlist.graph import Netlist, Port, Stage
from stuckat.gates.simulate.bits import BLOCK, Bits, from_bytes
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.transpose import packed_of
from stuckat.signatures_db.storage import schema

_BITS_PER_BATCH = 1 << 24
_INTEGERS = (pa.bool_(), pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64())


def describe_netlist(netlist: Netlist) -> dict[str, Any]:
    """Give the columns of the units table that follow from the netlist alone."""
    gates = Counter(netlist.stage_of[netlist.input_bits :])

    def ports(side: Sequence[Port]) -> list[dict[str, Any]]:
        return [
            {"name": port.name, "role": port.role, "format": port.format, "nets": list(port.nets)}
            for port in side
        ]

    return {
        "unit": netlist.unit,
        "revision": netlist.revision,
        "format": netlist.operand_format,
        "result_format": netlist.result_numbers and netlist.result_numbers.name,
        "netlist_digest": netlist.digest,
        "gates": netlist.gate_count,
        "flip_flops": len(netlist.flip_flops),
        "grid_rows": netlist.grid[0],
        "grid_columns": netlist.grid[1],
        "stages": [
            {"name": stage.name, "source": stage.source, "gates": gates[index]}
            for index, stage in enumerate(netlist.stages)
        ],
        "inputs": ports(netlist.inputs),
        "outputs": ports(netlist.outputs),
    }


def gates_table(netlist: Netlist) -> pa.Table:
    back = [[gate - net for net in nets] for gate, nets in enumerate(netlist.fanin)]
    first, second = ([pins[pin] if pin < len(pins) else None for pins in back] for pin in (0, 1))
    columns = [netlist.kinds, netlist.stage_of, first, second, [pins[2:] for pins in back]]
    return pa.table([*columns, netlist.names or [None] * len(netlist)], schema=schema.GATES)


def read_ports(stored: Iterable[Mapping[str, Any]]) -> tuple[Port, ...]:
    return tuple(
        Port(name=port["name"], nets=tuple(port["nets"]), role=port["role"], format=port["format"])
        for port in stored
    )


def read_netlist(info: Mapping[str, Any], gates: pa.Table) -> Netlist:
    columns = (gates[name].to_pylist() for name in schema.GATES.names)
    kinds, stage_of, first, second, more, names = columns
    return Netlist(
        unit=info["unit"],
        kinds=tuple(kinds),
        fanin=tuple(
            tuple(gate - back for back in (one, two, *rest) if back is not None)
            for gate, (one, two, rest) in enumerate(zip(first, second, more, strict=True))
        ),
        stage_of=tuple(stage_of),
        stages=tuple(Stage(name=each["name"], source=each["source"]) for each in info["stages"]),
        inputs=read_ports(info["inputs"]),
        outputs=read_ports(info["outputs"]),
        names=() if None in names else tuple(names),
    )


def stimulus_schema(ports: Sequence[Port]) -> pa.Schema:
    """A port is a boolean, the smallest unsigned integer that holds it, or else bytes."""

    def column(width: int) -> pa.DataType:
        fitting = (each for each in _INTEGERS if each.bit_width >= width)
        return next(fitting, pa.binary(-(-width // 8)))

    return pa.schema([(port.name, column(port.width)) for port in ports])


def stimulus_batches(ports: Sequence[Port], stimulus: Stimulus) -> Iterator[pa.RecordBatch]:
    layout = stimulus_schema(ports)
    for block in stimulus.blocks(BLOCK * max(_BITS_PER_BATCH // stimulus.width // BLOCK, 1)):
        columns = []
        for kind, port in zip(layout.types, ports, strict=True):
            planes = block.planes[port.nets[0] : port.nets[-1] + 1]
            data = pa.py_buffer(planes if port.width == 1 else packed_of(planes, kind.byte_width))
            columns.append(pa.Array.from_buffers(kind, block.vectors, [None, data]))
        yield pa.record_batch(columns, schema=layout)


def stimulus_chunks(ports: Sequence[Port], batches: Iterable[pa.RecordBatch]) -> Iterator[Bits]:
    for batch in batches:
        parts = []
        for port, column in zip(ports, batch.columns, strict=True):
            column = column.cast(pa.uint8()) if port.width == 1 else column
            size = column.type.byte_width
            data = np.frombuffer(column.buffers()[1], np.uint8, len(column) * size)
            parts.append(from_bytes(data.reshape(-1, size), port.width))
        yield np.hstack(parts)
