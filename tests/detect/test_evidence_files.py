"""Saving an alarm's evidence, judging it in FP64, and reading it back.

The oracles are exact fractions, and the file as plain pyarrow and NumPy read it.
"""

import json
import pickle
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evidence_rigs import DTYPES, product_of, saved
from stuckat.core.files.atomic import digest
from stuckat.detect.evidence.files import EvidenceError, read_evidence
from stuckat.detect.evidence.judging import expected_at, judged


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_comes_back_even_of_nans_and_subnormals(dtype, tmp_path):
    generator = torch.Generator().manual_seed(0)
    a, b, result = (
        torch.randint(256, (rows, columns * dtype.itemsize), generator=generator).byte().view(dtype)
        for rows, columns in ((50, 70), (70, 60), (50, 60))
    )
    product = product_of(dtype)._replace(
        a=a, b=b, result=result, bias=result[3].expand(50, 60), slack=result[:, :1].abs()
    )
    product = product._replace(shape=(4, 99, 99), origin=(3, 7, 9))
    evidence = read_evidence(saved(tmp_path, product, score=float("inf"), layer=""))
    (window,) = evidence.windows
    for name in ("a", "b", "result", "slack"):
        assert bits(getattr(window, name)) == bits(getattr(product, name))
    assert (window.bias.shape, bits(window.bias)) == ((1, 60), bits(result[3]))
    assert (window.rounding, window.shape, window.origin) == product[4:7]
    recording = evidence.recording
    assert (recording.score, recording.layer, recording.device) == (float("inf"), "", "cpu")
    assert recording.torch == torch.__version__


def test_plain_pyarrow_reads_the_wrong_positions_in_the_whole_matmul(tmp_path):
    product = product_of(torch.float32)._replace(shape=(3, 200, 200), origin=(2, 100, 10))
    product.result[5, 7] += 1
    product.result[20, 0] = torch.nan
    table = pa.ipc.open_file(saved(tmp_path, product)).read_all()
    (window,) = json.loads(table.schema.metadata[b"stuckat.header"])["windows"]
    data = dict(zip(window["tensors"], table["data"].to_pylist(), strict=True))
    assert np.frombuffer(data["wrong"], "<i8").tolist() == [2, 105, 17, 2, 120, 10]
    assert np.frombuffer(data["result"], "<f4")[5 * 48 + 7] == product.result[5, 7]


@given(
    dtype=st.sampled_from(DTYPES),
    k=st.integers(1, 300),
    exponent=st.integers(-70, 2),
    has_bias=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_a_healthy_matmul_is_never_judged_wrong(dtype, k, exponent, has_bias, seed):
    product = product_of(dtype, (9, k, 11), scale=2.0**exponent, has_bias=has_bias, seed=seed)
    judgement = judged(product)
    assert not judgement.wrong.any()
    assert judgement.worst <= 1
    terms = zip(product.a[2].tolist(), product.b[:, 3].tolist(), strict=True)
    exact = sum(Fraction(x) * Fraction(y) for x, y in terms)
    exact += Fraction(product.bias[3].item()) if has_bias else 0
    expected = expected_at(product, torch.tensor([2]), torch.tensor([3]))
    assert abs(Fraction(expected.values.item()) - exact) <= expected.tolerance.item()


def test_three_ulps_are_wrong_unless_the_window_has_slack():
    product = product_of(torch.bfloat16)
    row, column = divmod(int(product.result.abs().argmax()), 48)
    product.result.view(torch.int16)[row, column] += 3
    assert judged(product).wrong.nonzero().tolist() == [[row, column]]
    assert not judged(product._replace(slack=torch.tensor(1.0))).wrong.any()


def test_outputs_that_may_overflow_or_have_a_nan_operand_are_not_judged():
    product = product_of(torch.float16)
    product.a[0, 0], product.a[1] = torch.nan, 60_000
    judgement = judged(product._replace(result=product.a @ product.b))
    assert (int(judgement.wrong.sum()), judgement.unjudged) == (0, 2 * 48)


def test_the_same_alarm_twice_gives_two_files_and_no_drafts(tmp_path):
    paths = {saved(tmp_path / "new", product_of(torch.float32)) for _ in range(2)}
    assert len(paths) == 2
    assert set((tmp_path / "new").iterdir()) == paths


def test_repeated_rows_and_columns_take_little_room(tmp_path):
    small = product_of(torch.bfloat16, (13, 64, 11))
    rows, columns = torch.arange(512) % 13, torch.arange(512) % 11
    product = small._replace(
        a=small.a[rows],
        b=small.b[:, columns],
        result=small.result[rows][:, columns],
        shape=(1, 512, 512),
    )
    assert saved(tmp_path, product).stat().st_size < 10_000


def test_a_window_past_the_limit_is_cut_down_to_its_wrong_part(tmp_path, monkeypatch):
    monkeypatch.setattr("stuckat.detect.evidence.header.MAX_MACS", 12 * 12 * 32)
    product = product_of(torch.float32, has_bias=True)
    product.result[30, 40] = 1e9
    evidence = read_evidence(saved(tmp_path, product))
    assert evidence.windows[0].result.numel() <= 12 * 12
    assert evidence.positions[0].tolist() == [[0, 30, 40]]
    assert judged(evidence.windows[0]).wrong.sum() == 1


def rewritten(path, edit_header=lambda header: None, **metadata):
    """Change a file's header or metadata, and give it the digest of what it then holds."""
    table = pa.ipc.open_file(path.read_bytes()).read_all()
    stored = {key.decode(): value.decode() for key, value in table.schema.metadata.items()}
    edit_header(header := json.loads(stored["stuckat.header"]))
    stored["stuckat.header"] = json.dumps(header)
    stored["stuckat.digest"] = digest(stored["stuckat.header"], *table["data"].to_pylist())
    stored |= {f"stuckat.{key}": value for key, value in metadata.items()}
    table = table.replace_schema_metadata(stored)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)


