"""Training functions that depend on more than their own file, or ignore what a run asks.

The tests copy this file beside a study's spec, and name one of its functions as the training
function. Each gets a `TrainingRun` as `run`.
"""

import os
import random
from pathlib import Path

import torch

HERE = Path(__file__).parent
calls = []


def train(run, *, target=1.0, held_out=1.0, skips=None, logs_norm=True):
    """Train a linear layer. The variable TEST_ROUNDING scales its data, to mimic another machine.

    Args:
        run: The `TrainingRun`.
        target: The factor by which the layer should learn to scale its first four inputs.
        held_out: A factor on the data that the layer is evaluated on.
        skips: Takes the loss plus the gradient norm, and tells whether to skip the update.
        logs_norm: Whether to log the gradient norm.
    """
    rounding = 1 + float(os.environ.get("TEST_ROUNDING", 0))
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

    def loss_on(x):
        return (model(x * rounding) - target * x[:, :4]).square().mean()

    def perplexity():
        return loss_on(held_out * torch.arange(64.0).sin().view(8, 8))

    for _ in run.steps(model, optimizer, perplexity):
        loss = loss_on(torch.randn(16, 8))
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        skipped = bool(skips and skips(loss + norm))
        run.log(loss=loss, grad_norm=norm if logs_norm else None, skipped=skipped)
        if not skipped:
            optimizer.step()


def with_a_module(run):
    import settings_of_mine

    train(run, target=settings_of_mine.TARGET, skips=settings_of_mine.skips)


def with_a_file(run):
    """Read the target from a file, which `next.txt` replaces once two faulty runs have ended."""
    if (HERE / "next.txt").exists() and len(list(HERE.glob("out/runs/*"))) == 2:
        (HERE / "next.txt").replace(HERE / "target.txt")
    train(run, target=float((HERE / "target.txt").read_text()))


def unseeded(run):
    train(run, target=random.SystemRandom().uniform(1, 2))


def held_out_differs_by_worker(run):
    train(run, held_out=1 + int(os.environ["TEST_WORKER"]))


def noisy(run):
    """Give slightly different results in every run, as a GPU may."""
    calls.append(None)
    scale = float((HERE / "target.txt").read_text())
    train(run, target=scale * (1 + 1e-6 * (len(calls) + len(list(HERE.glob("again"))) / 2)))


def asks_only_on_nan(run):
    train(run, skips=lambda total: not total.isfinite() and run.nan_check)


def always_skips(run):
    """Skip every update that is not finite, without reading `run.nan_check`."""
    train(run, skips=lambda total: not total.isfinite())


def without_norm(run):
    train(run, logs_norm=False)


def own_seed(run):
    """Ignore `run.seed`, so that runs with different seeds are all the same."""
    torch.manual_seed(7)
    model = torch.nn.Linear(8, 4)
    optimizer = torch.optim.Adam(model.parameters())
    for step in run.steps(model, optimizer, lambda: model.weight.square().sum()):
        loss = model(torch.full((2, 8), float(step))).square().mean()
        optimizer.zero_grad()
        loss.backward()
        run.log(loss=loss)
        optimizer.step()


def elsewhere(run):
    """Put the model on another device than `run.device`."""
    model = torch.nn.Linear(8, 4, device="meta")
    run.steps(model, torch.optim.Adam(model.parameters()), float)
