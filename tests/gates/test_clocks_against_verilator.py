"""Random designs with clock gates, latches and both edges, compared with Verilator fault by fault.

Each design is written twice. One text is ordinary RTL, which stuckat maps and simulates. The other
has a switch at every net and pin, and Verilator runs it with a clock that toggles: its flip-flops
wake on their own edges, and its own scheduler decides what happens when. So the oracle knows
nothing of stuckat's netlist, phases or steps. Faults are matched by the names in the RTL.
"""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

from engine_rigs import campaign_runs, marked, strikes_on
from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.cocotb_tb.verilator.build import build_simulator
from stuckat.cocotb_tb.verilator.remote import Remote
from stuckat.core.files.atomic import digest
from stuckat.extractor.user_design.loading import load_design
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.netlist.clocking import clock_faults
from stuckat.gates.netlist.fault_models import FAULT_TYPES, STUCK_AT, TRANSIENT, TRANSITION
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, FaultList
from stuckat.gates.simulate import fast
from stuckat.gates.simulate.bits import from_ints, to_ints
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.races import racing_faults
from stuckat.gates.simulate.stimulus import Stimulus
from support import every_fault, stimulus_of

pytestmark = pytest.mark.slow

INPUTS = ["rst_n", "i0", "i1", "i2", "i3"]
OUTPUTS, CYCLES, SEEDS = 4, 40, range(16)
PORTS = "input clk, run, input [15:0] slot, input [5:0]"
STATE = ("latch", "posedge", "negedge")
OPERATORS = {"and": "&", "nand": "&", "or": "|", "nor": "|", "xor": "^", "buf": "", "not": ""}
SHOWN = {"sa0": "1'b0", "sa1": "1'b1", "str": "{} & earlier", "stf": "{} | earlier", "flip": "~{}"}


class Element(NamedTuple):
    """A gate, a latch or a flip-flop. The last two read their data, and then their clock."""

    name: str
    kind: str
    pins: tuple[str, ...]
    has_reset: bool = False


class Design(NamedTuple):
    elements: list[Element]
    outputs: list[str]
    has_latch_loop: bool


def random_design(seed):
    """Draw a sound design, in which any state may feed back to any clock gate."""
    rng, elements = random.Random(seed), []

    def add(kind, *pins, name=None, has_reset=False):
        elements.append(Element(name or f"w{len(elements)}", kind, pins, has_reset))
        return elements[-1].name

    # The clock gates come first, and read enables that are defined last.
    clocks, enables = ["clk"], [f"e{number}" for number in range(rng.randint(1, 3))]
    for enable in enables:
        parent = rng.choice(clocks[-2:])
        match rng.choice(["and", "and", "or", "flip-flop"]):
            case "and":
                clocks.append(add("and", parent, add("latch", enable, add("not", parent))))
            case "or":
                clocks.append(add("or", parent, add("not", add("latch", enable, parent))))
            case "flip-flop":
                clocks.append(add("and", parent, add("negedge", enable, parent)))
    clocks.append(add("buf" if seed % 4 == 1 else "not", rng.choice(clocks)))
    registers, has_latch_loop = [f"q{number}" for number in range(5)], seed % 4 == 3
    data = [*INPUTS[1:], *registers, *["slave"] * has_latch_loop]
    for _ in range(10):
        if rng.random() < 0.25:
            data.append(add("latch", rng.choice(data), rng.choice(clocks)))
        else:
            kind = rng.choice(["and", "nand", "or", "nor", "xor", "xor", "xor"])
            data.append(add(kind, *rng.sample(data, 2)))
    edges = ["negedge"] if seed % 4 == 1 else ["posedge", "posedge", "negedge"]
    for name in registers:
        pins = add("xor", *rng.sample(data, 2)), rng.choice(clocks)
        add(rng.choice(edges), *pins, name=name, has_reset=rng.random() < 0.3)
    if has_latch_loop:
        clock = rng.choice(clocks)
        master = add("latch", add("xor", "slave", rng.choice(data[:9])), add("not", clock))
        add("latch", add("xor", master, rng.choice(registers)), clock, name="slave")
    for enable in enables:  # The second pin plays the part of a test enable.
        add("or", rng.choice(data), add("and", *rng.sample(INPUTS[1:], 2)), name=enable)
    outputs = [*rng.sample(registers, 2), data[-1], "slave" if has_latch_loop else data[-2]]
    return Design(elements, outputs, has_latch_loop)


