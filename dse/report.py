"""What a search's HTML report shows."""

import itertools
from collections import Counter

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from stuckat.core.files.outputs import Output
from stuckat.core.reports.pages import Report, embedded, write_page
from stuckat.core.reports.plots import FAULTY, HEALTHY
from stuckat.dse.design.evaluation import OBJECTIVES, SDC, Evaluation
from stuckat.dse.design.space import A100, VALUES, changes
from stuckat.dse.search.exploration import best_designs, goal_of
from stuckat.dse.search.goal import SHORT, Goal
from stuckat.dse.search.trajectory import Trajectory

REPORT = Report(
    package="stuckat.dse",
    command="stuckat dse report",
    landmark="<h1>GPU designs beside the A100</h1>",
)
LABELS = dict(
    zip(
        OBJECTIVES,
        ("Time to first token", "Time per token", "Area", "Silent corruption"),
        strict=True,
    )
)
_GREY = "#9aa3ab"
_FURTHEST = 2.0  # times the A100's, past which a design is off the picture
_BEST, _MOST_STEPS, _MOST_POINTS = 5, 1000, 200


def _front_figure(goal: Goal, results: list[Evaluation], front: list[int]) -> Figure:
    pairs = list(itertools.combinations(goal.objectives, 2))
    figure = Figure(figsize=(10, 3.3 * len(pairs) / 3), layout="constrained")
    on_front = np.isin(np.arange(len(results)), front)
    better = np.array([goal.is_better(each) for each in results])
    for axes, pair in zip(
        figure.subplots(len(pairs) // 3, 3, squeeze=False).flat, pairs, strict=True
    ):
        x, y = (np.array([e.values[name] for e in results]) / goal.reference[name] for name in pair)
        near = np.maximum(x, y) <= _FURTHEST
        for marks, colour, size, label in (
            (~on_front, _GREY, 8, "dominated, or over a limit"),
            (on_front & ~better, "#f0b24a", 16, "on the front"),
            (on_front & better, HEALTHY, 16, "on the front, and better than the A100"),
        ):
            axes.scatter(x[marks & near], y[marks & near], size, colour, linewidths=0, label=label)
        axes.scatter([1], [1], 90, FAULTY, marker="*", label="A100")
        for axis, name in zip((axes.xaxis, axes.yaxis), pair, strict=True):
            axis.set_label_text(LABELS[name])
            axis.set_major_locator(MaxNLocator(5))
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    return figure


def _progress_figure(goal: Goal, results: list[Evaluation]) -> Figure:
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    counts = np.unique(np.linspace(1, len(results), _MOST_POINTS).round().astype(int))
    better = np.cumsum([goal.is_better(each) for each in results])[counts - 1]
    curves = {
        "Hypervolume": [goal.volume(results[:n]) for n in counts],
        "Better than the A100": better,
    }
    for axes, (label, values) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.step(counts, values, where="post", color=HEALTHY)
        axes.set(xlabel="Evaluations", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def write_report(trajectory: Trajectory, output: Output) -> None:
    goal, steps = goal_of(trajectory), trajectory.steps
    results = [each.result for each in steps]
    front, shown = goal.front(results), [steps[0], *best_designs(trajectory, _BEST)]
    shown = list({each.number: each for each in shown}.values())
    contents = {
        "settings": trajectory.settings,
        "goal": goal,
        "steps": steps,
        "most_steps": _MOST_STEPS,
        "furthest": _FURTHEST,
        "front": {steps[at].number for at in front},
        "better": sum(map(goal.is_better, results)),
        "shown": shown,
        "parameters": list(VALUES),
        "labels": LABELS,
        "short": SHORT,
        "sdc": SDC,
        "asked": Counter(each.move.llm for each in steps if each.move.llm),
        "front_picture": embedded(_front_figure(goal, results, front)),
        "progress_picture": embedded(_progress_figure(goal, results)),
    }
    write_page(output, REPORT, {"changes": lambda design: changes(design, A100)}, contents)
