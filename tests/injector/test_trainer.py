"""`InjectionCallback` under Hugging Face's `Trainer`."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

import stuckat
from rigs import MILD, ONE_NEGATED, gpt2

ROWS = [{"input_ids": row, "labels": row} for row in (torch.arange(480).view(40, 12) % 50)]


def trained(folder, callbacks, resume=None):
    """Train a tiny GPT-2 for six steps of two micro-batches, and return its weights."""
    settings = {"max_steps": 6, "save_steps": 3, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=2, use_cpu=True, disable_tqdm=True, **settings
    )
    trainer = Trainer(gpt2(), arguments, train_dataset=ROWS, callbacks=callbacks)
    trainer.train(resume)
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()


def test_the_callback_follows_the_trainers_steps_through_accumulation_and_resuming(tmp_path):
    whole, resumed = (stuckat.InjectionCallback(MILD, start=1, density=1) for _ in range(2))
    weights = trained(tmp_path, [whole])
    assert whole.events["step"].to_pylist() == [step for step in range(1, 6) for _ in range(2)]
    assert trained(tmp_path / "again", [resumed], str(tmp_path / "checkpoint-3")) == weights
    assert resumed.events == whole.events.slice(4)
    assert trained(tmp_path / "clean", []) != weights
    assert not torch.nn.modules.module._global_forward_hooks


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the fault")
def test_strikes_and_a_duty_go_on_after_resuming_as_they_would_have(tmp_path):
    """The callback knows of the second micro-batch, so the first step can be struck there too."""
    sites = [stuckat.FaultSite(**ONE_NEGATED, seed=seed) for seed in range(4)]
    sites.append(stuckat.FaultSite(MILD, duty=0.01, layer="mlp"))
    whole, resumed = (stuckat.InjectionCallback(sites) for _ in range(2))
    weights = trained(tmp_path, [whole])
    assert trained(tmp_path / "again", [resumed], str(tmp_path / "checkpoint-3")) == weights
    assert resumed.events == whole.run.events_between(3, 6)
    assert whole.events["strike"].drop_null().length() == 4 * 6
