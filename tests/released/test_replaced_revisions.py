"""An ID of a revision that newer RTL has replaced gives what it gave when it was released."""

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


def test_simulating_a_replaced_revisions_fault_uses_that_netlist(tmp_path):
    header = [f"{side}{lane}" for side in "ab" for lane in range(16)]
    (tmp_path / "nan.csv").write_text(f"{','.join(header)},c\n{'0,' * 32}7fc00001\n")
    command = ["simulate", UNIT, "--stimulus", tmp_path / "nan.csv"]
    assert run(*command).stdout == "y\n7fffffff\n"
    assert run(*command, "--fault", f"{UNIT}.3eda78.n86.sa1").stdout == "y\n7fc00000\n"


@pytest.mark.parametrize(
    ("options", "released"),
    [
        ({"mode": "exact"}, "e690718b619a37f1"),
        ({"mode": "replay", "profile": "mask", "density": 1}, "0e901e828f09f6df"),
    ],
)
def test_injecting_a_replaced_revisions_fault_gives_the_released_bits(options, released):
    layer = torch.nn.Linear(48, 32, bias=False).requires_grad_(False)
    layer.weight.copy_(whole_numbers(32, 48, seed=1))
    with stuckat.inject(layer, FAULT, **options):
        result = layer(operand := whole_numbers(32, 48))
    assert not torch.equal(result, layer(operand))
    assert digest(result.numpy().tobytes())[:16] == released
