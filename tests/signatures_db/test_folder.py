"""Writing a database's folder and reading it back.

What is written must come back byte for byte, and must open with plain pyarrow. Damaged or foreign
files must be refused, and a failed write must leave the old database as it was.

The fixture `small_db` is a database of two units, `fma_e4m3` and `fma_bf16`, each simulated on 500
input vectors. `own_db` is a copy of it that a test may change.
"""

import os
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import stuckat
from stuckat.core.errors import DatabaseError
from stuckat.core.files import atomic as files
from stuckat.gates.netlist.graph import Port
from stuckat.signatures_db.storage import encoding
from stuckat.signatures_db.storage.folder import read_netlists, read_records
from stuckat.signatures_db.storage.writing import write_records
from support import random_bits, random_netlist, run, stimulus_of

EXTRACT = ["extract", "fma_e5m2", "--sample", "5", "--vectors", "9", "--no-confirm", "--out"]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def rewrite_metadata(folder, **changes):
    """Overwrite some of the `stuckat.*` keys in the metadata of a database's root file."""
    table = pa.ipc.open_file((folder / "units.arrow").read_bytes()).read_all()
    metadata = {f"stuckat.{key}".encode(): value for key, value in changes.items()}
    table = table.replace_schema_metadata(table.schema.metadata | metadata)
    with pa.ipc.new_file(folder / "units.arrow", table.schema) as writer:
        writer.write(table)


def test_every_file_is_plain_arrow(small_db):
    tables = {file.name: pa.ipc.open_file(file).read_all() for file in small_db.iterdir()}
    assert (
        tables["signatures.arrow"].to_pylist() == stuckat.open_db(small_db).signatures.to_pylist()
    )
    (stimulus,) = (table for name, table in tables.items() if name.startswith("stimulus.fma_bf16"))
    assert stimulus.schema.types == [pa.uint16()] * 3
    assert len(stimulus) == 500


def test_writing_what_was_read_gives_the_same_bytes(small_db, tmp_path):
    write_records(tmp_path / "copy", read_records(small_db))
    assert contents(tmp_path / "copy") == contents(small_db)


def test_netlists_that_are_read_without_the_signatures_are_checked_too(own_db):
    first, second = read_netlists(own_db)
    assert [first.netlist.name, second.netlist.name] == [one.name for one in read_records(own_db)]
    gates = own_db / f"gates.{second.name}.arrow"
    gates.write_bytes(gates.read_bytes()[::-1])
    with pytest.raises(DatabaseError, match="truncated or damaged"):
        _ = second.netlist


def test_a_netlist_with_wide_gates_and_flip_flops_survives_storage():
    netlist = random_netlist(1, clocked=True)
    again = encoding.read_netlist(encoding.describe_netlist(netlist), encoding.gates_table(netlist))
    assert (again.kinds, again.fanin, again.outputs) == (
        netlist.kinds,
        netlist.fanin,
        netlist.outputs,
    )


def test_a_stimulus_of_odd_and_wide_ports_survives_storage():
    ports = [Port(name="a", nets=(0, 1, 2)), Port(name="b", nets=tuple(range(3, 73)))]
    bits = random_bits(0, 40_000, 73)
    batches = encoding.stimulus_batches(ports, stimulus_of(bits))
    assert np.array_equal(np.vstack(list(encoding.stimulus_chunks(ports, batches))), bits)


@pytest.mark.parametrize(
    "pattern", ["units.*", "signatures.*", "masked.*", "gates.*", "stimulus.*"]
)
def test_a_truncated_or_missing_file_is_named(own_db, pattern):
    file = next(own_db.glob(pattern))
    for size in (file.stat().st_size // 2, 0):
        os.truncate(file, size)
        with pytest.raises(DatabaseError, match=rf"{file.name} is truncated or damaged"):
            stuckat.open_db(own_db)
    file.unlink()
    with pytest.raises(DatabaseError, match=file.name):
        stuckat.open_db(own_db)


@pytest.mark.parametrize("pattern", ["signatures.*", "gates.*", "stimulus.*"])
def test_one_changed_byte_is_noticed(own_db, pattern):
    file = next(own_db.glob(pattern))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    result = run("db", "check", "--quick", "--db", own_db)
    assert (result.exit_code, file.name in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": "3"}, "format 3.*upgrade stuckat"),
        ({"kind": "other"}, "not a stuckat database"),
        ({"rows": "0"}, "does not match its checksum"),
        ({"files": '{"../x": {}}'}, "outside the folder"),
    ],
)
def test_a_newer_or_foreign_database_is_refused_and_never_overwritten(own_db, changes, message):
    rewrite_metadata(own_db, **changes)
    before = contents(own_db)
    with pytest.raises(DatabaseError, match=message):
        stuckat.open_db(own_db)
    assert run(*EXTRACT, own_db).exit_code == 2
    assert contents(own_db) == before


def test_extract_refuses_to_write_to_a_folder_or_file_that_is_not_a_database(tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    for out in (tmp_path, tmp_path / "thesis.tex"):
        result = run(*EXTRACT, out)
        assert result.exit_code == 2
        assert "will not be overwritten" in result.stderr
    assert contents(tmp_path) == {"thesis.tex": b"mine"}


@pytest.mark.parametrize("can_swap", [True, False])
def test_adding_to_a_database_keeps_the_files_beside_it(monkeypatch, own_db, can_swap):
    """Without `can_swap`, the file system cannot exchange two folders in one atomic step."""
    if not can_swap:
        monkeypatch.setattr(files, "_exchange", lambda *_: False)
    (own_db / "notes").mkdir()
    own_db.chmod(0o700)
    with (own_db / "notes" / "a.txt").open("w") as log:
        assert run(*EXTRACT, own_db).exit_code == 0
        log.write("mine")
    assert own_db.stat().st_mode & 0o777 == 0o700
    assert "fma_e5m2" in stuckat.open_db(own_db).units["unit"].to_pylist()
    assert (own_db / "notes" / "a.txt").read_text() == "mine"
    assert list(own_db.parent.iterdir()) == [own_db]


def test_writing_records_replaces_every_unit_and_removes_their_files(own_db):
    write_records(own_db, read_records(own_db)[:1])
    assert stuckat.open_db(own_db).units["unit"].to_pylist() == ["fma_e4m3"]
    assert not list(own_db.glob("*bf16*"))


@pytest.mark.parametrize("killed_in", ["writing.fingerprint", "files._exchange"])
def test_a_writer_that_is_killed_leaves_the_old_database_whole(own_db, killed_in):
    before = contents(own_db)
    script = f"""
import os, sys
from pathlib import Path
from stuckat.core.files import atomic as files
from stuckat.signatures_db.storage import folder, writing
records = folder.read_records(Path(sys.argv[1]))[:1]
real = {killed_in}
{killed_in} = lambda path, *more: os.kill(os.getpid(), 9) if "stuckat-" in str(path) else real(path)
writing.write_records(Path(sys.argv[1]), records)
"""
    assert subprocess.run([sys.executable, "-c", script, own_db]).returncode == -signal.SIGKILL
    assert contents(own_db) == before
