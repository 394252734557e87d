"""A healthy matmul for simulated chips, which gives the same results on every host.

A simulated chip injects a fault in exact mode, which sends a matmul's operands through the faulty
gates. That mode starts from torch's own result. It keeps that result wherever the fault changes
nothing, and if the unit's accumulator is narrower than FP32, it adds the fault's error to that
result.

But torch's kernels differ between CPUs. They sum in different orders, and AVX-512's BF16 dot
product flushes subnormals to zero. The operands that screening uses are sensitive to both, so
`stuckat screen --fault` replaces torch's result with this one.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor, nn

from stuckat.core.dtypes import DTYPES, FORMAT_OF, INT_DTYPE_OF_SIZE
from stuckat.core.formats import FORMATS
from stuckat.detect.screening.vectors import Arithmetic, Indices, Patterns, Vectors
from stuckat.intercept.attachment import attach
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul


def distinct_rows(matrix: Tensor) -> tuple[Patterns, Indices]:
    """Return the bit patterns of a matrix's distinct rows, and each row's index among them."""
    size = matrix.dtype.itemsize
    bits = matrix.view(INT_DTYPE_OF_SIZE[size]).cpu().contiguous().numpy().view(f"u{size}")
    # Viewing each row as one opaque value is far faster than `np.unique` with `axis=0`.
    whole_rows = bits.view(f"V{bits[0].nbytes}")[:, 0]
    _, firsts, indices = np.unique(whole_rows, return_index=True, return_inverse=True)
    return bits[firsts].astype(np.uint32), indices


def _product_in_order(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`, summed from first to last in FP32.

    A screening matmul repeats a few rows and columns, so only the distinct pairs are computed.
    """
    arithmetic = Arithmetic(FORMATS[FORMAT_OF[a.dtype]], FORMATS["fp32"], products=1)
    (rows, row_of), (columns, column_of) = distinct_rows(a), distinct_rows(b.T)
    pairs = Vectors.independent(rows.repeat(len(columns), axis=0), np.tile(columns, (len(rows), 1)))
    sums = torch.from_numpy(arithmetic.in_order(pairs).reshape(len(rows), len(columns)))
    sums = sums.to(DTYPES[arithmetic.result.name]).to(a.device)
    return sums[:, torch.from_numpy(column_of)][torch.from_numpy(row_of)]


class _ReferenceKernel(Handler):
    """Listens to a module's matmuls, and overwrites each result with `_product_in_order`."""

    stage, reads_matmuls = HandlerOrder.COMPUTE, True

    def wants(self, module: nn.Module | None) -> bool:
        return module is not None

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        if label.module is None:
            return
        for matmul in matmuls:
            matmul.out.tensor.copy_(_product_in_order(matmul.a.source, matmul.b.source))


def reference_kernel(matmul: nn.Module) -> AbstractContextManager[object]:
    """Return a context in which a module's matmuls are summed in order, and only then corrupted.

    Args:
        matmul: Screening's `Matmul` module. Its products have no bias, and their scales are 1.
    """
    return attach(matmul, _ReferenceKernel())
