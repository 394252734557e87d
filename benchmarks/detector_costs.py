"""Measure what each check adds to a step of the tiny GPT-2, to compare the checks at equal cost.

docs/results/fault-models.md gives each rival of the default about the default's cost. The settings
are read from that page's first study. Each monitor has its own copy of the model, and they take
turns, block by block. Times are CPU times on one thread, and include stuckat's hooks.
"""

import copy
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import stuckat
from stuckat.cli.output import print_table
from stuckat.study.spec.reading import read_spec
from stuckat.study.training.gpt2 import build_model

ROOT = Path(__file__).resolve().parent.parent
SPEC = read_spec(ROOT / "examples" / "published" / "fault_models" / "marginal.toml")
BLOCKS, WARM_UP = 12, 4


def block_timer(model: nn.Module, watches: list[dict[str, Any]]) -> Callable[[int], float]:
    """Return a function that trains `model` for some steps under these monitors, and times them."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    shape = SPEC.training.batch, SPEC.training.context + 1
    tokens = torch.randint(256, shape, generator=torch.Generator().manual_seed(0))

    def backward() -> Tensor:
        logits = model(tokens[:, :-1]).logits
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()  # type: ignore[no-untyped-call]
        return loss

    def seconds(steps: int) -> float:
        with ExitStack() as stack:
            stack.enter_context(stuckat.emulate(model, "bf16"))
            monitors = [
                stack.enter_context(stuckat.detect.watch(model, optimizer, seed=seed, **options))
                for seed, options in enumerate(watches, start=int(torch.randint(10**6, ())))
            ]
            for step in range(WARM_UP + steps):
                if step == WARM_UP:  # The survey of the model and the rerun's trials are over.
                    started = time.process_time()
                optimizer.zero_grad()
                monitors[0].forward_backward(backward) if monitors else backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
                optimizer.step()
            return time.process_time() - started

    return seconds


def main() -> None:
    """Print the share of a step's time that each set of checks adds."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    detect, model = SPEC.detect, build_model(SPEC.training)
    assert detect
    assert detect.rerun_every
    assert detect.checksums
    assert detect.recomputations
    cases: dict[str, list[dict[str, Any]]] = {
        "none": [],
        "probe and checksum": [{"detectors": ["probe", "checksum"]}],
        f"checksum, {detect.checksums} matmuls": [{"detectors": "checksum"}] * detect.checksums,
        f"recompute, {detect.recomputations} matmuls": [{"detectors": "recompute"}]
        * detect.recomputations,
        f"rerun, 1 step in {detect.rerun_every}": [
            {"detectors": "rerun", "rerun_every": detect.rerun_every}
        ],
        "rerun, if suspicious": [{"detectors": "rerun"}],
    }
    timers = {name: block_timer(copy.deepcopy(model), watches) for name, watches in cases.items()}
    steps = 2 * detect.rerun_every  # Even and odd steps have different probes.
    blocks = [{name: timer(steps) for name, timer in timers.items()} for _ in range(BLOCKS)]
    rows = []
    for name in cases:
        added = [block[name] / block["none"] - 1 for block in blocks]
        error = statistics.stdev(added) / BLOCKS**0.5
        step = statistics.fmean(block[name] for block in blocks) / steps
        rows.append(
            {
                "checks": name,
                "ms a step": f"{1000 * step:.1f}",
                "added": f"{statistics.fmean(added):.1%} ± {error:.1%}",
            }
        )
    print_table(rows, list(rows[0]))


if __name__ == "__main__":
    main()
