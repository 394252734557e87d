"""Starting a simulator with a cocotb bench in it, and reading the bench's verdict.

`regression.py` and `remote.py` start their benches through `Bench`. The bench gets its settings
through an environment variable, and cocotb writes the verdict to a results file. If the simulator
dies instead, the error says how it ended and what to try.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from stuckat.cocotb_tb.verilator.build import Simulator
from stuckat.cocotb_tb.verilator.settings import SETTINGS_VARIABLE
from stuckat.cocotb_tb.verilator.toolchain import find_libpython
from stuckat.core.errors import ToolError


def _environment(simulator: Simulator, module: str, settings: object) -> dict[str, str]:
    """Return the environment in which the simulator loads cocotb and runs the bench `module`."""
    from cocotb_tools import config

    # A filter or results path left over from the user's own cocotb work must not reach our bench.
    inherited_prefixes = ("COCOTB_", "GPI_", "PYGPI_", "PYTEST_")
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(inherited_prefixes)
    }
    library_path = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
    return environment | {
        library_path: os.pathsep.join(
            filter(None, [str(config.libs_dir), environment.get(library_path)])
        ),
        "GPI_USERS": f"{find_libpython()};{config.pygpi_entry_point()}",
        "PYGPI_PYTHON_BIN": sys.executable,
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
        "TOPLEVEL_LANG": "verilog",
        "COCOTB_TOPLEVEL": simulator.top,
        "COCOTB_TEST_MODULES": module,
        "COCOTB_TRUST_INERTIAL_WRITES": "1",
        "COCOTB_REWRITE_ASSERTION_FILES": "",
        SETTINGS_VARIABLE: json.dumps(settings),
    }


class Bench:
    """A simulator that is running a cocotb bench, in a temporary folder of its own.

    Args:
        simulator: The program to start.
        module: The full name of the Python module that holds the bench's tests.
        settings: What the bench gets from `bench_settings`. It must be convertible to JSON.
        pipes: File descriptors for the simulator to inherit.

    Raises:
        ToolError: The program cannot be started.
    """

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
        """Kill the simulator if it is still running, and delete its folder."""
        self._process.kill()
        self._process.wait()
        self._scratch.cleanup()

    def finish(self) -> list[str | None]:
        """Wait for the simulator to end, and return each test's failure, or None if it passed.

        We read cocotb's results file, because the exit status does not show a failed test.

        Raises:
            ToolError: No test finished.
        """
        try:
            self._process.wait()
            try:
                cases = list(ElementTree.parse(self._folder / "results.xml").iter("testcase"))
            except (FileNotFoundError, ElementTree.ParseError):
                cases = []
            if not cases:
                raise self._error_for_exit()
            return [_failure(case) for case in cases]
        finally:
            self.stop()

    def stopped_early(self) -> ToolError:
        """Wait for a simulator that has stopped replying, and describe how it ended."""
        (failure, *_) = self.finish()
        return ToolError(
            f"the simulator {self._program} stopped early: {failure or 'its bench ended'}"
        )

    def _error_for_exit(self) -> ToolError:
        """Describe a simulator that ended without a result, and suggest a fix."""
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
        # A byte that is not UTF-8 must not raise a decoding error, which would hide `message`.
        log = (self._folder / "log").read_text("utf-8", "backslashreplace").splitlines()
        if log:
            message += ". Its last output was:\n" + "\n".join(log[-10:])
        return ToolError(message)


def _failure(case: ElementTree.Element) -> str | None:
    """Return the message of a test case that did not pass, or None if it passed."""
    for child in case:
        if child.tag in ("failure", "error", "skipped"):
            return child.get("message") or child.tag
    return None
