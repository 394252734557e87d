"""The reference engine, which simulates a netlist's faults in Verilator under cocotb.

The extractor uses it to confirm the results of stuckat's own fault simulator, the fast engine. So
the two engines share no evaluation code.

`verilator_engine` compiles the netlist once, and a fault is then chosen at run time. For that,
`instrument.py` gives each site (a net or a pin that can be stuck) a number, its *slot*. The
simulator runs one or more copies of the circuit, the *lanes*. Slots are selected a *group* at a
time, and a group has one slot in each lane.

A *packed* vector or output holds the bits of all the input or output ports in one integer.
"""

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

# In an unclocked netlist of up to this many gates, every site is made selectable, so that one build
# serves any sample of faults. In a larger netlist, that would cost minutes of compiling.
_GATES_FOR_EVERY_SITE = 10_000
# In a clocked netlist, checking one cycle means running all the cycles before it. So 64 faults
# share each such run, one in each lane.
_CLOCKED_LANES = 64
_FAULTS_PER_BATCH = 32

# A fault (None for the healthy unit), and an input vector. `_apply` takes the packed vector itself,
# and `observe` takes the vector's index in the stimulus.
Trial = tuple[Fault | None, int]


def _row(
    group: int, values: int, vector: int, lane: int = 0, clock: int = 0, clear: int = 0
) -> Row:
    """Return one value for each input of the instrumented netlist. `lane` is the one to read."""
    return group, values, vector, lane, clock, clear


class VerilatorEngine:
    """Implements `Engine` by sending one vector at a time to a simulator.

    Create one with `verilator_engine`.

    Args:
        netlist: The netlist that the simulator was built from.
        remote: The running simulators.
        slots: The slot of each fault that can be selected.
        lanes: The number of copies of the circuit that run side by side.
    """

    forkable = False

    def __init__(
        self, netlist: Netlist, remote: Remote, slots: dict[Fault, int], lanes: int
    ) -> None:
        self.netlist = netlist
        self._remote = remote
        self._slots = slots
        self._lanes = lanes

    def _select(self, fault: Fault | None) -> tuple[int, int, int]:
        """Return the group, the stuck values and the lane that select a fault."""
        if fault is None:
            return 0, 0, 0
        group, lane = divmod(self._slots[fault], self._lanes)
        return group + 1, fault.stuck_at << lane, lane

    def _apply(self, trials: Iterable[Trial]) -> list[int]:
        """Return an unclocked netlist's packed outputs, for each fault and packed vector."""
        rows = [_row(*self._select(fault)[:2], vector) for fault, vector in trials]
        with self._remote.connect() as apply:
            return [output for (output,) in apply(rows)]

    def _run_cycles(
        self, group: int, values: int, chunks: Iterable[Iterable[tuple[int, Sequence[int]]]]
    ) -> Iterator[list[int]]:
        """Clear the flip-flops, then run clock cycles with one group of faults selected.

        Args:
            group: The group to select.
            values: The stuck value in each lane, as bits.
            chunks: Runs of cycles. A cycle is a packed vector and the lanes to read in that cycle.

        Yields:
            For each chunk, the packed outputs of the lanes that were read, in order.
        """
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
            outputs = (
                self._apply((fault, vector) for vector in to_ints(chunk)) for chunk in chunks
            )
        return (from_ints(chunk, len(self.netlist.output_nets)) for chunk in outputs)

    def share_replays(self, faults: Sequence[Fault]) -> list[list[Fault]]:
        """Split `faults` into lists that can each be passed to one call of `observe`.

        In a clocked netlist, each list holds the faults of one group. They share one run through
        the stimulus (a replay), each in a separate lane.
        """
        if not self.netlist.flip_flops:
            return self.batches(faults)
        groups = defaultdict(list)
        for fault in faults:
            groups[self._select(fault)[0]].append(fault)
        return list(groups.values())

    def observe(self, trials: Sequence[Trial], stimulus: Stimulus) -> list[int]:
        """Return the packed outputs for each trial.

        Args:
            trials: Pairs of a fault and the index of a vector. The faults must all come from one of
                the lists that `share_replays` returns.
            stimulus: The vectors that the indices refer to.
        """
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

        def chunks() -> Iterator[list[tuple[int, Sequence[int]]]]:
            for block in stimulus.blocks():
                if block.start >= end:
                    return
                cycles = enumerate(to_ints(block.bits()[: end - block.start]), block.start)
                yield [(vector, lanes_at.get(cycle, ())) for cycle, vector in cycles]

        stuck_values = sum(set(values))  # Each fault has its own bit, so this sum is an OR.
        readings = itertools.chain(*self._run_cycles(group, stuck_values, chunks()))
        return [reading for _, reading in sorted(zip(order, readings, strict=True))]

    def batches(self, faults: Sequence[Fault], jobs: int = 1) -> list[list[Fault]]:
        starts = range(0, len(faults), _FAULTS_PER_BATCH)
        return [list(faults[start : start + _FAULTS_PER_BATCH]) for start in starts]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        # A simulator holds the state of only one fault. So each fault runs through the whole
        # stimulus in turn, and a `Stimulus` keeps its outputs in a file.
        width = len(self.netlist.output_nets)
        golden, *faulty = (
            Stimulus(
                self.simulate(stimulus.chunks(), fault), width=width, origin="outputs"
            ).blocks()
            for fault in [None, *batch]
        )
        for block, healthy_block, *faulty_blocks in zip(
            stimulus.blocks(), golden, *faulty, strict=True
        ):
            flips = np.stack([outputs.planes ^ healthy_block.planes for outputs in faulty_blocks])
            yield Responses.ungrouped(block, healthy_block.planes, flips)

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        shift, result = feedback.nets[0], self.netlist.output_bits("result")
        other_inputs = ~(((1 << feedback.width) - 1) << shift)
        sums = [0] * (len(faults) * vectors.shape[1])
        for step in vectors:
            trials = zip(itertools.product(faults, to_ints(step)), sums, strict=True)
            outputs = self._apply(
                (fault, (vector & other_inputs) | (total << shift))
                for (fault, vector), total in trials
            )
            sums = to_ints(from_ints(outputs, len(self.netlist.output_nets))[:, result])
        return from_ints(sums, feedback.width).reshape(len(faults), vectors.shape[1], -1)


@contextmanager
def verilator_engine(netlist: Netlist, faults: Sequence[Fault]) -> Iterator[VerilatorEngine]:
    """Start the reference engine, building its simulator unless the cache has one.

    Args:
        netlist: The netlist to simulate.
        faults: Every fault that will be selected. In a clocked netlist, each 64 consecutive faults
            form a group that runs through the stimulus together.
    """
    require_extra("rtl", "pyverilog")
    from stuckat.cocotb_tb import instrument

    lanes = _CLOCKED_LANES if netlist.flip_flops else 1
    plain = verilog.to_verilog(netlist, lanes)
    if lanes == 1:
        is_small = netlist.gate_count <= _GATES_FOR_EVERY_SITE
        sites = (
            instrument.list_sites(plain) if is_small else sorted({fault.site for fault in faults})
        )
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
