"""Compare `watch` with sdcguard, on the scorecard's harmful faults and on its four chips.

sdcguard is unmodified. It can spend less in two ways: by checking one step in every N, or by
checking a random share of the matmuls in each step. We time both tools, and set each of those
options so that sdcguard may cost at least as much as `watch`'s default. Each fault starts at a
random one of the N steps.

The models have BF16 tensors, which sdcguard needs and the scorecard's emulated training lacks. So
`watch` also runs with the wider tolerance that torch's default settings give it on CUDA.

The exit code is 1 if `watch` finds under 95% of the faults on a chip within 10 steps, if sdcguard
finds more faults or finds them sooner at the same cost, or if `watch` alarms without a fault.
Give `mlp` or `gpt2` to run only that model.
"""

import csv
import functools
import itertools
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from sdcguard import SDCGuard
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import stuckat
from detectors import paired_overhead, watching
from language_model import Workload
from stuckat.cli.output import print_table
from stuckat.core.chip import parse_chip
from stuckat.core.seeds import uniform_list
from stuckat.core.workers.progress import progress
from stuckat.detect.checks import tolerance

RUNS = Path(__file__).resolve().parent.parent / "examples/published/scorecard/runs.csv"
ONE_CORE = "1x16x16"
SOON, HORIZON, LEAST_FOUND = 10, 30, 0.95  # A fault has this many steps to be found.
CLEAN_STEPS, PAIRS = 100, 24
# Both models have matmuls with this many rows and columns, which use every unit of the four chips.
_ROWS, _COLUMNS = 512, 256


class Fault(NamedTuple):
    """A fault at the place that the scorecard drew for it on one chip."""

    id: str
    chip: str
    place: tuple[int, ...]


# Runs steps until there is an alarm, and returns the number of steps before that one, or None. Its
# arguments are the number of steps to try, and where in its own period it begins, from 0 to 1.
Search = Callable[[int, float], int | None]


def harmful_faults() -> list[Fault]:
    """List the scorecard's runs of the faults that were harmful on its chip with one core."""
    with RUNS.open(encoding="utf-8", newline="") as file:
        runs = [run for run in csv.DictReader(file) if run["sweep"] == "compute"]
    harmful = {
        run["draw"]
        for run in runs
        if run["chip"] == ONE_CORE and run["outcome"] in ("changed", "crashed")
    }
    return [
        Fault(run["fault"], run["chip"], tuple(map(int, run["place"].split(","))))
        for run in runs
        if run["draw"] in harmful
    ]


