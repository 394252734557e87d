"""Runs exact mode, which sends a model's operands through faulty gates, on each matmul.

`stuckat.intercept` reports each matmul to `ExactHandler`, with a `Label` that gives its layer and
phase. A *site* is one fault with the options that say where and when it acts. For every site that
is active and covers that layer and phase, the handler simulates the faulty chip, writes the wrong
outputs into torch's result, and logs one event.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stuckat.core.chip import count_tiles
from stuckat.core.dtypes import FORMAT_OF
from stuckat.core.trace import FORWARD
from stuckat.injector.emulation.handler import emulated_format
from stuckat.injector.events import EventLog
from stuckat.injector.exact.device_check import check_device
from stuckat.injector.exact.faulty_chip import simulate_matmul
from stuckat.injector.exact.site import ExactSite
from stuckat.injector.exact.writing import WRITABLE_FORMATS, Effect, write
from stuckat.injector.rounding import rms_of
from stuckat.injector.site import source_of
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul, MatmulOutput, UnreachableError
from stuckat.intercept.operations import short_name
from stuckat.intercept.steps import StepCounter


def _why_unwritable(out: MatmulOutput) -> str | None:
    """Return the reason why errors cannot be written into this output, or None if they can."""
    for tensor in (out.tensor, out.bias):
        if tensor is not None and FORMAT_OF.get(tensor.dtype) not in WRITABLE_FORMATS:
            return out.why_no_formula or f"a {tensor.dtype} result or bias"
    return out.why_no_formula


def _severity(effect: Effect, healthy_rms: float | None) -> float:
    """Return the largest error of a sum, relative to the RMS of the healthy tensor."""
    if not effect.max_sum_error:
        return 0.0
    return effect.max_sum_error / healthy_rms if healthy_rms else math.inf


class ExactHandler(Handler):
    """Computes the model's matmuls on the faulty chip of each active site."""

    stage, reads_matmuls = HandlerOrder.CORRUPT, True

    def __init__(self, sites: Sequence[ExactSite], steps: StepCounter, log: EventLog) -> None:
        self.sites, self._steps, self._log = sites, steps, log
        self._active: tuple[int, list[ExactSite]] = (-1, [])  # caches `active_in` for one step
        for site in sites:  # Compile the units now, so that no training step has to wait.
            _ = site.unit

    def active_in(self, step: int) -> list[ExactSite]:
        """Return the sites whose fault acts in a step."""
        if step != self._active[0]:
            self._active = step, [site for site in self.sites if site.config.draws(step)]
        return self._active[1]

    @property
    def is_idle(self) -> bool:
        # Without an optimizer, a backward pass may run several steps after its forward pass. So
        # forward passes are followed even in idle steps. Otherwise such a backward pass would look
        # like one whose forward pass we had missed.
        backward_may_lag = not self._steps.optimizers and torch.is_grad_enabled()
        return not backward_may_lag and not self.active_in(self._steps.step)

    def on_new_modules(self) -> None:
        for site in self.sites:
            site.choose_layers(self._steps.model)

    def begin_call(self, module: nn.Module | None) -> None:
        for site in self.active_in(self._steps.step):
            site.was_active = True

    def wants(self, module: nn.Module | None) -> bool:
        return not self._steps.optimizers or bool(self.active_in(self._steps.step))

    def wants_attention(self, label: Label) -> bool:
        return any(
            site.covers_layer(label.module)
            and (site.covers_phase(FORWARD) or site.covers_phase(label.phase))
            for site in self._sites_for(label)
        )

    def _sites_for(self, label: Label) -> list[ExactSite]:
        """Return the sites that are active in a matmul's step, or none if it is another model's."""
        return [] if label.is_foreign else self.active_in(self._steps.step_of(label))

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        sites = [
            site
            for site in self._sites_for(label)
            if site.covers_layer(label.module) and site.covers_phase(label.phase)
        ]
        if not sites:
            return
        if why := _why_unwritable(matmuls[0].out):
            self.on_unreachable(f"aten::{name}", UnreachableError(why), label, None)
            return
        for matmul in matmuls:
            self._corrupt(sites, name, matmul, label)

    def _corrupt(self, sites: Sequence[ExactSite], name: str, matmul: Matmul, label: Label) -> None:
        """Simulate one matmul for each site in turn, write its errors, and log the outcome."""
        out, healthy_rms = matmul.out, None
        emulated = emulated_format(label.module, backward=label.phase != FORWARD)
        tensor_format = emulated or FORMAT_OF[out.tensor.dtype]
        for site in sites:
            site.was_active = True
            if out.tensor.device.type != "cpu":
                check_device(site.unit, out.tensor.device)
            results, effect = simulate_matmul(matmul, site.unit, site.chip, site.place), Effect()
            if results is not None:
                healthy_rms = rms_of(out.tensor) if healthy_rms is None else healthy_rms
                if site.matched_errors:
                    purpose = (
                        f"{site.config.fault} step {self._steps.step_of(label)} "
                        f"{label.layer} {label.phase} {matmul.shape}"
                    )
                    results = site.matched_errors.substitute(
                        results, matmul, tensor_format, purpose
                    )
                effect = write(out, results)
                if out.changes is not None:
                    out.changes.append(results.elements[:, results.is_wrong()])
            # Log neither a detector's own matmul, nor one that activation checkpointing repeats.
            if label.is_check or label.is_recomputed:
                continue
            if results is None:
                outcome = "not_reached"
                site.most_tiles = max(
                    site.most_tiles, math.prod(count_tiles(site.chip, matmul.shape))
                )
            else:
                outcome = "hit" if effect.elements else "masked"
            site.outcomes[outcome] += 1
            record, _ = source_of(site.config.fault)
            details = {
                "severity": _severity(effect, healthy_rms),
                "fault_format": record.info["result_format"],
                "tensor_format": tensor_format,
            }
            self._log_event(site, name, label, outcome, effect, **details)

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        if label.is_check or label.is_recomputed:
            return
        for site in self._sites_for(label):
            covered = site.covers_layer(label.module) and site.covers_phase(label.phase)
            if covered or label.layer is None:  # An unknown layer may be one that the site covers.
                site.was_active = True
                site.unreachable[f"{name} ({reason})"] += 1
                self._log_event(site, short_name(name), label, "unreachable", Effect())

    def _log_event(
        self, site: ExactSite, name: str, label: Label, outcome: str, effect: Effect, **details: Any
    ) -> None:
        self._log.add_row(
            step=self._steps.step_of(label),
            site=site.index,
            fault=str(site.config.fault),
            rank=site.config.rank,
            layer=label.layer,
            phase=label.phase,
            outcome=outcome,
            elements=effect.elements,
            non_finite=effect.non_finite,
            max_error=effect.max_error,
            operation=name,
            mode=site.config.mode,
            chip=f"{site.chip.cores}x{site.chip.rows}x{site.chip.cols}",
            **details,
        )
