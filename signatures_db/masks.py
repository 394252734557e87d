"""The XOR masks that faults put on results, which is what replay draws from.

A signature keeps only its commonest masks, and the rare ones do the most harm. So they are found
again from the stored netlist and stimulus; a database without those holds a sample of them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.core.errors import DatabaseError
from stuckat.core.formats import FORMATS
from stuckat.core.progress import progress
from stuckat.core.seeds import uniform
from stuckat.gates.bits import BLOCK, Words, from_planes
from stuckat.gates.engine import Responses
from stuckat.gates.fast import FastEngine
from stuckat.gates.faults import fault_of
from stuckat.gates.transpose import packed_of
from stuckat.signatures_db import schema
from stuckat.signatures_db.record import UnitRecord
from stuckat.signatures_db.signature import Signature, record_of

KEPT_RESULTS = 2048  # about so many of a signature's wrong results stand in for its netlist


def _masks_in(responses: Responses, result_words: Sequence[list[int]]) -> Iterator[Words]:
    """Give each fault's masks, (columns, vectors); a right result's is 0."""
    vectors = responses.block.vectors
    for group in range(len(responses.first_fault) - 1):
        rows = slice(*responses.first_flip[group : group + 2])
        flips = np.zeros_like(responses.golden)
        flips[responses.bit_of[rows]] = responses.flips[rows]
        masks = np.stack([packed_of(flips[bits], 8) for bits in result_words]).view(np.uint64)
        for active in responses.active[slice(*responses.first_fault[group : group + 2])]:
            yield masks[:, :vectors, 0] * from_planes(active[np.newaxis], vectors).T


def _count_masks(
    record: UnitRecord, chances: dict[str, float]
) -> Iterator[tuple[str, Counter[int]]]:
    """Count each ID's masks, keeping each wrong result with the given chance."""
    engine, stimulus = FastEngine(record.netlist), record.load_stimulus()
    words, id_of = record.netlist.result_words, {fault_of(each): each for each in chances}
    for batch in engine.batches(list(id_of), 1):
        counts: dict[str, Counter[int]] = {id_of[fault]: Counter() for fault in batch}
        for responses in engine.responses(batch, stimulus):
            block = responses.block
            draws = uniform(0, "masks", BLOCK * len(words), block.start * len(words))
            draws = draws.reshape(len(words), BLOCK)[:, : block.vectors]
            for identifier, masks in zip(counts, _masks_in(responses, words), strict=True):
                counts[identifier].update(
                    masks[(masks != 0) & (draws < chances[identifier])].tolist()
                )
        yield from counts.items()


def sample_masks(record: UnitRecord) -> pa.Table:
    """Give the table that a database holds in place of a netlist."""
    if not record.has_netlist:
        return record.load_masks()
    table = record.signatures.filter(pc.field("wrong") > 0)
    pairs = zip(table["id"].to_pylist(), table["wrong"].to_pylist(), strict=True)
    chances = {identifier: KEPT_RESULTS / wrong for identifier, wrong in pairs}
    rows = [schema.MASKS.empty_table()]
    if record.info["result_format"] in FORMATS and chances:
        with progress(f"{record.info['unit']}: collecting masks", len(chances)) as advance:
            for identifier, counts in _count_masks(record, chances):
                found = sorted(counts)
                columns = [[identifier], [found], [[counts[mask] for mask in found]]]
                rows.append(pa.table(columns, schema=schema.MASKS))
                advance(1)
    return pa.concat_tables(rows)


def all_masks(signature: Signature) -> tuple[Words, NDArray[np.int64]]:
    """Give the masks that a fault put on floating-point results, in order, and how often."""
    record = record_of(signature)
    if not record.has_netlist:
        (row,) = record.load_masks().filter(pc.field("id") == signature.id).to_pylist()
        return np.array(row["masks"], np.uint64), np.array(row["counts"], np.int64)
    ((_, counts),) = _count_masks(record, {signature.id: 1.0})
    if counts.total() != signature["wrong"]:
        raise DatabaseError(
            f"{signature.id} records {signature['wrong']} wrong results, but simulating it gives "
            f"{counts.total()}; run `stuckat db check` on its database"
        )
    found = sorted(counts)
    return np.array(found, np.uint64), np.array([counts[mask] for mask in found], np.int64)
