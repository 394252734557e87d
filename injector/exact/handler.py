"""Runs exact mode, which sends a model's operands through faulty gates, on each matmul.

`stuckat.intercept` reports each matmul to `ExactHandler`, with a `Label` that gives its layer and
phase. A *site* is one fault with the options that say where and when it acts. For every site that
is active and covers that layer and phase, the handler simulates the faulty chip, writes the wrong
outputs into torch's result, and logs one event. A transient fault is simulated and logged only in
the matmul that it strikes.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stuckat.core.chip import chip_name
from stuckat.core.dtypes import FORMAT_OF
from stuckat.core.trace import FORWARD
from stuckat.gates.exact.acting import Acting, Once
from stuckat.injector.emulation.handler import emulated_format
from stuckat.injector.events import EventLog
from stuckat.injector.exact.device_check import check_device
from stuckat.injector.exact.faulty_chip import (
    Continuation,
    attention_needs_of,
    simulate_matmul,
)
from stuckat.injector.exact.results import Results
from stuckat.injector.exact.severity import healthy_rms
from stuckat.injector.exact.site import ExactSite
from stuckat.injector.exact.timing import NOWHERE, Actings, Timing
from stuckat.injector.exact.writing import WRITABLE_DTYPES, Effect, write
from stuckat.injector.faults import source_of
from stuckat.injector.rounding import Rms, pooled_rms
from stuckat.intercept.handler import AttentionNeeds, Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul, MatmulOutput, Part, UnreachableError
from stuckat.intercept.operations import short_name
from stuckat.intercept.steps import StepCounter

_NO_EFFECT = Effect()


def _why_unwritable(out: MatmulOutput) -> str | None:
    """Return the reason why errors cannot be written into this output, or None if they can."""
    for tensor in (out.tensor, out.bias):
        if tensor is not None and tensor.dtype not in WRITABLE_DTYPES:
            return out.why_no_formula or f"a {tensor.dtype} result or bias"
    return out.why_no_formula


@dataclass(slots=True)
class _Progress:
    """What one site has done to the parts of a matmul so far.

    Attributes:
        kept: What its unit keeps from part to part.
        effect: The effect of the fault, or None while its unit has had no share in the matmul.
        healthy_rms: The RMS of each part's healthy result.
        operations: For a transient fault, its unit's operations in the parts so far.
        strike: The number of the operation that it struck in the whole matmul, if any.
    """

    kept: Continuation = field(default_factory=Continuation)
    effect: Effect | None = None
    healthy_rms: list[Rms] = field(default_factory=list)
    operations: int = 0
    strike: int | None = None


def _severity(effect: Effect, healthy_rms: float | None) -> float:
    """Return the largest error of a sum, relative to the RMS of the healthy tensor."""
    if not effect.max_sum_error:
        return 0.0
    return effect.max_sum_error / healthy_rms if healthy_rms else math.inf


def _is_logged(site: ExactSite, label: Label) -> bool:
    """Tell whether a matmul gets an event. A detector's own gets none.

    One that the backward pass computes again gets one only if it may differ from the first time.
    """
    return not (label.is_check or label.is_rerun or (label.is_recomputed and not site.is_sporadic))


def _tensor_format(out: MatmulOutput, label: Label) -> str:
    """Name the number format of a matmul's result, real or emulated."""
    emulated = emulated_format(label.module, backward=label.phase != FORWARD)
    return emulated or FORMAT_OF[out.tensor.dtype]


