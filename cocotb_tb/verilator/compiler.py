"""Running Verilator, which turns Verilog into C++, and g++, which turns that into a program.

We call both ourselves, because cocotb's own runner compiles Verilator's runtime library again for
each design. Here the library and its headers are compiled once, and kept in the cache. Verilator's
makefile supplies the compiler's flags, and the rules in `_RULES` do the rest.
"""

import functools
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from stuckat.cocotb_tb.verilator.toolchain import find_verilator
from stuckat.core.errors import ToolError
from stuckat.core.files.atomic import digest
from stuckat.core.files.cache import cached_folder
from stuckat.core.workers.parallel import available_cores

PROGRAM = "Vtop"  # the class name that cocotb's main program expects

_PRELUDE = "".join(f'#include "verilated{part}.h"\n' for part in ("", "_dpi", "_syms", "_vpi"))
_RULES = f"""\
.PHONY: library simulator
library: $(VK_GLOBAL_OBJS)
prelude.h.gch: prelude.h
\t$(CXX) -O0 $(CXXFLAGS) $(CPPFLAGS) -x c++-header -o $@ $<
simulator: $(patsubst %.cpp,%.o,$(wildcard part*.cpp))
\t$(LINK) $(LDFLAGS) $^ runtime/*.o -Lcocotb -lcocotbvpi_verilator $(LDLIBS) -o {PROGRAM}
"""
# The C++ is compiled in parts. Each part costs half a second whatever it holds, and g++ needs about
# 200 bytes of memory for each byte of a part.
_SMALLEST_PART_BYTES = 150_000
_LARGEST_PART_BYTES = 3_000_000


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


def verilate(folder: Path, arguments: Sequence[str]) -> None:
    """Have Verilator write C++ and a makefile into `folder`, which holds the sources."""
    verilator = find_verilator()
    # make cannot take paths with spaces, so it reaches everything outside the folder through links.
    (folder / "root").symlink_to(verilator.root)
    (folder / "python").symlink_to(Path(sys.executable).resolve())
    common = ["--cc", "--exe", "--prefix", PROGRAM, "-Mdir", ".", "-Wno-fatal", "--no-MMD"]
    run_tool(
        [verilator.program, *common, *arguments], folder, "Verilator could not read the design"
    )


def make(folder: Path, *arguments: str, jobs: int) -> None:
    """Run the makefile that `verilate` wrote. By default, it builds `PROGRAM` without cocotb."""
    # conda-forge's Verilator names its own compiler and Python, which we do not install.
    tools = ["CXX=g++", "LINK=g++", "AR=ar", "PYTHON3=./python", "VERILATOR_ROOT=root"]
    command = ["make", *tools, f"-j{jobs}", "-f", f"{PROGRAM}.mk", *arguments]
    run_tool(command, folder, "g++ could not compile Verilator's output")


@functools.cache
def _compiler_version() -> str:
    return subprocess.run(["g++", "--version"], capture_output=True, text=True).stdout


def _runtime_key() -> str:
    versions = (find_verilator().version, _compiler_version(), platform.machine())
    return digest(*versions, _PRELUDE, _RULES)


def toolchain_key() -> str:
    """Hash what every build depends on: the tools' versions, the CPU's kind, and this file."""
    import importlib.metadata

    return digest(_runtime_key(), importlib.metadata.version("cocotb"), Path(__file__).read_bytes())


def _shared_runtime(scratch: Path) -> Path:
    """Return the cache's folder with Verilator's library and headers, compiled for all designs."""

    def fill(folder: Path) -> None:
        (scratch / "prelude.h").write_text(_PRELUDE)
        # On macOS, g++ is clang, which refuses a compiled header once its sources have moved.
        header = [] if "clang" in _compiler_version() else ["prelude.h.gch"]
        targets = ["-f", "rules.mk", "library", *header]
        make(scratch, *targets, "OPT_GLOBAL=-O1", jobs=available_cores())
        for name in ("prelude.h", *header, *(path.name for path in scratch.glob("verilated*.o"))):
            shutil.move(scratch / name, folder)

    return cached_folder(f"runtime-{_runtime_key()[:16]}", fill)


def _deal_into_parts(sources: Sequence[Path], jobs: int) -> list[list[Path]]:
    """Split C++ files into parts of nearly equal size, one for each core if that is worth it."""
    sizes = {source: source.stat().st_size for source in sources}
    total = sum(sizes.values())
    count = max(min(jobs, total // _SMALLEST_PART_BYTES), total // _LARGEST_PART_BYTES + 1)
    parts: list[list[Path]] = [[] for _ in range(min(count, len(sources)))]
    for source in sorted(sources, key=lambda source: (-sizes[source], source)):
        min(parts, key=lambda part: sum(map(sizes.__getitem__, part))).append(source)
    return parts


def compile_for_cocotb(folder: Path, jobs: int) -> None:
    """Compile what `verilate` wrote into `folder`, and link it with cocotb as `PROGRAM`."""
    from cocotb_tools import config

    (folder / "rules.mk").write_text(_RULES)
    (folder / "cocotb").symlink_to(config.libs_dir)
    (folder / "runtime").symlink_to(_shared_runtime(folder))
    main = shutil.copy(config.share_dir / "lib/verilator/verilator.cpp", folder / "main.cpp")
    sources = [Path(main), *folder.glob(f"{PROGRAM}*.cpp")]
    for number, part in enumerate(_deal_into_parts(sources, jobs)):
        includes = (f'#include "{source.name}"\n' for source in sorted(part))
        (folder / f"part{number}.cpp").write_text("".join(includes))
    # Most of a run is spent in cocotb, so optimising the C++ would cost more than it saves.
    flags = "OPT_FAST=-O0 -pipe -w -include runtime/prelude.h"
    make(folder, "-f", "rules.mk", "simulator", flags, jobs=jobs)
