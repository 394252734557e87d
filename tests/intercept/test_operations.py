"""The matmuls of mixtures of experts, FP8 models and quantised models, each with its real library.

Exact mode sends a model's operands through faulty gates, and replay writes errors into its results.
Two faults have results that can be written down, and serve as the oracles:

- `UNSIGNED`, in exact mode, is a stuck sign bit that turns A @ B into |A| @ B.
- `SIGN`, in replay with the options `EVERYWHERE`, negates a whole result.

Two more are used: `NEGATING` makes every sum of the faulty unit negative, and `MILD` changes only
mantissas. An operation is "reached" if a fault can be injected into it. `labels_of` counts a run's
events by step, layer, phase and any further columns. `on_alarm=id` only lists alarms in
`monitor.alarms`.
"""

import copy

import pyarrow.compute as pc
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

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
    loss_of,
    replay,
    whole_numbers,
)
from studies import NEGATING

FORWARD, GRAD_INPUTS, GRAD_WEIGHTS = PHASES
CHECKS = ["probe", "checksum", "recompute"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
# torchao would otherwise change the settings of Inductor and of FP32 matmuls for all later tests.
KEEP_GLOBAL_SETTINGS = {"set_inductor_config": False}

pytestmark = pytest.mark.filterwarnings("error:the fault", "error:.* never ran")


@pytest.fixture(autouse=True)
def _seeded():
    torch.compiler.reset()
    torch.manual_seed(0)


class Experts(nn.Module):
    ENDS = (16, 16, 48)  # where each expert's tokens end; the second expert has none

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(whole_numbers(3, 32, 32, seed=1).sign())

    def forward(self, x):
        ends = torch.tensor(self.ENDS, dtype=torch.int32, device=x.device)
        return torch._grouped_mm(x, self.weights, ends)


@pytest.mark.parametrize("device", DEVICES)
def test_a_grouped_matmul_is_split_by_its_offsets_in_all_three_phases(device):
    model = Experts().to(device, torch.bfloat16)
    x, gradient = (whole_numbers(48, 32, seed=n).sign().to(device, torch.bfloat16) for n in (2, 3))
    weights, parts = model.weights.detach(), [(0, slice(0, 16)), (2, slice(16, 48))]
    with stuckat.inject(model, **UNSIGNED) as run:
        y = model(x.requires_grad_())
        y.backward(gradient)
    for expert, rows in parts:
        assert torch.equal(y[rows], x[rows].abs() @ weights[expert])
        assert torch.equal(x.grad[rows], gradient[rows].abs() @ weights[expert].T)
        assert torch.equal(model.weights.grad[expert], x[rows].T.abs() @ gradient[rows])
    assert labels_of(run.events, "operation") == {(0, "", p, "_grouped_mm"): 2 for p in PHASES}


def mixtral(experts, device="cpu"):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    config = MixtralConfig(**sizes, **heads, use_cache=False, experts_implementation=experts)
    return MixtralForCausalLM(config).to(device)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("experts", "compiled"), [("grouped_mm", False), ("eager", False), ("grouped_mm", True)]
)
def test_mixtrals_experts_are_injected_watched_and_recorded(experts, compiled, device, tmp_path):
    name, model = "model.layers.0.mlp.experts", mixtral(experts, device).bfloat16()
    if compiled:
        model.get_submodule(name).compile(fullgraph=True)

    def events_of(fault, **options):
        with stuckat.inject(model, fault, layer="experts", **options) as run:
            loss_of(model, 0).backward()
        assert set(run.events["layer"].to_pylist()) == {name}
        return run.events

    # Each of the 4 experts has 2 matmuls in each phase.
    counts = labels_of(events_of(NEGATING, chip=stuckat.Chip(1, 2, 2)), "outcome")
    assert counts == {(0, name, phase, "hit"): 2 * 4 for phase in PHASES}
    for phase in PHASES:
        events = events_of(stuckat.BitFlip([3]), phase=phase)
        assert labels_of(events, "outcome") == {
            (0, name, phase, "hit"): 8 if experts == "eager" else 2
        }

    with stuckat.record(model, tmp_path / "trace.arrow", tiles=600) as recording:
        loss_of(model, 0).backward()
    expert_tiles = recording.trace.table.filter(pc.field("layer") == name)
    assert set(expert_tiles["phase"].to_pylist()) == set(PHASES)
    # 3 phases, 36 tokens, 2 experts for each token, and 3 matrices of 32 x 48 in each expert.
    expert_macs = 3 * 36 * 2 * 3 * 32 * 48
    assert len(expert_tiles) / 600 == pytest.approx(
        expert_macs / sum(recording.macs.values()), abs=0.07
    )

    with (
        stuckat.detect.watch(model, detectors="recompute", on_alarm=id) as monitor,
        stuckat.inject(model, NEGATING, layer="experts", chip=stuckat.Chip(1, 2, 2)),
    ):
        for step in range(16):  # The model has at most 15 operations, which take turns.
            loss_of(model, step)
    assert {alarm.layer for alarm in monitor.alarms} == {name}


