"""Examine files of evidence, and put together a verdict on each device that recorded some.

The files of one device pool their evidence. `stuckat screen` prints the returned data, as text or
as JSON.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stuckat.core.dtypes import FORMAT_OF
from stuckat.core.workers.progress import progress
from stuckat.detect.checks.products import Product
from stuckat.detect.evidence.dot_products import MAX_LENGTH, DotProduct, dot_products_of, grouped
from stuckat.detect.evidence.files import read_evidence
from stuckat.detect.evidence.header import Recording
from stuckat.detect.evidence.judging import Judgement, Window, expected_at, judged, wrong_positions
from stuckat.detect.evidence.positions import pattern_of
from stuckat.detect.evidence.replay import (
    OTHER_ERRORS,
    REPLAY_RESULTS,
    RIGHT,
    SAME_ERRORS,
    Kernel,
    replayed,
)
from stuckat.detect.evidence.saving import identity_of
from stuckat.detect.evidence.stages import (
    ROUNDS,
    Groups,
    best_match,
    candidates_for,
    cross_checked,
    ranking_of,
)
from stuckat.detect.screening.circuits import why_not_screenable
from stuckat.detect.screening.confidence import PERMANENT_MODELS
from stuckat.detect.screening.vectors import Indices
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel
from stuckat.signatures_db.storage.record import UnitRecord

WRONG, NOT_WRONG, NOT_JUDGED, NOT_RANKED = "wrong", "not wrong", "not judged", "not ranked"
_MAX_LISTED = 16  # A verdict lists at most this many of a window's wrong outputs.
_MAX_KEPT_POSITIONS = 4096


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class WrongWindow:
    """Where to find a matmul with wrong outputs again, so that its tensors need not be kept.

    Attributes:
        path: Its file.
        index: Its index among the file's windows.
        length: The length of its dot products.
        shape: The whole matmul's (batch, m, n).
        positions: The (matrix, row, column) of its wrong outputs, or of a sample of them.
    """

    path: Path
    index: int
    length: int
    shape: tuple[int, int, int]
    positions: Indices


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Examination:
    """What one file showed.

    Attributes:
        recording: Its alarm and its device.
        summary: Its entry in the verdict.
        wrong_windows: Its matmuls with wrong outputs.
    """

    recording: Recording
    summary: dict[str, Any]
    wrong_windows: list[WrongWindow]


def _sample_of(positions: Indices) -> Indices:
    """Keep the first positions, which show neighbours, and a few from all over the window."""
    half = _MAX_KEPT_POSITIONS // 2
    return np.concatenate([positions[:half], positions[half :: len(positions) // half + 1]])


def _listed_outputs(
    window: Window, judgement: Judgement, positions: Indices
) -> list[dict[str, Any]]:
    rows, columns = judgement.wrong.nonzero()[:_MAX_LISTED].T
    values, expected = window.result[rows, columns], expected_at(window, rows, columns).values
    return [
        {"matrix": matrix, "row": row, "column": column, "value": value, "expected": right_value}
        for (matrix, row, column), value, right_value in zip(
            positions[:_MAX_LISTED].tolist(), values.tolist(), expected.tolist(), strict=True
        )
    ]


def _most_telling_replay(windows: Sequence[dict[str, Any]]) -> str:
    """Sum up some windows' replays. Being right where the recorded device was right says little."""
    wrong = any(window["wrong_outputs"] for window in windows)
    results: list[str] = [
        window["replay"]
        for window in windows
        if window["wrong_outputs"] or window["replay"] != RIGHT or not wrong
    ]
    return max(results, key=REPLAY_RESULTS.index)


