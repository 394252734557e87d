"""Running long, independent tasks, such as a study's training runs, in worker processes.

`open_workers` gives either fresh processes on this machine or the workers of a Dask cluster, behind
one interface. A task whose worker dies is tried again, and does not stop the other tasks. For short
tasks that share the caller's memory, see `parallel.py`.
"""

import contextlib
import functools
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Protocol, TypeVar

from filelock import FileLock, Timeout

from stuckat.core.errors import ToolError
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import digest
from stuckat.core.files.cache import cache_folder
from stuckat.core.workers.progress import print_status

Task = TypeVar("Task")
Result = TypeVar("Result")

_CONNECT_S = 10  # how long to wait for a Dask scheduler
_REMIND_S = 60  # how often to say that a cluster has no workers
_POLL_S = 0.2  # how often to check that a task which avoids some workers has any left
_SCHEDULER_LOST = "the Dask scheduler was lost; start it, and run this again"
_MAX_TRIES = 2  # for a task whose local process dies

# This process's identity as a worker. Both are None in a process that is not a worker.
_number: int | None = None  # a local worker's number
_dask_address: str | None = None  # a Dask worker's address


@dataclass(frozen=True, slots=True)
class LostTask:
    """Given in place of the result of a task that no worker could finish."""

    reason: str = "its worker died each time that it ran, perhaps for lack of memory"


NO_WORKER = LostTask("none of the workers that it may run on is left")
# For each task, the names of the workers that it must not run on.
AvoidedWorkers = Sequence[Collection[str]]


class Workers(Protocol):
    """A set of worker processes, from `open_workers`."""

    def run(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], avoid: AvoidedWorkers = ()
    ) -> Iterator[tuple[int, Result | LostTask]]:
        """Run `work` on every task, and yield each task's index and result as it ends.

        Args:
            work: The function to run. It is pickled, and so are the tasks and the results.
            tasks: Its argument for each task.
            avoid: For each task, the workers that must not run it, by their `worker_name`. Such a
                task does not wait for new workers: once every worker that it may use is gone, its
                result is `NO_WORKER`.
        """
        ...


def worker_name() -> str:
    """Give this worker's name, as the `avoid` argument of `Workers.run` takes it."""
    return _dask_address or str(_number)


@functools.cache
def _lowest_free_number() -> tuple[int, FileLock]:
    """Claim the lowest free number among the processes on this host that see the same GPUs.

    The claim is a file lock, which ends with the process. So a worker that replaces a dead one
    takes over its number.
    """
    host_key = digest(socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES", "all"))[:16]
    folder, number = cache_folder("workers"), 0
    while True:
        lock = FileLock(folder / f"{host_key}-{number}.lock", thread_local=False)
        try:
            lock.acquire(0)
        except Timeout:
            number += 1
        else:
            return number, lock


def worker_number() -> int | None:
    """Give this worker's number on its host, or None if this process is not a worker.

    The numbers count from 0, so that workers can take the host's GPUs in turn.
    """
    return _lowest_free_number()[0] if _dask_address else _number


def _start_local_worker(number: int) -> None:
    global _number
    _number = number
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and stops us.

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        multiprocessing.connection.wait([parent.sentinel])
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


class _LocalWorkers:
    """Workers on this machine.

    Each has its own pool of one process. A shared pool would fail all of its tasks when one process
    died, and could not tell which task was the cause.
    """

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._pools: dict[int, ProcessPoolExecutor] = {}

    def _pool(self, number: int) -> ProcessPoolExecutor:
        if number not in self._pools:
            context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork
            self._pools[number] = ProcessPoolExecutor(1, context, _start_local_worker, (number,))
        return self._pools[number]

    def run(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], avoid: AvoidedWorkers = ()
    ) -> Iterator[tuple[int, Result | LostTask]]:
        waiting = list(range(len(tasks)))
        # For each running task: its worker's number, its index, and which try this is.
        running: dict[Future[Result], tuple[int, int, int]] = {}

        def submit(number: int, index: int, tries: int) -> None:
            try:
                future = self._pool(number).submit(work, tasks[index])
            except BrokenProcessPool:
                del self._pools[number]
                future = self._pool(number).submit(work, tasks[index])
            running[future] = number, index, tries

        def submit_next(number: int) -> None:
            allowed = (index for index in waiting if not (avoid and str(number) in avoid[index]))
            if (index := next(allowed, None)) is not None:
                waiting.remove(index)
                submit(number, index, 1)

        for number in range(self._jobs):
            submit_next(number)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                number, index, tries = running.pop(future)
                died = isinstance(future.exception(), BrokenProcessPool)
                if died and tries < _MAX_TRIES:
                    submit(number, index, tries + 1)
                    continue
                submit_next(number)
                yield index, LostTask() if died else future.result()
        for index in waiting:
            yield index, NO_WORKER

    def close(self) -> None:
        for pool in self._pools.values():
            for process in pool._processes.values():
                process.kill()
            pool.shutdown(cancel_futures=True)


def _installed_version() -> str:
    return version("stuckat")


