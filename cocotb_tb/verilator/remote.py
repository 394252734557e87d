"""Driving simulators from outside: send rows of input values, get rows of output values."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Self

from stuckat.cocotb_tb.verilator.build import Simulator
from stuckat.cocotb_tb.verilator.runner import Bench
from stuckat.core.errors import ToolError

Row = Sequence[int]


class _Connection:
    def __init__(self, simulator: Simulator, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        their_requests, our_requests = os.pipe()
        our_replies, their_replies = os.pipe()
        settings = {
            "inputs": inputs,
            "outputs": outputs,
            "data": [str(path) for path in simulator.data],
            "requests": their_requests,
            "replies": their_replies,
        }
        pipes = (their_requests, their_replies)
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
        with contextlib.suppress(BrokenPipeError):  # the missing reply reports it
            print(json.dumps(rows), file=self.requests, flush=True)
        reply = self.replies.readline()
        if not reply.endswith("\n"):
            raise self.bench.stopped_early()
        results: list[list[int]] = json.loads(reply)
        return results

    def close(self) -> None:
        self.bench.stop()
        with contextlib.suppress(BrokenPipeError):
            self.requests.close()
        self.replies.close()


class Remote:
    """Simulators of one design, one for each thread that is using it."""

    def __init__(self, simulator: Simulator, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._recipe = (simulator, inputs, outputs)
        self._lock = threading.Lock()
        self._all: list[_Connection] = []
        self._idle: list[_Connection] = []
        self._open = True

    @contextlib.contextmanager
    def connect(self) -> Iterator[Callable[[Sequence[Row]], list[list[int]]]]:
        """Borrow a simulator, as a function that drives each row and reads the settled outputs."""
        with self._lock:
            if not self._open:
                raise ToolError("the simulator has been closed")
            if not self._idle:
                self._all.append(_Connection(*self._recipe))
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
