"""The JSON file in which a `FaultSite`, a fault with its options, is saved.

`FaultSite.save` and `FaultSite.load` call this module. It declares what the file holds besides the
site's options: a header, the fault and the chip. The options are stored under their own names, and
only `FaultSite` declares and checks them. Files from every earlier release must keep loading.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, BeforeValidator, Field

from stuckat.core.errors import OptionError, StuckatError, unknown_name_error
from stuckat.core.files.atomic import new_file
from stuckat.core.files.text import read_text
from stuckat.core.validation import Wanted, validated
from stuckat.injector.baselines import BitFlip, GradientBias
from stuckat.injector.faults import AnyFault, GateFault, look_up
from stuckat.signatures_db.database import Database
from stuckat.signatures_db.signature import Signature, record_of

# Version 2 added `duty`. A site that does not use it is written as version 1.
KIND, VERSION = "fault site", 2
DEFAULT_CHIP_NAME: Final = "default"  # means the default chip of the device that loads the file
_MAX_FILE_BYTES = 1 << 20

_Version = Annotated[int, Field(strict=True, ge=1), Wanted("a number, such as 1")]


# In the next five classes the values are typed `Any`, because the class that each one is handed to
# checks it: `BitFlip`, `GradientBias`, `Database` or `Chip`.
class StoredBitFlip(BaseModel):
    """A `BitFlip`, stored as its list of bits, or null for all."""

    bit_flip: Any


class StoredGradientBias(BaseModel):
    """A `GradientBias`, stored as its size."""

    gradient_bias: Any


class StoredFaultId(BaseModel):
    """A gate's fault that has no signature (no measured errors), stored as its ID."""

    id: Any


class StoredSignature(BaseModel, extra="allow"):
    """A signature, stored as its ID.

    Its further keys say where it came from, such as `stimulus_digest`. Each one must match the
    database from which the signature is loaded.
    """

    signature: Any


class StoredChip(BaseModel, extra="forbid"):
    """A `Chip`. Unlike its constructor, the file must give the cores, the rows and the columns.

    The first release wrote no capacities. One that is left out takes `Chip`'s default.
    """

    cores: Any
    rows: Any
    cols: Any
    register_file_bytes: Any = None
    cache_bytes: Any = None


StoredFault = StoredBitFlip | StoredGradientBias | StoredFaultId | StoredSignature


class SiteFile(BaseModel, extra="allow"):
    """A site's file after its header. The keys that are not declared here are the site's options.

    Attributes:
        fault: The fault.
        chip: The simulated chip. It is null for `mode="replay"`, which uses none.
        standard_layers_only: As in `FaultSite`. It is true unless the file says false, because the
            first release wrote no such key.
    """

    fault: Annotated[
        StoredFault,
        Field(union_mode="left_to_right"),
        Wanted('an object with a "signature", an "id", a "bit_flip" or a "gradient_bias"'),
    ]
    chip: Annotated[
        StoredChip | Literal["default"] | None,
        Wanted(
            '"default", or an object with just "cores", "rows" and "cols", and optionally '
            '"register_file_bytes" and "cache_bytes"'
        ),
    ] = None
    standard_layers_only: Annotated[bool, BeforeValidator(lambda value: value is not False)] = True


def write_site_file(path: Path, fault: StoredFault, options: Mapping[str, Any]) -> None:
    """Write a fault and its options to `path` atomically. The options must be JSON values."""
    stored = {"kind": KIND, "version": VERSION, "fault": fault.model_dump(), **options}
    if stored["duty"] == 1:
        del stored["duty"]
        stored["version"] = 1
    with new_file(path) as draft:
        draft.write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")


def read_site_file(path: Path, option_names: Sequence[str]) -> SiteFile:
    """Read a site's file, and check all but the values of its options.

    Args:
        path: The file.
        option_names: The options that a site has. Any other undeclared key is a mistake.

    Raises:
        StuckatError: If the file is unreadable, malformed, or from a newer release.
    """
    stored = _read_json(path)
    if not isinstance(stored, dict) or stored.pop("kind", None) != KIND:
        raise OptionError(f"{path} is not a fault site; FaultSite.save writes one")
    try:
        # The version comes first, since a newer format may have keys that are unknown here.
        version = validated(_Version, stored.pop("version", None), "version")
        if version > VERSION:
            raise OptionError(
                f"it has fault site format {version}, and this release reads up to {VERSION}; "
                "upgrade stuckat"
            )
        for key in stored:
            if key not in SiteFile.model_fields and key not in option_names:
                raise unknown_name_error("key", key, option_names)
        site_file: SiteFile = validated(SiteFile, stored)
    except StuckatError as error:
        raise type(error)(f"{path}: {error}") from None
    return site_file


def _read_json(path: Path) -> object:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise OptionError(f"{path} is too large for a fault site: the limit is 1 MiB")
        return json.loads(read_text(path, OptionError))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except OptionError:  # It is a ValueError too, but it already has its message.
        raise
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} is not valid JSON: {error}") from None


def _origin_of(signature: Signature) -> dict[str, Any]:
    """Return the facts about its database that decide which errors a signature replays."""
    record = record_of(signature)
    return {
        "stimulus_digest": record.info["stimulus_digest"],
        "replay_only": not record.has_netlist,
    }


def stored_form(fault: AnyFault) -> StoredFault:
    """Return what a file holds of a fault."""
    if isinstance(fault, BitFlip):
        return StoredBitFlip(bit_flip=fault.bits)
    if isinstance(fault, GradientBias):
        return StoredGradientBias(gradient_bias=fault.size)
    if isinstance(fault, GateFault):
        return StoredFaultId(id=fault.id)
    return StoredSignature(signature=fault.id, **_origin_of(fault))


def restore_fault(stored: StoredFault, db: Database) -> AnyFault:
    """Undo `stored_form`, or raise `StuckatError` if `db` lacks the very same fault."""
    if isinstance(stored, StoredBitFlip):
        return BitFlip(stored.bit_flip)
    if isinstance(stored, StoredGradientBias):
        return GradientBias(stored.gradient_bias)
    if isinstance(stored, StoredFaultId):
        return look_up(stored.id, db, "exact")
    signature = db.signature(stored.signature)
    origin = _origin_of(signature)
    for key, value in (stored.model_extra or {}).items():
        if origin.get(key) != value:
            raise OptionError(
                f"{stored.signature} has another {key} in this database, so it would not replay "
                "exactly; pass the db that the site was saved from"
            )
    return signature
