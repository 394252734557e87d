"""The commands `simulate`, `db` and `extract`, and the behaviour that all commands share.

The shared behaviour covers messages for bad input and for a full disk, the examples in the help,
and starting without slow imports. A signature records the errors that one fault causes. Its
witnesses are input vectors that expose the fault, stored with their wrong outputs.
"""

import csv
import dataclasses
import io
import json
import re
import shlex
import subprocess
import sys
import tempfile

import pyarrow as pa
import pyarrow.parquet
import pytest

import stuckat
from stuckat.cli.main import main
from stuckat.core.extras import install_command
from stuckat.gates.hdl.built_in_units import built_in_unit, built_in_units
from stuckat.signatures_db.export.tables import write_text
from stuckat.signatures_db.storage.folder import read_records
from stuckat.signatures_db.storage.writing import write_records
from support import edited, run


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fast", "verilator"])
def test_simulate_computes_a_times_b_plus_c(tmp_path, engine):
    # The rows are 1.5 * 2 + 1, then 0 * 0 + -0, then 448 * 448, which overflows to NaN.
    (tmp_path / "in.csv").write_text("a,b,c\n3c,40,38\n0,0,80\n7e,7e,0\n")
    result = run("simulate", "fma_e4m3", "--stimulus", tmp_path / "in.csv", "--engine", engine)
    assert result.stdout == "y\n48\n00\n7f\n"


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fast", "verilator"])
def test_simulate_steps_a_clocked_unit_from_zero_state(tmp_path, engine):
    (tmp_path / "in.csv").write_text("write,waddr,wdata,raddr\n1,2,a5,2\n0,2,ff,2\n0,0,0,3\n")
    result = run("simulate", "regfile", "--stimulus", tmp_path / "in.csv", "--engine", engine)
    assert result.stdout == "rdata\n00000000\n000000a5\n00000000\n"


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fast", "verilator"])
def test_simulating_the_stored_stimulus_shows_a_signatures_witnesses(small_db, tmp_path, engine):
    fault = stuckat.open_db(small_db).sample("fma_e4m3")
    rows = pa.ipc.open_file(next(small_db.glob("stimulus.fma_e4m3*"))).read_all().to_pylist()
    (tmp_path / "in.csv").write_text(
        "a,b,c\n" + "".join("{a:x},{b:x},{c:x}\n".format(**row) for row in rows)
    )
    command = ["simulate", "fma_e4m3", "--stimulus", tmp_path / "in.csv", "--engine", engine]
    clean = run(*command).stdout.split()[1:]
    faulty = run(*command, "--signature", fault, "--db", small_db).stdout.split()[1:]
    assert sum(map(str.__ne__, clean, faulty)) / len(rows) == fault["activation"]
    assert all(faulty[witness["vector"]] == witness["output"] for witness in fault["witnesses"])


def test_list_filters_sorts_and_limits(small_db):
    options = ["--unit", "fma_bf16", "--stage", "add", "--stage", "round", "--min-activation", 0.1]
    listed = run(
        "db", "list", "--db", small_db, *options, "--sort", "activation", "--limit", 5, "--json"
    )
    rows = stuckat.open_db(small_db).signatures.to_pylist()
    rates = [
        row["activation"]
        for row in rows
        if row["unit"] == "fma_bf16" and row["stage"] in ("add", "round")
    ]
    assert [row["activation"] for row in json.loads(listed.stdout)] == sorted(rates)[::-1][:5]
    catastrophic = run("db", "list", "--db", small_db, "--severity", "catastrophic")
    listed_ids = [line.split()[0] for line in catastrophic.stdout.splitlines()[1:]]
    assert listed_ids == [row["id"] for row in rows if row["severity"] >= 100]


def test_show_draws_a_bar_for_each_bit_that_flips(small_db):
    fault = stuckat.open_db(small_db).sample("fma_bf16", stage="align")
    lines = run("db", "show", fault, "--db", small_db).stdout.splitlines()
    fields = ("sign", "exponent", "mantissa")
    bars = {
        int(words[0]): words[2:] for words in map(str.split, lines) if set(words[1:2]) & set(fields)
    }
    assert sorted(bars) == list(range(16))
    for bit, bar in bars.items():
        assert bool(bar) == bool(fault["rises"][bit] + fault["falls"][bit])


