"""`stuckat dse`: evaluate GPU designs, and search for better ones."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import dse_options, options
from stuckat.cli.dse_research import compare, front, map_, questions, score
from stuckat.cli.output import print_json, print_table
from stuckat.core.errors import CheckFailedError
from stuckat.core.extras import require_extra

if TYPE_CHECKING:
    from stuckat.dse.design.evaluation import Evaluation
    from stuckat.dse.design.evaluator import Evaluator
    from stuckat.dse.llm.client import Endpoint

_SHOWN = 8  # designs


@click.group(commands=[compare, front, map_, questions, score])
def dse() -> None:
    """Explore GPU designs: latency, area, and silent corruption.

    \b
    Example:
      stuckat dse explore --budget 100 --at-most area=110% --out search.jsonl
    """


def _largest(parts: Mapping[str, float]) -> str:
    shares = sorted(((each / (sum(parts.values()) or 1), key) for key, each in parts.items()))
    return ", ".join(f"{key} {share:.0%}" for share, key in reversed(shares) if share >= 0.005)


@dse.command()
@dse_options.settings
@dse_options.with_evaluator
@options.as_json
def evaluate(settings: tuple[str, ...], evaluator: "Evaluator", as_json: bool) -> None:
    """Give one design's times, area and silent corruption, and where each goes.

    The times are those of one transformer layer. `sdc` is relative to the A100.

    \b
    Examples:
      stuckat dse evaluate --set cores=64 --set systolic_dim=32
      stuckat dse evaluate --tp 4 --json
    """
    from stuckat.dse.design.space import design_from
    from stuckat.dse.gpu.hardware import RETICLE_MM2

    found = evaluator(design_from(settings))
    if as_json:
        print_json(found.as_data())
        return
    rows = [
        {"objective": name, "value": value, "parts": _largest(found.parts[name])}
        for name, value in found.values.items()
    ]
    print_table(rows, list(rows[0]), value="{:.4g}".format)
    low, high = found.sdc_interval
    click.echo(f"\nsdc is relative to the A100; its 95% interval is {low:.3g} to {high:.3g}.")
    if factors := ", ".join(f"{part} {each:,.0f}" for part, each in found.extrapolated.items()):
        click.echo(f"It is extrapolated to so many times the RTL's size: {factors}.")
    if not found.as_data()["fits_reticle"]:
        click.echo(f"This design does not fit the reticle, of {RETICLE_MM2:.0f} mm².")


def _shares(found: "Evaluation", reference: Mapping[str, float]) -> dict[str, Any]:
    from stuckat.dse.search.goal import SHORT

    shares = {SHORT[name]: f"{each / reference[name]:.1%}" for name, each in found.values.items()}
    return shares | {"sdc_interval": "{:.1%} to {:.1%}".format(*found.sdc_interval)}


def _print_designs(rows: Sequence[Mapping[str, Any]]) -> None:
    print_table(rows, list(rows[0]))
    click.echo("\nFigures are shares of the A100's. sdc is extrapolated from far smaller RTL.")
    click.echo("checksums are a probe and a sampled checksum, which find permanent faults only.")


@dse.command()
@dse_options.settings
@dse_options.limits
@dse_options.with_evaluator
@options.as_json
def protect(
    settings: tuple[str, ...], limits: tuple[str, ...], evaluator: "Evaluator", as_json: bool
) -> None:
    """Try every protection of one design, and list the best, the smallest first.

    The exit code is 1 if none keeps the limits.

    \b
    Example:
      stuckat dse protect --set systolic_dim=32 --at-most sdc=20%
    """
    from stuckat.dse.design.protection import cheapest_protections
    from stuckat.dse.design.space import A100, PROTECTIONS, design_from
    from stuckat.dse.search.goal import limits_from

    design, bounds, reference = design_from(settings), limits_from(limits), evaluator(A100).values
    if not (found := cheapest_protections(evaluator, design, reference, bounds)):
        raise CheckFailedError("no protection of this design keeps the limits and the reticle")
    if as_json:
        print_json([each.as_data() for each in found])
        return
    _print_designs(
        [
            {name.removeprefix("protect_"): each.design[name] for name in PROTECTIONS}
            | _shares(each, reference)
            for each in found
        ]
    )


@dse.command()
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.jsonl",
    help="The log, with a line an evaluation: a new file, or this search's own, to resume it.",
)
@options.force
@click.option(
    "--budget",
    type=click.IntRange(1, 20_000),
    default=100,
    metavar="N",
    help="Evaluations in all, the start and the probes included.  [default: 100]",
)
@click.option(
    "--method",
    default="lumina",
    metavar="NAME",
    help="lumina (the default), grid, random, walk, hill, nsga2, ants or bayes.",
)
@options.seed
@click.option(
    "--protection", is_flag=True, help="Choose the protection too, and lower sdc as well."
)
@dse_options.settings
@dse_options.limits
@dse_options.with_evaluator
@dse_options.with_llm
@options.as_json
def explore(
    out: Path,
    budget: int,
    method: str,
    seed: int,
    protection: bool,
    settings: tuple[str, ...],
    limits: tuple[str, ...],
    evaluator: "Evaluator",
    llm: "Endpoint | None",
    as_json: bool,
) -> None:
    """Search for designs that beat the A100, from the one that --set gives, and print the best.

    Stop it at any time: the same command resumes, and a larger --budget goes on. It first repeats
    one evaluation, and stops if the simulator has changed. With --llm, the exit code is 1 if the
    language model chose none of the moves.

    \b
    Examples:
      stuckat dse explore --budget 20 --out search.jsonl
      stuckat dse explore --protection --at-most area=110% --at-most sdc=25% --out safe.jsonl
    """
    from stuckat.core.workers.progress import say
    from stuckat.dse.design.space import A100, changes, design_from
    from stuckat.dse.llm.replies import ANSWERED
    from stuckat.dse.search import exploration
    from stuckat.dse.search.goal import limits_from

    own = exploration.Exploration(
        evaluator=evaluator,
        method=method.lower(),
        seed=seed,
        start=design_from(settings, listed=True),
        limits=limits_from(limits),
        protection=protection,
        llm_model=click.get_current_context().params["llm_model"],
    )
    trajectory = exploration.explore(own, budget, out, llm)
    goal, best = exploration.goal_of(trajectory), exploration.best_designs(trajectory, _SHOWN)
    better = sum(goal.is_better(each.result) for each in trajectory.steps)
    if llm:
        say(llm.summary())
    say(f"{better:,} of {len(trajectory.steps):,} designs beat the A100")
    if as_json:
        print_json([{"evaluation": each.number, **each.result.as_data()} for each in best])
    elif best:
        _print_designs(
            [
                {"evaluation": each.number, **_shares(each.result, goal.reference)}
                | {"changes": changes(each.result.design, A100) or "none"}
                for each in best
            ]
        )
    else:
        say("No design keeps the limits.")
    asked = [step.move.llm for step in trajectory.steps if step.move.llm]
    if asked and ANSWERED not in asked:
        raise CheckFailedError(
            f"the LLM chose none of the {len(asked):,} moves that were its to choose, so {out} "
            "holds a search by the rules alone"
        )


@dse.command()
@click.argument("log", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="[default: LOG, ending in .html]",
)
@options.force
def report(log: Path, out: Path | None) -> None:
    """Write a search's front, trajectory and best designs as one HTML file.

    \b
    Example:
      stuckat dse report search.jsonl
    """
    require_extra("dse", "scipy", "moocore", "jinja2", "matplotlib")
    from stuckat.dse.report import REPORT, write_report
    from stuckat.dse.search.trajectory import read_trajectory

    output = REPORT.output(out or log.with_suffix(".html"), named_by_user=out is not None)
    output.check()
    write_report(read_trajectory(log), output)
    click.echo(output.path)