@pytest.mark.slow
def test_a_custom_operation_that_calls_matmuls_is_reached_when_compiled():
    """When compiled in FP32, Hugging Face's experts run as a custom operation."""
    if not hasattr(pytest.importorskip("transformers.integrations.moe"), "_grouped_mm_fallback"):
        pytest.skip("this transformers cannot compile FP32 experts")
    labels = []
    for compiled in (False, True):
        model = mixtral("grouped_mm")
        if compiled:
            model.model.layers[0].mlp.experts.compile(fullgraph=True)
        with stuckat.inject(model, NEGATING, layer="experts") as run:
            loss_of(model, 0).backward()
        labels.append(labels_of(run.events, "outcome"))
    assert labels[0] == labels[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", ["TensorWise", "RowWise"])
def test_scaled_mm_is_reached_with_its_scales(recipe, device):
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2", device.upper()):
        pytest.skip("this torch has no kernel for F.scaled_mm on this device")
    a, b = (whole_numbers(16, 32, seed=seed).sign().to(device) for seed in (0, 1))
    scales = [torch.tensor(0.5, device=device), torch.tensor(4.0, device=device)]
    if recipe == "RowWise":
        powers = 2.0 ** torch.arange(-8, 8, device=device)
        scales = [powers[:, None].contiguous(), powers.flip(0)[None].contiguous()]

    def multiply(a):
        kind, narrow = getattr(functional.ScalingType, recipe), torch.float8_e4m3fn
        return functional.scaled_mm(a.to(narrow), b.to(narrow).T, scales[0], kind, scales[1], kind)

    model = Calling(multiply)
    with stuckat.inject(model, **UNSIGNED):
        faulty = model(a)
    assert torch.equal(faulty.float(), (a.abs() @ b.T) * scales[0] * scales[1])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_torchaos_float8_training_is_injected_watched_and_recorded(compiled, device, tmp_path):
    float8 = pytest.importorskip("torchao.float8")
    # Every matrix is square, so that sizes cannot tell the two gradients apart.
    model = nn.Sequential(nn.Linear(32, 32, bias=False, device=device))
    float8.convert_to_float8_training(model)
    running = torch.compile(model, fullgraph=True) if compiled else model
    x = torch.randn(32, 32, device=device, requires_grad=True)
    gradient = torch.randn(32, 32, device=device)

    def output_and_gradients():
        y = running(x)
        return [y, *torch.autograd.grad(y, [x, model[0].weight], gradient)]

    healthy = output_and_gradients()
    for index, phase in enumerate(PHASES):
        # The three tensors are in the order of the phases, and a fault changes only the tensor of
        # its phase.
        expected = [*healthy[:index], -healthy[index], *healthy[index + 1 :]]
        with replay(model, SIGN, phase=phase, **EVERYWHERE):
            assert_close(output_and_gradients(), expected, rtol=0, atol=0)
        with stuckat.inject(model, NEGATING, phase=phase) as run:
            pairs = zip(output_and_gradients(), healthy, strict=True)
            is_changed = [not torch.equal(*pair) for pair in pairs]
            assert is_changed == [other == phase for other in PHASES]
        assert labels_of(run.events, "outcome") == {(0, "0", phase, "hit"): 1}
    with stuckat.record(model, tmp_path / "trace.arrow", tiles=8) as recording:
        output_and_gradients()
    assert recording.macs == dict.fromkeys(PHASES, 32**3)

    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with (
        stuckat.detect.watch(model, optimizer, "checksum", on_alarm=id) as monitor,
        stuckat.inject(model, NEGATING, optimizer=optimizer, start=6, chip=stuckat.Chip(1, 2, 2)),
    ):
        for _ in range(9):
            output_and_gradients()
            optimizer.step()
    assert [alarm.step for alarm in monitor.alarms] == [6, 7, 8]


def weight_only(bits):
    """Give a linear layer whose weight torchao has quantised to "int8", "int4" or "fp8"."""
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 32, bias=False))
    configs = {
        "int8": lambda: quantization.Int8WeightOnlyConfig(**KEEP_GLOBAL_SETTINGS),
        "int4": lambda: quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4),
        "fp8": lambda: quantization.Float8WeightOnlyConfig(**KEEP_GLOBAL_SETTINGS),
    }
    quantization.quantize_(model, configs[bits]())
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bits", "compiled"), [("int8", False), ("int4", False), ("fp8", False), ("int8", True)]
)
@torch.no_grad()
def test_torchaos_weight_only_models_are_injected_watched_and_recorded(bits, compiled, tmp_path):
    model, x = weight_only(bits), torch.randn(16, 64)
    running = torch.compile(model, fullgraph=True) if compiled else model
    healthy, unsigned = running(x), running(x.abs())
    with stuckat.inject(model, **UNSIGNED) as run:
        assert_close(running(x), unsigned, rtol=1e-4, atol=1e-4)
    assert labels_of(run.events, "outcome") == {(0, "0", FORWARD, "hit"): 1}
    with replay(model, SIGN, **EVERYWHERE):
        assert torch.equal(running(x), -healthy)
    with replay(model, MILD, density=1):
        assert not torch.equal(running(x), healthy)
    with stuckat.record(model, tmp_path / "trace.arrow", tiles=8) as recording:
        running(x)
    assert recording.macs[FORWARD] == 16 * 64 * 32
    with stuckat.detect.watch(model, detectors="checksum", on_alarm=id) as monitor:
        running(x)
        with stuckat.inject(model, NEGATING):
            running(x)
    assert [alarm.step for alarm in monitor.alarms] == [1]
    with pytest.raises(stuckat.StuckatError, match=r"'0' stores its weight as \w+Tensor"):
        stuckat.inject(model, SIGN, target="weights")


