"""`stuckat extract` adds to an existing database, and loses nothing without `--force`.

The resulting databases are compared byte for byte with the files from before, or with a database
that was extracted in one go. `stuckat db check` must accept each of them.

The fixture `own_db` is a database of two units, `fma_e4m3` and `fma_bf16`, that a test may change.
`RELEASED` holds sample databases that a released version of stuckat wrote.
"""

import os
import shutil
import stat
import subprocess
import sys

import pyarrow as pa
import pytest

import stuckat
from stuckat.signatures_db.storage import folder, writing
from support import ROOT, run

RELEASED = ROOT / "tests" / "released" / "samples" / "1"
QUICK = ["--sample", "5", "--vectors", "9", "--no-confirm", "--jobs", "1"]


def extract(out, *arguments):
    return run("extract", *QUICK, "--out", out, *arguments)


def contents(database):
    return {file.name: file.read_bytes() for file in database.iterdir()}


def units_in(database):
    """Return the names of a database's units, after checking that the database is sound."""
    assert run("db", "check", "--db", database, "--jobs", 1).exit_code == 0
    return stuckat.open_db(database).units["unit"].to_pylist()


def test_extracting_units_one_by_one_gives_the_bytes_of_extracting_them_together(tmp_path):
    extract(tmp_path / "together", "fma_e5m2", "fma_e4m3")
    extract(tmp_path / "apart", "fma_e5m2", "--seed", 1)
    extract(tmp_path / "apart", "fma_e4m3")
    stderr = extract(tmp_path / "apart", "fma_e5m2").stderr
    assert contents(tmp_path / "apart") == contents(tmp_path / "together")
    first, second = (record.name for record in folder.read_records(tmp_path / "apart"))
    assert f"replaced {first}; kept {second}." in stderr


def test_an_edited_design_replaces_its_earlier_revision_and_no_other_unit(own_db, tmp_path):
    for gate in ("AND", "OR"):
        (tmp_path / "fma.bench").write_text(f"INPUT(a)\nINPUT(b)\nOUTPUT(y)\ny = {gate}(a, b)\n")
        assert extract(own_db, tmp_path / "fma.bench").exit_code == 0
    assert units_in(own_db) == ["fma_e4m3", "fma_bf16", "fma"]
    assert len(list(own_db.glob("gates.fma.*"))) == 1


@pytest.mark.parametrize(("name", "unit"), [("own_database", "toggle"), ("database", "fma_e5m2")])
def test_a_released_database_gains_a_unit_and_its_files_are_not_rewritten(tmp_path, name, unit):
    database = shutil.copytree(RELEASED / name, tmp_path / "db")
    before = stuckat.open_db(database)
    stimulus = next(database.glob("stimulus.*"))
    inode = stimulus.stat().st_ino
    assert extract(database, "fma_e4m3").exit_code == 0
    assert units_in(database) == [unit, "fma_e4m3"]
    after = stuckat.open_db(database)
    assert after.signatures[: len(before.signatures)].equals(before.signatures)
    assert after.units[:1].equals(before.units)
    assert stimulus.stat().st_ino == inode


# This script runs the command line. It waits to write until its stdin closes, so that two copies
# can start at the same moment, and it writes slowly, so that they overlap.
RACING_WRITER = """
import sys, time
from stuckat.cli.main import main
from stuckat.signatures_db.storage import folder, writing
from stuckat.signatures_db.storage import merging
add, write = merging.add_records, writing._write_arrow
def together(*arguments):
    print("ready", flush=True)
    sys.stdin.read()
    return add(*arguments)
merging.add_records = together
writing._write_arrow = lambda *arguments: time.sleep(0.05) or write(*arguments)
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True])
def test_two_processes_that_write_at_once_lose_nothing_and_leave_no_stray_files(tmp_path, exists):
    database, units = tmp_path / "db", ["fma_e4m3", "fma_e5m2"]
    if exists:
        shutil.copytree(RELEASED / "own_database", database)
    command = [sys.executable, "-c", RACING_WRITER, "extract", *QUICK, "--out", database]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([*command, units[0]], **pipes) as first,
        subprocess.Popen([*command, units[1]], **pipes) as second,
    ):
        assert [writer.stdout.readline() for writer in (first, second)] == [b"ready\n"] * 2
        for writer in (first, second):
            writer.stdin.close()
        assert [writer.wait() for writer in (first, second)] == [0, 0]
    assert sorted(units_in(database)) == ([*units, "toggle"] if exists else units)
    assert list(tmp_path.iterdir()) == [database]
    assert not list(database.glob(".*"))


def test_without_locks_the_later_writer_stops_and_the_earlier_loses_nothing(own_db, monkeypatch):
    def no_locks(*_):
        raise OSError(38, "Function not implemented")

    def overtaken(*arguments):
        """Let a second writer run from start to finish in the middle of the first one's write."""
        monkeypatch.setattr(writing, "_write_root", write_root)
        assert extract(own_db, "regfile").exit_code == 0
        write_root(*arguments)

    write_root = writing._write_root
    monkeypatch.setattr("fcntl.flock", no_locks)
    monkeypatch.setattr(writing, "_write_root", overtaken)
    assert "another process changed" in extract(own_db, "fma_e5m2").stderr
    assert units_in(own_db) == ["fma_e4m3", "fma_bf16", "regfile"]


