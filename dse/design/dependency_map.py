"""Find which parameters each part of a design's time, area and risk depends on.

A *part* is one term of an objective, such as the time spent on main memory. An *edge* of the map
says that a part depends on a parameter. A parameter is either a *size*, such as the number of
cores, or a choice of protection against faults.

We find the edges by running the GPU model on parameter names in place of numbers, and then keep
those that a real change of the parameter confirms. The map is all that the `lumina` search knows of
the model, and `stuckat dse map` prints it. The Lumina paper (arXiv 2603.05904) calls it the
qualitative map, because it holds no numbers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from stuckat.core.seeds import random_words
from stuckat.dse.design.evaluation import AREA, CHECKS, SDC
from stuckat.dse.design.space import SIZES
from stuckat.dse.gpu.area import area_parts
from stuckat.dse.gpu.hardware import Gpu, Numbers
from stuckat.dse.gpu.layer import PHASES, Model
from stuckat.dse.gpu.operators import RESOURCES
from stuckat.dse.reliability.risk import amounts

Part = tuple[str, str]  # An objective and one of its parts, such as ("ttft_s", "memory").
DependencyMap = dict[Part, frozenset[str]]  # The parameters that each part depends on.

_PERTURBED_DESIGNS = 512  # The number of random designs on which each edge is tested.


class _Tracer(NDArrayOperatorsMixin):
    """A stand-in for a number, which records the parameters that it was computed from.

    Any arithmetic or NumPy function on tracers gives a tracer with the union of their parameters.
    """

    def __init__(self, parameters: frozenset[str]) -> None:
        self.parameters = parameters

    def __array_ufunc__(self, _ufunc: Any, _method: Any, *inputs: Any, **_: Any) -> "_Tracer":
        return _Tracer(frozenset().union(*map(_parameters_in, inputs)))

    def __array_function__(self, _function: Any, _types: Any, inputs: Any, _: Any) -> "_Tracer":
        return self.__array_ufunc__(None, None, *inputs)


def _parameters_in(value: object) -> frozenset[str]:
    return value.parameters if isinstance(value, _Tracer) else frozenset()


def _quantities(model: Model, gpu: Gpu) -> dict[Part, Numbers]:
    """Compute, for every part of every objective, a quantity with the same dependencies.

    A resource's time is taken before the model overlaps it with other resources' times, because an
    overlapped time depends on every parameter. For a part's risk, the quantity is the amount of
    hardware in that part.
    """
    quantities: dict[Part, Numbers] = {
        (objective, resource): 0.0 for objective in PHASES for resource in RESOURCES
    }
    for objective, phase in PHASES.items():
        for _, demand, _ in model.demands(gpu, phase):
            for group in (*demand.overlapped, demand.serial):
                for resource, seconds in group.items():
                    quantities[objective, resource] = quantities[objective, resource] + seconds
    quantities |= {(AREA, part): area for part, area in area_parts(gpu).items()}
    quantities |= {(SDC, part): amount for part, amount in amounts(gpu).items()}
    return quantities


def traced_map(model: Model) -> DependencyMap:
    """Give the sizes that enter the model's formula for each part, even if they cancel out."""
    gpu = Gpu(**{name: _Tracer(frozenset([name])) for name in SIZES})
    return {part: _parameters_in(value) for part, value in _quantities(model, gpu).items()}


def _observed_edges(model: Model) -> Iterator[tuple[Part, str]]:
    """Raise each size to its next value in many random designs, and yield the edges that show."""

    def sizes(name: str, step: int) -> Numbers:
        indices = random_words(0, f"perturbed {name}", _PERTURBED_DESIGNS) % (len(SIZES[name]) - 1)
        return np.array(SIZES[name], np.float64)[indices + step]

    base_sizes = {name: sizes(name, 0) for name in SIZES}
    before = _quantities(model, Gpu(**base_sizes))
    for name in SIZES:
        after = _quantities(model, Gpu(**base_sizes | {name: sizes(name, 1)}))
        for part in after:
            if not np.allclose(after[part], before[part], rtol=1e-9, atol=0):
                yield part, name


def confirmed_edges(model: Model, claimed: DependencyMap) -> DependencyMap:
    """Keep a claimed edge only if raising its size really changes its part in the GPU model."""
    observed = set(_observed_edges(model))
    return {
        part: frozenset(name for name in names if (part, name) in observed)
        for part, names in claimed.items()
    }


def with_protection(edges: DependencyMap) -> DependencyMap:
    """Add the edges of the protection parameters to a map of the sizes.

    The protection of a part changes that part's area and risk. Checksums also take time.
    """
    edges = edges | {(objective, CHECKS): frozenset(["protect_arrays"]) for objective in PHASES}
    protectable_parts = [part for objective, part in edges if objective == SDC]
    for part in protectable_parts:
        for objective in (AREA, SDC):
            edges[objective, part] |= {f"protect_{part}"}
    return edges


def qualitative_map(model: Model) -> DependencyMap:
    """Give a model's whole map: the confirmed edges of the sizes, and those of the protection."""
    return with_protection(confirmed_edges(model, traced_map(model)))
