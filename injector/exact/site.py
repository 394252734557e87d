"""One exact fault site in one model: what it covers, and a tally of what it met."""

import functools
from collections import Counter
from collections.abc import Iterator

from torch import nn

from stuckat.core.trace import FORWARD
from stuckat.injector.events import NEVER_ACTIVE, STALLED, unreachable_message
from stuckat.injector.exact.matched import Substitute
from stuckat.injector.hardware import Unit, unit_of
from stuckat.injector.site import FaultSite, source_of
from stuckat.intercept.labels import OUTSIDE
from stuckat.intercept.layers import find_layers


class ExactSite:
    def __init__(self, site: FaultSite, number: int, model: nn.Module) -> None:
        assert site.chip is not None
        assert site.place is not None
        self.site, self.number, self.chip, self.place = site, number, site.chip, site.place
        self.choose_layers(model)
        self.substitute = Substitute(site) if site.mode == "matched" else None
        self.outcomes: Counter[str] = Counter()
        self.unreachable: Counter[str] = Counter()
        self.most_tiles = 0
        self.was_active = False

    def choose_layers(self, model: nn.Module) -> None:
        patterns = self.site.layer or ()
        layers = find_layers(model, [name for name in patterns if name != OUTSIDE], among="all")
        self._modules = {id(layer.module) for layer in layers}
        if OUTSIDE in patterns:
            self._modules.add(id(None))

    @functools.cached_property
    def unit(self) -> Unit:
        return unit_of(*source_of(self.site.fault))

    def covers_layer(self, module: nn.Module | None) -> bool:
        """None stands for all that runs outside the model."""
        return self.site.layer is None or id(module) in self._modules

    def covers_phase(self, phase: str | None) -> bool:
        """None stands for a gradient of either kind."""
        phases = self.site.phase
        return phases is None or phase in phases or (phase is None and phases != (FORWARD,))

    def problems(self, *, stalled: bool) -> Iterator[str]:
        """Say how the site did other than was asked. `stalled` means that the model was called
        several times, and no step ever ended."""
        computed, missed = (
            self.outcomes["hit"] + self.outcomes["masked"],
            self.outcomes["not_reached"],
        )
        if self.unreachable:
            yield unreachable_message(self.unreachable)
        if stalled and self.was_active:
            yield STALLED
        if not self.was_active:
            yield NEVER_ACTIVE
        elif not computed and missed:
            yield (
                f"REACHED NOTHING: the unit at {self.place} of {self.chip} had no part in any of "
                f"{missed:,} matmuls, which had at most {self.most_tiles:,} tiles; use a smaller "
                f"chip, such as Chip(cores=1, rows={self.chip.rows}, cols={self.chip.cols}), or a "
                "place nearer to (0, 0, 0)"
            )
        elif not computed and not self.unreachable:
            yield (
                "REACHED NOTHING: no matmul ran in its layers and phases; check layer and phase, "
                "or use mode='replay' for a layer without matmuls, such as a norm"
            )
        elif computed and not self.outcomes["hit"]:
            yield (
                f"changed nothing: in {computed:,} matmuls, the operands never exposed it, or its "
                "errors were rounded away"
            )
