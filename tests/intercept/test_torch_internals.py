"""Each private name of torch that we use still does what we rely on.

The oracle is the installed torch: each wrapper in `torch_internals.py` is run on a case whose
answer is known. Two further tests read our source. They check that no other file uses a private
name of torch, and that no wrapper lacks a test here.
"""

import ast
import copy
import inspect
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stuckat
from stuckat.intercept import torch_internals as internals

# These begin with an underscore, and are public parts of Python's named tuples.
NAMED_TUPLE_MEMBERS = {"_replace", "_asdict", "_fields", "_make"}
# The folders of stuckat that are searched for private names.
USERS_OF_TORCH = ("injector", "detect", "study", "intercept", "core", "cli")


def test_in_custom_function_is_true_only_in_a_custom_functions_forward():
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + internals.in_custom_function()

    assert Asking.apply(torch.zeros(())) == 1
    for context in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with context():
            assert not internals.in_custom_function()


def private_names(tree):
    """Give the private names that a file imports from torch, or reads on anything but `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [
                f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".")
                for alias in node.names
            ]
            yield from (name for name in names if name.startswith("torch") and "._" in name)
        elif isinstance(node, ast.Attribute):
            is_on_self = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
            if node.attr.startswith("_") and not node.attr.endswith("__") and not is_on_self:
                yield node.attr


def defined_names(tree):
    """Give the names of the functions and attributes that a file defines itself."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr


def test_no_other_file_uses_a_private_name_of_torch():
    package, names_by_file = Path(stuckat.__file__).parent, {}
    for file in (file for folder in USERS_OF_TORCH for file in (package / folder).rglob("*.py")):
        if "torch" in (text := file.read_text()):
            tree = ast.parse(text)
            if names := set(private_names(tree)) - set(defined_names(tree)) - NAMED_TUPLE_MEMBERS:
                names_by_file[file.name] = names
    assert names_by_file.pop("torch_internals.py") >= {"_C", "_foreach_norm", "torch._dynamo"}
    assert names_by_file == {}


def test_every_name_in_torch_internals_is_tested_here():
    tests = Path(__file__).read_text()
    defined = [
        target.id if isinstance(target, ast.Name) else target.name
        for node in ast.parse(inspect.getsource(internals)).body
        if isinstance(node, ast.FunctionDef | ast.Assign | ast.AnnAssign)
        for target in getattr(node, "targets", [getattr(node, "target", node)])
    ]
    types = {"Node", "Operation", "GraphCompiler"}
    names = [name for name in defined if not name.startswith("_") and name not in types]
    assert [name for name in names if f"internals.{name}" not in tests] == []


def test_the_tensor_helpers_give_the_expected_values():
    values = [torch.tensor([3.0, 4.0])]
    assert internals.foreach_norm(values)[0] == 5
    internals.foreach_divide(values, 2)
    assert internals.tensors_in({"a": (1, values)})[0].tolist() == [1.5, 2]
    assert internals.map_tensors(torch.sum, {"a": (1, values)}) == {"a": (1, [3.5])}
    assert internals.base_of(values[0][1:]) is internals.shard_of(values[0]) is values[0]
    ones, two = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.tensor(2.0)
    assert internals.scaled_mm(ones, ones.T, two, two, out_dtype=torch.float32).eq(64).all()


def test_the_module_helpers_recognise_layers_parameters_and_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer = nn.Linear(2, 2)
    assert isinstance(nn.ConvTranspose1d(1, 1, 1), internals.CONVOLUTION)
    assert isinstance(nn.InstanceNorm1d(1), internals.BATCH_OR_INSTANCE_NORM)
    assert internals.own_parameter(layer, "weight") is layer.weight
    assert internals.children_of([nn.Sequential(layer), layer]) == [layer]
    for wrapped in (torch.compile(layer), checkpoint_wrapper(layer)):
        assert dict(wrapped.named_children()).keys() <= set(internals.WRAPPED_MODULE_NAMES)