class ExactHandler(Handler):
    """Computes the model's matmuls on the faulty chip of each active site."""

    stage, reads_matmuls = HandlerOrder.CORRUPT, True

    def __init__(self, sites: Sequence[ExactSite], steps: StepCounter, log: EventLog) -> None:
        self.sites, self._steps, self._log = sites, steps, log
        self.timing = Timing(sites, steps)
        # This compiles the units now, so that no training step has to wait. Matched mode draws its
        # errors for a whole matmul at once, so it cannot take attention in blocks.
        self._attention_needs = {
            site: (
                AttentionNeeds()
                if site.matched_errors
                else attention_needs_of(site.unit, site.chip, site.place)
            )._replace(is_repeatable=not site.is_sporadic)
            for site in sites
        }
        self._names = {
            site: (
                str(site.config.fault),
                chip_name(site.chip),
                source_of(site.config.fault)[0].info["result_format"],
            )
            for site in sites
        }

    def _needs_step(self) -> bool:
        step = self._steps.step
        return bool(self.timing.active_in(step) or self.timing.followed_in(step))

    @property
    def is_idle(self) -> bool:
        # Without an optimizer, a backward pass may run several steps after its forward pass. So
        # forward passes are followed even in idle steps. Otherwise such a backward pass would look
        # like one whose forward pass we had missed.
        backward_may_lag = not self._steps.optimizers and torch.is_grad_enabled()
        return not backward_may_lag and not self._needs_step()

    def on_new_modules(self) -> None:
        for site in self.sites:
            site.choose_layers(self._steps.model)

    def begin_call(self, module: nn.Module | None) -> None:
        self.timing.begin_call(module)
        for site in self.timing.active_in(self._steps.step):
            site.was_active = True

    def end_step(self) -> None:
        """Log each transient fault that was active in the latest step, but struck nothing."""
        for site in self.sites:
            if site.strikes and (step := site.strikes.end_step()) is not None:
                label = Label(None, None, None, 0)
                self._log_event(site, None, label, "not_reached", _NO_EFFECT, step=step)

    def wants(self, module: nn.Module | None) -> bool:
        return not self._steps.optimizers or self._needs_step()

    def attention_needs(self, label: Label) -> AttentionNeeds | None:
        needs = [
            self._attention_needs[site]
            for site in (*self.timing.sites_for(label), *self.timing.followers_of(label))
            if site.covers_layer(label.module)
            and (site.strikes or site.covers_phase(FORWARD) or site.covers_phase(label.phase))
        ]
        return functools.reduce(AttentionNeeds.joined, needs) if needs else None

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        sites = [
            site
            for site in self.timing.sites_for(label)
            if site.covers_layer(label.module) and site.covers_phase(label.phase)
        ]
        if not sites and not self.timing.followers_of(label):
            return
        if why := _why_unwritable(matmuls[0].out):
            self._log_unreachable(f"aten::{name}", UnreachableError(why), label)
            return
        for matmul in matmuls:
            actings = self.timing.actings(sites, matmul, label)
            if matmul.part:
                self._corrupt_part(actings, name, matmul, matmul.part, label)
            else:
                self._corrupt(actings, name, matmul, label)

    def _simulate(
        self,
        site: ExactSite,
        matmul: Matmul,
        label: Label,
        acting: Acting,
        kept: Continuation | None = None,
    ) -> Results | None:
        site.was_active = True
        if not matmul.out.tensor.is_cpu:
            check_device(site.unit, matmul.out.tensor.device)
        key = site.storage_key(self._steps.step_of(label), label) if site.is_storage else ""
        return simulate_matmul(matmul, site.unit, site.chip, site.place, kept, key, acting)

    def _corrupt(self, actings: Actings, name: str, matmul: Matmul, label: Label) -> None:
        """Simulate one matmul for each site in turn, write its errors, and log the outcome."""
        rms, tensor_format = None, _tensor_format(matmul.out, label)
        for site, acting in actings.items():
            if acting is NOWHERE:
                continue
            results, effect = self._simulate(site, matmul, label, acting), None
            shape = matmul.shape if results is None else ()
            if results is not None:
                effect = _NO_EFFECT
                if results.is_any_wrong():
                    rms = healthy_rms(matmul, results.healthy_norm).value if rms is None else rms
                    effect = self._write(site, results, matmul, label, acting)
            strike = acting.operation if isinstance(acting, Once) else None
            self._log_matmul(site, name, label, shape, tensor_format, effect, rms, strike)

    def _corrupt_part(
        self, actings: Actings, name: str, matmul: Matmul, part: Part, label: Label
    ) -> None:
        """Do the same for a part of a matmul, but log only once the whole matmul has ended.

        A transient fault's unit runs every part, since it may carry a sum from one to the next.
        """
        rms, whole = None, part.whole
        for site, acting in actings.items():
            if site not in whole.notes:
                whole.notes[site] = _Progress()
                details = name, label, whole.shape, _tensor_format(matmul.out, label)
                whole.on_end.append(
                    functools.partial(self._log_parts, site, whole.notes[site], *details)
                )
            progress: _Progress = whole.notes[site]
            if isinstance(acting, Once):
                if acting is not NOWHERE:
                    progress.strike = progress.operations + acting.operation
                work = site.work_of(matmul, label)
                progress.operations += site.count_operations(self._steps.step_of(label), work)
            results = self._simulate(site, matmul, label, acting, progress.kept)
            if rms is None:
                rms = healthy_rms(matmul, results.healthy_norm if results else None)
            progress.healthy_rms.append(rms)
            if results is not None:
                progress.effect = progress.effect or _NO_EFFECT
                if results.is_any_wrong():
                    effect = self._write(site, results, matmul, label, acting)
                    progress.effect = progress.effect.joined(effect)

    def _write(
        self, site: ExactSite, results: Results, matmul: Matmul, label: Label, acting: Acting
    ) -> Effect:
        out = matmul.out
        if site.matched_errors:
            purpose = (
                f"{site.config.fault} step {self._steps.step_of(label)} "
                f"{label.layer} {label.phase} {matmul.shape}"
            )
            if acting is not None:
                purpose += f" {tuple(acting)}"
            tensor_format = _tensor_format(out, label)
            results = site.matched_errors.substitute(results, matmul, tensor_format, purpose)
        if out.changes is not None:
            out.changes.append(results.elements.compress(results.is_wrong(), axis=1))
        return write(out, results)

    def _log_parts(
        self,
        site: ExactSite,
        progress: _Progress,
        name: str,
        label: Label,
        shape: tuple[int, ...],
        tensor_format: str,
    ) -> None:
        if site.strikes and progress.strike is None:
            return
        rms, effect = pooled_rms(progress.healthy_rms), progress.effect
        self._log_matmul(site, name, label, shape, tensor_format, effect, rms, progress.strike)

    def _log_matmul(
        self,
        site: ExactSite,
        name: str,
        label: Label,
        shape: tuple[int, ...],
        tensor_format: str,
        effect: Effect | None,
        rms: float | None,
        strike: int | None,
    ) -> None:
        """Count and log a matmul's outcome.

        If the unit had no share in the matmul, `effect` is None. Only then is `shape` needed.
        """
        if not _is_logged(site, label):
            return
        if effect is None and strike is None:
            outcome, effect = "not_reached", _NO_EFFECT
            site.note_not_reached(shape)
        else:
            effect = effect or _NO_EFFECT
            outcome = "hit" if effect.elements else "masked"
            site.outcomes[outcome] += 1
        severity = _severity(effect, rms)
        self._log_event(site, name, label, outcome, effect, tensor_format, severity, strike)

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        self.timing.note_unreachable(name, label)
        self._log_unreachable(name, reason, label)

    def _log_unreachable(self, name: str, reason: UnreachableError, label: Label) -> None:
        if label.is_check or label.is_rerun or label.is_recomputed:
            return
        for site in self.timing.sites_for(label):
            covered = site.covers_layer(label.module) and site.covers_phase(label.phase)
            if covered or label.layer is None:  # An unknown layer may be one that the site covers.
                site.was_active = True
                site.unreachable[f"{name} ({reason})"] += 1
                self._log_event(site, short_name(name), label, "unreachable", _NO_EFFECT)

    def _log_event(
        self,
        site: ExactSite,
        name: str | None,
        label: Label,
        outcome: str,
        effect: Effect,
        tensor_format: str | None = None,
        severity: float | None = None,
        strike: int | None = None,
        step: int | None = None,
    ) -> None:
        fault, chip, fault_format = self._names[site]
        self._log.add_row(
            step=self._steps.step_of(label) if step is None else step,
            site=site.index,
            fault=fault,
            rank=site.config.rank,
            layer=label.layer,
            phase=label.phase,
            outcome=outcome,
            elements=effect.elements,
            non_finite=effect.non_finite,
            max_error=effect.max_error,
            fault_format=tensor_format and fault_format,
            tensor_format=tensor_format,
            operation=name,
            severity=severity,
            mode=site.config.mode,
            chip=chip,
            strike=strike,
            recomputed=label.is_recomputed,
        )
