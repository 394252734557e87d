"""Finding the phase of each matmul in a `torch.autograd.Function` with its own backward pass.

The phases are the forward pass, the input's gradient and the weight's gradient. The oracles are the
same gradients computed directly, and the number of multiply-accumulates (`macs`) that each phase
must have.

There is a fault for each mode of injection. In exact mode, `UNSIGNED` turns A @ B into |A| @ B. In
replay, `SIGN` with the options `EVERYWHERE` negates a whole result.
"""

import pytest
import torch
from torch import nn

import stuckat
from rigs import EVERYWHERE, PHASES, SIGN, UNSIGNED, whole_numbers
from stuckat.detect import watch

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS, WIDTH = 4, 8


class CustomLinear(torch.autograd.Function):
    """A linear layer that sets `ctx.name`, which hides the `name` method of its autograd node."""

    @staticmethod
    def forward(ctx, rows, weight):
        ctx.name = "projection"
        ctx.save_for_backward(rows, weight)
        return rows @ weight.T

    @staticmethod
    def backward(ctx, grad):
        rows, weight = ctx.saved_tensors
        return grad @ weight if ctx.needs_input_grad[0] else None, grad.T @ rows


@pytest.mark.parametrize("mode", ["exact", "replay"])
def test_a_function_that_sets_ctx_name_is_injected_watched_and_recorded_as_usual(mode, tmp_path):
    layer = nn.Linear(WIDTH, 3, bias=False)
    layer.weight.data = weight = whole_numbers(3, WIDTH, seed=1)
    layer.forward = lambda rows: CustomLinear.apply(rows, layer.weight)
    rows, grad = whole_numbers(ROWS, WIDTH).requires_grad_(), whole_numbers(ROWS, 3, seed=2)
    fault = UNSIGNED if mode == "exact" else {"fault": SIGN, **EVERYWHERE}
    optimizer = torch.optim.SGD(layer.parameters())
    with (
        watch(layer, optimizer, on_alarm=id),
        stuckat.inject(layer, **fault, optimizer=optimizer, phase="bwd_grad_weights"),
        stuckat.record(layer, tmp_path / "trace.arrow", optimizer=optimizer) as recording,
    ):
        layer(rows).backward(grad)
    assert torch.equal(rows.grad, grad @ weight)
    assert torch.equal(layer.weight.grad, (grad.abs() if mode == "exact" else -grad).T @ rows)
    assert recording.macs == dict.fromkeys(PHASES, ROWS * WIDTH * 3)


@pytest.mark.parametrize("rows", [4, 8, 16])
def test_both_gradients_of_stacked_functions_get_the_right_phase_at_any_batch_size(rows, tmp_path):
    """DeepSpeed's ZeRO-3 turns each linear layer into such a function."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    for layer in model[::2]:
        layer.forward = lambda inputs, layer=layer: CustomLinear.apply(inputs, layer.weight)
    with stuckat.record(model, tmp_path / "trace.arrow") as recording:
        model(torch.ones(rows, WIDTH)).sum().backward()
    layer_macs = rows * WIDTH * WIDTH
    # The first layer's input needs no gradient.
    assert recording.macs == dict(
        zip(PHASES, (2 * layer_macs, layer_macs, 2 * layer_macs), strict=True)
    )
