"""Labelling the matmuls of a graph while Inductor compiles it.

A matmul's label gives its layer and its phase: the forward pass, or one of the two gradients. A
compiled graph calls no module and makes just one autograd node, so its matmuls cannot be labelled
as they run. Instead we note each matmul's label on its FX node during compilation. The Python that
Inductor generates then gains a line before each matmul, which passes the label to `announce` in
`compiled.py`. The graph and its kernels stay as they are, so no bit of a result changes.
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
from stuckat.intercept.attention.kernels import attention_phase, is_fused_attention
from stuckat.intercept.operations import base_name, may_multiply, operand_names
from stuckat.intercept.torch_internals import (
    argument_names,
    autograd_number_of,
    decomposed_operation,
    is_in_backward_graph,
    notes_on,
    set_notes,
)

_RUNTIME = "stuckat_compiled"  # the name under which generated code imports `compiled.py`
IMPORT_LINE = f"from stuckat.intercept import compiled as {_RUNTIME}"

# Keys of our notes on an FX node. The notes end up in generated code, so they hold only numbers and
# our own words, and never a user's text.
_SOURCE = "stuckat_source"  # the index of the node in Dynamo's graph that this one came from
_LAYER = "stuckat_layer"  # the index of its layer
_GRADIENTS = "stuckat_gradients"  # for a backward node: the other fields of its `Announcement`

# The reasons why a compiled matmul may never reach the dispatcher.
_TEMPLATE = "Inductor replaced it with a template of its own, as under max-autotune"
_REWRITTEN = "Inductor rewrote it as element-wise arithmetic"


class Announcement(NamedTuple):
    """What generated code says of the operation that it is about to call.

    Attributes:
        layer: The index of its layer in the graph, or None for the module that called the graph.
        phases: The phase of each of its results. Empty for a backward operation that we cannot
            read.
        order: In the backward pass, its index among the gradient matmuls of one forward matmul.
        siblings: How many gradient matmuls that forward matmul has, this one included.
    """

    layer: int | None
    phases: tuple[str, ...]
    order: int = 0
    siblings: int = 1


def _multiplies(target: Any) -> bool:
    """Tell whether an FX node's target is an operation that may multiply matrices."""
    if not (hasattr(target, "namespace") and hasattr(target, "name")):
        return False
    name = target.name()
    # A name without a namespace is a higher-order operation's, such as flex_attention.
    return may_multiply(name) if "::" in name else "attention" in name


def _name_of(target: Any) -> str:
    return str(target.name())


def _operands(node: fx.Node) -> list[fx.Node]:
    if "::" not in _name_of(node.target):
        return []
    named = dict(zip(argument_names(node.target), node.args, strict=False)) | dict(node.kwargs)
    operands = (named[name] for name in operand_names(node.target))
    return [operand for operand in operands if isinstance(operand, fx.Node)]


def _size(node: fx.Node) -> str:
    """Give a node's number of elements as text, since comparing symbolic sizes would add guards."""
    value = node.meta.get("val")
    return str(value.numel()) if isinstance(value, Tensor) else ""


def _weights_in(graph: fx.Graph, static_inputs: Sequence[int]) -> set[fx.Node]:
    """Find the parameters and buffers, and what is computed from them and constants alone."""
    inputs = graph.find_nodes(op="placeholder")
    weights = {inputs[index] for index in static_inputs}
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
    """Give the phase of each result of a backward matmul.

    A matmul computes a weight's gradient if its result has the weight's size and neither of its
    operands is a weight.

    Args:
        node: The backward matmul.
        forward: The forward matmuls that it may belong to.
        weights: The graph's nodes that are weights.
    """
    if "::" in _name_of(node.target) and is_fused_attention(node.target):
        return (attention_phase(node.target),)
    if not (operands := _operands(node)):
        return ()
    if base_name(node.target) == "convolution_backward":
        arguments: Any = node.args
        input_and_kernel, output_mask = arguments[1:3], arguments[10]
        return tuple(
            GRAD_WEIGHTS if operand in weights else GRAD_INPUTS
            for operand, wanted in zip(input_and_kernel, output_mask, strict=False)
            if wanted
        )
    factors = [operand for matmul in forward for operand in _operands(matmul)]
    sizes = {_size(factor) for factor in factors if factor in weights}
    only_weights = bool(factors) and all(factor in weights for factor in factors)
    fits = _size(node) in sizes and not any(operand in weights for operand in operands)
    return (GRAD_WEIGHTS if only_weights or fits else GRAD_INPUTS,)


