"""Read the scalars in TensorBoard's event files, with TensorBoard's own library.

Each scalar becomes a row, and its tag names its column. We read the files record by record, since
TensorBoard's `EventAccumulator` would keep only a random sample of a long run.
"""

import itertools
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from stuckat.core.errors import TableError
from stuckat.core.extras import require_extra
from stuckat.core.workers.parallel import Advance
from stuckat.core.workers.progress import print_status
from stuckat.detect.logs.cells import Column, LogFile, reading

# A record is its length (8 bytes), a checksum of that (4), its data, and a checksum of that (4).
_HEADER_BYTES, _FRAME_BYTES = 12, 16
_QUICK_BYTES = 1 << 21
_START_SCALARS = 1000  # A tag is expected to come again within this many scalars.
_PROGRESS_BYTES = 1 << 16
# Megatron-LM writes each value a second time, with the number of samples in place of the step.
_NOT_BY_STEP = re.compile(r"[ -]vs[ -](samples|tokens)")


class Scalar(NamedTuple):
    """One logged value. Its `time` is in seconds since 1970."""

    tag: str
    step: int
    value: float
    time: float


class Start(NamedTuple):
    """The time and the step of an event file's first scalar.

    The run is `from_scratch` if that step is no later than one interval of its logging.
    """

    time: float
    step: int
    from_scratch: bool


def is_event_file(path: Path) -> bool:
    """Tell whether a file is an event file, by its name, as TensorBoard does."""
    return "tfevents" in path.name and path.suffix not in (".profile-empty", ".sagemaker-uploaded")


def _check_the_rest(path: Path, offset: int, size: int) -> None:
    """Refuse a file that TensorBoard stopped reading at `offset`, unless its last record is cut.

    The library stops silently at a wrong checksum too, which would hide the rest of the run.
    """
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    with path.open("rb") as file:
        file.seek(offset)
        header = file.read(_HEADER_BYTES)
    length, checksum = (int.from_bytes(part, "little") for part in (header[:8], header[8:]))
    is_cut = masked_crc32c(header[:8]) == checksum and offset + length + _FRAME_BYTES > size
    if len(header) == _HEADER_BYTES and not is_cut:
        raise TableError(
            f"{path} is damaged from byte {offset:,} of {size:,}; copy it again, or cut it there "
            "to read what comes before"
        )


def _scalars(
    path: Path,
    advance: Advance = lambda amount: None,
    report: Callable[[str], None] = lambda message: None,
) -> Iterator[Scalar]:
    """Yield a file's scalars. `advance` is told of the bytes read, and `report` of a cut end."""
    require_extra("tensorboard", "tensorboard")
    from google.protobuf.message import DecodeError
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    size, offset, reported = path.stat().st_size, 0, 0
    # TensorBoard would take a name such as `s3://...` for a URL, which an absolute path is not.
    for record in RawEventFileLoader(str(path.absolute())).Load():
        try:
            event = Event.FromString(record)
        except DecodeError:
            raise TableError(f"{path} is not a TensorBoard event file") from None
        for value in event.summary.value:
            kind = value.WhichOneof("value")
            if kind == "simple_value":
                yield Scalar(value.tag, event.step, value.simple_value, event.wall_time)
            elif kind == "tensor" and value.metadata.plugin_data.plugin_name in ("scalars", ""):
                tensor = make_ndarray(value.tensor)
                if tensor.size == 1 and tensor.dtype != object:
                    yield Scalar(value.tag, event.step, float(tensor.item()), event.wall_time)
        offset += len(record) + _FRAME_BYTES
        if offset - reported > _PROGRESS_BYTES:
            advance(offset - reported)
            reported = offset
    if offset < size:
        _check_the_rest(path, offset, size)
        report(f"{path}: the last record is cut short, and is left out")


def start_of(path: Path) -> Start | None:
    """Say how an event file begins, or return None if it holds no scalars."""
    # Lightning begins every file with a placeholder for its table of hyperparameters, at step 0.
    scalars = (scalar for scalar in _scalars(path) if scalar.tag != "hp_metric")
    if (first := next(scalars, None)) is None:
        return None
    following = itertools.islice(scalars, _START_SCALARS)
    steps = (scalar.step for scalar in following if scalar.tag == first.tag)
    return Start(first.time, first.step, 2 * first.step <= next(steps, 0))


def goes_past(path: Path, step: int) -> bool:
    """Tell whether an event file has a scalar from after a step."""
    return any(
        scalar.step > step and not _NOT_BY_STEP.search(scalar.tag) for scalar in _scalars(path)
    )


def open_events(path: Path, files: Sequence[Path]) -> LogFile:
    """Open the event files of one run.

    Args:
        path: What messages call the run.
        files: Its event files, from the oldest to the newest.

    Raises:
        TableError: A file is damaged, or none holds a scalar.
        ToolError: TensorBoard is not installed.
    """
    rows: dict[str, array[int]] = defaultdict(lambda: array("q"))
    values, steps = array("d"), array("d")
    with reading(path, sum(file.stat().st_size for file in files), _QUICK_BYTES) as advance:
        for file in files:
            for tag, step, value, _ in _scalars(file, advance, print_status):
                rows[tag].append(len(values))
                values.append(value)
                steps.append(step)
    all_steps, all_values = np.array(steps), np.array(values)
    for tag in list(filter(_NOT_BY_STEP.search, rows)):
        all_steps[rows.pop(tag)] = np.nan
    if not rows:
        raise TableError(f"{path} holds no scalars")
    return LogFile(
        path=path,
        names=list(rows),
        column=lambda tag: Column(np.array(rows[tag]), pa.array(all_values[rows[tag]])),
        row_numbers=np.arange(len(values)) + 1,
        row_word="scalar",
        steps=all_steps,
        step_name="step",
    )
