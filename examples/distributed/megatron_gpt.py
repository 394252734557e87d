"""Train Megatron-Core's GPT with one faulty rank, under tensor parallelism.

The model uses Megatron's plain PyTorch layers, because `inject` refuses Transformer Engine's.
`training.py` has the loop, and says how to run this.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.transformer.transformer_config import TransformerConfig

from training import CONTEXT, VOCABULARY, WIDTH, Job, tokens, train


def pretend_that_the_cpu_is_a_gpu() -> None:
    """Patch the two places where Megatron needs CUDA, so that this example runs on a CPU.

    On GPUs, call `model_parallel_cuda_manual_seed` in place of this function.
    """
    tracker = type(tensor_parallel.get_cuda_rng_tracker())
    mock.patch.object(torch.cuda, "current_device", return_value="cpu").start()
    mock.patch.object(tracker, "fork", return_value=contextlib.nullcontext()).start()


def configuration() -> TransformerConfig:
    """Start Megatron's tensor parallelism if necessary, and return a tiny model's settings."""
    if not parallel_state.is_initialized():
        pretend_that_the_cpu_is_a_gpu()
        parallel_state.initialize_model_parallel(dist.get_world_size())
    return TransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=dist.get_world_size(),
        use_cpu_initialization=True,
    )


def build() -> Job:
    """Return this rank's model, and the function that computes its loss in a step."""
    config = configuration()
    torch.manual_seed(0)
    layers = get_gpt_layer_local_spec()
    model = GPTModel(config, layers, VOCABULARY, CONTEXT, share_embeddings_and_output_weights=True)
    positions = torch.arange(CONTEXT).expand(4, -1)
    causal_mask = torch.ones(1, 1, CONTEXT, CONTEXT, dtype=torch.bool).triu(1)

    def loss_in(step: int) -> torch.Tensor:
        rows = tokens(step, shard=0)
        losses: torch.Tensor = model(rows, positions, causal_mask, labels=(rows + 1) % VOCABULARY)
        return losses.mean()

    return model, loss_in


if __name__ == "__main__":
    train(build)
    dist.destroy_process_group()
