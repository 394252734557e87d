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
    }
    (Path(sys.argv[1]) / f"{rank}.json").write_text(json.dumps(report))


start_process_group(torch.device("cpu"))  # Unlike torch's own, this listens only on 127.0.0.1.
main()
torch.distributed.barrier()
gc.collect()
torch.distributed.destroy_process_group()
