"""Which elements and bits replay corrupts, compared with what the signatures recorded.

Replay copies errors from a signature, the record of what one fault did in simulation. The tests use
`profile="mask"`, which flips the recorded bits, and count the flips over many steps. They read
these fields of a signature:

- `wrong` and `activation`: how many results were wrong, and on what share of the input vectors.
- `rises` and `falls`: for each bit, how often it flipped from 0 to 1, and from 1 to 0.
- `multiplicity`: how many wrong results had one flipped bit, two flipped bits, and so on.
- `footprint`: how many results were wrong at each position of the unit's grid.
- `shape` and `density`: the part of the grid that went wrong, and the share of wrong results in it.
"""

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stuckat
from rigs import DB, MILD, SIGN, find, passthrough, replay
from stuckat.gates.simulate.bits import to_words
from stuckat.injector.replay.patterns import Flips, _split_word_flips
from stuckat.signatures_db.shape import Span
from stuckat.signatures_db.signature import record_of


class Norm(torch.nn.Module):
    """Returns its input unchanged. Its name makes replay take it for a norm, and so corrupt it."""

    def forward(self, x):
        return x


def flips(fault, x, calls, **options):
    """Replay a fault on `x` several times, and return the mask of flipped bits from each call."""
    model, integer = Norm(), {2: torch.int16, 4: torch.int32}[x.itemsize]
    with replay(model, fault, profile="mask", **options) as run:
        masks = torch.stack([model(x).view(integer) ^ x.view(integer) for _ in range(calls)])
    assert run.events["elements"].to_pylist() == masks.count_nonzero((1, 2)).tolist()
    return masks.numpy().view(f"u{x.itemsize}")


def bit_rates(masks):
    """Return, for each bit, the share of the corrupted elements in which it flipped."""
    return [(masks[masks != 0] >> bit & 1).mean() for bit in range(8 * masks.itemsize)]


@pytest.mark.parametrize(
    ("unit", "dtype"),
    [
        ("fma_bf16", torch.bfloat16),
        ("fma_fp16", torch.float16),
        ("tensor_h100_bf16", torch.float32),
    ],
)
def test_replayed_bits_match_the_signatures_rates(unit, dtype):
    fault = find(unit, (pc.field("stage") == "align") & (pc.field("activation") < 0.5))
    masks = flips(fault, (torch.rand(16, 16) + 1).to(dtype), 400)
    assert (masks != 0).mean() == pytest.approx(fault["activation"], rel=0.03)
    rates = np.add(fault["rises"], fault["falls"]) / fault["wrong"]
    assert bit_rates(masks) == pytest.approx(rates, abs=0.015)
    assert all(got == 0 for got, rate in zip(bit_rates(masks), rates, strict=True) if rate == 0)
    at_once = np.bincount(np.bitwise_count(masks[masks != 0]), minlength=len(rates) + 1)[1:]
    assert at_once / at_once.sum() == pytest.approx(
        np.divide(fault["multiplicity"], fault["wrong"]), abs=0.015
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["element", "row", "column", "patch"])
def test_an_arrays_fault_lands_in_its_own_shape_at_its_own_density(shape):
    unit = DB.signatures.filter(
        (pc.field("shape") == shape) & pc.starts_with(pc.field("unit"), "sys")
    )
    fault = find(unit["unit"][0].as_py(), pc.field("shape") == shape)
    hit = flips(fault, torch.rand(16, 16) + 1, 500) != 0
    recorded = np.reshape(fault["footprint"], (4, 4)) > 0
    assert np.array_equal(hit.any(axis=0)[:4, :4], recorded)
    assert hit.any(axis=0)[:, 4:].any() == (Span(**fault["shape_columns"]).length is None)
    assert hit[:, hit.any(axis=0)].mean() == pytest.approx(fault["density"], abs=0.05)


@pytest.mark.parametrize(("direction", "held"), [("rises", 0), ("falls", 1)])
def test_a_stuck_cell_flips_every_value_that_holds_the_other_bit_and_no_other(direction, held):
    rows = DB.signatures.filter(
        (pc.field("unit") == "regfile") & (pc.field("stage") == "cells")
    ).to_pylist()
    # Find a fault on a whole net, which often flips bit 12 in this direction, and nothing else.
    row = next(
        candidate
        for candidate in rows
        if candidate[direction][12] == candidate["wrong"] == candidate["multiplicity"][0]
        and candidate["site"][1:].isdigit()
        and candidate["density"] > 0.4
    )
    x = torch.randn(32 * 40, 16)
    (masks,) = flips(row["id"], x, 1, spread=1)
    cell = np.zeros(x.shape, bool)
    cell[row["shape_rows"]["start"] :: 32, 0] = True
    other = x.view(torch.int32).numpy() >> 12 & 1 == held
    assert np.array_equal(masks, (cell & other) << 12)
    assert 8 < np.count_nonzero(masks) < 32

    # Bit 12 of a word is bit 12 of a 16-bit value, whatever its format.
    model, x = Norm(), x.half()
    with replay(model, row["id"], spread=1) as run:
        flipped = (model(x).view(torch.int16) ^ x.view(torch.int16)).numpy()
    assert np.array_equal(flipped, (cell & (x.view(torch.int16).numpy() >> 12 & 1 == held)) << 12)
    assert run.events["fault_format"].to_pylist() == ["fp16"]


