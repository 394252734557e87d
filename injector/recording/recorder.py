"""Recording the operands of a PyTorch model's matmuls as a trace."""

import numbers
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from stuckat.core.errors import OptionError
from stuckat.core.files.atomic import check_writable
from stuckat.core.seeds import check_seed
from stuckat.core.trace import MAX_TILES, PHASES, Trace, TraceError, read_trace, write_trace
from stuckat.injector.recording.trace_sample import Reservoir
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.labels import Label
from stuckat.intercept.layers import without_fast_path
from stuckat.intercept.matmuls import Matmul, UnreachableError
from stuckat.intercept.steps import Optimizers, StepCounter
from stuckat.intercept.torch_internals import in_backward


class UnrecordedWarning(UserWarning):
    """Some matmul-like operations of the run are missing from its trace."""


@dataclass(slots=True, kw_only=True)
class Recording:
    """What `record` has seen. `steps` and `trace` are set when the block ends."""

    path: Path
    macs: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PHASES, 0))  # by phase
    unrecorded: Counter[str] = field(default_factory=Counter)  # calls, by operation and reason
    steps: int = 0
    trace: Trace | None = None


@contextmanager
def record(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    optimizer: Optimizers = None,
    tiles: int = 512,
    seed: int = 0,
    description: str = "",
) -> Iterator[Recording]:
    """Sample the matmuls that run inside the block, and write a trace if it ends without an error.

    Each tile is an independent draw in which every multiply-accumulate is equally likely, so any
    prefix of the trace is a fair sample. Steps, layers and phases are those of `inject`'s events.

    Recording changes no tensor and draws from no global generator, so training stays bit-identical.
    Only `nn.Transformer` layers and `nn.MultiheadAttention` lose their fast path for inference.
    Operations whose matmuls cannot be read are named in an `UnrecordedWarning`.

    Args:
        model: The model, compiled or not.
        path: Where to write the trace. An existing file is replaced only if it is a trace.
        optimizer: One optimizer or a list, whose steps number the tiles. Without one, each
            outermost call of the model or of a part of it is a step.
        tiles: How many tiles to keep.
        seed: Decides which.
        description: Is stored with the trace.

    Raises:
        OptionError: On entry, for a bad option.
        TraceError: On entry for a bad path, and on exit if nothing was recorded.
    """
    steps = StepCounter(model, optimizer)
    _check_options(tiles, seed, description)
    recording = Recording(path=_writable(Path(path)))
    reservoir = Reservoir(int(tiles), int(seed))
    with without_fast_path(), steps.attached(_Recorder(recording, steps, reservoir)):
        yield recording
    recording.steps = steps.count
    missed = "; ".join(f"{calls:,} x {what}" for what, calls in recording.unrecorded.items())
    if not reservoir.macs:
        why = (
            f"these operations are out of reach: {missed}"
            if missed
            else "no matmul ran; run the model inside the `with` block, on the same thread"
        )
        raise TraceError(f"nothing was recorded for {path}, because {why}")
    recording.trace = write_trace(_writable(recording.path), reservoir.columns(), description)
    if missed:
        warnings.warn(f"{path} leaves out {missed}", UnrecordedWarning, stacklevel=3)


def _check_options(tiles: object, seed: object, description: object) -> None:
    whole = isinstance(tiles, numbers.Integral) and not isinstance(tiles, bool)
    if not whole or tiles not in range(1, MAX_TILES + 1):
        raise OptionError(f"tiles must be a whole number from 1 to {MAX_TILES:,}, not {tiles!r}")
    check_seed(seed)
    if not isinstance(description, str):
        raise OptionError(f"description must be text, not {type(description).__name__}")


def _writable(path: Path) -> Path:
    """Refuse now what would fail after training. The result outlasts a change of folder."""
    try:
        target = path.resolve()
        if target.exists():
            read_trace(path)
            target.open("rb+").close()
        check_writable(target)
    except TraceError as error:
        raise TraceError(
            f"{path} exists and is not a readable trace; remove it, or choose another path"
        ) from error
    except OSError as error:
        raise TraceError(f"cannot write {path}: {error.strerror}") from None
    return target


class _Recorder(Handler):
    """Offers every matmul to the reservoir."""

    stage, reads_matmuls = Stage.OBSERVE, True

    def __init__(self, recording: Recording, steps: StepCounter, reservoir: Reservoir) -> None:
        self._recording, self._steps, self._reservoir = recording, steps, reservoir
        self._thread = threading.get_ident()

    def _counts(self, label: Label) -> bool:
        """Another thread's own work, such as a data loader's, would come in no fixed order."""
        return not label.is_foreign or threading.get_ident() == self._thread or in_backward()

    def wants(self, module: nn.Module | None) -> bool:
        return True

    def wants_attention(self, label: Label) -> bool:
        return True

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        if why_opaque:
            self._recording.unrecorded[f"a compiled graph ({why_opaque})"] += 1

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        assert label.layer is not None
        assert label.phase is not None
        macs, step = self._recording.macs, self._steps.step_of(label)
        for matmul in matmuls if self._counts(label) else ():
            self._reservoir.offer(matmul, step=step, layer=label.layer, phase=label.phase)
            macs[label.phase] = macs.get(label.phase, 0) + matmul.macs

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        if self._counts(label):
            self._recording.unrecorded[f"{name} ({reason})"] += 1
