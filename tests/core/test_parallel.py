"""Work in threads and in forked processes must give what a plain loop gives.

That covers the order of the results, the progress that is reported, and any error. Both maps take
(work, items, advance, jobs), where `advance` receives the progress. A test that ignores the
progress passes `print`.
"""

import multiprocessing
import os
import signal
import sys

import pytest

from stuckat.core.errors import OptionError, ToolError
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
