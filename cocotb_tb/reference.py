"""The reference engine: cocotb selects a fault in an instrumented netlist, in Verilator."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stuckat.cocotb_tb.build import Simulator, build_rtl, build_simulator
from stuckat.cocotb_tb.remote import Remote
from stuckat.core.errors import require_extra
from stuckat.core.files import digest
from stuckat.gates import verilog
from stuckat.gates.bits import WORDS, Bits, from_ints, split_ports, to_ints, to_planes
from stuckat.gates.engine import Responses
from stuckat.gates.faults import Fault
from stuckat.gates.netlist import Netlist, Port
from stuckat.gates.stimulus import Stimulus
from stuckat.gates.units import Design

_FAULTS_PER_BATCH = 32


class VerilatorEngine:
    """Implements `Engine`, one fault and one vector at a time."""

    def __init__(self, netlist: Netlist, remote: Remote, sites: dict[str, int]) -> None:
        self.netlist = netlist
        self._remote = remote
        self._sites = sites

    def apply(self, trials: Sequence[tuple[Fault | None, int]]) -> list[int]:
        """Give the outputs for each pair of a fault and a vector, both packed into numbers."""
        rows = [
            (0, 0, vector) if fault is None else (self._sites[fault.site], fault.stuck_at, vector)
            for fault, vector in trials
        ]
        return [output for (output,) in self._remote.apply(rows)]

    def evaluate(self, vectors: Bits, fault: Fault | None = None) -> Bits:
        outputs = self.apply([(fault, vector) for vector in to_ints(vectors)])
        return from_ints(outputs, len(self.netlist.output_nets))

    def batches(self, faults: Sequence[Fault]) -> list[list[Fault]]:
        starts = range(0, len(faults), _FAULTS_PER_BATCH)
        return [list(faults[start : start + _FAULTS_PER_BATCH]) for start in starts]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        for block in stimulus.blocks():
            vectors = block.bits()
            golden = self.evaluate(vectors)
            yield Responses(
                block=block,
                golden=to_planes(golden),
                flips=np.stack([to_planes(self.evaluate(vectors, f) ^ golden) for f in batch]),
                active=np.full((len(batch), WORDS), ~np.uint64(0)),
                group_of=np.arange(len(batch), dtype=np.int64),
            )

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        shift = feedback.nets[0]
        others = ~((1 << feedback.width) - 1 << shift)
        sums = [0] * (len(faults) * vectors.shape[1])
        for step in vectors:
            trials = zip(itertools.product(faults, to_ints(step)), sums, strict=True)
            sums = self.apply([(f, vector & others | c << shift) for (f, vector), c in trials])
        return from_ints(sums, feedback.width).reshape(len(faults), vectors.shape[1], -1)


def _build_instrumented(netlist: Netlist) -> Simulator:
    from stuckat.cocotb_tb import instrument

    plain = verilog.to_verilog(netlist)

    def write(folder: Path) -> list[str]:
        text, sites = instrument.instrument(plain)
        (folder / "netlist.v").write_text(text)
        (folder / "sites.json").write_text(json.dumps(sites))
        return ["netlist.v"]

    return build_simulator(
        title=f"{netlist.unit}: compiling the instrumented netlist with Verilator",
        key=digest(plain, Path(instrument.__file__).read_bytes()),
        top=verilog.MODULE,
        ports=[instrument.SITE_PORT, instrument.VALUE_PORT, verilog.INPUTS, verilog.OUTPUTS],
        write=write,
    )


@contextmanager
def verilator_engine(netlist: Netlist) -> Iterator[VerilatorEngine]:
    """Start the reference engine. One build serves all of a netlist's faults."""
    require_extra("rtl", "pyverilog")
    from stuckat.cocotb_tb.instrument import SITE_PORT, VALUE_PORT

    simulator = _build_instrumented(netlist)
    sites = json.loads((simulator.folder / "sites.json").read_bytes())
    with Remote(simulator, [SITE_PORT, VALUE_PORT, verilog.INPUTS], [verilog.OUTPUTS]) as remote:
        yield VerilatorEngine(netlist, remote, sites)


def simulate_rtl(design: Design, netlist: Netlist, stimulus: Stimulus) -> Iterator[Bits]:
    """Yield the outputs of the RTL as written, block by block. The netlist gives port widths."""
    ports = list(design.operands.values()), list(design.results.values())
    with Remote(build_rtl(design), *ports) as remote:
        for block in stimulus.blocks():
            columns = [to_ints(bits) for _, bits in split_ports(netlist.inputs, block.bits())]
            results = zip(*remote.apply(list(zip(*columns, strict=True))), strict=True)
            outputs = zip(netlist.outputs, results, strict=True)
            yield np.hstack([from_ints(values, port.width) for port, values in outputs])
