"""`TrainingRun`: what a training function is given, and all that surrounds each of its steps."""

import math
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, SupportsFloat

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from stuckat.core.errors import OptionError
from stuckat.core.seeds import random_words
from stuckat.core.workers.parallel import Advance
from stuckat.core.workers.ranks import rank_and_world
from stuckat.detect.statistics.signals import first_non_finite
from stuckat.injector.emulation.handler import emulate
from stuckat.injector.injection import Injection, inject
from stuckat.injector.rounding import bits_of
from stuckat.injector.site import FaultSite
from stuckat.intercept.layers import unwrapped
from stuckat.study.training import checkpoints
from stuckat.study.training.detector_log import Watching
from stuckat.study.training.job import BRIEF_STEPS, Job
from stuckat.study.training.machines import machine_in_words
from stuckat.study.training.results import CURVES, Result


def summed_over_ranks(numbers: Sequence[float], device: torch.device) -> list[float]:
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return list(numbers)
    total = torch.tensor(numbers, dtype=torch.float64, device=device)
    torch.distributed.all_reduce(total)
    return total.tolist()


def _nudge(weights: Sequence[Tensor], seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for each in weights:
        rises = torch.rand(each.shape, generator=generator) < 0.5
        each.copy_(each.nextafter(torch.where(rises, math.inf, -math.inf).to(each)))


def _distance(weights: Sequence[Tensor], twin: Sequence[Tensor]) -> tuple[float, bool]:
    """Give the L2 distance over the twin's norm, and whether every bit is the same."""
    pairs = [(ours, theirs.to(ours.device)) for ours, theirs in zip(weights, twin, strict=True)]
    apart = sum(float((a.double() - b.double()).square().sum()) for a, b in pairs)
    size = sum(float(b.double().square().sum()) for _, b in pairs)
    same = all(torch.equal(bits_of(a), bits_of(b)) for a, b in pairs)
    return math.sqrt(apart / (size or 1.0)), same


class TrainingRun:
    """One run of a study, as its training function sees it. See docs/training.md."""

    format: str
    """The number format, which `steps` emulates."""
    seed: int
    length: int
    """The number of steps in the whole run."""
    device: torch.device

    def __init__(
        self, job: Job, site: FaultSite | None, device: torch.device, advance: Advance
    ) -> None:
        self.format, self._asked_for_nan_check = job.conditions.format, False
        self.seed, self.length, self.device = job.training.seed, job.training.steps, device
        self._job, self._site, self._advance = job, site, advance
        self._start, self._evaluated = job.conditions.start, job.training.evaluated_steps
        self._end = min(self._start + BRIEF_STEPS, self.length) if job.brief else self.length
        if job.brief:
            self._evaluated = [self._end - 1]
        self._model_device = device
        self._rows: list[dict[str, Any]] = []
        self._events: list[pa.Table] = []
        self._began = self._ended = self._identical = False
        self._exits = ExitStack()
        self._watching: Watching | None = None
        torch.manual_seed(self.seed)

    @property
    def nan_check(self) -> bool:
        """Whether to skip an update whose loss or gradients are not finite."""
        self._asked_for_nan_check = True
        return self._job.conditions.nan_check

    def log(
        self,
        *,
        loss: SupportsFloat,
        grad_norm: SupportsFloat | None = None,
        loss_scale: SupportsFloat | None = None,
        skipped: bool = False,
    ) -> None:
        """Record the running step. The norm is the one before clipping."""
        if not self._rows or self._ended:
            raise OptionError("call run.log within the loop over run.steps")
        numbers = {"loss": loss, "grad_norm": grad_norm, "loss_scale": loss_scale}
        for name, each in numbers.items():
            plain = each.detach() if isinstance(each, Tensor) else each
            self._rows[-1][name] = None if plain is None else float(plain)
        self._rows[-1]["skipped"] = bool(skipped)

    def steps(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        perplexity: Callable[[], SupportsFloat],
        *,
        state: Sequence[checkpoints.Stateful] = (),
    ) -> Iterator[int]:
        """Give the numbers of the steps to train, from the one at which the fault starts.

        The model, the optimizer and whatever is in `state` are first set as the clean twin had
        them there. Torch is seeded anew for each step. `perplexity` is called now and then, on
        healthy hardware and without gradients. The steps end early once the weights are beyond
        repair.
        """
        if self._began:
            raise OptionError("run.steps can be called only once")
        self._began, model = True, unwrapped(model)
        self._check_device(model)
        steps = self._steps(model, optimizer, perplexity, [model, optimizer, *state])
        self._exits.callback(steps.close)  # an error's traceback would keep the fault in place
        return steps

    def _check_device(self, model: nn.Module) -> None:
        devices = [weight.device for weight in model.parameters()]
        if not devices or any(device.type == self.device.type for device in devices):
            return
        if self._job.training.device != "auto":
            raise OptionError(
                f"the device is set to {self.device.type}, but the training function put its model "
                f"on {devices[0].type}; move the model to run.device"
            )
        self._model_device = devices[0]

    def _steps(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        perplexity: Callable[[], SupportsFloat],
        holders: Sequence[checkpoints.Stateful],
    ) -> Generator[int, None, None]:
        job, (rank, _) = self._job, rank_and_world()
        if job.saves is None and not job.alone:
            checkpoints.restore_state(job.checkpoint(self._start), holders)
        weights = [each.detach() for each in model.parameters() if each.requires_grad]
        if job.nudge is not None:
            _nudge(weights, job.nudge)
        if job.watched:
            self._watching = Watching(model, optimizer, job.conditions.site_seed + self.seed)
            self._exits.callback(self._watching.close)
        with emulate(model, self.format), ExitStack() as faulty:
            injection = None
            for step in range(self._start, self._end):
                if job.provoking and step == self._end - 1 and not self._asked_for_nan_check:
                    for weight in weights:
                        weight.fill_(math.nan)
                if step in (job.saves or ()):
                    checkpoints.save_state(job.checkpoint(step), holders)
                if self._site and injection is None:
                    injection = faulty.enter_context(self._injected(model, optimizer, step))
                torch.manual_seed(int(random_words(self.seed, f"rank {rank}", 1, step)[0]))
                row: dict[str, Any] = {"step": step}
                self._rows.append(row)
                if self._watching:
                    self._watching.begin(step)
                yield step
                if self._watching:
                    row |= self._watching.end(updated=not row.get("skipped"))
                _check_step(row, injection)
                self._advance(1)
                if not (finite := first_non_finite(weights) is None) or step in self._evaluated:
                    faulty.close()
                    injection, row["perplexity"] = None, _evaluate(model, perplexity)
                    if not finite and not math.isfinite(row["perplexity"]):
                        self._advance(self.length - 1 - step)
                        self._identical = False
                        break
                if step in self._evaluated and not (job.alone or job.brief):
                    self._compare(weights, row)
        self._ended = True

    def _compare(self, weights: Sequence[Tensor], row: dict[str, Any]) -> None:
        path = self._job.weights(row["step"])
        if self._job.saves is None:
            row["distance"], self._identical = _distance(weights, checkpoints.load(path))
        else:
            checkpoints.save(path, weights)
            row["distance"], self._identical = 0.0, True

    @contextmanager
    def _injected(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, step: int
    ) -> Iterator[Injection]:
        """The fault is taken out for each evaluation, so what it warns of on leaving would be
        about a few steps. The result counts the same things over the whole run."""
        assert self._site
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the fault ")
            with inject(model, self._site, optimizer=optimizer, first_step=step) as injection:
                yield injection
        last = self._rows[-1]["step"]
        events = injection.events.select(["step", "outcome", "elements"])
        self._events.append(events.filter(pc.field("step") <= last))

    def _result(self) -> Result:
        if not self._ended:
            raise OptionError(
                "a training function must loop over run.steps(...) to its end; a break leaves it "
                "early, and so does a zip with something no longer"
            )
        counts = [[0.0] * 4 for _ in self._rows]
        for events in self._events:
            groups = events.group_by(["step", "outcome"])
            for each in groups.aggregate([("elements", "sum"), ([], "count_all")]).to_pylist():
                own, outcome = counts[each["step"] - self._start], each["outcome"]
                own[0] += outcome in ("hit", "masked")
                own[1] += each["count_all"] * (outcome == "hit")
                own[2] += each["elements_sum"]
                own[3] += each["count_all"] * (outcome == "unreachable")
        totals = iter(summed_over_ranks([each for own in counts for each in own], self.device))
        for row in self._rows:
            row["active"] = next(totals) > 0
            row |= {name: int(next(totals)) for name in ("injections", "elements", "unreachable")}
        return Result(
            curves=pa.Table.from_pylist(self._rows, CURVES),
            identical=self._identical,
            machine=machine_in_words(self._model_device, self._job.training),
            seconds=self._watching.seconds() if self._watching else {},
        )


def _check_step(row: dict[str, Any], injection: Injection | None) -> None:
    if "loss" not in row:
        raise OptionError(f"step {row['step']} did not call run.log(loss=...)")
    if injection and injection.step == row["step"]:
        injection.skip_step()
    if injection and injection.step != row["step"] + 1:
        raise OptionError("the optimizer may step only once for each of run.steps")


def _evaluate(model: nn.Module, perplexity: Callable[[], SupportsFloat]) -> float:
    modes = [(each, each.training) for each in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            return float(perplexity())
    except OverflowError:  # from math.exp: a diverged run is a result
        return math.inf
    finally:
        for module, training in modes:
            module.training = training


def drive(run: TrainingRun, function: Callable[[TrainingRun], object]) -> Result:
    with run._exits:
        function(run)
    return run._result()


def asks_for_nan_check(run: TrainingRun, function: Callable[[TrainingRun], object]) -> bool:
    """Tell whether a function reads `run.nan_check`, in a run whose job is `provoking`."""
    with suppress(Exception, SystemExit):  # what it then does with a NaN is not the question
        drive(run, function)
    return run._asked_for_nan_check
