"""The checks on a convolution's three matmuls, against the same convolution in FP64."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from check_rigs import Captured, for_each_device, scores_of, windows_of
from stuckat.detect.checks import convolutions
from stuckat.intercept.matmuls import Convolution, UnreachableError

TYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def run(x, kernel, bias=None, gradient=torch.randn_like, *, transposed=False, **options):
    """Run a convolution in both directions, and give the matmuls of its three results."""
    name = f"conv{'_transpose' if transposed else ''}{x.dim() - 2}d"
    operands = x.detach().requires_grad_(), kernel.detach().requires_grad_()
    with Captured() as captured:
        y = getattr(functional, name)(*operands, bias, **options)
        torch.autograd.grad(y, operands, gradient(y))
    assert len(captured.matmuls) == 3
    return captured.matmuls


@st.composite
def convolution_cases(draw):
    """Draw an input, a kernel, a bias or None, and the options of `run`, all in FP64."""
    axes, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 3]))
    inputs, outputs = (draw(st.sampled_from([1, 2, 12])) for _ in range(2))
    taps, stride, padding, dilation, extra = (
        draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes))
        for low, high in ((1, 3), (1, 3), (0, 2), (1, 2), (4, [60, 16, 5][axes - 1]))
    )
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    channels = groups * outputs, inputs
    if draw(st.booleans()):
        options |= {"transposed": True, "output_padding": [step - 1 for step in stride]}
        channels = groups * inputs, outputs
    torch.manual_seed(draw(st.integers(0, 99)))
    sizes = [1 + more for more in extra]
    x = torch.randn(draw(st.sampled_from([1, 2, 17 if axes < 3 else 3])), groups * inputs, *sizes)
    if axes == 2 and draw(st.booleans()):
        x = x.contiguous(memory_format=torch.channels_last)
    bias = torch.randn(groups * outputs).double() if draw(st.booleans()) else None
    return x.double(), torch.randn(*channels, *taps).double(), bias, options


@settings(max_examples=60)
@given(convolution_cases())
def test_a_windows_operands_give_its_part_of_the_result(case):
    *operands, options = case
    for matmuls in run(*operands, **options):
        for window in windows_of(matmuls, 1, 3):
            bias = 0 if window.bias is None else window.bias
            assert_close(window.a @ window.b + bias, window.result)


@for_each_device
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@given(
    case=convolution_cases(),
    values=st.sampled_from(["normal", "positive", "heavy tails", "one NaN", "one Inf"]),
    uses_library=st.booleans(),
)
def test_a_healthy_convolution_passes(device, dtype, case, values, uses_library):
    """Without oneDNN, a CPU uses NNPACK's Winograd and FFT kernels, or sums in 16 bits."""

    def shaped(tensor):
        if values == "positive":
            return tensor.abs() + 1
        tensor = tensor.relu() * (2 * tensor).exp() if values == "heavy tails" else tensor.clone()
        if values.startswith("one") and tensor.dim() > 1 and tensor is not case[1]:
            tensor[(-1,) * tensor.dim()] = torch.nan if values == "one NaN" else torch.inf
        return tensor

    x, kernel, bias, options = case
    kernel = kernel if values.startswith("one") else shaped(kernel)
    operands = [t if t is None else t.to(device, dtype) for t in (shaped(x), kernel, bias)]
    backend = torch.backends.cudnn if device == "cuda" else torch.backends.mkldnn
    backend.enabled = uses_library
    try:
        for matmuls in run(*operands, lambda y: shaped(torch.randn_like(y)), **options):
            assert max(scores_of(matmuls, 10**6, 2)) <= 1
    except UnreachableError:
        if device == "cpu":  # A GPU's convolution is declined if its rounding has no bound.
            raise
    finally:
        backend.enabled = True


@pytest.mark.parametrize("taps", [3, 5, 11])
@pytest.mark.parametrize("outlier", [1e6, torch.inf])
def test_a_fast_algorithm_passes_with_a_zero_patch_beside_a_large_value(taps, outlier, monkeypatch):
    if not torch.backends.nnpack.is_available():
        pytest.skip("needs NNPACK")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    x = torch.zeros(16, 2, 24, 24)
    x[:, 0, 3, 3] = outlier
    matmuls = run(x, torch.randn(4, 2, taps, taps))[0]
    assert max(scores_of(matmuls)) <= 1
    # The bound of a plain dot product would have raised a false alarm.
    monkeypatch.setattr(convolutions, "_gain", lambda *_: None)
    assert scores_of(matmuls)[0] > 1


@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
def test_partial_sums_in_16_bits_pass(dtype, monkeypatch):
    """Equal terms make a 16-bit sum lose the same part of each, in one direction."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    x, kernel = torch.full((600, 1, 24), 1.01, dtype=dtype), torch.full((1, 1, 13), 1.1)
    for matmuls in run(x, kernel.to(dtype), gradient=lambda y: torch.full_like(y, 0.37)):
        assert max(scores_of(matmuls, 10**6)) <= 1


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "errors"),
    [
        (torch.float32, (0.02, 0.02, 0.2)),
        (torch.float16, (2.5, 2.5, 2.5)),
        (torch.bfloat16, (20, 20, 20)),
    ],
    ids=str,
)
def test_one_wrong_output_is_found_in_each_pass(dtype, errors, transposed):
    """The errors are multiples of the result's RMS."""
    if dtype == torch.float32 and convolutions._gain(GEOMETRY, torch.empty(0)):
        pytest.skip("this CPU may use Winograd's algorithm")
    x, kernel, bias = (torch.randn(s).to(dtype) for s in ((2, 16, 8, 8), (16, 16, 3, 3), (16,)))
    passes = run(x, kernel, bias, padding=1, transposed=transposed)
    for matmuls, error in zip(passes, errors, strict=True):
        result = matmuls[0].out.tensor.detach()
        result[1, 5, 2, 2] += error * result.float().square().mean().sqrt()
        assert min(scores_of(matmuls)) > 1


GEOMETRY = Convolution(torch.empty(1, 1, 3, 3), [1], [0], [1], False, [0], 1)


def test_the_tolerance_follows_the_convolutions_own_precision_setting(monkeypatch):
    x, kernel = torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3)
    matmuls = run(x, kernel)[0]
    narrow = functional.conv2d(x.bfloat16().float(), kernel.bfloat16().float())
    matmuls[0].out.tensor.detach().copy_(narrow)
    if not convolutions._gain(GEOMETRY, x):
        assert min(scores_of(matmuls)) > 1
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        assert max(scores_of(matmuls)) <= 1
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"
    monkeypatch.setenv("DNNL_DEFAULT_FPMATH_MODE", "BF16")
    assert max(scores_of(matmuls)) <= 1


@pytest.mark.skipif(torch.version.hip is not None, reason="describes cuDNN")
@pytest.mark.parametrize(("taps", "dtype"), [(5, torch.float32), (3, torch.float16)])
def test_a_gpus_convolution_is_declined_if_no_bound_is_known(taps, dtype):
    result = SimpleNamespace(device=torch.device("cuda"), is_cuda=True, dtype=dtype)
    plain, strided = (
        Convolution(torch.empty(1, 1, taps, taps), [stride], [0], [1], False, [0], 1)
        for stride in (1, 2)
    )
    assert convolutions._gain(strided, result) == 0
    with pytest.raises(UnreachableError, match="Winograd"):
        convolutions._gain(plain, result)
