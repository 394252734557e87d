"""Draws the phase and the layers that a fault corrupts in each step of replay.

Replay is the mode that copies a fault's errors into tensors. A *site* is a `FaultSite`: one fault
with the options that say where and when it acts. `Injection` makes a `ReplaySite` for each site in
replay mode. When a step begins, `ReplayHandler` asks each `ReplaySite` for that step's `Target`s.
When a target's tensor has been computed, `Target.corrupt` changes it and logs the event.

The `Target` class is a layer and a phase. It is not the site's `target` option, which aims a fault
at "outputs" or "weights".
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor, nn

from stuckat.core.errors import OptionError
from stuckat.core.seeds import uniform_list
from stuckat.core.trace import FORWARD, GRAD_WEIGHTS, OPTIMIZER, PHASES
from stuckat.injector.baselines import GradientBias
from stuckat.injector.emulation.handler import emulated_format
from stuckat.injector.executions import NO_GRADIENTS, OWN, RECOMPUTED, RERUN, ModelCall
from stuckat.injector.faults import is_transient
from stuckat.injector.modes import OUTPUTS, WEIGHTS
from stuckat.injector.replay.chain_profile import MatmulStats, guess_matmul_stats
from stuckat.injector.replay.corruption import Change, ColumnAxes, corrupt_tiles
from stuckat.injector.replay.draws import DrawLog
from stuckat.injector.replay.patterns import ErrorPattern
from stuckat.injector.replay.summary import Draw
from stuckat.injector.site import FaultSite
from stuckat.intercept.dispatch import is_running_again
from stuckat.intercept.labels import OUTSIDE
from stuckat.intercept.layers import Layer, LayerSet, find_layers
from stuckat.intercept.steps import StepCounter

# All of an optimizer's matmuls count as one layer. Its placeholder module is never called.
OPTIMIZER_LAYER = Layer(name=OUTSIDE, module=nn.Module(), operation="matrices", kinds=frozenset())


def _eligible_layers(config: FaultSite) -> LayerSet:
    """Name the set of layers from which the `layer` option chooses."""
    if isinstance(config.fault, GradientBias):
        return "trained"
    if config.target:
        return "leaves" if config.target == OUTPUTS else "weighted"
    return "standard" if config.standard_layers_only else "known"


class ReplaySite:
    """A fault site in replay mode, bound to one model.

    Attributes:
        config: The fault and its options.
        index: The site's position in `Injection.sites`.
        log: Receives its draws and corruptions.
        layers: The layers that it draws from.
        adds_bias: The fault is a `GradientBias`.
        is_transient: The fault strikes once in an active step.
        corrupts_weights: The site has `target="weights"`.
        corrupts_computation: The usual case, in which the fault is in a layer's arithmetic. It is
            neither a `GradientBias` nor aimed elsewhere with `target`.
    """

    def __init__(self, config: FaultSite, index: int, steps: StepCounter, log: DrawLog) -> None:
        self.config, self.index, self.log = config, index, log
        self.adds_bias = isinstance(config.fault, GradientBias)
        self.is_transient = is_transient(config.fault)
        self.corrupts_weights = config.target == WEIGHTS
        self.corrupts_computation = not self.adds_bias and not config.target
        self.choose_layers(steps.model)
        default_phases = PHASES if steps.optimizers and not config.target else (FORWARD,)
        self._phases = config.phase or default_phases
        if config.phase and GRAD_WEIGHTS in config.phase and not self._layers_in(GRAD_WEIGHTS):
            raise OptionError(
                f"no chosen layer has a weight to train, so none has {GRAD_WEIGHTS!r}"
            )

    def choose_layers(self, model: nn.Module) -> None:
        """Find the model's layers that the `layer` option names. Call again if modules change."""
        self.layers = find_layers(model, self.config.layer, among=_eligible_layers(self.config))

    @functools.cached_property
    def pattern(self) -> ErrorPattern:
        """The fault's errors, which are prepared on first use. A `GradientBias` has none."""
        return ErrorPattern(self.config)

    @property
    def why_no_change(self) -> str:
        """The likely causes, for a warning, if the fault changed nothing where it was applied."""
        if self.is_transient:
            return "its strikes were masked, or rounded away"
        duty = self.config.duty
        too_low = "its density" if duty == 1 else f"duty={duty:g}"
        enough = "" if duty == 1 else " for so few elements (spread=1 reaches more)"
        return f"{too_low} is too low{enough}, or its errors were masked or rounded away"

    def _layers_in(self, phase: str) -> Sequence[Layer]:
        """Return the layers that can be corrupted in a phase. Freezing a weight changes this."""
        if phase == OPTIMIZER:
            return [OPTIMIZER_LAYER]
        if phase == GRAD_WEIGHTS and not self.adds_bias:
            return [layer for layer in self.layers if layer.trains_a_weight]
        return self.layers

    def _has_layers_in(self, phase: str) -> bool:
        needs_weight = phase == GRAD_WEIGHTS and not self.adds_bias
        return not needs_weight or any(layer.trains_a_weight for layer in self.layers)

    @property
    def _hits_every_layer(self) -> bool:
        return self.adds_bias or self.config.spread is not None

    def layers_with_faulty_memory(self) -> Sequence[Layer]:
        """Return the layers whose stored weights the site corrupts. They never vary."""
        if not self.corrupts_weights:
            return []
        if self._hits_every_layer:
            return self.layers
        (pick,) = uniform_list(self.config.seed, f"{self.config.fault} stored", 1)
        return [self.layers[int(pick * len(self.layers))]]

    def draw_targets(self, step: int) -> Iterator["Target"]:
        """Draw what the site corrupts in a step, and log each draw.

        The draws do not depend on earlier steps, so a resumed run makes the same ones.
        """
        config = self.config
        picks = config.draws(step)
        if picks is None:
            return
        phases = [phase for phase in self._phases if self._has_layers_in(phase)]
        if not phases:
            return
        phase_pick, layer_pick = picks
        phase = phases[int(phase_pick * len(phases))]
        if self.corrupts_weights:
            # A faulty memory cell holds the same weights in every step, so the name of the random
            # stream leaves out the step.
            purpose = f"{config.fault} stored"
            layers = self.layers_with_faulty_memory()
        else:
            purpose = f"{config.fault} step {step}"
            layers = self._layers_in(phase)
            if not self._hits_every_layer:
                layers = [layers[int(layer_pick * len(layers))]]
        for layer in layers:
            draw = Draw(
                step=step,
                site=self.index,
                fault=str(config.fault),
                rank=config.rank,
                layer=layer.name,
                phase=phase,
            )
            target = Target(self, layer, draw, f"{purpose} in {layer.name}")
            self.log.add_draw(draw, target)
            yield target


