"""Checks, once for each unit and GPU, that exact mode gives the same bits there as on the CPU.

Exact mode sends a model's operands through the gates of a faulty unit. The gates are always
simulated on the CPU. For a tensor on a GPU, separate code picks out the faulty unit's rows, moves
them, and puts the changed results back. A bug in that code would look like a fault, so
`ExactHandler` runs this check before its first matmul on a device.
"""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from stuckat.core.chip import Chip
from stuckat.core.errors import ToolError
from stuckat.core.seeds import uniform
from stuckat.gates.exact.storage import Storage
from stuckat.injector.exact.faulty_chip import simulate_matmul
from stuckat.injector.exact.results import Results
from stuckat.injector.exact.writing import write
from stuckat.injector.hardware import Unit
from stuckat.intercept.matmuls import Matmul, MatmulOutput, operands_of

# The test multiplies (_M, _K) by (_K, _N), with the faulty unit at _PLACE: (core, row, column).
# The storage is so small that the matmul passes through every faulty cell several times.
_CHIP, _PLACE = Chip(1, 8, 4, register_file_bytes=256, cache_bytes=1024), (0, 1, 2)
_M, _N, _K = 24, 20, 40

_checked_devices: WeakKeyDictionary[Unit, set[torch.device]] = WeakKeyDictionary()


def _whole_numbers(name: str, rows: int, columns: int) -> Tensor:
    """Draw a matrix of integers from -8 to 8, which every device multiplies exactly."""
    values = np.floor(uniform(0, name, rows * columns) * 17) - 8
    return torch.from_numpy(values.astype(np.float32).reshape(rows, columns))


def _run_test_matmul(unit: Unit, device: torch.device, fraction: float) -> list[bytes]:
    """Run the test matmul on a device, with `fraction` added to every element of A.

    Returns:
        The bytes of three arrays: the positions of the faulty unit's outputs, their sums, and the
        result after the errors were written into it.
    """
    a = (_whole_numbers("a", _M, _K) + fraction).to(device)
    b = _whole_numbers("b", _N, _K).to(device).T
    matmul = Matmul(*operands_of(a, b), MatmulOutput(tensor=a @ b))
    results = simulate_matmul(matmul, unit, _CHIP, _PLACE)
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
    """Raise `ToolError` unless a small matmul on a faulty unit is the same on `device` and CPU."""
    passed = _checked_devices.setdefault(unit, set())
    if device in passed:
        return
    # With 1/64 added, A still fits TF32 but no longer fits BF16 or FP8. That tests whether the
    # device's code notices that the operands were rounded.
    fractions = [0.0] if isinstance(unit, Storage) else [0.0, 1 / 64]
    cpu = torch.device("cpu")
    if any(
        _run_test_matmul(unit, device, fraction) != _run_test_matmul(unit, cpu, fraction)
        for fraction in fractions
    ):
        raise ToolError(
            f"exact mode gives other results on {device} than on the CPU for a small test matmul, "
            "so none of its results there can be trusted; test the device with `stuckat screen`, "
            "and meanwhile run on the CPU or use mode='replay'"
        )
    passed.add(device)
