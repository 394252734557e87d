"""Run by test_monitor.py: DDP, with a faulty chip under rank 1. Each rank saves its alarms."""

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
    found = {
        "alarms": [dataclasses.asdict(each) for each in monitor.alarms],
        "finite": all(each.isfinite().all() for each in model.parameters()),
    }
    (Path(sys.argv[1]) / f"{rank}.json").write_text(json.dumps(found))


start_process_group(torch.device("cpu"))  # unlike torch, it listens only on 127.0.0.1
main()
torch.distributed.barrier()
gc.collect()
torch.distributed.destroy_process_group()
