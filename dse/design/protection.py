"""Every choice of protection for one design."""

import itertools
from collections.abc import Mapping

from stuckat.dse.design.evaluation import AREA, OBJECTIVES, TTFT, Evaluation
from stuckat.dse.design.evaluator import Evaluator
from stuckat.dse.design.space import PROTECTIONS, Design
from stuckat.dse.search.goal import Goal, Limits


def cheapest_protections(
    evaluator: Evaluator, design: Design, reference: Mapping[str, float], limits: Limits
) -> list[Evaluation]:
    """Give those that keep the limits and that no other dominates, the smallest first."""
    goal = Goal(reference=reference, objectives=OBJECTIVES, limits=limits)
    bare = evaluator.performance(design)
    every = [
        evaluator.protected(bare, {**design, **dict(zip(PROTECTIONS, choice, strict=True))})
        for choice in itertools.product(*PROTECTIONS.values())
    ]
    front = [every[at] for at in goal.front(every)]
    return sorted(front, key=lambda each: (each.values[AREA], each.values[TTFT]))
