"""Convert netlists and stimuli to Arrow tables, and back.

A database stores each hardware unit's netlist and its input vectors (the stimulus), so that any
fault can be simulated again without Yosys. `folder.py` calls these functions when it writes and
reads those files. A netlist is stored in two parts: its gates have a table to themselves, and its
ports and stages go in the units table.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stuckat.gates.netlist.graph import Netlist, Port, Stage
from stuckat.gates.simulate.bits import BLOCK, Bits, from_bytes
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.transpose import planes_to_packed
from stuckat.signatures_db.storage import schema

_BITS_PER_BATCH = 1 << 24
_INTEGERS = (pa.bool_(), pa.uint8(), pa.uint16(), pa.uint32(), pa.uint64())


def describe_netlist(netlist: Netlist) -> dict[str, Any]:
    """Return the columns of the units table that follow from a netlist alone."""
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
    """Return a netlist's gates as a table that follows `schema.GATES`."""
    distances = [[gate - net for net in nets] for gate, nets in enumerate(netlist.fanin)]
    first = [pins[0] if len(pins) > 0 else None for pins in distances]
    second = [pins[1] if len(pins) > 1 else None for pins in distances]
    more = [pins[2:] for pins in distances]
    names = netlist.names or [None] * len(netlist)
    columns = [netlist.kinds, netlist.stage_of, first, second, more, names]
    return pa.table(columns, schema=schema.GATES)


def read_ports(stored: Iterable[Mapping[str, Any]]) -> tuple[Port, ...]:
    """Rebuild ports from the `inputs` or `outputs` cell of the units table."""
    return tuple(
        Port(name=port["name"], nets=tuple(port["nets"]), role=port["role"], format=port["format"])
        for port in stored
    )


def read_netlist(info: Mapping[str, Any], gates: pa.Table) -> Netlist:
    """Rebuild a netlist from its row of the units table, `info`, and its table of `gates`."""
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
        stages=tuple(Stage(name=stage["name"], source=stage["source"]) for stage in info["stages"]),
        inputs=read_ports(info["inputs"]),
        outputs=read_ports(info["outputs"]),
        names=() if None in names else tuple(names),
    )


def stimulus_schema(ports: Sequence[Port]) -> pa.Schema:
    """Return the schema of a stimulus table, which has a column for each of these input ports.

    A one-bit port is a boolean. A wider one is the smallest unsigned integer that holds it, or
    little-endian bytes if it has more than 64 bits.
    """

    def column(width: int) -> pa.DataType:
        fitting = (integer for integer in _INTEGERS if integer.bit_width >= width)
        return next(fitting, pa.binary(-(-width // 8)))

    return pa.schema([(port.name, column(port.width)) for port in ports])


def stimulus_batches(ports: Sequence[Port], stimulus: Stimulus) -> Iterator[pa.RecordBatch]:
    """Yield a stimulus as record batches of bounded size, with a column for each input port."""
    layout = stimulus_schema(ports)
    for block in stimulus.blocks(BLOCK * max(_BITS_PER_BATCH // stimulus.width // BLOCK, 1)):
        columns = []
        for kind, port in zip(layout.types, ports, strict=True):
            # A plane holds one input bit for all the vectors of the block.
            planes = block.planes[port.nets[0] : port.nets[-1] + 1]
            data = pa.py_buffer(
                planes if port.width == 1 else planes_to_packed(planes, kind.byte_width)
            )
            columns.append(pa.Array.from_buffers(kind, block.vectors, [None, data]))
        yield pa.record_batch(columns, schema=layout)


def stimulus_chunks(ports: Sequence[Port], batches: Iterable[pa.RecordBatch]) -> Iterator[Bits]:
    """Yield each stored batch of a stimulus as an array of shape (vectors, bits of all ports)."""
    for batch in batches:
        parts = []
        for port, column in zip(ports, batch.columns, strict=True):
            column = column.cast(pa.uint8()) if port.width == 1 else column
            size = column.type.byte_width
            data = np.frombuffer(column.buffers()[1], np.uint8, len(column) * size)
            parts.append(from_bytes(data.reshape(-1, size), port.width))
        yield np.hstack(parts)
