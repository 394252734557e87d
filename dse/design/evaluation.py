"""A design's four objectives, each with its parts."""

from dataclasses import dataclass, field
from typing import Any

from stuckat.dse.design.space import VALUES, Design
from stuckat.dse.gpu.hardware import RETICLE_MM2
from stuckat.dse.gpu.layer import PHASES

OBJECTIVES = TTFT, TPOT, AREA, SDC = (*PHASES, "area_mm2", "sdc")
PERFORMANCE = OBJECTIVES[:3]
WHOLE, CHECKS = "all", "checks"  # an objective that is not broken down; the checksums' time

Parts = dict[str, dict[str, float]]  # by objective


@dataclass(frozen=True, slots=True, kw_only=True)
class Evaluation:
    design: Design
    values: dict[str, float]  # by objective
    parts: Parts = field(default_factory=dict)
    sdc_interval: tuple[float, float] = (0.0, 0.0)
    extrapolated: dict[str, float] = field(default_factory=dict)

    def as_data(self) -> dict[str, Any]:
        return {
            **{name: self.design[name] for name in VALUES},
            **self.values,
            **dict(zip(("sdc_low", "sdc_high"), self.sdc_interval, strict=True)),
            "fits_reticle": self.values[AREA] <= RETICLE_MM2,
            "extrapolated": self.extrapolated,
            "parts": self.parts,
        }


def evaluation_from(data: dict[str, Any]) -> Evaluation:
    return Evaluation(
        design={name: data[name] for name in VALUES},
        values={name: float(data[name]) for name in OBJECTIVES},
        parts={
            name: {str(key): float(each) for key, each in data["parts"][name].items()}
            for name in OBJECTIVES
        },
        sdc_interval=(float(data["sdc_low"]), float(data["sdc_high"])),
        extrapolated={str(key): float(each) for key, each in data["extrapolated"].items()},
    )
