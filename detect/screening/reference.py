"""The healthy matmul of a simulated chip, which gives the same results on every host.

Exact mode keeps torch's result wherever a fault changes nothing, and adds a narrow accumulator's
error to it. Torch's kernels differ between CPUs: they sum in different orders, and the BF16 dot
product of AVX-512 flushes subnormals to zero. Screening vectors are sensitive to both.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stuckat.core.dtypes import DTYPES, FORMAT_OF, INTEGERS
from stuckat.core.formats import FORMATS
from stuckat.detect.screening.vectors import Arithmetic, Indices, Patterns, Vectors


def _distinct_rows(matrix: Tensor) -> tuple[Patterns, Indices]:
    """Give the bit patterns of the distinct rows, and each row's index among them."""
    size = matrix.dtype.itemsize
    bits = matrix.view(INTEGERS[size]).cpu().contiguous().numpy().view(f"u{size}")
    whole_rows = bits.view(f"V{bits[0].nbytes}")[:, 0]  # far faster to sort than with `axis=0`
    _, firsts, indices = np.unique(whole_rows, return_index=True, return_inverse=True)
    return bits[firsts].astype(np.uint32), indices


def reference_kernel(
    operation: Any, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any]
) -> Tensor:
    """Compute a call of `Matmul` as `Arithmetic.in_order` does, in place of torch's kernel.

    Give it to the injector's `tapped` before entering `inject`, so that the fault acts on its
    results. It replaces every matmul within that block, so run only screening there.

    Args:
        operation: `mm`, or `_scaled_mm` with scales of one and a BF16 result.
        args: The operation's arguments, which start with A and B.
        kwargs: Not used.
        run: Torch's kernel, which is not called.
    """
    assert operation in (torch.ops.aten.mm.default, torch.ops.aten._scaled_mm.default), operation
    a, b = args[:2]
    arithmetic = Arithmetic(FORMATS[FORMAT_OF[a.dtype]], FORMATS["fp32"], products=1)
    (rows, row_of), (columns, column_of) = _distinct_rows(a), _distinct_rows(b.T)
    pairs = Vectors.alone(rows.repeat(len(columns), axis=0), np.tile(columns, (len(rows), 1)))
    sums = torch.from_numpy(arithmetic.in_order(pairs).reshape(len(rows), len(columns)))
    sums = sums.to(DTYPES[arithmetic.result.name]).to(a.device)
    return sums[:, torch.from_numpy(column_of)][torch.from_numpy(row_of)]
