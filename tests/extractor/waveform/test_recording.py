"""`extract` and `simulate` take a waveform, report what it holds, and check its outputs.

The recorded outputs come from small Python models of the designs, and never from our simulator.
"""

import random
import re
import subprocess
import sys

import pytest
from waveform_rigs import cycles, fst, vcd

from stuckat.core.errors import CheckFailedError
from stuckat.extractor.preparation import StimulusOptions, drive
from stuckat.extractor.user_design.loading import load_design
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.netlist.port_settings import PortSetting
from stuckat.signatures_db.storage.folder import read_records
from support import ROOT, run

ADDER = """\
module adder (input clk, rst_n, double, input [0:3] d, output reg [3:0] sum, output [1:0] pick);
  always @(posedge clk or negedge rst_n)
    if (!rst_n) sum <= 4'd5;
    else sum <= sum + (d << double);
  assign pick = d[0] ? 2'bx : d[2:3];
endmodule
"""
RESET, DOUBLE, D, SUM, PICK = "tb.rst_n", "tb.double", "tb.d [0:3]", "tb.sum [3:0]", "tb.pick [1:0]"
SIGNALS = {"tb.clk": 1, RESET: 1, DOUBLE: 1, D: 4, SUM: 4, PICK: 2}
AGREES = "the waveform's outputs agree with the netlist's on {} vectors"


def adder_rows(count, *, resets=(0, 1), total=5, for_x=0):
    """Model the adder, with the reset active in the cycles `resets`."""
    rng, rows = random.Random(0), []
    for cycle in range(count):
        d, total = rng.randrange(16), 5 if cycle in resets else total
        pick = for_x if d >> 3 else d & 3
        rows.append({RESET: int(cycle not in resets), DOUBLE: 0, D: d, SUM: total, PICK: pick})
        total = 5 if cycle in resets else (total + d) % 16
    return rows


@pytest.fixture(scope="module")
def adder_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("rtl") / "adder.v"
    path.write_text(ADDER)
    return path


@pytest.fixture(scope="module")
def adder(adder_file):
    return load_design(Sources(files=(adder_file,)), {})


@pytest.fixture
def notes(tmp_path):
    """Give the notes on a waveform of a design, once its outputs have been checked."""

    def check(design, steps, signals=SIGNALS, **options):
        (tmp_path / "run.vcd").write_bytes(vcd(signals, steps))
        inputs = StimulusOptions(file=tmp_path / "run.vcd", **options)
        return drive(design, design.revision, inputs).check_recording()

    return check


def test_a_waveform_gives_the_signatures_that_its_vectors_give_as_csv(adder_file, tmp_path):
    rows = adder_rows(40)
    lines = [f"{row[RESET]},0,{row[D]:x}\n" for row in rows]
    (tmp_path / "run.csv").write_text("".join(["rst_n,double,d\n", *lines]))
    rows[0] |= {DOUBLE: "z", SUM: "x"}
    rows[3] |= {DOUBLE: "x", PICK: "x"}
    (tmp_path / "run.fst").write_bytes(fst(SIGNALS, cycles(rows)))
    records = []
    for name in ("run.csv", "run.fst"):
        options = ["--stimulus", tmp_path / name, "--out", tmp_path / f"{name}.db", "--jobs", 1]
        result = run("extract", adder_file, *options, "--no-confirm")
        assert result.exit_code == 0
        assert "Random inputs" not in result.stderr
        records += read_records(tmp_path / f"{name}.db")
    from_csv, from_fst = records
    assert from_fst.info["stimulus_digest"] == from_csv.info["stimulus_digest"]
    assert from_fst.signatures["witnesses"] == from_csv.signatures["witnesses"]
    assert from_fst.info["stimulus"] == "waveform run.fst, scope tb"
    assert from_fst.info["notes"][-3:] == [
        AGREES.format(40),
        "2 of the waveform's input bits were X or Z and became 0, on 2 of 40 vectors: double on 2",
        "2 of the waveform's output bits were X or Z and were not checked, on 1 of 40 vectors: "
        "pick on 1",
    ]
    assert from_fst.info["notes"][-2] in result.stdout


