"""Work in threads and in forked processes must give what a plain loop gives.

That covers the order of the results, the progress that is reported, and any error. Both maps take
(work, items, advance, jobs), where `advance` receives the progress. A test that ignores the
progress passes `print`.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from stuckat.core.errors import OptionError, ToolError
from stuckat.core.workers.background import prepared_meanwhile
from stuckat.core.workers.parallel import map_processes, map_threads

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.mark.parametrize("parallel_map", [map_threads, map_processes])
def test_results_keep_their_order_and_all_progress_arrives(parallel_map):
    def square(item, advance):
        advance(item)
        return item**2

    done = []
    results = parallel_map(square, range(20), done.append, 3)
    assert results == [item**2 for item in range(20)]
    assert sorted(done) == list(range(20))


@pytest.mark.parametrize("parallel_map", [map_threads, map_processes])
def test_a_workers_error_reaches_the_caller_unchanged(parallel_map):
    def work(item, advance):
        if item == 5:
            raise OptionError("five")

    with pytest.raises(OptionError, match=r"^five"):
        parallel_map(work, range(20), print, 3)
    assert multiprocessing.active_children() == []


@linux_only
def test_work_runs_in_as_many_other_processes_as_jobs():
    workers = set(map_processes(lambda *_: os.getpid(), range(9), print, 3))
    assert len(workers - {os.getpid()}) == 3


@linux_only
def test_a_worker_that_dies_is_reported():
    with pytest.raises(ToolError, match="worker process died"):
        map_processes(lambda *_: os.kill(os.getpid(), signal.SIGKILL), range(4), print, 2)


def hold_a_temporary_folder(parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        Path(folder, "held").touch()
        time.sleep(60)


def fail_once_a_folder_is_held(parent):
    while not list(parent.glob("*/held")):
        time.sleep(0.01)
    raise OptionError("stop")


@linux_only
def test_a_worker_deletes_its_files_when_another_fails(tmp_path):
    tasks = [hold_a_temporary_folder, fail_once_a_folder_is_held]
    with pytest.raises(OptionError, match=r"^stop"):
        map_processes(lambda task, _: task(tmp_path), tasks, print, 2)
    assert list(tmp_path.iterdir()) == []


@linux_only
def test_background_work_is_waited_for_and_its_error_is_dropped(tmp_path, capfd):
    def work():
        time.sleep(0.1)
        (tmp_path / "result").touch()
        raise ToolError("left for the caller to find")

    with prepared_meanwhile(work, "waiting"):
        pass
    assert (tmp_path / "result").exists()
    assert "left for the caller" not in capfd.readouterr().err


@linux_only
def test_background_work_is_stopped_and_deletes_its_files_when_the_block_fails(tmp_path):
    with (
        pytest.raises(OptionError, match=r"^stop"),
        prepared_meanwhile(lambda: hold_a_temporary_folder(tmp_path), "waiting"),
    ):
        fail_once_a_folder_is_held(tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert multiprocessing.active_children() == []
