"""An export for sharing gives away none of a design's settings, and still works as a database.

`stuckat db export --replay-only` writes such an export. It has no netlists, but its recorded errors
can still be copied into a model's tensors (replayed).

The tests plant known secrets in a small design, and search every decoded value of the export for
them. Commands that run on an export are compared with the same commands on its source.
"""

import dataclasses
import json
import shutil

import pyarrow as pa
import pytest

import stuckat
from stuckat.signatures_db.storage import schema
from stuckat.signatures_db.storage.folder import read_records
from stuckat.signatures_db.storage.writing import write_records
from support import ROOT, run

RELEASED = ROOT / "tests" / "released" / "samples" / "1"
# Four secrets, which enter the extraction as a constant on an input (`--tie`), a parameter (`-G`),
# a macro (`-D`) and an input vector (`--stimulus`).
TIE, PARAMETER, MACRO, OPERAND = 0xC0FFEE42, 0x5EC2E7A1, 0x1BADB002, 0x7E57DA7A
LOCK = """
module lock #(parameter logic [31:0] Key = 0) (
  input  logic [31:0] key_i, a_i,
  output logic [31:0] tied_o, fixed_o, macro_o, a_o
);
  assign tied_o = key_i;
  assign fixed_o = Key;
  assign macro_o = `MACRO;
  assign a_o = ~(~a_i);
endmodule
"""


def export(database, out, *options):
    result = run("db", "export", "--replay-only", "--db", database, "--out", out, *options)
    assert result.exit_code == 0, result.stderr
    return out


def decoded(database):
    """Return all of a database's values and metadata as one text, read with pyarrow alone."""
    tables = [pa.ipc.open_file(file).read_all() for file in database.iterdir()]
    return " ".join(f"{table.schema.metadata} {table.to_pylist()}" for table in tables).lower()


@pytest.fixture(scope="module")
def private_db(tmp_path_factory):
    """A full database, extracted from a design with the four secrets."""
    folder = tmp_path_factory.mktemp("private")
    (folder / "lock.sv").write_text(LOCK)
    (folder / "customer_x.csv").write_text(f"a_i\n{OPERAND:#x}\n0x0\n")
    options = ["--tie", f"key_i={TIE:#x}", "-G", f"Key={PARAMETER}", "-D", f"MACRO={MACRO}"]
    options += ["--stimulus", folder / "customer_x.csv", "--seed", 987654321, "--all"]
    result = run("extract", folder / "lock.sv", *options, "--no-confirm", "--out", folder / "db")
    assert result.exit_code == 0, result.stderr
    return folder / "db"


def test_an_export_holds_no_tie_parameter_vector_or_digest(private_db, tmp_path):
    (unit,) = stuckat.open_db(private_db).units.to_pylist()
    secrets = [f"{TIE:x}", str(PARAMETER), f"{PARAMETER:x}", f"{MACRO:x}", f"{OPERAND:x}"]
    secrets += ["customer_x", "987654321"]
    secrets += [unit[f"{name}_digest"][:12] for name in ("source", "netlist", "stimulus")]
    secrets += stuckat.open_db(private_db).signatures["behaviour"].to_pylist()
    full, shared = decoded(private_db), decoded(export(private_db, tmp_path / "shared"))
    assert [secret for secret in secrets if secret not in full] == []
    assert [secret for secret in secrets if secret in shared] == []


def test_the_nets_of_a_constant_output_do_not_spell_out_its_value(private_db, tmp_path):
    def spelled(database):
        """Read a constant from its port's nets. Bit 0 is 1, and so is each bit on the same net."""
        (ports,) = stuckat.open_db(database).units["outputs"].to_pylist()
        nets = next(port["nets"] for port in ports if port["name"] == "fixed_o")
        return sum((net == nets[0]) << bit for bit, net in enumerate(nets))

    assert spelled(private_db) == PARAMETER
    assert spelled(export(private_db, tmp_path / "shared")) == 1


