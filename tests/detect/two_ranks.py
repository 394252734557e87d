"""Train with DDP on two ranks, with a faulty chip under rank 1, and save each rank's alarms.

test_monitor.py starts this with torchrun. Its arguments are the output folder and a fault's ID.
"""

import dataclasses
import gc
import json
import sys
from pathlib import Path

import torch
from torch import nn

import stuckat
from stuckat.core.workers.ranks import start_process_group


def with_reruns(rank, detectors):
    """Train with a loss that is wrong once on rank 1, so that only that rank is suspicious."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)
    optimizer, passes = torch.optim.AdamW(model.parameters()), []
    torch.manual_seed(rank)

    def backward(step, batch):
        passes.append(step)
        loss = model(batch).square().mean() + 1e3 * (rank == 1 and passes[-2:] == [5, 6])
        loss.backward()
        return loss

    with stuckat.detect.watch(model, optimizer, detectors, on_alarm=id) as monitor:
        for step in range(8):
            optimizer.zero_grad(set_to_none=False)
            monitor.forward_backward(backward, step, torch.randn(32, 8))
            optimizer.step()
    state = [tensor.tolist() for tensor in model.state_dict().values()]
    return {"alarms": [alarm.step for alarm in monitor.alarms], "passes": passes, "state": state}


def main():
    rank = torch.distributed.get_rank()
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    )
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    with (
        stuckat.detect.watch(model, optimizer, on_alarm=lambda _: None) as monitor,
        stuckat.inject(model, sys.argv[2], optimizer=optimizer, mode="exact", rank=1, start=7),
    ):
        for _ in range(10):
            optimizer.zero_grad()
            model(torch.randn(32, 32)).square().mean().backward()
            optimizer.step()
    report = {
        "alarms": [dataclasses.asdict(alarm) for alarm in monitor.alarms],
        "finite": all(weight.isfinite().all() for weight in model.parameters()),
        "reruns": with_reruns(rank, "rerun"),
        "no reruns": with_reruns(rank, "weights"),
    }
    (Path(sys.argv[1]) / f"{rank}.json").write_text(json.dumps(report))


start_process_group(torch.device("cpu"))  # Unlike torch's own, this listens only on 127.0.0.1.
main()
torch.distributed.barrier()
gc.collect()
torch.distributed.destroy_process_group()
