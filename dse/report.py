"""The HTML report on a search, which `stuckat dse report` writes.

It shows the best designs beside the A100, the Pareto front, and every step with its reason. This
module draws the two pictures and gathers the page's values. It reads them from the search's log,
and evaluates no design. The page's text is in `report.html.jinja`.
"""

import itertools
from collections import Counter

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from stuckat.core.files.outputs import OutputFile
from stuckat.core.reports.pages import Report, embedded, write_page
from stuckat.core.reports.plots import FAULTY, HEALTHY
from stuckat.dse.design.evaluation import AREA, CHECKS, SDC, TPOT, TTFT, WHOLE, Evaluation
from stuckat.dse.design.space import A100, PARAMETERS, describe_changes
from stuckat.dse.search.exploration import best_designs, goal_of
from stuckat.dse.search.goal import SHORT_NAMES, Goal
from stuckat.dse.search.trajectory import Trajectory

REPORT = Report(
    package="stuckat.dse",
    command="stuckat dse report",
    landmark="<h1>GPU designs beside the A100</h1>",
)
_OBJECTIVE_LABELS = {
    TTFT: "Time to first token",
    TPOT: "Time per output token",
    AREA: "Area",
    SDC: "Silent corruption",
}
# Each time is broken down into parts. The page shows these explanations beside the parts' names.
_TIME_PART_MEANINGS = {
    "arrays": "useful work in the systolic arrays",
    "idle": "arrays that wait or work on padding",
    "fill": "filling and draining the arrays",
    "vectors": "work in the vector units",
    "buffer": "reading the global buffer",
    "memory": "reading and writing main memory",
    "links": "moving data between devices",
    "latency": "kernel launches and link latency",
    CHECKS: "checksums",
    WHOLE: "not broken down by the simulator",
}
_GREY, _AMBER = "#9aa3ab", "#f0b24a"
_AXIS_LIMIT = 2.0  # A design is not plotted if it has more than this many times the A100's value.
_BEST_SHOWN = 5
_MAX_STEPS_LISTED = 1000
_MAX_CURVE_POINTS = 200


def _front_figure(goal: Goal, results: list[Evaluation], front: list[int]) -> Figure:
    """Plot the designs against each pair of objectives. `front` holds indices into `results`."""
    pairs = list(itertools.combinations(goal.objectives, 2))
    rows = len(pairs) // 3
    figure = Figure(figsize=(10, 3.3 * rows), layout="constrained")
    on_front = np.isin(np.arange(len(results)), front)
    is_better = np.array([goal.is_better(result) for result in results])
    shares = {
        name: np.array([result.values[name] for result in results]) / goal.reference[name]
        for name in goal.objectives
    }
    groups = (
        (~on_front, _GREY, 8, "not on the front"),
        (on_front & ~is_better, _AMBER, 16, "on the front"),
        (on_front & is_better, HEALTHY, 16, "on the front, and better than the A100"),
    )
    for axes, pair in zip(figure.subplots(rows, 3, squeeze=False).flat, pairs, strict=True):
        x, y = shares[pair[0]], shares[pair[1]]
        in_view = np.maximum(x, y) <= _AXIS_LIMIT
        for members, colour, size, label in groups:
            plotted = members & in_view
            axes.scatter(x[plotted], y[plotted], size, colour, linewidths=0, label=label)
        axes.scatter([1], [1], 90, FAULTY, marker="*", label="A100")
        for axis, name in zip((axes.xaxis, axes.yaxis), pair, strict=True):
            axis.set_label_text(_OBJECTIVE_LABELS[name])
            axis.set_major_locator(MaxNLocator(5))
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure


def _progress_figure(goal: Goal, results: list[Evaluation]) -> Figure:
    """Plot the hypervolume, and the number of designs that beat the A100, as the search went on."""
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    counts = np.unique(np.linspace(1, len(results), _MAX_CURVE_POINTS).round().astype(int))
    better_so_far = np.cumsum([goal.is_better(result) for result in results])
    curves = {
        "Hypervolume": [goal.volume(results[:count]) for count in counts],
        "Designs that beat the A100": better_so_far[counts - 1],
    }
    for axes, (label, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.step(counts, values, where="post", color=HEALTHY)
        axes.set(xlabel="Evaluations", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def write_report(trajectory: Trajectory, output: OutputFile) -> None:
    """Write the report on the search in `trajectory` to `output`, as one self-contained page."""
    goal, steps = goal_of(trajectory), trajectory.steps
    results = [step.result for step in steps]
    front = goal.front(results)
    a100 = steps[0]
    best = [step for step in best_designs(trajectory, _BEST_SHOWN) if step is not a100]
    contents = {
        "settings": trajectory.settings,
        "goal": goal,
        "steps": steps,
        "max_steps": _MAX_STEPS_LISTED,
        "axis_limit": _AXIS_LIMIT,
        "front_numbers": {steps[index].number for index in front},
        "better_count": sum(map(goal.is_better, results)),
        "columns": [a100, *best],
        "parameters": list(PARAMETERS),
        "labels": _OBJECTIVE_LABELS,
        "short_names": SHORT_NAMES,
        "time_part_meanings": _TIME_PART_MEANINGS,
        "sdc": SDC,
        "llm_outcomes": Counter(step.move.llm for step in steps if step.move.llm),
        "front_picture": embedded(_front_figure(goal, results, front)),
        "progress_picture": embedded(_progress_figure(goal, results)),
    }
    write_page(output, REPORT, {"changes": lambda design: describe_changes(design, A100)}, contents)