def written_design(text, outputs, *, has_latch_loop=False):
    """Read elements as "name kind pins", where a "!" after the kind gives a flip-flop a reset."""
    rows = [element.split() for element in text.split(",")]
    elements = [Element(name, k.rstrip("!"), tuple(pins), "!" in k) for name, k, *pins in rows]
    return Design(elements, outputs.split(), has_latch_loop)


WITH_RESETS = {
    "gate": written_design(
        "x xor i0 q0, e negedge! x clk, g and clk e, d0 xor q0 i1, q0 posedge! d0 g, "
        "d1 xor q1 i2, q1 posedge d1 g",
        "q0 q1 d0 e",
    ),
    "master_and_slave": written_design(
        "r not rst_n, low not clk, open_m or r low, open_s or r clk, x xor s i0, "
        "to_m and x rst_n, m latch to_m open_m, w xor m i1, to_s or w r, s latch to_s open_s",
        "m s x w",
        has_latch_loop=True,
    ),
}


def as_rtl(design):
    lines = [f"module top(input clk, {', '.join(INPUTS)}, output [{OUTPUTS - 1}:0] y);"]
    lines += [f"{'reg' if kind in STATE else 'wire'} {name};" for name, kind, *_ in design.elements]
    for name, kind, pins, has_reset in design.elements:
        if kind == "latch":
            lines.append(f"always_latch if ({pins[1]}) {name} = {pins[0]};")
        elif has_reset:
            header = f"always @({kind} {pins[1]} or negedge rst_n)"
            lines.append(f"{header} if (!rst_n) {name} <= 0; else {name} <= {pins[0]};")
        elif kind in STATE:
            lines.append(f"always @({kind} {pins[1]}) {name} <= {pins[0]};")
        else:
            lines.append(f"{kind} ({name}, {', '.join(pins)});")
    return "\n".join([*lines, f"assign y = {{{', '.join(design.outputs[::-1])}}};", "endmodule\n"])


def with_switches(design, module, slots, active_edge):
    """Write the design with a fault in each of `slots`, whose keys are (name, pin, suffix).

    Bit 5 of `vector` says whether the fault acts, and `strike` is that bit of the next vector.
    """
    drivers = []

    def switched(name, pin, value):
        for suffix, shown in SHOWN.items():
            if slot := slots.get((name, pin, suffix)):
                if "earlier" in shown:
                    drivers.append(f"slot == {slot} && {value}")
                value = f"(slot == {slot} && vector[5] ? {shown.format(value)} : {value})"
        return value

    lines = [f"module {module}({PORTS} vector, input strike, output [3:0] y);"]
    lines.append("reg between, earlier;")
    lines += [f"wire {element.name};" for element in design.elements]
    for bit, name in enumerate(INPUTS):
        lines.append(f"wire {name} = {switched(name, GATE_OUTPUT, f'vector[{bit}]')};")
    for name, kind, nets, has_reset in design.elements:
        pins = [f"{name}_{pin}" for pin in range(len(nets))]
        lines += [f"wire {pins[pin]} = {switched(name, pin, net)};" for pin, net in enumerate(nets)]
        value, data, flipped = f"{name}_stored", pins[0], []
        if slot := slots.get((name, GATE_OUTPUT, "stored")):
            # What is stored is the XOR of two variables, so that each has a single writer.
            flipped, data = [f"{name}_flipped"], f"{data} ^ {name}_flipped"
            lines.append(
                f"reg {name}_flipped; always @({active_edge} clk) {name}_flipped <= "
                f"(run && {name}_flipped) ^ (run && strike && slot == {slot});"
            )
        if kind == "latch":
            # Verilator would treat `always @*` as logic, and ignore the non-blocking assignment.
            # A loop that would never settle is stopped, since Verilator would give up on it.
            events = " or ".join(
                f"posedge {pin} or negedge {pin}" for pin in [*pins, *flipped, "run"]
            )
            lines.append(
                f"reg {value}; int {name}_runs; always @({events}) if (!run) begin {value} <= 0; "
                f"{name}_runs <= 0; end else if ({pins[1]} && {name}_runs < 500) begin "
                f"{value} <= {data}; {name}_runs <= {name}_runs + 1; end"
            )
        elif kind in STATE:
            live = "run && rst_n" if has_reset else "run"
            lines.append(
                f"wire {name}_live = {live}; reg {value}; always @({kind} {pins[1]} or negedge "
                f"{name}_live) if (!{name}_live) {value} <= 0; else {value} <= {data};"
            )
        else:
            value = f"{'~' if kind[0] == 'n' else ''}({f' {OPERATORS[kind]} '.join(pins)})"
        value = f"({' ^ '.join([value, *flipped])})"
        lines.append(f"assign {name} = {switched(name, GATE_OUTPUT, value)};")
    for bit, net in enumerate(design.outputs):
        lines.append(f"assign y[{bit}] = {switched(bit, OUTPUT_PORT, net)};")
    # The faulty site's driver is sampled at each edge, and is delayed by two halves of a cycle.
    lines.append(
        "always @(posedge clk or negedge clk) begin earlier <= between; "
        f"between <= {' || '.join(['0', *drivers])}; end"
    )
    return "\n".join([*lines, "endmodule\n"])


