"""Screening a device: the chosen vectors, the verdict, the diagnosis and the command.

A vector is the pair of operands of one dot product, which every position of a matmul's output
computes. Some vectors have known results, on which all healthy devices agree, and those are
compared with exact fractions. The fault dictionary holds each fault's result on each vector. It is
compared with `inject` in exact mode, which simulates the same faulty gates with other code.
`AlteredMatmul` stands in for broken or unusual devices.
"""

import functools
import json
from fractions import Fraction

import numpy as np
import pytest
import torch

import stuckat
from stuckat.core.dtypes import DTYPES
from stuckat.core.errors import CheckFailedError
from stuckat.detect.screening.circuits import circuit_of
from stuckat.detect.screening.device import Matmul, run_vectors
from stuckat.detect.screening.dictionary import dictionary_of
from stuckat.detect.screening.reference import reference_kernel
from stuckat.detect.screening.vectors import differ
from stuckat.detect.screening.verdict import screened
from stuckat.extractor.user_design import loading as user_design
from stuckat.gates.netlist.faults import fault_of
from stuckat.signatures_db.database import current_units
from support import ROOT, run

CPU = torch.device("cpu")
UNITS = ["fma_bf16", "systolic_e5m2", "tensor_h100_bf16"]
FAULT = "fma_bf16.9ee4f1.n1246.sa1"


@functools.cache
def record_of(unit):
    return current_units(stuckat.open_db())[unit]


@functools.cache
def quick_dictionary(unit):
    """Return a fault dictionary from a short search, which is enough for most tests."""
    return dictionary_of(record_of(unit), blocks=2)


@pytest.mark.slow
def test_at_most_256_vectors_expose_99_percent_of_the_signatures():
    record = record_of("fma_bf16")
    dictionary = dictionary_of(record)
    wrong = differ(dictionary.arithmetic.as_result(dictionary.sums), dictionary.expected).any(
        axis=1
    )
    assert len(dictionary.vectors) <= 256
    assert wrong[: len(record.signatures)].mean() >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize("unit", UNITS)
def test_known_results_are_those_of_exact_fractions_and_this_cpu_passes(unit):
    dictionary = quick_dictionary(unit)
    a = dictionary.arithmetic.operand.decode(dictionary.vectors.a[dictionary.known])
    b = dictionary.arithmetic.operand.decode(dictionary.vectors.b[dictionary.known])
    exact = [
        sum(Fraction(x) * Fraction(y) for x, y in zip(row, column, strict=True))
        for row, column in zip(a, b, strict=True)
    ]
    assert len(exact) > 10
    assert exact == list(map(Fraction, dictionary.expected[dictionary.known]))
    assert screened(dictionary, Matmul(), CPU, 48)["result"] == "passed"


@pytest.mark.slow
@pytest.mark.parametrize("unit", UNITS)
def test_a_chip_in_exact_mode_gives_the_values_that_the_dictionary_predicts(unit):
    dictionary, matmul, exposed = quick_dictionary(unit), Matmul(), 0
    stages = dictionary.faults["stage"].to_numpy()[: len(record_of(unit).signatures)]
    # Take the first fault of each of five stages.
    for row in np.unique(stages, return_index=True)[1][:5].tolist():
        with stuckat.inject(matmul, dictionary.faults["id"][row].as_py(), mode="exact"):
            readings = run_vectors(dictionary, matmul, CPU, 16, lambda _: None)
        predicted = dictionary.arithmetic.on_device(
            dictionary.sums[row], dictionary.healthy, readings.usual
        )
        measured = [*readings.values.values()] or [readings.usual]
        assert any(not differ(predicted, values).any() for values in measured), stages[row]
        exposed += bool(readings.values)
    assert exposed >= 4


