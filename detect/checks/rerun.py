"""Run a step's forward and backward pass a second time, and compare the two results.

A marginal defect or a transient fault is unlikely to make the same error twice. A permanent fault
does, so this check cannot see it. A pass is run again in every Nth step, and whenever its loss or
its gradients look suspicious, which is when an error is most likely to do harm.

Training always goes on from the first pass, so the check changes no bit of it. `snapshot.py` saves
and restores the state that a pass changes.
"""

import math
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stuckat.core.errors import OptionError
from stuckat.core.seeds import random_words
from stuckat.detect.checks.findings import Finding
from stuckat.detect.checks.names import RERUN, SCHEDULED, SUSPICIOUS
from stuckat.detect.checks.snapshot import Snapshot, are_equal, values_of
from stuckat.detect.statistics.signals import parameters_of
from stuckat.intercept.dispatch import running_again
from stuckat.intercept.layers import name_without_wrappers
from stuckat.intercept.torch_internals import foreach_norm, leaf_of, tensors_in

Loss = TypeVar("Loss")

_TRIALS = 3  # the reruns in which a model must repeat itself, before any alarm
# A value is suspicious if it is over `_RISE` times the largest of the `_MEMORY` before it. However
# noisy a steady signal is, at most one of its values in 33 is.
_RISE, _MEMORY, _LEAST_MEMORY = 2.0, 32, 3
# Where kernels may sum in a changing order, two passes may differ by this share of their size. In
# the trials, they must stay within a tenth of it.
_MARGIN = 0.5


class History:
    """The sizes of the latest losses and gradient norms, which tell what is suspicious."""

    def __init__(self) -> None:
        self._recent: deque[Sequence[float]] = deque(maxlen=_MEMORY)

    def add(self, loss: float, norm: float) -> bool:
        """Remember a pass's loss and gradient norm, and tell whether either is suspicious."""
        if not math.isfinite(loss + norm):
            return True
        sizes = [abs(loss), norm]
        is_suspicious = len(self._recent) >= _LEAST_MEMORY and any(
            size > _RISE * max(earlier)
            for size, earlier in zip(sizes, zip(*self._recent, strict=True), strict=True)
        )
        self._recent.append(sizes)
        return is_suspicious

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self._recent)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent = deque(state["recent"], maxlen=_MEMORY)


def _outputs(result: object) -> list[Tensor]:
    """List the tensors that the user's function has returned, or its one number as a tensor."""
    if isinstance(result, float):
        return [torch.tensor(result, dtype=torch.float64, device="cpu")]
    return tensors_in(result)


def _norm(tensors: Sequence[Tensor]) -> float:
    """Return the joint norm of plain tensors. It is infinite if their type cannot hold it."""
    norms = foreach_norm(list(tensors)) if tensors else [torch.zeros((), device="cpu")]
    return float(torch.stack([norm.to(norms[0].device, torch.float32) for norm in norms]).norm())


def _relative_difference(pairs: Sequence[tuple[Tensor, Tensor]]) -> float:
    """Return the distance between two passes' values, as a share of the smaller pass's norm."""
    squares = [0.0, 0.0, 0.0]
    for pair in pairs:
        first, second = (values_of(tensor).cpu().double() for tensor in pair)
        if first.shape != second.shape:
            return math.inf
        for index, values in enumerate((first, second, first - second)):
            squares[index] += float(values.square().sum())
    *sizes, distance = squares
    if not any(map(math.isfinite, sizes)):  # Both overflowed, as they may under a loss scaler.
        return 0.0
    if not math.isfinite(distance) or (distance and not min(sizes)):
        return math.inf
    return math.sqrt(distance / min(sizes)) if distance else 0.0


def _leaves_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    """List the tensors in which a backward pass from these outputs accumulates gradients."""
    waiting: list[Any] = [output.grad_fn for output in outputs]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return [leaf for node in seen if (leaf := leaf_of(node)) is not None]


