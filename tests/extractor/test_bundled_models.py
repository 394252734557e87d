"""The bundled database has enough transition and transient faults, and they are up to date."""

from collections import Counter

import pyarrow.compute as pc
import pytest

from stuckat.extractor.audit import audit
from stuckat.gates.hdl.built_in_units import built_in_units
from stuckat.gates.netlist.fault_models import STUCK_AT, TRANSIENT, TRANSITION
from stuckat.signatures_db.database import bundled_records


def current(model):
    records = bundled_records(model)
    return {record.info["unit"]: record for record in records if record.info["current"]}


@pytest.mark.parametrize(("model", "least"), [(TRANSITION, 6000), (TRANSIENT, 2000)], ids=str)
def test_each_family_of_arithmetic_has_confirmed_signatures(model, least):
    by_family = Counter()
    for record in current(model).values():
        by_family[record.info["family"]] += pc.sum(record.signatures["confirmed"]).as_py()
    counts = [by_family[family] for family in ("fma", "systolic", "tensor")]
    assert sum(counts) >= least
    assert min(counts) >= least / 4


@pytest.mark.parametrize("model", [TRANSITION, TRANSIENT], ids=str)
def test_the_records_have_the_samples_of_the_manifest_and_the_stimulus_of_stuck_at(model):
    designs, records, stuck_at = built_in_units().values(), current(model), current(STUCK_AT)
    wanted = {d.name: d.bundled[model.name] for d in designs if model.name in d.bundled}
    assert {unit: record.info["sampled"] for unit, record in records.items()} == wanted
    for unit, record in records.items():
        for column in ("revision", "source_digest", "stimulus_digest"):
            assert record.info[column] == stuck_at[unit].info[column], "run `make rtl`"
        assert record.proofs.null_count == 0, "run `make prove`"


def test_a_flipped_storage_cell_is_silent_unless_a_code_protects_it():
    records = current(TRANSIENT)

    def strikes_on_cells(unit, fate):
        signatures = records[unit].signatures
        assert pc.all(signatures["confirmed"]).as_py()
        cells = signatures.filter(pc.ends_with(signatures["stage"], "cells"))
        assert len(cells) > 100
        return pc.sum(cells[f"strikes_{fate}"]).as_py()

    assert min(strikes_on_cells(unit, "silent") for unit in ("cache", "regfile")) > 1000
    assert strikes_on_cells("cache_parity", "detected") > 1000
    assert strikes_on_cells("cache_parity", "silent") == 0
    assert strikes_on_cells("cache_secded", "silent") == 0


def test_the_horizon_outlasts_every_bundled_error():
    for record in current(TRANSIENT).values():
        for table in (record.signatures, record.masked):
            assert not any(table["strikes_cut_off"].to_pylist()), record.name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "unit"),
    [(TRANSITION, "fma_e4m3"), (TRANSIENT, "fma_e4m3"), (TRANSIENT, "regfile")],
    ids=str,
)
def test_simulating_a_record_again_gives_the_stored_rows(model, unit):
    assert audit(current(model)[unit], simulate=True, jobs=1) is None
