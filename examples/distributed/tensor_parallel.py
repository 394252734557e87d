"""Train with one faulty rank under DTensor's tensor parallelism.

The fault corrupts that rank's shard of a result, or its partial sum before the ranks add theirs
together. `training.py` has the loop, and says how to run this.
"""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from training import Job, language_job, llama, train

BY_COLUMN = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
]
BY_ROW = ["self_attn.o_proj", "mlp.down_proj"]


def build() -> Job:
    """Return this rank's model, and the function that computes its loss in a step."""
    model, mesh = llama(), init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.model.layers:
        parallelize_module(block, mesh, {name: ColwiseParallel() for name in BY_COLUMN})
        parallelize_module(block, mesh, {name: RowwiseParallel() for name in BY_ROW})
    return language_job(model, shard=0)  # The ranks split the weights, and share the data.


if __name__ == "__main__":
    train(build)
    dist.destroy_process_group()
