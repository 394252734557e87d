"""Decide which matmul to check in each step, and run the checks on it.

Checking every matmul would cost too much. So each step gives just one of the model's matmuls to the
checksum and the recomputation. Each step also runs the probe, a small extra matmul whose right
answer is known. `arithmetic.py` holds these three checks.

`Checks` is a `Handler`: a listener that the `stuckat.intercept` package calls for the model's
matmuls. Each matmul comes with a `Label`, which gives its layer and its pass (forward or backward).
`Monitor` and a study's detector log collect the scores of the checks.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stuckat.core.errors import OptionError
from stuckat.core.seeds import random_words
from stuckat.core.trace import FORWARD
from stuckat.detect.checks.arithmetic import PRODUCT_CHECKS, probe
from stuckat.detect.checks.products import random_window
from stuckat.intercept.dispatch import running_check
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.layers import bare_matrices, is_linear
from stuckat.intercept.matmuls import Matmul, UnreachableError
from stuckat.intercept.torch_internals import own_parameter

_CHECKED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# If no matmul has been checked after this many steps, check the next forward matmul of any layer.
_STEPS_BEFORE_ANY_LAYER = 2


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of running one check once.

    Attributes:
        check: The check's name.
        layer: The name of the layer whose matmul was checked. The probe has none.
        score: The largest error divided by its tolerance, so above 1 is an alarm. This scalar is
            left on its device, so that training need not wait for it.
    """

    check: str
    layer: str | None
    score: Tensor


def _has_checkable_matmul(module: nn.Module) -> bool:
    """Tell whether a module is a linear layer, or holds the experts of a mixture of experts."""
    # A linear layer counts even if its weight is hidden by pruning, a parametrization or ZeRO-3.
    if is_linear(module):
        return True
    if "Embedding" in type(module).__name__ or isinstance(module, nn.Embedding):
        return False
    if (weight := own_parameter(module, "weight")) is not None:
        return not nn.parameter.is_lazy(weight) and weight.dim() == 2
    return any(matrix.dim() == 3 for matrix in bare_matrices(module))


