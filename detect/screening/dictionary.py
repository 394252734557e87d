"""A unit's chosen vectors, with what each fault of the database makes of them; and their cache."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from stuckat.core.errors import ToolError
from stuckat.core.files.atomic import digest
from stuckat.core.files.cache import cache_root, cached_folder
from stuckat.core.seeds import choose
from stuckat.core.workers.progress import progress, say
from stuckat.detect.screening.circuits import circuit_of
from stuckat.detect.screening.selection import BLOCKS, choose_vectors
from stuckat.detect.screening.vectors import Arithmetic, Marks, Patterns, Values, Vectors
from stuckat.gates.netlist.faults import Fault, fault_of
from stuckat.signatures_db.storage.record import UnitRecord

_VERSION = "1"  # of the candidates, the search and the simulation, for the cache
_FILE = "vectors.npz"
_MOST_FAULTS = 8_000  # that the search takes from a larger database; the dictionary has them all


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Dictionary:
    unit: str
    arithmetic: Arithmetic
    vectors: Vectors
    healthy: Patterns  # (vectors,): the unit's sums
    faults: pa.Table  # those that the database sampled: id, stage, weight and status
    sums: Patterns  # (faults, vectors)
    spreads: Marks  # (faults,): it lies on a wire that serves several units

    @property
    def expected(self) -> Values:
        """What a healthy chip made of this unit returns."""
        return self.arithmetic.visible(self.healthy)

    @property
    def known(self) -> Marks:
        """The vectors for which any other healthy device returns that too."""
        return self.arithmetic.known(self.vectors, self.healthy)


def _cached(name: str, search: Callable[[], tuple[Vectors, Patterns]]) -> tuple[Vectors, Patterns]:
    """Search, unless the cache has the result undamaged. The cache may be unwritable."""
    search = functools.cache(search)

    def fill(folder: Path) -> None:
        vectors, sums = search()
        np.savez(folder / _FILE, a=vectors.a, b=vectors.b, below=vectors.below, sums=sums)

    try:
        with np.load(cached_folder(name, fill) / _FILE, allow_pickle=False) as stored:
            return Vectors(a=stored["a"], b=stored["b"], below=stored["below"]), stored["sums"]
    except (OSError, ToolError):
        say(f"cannot keep the vectors in {cache_root()}; set STUCKAT_CACHE to another folder")
        return search()


def dictionary_of(record: UnitRecord, blocks: int = BLOCKS) -> Dictionary:
    """Search so many blocks of candidates, unless the cache has the result.

    Only the faults that the database sampled have a part in it. Raises `OptionError` for a unit
    that no matmul runs on.
    """
    circuit, unit = circuit_of(record), str(record.info["unit"])
    identifiers: Sequence[str] = record.sampled["id"].to_pylist()
    faults: list[Fault] = [fault_of(each) for each in identifiers]
    signatures = len(record.signatures)  # they come first
    key = digest(_VERSION, record.netlist.digest, f"{blocks} {signatures}", " ".join(identifiers))

    def search() -> tuple[Vectors, Patterns]:
        searched = choose(0, "screening faults", len(faults), _MOST_FAULTS)
        with progress(f"{unit}: choosing vectors, once", blocks) as advance:
            vectors = choose_vectors(
                circuit, [faults[at] for at in searched], searched < signatures, advance, blocks
            )
            return vectors, circuit.sums([None, *faults], vectors)

    vectors, sums = _cached(f"screening/{key[:32]}", search)
    return Dictionary(
        unit=unit,
        arithmetic=circuit.arithmetic,
        vectors=vectors,
        healthy=sums[0],
        faults=record.sampled,
        sums=sums[1:],
        spreads=np.array([circuit.spreads(fault) for fault in faults], np.bool_),
    )
