"""The size of a matmul's healthy result, against which an event's severity is measured."""

import math

import torch
from torch import Tensor

from stuckat.injector.rounding import Rms, finite_rms, norm_of, widened
from stuckat.intercept.matmuls import Matmul


def _norm_of_product(a: Tensor, b: Tensor) -> Tensor:
    """Return the Frobenius norm of `a @ b.mT`, in time that is linear in the numbers of rows.

    The sum of the squares of A Bᵀ equals the sum of the element-wise product of AᵀA and BᵀB.
    """
    return (torch.bmm(a.mT, a) * torch.bmm(b.mT, b)).sum().sqrt()


def healthy_norm(matmul: Matmul) -> Tensor:
    """Return the Euclidean norm of a matmul's result, on its device, before it is corrupted."""
    if not matmul.out.has_gaps:
        return norm_of(matmul.out.tensor)
    dtype = matmul.out.tensor.dtype
    return _norm_of_product(matmul.a.view.to(dtype), matmul.b.view.to(dtype))


def healthy_rms(matmul: Matmul, norm: Tensor | None = None) -> Rms:
    """Return the RMS of the finite elements of a matmul's result, before it is corrupted.

    Args:
        matmul: The matmul.
        norm: Its `healthy_norm`, if that is known.
    """
    if not matmul.out.has_gaps:
        return finite_rms(matmul.out.tensor, norm)
    size, count = float(healthy_norm(matmul) if norm is None else norm), matmul.out.tensor.numel()
    if 2.0**-40 < size < math.inf:
        return Rms(size / math.sqrt(count), count)
    # The squares have left FP32's range, or some rows are not finite. Such rows are left out.
    a, b = widened(matmul.a.view), widened(matmul.b.view)
    a_finite, b_finite = (rows.isfinite().all(-1, keepdim=True) for rows in (a, b))
    count = int((a_finite.sum(1) * b_finite.sum(1)).sum())
    size = float(_norm_of_product(a.where(a_finite, 0), b.where(b_finite, 0)))
    return Rms(size / math.sqrt(count) if size > 0 else 0.0, count)
