"""The cache of compiled kernels, tested with a small kernel whose result is known."""

import os
from collections import namedtuple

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


def test_cached_code_is_found_without_writing_its_ir(tmp_path, monkeypatch):
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path))
    assert run_fresh_kernel() == 10
    monkeypatch.setattr(compiler.ir, "Module", lambda: pytest.fail("the IR was written again"))
    assert run_fresh_kernel() == 10


def test_a_body_without_a_fingerprint_still_gets_its_own_code(tmp_path, monkeypatch):
    def store_setting(flow, numbers):
        numbers[0] = int(os.environ["SETTING"])

    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path))
    numbers = np.zeros(1, np.uint64)
    for setting in (3, 4):
        monkeypatch.setenv("SETTING", str(setting))
        Kernel(store_setting)(numbers)
        assert numbers[0] == setting


def test_named_tuples_whose_fields_differ_in_order_get_their_own_code(tmp_path, monkeypatch):
    def store_first(flow, numbers, pair):
        numbers[0] = pair.first

    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path))
    numbers = np.zeros(1, np.uint64)
    for fields in ("first second", "second first"):
        Kernel(store_first)(numbers, namedtuple("Pair", fields)(first=1, second=2))
        assert numbers[0] == 1


def test_a_prepared_kernel_takes_its_arguments_as_plain_integers():
    numbers = np.arange(5, dtype=np.uint8)
    run = Kernel(add_up).prepared(np.empty(0, np.uint8), 0, times=2)
    run(1, compiler.address_of(numbers), 4)
    assert numbers[0] == 12