def test_summary_counts_what_the_tables_hold(small_db):
    rows = json.loads(run("db", "summary", "--db", small_db, "--json").stdout)
    assert sum(row["signatures"] for row in rows) == len(stuckat.open_db(small_db).signatures)
    assert all(row["masked"] + row["silent"] == pytest.approx(1) for row in rows)
    assert "Gaussian operands, seed 5" in run("db", "summary", "--db", small_db).stdout


def test_csv_json_and_parquet_exports_hold_the_same_rows(small_db, tmp_path):
    table = stuckat.open_db(small_db).signatures
    for kind in ("csv", "json", "parquet"):
        assert run("db", "export", "--db", small_db, "--out", tmp_path / f"x.{kind}").exit_code == 0
    assert pyarrow.parquet.read_table(tmp_path / "x.parquet").to_pylist() == table.to_pylist()
    from_json = json.loads((tmp_path / "x.json").read_text(), parse_constant=pytest.fail)
    from_csv = list(csv.DictReader((tmp_path / "x.csv").read_text().splitlines()))
    for row, json_row, csv_row in zip(table.to_pylist(), from_json, from_csv, strict=True):
        assert row["witnesses"] == json_row["witnesses"] == json.loads(csv_row["witnesses"])
        assert row["severity"] == float(json_row["severity"]) == float(csv_row["severity"])


def test_a_csv_export_escapes_text_that_a_spreadsheet_would_run_as_a_formula():
    stream = io.StringIO()
    write_text(pa.table({"name": ["=1+1"], "number": [-1]}), "csv", stream)
    assert stream.getvalue() == "name,number\n'=1+1,-1\n"


def test_check_passes_an_intact_database_and_names_a_row_that_was_altered(own_db):
    assert run("db", "check", "--db", own_db).exit_code == 0
    record = read_records(own_db)[0]
    rows = record.signatures.to_pylist()
    rows[3]["rises"][0] += 1
    altered = pa.Table.from_pylist(rows, record.signatures.schema)
    write_records(own_db, [dataclasses.replace(record, signatures=altered)])
    result = run("db", "check", "--db", own_db)
    assert result.exit_code == 1
    assert f"{rows[3]['id']} stores rises" in result.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("verify fma_bf61", "unknown unit 'fma_bf61'.*fma_bf16"),
        ("extract fma_e5m2 --all --sample 3 --out new", "exclude each other"),
        ("extract fma_e5m2 --stimulus empty.csv --out new", "gives no vectors"),
        ("extract fma_e5m2 --stimulus in.csv --vectors 2 --out new", "only 1 vectors"),
        ("extract fma_e5m2 --stimulus in.csv --no-confirm --out in.csv/db", "Not a directory"),
        ("simulate fma_e5m2 --stimulus in.csv --signature nothing", "nearest signatures"),
        ("extract fma_e5m2 --out .", "holds the working folder"),
        ("db export --to csv --out db/units.arrow", "database's own file"),
        ("db export --out in.csv/x.csv", "cannot write .*in.csv/x.csv: Not a directory"),
        ("db summary --db nowhere", "does not exist"),
        ("db list --db .", "not a stuckat database"),
        ("db list --stage multipy", "unknown stage.*multiply"),
        ("db export --out x.xlsx", "say which with --to"),
        ("db export --table units --stage add", "no stage to filter by"),
    ],
)
def test_bad_input_exits_2_with_one_message(monkeypatch, tmp_path, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("a,b,c\n1,2,3\n")
    (tmp_path / "empty.csv").write_text("a,b,c\n")
    result = run(*command.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert re.match(f"Error: .*{message}", result.stderr.splitlines()[-1])
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("--help >/dev/full", "stdout"),
        ("db list >/dev/full", "stdout"),
        ("extract fma_e4m3 --sample 20 --no-confirm --out db", "the temporary folder"),
        ("db export --unit fma_e5m2 --out old.csv --force", "old.csv"),
        ("dse explore --budget 20 --out log.jsonl", "log.jsonl"),
    ],
)
def test_a_full_disk_gives_one_line_and_keeps_the_old_file(tmp_path, command, place):
    (tmp_path / "old.csv").write_text("old")
    line = f"ulimit -f 8; {shlex.quote(sys.executable)} -B -m stuckat {command}"
    done = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert re.match(f"Error: cannot write .*{place}", done.stderr.splitlines()[-1])
    assert (tmp_path / "old.csv").read_text() == "old"