class Checks(Handler):
    """Runs the checks on one model's arithmetic.

    Call `begin` at the start of each step, and `take` to collect the scores. The checks draw from
    their own random generator, and change no bit of training.

    Args:
        model: The model, without its wrappers.
        names: The checks to run, from `names.CHECKS`.
        seed: Chooses the order of the layers, and which part of a matmul is checked.
        after_call: Is called whenever an outermost call of the model has returned.
        in_inference: If True, check every call of the model, but only its forward matmuls. If
            False, check gradient matmuls too, and skip the calls that only evaluate the model.

    Attributes:
        done: How many times each check has run.
        seconds: The time that each check has taken in all.
        why_unchecked: The latest reason why a matmul could not be checked, for use in a warning.
    """

    stage, reads_matmuls = HandlerOrder.OBSERVE, True

    def __init__(
        self,
        model: nn.Module,
        names: Sequence[str],
        seed: int,
        after_call: Callable[[], None],
        *,
        in_inference: bool = False,
    ) -> None:
        self._model, self._seed, self._after_call = model, seed, after_call
        self._has_probe, self._in_inference = "probe" in names, in_inference
        self._product_checks = {
            name: PRODUCT_CHECKS[name] for name in names if name in PRODUCT_CHECKS
        }
        self.on_new_modules()
        if self._product_checks and not self._layers and not self._has_probe:
            raise OptionError(
                f"{next(iter(self._product_checks))} needs a linear layer; use the probe alone"
            )
        self._generator = torch.Generator()
        self._findings: list[Finding] = []
        self._dtype: torch.dtype | None = None  # The type of the last linear layer's result.
        self._is_checked_call = self._probe_is_due = False
        self._layers_due: set[int] = set()  # The ids of the layers that this step may check.
        # Which of the layer's matmuls this step checks: 0 is the forward one, 1 the last of its
        # gradient matmuls, and 2 the one before that.
        self._turn = 0
        self._steps_begun = 0
        self.done: Counter[str] = Counter()
        self.seconds: dict[str, float] = defaultdict(float)
        self.why_unchecked: str | None = None
        if not self._layers:
            self.why_unchecked = (
                "the model has no linear layer with floating-point weights; convolutions and "
                "integer matmuls are not checked"
            )

    def on_new_modules(self) -> None:
        self._layers = [module for module in self._model.modules() if _has_checkable_matmul(module)]
        self._layer_ids = set(map(id, self._layers))

    def begin(self, step: int) -> None:
        """Start the step with this number, and choose the matmul that it will check.

        Each round of steps visits every layer once, in a shuffled order. A layer's forward matmul
        and its two gradient matmuls take turns from one round to the next.
        """
        self._generator.manual_seed(int(random_words(self._seed, "checks", 1, step)[0]))
        self._probe_is_due = self._has_probe
        self._steps_begun += 1
        if not self._product_checks or not self._layers:
            return
        round_number, position = divmod(step, len(self._layers))
        order = random_words(self._seed, f"layers {round_number}", len(self._layers)).argsort()
        self._layers_due = {id(self._layers[order[position]])}
        self._turn = 0 if self._in_inference else int(round_number + order[position]) % 3
        has_checked = self.done[next(iter(self._product_checks))] > 0
        if self._steps_begun > _STEPS_BEFORE_ANY_LAYER and not has_checked:
            # Most layers may be frozen or never run, so accept any layer's forward matmul.
            self._layers_due, self._turn = self._layer_ids, 0

    def end(self) -> None:
        """Check nothing more until the next step begins."""
        self._probe_is_due, self._layers_due = False, set()

    def take(self) -> list[tuple[Finding, float]]:
        """Remove and return the findings so far, each with its score. This waits for the device."""
        findings, self._findings = self._findings, []
        return [(finding, float(finding.score)) for finding in findings]

    def begin_call(self, module: nn.Module | None) -> None:
        # Reentrant activation checkpointing runs the forward pass of training with gradients off.
        # So a module that is in training mode also counts as training.
        is_training = (
            torch.is_grad_enabled() or (self._model if module is None else module).training
        )
        self._is_checked_call = is_training or self._in_inference

    def end_call(self, output: Any) -> None:
        if self._probe_is_due and self._is_checked_call:
            # No linear layer ran in this call, so the probe's type and device must be guessed.
            weights = (
                weight for weight in self._model.parameters() if weight.dtype in _CHECKED_DTYPES
            )
            weight = next(weights, torch.empty(0))
            device, dtype = weight.device, self._dtype or weight.dtype
            if torch.is_autocast_enabled(device.type):
                dtype = torch.get_autocast_dtype(device.type)
            self._probe(dtype, device)
        self._after_call()

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        self.why_unchecked = why_opaque or self.why_unchecked

    def wants(self, module: nn.Module | None) -> bool:
        # The probe takes its type and device from the first linear layer that runs.
        for_probe = self._probe_is_due and self._is_checked_call
        return id(module) in (self._layer_ids if for_probe else self._layers_due)

    def wants_gradients(self, module: nn.Module | None) -> bool:
        return self._turn > 0 and id(module) in self._layers_due

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        if id(label.module) in self._layer_ids:
            self.why_unchecked = f"{name} is out of reach: {reason}"

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        is_forward = label.phase == FORWARD
        if id(label.module) not in self._layer_ids or (is_forward and not self._is_checked_call):
            return
        result = matmuls[0].out.tensor
        if self._probe_is_due and result.dtype in _CHECKED_DTYPES:
            self._dtype = result.dtype
            self._probe(result.dtype, result.device)
        if id(label.module) not in self._layers_due or is_forward != (self._turn == 0):
            return
        # One forward matmul has `siblings` gradient matmuls, and `order` is the index among them.
        if not is_forward and label.order != -self._turn % label.siblings:
            return
        try:
            with running_check(label.phase):
                product = random_window(matmuls, self._generator, 10**6)
        except UnreachableError:
            self.why_unchecked = f"the checks cannot read {name} as a plain matmul"
            return
        self._layers_due = set()
        for check_name, check in self._product_checks.items():
            with self._running_check(check_name, label.phase):
                score = check(product, self._generator).score
            self._findings.append(Finding(check_name, label.layer, score))

    def _probe(self, dtype: torch.dtype, device: torch.device) -> None:
        self._probe_is_due = False
        with self._running_check("probe", None):
            self._findings.append(Finding("probe", None, probe(dtype, device, self._generator)))

    @contextmanager
    def _running_check(self, name: str, phase: str | None) -> Iterator[None]:
        """Mark the matmuls in the `with` block as a check's, and count the check and its time."""
        started = time.perf_counter()
        with running_check(phase):
            yield
        self.done[name] += 1
        self.seconds[name] += time.perf_counter() - started
