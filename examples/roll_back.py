"""Recover from a hardware fault by rolling back to a checkpoint.

A gate becomes stuck in the middle of a training run. `watch` raises an alarm, and our `on_alarm`
function stops the step. The run then moves to healthy hardware, loads a checkpoint, and goes on. It
ends with exactly the same weights as a run that had no fault. docs/how-to/watch-a-run.md explains
how to do this in a real run.

    python examples/roll_back.py
"""

import contextlib
import copy
from collections import deque
from typing import Any

import torch
from torch import nn

import stuckat

STEPS, CHECKPOINT_EVERY, FAULT_START = 80, 10, 47
FAULT = "fma_bf16.9ee4f1.n1246.sa1"


class FaultyHardwareError(Exception):
    """A detector has raised an alarm, so this step must not update the weights."""


def stop(alarm: stuckat.detect.Alarm) -> None:
    """Handle an alarm by stopping the step, before the optimizer updates the weights."""
    raise FaultyHardwareError(alarm)


def train(*, faulty: bool, watched: bool) -> torch.Tensor:
    """Train a small model, and return its final weights as one vector.

    Args:
        faulty: Whether a gate becomes stuck at step `FAULT_START`.
        watched: Whether an alarm leads to a roll-back. Otherwise alarms are ignored.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    optimizer = torch.optim.AdamW(model.parameters())
    monitor = stuckat.detect.watch(model, optimizer, on_alarm=stop if watched else lambda _: None)
    stateful_parts: list[Any] = [model, optimizer, monitor]
    # An alarm may come some steps late, when the latest checkpoint is already corrupted. So we
    # keep two, and go back to the older one.
    checkpoints: deque[list[Any]] = deque(maxlen=2)
    with monitor, contextlib.ExitStack() as faulty_chip:
        if faulty:
            faulty_chip.enter_context(
                stuckat.inject(model, FAULT, optimizer=optimizer, mode="exact", start=FAULT_START)
            )
        while (step := monitor.step) < STEPS:
            if step % CHECKPOINT_EVERY == 0:
                checkpoints.append(copy.deepcopy([part.state_dict() for part in stateful_parts]))
            # The batch depends only on the step, so that a repeated step gets the same data.
            batch = torch.randn(64, 32, generator=torch.Generator().manual_seed(step))
            try:
                optimizer.zero_grad()
                (model(batch) - batch.flip(1)).square().mean().backward()
                optimizer.step()
            except FaultyHardwareError as alarm:
                faulty_chip.close()  # In a real run, move the job to another device here.
                for part, state in zip(stateful_parts, checkpoints[0], strict=True):
                    part.load_state_dict(state)
                checkpoints.clear()
                print(f"{alarm}; rolled back to step {monitor.step}")
    return nn.utils.parameters_to_vector(model.parameters())


if __name__ == "__main__":
    clean = train(faulty=False, watched=True)
    for name, watched in (("Unwatched", False), ("Watched", True)):
        same = torch.equal(train(faulty=True, watched=watched), clean)
        print(f"{name}, the weights are the clean run's: {same}")
