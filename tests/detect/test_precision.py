"""Turning off torch's shortcuts in precision. The settings exist without a GPU too."""

import pytest
import torch

from stuckat.detect.checks.precision import CUDA_SHORTCUTS, full_precision


def allowed():
    return [getattr(torch.backends.cuda.matmul, name) for name in CUDA_SHORTCUTS]


def test_a_gpu_computes_in_full_precision_within_the_block_and_gets_its_settings_back():
    before = allowed()
    assert any(before)
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(LookupError), full_precision(torch.device("cuda")):  # noqa: PT012
            assert not any(allowed())
            assert torch.get_float32_matmul_precision() == "highest"
            raise LookupError
        assert (allowed(), torch.get_float32_matmul_precision()) == (before, "high")
    finally:
        torch.set_float32_matmul_precision("highest")
