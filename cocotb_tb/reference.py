"""The reference engine: cocotb selects a fault in an instrumented netlist, in Verilator."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from stuckat.cocotb_tb.verilator.build import build_simulator
from stuckat.cocotb_tb.verilator.remote import Remote, Row
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import digest
from stuckat.gates.netlist import verilog
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import Bits, from_ints, to_ints
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.stimulus import Stimulus

# Past this size, instrumenting every site costs minutes of compiling that a sample does not need.
_GATES_FOR_EVERY_SITE = 10_000
# A clocked witness needs all the cycles before it, so 64 faults share each replay.
_CLOCKED_LANES = 64
_FAULTS_PER_BATCH = 32

Trial = tuple[Fault | None, int]


def _row(
    group: int, values: int, vector: int, lane: int = 0, clock: int = 0, clear: int = 0
) -> Row:
    return group, values, vector, lane, clock, clear


class VerilatorEngine:
    """Implements `Engine`, a vector at a time."""

    forkable = False

    def __init__(
        self, netlist: Netlist, remote: Remote, slots: dict[Fault, int], lanes: int
    ) -> None:
        self.netlist = netlist
        self._remote = remote
        self._slots = slots
        self._lanes = lanes

    def _select(self, fault: Fault | None) -> tuple[int, int, int]:
        """Give the group, the stuck values and the lane that select a fault."""
        if fault is None:
            return 0, 0, 0
        group, lane = divmod(self._slots[fault], self._lanes)
        return group + 1, fault.stuck_at << lane, lane

    def _apply(self, trials: Iterable[Trial]) -> list[int]:
        """Without a clock: give the outputs for each pair of a fault and a packed vector."""
        rows = [_row(*self._select(fault)[:2], vector) for fault, vector in trials]
        with self._remote.connect() as apply:
            return [output for (output,) in apply(rows)]

    def _run_cycles(
        self, group: int, values: int, chunks: Iterable[Iterable[tuple[int, Sequence[int]]]]
    ) -> Iterator[list[int]]:
        """From zero state, apply each (vector, lanes to read); yield each chunk's readings."""
        with self._remote.connect() as apply:
            apply([_row(group, values, 0, clock=clock, clear=1) for clock in (0, 1)])
            for chunk in chunks:
                rows: list[Row] = []
                wanted: list[int] = []
                for vector, lanes in chunk:
                    wanted += range(len(rows), len(rows) + len(lanes))
                    rows += [_row(group, values, vector, lane) for lane in lanes or [0]]
                    rows.append(_row(group, values, vector, clock=1))
                readings = apply(rows)
                yield [readings[index][0] for index in wanted]

    def simulate(self, chunks: Iterable[Bits], fault: Fault | None = None) -> Iterator[Bits]:
        group, values, lane = self._select(fault)
        if self.netlist.flip_flops:
            cycles = ([(vector, [lane]) for vector in to_ints(chunk)] for chunk in chunks)
            outputs = self._run_cycles(group, values, cycles)
        else:
            outputs = (self._apply((fault, v) for v in to_ints(chunk)) for chunk in chunks)
        return (from_ints(chunk, len(self.netlist.output_nets)) for chunk in outputs)

    def share_replays(self, faults: Sequence[Fault]) -> list[list[Fault]]:
        """Split faults into sets that one call of `observe` takes."""
        if not self.netlist.flip_flops:
            return self.batches(faults)
        groups = defaultdict(list)
        for fault in faults:
            groups[self._select(fault)[0]].append(fault)
        return list(groups.values())

    def observe(self, trials: Sequence[Trial], stimulus: Stimulus) -> list[int]:
        """Give the packed outputs for each pair of a fault and an index into the stimulus."""
        faults, indices = zip(*trials, strict=True)
        if not self.netlist.flip_flops:
            return self._apply(zip(faults, to_ints(stimulus.rows(np.array(indices))), strict=True))
        groups, values, lanes = zip(*map(self._select, faults), strict=True)
        (group,) = set(groups)
        order = sorted(range(len(trials)), key=indices.__getitem__)
        lanes_at = defaultdict(list)
        for trial in order:
            lanes_at[indices[trial]].append(lanes[trial])
        end = max(indices) + 1
        chunks = (
            [
                (vector, lanes_at.get(cycle, ()))
                for cycle, vector in enumerate(
                    to_ints(block.bits()[: end - block.start]), block.start
                )
            ]
            for block in itertools.takewhile(lambda block: block.start < end, stimulus.blocks())
        )
        readings = itertools.chain(*self._run_cycles(group, sum(set(values)), chunks))
        return [reading for _, reading in sorted(zip(order, readings, strict=True))]

    def batches(self, faults: Sequence[Fault], jobs: int = 1) -> list[list[Fault]]:
        starts = range(0, len(faults), _FAULTS_PER_BATCH)
        return [list(faults[start : start + _FAULTS_PER_BATCH]) for start in starts]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        # A simulator holds one fault's state, so each fault runs to the end, into a file.
        width = len(self.netlist.output_nets)
        golden, *faulty = (
            Stimulus(
                self.simulate(stimulus.chunks(), fault), width=width, origin="outputs"
            ).blocks()
            for fault in [None, *batch]
        )
        for block, right, *wrong in zip(stimulus.blocks(), golden, *faulty, strict=True):
            flips = np.stack([each.planes ^ right.planes for each in wrong])
            yield Responses.of_each(block, right.planes, flips)

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        shift, result = feedback.nets[0], self.netlist.output_bits("result")
        others = ~((1 << feedback.width) - 1 << shift)
        sums = [0] * (len(faults) * vectors.shape[1])
        for step in vectors:
            trials = zip(itertools.product(faults, to_ints(step)), sums, strict=True)
            outputs = self._apply((f, vector & others | c << shift) for (f, vector), c in trials)
            sums = to_ints(from_ints(outputs, len(self.netlist.output_nets))[:, result])
        return from_ints(sums, feedback.width).reshape(len(faults), vectors.shape[1], -1)


