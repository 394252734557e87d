"""Decides in which operations of each matmul the faults of exact mode act.

A permanent fault acts in all of them. A marginal one gets fresh draws for each execution of the
matmul. A transient one must also hear of the matmuls that it cannot strike, and of those in the
step before an active one, from which `strikes.py` forecasts a step's work.
"""

from collections.abc import Sequence

from torch import nn

from stuckat.core.trace import FORWARD
from stuckat.gates.exact.acting import Acting, Once
from stuckat.injector.exact.site import ExactSite
from stuckat.injector.executions import ModelCall, kind_of
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul
from stuckat.intercept.steps import StepCounter

NOWHERE = Once(-1)  # acts in no operation
Actings = dict[ExactSite, Acting]
# Torch runs these at inference, except in an active step, which therefore has more matmuls.
_FAST_PATHS = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")


class Timing:
    """When the faults of some sites act."""

    def __init__(self, sites: Sequence[ExactSite], steps: StepCounter) -> None:
        self._sites, self._steps = sites, steps
        self._is_any_sporadic = any(site.is_sporadic for site in sites)
        self._call = ModelCall()  # the model's latest call
        # These cache `active_in` and `followed_in` for one step.
        self._active: tuple[int, list[ExactSite]] = (-1, [])
        self._followed: tuple[int, list[ExactSite]] = (-1, [])

    def begin_call(self, module: nn.Module | None) -> None:
        """Hear that code outside the model calls the model or a part of it."""
        self._call = ModelCall.of(module, self._steps)

    def active_in(self, step: int) -> list[ExactSite]:
        """Return the sites whose fault acts in a step."""
        if step != self._active[0]:
            self._active = step, [site for site in self._sites if site.config.draws(step)]
        return self._active[1]

    def followed_in(self, step: int) -> list[ExactSite]:
        """Return the sites whose transient fault acts in a step, or in the one after it."""
        if step != self._followed[0]:
            sites = [
                site
                for site in self._sites
                if site.strikes and (site.config.draws(step) or site.config.draws(step + 1))
            ]
            self._followed = step, sites
        return self._followed[1]

    def sites_for(self, label: Label) -> list[ExactSite]:
        """Return the sites that are active in a matmul's step, or none if it is another model's."""
        return [] if label.is_foreign else self.active_in(self._steps.step_of(label))

    def followers_of(self, label: Label) -> list[ExactSite]:
        """Return the transient sites that count a matmul as part of the running step's work."""
        if not self._is_any_sporadic or label.is_foreign or label.is_check or label.is_rerun:
            return []
        if self._call.is_evaluation and label.phase == FORWARD and not label.is_recomputed:
            return []
        step = self._steps.step
        return self.followed_in(step) if self._steps.step_of(label) == step else []

    def note_unreachable(self, name: str, label: Label) -> None:
        """Hear of an operation whose matmuls could not be read."""
        if name.startswith(_FAST_PATHS):
            for site in self.followers_of(label):
                assert site.strikes is not None
                site.strikes.note_hidden_matmuls(self._call)

    def actings(self, sites: Sequence[ExactSite], matmul: Matmul, label: Label) -> Actings:
        """Draw the operations in which faults act. Call this once for each execution of a matmul.

        Args:
            sites: The active sites that cover its layer and phase.
            matmul: The matmul, or a part of one.
            label: Its label.
        """
        actings: Actings = dict.fromkeys(sites)
        if not self._is_any_sporadic:
            return actings
        if matmul.part and matmul.part.whole.is_repeat:  # This is no work of the simulated chip.
            return {site: None for site in sites if not site.is_sporadic}
        step, kind = self._steps.step_of(label), kind_of(label, self._call)
        for site in sites:
            if site.is_sporadic:
                actings[site] = NOWHERE if site.strikes else site.draw(step, kind, matmul, label)
        for site in self.followers_of(label):
            assert site.strikes is not None
            work = site.work_of(matmul, label)
            if (operation := site.strikes.see(self._call, kind, work, matmul)) is not None:
                actings[site] = Once(operation)
            elif site in actings and not site.count_operations(step, work):
                site.note_not_reached(work.shape)
        return actings
