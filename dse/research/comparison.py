"""Every method on the same problem, scored against the true front."""

import contextlib
import functools
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from stuckat.core.errors import OptionError, ToolError
from stuckat.core.files.atomic import check_folder, digest
from stuckat.core.files.outputs import Kind, Output, has_json_lines
from stuckat.core.workers.cluster import Lost, Workers
from stuckat.core.workers.progress import progress, say
from stuckat.dse.design.evaluation import WHOLE, Evaluation
from stuckat.dse.design.evaluator import modelled
from stuckat.dse.design.space import A100, SIZES, Design
from stuckat.dse.design.structure import qualitative_map
from stuckat.dse.gpu.layer import Model
from stuckat.dse.research.front import everything
from stuckat.dse.search.goal import Goal, Limits
from stuckat.dse.search.loop import START, Move, Problem, Step, search
from stuckat.dse.search.methods import BY_BUDGET, NEEDS, OURS, method_named, most_evaluations


@dataclass(frozen=True, slots=True, kw_only=True)
class Contest:
    model: Model
    start: Design
    limits: Limits
    totals_only: bool = False  # as from a simulator that does not say where the time goes

    def goal(self) -> Goal:
        return Goal(reference=everything(self.model).evaluate(A100).values, limits=self.limits)


Entry = tuple[str, int, Sequence[int]]  # a method, a seed, and the budgets to score one search at
Scores = list[tuple[int, float]]  # at each: the designs better than the A100, and the hypervolume


def _scores(contest: Contest, entry: Entry) -> Scores:
    (name, seed, budgets), model, goal = entry, contest.model, contest.goal()

    def evaluate(design: Design) -> Evaluation:
        found = everything(model).evaluate(design)
        if contest.totals_only:
            return replace(found, parts={key: {WHOLE: e} for key, e in found.values.items()})
        return replace(found, parts=modelled(model, design)) if name == OURS else found

    edges = qualitative_map(model) if name == OURS else {}
    problem = Problem(space=SIZES, goal=goal, edges=edges, seed=seed, budget=max(budgets))
    start = Step(1, Move(design=contest.start, kind=START), evaluate(contest.start))
    steps = [start, *search(method_named(name), problem, evaluate, [start])]
    firsts = ([each.result for each in steps[:budget]] for budget in budgets)
    return [(sum(map(goal.is_better, each)), goal.volume(each)) for each in firsts]


def _entries(methods: Sequence[str], seeds: int, budgets: Sequence[int]) -> list[Entry]:
    entries: list[Entry] = []
    for name in methods:
        method_named(name, min(budgets) if len(methods) == 1 else 0)
        own = [each for each in budgets if each <= most_evaluations(name)]
        groups = [[each] for each in own] if name in BY_BUDGET or not own else [own]
        entries += [(name, seed, group) for group in groups for seed in range(seeds)]
    return entries


@functools.cache
def _recipe(method: str) -> str:
    """Give a digest of the code that a search's scores depend on."""
    sources = (each.read_bytes() for each in sorted(Path(__file__).parents[1].rglob("*.py")))
    return digest(*sources, version(NEEDS.get(method, "numpy")))


_SCORES = Kind(
    "a search's scores from `stuckat dse compare`",
    lambda path: has_json_lines(path, ["version", "scores", "checksum"]),
)


def _kept(folder: Path, contest: Contest, entry: Entry) -> Output:
    name = f"{entry[0]}-{digest(_recipe(entry[0]), str((contest, entry)))[:24]}.json"
    return Output(folder / name, _SCORES)


def _text_of(scores: Scores, path: Path) -> str:
    """The checksum covers the file's name too, so that another search's scores do not pass."""
    checksum = digest(path.name, json.dumps(scores))
    return json.dumps({"version": 1, "scores": scores, "checksum": checksum})


def _stored_scores(kept: Output) -> Scores | None:
    if not _SCORES.matches(kept.path):
        return None
    with contextlib.suppress(ValueError, TypeError):
        stored = json.loads(kept.path.read_bytes())
        if stored == json.loads(_text_of(stored["scores"], kept.path)):
            return [(int(count), float(volume)) for count, volume in stored["scores"]]
    say(f"making {kept.path} again, because it has changed")
    return None


def _all_scores(
    workers: Workers, contest: Contest, entries: Sequence[Entry], folder: Path | None
) -> Iterator[tuple[Entry, Scores]]:
    left = []
    for entry in entries:
        kept = _kept(folder, contest, entry) if folder else None
        if kept and (scores := _stored_scores(kept)) is not None:
            yield entry, scores
            continue
        if kept:
            kept.check()
        left.append(entry)
    with progress(f"searches ({len(left):,})", len(left)) as advance:
        for at, found in workers.run(functools.partial(_scores, contest), left):
            if isinstance(found, Lost):
                raise ToolError(f"{left[at][0]} could not run: {found.reason}")
            if folder:
                kept = _kept(folder, contest, left[at])
                with kept.draft() as draft:
                    draft.write_text(_text_of(found, kept.path))
            yield left[at], found
            advance(1)


def compare(
    workers: Workers,
    contest: Contest,
    methods: Sequence[str],
    seeds: int,
    budgets: Sequence[int],
    folder: Path | None = None,
) -> list[dict[str, Any]]:
    """Give a row for each budget and method. Hypervolumes are shares of the true front's.

    Each search's scores are kept in `folder`, and a search that is there is not done again.
    """
    entries = _entries(methods, seeds, budgets)
    if folder:
        check_folder(folder)
    found: dict[tuple[int, int], dict[int, tuple[int, float]]] = defaultdict(dict)
    if not (whole := everything(contest.model).volume(contest.goal())):
        raise OptionError("no design keeps the limits and beats the A100 in the other objectives")
    for (name, seed, own), scores in _all_scores(workers, contest, entries, folder):
        for budget, (better, volume) in zip(own, scores, strict=True):
            found[budget, methods.index(name)][seed] = better, volume / whole
    rows = []
    for (budget, at), by_seed in sorted(found.items()):
        counts, volumes = zip(*(by_seed[seed] for seed in range(seeds)), strict=True)
        rows.append(
            {
                "budget": budget,
                "method": methods[at],
                "seeds": seeds,
                "better": statistics.fmean(counts),
                "better_least": min(counts),
                "hypervolume": statistics.fmean(volumes),
                "error": statistics.stdev(volumes) / seeds**0.5 if seeds > 1 else None,
                "hypervolume_least": min(volumes),
            }
        )
    return rows