class Case:
    """A design, its netlist, and the name in the RTL of each of its faults."""

    def __init__(self, seed, design, folder):
        self.seed, self.design = seed, design
        path = folder / f"design{seed}.sv"
        path.write_text(as_rtl(self.design))
        loaded = load_design(Sources(files=(path,), clocks=("clk",), resets=("rst_n=0",)), {})
        self.netlist, self.falling_edge = loaded.revision.netlist, loaded.mapped.falling_edge
        self.fault_list = FaultList(self.netlist)
        self.sites = self.sites_of(STUCK_AT)

    def sites_of(self, model):
        """Map each fault of a model that the RTL has a name for to its key in `with_switches`."""
        # The RTL does not name the gates of an asynchronous reset, but only the last one's output.
        net_of = {name: net for net, name in enumerate(self.netlist.names) if name}
        with_reset = {element.name for element in self.design.elements if element.has_reset}
        sites = {}
        for fault in every_fault(self.netlist, model):
            name = fault.gate if fault.pin == OUTPUT_PORT else self.netlist.names[fault.gate]
            is_named = net_of.get(name) == fault.gate and (fault.pin < 0 or name not in with_reset)
            is_stored = model is TRANSIENT and fault.gate in self.netlist.flip_flops
            if fault.pin == OUTPUT_PORT or is_named:
                suffix = "stored" if is_stored else FAULT_TYPES[fault.type].suffix
                sites[fault] = name, fault.pin, suffix
        assert len(set(sites.values())) == len(sites)
        return sites


def make_vectors(seed):
    bits = np.random.default_rng(seed).integers(0, 2, (CYCLES, len(INPUTS)), np.uint8)
    bits[:, 0] = [cycle not in (0, 25) for cycle in range(CYCLES)]
    return bits


