"""Try every choice of protection for one design, for `stuckat dse protect`.

Five parts of a GPU can be protected against faults, for example by parity or duplication. That
gives only 384 combinations, so no search is needed. One run of the GPU model or the simulator
serves all the combinations, because the cost of protection is added afterwards.
"""

import itertools
from collections.abc import Mapping

from stuckat.dse.design.evaluation import AREA, OBJECTIVES, TTFT, Evaluation
from stuckat.dse.design.evaluator import Evaluator
from stuckat.dse.design.space import PROTECTIONS, Design
from stuckat.dse.search.goal import Goal, Limits


def cheapest_protections(
    evaluator: Evaluator, design: Design, reference: Mapping[str, float], limits: Limits
) -> list[Evaluation]:
    """Give the Pareto front of a design's protections that meet the limits, smallest area first.

    Args:
        evaluator: Gives the figures of each variant.
        design: Gives the sizes, such as the number of cores. Its protection is ignored.
        reference: The A100's value of each objective, to which a limit in percent refers.
        limits: The user's upper bounds on the objectives.
    """
    goal = Goal(reference=reference, objectives=OBJECTIVES, limits=limits)
    performance = evaluator.performance(design)
    evaluations = []
    for choices in itertools.product(*PROTECTIONS.values()):
        variant = {**design, **dict(zip(PROTECTIONS, choices, strict=True))}
        evaluations.append(evaluator.add_protection(performance, variant))
    front = [evaluations[index] for index in goal.front(evaluations)]
    return sorted(front, key=lambda result: (result.values[AREA], result.values[TTFT]))
