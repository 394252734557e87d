"""The qualitative map: which parameters have a part in which resource's time, area or risk.

It is read off the model by running that on names in place of numbers. It holds no figure.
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

Part = tuple[str, str]  # an objective, and one of its parts
Map = dict[Part, frozenset[str]]

_PERTURBED = 512  # designs


class _Named(NDArrayOperatorsMixin):
    """Stands for a number, and knows only which parameters went into it."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names

    def __array_ufunc__(self, _ufunc: Any, _method: Any, *inputs: Any, **_: Any) -> "_Named":
        return _Named(frozenset().union(*map(_names_in, inputs)))

    def __array_function__(self, _function: Any, _types: Any, inputs: Any, _: Any) -> "_Named":
        return self.__array_ufunc__(None, None, *inputs)


def _names_in(value: object) -> frozenset[str]:
    return value.names if isinstance(value, _Named) else frozenset()


def _quantities(model: Model, gpu: Gpu) -> dict[Part, Numbers]:
    """A resource's time is taken as if it were alone, or each would depend on all the others."""
    found: dict[Part, Numbers] = {(name, each): 0.0 for name in PHASES for each in RESOURCES}
    for name, phase in PHASES.items():
        for _, demand, _ in model.demands(gpu, phase):
            for group in (*demand.at_once, demand.in_turn):
                for resource, seconds in group.items():
                    found[name, resource] = found[name, resource] + seconds
    found |= {(AREA, part): each for part, each in area_parts(gpu).items()}
    return found | {(SDC, part): each for part, each in amounts(gpu).items()}


def traced(model: Model) -> Map:
    gpu = Gpu(**{name: _Named(frozenset([name])) for name in SIZES})
    return {part: _names_in(each) for part, each in _quantities(model, gpu).items()}


def _perturbations(model: Model) -> Iterator[tuple[Part, str]]:
    def sizes(name: str, step: int) -> Numbers:
        places = random_words(0, f"perturbed {name}", _PERTURBED) % (len(SIZES[name]) - 1)
        return np.array(SIZES[name], np.float64)[places + step]

    usual = {name: sizes(name, 0) for name in SIZES}
    before = _quantities(model, Gpu(**usual))
    for name in SIZES:
        for part, after in _quantities(model, Gpu(**usual | {name: sizes(name, 1)})).items():
            if not np.allclose(after, before[part], rtol=1e-9, atol=0):
                yield part, name


def confirmed(model: Model, claimed: Map) -> Map:
    """Keep the edges for which a step in the parameter changes the part, in some seeded design."""
    seen = set(_perturbations(model))
    return {
        part: frozenset(name for name in names if (part, name) in seen)
        for part, names in claimed.items()
    }


def with_protection(edges: Map) -> Map:
    """A part's protection changes its own area and risk, and checksums take time."""
    edges = edges | {(name, CHECKS): frozenset(["protect_arrays"]) for name in PHASES}
    for part in [part for objective, part in edges if objective == SDC]:
        for objective in (AREA, SDC):
            edges[objective, part] |= {f"protect_{part}"}
    return edges


def qualitative_map(model: Model) -> Map:
    return with_protection(confirmed(model, traced(model)))
