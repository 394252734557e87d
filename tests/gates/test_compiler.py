import numpy as np
import pytest

from stuckat.gates.jit import compiler
from stuckat.gates.jit.compiler import Kernel


def add_up(flow, numbers, count, *, times):
    with flow.each(count, start=1) as index:
        numbers[0] += numbers[index] * times


def result(times=1, dtype=np.uint64):
    numbers = np.arange(5, dtype=dtype)
    Kernel(add_up)(numbers, 5, times=times)
    return numbers[0]


def test_machine_code_is_reused_only_for_the_same_kernel_and_only_if_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path))
    assert result() == 10
    (stored,) = (tmp_path / "kernels").iterdir()
    assert (result(times=3), result(dtype=np.uint8)) == (30, 10)
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_compile", lambda *_: pytest.fail("it was compiled again"))
        assert result() == 10
    stored.write_bytes(stored.read_bytes()[:100])
    assert result() == 10
    assert stored.stat().st_size > 100


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path / "file"))
    assert result() == 10
