"""Showing progress and status on stderr, which leaves stdout for a command's data.

On a terminal, progress is a bar. When stderr goes to a log, it is a line every ten seconds or so.
"""

import datetime
import math
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

from stuckat.core.workers.parallel import Advance

_LOG_EVERY_S = 10.0
_style: Literal["bars", "lines", "nothing"] = "bars"


def print_status(message: str) -> None:
    """Print one line of status on stderr."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def _showing(style: Literal["lines", "nothing"]) -> Iterator[None]:
    global _style
    before, _style = _style, style
    try:
        yield
    finally:
        _style = before


def without_bars() -> AbstractContextManager[None]:
    """Show progress as lines during the block, since several workers' bars would clash."""
    return _showing("lines")


def without_progress() -> AbstractContextManager[None]:
    """Hide the progress of work that begins in the block, since it is part of a larger task."""
    return _showing("nothing")


@contextmanager
def _bar(title: str, total: int | None) -> Iterator[Advance]:
    """Show progress as a bar. Only this needs rich, which is slow to import."""
    from rich import progress as rich
    from rich.console import Console

    with rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        speed_estimate_period=math.inf,  # Average over all updates, which may be hours apart.
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _log_lines(title: str, total: int | None) -> Iterator[Advance]:
    """Show progress as a line now and then."""
    started = last_logged = time.monotonic()
    done, lock = 0, threading.Lock()

    def add(amount: int) -> None:
        nonlocal done, last_logged
        with lock:
            done += amount
        if total and time.monotonic() - last_logged > _LOG_EVERY_S:
            last_logged, share = time.monotonic(), done / total
            status = f"{title}: {share:.0%}"
            if 0 < share < 1:
                seconds_left = round((last_logged - started) * (1 / share - 1))
                status += f", about {datetime.timedelta(seconds=seconds_left)} left"
            print_status(status)

    if total is None:
        print_status(f"{title} ...")
    yield add


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Advance]:
    """Show the progress of the block, and say how long it took when it ends.

    Args:
        title: What is being done.
        total: The amount of work, in any unit, or None if that is not known.

    Yields:
        A function that any thread may call with an amount of finished work. Once the block has
        ended, the function raises `CancelledError`, which is how Ctrl-C reaches worker threads.
    """
    if _style == "nothing":
        yield lambda _: None
        return
    show = _bar if _style == "bars" and sys.stderr.isatty() else _log_lines
    started, running = time.monotonic(), True
    with show(title, total) as add:

        def advance(amount: int) -> None:
            if not running:
                raise CancelledError
            add(amount)

        try:
            yield advance
        finally:
            running = False
    print_status(f"{title}: {time.monotonic() - started:.1f} s")
