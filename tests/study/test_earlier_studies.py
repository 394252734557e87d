"""Resuming the folders that an earlier release wrote, in version 1 of the layout.

A faulty run is compared with its *twin*, the same training without the fault. Version 1 had one
twin for all machines, even if they round differently. The sample is a finished study of three runs.
"""

import dataclasses
import json
import shutil

import pytest

from stuckat import open_db
from stuckat.core.study_tables import ADDED_COLUMNS
from stuckat.signatures_db.database import Database, current_units, records_of
from stuckat.study.training.results import read_result, write_result
from studies import NEGATING, changing_spec, in_process, rows_of
from support import ROOT, run

SAMPLE = ROOT / "tests" / "released" / "samples" / "1"


@pytest.fixture
def workers(monkeypatch):
    with in_process(monkeypatch) as here:
        yield here


@pytest.fixture
def out(tmp_path, monkeypatch):
    """The sample, as if the detectors that it scores had not changed since it was written."""
    monkeypatch.setattr("stuckat.study.run.campaign.RECIPE", 1)
    return shutil.copytree(SAMPLE / "study", tmp_path / "out")


def resume(out):
    result = run("study", "run", SAMPLE / "study.toml", "--out", out)
    assert result.exit_code == 0, result.stderr
    return [row["outcome"] for row in rows_of(out)]


def test_a_study_of_earlier_detectors_is_not_resumed_and_keeps_its_runs(tmp_path):
    out = shutil.copytree(SAMPLE / "study", tmp_path / "out")
    result = run("study", "run", SAMPLE / "study.toml", "--out", out)
    assert result.exit_code == 2
    assert "finish it with that release" in result.stderr
    assert rows_of(out) == rows_of(SAMPLE / "study")


def test_a_finished_study_trains_nothing_and_keeps_its_table(out, workers):
    resume(out)
    assert workers.jobs == []
    assert rows_of(out) == [row | ADDED_COLUMNS for row in rows_of(SAMPLE / "study")]


@pytest.mark.slow
def test_only_the_run_from_another_machine_is_trained_again_and_the_old_one_is_kept(out, workers):
    path = out / "runs" / "000000.parquet"
    write_result(path, dataclasses.replace(read_result(path), machine="Another CPU"))
    old = path.read_bytes()
    for table in out.glob("runs.*"):
        table.unlink()
    assert run("study", "report", out).exit_code == 0
    assert "compared 1 run with a twin from another" in (out / "report.html").read_text()
    assert resume(out) == ["changed", "crashed", "unchanged"]
    assert sum(bool(job.conditions.fault) for job in workers.jobs) == 1
    assert all(row["same_machine"] for row in rows_of(out))
    assert (out / "superseded" / "runs" / path.name).read_bytes() == old
    assert json.loads((out / "study.json").read_text())["version"] == 2


def test_a_run_is_kept_if_its_machine_repeated_the_old_twin_whatever_it_is_called(out, workers):
    path = out / "runs" / "000000.parquet"
    proved = dataclasses.replace(read_result(path), machine="A later torch", kind="a" * 12)
    write_result(path, proved)
    resume(out)
    assert workers.jobs == []
    assert all(row["same_machine"] for row in rows_of(out))


@pytest.mark.slow
def test_all_runs_are_trained_again_if_a_calibration_run_came_from_another_machine(out, workers):
    path = out / "clean" / "bf16-00001.parquet"
    write_result(path, dataclasses.replace(read_result(path), machine="Another CPU"))
    assert resume(out) == ["changed", "crashed", "unchanged"]
    assert sum(bool(job.conditions.fault) for job in workers.jobs) == 3
    assert all(read_result(file).machine != "Another CPU" for file in out.glob("clean/**/*.*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sweep", "recipe", "refused"),
    [
        (f'faults = ["{NEGATING}"]\nformat = "fp8"', 1, True),
        ('sample = 1\nunits = ["fma_e4m3"]', 1, True),
        ('sample = 1\nunits = ["tensor_h100_bf16"]', 1, True),
        ('sample = 1\nunits = ["tensor_h100_bf16"]', 2, False),
        ('sample = 1\nunits = ["tensor_h100_bf16"]\nmode = "replay"', 1, False),
        ('sample = 1\nunits = ["systolic_bf16"]\nmode = "replay"', 1, True),
        (f'faults = ["{NEGATING}"]', 1, False),
        ('sample = 1\nunits = ["regfile"]', 1, True),
        ('sample = 1\nunits = ["regfile"]\nmode = "matched:flip"', 2, True),
        ('sample = 1\nunits = ["regfile"]\nmode = "replay"', 1, False),
    ],
)
def test_a_study_is_not_resumed_if_this_release_would_give_other_results(
    tmp_path, workers, sweep, recipe, refused
):
    """The "release's recipe" is a version number for the way in which results are computed.

    The study is marked as having an earlier `recipe`. It is refused if its `sweep` uses something
    that has changed since. Recipe 2 changed FP8, systolic arrays, and tensor cores in exact mode.
    Recipe 3 changed how the gates of storage are simulated.
    """
    training = f"text = {json.dumps(str(ROOT / 'LICENSE'))}\nsteps = 1\nbatch = 1\ncontext = 4"
    (spec := tmp_path / "spec.toml").write_text(
        f"[training]\n{training}\ntwins = 1\n[[sweep]]\nrate = 0\n{sweep}"
    )
    out = tmp_path / "out"
    assert run("study", "run", spec, "--out", out).exit_code == 0
    manifest = json.loads((out / "study.json").read_text())
    manifest["identity"]["release's recipe"] = recipe
    (out / "study.json").write_text(json.dumps(manifest))
    result = run("study", "run", spec, "--out", out)
    assert result.exit_code == (2 if refused else 0)
    assert ("finish it with that release" in result.stderr) == refused


@pytest.mark.slow
def test_a_study_keeps_the_faults_that_it_drew_when_their_unit_gets_a_new_revision(
    tmp_path, workers, monkeypatch
):
    command = changing_spec(tmp_path, sweeps='[[sweep]]\nsample = 3\nunits = ["fma"]')
    assert run(*command).exit_code == 0
    rows = rows_of(tmp_path / "out")
    (tmp_path / "out" / "runs" / "000001.parquet").unlink()
    units = current_units(open_db())
    old, other = units["fma_bf16"], units["fma_fp16"]
    later = [
        dataclasses.replace(old, info={**old.info, "current": False}),
        dataclasses.replace(other, info={**other.info, "unit": "fma_bf16"}),
    ]
    db = Database([*records_of(open_db()).values(), *later])
    monkeypatch.setattr("stuckat.study.run.campaign.open_all", lambda _: db)
    result = run(*command)
    assert f"drew its faults from {old.name}, and keeps them" in result.stderr
    assert rows_of(tmp_path / "out") == rows
