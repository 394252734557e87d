"""The tables of docs/comparison.md. Each search's scores stay in `--out`, so that it resumes."""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

from page_tables import Rows, with_tables
from stuckat.core.workers.cluster import open_workers
from stuckat.core.workers.parallel import available_cores
from stuckat.dse.design.space import A100, SIZES
from stuckat.dse.gpu.layer import Model
from stuckat.dse.gpu.workload import WORKLOADS
from stuckat.dse.research.comparison import Contest, compare
from stuckat.dse.search.methods import METHODS, OURS

PAGE = Path(__file__).resolve().parent.parent / "docs" / "comparison.md"
SEEDS, SLOW = 20, "bayes"


def _contest(sizes: tuple[int, ...] = (), workload: str = "gpt3-175b") -> Contest:
    start = {**A100, **dict(zip(SIZES, sizes, strict=False))}
    return Contest(model=Model(workload=WORKLOADS[workload]), start=start, limits={})


OTHERS = {
    "From a small GPU": _contest((6, 16, 2, 8, 16, 64, 32, 2)),
    "From a huge one": _contest((24, 256, 8, 64, 64, 512, 128, 12)),
    "From an H100-like one": _contest((18, 132, 4, 32, 32, 256, 64, 5)),
    "GPT-3 13B": _contest(workload="gpt3-13b"),
}


def _scored(options: Any, contest: Contest, budgets: list[int], slow_seeds: int) -> dict[Any, Any]:
    quick = [each for each in METHODS if each != SLOW]
    parts = [(quick, SEEDS, budgets), ([SLOW], SEEDS, [20]), ([SLOW], slow_seeds, [100])]
    with open_workers(options.jobs) as workers:
        rows = [row for part in parts for row in compare(workers, contest, *part, options.out)]
    return {(row["method"], row["budget"]): row for row in rows}


def _volume(row: dict[str, Any] | None) -> str:
    if row is None:
        return "-"
    fewer = f" ({row['seeds']} seeds)" * (row["seeds"] < SEEDS)
    return f"{100 * row['hypervolume']:.0f} ± {100 * row['error']:.0f}{fewer}"


def _main(options: Any) -> Rows:
    budgets = [20, 100, 1000]
    found = _scored(options, _contest(), budgets, options.bayes_seeds[0])
    yield (
        "Method",
        *(f"{label} {e:,}" for label in ("Better in", "Hypervolume at") for e in budgets),
    )
    rows = {f"`{name}`": [found.get((name, each)) for each in budgets] for name in METHODS}
    with open_workers(options.jobs) as workers:
        blind = dataclasses.replace(_contest(), totals_only=True)
        scored = compare(workers, blind, [OURS], SEEDS, budgets[:2], options.out)
    for label, own in (rows | {f"`{OURS}`, given only totals": [*scored, None]}).items():
        counts = (f"{row['better']:.1f}" if row else "-" for row in own)
        yield label, *counts, *map(_volume, own)


def _others(options: Any) -> Rows:
    yield "Hypervolume", "Budget", *(f"`{name}`" for name in METHODS)
    for label, contest in OTHERS.items():
        found = _scored(options, contest, [20, 100], options.bayes_seeds[1])
        for budget in (20, 100):
            yield label * (budget == 20), budget, *(_volume(found[e, budget]) for e in METHODS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/comparison"))
    parser.add_argument("--jobs", type=int, default=available_cores())
    parser.add_argument(
        "--bayes-seeds",
        type=int,
        nargs=2,
        default=(SEEDS, SEEDS),
        metavar="N",
        help="at a budget of 100, in the first table and in the second",
    )
    given = parser.parse_args()
    rows = {"main": list(_main(given)), "others": list(_others(given))}
    tables = {name: functools.partial(iter, own) for name, own in rows.items()}
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), tables), encoding="utf-8")
    print(f"rewrote {PAGE}")
