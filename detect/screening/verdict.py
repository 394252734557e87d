"""Screening a device with one unit's vectors, and what that showed."""

import dataclasses
import re
from typing import Any

import numpy as np
import torch
from torch import nn

from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.core.workers.parallel import Advance
from stuckat.detect.screening.device import Readings, run_vectors
from stuckat.detect.screening.diagnosis import Diagnoser
from stuckat.detect.screening.dictionary import Dictionary

PASSED, FAILED, DIFFERS, SKIPPED = "passed", "failed", "differs", "skipped"
_MOST_LISTED = 64
_UNSUPPORTED = re.compile(r"(not|only|un) ?(supported|implemented)|not.support|primitive", re.I)


def _suspects(dictionary: Dictionary, readings: Readings, most: int) -> dict[str, Any]:
    """Diagnose the position with the most wrong values."""
    position = max(readings.values, key=lambda each: readings.counts[each])
    wrong = readings.counts > 0
    neighbours = bool((wrong[1:] & wrong[:-1]).any() or (wrong[:, 1:] & wrong[:, :-1]).any())
    diagnoser = Diagnoser(dictionary, readings.usual, readings.judged)
    faults, stages = diagnoser.ranked(readings.values[position], spread=neighbours, most=most)
    return {
        "diagnosed": list(position),
        "stages": list(map(dataclasses.asdict, stages)),
        "signatures": list(map(dataclasses.asdict, faults)),
    }


def screened(
    dictionary: Dictionary,
    matmul: nn.Module,
    device: torch.device,
    size: int,
    most: int = 5,
    advance: Advance = lambda _: None,
) -> dict[str, Any]:
    """Give the verdict, as plain data."""
    verdict: dict[str, Any] = {
        "unit": dictionary.unit,
        "result": SKIPPED,
        "vectors": len(dictionary.vectors),
        "wrong_positions": 0,
        "note": "",
        "positions": [],
        "diagnosed": None,
        "stages": [],
        "signatures": [],
    }
    try:
        with torch.no_grad():
            readings = run_vectors(dictionary, matmul, device, size, advance)
    except torch.OutOfMemoryError:
        raise OptionError(f"{device} is out of memory; give a smaller --size") from None
    except (RuntimeError, ValueError) as error:
        reason, fmt = str(error).partition("\n")[0][:160], dictionary.arithmetic.operand.name
        if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(reason):
            return verdict | {"note": f"{device} has no {fmt} matmul: {reason}"}
        raise CheckFailedError(f"{device} raised an error in a {fmt} matmul: {reason}") from None
    wrong, notes = np.flatnonzero(readings.counts), []
    if unjudged := int((~readings.judged).sum()):
        notes.append(f"{unjudged} vectors had no majority")
    if len(wrong) == size * size:
        notes.append("every position is wrong: a shared fault, or a kernel that sums narrowly")
    uneven = DIFFERS if len(wrong) or unjudged else PASSED
    result = FAILED if readings.known_wrong.any() else uneven
    verdict |= {"result": result, "wrong_positions": len(wrong), "note": "; ".join(notes)}
    if len(wrong):
        verdict["positions"] = [
            {"row": at // size, "column": at % size, "wrong_vectors": int(readings.counts.flat[at])}
            for at in wrong[:_MOST_LISTED].tolist()
        ]
        verdict |= _suspects(dictionary, readings, most)
    return verdict
