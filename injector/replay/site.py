"""One replayed site in one model: the layers and the phase that it draws for each step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from stuckat.core.errors import OptionError
from stuckat.core.seeds import few_uniform
from stuckat.core.trace import FORWARD, GRAD_WEIGHTS, OPTIMIZER, PHASES
from stuckat.injector.baselines import GradientBias
from stuckat.injector.emulation.handler import emulated_format
from stuckat.injector.events import Draw, Log
from stuckat.injector.replay.chain_profile import Product, guessed_product
from stuckat.injector.replay.corruption import Change, Columns, corrupt_tiles
from stuckat.injector.replay.patterns import Pattern
from stuckat.injector.site import OUTPUTS, WEIGHTS, FaultSite
from stuckat.intercept.labels import OUTSIDE
from stuckat.intercept.layers import Layer, LayerSet, find_layers
from stuckat.intercept.steps import StepCounter

# All of an optimizer's matmuls count as one layer, whose module no call ever has.
OPTIMIZERS_LAYER = Layer(name=OUTSIDE, module=nn.Module(), operation="matrices", kinds=frozenset())


def _layer_set(site: FaultSite) -> LayerSet:
    if isinstance(site.fault, GradientBias):
        return "trained"
    if site.target:
        return "leaves" if site.target == OUTPUTS else "weighted"
    return "standard" if site.standard_layers_only else "known"


class ReplaySite:
    def __init__(self, site: FaultSite, number: int, steps: StepCounter, log: Log) -> None:
        self.site, self.number, self.log = site, number, log
        self.adds_bias = isinstance(site.fault, GradientBias)
        self.choose_layers(steps.model)
        trains = steps.optimizers and not site.target
        self._phases = site.phase or (PHASES if trains else (FORWARD,))
        if site.phase and GRAD_WEIGHTS in site.phase and not self._layers_in(GRAD_WEIGHTS):
            raise OptionError(
                f"no chosen layer has a weight to train, so none has {GRAD_WEIGHTS!r}"
            )

    def choose_layers(self, model: nn.Module) -> None:
        self.layers = find_layers(model, self.site.layer, among=_layer_set(self.site))

    @functools.cached_property
    def pattern(self) -> Pattern:
        return Pattern(self.site)

    def _layers_in(self, phase: str) -> Sequence[Layer]:
        """Ask in each step, since weights may be frozen or thawed during the run."""
        if phase == OPTIMIZER:
            return [OPTIMIZERS_LAYER]
        if phase == GRAD_WEIGHTS and not self.adds_bias:
            return [layer for layer in self.layers if layer.trains_a_weight]
        return self.layers

    def _has_layers_in(self, phase: str) -> bool:
        needs_weight = phase == GRAD_WEIGHTS and not self.adds_bias
        return not needs_weight or any(layer.trains_a_weight for layer in self.layers)

    @property
    def _hits_every_layer(self) -> bool:
        return self.adds_bias or self.site.spread is not None

    def layers_with_faulty_memory(self) -> Sequence[Layer]:
        """Give the layers whose stored weights the site corrupts, in whichever step it acts."""
        if self.site.target != WEIGHTS:
            return []
        if self._hits_every_layer:
            return self.layers
        (pick,) = few_uniform(self.site.seed, f"{self.site.fault} stored", 1)
        return [self.layers[int(pick * len(self.layers))]]

    def targets(self, step: int) -> Iterator["Target"]:
        """Draw what the site corrupts in a step. Earlier steps have no part in it."""
        site = self.site
        if (picks := site.draws(step)) is None:
            return
        if not (phases := [phase for phase in self._phases if self._has_layers_in(phase)]):
            return
        phase_pick, layer_pick = picks
        when = f"{site.fault} step {step}"
        layers = self._layers_in(phase := phases[int(phase_pick * len(phases))])
        if site.target == WEIGHTS:  # a faulty cell of memory holds the same weights in every step
            when, layers = f"{site.fault} stored", self.layers_with_faulty_memory()
        elif not self._hits_every_layer:
            layers = [layers[int(layer_pick * len(layers))]]
        for layer in layers:
            draw = Draw(
                step=step,
                site=self.number,
                fault=str(site.fault),
                rank=site.rank,
                layer=layer.name,
                phase=phase,
            )
            self.log.draws.append(draw)
            yield Target(self, layer, draw, f"{when} in {layer.name}")


@dataclass(slots=True, eq=False)
class Target:
    """A layer in a step in which a site corrupts it. Each of its calls in that step is corrupted
    alike, so a recomputation under activation checkpointing gives what the first pass did."""

    site: ReplaySite
    layer: Layer
    draw: Draw
    purpose: str  # with the site's seed, it decides the draws
    is_hooked: bool = False  # its latest call had our hooks
    matmuls_seen: int = 0
    reported_call: int | None = None

    @property
    def phase(self) -> str:
        return self.draw.phase

    @property
    def pick(self) -> float:
        """A number from 0 to 1, which chooses among several tensors of the layer."""
        return few_uniform(self.site.site.seed, self.purpose, 1)[0]

    @property
    def columns(self) -> Columns:
        if self.phase == GRAD_WEIGHTS:
            return "rest"
        return "channels" if self.layer.channels_second else "last"

    def corrupt(
        self,
        tensor: Tensor,
        *,
        is_logged: bool,
        columns: Columns | None = None,
        product: Callable[[], Product] | None = None,
    ) -> Change | None:
        """Corrupt a plain tensor in place. Without a `product`, its matmul is guessed."""
        if not tensor.numel():
            return None
        emulated = emulated_format(self.layer.module, backward=self.phase != FORWARD)
        change = corrupt_tiles(
            tensor,
            self.site.pattern,
            columns=columns or self.columns,
            emulated=None if self.site.site.target == WEIGHTS else emulated,
            seed=self.site.site.seed,
            purpose=self.purpose,
            product=product or functools.partial(guessed_product, tensor),
        )
        if is_logged:
            self.site.log.add(self.draw, change.before, change.after, **change.details)
        return change

    def report_unreachable(self, name: str, reason: str, call: int | None = None) -> None:
        """Log that the layer ran out of our reach: once for each outermost call, if it is given."""
        if call is None or call != self.reported_call:
            self.reported_call = call
            self.draw.unreachable.append((name, reason))
