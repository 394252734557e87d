"""What the distributed examples share: a tiny Llama, and the loop with its two added lines.

Run an example with `torchrun --nproc-per-node 2 examples/distributed/NAME.py`. They use gloo, on
the CPU.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import stuckat

VOCABULARY, CONTEXT, WIDTH = 64, 16, 32

Job = tuple[nn.Module, Callable[[int], Tensor]]  # a model, and its loss in each step


def llama() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 2 * WIDTH}
    config = sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "use_cache": False}
    return LlamaForCausalLM(LlamaConfig.from_dict(config))


def tokens(step: int, shard: int) -> Tensor:
    """Give rows that count upward, which a few steps begin to learn."""
    generator = torch.Generator().manual_seed(1000 * step + shard)
    starts = torch.randint(VOCABULARY, (4, 1), generator=generator)
    return (starts + torch.arange(CONTEXT)) % VOCABULARY


def language_job(model: nn.Module, shard: int) -> Job:
    return model, lambda step: model(tokens(step, shard), labels=tokens(step, shard)).loss


def train(build: Callable[[], Job]) -> None:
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