def _unpickle_work(pickled: bytes, caller_version: str) -> object:
    """Unpickle the work on a Dask worker, which must have the caller's version of stuckat."""
    if (worker_version := _installed_version()) != caller_version:
        raise ToolError(
            f"a worker has stuckat {worker_version}, and this is {caller_version}; install the same"
        )
    return pickle.loads(pickled)


def _run_dask_task(pickled: bytes, work: Callable[[object], Result]) -> Result:
    import distributed

    global _dask_address
    _dask_address = distributed.get_worker().address
    return work(pickle.loads(pickled))


class _DaskWorkers:
    """The workers of a Dask cluster that the user has started."""

    def __init__(self, address: str) -> None:
        require_extra("study", "distributed")
        import distributed

        try:
            self._client = distributed.Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ToolError(
                f"cannot reach a Dask scheduler at {address} ({error}); give the address that it "
                "printed, such as tcp://HOST:8786"
            ) from None
        # `run` reports each failure in one message, so Dask's own log would only repeat it.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        self._closed = threading.Event()
        threading.Thread(target=self._remind_while_empty, args=(address,), daemon=True).start()
        threads = self._client.nthreads().values()
        if not threads:
            print_status(f"The cluster at {address} has no workers yet; waiting for them.")
        elif max(threads) > 1:
            print_status(
                "A worker does one run at a time; start more workers, each with --nthreads 1."
            )

    def _remind_while_empty(self, address: str) -> None:
        while not self._closed.wait(_REMIND_S):
            with contextlib.suppress(Exception):  # a lost scheduler is reported by `run`
                if not self._client.nthreads():
                    print_status(f"The cluster at {address} has no workers; waiting for them.")

    def run(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], avoid: AvoidedWorkers = ()
    ) -> Iterator[tuple[int, Result | LostTask]]:
        """Run all tasks together, and then run each lost one again by itself.

        Dask blames every task that a dying worker held, although perhaps only one of them was the
        cause.
        """
        suspects, avoid = [], avoid or [()] * len(tasks)
        for index, result in self._run_batch(work, tasks, avoid):
            if isinstance(result, LostTask) and result is not NO_WORKER and len(tasks) > 1:
                suspects.append(index)
            else:
                yield index, result
        for index in suspects:
            for _, result in self._run_batch(work, [tasks[index]], [avoid[index]]):
                yield index, result

    def _connected_workers(self) -> set[str]:
        try:
            return set(self._client.nthreads())
        except OSError:
            raise ToolError(_SCHEDULER_LOST) from None

    def _run_batch(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], avoid: AvoidedWorkers
    ) -> Iterator[tuple[int, Result | LostTask]]:
        import distributed

        # We pickle the work and the tasks ourselves, since Dask would take a list or a dataclass
        # apart. The function `work` is sent only once, as the result of a separate Dask task, which
        # the scheduler can run again if it loses a worker.
        shared_work = self._client.submit(
            _unpickle_work, pickle.dumps(work), _installed_version(), pure=False
        )
        groups: dict[frozenset[str], list[int]] = {}  # tasks' indices, by the workers they avoid
        for index, names in enumerate(avoid):
            groups.setdefault(frozenset(names), []).append(index)
        indices: dict[Any, int] = {}  # the index of each unfinished future's task
        restricted: dict[Any, set[str]] = {}  # the workers that a future may run on, if not all
        for avoided, group in groups.items():
            allowed = self._connected_workers() - avoided if avoided else set()
            if avoided and not allowed:
                yield from ((index, NO_WORKER) for index in group)
                continue
            pickled = [pickle.dumps(tasks[index]) for index in group]
            futures = self._client.map(
                _run_dask_task,
                pickled,
                work=shared_work,
                pure=False,
                workers=sorted(allowed) or None,
            )
            indices |= zip(futures, group, strict=True)
            if allowed:
                restricted |= dict.fromkeys(futures, allowed)
        ended = distributed.as_completed(indices, loop=self._client.loop)
        while indices:
            if restricted and not ended.has_ready():
                # Dask would wait forever for a worker that is gone.
                time.sleep(_POLL_S)
                present = self._connected_workers()
                stranded = [key for key, allowed in restricted.items() if not allowed & present]
                for future in stranded:
                    del restricted[future]
                    future.cancel()
                    yield indices.pop(future), NO_WORKER
            elif (future := next(ended)) in indices:
                restricted.pop(future, None)
                index = indices.pop(future)
                try:
                    yield index, future.result()
                except distributed.KilledWorker:
                    yield index, LostTask()
                except CancelledError:
                    raise ToolError(_SCHEDULER_LOST) from None
                future.release()

    def close(self) -> None:
        self._closed.set()
        self._client.close()


@contextlib.contextmanager
def open_workers(jobs: int, scheduler: str | None = None) -> Iterator[Workers]:
    """Yield workers. Leaving the block, even by an error, abandons the unfinished tasks.

    Args:
        jobs: How many processes to use on this machine.
        scheduler: The address of a Dask scheduler, whose workers are then used instead.
    """
    with contextlib.closing(
        _DaskWorkers(scheduler) if scheduler else _LocalWorkers(jobs)
    ) as workers:
        yield workers
