"""The bit flips that a fault causes in results, as XOR masks for the injector to replay.

A mask is the XOR of a wrong result and the right one. Replay corrupts a tensor by XORing some of
its values with masks that it draws at random. A fault's *shape* says where its errors lie: in which
rows and columns of the hardware unit's results.

A signature, the database's record of a fault, stores only its six commonest masks, but the rare
ones do the most harm. So `errors_of` recovers them all by simulating the fault again on the stored
netlist and input vectors. A database that was exported for sharing has no netlist. It holds a
sample of each signature's masks instead, which `sample_masks` makes.

For a transient fault in a clocked unit, the masks are those of all its strikes together.
"""

from collections import Counter, defaultdict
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
from stuckat.gates.netlist.faults import Fault, fault_of
from stuckat.gates.simulate.bits import BLOCK, Words, from_planes, to_words
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.reading import OutputReader
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.strike_plan import StrikePlan, has_timed_strikes, plan_strikes
from stuckat.gates.simulate.transpose import planes_to_packed
from stuckat.signatures_db.shape import Span, spans_of
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage import schema
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

# An export for sharing keeps the masks of about this many wrong results for each signature.
KEPT_RESULTS = 2048
_NEEDED_COLUMNS = ("id", "wrong", "density", "rises", "falls", "shape_rows", "shape_columns")
# To estimate `Errors.exposure` for a cache or a register file, at most this many masks are tried on
# this many values.
_MAX_COMPARED = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Errors:
    """The errors of one fault. Replay XORs each value that it corrupts with one of `masks`.

    In a cache or a register file, a bit that was only ever seen to flip one way keeps to that
    direction. So a stuck cell changes only the values that hold the opposite bit. A transient
    fault inverts whatever it finds, so it has no direction.

    Attributes:
        masks: The distinct XOR masks, in ascending order.
        counts: How many wrong results had each mask.
        only_rise: A mask of the bits that may flip only from 0 to 1. It is 0 except in a cache or a
            register file.
        only_fall: The same, for the bits that may flip only from 1 to 0.
        exposure: The chance that replay applies a mask to a value within the fault's shape.
    """

    masks: Words
    counts: NDArray[np.int64]
    only_rise: int
    only_fall: int
    exposure: float


def _unpack_results(planes: Words, words: Sequence[list[int]], vectors: int) -> Words:
    """Turn bit planes into integer results of shape (vectors, results in a vector).

    A plane holds one output bit for all the vectors. `words` lists the output bits that make up
    each result.
    """
    return np.hstack([planes_to_packed(planes[bits], 8) for bits in words]).view(np.uint64)[
        :vectors
    ]


def _masks_by_fault(
    responses: Responses, words: Sequence[list[int]], *, skip_quiet: bool
) -> Iterator[tuple[int, Words]]:
    """Yield each fault's index and its XOR masks, of shape (vectors, results).

    A correct result's mask is 0. With `skip_quiet`, faults that flip nothing may be left out.
    """
    vectors = responses.block.vectors
    for group in range(len(responses.first_fault) - 1):
        # The faults of a group flip the same bits, and differ only in the vectors that they affect.
        rows = slice(*responses.first_flip[group : group + 2])
        if skip_quiet and not responses.flips[rows].any():
            continue
        flips = np.zeros_like(responses.golden)
        flips[responses.bit_of[rows]] = responses.flips[rows]
        masks = _unpack_results(flips, words, vectors)
        for fault in range(*responses.first_fault[group : group + 2]):
            yield fault, masks * from_planes(responses.active[fault, np.newaxis], vectors)


