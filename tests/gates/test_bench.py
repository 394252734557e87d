"""Reading ISCAS `.bench` circuits (`gates.netlist.bench`).

A bit-serial adder is checked against Python's addition, and the ISCAS-85 circuits against their
published fault counts. Malformed files must be refused with the net and the line.
"""

import codecs
import csv
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.core.errors import NetlistError
from stuckat.gates.netlist.bench import read_bench
from stuckat.gates.simulate.fast import FastEngine
from support import outside_data, random_bits, run

ADDER = """\
# a full adder with a stored carry
INPUT(a)
INPUT(b)
OUTPUT(sum)
OUTPUT(b)
sum = XOR(a, b, held)
held = DFF(carry)
carry = NAND(both, either)
both = NAND(a, b)
either = NAND(held, some)
some = OR(a, b)
"""


def read(folder, content, name="adder.bench"):
    """Write text or bytes to a file, and read that as a circuit."""
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_bench(folder / name)


def test_an_adder_whose_gates_are_listed_out_of_order_adds(tmp_path):
    netlist, bits = read(tmp_path, ADDER), random_bits(0, 60, 2)
    (outputs,) = FastEngine(netlist).simulate([bits])
    # The adder takes one bit of each number in each cycle, starting with the least significant.
    a, b, total = (int("".join(map(str, column[::-1])), 2) for column in (*bits.T, outputs[:, 0]))
    assert total == (a + b) % 2**60
    assert np.array_equal(outputs[:, 1], bits[:, 1])
    net = netlist.names.index("either")
    assert netlist.stages[netlist.stage_of[net]].source == "adder.bench:10"


@pytest.mark.parametrize(
    "content",
    [
        ADDER.replace("\n", "\r\n").encode("utf-8-sig"),
        ADDER.encode("utf-16"),
        ADDER.replace("\n", " # gr\xf6\xdfe\n\n").encode("utf-8"),
        ADDER.lower().replace(" ", ""),
        ADDER.replace("(", " (\t").replace(")", " )"),
    ],
)
def test_encoding_comments_case_and_spacing_do_not_change_the_netlist(tmp_path, content):
    assert read(tmp_path, content).name == read(tmp_path, ADDER).name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("DFF(carry)", "BUFF(carry)", r":7: combinational loop: held -> either -> carry -> held"),
        ("OR(a, b)\n", "OR(a, b)\nboth = NOT(a)", r":12: 'both' has several drivers.* line 9"),
        ("some = OR", "a = OR", r":11: 'a' has several drivers.* line 2"),
        ("some = OR(a, b)", "", r":10: nothing drives 'some'"),
        ("OUTPUT(sum)", "OUTPUT(sun)", r":4: nothing drives 'sun'"),
        ("DFF(", "LATCH(", r":7: 'held' is driven by an unknown gate, LATCH"),
        ("DFF(carry)", "DFF(carry, a)", r":7: 'held' is driven by a DFF with 2 pins"),
        ("OR(a, b)\n", "OR(a b)", "put commas"),
        ("OR(a, b)\n", "OR(a, b", r":11: cannot read"),
        ("OR(a, b)\n", "OR(" + "a, " * 2000 + "b)", "the limit is 1,024"),
        ("OUTPUT", "#", "declares no OUTPUT"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_simulated_is_refused_with_its_net_and_line(tmp_path, old, new, message):
    """Each case replaces the text `old` in ADDER with `new`."""
    with pytest.raises(NetlistError, match=message):
        read(tmp_path, ADDER.replace(old, new))


def test_a_circuit_past_the_limit_is_refused_before_it_is_parsed(tmp_path):
    with pytest.raises(NetlistError, match="500,001 gates or more, and the limit is 500,000"):
        read(tmp_path, "a = not even a gate\n" * 600_000)


def test_a_chain_deeper_than_pythons_stack_is_read(tmp_path):
    gates = "".join(f"n{net + 1} = NOT(n{net})\n" for net in reversed(range(5000)))
    assert read(tmp_path, f"INPUT(n0)\nOUTPUT(n5000)\n{gates}").gate_count == 5000


# Pieces of .bench syntax, which the test below joins at random.
FRAGMENTS = [
    *"ab()=,#\n\n \0",
    "INPUT(a)\n",
    "OUTPUT(b)\n",
    "AND",
    "DFF",
    "GND",
    "b = ",
    "(a, b)\n",
]


def damaged_adder(start, length, replacement):
    """Return the adder's file with `length` bytes from `start` replaced."""
    content = ADDER.encode()
    return content[:start] + replacement + content[start + length :]


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join).map(str.encode)
    | st.builds(
        damaged_adder, st.integers(0, len(ADDER)), st.integers(0, 12), st.binary(max_size=4)
    )
    | st.binary(max_size=20).map(lambda noise: codecs.BOM_UTF16_LE + noise)
)
def test_any_bytes_give_a_netlist_or_a_netlist_error(tmp_path_factory, content):
    try:
        netlist = read(tmp_path_factory.getbasetemp(), content)
    except NetlistError:
        return
    (outputs,) = FastEngine(netlist).simulate([random_bits(0, 3, netlist.input_bits)])
    assert outputs.shape == (3, len(netlist.outputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vectors", "fully_covered"), [(2000, []), (200_000, ["c432", "c880", "c6288"])]
)
def test_iscas_85_has_its_published_fault_counts_and_coverage(tmp_path, vectors, fully_covered):
    """2,000 vectors expose most faults of every circuit.

    200,000 vectors expose every detectable fault of the circuits in `fully_covered`.
    """
    folder = outside_data("iscas")
    rows = list(csv.DictReader((folder / "faults.csv").read_text().splitlines()))
    assert len(rows) == 11
    rows = [row for row in rows if row["circuit"] in fully_covered] or rows
    command = ["extract", *(folder / f"{row['circuit']}.bench" for row in rows), "--all", "--json"]
    result = run(*command, "--vectors", vectors, "--no-confirm", "--out", tmp_path / "db")
    for row, report in zip(rows, json.loads(result.stdout), strict=True):
        assert (report["faults"], report["collapsed"]) == (
            int(row["faults"]),
            int(row["collapsed"]),
        )
        missed = int(row["detectable"]) - report["signatures"]
        if fully_covered:
            assert missed == 0
        else:
            assert 0 <= missed < 0.2 * report["collapsed"]
