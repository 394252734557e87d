"""Filling the cache in another process, while this one does something else.

The extractor compiles its Verilator simulator in this way while the fast engine runs. A thread
would not do, because the fast engine forks, and a fork is unsafe while another thread is working.
"""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator

from stuckat.core.workers.parallel import exit_when_terminated
from stuckat.core.workers.progress import progress


def _run_quietly(work: Callable[[], object]) -> None:
    exit_when_terminated()
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(BaseException):
        work()


@contextlib.contextmanager
def prepared_meanwhile(work: Callable[[], object], title: str) -> Iterator[None]:
    """Run `work` in a forked process during the block, and wait for it when the block ends.

    The work's result, its messages and its errors are all dropped, so the caller must do the same
    work again afterwards. It then finds the result in the cache, or meets the error itself. Forking
    is safe only on Linux, so elsewhere nothing is run.

    Args:
        work: Puts something into the cache. It is stopped if the block raises.
        title: The progress message to show, if the work takes longer than the block.
    """
    import multiprocessing

    if sys.platform != "linux":
        yield
        return
    process = multiprocessing.get_context("fork").Process(target=_run_quietly, args=(work,))
    process.start()
    try:
        yield
        if process.is_alive():
            with progress(title):
                process.join()
    finally:
        process.terminate()
        process.join()
