"""The time that a GPU takes for one transformer layer, and the resources that it goes to.

`Model` is the entry to the timing model. It takes the layer's operators from `workload`, times each
with `operators`, and adds the times up.
"""

from dataclasses import dataclass, field

from stuckat.dse.gpu.hardware import Fitted, Gpu
from stuckat.dse.gpu.operators import RESOURCES, Demand, Seconds, critical, demand_of
from stuckat.dse.gpu.workload import Workload

# The phase of inference that each time objective measures. Prefill processes the whole prompt, and
# so sets the time to first token. Decode makes one more token.
PHASES = {"ttft_s": "prefill", "tpot_s": "decode"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    """The timing model for one workload. Its methods take a GPU, and "prefill" or "decode".

    Attributes:
        workload: The layer that is timed.
        tiled: Whether to model how operators are cut into tiles. If not, the model is a roofline,
            which knows only peak rates.
        fitted: The constants that were fitted to measurements.
    """

    workload: Workload = field(default_factory=Workload)
    tiled: bool = True
    fitted: Fitted = field(default_factory=Fitted)

    @property
    def name(self) -> str:
        """The model's name, as the option `--gpu-model` takes it."""
        return "tiles" if self.tiled else "roofline"

    def demands(self, gpu: Gpu, phase: str) -> list[tuple[str, Demand, int]]:
        """Give each operator's name, the demand of one run of it, and how many times it runs."""
        return [
            (name, demand_of(gpu, self.fitted, op, tiled=self.tiled), count)
            for name, op, count in self.workload.operators(phase)
            if count
        ]

    def by_operator(self, gpu: Gpu, phase: str) -> dict[str, Seconds]:
        """Give the time of all runs of each operator, split among the resources."""
        times = {}
        for name, demand, count in self.demands(gpu, phase):
            one_run = critical(demand, self.fitted)
            times[name] = {resource: count * seconds for resource, seconds in one_run.items()}
        return times

    def seconds(self, gpu: Gpu, phase: str) -> Seconds:
        """Give the whole layer's time, split among the resources."""
        operator_times = self.by_operator(gpu, phase).values()
        return {
            resource: sum(times.get(resource, 0.0) for times in operator_times)
            for resource in RESOURCES
        }
