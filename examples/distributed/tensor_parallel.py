"""One faulty rank under DTensor's tensor parallelism. It corrupts its own shard or partial sum."""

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
    model, mesh = llama(), init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.model.layers:
        parallelize_module(block, mesh, {name: ColwiseParallel() for name in BY_COLUMN})
        parallelize_module(block, mesh, {name: RowwiseParallel() for name in BY_ROW})
    return language_job(model, shard=0)


if __name__ == "__main__":
    train(build)
    dist.destroy_process_group()
