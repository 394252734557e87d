"""The `stuckat dse` commands, which evaluate GPU designs and search for better ones.

`evaluate`, `protect`, `explore` and `report` are here, and the commands for experiments are in
`dse_research.py`. They only read their options and print; the work is in the package `stuckat.dse`.
"""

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

_DESIGNS_SHOWN = 8


@click.group(commands=[compare, front, map_, questions, score])
def dse() -> None:
    """Explore GPU designs by their speed, area and silent corruption.

    "dse" stands for design-space exploration. A design has four objectives, and lower is better in
    each. ttft is the time to first token, and tpot the time per output token, both for one
    transformer layer. area is the die's area. sdc is the risk of a defect that silently harms
    training, as a multiple of the A100's risk.

    \b
    Example:
      stuckat dse explore --budget 100 --at-most area=110% --out search.jsonl
    """


def _describe_parts(parts: Mapping[str, float]) -> str:
    """List the parts' shares, largest first, leaving out those that would round to 0%."""
    total = sum(parts.values()) or 1
    shares = sorted(((amount / total, part) for part, amount in parts.items()), reverse=True)
    return ", ".join(f"{part} {share:.0%}" for share, part in shares if share >= 0.005)


@dse.command()
@dse_options.settings
@dse_options.with_evaluator
@options.as_json
def evaluate(settings: tuple[str, ...], evaluator: "Evaluator", as_json: bool) -> None:
    """Show one design's times, area and risk, and the parts that make up each.

    The design is the A100, with the changes that --set gives. ttft_s is the time to first token,
    and tpot_s the time per output token, both in seconds for one transformer layer. sdc is the risk
    of a defect that silently harms training, as a multiple of the A100's risk.

    \b
    Examples:
      stuckat dse evaluate --set cores=64 --set systolic_dim=32
      stuckat dse evaluate --tp 4 --json
    """
    from stuckat.dse.design.space import parse_design
    from stuckat.dse.gpu.hardware import RETICLE_MM2

    result = evaluator(parse_design(settings))
    if as_json:
        print_json(result.as_data())
        return
    rows = [
        {"objective": name, "value": value, "parts": _describe_parts(result.parts[name])}
        for name, value in result.values.items()
    ]
    print_table(rows, list(rows[0]), value="{:.4g}".format)
    low, high = result.sdc_interval
    click.echo("\nThe times to first token and per output token are in seconds, for one layer.")
    click.echo("sdc is the risk of harmful silent corruption, as a multiple of the A100's.")
    click.echo(f"Its 95% interval is {low:.3g} to {high:.3g}.")
    if result.extrapolated:
        click.echo(
            "It is extrapolated from RTL that is smaller than these parts, by these factors:"
        )
        factors = (f"{part} {factor:,.0f}" for part, factor in result.extrapolated.items())
        click.echo(f"  {'; '.join(factors)}")
    if not result.as_data()["fits_reticle"]:
        click.echo(
            f"This design does not fit the reticle, which limits a die to {RETICLE_MM2:.0f} mm²."
        )


def _shares_of_a100(result: "Evaluation", reference: Mapping[str, float]) -> dict[str, Any]:
    """Give a design's figures as cells of a table, in percent of the A100's in `reference`."""
    from stuckat.dse.search.goal import SHORT_NAMES

    shares = {
        SHORT_NAMES[name]: f"{value / reference[name]:.1%}" for name, value in result.values.items()
    }
    return shares | {"sdc_interval": "{:.1%} to {:.1%}".format(*result.sdc_interval)}


def _print_designs(rows: Sequence[Mapping[str, Any]]) -> None:
    print_table(rows, list(rows[0]))
    click.echo(
        "\nEach figure is a share of the A100's, and lower is better. ttft is the time to first\n"
        "token, and tpot the time per output token. sdc is the risk of harmful silent corruption,\n"
        "with its 95% interval; it is extrapolated from far smaller RTL. The protection\n"
        '"checksums" means an extra matmul with a known answer, and checksums on a sample of\n'
        "the real matmuls. These find only permanent faults."
    )


