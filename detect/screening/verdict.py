"""Screen a device with one unit's vectors, and say what that showed.

A unit is a hardware design, such as `fma_bf16`. Its vectors are dot products that were chosen to
expose its faults, and every position of a matmul's output computes each of them.

`screened` runs the vectors with `device.py`, decides the result, and has `diagnosis.py` explain the
errors. `stuckat screen` prints the returned `dict`, as a table or as JSON.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import nn

from stuckat.core.chip import Chip
from stuckat.core.errors import OptionError
from stuckat.core.workers.parallel import Advance
from stuckat.detect.screening.confidence import NO_MATCH, UNCLEAR, confidence_in, exact_matches
from stuckat.detect.screening.device import run_vectors, why_unsupported
from stuckat.detect.screening.diagnosis import Diagnoser
from stuckat.detect.screening.dictionary import FaultDictionary
from stuckat.detect.screening.repeats import MOVE, VARY, Runs, combined, duty_limits
from stuckat.detect.screening.vectors import differ

PASSED, FAILED, DIFFERS, SKIPPED = "passed", "failed", "differs", "skipped"
_MAX_LISTED = 64  # A verdict lists at most this many of the wrong positions.


def _suspects(dictionary: FaultDictionary, runs: Runs, most: int) -> dict[str, Any]:
    """Diagnose the errors, and return entries for the verdict."""
    readings, position = runs.readings, None
    if runs.errors in (MOVE, VARY):
        # The fault may just not have acted where a result is right, so that is no evidence.
        values, judged = runs.pooled, readings.judged & differ(runs.pooled, readings.usual)
    else:
        position = max(readings.values, key=lambda candidate: readings.counts[candidate])
        values, judged = readings.values[position], readings.judged
    wrong = readings.counts > 0
    neighbours = bool((wrong[1:] & wrong[:-1]).any() or (wrong[:, 1:] & wrong[:, :-1]).any())
    diagnoser = Diagnoser.of_dictionary(dictionary, readings.usual, judged)
    faults, stages = diagnoser.ranked(values, spread=neighbours, most=most)
    if position:
        first_stage = stages[0].stage if stages else None
        confidence = confidence_in(first_stage, exact_matches(dictionary, readings, values))
    else:
        confidence = {
            "confidence": UNCLEAR if stages else NO_MATCH,
            "confidence_note": "Errors that do not repeat cannot settle the stage.",
        }
    return {
        **confidence,
        "diagnosed": position and list(position),
        "stages": list(map(dataclasses.asdict, stages)),
        "signatures": list(map(dataclasses.asdict, faults)),
    }


def screened(
    dictionary: FaultDictionary,
    matmul: nn.Module,
    device: torch.device,
    size: int,
    most: int = 5,
    advance: Advance = lambda _: None,
    *,
    runs: int = 1,
    chip: Chip | None = None,
) -> dict[str, Any]:
    """Run one unit's vectors on a device, and return the verdict as data that JSON can hold.

    Args:
        dictionary: The unit's vectors and faults.
        matmul: A `Matmul`, which may have a fault injected.
        device: The device to test.
        size: The rows and columns of each matmul's output.
        most: How many likely stages, and how many likely faults, to list.
        advance: Is called with 1 after each vector, to show progress.
        runs: How many times to run each vector.
        chip: The layout that the device is taken to have, for the verdict's `duty`.

    Returns:
        The verdict. Its `result` is `FAILED` if some position was wrong on a vector with a known
        result (one on which all healthy devices agree). It is `DIFFERS` if positions disagree only
        on other vectors, which a kernel that sums some positions in another order can also cause.
        It is `SKIPPED` if the device has no matmul for the format, and `PASSED` otherwise.

    Raises:
        OptionError: The device ran out of memory.
        CheckFailedError: A matmul raised any other error.
    """
    verdict: dict[str, Any] = {
        "unit": dictionary.unit,
        "fault_model": dictionary.model.name,
        "result": SKIPPED,
        "vectors": len(dictionary.vectors),
        "runs": runs,
        "coverage": {"faults": len(dictionary.faults), "exposed": int(dictionary.exposed.sum())},
        "duty": None,
        "errors": None,
        "wrong_positions": 0,
        "note": "",
        "positions": [],
        "diagnosed": None,
        "confidence": None,
        "confidence_note": "",
        "exact_matches": [],
        "stages": [],
        "signatures": [],
    }
    try:
        with torch.no_grad():
            all_runs = combined(
                run_vectors(dictionary, matmul, device, size, advance) for _ in range(runs)
            )
    except torch.OutOfMemoryError:
        raise OptionError(f"{device} is out of memory; give a smaller --size") from None
    except (RuntimeError, ValueError) as error:
        return verdict | {
            "note": why_unsupported(error, device, dictionary.arithmetic.operand.name)
        }
    readings = all_runs.readings
    wrong, notes = np.flatnonzero(readings.counts), []
    if unjudged := int((~readings.judged).sum()):
        notes.append(f"{unjudged} vectors had no majority")
    if unsteady := int(all_runs.unsteady.sum()):
        notes.append(f"the majority changed between runs on {unsteady} vectors")
    if len(wrong) == size * size:
        notes.append(
            "every position is wrong, so either all share a fault, or the kernel keeps too few "
            "bits of its sums"
        )
    if readings.known_wrong.any():
        result = FAILED
    elif len(wrong) or unjudged or unsteady:
        result = DIFFERS
    else:
        result = PASSED
    verdict |= {"result": result, "wrong_positions": len(wrong), "note": "; ".join(notes)}
    verdict["errors"] = all_runs.errors
    if result == PASSED:
        verdict["duty"] = duty_limits(dictionary, chip or Chip(), size, runs)
    if len(wrong):
        verdict["positions"] = [
            {
                "row": index // size,
                "column": index % size,
                "wrong_vectors": int(readings.counts.flat[index]),
            }
            for index in wrong[:_MAX_LISTED].tolist()
        ]
        verdict |= _suspects(dictionary, all_runs, most)
    return verdict