@pytest.mark.slow
def test_the_stage_of_a_fault_outside_the_database_is_mostly_among_the_first_three():
    record, matmul = record_of("fma_bf16"), Matmul()
    outside = [row for row in record.faults.to_pylist() if row["status"] == "unsampled"][::260]
    dictionary, located = dictionary_of(record), []
    for fault in outside:
        with stuckat.inject(matmul, fault["id"], mode="exact"):
            verdict = screened(dictionary, matmul, CPU, 16, most=3)
        sums = circuit_of(record).sums([fault_of(fault["id"])], dictionary.vectors)
        assert (verdict["result"] != "passed") == differ(
            dictionary.arithmetic.as_result(sums), dictionary.expected
        ).any()
        if verdict["stages"]:
            located.append(fault["stage"] in [suspect["stage"] for suspect in verdict["stages"]])
    assert len(located) >= 8
    assert np.mean(located) >= 0.8


class AlteredMatmul(Matmul):
    """A matmul that lets `alter(result, a, b)` change its result in place."""

    def __init__(self, alter):
        super().__init__()
        self.alter = alter

    def forward(self, a, b):
        result = a @ b
        self.alter(result, a, b)
        return result


@pytest.mark.slow
def test_an_error_that_every_position_shares_is_caught_by_the_known_results():
    verdict = screened(quick_dictionary("fma_bf16"), AlteredMatmul(lambda y, *_: y.neg_()), CPU, 16)
    assert (verdict["result"], verdict["wrong_positions"]) == ("failed", 256)
    assert "every position" in verdict["note"]


@pytest.mark.slow
def test_a_kernel_that_sums_one_column_in_another_order_is_reported_as_differs_not_failed():
    def backwards(y, a, b):
        y[:, -1] = (a.double() * b[:, -1].double()).flip(1).sum(1)

    verdict = screened(quick_dictionary("tensor_h100_bf16"), AlteredMatmul(backwards), CPU, 16)
    assert verdict["result"] == "differs"
    assert {position["column"] for position in verdict["positions"]} == {15}


def test_a_format_that_the_device_lacks_is_skipped_and_any_other_error_fails():
    def raising(message):
        def alter(*_):
            raise RuntimeError(message)

        return screened(quick_dictionary("fma_bf16"), AlteredMatmul(alter), CPU, 16)

    verdict = raising("mm is only supported on newer devices")
    assert (verdict["result"], verdict["note"][:26]) == ("skipped", "cpu has no bf16 matmul: mm")
    with pytest.raises(CheckFailedError, match="ECC"):
        raising("uncorrectable ECC error encountered")


@pytest.mark.slow
def test_a_damaged_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path))
    first = dictionary_of(record_of("fma_e4m3"), blocks=2)
    (path,) = tmp_path.glob("screening/**/*.npz")
    intact = path.read_bytes()
    # With this bit of its header flipped, an array is read from two bytes before its start.
    offset = intact.rindex(b"\x93NUMPY") + 8
    for damaged in (
        intact[:offset] + bytes([intact[offset] ^ 2]) + intact[offset + 1 :],
        intact[:1000],
    ):
        path.write_bytes(damaged)
        assert np.array_equal(dictionary_of(record_of("fma_e4m3"), blocks=2).sums, first.sums)
        assert path.read_bytes() != damaged


def test_vectors_are_chosen_even_if_they_cannot_be_cached(tmp_path, monkeypatch):
    expected = quick_dictionary("fma_e4m3").sums
    (tmp_path / "file").touch()
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path / "file"))
    assert np.array_equal(dictionary_of(record_of("fma_e4m3"), blocks=2).sums, expected)


def test_a_clocked_unit_that_is_not_a_multiply_add_is_not_screened(tmp_path, monkeypatch):
    # A database from an earlier release may hold such a unit, so bypass extraction's own check.
    monkeypatch.setattr(user_design, "check_arithmetic", lambda *_: None)
    source = ROOT / "tests" / "designs" / "clocked_not_fma.sv"
    formats = [f"--format={port}=bf16" for port in "abcy"]
    options = "--sample=40", "--vectors=256", "--no-confirm", "--jobs=1", "--out", tmp_path / "db"
    assert run("extract", source, *formats, *options).exit_code == 0
    result = run("screen", "--db", tmp_path / "db", "--device", "cpu", "--size", 32)
    assert result.exit_code == 2
    assert "cannot be screened: it does not compute a * b + addend" in result.stderr