def examined(path: Path, kernel: Kernel, device: torch.device) -> Examination:
    """Judge one file's windows in FP64, and replay them with `kernel` on `device`."""
    evidence, wrong_windows = read_evidence(path), []
    windows: list[dict[str, Any]] = []
    for index, window in enumerate(evidence.windows):
        judgement = judged(window)
        replay = replayed(window, judgement, kernel, device)
        positions = wrong_positions(window, judgement).numpy()
        windows.append(
            {
                "kind": "matmul" if isinstance(window, Product) else f"attention {window.target}",
                "dtype": FORMAT_OF[window.result.dtype],
                "outputs": judgement.wrong.numel(),
                "wrong_outputs": len(positions),
                "unjudged_outputs": judgement.unjudged,
                "worst": judgement.worst,
                "positions": _listed_outputs(window, judgement, positions),
                "replay": replay.result,
                "wrong_in_replay": replay.wrong_outputs,
                "note": replay.note,
            }
        )
        if len(positions) and isinstance(window, Product):
            wrong_windows.append(
                WrongWindow(
                    path=path,
                    index=index,
                    length=window.a.shape[1],
                    shape=window.shape,
                    positions=_sample_of(positions),
                )
            )
    recording = evidence.recording
    counts = ("outputs", "wrong_outputs", "unjudged_outputs")
    alarm = ("step", "rank", "check", "layer", "phase", "score", "torch")
    summary = {
        "path": str(path),
        **{key: getattr(recording, key) for key in alarm},
        **{key: sum(window[key] for window in windows) for key in counts},
        "replay": _most_telling_replay(windows),
        "windows": windows,
    }
    return Examination(recording=recording, summary=summary, wrong_windows=wrong_windows)


def dot_products_in(windows: Sequence[WrongWindow]) -> Groups:
    """Choose the dot products to simulate for one device, by reading its wrong windows again."""
    read = functools.lru_cache(maxsize=1)(read_evidence)

    def dot_products(window: WrongWindow) -> Iterator[DotProduct]:
        alike = np.concatenate(
            [other.positions for other in windows if other.shape == window.shape]
        )
        in_matrix = _sample_of(alike[alike[:, 0] == window.positions[0, 0], 1:])
        product = read(window.path).windows[window.index]
        assert isinstance(product, Product)
        return dot_products_of(product, in_matrix)

    short = [window for window in windows if window.length <= MAX_LENGTH]
    return grouped(map(dot_products, sorted(short, key=lambda window: window.length)))


def fitting_units(records: Sequence[UnitRecord], groups: Groups) -> list[UnitRecord]:
    """Keep the arithmetic units whose operands have a format that these dot products fit."""
    formats = {fmt for group in groups for item in group for fmt in item.formats}
    return [
        record
        for record in records
        if record.info["format"] in formats and not why_not_screenable(record)
    ]


def _ranking(
    windows: Sequence[WrongWindow],
    records: Sequence[UnitRecord],
    model: FaultModel,
    *,
    named: bool,
    neighbours: bool,
) -> dict[str, Any]:
    groups = dot_products_in(windows)
    records = records if named else fitting_units(records, groups)
    kinds = [item.is_wrong for group in groups for item in group]
    ranking = {
        "fault_model": model.name,
        "units": [record.info["unit"] for record in records],
        "wrong_dot_products": kinds.count(True),
        "right_dot_products": kinds.count(False),
        "confidence": NOT_RANKED,
        "note": "",
        "stages": [],
        "signatures": [],
    }
    if not windows:
        return ranking | {"note": "Only a matmul's wrong outputs can be traced to a stage."}
    if not groups:
        return ranking | {"note": f"Dot products of over {MAX_LENGTH:,} terms are not simulated."}
    if not records:
        return ranking | {"note": "No unit has the operands' format; name one with --unit."}

    def ranked(among: FaultModel) -> dict[str, Any]:
        with progress(f"simulating {among} faults", ROUNDS * len(records)) as advance:
            candidates = candidates_for(records, groups, advance, among)
        return ranking_of(candidates, groups, neighbours=neighbours)

    ranking |= ranked(model)
    if best_match(ranking) == 1:
        return ranking
    rivals = {other: ranked(other) for other in PERMANENT_MODELS if other != model}
    return cross_checked(ranking, rivals, groups)


