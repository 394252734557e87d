"""Small matmuls and evidence files, for the tests of `detect/evidence/`."""

import json

import torch

import stuckat
from stuckat.detect.checks.products import Product
from stuckat.detect.checks.tolerance import rounding_of
from stuckat.detect.evidence.saving import save_evidence
from support import run

CPU = torch.device("cpu")
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def product_of(dtype, sizes=(40, 32, 48), *, scale=1.0, has_bias=False, seed=0):
    """Multiply random matrices on this CPU. `sizes` is (m, k, n)."""
    (m, k, n), generator = sizes, torch.Generator().manual_seed(seed)
    a, b, bias = (
        (torch.randn(shape, generator=generator, dtype=torch.float64) * scale).to(dtype)
        for shape in ((m, k), (k, n), (n,))
    )
    result = torch.addmm(bias, a, b) if has_bias else a @ b
    return Product(a, b, bias if has_bias else None, result, rounding_of(dtype, CPU), (1, m, n))


def saved(folder, *computed, **fields):
    alarm = {"step": 3, "rank": 0, "check": "checksum", "layer": "fc", "phase": None, "score": 2.0}
    return save_evidence(folder, computed, **alarm | fields)


class Multiplier(torch.nn.Module):
    """A matmul for `stuckat.inject` to attach to. `scales` makes it an FP8 matmul."""

    def forward(self, a, b, bias=None, scales=None):
        if scales:
            return torch._scaled_mm(a, b, *scales, out_dtype=torch.bfloat16)
        return a @ b if bias is None else torch.addmm(bias, a, b)


def on_faulty_chip(product, fault, **options):
    """Compute a product again in exact mode, which shares no simulation code with the ranking."""
    with stuckat.inject(multiplier := Multiplier(), fault, mode="exact", **options):
        return product._replace(result=multiplier(product.a, product.b, product.bias))


def screen(*arguments):
    """Run `stuckat screen --json` on the CPU, and return its exit code and its verdicts."""
    result = run("screen", *arguments, "--device", "cpu", "--json")
    return result.exit_code, json.loads(result.stdout)
