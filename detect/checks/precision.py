"""Turn off torch's shortcuts in precision for a while, so that a test of a device can be sharp."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CUDA_SHORTCUTS = (
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_settings_lock = threading.RLock()


@contextmanager
def full_precision_sums(device: torch.device) -> Iterator[None]:
    """Within the block, forbid a GPU to round partial sums to 16 bits."""
    if device.type != "cuda":
        yield
        return
    settings = torch.backends.cuda.matmul
    with _settings_lock:  # The settings belong to the process, and another thread may probe too.
        allowed = [name for name in CUDA_SHORTCUTS if getattr(settings, name)]
        try:
            for name in allowed:
                setattr(settings, name, False)
            yield
        finally:
            for name in allowed:
                setattr(settings, name, True)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Within the block, forbid 16-bit partial sums, and the rounding of FP32 operands to TF32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with full_precision_sums(device):
            yield
    finally:
        torch.set_float32_matmul_precision(before)
