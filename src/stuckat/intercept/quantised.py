"""Reading the values that a quantised operand stands for: FP8 with scales, or a packed weight.

A check needs only a few rows of each operand, so every function here gives a `RowReader`, which
decodes rows on demand. A layout of scales that is not known for certain gives None. A guess would
make healthy hardware look faulty.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stuckat.intercept.matmuls import Layout, Operand, RowReader

_FP32_BLOCK = 128  # An FP32 scale covers 1 x 128 or 128 x 128 values, as in DeepSeek-V3.
_MX_BLOCK = 32  # An E8M0 scale covers 1 x 32 values, as in MXFP8.
_TILE_ROWS, _TILE_SCALES = 128, 4  # cuBLAS stores E8M0 scales in tiles of this size.
_INT4_BLOCK = 64  # INT4 kernels interleave the weights of up to this many outputs.
_IDENTITY_ROWS = 1024  # An identity matrix is made this many rows at a time, to save memory.


def plain_rows(operand: Operand) -> RowReader:
    """Read an operand that is not quantised."""
    return lambda matrix, rows: operand.view[matrix, rows]


def scaled_by_row(operand: Operand, scales: Tensor) -> RowReader:
    """Read an operand that has one scale, or one for each row of each of its matrices."""

    def read(matrix: int, rows: slice) -> Tensor:
        values = operand.view
        factors = scales.reshape(-1).expand(values.shape[:2].numel()).view(*values.shape[:2], 1)
        return values[matrix, rows].float() * factors[matrix, rows]

    return read


def scaled_by_block(operand: Operand, scales: Tensor, *, is_tiled: bool) -> RowReader | None:
    """Read a matrix that has a scale for each block of values along k, if its layout is known.

    Args:
        operand: The matrix.
        scales: Its scales, as they were passed to torch.
        is_tiled: Whether E8M0 scales are in cuBLAS's tiles, which torch calls swizzled.
    """
    if scales.dtype == torch.float8_e8m0fnu and is_tiled:
        block, scales_of = _MX_BLOCK, _tiled_scales(scales, operand.rows, operand.k)
    elif scales.dtype == torch.float32 and scales.dim() == 2:
        block, scales_of = _FP32_BLOCK, _fp32_scales(scales, operand.rows, operand.k)
    else:
        return None
    if scales_of is None:
        return None

    def read(matrix: int, rows: slice) -> Tensor:
        factors = scales_of(rows).repeat_interleave(block, 1)[:, : operand.k]
        return operand.view[matrix, rows].float() * factors

    return read


def _blocks(count: int, size: int) -> int:
    return -(-count // size)


def _tiled_scales(scales: Tensor, rows: int, k: int) -> Callable[[slice], Tensor] | None:
    """Give a function from some rows to their scales, which are stored in tiles of 128 x 4."""
    down, across = _blocks(rows, _TILE_ROWS), _blocks(k, _MX_BLOCK * _TILE_SCALES)
    if scales.numel() != down * across * _TILE_ROWS * _TILE_SCALES or not scales.is_contiguous():
        return None

    def scales_of(span: slice) -> Tensor:
        first, offset = divmod(span.start, _TILE_ROWS)
        # A tile's axes are the row modulo 32, the row divided by 32, and the scale along k.
        tiles = scales.view(down, across, 32, -1, _TILE_SCALES)
        tiles = tiles[first : _blocks(span.stop, _TILE_ROWS)].float()
        by_row = tiles.permute(0, 3, 2, 1, 4).reshape(-1, across * _TILE_SCALES)
        return by_row[offset : offset + span.stop - span.start]

    return scales_of


def _fp32_scales(scales: Tensor, rows: int, k: int) -> Callable[[slice], Tensor] | None:
    """Give a function from some rows to their scales, for blocks of 1 x 128 or 128 x 128.

    Torch's two interfaces take these scales transposed to each other, but the kernel reads the same
    memory from both. So the strides decide which axis is which.
    """
    across = _blocks(k, _FP32_BLOCK)
    padded = _blocks(across, 4) * 4
    for view in (scales, scales.T):
        if view.shape == (rows, across) and view.T.is_contiguous():
            return view.__getitem__
        if view.shape == (_blocks(rows, _FP32_BLOCK), padded) and view.is_contiguous():
            break
    else:
        return None
    return lambda span: view[torch.arange(span.start, span.stop, device=view.device) // _FP32_BLOCK]


def int4_rows(
    kernel: Callable[..., Tensor], inputs: Tensor, outputs: int, arguments: Sequence[Any]
) -> RowReader:
    """Read an INT4 weight as `identity @ weight`, because its packing differs between devices.

    Args:
        kernel: The operation that multiplies by the weight.
        inputs: What it was multiplied with, which gives k, the type and the device.
        outputs: The weight's number of outputs.
        arguments: The kernel's packed weight, its group size, and its scales and zero points.
    """
    (packed, group_size, scales), k = arguments, inputs.shape[-1]

    def read(_: int, rows: slice) -> Tensor:
        start = rows.start // _INT4_BLOCK * _INT4_BLOCK
        stop = min(_blocks(rows.stop, _INT4_BLOCK) * _INT4_BLOCK, outputs)
        weight = packed[start * len(packed) // outputs : stop * len(packed) // outputs]
        weight_scales, pieces = scales[:, start:stop].contiguous(), []
        for first in range(0, k, _IDENTITY_ROWS):
            identity = inputs.new_zeros(min(_IDENTITY_ROWS, k - first), k)
            identity.diagonal(first).fill_(1)
            pieces.append(kernel(identity, weight, group_size, weight_scales))
        return torch.cat(pieces).T[rows.start - start : rows.stop - start]

    return read


class PackedWeight(Operand):
    """The operand B of a weight-only kernel, which is unpacked when its values are first read.

    Unpacking all of it costs far more than the kernel's own work in decoding.

    Args:
        read: Decodes its rows.
        shape: Its (n, k).
        dtype: The type to which the kernel widens it.
    """

    __slots__ = ("_layout", "_read")

    def __init__(self, read: RowReader, shape: tuple[int, int], dtype: torch.dtype) -> None:
        self._read, self._layout = read, (shape, (shape[1], 1), dtype, 1, False)
        self.row_axes, self._is_transposed, self._view = 1, False, None

    def __getattr__(self, name: str) -> Tensor:
        if name not in ("source", "stored"):
            raise AttributeError(name)
        shape, _, dtype, *_ = self._layout
        self.source = self.stored = self._read(0, slice(0, shape[0])).to(dtype).contiguous()
        return self.stored

    @property
    def layout(self) -> Layout:
        return self._layout
