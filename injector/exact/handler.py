"""Exact mode's handler: which sites each matmul meets, and what is logged of that."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from stuckat.core.chip import tiles_in
from stuckat.core.dtypes import FORMAT_OF
from stuckat.core.trace import FORWARD
from stuckat.injector.emulation.handler import emulated_format
from stuckat.injector.events import Log
from stuckat.injector.exact.device_check import check_device
from stuckat.injector.exact.faulty_chip import results_of
from stuckat.injector.exact.site import ExactSite
from stuckat.injector.exact.writing import FORMATS_WRITTEN, Effect, write
from stuckat.injector.rounding import rms_of
from stuckat.injector.site import source_of
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul, Output, UnreachableError
from stuckat.intercept.operations import short_name
from stuckat.intercept.steps import StepCounter


def _why_unwritable(out: Output) -> str | None:
    for tensor in (out.tensor, out.bias):
        if tensor is not None and FORMAT_OF.get(tensor.dtype) not in FORMATS_WRITTEN:
            return out.why_no_formula or f"a {tensor.dtype} result or bias"
    return out.why_no_formula


class ExactHandler(Handler):
    """Computes the model's matmuls on the faulty chip of each active site."""

    stage, reads_matmuls = Stage.CORRUPT, True

    def __init__(self, sites: Sequence[ExactSite], steps: StepCounter, log: Log) -> None:
        self.sites, self._steps, self._log = sites, steps, log
        self._active: tuple[int, list[ExactSite]] = (-1, [])  # the last step that was asked about
        for site in sites:  # now, so that no step pays for it
            _ = site.unit

    def active_in(self, step: int) -> list[ExactSite]:
        if step != self._active[0]:
            self._active = step, [site for site in self.sites if site.site.draws(step)]
        return self._active[1]

    @property
    def is_idle(self) -> bool:
        # Without an optimizer, a backward pass may come steps after its forward one. It must then
        # be known as an idle step's, and not as one whose forward pass we missed.
        may_lag = not self._steps.optimizers and torch.is_grad_enabled()
        return not may_lag and not self.active_in(self._steps.step)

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
            self._compute(sites, name, matmul, label)

    def _compute(self, sites: Sequence[ExactSite], name: str, matmul: Matmul, label: Label) -> None:
        out, healthy_rms = matmul.out, None
        emulated = emulated_format(label.module, backward=label.phase != FORWARD)
        held = emulated or FORMAT_OF[out.tensor.dtype]
        for site in sites:
            site.was_active = True
            if out.tensor.device.type != "cpu":
                check_device(site.unit, out.tensor.device)
            results, effect = results_of(matmul, site.unit, site.chip, site.place), Effect()
            if results is not None:
                healthy_rms = rms_of(out.tensor) if healthy_rms is None else healthy_rms
                if site.substitute:
                    where = (
                        f"{self._steps.step_of(label)} {label.layer} {label.phase} {matmul.shape}"
                    )
                    purpose = f"{site.site.fault} step {where}"
                    results = site.substitute.errors_for(results, matmul, held, purpose)
                effect = write(out, results)
                if out.changes is not None:
                    out.changes.append(results.elements[:, results.wrong()])
            if label.is_check or label.is_recomputed:  # a recomputation was logged the first time
                continue
            if results is None:
                site.most_tiles = max(site.most_tiles, math.prod(tiles_in(site.chip, matmul.shape)))
            outcome = "not_reached" if results is None else "hit" if effect.elements else "masked"
            site.outcomes[outcome] += 1
            details = {
                "severity": effect.worst
                and (effect.worst / healthy_rms if healthy_rms else math.inf),
                "fault_format": source_of(site.site.fault)[0].info["result_format"],
                "tensor_format": held,
            }
            self._add(site, name, label, outcome, effect, **details)

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        for site in () if label.is_check or label.is_recomputed else self._sites_for(label):
            covered = site.covers_layer(label.module) and site.covers_phase(label.phase)
            if covered or label.layer is None:
                site.was_active = True
                site.unreachable[f"{name} ({reason})"] += 1
                self._add(site, short_name(name), label, "unreachable", Effect())

    def _add(
        self, site: ExactSite, name: str, label: Label, outcome: str, effect: Effect, **details: Any
    ) -> None:
        self._log.add_row(
            step=self._steps.step_of(label),
            site=site.number,
            fault=str(site.site.fault),
            rank=site.site.rank,
            layer=label.layer,
            phase=label.phase,
            outcome=outcome,
            elements=effect.elements,
            non_finite=effect.non_finite,
            max_error=effect.max_error,
            operation=name,
            mode=site.site.mode,
            chip=f"{site.chip.cores}x{site.chip.rows}x{site.chip.cols}",
            **details,
        )
