"""Exact mode on a valid/ready pipeline whose handshake is tied.

Exact mode cuts such a unit's loops, and compiles what is left. The oracle runs the whole clocked
netlist cycle by cycle, with its loops and its fault.
"""

import dataclasses
import importlib.resources
import tomllib

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import stuckat
from engine_rigs import marked
from exact_rigs import as_tensor, input_vectors, matmul_of, packed, random_operands
from stuckat.gates.exact.acting import Duty, Once, marks
from stuckat.gates.exact.multiplier import FeedbackUnit, why_fault_cannot_run
from stuckat.gates.exact.steady_state import start_up, steady_nets
from stuckat.gates.exact.tiling import Cells, tiling_of
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.gates.netlist.fault_models import FLIP, SA0, SA1, STUCK_AT, TRANSIENT, TRANSITION
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault, fault_of
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import to_words
from stuckat.gates.simulate.fast import FastEngine
from stuckat.injector.exact.faulty_chip import multiplied
from stuckat.injector.hardware import unit_of, why_not_exact
from stuckat.signatures_db.database import Database, records_of
from stuckat.study.spec.plan import plan
from stuckat.study.spec.reading import read_spec
from support import ROOT, every_fault, make_netlist, run

TIES = ["--tie=in_valid=1", "--tie=out_ready=1"]
# A small pipeline of two stages. Its `nan` register is set only by operands that no warm-up has.
TWO_STAGES = """
module t (input clk, rst_n, in_valid, out_ready, input [7:0] a, b, c, output [7:0] y);
  logic [1:0] full; logic [23:0] held; logic [7:0] result; logic nan; wire [7:0] sum;
  wire second_ready = out_ready | ~full[1], first_ready = second_ready | ~full[0];
  fma #(.ExpBits(5), .ManBits(2)) core (held[7:0], held[15:8], held[23:16], sum);
  always_ff @(posedge clk or negedge rst_n)
    if (!rst_n) {full, held, result, nan} <= 0;
    else begin
      if (first_ready) full[0] <= in_valid;
      if (first_ready & in_valid) held <= {c, b, a};
      if (second_ready) full[1] <= full[0];
      if (second_ready & full[0]) result <= sum;
      if (second_ready & full[0]) nan <= &sum[6:1];
    end
  assign y = result | {7'b0, nan};
endmodule
"""
GATED = """
module t (input clk, enable, input [7:0] a, b, c, output logic [7:0] y);
  logic valid, enabled; wire [7:0] sum; always_ff @(posedge clk) valid <= enable;
  always_latch if (!clk) enabled = valid;
  wire gated = clk & enabled;
  fma #(.ExpBits(5), .ManBits(2)) core (a, b, c, sum);
  always_ff @(posedge gated) y <= sum;
endmodule
"""


def extracted(folder, *arguments):
    result = run("extract", *arguments, "--no-confirm", "--jobs=1", "--out", folder / "db")
    assert result.exit_code == 0, result.stderr
    assert "will not run" not in result.stderr
    db = stuckat.open_db(folder / "db")
    (record,) = records_of(db).values()
    return db, record


def formats(fmt):
    return [f"--format={port}={fmt}" for port in "abcy"]


@pytest.fixture(scope="module")
def two_stages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_stages")
    (folder / "t.sv").write_text(TWO_STAGES)
    # Operands from a file make the FMA overflow, so the `nan` register's faults have signatures.
    patterns = np.random.default_rng(0).integers(256, size=(300, 3))
    (folder / "in.csv").write_text(
        "rst_n,a,b,c\n" + "".join(f"1,{a:#x},{b:#x},{c:#x}\n" for a, b, c in patterns)
    )
    sources = [folder / "t.sv", *built_in_unit("fma_e5m2").sources]
    return extracted(
        folder, *sources, *TIES, *formats("e5m2"), "--all", "--stimulus", folder / "in.csv"
    )


