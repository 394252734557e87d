"""`stuckat detect`: reading logs in many formats, its notes, its plot and its errors.

The same synthetic signal is saved in every way that the command accepts. Each file must give the
alarm that `Detector` finds in the bare numbers.
"""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from statistics_tables import moment
from stuckat.core.files.numerals import decimal_marks, parse_number
from stuckat.detect import Detector, calibrate
from stuckat.detect.logs import files
from support import run

VALUES = moment(5, shift=2).tolist()  # 400 noisy values, whose mean shifts up from step 240
ALARM = Detector("cusum", steps=len(VALUES)).first_alarm(VALUES)
RECORDS = [{"step": step, "lr": 0.1, "grad_norm": value} for step, value in enumerate(VALUES)]


def csv_of(values=VALUES, steps=None, name="grad_norm"):
    rows = zip(steps or range(len(values)), values, strict=True)
    return f"step,lr,{name}\n" + "".join(f"{step},0.1,{value}\n" for step, value in rows)


def detect(tmp_path, text, *options, name="log.csv", default_detectors=False):
    """Save a log and run the command on it. Unless told otherwise, it runs only `cusum`."""
    path = tmp_path / name
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    if not default_detectors and "--detector" not in options:
        options = ("--detector", "cusum", *options)
    return run("detect", path, "--json", *options)


def first_row(*arguments, **keywords):
    """Run `detect`, check that its exit code matches its alarms, and return its first row."""
    result = detect(*arguments, **keywords)
    rows = json.loads(result.stdout)
    assert result.exit_code == any(row["alarms"] for row in rows), result.stderr
    return rows[0]


def parquet_of(records):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


