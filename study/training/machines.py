"""The device that a run trains on, and the kind of machine: all that decides how it rounds."""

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

# The variables by which a user makes torch's libraries choose other kernels.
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
    """Give this process its device. A host's workers, or its ranks, take its GPUs in turn."""
    if choice == "cuda" and not torch.cuda.is_available():
        raise OptionError("the device is cuda, and torch finds none here; use cpu or auto")
    if choice == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    if (number := worker_number()) is None:
        number = int(os.environ.get("LOCAL_RANK", 0))
    torch.cuda.set_device(device := torch.device("cuda", number % torch.cuda.device_count()))
    return device


@functools.cache
def _cpu_info(*keys: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(keys)), "")


def machine_in_words(device: torch.device, training: Training) -> str:
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)} (CUDA)"
    else:
        model = _cpu_info("model name") or platform.machine()
        name = f"{model} ({torch.backends.cpu.get_cpu_capability()})"
    packages = ("torch",) if training.function else ("torch", "transformers")
    return ", ".join([name, *(f"{package} {version(package)}" for package in packages)])


def _rounding_sample(device: torch.device) -> bytes:
    """Run the kernels that training spends its time in, on fixed numbers, and give their bits."""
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


@functools.cache  # it is measured before a training function can change torch's settings
def _kind(devices: tuple[torch.device, ...], threads: int, names: tuple[str, ...]) -> str:
    torch.set_num_threads(threads)
    flags = sorted(filter(_ARITHMETIC_FLAG.search, _cpu_info("flags", "Features").split()))
    settings = [os.environ.get(name, "") for name in _KERNEL_VARIABLES]
    return digest(*names, str(threads), *flags, *settings, *map(_rounding_sample, devices))[:12]


def machine_kind(training: Training) -> str:
    """Name this process's kind of machine. Hosts that are built and set up alike share one.

    The CPU counts beside a GPU too, since it makes the first weights.
    """
    devices = tuple(dict.fromkeys([torch.device("cpu"), device_for(training.device)]))
    names = tuple(machine_in_words(device, training) for device in devices)
    return _kind(devices, training.threads, names)