@dataclass(slots=True, weakref_slot=True, eq=False)
class Target:
    """One layer and phase that a site corrupts in one step.

    Every call of the layer in that step is corrupted alike. So a recomputation under activation
    checkpointing gives what the first pass did. But a marginal fault draws other elements of the
    same tile each time, and a transient one strikes only the first call.

    Attributes:
        site: The site that drew it.
        layer: The layer to corrupt.
        draw: Its entry in the log. Whatever may still change that entry must hold this target,
            since the log closes the entry once the target is gone.
        purpose: A name for this target. Together with the site's seed, it selects the stream of
            random numbers from which the tile and the errors are drawn.
        is_hooked: The layer's latest call ran eagerly, so hooks could reach it.
        matmuls_seen: How many of the layer's matmuls have been corrupted or found unreachable.
        reported_call: The number of the latest call of the model in which the target was reported
            as unreachable.
        call: The model's latest call.
        executions: For a marginal or a transient fault, the count of each kind of execution so far.
    """

    site: ReplaySite
    layer: Layer
    draw: Draw
    purpose: str
    is_hooked: bool = False
    matmuls_seen: int = 0
    reported_call: int | None = None
    call: ModelCall = field(default_factory=ModelCall)
    executions: Counter[str] = field(default_factory=Counter)

    @property
    def phase(self) -> str:
        return self.draw.phase

    @property
    def pick(self) -> float:
        """A fixed random number from 0 to 1, which chooses among several tensors of the layer."""
        return uniform_list(self.site.config.seed, self.purpose, 1)[0]

    @property
    def column_axes(self) -> ColumnAxes:
        """How the layer's tensor in this phase is seen as a matrix."""
        if self.phase == GRAD_WEIGHTS:
            return "rest"
        return "channels" if self.layer.channels_second else "last"

    def _next_execution(self, *, is_recomputed: bool) -> str | None:
        """Name the next execution for the fault's draws, or give None if it does not act there."""
        site = self.site
        if site.corrupts_weights:  # What is stored stays wrong for the whole step.
            return f" step {self.draw.step}" if site.is_transient else ""
        if site.config.duty == 1 and not site.is_transient:
            return ""
        is_forward = self.phase == FORWARD
        kind = NO_GRADIENTS if is_forward and not self.call.has_gradients else OWN
        kind = RERUN if is_running_again() else RECOMPUTED if is_recomputed else kind
        if site.is_transient:
            is_evaluation = is_forward and self.call.is_evaluation
            if self.executions or kind in (RERUN, RECOMPUTED) or is_evaluation:
                return None
        self.executions[kind] += 1
        return f" {kind} {self.executions[kind]}"

    def corrupt(
        self,
        tensor: Tensor,
        *,
        is_logged: bool,
        column_axes: ColumnAxes | None = None,
        measure: Callable[[], MatmulStats] | None = None,
    ) -> Change | None:
        """Corrupt one of the layer's tensors in place.

        Args:
            tensor: It must pass `is_dense_float`.
            is_logged: Whether to log an event. Pass False when a call that was logged is
                recomputed. A marginal fault logs that too, since its errors differ.
            column_axes: Overrides the property of that name.
            measure: Returns the length and the operands' RMS of the matmul that gave the tensor.
                Without it, those are guessed from the tensor.

        Returns:
            What changed, or None for an empty tensor or one that the fault does not act in.
        """
        if not tensor.numel():
            return None
        if (execution := self._next_execution(is_recomputed=not is_logged)) is None:
            return None
        emulated = emulated_format(self.layer.module, backward=self.phase != FORWARD)
        change = corrupt_tiles(
            tensor,
            self.site.pattern,
            column_axes=column_axes or self.column_axes,
            emulated=None if self.site.corrupts_weights else emulated,
            seed=self.site.config.seed,
            purpose=self.purpose,
            execution=execution,
            measure=measure or functools.partial(guess_matmul_stats, tensor),
        )
        if (is_logged or self.site.config.duty < 1) and not is_running_again():
            details = change.details | {"recomputed": not is_logged}
            self.site.log.add_corruption(self.draw, change.before, change.after, **details)
        return change

    def report_unreachable(self, name: str, reason: str, call: int | None = None) -> None:
        """Log that the layer ran where the fault could not reach it.

        Args:
            name: The operation, or the layer's class.
            reason: Why it is out of reach, for the warning.
            call: The number of the model's call in which the layer ran. Each call is reported once.
        """
        if not is_running_again() and (call is None or call != self.reported_call):
            self.reported_call = call
            self.draw.unreachable.append((name, reason))