def _result_of(windows: Sequence[dict[str, Any]]) -> str:
    """Sum up a device's windows. One in which nothing was judged may be the one that was wrong."""
    if any(window["wrong_outputs"] for window in windows):
        return WRONG
    is_blind = any(window["unjudged_outputs"] == window["outputs"] for window in windows)
    return NOT_JUDGED if is_blind else NOT_WRONG


def _conclusion(result: str, replay: str, replayer: str, *, is_same_device: bool) -> str:
    """Say what the recorded results and the replay on the device `replayer` mean together."""
    if result != WRONG:
        first = (
            "The recorded device was not wrong: no output is further off than rounding allows. "
            "That does not clear it, since a marginal or transient fault may have struck the "
            "check's own arithmetic."
        )
        if result == NOT_JUDGED:
            first = "The recorded device may have been wrong: a whole window cannot be judged."
        return (
            f"{first} But {replayer} is wrong in the replay." if replay == OTHER_ERRORS else first
        )
    if is_same_device:
        meanings = {
            RIGHT: "It is right in the replay, but that does not clear it. This fits a marginal or "
            "transient fault, or one in a unit or a kernel that the replay did not use.",
            SAME_ERRORS: "It makes the same errors in the replay. Replay on another device to tell "
            "hardware from software.",
            OTHER_ERRORS: "It is wrong in the replay too, with other errors. This fits a marginal "
            "defect, or a replay that used its units in another way.",
        }
    else:
        meanings = {
            RIGHT: f"In the replay {replayer} is right, which points at the recorded hardware. "
            "Its fault may be permanent, marginal or transient.",
            SAME_ERRORS: f"In the replay {replayer} makes the same errors, which points at a cause "
            "that both share, such as their software.",
            OTHER_ERRORS: f"In the replay {replayer} is wrong too, with other errors.",
        }
    return f"The recorded device was wrong. {meanings.get(replay, 'Nothing was replayed.')}"


def _device_key(recording: Recording) -> tuple[object, ...]:
    # Ranks on one machine may each call another device "cpu".
    if recording.device_id:
        return (recording.device_id,)
    return recording.host, recording.device, recording.device_name, recording.rank


def verdicts_on(
    examinations: Sequence[Examination],
    records: Sequence[UnitRecord],
    replay_device: torch.device | None,
    *,
    named: bool,
    model: FaultModel = STUCK_AT,
) -> list[dict[str, Any]]:
    """Pool the files of each recorded device, and return a verdict on each, as data for JSON.

    Args:
        examinations: The files.
        records: The units whose faults may be the cause.
        replay_device: The device of the replay, or None if that was a simulated chip.
        named: Whether the user named the units. If not, only those that fit the operands are tried.
        model: The faults among which to rank the stages.
    """
    by_device = defaultdict(list)
    for examination in examinations:
        by_device[_device_key(examination.recording)].append(examination)
    verdicts, here = [], identity_of(replay_device) if replay_device else None
    for files in by_device.values():
        recording, summaries = files[0].recording, [file.summary for file in files]
        names = ("host", "device", "device_name", "device_id")
        identity = {key: getattr(recording, key) for key in names}
        compared = ("device_id",) if recording.device_id else names
        is_same = here is not None and all(here[key] == identity[key] for key in compared)
        entries = [entry for file in summaries for entry in file["windows"]]
        result, replay = _result_of(entries), _most_telling_replay(entries)
        replayer = str(replay_device or "the simulated chip")
        windows = [window for file in files for window in file.wrong_windows]
        pattern = pattern_of([window.positions for window in windows]) if windows else None
        neighbours = pattern is not None and pattern.neighbours
        verdicts.append(
            {
                **identity,
                "rank": recording.rank,
                "result": result,
                "replay": replay,
                "conclusion": _conclusion(result, replay, replayer, is_same_device=is_same),
                "files": summaries,
                "pattern": pattern and dataclasses.asdict(pattern) | {"summary": str(pattern)},
                "ranking": _ranking(windows, records, model, named=named, neighbours=neighbours)
                if result == WRONG
                else None,
            }
        )
    return verdicts
