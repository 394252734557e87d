"""The modes and profiles of injection, and which of them a fault gets by default.

The mode says how a fault is injected. Exact mode sends the model's own operands through the faulty
gates. Replay copies errors from the fault's signature, which is the record of what it did in
simulation. In matched mode the gates decide which outputs are wrong, and replay supplies the
errors. The *profile* says which kind of error replay uses.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from stuckat.core.errors import OptionError
from stuckat.injector.faults import AnyFault, GateFault, source_of
from stuckat.injector.hardware import is_hidden_from_exact_mode, why_not_exact
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES

MODES = ("replay", "exact", "matched")
PROFILES = ("chain", "mask", "flip")
TARGETS = OUTPUTS, WEIGHTS = "outputs", "weights"
REPLAY_ONLY = ("density", "spread", "profile", "target")  # options that imply mode="replay"


class DefaultMode(str):
    """Marks a mode as chosen by default. A copy made by `dataclasses.replace` chooses afresh."""

    __slots__ = ()


def mode_implied_by(options: Mapping[str, Any]) -> str | None:
    """Return the mode that a site's options name or imply, or None if it depends on the fault."""
    if options["mode"] is not None:
        return str(options["mode"])
    if options["chip"] is not None or options["place"] is not None:
        return "exact"
    layers = options["layer"] if isinstance(options["layer"], list | tuple) else [options["layer"]]
    has_norms = any(str(name).lower() == "norm" for name in layers)
    return "replay" if has_norms or any(options[name] is not None for name in REPLAY_ONLY) else None


def default_mode(fault: AnyFault, duty: float) -> str:
    """Choose exact mode if it can show what the fault does in a matmul, and otherwise replay."""
    if isinstance(fault, Signature):
        if why_not_exact(*source_of(fault), duty):
            return "replay"
        is_hidden = fault["wrong"] and is_hidden_from_exact_mode(*source_of(fault))
        return "replay" if is_hidden else DefaultMode("exact")
    return DefaultMode("exact") if isinstance(fault, GateFault) else "replay"


def choose_profile(fault: AnyFault, asked: str | None, duty: float) -> str:
    """Choose the profile. The default is "chain" if the fault's unit can compute dot products.

    Caches, register files, `BitFlip` and `GradientBias` compute no dot products. They get
    "mask" even if "chain" was asked for, so that one option can serve a list of mixed faults.
    """
    if asked == "flip":
        return "flip"
    if asked == "mask" or not isinstance(fault, Signature):
        return "mask"
    record = record_of(fault)
    if record.info["family"] in STORAGE_FAMILIES:
        return "mask"
    reason = why_not_exact(record, fault.id, duty)
    if reason and asked == "chain":
        raise OptionError(f"{fault} has no chains, since {reason}; use profile='mask'")
    if not record.has_netlist:
        # This database was exported without its netlist. The original would default to "chain"
        # and give other results, so the user is told.
        warnings.warn(
            f"{fault} replays its bit masks, since {reason}; pass profile='mask'",
            stacklevel=4,
        )
    return "mask" if reason else "chain"
