"""The code that exact mode runs for tensors on a GPU, tested without one.

In some tests, CPU tensors are made to take that path, and must get the results of the CPU's own. In
the others, the meta device stands in for a GPU. It holds no data, so torch raises an error for any
operation that would have to wait for a real device.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import stuckat
from rigs import Calling, fault_on
from stuckat.injector.exact import handler, transfer
from stuckat.intercept import dispatch


@pytest.fixture
def fetches(monkeypatch):
    """List the number of elements in each tensor of each transfer."""
    sizes, fetch = [], transfer.fetch

    def counted(tensors):
        sizes.append([tensor.numel() for tensor in tensors])
        return fetch(
            [
                torch.rand(x.shape, dtype=x.dtype) - 0.3 * (x.ndim > 0) if x.is_meta else x
                for x in tensors
            ]
        )

    monkeypatch.setattr(transfer, "fetch", counted)
    return sizes


DTYPES = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn])


@given(st.lists(st.tuples(DTYPES, st.lists(st.integers(0, 3), max_size=3)), min_size=1, max_size=5))
def test_a_transfer_returns_every_tensor_as_it_was(kinds):
    tensors = [torch.randn(*shape, 2).to(dtype)[..., 1] for dtype, shape in kinds]
    for copy, tensor in zip(transfer.fetch(tensors), tensors, strict=True):
        assert copy.dtype == tensor.dtype
        assert torch.equal(copy.double(), tensor.double())


def attention(x):
    return functional.scaled_dot_product_attention(x, x.flip(2), x.cos(), is_causal=True)


@pytest.mark.parametrize("unit", ["fma_bf16", "fma_fp32", "fma_e4m3", "systolic_e4m3"])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(40, 40), (24, 40)),
        (nn.Conv1d(6, 20, 3, padding=1), (4, 6, 10)),
        (Calling(attention), (1, 2, 64, 8)),
    ],
)
def test_the_path_for_a_gpu_gives_the_cpus_results_with_one_transfer_for_a_matmul(
    unit, layer, shape, fetches, monkeypatch
):
    torch.manual_seed(0)
    x, outcomes, events = torch.randn(shape, requires_grad=True), [], []
    fault = fault_on(unit, "a0" if unit.startswith("systolic") else "a", -1, 1)
    for is_local in (True, False):
        monkeypatch.setattr(transfer, "is_local", lambda _, answer=is_local: answer)
        with stuckat.inject(layer, fault, mode="exact") as run:
            y = layer(x)
            outcomes.append((y, *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())))
        events.append(run.events.to_pylist())
    assert_close(*outcomes, rtol=0, atol=0)
    assert events[0] == events[1]
    assert len(fetches) == len(events[0])
    assert [event["outcome"] for event in events[0]].count("hit") >= 3


@pytest.fixture
def meta_as_gpu(monkeypatch):
    monkeypatch.setattr(dispatch, "is_on_meta_device", lambda _: False)
    monkeypatch.setattr(handler, "check_device", lambda *_: None)


@pytest.mark.usefixtures("meta_as_gpu")
@pytest.mark.filterwarnings("ignore:the fault .* changed nothing")
@pytest.mark.parametrize("unit", ["fma_bf16", "fma_e4m3"])
def test_only_the_units_rows_columns_and_outputs_leave_the_device(unit, fetches):
    layer = nn.Linear(100, 64, device="meta")
    with stuckat.inject(layer, fault_on(unit, "a", -1, 0), chip=stuckat.Chip()):
        layer(torch.empty(48, 100, device="meta"))
    # The unit reads 3 rows and 4 columns, and has 12 outputs, each with a bias. The single numbers
    # are the result's norm, and for FP8 the size of each operand.
    singles = [1] * (3 if unit == "fma_e4m3" else 1)
    assert fetches == [[3 * 100, 4 * 100, *singles, 12, 12]]


@pytest.mark.usefixtures("meta_as_gpu")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_attention_waits_for_the_device_only_to_fetch_a_matmuls_operands(training, masked, fetches):
    q, k, v = (torch.empty(2, 2, 64, 8, device="meta", requires_grad=True) for _ in range(3))
    masking = {"attn_mask": torch.empty(64, 64, device="meta")} if masked else {"is_causal": True}
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    model, fault = (
        Calling(lambda *qkv: kernel(*qkv, **masking)[0]),
        fault_on("fma_bf16", "a", -1, 0),
    )
    with torch.set_grad_enabled(training), stuckat.inject(model, fault, chip=stuckat.Chip()) as run:
        y = model(q, k, v)
        if training:
            y.backward(torch.empty_like(y))
    assert run.events["outcome"].to_pylist() == ["hit"] * len(fetches)
    assert len(fetches) == (6 if training else 2)
