"""A setting that the user's function ignores is never reported as if it had been applied."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from stuckat.core.study_tables import RUNS, write_runs
from studies import GRID, HARMLESS, HERE, changing_spec, in_process
from support import run

DETECT = "[detect]\nclean_runs = 8\nfalse_alarm = 0.2\n" + HARMLESS


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    with in_process(monkeypatch) as here:
        yield here


@pytest.mark.parametrize("function", ["train", "always_skips"])
def test_a_nan_check_that_is_never_read_is_refused_before_any_faulty_run(tmp_path, function):
    study = run(*changing_spec(tmp_path, function, GRID))
    options = "--function", f"{HERE}/changing_training.py:{function}", "--steps", 2, "--nan-check"
    for result in (study, run("train", *options)):
        assert result.exit_code == 2
        assert "never reads run.nan_check" in result.stderr
    assert not list(tmp_path.glob("out/runs/*"))


@pytest.mark.slow
def test_a_function_may_read_the_nan_check_only_once_it_has_a_nan(tmp_path):
    assert run(*changing_spec(tmp_path, "asks_only_on_nan", GRID)).exit_code == 0
    assert "The NaN check's effect" in (tmp_path / "out" / "report.html").read_text()


def test_a_function_with_a_check_of_its_own_is_not_said_to_have_it_off(tmp_path):
    assert run(*changing_spec(tmp_path, "always_skips")).exit_code == 0
    assert "NaN check" not in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.slow
def test_an_old_studys_report_shows_the_nan_check_only_if_it_changed_some_run(tmp_path):
    """A "release's recipe" of 1 marks a study that never tested whether the check is read."""
    assert run(*changing_spec(tmp_path, "asks_only_on_nan", GRID)).exit_code == 0
    out = tmp_path / "out"
    manifest = json.loads((out / "study.json").read_text())
    manifest["identity"]["release's recipe"] = 1
    (out / "study.json").write_text(json.dumps(manifest))
    assert run("study", "report", out).exit_code == 0
    assert "The NaN check's effect" in (out / "report.html").read_text()
    rows = pq.read_table(out / "runs.parquet").to_pylist()
    alike = [row | {"outcome": "unchanged", "skipped_steps": 0} for row in rows]
    write_runs(out / "runs.parquet", pa.Table.from_pylist(alike, RUNS))
    assert run("study", "report", out).exit_code == 0
    assert "The NaN check's effect" not in (page := (out / "report.html").read_text())
    assert "nothing shows that the training function read" in page


def test_clean_runs_that_ignore_their_seed_cannot_calibrate_a_detector(tmp_path):
    result = run(*changing_spec(tmp_path, "own_seed", DETECT, steps=24))
    assert result.exit_code == 2
    assert "take its seeds from run.seed" in result.stderr


@pytest.mark.slow
def test_a_detector_whose_signal_was_never_logged_is_not_scored(tmp_path):
    assert run(*changing_spec(tmp_path, "without_norm", DETECT, steps=24)).exit_code == 0
    names = set(pq.read_table(tmp_path / "out" / "coverage.parquet")["detector"].to_pylist())
    assert "cusum, self-calibrating" in names
    assert not any("grad_norm" in name for name in names)


def test_a_model_on_another_device_than_the_chosen_one_is_refused():
    options = "--function", f"{HERE}/changing_training.py:elsewhere", "--device", "cpu"
    assert "put its model on meta; move the model to run.device" in run("train", *options).stderr
