"""Evaluate a design: find its two times, its area and its risk of silent corruption.

There are two steps. First our GPU model, or a user's simulator, gives the times and the area as if
the design had the A100's protection against faults. Then the times and the area are adjusted for
the design's real protection, and the risk is computed. The commands and the searches get every
`Evaluation` from this module.

The two times are the time to first token and the time per output token. A figure's *parts* are the
terms that add up to it, such as the time spent on main memory.
"""

from dataclasses import dataclass

from stuckat.dse.design.evaluation import AREA, CHECKS, OBJECTIVES, SDC, WHOLE, Evaluation, Parts
from stuckat.dse.design.simulator import run_simulator
from stuckat.dse.design.space import CHECKSUMS, Design, gpu_of
from stuckat.dse.gpu.area import area_parts
from stuckat.dse.gpu.layer import PHASES, Model
from stuckat.dse.reliability.risk import CHECKSUM_OVERHEAD, Reliability


def model_parts(model: Model, design: Design) -> Parts:
    """Give the parts of a design's two times and its area, according to our GPU model."""
    gpu = gpu_of(design)
    parts = {objective: model.seconds(gpu, phase) for objective, phase in PHASES.items()}
    parts[AREA] = area_parts(gpu)
    return {
        objective: {part: float(amount) for part, amount in amounts.items()}
        for objective, amounts in parts.items()
    }


@dataclass(frozen=True, slots=True, kw_only=True)
class Evaluator:
    """A function from a design to its `Evaluation`.

    Attributes:
        model: The GPU model, with the workload that is timed.
        reliability: Gives a design's risk, and the area that its protection takes.
        simulator: A command that gives the times and the area instead of `model`. The command is
            sent the workload of `model`.
    """

    model: Model
    reliability: Reliability
    simulator: str | None = None

    def __call__(self, design: Design) -> Evaluation:
        return self.add_protection(self.performance(design), design)

    def performance(self, design: Design) -> Parts:
        """Give the parts of a design's times and area, as if it had the A100's protection."""
        if self.simulator is None:
            return model_parts(self.model, design)
        return run_simulator(self.simulator, self.model.workload, design)

    def add_protection(self, performance: Parts, design: Design) -> Evaluation:
        """Add the cost of the design's protection, and the risk that remains with it.

        Args:
            performance: The result of `self.performance` for a design with the same sizes. This
                method does not modify it.
            design: The design, with its choices of protection.
        """
        reliability = self.reliability
        risk = reliability.risk(design)
        parts = {objective: dict(amounts) for objective, amounts in performance.items()}
        parts[SDC] = risk.parts

        overhead = CHECKSUM_OVERHEAD if design["protect_arrays"] == CHECKSUMS else 0.0
        for objective in PHASES:
            extra_seconds = sum(parts[objective].values()) * overhead
            parts[objective][CHECKS] = parts[objective].get(CHECKS, 0.0) + extra_seconds

        # A simulator gives only the total area, so protection is always priced with our model.
        model_area, area = area_parts(gpu_of(design)), parts[AREA]
        for part in risk.parts:
            factor = reliability.area_factor(part, design[f"protect_{part}"])
            area[part if part in area else WHOLE] += model_area[part] * (factor - 1)

        return Evaluation(
            design=design,
            # Totals are rounded, so that noise in the last bits is not taken for a better design.
            values={name: float(f"{sum(parts[name].values()):.10g}") for name in OBJECTIVES},
            parts=parts,
            sdc_interval=(risk.low, risk.high),
            extrapolated=reliability.extrapolated(design),
        )
