"""Train with one faulty rank under DistributedDataParallel.

The faulty rank's gradients are averaged with the others, so every replica ends with the same wrong
weights. `training.py` has the loop, and says how to run this.
"""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from training import Job, language_job, llama, train


def build() -> Job:
    """Return this rank's model, and the function that computes its loss in a step."""
    return language_job(DistributedDataParallel(llama()), shard=dist.get_rank())


if __name__ == "__main__":
    train(build)
    dist.destroy_process_group()