def test_the_command_names_the_positions_the_stage_and_the_fault():
    result = run(
        "screen", "--fault", FAULT, "--chip", "2x16x16", "--place", "1,3,5", "--size", 32, "--json"
    )
    (verdict,) = json.loads(result.stdout)
    assert (result.exit_code, verdict["result"]) == (1, "failed")
    positions = [(position["row"], position["column"]) for position in verdict["positions"]]
    # The output has four tiles of 16x16, and core 1 computes the two on the right.
    assert positions == [(3, 21), (19, 21)]
    assert verdict["signatures"][0] == {"id": FAULT, "stage": "normalise", "match": 1}
    healthy = run("screen", "--unit", "fma_bf16", "--device", "cpu")
    # The row ends with the result, the number of vectors and the number of wrong positions.
    row = healthy.stdout.splitlines()[1]
    assert (healthy.exit_code, row.split()[-3:]) == (0, ["passed", "256", "0"])
    assert (verdict["errors"], verdict["confidence"]) == ("repeat", "clear")


@pytest.mark.parametrize("fmt", ["fp32", "fp16", "bf16", "e4m3", "e5m2"])
def test_the_reference_kernel_gives_each_row_and_column_their_exact_small_sum(fmt):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(-2, 3, (2, 5, 32), generator=generator)
    a, b = a[[3, 0, 1, 0, 4, 2]], b[[1, 1, 4, 0]].T
    operands = a.to(DTYPES[fmt]), b.to(DTYPES[fmt])
    with reference_kernel(matmul := Matmul()):
        result = matmul(*operands)
    assert result.dtype == DTYPES[fmt if fmt in ("fp32", "fp16") else "bf16"]
    assert result.tolist() == (a @ b).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("flushed_below", [0, 2.0**-126], ids=["subnormals", "no subnormals"])
def test_the_verdict_on_a_simulated_chip_does_not_depend_on_the_host(flushed_below, monkeypatch):
    def flushed(values):
        return values.where(~(values.abs() < flushed_below), 0)

    def other_kernel(_operation, _keys, args, _kwargs):
        """Sum backwards. The BF16 dot product of AVX-512 also flushes subnormals to zero."""
        a, b = (flushed(operand.double()) for operand in args)
        sums = torch.zeros(len(a), b.shape[1])
        for k in reversed(range(len(b))):
            sums = flushed((sums + a[:, k, None] * b[k]).float())
        return sums.bfloat16()

    command = "screen", "--fault", FAULT, "--device", "cpu", "--size", 16, "--json"
    (here,) = json.loads(run(*command).stdout)
    monkeypatch.setattr("stuckat.intercept.dispatch.run_on_device", other_kernel)
    (elsewhere,) = json.loads(run(*command).stdout)
    assert here["stages"]
    assert elsewhere == here


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--unit", "fma_bf61"], "the nearest are fma_bf16"),
        (["--unit", "cache"], "it stores values"),
        (["--device", "gpu"], "cannot use the device 'gpu'"),
        (["--device", "meta"], "cannot use the device 'meta'"),
        (["--fault", FAULT, "--chip", "a100", "--place", "50,0,0", "--size", 32], "larger --size"),
        (["--size", 100], "a multiple of 16"),
        (["--place", "0,1,2"], "give --fault too"),
    ],
)
def test_bad_options_get_one_message(options, message):
    result = run("screen", *options)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.cuda
@pytest.mark.parametrize("unit", UNITS)
def test_a_healthy_gpu_does_not_fail(unit):
    assert screened(quick_dictionary(unit), Matmul(), torch.device("cuda"), 1024)["result"] in (
        "passed",
        "skipped",
    )