def test_a_column_that_is_added_later_is_not_exported(private_db, tmp_path, monkeypatch):
    (record,) = read_records(private_db)
    for name in ("UNITS", "SIGNATURES"):
        later = getattr(schema, name).append(pa.field("later", pa.string()))
        monkeypatch.setattr(schema, name, later)
    column = pa.repeat("a secret", len(record.signatures))
    record = dataclasses.replace(
        record,
        info={**record.info, "later": "a secret"},
        signatures=record.signatures.append_column("later", column),
    )
    write_records(tmp_path / "later", [record])
    assert "a secret" in decoded(tmp_path / "later")
    assert "a secret" not in decoded(export(tmp_path / "later", tmp_path / "shared"))


def test_an_export_has_the_same_summary_and_shows_its_signatures(private_db, tmp_path):
    shared = export(private_db, tmp_path / "shared")
    (full_summary,), (shared_summary,) = (
        json.loads(run("db", "summary", "--json", "--db", database).stdout)
        for database in (private_db, shared)
    )
    assert [key for key in full_summary if full_summary[key] != shared_summary[key]] == ["stimulus"]
    shown = run("db", "show", stuckat.open_db(shared).sample(), "--db", shared)
    assert (shown.exit_code, "_o[" in shown.stdout, "witnesses" in shown.stdout) == (0, True, False)


def test_exporting_an_old_export_removes_its_digests_and_a_second_time_changes_nothing(tmp_path):
    once = export(RELEASED / "replay_database", tmp_path / "once")
    digest = stuckat.open_db(RELEASED / "replay_database").units["source_digest"][0].as_py()
    assert digest not in decoded(once)
    twice = export(once, tmp_path / "twice")
    assert all((twice / file.name).read_bytes() == file.read_bytes() for file in once.iterdir())


def test_a_saved_site_tells_exports_of_different_stimuli_apart(tmp_path):
    """A site is a `FaultSite`: a fault and its settings. A stimulus is a set of input vectors."""
    exports = []
    for seed in (0, 1):
        options = ["--all", "--vectors", 20, "--no-confirm", "--seed", seed, "--jobs", 1]
        run("extract", "fma_e5m2", *options, "--out", tmp_path / "db")
        exports.append(stuckat.open_db(export(tmp_path / "db", tmp_path / f"shared{seed}")))
    fault = exports[0].signatures.sort_by("wrong")["id"][-1].as_py()
    site = stuckat.FaultSite(exports[0].signature(fault), profile="mask")
    site.save(tmp_path / "site.json")
    assert stuckat.FaultSite.load(tmp_path / "site.json", exports[0]) == site
    with pytest.raises(stuckat.StuckatError, match="another stimulus_digest"):
        stuckat.FaultSite.load(tmp_path / "site.json", exports[1])


def test_dse_gives_the_same_risk_from_an_export_of_a_built_in_unit(tmp_path):
    options = ["--sample", 30, "--vectors", 64, "--no-confirm", "--jobs", 1]
    run("extract", "tensor_h100_e5m2", *options, "--out", tmp_path / "db")
    command = ["dse", "evaluate", "--unit", "arrays=tensor_h100_e5m2", "--set", "cores=64", "--db"]
    full = run(*command, tmp_path / "db")
    shared = export(tmp_path / "db", tmp_path / "shared")
    shutil.rmtree(tmp_path / "db")
    assert (full.exit_code, run(*command, shared).stdout) == (0, full.stdout)


def test_training_replays_a_fault_from_an_export(small_db, tmp_path):
    shared = export(small_db, tmp_path / "shared", "--unit", "fma_bf16")
    fault = stuckat.open_db(shared).signatures.sort_by("wrong")["id"][-1].as_py()
    options = ["--steps", 2, "--evaluations", 1, "--batch", 1, "--context", 8, "--twins", 1]
    command = ["train", "--db", shared, "--fault", fault, "--mode", "replay:mask", "--json"]
    assert json.loads(run(*command, *options).stdout)["elements"] > 0
