"""Finding Verilator and the tools that it needs, or installing Verilator from conda-forge.

`build.py` and `runner.py` call this before they compile or start a simulator. A Verilator on PATH
is preferred if it is new enough. Otherwise one is downloaded into the cache, once.
"""

import asyncio
import functools
import os
import platform
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import ToolError
from stuckat.core.extras import require_extra
from stuckat.core.files.cache import cached_folder
from stuckat.core.workers.progress import progress

OLDEST = "5.036"  # the first version that cocotb 2.1 works with
INSTALLED = "5.052"  # the version that we download
# conda-forge's package also depends on a whole compiler and a Python. We install only these
# packages, and use the compiler and the Python that are already there.
_NEEDED_PACKAGES = ("verilator", "libstdcxx", "libgcc", "libzlib", "libcxx")
# The programs that Verilator needs, each with the Debian package that provides it.
_PREREQUISITES = {"make": "make", "g++": "g++", "ar": "binutils", "perl": "perl"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Verilator:
    """An installation of Verilator that runs and is new enough."""

    program: Path
    version: str
    root: Path  # the folder that holds its C++ runtime


def _output_of(program: Path, *arguments: str) -> str:
    """Return what a program prints, or an empty string if it cannot be started."""
    try:
        return os.fsdecode(
            subprocess.run([program, *arguments], capture_output=True).stdout
        ).strip()
    except OSError:
        return ""


def _describe(program: Path) -> Verilator | None:
    """Ask a Verilator for its version and root. Return None if it is too old or does not run."""
    version = re.match(r"Verilator (\d+\.\d+)", _output_of(program, "--version"))
    if version is None or float(version[1]) < float(OLDEST):
        return None
    root = Path(_output_of(program, "--getenv", "VERILATOR_ROOT"))
    return Verilator(program=program, version=version[1], root=root)


async def _download(prefix: Path, scratch: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [f"verilator=={INSTALLED}"],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    needed = [record for record in records if record.name.normalized in _NEEDED_PACKAGES]
    await rattler.install(needed, prefix, cache_dir=scratch / "packages", show_progress=False)


def _install(prefix: Path) -> None:
    require_extra("rtl", "rattler")
    with (
        progress(f"installing Verilator {INSTALLED} from conda-forge into {prefix}"),
        tempfile.TemporaryDirectory(dir=prefix.parent) as scratch,
    ):
        try:
            asyncio.run(_download(prefix, Path(scratch)))
        except Exception as error:  # rattler's errors have no narrower base class.
            raise ToolError(
                f"could not install Verilator from conda-forge ({str(error).splitlines()[0]}); "
                f"check the network, or put Verilator {OLDEST} or newer on PATH"
            ) from None


@functools.cache
def find_verilator() -> Verilator:
    """Return the Verilator on PATH if it is new enough, or else one that we install in the cache.

    Raises:
        ToolError: A program that Verilator needs is missing, or Verilator cannot be installed or
            run.
    """
    for program, package in _PREREQUISITES.items():
        if shutil.which(program) is None:
            raise ToolError(
                f"Verilator needs {program}, which is not on PATH; "
                f"install it, for example with `sudo apt install {package}`"
            )
    if (on_path := shutil.which("verilator")) and (verilator := _describe(Path(on_path))):
        return verilator
    # Machines of several kinds may share one home folder, and so one cache.
    prefix = cached_folder(f"verilator-{INSTALLED}-{platform.machine()}", _install)
    # We run the binary itself, because its Perl wrapper fails in a path that has a space.
    if verilator := _describe(prefix / "bin" / "verilator_bin"):
        return verilator
    raise ToolError(
        f"the Verilator in {prefix} does not run; unset VERILATOR_ROOT if it is set, "
        "set STUCKAT_CACHE to a folder from which programs may be run, "
        f"or put Verilator {OLDEST} or newer on PATH"
    )


@functools.cache
def find_libpython() -> str:
    """Return the shared library through which cocotb starts Python inside a simulator."""
    import find_libpython as finder

    library: str | None = finder.find_libpython()
    if library is None:
        raise ToolError(
            "cocotb needs Python's shared library, and this Python has none; install it (for "
            "example `sudo apt install libpython3-dev`), or use a Python built with --enable-shared"
        )
    return library
