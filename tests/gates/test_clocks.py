"""Clock gates, latches, both edges and several ports of one clock, on small written designs.

The expected values are worked out from the RTL. `test_clocks_against_verilator.py` has the random
designs.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stuckat.core.errors import NetlistError, OptionError
from stuckat.extractor.user_design.loading import load_design
from stuckat.extractor.user_design.rtl_check import compare_with_rtl
from stuckat.gates.exact.ungating import gating_nets, without_gating
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.netlist.clocking import unset_state
from stuckat.gates.netlist.constant_propagation import ConstantPropagator
from stuckat.gates.netlist.fault_models import FLIP, SLOW_TO_FALL, SLOW_TO_RISE
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault, FaultList, fault_of
from stuckat.gates.netlist.port_settings import PortSetting
from stuckat.gates.simulate import unrolling
from stuckat.gates.simulate.bits import from_ints, split_ports, to_ints
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.races import racing_faults
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.database import open_db, records_of
from support import ROOT, naive_outputs, run

DESIGNS = ROOT / "tests" / "designs"
GATE = "reg l; always @* if (!clk) l = en; wire g = clk & l;"
BOTH_EDGES = "reg p, n; always @(posedge clk) p <= en; always @(negedge clk) n <= p;"


def load_file(name, settings=None, **options):
    return load_design(Sources(files=(DESIGNS / name,), **options), settings or {})


@pytest.fixture
def load(tmp_path):
    """Return a function that maps the body of a module, and returns its netlist."""

    def load_body(body, ports="clk, en, d", ties=None, **options):
        path = tmp_path / "top.sv"
        path.write_text(f"module top (input {ports}, output logic y);\n{body}\nendmodule\n")
        settings = {port: PortSetting(tie=value) for port, value in (ties or {}).items()}
        return load_file(path, settings, **options).revision.netlist

    return load_body


@pytest.fixture(scope="module")
def icg():
    return load_file("icg.sv").revision.netlist


def vectors(netlist, **columns):
    return np.hstack([from_ints(columns[port.name], port.width) for port in netlist.inputs])


def simulate(netlist, fault=None, **columns):
    """Return the first output's value in each cycle."""
    (bits,) = FastEngine(netlist).simulate([vectors(netlist, **columns)], fault)
    return to_ints(next(iter(split_ports(netlist.outputs, bits)))[1])


def all_faults(netlist):
    listed = FaultList(netlist)
    return listed.faults(np.arange(len(listed)))


def test_a_latch_and_an_and_gate_act_as_an_enable():
    rows = (DESIGNS / "icg.csv").read_text().split()
    result = run("simulate", DESIGNS / "icg.sv", "--stimulus", DESIGNS / "icg.csv")
    assert result.stdout.split() == [row.split(",")[2] for row in rows]


def test_two_ports_of_one_clock_make_a_plain_pipeline(tmp_path):
    (tmp_path / "in.csv").write_text("d\n1\n0\n1\n1\n0\n0\n")
    command = ["simulate", DESIGNS / "two_clock_ports.v", "--stimulus", tmp_path / "in.csv"]
    assert run(*command, "--clock", "clk_a", "--clock", "clk_b").stdout.split() == [*"y001011"]
    for named in ([], ["--clock", "clk_a"]):
        result = run(*command, *named)
        assert result.exit_code == 2
        assert all(word in result.stderr for word in ("'clk_a'", "'clk_b'", "--clock"))


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 15)), min_size=1, max_size=80))
def test_each_fault_of_a_clock_gate_acts_as_it_would_on_a_chip(icg, rows):
    en, d = map(list, zip(*rows, strict=True))
    latch, gate = icg.names.index("l"), icg.names.index("g")
    clock_pin, old_en = icg.fanin[gate].index(icg.clock), [0, *en]

    def register(stores, delay):
        """A register that takes `d` in the cycles in `stores`, and shows it `delay` later."""
        values = [0]
        for store, value in zip(stores, d, strict=False):
            values.append(value if store else values[-1])
        return values[1 - delay :][: len(d)]

    rises = [now and not before for before, now in zip(old_en, en, strict=False)]
    # With the latch stuck open, an enable that rises while the clock is high is one more edge.
    stuck_open, held = [], 0
    for cycle, value in enumerate(d):
        stuck_open.append(value if rises[cycle] else held)
        held = value if en[cycle] else stuck_open[-1]
    for fault, expected in {
        None: register(en, 1),
        Fault(gate, GATE_OUTPUT, 0): [0] * len(d),
        Fault(gate, GATE_OUTPUT, 1): [0] * len(d),
        Fault(latch, GATE_OUTPUT, 1): register([1] * len(d), 1),
        Fault(gate, clock_pin, 1): register(rises, 0),  # The edges come half a cycle early.
        Fault(icg.fanin[latch][1], GATE_OUTPUT, 1): stuck_open,
    }.items():
        assert simulate(icg, fault, en=en, d=d) == expected, fault


