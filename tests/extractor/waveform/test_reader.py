"""Reading a waveform gives the vectors from which it was written, or else one clear error.

The oracle is the list of vectors itself. The writers in `waveform_rigs.py` turn it into a file, in
the many ways in which simulators lay out the same run.
"""

import dataclasses
import gzip
import os
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from waveform_rigs import cycles, fst, vcd

from fuzzing import bad_files
from stuckat.extractor.stimulus.waveform import pieces, reader
from stuckat.extractor.stimulus.waveform.interface import Interface
from stuckat.extractor.stimulus.waveform.pieces import WaveformError, is_waveform
from stuckat.extractor.stimulus.waveform.reader import read_waveform

A, Y = "tb.a [3:0]", "tb.y"
SIGNALS = {"tb.clk": 1, A: 4, Y: 1}
PORTS = Interface(
    unit="toy", inputs={"a": [f"a[{at}]" for at in range(4)]}, outputs={"y": ["y"]}, clocks=["clk"]
)
STEPS = cycles([{A: number, Y: number % 2} for number in range(12)])
SAMPLES = [f"{number % 2}{number:04b}" for number in range(12)]
WRITERS = {
    "vcd": vcd,
    "vcd.gz": lambda *waveform: gzip.compress(vcd(*waveform), mtime=0),
    "fst": fst,
    "fst, gzip": lambda *waveform: fst(*waveform, names="gzip"),
    "fst, lz4 twice": lambda *waveform: fst(*waveform, names="lz4 twice"),
    "fst, wrapped": lambda *waveform: fst(*waveform, wrapped=True),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Read a file's samples as text, with the highest bit first. `-` is a bit that is absent."""
    path = tmp_path_factory.mktemp("waveforms") / "run"

    def samples(content, interface=PORTS, **options):
        path.write_bytes(content)
        _, *chunks = read_waveform(path, interface, **options)
        rows = np.vstack([chunk.levels for chunk in chunks])
        return ["".join("01x-"[level] for level in reversed(row)) for row in rows]

    return samples


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.sampled_from(sorted(WRITERS)),
    st.sampled_from([1, 3, 64, 70]),
    st.booleans(),
    st.booleans(),
)
def test_each_sample_holds_the_values_from_just_before_its_edge(read, seed, kind, width, up, falls):
    rng = random.Random(seed)
    names = [f"a[{at}]" for at in (reversed(range(width)) if up else range(width))]
    ports = dataclasses.replace(PORTS, inputs={"a": names}, outputs={}, falling_edge=falls)
    whole = f"tb.a [0:{width - 1}]" if up else f"tb.a [{width - 1}:0]"
    by_bit = rng.random() < 0.5
    signals = {"tb.clk": 1} | ({f"tb.{name}": 1 for name in names} if by_bit else {whole: width})

    def draw():
        return "".join(rng.choices(rng.choice(["01", "01", "01xz"]), k=width))

    def changes(text):
        return dict(zip(list(signals)[1:], text[::-1], strict=True)) if by_bit else {whole: text}

    vectors, steps = [draw() for _ in range(rng.randint(1, 30))], []
    for number, vector in enumerate([*vectors, draw()]):
        # The vector arrives with the last active edge, with the other edge, or after that. Until
        # then the input has other values.
        arrival = rng.randrange(3)
        for phase, level in enumerate([falls ^ (number > 0), falls, falls]):
            step = {"tb.clk": int(level)}
            if phase <= arrival:
                step |= changes(vector if phase == arrival else draw())
            steps.append((10 * number + 3 * phase, dict(rng.sample(list(step.items()), len(step)))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_BYTES", 1)
        samples = read(WRITERS[kind](signals, steps), ports)
    assert samples == [vector.replace("z", "x") for vector in vectors]


def test_a_long_waveform_crosses_blocks_and_pieces_and_can_be_cut_short(read, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 10_000)
    numbers = random.Random(0).choices(range(16), k=4200)
    content = vcd(SIGNALS, cycles([{A: number, Y: 1} for number in numbers]))
    assert read(content) == [f"1{number:04b}" for number in numbers]
    assert read(content, most=2048) == [f"1{number:04b}" for number in numbers[:2048]]


def test_without_a_clock_a_vector_lasts_until_an_input_changes(read):
    steps = [
        (0, {A: "x", Y: "x"}),
        (1, {A: 3}),
        (2, {Y: 0}),
        (3, {Y: 1, A: 3}),  # The output settles late, and the input is only repeated.
        (4, {A: 5, Y: 0}),
        (5, {A: "x", Y: "x"}),  # as after $dumpoff
        (9, {A: "10z0", Y: 1}),
    ]
    ports = dataclasses.replace(PORTS, clocks=[])
    assert read(vcd(SIGNALS, steps), ports) == ["10011", "00101", "110x0"]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf\n" + text,
        lambda text: text.replace(b"#50\n", b"#50\n$dumpall\n").replace(b"#55", b"$end\n#55"),
        lambda text: text.replace(b"$end\n#0\n0!\n", b"$end #0 0!\n"),
        lambda text: text.replace(b"a [3:0]", b"\\a [3:0]"),
        lambda text: text.replace(b"a [3:0]", b"a[3:0]").replace(b" y ", b" y [0] "),
        lambda text: text.replace(b"a [3:0]", b"a").replace(b"\nb00", b"\nb"),
        lambda text: text.replace(b"$scope module tb $end", b"").replace(b"$upscope $end", b""),
        lambda text: text.replace(b"\n1!", b"\nH!").replace(b"\n0!", b"\nL!"),
        lambda text: text + b'#200\n$dumpoff\nx!\nbx "\nx#\n$end',
    ],
)
def test_the_habits_of_other_writers_change_nothing(read, edit):
    plain = vcd(SIGNALS, STEPS)
    assert edit(plain) != plain
    assert read(edit(plain)) == SAMPLES