def _training(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Workload:
    """Make steps on new data that leave the weights alone, so that no fault spoils the next."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)

    def run() -> None:
        torch.autograd.backward(loss())
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()

    return Workload(model, optimizer, run)


def gpt2() -> Workload:
    """Train a GPT-2 of two blocks and width 64, which is the size of the scorecard's."""
    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64, "vocab_size": _COLUMNS}
    drops = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    others = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    model: Any = GPT2LMHeadModel(GPT2Config.from_dict(sizes | drops | others))

    def loss() -> Any:
        tokens = torch.randint(_COLUMNS, (_ROWS // 64, 64))
        return model(tokens, labels=tokens).loss

    return _training(model.bfloat16(), loss)


def mlp() -> Workload:
    """Train two linear layers. sdcguard then checks all the work, and costs the least."""
    torch.manual_seed(0)
    first, second = (nn.Linear(_COLUMNS, _COLUMNS) for _ in range(2))
    model = nn.Sequential(first, nn.GELU(), second).bfloat16()
    return _training(model, lambda: model(torch.randn(_ROWS, _COLUMNS).bfloat16()).square().mean())


@contextmanager
def ours(workload: Workload, *, as_on_cuda: bool = False) -> Iterator[Search]:
    """Attach `watch` with its defaults."""
    alarms: list[stuckat.detect.Alarm] = []

    def search(steps: int, _: float) -> int | None:
        for delay in range(steps):
            alarms.clear()
            workload.run()
            if alarms:
                return delay
        return None

    # On CUDA, the model's own matmuls may round their partial sums to 16 bits.
    on_cuda = functools.partial(tolerance._sums_in_16_bits, device=torch.device("cuda"))
    widened = mock.patch.object(tolerance, "_sums_in_16_bits", lambda dtype, _: on_cuda(dtype))
    with (
        widened if as_on_cuda else nullcontext(),
        stuckat.detect.watch(workload.model, workload.optimizer, on_alarm=alarms.append),
    ):
        yield search


@contextmanager
def theirs(workload: Workload, every: int = 1, share: float = 1.0) -> Iterator[Search]:
    """Attach sdcguard as its README does."""
    alerts: list[Any] = []
    guard = SDCGuard(every=every, sample_rate=share, on_alert=alerts.append)
    guard.protect(workload.model)
    periods = itertools.count(0, HORIZON)

    def search(steps: int, start: float) -> int | None:
        first = next(periods) * every + int(start * every)
        # The weights never change, so the steps that it would not check need not be run.
        for step in filter(guard.should_check, range(first, first + steps)):
            alerts.clear()
            with guard.on_step(step):
                workload.run()
            if alerts:
                return int(step - first)
        return None

    try:
        yield search
    finally:
        guard.unprotect()
    if share == 1 and not guard.stats["checked"]:
        raise SystemExit("sdcguard checked no matmul, so the comparison would mean nothing")


def their_cost(workload: Workload, share: float) -> float:
    """Return the share of time that sdcguard adds to a step in which it checks."""
    step: list[Callable[[], object]] = [workload.run]

    @contextmanager
    def guarded(_: int) -> Iterator[None]:
        with theirs(workload, share=share) as search:
            step.append(lambda: search(1, 0))
            yield
            step.pop()

    return paired_overhead(lambda: step[-1](), guarded, PAIRS)[0]


def delays_of(
    workload: Workload, tool: AbstractContextManager[Search], faults: list[Fault], name: str
) -> tuple[list[int | None], bool]:
    """Return each fault's delay or None, and whether the tool alarmed in healthy steps."""
    delays = []
    with tool as search, progress(name, len(faults)) as advance, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the fault ")
        has_false_alarm = search(CLEAN_STEPS, 0) is not None
        for fault, start in zip(faults, uniform_list(0, "starts", len(faults)), strict=True):
            where: dict[str, Any] = {"chip": parse_chip(fault.chip), "place": fault.place}
            with stuckat.inject(workload.model, fault.id, optimizer=workload.optimizer, **where):
                delays.append(search(HORIZON, start))
            advance(1)
    return delays, has_false_alarm


def compare(name: str, workload: Workload, faults: list[Fault]) -> bool:
    """Print one model's table, and tell whether `watch` met its targets there."""
    our_cost, _ = paired_overhead(workload.run, functools.partial(watching, workload), PAIRS)
    full_cost = their_cost(workload, 1)
    # The period is rounded down, in sdcguard's favour, and the share allows it no fixed cost.
    every = max(1, int(full_cost / max(our_cost, 0.005)))
    tools = {
        "watch": (our_cost, ours(workload)),
        "watch, CUDA's tolerance": (our_cost, ours(workload, as_on_cuda=True)),
        f"sdcguard, every={every}": (full_cost / every, theirs(workload, every)),
    }
    if every > 1:
        sampling = their_cost(workload, 1 / every), theirs(workload, share=1 / every)
        tools[f"sdcguard, sample_rate=1/{every}"] = sampling
    peers = [tool for tool in tools if tool.startswith("sdcguard")]
    tools.setdefault("sdcguard, every=1", (full_cost, theirs(workload)))
    rows, totals, is_met = [], {}, True
    for tool, (cost, context) in tools.items():
        delays, has_false_alarm = delays_of(workload, context, faults, f"{name}: {tool}")
        row = {"tool": tool, "cost": f"{cost:.1%}"}
        for chip in dict.fromkeys(fault.chip for fault in faults):
            on_chip = [
                delay for delay, fault in zip(delays, faults, strict=True) if fault.chip == chip
            ]
            soon = sum(delay is not None and delay < SOON for delay in on_chip)
            row[chip] = f"{soon}/{len(on_chip)}"
            is_met &= tool.startswith("sdcguard") or soon >= LEAST_FOUND * len(on_chip)
        found = [delay for delay in delays if delay is not None]
        totals[tool] = len(found), statistics.fmean(found)
        row[f"in {HORIZON} steps"] = f"{len(found)}/{len(delays)}"
        row["mean delay"] = f"{totals[tool][1]:.2f}"
        rows.append(row | {"false alarm": "yes" if has_false_alarm else "no"})
        is_met &= tool.startswith("sdcguard") or not has_false_alarm
    print(f"{name}: the faults found within {SOON} steps on each chip, and on all of them")
    print_table(rows, list(rows[0]))
    count, delay = totals["watch"]
    return is_met and all(count >= totals[peer][0] and delay < totals[peer][1] for peer in peers)


def main() -> int:
    """Print the comparison on each model, and return the exit code."""
    models, faults = {"mlp": mlp, "gpt2": gpt2}, harmful_faults()
    results = [compare(name, models[name](), faults) for name in sys.argv[1:] or models]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