def run_in_verilator(cases, bits, sites, acts):
    """Return the outputs as (cases, slots, cycles) numbers. Slot 0 has no fault.

    `sites` lists the keys of each case's slots, and `acts` marks the cycles of each slot.
    """
    texts, width = [], OUTPUTS * len(cases)
    top = [
        f"module bench({PORTS} next, output [{width - 1}:0] y);",
        "reg [5:0] vector; always @(posedge clk) vector <= next;",
    ]
    for number, (case, keys) in enumerate(zip(cases, sites, strict=True)):
        slots = {site: slot for slot, site in enumerate(keys, start=1) if site}
        clock, edge = ("~clk", "negedge") if case.falling_edge else ("clk", "posedge")
        texts.append(with_switches(case.design, f"design{number}", slots, edge))
        ports = f"{clock}, run, slot, vector, next[5], y[{4 * number} +: 4]"
        top.append(f"design{number} d{number}({ports});")
    text = "\n".join([*texts, *top, "endmodule\n"])

    def write(folder):
        (folder / "bench.sv").write_text(text)
        return ["-Wno-fatal", "--x-initial", "0", "--converge-limit", "10000", "bench.sv"]

    ports = ["clk", "run", "slot", "next"]
    simulator = build_simulator(
        title="oracle", key=digest(text), top="bench", ports=[*ports, "y"], write=write, jobs=1
    )
    results = []
    with Remote(simulator, ports, ["y"]) as remote, remote.connect() as apply:
        for slot, acting in enumerate([np.zeros(CYCLES, bool), *acts]):
            vectors = to_ints(np.column_stack([bits, acting]))
            # With all state held at 0, the fault is switched on and the first vector is clocked in.
            apply([(0, 0, 0, 0), (0, 0, slot, vectors[0]), (1, 0, slot, vectors[0])])
            apply([(1, 1, slot, vectors[0])])
            rows = [(level, 1, slot, vector) for vector in [*vectors[1:], 0] for level in (0, 1)]
            results.append([y for (y,) in apply(rows)[::2]])
    return [[[y >> 4 * n & 15 for y in run] for run in results] for n in range(len(cases))]


def run_fast(netlist, faults, stimulus):
    """Return the outputs under each fault, and under None, in the batches of a campaign."""
    engine, (bits,) = FastEngine(netlist), stimulus.chunks()
    outputs = {fault: run.outputs for fault, run in campaign_runs(engine, faults, bits).items()}
    return {None: to_ints(*engine.simulate([bits]))} | {f: to_ints(y) for f, y in outputs.items()}


def compare(cases, bits):
    """Check every fault of each case, and count (faults, clock faults seen, unsettled faults)."""
    stimulus, counts = Stimulus([bits], width=len(INPUTS), origin="test"), np.zeros(3, int)
    sites = [list(case.sites.values()) for case in cases]
    always = np.ones((max(map(len, sites)), CYCLES), bool)
    for case, expected in zip(cases, run_in_verilator(cases, bits, sites, always), strict=True):
        listed, faults = case.fault_list, list(case.sites)
        # Only one fault of each class is simulated, so the collapsing is checked too.
        actual = run_fast(case.netlist, listed.faults(listed.collapsed), stimulus)
        assert actual[None] == expected[0], f"seed {case.seed}"
        pairs = list(zip(faults, expected[1:], strict=False))
        differing = [fault for fault, run in pairs if actual[listed.representative(fault)] != run]
        # A fault can make a loop of latches oscillate. That has no right answer, and is counted.
        assert differing == racing_faults(case.netlist, differing, stimulus), (
            f"seed {case.seed}: {[case.sites[fault] for fault in differing]}"
        )
        assert case.design.has_latch_loop or not differing, f"seed {case.seed}: {differing}"
        seen = [fault for fault, run in pairs if run != expected[0]]
        counts += len(faults), sum(clock_faults(case.netlist, seen)), len(differing)
    return counts


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("designs")
    designs = {seed: random_design(seed) for seed in SEEDS} | WITH_RESETS
    return [Case(seed, design, folder) for seed, design in designs.items()]


def test_every_fault_acts_as_it_does_in_verilator_with_a_toggling_clock(cases):
    faults, clock_faults_seen, unsettled = compare(cases, make_vectors(0))
    assert {case.falling_edge for case in cases} == {False, True}
    assert clock_faults_seen > 10 * len(cases)
    assert 0 < unsettled < faults / 50


def test_the_two_engines_agree_on_every_fault_even_where_a_loop_never_settles(cases):
    bits = make_vectors(1)
    stimulus = Stimulus([bits], width=len(INPUTS), origin="test")
    for case in (cases[1], cases[3]):
        faults = case.fault_list.faults(case.fault_list.collapsed)
        ours = run_fast(case.netlist, faults, stimulus)
        with verilator_engine(case.netlist, faults) as engine:
            for fault in [None, *faults]:
                (outputs,) = engine.simulate([bits], fault)
                assert np.array_equal(outputs, from_ints(ours[fault], OUTPUTS)), fault


