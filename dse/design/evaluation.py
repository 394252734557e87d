"""The result of evaluating a design: its four objectives, each split into parts.

An objective is a figure that a search tries to lower, such as the area. Its parts are the terms
that add up to it, such as the area of the SRAM. `Evaluator` makes an `Evaluation` for each design,
and the searches compare them. `Evaluation.as_data` gives the JSON that
`stuckat dse evaluate --json` prints, and that a search's log stores.
"""

from dataclasses import dataclass, field
from typing import Any

from stuckat.dse.design.space import PARAMETERS, Design
from stuckat.dse.gpu.hardware import RETICLE_MM2

TTFT = "ttft_s"  # Time to first token, in seconds for one layer.
TPOT = "tpot_s"  # Time per output token, in seconds for one layer.
AREA = "area_mm2"  # Die area.
SDC = "sdc"  # The risk of harmful silent data corruption, as a multiple of the A100's.
PERFORMANCE = (TTFT, TPOT, AREA)
OBJECTIVES = (*PERFORMANCE, SDC)

WHOLE = "all"  # If a simulator gives only an objective's total, this names its single part.
CHECKS = "checks"  # The part of a time that goes to checksums.

# For each objective, the amount that each part adds to it, as in `parts["ttft_s"]["memory"]`.
Parts = dict[str, dict[str, float]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Evaluation:
    """One design and its figures.

    Attributes:
        design: The value of each parameter.
        values: The value of each objective.
        parts: The breakdown of each objective. An objective's parts add up to its value.
        sdc_interval: The 95% interval of the objective `sdc`.
        extrapolated: For each kind of array or memory, its size divided by the size of the RTL
            whose faults were simulated. Only ratios above 1 are listed.
    """

    design: Design
    values: dict[str, float]
    parts: Parts = field(default_factory=dict)
    sdc_interval: tuple[float, float] = (0.0, 0.0)
    extrapolated: dict[str, float] = field(default_factory=dict)

    def as_data(self) -> dict[str, Any]:
        """Give the design and its figures as one dictionary, ready for JSON."""
        sdc_low, sdc_high = self.sdc_interval
        return {
            **{name: self.design[name] for name in PARAMETERS},
            **self.values,
            "sdc_low": sdc_low,
            "sdc_high": sdc_high,
            "fits_reticle": self.values[AREA] <= RETICLE_MM2,
            "extrapolated": self.extrapolated,
            "parts": self.parts,
        }


def evaluation_from(data: dict[str, Any]) -> Evaluation:
    """Rebuild an evaluation from the dictionary that `Evaluation.as_data` gave."""
    return Evaluation(
        design={name: data[name] for name in PARAMETERS},
        values={name: float(data[name]) for name in OBJECTIVES},
        parts={
            name: {str(part): float(amount) for part, amount in data["parts"][name].items()}
            for name in OBJECTIVES
        },
        sdc_interval=(float(data["sdc_low"]), float(data["sdc_high"])),
        extrapolated={str(part): float(factor) for part, factor in data["extrapolated"].items()},
    )
