"""The built-in training function: Hugging Face's GPT-2 with AdamW, on one rank or several.

A worker calls `train` unless the spec names a function of the user's. It uses `TrainingRun` just
as such a function would, so it also serves as an example of one.
"""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

from stuckat.core.seeds import random_words
from stuckat.core.workers.ranks import rank_and_world
from stuckat.intercept.layers import find_layers
from stuckat.intercept.torch_internals import foreach_divide
from stuckat.study.spec.settings import PRESETS, Training
from stuckat.study.training.text import VOCABULARIES, Windows, read_windows
from stuckat.study.training.training_run import TrainingRun, summed_over_ranks

_WARM_UP = 0.1  # the share of the steps over which the learning rate rises
_LAST_RATE = 0.1  # the last learning rate, as a share of the peak
_WEIGHT_DECAY, _BETAS = 0.1, (0.9, 0.95)
_GROWTH_INTERVAL = 50  # A loss scale that was halved doubles after this many steps without a skip.


def build_model(training: Training) -> nn.Module:
    """Build an untrained GPT-2 without dropout, of the size and context that `training` names."""
    preset = PRESETS[training.model]
    config = GPT2Config.from_dict(
        {"n_layer": preset.layers, "n_embd": preset.width, "n_head": preset.heads}
        | {"vocab_size": VOCABULARIES[training.tokenizer], "n_positions": training.context}
        | {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
        # GPT-2's usual GELU, in one kernel. Eager attention uses plain matmuls on every device.
        | {"activation_function": "gelu_pytorch_tanh", "attn_implementation": "eager"}
        | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    )
    return GPT2LMHeadModel(config)


def check_layer(training: Training, layer: str, *, replays: bool) -> None:
    """Raise unless GPT-2 has a layer that a fault can act in. No weights are allocated.

    Args:
        training: The settings that choose the model.
        layer: A layer's name, a glob or a kind of layer.
        replays: Whether the fault is replayed. Replay, which copies recorded errors into tensors,
            works only in the kinds of layer that stuckat knows.
    """
    with torch.device("meta"):
        find_layers(build_model(training), [layer], among="known" if replays else "all")


class LossScale:
    """FP16's loss scale. A skipped step halves it, down to 1, and it climbs back to `initial`."""

    def __init__(self, initial: float) -> None:
        self._initial, self.value, self._steps_since_skip = initial, initial, 0

    def update(self, *, skipped: bool) -> None:
        """Adjust the scale after a step, whose update was `skipped` or not."""
        self._steps_since_skip = 0 if skipped else self._steps_since_skip + 1
        if skipped:
            self.value = max(self.value / 2, 1.0)
        elif self._steps_since_skip % _GROWTH_INTERVAL == 0:
            self.value = min(self.value * 2, self._initial)

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "calm": self._steps_since_skip}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.value, self._steps_since_skip = state["value"], state["calm"]


def _learning_rate(training: Training, step: int) -> float:
    """Return a step's learning rate: a linear warm-up, times a cosine decay."""
    cosine = (1 + math.cos(math.pi * step / training.steps)) / 2
    warm = min((step + 1) / (_WARM_UP * training.steps), 1.0)
    return training.learning_rate * warm * (_LAST_RATE + (1 - _LAST_RATE) * cosine)


def _loss(model: nn.Module, windows: Windows, device: torch.device) -> Tensor:
    """Return the mean cross-entropy of predicting each token of the windows from those before."""
    tokens = torch.from_numpy(windows.astype(np.int64)).to(device)
    logits = model(tokens[:, :-1]).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(run: TrainingRun, training: Training, text: Path) -> None:
    """Train GPT-2 for one run.

    Args:
        run: Gives the steps to train, and takes each step's log.
        training: The model's size and the optimizer's settings.
        text: The file of token windows that `write_windows` wrote.
    """
    held_out, windows = read_windows(training, text)
    rank, world = rank_and_world()
    model = build_model(training).to(run.device)
    parameters = list(model.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in parameters if weight.dim() > 1]},
        {"params": [weight for weight in parameters if weight.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=_BETAS, weight_decay=_WEIGHT_DECAY, fused=True)
    scale = LossScale(training.loss_scale if run.format == "fp16" else 1.0)
    replica = DistributedDataParallel(model) if world > 1 else model

    def perplexity() -> float:
        batches = held_out.reshape(-1, training.batch, held_out.shape[1])
        losses = torch.stack([_loss(model, batch, run.device) for batch in batches])
        return float(losses.cpu().double().mean().exp())

    def backward(batch: Windows) -> Tensor:
        loss = _loss(replica, batch, run.device)
        (loss * scale.value).backward()  # type: ignore[no-untyped-call]
        return loss

    for step in run.steps(model, optimizer, perplexity, state=[scale]):
        # A batch depends only on the step and the rank, so resuming does not change the batches.
        first = (step * world + rank) * training.batch
        picks = random_words(run.seed, "batches", training.batch, first) % len(windows)
        optimizer.zero_grad()
        loss = run.forward_backward(functools.partial(backward, windows[picks]))
        if scale.value != 1:
            foreach_divide([parameter.grad for parameter in parameters], scale.value)
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        if training.clip:
            nn.utils.clip_grads_with_norm_(parameters, training.clip, norm, foreach=True)
        mean_loss = summed_over_ranks([loss.item()], run.device)[0] / world
        skipped = run.nan_check and not math.isfinite(mean_loss + float(norm))
        run.log(loss=mean_loss, grad_norm=norm, loss_scale=scale.value, skipped=skipped)
        if not skipped:
            for group in optimizer.param_groups:
                group["lr"] = _learning_rate(training, step)
            optimizer.step()
        scale.update(skipped=skipped)
