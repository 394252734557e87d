"""Driving simulators from our own process, by sending rows of inputs and reading back outputs.

cocotb runs its Python inside the simulator's process. So that the rest of our code need not run
there, `Remote` starts each simulator with `bench_remote.py`, and talks to it through two pipes.
"""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from stuckat.cocotb_tb.verilator.build import Simulator
from stuckat.cocotb_tb.verilator.runner import Bench
from stuckat.core.errors import ToolError

Row = Sequence[int]  # one value for each input port


class _Connection:
    """One running simulator, and the pipes to it."""

    def __init__(
        self,
        simulator: Simulator,
        inputs: Sequence[str],
        outputs: Sequence[str],
        strobe: str | None,
    ) -> None:
        bench_requests, our_requests = os.pipe()
        our_replies, bench_replies = os.pipe()
        settings = {
            "inputs": inputs,
            "outputs": outputs,
            "strobe": strobe,
            "data": [str(path) for path in simulator.data],
            "requests": bench_requests,
            "replies": bench_replies,
        }
        pipes = (bench_requests, bench_replies)
        try:
            self.bench = Bench(
                simulator, "stuckat.cocotb_tb.verilator.bench_remote", settings, pipes
            )
        except ToolError:
            os.close(our_requests)
            os.close(our_replies)
            raise
        finally:
            for pipe in pipes:
                os.close(pipe)
        self.requests = os.fdopen(our_requests, "w")
        self.replies = os.fdopen(our_replies)

    def apply(self, rows: Sequence[Row]) -> list[list[int]]:
        """Drive each row in turn, and return the settled outputs after each."""
        with contextlib.suppress(BrokenPipeError):  # The missing reply is reported below.
            print(json.dumps(rows), file=self.requests, flush=True)
        reply = self.replies.readline()
        if not reply.endswith("\n"):
            raise self.bench.stopped_early()
        results: list[list[int]] = json.loads(reply)
        return results

    def close(self) -> None:
        """Stop the simulator and close the pipes."""
        self.bench.stop()
        with contextlib.suppress(BrokenPipeError):
            self.requests.close()
        self.replies.close()


class Remote:
    """A pool of simulators of one design. It starts another whenever all of them are busy.

    Use the pool in a `with` block. The simulators are stopped when the block ends.

    Args:
        simulator: The program to start.
        inputs: The ports to drive, in the order of a row's values.
        outputs: The ports to read, in the order of a reply's values.
        strobe: A further port, which starts at 0 and is inverted along with each row.
    """

    def __init__(
        self,
        simulator: Simulator,
        inputs: Sequence[str],
        outputs: Sequence[str],
        strobe: str | None = None,
    ) -> None:
        self._connection_arguments = (simulator, inputs, outputs, strobe)
        self._lock = threading.Lock()
        self._all: list[_Connection] = []
        self._idle: list[_Connection] = []
        self._open = True

    @contextlib.contextmanager
    def connect(self) -> Iterator[Callable[[Sequence[Row]], list[list[int]]]]:
        """Borrow a simulator, as a function that drives each row and returns the settled outputs.

        The simulator keeps whatever state the previous borrower left in it.
        """
        with self._lock:
            if not self._open:
                raise ToolError("the simulator has been closed")
            if not self._idle:
                self._all.append(_Connection(*self._connection_arguments))
                self._idle.append(self._all[-1])
            connection = self._idle.pop()
        yield connection.apply
        with self._lock:
            self._idle.append(connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open = False
            for connection in self._all:
                connection.close()
