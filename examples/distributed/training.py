"""The tiny Llama and the training loop that the distributed examples share.

Only two lines of `train` are particular to stuckat: one chooses a fault, and one injects it. The
examples run on the CPU, with the gloo backend:

    torchrun --nproc-per-node 2 examples/distributed/ddp.py
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import stuckat

VOCABULARY, CONTEXT, WIDTH = 64, 16, 32

# A model, and a function that takes the number of a step and returns the model's loss in it.
Job = tuple[nn.Module, Callable[[int], Tensor]]


def llama() -> LlamaForCausalLM:
    """Return a tiny Llama, with the same random weights on every rank."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    config = sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
    return LlamaForCausalLM(LlamaConfig.from_dict(config))


def tokens(step: int, shard: int) -> Tensor:
    """Return a batch of rows that count upward, which a model begins to learn in a few steps.

    Args:
        step: The training step. Each step has its own batch.
        shard: Which part of the data to take. Ranks with the same shard get the same batch.
    """
    generator = torch.Generator().manual_seed(1000 * step + shard)
    starts = torch.randint(VOCABULARY, (4, 1), generator=generator)
    return (starts + torch.arange(CONTEXT)) % VOCABULARY


def language_job(model: nn.Module, shard: int) -> Job:
    """Pair a Hugging Face model with its loss on one shard of the data."""
    return model, lambda step: model(tokens(step, shard), labels=tokens(step, shard)).loss


def train(build: Callable[[], Job]) -> None:
    """Train the model that `build` returns for ten steps, with a fault on rank 1."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model, loss_in = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)

    fault = stuckat.open_db().sample(unit="fma_fp32", stage="multiply", seed=1)
    with stuckat.inject(model, fault, optimizer=optimizer, rank=1) as run:
        for step in range(10):
            loss = loss_in(step)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            optimizer.zero_grad()

    changed = sum(run.events["elements"].to_pylist())
    print(f"rank {dist.get_rank()}: last loss {loss.item():.4f}, {changed} elements changed")
