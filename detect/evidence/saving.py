"""Save the evidence of one alarm, from within the program that raised it.

The file holds what the device computed, and all that is needed to judge it somewhere else.
`files.py` defines the format.
"""

import itertools
import platform
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stuckat.detect.checks.products import Product
from stuckat.detect.evidence.files import SUFFIX, Evidence, write_evidence
from stuckat.detect.evidence.header import MAX_TEXT_CHARS, Recording, is_too_large
from stuckat.detect.evidence.judging import Window, judged, part_of, wrong_positions

_MAX_POSITIONS = 1 << 16  # A file lists at most this many wrong outputs of each window.


def identity_of(device: torch.device) -> dict[str, str]:
    """Describe a device of this machine, by the fields of a `Recording` that do so."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, uuid = properties.name, str(properties.uuid)
    elif device.type == "cpu":
        name, uuid = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}", ""
    else:
        name, uuid = device.type, ""
    return {"host": platform.node(), "device": str(device), "device_name": name, "device_id": uuid}


def _on_cpu(window: Window) -> Window:
    fields = window._asdict().items()
    moved: dict[str, Any] = {
        name: value.detach().cpu() for name, value in fields if isinstance(value, Tensor)
    }
    return window._replace(**moved)


def _within_limits(window: Window) -> Window:
    """Cut a matmul that is too large for a file down to its part with the most wrong outputs."""
    if not isinstance(window, Product):
        return window
    rows, columns = height, width = window.result.shape
    while rows * columns > 1 and is_too_large(rows, columns, window.a.shape[1]):
        rows, columns = (-(-rows // 2), columns) if rows > columns else (rows, -(-columns // 2))
    if (rows, columns) == (height, width):
        return window
    parts = (
        part_of(window, slice(row, row + rows), slice(column, column + columns))
        for row, column in itertools.product(range(0, height, rows), range(0, width, columns))
    )
    return max(parts, key=lambda part: int(judged(part).wrong.sum()))


def save_evidence(
    folder: Path,
    computed: Sequence[Window],
    *,
    step: int,
    rank: int,
    check: str,
    layer: str | None,
    phase: str | None,
    score: float,
) -> Path:
    """Write one alarm's evidence to a new file, atomically, and return the file's path.

    Call this within `bypass_interception`, so that no handler sees its FP64 matmuls.

    Args:
        folder: Where the file goes. It is made if need be, and many processes may share it.
        computed: What the device computed for the check, as it was when the check ran.
        step: The step of the alarm.
        rank: The rank of this process.
        check: The check that raised the alarm.
        layer: The layer whose operation it checked, if any.
        phase: That operation's phase, if any.
        score: The check's score.

    Raises:
        OSError: The file cannot be written.
        EvidenceError: The evidence is past the format's limits.
    """
    recording = Recording(
        step=step,
        rank=rank,
        check=check,
        layer=layer and layer[:MAX_TEXT_CHARS],
        phase=phase,
        score=score,
        torch=str(torch.__version__),
        **identity_of(computed[0].result.device),
    )
    with torch.no_grad():
        windows = [_within_limits(_on_cpu(window)) for window in computed]
        positions = [wrong_positions(window, judged(window))[:_MAX_POSITIONS] for window in windows]
    # The random part keeps apart the files of restarted runs, and of several alarms in one step.
    name = f"step{step:08d}-rank{rank}-{re.sub(r'[^a-z]', '_', check)}-{secrets.token_hex(6)}"
    path = folder / f"{name}{SUFFIX}"
    write_evidence(path, Evidence(recording=recording, windows=windows, positions=positions))
    return path
