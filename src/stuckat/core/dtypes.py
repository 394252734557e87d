"""The torch dtype of each number format, and the reverse.

This is kept apart from `formats.py`, so that code which needs no torch does not import torch.
"""

import torch

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
FORMAT_OF = {dtype: name for name, dtype in DTYPES.items()}
# The integer dtype of each size in bytes, for viewing a float's bit pattern.
INT_DTYPE_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
