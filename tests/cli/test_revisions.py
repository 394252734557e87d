"""How the commands treat a unit of which the bundled database holds two revisions.

A revision is one netlist of a unit, named by six hex digits of its hash. The commands count only
the current revision, unless an option or a fault's ID names the earlier one.
"""

import csv
import json

import pytest

import stuckat
from stuckat.cli.screen import _records_to_screen
from stuckat.gates.netlist.fault_models import STUCK_AT
from stuckat.signatures_db.database import current_units
from support import run

DB = stuckat.open_db()
UNIT, EARLIER = "tensor_h100_bf16", "3eda78"
CURRENT = current_units(DB)  # each unit's current revision, by the unit's name


def test_the_summary_lists_replaced_revisions_and_leaves_them_out_of_its_totals():
    printed = run("db", "summary").stdout
    assert f"{EARLIER} (replaced)" in printed
    assert f": {sum(len(record.signatures) for record in CURRENT.values()):,} signatures" in printed


@pytest.mark.slow
@pytest.mark.parametrize("command", [["list"], ["list", "--undetected"], ["export"]])
def test_a_units_name_means_its_current_revision_and_an_earlier_one_can_be_named(command):
    def revisions(*filters):
        rows = json.loads(run("db", *command, "--stage", "truncate", *filters, "--json").stdout)
        return {row["revision"] for row in rows if row["unit"] == UNIT}

    assert revisions() == revisions("--unit", UNIT) == {CURRENT[UNIT].info["revision"]}
    assert revisions("--unit", f"{UNIT}.{EARLIER}") == {EARLIER}


def test_the_exported_table_of_units_has_every_revision():
    rows = csv.DictReader(run("db", "export", "--table", "units").stdout.splitlines())
    assert [row["revision"] for row in rows] == DB.units["revision"].to_pylist()


@pytest.mark.slow
def test_a_faulty_unit_is_screened_with_the_vectors_of_the_faults_own_revision():
    [record] = _records_to_screen(DB, STUCK_AT, (UNIT,), f"{UNIT}.{EARLIER}.n18040.sa1")
    assert record.info["revision"] == EARLIER
