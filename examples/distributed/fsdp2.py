"""Train with one faulty rank under FSDP2.

The fault corrupts that rank's weight gradients while they are still unsharded, before FSDP2
scatters them among the ranks.
`training.py` has the loop, and says how to run this.
"""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from training import Job, language_job, llama, train


def build() -> Job:
    """Return this rank's model, and the function that computes its loss in a step."""
    model, mesh = llama(), init_device_mesh("cpu", (dist.get_world_size(),))
    for block in [*model.model.layers, model]:
        fully_shard(block, mesh=mesh)
    return language_job(model, shard=dist.get_rank())


if __name__ == "__main__":
    train(build)
    dist.destroy_process_group()
