"""Reading `-f` file lists, and checking the options that describe a design's sources."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings

from fuzzing import bad_files
from stuckat.core.errors import NetlistError, OptionError
from stuckat.gates.hdl.source import files
from stuckat.gates.hdl.source.files import Sources, read_source, with_file_lists
from stuckat.gates.hdl.source.staging import stage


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


@pytest.mark.parametrize("names", [1, 2], ids=["deep", "doubling"])
def test_lists_that_nest_without_bound_are_refused(names, monkeypatch):
    monkeypatch.setattr(files, "_MAX_LISTS", 200)
    depth = 150 if names == 1 else 40
    for level in range(depth):
        Path(f"{level}.f").write_text(f"-f {level + 1}.f\n" * names)
    Path(f"{depth}.f").write_text("top.v")
    with pytest.raises(OptionError, match="file lists may name 200 lists in all, and nest 100"):
        sources_from_list("-f 0.f")


def test_a_comment_that_is_never_ended_is_refused_in_a_list_and_in_verilog():
    with pytest.raises(OptionError, match=r"files\.f:2: this comment is never ended"):
        sources_from_list("top.v\n" + "/* " * 100_000)
    Path("top.v").write_text("module top;\n" + "/* " * 100_000)
    with pytest.raises(NetlistError, match=r"top\.v:2: this comment is never ended"):
        stage(Sources(files=(Path("top.v"),)))


LIST = """// a list
+incdir+inc +define+A=1+B -G W=8'hf -D "C=a b" --top top
-y ../lib +libext+.v -v cells.v /* two
lines */ "a b.sv" top.v
"""
LIST_WORDS = [*"\"'$(){}+-=\\#~ \n\0", "-f ", "-F files.f", "-G", "-D", "-I", "-y ", "--top", "/*"]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(bad_files(LIST, LIST_WORDS))
def test_any_bytes_give_sources_whose_files_exist_or_an_error_for_the_user(content):
    Path("ip/files.f").write_bytes(content)
    with contextlib.suppress(OptionError, NetlistError):
        sources = with_file_lists(Sources(files=()), [Path("ip/files.f")])
        assert all(path.is_file() for path in (*sources.files, *sources.cell_models))


VERILOG = """`define W 4 // wide \\
module top; /* synopsys translate_off */ x // synopsys translate_on
  case (a) // synopsys full_case
  wire \\a//b = "s/*t"; `include "inc/x.vh"
"""
VERILOG_WORDS = [
    *'"\\`()\n\r é',
    "//",
    "/*",
    "*/",
    "`include",
    "$readmemh",
    "// pragma translate_off",
]


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(bad_files(VERILOG, VERILOG_WORDS))
def test_any_bytes_are_staged_with_their_lines_kept_or_refused(content):
    path = Path("ip/top.v")
    path.write_bytes(content)
    with contextlib.suppress(NetlistError):
        staged = stage(Sources(files=(path,)))
        assert staged.texts[staged.files[1]].count("\n") == read_source(path).count("\n")
