"""Exact mode in each of torch's forms of matmul, and in the operations that it cannot reach.

Exact mode sends a matmul's operands through faulty gates. Most tests use a stuck sign bit, which
turns `A @ B` into `|A| @ B`, so that the expected result is known exactly. In the event log, "hit"
means that an element changed, and "masked" that none did.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import stuckat
from rigs import (
    PHASES,
    UNSIGNED,
    fault_on,
    filled,
    on_chip,
    whole_numbers,
)

pytestmark = pytest.mark.filterwarnings("error:the fault")

FORWARD, GRAD_INPUTS, GRAD_WEIGHTS = PHASES


def unsigned(function, *args, **options):
    """Call a function on the chip that computes |A| @ B, and return its result and the events."""
    fault, others = UNSIGNED["fault"], {"chip": UNSIGNED["chip"]} | options
    return on_chip(function, fault, *args, **others)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.matmul, [(5, 7), (7, 3)]),
        (torch.matmul, [(2, 3, 5, 7), (3, 7, 4)]),
        (torch.matmul, [(5, 7), (7,)]),
        (torch.dot, [(7,), (7,)]),
        (lambda a, b: a[::2, 1:] @ b.T, [(9, 8), (3, 7)]),
        (lambda a, b: a.expand(4, 5, 7) @ b, [(1, 7), (4, 7, 3)]),
        (lambda a, b: torch.einsum("bij,bjk->bik", a, b), [(2, 5, 7), (2, 7, 3)]),
        (lambda a, b, c: torch.addmm(c, a, b, beta=-2, alpha=0.5), [(5, 7), (7, 3), (3,)]),
        (lambda a, b, c: torch.addmm(c * torch.nan, a, b, beta=0), [(5, 7), (7, 3), (3,)]),
        (lambda a, b, c: c.clone().addmm_(a, b), [(5, 7), (7, 3), (5, 3)]),
        (lambda a, b, c: torch.mm(a, b, out=c.clone().T), [(5, 7), (7, 3), (3, 5)]),
        (lambda a, b, c: torch.baddbmm(c, a, b), [(2, 5, 7), (2, 7, 3), (5, 1)]),
        (lambda a, b, c: torch.addbmm(c, a, b), [(2, 5, 7), (2, 7, 3), (5, 3)]),
        (lambda a, b, c: torch.addmv(c, a, b), [(5, 7), (7,), (5,)]),
        (lambda a, b, c: torch.addr(c, a, b), [(5,), (3,), (5, 3)]),
        (
            lambda a, b, c: torch._scaled_mm(
                *(operand.to(torch.float8_e4m3fn) for operand in (a, b.T)),
                torch.tensor(0.5),
                torch.tensor(4.0),
                c,
                out_dtype=torch.float32,
            ),
            [(16, 32), (16, 32), (16,)],
        ),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_every_way_to_write_a_matmul_is_reached(function, shapes, inference):
    a, *others = (whole_numbers(*shape, seed=seed) for seed, shape in enumerate(shapes))
    with torch.inference_mode(inference):
        found, _ = unsigned(function, a, *others)
    assert torch.equal(found, function(a.abs(), *others))


@pytest.mark.parametrize("phase", [*PHASES, None])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_each_phase_of_a_square_linear_is_corrupted_alone(phase, autocast, bias):
    model, x = filled(nn.Linear(3, 3, bias)), whole_numbers(3, 3).requires_grad_()
    gradient, weight = whole_numbers(3, 3, seed=1), model.weight.detach()
    with stuckat.inject(model, **UNSIGNED, phase=phase) as run:
        with torch.autocast("cpu", enabled=autocast):
            y = model(x)
        y.backward(gradient.to(y.dtype))

    def left_operand(operand, its_phase):
        return operand.abs() if phase in (its_phase, None) else operand

    assert torch.equal(y.float(), left_operand(x, FORWARD) @ weight.T + (model.bias if bias else 0))
    assert torch.equal(x.grad, left_operand(gradient, GRAD_INPUTS) @ weight)
    assert torch.equal(model.weight.grad, left_operand(gradient.T, GRAD_WEIGHTS) @ x)
    assert not bias or torch.equal(model.bias.grad, gradient.sum(0))
    assert sorted(run.events["phase"].to_pylist()) == sorted([phase] if phase else PHASES)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2), (2, 4, 11)),
        (nn.Conv2d(4, 6, (3, 2), padding=1, groups=2), (2, 4, 6, 5)),
        (nn.Conv2d(4, 4, 3, padding=1).to(memory_format=torch.channels_last), (2, 4, 5, 5)),
        (nn.Conv3d(2, 3, 2, bias=False), (1, 2, 3, 4, 3)),
        (nn.ConvTranspose2d(4, 6, 3, 2, padding=1, output_padding=1, groups=2), (2, 4, 3, 4)),
    ],
)
def test_a_convolution_is_reached_in_every_phase(layer, shape):
    x, twin = whole_numbers(*shape).requires_grad_(), copy.deepcopy(filled(layer))
    with stuckat.inject(layer, **UNSIGNED) as run:
        y = layer(x)
        gradient = whole_numbers(*y.shape, seed=1)
        found = torch.autograd.grad(y, [x, layer.weight], gradient)
    assert torch.equal(y, twin(x.abs()))
    assert_close(
        found, torch.autograd.grad(twin(x), [x, twin.weight], gradient.abs()), rtol=0, atol=0
    )
    assert run.events["phase"].to_pylist() == list(PHASES)


def test_a_convolutions_rows_are_positions_and_its_columns_channels():
    layer, x = filled(nn.Conv1d(2, 6, 3)), whole_numbers(2, 2, 10)
    expected = layer(x)
    expected[:, 2::3, 1::4] = layer(x.abs())[:, 2::3, 1::4]
    with stuckat.inject(layer, **UNSIGNED | {"chip": stuckat.Chip(1, 4, 3)}, place=(0, 1, 2)):
        assert torch.equal(layer(x), expected)


def test_a_mixtures_bare_experts_are_reached():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(whole_numbers(2, 8, 8, seed=1))

        def forward(self, x):
            return torch._grouped_mm(x, self.weights, torch.tensor([3, 8], dtype=torch.int32))

    model, x = Experts(), whole_numbers(8, 8).requires_grad_()
    expected = model(x.abs())
    with stuckat.inject(model, **UNSIGNED) as run:
        y = model(x)
        assert torch.equal(y, expected)
        y.backward(whole_numbers(8, 8, seed=2))
    assert sorted(run.events["phase"].to_pylist()) == sorted(PHASES * 2)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.linalg.solve(x, x), "_linalg_solve_ex"),
        (lambda x: torch.cdist(x, x, 1), "_cdist_forward"),
        (lambda x: x.long() @ x.long(), "int64 operands"),
        (lambda x: torch.mm(x.to_sparse(), x), "not dense"),
        (lambda x: torch._addmm_activation(x, x, x), "fused with other work"),
        (lambda x: torch.addr(x.long(), x[0], x[1]), "int64 result or bias"),
    ],
)
def test_what_cannot_be_reached_runs_healthy_and_is_reported(function, name):
    x = whole_numbers(4, 4)
    with pytest.warns(UserWarning, match=f"could not reach .*1 x .*{name}"):
        found, events = unsigned(function, x)
    assert torch.equal(found, function(x))
    assert events.select(["outcome", "phase"]).to_pylist() == [
        {"outcome": "unreachable", "phase": FORWARD}
    ]


def test_a_fused_lstm_is_reported_only_if_it_was_chosen():
    model = nn.ModuleDict({"lstm": nn.LSTM(4, 4), "head": nn.Linear(4, 4)})

    def step(**options):
        with stuckat.inject(
            model, optimizer=torch.optim.SGD(model.parameters()), **UNSIGNED, **options
        ):
            model["head"](model["lstm"](torch.randn(3, 2, 4))[0]).sum().backward()

    step(layer="head")
    with pytest.warns(UserWarning, match=r"rnn_layer \(.*rnn_layer_backward"):
        step()


def test_an_error_in_a_score_that_a_mask_hides_changes_nothing():
    q, k, v = torch.rand(3, 1, 2, 5, 8)
    k[:, :, 4] *= -1
    mask = torch.arange(5).expand(5, 5) < 4
    found, events = on_chip(
        functional.scaled_dot_product_attention,
        fault_on("fma_fp32", "b", 31, 0),
        q,
        k,
        v,
        mask,
        chip=UNSIGNED["chip"],
    )
    # Only the hidden key is negative, so the fault changes its scores and no other product.
    assert events["outcome"].to_pylist() == ["hit", "masked"]
    assert torch.equal(found, functional.scaled_dot_product_attention(q, k, v, mask))


@pytest.mark.parametrize(("unit", "bit"), [("regfile", 31), ("cache", 15)])
def test_a_masked_fault_in_storage_is_bit_identical_whatever_the_layout(unit, bit):
    a, b = torch.rand(2, 768), torch.rand(768, 768)
    with pytest.warns(UserWarning, match="changed nothing"):
        found, _ = on_chip(lambda: (a @ b, a @ b.T), fault_on(unit, "wdata", bit, 0))
    assert_close(found, (a @ b, a @ b.T), rtol=0, atol=0)
