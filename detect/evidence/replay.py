"""Run a recorded matmul again on a device of this machine, and judge that device too.

A device that was wrong where another is right points at its hardware. If two devices make the same
errors, the software that they share is the likelier cause.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stuckat.core.dtypes import DTYPES, FORMAT_OF
from stuckat.core.errors import OptionError
from stuckat.detect.checks.products import Product
from stuckat.detect.checks.tolerance import FP8_SUM_ERROR, Rounding, rounding_of
from stuckat.detect.evidence.judging import Judgement, Window, expected_at, judged
from stuckat.detect.evidence.operands import FP8_FORMATS, fp8_scales
from stuckat.detect.screening.device import why_unsupported
from stuckat.intercept.torch_internals import scaled_mm

# The results of a replay, from the least telling to the most.
SKIPPED, RIGHT, OTHER_ERRORS, SAME_ERRORS = REPLAY_RESULTS = (
    "skipped",
    "right",
    "other errors",
    "same errors",
)
# A window is replayed at its place in a matmul of the original shape, up to these sizes.
_MAX_WHOLE_MACS, _MAX_WHOLE_VALUES = 1 << 32, 1 << 26
_FP8_MULTIPLE = 16  # CUDA multiplies FP8 matrices only if their sizes are multiples of this.
_MAX_COMPARED_TERMS = 1 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class Replay:
    """What a device did with one window.

    Attributes:
        result: One of `REPLAY_RESULTS`.
        wrong_outputs: How many outputs it got wrong.
        note: Why it was skipped, if it was.
    """

    result: str
    wrong_outputs: int = 0
    note: str = ""


class Kernel(nn.Module):
    """Matmuls as a module, so that `stuckat.inject` can run them on a simulated chip."""

    def forward(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        """Return `a @ b + bias` for a batch of matrices. FP8 takes one, no bias, and gives FP32."""
        if a.dtype.itemsize == 1:
            one = torch.ones((), device=a.device)
            return scaled_mm(a[0], b[0], one, one, out_dtype=torch.float32)[None]
        if len(a) > 1:
            return torch.bmm(a, b) if bias is None else torch.baddbmm(bias, a, b)
        return (a[0] @ b[0] if bias is None else torch.addmm(bias, a[0], b[0]))[None]


def _as_fp8(rows: Tensor) -> tuple[Tensor, Tensor] | None:
    """Split scaled FP8 rows into their FP8 values and their scales."""
    for fmt in FP8_FORMATS:
        if (scales := fp8_scales(rows, fmt)) is not None:
            return (rows.float() / scales).to(DTYPES[fmt]), scales
    return None


def _in_place(
    window: Product, rows: Tensor, columns: Tensor, kernel: Kernel, device: torch.device
) -> Tensor:
    """Multiply a window's operands among zeros, so that each output keeps its position.

    The device then picks the kernel, and the units, that it would pick for the whole matmul.
    """
    (height, k), width, is_fp8 = rows.shape, len(columns), rows.dtype.itemsize == 1
    (batch, m, n), (matrix, row, column) = window.shape, window.origin
    if is_fp8:
        batch, matrix = 1, 0
    if batch * m * n * k > _MAX_WHOLE_MACS or batch * (m * n + (m + n) * k) > _MAX_WHOLE_VALUES:
        (batch, m, n), (matrix, row, column) = (1, height, width), (0, 0, 0)
    multiple = _FP8_MULTIPLE if is_fp8 else 1
    m, n, length = (math.ceil(size / multiple) * multiple for size in (m, n, k))
    at_rows, at_columns = slice(row, row + height), slice(column, column + width)
    a, b = rows.new_zeros(batch, m, length), columns.new_zeros(batch, n, length)
    a[matrix, at_rows, :k], b[matrix, at_columns, :k] = rows, columns
    bias = None
    if window.bias is not None and not is_fp8:
        if window.bias.shape[:-1] in ((), (1,)):  # A layer's bias has a kernel of its own.
            bias = rows.new_zeros(n, device=device)
            bias[at_columns] = window.bias.flatten()
        else:
            bias = rows.new_zeros(m, n, device=device)
            bias[at_rows, at_columns] = window.bias
    result: Tensor = kernel(a.to(device), b.to(device).mT, bias)
    return result[matrix, at_rows, at_columns].cpu()


def _computed_again(window: Product, kernel: Kernel, device: torch.device) -> Product:
    """Return the window with the device's result, and with a tolerance that fits both devices."""
    dtype, sides = window.result.dtype, (window.a, window.b.T)
    tensors = sides if window.bias is None else (*sides, window.bias)
    is_plain = all(tensor.dtype == dtype for tensor in tensors)
    # A scaled matmul's operands are stored in FP32, and its tolerance allows for scaling them.
    may_be_fp8 = window.a.dtype == torch.float32 and window.rounding.once > 0
    left, right = map(_as_fp8, sides) if may_be_fp8 else (None, None)
    if left and right:
        result = _in_place(window, left[0], right[0], kernel, device) * left[1] * right[1].T
        result = result if window.bias is None else result + window.bias.float()
    else:
        wide = dtype if is_plain else window.rounding.accumulator
        result = _in_place(window, sides[0].to(wide), sides[1].to(wide), kernel, device)
    recorded, here = window.rounding, rounding_of(dtype, device)
    if left and right and device.type == "cuda":
        here = here._replace(once=here.once + FP8_SUM_ERROR)
    looser = Rounding(
        accumulator=recorded.accumulator,
        per_step=max(recorded.per_step, here.per_step),
        once=max(recorded.once, here.once),
        of_result=max(recorded.of_result, here.of_result),
        underflow=max(recorded.underflow, here.underflow),
        overflow_limit=min(recorded.overflow_limit, here.overflow_limit),
    )
    return window._replace(result=result.to(dtype), rounding=looser)


