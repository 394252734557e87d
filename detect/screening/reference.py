"""The healthy matmul of a simulated chip, which gives the same results on every host.

Exact mode keeps torch's result wherever a fault changes nothing, and adds a narrow accumulator's
error to it. Torch's kernels differ between CPUs: they sum in different orders, and the BF16 dot
product of AVX-512 flushes subnormals to zero. Screening vectors are sensitive to both.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from stuckat.core.dtypes import DTYPES, FORMAT_OF, INTEGERS
from stuckat.core.formats import FORMATS
from stuckat.detect.screening.vectors import Arithmetic, Indices, Patterns, Vectors
from stuckat.intercept.attachment import attach
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul


def _distinct_rows(matrix: Tensor) -> tuple[Patterns, Indices]:
    """Give the bit patterns of the distinct rows, and each row's index among them."""
    size = matrix.dtype.itemsize
    bits = matrix.view(INTEGERS[size]).cpu().contiguous().numpy().view(f"u{size}")
    whole_rows = bits.view(f"V{bits[0].nbytes}")[:, 0]  # far faster to sort than with `axis=0`
    _, firsts, indices = np.unique(whole_rows, return_index=True, return_inverse=True)
    return bits[firsts].astype(np.uint32), indices


def _product_in_order(a: Tensor, b: Tensor) -> Tensor:
    arithmetic = Arithmetic(FORMATS[FORMAT_OF[a.dtype]], FORMATS["fp32"], products=1)
    (rows, row_of), (columns, column_of) = _distinct_rows(a), _distinct_rows(b.T)
    pairs = Vectors.alone(rows.repeat(len(columns), axis=0), np.tile(columns, (len(rows), 1)))
    sums = torch.from_numpy(arithmetic.in_order(pairs).reshape(len(rows), len(columns)))
    sums = sums.to(DTYPES[arithmetic.result.name]).to(a.device)
    return sums[:, torch.from_numpy(column_of)][torch.from_numpy(row_of)]


class _ReferenceKernel(Handler):
    stage, reads_matmuls = Stage.COMPUTE, True

    def wants(self, module: nn.Module | None) -> bool:
        return module is not None

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        for matmul in matmuls if label.module is not None else ():
            matmul.out.tensor.copy_(_product_in_order(matmul.a.source, matmul.b.source))


def reference_kernel(matmul: nn.Module) -> AbstractContextManager[object]:
    """Within the block, compute as `Arithmetic.in_order` does, before any fault acts.

    Args:
        matmul: Screening's `Matmul` module, whose products have no bias and scales of one.
    """
    return attach(matmul, _ReferenceKernel())
