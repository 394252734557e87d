"""The state of one fault whose gates are simulated, while the fault is in a model.

A `FaultSite` is a fault with the options that say where and when it acts. `Injection` makes an
`ExactSite` for each one whose mode is "exact" or "matched", the two modes that send the model's
operands through the faulty gates. `ExactHandler` asks the `ExactSite` whether the fault covers a
matmul, and counts the outcomes there. The counts become warnings when the `inject` block ends.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator

from torch import nn

from stuckat.core.chip import count_tiles
from stuckat.core.seeds import stream_key
from stuckat.core.trace import FORWARD
from stuckat.gates.exact.acting import Duty
from stuckat.injector.events import NEVER_ACTIVE, STALLED, STALLED_STRIKE, unreachable_message
from stuckat.injector.exact.faulty_chip import count_operations, first_tile_of
from stuckat.injector.exact.forecast import Work
from stuckat.injector.exact.matched import MatchedErrors
from stuckat.injector.exact.strikes import Strikes
from stuckat.injector.executions import ExecutionCounter
from stuckat.injector.faults import is_transient, source_of
from stuckat.injector.hardware import Unit, is_hidden_from_exact_mode, unit_of
from stuckat.injector.site import FaultSite
from stuckat.intercept.labels import OUTSIDE, Label
from stuckat.intercept.layers import find_layers
from stuckat.intercept.matmuls import Matmul
from stuckat.intercept.steps import StepCounter
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES

_SURELY_ACTED = 10  # A fault that is expected to act this often all but surely has.


class ExactSite:
    """A fault site in exact or matched mode, bound to one model.

    Attributes:
        config: The fault and its options.
        index: The site's position in `Injection.sites`.
        chip: The chip that computes the model's matmuls.
        place: The faulty unit's core, row and column on that chip.
        is_storage: Whether the fault is in a cache or a register file.
        matched_errors: In matched mode, the errors that replace the gates'. Otherwise None.
        strikes: For a transient fault, what draws its strikes. Otherwise None.
        is_sporadic: The fault is transient or marginal, so a matmul that is run again may differ.
        outcomes: The number of matmuls with each outcome: "hit" if an element changed, "masked" if
            none did, and "not_reached" if the faulty unit had no part in the matmul.
        unreachable: The number of calls of each operation that no fault can be injected into.
        most_tiles: The largest number of output tiles among the "not_reached" matmuls.
        was_active: Whether the model has run in any step in which the fault acts.
    """

    def __init__(self, config: FaultSite, index: int, steps: StepCounter) -> None:
        assert config.chip is not None
        assert config.place is not None
        self.config, self.index = config, index
        self.chip, self.place = config.chip, config.place
        self.choose_layers(steps.model)
        self.is_storage = source_of(config.fault)[0].info["family"] in STORAGE_FAMILIES
        self.matched_errors = None
        if config.mode == "matched":
            self.matched_errors = MatchedErrors(config, is_storage=self.is_storage)
        self._stream = f"{config.fault} rank {config.rank} at {self.place}"
        self._executions = ExecutionCounter()
        self.strikes = None
        if is_transient(config.fault):
            self.strikes = Strikes(config, steps, self.count_operations, self._stream)
        self.is_sporadic = config.duty < 1 or self.strikes is not None
        self._operations = 0  # of a marginal fault's arithmetic unit, until its first hit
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

    def storage_key(self, step: int, label: Label | Work) -> str:
        """Give the key that draws the address at which a matmul starts to fill the core's storage.

        The key depends on nothing that ran earlier. So a resumed run, and a matmul that the
        backward pass computes again, get the same address as the first time.
        """
        return f"{self.config.seed} {self.config.fault} step {step} {label.layer} {label.phase}"

    def work_of(self, matmul: Matmul, label: Label) -> Work:
        """Describe a matmul, or a part of one, for `count_operations`."""
        first_tile = first_tile_of(self.chip, matmul.part)
        return Work(label.module, label.layer, label.phase, matmul.shape, first_tile)

    def count_operations(self, step: int, work: Work) -> int:
        """Count the faulty unit's operations in a matmul, or give 0 if it is not covered."""
        if not (self.covers_layer(work.module) and self.covers_phase(work.phase)):
            return 0
        key = self.storage_key(step, work) if self.is_storage else ""
        return count_operations(self.unit, self.chip, self.place, work.shape, work.first_tile, key)

    def draw(self, step: int, kind: str, matmul: Matmul, label: Label) -> Duty:
        """Give a marginal fault its draws for one execution of a matmul. Call it once for each."""
        if not (self.outcomes["hit"] or self.is_storage or label.is_check or label.is_rerun):
            self._operations += self.count_operations(step, self.work_of(matmul, label))
        execution = self._executions.next(step, kind, label.layer, label.phase)
        purpose = f"{self._stream} step {step} {execution}"
        return Duty(self.config.duty, stream_key(self.config.seed, purpose))

    def note_not_reached(self, shape: tuple[int, ...]) -> None:
        """Count a matmul in which the faulty unit had no part."""
        self.outcomes["not_reached"] += 1
        self.most_tiles = max(self.most_tiles, math.prod(count_tiles(self.chip, shape)))

    def _why_no_change(self, computed: int) -> str:
        """Explain why none of the `computed` matmuls, or strikes, changed an element."""
        duty, expected = self.config.duty, self.config.duty * self._operations
        if self.strikes:
            strikes = (
                "its one strike was" if computed == 1 else f"all its {computed:,} strikes were"
            )
            return f"{strikes} masked, or rounded away"
        unexposed = "the operands never exposed it, or its errors were rounded away"
        if duty == 1:
            return f"in {computed:,} matmuls, {unexposed}"
        if self.is_storage:
            return f"in {computed:,} matmuls, either duty={duty:g} never let it act, or {unexposed}"
        times = f"{expected:.2g}" if expected < 10 else f"{expected:,.0f}"
        acted = (
            f"at duty={duty:g} it was expected to act in {times} of its unit's "
            f"{self._operations:,} operations"
        )
        if expected < _SURELY_ACTED:
            return f"{acted}; raise duty, run more steps, or use a smaller chip"
        return f"{acted}, but in those {unexposed}"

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
            yield STALLED_STRIKE if self.strikes else STALLED
        problems = list(self.strikes.problems()) if self.strikes else []
        yield from problems
        if problems and not computed:
            return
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
        elif self.outcomes["hit"]:
            return
        elif computed and is_hidden_from_exact_mode(*source_of(self.config.fault)):
            yield (
                "changed nothing: it cannot change a value that is written to empty storage and "
                "read back, which is all that exact mode does; if its signature has errors, they "
                "need other accesses, such as overwriting, so use mode='replay'"
            )
        elif computed:
            yield f"changed nothing: {self._why_no_change(computed)}"
