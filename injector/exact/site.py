"""The state of one fault whose gates are simulated, while the fault is in a model.

A `FaultSite` is a fault with the options that say where and when it acts. `Injection` makes an
`ExactSite` for each one whose mode is "exact" or "matched", the two modes that send the model's
operands through the faulty gates. `ExactHandler` asks the `ExactSite` whether the fault covers a
matmul, and counts the outcomes there. The counts become warnings when the `inject` block ends.
"""

import functools
from collections import Counter
from collections.abc import Iterator

from torch import nn

from stuckat.core.trace import FORWARD
from stuckat.injector.events import NEVER_ACTIVE, STALLED, unreachable_message
from stuckat.injector.exact.matched import MatchedErrors
from stuckat.injector.faults import source_of
from stuckat.injector.hardware import Unit, is_hidden_from_exact_mode, unit_of
from stuckat.injector.site import FaultSite
from stuckat.intercept.labels import OUTSIDE, Label
from stuckat.intercept.layers import find_layers
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES


class ExactSite:
    """A fault site in exact or matched mode, bound to one model.

    Attributes:
        config: The fault and its options.
        index: The site's position in `Injection.sites`.
        chip: The chip that computes the model's matmuls.
        place: The faulty unit's core, row and column on that chip.
        is_storage: Whether the fault is in a cache or a register file.
        matched_errors: In matched mode, the errors that replace the gates'. Otherwise None.
        outcomes: The number of matmuls with each outcome: "hit" if an element changed, "masked" if
            none did, and "not_reached" if the faulty unit had no part in the matmul.
        unreachable: The number of calls of each operation that no fault can be injected into.
        most_tiles: The largest number of output tiles among the "not_reached" matmuls.
        was_active: Whether the model has run in any step in which the fault acts.
    """

    def __init__(self, config: FaultSite, index: int, model: nn.Module) -> None:
        assert config.chip is not None
        assert config.place is not None
        self.config, self.index = config, index
        self.chip, self.place = config.chip, config.place
        self.choose_layers(model)
        self.is_storage = source_of(config.fault)[0].info["family"] in STORAGE_FAMILIES
        self.matched_errors = None
        if config.mode == "matched":
            self.matched_errors = MatchedErrors(config, is_storage=self.is_storage)
        self.outcomes: Counter[str] = Counter()
        self.unreachable: Counter[str] = Counter()
        self.most_tiles = 0
        self.was_active = False

    def choose_layers(self, model: nn.Module) -> None:
        """Find the model's modules that the `layer` option names. Call again if modules change."""
        patterns = self.config.layer or ()
        layers = find_layers(model, [name for name in patterns if name != OUTSIDE], among="all")
        self._module_ids = {id(layer.module) for layer in layers}
        if OUTSIDE in patterns:
            self._module_ids.add(id(None))

    @functools.cached_property
    def unit(self) -> Unit:
        """The faulty unit, which is compiled on first use."""
        return unit_of(*source_of(self.config.fault))

    def covers_layer(self, module: nn.Module | None) -> bool:
        """Tell whether the fault acts in a module. None means code outside the model."""
        return self.config.layer is None or id(module) in self._module_ids

    def covers_phase(self, phase: str | None) -> bool:
        """Tell whether the fault acts in a phase. None means an unknown backward phase."""
        phases = self.config.phase
        return phases is None or phase in phases or (phase is None and phases != (FORWARD,))

    def storage_key(self, step: int, label: Label) -> str:
        """Give the key that draws the address at which a matmul starts to fill the core's storage.

        The key depends on nothing that ran earlier. So a resumed run, and a matmul that the
        backward pass computes again, get the same address as the first time.
        """
        return f"{self.config.seed} {self.config.fault} step {step} {label.layer} {label.phase}"

    def problems(self, *, no_step_ended: bool) -> Iterator[str]:
        """Yield the text of a warning for each way in which the fault did not act as asked.

        Args:
            no_step_ended: The model was called several times, but the optimizer never ended a step.
        """
        computed = self.outcomes["hit"] + self.outcomes["masked"]
        missed = self.outcomes["not_reached"]
        if self.unreachable:
            yield unreachable_message(self.unreachable)
        if no_step_ended and self.was_active:
            yield STALLED
        if not self.was_active:
            yield NEVER_ACTIVE
        elif not computed and missed and self.is_storage and self.most_tiles > self.place[0]:
            yield (
                f"REACHED NOTHING: none of {missed:,} matmuls put a value into the faulty part of "
                f"the storage of {self.chip}; run more steps or larger matmuls, or give the chip a "
                "smaller register_file_bytes or cache_bytes"
            )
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
        elif computed and is_hidden_from_exact_mode(*source_of(self.config.fault)):
            yield (
                "changed nothing: it cannot change a value that is written to empty storage and "
                "read back, which is all that exact mode does; if its signature has errors, they "
                "need other accesses, such as overwriting, so use mode='replay'"
            )
        elif computed and not self.outcomes["hit"]:
            yield (
                f"changed nothing: in {computed:,} matmuls, the operands never exposed it, or its "
                "errors were rounded away"
            )