@contextmanager
def verilator_engine(netlist: Netlist, faults: Sequence[Fault]) -> Iterator[VerilatorEngine]:
    """Start the reference engine, with one build for all of `faults`.

    In a clocked netlist, neighbours in `faults` share a replay.
    """
    require_extra("rtl", "pyverilog")
    from stuckat.cocotb_tb import instrument

    lanes = _CLOCKED_LANES if netlist.flip_flops else 1
    plain = verilog.to_verilog(netlist, lanes)
    if lanes == 1:
        small = netlist.gate_count <= _GATES_FOR_EVERY_SITE
        sites = instrument.list_sites(plain) if small else sorted({each.site for each in faults})
        slot_of = {site: slot for slot, site in enumerate(sites)}
        slots = {fault: slot_of[fault.site] for fault in faults}
    else:
        sites = [fault.site for fault in faults]
        slots = {fault: slot for slot, fault in enumerate(faults)}

    def write(folder: Path) -> list[str]:
        (folder / "netlist.v").write_text(instrument.instrument(plain, sites, lanes))
        return ["netlist.v"]

    inputs = [instrument.GROUP_PORT, instrument.VALUE_PORT, verilog.INPUTS]  # in `_row`'s order
    inputs += [verilog.LANE, verilog.CLOCK, verilog.CLEAR]
    simulator = build_simulator(
        title=f"{netlist.unit}: compiling the instrumented netlist with Verilator",
        key=digest(plain, " ".join(sites), Path(instrument.__file__).read_bytes()),
        top=verilog.MODULE,
        ports=[*inputs, verilog.OUTPUTS],
        write=write,
    )
    with Remote(simulator, inputs, [verilog.OUTPUTS]) as remote:
        yield VerilatorEngine(netlist, remote, slots, lanes)