def test_a_wrong_output_stops_extract_and_fails_simulate_after_its_table(adder_file, tmp_path):
    rows = adder_rows(2100)
    ours = rows[2060][SUM]
    rows[2060][SUM] ^= 4
    (tmp_path / "run.vcd").write_bytes(vcd(SIGNALS, cycles(rows)))
    design = [adder_file, "--stimulus", tmp_path / "run.vcd"]
    finding = (
        f"vector 2060, which ends at 20,610 ns, sum is {ours ^ 4:#x} in the waveform and {ours:#x}"
    )
    extracted = run("extract", *design, "--no-confirm", "--out", tmp_path / "db")
    simulated = run("simulate", *design)
    for result in (extracted, simulated):
        assert (result.exit_code, finding in result.stderr) == (1, True)
    assert not (tmp_path / "db").exists()
    assert simulated.stdout.splitlines()[2061].startswith(f"{ours:x},")


def test_a_value_that_a_simulator_picked_for_an_x_is_counted(adder, notes):
    rows = adder_rows(40, for_x=3)
    count = sum(row[D] >> 3 for row in rows[1:])
    expected = f"{AGREES.format(40)}, apart from {count} where the RTL's value is X"
    assert notes(adder, cycles(rows)) == [expected]


def test_a_few_cycles_before_the_reset_may_differ(adder, notes):
    rows = adder_rows(40, resets=[3], total=9)
    expected = f"{AGREES.format(40)}, apart from 3 where they depend on the starting state"
    assert notes(adder, cycles(rows)) == [expected]


@pytest.mark.parametrize("resets", [[], [70]])
def test_a_recording_that_starts_in_the_middle_of_a_run_is_refused(adder, notes, resets):
    with pytest.raises(CheckFailedError, match=r"On vector 0,.*state in which the recording began"):
        notes(adder, cycles(adder_rows(100, resets=resets, total=9)))


def test_one_wrong_output_of_a_design_that_is_never_reset_is_refused(adder, notes):
    rows = adder_rows(100, resets=[], total=0)
    assert notes(adder, cycles(rows)) == [AGREES.format(100)]
    rows[50][SUM] ^= 1
    with pytest.raises(CheckFailedError, match="On vector 50,"):
        notes(adder, cycles(rows))


def test_a_reset_that_is_active_from_time_0_need_not_act_before_the_first_edge(adder, notes):
    rows = adder_rows(10)
    rows[0][SUM] = 0  # Verilator records this, since it saw no falling edge of the reset.
    assert notes(adder, cycles(rows)) == [AGREES.format(10)]
    rows[1][SUM] = 0
    with pytest.raises(CheckFailedError, match="On vector 1,"):
        notes(adder, cycles(rows))


def test_a_reset_pulse_between_two_edges_gets_a_cycle(adder, notes):
    rows = adder_rows(12, resets=[0, 6])
    assert rows[6][SUM] != (rows[5][SUM] + rows[5][D]) % 16
    steps = cycles(rows[:6] + rows[7:])
    steps[13:13] = [(62, {RESET: 0}), (63, {RESET: 1})]
    verdict, added = notes(adder, steps)
    assert verdict == AGREES.format(12)
    assert added.endswith("no clock edge in the waveform sees, 1 in all")


def test_a_tie_that_the_waveform_breaks_is_reported(adder_file, notes):
    tied, rows = (
        load_design(Sources(files=(adder_file,)), {"double": PortSetting(tie=0)}),
        adder_rows(9),
    )
    assert notes(tied, cycles(rows)) == [AGREES.format(9)]
    rows[0][DOUBLE] = 1
    broken = "--tie overrides what the waveform records on 1 of 9 vectors: double on 1"
    assert notes(tied, cycles(rows)) == [AGREES.format(9), broken]
    rows[5][SUM] ^= 1
    with pytest.raises(CheckFailedError, match=broken):
        notes(tied, cycles(rows))


