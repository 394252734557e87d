"""Compiling Verilog into simulator programs, which are kept in the cache.

Three things are built with `build_simulator`: a built-in unit's RTL, a netlist with selectable
faults (`reference.py`), and a user's RTL. `runner.py` or `remote.py` then starts the program. We
call Verilator and `make` directly, because cocotb's own runner exposes every signal and compiles
Verilator's runtime again for each design.
"""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stuckat.cocotb_tb.verilator.toolchain import find_libpython, find_verilator
from stuckat.core.errors import ToolError
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import digest, scratch_folder
from stuckat.core.files.cache import cached_folder
from stuckat.core.workers.parallel import available_cores
from stuckat.core.workers.progress import progress
from stuckat.gates.hdl.built_in_units import BuiltInDesign

PROGRAM = "Vtop"  # the class name that cocotb's main program expects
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


def run_tool(command: Sequence[str | Path], folder: Path, failure: str) -> None:
    """Run `command` in `folder`. If it fails, raise `ToolError` with `failure` and its output."""
    # Flags that an outer make passes down, such as its job server, mean nothing here.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MAKE")}
    run = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
    )
    if run.returncode != 0:
        lines = (run.stderr or run.stdout).splitlines()
        errors = [line for line in lines if line.startswith("%Error")]  # Warnings may bury them.
        shown = errors if len(errors) > 1 else lines
        raise ToolError(f"{failure}:\n" + "\n".join(shown[:20]))


def _make(folder: Path, *arguments: str) -> None:
    # conda-forge's Verilator names its own compiler and Python, which we do not install.
    tools = ["CXX=g++", "LINK=g++", "AR=ar", "PYTHON3=./python", "VERILATOR_ROOT=root"]
    command = ["make", *tools, f"-j{available_cores()}", "-f", f"{PROGRAM}.mk", *arguments]
    run_tool(command, folder, "g++ could not compile Verilator's output")


def compile_program(folder: Path, arguments: Sequence[str], make: Sequence[str] = ()) -> None:
    """Build `PROGRAM` from Verilog and a C++ main program, without cocotb or the cache.

    Args:
        folder: Holds the sources, and gets the program.
        arguments: Verilator's arguments, including the sources' names.
        make: Further arguments for make.
    """
    _verilate(folder, arguments)
    _make(folder, *make)


def _verilate(folder: Path, arguments: Sequence[str]) -> None:
    """Have Verilator write C++ and a makefile into `folder`."""
    verilator = find_verilator()
    # make cannot take paths with spaces, so it reaches everything outside the folder through links.
    (folder / "root").symlink_to(verilator.root)
    (folder / "python").symlink_to(Path(sys.executable).resolve())
    common = ["--cc", "--exe", "--prefix", PROGRAM, "-Mdir", ".", "-Wno-fatal", "--no-MMD"]
    run_tool(
        [verilator.program, *common, *arguments], folder, "Verilator could not read the design"
    )


def _toolchain_key() -> str:
    """Hash what every build depends on: the tools' versions, the CPU's kind, and this file."""
    import cocotb

    compiler = subprocess.run(["g++", "--version"], capture_output=True, text=True).stdout
    versions = (find_verilator().version, cocotb.__version__, compiler)
    return digest(*versions, platform.machine(), Path(__file__).read_bytes())


def _share_runtime(scratch: Path) -> list[str]:
    """Link to Verilator's runtime, compiled once for all designs, and return make's options."""

    def fill(folder: Path) -> None:
        (scratch / "runtime.mk").write_text("runtime: $(VK_GLOBAL_OBJS)\n")
        _make(scratch, "-f", "runtime.mk", "runtime", "OPT_GLOBAL=-O1")
        for compiled in scratch.glob("verilated*.o"):
            shutil.move(compiled, folder)

    runtime = cached_folder(f"runtime-{_toolchain_key()[:16]}", fill)
    (scratch / "runtime").symlink_to(runtime)
    objects = " ".join(f"runtime/{path.name}" for path in sorted(runtime.glob("*.o")))
    return [f"VK_GLOBAL_OBJS={objects}", *(f"--old-file={name}" for name in objects.split())]


def build_simulator(
    *, title: str, key: str, top: str, ports: Iterable[str], write: Callable[[Path], list[str]]
) -> Simulator:
    """Build a cocotb simulator, unless the cache already has it.

    Args:
        title: The progress message to show while building.
        key: A hash of everything in the sources, under which the simulator is cached.
        top: The top module.
        ports: The signals of the top module that the bench will drive or read.
        write: Puts the sources into a folder, and returns Verilator's arguments for them.

    Raises:
        ToolError: A tool is missing, or cannot compile the design.
    """
    require_extra("rtl", "cocotb")
    from cocotb_tools import config

    find_verilator()
    find_libpython()

    def fill(folder: Path) -> None:
        with scratch_folder() as scratch, progress(title):
            # Exposing every signal, as cocotb's own runner does, slows building and simulating.
            public = [f'public_flat_rw -module "{top}" -var "{port}"\n' for port in ports]
            (scratch / "ports.vlt").write_text("".join(["`verilator_config\n", *public]))
            shutil.copy(
                config.share_dir / "lib" / "verilator" / "verilator.cpp", scratch / "main.cpp"
            )
            (scratch / "cocotb").symlink_to(config.libs_dir)
            link = ["-LDFLAGS", "-Lcocotb -lcocotbvpi_verilator"]
            sources = ["ports.vlt", "main.cpp", *write(scratch)]
            _verilate(scratch, ["--vpi", "--top-module", top, *link, *sources])
            # Most of a run is spent in cocotb, so optimising the C++ would cost more than it saves.
            _make(scratch, "OPT_FAST=-O0", "VM_PARALLEL_BUILDS=0", *_share_runtime(scratch))
            for path in (scratch / PROGRAM, *scratch.glob(_MEMORY_FILES)):
                shutil.move(path, folder)

    return Simulator(
        folder=cached_folder(f"sim-{digest(_toolchain_key(), key)[:16]}", fill), top=top
    )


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
