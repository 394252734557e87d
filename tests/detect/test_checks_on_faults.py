"""A stuck gate, simulated in exact mode, is found in each pass of each kind of layer.

The checks run afterwards on healthy hardware, so only the model's own results can give it away.
"""

import pytest
import torch
from torch import nn
from torch.nn import functional

import stuckat
from check_rigs import Captured, attention_score, scores_of
from rigs import PHASES, fault_on, loss_of

# One of each 4 x 4 units loses the sign of an operand.
FAULT = {"fault": fault_on("fma_fp32", "a", 31, 0), "mode": "exact", "chip": stuckat.Chip(1, 4, 4)}

pytestmark = pytest.mark.filterwarnings("error:the fault", "error:.* never ran")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def captured_from(step):
    with Captured() as captured:
        step()
    return captured


def healthy_and_faulty(model, step, **options):
    healthy = captured_from(step)
    model.zero_grad()  # The next gradients would be added into the captured ones.
    with stuckat.inject(model, **FAULT, **options):
        return healthy, captured_from(step)


def backward_of(model, x):
    def step():
        y = model(x.detach().requires_grad_())
        y.backward(torch.randn_like(y))

    return step


def assert_only_the_fault_alarms(healthy, faulty, count):
    assert len(healthy) == len(faulty) == count
    assert max(max(scores_of(matmuls, count=4)) for matmuls in healthy) <= 1
    assert min(min(scores_of(matmuls, count=4)) for matmuls in faulty) > 1


@pytest.mark.slow
def test_a_fault_is_found_in_every_matmul_of_a_cnn():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.ConvTranspose2d(8, 4, 3, stride=2),
    )
    runs = healthy_and_faulty(model, backward_of(model, torch.randn(2, 3, 12, 12)))
    assert_only_the_fault_alarms(*(run.matmuls for run in runs), count=9)


class SharedHeads(nn.Module):
    def forward(self, x):
        query, key, value = x.split([4, 2, 2], 1)
        options = {"is_causal": True, "enable_gqa": True}
        return functional.scaled_dot_product_attention(query, key, value, **options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("phase", PHASES[:2])
def test_a_fault_is_found_in_each_pass_of_fused_attention(phase, dtype):
    model, x = SharedHeads(), torch.randn(2, 8, 24, 16).to(dtype)
    runs = healthy_and_faulty(model, backward_of(model, x), phase=phase)
    healthy, faulty = (run.attention[PHASES.index(phase)] for run in runs)
    assert attention_score(healthy, count=6) <= 1 < attention_score(faulty)


@pytest.mark.slow
def test_a_fault_is_found_in_the_experts_of_a_mixtral():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, experts_implementation="grouped_mm")
    model = transformers.MixtralForCausalLM(config).bfloat16()
    runs = healthy_and_faulty(model, lambda: loss_of(model, 0).backward(), layer="experts")
    grouped = ([matmuls for matmuls in run.matmuls if len(matmuls) > 1] for run in runs)
    assert_only_the_fault_alarms(*grouped, count=6)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_fault_is_found_in_a_float8_layer_of_torchao(recipe):
    float8 = pytest.importorskip("torchao.float8")
    model = nn.Sequential(nn.Linear(32, 48, bias=False))
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    float8.convert_to_float8_training(model, config=config)
    runs = healthy_and_faulty(model, backward_of(model, torch.randn(64, 32)))
    assert all(matmuls[0].out.scales for matmuls in runs[0].matmuls)
    assert_only_the_fault_alarms(*(run.matmuls for run in runs), count=3)
