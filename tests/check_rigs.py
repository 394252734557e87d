"""Gives the checks the operations that some code runs, without a model or a schedule."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stuckat.detect.checks.arithmetic import PRODUCT_CHECKS
from stuckat.detect.checks.attention import check_attention
from stuckat.detect.checks.products import random_window
from stuckat.intercept.attention.kernels import Attention, attention_phase, is_fused_attention
from stuckat.intercept.operations import OperationReader, operand_names

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
for_each_device = pytest.mark.parametrize("device", DEVICES)
EVERYTHING = 10**9  # a budget for which a window is a whole matrix of a small test


class Captured(TorchDispatchMode):
    """Lists the matmuls of each result, and each call of fused attention, in the `with` block."""

    def __init__(self):
        super().__init__()
        self.matmuls, self.attention = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A subclass, such as torchao's, goes first.
        kwargs, reader = kwargs or {}, OperationReader(operation)
        arguments = reader.arguments_of(args, kwargs)
        result = operation(*args, **kwargs)
        if is_fused_attention(operation):
            call = Attention.of(operation, args, kwargs)
            self.attention.append((call, result, attention_phase(operation)))
        elif operand_names(operation):
            self.matmuls += reader.matmuls_of(arguments, result)
            if reader.name == "_scaled_mm":  # torchao goes on to scale this result in place.
                return result.clone()
        return result


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@torch.no_grad()
def windows_of(matmuls, macs=EVERYTHING, count=1):
    generator = seeded()
    return [random_window(matmuls, generator, macs) for _ in range(count)]


@torch.no_grad()
def scores_of(matmuls, macs=EVERYTHING, count=1):
    """Give the checksum's and the recomputation's highest score over some windows."""
    windows = windows_of(matmuls, macs, count)
    return [
        max(float(check(window, seeded()).score) for window in windows)
        for check in PRODUCT_CHECKS.values()
    ]


@torch.no_grad()
def attention_outcomes(captured, macs=EVERYTHING, count=1):
    generator = seeded()
    return [check_attention(*captured, generator, macs) for _ in range(count)]


def attention_score(captured, macs=EVERYTHING, count=1):
    return max(float(outcome.score) for outcome in attention_outcomes(captured, macs, count))