def set_in_window(*keys, to):
    def edit(header):
        entry = header["windows"][0]
        for key in keys[:-1]:
            entry = entry[key]
        entry[keys[-1]] = to

    return lambda path: rewritten(path, edit)


def enlarge(header):
    window = header["windows"][0]
    window["shape"] = [1, 2**20, 2**20]
    for name in ("a", "b_transposed", "result"):
        window["tensors"][name]["shape"] = [2**20, 2**20]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b""), "is not an alarm's evidence"),
        (lambda path: path.write_bytes(pickle.dumps([1])), "is not an alarm's evidence"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "cut short"),
        (lambda path: rewritten(path, kind="trace"), "an Arrow file but not"),
        (lambda path: rewritten(path, version="2"), "format '2'.*upgrade stuckat"),
        (lambda path: rewritten(path, digest="0"), "damaged or edited"),
        (lambda path: rewritten(path, header="[" * 100_000), "not valid evidence"),
        (lambda path: rewritten(path, enlarge), "values in a tensor"),
        (set_in_window("origin", to=[0, 1, 0]), "outside its matmul"),
        (set_in_window("rounding", "once", to=-1), "once must be greater than or equal to 0"),
        (set_in_window("tensors", "a", "shape", to=[32, 40]), "do not fit together"),
        (set_in_window("tensors", "a", "dtype", to="fp16"), "damaged or edited"),
        (set_in_window("tensors", "a", "dtype", to="int64"), "wrong type"),
        (set_in_window("tensors", to={}), "does not have the tensors"),
        (set_in_window("tensors", "\x1b[2J", to=1), r"\\x1b\[2J"),
    ],
)
def test_a_bad_file_gets_one_clear_error(spoil, message, tmp_path):
    spoil(path := saved(tmp_path, product_of(torch.float32)))
    with pytest.raises(EvidenceError, match=message):
        read_evidence(path)


def test_no_flipped_bit_gives_other_evidence_or_another_error(tmp_path):
    product = product_of(torch.float32, (3, 4, 5))
    path = saved(tmp_path, product)
    intact, recording = path.read_bytes(), read_evidence(path).recording
    for offset in range(0, len(intact), 7):
        flipped = bytes([intact[offset] ^ 1 << offset % 8])
        path.write_bytes(intact[:offset] + flipped + intact[offset + 1 :])
        try:
            evidence = read_evidence(path)
        except EvidenceError:
            continue
        assert evidence.recording == recording
        assert torch.equal(evidence.windows[0].result, product.result)