def test_a_late_or_inverted_enable_loses_or_adds_a_pulse(icg):
    en, d = [0, 0, 1, 1, 0, 0, 0, 0], [1, 2, 3, 4, 5, 6, 7, 8]
    latch, first_bit = icg.names.index("l"), icg.output_nets[0]
    enable = icg.fanin[latch][0]
    for fault, expected in {
        None: [0, 0, 0, 3, 4, 4, 4, 4],
        Fault(enable, GATE_OUTPUT, SLOW_TO_RISE): [0, 0, 0, 0, 4, 4, 4, 4],
        Fault(latch, GATE_OUTPUT, SLOW_TO_RISE): [0, 0, 0, 0, 4, 4, 4, 4],
        Fault(enable, GATE_OUTPUT, SLOW_TO_FALL): [0, 0, 0, 3, 4, 5, 5, 5],
        Fault(enable, GATE_OUTPUT, FLIP, cycle=3): [0, 0, 0, 3, 3, 3, 3, 3],
        Fault(enable, GATE_OUTPUT, FLIP, cycle=5): [0, 0, 0, 3, 4, 4, 6, 6],
        Fault(latch, GATE_OUTPUT, FLIP, cycle=5): [0, 0, 0, 3, 4, 6, 6, 6],
        Fault(first_bit, GATE_OUTPUT, FLIP, cycle=1): [0, 1, 1, 3, 4, 4, 4, 4],
    }.items():
        assert simulate(icg, fault, en=en, d=d) == expected, fault


@pytest.mark.parametrize("enable", ["clk", "g"])
def test_a_transition_between_two_latches_is_a_whole_cycle_late(load, enable):
    body = f"{GATE} reg m; always @* if (!{enable}) m = d; always @* if ({enable}) y = m;"
    netlist, d = load(body), [0, 1, 1, 1, 0, 1, 0, 0]
    fault = Fault(netlist.names.index("m"), GATE_OUTPUT, SLOW_TO_RISE)
    assert simulate(netlist, en=[1] * 8, d=d) == [0, 0, 1, 1, 1, 0, 1, 0]
    assert simulate(netlist, fault, en=[1] * 8, d=d) == [0, 0, 0, 1, 1, 0, 0, 0]


def test_a_clock_gate_adds_the_faults_of_its_own_gates_and_no_others(icg):
    def name(fault):
        gate = icg.names[fault.gate] or icg.kinds[fault.gate]
        return gate if fault.pin == GATE_OUTPUT else f"{gate} from {pins(fault)}"

    def pins(fault):
        return icg.names[icg.fanin[fault.gate][fault.pin]]

    data = [f"{port}[{bit}]" for port in "dq" for bit in range(4)]
    sites = ["en", *data, "not", "not from clk", "l", "g", "g from clk"]
    assert sorted(map(name, all_faults(icg))) == sorted(2 * sites)


def test_only_a_fault_that_moves_an_edge_onto_a_change_of_data_is_counted_as_a_race(icg):
    bits = np.random.default_rng(0).integers(0, 2, (100, icg.input_bits), np.uint8)
    stimulus = Stimulus([bits], width=icg.input_bits, origin="test")
    inverter = icg.fanin[icg.names.index("l")][1]
    # An open latch passes the enable while the data changes. The edges of a gate whose clock pin
    # is stuck come half a cycle later, when the data is steady.
    racing = racing_faults(icg, all_faults(icg), stimulus)
    assert racing == [Fault(inverter, GATE_OUTPUT, 1), Fault(inverter, 0, 0)]


def test_a_latch_that_is_stuck_open_in_a_loop_is_counted_as_a_race(load):
    netlist = load(
        "reg m; always_latch if (!clk) m = y ^ d; always_latch if (clk) y = m;", "clk, d"
    )
    stimulus = Stimulus([vectors(netlist, d=[1, 0, 1, 1])], width=1, origin="test")
    assert simulate(netlist, d=[1, 0, 1, 1]) == [0, 1, 1, 0]
    inverter, slave = netlist.kinds.index("not"), netlist.names.index("y")
    assert set(racing_faults(netlist, all_faults(netlist), stimulus)) == {
        Fault(slave, 1, 1),
        Fault(inverter, 0, 0),
        Fault(inverter, GATE_OUTPUT, 1),
    }