def _storage_errors(
    row: Mapping[str, Any], healthy: Words, flips: Words, values_in_shape: Words
) -> Errors:
    """Work out the errors of a fault in a cache or a register file.

    Args:
        row: The signature's row of the table, by column name.
        healthy: The fault-free value of each wrong read.
        flips: The bits that flipped in each of those reads.
        values_in_shape: The fault-free value of every read within the fault's shape, wrong or not.
    """
    rises, falls = (
        np.uint64(sum(1 << bit for bit, count in enumerate(row[name]) if count))
        for name in ("rises", "falls")
    )
    only_rise, only_fall = rises & ~falls, falls & ~rises

    def unflippable(values: Words) -> Words:
        """Mark the bits that already hold the only value to which the fault can flip them."""
        return values & only_rise | ~values & only_fall

    # A read cannot show a flip in a bit that already holds the faulty value. Replay will apply its
    # mask to other values, so we copy that bit of the mask from the reads that could show the flip.
    masks = flips.copy()
    for bit in np.uint64(1) << np.arange(len(row["rises"]), dtype=np.uint64):
        hidden = (unflippable(healthy) & bit) != 0
        masks[hidden] |= np.resize(flips[~hidden] & bit, hidden.sum())
    masks, counts = np.unique(masks, return_counts=True)

    # A mask leaves a value as it was if all its bits are unflippable there. The exposure is raised
    # to make up for that. Replay then changes the same share of values as the fault did, which is
    # the signature's `density`.
    fixed_bits, fixed_counts = np.unique(unflippable(values_in_shape), return_counts=True)
    some_masks = slice(None, None, len(masks) // _MAX_COMPARED + 1)
    some_values = slice(None, None, len(fixed_bits) // _MAX_COMPARED + 1)
    changes = (masks[some_masks, np.newaxis] & ~fixed_bits[some_values]) != 0
    pair_counts = np.outer(counts[some_masks], fixed_counts[some_values])
    share_changed = np.average(changes, weights=pair_counts)
    return Errors(
        masks=masks,
        counts=counts,
        only_rise=int(only_rise),
        only_fall=int(only_fall),
        exposure=row["density"] / max(float(share_changed), row["density"]),
    )


class _Collector:
    """Gathers one signature's errors while its fault is simulated, a block of vectors at a time."""

    def __init__(self, record: UnitRecord, row: Mapping[str, Any], keep_chance: float) -> None:
        self.id, self._row, self._keep_chance = row["id"], row, keep_chance
        self._has_directions = (
            record.info["family"] in STORAGE_FAMILIES and record.model.is_permanent
        )
        self._wrong = 0
        self._flips: Counter[int] = Counter()
        self._reads: list[tuple[Words, Words, Words]] = []
        self._in_shape = np.outer(*map(Span.cover, spans_of(row), record.netlist.grid))

    def add(
        self, healthy: Words, masks: Words, grid_rows: Words, draws: NDArray[np.float64]
    ) -> None:
        """Count one block's wrong results, and keep a random sample of them.

        Args:
            healthy: The fault-free results, of shape (vectors, results).
            masks: The bits that the fault flipped in each result.
            grid_rows: The row of the unit's grid that each vector reads, of shape (vectors,).
            draws: A uniform random number for each result, which decides whether it is kept.
        """
        self._wrong += int(np.count_nonzero(masks))
        sampled = (masks != 0) & (draws < self._keep_chance)
        if self._has_directions:
            self._reads.append(
                (healthy[sampled], masks[sampled], healthy[self._in_shape[grid_rows]])
            )
        else:
            self._flips.update(masks[sampled].tolist())

    def errors(self) -> Errors:
        """Return the errors, after checking that the simulation agrees with the stored count."""
        if self._wrong != self._row["wrong"]:
            raise DatabaseError(
                f"{self.id} records {self._row['wrong']} wrong results, but simulating it gives "
                f"{self._wrong}; run `stuckat db check` on its database"
            )
        if self._has_directions:
            return _storage_errors(self._row, *map(np.concatenate, zip(*self._reads, strict=True)))
        masks, counts = zip(*sorted(self._flips.items()), strict=True)
        return Errors(
            masks=np.array(masks, np.uint64),
            counts=np.array(counts, np.int64),
            only_rise=0,
            only_fall=0,
            exposure=self._row["density"],
        )


def stored_plan(record: UnitRecord, stimulus: Stimulus) -> StrikePlan | None:
    """Return the plan of a record's strikes, or None if its faults need none."""
    if not has_timed_strikes(record.netlist, record.model):
        return None
    seed, strikes, horizon = (record.info[name] for name in ("seed", "strikes", "horizon"))
    return plan_strikes(record.netlist, stimulus, seed, strikes=strikes, horizon=horizon)


def _collect(
    record: UnitRecord, rows: Sequence[Mapping[str, Any]], max_results: float
) -> Iterator[_Collector]:
    """Simulate signatures again, and keep up to about `max_results` wrong results of each."""
    netlist, stimulus = record.netlist, record.load_stimulus()
    engine, reader, words = FastEngine(netlist), OutputReader(netlist), netlist.result_words
    row_nets = [net for port in netlist.ports_with("row") for net in port.nets]
    plan, faults = stored_plan(record, stimulus), [fault_of(row["id"]) for row in rows]
    # What is simulated is a fault, or else each of its strikes. Two rounds may draw the same one.
    rounds = [plan.round(turn, faults) for turn in range(plan.strikes)] if plan else [faults]
    rows_of: dict[Fault, list[int]] = defaultdict(list)
    for trials in rounds:
        for row, trial in enumerate(trials):
            rows_of[trial].append(row)
    waiting = np.full(len(rows), len(rounds))
    collectors: dict[int, _Collector] = {}
    for batch in engine.batches(list(rows_of), 1):
        batch_rows = [row for trial in batch for row in rows_of[trial]]
        for row in batch_rows:
            if row not in collectors:
                collectors[row] = _Collector(record, rows[row], max_results / rows[row]["wrong"])
        cycles = np.array([trial.cycle for trial in batch])
        for simulated in engine.responses(batch, stimulus):
            responses = reader.as_read(
                plan.within_horizon(simulated, cycles) if plan else simulated
            )
            block, size = responses.block, BLOCK * len(words)
            healthy = _unpack_results(responses.golden, words, block.vectors)
            grid_rows = to_words(block.bits()[:, row_nets])
            draws = uniform(0, "masks", size, block.start * len(words)).reshape(BLOCK, -1)
            for index, masks in _masks_by_fault(responses, words, skip_quiet=plan is not None):
                for row in rows_of[batch[index]]:
                    collectors[row].add(healthy, masks, grid_rows, draws[: block.vectors])
        np.subtract.at(waiting, batch_rows, 1)
        yield from (collectors.pop(row) for row in dict.fromkeys(batch_rows) if not waiting[row])


def sample_masks(record: UnitRecord) -> pa.Table:
    """Return a sample of the masks of a record's signatures, which an export stores.

    The table follows `schema.MASKS`. It is empty unless the results are floating-point numbers.
    """
    if not record.has_netlist:
        return record.load_masks()
    rows = record.signatures.filter(pc.field("wrong") > 0).select(_NEEDED_COLUMNS).to_pylist()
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
    """Return the errors of a signature, which must have some wrong floating-point results."""
    record = record_of(signature)
    if record.has_netlist:
        (collector,) = _collect(
            record, [{name: signature[name] for name in _NEEDED_COLUMNS}], np.inf
        )
        return collector.errors()
    (row,) = record.load_masks().filter(pc.field("id") == signature.id).to_pylist()
    return Errors(
        masks=np.array(row["masks"], np.uint64),
        counts=np.array(row["counts"], np.int64),
        only_rise=row["only_rise"],
        only_fall=row["only_fall"],
        exposure=row["exposure"],
    )
