"""Before exact mode trusts a device, it must give there what it gives on the CPU.

The gates always run on the CPU. For a tensor elsewhere, other code picks the faulty unit's rows
out, moves them, and puts the changed results back. An error in that would look like a fault.
"""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from stuckat.core.chip import Chip
from stuckat.core.errors import ToolError
from stuckat.core.seeds import uniform
from stuckat.gates.exact.storage import Storage
from stuckat.injector.exact.faulty_chip import Results, results_of
from stuckat.injector.exact.writing import write
from stuckat.injector.hardware import Unit
from stuckat.intercept.matmuls import Matmul, Output, operands_of

_CHIP, _PLACE = Chip(cores=1, rows=8, cols=4), (0, 1, 2)
_M, _N, _K = 24, 20, 40

_passed: WeakKeyDictionary[Unit, set[torch.device]] = WeakKeyDictionary()


def _whole_numbers(name: str, rows: int, columns: int) -> Tensor:
    """Every device multiplies and adds these exactly, even in TF32."""
    values = np.floor(uniform(0, name, rows * columns) * 17) - 8
    return torch.from_numpy(values.astype(np.float32).reshape(rows, columns))


def _outcome(unit: Unit, device: torch.device, fraction: float) -> list[bytes]:
    """Give the faulty unit's sums, and the result that they were written into."""
    a = (_whole_numbers("a", _M, _K) + fraction).to(device)
    b = _whole_numbers("b", _N, _K).to(device).T
    matmul = Matmul(*operands_of(a, b), Output(tensor=a @ b))
    results = results_of(matmul, unit, _CHIP, _PLACE)
    assert results is not None
    write(matmul.out, results)
    # These operands may not expose the fault, so one known error is written too.
    error = Results(
        elements=np.array([[0], [3], [5]]), sums=np.array([[0.5], [0.0]]), replace=False
    )
    write(matmul.out, error)
    arrays = (results.elements, results.sums, matmul.out.tensor.numpy(force=True))
    return [np.where(np.isnan(array), np.nan, array).tobytes() for array in arrays]


def check_device(unit: Unit, device: torch.device) -> None:
    """Raise `ToolError` unless a small faulty matmul is the same on a device as on the CPU."""
    if device in (passed := _passed.setdefault(unit, set())):
        return
    # A 64th fits TF32 but not BF16 or FP8, so the device must notice that operands were rounded.
    fractions, cpu = [0.0] if isinstance(unit, Storage) else [0.0, 1 / 64], torch.device("cpu")
    if any(_outcome(unit, device, part) != _outcome(unit, cpu, part) for part in fractions):
        raise ToolError(
            f"exact mode gives other results on {device} than on the CPU for a small test matmul, "
            "so none of its results there can be trusted; test the device with `stuckat screen`, "
            "and meanwhile run on the CPU or use mode='replay'"
        )
    passed.add(device)
