"""Reading `-f` file lists, and checking the options that describe a design's sources."""

from pathlib import Path

import pytest

from stuckat.core.errors import OptionError
from stuckat.gates.hdl.source.files import Sources, with_file_lists


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in a folder of empty source files."""
    for name in ("top.v", "ip/top.v", "ip/a b.sv", "ip/inc/x.vh", "cells.v", "lib/unused.v"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("")
    monkeypatch.chdir(tmp_path)


def sources_from_list(text, **options):
    Path("ip/files.f").write_bytes(text.encode())
    return with_file_lists(Sources(**{"files": ()} | options), [Path("ip/files.f")])


def test_a_file_list_gives_files_folders_and_settings(monkeypatch):
    monkeypatch.setenv("IP", "ip")
    sources = sources_from_list(
        '\ufeff// sources\r\ntop.v # here\r\n"a b.sv" /* beside\r\nthe list */ -v cells.v\r\n'
        '+incdir+${IP}/inc+$IP -I lib +define+A+B=8\'hff -DC="x y" -GW=4 --top-module top\r\n',
        defines=("B=1",),
    )
    assert sources == Sources(
        files=(Path("top.v"), Path("ip/a b.sv")),
        top="top",
        include_dirs=(Path("ip/inc"), Path("ip"), Path("lib")),
        defines=("A", "B=8'hff", 'C="x y"', "B=1"),
        parameters=("W=4",),
        cell_models=(Path("cells.v"),),
    )


def test_a_nested_list_looks_first_beside_itself_only_under_capital_f():
    Path("ip/inner.f").write_text("top.v")
    assert sources_from_list("-f inner.f -F inner.f").files == (Path("top.v"), Path("ip/top.v"))


def test_a_library_folder_gives_only_the_modules_that_are_used():
    Path("top.v").write_text("module top; /* unused u (); */ adder #(4) u (); endmodule")
    Path("lib/adder.v").write_text("module adder; half h (); endmodule")
    Path("lib/half.v").write_text("module half; endmodule")
    assert sources_from_list("top.v -y lib").files == (
        Path("top.v"),
        Path("lib/adder.v"),
        Path("lib/half.v"),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("top.v\n+vcs+lic+wait", r"files\.f:2: unknown option '\+vcs\+lic\+wait'"),
        ("\n\ngone.v", r"files\.f:3: no file 'gone\.v'"),
        ("$STUCKAT_UNSET/top.v", "STUCKAT_UNSET is not set"),
        ("-f files.f", "include each other"),
        ("// empty", "names nothing"),
        ("-I", "-I needs a value"),
        ("-G W", r"files\.f:1: parameter 'W'"),
    ],
)
def test_a_bad_list_is_refused_with_its_line(text, message):
    with pytest.raises(OptionError, match=message):
        sources_from_list(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"files": (Path("gone.v"),)}, "no such file"),
        ({"liberty": (Path("lib"),)}, "a folder"),
        ({"include_dirs": (Path("top.v"),)}, "no such include folder"),
        ({"top": "a\nb"}, "cannot be the name"),
        ({"defines": ("A B",)}, "NAME or NAME=VALUE"),
        ({"defines": ("A=1\nmodule",)}, "one whole line"),
        ({"parameters": ("W=1), .V(2",)}, "not a constant"),
        ({"parameters": ("W=1; x",)}, "not a constant"),
        ({"resets": ("rst=low",)}, "PORT=0"),
        ({"resets": ("rst=0", "rst=1")}, "given twice"),
        ({"resets": ("clk",), "clocks": ("clk",)}, "both the clock and a reset"),
    ],
)
def test_bad_options_are_refused_on_creation(options, message):
    with pytest.raises(OptionError, match=message):
        Sources(**{"files": (Path("top.v"),)} | options)