def test_a_words_flips_fall_on_the_narrow_values_within_it():
    """`Flips` holds XOR masks, then the bits that only rise and the bits that only fall."""
    word = Flips(np.array([0x8000_0001, 0x0000_0100, 0x0002_0000], np.uint64), (0x8000_0101, 2**17))
    packed = _split_word_flips(word, 8)
    assert (packed.masks.tolist(), packed.one_way) == ([1, 0x80, 1, 2], (0x81, 2))
    assert _split_word_flips(Flips(word.masks, (1, 0x100)), 8).one_way == (0, 0)


@pytest.mark.parametrize("stage", ["bit_lines", "read_decoder", "word_lines"])
def test_storage_replayed_on_its_own_data_matches_the_signatures_rates_and_directions(stage):
    fault = find("regfile", pc.ends_with(pc.field("stage"), stage))
    record = record_of(fault)
    stored = np.vstack(list(record.load_stimulus().chunks()))[:, record.netlist.operands[0].nets]
    patterns = np.random.default_rng(0).choice(to_words(stored).astype(np.uint32), (32 * 3000, 1))
    (masks,) = flips(fault, torch.from_numpy(patterns.view(np.float32)), 1, spread=1)
    covered = 3000 * Span(**fault["shape_rows"]).cover(32).sum()
    assert np.count_nonzero(masks) / covered == pytest.approx(fault["density"], abs=0.04)
    expected = np.add(fault["rises"], fault["falls"]) / fault["wrong"]
    # Bits 0 to 22 are FP32's fraction.
    assert np.mean(bit_rates(masks)[:23]) == pytest.approx(expected[:23].mean(), abs=0.03)
    for direction, own in (("rises", masks & ~patterns), ("falls", masks & patterns)):
        seen = [np.sum(own >> bit & 1) / np.count_nonzero(masks) for bit in range(32)]
        assert not any(
            rate for rate, count in zip(seen, fault[direction], strict=True) if not count
        )


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.randoms(use_true_random=False))
def test_replay_fills_the_logged_tile_of_a_tensor_of_any_shape_and_layout(shape, rng):
    order = rng.sample(range(len(shape)), len(shape))
    model, x = Norm(), (torch.rand(shape) + 1).permute(order)[..., :: rng.choice([1, 2])]
    with replay(model, MILD, density=1, seed=rng.randrange(100)) as run:
        y = model(x)
    (event,) = run.events.to_pylist()
    expected = torch.zeros(x.numel() // x.shape[-1], x.shape[-1], dtype=torch.bool)
    expected[event["tile_row"] :, event["tile_column"] :][:16, :16] = True
    assert torch.equal(y != x, expected.view(x.shape))
    assert event["max_error"] == (y.double() - x).abs().max()


def test_a_single_flip_is_uniform_over_elements_and_bits():
    masks = flips(stuckat.BitFlip(), torch.ones(3, 20, dtype=torch.bfloat16), 3000)
    assert np.bitwise_count(masks).sum(axis=(1, 2)).tolist() == [1] * 3000
    assert bit_rates(masks) == pytest.approx([1 / 16] * 16, abs=0.015)
    assert np.count_nonzero(masks, axis=0).ravel() == pytest.approx([50] * 60, abs=25)


def test_spread_and_density_multiply():
    (masks,) = flips(SIGN, torch.ones(1600, 1600), 1, spread=0.2, density=0.05) != 0
    assert masks.mean() == pytest.approx(0.01, rel=0.07)
    assert masks.reshape(100, 16, 100, 16).any(axis=(1, 3)).mean() == pytest.approx(0.2, rel=0.07)


def test_a_bit_that_the_tensor_lacks_is_refused():
    model = passthrough(2, torch.bfloat16)
    with pytest.raises(stuckat.StuckatError, match="has 16 bits"), replay(model, SIGN):
        model(torch.ones(2, 2, dtype=torch.bfloat16))
