"""`stuckat detect`: run statistical detectors on a training log.

This module parses the options and prints the results. `detect/logs/` does the work.
"""

import functools
from dataclasses import replace
from pathlib import Path

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, print_table
from stuckat.core.errors import OptionError
from stuckat.core.extras import require_extra
from stuckat.core.files.outputs import FileKind, OutputFile
from stuckat.core.reports.plots import PICTURE_FORMATS, save_picture, was_drawn_by

_LOG_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
_COMMAND = "stuckat detect"
_PLOT = FileKind(f"a plot from `{_COMMAND}`", functools.partial(was_drawn_by, _COMMAND))


def _clean_logs(paths: tuple[Path, ...], watched: Path) -> list[Path]:
    """List each log that `--clean` names once, leaving out `watched`, the log being checked."""
    logs: dict[Path, Path] = {}  # Keyed by the resolved path.
    for path in paths:
        files = [path]
        if path.is_dir():
            files = sorted(file for file in path.rglob("*") if file.suffix.lower() in _LOG_SUFFIXES)
        if not files:
            raise OptionError(f"{path} holds no file that ends in {', '.join(_LOG_SUFFIXES)}")
        # If several files have the watched log's name, each run has a folder of its own. The other
        # files there, such as a config.json, are then not logs.
        same_name = [file for file in files if file.name == watched.name]
        if len(same_name) > 1:
            files = same_name
        logs |= {file.resolve(): file for file in files}
    logs.pop(watched.resolve(), None)
    if paths and not logs:
        raise OptionError("--clean needs logs of other runs than the one being checked")
    return list(logs.values())


@click.command()
@click.argument("log", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="NAME",
    help="A column to check; may be repeated.  "
    "[default: those named like a training loss, a gradient norm or an optimizer's moment]",
)
@click.option(
    "--detector",
    "detectors",
    multiple=True,
    metavar="NAME",
    help="A statistic to run on each column; may be repeated. cusum, bandit and "
    "probabilistic_cusum find a lasting change; bound finds one value that is far off; spike finds "
    "one that is far too high; nan finds only NaN and Inf. published_cusum, published_bandit and "
    "published_bound are from Zhang, Zhang and Yan (2025), for comparison.  "
    "[default: spike on a loss; cusum and bound on other columns]",
)
@click.option(
    "--clean",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH",
    help="The log of a fault-free run, or a folder of such logs, from which to set the thresholds; "
    "may be repeated. A false-alarm rate of 0.05 needs 19 logs.",
)
@click.option(
    "--false-alarm",
    type=float,
    default=0.05,
    show_default=True,
    metavar="X",
    help="The accepted chance of any alarm in a whole fault-free run, over all columns together.",
)
@click.option(
    "--step-column",
    metavar="NAME",
    help="The column that numbers the steps.  "
    "[default: one named like step or iteration; without one, rows count from 0]",
)
@click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The decimal mark, for a log in which 1,234 could be read either way.",
)
@click.option(
    "--nan",
    type=click.Choice(["alarm", "gap"]),
    help="Whether a NaN, or a column that stays empty to the end, is an alarm or only a gap in "
    "the log.  [default: alarm; but you must choose if most rows are NaN]",
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Plot the columns and their alarms to this .png, .svg or .pdf file.",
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
    """Look for signs of corruption in a training log.

    LOG is a CSV, JSON Lines or Parquet file, or a trainer_state.json. The command prints the first
    alarm of each detector on each column, and exits with 1 if there is any.

    Without --clean, the detectors set their own thresholds from the log. They then aim at the
    false-alarm rate, but cannot guarantee it.

    \b
    Examples:
      stuckat detect run/log.csv --out alarms.png
      stuckat detect log.jsonl --column grad_norm --detector bandit --clean healthy_runs/
    """
    from stuckat.core.workers.progress import print_status
    from stuckat.detect.logs.scan import scan_log
    from stuckat.detect.logs.series import LogOptions, read_log
    from stuckat.detect.statistics.detector import Detector

    # The constructor checks the name and the false-alarm rate, so call it before any log is read.
    for name in detectors or ["nan"]:
        Detector(name, false_alarm)
    if out:
        if out.suffix[1:].lower() not in PICTURE_FORMATS:
            raise OptionError(f"--out must end in .png, .svg or .pdf, which {out.name} does not")
        require_extra("study", "matplotlib")
        OutputFile(out, _PLOT, named_by_user=True).check()
    nan_is_gap = None if nan is None else nan == "gap"
    log_options = LogOptions(
        columns=columns, step_column=step_column, decimal_mark=decimal, nan_is_gap=nan_is_gap
    )
    watched = read_log(log, log_options)
    same_columns = replace(log_options, columns=[series.name for series in watched])
    clean_series = {path: read_log(path, same_columns) for path in _clean_logs(clean, log)}
    scans = scan_log(watched, detectors, clean_series, false_alarm)
    if watched[0].step_column:
        print_status(f"steps are numbered by the column {watched[0].step_column!r}")
    else:
        print_status("the log has no column of steps, so its rows are numbered from 0")
    rows = [scan.row() for scan in scans]
    if as_json:
        print_json(rows)
    else:
        print_table(rows, list(rows[0]))
    if out:
        from stuckat.detect.logs.plot import alarms_figure

        with OutputFile(out, _PLOT, named_by_user=True).draft() as draft:
            save_picture(alarms_figure(scans), draft, out.suffix[1:].lower(), _COMMAND)
        print_status(f"wrote {out}")
    if any(row["alarms"] for row in rows):
        click.get_current_context().exit(1)