def test_a_run_with_one_fault_equals_that_faults_lane_in_a_batch(cases):
    bits = make_vectors(2)
    for case in cases[:4]:
        faults, engine = list(case.sites)[::3], FastEngine(case.netlist)
        batched = run_fast(case.netlist, faults, Stimulus([bits], width=len(INPUTS), origin="test"))
        for fault in [None, *faults]:
            alone = np.vstack(list(engine.simulate([bits[:7], bits[7:]], fault)))
            assert to_ints(alone) == batched[fault], (case.seed, fault)


def test_transition_faults_and_strikes_act_as_they_do_with_a_toggling_clock(cases):
    cases, bits = [*cases[:4], cases[-1]], make_vectors(3)
    # Odd slots hold transition faults, and even ones strikes. The first cycle has no transition.
    faults, sites, cycles = [], [], np.arange(CYCLES)
    for case in cases:
        named = case.sites_of(TRANSITION), case.sites_of(TRANSIENT)
        slots = [*itertools.chain(*itertools.zip_longest(*named))]
        sites.append([fault and named[slot % 2][fault] for slot, fault in enumerate(slots)])
        slots[1::2] = [f and f._replace(cycle=1 + n % 30) for n, f in enumerate(slots[1::2])]
        faults.append(slots)
    count = max(map(len, sites))
    acts = [cycles == 1 + slot // 2 % 30 if slot % 2 else cycles > 0 for slot in range(count)]
    seen, raced = Counter(), 0
    for case, slots, (healthy, *runs) in zip(
        cases, faults, run_in_verilator(cases, bits, sites, acts), strict=True
    ):
        expected = {fault: run for fault, run in zip(slots, runs, strict=False) if fault}
        actual = run_fast(case.netlist, expected, stimulus_of(bits))
        differing = [fault for fault, run in expected.items() if actual[fault] != run]
        assert differing == racing_faults(case.netlist, differing, stimulus_of(bits)), case.seed
        raced += len(differing)
        visible = [fault for fault, run in expected.items() if run != healthy]
        seen.update(
            zip((f.model for f in visible), clock_faults(case.netlist, visible), strict=True)
        )
    assert len(seen) == 4  # Both models were seen, in the clock network and outside it.
    assert raced < seen.total() / 50


def new_faults(netlist):
    """List the transition faults, and a few strikes on each net."""
    strikes = {fault for seed in range(3) for fault in strikes_on(netlist, range(CYCLES), seed)}
    return every_fault(netlist, TRANSITION) + sorted(strikes)


def assert_same_runs(ours, theirs):
    for fault, run in theirs.items():
        assert np.array_equal(ours[fault].outputs, run.outputs), fault
        assert np.array_equal(ours[fault].in_state, run.in_state), fault


def test_the_short_unrolling_is_used_only_where_it_equals_that_of_every_step(cases, monkeypatch):
    bits, netlists = make_vectors(4), [case.netlist for case in cases]
    short = [campaign_runs(FastEngine(netlist), new_faults(netlist), bits) for netlist in netlists]
    monkeypatch.setattr(fast, "needs_every_step", lambda _, faults: [True] * len(faults))
    for netlist, runs in zip(netlists, short, strict=True):
        assert_same_runs(runs, campaign_runs(FastEngine(netlist), runs, bits))


@pytest.mark.parametrize("index", [3, -2])
def test_the_two_engines_agree_on_every_model_whenever_its_faults_act(cases, index):
    netlist, bits, rng = cases[index].netlist, make_vectors(5), np.random.default_rng(0)
    engine, faults = FastEngine(netlist), new_faults(netlist)
    every = [*every_fault(netlist), *faults]
    with verilator_engine(netlist, every) as reference:
        assert_same_runs(
            campaign_runs(engine, faults, bits), campaign_runs(reference, faults, bits)
        )
        for fault in every[::5]:
            run = np.split(bits, [1, 8]), fault, marked(rng.random(CYCLES) < 0.5)
            ours, theirs = (np.vstack(list(one.simulate(*run))) for one in (engine, reference))
            assert np.array_equal(ours, theirs), fault