def test_the_error_for_an_unwritable_cache_names_the_variable_that_moves_it(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path / "file" / "cache"))
    result = run("dse", "explore", "--out", tmp_path / "log.jsonl")
    assert re.match("Error: cannot write the cache, .*set STUCKAT_CACHE", result.stderr)


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        ({}, '".[rtl]"` in a clone'),
        ({"url": "file:///my%20clone", "dir_info": {"editable": True}}, "-e '/my clone[rtl]'"),
        ({"url": "file:///x.whl", "archive_info": {}}, "'stuckat[rtl] @ file:///x.whl'"),
        (
            {"url": "file:///x", "vcs_info": {"vcs": "git", "commit_id": "ab12"}},
            "'stuckat[rtl] @ git+file://localhost/x@ab12'",
        ),
    ],
)
def test_the_advice_for_a_missing_extra_names_the_source_that_stuckat_was_installed_from(
    origin, command
):
    assert f"pip install {command}" in install_command("rtl", json.dumps(origin))


def test_every_commands_help_shows_an_example_of_itself():
    def command_paths(path, command):
        for name, subcommand in getattr(command, "commands", {}).items():
            if not subcommand.hidden:
                yield from command_paths([*path, name], subcommand)
        yield path

    paths = list(command_paths([], main))
    assert len(paths) > 25
    for path in paths:
        shown = run(*path, "--help").stdout.partition("Example")[2]
        assert " ".join(["stuckat", *path]) in shown


def test_simulate_refuses_a_fault_of_another_unit(tmp_path):
    (tmp_path / "in.csv").write_text("a,b,c\n1,2,3\n")
    fault = stuckat.open_db().sample("fma_e4m3")
    result = run("simulate", "fma_e5m2", "--stimulus", tmp_path / "in.csv", "--signature", fault)
    assert "is a fault of fma_e4m3" in result.stderr


@pytest.mark.slow
def test_spaces_in_the_temporary_folder_do_not_stop_yosys_or_verilator(monkeypatch, tmp_path):
    (tmp_path / "my temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "my temp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    # A comment that no other run has keeps the bundled netlist and cached builds from being used.
    unique = edited(
        built_in_unit("fma_e5m2"), tmp_path, "fma.sv", "endmodule", f"endmodule // {tmp_path}"
    )
    monkeypatch.setitem(built_in_units(), "fma_e5m2", unique)
    (tmp_path / "in.csv").write_text("a,b,c\n3c,3c,3c\n")
    result = run("simulate", "fma_e5m2", "--stimulus", tmp_path / "in.csv", "--engine", "verilator")
    assert result.stdout == "y\n40\n"


def modules_after(code):
    """Run code in a new interpreter, and return the names of the modules that were imported."""
    script = f"import sys, stuckat\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_command_line_starts_without_heavy_imports():
    modules = modules_after("from stuckat.cli.main import main; dict(main.commands)")
    assert "stuckat.cli.train" in modules
    assert not {"torch", "pyarrow", "numpy"} & modules


@pytest.mark.slow
def test_injecting_imports_nothing_from_the_extras():
    code = (
        "import torch; stuckat.inject(torch.nn.Linear(2, 2), stuckat.open_db().sample('fma_bf16'))"
    )
    assert not {"cocotb", "pyverilog", "pyosys", "rattler", "transformers"} & modules_after(code)
