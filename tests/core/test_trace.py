"""The trace format: every bit survives a round trip, and a damaged file is refused with a reason.

A trace is a file of samples of matmul operands. Each row is a tile: a (4, 64) block `a`, a (64, 4)
block `b`, and the (4, 4) sums `c` that the matmul had reached before those blocks. Plain pyarrow is
the oracle. It reads the traces that we write, and writes the damaged files.
"""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from stuckat.core.trace import MAX_TILES, PHASES, TraceError, is_trace, read_trace, write_trace


def columns(count=3, **changes):
    """Make the columns of a valid trace of `count` tiles; `changes` replaces some columns."""
    rng = np.random.default_rng(0)
    shapes = {"a": (4, 64), "b": (64, 4), "c": (4, 4)}
    same_in_every_tile = {"m": 5, "n": 6, "k": 128, "offset": 64, "length": 64, "dtype": "float32"}
    return {
        "step": np.arange(count),
        "layer": [f"h.{index}" for index in range(count)],
        "phase": [PHASES[index % 3] for index in range(count)],
        **{name: [value] * count for name, value in same_in_every_tile.items()},
        **{name: rng.standard_normal((count, *shape), "f4") for name, shape in shapes.items()},
        **{name: rng.random(count) for name in ("a_rms", "b_rms", "a_max", "b_max")},
    } | changes


def save_with_pyarrow(path, table, compression=None, **metadata):
    """Write a table in several batches, without the checks of `write_trace`."""
    header = {"kind": "trace", "version": "1"} | metadata
    table = table.replace_schema_metadata({f"stuckat.{key}": header[key] for key in header})
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_file(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=max(2, table.num_rows // 4))


@pytest.fixture
def path(tmp_path):
    write_trace(tmp_path / "t.arrow", columns(), "naïve")
    return tmp_path / "t.arrow"


def test_every_bit_comes_back_even_of_nan_and_negative_zero(path):
    original = columns()
    original["a"][0, 1, :3] = np.nan, -np.inf, -0.0
    written = write_trace(path, original, "naïve")
    trace = read_trace(path)
    assert (len(trace.tiles), trace.description, trace.digest) == (3, "naïve", written.digest)
    for name, values in vars(trace.tiles).items():
        assert values.shape == np.shape(original[name])
        assert values.tobytes() == np.asarray(original[name]).tobytes()


def test_pyarrow_alone_reads_a_trace_and_its_blocks_run_row_by_row(path):
    table = pa.ipc.open_file(path).read_all()
    assert table.schema.metadata[b"stuckat.kind"] == b"trace"
    assert table.schema.metadata[b"stuckat.version"] == b"1"
    assert table.schema.metadata[b"stuckat.description"].decode() == "naïve"
    assert table["b"][2].as_py()[4 * 9 + 1] == columns()["b"][2, 9, 1]
    assert b"\x28\xb5\x2f\xfd" in path.read_bytes()  # a zstd frame


def test_the_digest_ignores_compression_and_batches(path, tmp_path):
    trace = read_trace(path)
    save_with_pyarrow(tmp_path / "plain.arrow", trace.table)
    assert read_trace(tmp_path / "plain.arrow").digest == trace.digest


def test_the_digest_depends_on_the_columns(path):
    changes = {
        name: columns()[name][::-1] for name in ("step", "layer", "phase", "a", "c", "b_max")
    }
    digests = {write_trace(path, columns(**{name: changes[name]})).digest for name in changes}
    assert len(digests | {write_trace(path, columns()).digest}) == len(changes) + 1


def test_a_slice_of_a_table_can_be_saved(path):
    write_trace(path, read_trace(path).table.slice(1))
    assert np.array_equal(read_trace(path).tiles.a, columns()["a"][1:])


def test_a_file_cut_anywhere_is_refused(path):
    data = path.read_bytes()
    # Keep at least the 6 bytes that mark an Arrow file, and try every 199th length from there.
    for size in [*range(6, len(data), 199), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(TraceError, match="cut short"):
            read_trace(path)


def test_a_flipped_operand_bit_is_noticed(path):
    trace = read_trace(path)
    save_with_pyarrow(path, trace.table, digest=trace.digest)
    data = bytearray(path.read_bytes())
    data[data.index(trace.tiles.a[0, 0].tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(TraceError, match="does not match its own digest"):
        read_trace(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, table: path.unlink(), "cannot read"),
        (lambda path, table: path.write_bytes(b""), "is empty"),
        (lambda path, table: path.write_text("a,b,c\n"), "not an Arrow file"),
        (lambda path, table: save_with_pyarrow(path, table, kind="signatures"), "but not a trace"),
        (lambda path, table: save_with_pyarrow(path, table, version="2"), "format '2'.*upgrade"),
        (lambda path, table: save_with_pyarrow(path, table.drop_columns("c")), "has the columns"),
        (
            lambda path, table: save_with_pyarrow(path, table.set_column(0, "step", [["x"] * 3])),
            "step .string",
        ),
        (
            lambda path, table: save_with_pyarrow(
                path, table.set_column(0, "step", [[0, None, 2]])
            ),
            "missing",
        ),
        (lambda path, table: save_with_pyarrow(path, table.slice(0, 0)), "tiles, not 0"),
    ],
)
def test_a_file_that_is_not_a_trace_is_refused_with_the_reason(path, damage, message):
    damage(path, read_trace(path).table)
    with pytest.raises(TraceError, match=message):
        read_trace(path)


def test_a_small_file_with_too_many_tiles_is_refused(path):
    table = read_trace(path).table.take(np.zeros(MAX_TILES + 1, int))
    save_with_pyarrow(path, table, compression="zstd")
    with pytest.raises(TraceError, match="1 to 65,536 tiles, not 65,537"):
        read_trace(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"phase": [*PHASES[:2], "forward"]}, "tile 2: its phase"),
        ({"length": [64, 0, 64]}, "tile 1: its length"),
        ({"length": [63, 64, 64]}, "tile 0: it is not zero past its length"),
        ({"offset": [64, 65, 64]}, "tile 1: it lies outside"),
        ({"a_rms": [1, np.nan, 1]}, "tile 1: an RMS"),
        ({"b": np.zeros((3, 4, 64))}, r"b must be \(64, 4\)"),
        ({"step": [0]}, "do not make a trace"),
    ],
)
def test_bad_tiles_are_refused_and_the_old_file_stays(path, change, message):
    before = path.read_bytes()
    with pytest.raises(TraceError, match=message):
        write_trace(path, columns(**change))
    assert path.read_bytes() == before


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(*_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(pa.ipc.RecordBatchFileWriter, "write_table", disk_full)
    with pytest.raises(TraceError, match="No space left"):
        write_trace(path, columns(2))
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_only_arrow_files_look_like_traces(path, tmp_path):
    (tmp_path / "in.csv").write_text("a,b,c\n")
    others = (tmp_path / "in.csv", tmp_path / "missing", tmp_path)
    assert is_trace(path)
    assert not any(map(is_trace, others))


def test_the_format_needs_no_torch():
    code = "import sys, stuckat.core.trace; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
