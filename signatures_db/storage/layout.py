"""Which files of a database's folder belong to which record.

A *record* holds the faults of one model in one revision of a unit, and has one row in the units
table. Its *key* is `unit.revision` for stuck-at faults, and `unit.revision.model` for the others.
A record's files are named by its key. Records of one unit that have the same netlist, or the same
input vectors, share one file for it, which is named by the first of them. In version 1 of the
format, no files are shared.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stuckat.gates.netlist.fault_models import STUCK_AT
from stuckat.signatures_db.storage.schema import VERSION

UNITS_FILE = "units.arrow"
SIGNATURES_FILE = "signatures.arrow"
MASKED_FILE = "masked.arrow"
# Every database has these files, which hold rows for all its records.
SHARED_FILES = UNITS_FILE, SIGNATURES_FILE, MASKED_FILE

Info = Mapping[str, Any]  # a row of the units table

_SAME_GATES = ("unit", "revision", "netlist_digest", "source_digest", "mapped_by", "stages")
_SAME_STIMULUS = ("unit", "stimulus_digest", "inputs")


class RecordFiles(NamedTuple):
    """The names of the files that a record may have.

    Attributes:
        gates: Its netlist.
        stimulus: Its input vectors.
        proofs: Which of its faults are testable, if that was asked.
        masks: A sample of its faults' bit flips. An export for sharing has only this file.
    """

    gates: str
    stimulus: str
    proofs: str
    masks: str

    @classmethod
    def named(cls, key: str) -> "RecordFiles":
        """Name the files of a record that shares none."""
        return cls(*(f"{content}.{key}.arrow" for content in cls._fields))

    def present(self, *, has_netlist: bool, has_proofs: bool = False) -> list[str]:
        """List those of the files that such a record has."""
        if not has_netlist:
            return [self.masks]
        return [self.gates, self.stimulus, *([self.proofs] if has_proofs else [])]


def record_key(name: str, model_name: str) -> str:
    """Return the key of a model's record in the `unit.revision` called `name`."""
    return name if model_name == STUCK_AT.name else f"{name}.{model_name}"


def key_of(info: Info) -> str:
    """Return the key of the record that a row of the units table describes."""
    return record_key(f"{info['unit']}.{info['revision']}", info["fault_model"])


def files_by_key(infos: Sequence[Info], version: int = VERSION) -> dict[str, RecordFiles]:
    """Name the files of each record of a database, from the rows of its units table."""
    own = [RecordFiles.named(key_of(info)) for info in infos]
    if version == 1:
        return dict(zip(map(key_of, infos), own, strict=True))

    def first_like(info: Info, columns: Sequence[str]) -> RecordFiles:
        return next(
            files
            for other, files in zip(infos, own, strict=True)
            if all(other.get(column) == info.get(column) for column in columns)
        )

    return {
        key_of(info): files._replace(
            gates=first_like(info, _SAME_GATES).gates,
            stimulus=first_like(info, _SAME_STIMULUS).stimulus,
        )
        for info, files in zip(infos, own, strict=True)
    }
