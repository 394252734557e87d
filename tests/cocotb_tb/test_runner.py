"""Tests of what happens when a simulator in the cache is damaged, or when one dies.

A simulator is a program that Verilator has compiled from a design. A damaged simulator must be
built again. Shell scripts stand in for the simulators that die.
"""

import re
import shutil

import pytest

from stuckat.cocotb_tb.verilator.build import Simulator, build_simulator
from stuckat.cocotb_tb.verilator.remote import Remote
from stuckat.core.errors import ToolError
from stuckat.core.files.cache import cache_root


def build_lookup_table():
    """Build a simulator of a table of two bytes, which it loads from `values.mem`."""

    def write(folder):
        (folder / "values.mem").write_text("2a\n07\n")
        (folder / "top.v").write_text(
            "module top(input a, output [7:0] y); reg [7:0] values [0:1]; assign y = values[a];"
            ' initial $readmemh("values.mem", values); endmodule\n'
        )
        return ["top.v"]

    return build_simulator(title="table", key="table", top="top", ports=["a", "y"], write=write)


@pytest.mark.slow
def test_a_damaged_simulator_is_built_again(tmp_path, monkeypatch, capsys):
    # This first build also finds Verilator and remembers it, so the new cache need not install one.
    built = build_lookup_table()
    for folder in (built.folder, *cache_root().glob("runtime-*/")):
        shutil.copytree(folder, tmp_path / folder.name)
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path))
    copy = tmp_path / built.folder.name
    (copy / built.program.name).write_bytes(built.program.read_bytes()[:9000])
    (copy / "values.mem").write_text("2b\n07\n")
    with Remote(build_lookup_table(), ["a"], ["y"]) as remote, remote.connect() as apply:
        assert apply([[0], [1]]) == [[0x2A], [0x07]]
    assert capsys.readouterr().err.count("in the cache again, because Vtop has changed") == 1


@pytest.mark.parametrize(
    ("script", "mode", "message"),
    [
        ("kill -SEGV $$", 0o755, r"was ended by signal 11 \(Segm.*; delete .* to have it built"),
        ("kill -KILL $$", 0o755, "was ended by signal 9 .* too little memory"),
        ("echo '<a' > results.xml; echo oh no; exit 3", 0o755, "exited with code 3 .*\noh no$"),
        ("", 0o644, "Permission denied; .* set STUCKAT_CACHE"),
    ],
)
def test_a_simulator_that_dies_is_named_with_its_ending_and_a_fix(tmp_path, script, mode, message):
    """Each case gives the fake simulator's script, its file mode, and a pattern for the error."""
    simulator = Simulator(folder=tmp_path, top="top")
    simulator.program.write_text(f"#!/bin/sh\nulimit -c 0\n{script}\n")
    simulator.program.chmod(mode)
    with (
        pytest.raises(
            ToolError, match=f"simulator {re.escape(str(simulator.program))}:? {message}"
        ),
        Remote(simulator, ["a"], ["y"]) as remote,
        remote.connect() as apply,
    ):
        apply([[0]])
