"""Reading vectors from CSV files.

Files as people and spreadsheets save them must give known values, and damaged files must be refused
with a message that names the cause.
"""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.core.errors import TableError
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.vector_csv import read_chunks
from support import make_netlist, numbers

PORTS = (Port(name="a", nets=tuple(range(8))), Port(name="b", nets=tuple(range(8, 80))))
NETLIST = make_netlist(80, [], [0], input_ports=PORTS)
PLAIN = "a,b\n1f,ff0000000000000001\n02,3\n"


def read(folder, content):
    """Save `content` as a file, and read each vector back as one integer, with `a` lowest."""
    path = folder / "in.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return numbers(np.vstack([np.zeros((0, 80), np.uint8), *read_chunks(path, NETLIST)]))


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.upper(),
        PLAIN.replace("1f", "'1f"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        PLAIN.replace("\n", ",remarks\n"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", "  "),
        PLAIN.replace(",", " , "),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", ",,\n"),
        PLAIN.replace("\n", "\n\n,\n"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        ("Vectors for a and b, \xe9t\xe9\n\n" + PLAIN).encode("utf-8"),
        'y,b,a\nzz,"0xFF0000000000000001",0X1f\n# a note\n0,3,2',
    ],
)
def test_every_common_way_of_saving_a_file_gives_the_same_vectors(tmp_path, content):
    assert read(tmp_path, content) == [0xFF0000000000000001_1F, 0x3_02]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column a, b"),
        ("a\n1\n", "no column b"),
        ("a,b,b1\n1,2,3\n", "column 'b1', which toy does not take"),
        ("clk,a,b\n1,2,3\n", "one row for each vector or clock cycle"),
        ("a,b,A\n1,2,3\n", "two columns are named 'a'"),
        ("a,b\n1,2\n1\n", "line 3: column b is empty"),
        ("a,b\n1,2,3\n", "line 2: more cells"),
        ("a,b\n100,2\n", "more than its 8 bits"),
        ("a,b\n-1,2\n", "not hex"),
        ("a,b\n1_0,2\n", "not hex"),
        ("a,b\n1,3.00E+80\n", "spreadsheet may have turned it into a decimal number"),
        ("a;b\n1;1,234E+19\n", "decimal number"),
        ('a,b\n1,"1,234,567"\n', "decimal number"),
        ("a,b\n1,01-Dec\n", "into a date"),
        ("a,b\n1,02/02/2026\n", "into a date"),
        ("a,b\n1,#NUM!\n", "into an error value"),
        ("a,b\n" + "1,123456789012345000\n" * 2, "line 2.* digits after the 15th into zeros"),
        ("a,b\n" + "1" * (1 << 21), "line of over"),
        (b"PK\x03\x04", "workbook"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_file_that_would_need_a_guess_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path, content)


def test_long_hex_of_decimal_digits_is_not_mistaken_for_damage(tmp_path):
    values = ["1234567890123450", "400000000000000000", "100000000000000000"]
    content = "a,b\n" + "".join(f"0,{value}\n" for value in values)
    assert read(tmp_path, content) == [int(value, 16) << 8 for value in values]


@settings(max_examples=300)
@given(
    st.sampled_from([b"", b"a,b\n", b"\xff\xfe"]), st.binary(max_size=30) | st.text('01x,"\n\r\0 ')
)
def test_any_bytes_give_vectors_or_our_own_error(tmp_path_factory, start, rest):
    content = start + (rest if isinstance(rest, bytes) else rest.encode())
    try:
        vectors = read(tmp_path_factory.mktemp("fuzz"), content)
    except TableError:
        return
    assert len(vectors) < len(content.splitlines())
