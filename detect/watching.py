"""`watch`, which checks its options and attaches a `Monitor` to a model."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from torch import nn

from stuckat.core.errors import OptionError
from stuckat.core.seeds import check_seed
from stuckat.core.validation import WholeNumber, validated
from stuckat.detect.alarm import Alarm
from stuckat.detect.checks.budget import DEFAULT_UNITS, budget_of
from stuckat.detect.checks.names import CHECKPOINTING, DEFAULT, RERUN, WEIGHTS
from stuckat.detect.monitor import LOSS, Choice, Monitor
from stuckat.detect.statistics.detector import Detector
from stuckat.detect.statistics.signals import SIGNALS
from stuckat.intercept.steps import Optimizers, StepCounter


def _evidence_folder(evidence: object) -> Path | None:
    """Make the folder for evidence now, so that a bad path is not first noticed at an alarm."""
    if evidence is None:
        return None
    if not isinstance(evidence, str | os.PathLike):
        raise OptionError(f"evidence must be the path of a folder, not {type(evidence).__name__}")
    folder = Path(evidence).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(f"cannot make the folder {folder} for evidence: {error}") from None
    if not os.access(folder, os.W_OK):
        raise OptionError(f"cannot write evidence into {folder}; choose another folder")
    return folder


def watch(
    model: nn.Module,
    optimizer: Optimizers = None,
    detectors: Choice | Sequence[Choice] = DEFAULT,
    *,
    on_alarm: Callable[[Alarm], object] | None = None,
    seed: int = 0,
    first_step: int = 0,
    budget: int | None = None,
    units: int = DEFAULT_UNITS,
    evidence: str | os.PathLike[str] | None = None,
    rerun_every: int | None = None,
) -> Monitor:
    """Attach detectors to a model, and raise an alarm when its computation goes wrong.

    The default detectors are checks, which need no calibration. They change no bit of the model's
    results. In distributed training, call this on every rank. Only `"rerun"` communicates.

    These are the checks, and what each does in every step. All but `"recompute"` and `"rerun"` run
    by default.

    - `"probe"` runs an extra matmul whose right answer is known, on every unit of the device. It
      is repeated many times before an update whose gradients are not finite.
    - `"checksum"` verifies part of one of the model's matmuls, convolutions or attention kernels.
    - `"recompute"` computes part of that operation again, on other units of the device.
    - `"checkpointing"` compares the two passes of a model that uses activation checkpointing.
    - `"rerun"` repeats a pass that you give to `Monitor.forward_backward`, if its loss or gradients
      are suspicious, and compares the two. It finds faults that act only now and then.
    - `"weights"` makes sure, after the update, that the trained weights are finite.

    An alarm about the arithmetic comes before the step's update, so if `on_alarm` raises an error,
    the weights stay as they were. `"weights"` and the statistics can alarm only after the update. A
    detector that has had nothing to look at in the first three steps warns, and says why.

    Args:
        model: The model, compiled or not.
        optimizer: One optimizer or a list of them, whose steps number the alarms. Without one, each
            outermost call of the model or of a part of it is a step, and only forward matmuls are
            checked. So within `generate`, each new token is a step.
        detectors: One detector or a list of them. Each is the name of a check, or is a statistic,
            which looks for a change in a signal such as the loss. Give a statistic by name (see
            `Detector`) to have it calibrate itself, or as a `Detector` from `calibrate`, which is
            copied. A pair such as `("cusum", "grad_norm")` also chooses the signal that it watches:
            `"moment_mean"` or `"moment_max"` (the mean or the largest magnitude of Adam's first
            moment, or of SGD's momentum), `"grad_norm"` (after any clipping), or `"loss"` (which
            you pass to `Monitor.observe`).
        on_alarm: Is called with each `Alarm`. Without it, each detector warns on its first alarm.
        seed: Chooses the probe's operands, and which matmuls are checked. Torch's generators are
            not used.
        first_step: The number of the first step, for a resumed run.
        budget: The multiply-adds that the checks may use in a step, on each device. The default is
            1/2000 of the model's own, but from 53 to 292 million for the default `units`. A
            budget below that floor is kept by checking only some of the steps.
        units: The most multiply-add units that the device may have. The probe tests every unit of
            such a device, and the floor of the budget grows in proportion.
        evidence: A folder in which the first 20 alarms of `"probe"`, `"checksum"` and `"recompute"`
            each save a file for `stuckat screen`. The file may hold some of the model's weights and
            activations, so by default none is saved.
        rerun_every: Makes `"rerun"` also repeat the passes of one step in this many.

    Returns:
        A `Monitor`, which is already attached. Call its `close`, or use it in a `with` block.

    Raises:
        StuckatError: An argument is invalid, a detector or a signal is unknown, or a detector needs
            an optimizer and there is none.

    For example::

        with stuckat.detect.watch(model, optimizer, on_alarm=print) as monitor:
            train(model, optimizer)
        print(len(monitor.alarms), "alarms")
    """
    check_seed(seed)
    if on_alarm is not None and not callable(on_alarm):
        raise OptionError(f"on_alarm must be a function, not {type(on_alarm).__name__}")
    is_pair = (
        isinstance(detectors, tuple) and len(detectors) == 2 and detectors[1] in (*SIGNALS, LOSS)
    )
    choices: list[Any] = (
        [detectors] if is_pair or isinstance(detectors, str | Detector) else list(detectors)
    )
    if not choices:
        raise OptionError("detectors is empty; give at least one")
    if optimizer is None and all(choice in (CHECKPOINTING, RERUN, WEIGHTS) for choice in choices):
        raise OptionError(f"the check {choices[0]!r} is for training, so it needs the optimizer")
    if rerun_every is not None:
        rerun_every = validated(Annotated[int, WholeNumber(1, 10**9)], rerun_every, "rerun_every")
        if RERUN not in choices or optimizer is None:
            raise OptionError(f"rerun_every needs the optimizer, and {RERUN!r} among the detectors")
    steps, limits = StepCounter(model, optimizer, first_step), budget_of(budget, units)
    return Monitor(steps, choices, on_alarm, seed, limits, _evidence_folder(evidence), rerun_every)
