"""Evaluating a design: the model or a simulator, and then its protection."""

from dataclasses import dataclass

from stuckat.dse.design.evaluation import AREA, CHECKS, OBJECTIVES, SDC, WHOLE, Evaluation, Parts
from stuckat.dse.design.simulator import simulated
from stuckat.dse.design.space import CHECKSUMS, Design, gpu_of
from stuckat.dse.gpu.area import area_parts
from stuckat.dse.gpu.layer import PHASES, Model
from stuckat.dse.reliability.risk import CHECKSUM_TIME, Reliability


def modelled(model: Model, design: Design) -> Parts:
    gpu = gpu_of(design)
    parts = {name: model.seconds(gpu, phase) for name, phase in PHASES.items()}
    parts[AREA] = area_parts(gpu)
    return {name: {key: float(each) for key, each in own.items()} for name, own in parts.items()}


@dataclass(frozen=True, slots=True, kw_only=True)
class Evaluator:
    model: Model
    reliability: Reliability
    simulator: str | None = None  # a command that gives the times and the area instead

    def performance(self, design: Design) -> Parts:
        """Give the times and the area with the A100's protection."""
        if self.simulator is None:
            return modelled(self.model, design)
        return simulated(self.simulator, self.model.workload, design)

    def __call__(self, design: Design) -> Evaluation:
        return self.protected(self.performance(design), design)

    def protected(self, bare: Parts, design: Design) -> Evaluation:
        """Add what the design's protection costs, and what it lets through."""
        reliability = self.reliability
        risk = reliability.risk(design)
        parts = {name: dict(own) for name, own in bare.items()} | {SDC: risk.parts}
        checked = design["protect_arrays"] == CHECKSUMS
        for name in PHASES:
            more = sum(parts[name].values()) * CHECKSUM_TIME * checked
            parts[name][CHECKS] = parts[name].get(CHECKS, 0.0) + more
        ours, area = area_parts(gpu_of(design)), parts[AREA]
        for part in risk.parts:
            more = ours[part] * (reliability.area_factor(part, design[f"protect_{part}"]) - 1)
            area[part if part in area else WHOLE] += more
        return Evaluation(
            design=design,
            # Rounded, so that a difference in the last bits is not taken for a better design.
            values={name: float(f"{sum(parts[name].values()):.10g}") for name in OBJECTIVES},
            parts=parts,
            sdc_interval=(risk.low, risk.high),
            extrapolated=reliability.extrapolated(design),
        )
