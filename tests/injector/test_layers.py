"""Replay in each phase of each kind of layer, and the ways of choosing layers.

Replay is the mode that writes errors directly into a layer's tensor. Most tests use a fault that
negates a whole tensor, so that the expected result is known exactly. Phases 0, 1 and 2 are the
forward pass, the input gradients and the weight gradients.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import weight_norm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

import stuckat
from rigs import EVERYWHERE, MILD, PHASES, SIGN, gpt2, loss_of, passthrough, replay


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


class Attention(nn.Module):
    """Attention in which only the values have a gradient, so that replay must corrupt that one."""

    def __init__(self, fused):
        super().__init__()
        self.fused = fused

    def forward(self, values):
        keys = values.detach()
        if self.fused:
            return nn.functional.scaled_dot_product_attention(keys, keys, values)
        return (keys @ keys.mT).softmax(-1) @ values


LAYERS = {
    "linear": lambda: nn.Linear(6, 6),
    "without bias": lambda: nn.Linear(6, 6, bias=False),
    "conv1d": lambda: Conv1D(6, 6),
    "conv2d": lambda: nn.Conv2d(4, 4, 3, padding=1),
    "transposed": lambda: nn.ConvTranspose2d(4, 4, 3, padding=1),
    "layer norm": lambda: nn.LayerNorm(6),
    "batch norm": lambda: nn.BatchNorm2d(4),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "torch rms norm": lambda: nn.RMSNorm(6),
    "llama rms norm": lambda: LlamaRMSNorm(6),
    "multihead": lambda: SelfAttention(6, 2, batch_first=True),
    "fused attention": lambda: Attention(fused=True),
    "plain attention": lambda: Attention(fused=False),
}


def tensors_of(layer, x, weights):
    """Return a layer's output, its input's gradient, and its parameters' gradients.

    The loss is the sum of the output times `weights`. Where autograd allows it, that product is
    taken in place, which replay must cope with.
    """
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y = layer(x)
    output = y.detach().clone()
    (y * weights if isinstance(layer, Attention | nn.RMSNorm) else y.mul_(weights)).sum().backward()
    return [output, x.grad, *(parameter.grad for parameter in layer.parameters())]


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("phase", range(3))
@pytest.mark.parametrize("name", LAYERS)
def test_a_phase_corrupts_its_own_tensor_and_leaves_the_others_bit_identical(
    name, phase, contiguous
):
    torch.manual_seed(0)
    layer, x, weights = LAYERS[name](), torch.randn(2, 4, 6, 6), torch.randn(2, 4, 6, 6)
    if not contiguous:
        x = torch.cat([x, x], -1)[..., ::2] if name == "conv1d" else x.mT
    x, weights = (x[0], weights[0]) if name == "multihead" else (x, weights)
    if isinstance(layer, Attention) and phase == 2:
        with pytest.raises(stuckat.StuckatError, match="has a weight"):
            replay(layer, SIGN, phase=PHASES[2])
        return
    expected = tensors_of(layer, x, weights)
    with replay(layer, SIGN, phase=PHASES[phase], **EVERYWHERE) as run:
        got = tensors_of(layer, x, weights)
    if name == "multihead" and phase == 2 and torch.equal(got[2], expected[2]):
        phase = 4  # Of its two weights, `out_proj`'s was drawn. That gradient is `got[4]`.
    assert run.events["elements"].to_pylist() == [expected[phase].numel()]
    if "rms" in name and phase == 1:  # The gradient is a sum, and only its main term is negated.
        assert (got.pop(1) * expected.pop(1)).mean() < 0
    elif (name, phase, contiguous) == ("linear", 0, False):  # torch then adds the bias afterwards
        torch.testing.assert_close(got.pop(0), 2 * layer.bias.detach() - expected.pop(0))
    else:
        expected[phase] = -expected[phase]
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_only_the_layers_own_term_of_a_shared_gradient_is_corrupted():
    torch.manual_seed(0)
    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    untied = copy.deepcopy(first)
    second.weight, second.bias = first.weight, first.bias
    model = nn.Sequential(first, second)
    own, other = torch.autograd.grad(untied(first(x)).sum(), [untied.weight, first.weight])
    with replay(model, SIGN, layer="1", phase=PHASES[2], **EVERYWHERE):
        model(x).sum().backward()
    assert torch.equal(first.weight.grad, other - own)

    (through,) = torch.autograd.grad(first(x).sum(), x)
    with replay(first, SIGN, phase=PHASES[1], **EVERYWHERE):
        assert torch.equal(torch.autograd.grad((x + first(x)).sum(), x)[0], 1 - through)


def test_a_weight_gradient_fault_leaves_gpt2s_loss_and_other_gradients_bit_identical():
    clean, faulty = gpt2().eval(), gpt2().eval()
    loss = loss_of(clean, 0)
    loss.backward()
    with replay(faulty, MILD, layer="*.h.1.mlp.c_fc", phase=PHASES[2], density=1) as run:
        again = loss_of(faulty, 0)
        again.backward()
    assert again == loss
    pairs = zip(clean.named_parameters(), faulty.parameters(), strict=True)
    differing = {name: (a.grad != b.grad).nonzero() for (name, a), b in pairs}
    assert [name for name, indices in differing.items() if len(indices)] == [
        "transformer.h.1.mlp.c_fc.weight"
    ]
    (event,) = run.events.to_pylist()
    corner = differing["transformer.h.1.mlp.c_fc.weight"].min(0).values
    assert corner.tolist() == [event["tile_row"], event["tile_column"]]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("attention", ["attn", "attn.c_attn", "attn.c_proj"]),
        ("MLP", ["mlp.c_fc", "mlp.c_proj"]),
        ("*.h.*.mlp", ["mlp.c_fc", "mlp.c_proj"]),
        (["*.ln_1", "transformer.h.?.ln_2"], ["ln_1", "ln_2"]),
        ("norm", ["ln_1", "ln_2"]),
    ],
)
def test_gpt2s_layers_are_reached_by_kind_and_by_glob(pattern, names, attention):
    model = gpt2(attn_implementation=attention)
    with replay(model, SIGN, layer=pattern, spread=1) as run:
        loss_of(model, 0)
    expected = {f"transformer.h.{block}.{name}" for block in (0, 1) for name in names}
    assert set(run.events["layer"].to_pylist()) == expected | (
        {"transformer.ln_f"} if pattern == "norm" else set()
    )
    assert set(run.events["outcome"].to_pylist()) == {"hit"}


def test_torchs_own_encoder_is_corrupted_at_inference_and_its_mlp_is_found():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    padding = torch.arange(8).expand(2, 8) > 5
    with torch.inference_mode(), replay(model, MILD, layer="mlp") as run:
        for _ in range(20):
            model(torch.rand(2, 8, 16), src_key_padding_mask=padding)
    assert run.events["outcome"].to_pylist() == ["hit"] * 20
    assert set(run.events["layer"].to_pylist()) == {"layers.0.linear1", "layers.0.linear2"}
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutions_tile_is_positions_by_channels(layout):
    model, x = nn.Conv2d(2, 40, 1), torch.rand(2, 2, 5, 7).to(memory_format=layout)
    clean = model(x)
    with replay(model, SIGN, density=1, seed=3) as run:
        faulty = model(x)
    (event,) = run.events.to_pylist()
    expected = torch.zeros(70, 40, dtype=torch.bool)
    expected[event["tile_row"] :, event["tile_column"] :][:16, :16] = True
    assert torch.equal((faulty != clean).movedim(1, -1).reshape(70, 40), expected)
    assert faulty.stride() == clean.stride()


def test_a_layer_that_gives_complex_numbers_is_reported():
    model = passthrough(2, torch.complex64)
    with pytest.warns(UserWarning, match="could not reach .*complex64"), replay(model, SIGN):
        model(torch.ones(2, 2, dtype=torch.complex64))


def test_a_parametrized_weight_is_corrupted_at_the_matmul_of_each_call():
    model, x = weight_norm(nn.Linear(4, 4)), torch.rand(3, 4)
    weights = list(model.parametrizations.parameters())

    def gradients():
        with parametrize.cached(), torch.autocast("cpu"):
            return torch.autograd.grad(model(x).sum() + model(2 * x).sum(), weights)

    clean, fault = gradients(), stuckat.BitFlip([15])
    with replay(model, fault, phase=PHASES[2], **EVERYWHERE) as run:
        torch.testing.assert_close(gradients(), [-gradient for gradient in clean], rtol=0, atol=0)
    assert run.events["tensor_format"].to_pylist() == ["bf16"] * 2
