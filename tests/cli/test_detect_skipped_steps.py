"""`stuckat detect` on FP16 logs, in which a loss scaler's skipped steps have no finite norm.

The logs come from torch's own `GradScaler`. As under Hugging Face's `Trainer`, the learning rate's
schedule does not advance in a skipped step.
"""

import csv
import functools
import json
import math

import pytest
import torch

from support import run


@functools.cache
def fp16_rows():
    torch.manual_seed(0)
    model, scaler = torch.nn.Linear(8, 8), torch.amp.GradScaler("cpu", 2.0**22, growth_interval=50)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    schedule, rows = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 200), []
    for step in range(200):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(16, 8)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm, scale = torch.nn.utils.clip_grad_norm_(model.parameters(), 1), scaler.get_scale()
        row = {"step": step, "loss": loss.item(), "grad_norm": norm.item(), "loss_scale": scale}
        rows.append(row | {"learning_rate": schedule.get_last_lr()[0]})
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() >= scale:
            schedule.step()
    assert any(not math.isfinite(row["grad_norm"]) for row in rows[60:])
    return rows


def scanned(tmp_path, extra_columns, *options, broken=()):
    """Scan the log, with more infinite norms at `broken`. Give the exit code and the notes."""
    path = tmp_path / "log.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["step", "loss", "grad_norm", *extra_columns], None, "ignore")
        writer.writeheader()
        for row in fp16_rows():
            writer.writerow(row | ({"grad_norm": math.inf} if row["step"] in broken else {}))
    result = run("detect", path, "--json", *options)
    return result.exit_code, " ".join(row["note"] for row in json.loads(result.stdout))


@pytest.mark.parametrize("column", ["learning_rate", "loss_scale"])
def test_skipped_steps_are_a_note_if_the_log_shows_the_scaler(tmp_path, column):
    code, notes = scanned(tmp_path, [column])
    assert (code, "a loss scaler skipped step 0" in notes) == (0, True)
    assert scanned(tmp_path, [column], "--nan", "alarm")[0] == 1


@pytest.mark.parametrize(
    ("columns", "broken"),
    [
        ([], ()),
        (["learning_rate"], [30]),
        (["loss_scale"], range(100, 160, 2)),
        (["loss_scale"], [198, 199]),
    ],
    ids=["no sign of a scaler", "the schedule went on", "too many", "no recovery"],
)
def test_other_norms_that_are_not_finite_are_an_alarm(tmp_path, columns, broken):
    assert scanned(tmp_path, columns, broken=broken)[0] == 1