@functools.cache
def _source_digest() -> bytes:
    """Hash the source files that decide the labels, for the key of Inductor's cache on disk.

    Without this, code that an older stuckat generated would go on being used.
    """
    files = (
        Path(__file__),
        Path(torch_internals.__file__),
        Path(__file__).with_name("operations.py"),
        Path(__file__).with_name("attention") / "kernels.py",
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def all_nodes(graph_module: fx.GraphModule) -> Iterator[fx.Node]:
    """Give a graph's nodes and those of its subgraphs, such as a checkpointed block's."""
    for part in graph_module.modules():
        if isinstance(part, fx.GraphModule):
            yield from part.graph.nodes


class GraphLabeller:
    """Labels the matmuls of one of Dynamo's graphs, as a `torch_internals.InductorListener`.

    Attributes:
        cache_key: Goes into the key of Inductor's cache, so that cached code has the right labels.
        is_inductor: Whether Inductor turned out to be the backend.
        cuda_graphs: Whether Inductor compiles with CUDA graphs.
        cpp_wrapper: Whether Inductor launches the kernels from C++.
        freezing: Whether Inductor turns the weights into constants.
    """

    def __init__(self, nodes: Sequence[fx.Node], layers: Sequence[int | None]) -> None:
        """Note two numbers on each of Dynamo's `nodes`: its index, and its entry in `layers`."""
        for source, (node, layer) in enumerate(zip(nodes, layers, strict=True)):
            set_notes(node, notes_on(node) | {_SOURCE: source, _LAYER: layer})
        self.cache_key = hashlib.sha256(_source_digest() + repr(layers).encode()).hexdigest()
        self.is_inductor = self.cuda_graphs = self.cpp_wrapper = self.freezing = False
        self._called: set[fx.Node] = set()  # the nodes that became calls of library kernels

    def on_settings(self, *, cuda_graphs: bool, cpp_wrapper: bool, freezing: bool) -> None:
        """Record the settings under which Inductor compiles this graph."""
        self.is_inductor, self.cuda_graphs, self.cpp_wrapper = True, cuda_graphs, cpp_wrapper
        self.freezing = freezing

    def on_joint_graph(self, graph: fx.Graph, static_inputs: Sequence[int]) -> None:
        """Note the phases of the backward matmuls, while both passes are still in one graph."""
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
            # One node of Dynamo's may hold several forward matmuls, so match them by autograd's
            # number. Within a custom Function no number matches, so every forward matmul of
            # Dynamo's node is a candidate.
            matching = [node for node in forward[source] if autograd_number_of(node) == number]
            for order, node in enumerate(nodes):
                phases = _gradient_phases(node, matching or forward[source], weights)
                set_notes(node, notes_on(node) | {_GRADIENTS: (phases, order, len(nodes))})

    @contextmanager
    def rewriting(self, graph: fx.Graph, nodes: Sequence[fx.Node]) -> Iterator[None]:
        """Copy a matmul's label to whatever replaces it, such as a fused `addmm`."""
        matmul = next((node for node in nodes if _multiplies(node.target)), None)
        if matmul is None:
            yield
            return
        notes, old_nodes = notes_on(matmul), set(graph.nodes)
        yield
        label = {key: notes[key] for key in (_SOURCE, _LAYER, _GRADIENTS) if key in notes}
        for node in set(graph.nodes) - old_nodes:
            set_notes(node, notes_on(node) | label)

    def lines_around(self, node: fx.Node) -> tuple[str, str] | None:
        """Give the lines that announce a matmul's label and clear it, or None for another node."""
        # A matmul that Inductor matched as a pattern has a plain function as its target.
        if not _multiplies(node.target) and hasattr(node.target, "name"):
            return None
        self._called.add(node)
        return f"{_RUNTIME}.announce({_announcement(node)!r})", f"{_RUNTIME}.announce(None)"

    def last_lines(self, graph: fx.Graph) -> list[str]:
        """Give a line of code to report each matmul that will never reach the dispatcher."""
        lines, accounted_for = [], {_matmul_key(node) for node in self._called}
        for node in graph.nodes:
            if node in self._called:
                continue
            original = decomposed_operation(node)
            if _multiplies(node.target):
                name, reason = _name_of(node.target), _TEMPLATE
            elif (
                _multiplies(original)
                and _is_elementwise_product(node)
                and _matmul_key(node) not in accounted_for
            ):
                accounted_for.add(_matmul_key(node))
                name, reason = _name_of(original), _REWRITTEN
            else:
                continue
            lines.append(f"{_RUNTIME}.report({_announcement(node)!r}, {name!r}, {reason!r})")
        return lines


def _matmul_key(node: fx.Node) -> object:
    """Give a key that is the same for all the nodes into which one matmul was rewritten."""
    notes = notes_on(node)
    return notes.get(_SOURCE), notes.get(_GRADIENTS)


def _is_elementwise_product(node: fx.Node) -> bool:
    return str(node.target) == "aten.mul.Tensor" and len(node.all_input_nodes) == 2


def _announcement(node: fx.Node) -> tuple[Any, ...] | None:
    """Give a node's `Announcement` as a plain tuple, which can be written into generated code.

    Give None if one of Inductor's passes has lost the node's notes.
    """
    notes = notes_on(node)
    if _LAYER not in notes:
        return None
    phases, order, siblings = notes.get(_GRADIENTS, ((FORWARD,), 0, 1))
    return notes[_LAYER], phases, order, siblings
