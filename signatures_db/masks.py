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
from stuckat.core.progress import progress
from stuckat.core.seeds import uniform
from stuckat.gates.bits import BLOCK, Words, from_planes, to_words
from stuckat.gates.engine import Responses
from stuckat.gates.fast import FastEngine
from stuckat.gates.faults import fault_of
from stuckat.gates.transpose import packed_of
from stuckat.signatures_db import schema
from stuckat.signatures_db.record import STORAGE_FAMILIES, UnitRecord
from stuckat.signatures_db.shape import Span
from stuckat.signatures_db.signature import Signature, record_of

KEPT_RESULTS = 2048  # about so many of a signature's wrong results stand in for its netlist
_NEEDED = ("id", "wrong", "density", "rises", "falls", "shape_rows", "shape_columns")
_MOST_EXPOSURE = 1.25  # past this, overwriting bits cannot explain how often they were wrong


@dataclass(frozen=True, slots=True, kw_only=True)
class Errors:
    """A value that the fault reaches loses its `stuck` bits, and is XORed with one of `masks`.

    Arithmetic has no stuck bits. In storage they are all that the fault ever flipped, and a mask is
    what they held in a wrong read. So a stuck cell changes only values that hold the other bit.
    """

    masks: Words  # in order
    counts: NDArray[np.int64]
    stuck: int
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


class _Collector:
    """Counts one signature's errors, both as arithmetic's and as storage's."""

    def __init__(self, record: UnitRecord, row: Mapping[str, Any], chance: float) -> None:
        self.id, self._row, self._chance = row["id"], row, chance
        self._flips: Counter[int] = Counter()
        self._reads: Counter[int] = Counter()  # the stuck bits in wrong reads
        self._held: Counter[int] = Counter()  # and what they should hold, within the shape
        self._wrong = self._stuck = 0
        if record.info["family"] in STORAGE_FAMILIES:
            flipped = np.flatnonzero(np.add(row["rises"], row["falls"])).tolist()
            self._stuck = sum(1 << bit for bit in flipped)
        spans = (Span(**row[f"shape_{axis}"]) for axis in ("rows", "columns"))
        self._cover = np.outer(*map(Span.cover, spans, record.netlist.grid))

    def add(self, right: Words, masks: Words, grid_rows: Words, draws: NDArray[np.float64]) -> None:
        self._wrong += int(np.count_nonzero(masks))
        kept = (masks != 0) & (draws < self._chance)
        self._flips.update(masks[kept].tolist())
        if self._stuck:
            self._reads.update(((right ^ masks)[kept] & np.uint64(self._stuck)).tolist())
            self._held.update((right[self._cover[grid_rows]] & np.uint64(self._stuck)).tolist())

    def errors(self) -> Errors:
        if self._wrong != self._row["wrong"]:
            raise DatabaseError(
                f"{self.id} records {self._row['wrong']} wrong results, but simulating it gives "
                f"{self._wrong}; run `stuckat db check` on its database"
            )
        counts, stuck, exposure = self._flips, 0, self._row["density"]
        if self._stuck:
            unchanged = sum(count * self._held[read] for read, count in self._reads.items())
            changing = 1 - unchanged / (self._reads.total() * self._held.total())
            if exposure <= _MOST_EXPOSURE * changing:
                counts, stuck, exposure = self._reads, self._stuck, min(exposure / changing, 1)
        found = sorted(counts)
        return Errors(
            masks=np.array(found, np.uint64),
            counts=np.array([counts[mask] for mask in found], np.int64),
            stuck=stuck,
            exposure=float(exposure),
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
    return Errors(masks=masks, counts=counts, stuck=row["stuck"], exposure=row["exposure"])
