import pytest

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.built_in_synthesis import synthesise
from stuckat.gates.hdl.built_in_units import built_in_unit
from support import edited, netlist_of

STAGES = {"unpack", "multiply", "align", "add", "normalise", "round"}


def test_mapping_a_copy_elsewhere_gives_the_frozen_netlist_with_its_stages(tmp_path):
    design = built_in_unit("fma_e4m3")
    netlist = synthesise(edited(design, tmp_path / "a b; c", "fma.sv", "", ""))
    assert netlist.digest == netlist_of("fma_e4m3").digest
    assert {netlist.stages[stage].name for stage in netlist.stage_of[24:]} == STAGES
    sources = {stage.name: stage.source.split(":")[0] for stage in netlist.stages}
    assert all(sources[stage] == f"fma_{stage}.sv" for stage in STAGES)


@pytest.mark.parametrize(("unit", "fpnew"), [("fma_fp32", 6808), ("fma_bf16", 1777)])
def test_the_fma_is_within_a_fifth_of_the_size_of_fpnew(unit, fpnew):
    assert netlist_of(unit).gate_count == pytest.approx(fpnew, rel=0.2)


def test_a_syntax_error_is_reported_with_its_file(tmp_path):
    design = edited(built_in_unit("fma_e5m2"), tmp_path, "fma_add.sv", "assign sign_o", "assign")
    with pytest.raises(NetlistError, match=r"fma_add\.sv:\d+"):
        synthesise(design)
