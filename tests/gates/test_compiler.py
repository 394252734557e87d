"""The cache of compiled kernels, tested with a small kernel whose result is known."""

import numpy as np
import pytest

from stuckat.gates.jit import compiler
from stuckat.gates.jit.compiler import Kernel


def add_up(flow, numbers, count, *, times):
    """A kernel that adds `times * sum(numbers[1:count])` to `numbers[0]`."""
    with flow.each(count, start=1) as index:
        numbers[0] += numbers[index] * times


def run_fresh_kernel(times=1, dtype=np.uint64):
    """Run `add_up` on 0 to 4, through a new `Kernel` that must load or compile its code."""
    numbers = np.arange(5, dtype=dtype)
    Kernel(add_up)(numbers, 5, times=times)
    return numbers[0]


def test_cached_code_is_reused_only_for_the_same_kernel_and_if_undamaged(tmp_path, monkeypatch):
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path))
    assert run_fresh_kernel() == 10
    (stored,) = (tmp_path / "kernels").iterdir()
    assert (run_fresh_kernel(times=3), run_fresh_kernel(dtype=np.uint8)) == (30, 10)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_compile", lambda *_: pytest.fail("it was compiled again"))
        assert run_fresh_kernel() == 10
    stored.write_bytes(stored.read_bytes()[:100])
    assert run_fresh_kernel() == 10
    assert stored.stat().st_size > 100


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path / "file"))
    assert run_fresh_kernel() == 10
