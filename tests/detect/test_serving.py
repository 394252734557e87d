"""`watch` without an optimizer: inference, `generate`, and a server's threads.

`NEGATING` is a stuck gate that makes a unit's sums negative.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import stuckat
from stuckat.detect import watch
from studies import NEGATING

pytestmark = pytest.mark.filterwarnings("error::UserWarning:stuckat", "ignore:the fault")
PROMPT = torch.arange(2, 12)[None]


def llama(dtype=torch.float32):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, eos_token_id=None)).to(dtype).eval()


def generated(model, tokens=20):
    return model.generate(PROMPT, max_new_tokens=tokens, do_sample=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_generated_token_is_checked_and_the_text_is_unchanged(dtype):
    model = llama(dtype)
    with watch(model, units=256) as monitor:
        with torch.inference_mode():
            text = generated(model)
        generated(model, 1)
    assert torch.equal(text, generated(model))
    assert (monitor.alarms, monitor._checks.done) == ((), {"probe": 21, "checksum": 21})


def test_a_fault_in_a_core_that_decoding_never_uses_stops_generate_at_its_first_token(tmp_path):
    def stop(alarm):
        raise LookupError(alarm)

    model = llama(torch.bfloat16)
    with (
        pytest.raises(LookupError) as raised,
        watch(model, on_alarm=stop, evidence=tmp_path),
        stuckat.inject(model, NEGATING, chip=stuckat.Chip.h100(), place=(527, 7, 3), start=5),
    ):
        generated(model)
    (alarm,) = raised.value.args
    assert (alarm.detector, alarm.step) == ("probe", 5)
    assert list(tmp_path.iterdir()) == [Path(alarm.evidence)]


def test_the_checksum_finds_a_fault_in_attention_over_a_cache_of_keys():
    model, layer = llama(), "model.layers.0.self_attn"
    with (
        watch(model, None, "checksum", on_alarm=id) as monitor,
        stuckat.inject(model, NEGATING, chip=stuckat.Chip(1, 1, 2), layer=layer, start=1),
    ):
        generated(model, 30)
    assert layer in {alarm.layer for alarm in monitor.alarms}


@pytest.mark.parametrize(("budget", "probes"), [(None, 200), (1_000_000, 40)])
def test_threads_that_share_a_watched_model_raise_no_alarm_and_lose_no_probe(budget, probes):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8))
    inputs = [torch.randn(1 + number % 7, 32) for number in range(200)]
    with watch(model, units=4096, budget=budget) as monitor, ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.inference_mode()(model), inputs))
    assert all(map(torch.equal, outputs, map(model, inputs)))
    assert monitor.alarms == ()
    assert monitor._checks.done["probe"] >= 0.9 * probes


def test_a_call_keeps_its_checksum_if_a_call_without_checks_begins_in_another_thread():
    """The second thread's call begins before the first one's matmul, and has no matmul itself."""

    class Overtaken(nn.Linear):
        def forward(self, x):
            if x is None:
                return None
            with ThreadPoolExecutor(1) as pool:
                pool.submit(self, None).result()
            return super().forward(x)

    model = Overtaken(32, 8)
    with watch(model, units=4096, budget=1_000_000) as monitor:
        model(torch.ones(32))
    assert (monitor.step, monitor._checks.done) == (1, {"probe": 1, "checksum": 1})


def test_only_the_first_alarms_save_evidence_and_a_lost_folder_costs_no_alarm(tmp_path):
    model, folder = nn.Linear(4, 4), tmp_path / "new" / "evidence"
    with (
        watch(model, None, "probe", on_alarm=id, units=256, evidence=folder) as monitor,
        stuckat.inject(model, NEGATING),
    ):
        folder.rmdir()
        folder.touch()
        with pytest.warns(UserWarning, match="could not save"):
            model(torch.ones(4))
        folder.unlink()
        folder.mkdir()
        for _ in range(22):
            model(torch.ones(4))
    assert [bool(alarm.evidence) for alarm in monitor.alarms] == [False] + [True] * 19 + [False] * 3
    assert len(list(folder.iterdir())) == 19
    with pytest.raises(stuckat.StuckatError, match="cannot make the folder"):
        watch(model, evidence=monitor.alarms[1].evidence)
