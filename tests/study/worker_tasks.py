"""Tasks that tests send to workers. They are here because a worker cannot import a test module."""

import os
from unittest import mock

import torch

from stuckat.core.workers.cluster import worker_name
from stuckat.study.training.machines import device_for


def gpu_among(count):
    """Return the worker's name, and the device that it would take if there were `count` GPUs."""
    with mock.patch.multiple(
        torch.cuda, is_available=lambda: True, device_count=lambda: count, set_device=lambda _: None
    ):
        return worker_name(), str(device_for("auto"))


def die(_):
    os._exit(1)
