"""Forecasts a faulty unit's operations in a step from the model, where no step came before it.

The forecast expects a matmul for each of the model's weights, and the gradients of each forward
matmul. It improves as the step runs. The model itself is not run ahead of time, since a call may
have effects, such as filling a cache or waiting for other ranks.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from stuckat.core.trace import FORWARD, GRAD_INPUTS, GRAD_WEIGHTS
from stuckat.injector.exact.forecast import MOST_RECOUNTED, Count, Name, Work, is_first_pass
from stuckat.injector.executions import NO_GRADIENTS, Execution
from stuckat.intercept.layers import Layer, bare_matrices
from stuckat.intercept.matmuls import Matmul, axes_of
from stuckat.intercept.torch_internals import base_of


class Weight(NamedTuple):
    """A matrix of a model, which is expected to be multiplied once in a forward pass.

    Attributes:
        layer: The layer that owns it.
        sizes: The (batch, n, k) of that matmul.
        is_transposed: It is stored as (n, k), and so is its gradient.
        shrink: By how much strides and pooling have divided the positions before it. None means
            that a whole image has become a single row.
    """

    layer: Layer
    sizes: tuple[int, int, int]
    is_transposed: bool
    shrink: float | None


def _stride_of(module: nn.Module) -> float:
    """Give the factor by which a convolution or a pooling layer divides an image's positions."""
    name, stride = type(module).__name__, getattr(module, "stride", None)
    kernel = getattr(module, "kernel_size", None)
    if isinstance(stride, int) and name[-2:] in ("1d", "2d", "3d"):
        return float(stride ** int(name[-2]))
    # A strided 1 x 1 convolution is a shortcut beside another one with the same stride.
    if not isinstance(stride, tuple) or not isinstance(kernel, tuple) or math.prod(kernel) == 1:
        return 1.0
    return 1 / math.prod(stride) if "Transpose" in name else float(math.prod(stride))


def weights_of(layers: Sequence[Layer]) -> Iterator[Weight]:
    """List the matrices of some modules, which must come in the model's own order."""
    shrink: float | None = 1.0
    channels = None  # of the latest convolution, until a linear layer follows
    for layer in layers:
        module, stride = layer.module, _stride_of(layer.module)
        before, shrink = shrink, shrink and shrink * stride
        if channels and type(module).__name__.startswith(("Adaptive", "Flatten")):
            shrink = None
        is_known = layer.operation in ("linear", "conv", "multihead")
        for weight in layer.own_weights() if is_known else bare_matrices(module):
            if nn.parameter.is_lazy(weight) or weight.dim() < 2:
                continue
            if layer.operation == "conv":
                groups, channels = getattr(module, "groups", 1), getattr(module, "out_channels", 0)
                sizes = groups, len(weight) // groups, math.prod(weight.shape[1:])
                yield Weight(layer, sizes, True, before if stride < 1 else shrink)
                continue
            is_transposed = layer.operation == "multihead" or hasattr(module, "in_features")
            n, k = weight.shape[-2:] if is_transposed else weight.shape[:-3:-1]
            shrink, channels = shrink if channels in (None, k) else None, None
            yield Weight(layer, (1, n, k), is_transposed, shrink)


def _gradients(
    work: Work, *, of_input: bool, phase_of_b: str | None, is_transposed: bool
) -> list[Work]:
    """List a forward matmul's gradient matmuls. That of B has the phase `phase_of_b`, if any."""
    batch, m, n, k = work.shape
    of_a = work._replace(phase=GRAD_INPUTS, shape=(batch, m, k, n))
    shape = (batch, n, k, m) if is_transposed else (batch, k, n, m)
    of_b = work._replace(phase=phase_of_b, shape=shape)
    return ([of_b] if phase_of_b else []) + ([of_a] if of_input else [])


def _parent_of(layer: Layer) -> str:
    return layer.name.rpartition(".")[0]


