"""A fault's ID keeps working after newer RTL has replaced its revision of the unit.

The bundled database keeps an earlier revision of `tensor_h100_bf16`. The expected outputs and
digests are those that its faults gave when it was released.
"""

import pytest
import torch

import stuckat
from rigs import whole_numbers
from stuckat.core.files.atomic import digest
from stuckat.signatures_db.database import current_units
from support import run

DB = stuckat.open_db()
UNIT = "tensor_h100_bf16"
FAULT = f"{UNIT}.3eda78.n18040.sa1"


def test_a_replaced_revision_is_found_by_id_and_never_sampled():
    assert DB.signature(FAULT)["revision"] != current_units(DB)[UNIT].info["revision"]
    assert FAULT in run("db", "show", FAULT).stdout
    drawn = {DB.sample(UNIT, seed=seed)["revision"] for seed in range(20)}
    assert drawn == {current_units(DB)[UNIT].info["revision"]}


def test_a_fault_of_a_replaced_revision_is_simulated_in_that_revisions_netlist(tmp_path):
    # The addend is a NaN with a payload, and all the operands are 0.
    header = [f"{side}{lane}" for side in "ab" for lane in range(16)]
    (tmp_path / "nan.csv").write_text(f"{','.join(header)},c\n{'0,' * 32}7fc00001\n")
    command = ["simulate", UNIT, "--stimulus", tmp_path / "nan.csv"]
    assert run(*command).stdout == "y\n7fffffff\n"
    assert run(*command, "--fault", f"{UNIT}.3eda78.n86.sa1").stdout == "y\n7fc00000\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "released_digest"),
    [
        ({"mode": "exact"}, "e690718b619a37f1"),
        ({"mode": "replay", "profile": "mask", "density": 1}, "0e901e828f09f6df"),
    ],
)
def test_a_fault_of_a_replaced_revision_injects_the_same_bits_as_before(options, released_digest):
    layer = torch.nn.Linear(48, 32, bias=False).requires_grad_(False)
    layer.weight.copy_(whole_numbers(32, 48, seed=1))
    with stuckat.inject(layer, FAULT, **options):
        result = layer(operand := whole_numbers(32, 48))
    assert not torch.equal(result, layer(operand))
    assert digest(result.numpy().tobytes())[:16] == released_digest
