"""A user's training function for tests, and variants of it that each misbehave in one way.

`train` has dropout, a scheduler, and batches from torch's generator, all of which a resumed run
must repeat.
"""

import functools
import math
import os
import signal
import time
from pathlib import Path

import torch


def parts(rate=0.03):
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 4)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [8], 0.5)


def loss_on(model, x):
    return torch.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))


def backward(model, x):
    loss = loss_on(model, x)
    loss.backward()
    return loss


def train(
    run, *, rate=0.03, clip=1.0, keeps_state=True, on_step=lambda step, loss: None, reruns=False
):
    held_out = torch.randn(64, 8)
    model, optimizer, schedule = parts(rate)

    def perplexity():
        return math.exp(loss_on(model, held_out))

    state = [schedule] if keeps_state else []
    for step in run.steps(model, optimizer, perplexity, state=state):
        one_pass = functools.partial(backward, model, torch.randn(16, 8))
        optimizer.zero_grad()
        loss = run.forward_backward(one_pass) if reruns else one_pass()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        skipped = run.nan_check and not (loss + norm).isfinite()
        run.log(loss=loss, grad_norm=norm, skipped=skipped)
        on_step(step, loss)
        if not skipped:
            optimizer.step()
        schedule.step()


def forgets_its_scheduler(run):
    train(run, keeps_state=False)


def clips_harder_with_nan_check(run):
    """The NaN check changes this training even when there is no fault."""
    train(run, clip=0.1 if run.nan_check else 1.0)


def imports_a_neighbour(run):
    import neighbour

    train(run, rate=neighbour.RATE)


def raises_on_nan(run):
    """Raise when the loss is NaN, unless a file called `mended` exists."""

    def on_step(step, loss):
        if loss.isnan() and not Path(__file__).with_name("mended").exists():
            raise RuntimeError("<b>a NaN</b>")

    train(run, on_step=on_step)


def dies_on_nan(run):
    def on_step(step, loss):
        if loss.isnan() and not run.nan_check:
            os.kill(os.getpid(), signal.SIGKILL)

    train(run, on_step=on_step)


def pausing(run):
    """Once three runs have ended, wait while the file `pause` exists, and write PID.waiting."""
    here = Path(__file__).parent

    def on_step(step, loss):
        while (here / "pause").exists() and len(list(here.glob("*/runs/*.parquet"))) >= 3:
            (here / f"{os.getpid()}.waiting").touch()
            time.sleep(0.02)

    train(run, on_step=on_step)


def train_with_reruns(run):
    train(run, reruns=True)


def train_in_parts(run):
    """Accumulate four micro-batches, whose sums are all 2, and note which come out otherwise."""
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in run.steps(model, optimizer, lambda: model(torch.ones(1, 2))):
        for part in range(4):
            output = model(torch.ones(1, 2))
            output.backward()
            if output.item() != 2:
                with Path(__file__).with_name("struck.txt").open("a") as file:
                    print(step, part, file=file)
        run.log(loss=1.0)
        optimizer.step()
