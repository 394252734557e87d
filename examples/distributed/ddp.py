"""One faulty rank under DistributedDataParallel. Every replica ends with the same wrong weights."""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from training import Job, language_job, llama, train


def build() -> Job:
    return language_job(DistributedDataParallel(llama()), shard=dist.get_rank())


if __name__ == "__main__":
    train(build)
    dist.destroy_process_group()
