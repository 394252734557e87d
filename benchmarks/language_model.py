"""A model of SmolLM2-135M's shape, and the three things that users do with it, for timing.

The weights are random, so no network is needed.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from timing import median_ratio, seconds

SMOLLM2_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "initializer_range": 1 / 24,
}
TRAINING_BATCH = (4, 128)  # sequences, and tokens in each
PREFILL_TOKENS = 512
DECODING_CONTEXT, DECODED_TOKENS = 128, 8


class Workload(NamedTuple):
    """Something to time.

    Attributes:
        model: The model to attach a fault or a detector to.
        optimizer: Its optimizer, or None in inference.
        run: Does the work once, and leaves the model as it found it.
    """

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer | None
    run: Callable[[], object]


def build_model(device: str = "cpu", dtype: torch.dtype = torch.float32, **sizes: int) -> Any:
    """Build the model with seeded random weights. `sizes` replace entries of `SMOLLM2_135M`."""
    torch.manual_seed(0)
    with torch.device(device):
        model: Any = LlamaForCausalLM(LlamaConfig.from_dict(SMOLLM2_135M | sizes))
    return model.to(dtype)


def _tokens(model: Any, *shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, shape, generator=generator).to(model.device)


def training(model: Any, batch: tuple[int, int] = TRAINING_BATCH) -> Workload:
    """Take one step of AdamW on a batch of the shape (sequences, tokens)."""
    optimizer, tokens = torch.optim.AdamW(model.parameters(), lr=0), _tokens(model, *batch)

    def run() -> None:
        model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.zero_grad(set_to_none=False)  # so that no fault spoils the weights
        optimizer.step()

    return Workload(model, optimizer, run)


def prefill(model: Any, length: int = PREFILL_TOKENS) -> Workload:
    """Read one prompt of `length` tokens into a cache, and predict the next token."""
    run = functools.partial(model.eval(), _tokens(model, 1, length), logits_to_keep=1)
    return Workload(model, None, torch.no_grad()(run))


def decoding(model: Any, context: int = DECODING_CONTEXT) -> Workload:
    """Decode `DECODED_TOKENS` tokens one at a time, after a prompt of `context` tokens."""
    tokens, cache = _tokens(model, 1, context + DECODED_TOKENS), DynamicCache()
    with torch.no_grad():
        model.eval()(tokens[:, :context], past_key_values=cache, logits_to_keep=1)

    @torch.no_grad()
    def run() -> None:
        for token in tokens.T[context:, None]:
            model(token, past_key_values=cache)
        cache.crop(-DECODED_TOKENS)

    return Workload(model, None, run)


WORKLOADS: dict[str, Callable[[Any], Workload]] = {
    "training": training,
    "prefill": prefill,
    "decoding": decoding,
}


def slowdown(workload: Workload, block: AbstractContextManager[object], rounds: int) -> float:
    """Return a workload's time within a block, such as `inject`'s, over its time outside.

    The result is the median of `rounds` pairs of runs, after one pair that warms up. The block is
    entered once for each pair, and entering it is not timed.
    """

    def run_to_end() -> None:
        workload.run()
        if next(workload.model.parameters()).is_cuda:
            torch.cuda.synchronize()

    def within_block() -> float:
        with block:
            return seconds(run_to_end)

    run_to_end()
    within_block()
    return median_ratio(lambda: seconds(run_to_end), within_block, rounds)
