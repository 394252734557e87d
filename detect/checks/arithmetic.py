"""Three checks on a device's matmuls. Each gives a score, and rounding alone keeps it under 1."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stuckat.detect.checks.tolerance import excess, norms, rounding_of

_GROUP = 32  # columns in a checksum; its tolerance grows with them
_WINDOW = 256  # rows, and columns, that have checksums
_BLOCK = 128  # rows, and columns, that are computed again
_VECTORS, _LENGTH, _SIDE = 256, 32, 16  # of a probe
_ZEROS = 0.03


class Product(NamedTuple):
    """`result` claims to be `a @ b + bias`."""

    a: Tensor  # (m, k)
    b: Tensor  # (k, n)
    bias: Tensor | None  # broadcasts to (m, n)
    result: Tensor
    of_fp8: bool = False  # `a` and `b` were FP8, and are given here with their scales applied


def _grouped(matrix: Tensor) -> Tensor:
    """Sum each `_GROUP` columns, and those that are left over."""
    whole = matrix.shape[-1] // _GROUP * _GROUP
    sums = torch.unflatten(matrix[..., :whole], -1, (whole // _GROUP, _GROUP)).sum(-1)
    if whole == matrix.shape[-1]:
        return sums
    return torch.cat([sums, matrix[..., whole:].sum(-1, keepdim=True)], -1)


def _window(product: Product, generator: torch.Generator) -> Product:
    """Cut a random part out of a large product, so that a check's cost has a bound."""
    a, b, bias, result, of_fp8 = product
    picks = torch.randint(2**62, (2,), generator=generator, device="cpu").tolist()
    firsts = (
        pick % -(-size // _WINDOW) * _WINDOW for pick, size in zip(picks, result.shape, strict=True)
    )
    rows, columns = (slice(first, first + _WINDOW) for first in firsts)
    if bias is not None:
        bias = bias.expand(result.shape)[rows, columns]
        bias = bias if bias.stride(0) else bias[0]
    return Product(a[rows], b[:, columns], bias, result[rows, columns], of_fp8)


def checksum(product: Product, generator: torch.Generator) -> Tensor:
    """Compare the sums of the result's columns with `a` times the sums of `b`'s."""
    product = _window(product, generator)
    rounding = rounding_of(product.result.dtype, product.result.device, of_fp8=product.of_fp8)
    own = rounding_of(rounding.wide, product.result.device)
    a, b, result = (each.to(rounding.wide) for each in (product.a, product.b, product.result))
    length, rows, columns = a.shape[1] + 1, norms(a, 1)[:, None], norms(b, 0)
    error, size = _grouped(result) - a @ _grouped(b), rows * _grouped(columns)
    largest, magnitudes = rows * columns.max(), _grouped(result.abs())
    if product.bias is not None:
        bias = product.bias.to(rounding.wide)
        error, biases = error - _grouped(bias), _grouped(bias.abs())
        # Some kernels round the product before they add the bias.
        size, largest, magnitudes = size + biases, largest + bias.abs().max(), magnitudes + biases
    relative = length * rounding.step + rounding.once + (length + 2 * _GROUP) * own.step + own.once
    tolerance = relative * size + rounding.result * magnitudes
    tolerance += 2 * _GROUP * (length + 1) * rounding.floor
    return excess(error, tolerance, ~(largest < min(rounding.largest, own.largest / _GROUP)))


def recompute(product: Product, generator: torch.Generator) -> Tensor:
    """Compute a block again, its rows and columns drawn in a random order, so that nearly every
    output falls to another unit."""
    a, b, bias, result, of_fp8 = product
    rounding = rounding_of(result.dtype, result.device, of_fp8=of_fp8)
    rows, columns = (
        torch.randperm(count, generator=generator, device="cpu")[:_BLOCK].to(result.device)
        for count in result.shape
    )
    a, b = a.index_select(0, rows), b.mT.index_select(0, columns).mT
    again, first = (a @ b).to(rounding.wide), result[rows[:, None], columns].to(rounding.wide)
    size = norms(a.to(rounding.wide), 1)[:, None] * norms(b.to(rounding.wide), 0)
    magnitudes = first.abs() + 2 * again.abs()
    if bias is not None:
        added = bias.expand(result.shape)[rows[:, None], columns].to(rounding.wide)
        again, size = again + added, size + added.abs()
    length = a.shape[1] + 2
    tolerance = 2 * (length * rounding.step + rounding.once) * size + rounding.result * magnitudes
    return excess(
        first - again, tolerance + 2 * length * rounding.floor, ~(size < rounding.largest)
    )


def probe(dtype: torch.dtype, device: torch.device, generator: torch.Generator) -> Tensor:
    """Have each position of a tile compute the same fresh dot products, whose results we know.

    Their operands have the scales of weights, activations and gradients, and fit BF16.
    """
    rounding = rounding_of(dtype, device)
    draw: dict[str, Any] = {"generator": generator, "device": "cpu", "dtype": torch.float32}
    least = -10 if dtype == torch.float16 else -20
    scales = torch.exp2(least + (3 - least) * torch.rand(2, _VECTORS, 1, **draw))
    values = torch.randn(2, _VECTORS, _LENGTH, **draw)
    values = (values * (values.abs() > _ZEROS) * scales).bfloat16().to(dtype)
    terms = values[0].double() * values[1].double()
    right = terms.sum(1)
    tolerance = ((_LENGTH + 1) * rounding.step + rounding.once) * terms.abs().sum(1)
    tolerance += rounding.result * right.abs() + (_LENGTH + 1) * rounding.floor
    a, b = values.to(device)
    rows, columns = (each[:, None].expand(-1, _SIDE, -1).contiguous() for each in (a, b))
    outputs = torch.bmm(rows, columns.mT).flatten(1).to(rounding.wide)
    extremes = torch.stack([outputs.amin(1), outputs.amax(1)]).cpu().double()
    return excess(extremes - right, tolerance, torch.tensor(False, device="cpu"))


OF_PRODUCTS = {"checksum": checksum, "recompute": recompute}
