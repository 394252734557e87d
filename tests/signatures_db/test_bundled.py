"""The bundled database is large, up to date and physically plausible.

Its rows are compared with a fresh simulation of the RTL, and with what each design implies: ECC
corrects a stuck cell, and an error in a systolic array spreads only along the operands' path.

Each row is a signature, the record of what one fault did. Its *shape* says which of a unit's
results go wrong together, and its `footprint` counts the errors at each position. A fault is
*silent* if it gives a wrong result with no alarm, and *masked* if no input vector exposed it.
"""

import re
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest

import stuckat
from stuckat.extractor.audit import audit
from stuckat.extractor.campaign import run_campaign
from stuckat.gates.hdl.built_in_units import built_in_units
from stuckat.gates.netlist.faults import GATE_OUTPUT
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.database import bundled_records
from stuckat.signatures_db.shape import Span
from stuckat.signatures_db.storage.folder import BUNDLED
from support import stimulus_for

CURRENT = {record.info["unit"]: record for record in bundled_records() if record.info["current"]}
SIGNATURES = stuckat.open_db().signatures


def test_the_database_is_large_confirmed_and_varied_and_under_ten_megabytes():
    assert len(SIGNATURES["id"].unique()) == len(SIGNATURES) >= 20_000
    assert pc.all(SIGNATURES["confirmed"]).as_py()
    by_family = Counter()
    for record in CURRENT.values():
        by_family[record.info["family"]] += len(record.signatures)
    assert len(by_family) == 5
    assert min(by_family.values()) >= 500
    fma_signatures = SIGNATURES.filter(pc.starts_with(SIGNATURES["unit"], "fma_"))
    assert len(fma_signatures["behaviour"].unique()) > 6000
    assert sum(file.stat().st_size for file in BUNDLED.iterdir()) < 10**7


def test_every_revision_has_a_verdict_on_every_fault():
    for record in bundled_records():
        assert record.proofs.null_count == 0, "run `make prove`"
        most_aborted = 0.005 * record.info["collapsed"] if record.info["family"] == "tensor" else 0
        assert record.proofs.to_pylist().count("aborted") <= most_aborted


@pytest.mark.parametrize(
    "unit", [name for name, design in built_in_units().items() if design.bundled]
)
def test_the_database_was_made_from_the_current_rtl_and_trace(unit):
    design, record = built_in_units()[unit], CURRENT[unit]
    assert record.info["source_digest"] == design.source_digest(), "run `make rtl`"
    assert record.info["sampled"] == design.bundled["stuck-at"]
    stimulus = stimulus_for(unit)
    assert (record.info["stimulus"], record.info["stimulus_digest"]) == (
        stimulus.origin,
        stimulus.digest,
    )
    assert "GPT-2" in stimulus.origin


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["fma_fp32", "tensor_h100_e4m3", "systolic_e5m2", "cache_parity"])
def test_simulating_a_unit_again_gives_the_stored_rows(unit):
    assert audit(CURRENT[unit], simulate=True, jobs=2) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "outcomes"),
    [("cache_secded", {"corrected"}), ("cache_parity", {"detected"})],
)
def test_no_stuck_storage_cell_is_silent_in_a_protected_cache(unit, outcomes):
    record = CURRENT[unit]
    fault_list = record.fault_list
    sites = fault_list.collapsed // 2
    cells = np.flatnonzero(
        np.isin(fault_list.gates[sites], record.netlist.flip_flops)
        & (fault_list.pins[sites] == GATE_OUTPUT)
    )
    # Each flip-flop has two faults: its output is stuck at 0, or at 1.
    assert len(cells) == 2 * record.info["flip_flops"] > 2 * 4 * 16 * 64
    engine, stimulus = FastEngine(record.netlist), record.load_stimulus()
    signatures, masked = run_campaign(engine, fault_list, cells, stimulus, seed=0, jobs=2)
    assert set(signatures["outcome"].to_pylist()) == outcomes
    assert len(masked) < 0.1 * len(cells)  # The test would prove little if most were masked.
    if unit == "cache_secded":
        assert pc.sum(signatures["wrong"]).as_py() == 0


def test_ecc_stops_silent_errors_from_cells_but_not_from_decoders_and_checkers():
    def silent_stages(unit):
        return set(
            CURRENT[unit].signatures.filter(pc.field("outcome") == "silent")["stage"].to_pylist()
        )

    assert "data_cells" in silent_stages("cache")
    assert {"data_decoder", "data_checker"} <= silent_stages("cache_secded")
    assert not {"data_cells", "tag_cells"} & silent_stages("cache_secded")


@pytest.mark.parametrize("unit", [unit for unit in CURRENT if unit.startswith("systolic")])
def test_in_a_systolic_array_the_shape_follows_from_where_the_fault_is(unit):
    seen = Counter()
    for row in CURRENT[unit].signatures.to_pylist():
        if element := re.match(r"g_row\[(\d)\]\.g_col\[(\d)\]", row["instance"]):
            r, c = map(int, element.groups())
            # Operand A and the control signals travel right, and operand B travels down.
            allowed = np.zeros((4, 4), bool)
            reach = {"operand_a": np.s_[r, c:], "control": np.s_[r, c:], "operand_b": np.s_[r:, c]}
            allowed[reach.get(row["stage"], (r, c))] = True
            hit = np.reshape(row["footprint"], (4, 4)) > 0
            assert not (hit & ~allowed).any(), row["id"]
            cover = np.outer(
                *(Span(**row[f"shape_{axis}"]).cover(4) for axis in ("rows", "columns"))
            )
            assert np.array_equal(cover, hit)
            seen[row["stage"], row["shape"]] += 1
    assert {("multiply", "element"), ("accumulator", "element")} <= set(seen)


def test_only_errors_that_travel_run_from_the_middle_to_the_edge():
    """An error travels if a systolic array passes it on from element to element.

    A span is the set of wrong rows, or of wrong columns. A `length` of None means that it goes on
    to the edge of the array. Only the stages that pass values on may have such a span that starts
    after index 0.
    """
    stages = {
        row["stage"]
        for row in SIGNATURES.select(["stage", "shape_rows", "shape_columns"]).to_pylist()
        for span in (row["shape_rows"], row["shape_columns"])
        if span and span["start"] > 0 and span["length"] is None
    }
    assert (
        {"operand_a", "operand_b"}
        <= stages
        <= {"operand_a", "operand_b", "control", "skew_control"}
    )


def test_every_kind_of_shape_occurs_where_it_should():
    pairs = set(zip(SIGNATURES["stage"].to_pylist(), SIGNATURES["shape"].to_pylist(), strict=True))
    assert {
        ("operand_a", "row"),
        ("operand_b", "column"),
        ("data_cells", "element"),
        ("data_bit_lines", "column"),
        ("data_word_lines", "line"),
        ("read_decoder", "periodic"),
    } <= pairs
