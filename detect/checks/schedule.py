"""Decide what to check in each step, and run the checks.

A step's checks are a *round*. It runs the probe, an extra matmul whose right answer is known, and
gives one of the model's own operations to the checksum and the recomputation. Checking all of them
would cost too much, so they take turns. `budget.py` says how large the checks are.

`Checks` is a `Handler`: a listener that the `stuckat.intercept` package calls for the model's
matmuls. Each matmul comes with a `Label`, which gives its layer and its pass (forward or backward).
`Monitor` and a study's detector log collect the scores of the checks.
"""

import functools
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stuckat.core.seeds import random_words, uniform_list
from stuckat.core.trace import FORWARD
from stuckat.detect.checks.arithmetic import PRODUCT_CHECKS
from stuckat.detect.checks.attention import check_attention
from stuckat.detect.checks.budget import MOST_ROUNDS_AT_NAN, Budget
from stuckat.detect.checks.findings import Finding, snapshot
from stuckat.detect.checks.probe import ResultMemory, probe
from stuckat.detect.checks.products import CHECKED_DTYPES, Outcome, random_window
from stuckat.detect.checks.survey import Survey
from stuckat.detect.checks.weights import has_non_finite_gradient
from stuckat.intercept.attention.kernels import Attention
from stuckat.intercept.dispatch import running_check
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul, UnreachableError

_PASSES = 3  # In training, each forward matmul is followed by two for its gradients.
# The chance that a round surveys the model again, to find layers that run only in some calls.
_SURVEY_CHANCE = 1 / 32
# If the further probes at a NaN find nothing, there are none in this many steps. That bounds their
# cost in a run whose NaNs come from its software.
_STEPS_AFTER_A_NAN = 1000
_FIRST_ROUND_AT_NAN = 1 << 48  # Their rounds are numbered from here, so their operands are new.


