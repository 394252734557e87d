"""One faulty rank under FSDP2. Its weight gradients are struck whole, before they are scattered."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from training import Job, language_job, llama, train


def build() -> Job:
    model, mesh = llama(), init_device_mesh("cpu", (dist.get_world_size(),))
    for block in [*model.model.layers, model]:
        fully_shard(block, mesh=mesh)
    return language_job(model, shard=dist.get_rank())


if __name__ == "__main__":
    train(build)
    dist.destroy_process_group()
