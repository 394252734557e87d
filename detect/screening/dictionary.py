"""The fault dictionary of a unit: its screening vectors, and every sampled fault's sums on them.

A unit is a hardware design, such as `fma_bf16`. A screening vector is the pair of operands of one
dot product, and its sum is what the unit's accumulator holds at the end.

`dictionary_of` chooses the vectors with `selection.py`, and then simulates each fault on them. That
takes seconds, so the result is cached on disk. `completed` adds vectors for the faults that those
leave, with `proofs.py`. `device.py` runs the vectors, and `diagnosis.py` looks wrong values up
among the sums.

A dictionary keeps to one fault model. Its stuck-at faults are those that the database sampled.
Those of another model are drawn from the netlist, so that screening needs no signatures of them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from stuckat.core.errors import OptionError, ToolError
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import digest
from stuckat.core.files.cache import cache_root, cached_folder
from stuckat.core.seeds import choose
from stuckat.core.workers.progress import print_status, progress
from stuckat.detect.screening.circuits import circuit_of
from stuckat.detect.screening.selection import BLOCKS, choose_vectors
from stuckat.detect.screening.vectors import Arithmetic, Marks, Patterns, Values, Vectors
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel
from stuckat.gates.netlist.faults import Fault, FaultList, fault_of
from stuckat.signatures_db.storage.record import USER_FAMILY, UnitRecord, fault_labels

# This is part of the cache's key. Raise it when the candidates, search or simulation change.
_VERSION = "2"
_FILE = "vectors.npz"
# Vectors are chosen for at most this many faults. The dictionary still lists all the others.
_MAX_SEARCHED_FAULTS = 8_000
_DRAWN_FAULTS = 3_000  # The size of a sample that is drawn from the netlist.

_Data = TypeVar("_Data", Patterns, Marks)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class FaultDictionary:
    """A unit's screening vectors, and the sum that each fault gives for each of them.

    Attributes:
        record: The unit.
        model: The model of the faults.
        arithmetic: Its number formats.
        vectors: The chosen vectors.
        healthy: The fault-free sums, of shape (vectors,).
        faults: The sampled faults, each with its ID, its RTL stage, its weight (the size of its
            class of equivalent faults) and its proof.
        sums: The sums under each of those faults, of shape (faults, vectors).
        spreads: Marks the faults that lie on a wire which serves several units.
    """

    record: UnitRecord
    model: FaultModel
    arithmetic: Arithmetic
    vectors: Vectors
    healthy: Patterns
    faults: pa.Table
    sums: Patterns
    spreads: Marks

    @property
    def unit(self) -> str:
        """The unit's name."""
        return str(self.record.info["unit"])

    @property
    def expected(self) -> Values:
        """The result of each vector on a healthy chip made of this unit."""
        return self.arithmetic.as_result(self.healthy)

    @property
    def exposed(self) -> Marks:
        """A mask of the faults that change a matmul's result on some vector."""
        usual = self.arithmetic.in_order(self.vectors)
        exposed: Marks = self.arithmetic.shown(self.sums, self.healthy, usual).sum(axis=1) > 0
        return exposed

    @property
    def known(self) -> Marks:
        """A mask of the vectors for which every other healthy device returns `expected` too."""
        return self.arithmetic.known(self.vectors, self.healthy)


def _cached(name: str, search: Callable[[], tuple[Vectors, _Data]]) -> tuple[Vectors, _Data]:
    """Return the result of `search`, from the cache if that has an undamaged copy.

    If the cache cannot be written, this says so, and still returns the result.
    """
    search = functools.cache(search)

    def fill(folder: Path) -> None:
        vectors, data = search()
        np.savez(folder / _FILE, a=vectors.a, b=vectors.b, below=vectors.below, data=data)

    try:
        with np.load(cached_folder(name, fill) / _FILE, allow_pickle=False) as stored:
            return Vectors(a=stored["a"], b=stored["b"], below=stored["below"]), stored["data"]
    except (OSError, ToolError):
        print_status(
            f"cannot cache the vectors in {cache_root()}; set STUCKAT_CACHE to another folder"
        )
        return search()


def check_model(model: FaultModel) -> None:
    """Raise `OptionError` if a device cannot be screened for the faults of a model."""
    if not model.is_permanent:
        raise OptionError(
            f"a {model} fault leaves no defect behind, so it can be neither screened for nor "
            "traced to a stage; leave out --fault-model, and use stuckat.detect.watch to catch one "
            "as it happens"
        )


