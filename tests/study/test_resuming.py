"""A study survives when its own process, a local worker or a Dask worker is really killed."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from stuckat import open_db
from studies import EXPLODING, NEGATING, in_process, listening_hosts, own_spec, rows_of
from support import run


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The table of the eight-run study when nothing is killed."""
    folder = tmp_path_factory.mktemp("undisturbed")
    with in_process(pytest.MonkeyPatch()):
        assert run("study", "run", own_spec(folder), "--out", folder / "out").exit_code == 0
    return rows_of(folder / "out")


def until(condition):
    deadline = time.monotonic() + 240
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def paused_study(folder, *options):
    """Start a study and let it pause mid-run. Return its command, its process and a worker's ID."""
    command = ["study", "run", own_spec(folder, "pausing"), "--out", folder / "out", *options]
    (folder / "pause").touch()
    process = subprocess.Popen([sys.executable, "-m", "stuckat", *map(str, command)])
    until(lambda: list(folder.glob("*.waiting")) or process.poll() is not None)
    return command, process, int(next(folder.glob("*.waiting")).stem)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_killed_study_leaves_no_worker_and_resumes_to_the_same_table(
    tmp_path, undisturbed, monkeypatch
):
    command, process, worker = paused_study(tmp_path, "--jobs", 2)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    until(lambda: has_ended(worker))
    done = len(list(tmp_path.glob("out/runs/*.parquet")))
    assert 3 <= done < 8
    (tmp_path / "pause").unlink()
    with in_process(monkeypatch) as workers:
        assert run(*command).exit_code == 0
    assert len(workers.jobs) == 1 + 8 - done  # The run with no fault is trained again first.
    assert rows_of(tmp_path / "out") == undisturbed


@pytest.mark.slow
def test_a_run_that_kills_its_worker_is_an_error_and_the_others_go_on(tmp_path):
    sweeps = f'[[sweep]]\nfaults = ["{EXPLODING}", "{NEGATING}"]\nformat = "fp32"\nchip = "1x2x2"'
    spec = own_spec(tmp_path, "dies_on_nan", f"{sweeps}\nnan_check = [false, true]")
    assert run("study", "run", spec, "--out", tmp_path / "out", "--jobs", 2).exit_code == 1
    broken, *others = rows_of(tmp_path / "out")
    assert [row["outcome"] for row in (broken, *others)] == ["error", *["changed"] * 3]
    assert "its worker died" in broken["error"]


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_gives_the_same_table_and_database(
    tmp_path, undisturbed
):
    from distributed import LocalCluster

    settings = {"n_workers": 2, "threads_per_worker": 1, "local_directory": str(tmp_path / "dask")}
    with LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **settings) as cluster:
        address = cluster.scheduler_address
        assert listening_hosts(psutil.Process()) == {"127.0.0.1"}
        _, process, worker = paused_study(tmp_path, "--scheduler", address)
        assert worker in {nanny.pid for nanny in cluster.workers.values()}
        os.kill(worker, signal.SIGKILL)
        (tmp_path / "pause").unlink()
        assert process.wait() == 0
        assert rows_of(tmp_path / "out") == undisturbed

        extract = "extract", "fma_bf16", "--sample", 2500, "--vectors", 200, "--no-confirm", "--out"
        assert run(*extract, tmp_path / "there", "--scheduler", address).exit_code == 0
    assert run(*extract, tmp_path / "here").exit_code == 0
    here, there = open_db(tmp_path / "here"), open_db(tmp_path / "there")
    assert str(here.signatures.to_pylist()) == str(there.signatures.to_pylist())
    assert here.faults == there.faults


def test_an_invalid_scheduler_address_is_named_in_the_error(tmp_path):
    result = run("study", "run", own_spec(tmp_path), "--out", tmp_path / "o", "--scheduler", "x://")
    assert result.exit_code == 2
    assert "cannot reach a Dask scheduler at x://" in result.stderr
