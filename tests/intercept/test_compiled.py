"""Injecting into, watching and recording models that `torch.compile` has compiled.

A matmul's label is its step, layer and phase, and `labels_of` counts a run's events by label. The
oracle for labels is the eager run of the same model. Whatever the compiler hides from us must be
reported by name, or refused.

Exact mode sends a model's operands through faulty gates, and replay writes errors into its results.
The tests use these faults:

- `UNSIGNED`, in exact mode, turns A @ B into |A| @ B. It is the oracle for values.
- `NEGATING`, in exact mode, makes every sum of the faulty unit negative.
- `MILD` is a stuck gate that often changes the mantissa, and never the sign or the exponent.
- `SIGN`, in replay, flips signs. With the options `EVERYWHERE` it negates a whole result.

A `twin` is an identical copy of the model. `on_alarm=id` only lists alarms in `monitor.alarms`.
"""

import contextlib
import copy

import pyarrow.compute as pc
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import stuckat
from rigs import (
    EVERYWHERE,
    MILD,
    PHASES,
    SIGN,
    UNSIGNED,
    Calling,
    filled,
    labels_of,
    llama,
    loss_of,
    replay,
    whole_numbers,
)
from studies import NEGATING

FORWARD, GRAD_INPUTS, GRAD_WEIGHTS = PHASES
# The detectors that test arithmetic. The probe runs an extra matmul whose right answer is known.
CHECKS = ["probe", "checksum", "recompute"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)


def train_within(model, *blocks, compiled, steps=3):
    """Train in BF16 within some `with` blocks, and give the weights and what each block yielded.

    Each of `blocks` is a function from the model and its optimizer to a context manager.
    """
    optimizer = torch.optim.AdamW(model.parameters())
    running = torch.compile(model, fullgraph=True) if compiled else model
    with contextlib.ExitStack() as exits:
        opened = [exits.enter_context(block(running, optimizer)) for block in blocks]
        for step in range(steps):
            with torch.autocast("cpu"):
                loss = loss_of(running, step)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach(), *opened


def injecting(fault, **options):
    return lambda model, optimizer: stuckat.inject(model, fault, optimizer=optimizer, **options)


def watching(model, optimizer):
    return stuckat.detect.watch(model, optimizer, CHECKS, on_alarm=id)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the fault")
def test_a_compiled_llama_is_injected_watched_and_recorded_as_an_eager_one_is(tmp_path):
    """All of these checks share one test, so that the model is compiled only twice."""
    healthy, graphs = train_within(llama(), compiled=True)[0], counters["stats"]["unique_graphs"]
    assert graphs == 1

    # Faults that have not started yet, and all of the checks, change no bit.
    idle = injecting([stuckat.FaultSite(MILD, start=9), stuckat.FaultSite(SIGN, start=9)])
    weights, _, monitor = train_within(llama(), idle, watching, compiled=True)
    assert torch.equal(weights, healthy)
    assert monitor.alarms == ()
    assert monitor._checks.done == dict.fromkeys(CHECKS, 3)

    # Exact mode hits the same steps, layers and phases as in the eager model.
    runs = [
        train_within(llama(), injecting(MILD), compiled=is_compiled)
        for is_compiled in (False, True)
    ]
    (_, eager), (weights, compiled) = runs
    assert not torch.equal(weights, healthy)
    assert labels_of(compiled.events) == labels_of(eager.events)
    # Each of 3 steps has 15 linear layers with 3 matmuls, and 2 attention layers with 6.
    assert len(eager.events) >= 3 * (15 * 3 + 2 * 6)
    assert "unreachable" not in compiled.events["outcome"].to_pylist()

    # So does replay, except that it cannot corrupt the norms, which the compiler fuses.
    eager, compiled = (
        train_within(llama(), injecting(stuckat.BitFlip([2])), compiled=is_compiled, steps=60)[
            1
        ].events
        for is_compiled in (False, True)
    )
    assert labels_of(compiled) == labels_of(eager)
    is_norm = pc.match_substring(pc.field("layer"), "norm")
    assert set(compiled.filter(is_norm)["outcome"].to_pylist()) == {"unreachable"}
    assert set(compiled.filter(~is_norm)["outcome"].to_pylist()) == {"hit"}
    # Compiled, this model repeats its shared keys and values, so their gradients are larger.
    has_same_shape = ~is_norm & ~(
        pc.ends_with(pc.field("layer"), "attn") & (pc.field("phase") != FORWARD)
    )
    tiles = [
        labels_of(events.filter(has_same_shape), "tile_row", "tile_column")
        for events in (compiled, eager)
    ]
    assert tiles[0] == tiles[1]
    assert any(name.endswith("self_attn") for name in compiled["layer"].to_pylist())

    # Every check catches a fault in each step in which it acts.
    _, _, monitor = train_within(llama(), injecting(NEGATING, start=1), watching, compiled=True)
    assert {(alarm.detector, alarm.step) for alarm in monitor.alarms} == {
        (check, step) for check in CHECKS for step in (1, 2)
    }

    # A recording counts the same work, and changes no bit.
    def recording(model, optimizer):
        return stuckat.record(model, tmp_path / "trace.arrow", optimizer=optimizer, tiles=64)

    (_, eager), (weights, compiled) = (
        train_within(llama(), recording, compiled=is_compiled) for is_compiled in (False, True)
    )
    assert (compiled.macs, compiled.steps) == (eager.macs, 3)
    assert torch.equal(weights, healthy)

    # The first `with` block compiled the graph again, to add labels. No later block did.
    assert counters["stats"]["unique_graphs"] <= 2
    assert not counters["graph_break"]


