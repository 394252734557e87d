"""The checks in a model's step: a probe of the device, and the others on one of its matmuls."""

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
from stuckat.detect.checks.arithmetic import OF_PRODUCTS, Product, probe
from stuckat.intercept.dispatch import running_check
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.labels import Label
from stuckat.intercept.layers import bare_matrices, is_linear
from stuckat.intercept.matmuls import Matmul, UnreachableError
from stuckat.intercept.torch_internals import own_parameter

_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_STEPS_BEFORE_ANY_LAYER = 2


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    layer: str | None
    score: Tensor  # still on its device


def _multiplies(module: nn.Module) -> bool:
    """Tell whether a module is a linear layer, or holds a mixture's experts."""
    if is_linear(module):  # its weight may be pruned, parametrized, or sharded by ZeRO-3
        return True
    if "Embedding" in type(module).__name__ or isinstance(module, nn.Embedding):
        return False
    if (weight := own_parameter(module, "weight")) is not None:
        return not nn.parameter.is_lazy(weight) and weight.dim() == 2
    return any(matrix.dim() == 3 for matrix in bare_matrices(module))


def _product_of(matmul: Matmul) -> Product | None:
    """Give the first product of a batch as the checks take it, if they can."""
    a, b, out = matmul.a, matmul.b, matmul.out
    result = out.tensor
    is_plain = a.view.dim() == b.view.dim() == 3 and result.dim() in (2, 3) and not out.folded
    if not is_plain or out.why_no_formula or (out.alpha, out.beta) != (1, 1):
        return None
    if result.dtype not in _TYPES or result.shape[-2:] != (a.rows, b.rows):
        return None
    rows, columns, bias = a.view[0], b.view[0].T, out.bias
    if result.dim() == 3:
        result, bias = result[0], None if bias is None else bias.expand(result.shape)[0]
    if out.scales:
        rows, columns = rows.float() * out.scales[0], columns.float() * out.scales[1]
    return Product(rows, columns, bias, result, of_fp8=bool(out.scales))


class Checks(Handler):
    """The checks of one model. They draw from a generator of their own, and change nothing."""

    stage, reads_matmuls = Stage.OBSERVE, True

    def __init__(
        self,
        model: nn.Module,
        names: Sequence[str],
        seed: int,
        after_call: Callable[[], None],
        *,
        in_inference: bool = False,
    ) -> None:
        """
        Args:
            model: The model, without its wrappers.
            names: The checks to run.
            seed: Chooses the layers, and the parts of their matmuls.
            after_call: Is called when an outermost call of the model has returned.
            in_inference: Check every call, and only forward. Otherwise evaluations are left out.
        """
        self._model, self._seed, self._after_call = model, seed, after_call
        self._probes, self._in_inference = "probe" in names, in_inference
        self._own = {name: OF_PRODUCTS[name] for name in names if name in OF_PRODUCTS}
        self.on_new_modules()
        if self._own and not self._layers and not self._probes:
            raise OptionError(f"{next(iter(self._own))} needs a linear layer; use the probe alone")
        self._generator, self._findings = torch.Generator(), list[Finding]()
        self._dtype: torch.dtype | None = None  # of the last linear layer's matmul that was seen
        self._is_checked_call = self._probe_is_due = False
        self._awaited: set[int] = set()  # the layers whose matmul the step's check may take
        self._turn = self._steps_begun = 0
        self.done: Counter[str] = Counter()
        self.seconds: dict[str, float] = defaultdict(float)
        self.why_unchecked: str | None = None  # the latest reason why a matmul could not be checked
        if not self._layers:
            self.why_unchecked = (
                "the model has no linear layer with floating-point weights; convolutions and "
                "integer matmuls are not checked"
            )

    def on_new_modules(self) -> None:
        self._layers = [module for module in self._model.modules() if _multiplies(module)]
        self._layer_ids = set(map(id, self._layers))

    def begin(self, step: int) -> None:
        """Layers take turns, in an order that follows from the seed, and so do their matmuls."""
        self._generator.manual_seed(int(random_words(self._seed, "checks", 1, step)[0]))
        self._probe_is_due = self._probes
        self._steps_begun += 1
        if not self._own or not self._layers:
            return
        round_number, at = divmod(step, len(self._layers))
        order = random_words(self._seed, f"layers {round_number}", len(self._layers)).argsort()
        self._awaited = {id(self._layers[order[at]])}
        # 0 is the forward matmul, and the others count its gradients from the last.
        self._turn = 0 if self._in_inference else int(round_number + order[at]) % 3
        if self._steps_begun > _STEPS_BEFORE_ANY_LAYER and not self.done[next(iter(self._own))]:
            self._awaited, self._turn = self._layer_ids, 0  # most may be frozen, or never run

    def end(self) -> None:
        """Check nothing more until the next step begins."""
        self._probe_is_due, self._awaited = False, set()

    def take(self) -> list[tuple[Finding, float]]:
        """Give what was found since the last call, which waits for the device."""
        findings, self._findings = self._findings, []
        return [(finding, float(finding.score)) for finding in findings]

    def begin_call(self, module: nn.Module | None) -> None:
        # A reentrant checkpoint's first pass has no gradients either.
        is_training = (
            torch.is_grad_enabled() or (self._model if module is None else module).training
        )
        self._is_checked_call = is_training or self._in_inference

    def end_call(self, output: Any) -> None:
        if self._probe_is_due and self._is_checked_call:  # no linear layer showed us its type
            weights = (weight for weight in self._model.parameters() if weight.dtype in _TYPES)
            weight = next(weights, torch.empty(0))
            device, dtype = weight.device, self._dtype or weight.dtype
            if torch.is_autocast_enabled(device.type):
                dtype = torch.get_autocast_dtype(device.type)
            self._probe(dtype, device)
        self._after_call()

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        self.why_unchecked = why_opaque or self.why_unchecked

    def wants(self, module: nn.Module | None) -> bool:
        for_probe = self._probe_is_due and self._is_checked_call
        return id(module) in (self._layer_ids if for_probe else self._awaited)

    def wants_gradients(self, module: nn.Module | None) -> bool:
        return self._turn > 0 and id(module) in self._awaited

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
        if self._probe_is_due and result.dtype in _TYPES:
            self._dtype = result.dtype
            self._probe(result.dtype, result.device)
        if id(label.module) not in self._awaited or is_forward != (self._turn == 0):
            return
        if not is_forward and label.order != -self._turn % label.siblings:
            return
        with running_check(label.phase):
            product = _product_of(max(matmuls, key=lambda matmul: matmul.macs))
        if product is None:
            self.why_unchecked = f"the checks cannot take {name} apart"
            return
        self._awaited = set()
        for check_name, check in self._own.items():
            with self._running(check_name, label.phase):
                score = check(product, self._generator)
            self._findings.append(Finding(check_name, label.layer, score))

    def _probe(self, dtype: torch.dtype, device: torch.device) -> None:
        self._probe_is_due = False
        with self._running("probe", None):
            self._findings.append(Finding("probe", None, probe(dtype, device, self._generator)))

    @contextmanager
    def _running(self, name: str, phase: str | None) -> Iterator[None]:
        started = time.perf_counter()
        with running_check(phase):
            yield
        self.done[name] += 1
        self.seconds[name] += time.perf_counter() - started