def test_a_fault_can_close_a_loop_of_latches_that_a_reset_cuts(load):
    body = (
        "reg m; always_latch if (!clk) m = y ^ d; wire cut = m & ~rst; "
        "always_latch if (clk | rst) y = cut;"
    )
    netlist, rows = load(body, "clk, rst, d"), {"rst": [0, 0, 1, 0, 0], "d": [1, 0, 1, 1, 0]}
    assert simulate(netlist, **rows) == [0, 1, 0, 1, 0]
    cut = netlist.names.index("cut")
    fault = Fault(cut, 1 - netlist.fanin[cut].index(netlist.names.index("m")), 1)
    stimulus = Stimulus([vectors(netlist, **rows)], width=2, origin="test")
    assert racing_faults(netlist, [fault], stimulus) == [fault]


def test_an_asynchronous_reset_is_kept_although_the_clock_is_stopped(load):
    body = f"{GATE} always @(posedge g or negedge rst_n) if (!rst_n) y <= 0; else y <= d;"
    netlist = load(body, "clk, rst_n, en, d")
    assert simulate(netlist, rst_n=[1, 1, 0, 1], en=[1, 0, 0, 0], d=[1] * 4) == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("reset", "edge", "expected"),
    [
        ("n", "posedge", [0, 1, 0, 0, 1, 1]),  # It is stored when the cycle ends.
        ("p & ~n", "negedge", [1, 1, 0, 1, 1, 1]),  # The flip-flop's own edge stores it.
    ],
)
def test_a_reset_may_end_within_a_cycle_once_it_is_stored(load, reset, edge, expected):
    register = f"always @({edge} clk or posedge r) if (r) y <= 0; else y <= d;"
    netlist = load(f"{BOTH_EDGES} wire r = {reset}; {register}")
    assert simulate(netlist, en=[0, 1, 0, 0, 0, 0], d=[1] * 6) == expected


def test_a_test_input_that_bypasses_a_reset_synchroniser_must_be_tied(load):
    body = (
        "reg s; always @(negedge clk or posedge rst) if (rst) s <= 0; else s <= en; "
        "wire r = t ? rst : ~s; always @(posedge clk or posedge r) if (r) y <= 0; else y <= d;"
    )
    with pytest.raises(NetlistError, match=r"can start and end within one cycle .* --tie"):
        load(body, "clk, rst, en, t, d")
    netlist = load(body, "clk, rst, en, t, d", {"t": 0})
    assert simulate(netlist, rst=[1, 0, 0, 1, 0, 0], en=[1] * 6, d=[1] * 6) == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(("enable", "unset"), [("en", ["y"]), ("en | rst", [])])
def test_a_synchronous_reset_counts_only_if_it_also_turns_the_clock_on(load, enable, unset):
    body = f"{GATE.replace('= en', f'= {enable}')} always @(posedge g) y <= d & ~rst;"
    netlist = load(body, "clk, rst, en, d")
    forced = ConstantPropagator.of(netlist).forced_nets({netlist.names.index("rst"): 1})
    assert [netlist.names[net] for net in unset_state(netlist, forced)] == unset


def test_a_falling_edge_comes_in_the_middle_of_a_cycle(load):
    body = "reg a, b; always @(negedge clk) a <= d; always @(posedge clk) b <= a; assign y = a & b;"
    assert simulate(load(body, "clk, d"), d=[1, 1, 0, 1, 1]) == [0, 1, 0, 0, 1]


def test_a_clock_gate_by_itself_is_read_while_its_clock_is_high(load, capsys):
    assert simulate(load(f"{GATE} assign y = g;", "clk, en"), en=[1, 0, 1]) == [1, 0, 1]
    assert "read once a cycle, while the clock is high: y" in capsys.readouterr().err


def test_a_test_input_behind_the_latch_must_be_tied(load):
    body = "reg l; always @* if (!clk) l = en; wire g = clk & (l | t); always @(posedge g) y <= d;"
    with pytest.raises(NetlistError, match=r"clock of 'y', 'g', can have an edge .* --tie"):
        load(body, "clk, en, t, d")
    for tie, expected in enumerate(([0, 0, 1], [0, 1, 1])):
        netlist = load(body, "clk, en, t, d", {"t": tie})
        assert simulate(netlist, en=[0, 1, 0], d=[1, 1, 0]) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("wire g = clk & en; always @(posedge g) y <= d;", "edge while the clock stays high"),
        (
            "reg l; always @* if (clk) l = en; always @(posedge clk & l) y <= d;",
            "clock of 'y' can have an edge while the clock stays high",
        ),
        (
            "reg n; always @(negedge clk) n <= en; wire g = clk | n; always @(posedge g) y <= d;",
            "edge while the clock stays low",
        ),
        ("always_latch if (clk & en) y = d;", "enable of 'y'.* can change while the clock stays"),
        ("always_latch if (en) y = d;", "'y' is a latch that no clock opens"),
        ("always_latch if (clk) y = y ^ d;", "loop runs through .* clock is high: 'y' -> 'y'"),
        (
            "reg m; always @* if (en) m = y; else if (!clk) m = d; always @* if (clk) y = ~m;",
            "loop runs through .* clock is high",
        ),
        (
            "reg n; always @(negedge clk or posedge en) if (en) n <= 1; else n <= d; "
            "wire g = clk & n; always @(posedge g) y <= d;",
            "edge while the clock stays high",
        ),
        (
            f"{BOTH_EDGES} wire r = p & ~n; "
            "always @(posedge clk or posedge r) if (r) y <= 0; else y <= d;",
            "reset of 'y', 'r', can start and end within one cycle",
        ),
        (
            f"{BOTH_EDGES} always @(posedge clk or posedge d or posedge n) "
            "if (d) y <= 0; else if (n) y <= 1; else y <= en;",
            "set or reset of 'y' can start and end within one cycle",
        ),
        (
            "reg h; always @(posedge clk) h <= ~h; always @(posedge h) y <= d;",
            "clock of 'y', 'h', is divided or derived",
        ),
        (f"{GATE} always @(posedge clk) y <= g;", "clock 'clk' is read as data by 'y'"),
        ("always @(posedge d ^ en) y <= clk;", "clocked by 'en', 'd'; say which is the clock"),
    ],
)
def test_a_design_that_depends_on_its_delays_is_refused_by_name(load, body, message):
    with pytest.raises((NetlistError, OptionError), match=rf"top\.sv:2: .*{message}"):
        load(body)