class ModelForecast:
    """Expects each weight to be multiplied once, by as many tokens as the latest one was.

    A matmul without a weight, as in attention, is expected in the other modules of the same class
    once it has been seen. Each forward matmul that has run is expected to have its gradients.

    Args:
        layers: All the modules that may run, in the model's own order.
        count: Counts a matmul's operations in the running step.
        has_backward: Whether a backward pass will follow the forward pass.
        later_passes: How many more such passes the step is known to have.
    """

    def __init__(
        self, layers: Sequence[Layer], count: Count, *, has_backward: bool, later_passes: int
    ) -> None:
        self._count, self._has_backward, self._later_passes = count, has_backward, later_passes
        self._layers = {id(layer.module): layer for layer in layers}
        self._weights = list(weights_of(layers))
        self._weights_in: dict[int, list[int]] = defaultdict(list)  # indices, by the module's id
        for index, weight in enumerate(self._weights):
            self._weights_in[id(weight.layer.module)].append(index)
        self._first_run = len(self._weights)  # the lowest index of a weight that has been used
        self._modules_run: set[int] = set()
        # The rows of a matmul whose `shrink` is 1, and those of one whose `shrink` is None.
        self._rows = 0.0, 0
        # The operations still expected of each weight, by its index, and of each module's matmuls
        # without a weight, by the module's id. Both include the gradients.
        self._unused = dict.fromkeys(range(len(self._weights)), 0)
        self._products: dict[int, list[int]] = defaultdict(list)
        self._gradients: list[tuple[Work, int]] = []  # The backward pass begins with the last.
        self._needs_input_gradients = False
        self._done = self._recounted = 0
        self._rest = 0  # the sum of `_unused`, `_products` and `_gradients`

    def after(self, name: Name, work: Work, matmul: Matmul) -> int:
        if is_first_pass(name[1]):
            self._see_forward(work, matmul, name[1])
        else:
            self._rest -= sum(self._unused.values()) + sum(map(sum, self._products.values()))
            self._unused.clear()
            self._products.clear()
            if work.phase != FORWARD or matmul.out.changes is not None:
                self._see_backward(work)
        self._done += self._count(work)
        return self._rest + self._later_passes * (self._done + self._rest)

    def _cost(self, work: Work, phase_of_b: str | None, is_transposed: bool) -> int:
        """Count the operations of a forward matmul that is yet to run, and of its gradients."""
        works = _gradients(work, of_input=True, phase_of_b=phase_of_b, is_transposed=is_transposed)
        return self._count(work) + (sum(map(self._count, works)) if self._has_backward else 0)

    def _weight_used_by(self, work: Work) -> int | None:
        """Give the index of the weight that a forward matmul multiplies, if it is an unused one."""
        own = [index for index in self._weights_in[id(work.module)] if index in self._unused]
        _, m, n, k = work.shape
        for index in own:
            if math.prod(self._weights[index].sizes[1:]) == n * k:
                return index
        # An attention module's other matmuls have no weight, and may be of any size.
        is_sure = own and self._weights[own[0]].layer.operation != "multihead"
        return own[0] if is_sure and self._weights[own[0]].sizes[1:] in ((m, k), (k, m)) else None

    def _use_weight(self, index: int, work: Work, matmul: Matmul) -> None:
        """Cross a weight off, and expect the others to meet as many tokens as it did."""
        self._rest -= self._unused.pop(index)
        used, self._first_run = self._weights[index], min(self._first_run, index)
        tokens = math.prod(work.shape) // max(math.prod(used.sizes), 1)
        images = len(matmul.a.source) if matmul.out.convolution else tokens
        rows = (tokens * used.shrink if used.shrink else self._rows[0], images)
        if index == len(self._weights) - 1:
            self._give_up_skipped(used)
        if rows == self._rows or self._recounted >= MOST_RECOUNTED:
            return
        self._rows = rows
        self._recounted += len(self._unused)
        for other, earlier in self._unused.items():
            layer, (batch, n, k), is_transposed, shrink = self._weights[other]
            m = max(round(rows[0] / shrink), 1) if shrink else images
            forward = Work(layer.module, layer.name, FORWARD, (batch, m, n, k))
            phase_of_b = GRAD_WEIGHTS if layer.trains_a_weight else None
            self._unused[other] = self._cost(forward, phase_of_b, is_transposed)
            self._rest += self._unused[other] - earlier

    def _give_up_skipped(self, last: Weight) -> None:
        """Stop expecting what was passed over on the way to the last weight, such as idle experts.

        A layer that stands beside that weight, or before all that have run, may still be to come.
        """
        for index in list(self._unused):
            layer = self._weights[index].layer
            is_near = index < self._first_run or _parent_of(layer) == _parent_of(last.layer)
            is_plain = layer.operation in ("linear", "conv")
            if not (is_plain and is_near) and layer is not last.layer:
                self._rest -= self._unused.pop(index)

    def _expect_products(self, work: Work, *, is_fused: bool) -> None:
        """Expect a matmul without a weight in the like modules that have not run yet."""
        batch, m, n, k = work.shape
        layer, works = self._layers.get(id(work.module)), [work]
        if is_fused or (layer and layer.operation in ("attention", "multihead")):
            works.append(work._replace(shape=(batch, m, k, n)))  # the weights times the values

        def expect_in(module: nn.Module | None, name: str | None, first: int) -> None:
            moved = [product._replace(module=module, layer=name) for product in works]
            costs = [
                self._cost(product, GRAD_INPUTS, is_fused and product is moved[0])
                for product in moved
            ]
            costs[0] += self._count(moved[0]) if is_fused and self._has_backward else 0
            self._products[id(module)] += costs[first:]
            self._rest += sum(costs[first:])

        expect_in(work.module, work.layer, 1)
        for key, other in self._layers.items():
            if type(other.module) is type(work.module) and key not in self._modules_run:
                expect_in(other.module, other.name, 0)

    def _see_forward(self, work: Work, matmul: Matmul, execution: Execution) -> None:
        layer, is_fused = self._layers.get(id(work.module)), matmul.out.changes is not None
        self._modules_run.add(id(work.module))
        index = None if is_fused else self._weight_used_by(work)
        has_weight = index is not None or isinstance(base_of(matmul.b.source), nn.Parameter)
        has_weight |= layer is not None and layer.operation in ("linear", "conv")
        if index is not None:
            self._use_weight(index, work, matmul)
        elif self._products[id(work.module)]:
            self._rest -= self._products[id(work.module)].pop(0)
        elif not has_weight:
            self._expect_products(work, is_fused=is_fused)
        if not self._has_backward or execution.kind == NO_GRADIENTS:
            return
        # Within a compiled graph, or a custom Function, no tensor says that it needs a gradient.
        self._needs_input_gradients |= matmul.a.source.requires_grad
        phase_of_b = GRAD_INPUTS if self._needs_input_gradients else None
        if has_weight:
            is_trained = matmul.b.source.requires_grad or (layer and layer.trains_a_weight)
            phase_of_b = GRAD_WEIGHTS if is_trained else None
        # Torch gives B's gradient the memory layout of B, except in a batch.
        runs_along_k = axes_of(matmul.b.layout)[-1][1] == 1
        is_transposed = runs_along_k and (is_fused or matmul.b.stored.ndim == 2)
        is_transposed |= matmul.out.convolution is not None
        works = _gradients(
            work,
            of_input=self._needs_input_gradients,
            phase_of_b=phase_of_b,
            is_transposed=is_transposed,
        )
        if is_fused and is_transposed:  # The backward kernel computes the scores again.
            works.append(work)
        self._expect_gradients([(gradient, self._count(gradient)) for gradient in works])
        self._needs_input_gradients |= phase_of_b is not None

    def _expect_gradients(self, gradients: Sequence[tuple[Work, int]]) -> None:
        self._gradients += gradients
        self._rest += sum(operations for _, operations in gradients)

    def _see_backward(self, work: Work) -> None:
        """Cross a gradient off, with those of later layers, which the loss did not depend on."""
        for position in reversed(range(len(self._gradients))):
            expected = self._gradients[position][0]
            if expected.module is work.module and expected.phase == work.phase:
                removed = self._gradients[position:]
                del self._gradients[position:]
                self._rest -= sum(operations for _, operations in removed)
                self._expect_gradients(
                    [
                        (later, operations)
                        for later, operations in removed[1:]
                        if later.module is work.module or work.phase == FORWARD
                    ]
                )
                return
