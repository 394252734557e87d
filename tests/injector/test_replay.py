import contextlib
import copy
import io

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stuckat
from stuckat.signatures_db.shape import Span

DB = stuckat.open_db()


def find(unit, condition):
    table = DB.signatures.filter((pc.field("unit") == unit) & condition)
    return DB.signature(table.sort_by([("activation", "descending")])["id"][0].as_py())


def only_in_the_mantissa():
    rows = DB.signatures.filter(pc.field("unit") == "fma_bf16").to_pylist()
    mild = [row for row in rows if not any(row["rises"][7:] + row["falls"][7:])]
    return DB.signature(max(mild, key=lambda row: row["activation"])["id"])


MILD = only_in_the_mantissa()


def passthrough(size, dtype=torch.float32):
    layer = nn.Linear(size, size, bias=False, dtype=dtype).requires_grad_(False)
    layer.weight.copy_(torch.eye(size))
    return layer


def train(fault=None, *, steps=6, checkpointed=False, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(32, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    injection = fault and stuckat.inject(model, fault, optimizer=optimizer, **options)
    losses = []
    with injection or contextlib.nullcontext():
        for _ in range(steps):
            x = torch.randn(20, 8)
            loss = (
                (checkpoint(model, x, use_reentrant=False) if checkpointed else model(x))
                .pow(2)
                .mean()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses, injection and injection.events, torch.get_rng_state()


def test_training_is_bit_identical_until_the_fault_starts_and_generators_are_untouched():
    clean, _, clean_state = train()
    faulty, events, state = train(MILD.id, start=3, stop=5)
    assert faulty[:3] == clean[:3]
    assert faulty[3] != clean[3]
    assert events["step"].to_pylist() == [3, 4]
    assert torch.equal(state, clean_state)


def test_a_fault_that_never_acts_changes_nothing_and_warns():
    with pytest.warns(UserWarning, match="changed nothing"):
        losses, events, _ = train(MILD, start=100)
    assert (losses, len(events)) == (train()[0], 0)


def test_the_seed_alone_decides_the_corruption_with_or_without_checkpointing():
    first, again, other = (
        train(MILD, seed=1),
        train(MILD, seed=1, checkpointed=True),
        train(MILD, seed=2),
    )
    assert first[:2] == again[:2]
    assert first[0] != other[0]


def test_resuming_at_a_step_repeats_that_steps_draws():
    columns = ["step", "layer", "tile_row", "tile_column"]
    whole, resumed = train(MILD)[1], train(MILD, steps=2, first_step=4)[1]
    assert whole.select(columns).slice(4) == resumed.select(columns)


@pytest.mark.parametrize(
    ("unit", "dtype", "integer"),
    [("fma_bf16", torch.bfloat16, torch.int16), ("fma_fp32", torch.float32, torch.int32)],
)
def test_replayed_bits_match_the_signatures_rates_and_the_log(unit, dtype, integer):
    fault = find(unit, (pc.field("stage") == "align") & (pc.field("activation") < 0.5))
    model, x = passthrough(16, dtype), (torch.rand(16, 16) + 1).to(dtype)
    with stuckat.inject(model, fault) as run:
        masks = torch.stack([model(x).view(integer) ^ x.view(integer) for _ in range(400)]).numpy()
    assert torch.equal(model(x), x)
    assert run.events["elements"].to_pylist() == (masks != 0).sum(axis=(1, 2)).tolist()
    assert (masks != 0).mean() == pytest.approx(fault["activation"], rel=0.03)
    rates = np.add(fault["rises"], fault["falls"]) / fault["wrong"]
    seen = [(masks[masks != 0] >> bit & 1).mean() for bit in range(len(rates))]
    assert seen == pytest.approx(rates, abs=0.015)
    assert all(got == 0 for got, rate in zip(seen, rates, strict=True) if rate == 0)


def test_corruption_stays_within_the_logged_tile_of_a_ragged_tensor():
    model, x = passthrough(40), torch.rand(3, 7, 40) + 1
    with stuckat.inject(model, MILD, density=1.0) as run:
        outputs = [model(x) for _ in range(60)]
    for output, event in zip(outputs, run.events.to_pylist(), strict=True):
        expected = torch.zeros(21, 40, dtype=torch.bool)
        top, left = event["tile_row"], event["tile_column"]
        expected[top : top + 16, left : left + 16] = True
        assert torch.equal((output != x).reshape(21, 40), expected)
        assert event["max_error"] == (output.double() - x).abs().max()
    assert len(run.events.group_by(["tile_row", "tile_column"]).aggregate([])) == 6


@pytest.mark.parametrize("shape", ["element", "row", "column"])
def test_an_arrays_fault_lands_in_its_own_shape(shape):
    fault = find("systolic_bf16", pc.field("shape") == shape)
    model, x = passthrough(16), torch.rand(16, 16) + 1
    with stuckat.inject(model, fault, density=1.0):
        rows, columns = (model(x) != x).nonzero().T.tolist()
    assert (len(set(rows)) > 1, len(set(columns)) > 1) == (shape == "column", shape == "row")
    assert min(rows) == Span(**fault["shape_rows"]).start


def test_a_bf16_flip_moves_an_fp32_value_by_what_it_would_move_the_rounded_one():
    x = torch.rand(16, 16) + 1
    moved = []
    for dtype in (torch.float32, torch.bfloat16):
        model = passthrough(16, dtype)
        with stuckat.inject(model, MILD) as run:
            moved.append(model(x.to(dtype)).double() - x.to(dtype).double())
        assert run.events["format"].to_pylist() == ["bf16"]
        assert run.events["dtype"].to_pylist() == [str(dtype).removeprefix("torch.")]
    assert moved[1].abs().max() > 0.005
    torch.testing.assert_close(moved[0], moved[1], atol=1e-6, rtol=0)


def test_gradients_pass_through_a_struck_output_unchanged():
    model, x = passthrough(16), torch.rand(16, 16, requires_grad=True)
    with stuckat.inject(model, MILD):
        model(x).sum().backward()
    assert torch.equal(x.grad, torch.ones(16, 16))


def test_the_rate_is_the_share_of_steps_struck():
    model = passthrough(16)
    with stuckat.inject(model, MILD, rate=0.2) as run:
        for _ in range(1000):
            model(torch.ones(16, 16))
    assert len(run.events) == pytest.approx(200, abs=40)


def test_it_reaches_hugging_face_conv1d_layers_by_glob():
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2))
    with stuckat.inject(model, MILD, layer="h.*.mlp") as run:
        for _ in range(40):
            model(torch.arange(20)[None])
    expected = {f"h.{block}.mlp.{name}" for block in (0, 1) for name in ("c_fc", "c_proj")}
    assert set(run.events["layer"].to_pylist()) == expected


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (nn.Conv2d(2, 3, 3), [torch.ones(1, 2, 9, 9).to(memory_format=torch.channels_last)]),
        (nn.MultiheadAttention(8, 2, batch_first=True), [torch.ones(2, 5, 8)] * 3),
    ],
)
def test_it_reaches_convolutions_and_attention(model, inputs):
    clean = model(*inputs)[0]
    with stuckat.inject(model, MILD) as run:
        faulty = model(*inputs)[0]
    assert (faulty != clean).sum() == run.events["elements"][0].as_py() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "fc3"}, "unknown matmul layer 'fc3'"),
        ({"layer": 3}, "names and globs"),
        ({"seed": None}, "whole number"),
        ({"mode": "exact"}, "not available"),
        ({"rate": 1.5}, "between 0 and 1"),
        ({"density": float("nan")}, "between 0 and 1"),
        ({"start": 5, "stop": 5}, "must come after"),
        ({"start": -1}, "whole number"),
        ({"phase": "bwd_grad_inputs"}, "not available"),
        ({"profile": "chain"}, "not available"),
        ({"db": "my_db"}, "open_db"),
        ({"fault": MILD.id + "0"}, f"nearest signatures are .*{MILD.id}"),
        ({"fault": find("cache_secded", pc.field("wrong") == 0)}, "nothing to replay"),
        ({"model": nn.ReLU()}, "no Linear"),
    ],
)
def test_bad_arguments_are_refused_before_training(options, message):
    with pytest.raises(stuckat.StuckatError, match=message):
        stuckat.inject(**{"model": nn.Sequential(nn.Linear(2, 2)), "fault": MILD} | options)


