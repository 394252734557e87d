"""Labelling the matmuls of a graph while Inductor compiles it.

A compiled graph calls no module and makes one autograd node, so it cannot be labelled as it runs.
Instead, the Python that Inductor generates gains a line before each matmul, which announces its
label. The graph and its kernels stay as they are, so no bit of a result changes.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, fx

from stuckat.core.trace import FORWARD, GRAD_INPUTS, GRAD_WEIGHTS
from stuckat.intercept import torch_internals
from stuckat.intercept.attention import attention_phase, is_fused_attention
from stuckat.intercept.operations import base_name, may_multiply, operand_names
from stuckat.intercept.torch_internals import (
    argument_names,
    autograd_number_of,
    decomposed_operation,
    is_in_backward_graph,
    notes_on,
    set_notes,
)

_RUNTIME = "stuckat_compiled"
IMPORT_LINE = f"from stuckat.intercept import compiled as {_RUNTIME}"

# Keys in a node's notes. Their values are numbers and our own words, never a user's text.
_SOURCE, _LAYER, _GRADIENTS = "stuckat_source", "stuckat_layer", "stuckat_gradients"

_TEMPLATE = "Inductor replaced it with a template of its own, as under max-autotune"
_REWRITTEN = "Inductor rewrote it as element-wise arithmetic"


class Announcement(NamedTuple):
    """What generated code says of the operation that it is about to call."""

    layer: int | None  # among the graph's layers; None for the module that called the graph
    phases: tuple[str, ...]  # of its results; empty for a backward operation that we cannot read
    order: int = 0  # as in `Gradient`
    siblings: int = 1


def _multiplies(target: Any) -> bool:
    if not (hasattr(target, "namespace") and hasattr(target, "name")):
        return False
    name = target.name()
    return may_multiply(name) if "::" in name else "attention" in name  # such as flex_attention


def _name_of(target: Any) -> str:
    return str(target.name())


def _operands(node: fx.Node) -> list[fx.Node]:
    if "::" not in _name_of(node.target):
        return []
    named = dict(zip(argument_names(node.target), node.args, strict=False)) | dict(node.kwargs)
    found = (named[name] for name in operand_names(node.target))
    return [operand for operand in found if isinstance(operand, fx.Node)]


def _size(node: fx.Node) -> str:
    """Give the number of elements as text: comparing symbolic sizes would add guards."""
    value = node.meta.get("val")
    return str(value.numel()) if isinstance(value, Tensor) else ""


def _weights_in(graph: fx.Graph, static_inputs: Sequence[int]) -> set[fx.Node]:
    """Find the parameters and buffers, and what is computed from them and constants alone."""
    inputs = graph.find_nodes(op="placeholder")
    weights = {inputs[at] for at in static_inputs}
    data = {node for node in inputs if isinstance(node.meta.get("val"), Tensor)} - weights
    for node in graph.nodes:
        sources = node.all_input_nodes
        if any(source in data for source in sources) or "embedding" in str(node.target):
            data.add(node)
        elif any(source in weights for source in sources):
            weights.add(node)
    return weights


def _gradient_phases(
    node: fx.Node, forward: Sequence[fx.Node], weights: set[fx.Node]
) -> tuple[str, ...]:
    """A weight's gradient has the weight's size, and does not read the weight."""
    if "::" in _name_of(node.target) and is_fused_attention(node.target):
        return (attention_phase(node.target),)
    if not (operands := _operands(node)):
        return ()
    if base_name(node.target) == "convolution_backward":
        arguments: Any = node.args
        both = zip(arguments[1:3], arguments[10], strict=False)
        return tuple(
            GRAD_WEIGHTS if of in weights else GRAD_INPUTS for of, wanted in both if wanted
        )
    factors = [operand for matmul in forward for operand in _operands(matmul)]
    sizes = {_size(factor) for factor in factors if factor in weights}
    only_weights = bool(factors) and all(factor in weights for factor in factors)
    fits = _size(node) in sizes and not any(operand in weights for operand in operands)
    return (GRAD_WEIGHTS if only_weights or fits else GRAD_INPUTS,)


@functools.cache
def _source_digest() -> bytes:
    """Generated code is cached on disk, and must not outlive the code that wrote it."""
    files = (
        Path(__file__),
        Path(torch_internals.__file__),
        Path(__file__).with_name("operations.py"),
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def all_nodes(graph_module: fx.GraphModule) -> Iterator[fx.Node]:
    """Give a graph's nodes and those of its subgraphs, such as a checkpointed block's."""
    for part in graph_module.modules():
        if isinstance(part, fx.GraphModule):
            yield from part.graph.nodes


class GraphLabeller:
    """Follows the compilation of one of Dynamo's graphs, as an `InductorListener`."""

    def __init__(self, nodes: Sequence[fx.Node], layers: Sequence[int | None]) -> None:
        """Take Dynamo's nodes, and the number of each one's layer."""
        for source, (node, layer) in enumerate(zip(nodes, layers, strict=True)):
            set_notes(node, notes_on(node) | {_SOURCE: source, _LAYER: layer})
        self.cache_key = hashlib.sha256(_source_digest() + repr(layers).encode()).hexdigest()
        self.is_inductor = self.cuda_graphs = self.cpp_wrapper = self.freezing = False
        self._called: set[fx.Node] = set()

    def on_settings(self, *, cuda_graphs: bool, cpp_wrapper: bool, freezing: bool) -> None:
        self.is_inductor, self.cuda_graphs, self.cpp_wrapper = True, cuda_graphs, cpp_wrapper
        self.freezing = freezing

    def on_joint_graph(self, graph: fx.Graph, static_inputs: Sequence[int]) -> None:
        weights = _weights_in(graph, static_inputs)
        forward: dict[object, list[fx.Node]] = defaultdict(list)
        backward: dict[tuple[object, object], list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            source = notes_on(node).get(_SOURCE)
            if is_in_backward_graph(node):
                set_notes(node, notes_on(node) | {_GRADIENTS: ((), 0, 1)})
                if _multiplies(node.target):
                    backward[source, autograd_number_of(node)].append(node)
            elif _multiplies(node.target):
                forward[source].append(node)
        for (source, number), nodes in backward.items():
            # One line of the model may hold several matmuls. A custom Function numbers none of its.
            own = [node for node in forward[source] if autograd_number_of(node) == number]
            for order, node in enumerate(nodes):
                phases = _gradient_phases(node, own or forward[source], weights)
                set_notes(node, notes_on(node) | {_GRADIENTS: (phases, order, len(nodes))})

    @contextmanager
    def rewriting(self, graph: fx.Graph, nodes: Sequence[fx.Node]) -> Iterator[None]:
        """Pass a matmul's label on, as when a matmul and a sum become one `addmm`."""
        matmul = next((node for node in nodes if _multiplies(node.target)), None)
        if matmul is None:
            yield
            return
        notes, before = notes_on(matmul), set(graph.nodes)
        yield
        ours = {key: notes[key] for key in (_SOURCE, _LAYER, _GRADIENTS) if key in notes}
        for node in set(graph.nodes) - before:
            set_notes(node, notes_on(node) | ours)

    def lines_around(self, node: fx.Node) -> tuple[str, str] | None:
        # A matmul that Inductor matched as a pattern has a plain function as its target.
        if not _multiplies(node.target) and hasattr(node.target, "name"):
            return None
        self._called.add(node)
        return f"{_RUNTIME}.announce({_announcement(node)!r})", f"{_RUNTIME}.announce(None)"

    def last_lines(self, graph: fx.Graph) -> list[str]:
        """Report the matmuls that will never reach the dispatcher."""
        lines, known = [], {_identity(node) for node in self._called}
        for node in (node for node in graph.nodes if node not in self._called):
            original = decomposed_operation(node)
            if _multiplies(node.target):
                name, reason = _name_of(node.target), _TEMPLATE
            elif _multiplies(original) and _is_product(node) and _identity(node) not in known:
                known.add(_identity(node))
                name, reason = _name_of(original), _REWRITTEN
            else:
                continue
            lines.append(f"{_RUNTIME}.report({_announcement(node)!r}, {name!r}, {reason!r})")
        return lines


def _identity(node: fx.Node) -> object:
    notes = notes_on(node)
    return notes.get(_SOURCE), notes.get(_GRADIENTS)


def _is_product(node: fx.Node) -> bool:
    return str(node.target) == "aten.mul.Tensor" and len(node.all_input_nodes) == 2


def _announcement(node: fx.Node) -> tuple[Any, ...] | None:
    """Give an `Announcement` as a plain tuple, whose text is a constant in generated code. Give
    None if one of Inductor's passes has lost the node's notes."""
    notes = notes_on(node)
    return (notes[_LAYER], *notes.get(_GRADIENTS, ((FORWARD,), 0, 1))) if _LAYER in notes else None