def test_a_waveform_of_inputs_alone_is_said_to_be_unchecked(adder, notes):
    signals = {name: SIGNALS[name] for name in ("tb.clk", RESET, DOUBLE, D)}
    assert notes(adder, cycles([{RESET: 0, DOUBLE: 0, D: 1}]), signals, scope="tb") == [
        "the waveform has no output that could be checked",
        "outputs that the waveform lacks were not checked: sum, pick",
    ]


def test_a_bench_circuit_takes_the_usual_clock_and_may_need_time_to_fill(tmp_path, notes):
    (tmp_path / "delay.bench").write_text("INPUT(a)\nOUTPUT(y)\nq = DFF(a)\ny = DFF(q)\n")
    bits = [1, 1, 0, 1, 0, 0, 1, 1, 0, 1]
    rows = [{"tb.a": a, "tb.y": y} for a, y in zip(bits[2:], bits, strict=False)]
    signals = {"tb.CK": 1, "tb.a": 1, "tb.y": 1}
    found = notes(
        load_design(tmp_path / "delay.bench", {}), cycles(rows, clocks=["tb.CK"]), signals
    )
    assert found == [f"{AGREES.format(8)}, apart from 2 where they depend on the starting state"]


def test_a_built_in_unit_is_found_by_the_ports_of_its_rtl(tmp_path):
    signals = dict.fromkeys((f"u.{port} [15:0]" for port in ("a_i", "b_i", "c_i", "y_o")), 16)
    rows = [(0x3FC0, 0x4000, 0x3F80, 0x4080), (0xBFC0, 0x4000, 0x3F80, 0xC000)]  # ±1.5 * 2 + 1
    steps = [(time, dict(zip(signals, row, strict=True))) for time, row in enumerate(rows)]
    (tmp_path / "run.vcd").write_bytes(vcd(signals, steps))
    result = run("simulate", "fma_bf16", "--stimulus", tmp_path / "run.vcd")
    assert (result.exit_code, result.stdout) == (0, "y\n4080\nc000\n")
    assert AGREES.format(2) in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--scope", "tb"], "--scope names an instance in a waveform"),
        (["--stimulus", "run.vcd", "--scan"], "with --scan each vector sets the flip-flops"),
        (["--stimulus", "run.vcd", "--vectors", 9], "only 8 vectors, not 9"),
        (["--stimulus", "cut.vcd"], "cut.vcd is truncated"),
    ],
)
def test_bad_input_exits_with_2(adder_file, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    content = vcd(SIGNALS, cycles(adder_rows(8)))
    (tmp_path / "run.vcd").write_bytes(content)
    (tmp_path / "cut.vcd").write_bytes(content[:-2])
    result = run("extract", adder_file, *options, "--no-confirm", "--out", "db")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr.splitlines()[-1]


def test_only_a_low_coverage_under_random_inputs_points_to_waveforms(tmp_path):
    names = [f"a{at}" for at in range(30)]
    ports = "".join(f"INPUT({name})\n" for name in names)
    for gate, is_low in (("AND", True), ("XOR", False)):
        (tmp_path / "wide.bench").write_text(f"{ports}OUTPUT(y)\ny = {gate}({', '.join(names)})\n")
        options = ["--vectors", 100, "--no-confirm", "--jobs", 1, "--out", tmp_path / "db"]
        messages = run("extract", tmp_path / "wide.bench", *options).stderr
        assert bool(re.search(r"exposed only .*--stimulus RUN\.vcd.*--prove", messages)) == is_low


@pytest.mark.slow
def test_the_cocotb_example_gives_what_its_page_shows(tmp_path):
    example = ROOT / "examples" / "cocotb_waveform"
    subprocess.run([sys.executable, example / "record.py"], cwd=tmp_path, check=True)
    design = [example / "mac_peripheral.sv", "--all", "--no-confirm", "--out", tmp_path / "db"]
    printed = run("extract", *design, "--jobs", 1).output
    printed += run("extract", *design, "--stimulus", tmp_path / "sim_build" / "dump.vcd").output
    page = (ROOT / "docs" / "how-to" / "use-a-waveform.md").read_text()
    shown = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)).splitlines()
    assert len(shown) >= 5
    assert [line for line in shown if line.removesuffix(" ...") not in printed] == []