def _repeats_errors(window: Product, wrong: Tensor, again: Product, wrong_again: Tensor) -> bool:
    """Tell whether most of a sample of the recorded errors recur, with about the same values."""
    positions = wrong.nonzero()
    count = min(len(positions), math.ceil(_MAX_COMPARED_TERMS / window.a.shape[1]))
    if not count:
        return False
    rows, columns = positions[torch.arange(count) * len(positions) // count].T
    first, second = (each.result[rows, columns].double() for each in (window, again))
    is_close = (first - second).abs() <= expected_at(again, rows, columns).tolerance
    is_same = is_close | (first == second) | first.isnan() & second.isnan()
    return 2 * int((is_same & wrong_again[rows, columns]).sum()) > count


def replayed(window: Window, recorded: Judgement, kernel: Kernel, device: torch.device) -> Replay:
    """Run a window on a device, and compare its errors with the recorded ones.

    Args:
        window: The window, with the result that was recorded.
        recorded: The judgement of that result.
        kernel: Runs the matmul. It may have a fault injected.
        device: Where to run it.

    Raises:
        OptionError: The device ran out of memory.
        CheckFailedError: The matmul raised an error that does not mean an unsupported format.
    """
    if not isinstance(window, Product):
        return Replay(result=SKIPPED, note="attention is only judged in FP64")
    try:
        again = _computed_again(window, kernel, device)
    except torch.OutOfMemoryError:
        raise OptionError(f"{device} is out of memory; free it, or give --device cpu") from None
    except (RuntimeError, TypeError, ValueError) as error:
        fmt = FORMAT_OF[window.result.dtype]
        return Replay(result=SKIPPED, note=why_unsupported(error, device, fmt))
    wrong = judged(again).wrong
    if not wrong.any():
        return Replay(result=RIGHT)
    is_same = _repeats_errors(window, recorded.wrong, again, wrong)
    return Replay(result=SAME_ERRORS if is_same else OTHER_ERRORS, wrong_outputs=int(wrong.sum()))