def test_a_call_override_runs_in_place_of_the_call_and_is_not_copied():
    module = nn.Identity()
    internals.set_call_override(module, lambda x: -x)
    assert module(1) == internals.call_override(module)(1) == -1
    assert internals.call_without_override(module, 1) == internals.plain_call_of(module)(1) == 1
    assert copy.deepcopy(module)(1) == 1
    internals.set_call_override(module, None)
    assert module(1) == 1


def test_a_real_optimizer_is_recognised_and_its_running_step_is_counted():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert internals.takes_step_hooks(optimizer)
    assert not internals.takes_step_hooks(object())
    assert optimizer.step(lambda: internals.running_optimizer_steps([optimizer])) == 1


def test_the_autograd_helpers_describe_a_custom_functions_node():
    seen = []

    class Named(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, unwanted):
            # These hide the attributes by which torch's own nodes give their name and their leaf.
            ctx.name = ctx.variable = "the author's own"
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            wanted = [internals.will_run(node) for node, _ in ctx.next_functions]
            running = internals.running_node() is ctx, internals.in_backward()
            seen.append((*running, internals.backward_keeps_graph(), wanted))
            return gradient, None

    x, other = torch.ones(2, 3, requires_grad=True), torch.ones(1, requires_grad=True)
    number = internals.next_node_number()
    node = (y := Named.apply(x, other * 2)).grad_fn
    assert (internals.node_number(node), internals.node_name(node)) == (number + 1, "NamedBackward")
    assert internals.is_custom_function(node)
    assert internals.leaf_of(node) is None
    assert internals.leaf_of(node.next_functions[0][0]) is x
    assert tuple(internals.result_shape(node)) == (2, 3)
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert seen == [(True, True, True, [True, False])]
    assert (internals.in_backward(), internals.under_torch_func()) == (False, False)
    assert torch.func.grad(lambda x: x * internals.under_torch_func())(torch.tensor(1.0)) == 1


def test_the_search_for_the_nearest_caller_stops_at_the_start_of_a_backward_pass():
    seen, module = [], nn.Identity()

    def note(*_):
        seen.append(internals.nearest_caller())

    def backward_within_the_module(_, inputs):
        note()
        checkpoint(note, *inputs, use_reentrant=False)
        inputs[0].register_hook(note)
        inputs[0].backward()

    module.register_forward_pre_hook(backward_within_the_module)
    module(torch.ones((), requires_grad=True))
    assert seen == ["module", "checkpoint", "other"]


def test_an_installed_kernel_sees_a_matmul_below_autocast_until_it_is_removed():
    operation, seen, x = torch.ops.aten.mm.default, [], torch.ones(2, 2)

    def kernel(operation, keys, *args, **kwargs):
        seen.append(args[0].dtype)
        return -internals.run_on_device(operation, keys, args, kwargs)

    assert "aten::mm" in internals.operation_names()
    assert internals.argument_names(operation) == ["self", "mat2"]
    assert [internals.can_be_intercepted(f"aten::{name}") for name in ("mm", "matmul")] == [1, 0]
    with internals.kernel_installed([operation], kernel), torch.autocast("cpu"):
        assert (x @ x).eq(-2).all()
        with internals.without_autocast():
            x @ x
    assert (x @ x).eq(2).all()
    assert seen == [torch.bfloat16, torch.float32]


def test_a_calls_keys_tell_whether_it_is_on_the_meta_device():
    seen = []

    def kernel(operation, keys, *args, **kwargs):
        seen.append(internals.is_on_meta_device(keys))
        return args[0]

    with internals.kernel_installed([torch.ops.aten.mm.default], kernel):
        for device in ("cpu", "meta"):
            torch.mm(*torch.ones(2, 2, 2, device=device))
    assert seen == [False, True]


