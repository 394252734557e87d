"""The `stuckat dse` commands for experiments on the search itself.

`front` finds the true Pareto front, and `compare` scores the methods of search against it. `map`
shows what the `lumina` method knows of the GPU model. `questions` and `score` benchmark a language
model. `dse.py` adds these commands to the group `stuckat dse`.
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import dse_options, options
from stuckat.cli.output import print_json, print_table
from stuckat.core.errors import CheckFailedError, OptionError, ToolError
from stuckat.core.extras import require_extra
from stuckat.core.reports.spelling import percent

if TYPE_CHECKING:
    from stuckat.dse.gpu.layer import Model
    from stuckat.dse.llm.client import Endpoint
    from stuckat.dse.search.goal import Limits


def _print_rows(rows: list[dict[str, Any]], as_json: bool, **formatters: Any) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        print_table(rows, list(rows[0]), **formatters)


def _performance_limits(limits: tuple[str, ...]) -> "Limits":
    """Read `--at-most` for a command that does not compute the objective `sdc`."""
    from stuckat.dse.search.goal import parse_limits

    bounds = parse_limits(limits)
    if "sdc" in bounds:
        raise OptionError(
            "this command can limit only ttft, tpot and area; `stuckat dse explore` can limit sdc"
        )
    return bounds


@click.command()
@dse_options.limits
@dse_options.with_model
@options.as_json
def front(limits: tuple[str, ...], model: "Model", as_json: bool) -> None:
    """Evaluate all 4,741,632 designs, and list the true Pareto front.

    The Pareto front is the designs that no other beats in every objective. The objectives are the
    time to first token, the time per output token and the area. Only designs that beat the A100 in
    all three are listed. If --at-most limits an objective, a design must be under that limit
    instead of under the A100's figure.

    \b
    Example:
      stuckat dse front --at-most area=80%
    """
    from stuckat.core.workers.progress import print_status
    from stuckat.dse.design.space import A100, SIZES
    from stuckat.dse.research.front import all_designs
    from stuckat.dse.search.goal import Goal

    bounds, designs = _performance_limits(limits), all_designs(model)
    goal = Goal(reference=designs.evaluate(A100).values, limits=bounds)
    rows = [
        {name: result.design[name] for name in SIZES} | result.values
        for result in designs.front(goal)
    ]
    print_status(
        f"{designs.count(goal):,} designs reach the goal, and {len(rows):,} are on the front"
    )
    _print_rows(sorted(rows, key=lambda row: row["ttft_s"]), as_json, area_mm2="{:.1f}".format)


@click.command()
@click.option(
    "--method",
    "methods",
    multiple=True,
    metavar="NAME",
    help="Run this method: lumina, grid, random, walk, hill, nsga2, ants or bayes. `stuckat dse "
    "explore --help` describes them. Repeat it for several.  [default: all]",
)
@click.option(
    "--budget",
    "budgets",
    multiple=True,
    type=click.IntRange(1, 20_000),
    default=(20, 100, 1000),
    metavar="N",
    help="Score each search after this many evaluations. Repeat it for several.  "
    "[default: 20, 100 and 1,000]",
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 1000),
    default=20,
    metavar="N",
    help="Run each method this many times, with different seeds.  [default: 20]",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Save each search's scores in this folder, so that the same command can resume.",
)
@options.force
@dse_options.settings
@dse_options.limits
@dse_options.with_model
@options.jobs
@options.scheduler
@options.as_json
def compare(
    methods: tuple[str, ...],
    budgets: tuple[int, ...],
    seeds: int,
    out: Path | None,
    settings: tuple[str, ...],
    limits: tuple[str, ...],
    model: "Model",
    jobs: int,
    scheduler: str | None,
    as_json: bool,
) -> None:
    """Compare the methods of search, by scoring each against the true Pareto front.

    Every method starts from the same design. "better" counts the designs that a method found which
    beat the A100 in time to first token, time per output token and area. "hypervolume" is the
    volume between those designs and the A100, as a share of that volume for the true front. Both
    are means over the seeds, and "error" is the standard error of the hypervolume. The columns that
    end in "_least" give the worst seed.

    The method bayes takes most of the time, and runs only up to a budget of 100.

    \b
    Example:
      stuckat dse compare --method lumina --method nsga2 --budget 100 --seeds 5
    """
    from stuckat.core.workers.cluster import open_workers
    from stuckat.dse.design.space import A100, PROTECTIONS, parse_design
    from stuckat.dse.research import comparison
    from stuckat.dse.search.methods import METHODS

    start = parse_design(settings, for_search=True)
    if any(start[name] != A100[name] for name in PROTECTIONS):
        raise OptionError(
            "the comparison keeps the A100's protection, so --set may change only sizes"
        )
    contest = comparison.Contest(model=model, start=start, limits=_performance_limits(limits))
    names = list(dict.fromkeys(map(str.lower, methods))) or list(METHODS)
    with open_workers(jobs, scheduler) as workers:
        rows = comparison.compare(workers, contest, names, seeds, sorted(set(budgets)), out)
    shares = dict.fromkeys(("hypervolume", "error", "hypervolume_least"), percent)
    _print_rows(rows, as_json, better="{:.1f}".format, **shares)


@click.command("map")
@dse_options.with_model
@options.as_json
def map_(model: "Model", as_json: bool) -> None:
    """List the parameters that each part of each objective depends on.

    A part is one term of an objective, such as the time spent on main memory. This map is all that
    the lumina method of search knows of the GPU model. Each dependency is found by tracing the
    model's code, and is then confirmed by changing the parameter.

    \b
    Example:
      stuckat dse map --gpu-model roofline
    """
    from stuckat.dse.design.dependency_map import qualitative_map
    from stuckat.dse.design.space import PARAMETERS

    rows = [
        {
            "objective": objective,
            "part": part,
            "parameters": [name for name in PARAMETERS if name in names],
        }
        for (objective, part), names in sorted(qualitative_map(model).items())
    ]
    _print_rows(rows, as_json, parameters=lambda names: ", ".join(names) or "-")


@click.command()
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.jsonl",
    help="Write the questions and their answers to this file.",
)
@options.force
@options.seed
@dse_options.with_model
def questions(out: Path, seed: int, model: "Model") -> None:
    """Write a benchmark of 465 multiple-choice questions about GPU designs.

    The questions ask for a design's bottleneck, for the effect of a change, or for the best of four
    changes. Their answers come from the GPU model. `stuckat dse score` puts them to a language
    model.

    \b
    Example:
      stuckat dse questions --out questions.jsonl
    """
    from stuckat.core.files.outputs import FileKind, OutputFile, has_json_lines
    from stuckat.dse.research.questions import Question, write_questions

    keys = ["version", *(field.name for field in dataclasses.fields(Question))]
    kind = FileKind("a file from `stuckat dse questions`", lambda path: has_json_lines(path, keys))
    output = OutputFile(out, kind, named_by_user=True)
    output.check()
    with output.draft() as draft:
        write_questions(model, seed, draft)
    click.echo(out)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@dse_options.with_llm
@options.as_json
def score(file: Path, llm: "Endpoint | None", as_json: bool) -> None:
    """Score a language model on the questions in FILE.

    FILE comes from `stuckat dse questions`. The command prints the model's accuracy on each kind
    of question, with a 95% interval from "low" to "high".

    A finished reply that names no option counts as wrong, and as "unanswered". A question whose
    reply was cut off, or that got no reply, is left out of the accuracy. If any question is left
    out, the exit status is 1.

    \b
    Example:
      stuckat dse score questions.jsonl --llm http://127.0.0.1:8000/v1 --llm-model NAME
    """
    require_extra("dse", "scipy")
    from stuckat.core.workers.progress import print_status
    from stuckat.dse.research import questions as benchmark

    if llm is None:
        raise OptionError("give --llm and --llm-model; there is no default address")
    all_questions = benchmark.read_questions(file)
    rows = benchmark.score(llm, all_questions)
    if not rows:
        raise ToolError(f"no question got a finished reply; {llm.summary()}")
    print_status(llm.summary())
    _print_rows(rows, as_json, **dict.fromkeys(("accuracy", "low", "high"), percent))
    missing = len(all_questions) - sum(row["questions"] for row in rows)
    if missing:
        raise CheckFailedError(
            f"{missing:,} of {len(all_questions):,} questions got no finished reply. They are "
            "not in these figures, and may be harder than the rest"
        )