def sample_of(record: UnitRecord, model: FaultModel) -> tuple[pa.Table, int]:
    """Return a dictionary's `faults`, and how many of the first are likely to be testable."""
    if model == STUCK_AT == record.model:
        # `record.sampled` lists the faults that have a signature first, and then the masked ones.
        return record.sampled, len(record.signatures)
    fault_list = FaultList(record.netlist, model)
    rows = np.sort(choose(0, "screening sample", len(fault_list.collapsed), _DRAWN_FAULTS))
    labels = fault_labels(record.netlist, fault_list, fault_list.collapsed[rows])
    columns = {"weight": fault_list.weights[rows], "proof": pa.nulls(len(rows), pa.string())}
    return pa.table({"id": labels["id"], "stage": labels["stage"], **columns}), len(rows)


def dictionary_of(
    record: UnitRecord, blocks: int = BLOCKS, model: FaultModel = STUCK_AT
) -> FaultDictionary:
    """Build a unit's fault dictionary, or load it from the cache.

    Args:
        record: The unit.
        blocks: How many blocks of random candidate vectors to search. Fewer are faster, and expose
            fewer faults.
        model: The faults to choose the vectors for.

    Raises:
        OptionError: The unit cannot be screened, or not for that model.
    """
    check_model(model)
    circuit, unit = circuit_of(record), str(record.info["unit"])
    sample, signature_count = sample_of(record, model)
    identifiers: Sequence[str] = sample["id"].to_pylist()
    faults: list[Fault] = [fault_of(identifier) for identifier in identifiers]
    key = digest(
        _VERSION, record.netlist.digest, f"{blocks} {signature_count}", " ".join(identifiers)
    )

    def search() -> tuple[Vectors, Patterns]:
        searched = choose(0, "screening faults", len(faults), _MAX_SEARCHED_FAULTS)
        with progress(f"{unit}: choosing vectors (first run only)", blocks) as advance:
            vectors = choose_vectors(
                circuit,
                [faults[index] for index in searched],
                searched < signature_count,
                advance,
                blocks,
            )
            return vectors, circuit.sums([None, *faults], vectors)

    vectors, sums = _cached(f"screening/{key[:32]}", search)
    return FaultDictionary(
        record=record,
        model=model,
        arithmetic=circuit.arithmetic,
        vectors=vectors,
        healthy=sums[0],
        faults=sample,
        sums=sums[1:],
        spreads=np.array([circuit.spreads(fault) for fault in faults], np.bool_),
    )


def completed(
    dictionary: FaultDictionary, record: UnitRecord
) -> tuple[FaultDictionary, dict[str, int]]:
    """Add vectors from the SAT solver to a unit's dictionary, for the faults that it leaves.

    Returns:
        The larger dictionary, and counts of its `faults`: those that were `exposed` already, those
        `found` by the solver, those proved `invisible`, and those left `undecided`.

    Raises:
        ToolError: The SAT solver is not installed.
    """
    require_extra("rtl", "pysat")
    from stuckat.detect.screening.proofs import settle  # Only this needs the test generator.

    circuit, identifiers = circuit_of(record), dictionary.faults["id"].to_pylist()
    faults = [fault_of(identifier) for identifier in identifiers]
    exposed = dictionary.exposed
    untestable = dictionary.faults["proof"].to_numpy() == "untestable"
    left = np.flatnonzero(~exposed & ~untestable).tolist()
    key = digest(_VERSION, record.netlist.digest, *(identifiers[row] for row in left))

    def search() -> tuple[Vectors, Marks]:
        is_ieee = record.info["family"] != USER_FAMILY
        with progress(f"{dictionary.unit}: solving for {len(left):,} faults (first run only)"):
            settlement = settle(circuit, [faults[row] for row in left], is_ieee=is_ieee)
        return settlement.vectors, settlement.proved

    extra, proved = _cached(f"screening/{key[:32]}", search)
    vectors = Vectors.concatenate([dictionary.vectors, extra])
    sums = circuit.sums([None, *faults], vectors)
    dictionary = dataclasses.replace(dictionary, vectors=vectors, healthy=sums[0], sums=sums[1:])
    counts = {
        "exposed": int(exposed.sum()),
        "found": int(dictionary.exposed.sum() - exposed.sum()),
        "invisible": int(untestable.sum() + proved.sum()),
    }
    undecided = len(faults) - sum(counts.values())
    return dictionary, {"faults": len(faults), **counts, "undecided": undecided}