def test_a_design_too_large_to_unroll_is_refused(icg, monkeypatch):
    monkeypatch.setattr(unrolling, "MAX_UNROLLED_GATES", 20)
    with pytest.raises(NetlistError, match="takes over 20 gates to simulate"):
        simulate(icg, en=[0], d=[0])


@pytest.mark.parametrize(
    "inner",
    [
        "always @* if (!g) k = en; wire h = g & k;",
        "always @* if (clk) k = en; wire h = clk | ~k;",
        "always @(negedge clk) k <= en; wire h = g & k;",
    ],
)
def test_gates_that_are_tied_on_leave_a_plain_netlist_with_the_same_faults(load, inner):
    body = f"{GATE} reg k, r; {inner} always @(posedge h) r <= d; always @(posedge g) y <= r ^ d;"
    assert without_gating(load(body)) is None
    assert without_gating(load(body, ties={"en": 0})) is None
    netlist = load(body, ties={"en": 1})
    plain, gating = without_gating(netlist), gating_nets(netlist)
    faults = [f for f in all_faults(netlist) if f.pin == OUTPUT_PORT or f.gate not in gating]
    assert plain.clock is None
    assert len(faults) == 12
    bits = np.random.default_rng(0).integers(0, 2, (30, 1), np.uint8)
    for fault in [None, *faults]:
        (expected,) = FastEngine(netlist).simulate([bits], fault)
        assert np.array_equal(naive_outputs(plain, bits, fault), expected), fault


def test_a_tied_gate_that_misses_the_first_edge_counts_as_tied_on_after_it(load):
    body = f"{GATE} reg k; always @* if (g) k = en; wire h = g | ~k; always @(posedge h) y <= d;"
    netlist = load(body, ties={"en": 1})
    assert simulate(netlist, d=[1, 1, 1]) == [0, 0, 1]
    assert simulate(without_gating(netlist), d=[1, 1, 1]) == [0, 1, 1]


@pytest.mark.slow
def test_every_form_agrees_with_its_rtl_in_verilator():
    design = load_file("clocking.sv")
    netlist = design.revision.netlist
    bits = np.random.default_rng(0).integers(0, 2, (500, netlist.input_bits), np.uint8)
    bits[:, netlist.ports_with("reset_n")[0].nets[0]] = np.arange(500) % 50 != 3
    verdict = compare_with_rtl(design, Stimulus([bits], width=netlist.input_bits, origin="test"))
    assert verdict.startswith("agrees with the RTL on 500 vectors")
    # The only X is the read past the end of an array. A closed latch's data is not one.
    assert [note.rpartition(" ")[2] for note in design.mapped.notes] == ["clocking.sv:56"]


@pytest.mark.slow
def test_a_gated_design_is_confirmed_and_its_stored_faults_run_again(tmp_path):
    options = ["--vectors", 200, "--jobs", 1, "--out", tmp_path / "db"]
    result = run("extract", DESIGNS / "icg.sv", *options)
    assert "agrees with the RTL on 200 vectors" in result.stdout
    assert "wrote 24 confirmed signatures" in result.stderr
    (row, *_) = open_db(tmp_path / "db").signatures.select(["id", "witnesses"]).to_pylist()
    (record,) = records_of(open_db(tmp_path / "db")).values()
    (bits,) = FastEngine(record.netlist).simulate(
        record.load_stimulus().chunks(), fault_of(row["id"])
    )
    witness = row["witnesses"][0]
    assert to_ints(bits)[witness["vector"]] == int(witness["output"], 16)
