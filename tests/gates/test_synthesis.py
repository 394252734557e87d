"""Mapping the built-in units to gates with Yosys (`gates.hdl.built_in_synthesis`).

The results are compared with the netlists that are stored (frozen) in the bundled database, and
with the size of FPnew, an independent open-source FMA.
"""

import pytest

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.built_in_synthesis import synthesise
from stuckat.gates.hdl.built_in_units import built_in_unit
from support import edited, netlist_of

FMA_STAGES = {"unpack", "multiply", "align", "add", "normalise", "round"}


def test_mapping_a_copy_in_another_folder_gives_the_frozen_netlist_with_its_stages(tmp_path):
    design = built_in_unit("fma_e4m3")
    # The edit is empty, so this only copies the sources into a folder with an awkward name.
    netlist = synthesise(edited(design, tmp_path / "a b; c", "fma.sv", "", ""))
    assert netlist.digest == netlist_of("fma_e4m3").digest
    gate_stages = netlist.stage_of[24:]  # The first 24 nets are the three 8-bit inputs.
    assert {netlist.stages[stage].name for stage in gate_stages} == FMA_STAGES
    sources = {stage.name: stage.source.split(":")[0] for stage in netlist.stages}
    assert all(sources[stage] == f"fma_{stage}.sv" for stage in FMA_STAGES)


@pytest.mark.parametrize(("unit", "fpnew_gates"), [("fma_fp32", 6808), ("fma_bf16", 1777)])
def test_the_fma_is_within_a_fifth_of_the_size_of_fpnew(unit, fpnew_gates):
    assert netlist_of(unit).gate_count == pytest.approx(fpnew_gates, rel=0.2)


def test_a_syntax_error_is_reported_with_its_file(tmp_path):
    design = edited(built_in_unit("fma_e5m2"), tmp_path, "fma_add.sv", "assign sign_o", "assign")
    with pytest.raises(NetlistError, match=r"fma_add\.sv:\d+"):
        synthesise(design)
