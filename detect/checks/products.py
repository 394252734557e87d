"""Cut a window out of one of the model's matmuls, so that checking it has a known cost.

A window is a rectangle of one matrix of the result, with the rows of A and the columns of B that
give it. `arithmetic.py` checks it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stuckat.detect.checks.tolerance import Rounding, rounding_of
from stuckat.intercept.matmuls import Matmul, UnreachableError

CHECKSUM_COLUMNS = 32  # One checksum adds up this many columns. More would need a wider tolerance.
CHECKED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Product(NamedTuple):
    """A window of a matmul, in which `result` should equal `a @ b + bias`.

    Attributes:
        a: The left operand, of shape (rows, k).
        b: The right operand, of shape (k, columns).
        bias: Anything that broadcasts to (rows, columns), or None.
        result: What the device computed, of shape (rows, columns).
        rounding: The bound on its rounding, under torch's settings at the time when it ran.
        shape: The (batch, m, n) of the whole matmul.
        origin: The window's matrix, first row and first column within the whole matmul.
        slack: A further error that each output may have, which broadcasts to (rows, columns), or
            None. Fast algorithms for convolutions need it, since they mix neighbouring outputs.
    """

    a: Tensor
    b: Tensor
    bias: Tensor | None
    result: Tensor
    rounding: Rounding
    shape: tuple[int, int, int]
    origin: tuple[int, int, int] = (0, 0, 0)
    slack: Tensor | None = None


class Outcome(NamedTuple):
    """What a check returns.

    Attributes:
        score: The largest error divided by its tolerance, so above 1 is an alarm. This scalar is
            left on its device, so that the model need not wait for it.
        computed: All that the device computed and the score depends on. That is the model's window
            and then the check's own matmuls, since either may be the wrong one. The tensors may be
            views of the model's, which change when it runs on.
    """

    score: Tensor
    computed: Sequence[Product]


def random_window(matmuls: Sequence[Matmul], generator: torch.Generator, macs: int) -> Product:
    """Cut a random window whose checksum costs about `macs` out of one operation's matmuls."""
    matmul = max(matmuls, key=lambda matmul: matmul.macs)
    a, b, out = matmul.a, matmul.b, matmul.out
    batch, m, n, k = matmul.shape
    is_plain = a.view.dim() == b.view.dim() == 3 and out.tensor.dim() in (2, 3) and not out.folded
    if not is_plain or out.why_no_formula or (out.alpha, out.beta) != (1, 1):
        raise UnreachableError("it is not a plain matmul")
    if out.tensor.dtype not in CHECKED_DTYPES or out.tensor.shape[-2:] != (m, n):
        raise UnreachableError("it is not a plain matmul")
    side = max(CHECKSUM_COLUMNS, math.isqrt(macs // (4 + k // 20)))
    picks = torch.randint(2**62, (3,), generator=generator, device="cpu").tolist()
    matrix = picks[0] % batch
    row, column = (
        pick % math.ceil(size / side) * side for pick, size in zip(picks[1:], (m, n), strict=True)
    )
    window = matrix, slice(row, row + side), slice(column, column + side)
    rows, columns = a.view[window[:2]], b.view[window[::2]].T
    if out.scales:
        rows = rows.float() * out.scales[0].expand(m, 1)[window[1]]
        columns = columns.float() * out.scales[1].expand(1, n)[:, window[2]]
    result = out.tensor.expand(batch, m, n)[window]
    bias = None if out.bias is None else out.bias.expand(batch, m, n)[window]
    rounding = rounding_of(result.dtype, result.device, from_fp8=bool(out.scales))
    return Product(rows, columns, bias, result, rounding, (batch, m, n), (matrix, row, column))