@pytest.mark.slow
def test_a_trainer_compiles_its_model_with_both_callbacks(tmp_path):
    from transformers import Trainer, TrainingArguments

    def run(**options):
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        settings = TrainingArguments(tmp_path, max_steps=3, bf16=True, **quiet, **options)
        data = [{"input_ids": row, "labels": row} for row in torch.arange(288).view(24, 12) % 50]
        fault = stuckat.InjectionCallback(NEGATING, start=1)
        watch = stuckat.detect.WatchCallback([*CHECKS, ("nan", "loss")], on_alarm=id)
        model = llama(num_hidden_layers=1)
        Trainer(model, settings, train_dataset=data, callbacks=[fault, watch]).train()
        assert watch.monitor._seen == {"loss"}
        return labels_of(fault.events), [(a.detector, a.step) for a in watch.monitor.alarms]

    eager = run()
    assert run(torch_compile=True) == eager
    assert counters["stats"]["unique_graphs"] >= 1
    assert eager[1][0] == ("probe", 1)


class Block(nn.Module):
    """Two matmuls and nothing else, so Inductor needs no C++ compiler for it and is quick."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)

    def forward(self, x):
        return self.down(self.up(x))


def two_blocks():
    return filled(nn.Sequential(Block(), Block()))


def compile_whole(model):
    return torch.compile(model, fullgraph=True)


def compile_in_place(model):
    model.compile()
    return model


def compile_by_block(model):
    for block in model:
        block.compile(fullgraph=True)
    return model


def wrap_compiled_blocks(model):
    for index, block in enumerate(model):
        model[index] = torch.compile(block)
    return model


def compile_forward_only(model):
    model.forward = torch.compile(model.forward)
    return model


def with_hooks(model):
    model[1].up.register_forward_hook(lambda *_: None)
    return torch.compile(lambda x: model(x), fullgraph=True)


def with_a_graph_break(model):
    model[1].up.register_forward_hook(torch.compiler.disable(lambda *_: None))
    return torch.compile(model)


def checkpointed_within(model):
    return torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True)


def checkpointed_around(model):
    compile_by_block(model)
    return lambda x: checkpoint(model, x, use_reentrant=False)


# Each takes a model, and gives the callable that runs it compiled.
WAYS_TO_COMPILE = [
    compile_whole,
    compile_in_place,
    compile_by_block,
    wrap_compiled_blocks,
    compile_forward_only,
    with_hooks,
    with_a_graph_break,
]


@pytest.mark.slow
@pytest.mark.parametrize("way", [*WAYS_TO_COMPILE, checkpointed_within, checkpointed_around])
@pytest.mark.parametrize("warm", [False, True])
def test_a_fault_hits_its_layer_and_phase_however_the_model_is_compiled(way, warm):
    model, twin, x = two_blocks(), two_blocks(), whole_numbers(4, 4).requires_grad_()
    running, gradient = way(model), whole_numbers(4, 4, seed=1)

    def results_and_labels(model, running, options):
        with stuckat.inject(model, layer="1.up", **options) as run:
            for _ in range(2):
                y = running(x)
                gradients = torch.autograd.grad(y, [x, *model.parameters()], gradient)
        return [tensor.tolist() for tensor in (y, *gradients)], labels_of(run.events, "outcome")

    if warm:  # The graphs are then compiled before anything is attached.
        running(x).sum().backward()
    for phase in PHASES:
        for fault in (UNSIGNED, {"fault": SIGN, **EVERYWHERE}):
            compiled = results_and_labels(model, running, fault | {"phase": phase})
            assert compiled == results_and_labels(twin, twin, fault | {"phase": phase})
            assert compiled[1] == {(step, "1.up", phase, "hit"): 1 for step in range(2)}
    assert torch.equal(running(x), twin(x))


def test_a_copy_that_shares_the_graph_is_healthy_and_tied_weights_keep_their_layers():
    model, x = two_blocks(), whole_numbers(4, 4)
    model[1].down.weight = model[0].up.weight
    twin = copy.deepcopy(model)
    healthy = twin(x)
    with stuckat.inject(model, **UNSIGNED) as run:
        assert torch.equal(compile_whole(twin)(x), healthy)
        assert not torch.equal(compile_whole(model)(x), healthy)
    assert counters["stats"]["unique_graphs"] == 1
    assert run.events["layer"].to_pylist() == ["0.up", "0.down", "1.up", "1.down"]


def test_a_graph_that_comes_from_inductors_cache_has_its_labels():
    for _ in range(2):
        torch.compiler.reset()
        model = two_blocks()
        with stuckat.inject(model, **UNSIGNED) as run:
            compile_whole(model)(whole_numbers(4, 4)).backward(whole_numbers(4, 4))
        # Four layers have three phases each, but the model's input needs no gradient.
        assert len(labels_of(run.events.filter(pc.field("outcome") == "hit"))) == 11
    assert counters["aot_autograd"]["autograd_cache_hit"] >= 1


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.w = nn.Linear(8, 8, bias=False), nn.Parameter(torch.ones(8, 8))
        self.conv = nn.Conv1d(8, 8, 1)

    def forward(self, x):
        x = x + self.inner(x)  # Inductor makes one addmm of this
        return self.conv((x @ self.w.softmax(-1))[None])


@pytest.mark.slow
def test_rewritten_matmuls_computed_weights_convolutions_and_a_compiled_loss_keep_their_labels():
    model, x, events = filled(Residual()), whole_numbers(8, 8).requires_grad_(), []
    for compile_it in (lambda function: function, torch.compile):
        with stuckat.inject(model, **UNSIGNED) as run:
            compile_it(lambda y: y[0] @ x)(compile_it(model)(x)).backward(whole_numbers(8, 8))
        events.append(run.events)
    assert labels_of(events[1]) == labels_of(events[0])
    assert (0, "", GRAD_WEIGHTS) in labels_of(events[1])
    assert events[1].filter(pc.field("layer") == "inner")["operation"][0].as_py() == "addmm"


def test_sizes_may_change_between_calls():
    model, twin = two_blocks(), two_blocks()
    for rows in (3, 5, 6):
        x, gradients = whole_numbers(rows, 4), []
        for module, running in ((model, compile_whole(model)), (twin, twin)):
            with stuckat.inject(module, **UNSIGNED, phase=GRAD_WEIGHTS):
                gradients.append(torch.autograd.grad(running(x), list(module.parameters()), x))
        torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_stored_weights_and_a_gradient_bias_need_no_hook_in_the_graph():
    model, twin, x = two_blocks(), two_blocks(), whole_numbers(4, 4)
    faults = [stuckat.FaultSite(SIGN, target="weights", density=1), stuckat.GradientBias(0.5)]
    for module, running in ((model, compile_whole(model)), (twin, twin)):
        with stuckat.inject(module, faults):
            running(x).backward(x)
    for compiled, eager in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(compiled.grad, eager.grad)
        assert compiled.grad.frac().abs().eq(0.5).all()


def test_a_fused_norm_is_reported_by_name():
    model = nn.Sequential(nn.LayerNorm(4))
    with (
        pytest.warns(UserWarning, match=r"could not reach .*1 x LayerNorm \(torch.compile fuses"),
        replay(model, SIGN) as run,
        torch.no_grad(),
    ):
        compile_whole(model)(torch.randn(4, 4))
    assert labels_of(run.events, "outcome") == {(0, "0", FORWARD, "unreachable"): 1}


def test_a_matmul_that_becomes_a_multiplication_is_reported_by_name():
    model = nn.Sequential(nn.Linear(1, 4, bias=False))
    with (
        pytest.warns(UserWarning, match=r"1 x aten::mm \(Inductor rewrote it as element-wise"),
        stuckat.inject(model, **UNSIGNED) as run,
        torch.no_grad(),
    ):
        compile_whole(model)(torch.randn(4, 1))
    assert labels_of(run.events, "outcome") == {(0, "0", FORWARD, "unreachable"): 1}


def test_a_matmul_template_is_reported_by_name():
    model, x = Calling(lambda x: x @ x), torch.randn(2, 32, 32)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "CPP"}
    with (
        pytest.warns(UserWarning, match=r"could not reach .*aten::bmm .*a template of its own"),
        stuckat.inject(model, **UNSIGNED) as run,
    ):
        torch.compile(model, options=options)(x)
    assert labels_of(run.events, "outcome") == {(0, "", FORWARD, "unreachable"): 1}


@pytest.mark.parametrize("fault", [{"fault": MILD}, {"fault": SIGN, "target": "weights"}])
def test_weights_that_inductor_has_frozen_are_refused(fault):
    model = two_blocks()
    with (
        torch._inductor.config.patch(freezing=True),
        torch.no_grad(),
        pytest.raises(stuckat.StuckatError, match="freezing"),
        stuckat.inject(model, **fault),
    ):
        compile_whole(model)(whole_numbers(4, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "aot_eager"}, "a backend other than Inductor"),
        ({"options": {"cpp_wrapper": True}}, "cpp_wrapper"),
    ],
)
def test_a_graph_without_labels_is_refused_or_named(options, message, tmp_path):
    model, x = two_blocks(), whole_numbers(4, 4)
    running = torch.compile(model, **options)
    with torch.no_grad():
        for fault in (MILD, SIGN):
            with pytest.raises(stuckat.StuckatError, match=message), stuckat.inject(model, fault):
                running(x)
        with (
            pytest.raises(stuckat.StuckatError, match=message),
            stuckat.record(model, tmp_path / "t"),
        ):
            running(x)
        with (
            pytest.warns(UserWarning, match=f"checksum never ran: .*{message}"),
            stuckat.detect.watch(model) as monitor,
        ):
            running(x)
    assert monitor._checks.done == {"probe": 1}


def test_emulation_and_torchscript_are_refused():
    model = two_blocks()
    with (
        pytest.raises(stuckat.StuckatError, match=r"torch\.compile"),
        stuckat.emulate(model, "bf16"),
    ):
        compile_whole(model)(whole_numbers(4, 4))
    with pytest.raises(stuckat.StuckatError, match="TorchScript"):
        stuckat.inject(torch.jit.script(nn.Linear(2, 2)), MILD)


def test_a_compiled_optimizers_matmuls_are_in_the_optimizer_phase():
    class Whitening(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            return square(model[0].up.weight.grad)

    model, square = two_blocks(), torch.compile(lambda gradient: gradient @ gradient)
    optimizer = Whitening(model.parameters())
    with stuckat.inject(model, **UNSIGNED, optimizer=optimizer, phase="optimizer") as run:
        model(whole_numbers(4, 4)).sum().backward()
        gradient = model[0].up.weight.grad.sign_()
        assert torch.equal(optimizer.step(), gradient.abs() @ gradient)
    assert labels_of(run.events) == {(0, "<outside>", "optimizer"): 1}


def test_a_module_that_is_compiled_within_the_block_keeps_its_name():
    model = nn.Sequential(Calling(lambda x: x @ x))
    with stuckat.inject(model, **UNSIGNED) as run:
        model[0].compile()
        model(whole_numbers(4, 4))
    assert labels_of(run.events) == {(0, "0", FORWARD): 1}


def test_a_compiled_backward_pass_counts_in_the_same_step_as_its_forward_pass():
    model, x = two_blocks(), whole_numbers(4, 4)
    with replay(model, SIGN, phase=GRAD_WEIGHTS, layer="1.up", stop=1) as run:
        (compile_whole(model)(x) + compile_whole(model)(x)).sum().backward()
    assert labels_of(run.events, "outcome") == {(0, "1.up", GRAD_WEIGHTS, "hit"): 1}


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_flex_attention_is_reached_eagerly_and_reported_when_compiled(compiled):
    from torch.nn.attention.flex_attention import flex_attention

    model, x = Calling(flex_attention), [torch.randn(1, 2, 16, 16) for _ in range(3)]
    reported = pytest.warns(UserWarning, match="could not reach .*flex_attention")
    with (
        reported if compiled else contextlib.nullcontext(),
        stuckat.inject(model, **UNSIGNED) as run,
    ):
        (compile_whole(model) if compiled else model)(*x)
    assert run.events["outcome"].to_pylist() == (["unreachable"] if compiled else ["hit", "masked"])


def test_weights_at_fixed_addresses_keep_their_layers():
    """A compiled optimizer fixes the weights' addresses, and a graph then has them built in."""
    model, x = two_blocks(), whole_numbers(4, 4)
    for weight in model.parameters():
        torch._dynamo.mark_static_address(weight, guard=True)
    with stuckat.inject(model, **UNSIGNED) as run:
        torch.compile(model[0].forward)(x.requires_grad_()).backward(x)
    assert labels_of(run.events) == {
        (0, layer, phase): 1 for layer in ("0.up", "0.down") for phase in PHASES
    }
