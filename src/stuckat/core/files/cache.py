"""The cache folder, which holds tools and builds that any process may share or make again."""

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from filelock import FileLock

from stuckat.core.errors import ToolError
from stuckat.core.files.atomic import new_file
from stuckat.core.workers.progress import say

_RECORD = ".finished"  # written last, with a fingerprint of each file in the folder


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


def _fingerprint(path: Path) -> str:
    """Describe all that can go wrong with a file: its bytes, and whether it may be run."""
    if path.is_symlink():
        return f"link to {path.readlink()}"
    with path.open("rb") as file:
        contents = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{'program' if path.stat().st_mode & stat.S_IXUSR else 'data'} {contents}"


def _record(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    fingerprints = {str(path.relative_to(folder)): _fingerprint(path) for path in files}
    with new_file(folder / _RECORD) as draft:
        draft.write_text(json.dumps(fingerprints), encoding="utf-8")


def _damage(folder: Path) -> str | None:
    """Say how a folder differs from the record that was made when it was filled, if it does."""
    try:
        fingerprints = json.loads((folder / _RECORD).read_bytes()).items()
    except (OSError, ValueError, AttributeError):
        return "it has no list of checksums"
    for name, fingerprint in fingerprints:
        try:
            if _fingerprint(folder / name) != fingerprint:
                return f"{name} has changed"
        except (OSError, ValueError):
            return f"{name} is missing or unreadable"
    return None


def _empty(folder: Path) -> None:
    try:
        if folder.is_dir() and not folder.is_symlink():
            shutil.rmtree(folder)
        else:
            folder.unlink(missing_ok=True)
        folder.mkdir()
    except OSError as error:
        raise ToolError(
            f"cannot replace {folder} in the cache: {error.strerror}; delete it, or set "
            "STUCKAT_CACHE to another folder"
        ) from None


def cached_folder(name: str, fill: Callable[[Path], None]) -> Path:
    """Give a folder of the cache, calling `fill` on it first unless it is finished and whole.

    Every call checks each file against its checksum. The folder is filled in place, since installed
    programs record their own path. Of several processes, one fills it and the others wait.
    """
    folder = cache_root() / name
    if _damage(folder):
        cache_folder(str(Path(name).parent))
        with FileLock(f"{folder}.lock"):
            if damage := _damage(folder):  # Another process may have filled it meanwhile.
                if (folder / _RECORD).exists():
                    say(f"making {folder} in the cache again, because {damage}")
                _empty(folder)
                fill(folder)
                _record(folder)
    return folder