HEADER, *LINES = csv_of().splitlines(keepends=True)
# The same values, saved in each way that the command must read. The keys are the files' names.
LOGS = {
    "plain.csv": csv_of(),
    "german.csv": csv_of().replace(",", ";").replace(".", ","),
    "excel.txt": csv_of().replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "titled.csv": "\ufeffTraining loss, run 7\n\n" + csv_of().upper() + ",,\n",
    "spaces.log": csv_of().replace(",", "  "),
    "newest_first.csv": HEADER + "".join(LINES[::-1]),
    "appended.csv": HEADER + "".join(LINES[:99]) + HEADER + "".join(LINES[90:]),
    "bare.csv": "My run\nx\n" + "".join(f"{value}\n" for value in VALUES),
    "log.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS) + '{"step": 4',
    "nested.jsonl": "\n".join(json.dumps({"train": record}) for record in RECORDS),
    "trainer_state.json": json.dumps({"log_history": RECORDS}, indent=2),
    "log.parquet": parquet_of(RECORDS),
    "nested.parquet": parquet_of([{"train": record} for record in RECORDS]),
    "wandb.csv": "_step,train/global_step,lr,test-run - train/grad_norm\n"
    + "".join(f"7,{line}" for line in LINES),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_the_same_alarm_however_it_was_saved(tmp_path, name):
    row = first_row(tmp_path, LOGS[name], name=name)
    assert 240 < ALARM < 270
    assert (row["first_alarm"], row["values"], row["note"]) == (ALARM, 400, "")


def test_alarms_use_the_step_numbers_of_the_log_and_logging_every_tenth_step_is_not_a_gap(tmp_path):
    row = first_row(tmp_path, csv_of(steps=[f'"{5000 + 10 * step:,}"' for step in range(400)]))
    assert (row["first_alarm"], row["note"]) == (5000 + 10 * ALARM, "")


def test_missing_values_are_counted_and_raise_no_alarm(tmp_path):
    values = [
        value if step % 7 and not 100 < step < 130 else "" for step, value in enumerate(VALUES)
    ]
    row = first_row(tmp_path, csv_of([*values[1:230], "NA", "", ""]))
    assert row["first_alarm"] is None
    assert row["note"].startswith(f"{values[1:230].count('')} missing; ends at step 228")


@pytest.mark.parametrize("spelling", ["nan", "NaN", "-inf", "#NUM!"])
def test_a_value_that_is_not_finite_raises_an_alarm(tmp_path, spelling):
    row = first_row(tmp_path, csv_of([*VALUES[:9], spelling, *VALUES[10:200]]))
    assert (row["first_alarm"], row["alarms"], row["note"]) == (9, 1, "not finite at step 9")


def test_a_column_that_is_mostly_nan_needs_the_nan_option(tmp_path):
    text = csv_of([cell for value in VALUES for cell in (value, "nan", "nan")])
    assert "--nan gap" in detect(tmp_path, text).stderr
    assert first_row(tmp_path, text, "--nan", "gap")["first_alarm"] == 3 * ALARM
    assert first_row(tmp_path, text, "--nan", "alarm")["first_alarm"] == 1


def test_the_output_notes_a_constant_column_and_gives_the_first_step_that_is_judged(tmp_path):
    constant = first_row(tmp_path, csv_of([1.0] * 100))
    assert (constant["first_alarm"], constant["note"]) == (None, "constant")
    assert constant["judged_from"] == 50


def test_a_loss_that_jumps_to_zero_and_stays_there_is_treated_as_nan(tmp_path):
    losses = [3 + value for value in VALUES[:100]]
    jumps, fades = csv_of([*losses, 0, 0], name="loss"), csv_of([*losses, 1e-3, 0], name="loss")
    assert first_row(tmp_path, jumps, default_detectors=True)["first_alarm"] == 100
    assert not first_row(tmp_path, fades, default_detectors=True)["alarms"]


def test_the_defaults_find_a_spike_in_a_trainer_state_with_and_without_clean_runs(tmp_path):
    def state(seed, spike=0):
        losses, norms = np.random.default_rng(seed).normal(1, 0.1, (2, 100))
        norms[60] += spike
        steps = [
            {"step": 10 * (row + 1), "loss": losses[row], "grad_norm": norms[row]}
            for row in range(100)
        ]
        return json.dumps({"log_history": [*steps, {"step": 1000, "train_loss": losses.mean()}]})

    for seed in range(30):
        folder = tmp_path / "clean" / str(seed)
        folder.mkdir(parents=True)
        (folder / "trainer_state.json").write_text(state(seed))
        (folder / "config.json").write_text("{}")
    for clean in ([], ["--clean", tmp_path / "clean"]):
        result = detect(
            tmp_path, state(99, 70), *clean, name="trainer_state.json", default_detectors=True
        )
        rows = json.loads(result.stdout)
        first_alarms = {(row["column"], row["detector"]): row["first_alarm"] for row in rows}
        assert len(first_alarms) == (3 if clean else 4)
        assert first_alarms["grad_norm", "bound"] == 610
        assert first_alarms["loss", "spike"] is None


def test_a_folder_of_clean_logs_calibrates_as_the_function_does(tmp_path):
    clean = [moment(seed) for seed in range(100, 127)]
    for number, series in enumerate(clean):
        (tmp_path / f"{number:02}.csv").write_text(csv_of(series.tolist()))
    row, detector = first_row(tmp_path, csv_of(), "--clean", tmp_path), calibrate("cusum", clean)
    assert (row["threshold"], row["first_alarm"]) == (
        detector.threshold,
        detector.first_alarm(VALUES),
    )
    few = detect(tmp_path, csv_of(), "--clean", tmp_path / "00.csv")
    assert "needs at least 19 clean runs, and there are 1" in few.stderr
    sparse = detect(tmp_path, csv_of(steps=range(0, 800, 2)), "--clean", tmp_path)
    assert "clean runs must be logged alike" in sparse.stderr


def test_the_plot_marks_the_alarm_and_does_not_read_a_column_name_as_maths(tmp_path):
    out = tmp_path / "alarms.svg"
    first_row(tmp_path, csv_of(name="$\\x{ grad_norm$"), "--out", out)
    assert f"grad_norm$: first alarm at step {ALARM}" in out.read_text()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", [], "is empty"),
        ("1,2\n3,4\n", [], "no header row"),
        ("step,loss\n", [], "no values of loss"),
        ("step,a,b\n1,2,3\n", [], "choose from step, a, b with --column"),
        (csv_of(), ["--column", "grad_nrm"], "the nearest is grad_norm"),
        (csv_of(), ["--detector", "cusun"], "the nearest is cusum"),
        (csv_of(), ["--false-alarm", 5], "between 0 and 1"),
        (csv_of(), ["--out", "plot.doc"], "must end in .png"),
        (csv_of([1, "oops"]), [], "line 3: grad_norm is 'oops'"),
        (csv_of([1, 2, 3, 4], [0, 0, 1, 1]), [], "line 3: step 0 has another grad_norm in line 2"),
        (csv_of([1, 2], [0, 0.5]), [], "line 3: grad_norm has no step that is a whole number"),
        ("step;loss\n1;1,234\n", [], "--decimal"),
        ("step;loss\n1;900\n2;5.000\n", [], "--decimal"),
        ("step,val_loss,lr,tokens\n1,2,3,4\n", [], "with --column"),
        (csv_of(VALUES[:9]), [], "has 9 values of grad_norm, and cusum needs 50 to warm up"),
        ("step;loss\n1;1,5\n2;0.5\n", [], "both decimal marks"),
        ('{"loss": 1}\n[\n{"loss": 2}\n', [], "line 2: not a JSON object"),
        (parquet_of(RECORDS)[:-20], [], "damaged"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) and len(parameter) < 50 else "",
)
def test_a_log_that_cannot_be_read_gets_one_message(tmp_path, text, options, message):
    result = detect(tmp_path, text, *options)
    assert (result.exit_code, result.stdout, result.stderr.count("Error")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize("name", ["plain.csv", "log.jsonl", "log.parquet"])
def test_a_log_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_ROWS", 399)
    assert "over 399 rows" in detect(tmp_path, LOGS[name], name=name).stderr


@given(st.floats(-1e9, 1e9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_number_with_thousands_separators_is_read_with_the_right_decimal_mark(value, marks):
    cell = f"{value:,.2f}".translate(str.maketrans(",.", marks))
    assert list(decimal_marks([cell])) == [marks[1]]
    assert parse_number(cell, marks[1]) == pytest.approx(np.round(value, 2), abs=0.011)
