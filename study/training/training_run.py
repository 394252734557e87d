"""`TrainingRun`: the object through which a training function takes part in a study.

The function builds a model and loops over `run.steps`. Around each step, this module does the
study's part: it restores or saves checkpoints, emulates the number format, injects the fault and
evaluates the model. It also compares the weights with those of the *clean twin*, the same training
without the fault. A worker calls `run_function`, and gets back a `Result`.
"""

import math
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any, SupportsFloat

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from stuckat.core.errors import OptionError
from stuckat.core.seeds import random_words
from stuckat.core.workers.parallel import Advance
from stuckat.core.workers.ranks import rank_and_world
from stuckat.detect.checks.rerun import History, Loss
from stuckat.detect.statistics.signals import first_non_finite
from stuckat.injector.emulation.handler import emulate
from stuckat.injector.entry import inject
from stuckat.injector.faults import is_transient
from stuckat.injector.injection import Injection
from stuckat.injector.rounding import bits_of
from stuckat.injector.site import FaultSite
from stuckat.intercept.dispatch import bypass_interception
from stuckat.intercept.layers import unwrapped
from stuckat.study.training import checkpoints
from stuckat.study.training.detector_log import DetectorLog
from stuckat.study.training.job import BRIEF_STEPS, Job
from stuckat.study.training.machines import describe_machine
from stuckat.study.training.results import CURVES, Result


def summed_over_ranks(numbers: Sequence[float], device: torch.device) -> list[float]:
    """Sum each of the `numbers` over all ranks, by way of a tensor on `device`."""
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return list(numbers)
    total = torch.tensor(numbers, dtype=torch.float64, device=device)
    torch.distributed.all_reduce(total)
    return total.tolist()


def _nudge(weights: Sequence[Tensor], seed: int) -> None:
    """Move every weight up or down by one ulp, at random."""
    generator = torch.Generator().manual_seed(seed)
    for weight in weights:
        rises = torch.rand(weight.shape, generator=generator) < 0.5
        weight.copy_(weight.nextafter(torch.where(rises, math.inf, -math.inf).to(weight)))


def _distance(weights: Sequence[Tensor], twin: Sequence[Tensor]) -> tuple[float, bool]:
    """Return the relative L2 distance from the twin's weights, and whether all bits match."""
    pairs = [(ours, theirs.to(ours.device)) for ours, theirs in zip(weights, twin, strict=True)]
    squared_distance = sum(float((a.double() - b.double()).square().sum()) for a, b in pairs)
    squared_norm = sum(float(b.double().square().sum()) for _, b in pairs)
    identical = all(torch.equal(bits_of(a), bits_of(b)) for a, b in pairs)
    return math.sqrt(squared_distance / (squared_norm or 1.0)), identical