@pytest.mark.parametrize("write", [vcd, fst])
@pytest.mark.parametrize(
    "parts",
    [
        {"r [5:0]": "100110"},
        {"r[0] [2:0]": "100", "r[1] [2:0]": "110"},
        {"\\r[1] [2:0]": "110", "\\r[0] [2:0]": "100"},
        {"r.r[0] [2:0]": "100", "r.r[1] [2:0]": "110"},
        {"r.[0].tag [0:1]": "10", "r.[0].v": "0", "r.[1].tag [0:1]": "11", "r.[1].v": "0"},
        {"r[0]/tag [0]": "1", "r[0]/tag [1]": "0", "r[0]/v": "0", "r [1:1]": "110"},
    ],
)
def test_an_array_of_structs_is_found_however_it_is_split(read, write, parts):
    """The port is `struct packed { logic [0:1] tag; logic v; } r [2]`."""
    names = [f"r[{row}].{field}" for row in (1, 0) for field in ("v", "tag[1]", "tag[0]")]
    ports = dataclasses.replace(PORTS, inputs={"r": names}, outputs={})
    values = {f"tb.{name}": value for name, value in parts.items()}
    signals = {"tb.clk": 1} | {name: len(value) for name, value in values.items()}
    assert read(write(signals, cycles([values])), ports) == ["100110"]


def test_a_vector_feeds_the_escaped_ports_of_a_netlist(read):
    inputs = {f"a[{at}]": [f"a[{at}]"] for at in range(4)}
    assert read(vcd(SIGNALS, STEPS), dataclasses.replace(PORTS, inputs=inputs)) == SAMPLES


def with_instances(**values_of_a):
    """Write a waveform with an instance of the design for each argument, and one cycle."""
    scopes = {f"tb.{name}": value for name, value in values_of_a.items()}
    signals = {f"{scope}{path[2:]}": width for scope in scopes for path, width in SIGNALS.items()}
    row = {f"{scope}.a [3:0]": value for scope, value in scopes.items()}
    return vcd(signals, cycles([row], clocks=[f"{scope}.clk" for scope in scopes]))


def test_scopes_that_record_the_same_values_are_not_ambiguous(read):
    assert read(with_instances(u=5, v=5)) == ["x0101"]


def test_scopes_that_differ_are_listed_and_one_can_be_named(read):
    content = with_instances(u=5, v=6)
    with pytest.raises(WaveformError, match=r"choose one with --scope: tb\.u, tb\.v$"):
        read(content)
    assert (read(content, scope="tb.u"), read(content, scope="v")) == (["x0101"], ["x0110"])
    with pytest.raises(WaveformError, match=r"unknown scope 'tb\.w'; choose from .*tb\.u"):
        read(content, scope="tb.w")


def test_outputs_may_be_missing_only_from_a_scope_that_is_named(read):
    content = vcd({"tb.clk": 1, A: 4}, cycles([{A: 9}]))
    with pytest.raises(WaveformError, match=r"it lacks y\..* name the scope with --scope"):
        read(content)
    assert read(content, scope="tb") == ["-1001"]


def test_several_ports_of_one_clock_must_have_the_same_edges(read):
    ports = dataclasses.replace(PORTS, clocks=["clk", "slow"])
    signals, steps = SIGNALS | {"tb.slow": 1}, cycles([{A: 1}, {}], clocks=["tb.clk", "tb.slow"])
    assert read(vcd(signals, steps), ports) == ["x0001"] * 2
    del steps[4][1]["tb.slow"]
    with pytest.raises(
        WaveformError, match="at 20 ns, the clock clk has an edge and slow has none"
    ):
        read(vcd(signals, steps), ports)


