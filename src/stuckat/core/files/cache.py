"""The cache folder, which keeps installed tools and compiled simulators between runs.

Processes share it, and a user may delete it, since everything in it can be made again.
`cached_folder` fills a subfolder once, and checks its files' checksums whenever it is used.
"""

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

from stuckat.core.errors import ToolError
from stuckat.core.files.atomic import new_file
from stuckat.core.workers.progress import print_status

_MANIFEST = ".finished"  # written last, with a fingerprint of each file in the folder


def cache_root() -> Path:
    """Give the cache's path: `$STUCKAT_CACHE`, or a folder within the user's cache folder."""
    chosen = os.environ.get("STUCKAT_CACHE")
    return Path(chosen).resolve() if chosen else platformdirs.user_cache_path("stuckat")


def cache_folder(name: str) -> Path:
    """Make the cache's subfolder `name`, or raise `ToolError` if files cannot be written there."""
    try:
        folder = cache_root() / name
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ToolError(
            f"cannot write the cache, {cache_root()}: {error.strerror}; set STUCKAT_CACHE to "
            "another folder"
        ) from None
    return folder


def _fingerprint(path: Path) -> str:
    """Describe a file by its checksum and whether it is executable, or a link by its target."""
    if path.is_symlink():
        return f"link to {path.readlink()}"
    with path.open("rb") as file:
        contents = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{'program' if path.stat().st_mode & stat.S_IXUSR else 'data'} {contents}"


def _write_manifest(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    fingerprints = {str(path.relative_to(folder)): _fingerprint(path) for path in files}
    with new_file(folder / _MANIFEST) as draft:
        draft.write_text(json.dumps(fingerprints), encoding="utf-8")


def _find_damage(folder: Path) -> str | None:
    """Say how a folder differs from its manifest, or give None if it does not."""
    try:
        fingerprints = json.loads((folder / _MANIFEST).read_bytes()).items()
    except (OSError, ValueError, AttributeError):
        return "it has no list of checksums"
    for name, fingerprint in fingerprints:
        try:
            if _fingerprint(folder / name) != fingerprint:
                return f"{name} has changed"
        except (OSError, ValueError):
            return f"{name} is missing or unreadable"
    return None


def _make_empty(folder: Path) -> None:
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
    """Give a subfolder of the cache, filling it first if it is missing, unfinished or damaged.

    Every call checks each file against its checksum. If several processes need the folder at once,
    one fills it and the others wait.

    Args:
        name: The subfolder's path within the cache.
        fill: Writes the contents into the empty folder that it is given. That folder is already at
            its final path, because installed programs record their own path.
    """
    folder = cache_root() / name
    if _find_damage(folder):
        from filelock import FileLock  # It is slow to import, and most runs fill no folder.

        cache_folder(str(Path(name).parent))
        with FileLock(f"{folder}.lock"):
            if damage := _find_damage(folder):  # Another process may have filled it meanwhile.
                if (folder / _MANIFEST).exists():
                    print_status(f"making {folder} in the cache again, because {damage}")
                _make_empty(folder)
                fill(folder)
                _write_manifest(folder)
    return folder
