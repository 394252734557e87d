"""Windows of every kind of matmul: each holds the right values, and a planted error is found.

The oracle is the same operation in FP64, or for a quantised one, the formula on decoded values.
"""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from check_rigs import Captured, for_each_device, scores_of, windows_of
from stuckat.detect.checks.products import MAX_ELEMENTS, checksum_macs
from stuckat.detect.checks.tolerance import matmul_rounding
from stuckat.intercept.matmuls import UnreachableError
from stuckat.intercept.operations import OperationReader

TYPES = [torch.float32, torch.bfloat16, torch.float16]
FP8 = torch.float8_e4m3fn
aten = torch.ops.aten

# Each takes a batch A, a batch B, a bias of the result's shape, and the factors alpha and beta.
OPERATIONS = {
    "mm": lambda a, b, c, **_: a[0] @ b[0],
    "bmm": lambda a, b, c, **_: a @ b,
    "mv": lambda a, b, c, **_: a[0] @ b[0, :, 0],
    "dot": lambda a, b, c, **_: a[0, 0] @ b[0, :, 0],
    "addmm": lambda a, b, c, **factors: torch.addmm(c[0, 0], a[0], b[0], **factors),
    "addmm_": lambda a, b, c, **factors: c[0].clone().addmm_(a[0], b[0], **factors),
    "baddbmm": lambda a, b, c, **factors: torch.baddbmm(c[:, :, :1], a, b, **factors),
    "addbmm": lambda a, b, c, **factors: torch.addbmm(c[0], a, b, **factors),
    "addmv": lambda a, b, c, **factors: torch.addmv(c[0, :, 0], a[0], b[0, :, 0], **factors),
    "addr": lambda a, b, c, **factors: torch.addr(c[0], a[0, :, 0], b[0, 0], **factors),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def matmuls_of(function, *args, **kwargs):
    with Captured() as captured:
        function(*args, **kwargs)
    (matmuls,) = captured.matmuls
    return matmuls


def read(operation, result, **arguments):
    """Read a call that this CPU has no kernel for, given the result that it would have."""
    return OperationReader(operation).matmuls_of(arguments, result)[0]


def assert_windows_hold(matmuls, right, macs=1, count=6, **tolerances):
    """Assert that windows' operands give their part of `right`, which is (batch, m, n)."""
    for window in windows_of(matmuls, macs, count):
        (matrix, row, column), (rows, columns) = window.origin, window.result.shape
        computed = window.a.double() @ window.b.double()
        computed += 0 if window.bias is None else window.bias
        expected = right[matrix, row : row + rows, column : column + columns]
        assert_close(computed, expected, **{"rtol": 1e-5, "atol": 1e-4} | tolerances)


def assert_only_an_error_alarms(matmuls, error):
    """`error` is added to one output of each matrix, as a multiple of the outputs' RMS."""
    assert max(scores_of(matmuls, count=4)) <= 1
    for matmul in matmuls:
        result = matmul.out.tensor
        result[..., -1, -1] += error * result.float().square().mean().sqrt()
    assert min(scores_of(matmuls)) > 1


@for_each_device
@pytest.mark.parametrize("name", OPERATIONS)
@given(
    sizes=st.tuples(st.integers(1, 9), *[st.sampled_from([1, 2, 33, 70])] * 2),
    k=st.sampled_from([1, 7, 64, 700]),
    dtype=st.sampled_from(TYPES),
    factors=st.tuples(*[st.sampled_from([1, 1, 0, 0.3, -7.1, 1e-7, 3e3])] * 2),
    transposed=st.tuples(st.booleans(), st.booleans()),
    mean=st.sampled_from([0, 3]),
)
def test_a_healthy_operation_passes_in_any_layout(
    name, device, sizes, k, dtype, factors, transposed, mean
):
    torch.manual_seed(k)
    (batch, m, n), factors = sizes, dict(zip(("alpha", "beta"), factors, strict=True))
    a, b, c = (torch.randn(batch, *shape).add(mean) for shape in ((m, k), (k, n), (m, n)))
    a, b = (x.mT.contiguous().mT if t else x for x, t in zip((a, b), transposed, strict=True))
    operands = [x.to(device, dtype) for x in (a, b, c)]
    matmuls = matmuls_of(OPERATIONS[name], *operands, **factors)
    assert max(scores_of(matmuls, 1, 2)) <= 1
    right = OPERATIONS[name](*(x.double() for x in operands), **factors)
    assert_windows_hold(matmuls, right.view(matmuls[0].shape[:3]), count=2, atol=0.1)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_error_is_found_in_every_operation(name):
    operands = torch.randn(1, 20, 30), torch.randn(1, 30, 40), torch.randn(1, 20, 40)
    matmuls = matmuls_of(OPERATIONS[name], *operands, alpha=0.3, beta=-2)
    assert max(scores_of(matmuls)) <= 1
    matmuls[0].out.tensor.view(-1)[-1] += 0.03
    assert min(scores_of(matmuls)) > 1


@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
def test_a_sum_over_a_batch_may_be_rounded_after_each_matrix(dtype):
    a, b = torch.full((600, 2, 3), 1.01, dtype=dtype), torch.full((600, 3, 2), 0.37, dtype=dtype)
    assert max(scores_of(matmuls_of(torch.addbmm, a.new_zeros(2, 2), a, b))) <= 1


def test_windows_cover_every_output_of_every_matrix_about_equally():
    matmuls = matmuls_of(torch.bmm, torch.randn(2, 300, 8), torch.randn(2, 8, 520))
    visits = torch.zeros(2, 300, 520)
    for window in windows_of(matmuls, 2 * 10**5, 600):
        (matrix, row, column), (rows, columns) = window.origin, window.result.shape
        visits[matrix, row : row + rows, column : column + columns] += 1
    assert visits.min() > visits.mean() / 5


@pytest.mark.parametrize("macs", [10**6, 10**7, 10**9])
@pytest.mark.parametrize(
    "shape", [(4096, 4096, 64), (4096, 4096, 256), (1, 500_000, 768), (8192, 768, 50_257)], ids=str
)
def test_a_window_costs_about_its_budget_within_a_limit_on_memory(shape, macs):
    m, n, k = shape
    a, b, result = (torch.empty(size, device="meta") for size in ((m, k), (k, n), (m, n)))
    (window,) = windows_of(read(aten.mm.default, result, self=a, mat2=b), macs)
    largest = max(tensor.numel() for tensor in (window.a, window.b, window.result))
    cost = checksum_macs(*window.result.shape, k)
    assert cost <= macs
    assert largest <= MAX_ELEMENTS
    assert cost > 0.8 * macs or largest > 0.9 * MAX_ELEMENTS


def test_experts_are_drawn_in_proportion_to_their_tokens():
    x, weights = torch.randn(64, 16), torch.randn(3, 16, 24)
    ends = torch.tensor([16, 16, 64], dtype=torch.int32)
    matmuls = matmuls_of(torch._grouped_mm, x, weights, ends)
    tokens = Counter(window.shape[1] for window in windows_of(matmuls, count=400))
    assert set(tokens) == {16, 48}
    assert 70 < tokens[16] < 130
    assert_only_an_error_alarms(matmuls, 0.01)


def fp8_operands(m, k, n, device="cpu"):
    return torch.randn(m, k, device=device).to(FP8), torch.randn(n, k, device=device).to(FP8).T


def scales(*shape, device="cpu"):
    return torch.rand(shape, device=device).add(0.5)


@for_each_device
@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("per_row", [False, True])
def test_a_scaled_matmul_is_checked_with_its_scales(per_row, is_fast, device):
    if per_row and device == "cpu" and torch.__version__ < "2.13":
        pytest.skip("an older torch may have only one scale for each tensor on the CPU")
    a, b = fp8_operands(96, 128, 112, device)
    shapes = ((96, 1), (1, 112)) if per_row else ((), ())
    scale_a, scale_b = (scales(*shape, device=device) for shape in shapes)
    bias = torch.randn(112, device=device).bfloat16()
    options = {"out_dtype": torch.bfloat16, "use_fast_accum": is_fast}
    matmuls = matmuls_of(torch._scaled_mm, a, b, scale_a, scale_b, bias, **options)
    assert_windows_hold(matmuls, ((a.double() * scale_a) @ (b.double() * scale_b) + bias)[None])
    assert_only_an_error_alarms(matmuls, 0.7 if device == "cpu" else 30)


@pytest.mark.parametrize("is_fast", [False, True])
def test_a_gpus_fp8_bound_holds_where_a_tensor_core_drops_every_small_product(is_fast):
    """Beside a product of 2**16, a tensor core keeps nothing of one below 8."""
    k, one = 4096, torch.ones((), device="meta")
    a, b = (side.to("meta") for side in fp8_operands(16, k, 16))
    arguments = {"self": a, "mat2": b, "scale_a": one, "scale_b": one, "use_fast_accum": is_fast}
    (matmul,) = read(aten._scaled_mm.default, torch.empty(16, 16, device="meta"), **arguments)
    rounding, lost = matmul_rounding(matmul.out), 7.5 * ((k if is_fast else 128) - 1)
    assert lost <= (k * rounding.per_step + rounding.once) * (2**16 + lost) < 4 * lost


def by_blocks(values, block_scales, rows, k):
    """Multiply (rows, k) values by the scales of their blocks, which have these sizes."""
    return values.double() * torch.kron(block_scales.double(), values.new_ones(rows, k).double())


def fp32_block_scales(count, rows, interface, is_b):
    """Give scales for `count` rows of 640 values, and the tensor that torch takes for them."""
    values = scales(count // rows, 5)
    if rows == 1:
        stored = values.T.contiguous().T
        return values, stored.T if is_b and interface == 1 else stored
    stored = functional.pad(values, (0, 3))
    return values, stored.T if is_b or interface == 2 else stored


@pytest.mark.parametrize("interface", [1, 2])
@pytest.mark.parametrize("block_rows", [(1, 128), (128, 1), (1, 1)], ids=str)
def test_scales_for_blocks_of_128_are_read_in_both_interfaces(block_rows, interface):
    a, b = fp8_operands(256, 640, 384)
    values_a, scale_a = fp32_block_scales(256, block_rows[0], interface, is_b=False)
    values_b, scale_b = fp32_block_scales(384, block_rows[1], interface, is_b=True)
    right = by_blocks(a, values_a, block_rows[0], 128)
    right = right @ by_blocks(b.T, values_b, block_rows[1], 128).T
    operation = aten._scaled_mm.default if interface == 1 else aten._scaled_mm_v2.default
    if interface == 2:
        scale_a, scale_b = [scale_a], [scale_b]
    matmuls = read(operation, right.float(), self=a, mat2=b, scale_a=scale_a, scale_b=scale_b)
    assert_windows_hold(matmuls, right[None])
    assert max(scores_of(matmuls, 10**6, 3)) <= 1


def mxfp8_operands(device="cpu"):
    """Give A, B, their scales as cuBLAS stores them, and their product."""
    operands, stored, decoded = fp8_operands(208, 192, 320, device), [], []
    for values in (operands[0], operands[1].T):
        powers = 2.0 ** torch.randint(-3, 3, (len(values), 6))
        tiled = torch.ones(-(-len(values) // 128) * 2 * 512)
        row, block = torch.meshgrid(torch.arange(len(values)), torch.arange(6), indexing="ij")
        tile = row // 128 * 2 + block // 4
        tiled[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = powers
        stored.append(tiled.to(device, torch.float8_e8m0fnu))
        decoded.append(by_blocks(values.cpu(), powers, 1, 32).to(device))
    return *operands, *stored, decoded[0] @ decoded[1].T


def test_mxfp8_scales_are_read_only_if_their_layout_is_known():
    a, b, scale_a, scale_b, right = mxfp8_operands()
    arguments = {"self": a, "mat2": b, "scale_a": [scale_a], "scale_b": [scale_b]}
    tiled, plain = (
        read(aten._scaled_mm_v2.default, right.float(), **arguments, swizzle_a=how, swizzle_b=how)
        for how in ([functional.SwizzleType.SWIZZLE_32_4_4.value], [])
    )
    assert_windows_hold(tiled, right[None], count=20)
    with pytest.raises(UnreachableError, match="scales for blocks"):
        windows_of(plain)


@pytest.mark.cuda
def test_a_gpus_mxfp8_matmul_passes():
    if torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("needs a GPU with MXFP8")
    *operands, right = mxfp8_operands("cuda")
    matmuls = matmuls_of(torch._scaled_mm, *operands, out_dtype=torch.bfloat16)
    assert_windows_hold(matmuls, right[None])
    assert max(scores_of(matmuls)) <= 1


@pytest.mark.parametrize("cut", ["rows", "columns", "inner", None])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_each_group_of_a_scaled_grouped_matmul_has_its_own_scales(cut, device):
    pairs = [fp8_operands(32, 32, 32, device) for _ in range(3)]
    scale_a, scale_b = scales(3, 32, device=device), scales(3, 32, device=device)
    a, b = torch.stack([a for a, _ in pairs]), torch.stack([b.T for _, b in pairs]).mT
    right = ((a.double() * scale_a[:, :, None]) @ (b.double() * scale_b[:, None])).bfloat16()
    if cut == "rows":
        a, scale_a, right = a.flatten(0, 1), scale_a.flatten(), right.flatten(0, 1)
    elif cut == "columns":
        b, scale_b, right = b.mT.flatten(0, 1).T, scale_b.flatten(), torch.hstack(list(right))
    elif cut == "inner":
        a, b = torch.hstack(list(a)), torch.hstack(list(b.mT)).T
        scale_a, scale_b = scale_a.flatten(), scale_b.flatten()
    ends = cut and torch.tensor([32, 64, 96], dtype=torch.int32, device=device)
    if device == "cuda":
        if torch.cuda.get_device_capability()[0] != 9:
            pytest.skip("needs a Hopper GPU")
        arguments = a, b, scale_a, scale_b, ends
        matmuls = matmuls_of(torch._scaled_grouped_mm, *arguments, out_dtype=torch.bfloat16)
    else:
        arguments = {"self": a, "mat2": b, "scale_a": scale_a, "scale_b": scale_b, "offs": ends}
        matmuls = read(aten._scaled_grouped_mm.default, right, **arguments)
    assert max(scores_of(matmuls, count=12)) <= 1
    assert_only_an_error_alarms(matmuls, 0.7 if device == "cpu" else 30)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_an_int8_weight_is_decoded_only_within_the_window(dtype):
    x, weight = torch.randn(3, 256).to(dtype), torch.randint(-127, 128, (480, 256)).to(torch.int8)
    row_scales = (scales(480) / 100).to(dtype)
    matmuls = matmuls_of(torch._weight_int8pack_mm, x, weight, row_scales)
    assert_windows_hold(matmuls, (x.double() @ weight.double().T * row_scales)[None])
    assert_only_an_error_alarms(matmuls, 0.05 if dtype == torch.float32 else 8)
    with pytest.raises(AttributeError):
        object.__getattribute__(matmuls[0].b, "stored")


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_an_int4_weight_is_decoded_wherever_the_window_lies(dtype):
    x, levels = torch.randn(2, 64).to(dtype), torch.randint(16, (208, 64), dtype=torch.int32)
    scales_and_zeros = torch.randint(1, 9, (2, 208, 2)).div(8).to(dtype)
    packed = aten._convert_weight_to_int4pack_for_cpu(levels, 1)
    matmuls = matmuls_of(aten._weight_int4pack_mm_for_cpu, x, packed, 32, scales_and_zeros)
    scale, zero = scales_and_zeros.double().repeat_interleave(32, 0).unbind(-1)
    assert_windows_hold(matmuls, (x.double() @ ((levels.T - 8) * scale + zero))[None], count=30)
    assert_only_an_error_alarms(matmuls, 0.05 if dtype == torch.float32 else 8)


def test_what_cannot_be_checked_is_declined_with_its_reason():
    a, b, one = *fp8_operands(16, 16, 16), torch.ones(())
    with pytest.raises(UnreachableError, match="float8_e4m3fn, which is too coarse"):
        windows_of(matmuls_of(torch._scaled_mm, a, b, one, one, out_dtype=FP8))
    with pytest.raises(UnreachableError, match="fused with other work"):
        windows_of(matmuls_of(torch._addmm_activation, torch.ones(16), a.float(), b.float()))
    long = torch.empty(MAX_ELEMENTS + 1, device="meta")
    with pytest.raises(UnreachableError, match="sums more than 8,388,608 products"):
        windows_of(read(aten.dot.default, one.to("meta"), self=long, tensor=long))
