"""Choose the device that a run trains on, and identify the kind of machine that it runs on.

Two processors may add numbers in another order, and training magnifies the difference. A *kind
of machine* is a digest of all that decides how a machine rounds. Each worker reports its kind, so
that `run/twin_sets.py` can compare a faulty run only with fault-free runs that round in the same
way.
"""

import functools
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from stuckat.core.errors import OptionError
from stuckat.core.files.atomic import digest
from stuckat.core.seeds import uniform
from stuckat.core.workers.cluster import worker_number
from stuckat.study.spec.settings import Training

# These environment variables make torch's libraries choose other kernels.
_KERNEL_VARIABLES = (
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "OPENBLAS_CORETYPE",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "CUBLAS_WORKSPACE_CONFIG",
)
_ARITHMETIC_FLAG = re.compile(r"avx|amx|fma|f16c|sve|sme|asimd|bf16")


def device_for(choice: str) -> torch.device:
    """Return this process's device, for a `choice` of "auto", "cpu" or "cuda".

    The workers or ranks on one host take its GPUs in turn.
    """
    if choice == "cuda" and not torch.cuda.is_available():
        raise OptionError("the device is cuda, and torch finds none here; use cpu or auto")
    if choice == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if (number := worker_number()) is None:
        number = int(os.environ.get("LOCAL_RANK", 0))
    device = torch.device("cuda", number % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


@functools.cache
def _cpu_info(*keys: str) -> str:
    """Return the first value in /proc/cpuinfo under any of the keys, or "" if there is none."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(keys)), "")


def describe_machine(device: torch.device, training: Training) -> str:
    """Name the processor behind `device`, and the versions of the packages that `training` uses."""
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)} (CUDA)"
    else:
        model = _cpu_info("model name") or platform.machine()
        name = f"{model} ({torch.backends.cpu.get_cpu_capability()})"
    packages = ("torch",) if training.function else ("torch", "transformers")
    return ", ".join([name, *(f"{package} {version(package)}" for package in packages)])


def _rounding_sample(device: torch.device) -> bytes:
    """Run training's main kernels on some fixed numbers, and return the bits of their results."""
    numbers = torch.tensor(uniform(0, "rounding", 128 * 384) * 4 - 2, dtype=torch.float32)
    values = numbers.view(128, 384).to(device)
    outputs: list[Tensor] = [
        values @ values.T,
        values.T @ values,
        values.bfloat16() @ values.bfloat16().T,
        values.sum(),
        values.softmax(1),
        values.exp(),
        functional.gelu(values, approximate="tanh"),
        functional.layer_norm(values, [384]),
        torch.randn(256, generator=torch.Generator().manual_seed(0)),
    ]
    return b"".join(output.float().cpu().numpy().tobytes() for output in outputs)


# The cache keeps the first digest, from before a training function could change torch's settings.
@functools.cache
def _machine_digest(devices: tuple[torch.device, ...], threads: int, names: tuple[str, ...]) -> str:
    torch.set_num_threads(threads)
    flags = sorted(filter(_ARITHMETIC_FLAG.search, _cpu_info("flags", "Features").split()))
    settings = [os.environ.get(name, "") for name in _KERNEL_VARIABLES]
    return digest(*names, str(threads), *flags, *settings, *map(_rounding_sample, devices))[:12]


def machine_kind(training: Training) -> str:
    """Return this process's kind of machine for a `training`, as 12 hex digits.

    Hosts that are built and set up alike have the same kind. The CPU is part of the kind even when
    a GPU trains, because the CPU draws the initial weights.
    """
    devices = tuple(dict.fromkeys([torch.device("cpu"), device_for(training.device)]))
    names = tuple(describe_machine(device, training) for device in devices)
    return _machine_digest(devices, training.threads, names)
