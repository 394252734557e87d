"""`record`, which samples the operands of a model's matmuls and saves them as a trace.

`stuckat.intercept` reports each matmul, and a `Reservoir` keeps a sample of small pieces of their
operands, called tiles. The trace is the file of those tiles. `stuckat extract --stimulus` reads it,
so that faults are simulated on the operands of the user's own model.
"""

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
from stuckat.intercept.handler import AttentionNeeds, Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.layers import without_fast_path
from stuckat.intercept.matmuls import Matmul, UnreachableError
from stuckat.intercept.steps import Optimizers, StepCounter
from stuckat.intercept.torch_internals import in_backward


class UnrecordedWarning(UserWarning):
    """Some matmul-like operations of the run are missing from its trace."""


@dataclass(slots=True, kw_only=True)
class Recording:
    """What a `record` block has seen.

    Attributes:
        path: The trace's absolute path.
        macs: The number of multiply-accumulates so far, by phase.
        unrecorded: The number of calls of each operation that could not be read. A key has the form
            "name (reason)".
        steps: The number of steps. It is set when the block ends.
        trace: The trace that was written, or None until the block ends.
    """

    path: Path
    macs: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PHASES, 0))
    unrecorded: Counter[str] = field(default_factory=Counter)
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
    """Sample the matmuls that run within a `with` block, and save them as a trace.

    Pass the trace to `stuckat extract --stimulus` to get signatures for your model's own operands.
    It is written only if the block ends without an error.

    A trace is made of *tiles*. A tile of `A @ B` holds 4 rows of A and 4 columns of B, over 64
    positions of the inner dimension, and the 16 partial sums over all the earlier positions. Each
    tile is an independent draw in which every multiply-accumulate is equally likely, so any prefix
    of the trace is a fair sample. Attention and convolutions are included. A tile is stored with
    its matmul's step, layer and phase, as `inject` would report them.

    Recording changes no tensor and uses no global random generator, so training stays
    bit-identical. The only difference is that `nn.Transformer` layers and `nn.MultiheadAttention`
    do not take their fused path for inference. Memory does not grow with the run. An
    `UnrecordedWarning` names any operation whose matmuls could not be read, such as a fused LSTM.

    Args:
        model: The model, compiled or not. Other matmuls in the block are sampled too, under the
            layer name "<outside>".
        path: Where to write the trace, as an Arrow file. An existing file is replaced only if it is
            a trace. In distributed training, give each rank its own path.
        optimizer: One optimizer or a list. A step ends when each has stepped. Without one, each
            outermost call of the model or of a submodule is a step.
        tiles: How many tiles to keep, from 1 to 65,536.
        seed: Decides which tiles are kept.
        description: Free text that is stored in the trace, such as the names of the model and data.

    Yields:
        A summary, with the trace's `path`, the `macs` (multiply-accumulates) of each phase, and the
        `unrecorded` operations. When the block ends, it also has the number of `steps` and the
        `trace`.

    Raises:
        OptionError: On entry, if an option is out of range.
        TraceError: On entry, if `path` cannot be written or holds another kind of file. On exit, if
            no matmul was recorded.
    """
    steps = StepCounter(model, optimizer)
    _check_options(tiles, seed, description)
    recording = Recording(path=_checked_path(Path(path)))
    reservoir = Reservoir(int(tiles), int(seed))
    with without_fast_path(), steps.attached(_Recorder(recording, steps, reservoir)):
        yield recording
    recording.steps = steps.count
    missed = "; ".join(
        f"{calls:,} x {operation}" for operation, calls in recording.unrecorded.items()
    )
    if not reservoir.macs:
        why = (
            f"these operations are out of reach: {missed}"
            if missed
            else "no matmul ran; run the model inside the `with` block, on the same thread"
        )
        raise TraceError(f"nothing was recorded for {path}, because {why}")
    recording.trace = write_trace(_checked_path(recording.path), reservoir.columns(), description)
    if missed:
        warnings.warn(f"{path} leaves out {missed}", UnrecordedWarning, stacklevel=3)


def _check_options(tiles: object, seed: object, description: object) -> None:
    is_whole = isinstance(tiles, numbers.Integral) and not isinstance(tiles, bool)
    if not is_whole or tiles not in range(1, MAX_TILES + 1):
        raise OptionError(f"tiles must be a whole number from 1 to {MAX_TILES:,}, not {tiles!r}")
    check_seed(seed)
    if not isinstance(description, str):
        raise OptionError(f"description must be text, not {type(description).__name__}")


def _checked_path(path: Path) -> Path:
    """Check that a trace may be written at a path, so that a long run does not fail at its end.

    The path is returned absolute, in case the working directory changes during the run.
    """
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

    stage, reads_matmuls = HandlerOrder.OBSERVE, True

    def __init__(self, recording: Recording, steps: StepCounter, reservoir: Reservoir) -> None:
        self._recording, self._steps, self._reservoir = recording, steps, reservoir
        self._thread = threading.get_ident()

    def _is_recorded(self, label: Label) -> bool:
        """Tell whether a matmul belongs in the trace.

        A matmul is left out if it runs on another thread and uses nothing from the model, as in a
        data loader. Such matmuls come in no fixed order, so the trace would not be reproducible.
        """
        return not label.is_foreign or threading.get_ident() == self._thread or in_backward()

    def wants(self, module: nn.Module | None) -> bool:
        return True

    def attention_needs(self, label: Label) -> AttentionNeeds:
        return AttentionNeeds()

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        if why_opaque:
            self._recording.unrecorded[f"a compiled graph ({why_opaque})"] += 1

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        assert label.layer is not None
        assert label.phase is not None
        if not self._is_recorded(label):
            return
        macs, step = self._recording.macs, self._steps.step_of(label)
        for matmul in matmuls:
            self._reservoir.offer(matmul, step=step, layer=label.layer, phase=label.phase)
            macs[label.phase] = macs.get(label.phase, 0) + matmul.macs

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        if self._is_recorded(label):
            self._recording.unrecorded[f"{name} ({reason})"] += 1