def test_a_gap_is_refused_unless_no_cycle_comes_before_it_or_is_wanted_after_it(read):
    dumpoff = dict.fromkeys(SIGNALS, "x")
    assert read(vcd(SIGNALS, [(0, dumpoff), *STEPS[4:]])) == SAMPLES[2:]
    content = vcd(SIGNALS, [*STEPS[:7], (32, dumpoff), *STEPS[12:]])
    with pytest.raises(WaveformError, match=r"has a gap.* at 32 ns.* --vectors 3$"):
        read(content)
    assert read(content, most=3) == SAMPLES[:3]


@pytest.mark.parametrize(
    ("signals", "message"),
    [
        ({"cpu.pc [7:0]": 8}, r"has none of the ports of toy \(a, y, clk\) in any scope"),
        (
            {"tb.clk": 1, "tb.b": 1},
            "not a recording of toy. The nearest scope is tb: it lacks a, y",
        ),
        ({"tb.clk": 1, Y: 1, "tb.a [7:0]": 8}, "a has a width of 8 there, and of 4 in the design"),
        ({"tb.clk": 1, Y: 1, "tb.a [1:0]": 2}, "a has a width of 2 there, and of 4 in the design"),
        ({"tb.clk": 1, Y: 1} | {f"tb.a [{at}]": 1 for at in range(5)}, "a has a width of 5 there"),
        ({"tb.clk": 1, Y: 1} | {f"tb.a [{at}]": 1 for at in range(1, 5)}, "a have other names"),
        (SIGNALS | {"tb.a [7:4]": 4}, "a has a width of 8 there"),
        ({"\x1b[2J.clk": 1}, r"The nearest scope is \?\[2J:"),
        (SIGNALS, "records no rising edge of clk"),
    ],
)
def test_a_foreign_waveform_is_refused_with_the_reason(read, signals, message):
    with pytest.raises(WaveformError, match=message):
        read(vcd(signals, [(0, dict.fromkeys(signals, 0))]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n", "is neither a VCD nor an FST waveform"),
        (b"GHDLwave\n\x10", "is neither a VCD nor an FST waveform"),
        (vcd(SIGNALS, STEPS).replace(b"#55", b"#5"), "damaged .*time decreased from 50 to 5"),
        (vcd(SIGNALS, STEPS).replace(b"b0011", b"b0q11"), "is damaged"),
        (vcd(SIGNALS, STEPS).replace(b"b0011", b"b110011"), "is damaged"),
        (vcd(SIGNALS, STEPS).replace(b"#55", b"oops"), "is damaged .*oops"),
    ],
    ids=range(7),
)
def test_a_file_that_makes_no_sense_gets_one_error_and_prints_nothing(
    read, capfd, content, message
):
    with pytest.raises(WaveformError, match=message):
        read(content)
    assert capfd.readouterr() == ("", "")


def test_a_crash_of_the_library_is_an_error(read, monkeypatch):
    monkeypatch.setattr(reader, "find_scopes", lambda *_: os._exit(134))
    with pytest.raises(WaveformError, match="crashed"):
        read(vcd(SIGNALS, STEPS))


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_cut_at_any_byte_is_called_truncated(tmp_path, kind):
    """The exception is a VCD file that is cut between two lines, which is a shorter waveform."""
    content, path = WRITERS[kind](SIGNALS, STEPS[:9]), tmp_path / "run"
    changes_start = content.find(b"\n#0") if kind == "vcd" else len(content)
    for size in range(11, len(content)):
        path.write_bytes(content[:size])
        if size <= changes_start or content[size - 1] != ord("\n"):
            with pytest.raises(WaveformError, match="is truncated"):
                list(pieces.pieces(path, tmp_path))


def test_a_vcd_file_cut_between_lines_gives_only_true_samples(read):
    lines = vcd(SIGNALS, STEPS).splitlines(keepends=True)
    counts = set()
    for dropped in range(1, 9):
        samples = read(b"".join(lines[:-dropped]))
        assert samples == SAMPLES[: len(samples)]
        counts.add(len(samples))
    assert counts == {11, 12}


FRAGMENTS = ["$end ", "$var wire ", "\n#", "\nb", "[", "]", ":", "9" * 12, ".", "x", "!\n"]


@settings(max_examples=100)
@given(st.one_of([bad_files(write(SIGNALS, STEPS), FRAGMENTS) for write in WRITERS.values()]))
def test_any_damage_gives_samples_or_one_line_of_our_own_error(read, content):
    try:
        outcome = read(content)
    except WaveformError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert outcome.isprintable()
    else:
        assert 0 < len(outcome) <= len(SAMPLES) + 3


def test_a_waveform_is_known_by_its_name_or_by_its_start(tmp_path):
    files = {
        "a.txt": vcd(SIGNALS, STEPS),
        "b": fst(SIGNALS, STEPS),
        "c.FST": b"",
        "d.csv": b"a\n1\n",
    }
    files["e.csv"] = "\ufeffa\n1\n".encode("utf-16-be")
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert [is_waveform(tmp_path / name) for name in files] == [True, True, True, False, False]
