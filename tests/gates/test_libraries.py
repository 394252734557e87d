"""Libraries and netlists as vendors and layout tools ship them, and bad files for their readers."""

import bz2
import contextlib
import dataclasses
import gzip
import lzma
import re

import pytest
from hypothesis import given, settings

from fuzzing import bad_files
from stuckat.core.errors import CheckFailedError, NetlistError
from stuckat.extractor.user_design.loading import load_design
from stuckat.extractor.user_design.rtl_check import compare_with_rtl
from stuckat.gates.hdl.mapping.cells import STATE, variables
from stuckat.gates.hdl.mapping.liberty import read_liberty
from stuckat.gates.hdl.mapping.primitives import read_primitives
from stuckat.gates.hdl.source import files
from stuckat.gates.hdl.source.files import Sources, read_source
from stuckat.gates.simulate.fast import FastEngine
from support import ROOT, random_bits, run, stimulus_of

DESIGNS = ROOT / "tests" / "designs"
LIBRARY = DESIGNS / "vendor.lib"
POWERED = Sources(
    files=(DESIGNS / "powered.v",),
    liberty=(LIBRARY,),
    cell_models=(DESIGNS / "vendor_models.v",),
    resets=(),
)
BITS = random_bits(0, 300, 4)


def load(**changes):
    return load_design(dataclasses.replace(POWERED, **changes), {})


def outputs(design):
    (bits,) = FastEngine(design.revision.netlist).simulate([BITS])
    return bits


@pytest.mark.slow
def test_liberty_latches_and_clock_gates_agree_with_their_models_and_a_wrong_one_does_not(tmp_path):
    assert compare_with_rtl(load(), stimulus_of(BITS)).startswith("agrees with the RTL on 300")
    wrong = tmp_path / "wrong.lib"
    wrong.write_text(LIBRARY.read_text().replace("L - - : - : H", "L H - : - : H, L L H : - : L"))
    with pytest.raises(CheckFailedError, match="differs from its RTL"):
        compare_with_rtl(load(liberty=(wrong,)), stimulus_of(BITS))


def test_the_models_alone_act_as_the_liberty_file_alone_and_power_pins_are_tied():
    from_liberty, from_models = load(cell_models=()), load(liberty=())
    expected = outputs(from_liberty)
    assert expected.any(axis=0).all()
    assert (outputs(from_models) == expected).all()
    assert [port.name for port in from_models.revision.netlist.inputs] == ["a"]
    assert from_models.revision.parameters == {"tie VGND": "0x0", "tie VPWR": "0x1"}


def test_a_simulators_macros_do_not_change_the_gates_of_the_models():
    defined = load(liberty=(), defines=("USE_POWER_PINS", "FUNCTIONAL", "UNIT_DELAY"))
    assert defined.revision.netlist.digest == load(liberty=()).revision.netlist.digest


@pytest.mark.parametrize(
    ("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)]
)
def test_a_compressed_file_reads_as_the_plain_one_unless_it_is_cut_short(
    tmp_path, suffix, compress
):
    path = tmp_path / f"cells.lib.{suffix}"
    path.write_bytes(compress(LIBRARY.read_bytes()))
    assert read_source(path) == LIBRARY.read_text()
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(NetlistError, match="is damaged or cut short"):
        read_source(path)


def test_a_file_that_expands_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_EXPANDED_BYTES", 1 << 20)
    path = tmp_path / "cells.lib.gz"
    path.write_bytes(gzip.compress(b" " * (1 << 20)))
    assert len(read_source(path)) == 1 << 20
    path.write_bytes(gzip.compress(b" " * ((1 << 20) + 1)))
    with pytest.raises(NetlistError, match="expands to over 1 MiB"):
        read_source(path)


def test_a_compressed_netlist_may_have_a_tap_cell_that_its_compressed_library_lacks(tmp_path):
    for name in ("tap_cell.v", "vendor.lib"):
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress((DESIGNS / name).read_bytes()))
    (tmp_path / "in.csv").write_text("a\n0\n1\n")
    options = ["--liberty", tmp_path / "vendor.lib.gz", "--stimulus", tmp_path / "in.csv"]
    assert run("simulate", tmp_path / "tap_cell.v.gz", *options).stdout.split() == ["y", "1", "0"]


def test_an_unknown_cell_with_a_signal_is_still_refused(tmp_path):
    text = (DESIGNS / "powered.v").read_text().replace("decap (", "decap (.A(a[0]), ")
    (tmp_path / "top.v").write_text(text)
    with pytest.raises(NetlistError, match=r"top\.v:21: unknown module 'DECAP'"):
        load(files=(tmp_path / "top.v",))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("H L/H : - : L/H", "R L/H : - : L/H"),
        ("H L/H : - : L/H", "H - : L/H : H/L"),
        ('("G D", "S")', '("G D", "S T")'),
        ('internal_node : "S";', 'internal_node : "S"; input_map : "D G";'),
    ],
    ids=["an edge", "an oscillator", "two states", "other inputs"],
)
def test_a_state_table_that_is_no_plain_latch_is_not_taken_for_one(old, new):
    cell = read_liberty(LIBRARY, LIBRARY.read_text().replace(old, new), {"HOLDT"})["HOLDT"]
    assert (cell.outputs, cell.flaw) == ({}, "has a statetable that is not that of one latch")


def test_a_primitive_that_stores_at_both_edges_is_not_taken_for_a_latch():
    table = "0 r : ? : 0; 1 r : ? : 1; 0 f : ? : 0; 1 f : ? : 1; * ? : ? : -;"
    (cell,) = read_primitives([f"primitive p (q, d, c); table {table} endtable"]).values()
    assert (cell.outputs, cell.flip_flop) == ({}, None)


LIBERTY_WORDS = [*"(){}\";:,!'*+^/\\\n LHN-", "/*", "*/", "cell (X) {", "pin (Q) {", "IQ", "CK"]
LIBERTY_WORDS += ["library (a) {", "function : ", "clear : D;", "preset : G;", "latch () {"]
LIBERTY_SAMPLE = LIBRARY.read_text()
CELL_NAMES = {"X", *re.findall(r"cell \((\w+)", LIBERTY_SAMPLE)}


@settings(max_examples=400)
@given(
    bad_files(LIBERTY_SAMPLE, LIBERTY_WORDS) | bad_files(gzip.compress(b"library", mtime=0), ["a"])
)
def test_any_bytes_give_cells_that_read_only_their_pins_or_a_netlist_error(
    tmp_path_factory, content
):
    path = tmp_path_factory.getbasetemp() / "bad.lib"
    path.write_bytes(content)
    with contextlib.suppress(NetlistError):
        for cell in read_liberty(path, read_source(path), CELL_NAMES).values():
            state = cell.flip_flop
            inner = (state.clock, state.next_state, state.load, state.loaded) if state else ()
            inputs = {pin for pin, direction in cell.pins.items() if direction == "input"}
            read = variables(("or", *cell.outputs.values(), *inner))
            assert set(read) <= inputs | ({STATE} if state else set())


@pytest.mark.parametrize("piece", ["a", "a (", "/* ", '"', 'a : "', 'a ("', "a () {", " "])
def test_a_long_run_of_one_unfinished_statement_is_refused(piece):
    """A pattern that scanned such text again from each of its characters would never finish."""
    with pytest.raises(NetlistError, match="is not a whole Liberty file"):
        read_liberty(LIBRARY, piece * (300_000 // len(piece)), ())
