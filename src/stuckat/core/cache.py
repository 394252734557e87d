"""The cache folder, which holds tools and builds that any process may share or make again."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from stuckat.core.errors import ToolError


def cache_root() -> Path:
    """The folder for tools and builds: `$STUCKAT_CACHE`, or the user's cache folder."""
    chosen = os.environ.get("STUCKAT_CACHE")
    return Path(chosen).resolve() if chosen else platformdirs.user_cache_path("stuckat")


def cache_folder(name: str) -> Path:
    """Make a folder in the cache, for what cannot be done without one."""
    try:
        (folder := cache_root() / name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ToolError(
            f"cannot write the cache, {cache_root()}: {error.strerror}; set STUCKAT_CACHE to "
            "another folder"
        ) from None
    return folder


def cached_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """Give a folder of the cache, calling `fill` on it first if no process has finished it.

    It is filled in place, since installed programs record their own path.
    """
    folder = cache_root() / name
    finished = folder / ".finished"
    if not finished.exists():
        cache_folder(str(Path(name).parent))
        with FileLock(f"{folder}.lock"):
            if not finished.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                finished.touch()
    return folder
