"""Compare the design-search methods, and rewrite the tables in docs/results/search-methods.md.

Each method looks for good GPU designs, and is scored after each budget (a number of evaluations).
This is slow, mostly because of Bayesian optimisation. Each search's scores are saved in the folder
`--out`, so the same command resumes after an interruption.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from page_tables import Rows, with_tables
from stuckat.core.workers.cluster import Workers, open_workers
from stuckat.core.workers.parallel import available_cores
from stuckat.dse.design.space import A100, SIZES
from stuckat.dse.gpu.layer import Model
from stuckat.dse.gpu.workload import WORKLOADS
from stuckat.dse.research.comparison import Contest, compare
from stuckat.dse.search.methods import METHODS, OURS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "results" / "search-methods.md"
SEEDS = 20
SLOW_METHOD = "bayes"
SHORT_BUDGETS = [20, 100]
ALL_BUDGETS = [*SHORT_BUDGETS, 1000]

Score = dict[str, Any]  # One row from `compare`: a method's means over the seeds, at one budget.
Scores = dict[str, dict[int, Score]]  # By the method's label on the page, and then by budget.


def _contest(sizes: tuple[int, ...] = (), workload: str = "gpt3-175b") -> Contest:
    """Make a case that starts from `sizes`, in the order of `SIZES`, or else from the A100."""
    start = {**A100, **dict(zip(SIZES, sizes, strict=False))}
    return Contest(model=Model(workload=WORKLOADS[workload]), start=start, limits={})


# The sizes are links, cores, sublanes, systolic_dim, vector_width, sram_kb, global_buffer_mb and
# mem_channels.
OTHER_CASES = {
    "From a small GPU": _contest((6, 16, 2, 8, 16, 64, 32, 2)),
    "From a huge GPU": _contest((24, 256, 8, 64, 64, 512, 128, 12)),
    "From an H100-like GPU": _contest((18, 132, 4, 32, 32, 256, 64, 5)),
    "On GPT-3 13B": _contest(workload="gpt3-13b"),
}


def _score_methods(
    workers: Workers, contest: Contest, budgets: list[int], slow_seeds: int, folder: Path
) -> Scores:
    """Run every method on one case. `SLOW_METHOD` gets `slow_seeds` seeds at a budget of 100."""
    quick_methods = [name for name in METHODS if name != SLOW_METHOD]
    rows = [
        *compare(workers, contest, quick_methods, SEEDS, budgets, folder),
        *compare(workers, contest, [SLOW_METHOD], SEEDS, [20], folder),
        *compare(workers, contest, [SLOW_METHOD], slow_seeds, [100], folder),
    ]
    return {
        f"`{name}`": {row["budget"]: row for row in rows if row["method"] == name}
        for name in METHODS
    }


def _score_main_case(workers: Workers, slow_seeds: int, folder: Path) -> Scores:
    """Run every method from the A100. Then run ours with no breakdown of the times and area."""
    scores = _score_methods(workers, _contest(), ALL_BUDGETS, slow_seeds, folder)
    totals_only = dataclasses.replace(_contest(), totals_only=True)
    rows = compare(workers, totals_only, [OURS], SEEDS, SHORT_BUDGETS, folder)
    scores[f"`{OURS}`, given only totals"] = {row["budget"]: row for row in rows}
    return scores


def _hypervolume_cell(score: Score) -> str:
    cell = f"{100 * score['hypervolume']:.0f} ± {100 * score['error']:.0f}"
    if score["seeds"] < SEEDS:
        cell += f" ({score['seeds']} seeds)"
    return cell


def _better_cell(score: Score) -> str:
    return f"{score['better']:.1f}"


def _main_table(scores: Scores, cell: Callable[[Score], str]) -> Rows:
    yield "Method", *(f"After {budget:,} evaluations" for budget in ALL_BUDGETS)
    for label, by_budget in scores.items():
        cells = (cell(by_budget[budget]) if budget in by_budget else "-" for budget in ALL_BUDGETS)
        yield label, *cells


def _other_cases_table(scores_by_case: dict[str, Scores]) -> Rows:
    yield "Case", "Evaluations", *(f"`{name}`" for name in METHODS)
    for case, scores in scores_by_case.items():
        for budget in SHORT_BUDGETS:
            cells = (_hypervolume_cell(by_budget[budget]) for by_budget in scores.values())
            yield case, budget, *cells


def main() -> None:
    """Run the searches that `--out` does not hold yet, and rewrite the page."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("build/comparison"), help="Save the scores in this folder."
    )
    parser.add_argument("--jobs", type=int, default=available_cores(), help="Use this many cores.")
    parser.add_argument(
        "--bayes-seeds",
        type=int,
        nargs=2,
        default=(SEEDS, SEEDS),
        metavar=("MAIN", "OTHERS"),
        help="Give Bayesian optimisation this many seeds at a budget of 100: MAIN in the case that "
        "starts from the A100 on GPT-3 175B, and OTHERS in the other cases.",
    )
    options = parser.parse_args()
    main_seeds, other_seeds = options.bayes_seeds
    with open_workers(options.jobs) as workers:
        main_scores = _score_main_case(workers, main_seeds, options.out)
        other_scores = {
            case: _score_methods(workers, contest, SHORT_BUDGETS, other_seeds, options.out)
            for case, contest in OTHER_CASES.items()
        }
    tables = {
        "hypervolume": functools.partial(_main_table, main_scores, _hypervolume_cell),
        "better": functools.partial(_main_table, main_scores, _better_cell),
        "others": functools.partial(_other_cases_table, other_scores),
    }
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), tables), encoding="utf-8")
    print(f"rewrote {PAGE}")


if __name__ == "__main__":
    main()
