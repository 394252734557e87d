"""The check on fused attention, against attention that is written out in FP64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from check_rigs import Captured, attention_outcomes, attention_score, for_each_device
from stuckat.detect.checks.attention_window import GRADIENTS, OUTPUT, expected_values
from stuckat.intercept.matmuls import UnreachableError

TYPES = [torch.float32, torch.bfloat16, torch.float16]
MASKS = [None, "causal", "boolean", "bias", "minimum", "hidden rows", "rows at the minimum"]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def operands(dtype, queries, keys, features=16, sharing=2, batch=2, device="cpu"):
    """Give a query, a key, a value and a gradient, with heads interleaved as in a Transformer."""
    shapes = (queries, 2 * sharing), (keys, 2), (keys, 2), (queries, 2 * sharing)
    return [torch.randn(batch, *s, features).to(device, dtype).transpose(1, 2) for s in shapes]


def options_of(mask, query, key):
    if mask in (None, "causal"):
        return {"is_causal": mask == "causal"}
    shape = len(query), 1, query.shape[2], key.shape[2]
    is_visible = torch.rand(shape, device=query.device) < 0.7
    is_visible[..., 0] = True
    if "rows" in mask:
        is_visible[0, :, ::3] = False
    if mask in ("boolean", "hidden rows"):
        return {"attn_mask": is_visible}
    bias = 5 * torch.randn(shape).to(query) if mask == "bias" else query.new_zeros(shape)
    low = -torch.inf if mask == "bias" else torch.finfo(query.dtype).min
    return {"attn_mask": bias.masked_fill(~is_visible, low)}


def run(query, key, value, gradient, **options):
    """Give the forward call and the backward call, or nothing if torch uses no fused kernel."""
    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
    with Captured() as captured:
        output = functional.scaled_dot_product_attention(*inputs, enable_gqa=True, **options)
        torch.autograd.grad(output, inputs, gradient)
    assert query.is_cuda or len(captured.attention) == 2
    return captured.attention


def written_out(query, key, value, gradient, *, is_causal=False, attn_mask=None, scale):
    """Compute the output and the three gradients with plain operations."""
    inputs = query, key, value = [x.double().requires_grad_() for x in (query, key, value)]
    key, value = (x.repeat_interleave(query.shape[1] // 2, 1) for x in (key, value))
    logits = query @ key.mT * scale
    if is_causal:
        attn_mask = torch.ones(logits.shape[2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == torch.bool
        logits = logits.masked_fill(~attn_mask, -torch.inf) if is_boolean else logits + attn_mask
    output = logits.softmax(-1) @ value
    results = output, *torch.autograd.grad(output, inputs, gradient.double())
    return dict(zip((OUTPUT, *GRADIENTS), results, strict=True))


@pytest.mark.parametrize("mask", MASKS[:5])
@pytest.mark.parametrize("lengths", [(50, 50), (1, 90), (70, 30)], ids=str)
def test_the_expected_values_are_those_of_plain_attention(mask, lengths):
    tensors = operands(torch.float64, *lengths)
    options = options_of(mask, *tensors[:2]) | {"scale": 0.4}
    right, targets = written_out(*tensors, **options), set()
    for captured in run(*tensors, **options):
        for outcome in attention_outcomes(captured, 1, 10):
            window = outcome.computed[0]
            expected, tolerance = expected_values(window, torch.float64, CPU)
            sequence, head, row = window.origin
            head //= 1 if window.target in (OUTPUT, "grad_query") else 2
            assert_close(expected, right[window.target][sequence, head, row : row + len(expected)])
            assert tolerance.max() < 1e-9
            assert outcome.score <= 1
            targets.add(window.target)
    assert targets == set(right)


@for_each_device
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@settings(max_examples=40)
@given(
    lengths=st.tuples(*[st.sampled_from([1, 2, 37, 130])] * 2),
    features=st.sampled_from([8, 64]),
    sharing=st.sampled_from([1, 3]),
    mask=st.sampled_from(MASKS),
    exponents=st.tuples(*[st.sampled_from([0, 0, 0, 2, 5, -8, -20, 12])] * 4),
    mean=st.sampled_from([0, 0, 4]),
    scale=st.sampled_from([None, None, 1e-4, 3.0]),
)
def test_healthy_attention_passes(
    device, dtype, lengths, features, sharing, mask, exponents, mean, scale
):
    torch.manual_seed(sum(lengths))
    tensors = operands(torch.float32, *lengths, features, sharing, 1, device)
    tensors = [((x + mean) * 2.0**e).to(dtype) for x, e in zip(tensors, exponents, strict=True)]
    for captured in run(*tensors, scale=scale, **options_of(mask, *tensors[:2])):
        assert attention_score(captured, count=4) <= 1


@for_each_device
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("lengths", [(3000, 3), (700, 3), (2, 9000)], ids=str)
def test_long_sums_of_equal_terms_pass(device, dtype, lengths):
    """A kernel that adds each block's share in 16 bits then errs in one direction."""
    query, key, _, gradient = operands(dtype, *lengths, 8, 4, 1, device)
    query, gradient = torch.full_like(query, 0.3), torch.full_like(gradient, 0.37)
    for captured in run(query, key.sign(), key.sign() + 0.1, gradient):
        assert attention_score(captured, count=8) <= 1