@dse.command()
@dse_options.settings
@dse_options.limits
@dse_options.with_evaluator
@options.as_json
def protect(
    settings: tuple[str, ...], limits: tuple[str, ...], evaluator: "Evaluator", as_json: bool
) -> None:
    """Find the cheapest ways to protect one design against silent corruption.

    The command tries every combination of parity, SECDED (an error-correcting code), checksums and
    duplication on the design that --set gives. Of those that meet the limits from --at-most, it
    lists the ones that no other beats in every objective, with the smallest area first. The exit
    status is 1 if none meets the limits.

    \b
    Example:
      stuckat dse protect --set systolic_dim=32 --at-most sdc=20%
    """
    from stuckat.dse.design.protection import cheapest_protections
    from stuckat.dse.design.space import A100, PROTECTIONS, parse_design
    from stuckat.dse.search.goal import parse_limits

    design, bounds, reference = parse_design(settings), parse_limits(limits), evaluator(A100).values
    results = cheapest_protections(evaluator, design, reference, bounds)
    if not results:
        raise CheckFailedError("no protection of this design meets the limits and fits the reticle")
    if as_json:
        print_json([result.as_data() for result in results])
        return
    rows = []
    for result in results:
        choices = {name.removeprefix("protect_"): result.design[name] for name in PROTECTIONS}
        rows.append(choices | _shares_of_a100(result, reference))
    _print_designs(rows)


@dse.command()
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.jsonl",
    help="Log each evaluation as one line of this file. If the file already holds the same search, "
    "that search resumes.",
)
@options.force
@click.option(
    "--budget",
    type=click.IntRange(1, 20_000),
    default=100,
    metavar="N",
    help="Evaluate this many designs in all, including the start and any that are already in "
    "the log.  [default: 100]",
)
@click.option(
    "--method",
    default="lumina",
    metavar="NAME",
    help="Search with this method. lumina reasons from each design's bottlenecks. The baselines "
    "are grid, random, walk (a random walk), hill (hill climbing), nsga2 (a genetic algorithm), "
    "ants (an ant colony) and bayes (Bayesian optimisation).  [default: lumina]",
)
@options.seed
@click.option(
    "--protection",
    is_flag=True,
    help="Also choose how each part of the GPU is protected against faults, and lower the risk of "
    "silent corruption (sdc) as a fourth objective.",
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
    """Search for designs that beat the A100, and print the best.

    The search starts from the A100, with the changes that --set gives. It lowers the time to first
    token, the time per output token and the area.

    You can stop it at any time. The same command resumes it, and a larger --budget extends it,
    except with the methods grid and nsga2. A resumed search first repeats one logged evaluation,
    and stops if the simulator now gives other figures.

    With --llm, a language model chooses which of the most promising designs to try next. The exit
    status is then 1 if the model was asked, but never gave a usable answer.

    \b
    Examples:
      stuckat dse explore --budget 20 --out search.jsonl
      stuckat dse explore --protection --at-most area=110% --at-most sdc=25% --out safe.jsonl
    """
    from stuckat.core.workers.progress import print_status
    from stuckat.dse.design.space import A100, describe_changes, parse_design
    from stuckat.dse.llm.replies import ANSWERED
    from stuckat.dse.search import exploration
    from stuckat.dse.search.goal import parse_limits

    search = exploration.Exploration(
        evaluator=evaluator,
        method=method.lower(),
        seed=seed,
        start=parse_design(settings, for_search=True),
        limits=parse_limits(limits),
        protection=protection,
        llm_model=click.get_current_context().params["llm_model"],
    )
    trajectory = exploration.explore(search, budget, out, llm)
    goal = exploration.goal_of(trajectory)
    best = exploration.best_designs(trajectory, _DESIGNS_SHOWN)
    better_count = sum(goal.is_better(step.result) for step in trajectory.steps)
    if llm:
        print_status(llm.summary())
    print_status(f"{better_count:,} of {len(trajectory.steps):,} designs beat the A100")
    if as_json:
        print_json([{"evaluation": step.number, **step.result.as_data()} for step in best])
    elif best:
        _print_designs(
            [
                {"evaluation": step.number, **_shares_of_a100(step.result, goal.reference)}
                | {"changes": describe_changes(step.result.design, A100) or "none"}
                for step in best
            ]
        )
    else:
        print_status("No evaluated design meets the limits.")
    llm_outcomes = [step.move.llm for step in trajectory.steps if step.move.llm]
    if llm_outcomes and ANSWERED not in llm_outcomes:
        raise CheckFailedError(
            f"the LLM chose none of the {len(llm_outcomes):,} moves that it was meant to choose, "
            f"so the search in {out} followed the built-in rules alone"
        )


@dse.command()
@click.argument("log", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.html",
    help="Write the report to this file.  [default: LOG, with the suffix .html]",
)
@options.force
def report(log: Path, out: Path | None) -> None:
    """Write a report on a search, as one HTML file.

    LOG is the file that `stuckat dse explore` wrote. The report shows the best designs, the Pareto
    front, and the reason for each step. Nothing is evaluated again.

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
