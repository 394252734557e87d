"""`stuckat detect`: statistical detectors on a training log."""

import functools
from dataclasses import replace
from pathlib import Path

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, print_table
from stuckat.core.errors import OptionError
from stuckat.core.extras import require_extra
from stuckat.core.files.outputs import Kind, Output
from stuckat.core.reports.plots import PICTURE_FORMATS, save_picture, was_drawn_by

_LOG_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_COMMAND = "stuckat detect"
_PLOT = Kind(f"a plot from `{_COMMAND}`", functools.partial(was_drawn_by, _COMMAND))


def _clean_logs(paths: tuple[Path, ...], watched: Path) -> list[Path]:
    """A log that is named twice counts once, and the watched one never does."""
    found: dict[Path, Path] = {}
    for path in paths:
        inside = (each for each in path.rglob("*") if each.suffix.lower() in _LOG_SUFFIXES)
        if not (own := sorted(inside) if path.is_dir() else [path]):
            raise OptionError(f"{path} holds no file that ends in {', '.join(_LOG_SUFFIXES)}")
        namesakes = [each for each in own if each.name == watched.name]
        own = namesakes if len(namesakes) > 1 else own  # beside them lie the runs' other files
        found |= {each.resolve(): each for each in own}
    found.pop(watched.resolve(), None)
    if paths and not found:
        raise OptionError("--clean needs other runs than the watched one")
    return list(found.values())


@click.command()
@click.argument("log", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="NAME",
    help="Watch this; may be repeated.  [default: training losses, gradient norms and moments]",
)
@click.option(
    "--detector",
    "detectors",
    multiple=True,
    metavar="NAME",
    help="cusum, bandit, probabilistic_cusum, bound, spike, nan, or published_cusum, _bandit or "
    "_bound; may be repeated.  [default: spike on a loss; cusum and bound on the rest]",
)
@click.option(
    "--clean",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH",
    help="A clean run's log, or a folder of them, to calibrate on; may be repeated.",
)
@click.option(
    "--false-alarm",
    type=float,
    default=0.05,
    show_default=True,
    metavar="X",
    help="The chance of any alarm in a clean run.",
)
@click.option("--step-column", metavar="NAME", help="[default: step or iteration, else the rows]")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if in doubt.")
@click.option(
    "--nan",
    type=click.Choice(["alarm", "gap"]),
    help="What NaN means, and a column that turns empty for good.  "
    "[default: alarm, unless it looks like filler]",
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Plot the columns and their alarms in this .png, .svg or .pdf.",
)
@options.force
@options.as_json
def detect(
    log: Path,
    columns: tuple[str, ...],
    detectors: tuple[str, ...],
    clean: tuple[Path, ...],
    false_alarm: float,
    step_column: str | None,
    decimal: str | None,
    nan: str | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Look for corruption in LOG: CSV, JSON Lines, Parquet or a trainer_state.json.

    The exit code is 1 if there is an alarm. Without --clean the detectors calibrate themselves,
    and the false-alarm rate is an aim and no guarantee.

    \b
    Examples:
      stuckat detect run/log.csv --out alarms.png
      stuckat detect log.jsonl --column grad_norm --detector bandit --clean healthy_runs/
    """
    from stuckat.core.workers.progress import say
    from stuckat.detect.logs.scan import scan
    from stuckat.detect.logs.series import Reading, read_log
    from stuckat.detect.statistics.detector import Detector

    for name in detectors or ["nan"]:
        Detector(name, false_alarm)
    if out:
        if out.suffix[1:].lower() not in PICTURE_FORMATS:
            raise OptionError(f"--out must end in .png, .svg or .pdf, and not as {out.name} does")
        require_extra("study", "matplotlib")
        Output(out, _PLOT, named_by_user=True).check()
    gap = None if nan is None else nan == "gap"
    reading = Reading(
        columns=columns, step_column=step_column, decimal_mark=decimal, nan_is_gap=gap
    )
    watched = read_log(log, reading)
    alike = replace(reading, columns=[each.name for each in watched])
    others = {path: read_log(path, alike) for path in _clean_logs(clean, log)}
    scans = scan(watched, detectors, others, false_alarm)
    counted = watched[0].step_column
    say(f"steps are from {counted!r}" if counted else "no column of steps: rows count from 0")
    rows = [each.row() for each in scans]
    if as_json:
        print_json(rows)
    else:
        print_table(rows, list(rows[0]))
    if out:
        from stuckat.detect.logs.plot import alarms_figure

        with Output(out, _PLOT, named_by_user=True).draft() as draft:
            save_picture(alarms_figure(scans), draft, out.suffix[1:].lower(), _COMMAND)
        say(f"wrote {out}")
    if any(row["alarms"] for row in rows):
        click.get_current_context().exit(1)