@pytest.mark.parametrize("mask", [None, "causal", "boolean"])
@pytest.mark.parametrize("wrong", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", range(4))
def test_an_operand_that_is_not_finite_raises_no_alarm(operand, wrong, mask):
    tensors = operands(torch.float32, 40, 40, batch=1)
    tensors[operand][:, :, 35, 3] = wrong
    for captured in run(*tensors, **options_of(mask, *tensors[:2])):
        assert attention_score(captured, 1, 12) <= 1


@pytest.mark.parametrize("mask", ["causal", "minimum", "hidden rows"])
@pytest.mark.parametrize("target", range(4), ids=[OUTPUT, *GRADIENTS])
@pytest.mark.parametrize(
    ("dtype", "error"),
    [(torch.float32, 0.05), (torch.float16, 0.2), (torch.bfloat16, 1), (torch.float32, torch.nan)],
    ids=str,
)
def test_one_wrong_output_is_found(dtype, error, target, mask):
    """`error` is a multiple of the result's RMS."""
    tensors = operands(dtype, 64, 64, 64, batch=1)
    captured = run(*tensors, **options_of(mask, *tensors[:2]))[min(target, 1)]
    result = captured[1][max(target - 1, 0)].detach()
    result[:, :, 31, 7] += error * result.float().square().mean().sqrt()
    assert attention_score(captured, count=8) > 1


def test_a_window_follows_its_budget_and_copies_no_head():
    forward, _ = run(*operands(torch.float32, 256, 256, 32, batch=1))
    budgets = 1, 10**6, 4 * 10**6
    rows = [len(attention_outcomes(forward, macs)[0].computed[0].result) for macs in budgets]
    assert rows == [1, 26, 110]
    window, call = attention_outcomes(forward)[0].computed[0], forward[0]
    assert window.key.untyped_storage() is call.arguments["key"].untyped_storage()
    assert not {"query", "key", "value"} & set(vars(call))


def test_the_checks_own_values_pass_a_replay_in_fp64():
    for captured in run(*operands(torch.bfloat16, 40, 40), is_causal=True):
        for outcome in attention_outcomes(captured, count=6):
            for window in outcome.computed:
                expected, tolerance = expected_values(window, torch.float64, CPU)
                assert ((window.result - expected).abs() <= tolerance).all()


def test_a_scale_that_is_not_positive_is_declined():
    forward, _ = run(*operands(torch.float32, 4, 4), scale=-1.0)
    with pytest.raises(UnreachableError, match="its scale is -1"):
        attention_score(forward)