def is_being_captured() -> bool:
    """Tell whether a check that ran now would become part of the user's CUDA graph."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


def is_training_call(module: nn.Module) -> bool:
    """Tell whether a call of this module, which is about to begin, is part of training."""
    # Reentrant activation checkpointing runs the forward pass of training with gradients off. So a
    # module that is in training mode also counts as training.
    return torch.is_grad_enabled() or module.training


@functools.lru_cache(maxsize=8)
def _shuffled(seed: int, cycle: int, count: int) -> list[int]:
    order: list[int] = random_words(seed, f"layers {cycle}", count).argsort().tolist()
    return order


class Checks(Handler):
    """Runs the checks on one model's arithmetic.

    Call `begin` at the start of each step, and `take` to collect the scores. The checks draw from
    their own random generator, and change no bit of training.

    Args:
        model: The model, without its wrappers.
        names: The checks to run, from `names.CHECKS`.
        seed: Chooses the probe's operands, the order of the layers, and the part that is checked.
        budget: How much the checks may compute.
        after_call: Is called whenever an outermost call of the model has returned.
        in_inference: If True, check every call of the model, but only its forward matmuls. If
            False, check gradient matmuls too, and skip the calls that only evaluate the model.
        keeps_evidence: Whether each `Finding` keeps a copy of what the device computed.

    Attributes:
        done: In how many steps each check has run.
        seconds: The time that each check has taken in all.
        why_unchecked: The latest reason why a matmul could not be checked, for use in a warning.
        rounds: How many steps that had checks due have ended.
        step_work: About how many multiply-adds the model has done in this step so far.
    """

    stage, reads_matmuls = HandlerOrder.OBSERVE, True

    def __init__(
        self,
        model: nn.Module,
        names: Sequence[str],
        seed: int,
        budget: Budget,
        after_call: Callable[[], None] = lambda: None,
        *,
        in_inference: bool = False,
        keeps_evidence: bool = False,
    ) -> None:
        self._model, self._seed, self._budget, self._after_call = model, seed, budget, after_call
        self._has_probe, self._in_inference = "probe" in names, in_inference
        self._keeps_evidence, self._passes = keeps_evidence, 1 if in_inference else _PASSES
        self._product_checks = [name for name in names if name in PRODUCT_CHECKS]
        self._survey, self._probe_memory = Survey(), ResultMemory()
        self._generator = torch.Generator()
        self._findings: list[Finding] = []
        self._round: int | None = None  # It is None in a step that has no checks.
        # The rounds whose probe has yet to run. A server's threads may have begun several.
        self._probes_due: deque[int] = deque()
        self._step: int | None = None
        self._is_checked_call = self._any_layer_is_due = False
        self._layer_due: int | None = None  # the `id` of the layer whose turn it is
        self._operations_to_skip = 0  # A layer may run several operations, which take turns too.
        # Which matmul of the operation is checked: 0 is the forward one, 1 the last of its gradient
        # matmuls, and 2 the one before that.
        self._turn = 0
        self._round_thread: int | None = None  # the thread that began the latest round
        self._cleared_step: int | None = None  # the latest step whose further probes all passed
        self.done: Counter[str] = Counter()
        self.seconds: dict[str, float] = defaultdict(float)
        self.why_unchecked: str | None = None
        self.rounds = self.step_work = 0

    @property
    def is_idle(self) -> bool:
        return self._round is None and self._layer_due is None and not self._any_layer_is_due

    @property
    def focus(self) -> Collection[int] | None:
        if self._any_layer_is_due or self._survey.calls:
            return None
        return () if (layer := self._layer_due) is None else (layer,)

    def on_new_modules(self) -> None:
        self._survey = Survey()

    def begin(self, step: int) -> None:
        """Start the step with this number, and choose the operation that it will check.

        Each cycle of rounds visits every operation once, in a shuffled order. An operation's
        forward matmul and its two gradient matmuls take turns from one cycle to the next.
        """
        if not self._in_inference:
            self.rounds += self._round is not None and self._step == step - 1
            self._probes_due.clear()
        self._round = number = self._budget.round_of(step, self._seed)
        self._step, self.step_work = step, 0
        if number is None:
            # In a server, the call that has the turn may still be running in another thread.
            if not self._in_inference or self._round_thread == threading.get_ident():
                self._end_turn()
            return
        self._round_thread = threading.get_ident()
        if self._has_probe:
            self._probes_due.append(number)
        if uniform_list(self._seed, "surveys", 1, number)[0] < _SURVEY_CHANCE:
            self._survey.forget_calls()
        if not self._product_checks:
            return
        self._generator.manual_seed(int(random_words(self._seed, "checks", 1, step)[0]))
        sites = self._survey.sites
        if not sites or not self.done[self._product_checks[0]]:
            # The layers are not known yet, or none could be checked. Take the first that can be.
            self._any_layer_is_due, self._turn, self._operations_to_skip = True, 0, 0
            return
        cycle, position = divmod(number, len(sites))
        index = _shuffled(self._seed, cycle, len(sites))[position]
        self._layer_due, self._operations_to_skip = sites[index]
        self._any_layer_is_due, self._turn = False, (cycle + index) % self._passes

    def end(self) -> None:
        """Check nothing more until the next step begins."""
        self._round = None
        self._end_turn()
        self._probes_due.clear()

    def _end_turn(self) -> None:
        self._layer_due, self._any_layer_is_due = None, False

    def take(self) -> list[tuple[Finding, float]]:
        """Remove and return the findings so far, each with its score. This waits for the device."""
        findings, self._findings = self._findings, []
        return [(finding, float(finding.score)) for finding in findings]

    def probe_at_nan(self, optimizers: Sequence[Optimizer]) -> None:
        """If the gradients are not finite, run more probes until one fails. Call before an update.

        A marginal defect can spoil a run before it happens to act in a probe, since the model gives
        it far more operations. The NaN is then the last chance to find it.
        """
        step, cleared = self._step or 0, self._cleared_step
        is_resting = cleared is not None and 0 <= step - cleared < _STEPS_AFTER_A_NAN
        if not self._has_probe or is_resting or is_being_captured():
            return
        work = self._survey.work.total() * self._passes
        if not has_non_finite_gradient(optimizers, self._budget.weights_to_read(work)):
            return
        first = _FIRST_ROUND_AT_NAN + step * MOST_ROUNDS_AT_NAN
        for number in range(first, first + self._budget.rounds_at_nan(work)):
            count = len(self._findings)
            self._probe_each_device(number)
            if any(float(finding.score) > 1 for finding in self._findings[count:]):
                return
            del self._findings[count:]
        self._cleared_step = step

    def begin_call(self, module: nn.Module | None) -> None:
        self._is_checked_call = self._in_inference or is_training_call(
            self._model if module is None else module
        )
        self._survey.begin_call(counts=self._is_checked_call and self._round is not None)

    def end_call(self, output: Any) -> None:
        self._survey.end_call()
        if ends_round := self._in_inference and self._round_thread == threading.get_ident():
            self._round_thread = None
            self._end_turn()
        if self._is_checked_call and not is_being_captured():
            self.step_work += self._survey.work.total() * self._passes
            while (number := self._next_probe()) is not None:
                self.done["probe"] += 1  # Other threads must not think it idle while it runs.
                self._probe_each_device(number)
            self.rounds += ends_round
        self._after_call()

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        self.why_unchecked = why_opaque or self.why_unchecked

    def wants(self, module: nn.Module | None) -> bool:
        if module is None:
            return False
        is_due = id(module) == self._layer_due or self._any_layer_is_due
        return is_due or self._survey.is_running

    def wants_gradients(self, module: nn.Module | None) -> bool:
        return self._turn > 0 and id(module) == self._layer_due

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        if label.module is not None:
            self.why_unchecked = f"{name} is out of reach: {reason}"

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        if self._is_surveyed(label):
            macs = sum(matmul.macs for matmul in matmuls)
            self._survey.add(id(label.module), matmuls[0].out.tensor, macs)
        if not self._has_its_turn(label):
            return
        try:
            with self._running(self._product_checks[0], label.phase):
                product = random_window(matmuls, self._generator, self._window_macs())
        except UnreachableError as reason:
            self.on_unreachable(name, reason, label, None)
            return
        for check in self._product_checks:
            with self._running(check, label.phase):
                self._keep(check, label, PRODUCT_CHECKS[check](product, self._generator))

    def on_attention(
        self, results: Sequence[Tensor | None], label: Label, read_call: Callable[[], Attention]
    ) -> None:
        if self._is_surveyed(label) and results[0] is not None:
            # The budget leaves out attention's work, which changes with each decoded token.
            self._survey.add(id(label.module), results[0], results[0].numel())
        if not self._has_its_turn(label):
            return
        assert label.phase
        try:
            with self._running(self._product_checks[0], label.phase):
                macs = self._window_macs()
                outcome = check_attention(read_call(), results, label.phase, self._generator, macs)
                for check in self._product_checks:
                    self._keep(check, label, outcome)
        except UnreachableError as reason:
            self.on_unreachable("attention", reason, label, None)

    def _is_surveyed(self, label: Label) -> bool:
        is_forward = label.phase == FORWARD and not label.is_recomputed
        return is_forward and label.module is not None and self._survey.is_running

    def _has_its_turn(self, label: Label) -> bool:
        """Tell whether this step checks the operation with this label. Ask once for each."""
        if label.module is None or label.is_recomputed:
            return False
        if id(label.module) != self._layer_due and not self._any_layer_is_due:
            return False
        if is_being_captured():
            return False
        if label.phase == FORWARD:
            is_right_pass = self._turn == 0 and self._is_checked_call
        else:
            # One forward matmul has `siblings` gradient matmuls, and `order` is the index of this.
            is_right_pass = self._turn > 0 and label.order == -self._turn % label.siblings
        if is_right_pass and self._operations_to_skip:
            self._operations_to_skip -= 1
            return False
        return is_right_pass

    def _window_macs(self) -> int:
        return self._budget.window_macs(self._survey.work.total() * self._passes)

    def _keep(self, check: str, label: Label, outcome: Outcome) -> None:
        """Keep the outcome of checking one of the model's operations, and end its turn."""
        self._end_turn()
        computed = list(map(snapshot, outcome.computed)) if self._keeps_evidence else ()
        self._findings.append(Finding(check, label.layer, outcome.score, label.phase, computed))
        self.done[check] += 1

    def _devices_in_use(self) -> dict[torch.device, tuple[torch.dtype, int]]:
        """Give each device's most used type of result, and all its forward multiply-adds."""
        devices: dict[torch.device, tuple[torch.dtype, int]] = {}
        for (device, dtype), macs in self._survey.work.most_common():
            if dtype in CHECKED_DTYPES:
                most_used, total = devices.get(device, (dtype, 0))
                devices[device] = most_used, total + macs
        if devices:
            return devices
        # No matmul could be seen, so go by the weights.
        weights = (weight for weight in self._model.parameters() if weight.dtype in CHECKED_DTYPES)
        weight = next(weights, torch.empty(0))
        device, dtype = weight.device, weight.dtype
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        return {} if weight.is_meta else {device: (dtype, 0)}

    def _next_probe(self) -> int | None:
        """Take a round whose probe is due. No two threads get the same one."""
        with suppress(IndexError):
            return self._probes_due.popleft()
        return None

    def _probe_each_device(self, round_number: int) -> None:
        """Run a round's probes, and keep one finding for each device."""
        for device, (dtype, macs) in self._devices_in_use().items():
            shapes = self._budget.probe_shapes(round_number, macs * self._passes)
            scores = []
            computed: list[Any] = []
            with self._running("probe", None):
                for index, shape in enumerate(shapes):
                    number = round_number, index
                    outcome = probe(dtype, device, shape, self._seed, number, self._probe_memory)
                    scores.append(outcome.score)
                    # The result is too large to copy each time, so wait for its score.
                    if self._keeps_evidence and not computed and float(outcome.score) > 1:
                        computed = list(map(snapshot, outcome.computed))
                score = functools.reduce(torch.maximum, scores)
            self._findings.append(Finding("probe", None, score, None, computed))

    @contextmanager
    def _running(self, check: str, phase: str | None) -> Iterator[None]:
        """Mark the matmuls in the `with` block as a check's, and add up that check's time."""
        started = time.perf_counter()
        with running_check(phase, self._model):
            yield
        self.seconds[check] += time.perf_counter() - started
