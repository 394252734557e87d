"""`stuckat detect` on logs with empty cells, which may mean NaN or that nothing was logged.

Each log is built here, so the right answer is known. A run that diverges at step 120 must alarm at
that step however its NaNs were written, and a healthy but sparse log must never alarm.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stuckat.detect.logs.series import LogOptions, read_log
from support import run

LOSSES = np.random.default_rng(0).normal(2, 0.02, 200).round(4).tolist()


def training(end=200, nan_from=200, every=1):
    """Return the records of a run whose loss is logged as None from the step `nan_from`."""
    return [
        {"step": step, "loss": LOSSES[step] if step < nan_from else None, "lr": 0.1}
        for step in range(0, end, every)
    ]


def names_in(records):
    return list(dict.fromkeys(name for record in records for name in record))


def csv_of(records, names=None, empty=""):
    names = names or names_in(records)
    rows = ([record.get(name) for name in names] for record in records)
    lines = (",".join(empty if cell is None else str(cell) for cell in row) for row in rows)
    return "".join(f"{line}\n" for line in (",".join(names), *lines))


def jsonl_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parquet_of(records):
    columns = {name: [record.get(name) for record in records] for name in names_in(records)}
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()


def lightning(nan_from=200):
    """Return records as Lightning logs them, with separate rows for each kind of value."""
    records = []
    for record in training(nan_from=nan_from, every=2):
        step = {"step": record["step"]}
        records += [step | {"lr-Adam": 0.1}, step | {"epoch": 0, "train_loss": record["loss"]}]
        if record["step"] % 50 == 0:
            records.append(step | {"epoch": 0, "val_loss": 2.0})
    return [*records, {"step": 200, "lr-Adam": 0.1}, {"step": 200, "epoch": 1, "test_loss": 2.0}]


def first_alarm(tmp_path, content, *options):
    """Save a log, run the `nan` detector on it, and return the step of the first alarm or None."""
    path = tmp_path / "log"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    result = run("detect", path, "--json", "--detector", "nan", *options)
    assert result.exit_code != 2, result.stderr
    alarms = [row["first_alarm"] for row in json.loads(result.stdout) if row["alarms"]]
    assert result.exit_code == bool(alarms)
    return min(alarms, default=None)


DIVERGED = training(nan_from=120)
# Ways of logging a run whose loss is NaN from step 120, in which each NaN became an empty cell.
DIVERGED_LOGS = {
    "csv": csv_of(DIVERGED),
    "NA": csv_of(DIVERGED, empty="NA"),
    "newest first": csv_of(DIVERGED[::-1]),
    "no step": csv_of(
        [row | {"grad_norm": row["loss"]} for row in DIVERGED], ["loss", "grad_norm"]
    ),
    "one column": csv_of(DIVERGED, ["loss"], empty='""'),
    "stopped at once": csv_of(DIVERGED[:121]),
    "still being written": csv_of(DIVERGED) + "200,",
    "another loss goes on": csv_of([record | {"z_loss": 0.5} for record in DIVERGED]),
    "a column began lately": csv_of(
        [row | {"beta": 1} if row["step"] > 99 else row for row in DIVERGED]
    ),
    "every tenth step": csv_of(training(nan_from=120, every=10)),
    "every tenth row": csv_of(
        [row | {"loss": None} if row["step"] % 10 else row for row in DIVERGED]
    ),
    "lightning": csv_of(lightning(nan_from=120)),
    "null": jsonl_of(DIVERGED),
    "parquet": parquet_of(DIVERGED),
}


@pytest.mark.parametrize("name", DIVERGED_LOGS)
def test_a_loss_that_stays_empty_to_the_end_alarms_at_its_first_missing_step(tmp_path, name):
    assert first_alarm(tmp_path, DIVERGED_LOGS[name]) == 120
    assert first_alarm(tmp_path, DIVERGED_LOGS[name], "--nan", "gap") is None


def test_a_run_that_diverges_in_its_first_update_alarms(tmp_path):
    assert first_alarm(tmp_path, csv_of(training(nan_from=1))) == 1


def test_an_empty_loss_alarms_by_default_and_its_log_is_refused_as_a_clean_run(tmp_path):
    diverged, healthy = tmp_path / "diverged.csv", tmp_path / "healthy.csv"
    diverged.write_text(csv_of(DIVERGED))
    result = run("detect", diverged, "--json")
    row, _ = json.loads(result.stdout)
    assert (result.exit_code, row["first_alarm"]) == (1, 120)
    assert row["note"].startswith("empty from step 120")
    healthy.write_text(csv_of(training()))
    assert "is not a clean run" in run("detect", healthy, "--clean", diverged).stderr


@pytest.mark.parametrize("note", ['"saved\n"', '"a table:\n,,\nends"'], ids=["quote", "commas"])
def test_a_line_within_a_quoted_cell_is_not_counted_as_an_empty_row(tmp_path, note):
    records = [record | {"note": note} for record in DIVERGED]
    assert first_alarm(tmp_path, csv_of(records, ["loss", "lr", "note"])) == 120


def test_a_last_row_of_several_lines_is_unfinished_until_it_has_its_line_end(tmp_path):
    records = [record | {"note": "ok"} for record in training()]
    unfinished = csv_of(records, ["step", "lr", "note", "loss"]) + '200,0.1,"two\nlines",'
    assert first_alarm(tmp_path, unfinished) is None
    assert first_alarm(tmp_path, unfinished + "\n") == 200


# The last record of a Hugging Face Trainer's log, which has no `loss`.
SUMMARY = {"step": 200, "train_runtime": 9.5, "train_loss": 2.0}
# Logs of healthy runs, which have empty cells for some reason other than a NaN.
HEALTHY_LOGS = {
    "summary": csv_of([*training(), SUMMARY]),
    "summary in parquet": parquet_of([*training(), SUMMARY]),
    "summary without steps": csv_of([*training(), SUMMARY], ["loss", "lr", "train_runtime"]),
    "summary without its columns": csv_of([*training(), SUMMARY], ["step", "loss", "lr"]),
    "summary with nothing left": csv_of([*training(), SUMMARY], ["loss", "lr"]),
    "last step not due": csv_of([*training(every=10), {"step": 195, "lr": 0.1}]),
    "lightning": csv_of(lightning()),
    "still being written": csv_of(training()) + "200,",
    "still being written, in UTF-16": (csv_of(training()) + "200").encode("utf-16"),
    "a spreadsheet's empty rows": csv_of(training()) + ",,\n" * 9,
    "blank lines": csv_of(training(), ["loss"]) + "\n\n",
    "no such key": jsonl_of([*training(), {"step": 200, "lr": 0.1}]),
    "a part of the loss ends": csv_of(
        [record | {"aux_loss": 0.5 if record["step"] < 90 else None} for record in training()]
    ),
    "a shorter run beside it": csv_of(
        [{"Step": row["step"], "a - loss": row["loss"], "b - loss": 2.0} for row in DIVERGED]
    ),
}


@pytest.mark.parametrize("name", HEALTHY_LOGS)
def test_empty_cells_in_a_healthy_but_sparse_log_raise_no_alarm(tmp_path, name):
    assert first_alarm(tmp_path, HEALTHY_LOGS[name]) is None


@given(st.integers(1, 60), st.integers(0, 59), st.integers(60, 200), st.booleans(), st.booleans())
def test_the_gaps_in_a_column_that_is_logged_at_intervals_are_not_read_as_nan(
    tmp_path_factory, every, offset, end, has_steps, has_own_rows
):
    records = []
    for record in training(end):
        evaluation = {"accuracy": 0.5} if record["step"] % every == offset % every else {}
        if has_own_rows and evaluation:
            records += [record, {"step": record["step"], **evaluation}]
        else:
            records.append(record | evaluation)
    path = tmp_path_factory.getbasetemp() / "sparse.csv"
    columns = ["loss", "lr", "accuracy"]
    path.write_text(csv_of(records, ["step", *columns] if has_steps else columns))
    for series in read_log(path, LogOptions(columns=["loss", "accuracy"])):
        assert np.isfinite(series.values).all()
