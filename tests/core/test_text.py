"""Decoding text: UTF-8 and UTF-16 with a byte-order mark are read, and anything else is refused.

Python's own text reader is the oracle for lines. The later tests give a file in another encoding to
each of stuckat's readers, to show that all of them refuse it.
"""

import codecs
import json
import shlex
import sys
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.core.errors import StuckatError
from stuckat.core.files import text
from stuckat.core.files.tables import read_columns
from stuckat.core.files.text import MAX_LINE_CHARS, read_text, text_lines
from stuckat.detect.logs.files import open_log
from stuckat.dse.research.questions import read_questions
from stuckat.dse.search.trajectory import read_trajectory
from stuckat.gates.netlist.bench import read_bench
from stuckat.injector.site import FaultSite
from stuckat.study.spec.reading import read_spec
from support import run

MARKS_AND_ENCODINGS = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("text") / "file"


@settings(derandomize=True, deadline=None)
@given(
    st.text("a,\r\né€😀\u2028\x0c\u0a0d"), st.sampled_from(MARKS_AND_ENCODINGS), st.integers(1, 9)
)
def test_lines_are_those_of_pythons_own_reader_wherever_chunks_end(scratch, written, mark, size):
    """The file is read in chunks of `size` bytes, so that chunks end in the middle of characters.

    Three of the characters could be mistaken for line ends: U+2028, the form feed, and U+0A0D,
    whose bytes in UTF-16 are those of CR and LF.
    """
    scratch.write_bytes(written.encode())
    with scratch.open(encoding="utf-8") as file:
        expected = list(file)
    byte_order_mark, encoding = mark
    scratch.write_bytes(byte_order_mark + written.encode(encoding))
    with mock.patch.object(text, "_CHUNK_BYTES", size):
        assert list(text_lines(scratch)) == expected
        assert read_text(scratch) == "".join(expected)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\r\n" * 50_000 + b"caf\xe9\n", "line 50001: the byte 0xe9 is not valid UTF-8"),
        (b"a\rb\r\x80", "line 3: the byte 0x80"),
        ("a\né".encode()[:-1], "line 2: .*unexpected end of data"),
        ("a\nb".encode("utf-16")[:-1], "line 2: .* not valid UTF-16"),
        ("a,b\n".encode("utf-16-le"), "line 1: a NUL"),
        ("a,b\n".encode("utf-32"), "line 1: a NUL"),
    ],
    ids=range(6),
)
def test_other_bytes_are_refused_with_their_line_and_the_fix(scratch, data, message):
    scratch.write_bytes(data)
    for read in (read_text, lambda path: list(text_lines(path))):
        with pytest.raises(StuckatError, match=f"file, {message}.*; save the text as UTF-8$"):
            read(scratch)


def test_text_read_with_keep_bytes_encodes_back_to_the_same_bytes(scratch):
    data = b"// \xb5m \xc3\xa9\r\r\nwire a;\r"
    scratch.write_bytes(data)
    assert read_text(scratch, keep_bytes=True).encode(errors="surrogateescape") == data


@pytest.mark.parametrize("end", ["", "\n"])
def test_a_line_over_the_limit_is_refused(scratch, end):
    scratch.write_text("a\n" + "b" * (MAX_LINE_CHARS + 1) + end)
    with pytest.raises(StuckatError, match="has a line of over"):
        list(text_lines(scratch))


def test_reading_lines_takes_flat_memory(scratch):
    scratch.write_text(("x" * 999 + "\n") * 10_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in text_lines(scratch)) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 1 << 20  # The peak is under 1 MiB.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("read", "name", "written"),
    [
        (read_spec, "spec.toml", '[sweep.a]\nlayer = "tête"\n'),
        (FaultSite.load, "site.json", '{"kind": "site",\n"layer": "tête"}'),
        (open_log, "log.csv", "step,loss\n# tête\n0,1\n"),
        (open_log, "log.jsonl", '{"step": 0}\n{"tête": 1}\n'),
        (lambda path: list(read_columns(path, ["a"], [], print)), "in.csv", "a\n# tête\n1\n"),
        (read_bench, "c.bench", "INPUT(a)\nOUTPUT(tête)\ntàte = NOT(a)\n"),
        (read_questions, "questions.jsonl", '\n{"question": "tête"}\n'),
        (read_trajectory, "search.jsonl", '\n{"reason": "tête"}\n'),
    ],
)
def test_every_reader_refuses_cp1252(tmp_path, read, name, written):
    """Each file has "ê" on line 2. In Windows' encoding cp1252, that is the byte 0xea."""
    (path := tmp_path / name).write_bytes(written.encode("cp1252"))
    with pytest.raises(StuckatError, match=f"{name}, line 2: the byte 0xea is not valid UTF-8"):
        read(path)


def test_a_simulators_output_in_cp1252_is_refused(tmp_path):
    reply = {"ttft_s": 1, "tpot_s": 1, "area_mm2": 1, "parts": {"ttft_s": {"tête": 1}}}
    data = json.dumps(reply, ensure_ascii=False).encode("cp1252")
    command = shlex.join([sys.executable, "-c", f"import os; os.write(1, {data!r})"])
    result = run("dse", "explore", "--simulator", command, "--budget", 1, "--out", tmp_path / "a")
    assert result.exit_code == 2
    assert "the simulator's output, line 1: the byte 0xea" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_search_continues_from_a_log_that_an_editor_saved(tmp_path, encoding):
    whole, edited = tmp_path / "whole.jsonl", tmp_path / "edited.jsonl"
    run("dse", "explore", "--budget", 4, "--out", whole)
    edited.write_bytes("\r\n".join(whole.read_text().splitlines()[:2]).encode(encoding))
    assert run("dse", "explore", "--budget", 4, "--out", edited).exit_code == 0
    assert edited.read_bytes() == whole.read_bytes()
