"""Whole studies of a user's function: their outcomes, their errors, resuming, and their report.

A faulty run is compared with its *clean twin*, the same training without the fault, and with
*nudged twins*, whose weights were moved by one ulp. The faults and the default sweep of eight runs
are from `studies.py`. In a list of trained jobs, a fault of None is the clean twin.

The runs are trained in the test's own process. test_resuming.py uses real workers.
"""

import html
import json
import math
import re
import shlex
import shutil

import pyarrow.parquet as pq
import pytest
import torch
from filelock import FileLock

import own_training
import stuckat
from stuckat.core.seeds import random_words
from stuckat.study.training.results import read_result
from studies import EXPLODING, GRID, MASKED, NEGATING, in_process, own_spec, rows_of
from support import run


@pytest.fixture
def workers(monkeypatch):
    with in_process(monkeypatch) as here:
        yield here


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A folder with a spec, and in its subfolder `out` the finished study."""
    folder = tmp_path_factory.mktemp("study")
    with in_process(pytest.MonkeyPatch()):
        spec = own_spec(folder, top="title = '<i>mine</i>'")
        assert run("study", "run", spec, "--out", folder / "out").exit_code == 0
    return folder


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def runs_with(fault, study):
    return [row for row in rows_of(study / "out") if row["fault"] == fault]


def by_hand(fault, start):
    """Train as the study does, but from step 0, with no checkpoint and a single `inject`."""
    torch.manual_seed(0)
    held_out = torch.randn(64, 8)
    model, optimizer, schedule = own_training.parts()
    options = {"mode": "exact", "chip": stuckat.Chip(1, 2, 2), "start": start}
    with stuckat.inject(model, fault, optimizer=optimizer, **options) as faulty:
        for step in range(12):
            torch.manual_seed(int(random_words(0, "rank 0", 1, step)[0]))
            optimizer.zero_grad()
            own_training.loss_on(model, torch.randn(16, 8)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        perplexity = math.exp(own_training.loss_on(model.eval(), held_out))
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().double()
    return perplexity, weights, sum(faulty.events["elements"].to_pylist())


@pytest.mark.filterwarnings("ignore:the fault")
def test_a_run_from_a_checkpoint_equals_a_whole_run_evaluated_without_the_fault(finished):
    clean, twin, _ = by_hand(NEGATING, 99)  # The run ends before step 99, so it has no fault.
    for row in runs_with(NEGATING, finished):
        perplexity, weights, elements = by_hand(NEGATING, row["start"])
        assert (row["perplexity"], row["elements"]) == (perplexity, elements)
        assert row["change"] == pytest.approx(perplexity / clean - 1)
        assert row["distance"] == pytest.approx(float((weights - twin).norm() / twin.norm()))
        assert (row["outcome"], row["activations"]) == ("changed", 12 - row["start"])
        curves = read_result(finished / "out" / "runs" / f"{row['run']:06}.parquet")
        assert curves.column("step").tolist() == list(range(row["start"], 12))


def test_a_diverged_run_is_a_crash_and_the_nan_check_saves_it(finished):
    for row in runs_with(EXPLODING, finished):
        if row["nan_check"]:
            assert (row["outcome"], row["failure_mode"]) == ("changed", "spike-and-degrade")
            assert row["skipped_steps"] == row["activations"] == 12 - row["start"]
        else:
            assert (row["outcome"], row["activations"], row["error"]) == ("crashed", 1, None)


def test_nudged_twins_differ_slightly_from_the_clean_twin_and_from_each_other(finished):
    twins = sorted((finished / "out" / "twins").glob("*/*nudged*"))
    distances = {read_result(path).last("distance") for path in twins}
    assert len(distances) == 4
    assert all(0 < distance < 1e-4 for distance in distances)


def test_a_fault_that_changes_no_bit_is_told_apart_from_one_that_never_acts(tmp_path, workers):
    sweeps = f'[[sweep]]\nfaults = ["{MASKED}"]\nformat = "fp32"\nphase = "bwd_grad_weights"\n'
    sweeps += 'rate = [0, 1]\nchip = "999x1x1"\nplace = ["0,0,0", "998,0,0"]'
    result = run(
        "study", "run", own_spec(tmp_path, sweeps=sweeps), "--out", tmp_path / "out", "--json"
    )
    rows = rows_of(tmp_path / "out")
    # Only the third run has both a rate of 1 and a core that gets work, so only its fault acts.
    assert [(row["activations"], row["identical"]) for row in rows] == [
        (count, True) for count in (0, 0, 12, 0)
    ]
    [counts] = json.loads(result.stdout)
    assert (counts["unchanged"], counts["never_active"]) == (1, 3)


@pytest.mark.slow
def test_a_run_that_raises_is_reported_as_an_error_and_retried_on_resuming(
    finished, tmp_path, workers
):
    command = "study", "run", own_spec(tmp_path, "raises_on_nan"), "--out", tmp_path / "out"
    result = run(*command)
    assert result.exit_code == 1
    assert "4 of 8 runs ended in an error" in result.stderr
    assert {row["outcome"] for row in rows_of(tmp_path / "out")} == {"error", "changed"}
    page = (tmp_path / "out" / "report.html").read_text()
    assert "RuntimeError: &lt;b&gt;a NaN" in page
    assert "<b>a NaN" not in page
    (tmp_path / "mended").touch()
    workers.jobs.clear()
    assert run(*command).exit_code == 0
    assert [job.conditions.fault for job in workers.jobs] == [None, *[EXPLODING] * 4]
    assert rows_of(tmp_path / "out") == rows_of(finished / "out")


def test_training_that_does_not_resume_to_the_same_bits_is_refused(tmp_path, workers):
    result = run(
        "study", "run", own_spec(tmp_path, "forgets_its_scheduler"), "--out", tmp_path / "out"
    )
    assert result.exit_code == 2
    assert "resumed at step 5 without a fault, the training did not repeat" in result.stderr


def test_a_nan_check_that_changes_healthy_training_is_refused(tmp_path, workers):
    result = run(
        "study", "run", own_spec(tmp_path, "clips_harder_with_nan_check"), "--out", tmp_path / "out"
    )
    assert result.exit_code == 2
    assert "give each value of nan_check a study of its own" in result.stderr


@pytest.mark.slow
def test_a_worker_imports_each_studys_own_modules_even_if_their_names_are_the_same(
    finished, tmp_path, workers
):
    for name, rate in (("first", 0.01), ("second", 0.03)):
        spec = own_spec(tmp_path / name, "imports_a_neighbour")
        (tmp_path / name / "neighbour.py").write_text(f"RATE = {rate}")
        assert run("study", "run", spec, "--out", tmp_path / name / "out").exit_code == 0
    assert rows_of(tmp_path / "first" / "out") != rows_of(finished / "out")
    assert rows_of(tmp_path / "second" / "out") == rows_of(finished / "out")


@pytest.mark.slow
def test_a_folder_without_results_is_reused_by_a_corrected_spec(finished, tmp_path, workers):
    command = "study", "run", own_spec(tmp_path, "imports_a_neighbour"), "--out", tmp_path / "out"
    assert "No module named 'neighbour'" in run(*command).stderr
    own_spec(tmp_path)
    assert run(*command).exit_code == 0
    assert rows_of(tmp_path / "out") == rows_of(finished / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("spec.toml", "steps = 12", "steps = 13", "steps"),
        ("spec.toml", "[0, 5]", "[0, 6]", "sweeps"),
        ("own_training.py", "lr=rate", "lr=0.02", "function"),
    ],
)
def test_a_changed_study_is_not_mixed_into_old_results(copied, workers, file, old, new, named):
    before = {path: path.read_bytes() for path in (copied / "out").rglob("*.*")}
    (copied / file).write_text((copied / file).read_text().replace(old, new))
    result = run("study", "run", copied / "spec.toml", "--out", copied / "out")
    assert result.exit_code == 2
    assert f"differs in its {named}" in result.stderr
    assert before == {path: path.read_bytes() for path in (copied / "out").rglob("*.*")}


def test_a_moved_and_retitled_study_trains_only_the_missing_runs(finished, copied, workers):
    own_spec(copied, sweeps=f"# a comment\n{GRID}", top="title = 'other'")
    (copied / "out" / "runs" / "000006.parquet").unlink()
    shutil.rmtree(copied / "out" / "work")
    assert run("study", "run", copied / "spec.toml", "--out", copied / "out").exit_code == 0
    assert [job.conditions.fault for job in workers.jobs] == [None, NEGATING]
    assert rows_of(copied / "out") == rows_of(finished / "out")


@pytest.mark.slow
def test_more_twins_are_added_to_a_finished_study(copied, workers):
    spec = copied / "spec.toml"
    spec.write_text(spec.read_text().replace("twins = 2", "twins = 3"))
    assert run("study", "run", spec, "--out", copied / "out").exit_code == 0
    assert [(job.nudge_seed, job.conditions.start) for job in workers.jobs[1:]] == [(2, 0), (2, 5)]


def test_a_folder_that_is_busy_or_not_a_study_is_left_alone(copied, workers):
    command = "study", "run", copied / "spec.toml", "--out"
    assert "is not empty, and holds no study" in run(*command, copied).stderr
    with FileLock(copied / "out" / ".lock"):
        assert "another process is running" in run(*command, copied / "out").stderr
    assert "holds no study" in run("study", "report", copied).stderr
    manifest = copied / "out" / "study.json"
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 3'))
    assert "upgrade stuckat" in run("study", "report", copied / "out").stderr


def test_the_report_is_one_file_whose_commands_repeat_their_runs(finished):
    page = (finished / "out" / "report.html").read_text()
    assert all(link.startswith(("#", "data:")) for link in re.findall('(?:src|href)="(.*?)"', page))
    assert "<script" not in page
    assert "<h1>&lt;i&gt;mine&lt;/i&gt;</h1>" in page
    assert page.count("<img") >= 2
    assert "with the check, 2 runs skipped at least nine in ten" in page
    shown = re.findall(r'<br>Run (\d+): .*\n<pre class="command">(.*?)</pre>', page)
    assert len(shown) == 3
    rows = rows_of(finished / "out")
    for number, command in shown:
        words = shlex.split(html.unescape(re.sub("</?span>", "", command)))
        again = json.loads(run(*words[1:], "--json").stdout)
        row = rows[int(number)]
        assert all(again[key] == row[key] for key in again.keys() & row.keys())


def test_an_unfinished_study_is_reported_as_such_without_running_its_function(copied):
    (copied / "own_training.py").unlink()
    for name in ("runs.parquet", "runs/000001.parquet", "runs/000002.parquet"):
        (copied / "out" / name).unlink()
    assert run("study", "report", copied / "out").exit_code == 0
    assert "6 of 8 runs have ended" in (copied / "out" / "report.html").read_text()
    (copied / "out" / "runs" / "000003.parquet").write_text("")
    assert "000003.parquet is damaged" in run("study", "report", copied / "out").stderr
    next(copied.glob("out/twins/*/fp32.parquet")).unlink()
    assert "fp32.parquet is missing" in run("study", "report", copied / "out").stderr


def test_the_table_records_its_format_version(finished):
    assert pq.read_schema(finished / "out" / "runs.parquet").metadata[b"version"] == b"1"