def clocked_sum(netlist, fault, a, b):
    """Sum one dot product on the clocked netlist, holding each step's operands for four cycles."""
    chunks, total = [start_up(netlist)], 0
    outputs = FastEngine(netlist).simulate(chunks, fault)
    next(outputs)  # The simulator reads the list only as it goes, so the list may grow.
    for left, right in zip(a, b, strict=True):
        chunks.append(input_vectors(netlist, 4, a=left, b=right, c=total, rst_n=1))
        total = to_words(next(outputs))[-1]
    return total


@pytest.mark.slow
def test_faults_in_the_handshake_and_the_registers_act_as_in_the_clocked_netlist(two_stages):
    db, record = two_stages
    netlist, healthy = record.netlist, steady_nets(record.netlist)
    (a, a_bits), (b, b_bits) = (random_operands("e5m2", s, 1) for s in ((1, 6), (6, 1)))
    matmul = matmul_of(as_tensor(a, "e5m2"), as_tensor(b, "e5m2"))
    rows = db.faults.select(["id", "instance"]).to_pylist()
    outside_the_fma = [row["id"] for row in rows if "core" not in row["instance"]]
    sums, changed_constants = set(), 0
    for identifier in outside_the_fma[::8]:
        if why_not_exact(record, identifier):
            continue
        fault = fault_of(identifier)
        expected = clocked_sum(netlist, fault, a_bits[0], b_bits[:, 0])
        unit = unit_of(record, identifier)
        actual = multiplied(unit, matmul, stuckat.Chip(1, 1, 1), (0, 0, 0)).sums[0]
        np.testing.assert_array_equal(
            actual, np.array([expected], np.uint8).view(a.dtype).astype(np.float32), identifier
        )
        sums.add(int(expected))
        changed_constants += not healthy.items() <= steady_nets(netlist, fault).items()
    assert len(sums) > 5
    assert changed_constants > 3


