"""Every private name of torch that stuckat uses, each behind a small function of ours.

A new release of torch may change any of these names, and keeping them together leaves one file to
repair. Each name has a test in tests/intercept/test_torch_internals.py, whose failure says which
one has changed. Another test there keeps torch's private names out of all other files.
"""

import functools
import inspect
import re
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Literal, Protocol, TypeVar

import torch
import torch._dynamo
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._dynamo.convert_frame import output_codes
from torch._dynamo.output_graph import OutputGraph
from torch.autograd.function import BackwardCFunction
from torch.utils import _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])
Node = Any  # a node of autograd's graph
Operation = Any  # one overload of an operator, such as aten::mm.out

# Tensors and modules

CONVOLUTION = nn.modules.conv._ConvNd
BATCH_OR_INSTANCE_NORM = nn.modules.batchnorm._NormBase
# The attributes in which the wrappers of `torch.compile`, checkpointing and FSDP keep their module.
WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

foreach_norm: Callable[..., Sequence[Tensor]] = torch._foreach_norm  # each tensor's norm, in a list
foreach_divide: Callable[..., None] = torch._foreach_div_  # divides each tensor in a list, in place
scaled_mm: Callable[..., Tensor] = torch._scaled_mm  # the FP8 matmul


def tensors_in(values: Any) -> list[Tensor]:
    """List the tensors in nested lists, tuples and dictionaries."""
    if isinstance(values, Tensor):
        return [values]
    if type(values) in (tuple, list):  # much quicker than the general case
        return [tensor for value in values for tensor in tensors_in(value)]
    return [leaf for leaf in _pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    """Copy nested lists, tuples and dictionaries, with `function` applied to each tensor."""
    return _pytree.tree_map_only(Tensor, function, values)


def in_custom_function() -> bool:
    """Tell whether the `forward` of a `torch.autograd.Function` is running.

    Torch switches forward-mode differentiation off there, which `no_grad` does not do.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def base_of(tensor: Tensor) -> Tensor:
    """Give the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def shard_of(tensor: Tensor) -> Tensor:
    """Give a DTensor's local shard without running an operation, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    """Give a module's parameter of this name, or None. This never runs a parametrization."""
    return module._parameters.get(name)


def children_of(modules: Iterable[nn.Module]) -> list[nn.Module | None]:
    """List the children of some modules, quickly enough to do it for every call of a model."""
    return [child for module in modules for child in module._modules.values()]


def call_override(module: nn.Module) -> Callable[..., Any] | None:
    """Give what runs in place of a module's hooks and `forward`, as after `module.compile()`."""
    return module._compiled_call_impl


def set_call_override(module: nn.Module, override: Callable[..., Any] | None) -> None:
    """Make `override` run in place of a module's call, or with None, restore the usual call.

    Unlike a hook, an override is left out of copies, and adds nothing to a compiled graph.
    """
    if override is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = override


def call_without_override(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's hooks and `forward` with these arguments, bypassing any override."""
    return module._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]


def plain_call_of(module: nn.Module) -> Callable[..., Any]:
    """Give the bound method that runs a module's hooks and `forward`, bypassing any override."""
    return module._call_impl


# Optimizers


def takes_step_hooks(optimizer: object) -> bool:
    """Tell whether an object is a real torch optimizer, on which step hooks can be registered.

    `isinstance` cannot tell: Accelerate and Lightning wrap optimizers in subclasses that have no
    hooks.
    """
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def running_optimizer_steps(optimizers: Sequence[object]) -> int:
    """Count the running calls of these optimizers' `step`.

    Torch wraps each `step` in a function called `wrapper`, whose frames we look for on Python's
    stack.
    """
    return sum(
        frame.f_code.co_name == "wrapper"
        and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        and any(frame.f_locals.get("self") is optimizer for optimizer in optimizers)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


# Autograd

_ACCUMULATOR: type = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

# The node whose backward pass is running, or None outside a backward pass.
running_node: Callable[[], Node | None] = torch._C._current_autograd_node
# The number that autograd will give to the next node that this thread makes.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
# Whether a transform of `torch.func`, such as `grad` or `vmap`, is running.
under_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active


def in_backward() -> bool:
    """Tell whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    """Tell whether the running backward pass retains its graph, as with `create_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def node_number(node: Node) -> int:
    """Give a node's number. Autograd numbers each thread's nodes in the order it makes them."""
    return int(node._sequence_nr())


def is_custom_function(node: Node) -> bool:
    """Tell whether a node is that of a `torch.autograd.Function`, and not a built-in one."""
    return isinstance(node, BackwardCFunction)


def node_name(node: Node) -> str:
    """Give a node's name, such as "MmBackward0".

    A custom Function's node is its `ctx`, whose `name` method the Function's author may have
    overwritten. So its class's name is used.
    """
    return type(node).__name__ if isinstance(node, BackwardCFunction) else str(node.name())


def leaf_of(node: Node | None) -> Tensor | None:
    """Give the tensor into which a node accumulates its gradient, if it is such a node."""
    return node.variable if isinstance(node, _ACCUMULATOR) else None  # type: ignore[attr-defined]


def result_shape(node: Node, number: int = 0) -> Sequence[int]:
    """Give the shape of the result with index `number` of a node's forward operation."""
    result = node._input_metadata[number]
    return () if result.is_nested_tensor else result.shape


def will_run(node: Node | None) -> bool:
    """Tell whether the running backward pass needs a node's gradient."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # Torch raises this for the very leaves that `autograd.grad` asks for.
        return True


def nearest_caller() -> Literal["module", "checkpoint", "other"]:
    """Tell which is nearer on Python's stack: a module's call, or activation checkpointing.

    The search stops at the call that began a backward pass, and gives "other" if it has found
    neither.
    """
    frame, module_call = inspect.currentframe(), nn.Module._call_impl.__code__
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if frame.f_code is module_call:
            return "module"
        in_checkpoint = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        if in_checkpoint and frame.f_code.co_name != "__torch_dispatch__":
            return "checkpoint"
        frame = frame.f_back
    return "other"


# The dispatcher

_LAST_KEY = torch._C.DispatchKey.BackendSelect  # the last dispatch key before the device's own
# The bit that a set of keys has for the meta device, and not for the CPU.
_META_BIT = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.Meta).raw_repr()
    & ~torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).raw_repr()
)

without_autocast: Callable[[], AbstractContextManager[object]] = torch._C._DisableAutocast
without_function_modes: Callable[[], AbstractContextManager[object]] = torch._C.DisableTorchFunction


def has_dispatch_modes() -> bool:
    """Tell whether any `TorchDispatchMode` is active."""
    return torch._C._len_torch_dispatch_stack() > 0


def without_dispatch_modes() -> AbstractContextManager[object]:
    """Give a context within which no `TorchDispatchMode` sees an operation."""
    return _python_dispatch._disable_current_modes() if has_dispatch_modes() else nullcontext()


def argument_names(operation: Operation) -> list[str]:
    """List the names of an operation's arguments, in the order of its schema."""
    return [argument.name for argument in operation._schema.arguments]


def operation_names() -> list[str]:
    """List every registered operation, as "namespace::name.overload"."""
    return list(torch._C._dispatch_get_all_op_names())


def can_be_intercepted(name: str) -> bool:
    """Tell whether `kernel_installed` can take over the operation of this full name.

    It cannot take over an operation that only calls other operations, since that never reaches our
    dispatch key. Nor can it take over the few operations that already have a kernel under that key.
    """
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    composite = has_kernel("CompositeImplicitAutograd") and not any(
        map(has_kernel, ("CPU", "CUDA", "CompositeExplicitAutograd"))
    )
    return not composite and not has_kernel(_LAST_KEY.name)


@contextmanager
def kernel_installed(operations: Iterable[Operation], kernel: Callable[..., Any]) -> Iterator[None]:
    """Within the block, call `kernel(operation, keys, *args, **kwargs)` for each of `operations`.

    The kernel is registered under BackendSelect, a dispatch key that all calls carry. That key lies
    below autograd, autocast and tensor subclasses such as DTensor, and just above the device's own
    kernel.
    """
    libraries: dict[str, Any] = {}
    try:
        for operation in operations:
            if (namespace := operation.namespace) not in libraries:
                libraries[namespace] = torch.library.Library(namespace, "IMPL")  # type: ignore[no-untyped-call]
            bound_kernel = functools.partial(kernel, operation)
            libraries[namespace].impl(operation, bound_kernel, _LAST_KEY.name, with_keyset=True)
        yield
    finally:
        for library in libraries.values():
            library._destroy()


def is_on_meta_device(keys: Any) -> bool:
    """Tell from a call's dispatch keys whether it has a meta tensor, which holds no data."""
    return bool(keys.raw_repr() & _META_BIT)


def run_on_device(operation: Operation, keys: Any, args: Any, kwargs: Any) -> Any:
    """Run the device's own kernel from within one that `kernel_installed` has registered."""
    return operation._handle.redispatch_boxed(keys.remove(_LAST_KEY), *args, **kwargs)


# The compiler


def never_compiled(function: _Function) -> _Function:
    """Mark a function so that the compiler never compiles it, nor anything that it calls.

    This matters when eager code calls the function between two compiled graphs. Unlike
    `torch.compiler.disable`, the mark costs nothing in each call.
    """
    return _skipped(function, eval_frame._FrameAction.SKIP)


def only_inlined(function: _Function) -> _Function:
    """Let the compiler trace through a function, but never start a graph with it."""
    return _skipped(function, eval_frame._FrameAction.DEFAULT)


def _skipped(function: _Function, callees: Any) -> _Function:
    """Make Dynamo skip a function. `callees` says what Dynamo does with the functions it calls."""
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


only_inlined(call_without_override)  # marked here, because it is defined above the decorator


@only_inlined
def compiler_is_running() -> bool:
    """Tell whether a function that is called now may be compiled.

    Call this from `only_inlined` code. Within `never_compiled` code the compiler is always off.
    """
    return bool(eval_frame.get_eval_frame_callback())


def is_compiled_function(function: object) -> bool:
    """Tell whether a function is a result of `torch.compile`."""
    return hasattr(function, "_torchdynamo_orig_callable")


def compiled_code() -> list[weakref.ref[Any]]:
    """List all that Dynamo has compiled, in order, since the last `torch.compiler.reset()`."""
    return list(output_codes.seen)


def forget_compiled_code() -> None:
    """Make Dynamo compile every function again when it is next called."""
    torch._dynamo.reset_code_caches()


@contextmanager
def wrap_attribute(owner: type | Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Within the block, set the attribute `name` of a class or module to `wrap(old_value)`."""
    original = vars(owner).get(name)
    setattr(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        if original is None:  # The attribute was inherited.
            delattr(owner, name)
        else:
            setattr(owner, name, original)


# A graph compiler takes four arguments: Dynamo's graph, the graph's inputs, a dictionary of the
# traced modules by their ids, and a function that runs the user's backend on the graph. It returns
# the function that will run in the graph's place.
GraphCompiler = Callable[[Any, Sequence[Any], dict[int, nn.Module], Callable[[], Any]], Any]


def graphs_compiled_by(compiler: GraphCompiler) -> AbstractContextManager[None]:
    """Give a context in which `compiler` stands between Dynamo and the user's backend."""

    def wrap(call_backend: Any) -> Any:
        def call(output: Any, graph_module: Any, inputs: Any) -> Any:
            run_backend = functools.partial(call_backend, output, graph_module, inputs)
            if output.export:
                return run_backend()
            traced = output.side_effects.keepalive
            modules = {id(module): module for module in traced if isinstance(module, nn.Module)}
            return compiler(graph_module, inputs, modules, run_backend)

        return call

    return wrap_attribute(OutputGraph, "call_user_compiler", wrap)


def modules_around(graph_node: Any) -> Iterator[tuple[int, str | None]]:
    """Yield the modules within which Dynamo traced an FX node, from the outermost.

    Yields:
        A module's `id`, and its attribute path from the `self` of the compiled method, such as
        ".inner". The path is None if the module was reached in another way.
    """
    for key, (source, _) in (graph_node.meta.get("nn_module_stack") or {}).items():
        name = re.fullmatch(r"L\['self'\]((?:\.\w+)*)", source)
        if (module_id := key.partition("@")[0]).isdecimal():
            yield int(module_id), name and name[1]


def is_in_backward_graph(graph_node: Any) -> bool:
    """Tell whether an FX node of a joint graph belongs to the backward pass."""
    return graph_node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def autograd_number_of(graph_node: Any) -> int | None:
    """Give autograd's number for an FX node. A forward node shares it with its backward nodes."""
    number: int | None = graph_node.meta.get("seq_nr")
    return number


def decomposed_operation(graph_node: Any) -> Operation | None:
    """Give the operation that a node is, or that the compiler has rewritten into this node."""
    return graph_node.meta.get("original_aten")


def notes_on(graph_node: Any) -> dict[str, Any]:
    """Give a copy of an FX node's notes, which are the dictionary `meta["custom"]`.

    Tracing copies these notes to every node that is made from this one, in the backward pass too.
    """
    return dict(graph_node.meta.get("custom") or {})


def set_notes(graph_node: Any, notes: dict[str, Any]) -> None:
    """Replace the notes on an FX node."""
    graph_node.meta["custom"] = notes


class InductorListener(Protocol):
    """Hears of one compilation from `inductor_followed`. It has no way to change a kernel.

    Attributes:
        cache_key: Text to add to the key of Inductor's cache. It must change whenever the lines of
            Python that the listener adds would change.
    """

    cache_key: str

    def on_settings(self, *, cuda_graphs: bool, cpp_wrapper: bool, freezing: bool) -> None:
        """Hear which of these options Inductor compiles with."""

    def on_joint_graph(self, graph: Any, static_inputs: Sequence[int]) -> None:
        """See the forward and backward passes as one graph, before Inductor rewrites it.

        Args:
            graph: The joint FX graph.
            static_inputs: The indices of its inputs that are parameters or buffers.
        """

    def rewriting(self, graph: Any, nodes: Sequence[Any]) -> AbstractContextManager[None]:
        """Give a context in which Inductor replaces some nodes that match one of its patterns."""

    def lines_around(self, graph_node: Any) -> tuple[str, str] | None:
        """Give Python to run before and after the call of a library kernel."""

    def last_lines(self, graph: Any) -> list[str]:
        """Give Python to run after all of a graph's kernels."""


@contextmanager
def inductor_followed(listener: InductorListener, import_line: str) -> Iterator[None]:
    """Within the block, tell a listener what Inductor compiles, and let it add lines of Python.

    Args:
        listener: The lines that it gives go into the generated Python that launches Inductor's
            kernels.
        import_line: An import statement that those lines need.
    """
    # These take seconds to import, so only a program that compiles pays for them.
    from torch._functorch import config as autograd_config
    from torch._inductor import codecache, compile_fx, config, pattern_matcher, scheduler
    from torch._inductor.virtualized import V

    def write(line: str) -> None:
        V.graph.wrapper_code.writeline(line)  # type: ignore[no-untyped-call]

    def reporting_settings(compile_graph: Any) -> Any:
        # `compile_fx` applies the user's options and calls itself again, so the last report is
        # right.
        def call(*args: Any, **kwargs: Any) -> Any:
            listener.on_settings(
                cuda_graphs=config.triton.cudagraphs,
                cpp_wrapper=config.cpp_wrapper,
                freezing=config.freezing and not torch.is_grad_enabled(),
            )
            return compile_graph(*args, **kwargs)

        return call

    def reporting_joint_graph(partition: Any) -> Any:
        def call(graph_module: Any, *args: Any, **kwargs: Any) -> Any:
            static = kwargs.get("static_lifetime_input_indices") or ()
            listener.on_joint_graph(graph_module.graph, static)
            return partition(graph_module, *args, **kwargs)

        return call

    def reporting_rewrites(rewrite: Any) -> Any:
        def call(match: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
            with listener.rewriting(graph, match.nodes):
                return rewrite(match, graph, *args, **kwargs)

        return staticmethod(call)

    def with_our_key(describe: Any) -> Any:
        def call(details: Any, *args: Any, **kwargs: Any) -> None:
            describe(details, *args, **kwargs)
            details.stuckat = listener.cache_key  # Inductor hashes every attribute of this.

        return call

    def around_library_calls(generate: Any) -> Any:
        def call(graph_scheduler: Any, kernel: Any) -> None:
            graph_node = getattr(kernel.node, "fx_node", None) or kernel.node.origin_node
            lines = None if config.cpp_wrapper else graph_node and listener.lines_around(graph_node)
            if lines:
                write(lines[0])
            generate(graph_scheduler, kernel)
            if lines:
                write(lines[1])

        return call

    def after_all_kernels(generate: Any) -> Any:
        def call(graph_scheduler: Any) -> None:
            if config.cpp_wrapper:
                generate(graph_scheduler)
                return
            V.graph.wrapper_code.add_import_once(import_line)
            generate(graph_scheduler)
            for line in listener.last_lines(V.graph.graph):
                write(line)

        return call

    with ExitStack() as patches:
        for owner, name, wrap in (
            (compile_fx, "compile_fx", reporting_settings),
            (compile_fx, "partition_fn", reporting_joint_graph),
            (pattern_matcher.ReplacementPatternEntry, "replace_with_graph", reporting_rewrites),
            (codecache.FxGraphHashDetails, "__init__", with_our_key),
            (scheduler.Scheduler, "codegen_extern_call", around_library_calls),
            (scheduler.Scheduler, "codegen", after_all_kernels),
        ):
            patches.enter_context(wrap_attribute(owner, name, wrap))
        # The backward graph would otherwise be compiled later, outside this block.
        patches.enter_context(autograd_config.patch(force_non_lazy_backward_lowering=True))
        yield
