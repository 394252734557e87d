"""`emulate` on weights that are outside any `Linear`, such as those of a mixture of experts.

Each result is compared with that of a `twin`: a model that holds the same weights in plain `Linear`
layers.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import stuckat
from rigs import EVERYWHERE, replay

PRECISIONS = ["bf16", "fp8"]


def as_linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight.detach().clone())
    return layer


def output_and_gradient(model, x, precision):
    x = x.detach().requires_grad_()
    with stuckat.emulate(model, precision):
        y = model(x)
        y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)))
    return [y.detach(), x.grad]


def mixtral_block(form):
    """Return a tiny mixture of experts. `form` names Hugging Face's implementation of it."""
    from transformers import MixtralConfig, MixtralModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = MixtralConfig(**sizes, **heads, experts_implementation=form)
    block = MixtralModel(config).layers[0].mlp
    with torch.no_grad():  # If all experts shared one FP8 scale, expert 0 would round to zero.
        block.experts.down_proj[0] *= 2.0**-16
    return block


class ExpertsAsLinears(nn.Module):
    """A copy of a Mixtral block in which each expert is a pair of `Linear` layers."""

    def __init__(self, block, rounds_router):
        super().__init__()
        self.up = nn.ModuleList(map(as_linear, block.experts.gate_up_proj))
        self.down = nn.ModuleList(map(as_linear, block.experts.down_proj))
        router = block.gate.weight.detach()
        self.route = as_linear(router) if rounds_router else lambda x: x @ router.T

    def forward(self, x):
        shares, chosen = self.route(x[0]).softmax(-1).topk(2)
        shares, y = shares / shares.sum(-1, keepdim=True), torch.zeros_like(x[0])
        for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            tokens, rank = torch.where(chosen == expert)
            gate, values = up(x[0, tokens]).chunk(2, -1)
            y = y.index_add(
                0, tokens, down(functional.silu(gate) * values) * shares[tokens, rank, None]
            )
        return y[None]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("form", ["eager", "grouped_mm", "fallback"])
def test_mixtrals_experts_are_rounded_as_linears_and_its_router_stays_out_of_fp8(
    form, precision, monkeypatch
):
    if form == "fallback":
        if not hasattr(pytest.importorskip("transformers.integrations.moe"), "_can_use_grouped_mm"):
            pytest.skip("this transformers has no fallback for its experts")
        monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    block, x = mixtral_block(form.replace("fallback", "grouped_mm")), torch.randn(1, 24, 16)
    twin = ExpertsAsLinears(block, rounds_router=precision != "fp8")
    found, expected = (output_and_gradient(model, x, precision) for model in (block, twin))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-9)
    for stack, layers in (
        (block.experts.gate_up_proj, twin.up),
        (block.experts.down_proj, twin.down),
    ):
        assert torch.equal(stack.grad, torch.stack([layer.weight.grad for layer in layers]))


class Bare(nn.Module):
    """Holds its weight as a bare parameter."""

    def __init__(self, product):
        super().__init__()
        self.weight, self.product = nn.Parameter(torch.randn(12, 8)), product

    def forward(self, x):
        return self.product(x, self.weight)


class Tied(nn.Module):
    """Multiplies by the weight of an embedding."""

    def __init__(self, product):
        super().__init__()
        self.table, self.product = nn.Embedding(12, 8), product

    def forward(self, x):
        return self.product(x, self.table.weight)


class Listed(nn.Module):
    """Holds its weight in a `ParameterList`."""

    def __init__(self, product):
        super().__init__()
        self.weights, self.product = nn.ParameterList([torch.randn(12, 8)]), product

    def forward(self, x):
        return self.product(x, self.weights[0])


class BareAttention(Bare):
    """The same as `Bare`, but its name makes stuckat take it for attention."""


PRODUCTS = {
    "linear": functional.linear,
    "keywords": lambda x, w: functional.linear(input=x, weight=w),
    "matmul": lambda x, w: x @ w.T,
    "cast and scaled": lambda x, w: torch.mm(x, (1.0 * w.double()).to(x).t()),
    "einsum": lambda x, w: torch.einsum("ti,oi->to", x, w),
    "gathered": lambda x, w: torch.bmm(x[None], w[None][torch.tensor([0])].mT)[0],
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("holder", [Bare, Tied, Listed, BareAttention])
def test_a_product_with_a_weight_is_rounded_as_a_linear_is(holder, product, precision):
    torch.manual_seed(0)
    model, x = holder(PRODUCTS[product]), torch.randn(6, 8)
    (weight,) = model.parameters()
    twin = as_linear(weight)
    found, expected = (output_and_gradient(module, x, precision) for module in (model, twin))
    torch.testing.assert_close([*found, weight.grad], [*expected, twin.weight.grad], rtol=0, atol=0)
    assert not torch.equal(found[0], model(x))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ x.T,
        lambda x, w: (x + w[:6]) @ x.T,
        lambda x, w: w[torch.arange(6)] @ x.T,
        lambda x, w: (w.T @ w).sum() * x,
    ],
)
def test_a_product_of_data_alone_or_of_weights_alone_keeps_its_type(product):
    model, x = Tied(product), torch.randn(6, 8)
    assert torch.equal(output_and_gradient(model, x, "fp8")[0], model(x))


def test_a_batched_bias_stays_out_of_fp8():
    # The product is -1. In E4M3 the bias would round to 1, and the result would be 0. With the bias
    # unrounded, the result is 0.06, which rounds to 15 / 256.
    bias = torch.full((1, 1, 12), 1.06)
    model = Bare(lambda x, w: torch.baddbmm(bias, x[None], w.T[None]))
    nn.init.constant_(model.weight, 1 / 8)
    with stuckat.emulate(model, "fp8"):
        assert (model(-torch.ones(1, 8)) == 15 / 256).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_experts_get_the_same_gradients(reentrant):
    block, x = mixtral_block("grouped_mm"), torch.randn(1, 24, 16)
    again = copy.deepcopy(block)
    again.forward = lambda x, run=again.forward: checkpoint(run, x, use_reentrant=reentrant)
    found, expected = (output_and_gradient(model, x, "fp8") for model in (again, block))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert torch.equal(again.experts.down_proj.grad, block.experts.down_proj.grad)


def test_a_fault_in_the_experts_meets_the_emulated_format():
    block = mixtral_block("grouped_mm")
    run = replay(block, stuckat.BitFlip([1]), layer="experts", phase="fwd_outputs", **EVERYWHERE)
    with stuckat.emulate(block, "fp8"), run:
        block(torch.randn(1, 24, 16))
    assert set(run.events["tensor_format"].to_pylist()) == {"e4m3"}


class OwnGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x @ weight.T


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.LSTM(8, 8), "recurrent kernel"),
        (nn.GRUCell(8, 8), "recurrent kernel"),
        (Bare(OwnGradients.apply), "autograd Function"),
        (Bare(lambda x, w: torch.zeros(6, 12).addmm_(x, w.T)), "by a weight in addmm_"),
        (Bare(lambda x, w: torch.mm(x, w.detach().T, out=torch.zeros(6, 12))), "with out="),
    ],
)
def test_a_weight_that_cannot_be_rounded_is_refused_by_its_layers_name(layer, reason):
    model, x = nn.Sequential(nn.Linear(8, 8), layer), torch.randn(6, 8)
    with pytest.raises(stuckat.StuckatError, match=f"layer '1', since .*{reason}"):
        output_and_gradient(model, x, "bf16")
    with stuckat.emulate(model[0], "bf16"):  # as the error suggests
        assert torch.equal(model[0](x), model[0](x).bfloat16().float())
