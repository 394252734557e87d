"""Exact mode in fused attention: whole, in blocks, and with only some rows computed.

The oracle is attention written as six separate matmuls, which exact mode corrupts like any others,
and which use none of the code for fused attention. The tensors are FP64, so that the different
order of two sums cannot change a bit that the faulty unit reads.
"""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import stuckat
from rigs import PHASES, Calling, fault_on
from stuckat.injector.exact import faulty_chip
from stuckat.intercept.attention import blocks, forward, scores

pytestmark = pytest.mark.filterwarnings("ignore:the fault")

HEADS = 4
FAULTS = {
    "sign": fault_on("fma_fp32", "b", 31, 0),
    "scaled FP8": fault_on("fma_e4m3", "a", 3, 1),
    "carried sum": fault_on("systolic_bf16", "first", 0, 0),
    "storage": fault_on("cache", "wdata", 15, 1),
}


def separate_matmuls(q, k, v, *, attn_mask=None, is_causal=False):
    """Attention as separate matmuls, with the operands and sums that FlashAttention uses."""
    scale, bias = q.shape[-1] ** -0.5, 0 if attn_mask is None else attn_mask
    hidden = torch.ones(q.shape[2], k.shape[2]).triu(1).bool() & is_causal

    class Separate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            scores = (q @ k.mT * scale + bias).masked_fill(hidden, -torch.inf)
            weights = scores.softmax(-1).where(~scores.isneginf().all(-1, keepdim=True), 0)
            ctx.saved = q, k, v, weights, (weights @ v)
            return ctx.saved[-1].clone()

        @staticmethod
        def backward(ctx, g):
            q, k, v, weights, out = ctx.saved
            of_values = weights.mT @ g
            of_scores = weights * (g @ v.mT - (g * out).sum(-1, keepdim=True)) * scale
            of_scores = of_scores.masked_fill(hidden, 0)  # A faulty unit can tell -0 from 0.
            return of_scores @ k, of_scores.mT @ q, of_values

    return Separate.apply(q, *(x.repeat_interleave(HEADS // x.shape[1], 1) for x in (k, v)))


def fused(q, k, v, **options):
    return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def outcome(function, fault, sizes, mask, *, training=True, **options):
    """Run attention on a faulty chip. Return its output and gradients, and the events."""
    batch, key_heads, queries, keys = sizes
    torch.manual_seed(0)
    shapes = (HEADS, queries), (key_heads, keys), (key_heads, keys)
    tensors = [torch.randn(batch, *shape, 8).double().requires_grad_() for shape in shapes]
    masking = {"is_causal": mask == "causal"}
    if mask == "bias":
        bias = torch.randn(batch, 1, queries, keys).double()
        bias[torch.rand(bias.shape) < 0.3] = bias[:, :, 0] = -torch.inf
        masking = {"attn_mask": bias}
    model = Calling(lambda *qkv: function(*qkv, **masking))
    with torch.set_grad_enabled(training), stuckat.inject(model, fault, **options) as run:
        y = model(*tensors)
        gradients = torch.autograd.grad(y, tensors, torch.randn(y.shape)) if training else ()
    return (y, *gradients), run.events


def assert_like_separate_matmuls(*arguments, **options):
    (found, events), (expected, expected_events) = (
        outcome(function, *arguments, mode="exact", **options)
        for function in (fused, separate_matmuls)
    )
    assert all("flash" in name for name in events["operation"].to_pylist())
    assert_close(found, expected, rtol=1e-6, atol=1e-6)
    counts = ["phase", "outcome", "elements"]
    assert events.select(counts).to_pylist() == expected_events.select(counts).to_pylist()
    severities = expected_events["severity"].to_pylist()
    assert events["severity"].to_pylist() == pytest.approx(severities, rel=1e-4)
    return events["outcome"].to_pylist()


@pytest.mark.parametrize("phase", PHASES[:2])
@pytest.mark.parametrize("chip", [stuckat.Chip(1, 1, 1), stuckat.Chip(5, 3, 2)])
@pytest.mark.parametrize(("key_heads", "mask"), [(4, None), (4, "causal"), (2, "bias")])
def test_fused_attention_is_corrupted_as_its_separate_matmuls_are(phase, chip, key_heads, mask):
    sizes = 2, key_heads, 7, 9
    outcomes = assert_like_separate_matmuls(FAULTS["sign"], sizes, mask, chip=chip, phase=phase)
    assert outcomes == ["hit"] * (2 if phase == PHASES[0] else 4)


# A head has 40 x 52 scores, so these blocks hold two sequences, three heads, and 18 or 22 rows.
@pytest.mark.parametrize("most_scores", [17000, 6400, 600])
@pytest.mark.parametrize("fault", list(FAULTS))
def test_attention_in_blocks_is_corrupted_as_its_whole_matmuls_are(most_scores, fault, monkeypatch):
    monkeypatch.setattr(faulty_chip, "_MOST_SCORES", most_scores)
    chip = stuckat.Chip(3, 3, 2, cache_bytes=512)
    sizes, options = (3, 2, 40, 52), {"chip": chip, "place": (1, 2, 1)}
    assert assert_like_separate_matmuls(FAULTS[fault], sizes, "causal", **options) == ["hit"] * 6


@pytest.mark.slow
@given(
    sizes=st.tuples(st.integers(1, 2), st.sampled_from([1, 4]), *[st.integers(2, 40)] * 2),
    mask=st.sampled_from([None, "causal", "bias"]),
    chip=st.builds(stuckat.Chip, *[st.integers(1, 4)] * 3),
    most_scores=st.integers(30, 4000),
)
def test_the_size_of_the_blocks_changes_nothing(sizes, mask, chip, most_scores):
    place = chip.cores - 1, chip.rows - 1, 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(faulty_chip, "_MOST_SCORES", most_scores)
        assert_like_separate_matmuls(FAULTS["sign"], sizes, mask, chip=chip, place=place)


@pytest.fixture
def empty_tensors_hold_nan():
    """Make torch fill uninitialised tensors with NaN, so that reading one shows in the result."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("empty_tensors_hold_nan")
@pytest.mark.parametrize("most_scores", [1 << 22, 130 * 70])
@pytest.mark.parametrize("mask", [None, "causal", "bias"])
def test_inference_computes_only_the_rows_that_the_fault_reaches(mask, most_scores, monkeypatch):
    monkeypatch.setattr(faulty_chip, "_MOST_SCORES", most_scores)
    choices, choose = [], forward.choose_rows
    monkeypatch.setattr(
        forward, "choose_rows", lambda *a: choices.append(choose(*a)) or choices[-1]
    )
    options = {"training": False, "chip": stuckat.Chip(3, 8, 4), "place": (2, 5, 1)}
    outcomes = assert_like_separate_matmuls(FAULTS["sign"], (2, 2, 128, 130), mask, **options)
    assert outcomes == ["hit", "hit"]
    assert {chosen.rows.shape[1] for chosen in choices} == {16}


@pytest.mark.parametrize("most_scores", [1 << 22, 64 * 64])
@pytest.mark.parametrize("fault", ["sign", "scaled FP8"])
def test_severity_and_scales_leave_out_what_is_not_finite(most_scores, fault, monkeypatch):
    def with_nan(function):
        heads = torch.tensor([1, 2, 3])
        return lambda q, *kv, **_: function(q.index_fill(1, heads, torch.nan), *kv)

    monkeypatch.setattr(faulty_chip, "_MOST_SCORES", most_scores)
    found, expected = (
        outcome(with_nan(function), FAULTS[fault], (1, 4, 64, 64), None, training=False)[1]
        for function in (fused, separate_matmuls)
    )
    for column in ("severity", "max_error"):
        assert 0 < found[column][0].as_py() == pytest.approx(expected[column][0].as_py())


def test_no_tensor_of_a_long_head_is_larger_than_a_block(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.untyped_storage().nbytes() // 8)
            return result

    monkeypatch.setattr(faulty_chip, "_MOST_SCORES", 160 * 32)
    largest = Largest()
    for name in ("visit_forward", "visit_backward"):
        visit = getattr(stuckat.intercept.dispatch, name)

        def watched(*arguments, visit=visit):
            with largest:
                visit(*arguments)

        monkeypatch.setattr(stuckat.intercept.dispatch, name, watched)
    outcome(fused, FAULTS["sign"], (1, 4, 160, 160), "causal")
    assert largest.size == 160 * 32  # A whole head would have 160 x 160.


@pytest.mark.parametrize("fault", ["sign", "scaled FP8"])
def test_a_calls_memory_is_freed_without_a_collection_of_garbage(fault, monkeypatch):
    monkeypatch.setattr(faulty_chip, "_MOST_SCORES", 600)
    workspaces = []

    def noted():
        workspaces.append(weakref.ref(workspace := blocks.Workspace()))
        return workspace

    monkeypatch.setattr(scores, "Workspace", noted)
    gc.disable()
    try:
        outcome(fused, FAULTS[fault], (1, 4, 40, 40), "causal")
        assert {reference() for reference in workspaces} == {None}
    finally:
        gc.enable()
