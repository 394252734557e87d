"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import datetime
import math
import sys
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager

from rich import progress as rich
from rich.console import Console

from stuckat.core.workers.parallel import Advance

_LOG_EVERY_S = 10.0


def say(message: str) -> None:
    """Print one line of status."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Advance]:
    """Yield a function that any thread may call to count finished work.

    It raises once the block has ended, which is how Ctrl-C reaches worker threads.
    """
    on_terminal = sys.stderr.isatty()
    bar = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        speed_estimate_period=math.inf,  # a training run may take hours
        transient=True,
        redirect_stdout=False,
        disable=not on_terminal,
    )
    task = bar.add_task(title, total=total)
    started = logged = time.monotonic()
    running = True

    def advance(amount: int) -> None:
        nonlocal logged
        if not running:
            raise CancelledError
        bar.advance(task, amount)
        if not on_terminal and total and time.monotonic() - logged > _LOG_EVERY_S:
            logged = time.monotonic()
            share = bar.tasks[0].completed / total
            left = datetime.timedelta(seconds=round((logged - started) * (1 / (share or 1) - 1)))
            say(f"{title}: {share:.0%}" + f", about {left} left" * (0 < share < 1))

    if on_terminal:
        bar.start()
    elif total is None:
        say(f"{title} ...")
    try:
        yield advance
    finally:
        running = False
        if on_terminal:
            bar.stop()
    say(f"{title}: {time.monotonic() - started:.1f} s")