def back_to_back_sums(engine, fault, a, b, acts):
    """Sum a dot product on a pipeline of two stages that takes an operation in every cycle.

    The fault may lie in any stage, so there is a sum for each delay of the operations' `acts`.
    """
    netlist, first, sums = engine.netlist, 8, set()
    for delay in range(3):
        cycles = first + len(a) + 2
        ports = {name: np.zeros(cycles, np.uint64) for name in "abc"}
        ports["a"][first:-2], ports["b"][first:-2] = a, b
        in_cycles = np.pad(acts, (first + delay, 2 - delay))
        for cycle in range(first, first + len(a)):
            bits = input_vectors(netlist, cycles, rst_n=np.arange(cycles) > 1, **ports)
            (outputs,) = engine.simulate([bits], fault, marked(in_cycles))
            ports["c"][cycle + 1] = to_words(outputs)[cycle + 2]
        sums.add(ports["c"][-2])
    return sums


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "acting"),
    [(TRANSITION, None), (STUCK_AT, Duty(0.6, 1)), (TRANSIENT, Once(4))],
    ids=str,
)
def test_a_fault_that_comes_and_goes_acts_as_in_a_full_pipeline_or_is_refused(
    two_stages, model, acting
):
    netlist = two_stages[1].netlist
    engine, healthy = FastEngine(netlist), steady_nets(netlist)
    a, b = (random_operands("e5m2", (1, 6), seed)[1] for seed in (3, 4))
    tiling = tiling_of(stuckat.Chip(1, 1, 1), 0, Cells((0,), (0,)), (1, 1, 1))
    (acts,) = marks(acting, np.arange(1), 6)
    faults = [
        fault
        for fault in every_fault(netlist, model)
        if fault.pin == OUTPUT_PORT
        or "core" not in netlist.stages[netlist.stage_of[fault.gate]].name
    ]
    sums, refused = set(), 0
    for fault in faults[:: len(faults) // 20]:
        if why_fault_cannot_run(netlist, fault, is_marginal=isinstance(acting, Duty)):
            pins = netlist.fanin[fault.gate]
            assert (fault.gate if fault.pin == GATE_OUTPUT else pins[fault.pin]) in healthy
            refused += 1
            continue
        unit = FeedbackUnit(netlist, fault)
        actual = unit.sums(tiling, packed(unit, tiling, a[None], b[None]), 6, 1, None, acting)[0, 0]
        assert actual in back_to_back_sums(engine, fault, a[0], b[0], acts), fault
        sums.add(actual)
    assert len(sums) > 2
    assert bool(refused) == (model is not TRANSITION)


def test_a_glitch_on_the_reset_of_several_stages_is_refused():
    gates = [("xor", bit, 8 + bit, 16 + bit) for bit in range(8)]
    for _ in range(2):
        gates += [("and", 25 + len(gates) - 8 + bit, 24) for bit in range(8)]
        gates += [("dff", 25 + len(gates) - 8 + bit) for bit in range(8)]
    inputs = [
        Port(name=role, nets=tuple(range(8 * index, 8 * index + 8)), role=role, format="e5m2")
        for index, role in enumerate(["a", "b", "addend"])
    ]
    inputs.append(Port(name="rst_n", nets=(24,), role="reset_n"))
    result = Port(name="y", nets=tuple(range(57, 65)), role="result", format="e5m2")
    netlist = make_netlist(25, gates, (), input_ports=tuple(inputs), output_ports=(result,))

    def reason(*fault, is_marginal=False):
        return why_fault_cannot_run(netlist, Fault(*fault), is_marginal=is_marginal)

    assert "several of the operations" in reason(24, GATE_OUTPUT, FLIP)
    assert "several of the operations" in reason(24, GATE_OUTPUT, SA0, is_marginal=True)
    assert not reason(24, GATE_OUTPUT, SA0)
    assert not reason(24, GATE_OUTPUT, SA1, is_marginal=True)
    assert not reason(33, 1, SA0, is_marginal=True)  # The reset of one bit in one stage.


@pytest.mark.slow
def test_a_fault_that_makes_a_register_remember_is_replayed_or_refused(two_stages, tmp_path):
    db, record = two_stages
    rows = db.signatures.select(["id", "source"]).to_pylist()
    of_nan = [row["id"] for row in rows if row["source"].endswith(":13")]
    (sticky, *_) = (identifier for identifier in of_nan if why_not_exact(record, identifier))
    site = stuckat.FaultSite(db.signature(sticky))
    assert (site.mode, site.profile) == ("replay", "mask")
    with pytest.raises(stuckat.StuckatError, match="keep earlier values"):
        stuckat.FaultSite(db.signature(sticky), mode="exact")
    # A study that draws the fault is refused before it starts, wherever the fault comes.
    (tmp_path / "study.toml").write_text('[[sweep]]\nsample = 60\nunits = ["t"]\nmode = "exact"\n')
    few = pc.field("id").isin([sticky, *(row["id"] for row in rows[:5])])
    smaller = Database([dataclasses.replace(record, signatures=record.signatures.filter(few))])
    with pytest.raises(stuckat.StuckatError, match="keep earlier values"):
        plan(read_spec(tmp_path / "study.toml"), smaller)


@pytest.mark.slow
def test_a_pipeline_is_plain_only_once_its_handshake_is_tied(tmp_path):
    sources = [ROOT / "tests/designs/valid_ready_pipe.sv", *built_in_unit("fma_bf16").sources]
    options = [*sources, *formats("bf16"), "--sample=20", "--vectors=256"]
    db, _ = extracted(tmp_path, *options, *TIES)
    assert stuckat.FaultSite(db.sample()).mode == "exact"
    result = run("extract", *options, TIES[0], "--no-confirm", "--out", tmp_path / "db")
    assert result.exit_code == 0
    with pytest.raises(stuckat.StuckatError, match="no values for out_ready; fix them with --tie"):
        stuckat.FaultSite(stuckat.open_db(tmp_path / "db").sample(), mode="exact")


@pytest.mark.slow
def test_a_pipeline_behind_a_clock_gate_runs_if_the_gate_is_tied_on(tmp_path):
    (tmp_path / "t.sv").write_text(GATED)
    sources = [tmp_path / "t.sv", *built_in_unit("fma_e5m2").sources, *formats("e5m2")]
    db, record = extracted(tmp_path, *sources, "--tie=enable=1", "--all", "--vectors=256")
    (a, a_bits), (b, b_bits) = (random_operands("e5m2", s, 1) for s in ((1, 6), (6, 1)))
    matmul = matmul_of(as_tensor(a, "e5m2"), as_tensor(b, "e5m2"))
    rows = db.signatures.select(["id", "source"]).to_pylist()
    for row in [row for row in rows if row["source"] == "t.sv:7"][:4]:
        expected = clocked_sum(record.netlist, fault_of(row["id"]), a_bits[0], b_bits[:, 0])
        sums = multiplied(unit_of(record, row["id"]), matmul, stuckat.Chip(1, 1, 1), (0, 0, 0)).sums
        assert sums[0] == np.array([expected], np.uint8).view(a.dtype).astype(np.float32)
    stopped = next(row["id"] for row in rows if row["source"] == "t.sv:5")
    assert "in a clock gate" in why_not_exact(record, stopped)

    result = run("extract", *sources, "--vectors=256", "--no-confirm", "--out", tmp_path / "db")
    assert "exact mode will not run it" in result.stderr
    with pytest.raises(stuckat.StuckatError, match="not tied on"):
        stuckat.FaultSite(stuckat.open_db(tmp_path / "db").sample(), mode="exact")


@pytest.mark.slow
def test_a_pipelined_fpnew_fma_trains_a_model_as_our_own_fma_does(tmp_path):
    vendor = importlib.resources.files("pythondata_cpu_cv32e40p") / "system_verilog/rtl/vendor"
    cells, fpnew = vendor / "pulp_platform_common_cells", vendor / "pulp_platform_fpnew"
    files = [cells / f"src/{name}.sv" for name in ("cf_math_pkg", "lzc")]
    files += [fpnew / f"src/fpnew_{name}.sv" for name in ("pkg", "classifier", "rounding", "fma")]
    ports = tomllib.loads((ROOT / "examples/fpnew_ports.toml").read_text())["ports"]
    options = [
        f"--{key}={port}={','.join(value) if isinstance(value, list) else value}"
        for port, setting in ports.items()
        for key, value in setting.items()
        if port not in ("clk_i", "rst_ni")
    ]
    options += ["-GFpFormat=fpnew_pkg::FP16ALT", "-GNumPipeRegs=3", "--tie=reg_ena_i=0"]
    options += ["-GPipeConfig=fpnew_pkg::DISTRIBUTED", "--tie=mask_i=0", "--role=mask_o=ignore"]
    db, record = extracted(
        tmp_path, *files, "-I", cells / "include", *options, "--sample=20", "--vectors=256"
    )
    assert len(record.netlist.flip_flops) > 100

    def losses(fault):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4))
        optimizer, x = torch.optim.SGD(model.parameters(), 0.3), torch.randn(32, 8)
        history = []
        with stuckat.inject(model, fault, optimizer=optimizer, db=db, mode="exact"):
            for _ in range(20):
                optimizer.zero_grad()
                loss = (model(x) - x[:, :4]).square().mean()
                loss.backward()
                optimizer.step()
                history.append(loss.item())
        return history

    # Both units round to nearest, so the same stuck bit of their results must do the same harm.
    ours = next(r for r in records_of(stuckat.open_db()).values() if r.info["unit"] == "fma_bf16")
    with_theirs, with_ours, with_another = (
        losses(f"{unit.name}.n{unit.netlist.result_nets[bit]}.sa1")
        for unit, bit in ((record, 5), (ours, 5), (ours, 4))
    )
    assert with_theirs == with_ours != with_another
    assert with_theirs[-1] < with_theirs[0] / 2