def test_a_compiled_model_is_refused_by_name():
    with pytest.raises(stuckat.StuckatError, match=r"torch\.compile"):
        stuckat.inject(torch.compile(nn.Linear(2, 2), backend="eager"), MILD)


def test_a_copy_or_checkpoint_made_during_injection_is_healthy():
    model, x, saved = passthrough(16), torch.rand(16, 16), io.BytesIO()
    with stuckat.inject(model, MILD):
        twin = copy.deepcopy(model)
        torch.save(model, saved)
        assert not torch.equal(model(x), x)
        assert torch.equal(twin(x), x)
    assert b"stuckat" not in saved.getvalue()


def test_an_optimizer_that_calls_its_parents_step_counts_once():
    class Logged(torch.optim.SGD):
        def step(self):
            super().step()

    model = nn.Linear(16, 16)
    torch.optim.SGD(model.parameters())  # building one is what gives the parent's step its hooks
    optimizer = Logged(model.parameters())
    with stuckat.inject(model, MILD, optimizer=optimizer) as run:
        for _ in range(3):
            model(torch.ones(16, 16))
            optimizer.step()
    assert run.events["step"].to_pylist() == [0, 1, 2]


def test_checkpointing_without_an_optimizer_is_refused():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(4, 4, requires_grad=True)
    with pytest.raises(stuckat.StuckatError, match="pass optimizer="), stuckat.inject(model, MILD):
        checkpoint(model, x, use_reentrant=False).sum().backward()


def test_the_same_fault_and_seed_twice_is_refused():
    model = passthrough(16)
    with (
        pytest.raises(stuckat.StuckatError, match="undo each other"),
        stuckat.inject(model, MILD),
        stuckat.inject(model, MILD),
    ):
        pass


def test_steps_lost_to_a_layer_that_never_runs_are_reported():
    model = passthrough(16)
    model.spare = nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="'spare'"), stuckat.inject(model, MILD):  # noqa: PT031
        for _ in range(20):
            model(torch.ones(16, 16))


def test_torchs_own_encoder_is_struck_at_inference():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    padding = torch.arange(8).expand(2, 8) > 5
    with torch.no_grad(), stuckat.inject(model, MILD) as run:
        for _ in range(20):
            model(torch.rand(2, 8, 16), src_key_padding_mask=padding)
    assert len(run.events) == 20
    assert torch.backends.mha.get_fastpath_enabled()
