"""`stuckat detect`: run statistical detectors on a training log.

This module parses the options and prints the results. `detect/logs/` does the work.
"""

import functools
from dataclasses import replace
from pathlib import Path

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, print_table
from stuckat.core.errors import OptionError, join_names
from stuckat.core.extras import require_extra
from stuckat.core.files.outputs import FileKind, OutputFile
from stuckat.core.reports.plots import PICTURE_FORMATS, save_picture, was_drawn_by
from stuckat.core.terminal import printable

_COMMAND = "stuckat detect"
_PLOT = FileKind(f"a plot from `{_COMMAND}`", functools.partial(was_drawn_by, _COMMAND))


@click.command()
@click.argument("log", type=click.Path(exists=True, path_type=Path))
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
    "one that is far too high; rise finds a loss that goes up and stays; nan finds only NaN and "
    "Inf. published_cusum, published_bandit and published_bound are from Zhang, Zhang and Yan "
    "(2025), for comparison.  "
    "[default: spike on a loss, and without --clean rise too; cusum and bound on other columns]",
)
@click.option(
    "--clean",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH",
    help="The log or the folder of a fault-free run, or a folder of such runs, from which to set "
    "the thresholds; may be repeated. A false-alarm rate of 0.05 needs 19 logs.",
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
    "the log.  [default: alarm, except in a step that a loss scaler skipped; you must choose if "
    "most rows are NaN]",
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

    LOG is a CSV, JSON Lines or Parquet file; a TensorBoard event file, or a folder of them; a
    Hugging Face Trainer's output folder or trainer_state.json; or the text that Megatron-LM,
    torchtitan or Trainer printed. The command prints the first alarm of each detector on each
    column, and exits with 1 if there is any.

    Without --clean, the detectors set their own thresholds from the log. They then aim at the
    false-alarm rate, but cannot guarantee it.

    \b
    Examples:
      stuckat detect run/log.csv --out alarms.png
      stuckat detect slurm-1234.out
      stuckat detect log.jsonl --column grad_norm --detector bandit --clean healthy_runs/
    """
    from stuckat.core.workers.progress import print_status, progress, without_bars
    from stuckat.detect.logs.folders import find_clean_logs, find_log
    from stuckat.detect.logs.scan import detector_named, scan_log
    from stuckat.detect.logs.series import LogOptions, read_log

    # Check the names and the false-alarm rate before any log is read.
    for name in detectors or ["nan"]:
        detector_named(name, false_alarm)
    if out:
        if out.suffix[1:].lower() not in PICTURE_FORMATS:
            raise OptionError(f"--out must end in .png, .svg or .pdf, which {out.name} does not")
        require_extra("study", "matplotlib")
        OutputFile(out, _PLOT, named_by_user=True).check()
    nan_is_gap = None if nan is None else nan == "gap"
    log_options = LogOptions(
        columns=columns, step_column=step_column, decimal_mark=decimal, nan_is_gap=nan_is_gap
    )
    run = find_log(log)
    clean_runs = find_clean_logs(clean, run)
    if log.is_dir():
        print_status(f"reading {join_names([str(file) for file in run.files], 5)}")
    watched = read_log(run, log_options)
    same_columns = replace(log_options, columns=[series.name for series in watched])
    clean_series = {}
    if clean_runs:
        title = f"reading {len(clean_runs):,} clean logs"
        with progress(title, len(clean_runs)) as advance, without_bars():
            for clean_run in clean_runs:
                clean_series[clean_run.path] = read_log(clean_run, same_columns)
                advance(1)
    scans = scan_log(watched, detectors, clean_series, false_alarm)
    if watched[0].step_column:
        print_status(f"steps are numbered by the log's {watched[0].step_column!r}")
    else:
        print_status("the log has no column of steps, so its rows are numbered from 0")
    rows = [scan.row() for scan in scans]
    if as_json:
        print_json(rows)
    else:
        print_table(rows, list(rows[0]), column=printable)
    if out:
        from stuckat.detect.logs.plot import alarms_figure

        with OutputFile(out, _PLOT, named_by_user=True).draft() as draft:
            save_picture(alarms_figure(scans), draft, out.suffix[1:].lower(), _COMMAND)
        print_status(f"wrote {out}")
    if any(row["alarms"] for row in rows):
        click.get_current_context().exit(1)