def _on_any_rank(flags: Sequence[bool], device: torch.device) -> list[bool]:
    """Combine the ranks' flags. A pass may hold collectives, so all ranks rerun it or none does."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return list(flags)
    counts = torch.tensor(flags, dtype=torch.int32, device=device)
    torch.distributed.all_reduce(counts)
    return [count > 0 for count in counts.tolist()]


class Rerun:
    """Runs the check `"rerun"`. Give each pass to `run`, and call `take` to collect the scores.

    Args:
        model: The model, without its wrappers.
        optimizers: Their parameters' gradients are compared too, if they are not the model's.
        every: A pass is run again in one of this many steps. With None, only a suspicious one is.
        seed: Chooses which of those steps it is.
        history: The earlier passes of a training that is known to repeat itself, which is resumed
            here. With it, there is no warm-up and there are no trials.

    Attributes:
        calls: How many passes `run` has been given.
        reasons: Why the latest pass was run again: `SCHEDULED`, `SUSPICIOUS`, both or neither.
        seconds: The time that the scheduled reruns took, and under `SUSPICIOUS` all the rest.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        every: int | None,
        seed: int,
        history: History | None = None,
    ) -> None:
        self._model, self._optimizers, self._every = model, optimizers, every
        self._offset = int(random_words(seed, "reruns", 1)[0]) % (every or 1)
        self._history, self._trials = history or History(), 0 if history else _TRIALS
        self._is_warm = history is not None
        self._is_exact, self._has_failed_trial, self._is_off = True, False, False
        self._findings: list[tuple[Finding, float]] = []
        self.calls = 0
        self.reasons: tuple[str, ...] = ()
        self.seconds: dict[str, float] = defaultdict(float)

    def take(self) -> list[tuple[Finding, float]]:
        """Remove and return the comparisons so far, each with its score."""
        findings, self._findings = self._findings, []
        return findings

    def run(self, function: Callable[[], Loss], step: Callable[[], int]) -> Loss:
        """Call `function`, and call it again if that is due. Return what the first call did.

        Args:
            function: Runs a forward and a backward pass, and returns the loss.
            step: Gives the number of the running step.
        """
        self.calls, self.reasons = self.calls + 1, ()
        if self._is_off or not self._is_warm:
            # The first pass may differ from later ones. It initialises lazy modules and tunes
            # kernels, and DDP regroups its buckets after it.
            self._is_warm = True
            return function()
        started, number = time.perf_counter(), step()
        modules, weights = list(self._model.modules()), self._weights()
        before = Snapshot(modules, weights)
        self.seconds[SUSPICIOUS] += time.perf_counter() - started
        result = function()
        started, outputs = time.perf_counter(), _outputs(result)
        if step() != number:
            raise OptionError("the function given to forward_backward must not step the optimizer")
        if self._is_due(number, outputs, weights):
            if SCHEDULED in self.reasons:
                self.seconds[SUSPICIOUS] += time.perf_counter() - started
                started = time.perf_counter()
            self._run_again(function, before, outputs, modules, weights)
        reason = SCHEDULED if SCHEDULED in self.reasons else SUSPICIOUS
        self.seconds[reason] += time.perf_counter() - started
        return result

    def _weights(self) -> list[Tensor]:
        return list(dict.fromkeys([*self._model.parameters(), *parameters_of(self._optimizers)]))

    def _is_due(self, step: int, outputs: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
        """Decide with the other ranks whether to repeat the pass that has just ended."""
        gradients = [values_of(weight.grad) for weight in weights if weight.grad is not None]
        if not gradients:
            # The gradients are out of reach, so a second pass would add to them for good.
            raise OptionError(
                "the function given to forward_backward left no gradient in a parameter's .grad; "
                "it must run the backward pass too, and with FSDP all of a step's micro-batches"
            )
        loss = next((float(values_of(output)) for output in outputs if output.numel() == 1), 0.0)
        flags = [
            self._has_failed_trial,
            self._trials > 0 and not torch.are_deterministic_algorithms_enabled(),
            self._every is not None and step % self._every == self._offset,
            self._history.add(loss, _norm(gradients)),
        ]
        self._is_off, is_trial, *reasons = _on_any_rank(flags, gradients[0].device)
        names = zip((SCHEDULED, SUSPICIOUS), reasons, strict=True)
        self.reasons = tuple(name for name, holds in names if holds and not self._is_off)
        return not self._is_off and (is_trial or any(reasons))

    def _run_again(
        self,
        function: Callable[[], object],
        before: Snapshot,
        outputs: Sequence[Tensor],
        modules: Sequence[nn.Module],
        weights: Sequence[Tensor],
    ) -> None:
        """Repeat a pass from the state `before` it, compare, and leave the first pass's state."""
        # The loss may also depend on weights that we were not given, such as a critic's.
        after = Snapshot(modules, list(dict.fromkeys([*weights, *_leaves_behind(outputs)])))
        firsts = [output.detach().clone() for output in outputs]
        try:
            before.restore()
            with running_again():
                seconds = _outputs(function())
            gradients = [
                (weight, first, weight.grad)
                for weight, first in zip(weights, after.gradients, strict=False)
                if first is not None or weight.grad is not None
            ]
            self._compare(list(zip(firsts, seconds, strict=False)), gradients)
        finally:
            after.restore()

    def _compare(
        self,
        outputs: Sequence[tuple[Tensor, Tensor]],
        gradients: Sequence[tuple[Tensor, Tensor | None, Tensor | None]],
    ) -> None:
        """Score two passes, from their pairs of outputs, and each weight's two gradients."""
        pairs = {
            weight: (first, second)
            for weight, first, second in gradients
            if first is not None and second is not None
        }
        differing = [weight for weight, pair in pairs.items() if not are_equal(*pair)]
        outputs_differ = not all(are_equal(*pair) for pair in outputs)
        is_same = not (differing or outputs_differ or len(pairs) < len(gradients))
        is_promised = torch.are_deterministic_algorithms_enabled()
        is_trial = self._trials > 0 and not is_promised
        self._trials -= is_trial
        score = 0.0 if is_same else math.inf
        is_exact = self._is_exact and all(weight.is_cpu for weight in pairs)
        if not is_same and (is_trial or not (is_promised or is_exact)):
            score = max(map(_relative_difference, (outputs, list(pairs.values())))) / _MARGIN
        if is_trial and not is_same:
            self._note_failed_trial(is_rounding=score <= 1 / 10)
        elif not is_trial:
            layer = None if outputs_differ or not differing else self._last_layer(differing)
            self._findings.append((Finding(RERUN, layer, torch.tensor(score)), score))

    def _last_layer(self, weights: Sequence[Tensor]) -> str | None:
        """Name the last layer that holds one of these weights. The backward pass met it first."""
        wanted = set(weights)
        names = [name for name, weight in self._model.named_parameters() if weight in wanted]
        return name_without_wrappers(names[-1]).rpartition(".")[0] if names else None

    def _note_failed_trial(self, *, is_rounding: bool) -> None:
        if not is_rounding:
            self._has_failed_trial = True
            warnings.warn(
                f"the check {RERUN!r} is off, because a pass gave very different values when it "
                "was run again, before the model had shown that it repeats itself. Either the "
                "device is faulty, or the function takes new data in each call, or has state or a "
                "random generator of its own",
                stacklevel=6,
            )
        elif self._is_exact:
            self._is_exact = False
            warnings.warn(
                f"the check {RERUN!r} will report only large differences, because a pass gave "
                "slightly different values when it was run again. Either a kernel is not "
                "deterministic, or the device is faulty. torch.use_deterministic_algorithms(True) "
                "tells the two apart",
                stacklevel=6,
            )