class TrainingRun:
    """One training run, as your own training function sees it.

    `stuckat train --function FILE.py:NAME`, or `function` in a study's spec, calls your function
    with a `TrainingRun`; you never create one. The function builds its model and optimizer, loops
    over `steps`, and calls `log` once in each step. The same function trains the faulty run
    and its clean twin, which is the same run without the fault, so it must be deterministic: make
    each batch follow from the step's number or from torch's generator, which is seeded for you.

    For example::

        def train(run: stuckat.TrainingRun) -> None:
            model = MyModel().to(run.device)
            optimizer = torch.optim.AdamW(model.parameters())
            for step in run.steps(model, optimizer, lambda: held_out_perplexity(model)):
                loss = model(batch_for(step))
                optimizer.zero_grad()
                loss.backward()
                skipped = run.nan_check and not loss.isfinite()
                run.log(loss=loss, skipped=skipped)
                if not skipped:
                    optimizer.step()

    Attributes:
        format: The number format that `steps` emulates: "fp32", "fp16", "bf16" or "fp8". "fp32"
            emulates nothing, so choose it if the function uses its own autocast.
        seed: The run's seed. Torch is already seeded with it; seed any other generator from it.
        length: The number of steps in the whole run, for a learning-rate schedule. A run that
            resumes from a checkpoint trains only the later ones.
        device: The device to put the model and its batches on.
    """

    format: str
    seed: int
    length: int
    device: torch.device

    def __init__(
        self, job: Job, site: FaultSite | None, device: torch.device, advance: Advance
    ) -> None:
        self.format, self._nan_check_was_read = job.conditions.format, False
        self.seed, self.length, self.device = job.training.seed, job.training.steps, device
        self._job, self._site, self._advance = job, site, advance
        self._start, self._evaluated_steps = job.conditions.start, job.training.evaluated_steps
        self._end = min(self._start + BRIEF_STEPS, self.length) if job.brief else self.length
        if job.brief:
            self._evaluated_steps = [self._end - 1]
        self._model_device = device
        self._rows: list[dict[str, Any]] = []  # a row of `CURVES` for each step so far
        self._events: list[pa.Table] = []  # what the fault did, between one evaluation and the next
        self._began = self._ended = self._identical = False
        self._exits = ExitStack()
        self._detector_log: DetectorLog | None = None
        torch.manual_seed(self.seed)

    @property
    def nan_check(self) -> bool:
        """Whether your function should skip an update whose loss or gradients are not finite.

        Your function may read this in every step, or only once the loss is NaN. If a run asks for
        the check and the function never reads this, the run is refused, so that no report credits a
        check that was not made.
        """
        self._nan_check_was_read = True
        return self._job.conditions.nan_check

    def log(
        self,
        *,
        loss: SupportsFloat,
        grad_norm: SupportsFloat | None = None,
        loss_scale: SupportsFloat | None = None,
        skipped: bool = False,
    ) -> None:
        """Record the current step. Call it once in every step of the loop over `steps`.

        Args:
            loss: The step's loss, without any loss scale, as a number or a one-element tensor.
            grad_norm: The norm of the gradients, before clipping and without any loss scale.
                If it is left out, an overflow that leaves the loss finite is not seen as a spike.
            loss_scale: The loss scale that the step used. It is only written to the log.
            skipped: Whether the function skipped this step's update.

        Raises:
            StuckatError: It was called outside the loop over `steps`.
        """
        if not self._rows or self._ended:
            raise OptionError("call run.log within the loop over run.steps")
        numbers = {"loss": loss, "grad_norm": grad_norm, "loss_scale": loss_scale}
        for name, value in numbers.items():
            number = value.detach() if isinstance(value, Tensor) else value
            self._rows[-1][name] = None if number is None else float(number)
        self._rows[-1]["skipped"] = bool(skipped)

    def forward_backward(self, function: Callable[[], Loss]) -> Loss:
        """Run a forward and backward pass, and return its loss.

        You need this only in a study that scores the check "rerun", which may call the function a
        second time. It is otherwise like `stuckat.detect.Monitor.forward_backward`.

        Args:
            function: Computes the loss, calls `backward` and returns the loss. It takes no
                arguments, and must not fetch data, log, or step the optimizer.
        """
        return self._detector_log.forward_backward(function) if self._detector_log else function()

    def steps(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        perplexity: Callable[[], SupportsFloat],
        *,
        state: Sequence[checkpoints.Stateful] = (),
    ) -> Iterator[int]:
        """Return the numbers of the steps to train. Call it once, and loop over it to its end.

        A faulty run does not train the steps before its fault starts. Instead the model, the
        optimizer and `state` are loaded from the clean twin's checkpoint at that step. Within
        the loop, the number format is emulated, the fault is injected, and torch is seeded anew
        for each step. Step the optimizer at most once in each.

        Args:
            model: The model to train, on `device`. It may be wrapped in DDP, but not sharded.
            optimizer: The model's optimizer.
            perplexity: A function without arguments that evaluates the model on held-out data.
                Any positive figure for which lower is better will do. It is called at each
                evaluation, in eval mode, without gradients and without the fault. Let it return
                NaN or Inf if training has diverged: that is a crash, while an exception is an
                error.
            state: Anything else that must be checkpointed and has `state_dict` and
                `load_state_dict`, such as a scheduler or a loss scaler.

        Returns:
            The step numbers, counted from 0 at the start of the whole run. They end early once
            neither the weights nor the perplexity is finite.

        Raises:
            StuckatError: It was called twice, or the model is not on the device that the settings
                name. During the loop: a step did not call `log`, a step stepped the optimizer
                more than once while the fault was injected, or the state cannot be checkpointed.
        """
        if self._began:
            raise OptionError("run.steps can be called only once")
        self._began, model = True, unwrapped(model)
        self._check_device(model)
        steps = self._step_loop(model, optimizer, perplexity, [model, optimizer, *state])
        # Close the generator explicitly. After an error, the traceback would keep it alive, and the
        # fault would stay injected.
        self._exits.callback(steps.close)
        return steps

    def _check_device(self, model: nn.Module) -> None:
        """Refuse a model that is not on the chosen device. With "auto", any device is accepted."""
        devices = [weight.device for weight in model.parameters()]
        if not devices or any(device.type == self.device.type for device in devices):
            return
        if self._job.training.device != "auto":
            raise OptionError(
                f"the device is set to {self.device.type}, but the training function put its model "
                f"on {devices[0].type}; move the model to run.device"
            )
        self._model_device = devices[0]

    def _step_loop(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        perplexity: Callable[[], SupportsFloat],
        holders: Sequence[checkpoints.Stateful],
    ) -> Generator[int, None, None]:
        job, (rank, _), history = self._job, rank_and_world(), History()
        if job.detect and job.detect.rerun_every:
            holders = [*holders, history]
        # A strike is drawn from the operations that the injector has counted in the step before.
        site = self._site
        counts_steps = site is not None and is_transient(site.fault) and site.mode != "replay"
        first = max(self._start - 1, 0) if counts_steps else self._start
        if job.checkpoint_steps is None and not job.standalone:
            checkpoints.restore_state(job.checkpoint(first), holders)
        weights = [weight.detach() for weight in model.parameters() if weight.requires_grad]
        if job.nudge_seed is not None:
            _nudge(weights, job.nudge_seed)
        if job.detect and job.logs_detectors:
            seed = job.conditions.site_seed + self.seed
            self._detector_log = DetectorLog(model, optimizer, seed, job.detect, history)
            self._exits.callback(self._detector_log.close)
        with emulate(model, self.format), ExitStack() as fault_scope:
            injection = None
            for step in range(first, self._end):
                if job.forces_nan and step == self._end - 1 and not self._nan_check_was_read:
                    for weight in weights:
                        weight.fill_(math.nan)
                if step in job.saved_steps:
                    checkpoints.save_state(job.checkpoint(step), holders)
                if self._site and injection is None:
                    injection = fault_scope.enter_context(self._injected(model, optimizer, step))
                torch.manual_seed(int(random_words(self.seed, f"rank {rank}", 1, step)[0]))
                row: dict[str, Any] = {"step": step}
                self._rows.append(row)
                if self._detector_log:
                    self._detector_log.begin(step)
                yield step
                if self._detector_log:
                    row |= self._detector_log.end(updated=not row.get("skipped"))
                _check_step(row, injection)
                if step < self._start:  # That step was the clean twin's, so it is not logged.
                    self._rows.clear()
                    continue
                self._advance(1)
                finite = first_non_finite(weights) is None
                if not finite or step in self._evaluated_steps:
                    # Evaluation runs on healthy hardware. An injection that has counted a step
                    # would lose that count if it were closed, so it is bypassed instead.
                    if not counts_steps:
                        fault_scope.close()
                        injection = None
                    with bypass_interception() if counts_steps else nullcontext():
                        row["perplexity"] = _evaluate(model, perplexity)
                    if not finite and not math.isfinite(row["perplexity"]):
                        self._advance(self.length - 1 - step)
                        self._identical = False
                        break
                if step in self._evaluated_steps and not (job.standalone or job.brief):
                    self._compare_with_twin(weights, row)
        self._ended = True

    def _compare_with_twin(self, weights: Sequence[Tensor], row: dict[str, Any]) -> None:
        """Log the weights' distance from the clean twin's. The twin itself saves its weights."""
        path = self._job.weights(row["step"])
        if self._job.checkpoint_steps is None:
            row["distance"], self._identical = _distance(weights, checkpoints.load(path))
        else:
            checkpoints.save(path, weights)
            row["distance"], self._identical = 0.0, True

    @contextmanager
    def _injected(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, step: int
    ) -> Iterator[Injection]:
        """Inject the fault from `step` until it is removed, and then keep its events.

        An injection warns on leaving if, say, its fault never acted. This one may cover only a
        few of the run's steps, so its warnings are silenced. The result has the whole run's counts.
        """
        assert self._site
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the fault ")
            with inject(model, self._site, optimizer=optimizer, first_step=step) as injection:
                yield injection
        last = self._rows[-1]["step"]
        events = injection.events.select(["step", "outcome", "elements"])
        self._events.append(events.filter(pc.field("step") <= last))

    def _result(self) -> Result:
        """Add what the fault did on all ranks to each step's row, and return the run's result."""
        if not self._ended:
            raise OptionError(
                "a training function must loop over run.steps(...) to its end; a break leaves it "
                "early, and so does a zip with a sequence that is shorter or just as long"
            )
        names = ("active", "injections", "elements", "unreachable")
        counts = [dict.fromkeys(names, 0.0) for _ in self._rows]
        for events in self._events:
            groups = events.group_by(["step", "outcome"])
            for group in groups.aggregate([("elements", "sum"), ([], "count_all")]).to_pylist():
                step_counts, outcome = counts[group["step"] - self._start], group["outcome"]
                step_counts["elements"] += group["elements_sum"]
                # The fault acted in both, but only a "hit" changed an element.
                if outcome in ("hit", "masked"):
                    step_counts["active"] += 1
                if outcome == "hit":
                    step_counts["injections"] += group["count_all"]
                if outcome == "unreachable":
                    step_counts["unreachable"] += group["count_all"]
        flat_counts = [step_counts[name] for step_counts in counts for name in names]
        totals = iter(summed_over_ranks(flat_counts, self.device))
        for row in self._rows:
            row |= {name: int(next(totals)) for name in names}
            row["active"] = row["active"] > 0
        return Result(
            curves=pa.Table.from_pylist(self._rows, CURVES),
            identical=self._identical,
            machine=describe_machine(self._model_device, self._job.training),
            seconds=self._detector_log.seconds() if self._detector_log else {},
        )