def test_a_kernel_for_packed_weights_is_taken_as_a_matmul_on_the_widened_weight():
    x, weight = whole_numbers(4, 32), whole_numbers(16, 32, seed=1).to(torch.int8)
    scales = 2.0 ** torch.arange(-8.0, 8)
    model = Calling(lambda x: torch.ops.aten._weight_int8pack_mm(x, weight, scales))
    with stuckat.inject(model, **UNSIGNED):
        assert torch.equal(model(x), x.abs() @ weight.float().T * scales)


def test_a_kernel_for_four_bit_weights_is_reached_too():
    x = whole_numbers(4, 32).sign().bfloat16()
    weight = torch.ops.aten._convert_weight_to_int4pack_for_cpu(
        (whole_numbers(16, 32) % 16).int(), 1
    )
    scale_and_zero = torch.tensor([1.0, 0.0]).bfloat16().expand(1, 16, 2).contiguous()
    model = Calling(
        lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, weight, 32, scale_and_zero)
    )
    with stuckat.inject(model, **UNSIGNED):
        faulty = model(x)
    assert torch.equal(faulty, model(x.abs()))
    assert not torch.equal(faulty, model(x))


def int8_model_from_torch():
    layers = nn.Sequential(nn.Linear(32, 32))
    return torch.ao.quantization.quantize_dynamic(layers, {nn.Linear}, torch.qint8)


def int8_model_from_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 32))
    quantization.quantize_(
        model, quantization.Int8DynamicActivationInt8WeightConfig(**KEEP_GLOBAL_SETTINGS)
    )
    return model


@pytest.mark.parametrize("build", [int8_model_from_torch, int8_model_from_torchao])
@torch.no_grad()
def test_an_integer_matmul_runs_healthy_and_every_tool_says_so(build, tmp_path):
    model, x = build(), torch.randn(32, 32)
    healthy = model(x)
    for mode in ("exact", "replay"):
        with (
            pytest.warns(UserWarning, match="could not reach .*no integer unit"),
            stuckat.inject(model, MILD, mode=mode) as run,
        ):
            assert torch.equal(model(x), healthy)
        assert labels_of(run.events, "outcome") == {(0, "0", FORWARD, "unreachable"): 1}
    with (
        pytest.raises(stuckat.StuckatError, match="no integer unit"),
        stuckat.record(model, tmp_path / "t"),
    ):
        model(x)
    with (
        pytest.warns(UserWarning, match="checksum never ran: .*integer"),
        stuckat.detect.watch(model),
    ):
        model(x)
    with replay(model, SIGN, target="outputs", **EVERYWHERE):
        assert torch.equal(model(x), -healthy)


def test_a_linear_whose_kernel_hides_its_matmul_is_replayed_in_its_output():
    class Hidden(nn.Linear):
        def forward(self, x):
            return (x[:, None] * self.weight).sum(-1)

    model, x = filled(Hidden(4, 4)), whole_numbers(4, 4)
    twin = copy.deepcopy(model)
    with replay(model, SIGN, **EVERYWHERE):
        assert torch.equal(model(x), -twin(x))
