"""Running work on every core: in threads when it waits on simulators, else in processes."""

import contextlib
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from stuckat.core.errors import ToolError

if TYPE_CHECKING:  # `--help` needs only `cores`
    from multiprocessing.connection import Connection

Item = TypeVar("Item")
Result = TypeVar("Result")
Advance = Callable[[int], None]  # counts finished work


def cores() -> int:
    """Count the cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def map_threads(
    work: Callable[[Item, Advance], Result], items: Sequence[Item], advance: Advance, jobs: int
) -> list[Result]:
    """Apply `work` to each item, keeping their order. An error drops the work not yet begun."""
    from concurrent.futures import ThreadPoolExecutor

    if min(jobs, len(items)) <= 1:
        return [work(item, advance) for item in items]
    pool = ThreadPoolExecutor(jobs)
    try:
        return list(pool.map(lambda item: work(item, advance), items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Compute each item in another thread, while the one before it is being used."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(list, itertools.islice(items, 1))
        while ready := coming.result():
            coming = pool.submit(list, itertools.islice(items, 1))
            yield ready[0]


def _serve(
    work: Callable[[Item, Advance], Result],
    items: Sequence[Item],
    parent: "Connection",
    inherited: Sequence["Connection"],
) -> None:
    """Do each item whose index arrives. Losing the parent, even to SIGKILL, ends the process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports Ctrl-C, and stops us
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
    """As `map_threads`, but free of the GIL. Workers are forked, so only results are copied.

    Forking is safe only on Linux; elsewhere this uses threads.
    """
    import multiprocessing
    from multiprocessing.connection import wait

    if sys.platform != "linux" or min(jobs, len(items)) <= 1:
        return map_threads(work, items, advance, jobs)
    context = multiprocessing.get_context("fork")
    waiting = iter(range(len(items)))
    results: dict[int, Result] = {}
    busy: dict[Any, int] = {}
    workers: dict[Any, Any] = {}

    def assign(connection: "Connection") -> None:
        if (index := next(waiting, None)) is not None:
            connection.send(index)
            busy[connection] = index

    try:
        for _ in range(min(jobs, len(items))):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(work, items, theirs, [*workers, ours]))
            process.start()
            workers[ours] = process
            theirs.close()
            assign(ours)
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
        for connection, process in workers.items():
            process.kill()
            process.join()
            connection.close()
    return [results[index] for index in range(len(items))]
