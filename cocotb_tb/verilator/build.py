"""Compiling Verilog into simulator programs, which are kept in the cache.

Three things are built with `build_simulator`: a built-in unit's RTL, a netlist with selectable
faults (`lanes.py`), and a user's RTL. `compiler.py` runs the tools, and `runner.py` or `remote.py`
then starts the program.
"""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from stuckat.cocotb_tb.verilator.compiler import (
    PROGRAM,
    compile_for_cocotb,
    run_tool,
    toolchain_key,
    verilate,
)
from stuckat.cocotb_tb.verilator.toolchain import find_libpython, find_verilator
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import digest, scratch_folder
from stuckat.core.files.cache import cached_folder
from stuckat.core.workers.parallel import available_cores
from stuckat.core.workers.progress import progress
from stuckat.gates.hdl.built_in_units import BuiltInDesign

_MEMORY_FILES = "*.mem"


@dataclass(frozen=True, slots=True, kw_only=True)
class Simulator:
    """A compiled simulator: the folder that holds its program, and the name of its top module."""

    folder: Path
    top: str

    @property
    def program(self) -> Path:
        return self.folder / PROGRAM

    @property
    def data(self) -> list[Path]:
        """The files that the design loads from its working folder."""
        return sorted(self.folder.glob(_MEMORY_FILES))


def build_simulator(
    *,
    title: str,
    key: str,
    top: str,
    ports: Iterable[str],
    write: Callable[[Path], list[str]],
    jobs: int | None = None,
) -> Simulator:
    """Build a cocotb simulator, unless the cache already has it.

    Args:
        title: The progress message to show while building.
        key: A hash of everything in the sources, under which the simulator is cached.
        top: The top module.
        ports: The signals of the top module that the bench will drive or read.
        write: Puts the sources into a folder, and returns Verilator's arguments for them.
        jobs: How many cores to compile on. The default is all of them.

    Raises:
        ToolError: A tool is missing, or cannot compile the design.
    """
    require_extra("rtl", "cocotb")
    find_verilator()
    find_libpython()

    def fill(folder: Path) -> None:
        with scratch_folder() as scratch, progress(title):
            # Exposing every signal, as cocotb's own runner does, slows building and simulating.
            public = [f'public_flat_rw -module "{top}" -var "{port}"\n' for port in ports]
            (scratch / "ports.vlt").write_text("".join(["`verilator_config\n", *public]))
            verilate(scratch, ["--vpi", "--top-module", top, "ports.vlt", *write(scratch)])
            compile_for_cocotb(scratch, jobs or available_cores())
            for path in (scratch / PROGRAM, *scratch.glob(_MEMORY_FILES)):
                shutil.move(path, folder)

    name = digest(toolchain_key(), Path(__file__).read_bytes(), key)[:16]
    return Simulator(folder=cached_folder(f"sim-{name}", fill), top=top)


def build_rtl(design: BuiltInDesign) -> Simulator:
    """Build a simulator of a built-in unit's RTL, with no faults added."""
    return build_simulator(
        title=f"{design.name}: compiling the RTL with Verilator",
        key=design.source_digest(),
        top=design.top,
        ports=[*design.driven_ports, *(bus.port for bus in design.outputs)],
        write=design.copy_sources,
    )


def lint(design: BuiltInDesign) -> None:
    """Raise `ToolError` if Verilator has any warning about a design."""
    with scratch_folder() as scratch:
        options = ["--lint-only", "-Wall", "--top-module", design.top]
        command = [str(find_verilator().program), *options, *design.copy_sources(scratch)]
        run_tool(command, scratch, f"Verilator's lint refuses {design.name}")