def test_a_private_database_stays_private_including_the_files_of_a_new_unit(own_db):
    for file in own_db.iterdir():
        file.chmod(0o600)
    assert extract(own_db, "fma_e4m3", "fma_e5m2").exit_code == 0
    assert {stat.S_IMODE(file.stat().st_mode) for file in own_db.iterdir()} == {0o600}


def test_a_damaged_unit_can_be_extracted_again_but_is_dropped_only_with_force(own_db):
    os.truncate(next(own_db.glob("stimulus.fma_e4m3.*")), 10)
    repaired = shutil.copytree(own_db, own_db.with_name("repaired"))
    assert extract(repaired, "fma_e4m3").exit_code == 0
    assert units_in(repaired) == ["fma_e4m3", "fma_bf16"]
    before, refused = contents(own_db), extract(own_db, "fma_e5m2")
    assert (refused.exit_code, contents(own_db)) == (2, before)
    assert "--force to drop fma_e4m3" in refused.stderr
    assert "removed fma_e4m3" in extract(own_db, "fma_e5m2", "--force").stderr
    assert units_in(own_db) == ["fma_bf16", "fma_e5m2"]


def test_a_changed_byte_in_a_kept_file_is_still_noticed_afterwards(own_db):
    file = next(own_db.glob("stimulus.*"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    assert extract(own_db, "fma_e5m2").exit_code == 0
    assert file.name in run("db", "check", "--quick", "--db", own_db).stderr


def test_a_column_from_a_later_release_is_not_dropped_without_force(own_db):
    units = pa.ipc.open_file((own_db / "units.arrow").read_bytes()).read_all()
    units = units.append_column("later", pa.array([1, 2]))
    metadata = units.schema.metadata | {b"stuckat.rows": folder.rows_digest(units)}
    units = units.replace_schema_metadata(metadata)
    with pa.ipc.new_file(own_db / "units.arrow", units.schema) as writer:
        writer.write(units)
    # "later" is the name of the added column.
    assert "holds later, which only a later release knows" in extract(own_db, "fma_e5m2").stderr


def test_a_full_database_and_an_export_replace_each_other_only_by_force(own_db, tmp_path):
    export = ["db", "export", "--replay-only", "--db", RELEASED / "database", "--out", own_db]
    for command, kinds in (
        (export, {"masks"}),
        (["extract", "fma_e4m3", *QUICK, "--out", own_db], {"gates", "stimulus"}),
    ):
        before, refused = contents(own_db), run(*command)
        assert (refused.exit_code, "--force" in refused.stderr) == (2, True)
        assert contents(own_db) == before
        assert run(*command, "--force").exit_code == 0
        kinds_present = {name.split(".")[0] for name in contents(own_db)}
        assert (kinds_present - {"units", "signatures", "masked"}, len(units_in(own_db))) == (
            kinds,
            1,
        )
        assert run(*command).exit_code == 0


def test_force_keeps_the_other_units_and_the_users_files(own_db):
    (own_db / "thesis.tex").write_text("mine")
    assert extract(own_db, "fma_e5m2", "--force").exit_code == 0
    assert units_in(own_db) == ["fma_e4m3", "fma_bf16", "fma_e5m2"]
    assert (own_db / "thesis.tex").read_text() == "mine"
