"""Running long, independent tasks in fresh processes here, or on a Dask cluster."""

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
from stuckat.core.workers.progress import say

Task = TypeVar("Task")
Result = TypeVar("Result")

_CONNECT_S, _REMIND_S, _POLL_S = 10, 60, 0.2
_SCHEDULER_LOST = "the Dask scheduler was lost; start it, and run this again"
_TRIES = 2  # a task whose process dies gets another
_number: int | None = None  # of a local worker
_dask_address: str | None = None  # of a Dask worker


@dataclass(frozen=True, slots=True)
class Lost:
    """Stands for the result of a task that no worker could finish."""

    reason: str = "its worker died each time that it ran, perhaps for lack of memory"


NO_WORKER = Lost("none of the workers that it may run on is left")
Avoided = Sequence[Collection[str]]  # for each task, the names of workers that it must not run on


class Workers(Protocol):
    def run(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], avoid: Avoided = ()
    ) -> Iterator[tuple[int, Result | Lost]]:
        """Give each task's index and result as it ends. Both are pickled on their way.

        A task that avoids some workers does not wait for new ones: its result is `NO_WORKER` once
        all the others are gone.
        """
        ...


def worker_name() -> str:
    """Give the name by which a task can avoid the worker that this process is."""
    return _dask_address or str(_number)


@functools.cache
def _lowest_free_number() -> tuple[int, FileLock]:
    """Take a number that no other process has on this host with these GPUs.

    Its lock ends with the process, so a worker that replaces a dead one takes over that number.
    """
    place = digest(socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES", "all"))[:16]
    folder, number = cache_folder("workers"), 0
    while True:
        try:
            (lock := FileLock(folder / f"{place}-{number}.lock", thread_local=False)).acquire(0)
        except Timeout:
            number += 1
        else:
            return number, lock


def worker_number() -> int | None:
    """Number a host's workers from 0, so that they can take its GPUs in turn.

    A process that is no worker has no number.
    """
    return _lowest_free_number()[0] if _dask_address else _number


def _begin(number: int) -> None:
    global _number
    _number = number
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C, and stops us

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        multiprocessing.connection.wait([parent.sentinel])
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


class _Local:
    """A pool for each process, so that a death is known to be one task's."""

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._pools: dict[int, ProcessPoolExecutor] = {}

    def _pool(self, number: int) -> ProcessPoolExecutor:
        if number not in self._pools:
            context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork
            self._pools[number] = ProcessPoolExecutor(1, context, _begin, (number,))
        return self._pools[number]

    def run(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], avoid: Avoided = ()
    ) -> Iterator[tuple[int, Result | Lost]]:
        waiting = list(range(len(tasks)))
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
                if died and tries < _TRIES:
                    submit(number, index, tries + 1)
                    continue
                submit_next(number)
                yield index, Lost() if died else future.result()
        for index in waiting:
            yield index, NO_WORKER

    def close(self) -> None:
        for pool in self._pools.values():
            for process in pool._processes.values():
                process.kill()
            pool.shutdown(cancel_futures=True)


def _release() -> str:
    return version("stuckat")


def _opened(sealed: bytes, release: str) -> object:
    if (ours := _release()) != release:
        raise ToolError(f"a worker has stuckat {ours}, and this is {release}; install the same")
    return pickle.loads(sealed)


def _call(sealed: bytes, work: Callable[[object], Result]) -> Result:
    import distributed

    global _dask_address
    _dask_address = distributed.get_worker().address
    return work(pickle.loads(sealed))


class _Dask:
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
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # `run` says what broke
        self._closed = threading.Event()
        threading.Thread(target=self._remind, args=(address,), daemon=True).start()
        threads = self._client.nthreads().values()
        if not threads:
            say(f"The cluster at {address} has no workers yet; waiting for them.")
        elif max(threads) > 1:
            say("A worker does one run at a time; start more workers, each with --nthreads 1.")

    def _remind(self, address: str) -> None:
        while not self._closed.wait(_REMIND_S):
            with contextlib.suppress(Exception):  # a lost scheduler is reported by `run`
                if not self._client.nthreads():
                    say(f"The cluster at {address} has no workers; waiting for them.")

    def run(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], avoid: Avoided = ()
    ) -> Iterator[tuple[int, Result | Lost]]:
        """Dask blames every task that a dying worker held, so each of those then runs alone."""
        suspects, avoid = [], avoid or [()] * len(tasks)
        for index, result in self._together(work, tasks, avoid):
            if isinstance(result, Lost) and result is not NO_WORKER and len(tasks) > 1:
                suspects.append(index)
            else:
                yield index, result
        for index in suspects:
            for _, result in self._together(work, [tasks[index]], [avoid[index]]):
                yield index, result

    def _present(self) -> set[str]:
        try:
            return set(self._client.nthreads())
        except OSError:
            raise ToolError(_SCHEDULER_LOST) from None

    def _together(
        self, work: Callable[[Task], Result], tasks: Sequence[Task], avoid: Avoided
    ) -> Iterator[tuple[int, Result | Lost]]:
        import distributed

        # Sealed, since Dask would take a list or a dataclass apart. What `work` holds is sent once,
        # as a task's result, which the scheduler can make again when it loses a worker.
        shared = self._client.submit(_opened, pickle.dumps(work), _release(), pure=False)
        groups: dict[frozenset[str], list[int]] = {}
        for index, names in enumerate(avoid):
            groups.setdefault(frozenset(names), []).append(index)
        indices: dict[Any, int] = {}  # by future
        confined: dict[Any, set[str]] = {}  # the workers that a future may run on, if not all
        for avoided, group in groups.items():
            allowed = self._present() - avoided if avoided else set()
            if avoided and not allowed:
                yield from ((index, NO_WORKER) for index in group)
                continue
            sealed = [pickle.dumps(tasks[index]) for index in group]
            futures = self._client.map(
                _call, sealed, work=shared, pure=False, workers=sorted(allowed) or None
            )
            indices |= zip(futures, group, strict=True)
            confined |= dict.fromkeys(futures if allowed else (), allowed)
        ended = distributed.as_completed(indices, loop=self._client.loop)
        while indices:
            if confined and not ended.has_ready():
                # Dask would wait forever for a worker that is gone.
                time.sleep(_POLL_S)
                present = self._present()
                for future in [key for key, allowed in confined.items() if not allowed & present]:
                    del confined[future]
                    future.cancel()
                    yield indices.pop(future), NO_WORKER
            elif (future := next(ended)) in indices:
                confined.pop(future, None)
                index = indices.pop(future)
                try:
                    yield index, future.result()
                except distributed.KilledWorker:
                    yield index, Lost()
                except CancelledError:
                    raise ToolError(_SCHEDULER_LOST) from None
                future.release()

    def close(self) -> None:
        self._closed.set()
        self._client.close()


@contextlib.contextmanager
def open_workers(jobs: int, scheduler: str | None = None) -> Iterator[Workers]:
    """Leaving the block, by an error too, drops the tasks that are not done."""
    with contextlib.closing(_Dask(scheduler) if scheduler else _Local(jobs)) as workers:
        yield workers