def _check_step(row: dict[str, Any], injection: Injection | None) -> None:
    """Check that the function logged a step, and keep the injection's count of steps right."""
    if "loss" not in row:
        raise OptionError(f"step {row['step']} did not call run.log(loss=...)")
    if injection and injection.step == row["step"]:  # The function skipped the update.
        injection.skip_step()
    if injection and injection.step != row["step"] + 1:
        raise OptionError("the optimizer may step only once for each of run.steps")


def _evaluate(model: nn.Module, perplexity: Callable[[], SupportsFloat]) -> float:
    """Call `perplexity` in eval mode without gradients, and then restore each module's mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            return float(perplexity())
    except OverflowError:  # `math.exp` of a diverged loss raises this, which is a crash.
        return math.inf
    finally:
        for module, training in modes:
            module.training = training


def run_function(run: TrainingRun, function: Callable[[TrainingRun], object]) -> Result:
    """Call a training `function` with `run`, remove the fault afterwards, and return the result."""
    with run._exits:
        function(run)
    return run._result()


def function_reads_nan_check(run: TrainingRun, function: Callable[[TrainingRun], object]) -> bool:
    """Tell whether a `function` reads `run.nan_check`. The `run`'s job must set `forces_nan`."""
    with suppress(Exception, SystemExit):  # It does not matter here if the NaN breaks it.
        run_function(run, function)
    return run._nan_check_was_read
