"""The `stuckat dse` commands that judge a method of search, or a language model."""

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


def _print(rows: list[dict[str, Any]], as_json: bool, **spellings: Any) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        print_table(rows, list(rows[0]), **spellings)


def _performance_limits(limits: tuple[str, ...]) -> "Limits":
    from stuckat.dse.search.goal import limits_from

    if "sdc" in (bounds := limits_from(limits)):
        raise OptionError("this command has only ttft, tpot and area; `explore` can limit sdc")
    return bounds


@click.command()
@dse_options.limits
@dse_options.with_model
@options.as_json
def front(limits: tuple[str, ...], model: "Model", as_json: bool) -> None:
    """Evaluate all 4,741,632 designs, and list the true front of those that beat the A100.

    With --at-most, a design needs only to keep that in its objective.

    \b
    Example:
      stuckat dse front --at-most area=80%
    """
    from stuckat.core.workers.progress import say
    from stuckat.dse.design.space import A100, SIZES
    from stuckat.dse.research.front import everything
    from stuckat.dse.search.goal import Goal

    bounds, whole = _performance_limits(limits), everything(model)
    goal = Goal(reference=whole.evaluate(A100).values, limits=bounds)
    rows = [{name: e.design[name] for name in SIZES} | e.values for e in whole.front(goal)]
    say(f"{whole.count(goal):,} designs reach the goal, and {len(rows):,} are on its front")
    _print(sorted(rows, key=lambda row: row["ttft_s"]), as_json, area_mm2="{:.1f}".format)


@click.command()
@click.option(
    "--method",
    "methods",
    multiple=True,
    metavar="NAME",
    help="Run this method; may be repeated.  [default: all]",
)
@click.option(
    "--budget",
    "budgets",
    multiple=True,
    type=click.IntRange(1, 20_000),
    default=(20, 100, 1000),
    metavar="N",
    help="Score after so many evaluations; may be repeated.  [default: 20, 100 and 1,000]",
)
@click.option(
    "--seeds",
    type=click.IntRange(1, 1000),
    default=20,
    metavar="N",
    help="Searches for each method and budget.  [default: 20]",
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Keep each search's scores here, so that the same command resumes.",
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
    """Run every method from the same design, and score each against the true front.

    `better` counts the designs that beat the A100 in all three objectives, and `hypervolume` is a
    share of the true front's. Both are means over the seeds. Most of the time goes to bayes.

    \b
    Example:
      stuckat dse compare --method lumina --method nsga2 --budget 100 --seeds 5
    """
    from stuckat.core.workers.cluster import open_workers
    from stuckat.dse.design.space import A100, PROTECTIONS, design_from
    from stuckat.dse.research import comparison
    from stuckat.dse.search.methods import METHODS

    start = design_from(settings, listed=True)
    if any(start[name] != A100[name] for name in PROTECTIONS):
        raise OptionError("the methods are compared with the A100's protection; set only sizes")
    contest = comparison.Contest(model=model, start=start, limits=_performance_limits(limits))
    names = list(dict.fromkeys(map(str.lower, methods))) or list(METHODS)
    with open_workers(jobs, scheduler) as workers:
        rows = comparison.compare(workers, contest, names, seeds, sorted(set(budgets)), out)
    shares = dict.fromkeys(("hypervolume", "error", "hypervolume_least"), percent)
    _print(rows, as_json, better="{:.1f}".format, **shares)


@click.command("map")
@dse_options.with_model
@options.as_json
def map_(model: "Model", as_json: bool) -> None:
    """List the parameters that each part of each objective depends on.

    This is all that the explorer knows of the model. Each edge is traced through the model's code,
    and then tested by changing the parameter.

    \b
    Example:
      stuckat dse map --gpu-model roofline
    """
    from stuckat.dse.design.space import VALUES
    from stuckat.dse.design.structure import qualitative_map

    rows = [
        {"objective": objective, "part": part, "parameters": [e for e in VALUES if e in names]}
        for (objective, part), names in sorted(qualitative_map(model).items())
    ]
    _print(rows, as_json, parameters=lambda names: ", ".join(names) or "-")


@click.command()
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.jsonl",
    help="Write the questions and their answers here.",
)
@options.force
@options.seed
@dse_options.with_model
def questions(out: Path, seed: int, model: "Model") -> None:
    """Write 465 multiple-choice questions on bottlenecks, prediction and tuning.

    \b
    Example:
      stuckat dse questions --out questions.jsonl
    """
    from stuckat.core.files.outputs import Kind, Output, has_json_lines
    from stuckat.dse.research.questions import Question, write_questions

    keys = ["version", *(field.name for field in dataclasses.fields(Question))]
    kind = Kind("a file from `stuckat dse questions`", lambda path: has_json_lines(path, keys))
    (output := Output(out, kind, named_by_user=True)).check()
    with output.draft() as draft:
        write_questions(model, seed, draft)
    click.echo(out)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@dse_options.with_llm
@options.as_json
def score(file: Path, llm: "Endpoint | None", as_json: bool) -> None:
    """Put the questions of FILE to a language model, and give its accuracy, with a 95% interval.

    A finished reply that names no option counts as wrong. A question whose reply was cut off, or
    that got no reply, is left out, and the exit code is then 1.

    \b
    Example:
      stuckat dse score questions.jsonl --llm http://127.0.0.1:8000/v1 --llm-model NAME
    """
    require_extra("dse", "scipy")
    from stuckat.core.workers.progress import say
    from stuckat.dse.research import questions as benchmark

    if llm is None:
        raise OptionError("give --llm and --llm-model; there is no default address")
    if not (rows := benchmark.score(llm, asked := benchmark.read_questions(file))):
        raise ToolError(f"no question got a finished reply; {llm.summary()}")
    say(llm.summary())
    _print(rows, as_json, **dict.fromkeys(("accuracy", "low", "high"), percent))
    if missing := len(asked) - sum(row["questions"] for row in rows):
        raise CheckFailedError(
            f"{missing:,} of {len(asked):,} questions got no finished reply. They are not in these "
            "figures, and may be harder than the rest"
        )
