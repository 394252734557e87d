"""Every public name, option and bundled fault ID of an earlier release still exists.

The oracles are `surface.txt` and `ids.txt`, which `tools/promises.py` writes and explains. Anything
new must be added to them, so that nothing becomes public by accident.
"""

import pytest

import promises
from stuckat.signatures_db.database import all_records, open_db

RECORDS = all_records(open_db())
ID_LINES = [line.split() for line in promises.promised("ids.txt")]


def test_every_released_name_argument_and_option_is_still_there():
    released = promises.promised("surface.txt")
    assert "stuckat.inject(rate) is optional" in released
    assert sorted(set(released) - set(promises.surface())) == []


@pytest.mark.parametrize("netlist", sorted({name for name, *_ in ID_LINES}))
def test_every_released_id_has_a_signature_and_names_the_same_fault(netlist):
    records = [record for record in RECORDS if record.name == netlist]
    record, present = (
        records[0],
        {name for one in records for name in one.signatures["id"].to_pylist()},
    )
    for _, digest, *faults in (line for line in ID_LINES if line[0] == netlist):
        assert [fault for fault in faults if f"{netlist}.{fault}" not in present] == []
        assert promises.faults_digest(record, faults) == digest


def test_every_public_name_and_bundled_id_is_recorded_as_a_promise():
    assert promises.unpromised() == {"surface.txt": [], "ids.txt": []}, "run tools/promises.py"
