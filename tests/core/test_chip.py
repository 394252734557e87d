"""A chip's capacities, and the name that it has in logs and in a study's spec."""

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stuckat import Chip, StuckatError
from stuckat.core.chip import chip_name, parse_chip


@pytest.mark.parametrize(
    ("chip", "multiprocessors", "cache_kib"), [(Chip.a100(), 108, 192), (Chip.h100(), 132, 256)]
)
def test_the_presets_add_up_to_their_gpus_storage(chip, multiprocessors, cache_kib):
    assert chip.cores * chip.register_file_bytes == multiprocessors * 256 * 1024
    assert chip.cores * chip.cache_bytes == multiprocessors * cache_kib * 1024


def test_a_chip_that_was_given_no_capacities_is_known_by_its_layout_alone():
    assert (Chip(432, 8, 4), Chip(528, 8, 4)) == (Chip.a100(), Chip.h100())
    assert chip_name(Chip.a100()) == "432x8x4"
    assert repr(Chip()) == "Chip(cores=1, rows=16, cols=16)"
    assert repr(Chip(cache_bytes=512)) == "Chip(cores=1, rows=16, cols=16, cache_bytes=512)"


@given(
    st.sampled_from([Chip(), Chip.a100(), Chip.h100()]),
    st.sampled_from([1, 432, 528]),
    st.sampled_from([128, 65536]),
    st.sampled_from([512, 49152, 65536]),
)
def test_a_name_gives_back_its_chip_so_no_two_chips_share_one(chip, cores, registers, cache):
    chip = dataclasses.replace(chip, cores=cores, register_file_bytes=registers, cache_bytes=cache)
    assert parse_chip(chip_name(chip)) == chip


def test_a_capacity_after_a_presets_name_replaces_only_that_capacity():
    chip = parse_chip("a100,register_file_bytes=4096")
    assert dataclasses.astuple(chip) == (432, 8, 4, 4096, 49152)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("h100,cache=4096", "unknown capacity 'cache'.*cache_bytes"),
        ("h100,cache_bytes=4k", "must give cache_bytes once, as in"),
        ("h100,cache_bytes=512,cache_bytes=512", "must give cache_bytes once"),
        ("h100,cache_bytes=64", "cache_bytes must be a whole number from 512 to"),
        ("h200,cache_bytes=512", "unknown chip"),
    ],
)
def test_a_bad_name_is_refused_with_the_cause(name, message):
    with pytest.raises(StuckatError, match=message):
        parse_chip(name)
