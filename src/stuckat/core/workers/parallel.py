"""Spreading a list of work, such as batches of faults, over this machine's cores.

Use `map_threads` for work that waits on another program, such as a simulator, and `map_processes`
for work that holds the GIL. Both pass the workers' progress on to the caller's progress bar.
"""

import contextlib
import itertools
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from stuckat.core.errors import ToolError

if TYPE_CHECKING:  # Slow imports are put off, since `--help` imports this module.
    from multiprocessing.connection import Connection

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], None]  # adds an amount of finished work to a progress bar

_GIVING_WAY = 4  # At this niceness, two processes together weigh less than one ordinary process.
_SECONDS_TO_TIDY_UP = 1.0  # that a worker gets before it is killed, when its work is abandoned


def available_cores() -> int:
    """Count the cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_threads(
    work: Callable[[Item, Advance], Result], items: Sequence[Item], advance: Advance, jobs: int
) -> list[Result]:
    """Apply `work` to each item in threads, and give the results in the items' order.

    Args:
        work: Takes an item and `advance`. If it raises, the items not yet begun are dropped.
        items: The pieces of work.
        advance: Receives the progress that `work` reports.
        jobs: The most items to work on at once.
    """
    from concurrent.futures import ThreadPoolExecutor

    if min(jobs, len(items)) <= 1:
        return [work(item, advance) for item in items]
    pool = ThreadPoolExecutor(jobs)
    try:
        return list(pool.map(lambda item: work(item, advance), items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def prefetch(items: Iterator[Item]) -> Iterator[Item]:
    """Yield an iterator's items, computing the next in another thread while the caller uses one."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        next_item = pool.submit(list, itertools.islice(items, 1))
        while ready := next_item.result():
            next_item = pool.submit(list, itertools.islice(items, 1))
            yield ready[0]


def exit_when_terminated() -> None:
    """Have SIGTERM raise `SystemExit`, so that a worker stops its tools and deletes its files."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))


def _serve(
    work: Callable[[Item, Advance], Result],
    items: Sequence[Item],
    parent: "Connection",
    inherited: Sequence["Connection"],
    niceness: int,
) -> None:
    """Run in a forked worker: do each item whose index the parent sends, and send back the result.

    The worker ends when its pipe closes, even if the parent was killed. For the pipe to close then,
    the worker must first close the parent's ends of all pipes, which it has `inherited` through the
    fork.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and stops us.
    exit_when_terminated()
    os.nice(niceness)
    for connection in inherited:
        connection.close()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            item = items[parent.recv()]
            try:
                parent.send(("done", work(item, lambda amount: parent.send(("advance", amount)))))
            except Exception as error:
                error.add_note(traceback.format_exc())
                parent.send(("failed", error))


def map_processes(
    work: Callable[[Item, Advance], Result], items: Sequence[Item], advance: Advance, jobs: int
) -> list[Result]:
    """Do as `map_threads`, with the same arguments, but in processes that do not share the GIL.

    The workers are forked, so only the results are pickled. Forking is safe only on Linux;
    elsewhere this uses threads.
    """
    import multiprocessing
    from multiprocessing.connection import wait

    if sys.platform != "linux" or min(jobs, len(items)) <= 1:
        return map_threads(work, items, advance, jobs)
    context = multiprocessing.get_context("fork")
    # A process from `background.py` may be running. It can use only one core, so it should have
    # that core to itself, and the workers should take what is left.
    niceness = _GIVING_WAY if multiprocessing.active_children() else 0
    waiting = iter(range(len(items)))
    results: dict[int, Result] = {}
    busy: dict[Any, int] = {}  # by a worker's pipe: the index of the item that it is working on
    workers: dict[Any, Any] = {}  # by a worker's pipe: its process

    def assign(connection: "Connection") -> None:
        if (index := next(waiting, None)) is not None:
            connection.send(index)
            busy[connection] = index

    try:
        for _ in range(min(jobs, len(items))):
            parent_end, worker_end = context.Pipe()
            process = context.Process(
                target=_serve, args=(work, items, worker_end, [*workers, parent_end], niceness)
            )
            process.start()
            workers[parent_end] = process
            worker_end.close()
            assign(parent_end)
        while busy:
            connection: Any
            for connection in wait(busy):
                kind, value = connection.recv()
                if kind == "failed":
                    raise value
                if kind == "advance":
                    advance(value)
                else:
                    results[busy.pop(connection)] = value
                    assign(connection)
    except (EOFError, ConnectionError):
        raise ToolError("a worker process died, perhaps for lack of memory; try --jobs 1") from None
    finally:
        for connection in busy:
            workers[connection].terminate()
        deadline = time.monotonic() + _SECONDS_TO_TIDY_UP
        for connection in busy:
            workers[connection].join(max(0.0, deadline - time.monotonic()))
        for connection, process in workers.items():
            process.kill()
            process.join()
            connection.close()
    return [results[index] for index in range(len(items))]
