"""Cutting a call of an attention kernel into blocks, and choosing the rows to compute in each."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stuckat.intercept.devices import sent_to
from stuckat.intercept.handler import AttentionNeeds, RowFinder
from stuckat.intercept.matmuls import Indices, Part, WholeMatmul

# A CPU's BLAS sums in another order for a matrix of only a few rows. With at least this many, a
# block or the chosen rows get the bits that they would have in the whole product.
_ROWS_AT_ONCE = 16
_MOST_CHOSEN = 1 / 4  # Beyond this share of the rows, gathering them costs more than it saves.


class Block(NamedTuple):
    """Whole sequences, some heads of one sequence, or some positions of one head.

    Attributes:
        sequences: Its range of the batch.
        heads: Its range of each sequence's heads.
        positions: Its range of each head's queries, or of its keys.
        matrices: Its range of the heads of all sequences.
        is_everything: It is the call's only block.
    """

    sequences: slice
    heads: slice
    positions: slice
    matrices: slice
    is_everything: bool = False

    def of_result(self, tensor: Tensor) -> Tensor:
        """Cut the block out of a (batch, heads, positions, features) tensor."""
        return tensor if self.is_everything else tensor[self.sequences, self.heads, self.positions]

    def rows_of(self, tensor: Tensor) -> Tensor:
        """Cut the block out of a (matrices, positions, features) tensor."""
        return tensor if self.is_everything else tensor[self.matrices, self.positions]

    def matrices_of(self, tensor: Tensor) -> Tensor:
        """Cut the block's matrices, with all their positions, out of such a tensor."""
        return tensor if self.is_everything else tensor[self.matrices]

    def within(self, whole: WholeMatmul | None) -> Part | None:
        """Place the block in a matmul whose rows are its positions. None is a matmul left whole."""
        return Part(whole, self.matrices.start, self.positions.start) if whole else None


def _ranges(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def cut(heads: tuple[int, int], length: int, width: int, needs: AttentionNeeds) -> list[Block]:
    """Cut a call into blocks, in the order of the rows of its scores.

    Args:
        heads: The pair (batch size, number of heads).
        length: The number of positions in a head.
        width: The number of scores for each position.
        needs: How large the blocks may be.
    """
    (batch, count), everywhere = heads, slice(0, length)
    if needs.max_scores is None or batch * count * length * width <= needs.max_scores:
        return [Block(slice(0, batch), slice(0, count), everywhere, slice(0, batch * count), True)]
    heads_that_fit = needs.max_scores // (length * width)
    blocks_in_head = math.ceil(length * width / needs.max_scores)
    rows = max(math.ceil(length / blocks_in_head), _ROWS_AT_ONCE)
    rows += -rows % needs.row_multiple
    spans = _ranges(length, rows)
    if len(spans) > 1 and length - spans[-1].start < _ROWS_AT_ONCE:
        spans[-2:] = [slice(spans[-2].start, length)]
    return [
        Block(
            sequences,
            some_heads,
            positions,
            slice(
                sequences.start * count + some_heads.start,
                (sequences.stop - 1) * count + some_heads.stop,
            ),
        )
        for sequences in _ranges(batch, max(heads_that_fit // count, 1))
        for some_heads in _ranges(count, max(heads_that_fit, 1))
        for positions in spans
    ]


class Workspace:
    """Memory for a block's large tensors, which the next block uses again.

    Freeing it after each block would not bound the memory. Small allocations split up the freed
    space, so the C library would take fresh pages for nearly every block.
    """

    def __init__(self) -> None:
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def empty(self, name: str, shape: Sequence[int], like: Tensor) -> Tensor:
        """Give an uninitialised tensor, which takes the place of the last one of this name."""
        key, size = (name, like.dtype), math.prod(shape)
        if key not in self._buffers or self._buffers[key].numel() < size:
            self._buffers[key] = tensor = like.new_empty(shape)
            return tensor
        return self._buffers[key].view(-1)[:size].view(shape)

    def product(self, name: str, a: Tensor, b: Tensor) -> Tensor:
        """Multiply two batches of matrices into the tensor of this name."""
        if (name, a.dtype) in self._buffers:
            return torch.bmm(a, b, out=self.empty(name, (*a.shape[:2], b.shape[2]), a))
        self._buffers[name, a.dtype] = product = torch.bmm(a, b)
        return product


class ChosenRows:
    """The same number of rows from each matrix of a block.

    A tensor that holds only these rows is *compact*: (matrices, chosen rows, columns).

    Args:
        rows: (matrices, chosen rows): their numbers within the block.
        length: The number of rows in each of the block's matrices.
        device: Where the block's tensors are.
    """

    def __init__(self, rows: Indices, length: int, device: torch.device) -> None:
        matrices = np.broadcast_to(np.arange(len(rows))[:, np.newaxis], rows.shape)
        indices = torch.from_numpy(np.stack([matrices, rows, matrices * length + rows]))
        self.matrices, self.rows, numbers = sent_to(device, indices)
        self._numbers = numbers.flatten()

    def take(self, tensor: Tensor) -> Tensor:
        """Make a block's (matrices, rows, columns) tensor compact."""
        return tensor[self.matrices, self.rows]

    def take_into(self, compact: Tensor, tensor: Tensor) -> Tensor:
        """Do the same for a contiguous tensor, but write into `compact`, and return that."""
        torch.index_select(tensor.flatten(0, 1), 0, self._numbers, out=compact.flatten(0, 1))
        return compact

    def spread(self, compact: Tensor, tensor: Tensor) -> Tensor:
        """Undo `take`: write the rows into a block's contiguous tensor, and return that."""
        tensor.flatten(0, 1).index_copy_(0, self._numbers, compact.flatten(0, 1))
        return tensor


def choose_rows(
    needs: AttentionNeeds,
    block: Block,
    products: Sequence[tuple[int, WholeMatmul | None]],
    device: torch.device,
) -> ChosenRows | None:
    """Choose a block's rows that the handlers will read, or return None to compute all its rows.

    Args:
        needs: Says which rows the handlers read.
        block: The block.
        products: For each matmul that has the block's rows, its number of columns, and its
            `WholeMatmul` if it is in parts.
        device: Where the block's tensors are.
    """
    length = block.positions.stop - block.positions.start
    if needs.row_finders is None or length * _MOST_CHOSEN < _ROWS_AT_ONCE:
        return None
    shape = block.matrices.stop - block.matrices.start, length
    parts = tuple((columns, block.within(whole)) for columns, whole in products)
    choose = _rows_found_lately if block.is_everything else _rows_found
    return choose(needs.row_finders, shape, parts, device)


def _rows_found(
    row_finders: tuple[RowFinder, ...],
    shape: tuple[int, int],
    parts: tuple[tuple[int, Part | None], ...],
    device: torch.device,
) -> ChosenRows | None:
    is_read = np.zeros(shape, np.bool_)
    for columns, part in parts:
        for find_rows in row_finders:
            matrices, rows = find_rows((*shape, columns), part)
            is_read[matrices, rows] = True
    count = math.ceil(max(is_read.sum(1).max(), 1) / _ROWS_AT_ONCE) * _ROWS_AT_ONCE
    if count > shape[1] * _MOST_CHOSEN:
        return None
    return ChosenRows(np.argsort(~is_read, axis=1, kind="stable")[:, :count], shape[1], device)


# A model's layers make the same choice. That for a `Part` is not cached, because it is never made
# again, and would keep the call's tensors alive.
_rows_found_lately = functools.lru_cache(maxsize=8)(_rows_found)