def test_modes_can_be_turned_off():
    with FlopCounterMode(display=False) as counter, torch.device("meta"):
        assert internals.has_dispatch_modes()
        with internals.without_dispatch_modes(), internals.without_function_modes():
            assert (torch.ones(2, 2) @ torch.ones(2, 2)).is_cpu
    assert counter.get_total_flops() == 0


def test_a_replaced_attribute_comes_back_even_if_it_was_inherited():
    child = type("Child", (nn.Identity,), {})
    with internals.wrap_attribute(
        child, "forward", lambda forward: lambda module, x: -forward(module, x)
    ):
        assert child()(1) == -1
    assert "forward" not in vars(child)


@pytest.mark.parametrize(("mark", "running"), [("never_compiled", False), ("only_inlined", True)])
def test_the_compiler_leaves_a_marked_function_alone(mark, running):
    """`running` is what `compiler_is_running` must give within a function that has this mark."""
    torch.compiler.reset()
    scope, graphs = {"internals": internals}, []
    exec("def function(x): return x + 1, internals.compiler_is_running()", scope)
    marks = {"never_compiled": internals.never_compiled, "only_inlined": internals.only_inlined}
    compiled = torch.compile(marks[mark](scope["function"]), backend=lambda g, _: graphs.append(g))
    assert internals.is_compiled_function(compiled)
    assert compiled(torch.ones(1))[1] is running
    assert not graphs


def test_a_graph_compiler_runs_between_dynamo_and_its_backend():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(2, 2)

        def forward(self, x):
            return self.inner(x)

    torch.compiler.reset()
    model, seen = Outer(), []

    def compiler(graph_module, _inputs, modules, run_backend):
        (node,) = (node for node in graph_module.graph.nodes if node.op == "call_function")
        seen.append([(modules[key], name) for key, name in internals.modules_around(node)])
        return run_backend()

    compiled = torch.compile(model, backend="eager")
    with internals.graphs_compiled_by(compiler):
        for _ in range(2):
            compiled(torch.ones(2))
            compiled(torch.ones(2))
            internals.forget_compiled_code()
    assert seen == [[(model.inner, ".inner")]] * 2
    assert len(internals.compiled_code()) == 2


def test_inductor_tells_a_listener_what_it_compiles_and_runs_its_lines(capsys, tmp_path):
    from contextlib import nullcontext

    class Listener:
        cache_key = str(tmp_path)

        def on_settings(self, **settings):
            seen["settings"] = settings

        def on_joint_graph(self, graph, static_inputs):
            matmuls = [node for node in graph.nodes if node.target is torch.ops.aten.mm.default]
            seen["static"] = len(static_inputs)
            seen["backward"] = list(map(internals.is_in_backward_graph, matmuls))
            seen["numbers"] = len(set(map(internals.autograd_number_of, matmuls)) - {None})
            seen["original"] = internals.decomposed_operation(matmuls[0]).name()
            for node in matmuls:
                internals.set_notes(node, {"backward": internals.is_in_backward_graph(node)})

        def rewriting(self, graph, nodes):
            seen["rewritten"] = True
            return nullcontext()

        def lines_around(self, node):
            return (
                f"say({str(node.target)!r}, {internals.notes_on(node).get('backward')} is True)",
                "pass",
            )

        def last_lines(self, graph):
            return ["say('end')"]

    torch.compiler.reset()
    layer, x, seen = nn.Linear(2, 2, bias=False), torch.ones(2, 2), {}
    with internals.inductor_followed(Listener(), "from builtins import print as say"):
        y = torch.compile(lambda x: x + layer(x))(x)
    y.backward(x)
    printed = ["aten.addmm.default False", "end", "aten.mm.default True", "end"]
    assert capsys.readouterr().out.splitlines() == printed
    assert seen == {
        "settings": {"cuda_graphs": False, "cpp_wrapper": False, "freezing": False},
        "static": 1,
        "backward": [False, True],
        "numbers": 1,
        "original": "aten::mm",
        "rewritten": True,
    }
