"""Measure how much time the default detectors add to a step, on small and real-sized models.

There are two measures. Pairing steps with and without the detectors counts everything, but is
noisy. A stopwatch that runs only within stuckat's code is precise, but misses the cost of entering
Python and of a colder cache. Where steps are too slow to pair, only the stopwatch is used.

The exit code is 1 if a case misses its target. Give the names of some cases to run only those.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import language_model
import stuckat
from exact_mode import training_step
from language_model import Workload
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress
from stuckat.intercept import attachment, dispatch, steps
from timing import seconds

LEAST_PAIRS = 8
# A block's first step surveys the model, and is not timed. Even and odd steps have different
# probes, so an even number of steps is timed.
TIMED_STEPS = 2
# One sequence of BF16 already takes many seconds on a CPU that has no hardware for it. The checks'
# budget has a floor, so a smaller batch can only raise their share.
BATCHES = {torch.float32: language_model.TRAINING_BATCH, torch.bfloat16: (1, 128)}

Watcher = Callable[[int], AbstractContextManager[object]]  # attaches detectors at a step's number


class Case(NamedTuple):
    """A workload to time.

    Attributes:
        build: Makes the workload.
        target: The largest share of its time that the detectors may add, if there is one.
        seconds_for_pairs: How long to time pairs for.
        options: For `watch`.
    """

    build: Callable[[], Workload]
    target: float | None
    seconds_for_pairs: int = 80
    options: dict[str, Any] = {}  # noqa: RUF012, since it is never changed


def narrow_gpt2(*, autocast: bool) -> Workload:
    """Train the small GPT-2. Without dropout its step is fastest, which is the worst case."""
    return Workload(*training_step(autocast, dropout=0.0))


def gpt2_small(dtype: torch.dtype) -> Workload:
    """Train a model of GPT-2 Small's shape, with random weights and no dropout."""
    torch.manual_seed(0)
    drops = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    model: Any = GPT2LMHeadModel(GPT2Config.from_dict(drops))
    return language_model.training(model.to(dtype), BATCHES[dtype])


def smollm2(dtype: torch.dtype) -> Workload:
    """Train a model of SmolLM2-135M's shape."""
    return language_model.training(language_model.build_model(dtype=dtype), BATCHES[dtype])


def serving(work: str) -> Workload:
    """Run the prefill or the decoding of a model of SmolLM2-135M's shape, in FP32."""
    return language_model.WORKLOADS[work](language_model.build_model())


CASES = {
    "width-256-fp32": Case(functools.partial(narrow_gpt2, autocast=False), 0.02),
    "width-256-fp32-low-budget": Case(
        functools.partial(narrow_gpt2, autocast=False), None, options={"budget": 14 * 10**6}
    ),
    "width-256-bf16": Case(functools.partial(narrow_gpt2, autocast=True), 0.02),
    "gpt2-small-fp32": Case(functools.partial(gpt2_small, torch.float32), 0.01, 300),
    "gpt2-small-bf16": Case(functools.partial(gpt2_small, torch.bfloat16), 0.01),
    "smollm2-fp32": Case(functools.partial(smollm2, torch.float32), 0.01, 300),
    "smollm2-bf16": Case(functools.partial(smollm2, torch.bfloat16), 0.01),
    "prefill": Case(functools.partial(serving, "prefill"), None, 70),
    "decoding": Case(functools.partial(serving, "decoding"), None, 40),
    "decoding-low-budget": Case(
        functools.partial(serving, "decoding"), None, 40, {"budget": 7 * 10**6}
    ),
}


@contextmanager
def watching(workload: Workload, first_step: int, **options: Any) -> Iterator[None]:
    """Within the block, run the default detectors. None of them may raise an alarm."""
    model, optimizer, _ = workload
    with stuckat.detect.watch(model, optimizer, first_step=first_step, **options) as monitor:
        yield
    if monitor.alarms:
        raise SystemExit(f"a healthy step raised an alarm: {monitor.alarms[0]}")


def paired_overhead(run: Callable[[], object], watcher: Watcher, pairs: int) -> tuple[float, float]:
    """Return the share of time that a watcher adds to `run`, and the standard error of that share.

    The share is a mean over pairs of blocks, without the lowest and the highest quarter.
    """

    def timed_block(context: AbstractContextManager[object]) -> float:
        with context:
            run()
            return sum(seconds(run) for _ in range(TIMED_STEPS))

    overheads = []
    for number in range(pairs):
        contexts = {"watched": watcher(number * (TIMED_STEPS + 1)), "clean": ExitStack()}
        # The two take turns at going first.
        taken = {name: timed_block(contexts[name]) for name in sorted(contexts)[:: (-1) ** number]}
        overheads.append(taken["watched"] / taken["clean"] - 1)
    middle = sorted(overheads)[pairs // 4 : pairs - pairs // 4]
    # A trimmed mean's standard error is the winsorised sample's, divided by the share that is kept.
    winsorised = [min(max(value, middle[0]), middle[-1]) for value in overheads]
    return statistics.fmean(middle), statistics.stdev(winsorised) * pairs**0.5 / len(middle)


class Stopwatch(ExitStack):
    """Within the block, adds up the seconds in stuckat's code, without the model's own kernels."""

    def __enter__(self) -> "Stopwatch":
        self.seconds, self._depth = 0.0, 0
        entries = {attachment: ("_enter", "_leave"), steps: ("_before_step", "_after_step")}
        for module, names in (entries | {dispatch: ("_kernel", "run_on_device")}).items():
            for name in names:
                timed = functools.partial(self._time, name, getattr(module, name))
                self.enter_context(mock.patch.object(module, name, timed))
        return self

    def _time(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The model's kernels run one level within our code. The checks' own run deeper.
        sign = -(self._depth == 1) if name == "run_on_device" else self._depth == 0
        self._depth += 1
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            self.seconds += sign * (time.perf_counter() - started)
            self._depth -= 1


def measure(case: Case) -> tuple[dict[str, str], bool]:
    """Return a case's cells of the table, and whether it meets its target."""
    workload = case.build()
    watcher: Watcher = functools.partial(watching, workload, **case.options)
    with Stopwatch() as stopwatch, watcher(0):
        count = TIMED_STEPS * max(1, min(12, int(10 / seconds(workload.run))))
        stopwatch.seconds = 0.0
        total = sum(seconds(workload.run) for _ in range(count))
    step = (total - stopwatch.seconds) / count
    cost = stopwatch.seconds / count / step
    cells = {"seconds": f"{step:.3g}", "stopwatch": f"{cost:.2%}", "pairs": "-"}
    if (pairs := int(case.seconds_for_pairs / (2 * (TIMED_STEPS + 1) * step))) >= LEAST_PAIRS:
        paired, error = paired_overhead(workload.run, watcher, pairs)
        cells["pairs"] = f"{paired:.2%} ± {error:.2%}"
        cost = max(cost, paired - error)  # Noise alone must not fail a case, nor hide a true cost.
    cells["target"] = "-" if case.target is None else f"{case.target:.0%}"
    return cells, case.target is None or cost <= case.target


def main() -> int:
    """Print the overhead of each case, and return the exit code."""
    rows, all_met, names = [], True, sys.argv[1:] or list(CASES)
    with progress("timing", len(names)) as advance:
        for name in names:
            cells, is_met = measure(CASES[name])
            rows.append({"case": name, **cells})
            all_met &= is_met
            advance(1)
    print_table(rows, list(rows[0]))
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
