"""Running a cocotb bench in a simulator, and reading its verdict from the results file."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from stuckat.cocotb_tb.verilator.build import Simulator
from stuckat.cocotb_tb.verilator.toolchain import find_libpython
from stuckat.core.errors import ToolError

_SETTINGS = "STUCKAT_BENCH"


def bench_settings() -> Any:
    """Inside a bench: give the settings that it was started with."""
    return json.loads(os.environ[_SETTINGS])


def _environment(simulator: Simulator, module: str, settings: object) -> dict[str, str]:
    from cocotb_tools import config

    # A filter or results path left over from the user's own cocotb work must not reach our bench.
    theirs = ("COCOTB_", "GPI_", "PYGPI_", "PYTEST_")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(theirs)}
    search = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    return environment | {
        search: os.pathsep.join(filter(None, [str(config.libs_dir), environment.get(search)])),
        "GPI_USERS": f"{find_libpython()};{config.pygpi_entry_point()}",
        "PYGPI_PYTHON_BIN": sys.executable,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
        "TOPLEVEL_LANG": "verilog",
        "COCOTB_TOPLEVEL": simulator.top,
        "COCOTB_TEST_MODULES": module,
        "COCOTB_TRUST_INERTIAL_WRITES": "1",
        "COCOTB_REWRITE_ASSERTION_FILES": "",
        _SETTINGS: json.dumps(settings),
    }


class Bench:
    """A running simulator. `pipes` are file descriptors that it inherits."""

    def __init__(
        self,
        simulator: Simulator,
        module: str,
        settings: Mapping[str, object],
        pipes: Sequence[int] = (),
    ) -> None:
        self._program = simulator.program
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        environment = _environment(simulator, module, settings)
        with (self._folder / "log").open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    [simulator.program],
                    cwd=self._folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=pipes,
                )
            except OSError as error:
                self._scratch.cleanup()
                raise ToolError(
                    f"cannot start the simulator {self._program}: {error.strerror}; run the "
                    "command again, and if this recurs, set STUCKAT_CACHE to a folder from which "
                    "programs may be run"
                ) from None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._scratch.cleanup()

    def finish(self) -> list[str | None]:
        """Wait for the end, and give each test's failure, or None if it passed.

        The exit status does not tell whether the tests passed, and running no test is an error.
        """
        try:
            self._process.wait()
            try:
                cases = list(ElementTree.parse(self._folder / "results.xml").iter("testcase"))
            except (FileNotFoundError, ElementTree.ParseError):
                cases = []
            if not cases:
                raise self._death()
            return [_failure(case) for case in cases]
        finally:
            self.stop()

    def stopped_early(self) -> ToolError:
        """Wait for a simulator that has stopped replying, and describe how it ended."""
        (failure, *_) = self.finish()
        return ToolError(
            f"the simulator {self._program} stopped early: {failure or 'its bench ended'}"
        )

    def _death(self) -> ToolError:
        status = self._process.returncode
        if status < 0:
            ending = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        else:
            ending = f"exited with code {status}"
        if status == -signal.SIGKILL:
            fix = "that usually means too little memory, so free some or lower --jobs"
        else:
            fix = f"delete {self._program.parent} to have it built again"
        message = f"the simulator {self._program} {ending} before any test finished; {fix}"
        # The log is only shown, so no byte in it may hide the error.
        log = (self._folder / "log").read_text("utf-8", "backslashreplace").splitlines()
        if log:
            message += ". Its last output was:\n" + "\n".join(log[-10:])
        return ToolError(message)


def _failure(case: ElementTree.Element) -> str | None:
    for child in case:
        if child.tag in ("failure", "error", "skipped"):
            return child.get("message") or child.tag
    return None
