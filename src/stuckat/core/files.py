"""Writing files and folders so that a crash leaves the old version or the new one, whole."""

import ctypes
import errno
import hashlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stuckat.core.errors import WriteError


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.stuckat-{secrets.token_hex(4)}")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def writing(path: Path, draft: Path | None = None) -> Iterator[None]:
    """Blame `path` for an error that names no file, a folder above it, or its draft."""
    try:
        yield
    except OSError as error:
        if error.errno is None and "written" not in str(error):
            raise
        own = path.resolve()
        named = Path(os.fsdecode(error.filename)).resolve() if error.filename else own
        if not (own.is_relative_to(named) or named.is_relative_to(draft or own)):
            raise
        # NumPy has no number for a short write, and mkdir says that a file in its way exists.
        number = {None: errno.ENOSPC, errno.EEXIST: errno.ENOTDIR}.get(error.errno, error.errno)
        raise WriteError(number, os.strerror(number or 0), str(path)) from None


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move it onto `path` if the block ends without an error."""
    draft = _sibling(path := path.resolve())
    with writing(path, draft):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            _flush(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one system call, if this system and file system have one."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc = ctypes.CDLL(None)
    swap, working_folder = 2, -100  # RENAME_EXCHANGE and RENAME_SWAP are both 2; AT_FDCWD
    old, new = os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(working_folder, old, working_folder, new, swap) == 0)
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(old, new, swap) == 0)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, and put it in place of `path` if the block ends without an error."""
    path = path.resolve()
    draft = _sibling(path)
    try:
        with writing(path, draft):
            draft.mkdir(parents=True)
            yield draft
        for file in draft.iterdir():
            if file.is_file() and not file.is_symlink() and os.access(file, os.W_OK):
                _flush(file)
        if not path.exists():
            draft.rename(path)
            return
        shutil.copymode(path, draft)
        if not _exchange(draft, path):
            # Killed between these renames, we leave the old folder whole under its hidden name.
            old = path.rename(_sibling(path))
            draft.rename(path)
            shutil.rmtree(old)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def check_writable(path: Path) -> None:
    """Raise `OSError` now if `path` could not be made later, after the work."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    try:
        # With as long a name as its draft will have.
        tempfile.NamedTemporaryFile(dir=folder, prefix=f".{path.name}.stuckat-").close()
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(path)) from None


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder without white space in its path, which make and ABC cannot take."""
    usual = str(Path(tempfile.gettempdir()).resolve())
    with tempfile.TemporaryDirectory(dir=usual if len(usual.split()) == 1 else "/tmp") as name:
        yield Path(name)


def digest(*parts: str | bytes) -> str:
    """Give the SHA-256, in hex, of a sequence of parts."""
    total = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        total.update(len(data).to_bytes(8, "little") + data)
    return total.hexdigest()
