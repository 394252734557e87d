"""The errors that faults put on results, which is what replay draws from.

A signature keeps only its commonest masks, and the rare ones do the most harm. So they are found
again from the stored netlist and stimulus; a database without those holds a sample of them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.core.errors import DatabaseError
from stuckat.core.formats import FORMATS
from stuckat.core.seeds import uniform
from stuckat.core.workers.progress import progress
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.bits import BLOCK, Words, from_planes, to_words
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.transpose import packed_of
from stuckat.signatures_db.shape import Span, spans_of
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage import schema
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

KEPT_RESULTS = 2048  # about so many of a signature's wrong results stand in for its netlist
_NEEDED = ("id", "wrong", "density", "rises", "falls", "shape_rows", "shape_columns")
_MOST_COMPARED = 1024  # distinct masks, and distinct values, in finding an exposure


@dataclass(frozen=True, slots=True, kw_only=True)
class Errors:
    """A value that the fault reaches is XORed with one of `masks`.

    In storage, a bit that was only ever seen to rise, or to fall, still flips only that way. So a
    stuck cell changes the values that hold the other bit, and no others.
    """

    masks: Words  # in order
    counts: NDArray[np.int64]
    only_rise: int
    only_fall: int
    exposure: float  # the chance that it reaches a value within its shape


def _results(planes: Words, words: Sequence[list[int]], vectors: int) -> Words:
    """Give (vectors, columns) results."""
    return np.hstack([packed_of(planes[bits], 8) for bits in words]).view(np.uint64)[:vectors]


def _masks_in(responses: Responses, words: Sequence[list[int]]) -> Iterator[Words]:
    """Give each fault's masks; a right result's is 0."""
    vectors = responses.block.vectors
    for group in range(len(responses.first_fault) - 1):
        rows = slice(*responses.first_flip[group : group + 2])
        flips = np.zeros_like(responses.golden)
        flips[responses.bit_of[rows]] = responses.flips[rows]
        masks = _results(flips, words, vectors)
        for active in responses.active[slice(*responses.first_fault[group : group + 2])]:
            yield masks * from_planes(active[np.newaxis], vectors)


def _storage_errors(row: Mapping[str, Any], right: Words, flips: Words, held: Words) -> Errors:
    """Take wrong reads' right values and flips, and all right values within the shape."""
    rises, falls = (
        np.uint64(sum(1 << bit for bit, count in enumerate(row[name]) if count))
        for name in ("rises", "falls")
    )
    only_rise, only_fall = rises & ~falls, falls & ~rises

    def blocked(values: Words) -> Words:
        return values & only_rise | ~values & only_fall

    # Where a read could not show a flip, it borrows what other reads showed of that bit.
    masks = flips.copy()
    for bit in np.uint64(1) << np.arange(len(row["rises"]), dtype=np.uint64):
        hidden = (blocked(right) & bit) != 0
        masks[hidden] |= np.resize(flips[~hidden] & bit, hidden.sum())
    (masks, counts), (values, weights) = (
        np.unique(each, return_counts=True) for each in (masks, blocked(held))
    )
    some, others = (slice(None, None, len(each) // _MOST_COMPARED + 1) for each in (masks, values))
    changes = (masks[some, np.newaxis] & ~values[others]) != 0
    changing = np.average(changes, weights=np.outer(counts[some], weights[others]))
    return Errors(
        masks=masks,
        counts=counts,
        only_rise=int(only_rise),
        only_fall=int(only_fall),
        exposure=row["density"] / max(float(changing), row["density"]),
    )


class _Collector:
    """Gathers one signature's errors, block by block."""

    def __init__(self, record: UnitRecord, row: Mapping[str, Any], chance: float) -> None:
        self.id, self._row, self._chance = row["id"], row, chance
        self._is_storage = record.info["family"] in STORAGE_FAMILIES
        self._wrong = 0
        self._flips: Counter[int] = Counter()
        self._reads: list[tuple[Words, Words, Words]] = []
        self._cover = np.outer(*map(Span.cover, spans_of(row), record.netlist.grid))

    def add(self, right: Words, masks: Words, grid_rows: Words, draws: NDArray[np.float64]) -> None:
        self._wrong += int(np.count_nonzero(masks))
        kept = (masks != 0) & (draws < self._chance)
        if self._is_storage:
            self._reads.append((right[kept], masks[kept], right[self._cover[grid_rows]]))
        else:
            self._flips.update(masks[kept].tolist())

    def errors(self) -> Errors:
        if self._wrong != self._row["wrong"]:
            raise DatabaseError(
                f"{self.id} records {self._row['wrong']} wrong results, but simulating it gives "
                f"{self._wrong}; run `stuckat db check` on its database"
            )
        if self._is_storage:
            return _storage_errors(self._row, *map(np.concatenate, zip(*self._reads, strict=True)))
        masks, counts = zip(*sorted(self._flips.items()), strict=True)
        return Errors(
            masks=np.array(masks, np.uint64),
            counts=np.array(counts, np.int64),
            only_rise=0,
            only_fall=0,
            exposure=self._row["density"],
        )


def _collect(
    record: UnitRecord, rows: Sequence[Mapping[str, Any]], most: float
) -> Iterator[_Collector]:
    """Simulate signatures again, keeping about `most` of the wrong results of each."""
    netlist, stimulus = record.netlist, record.load_stimulus()
    engine, words = FastEngine(netlist), netlist.result_words
    row_nets = [net for port in netlist.ports_with("row") for net in port.nets]
    row_of = {fault_of(row["id"]): row for row in rows}
    for batch in engine.batches(list(row_of), 1):
        collectors = [_Collector(record, row_of[f], most / row_of[f]["wrong"]) for f in batch]
        for responses in engine.responses(batch, stimulus):
            block, size = responses.block, BLOCK * len(words)
            right = _results(responses.golden, words, block.vectors)
            grid_rows = to_words(block.bits()[:, row_nets])
            draws = uniform(0, "masks", size, block.start * len(words)).reshape(BLOCK, -1)
            for collector, masks in zip(collectors, _masks_in(responses, words), strict=True):
                collector.add(right, masks, grid_rows, draws[: block.vectors])
        yield from collectors


def sample_masks(record: UnitRecord) -> pa.Table:
    """Give the table that a database holds in place of a netlist."""
    if not record.has_netlist:
        return record.load_masks()
    rows = record.signatures.filter(pc.field("wrong") > 0).select(_NEEDED).to_pylist()
    table = []
    if record.info["result_format"] in FORMATS and rows:
        with progress(f"{record.info['unit']}: collecting masks", len(rows)) as advance:
            for collector in _collect(record, rows, KEPT_RESULTS):
                errors = collector.errors()
                fields = {name: getattr(errors, name) for name in schema.MASKS.names[1:]}
                table.append({"id": collector.id, **fields})
                advance(1)
    return pa.Table.from_pylist(table, schema.MASKS)


def errors_of(signature: Signature) -> Errors:
    """Give the errors of a signature that has wrong floating-point results."""
    record = record_of(signature)
    if record.has_netlist:
        (collector,) = _collect(record, [{name: signature[name] for name in _NEEDED}], np.inf)
        return collector.errors()
    (row,) = record.load_masks().filter(pc.field("id") == signature.id).to_pylist()
    masks, counts = np.array(row["masks"], np.uint64), np.array(row["counts"], np.int64)
    return Errors(
        masks=masks, counts=counts, **{name: row[name] for name in schema.MASKS.names[3:]}
    )
