"""Writing files and folders so that a crash leaves the old version or the new one, whole.

A new version has the permissions of the old one, and its draft is private until then. Only a
regular file is ever replaced by a file. `outputs.py` decides whether a command may replace it.
"""

import ctypes
import errno
import fcntl
import hashlib
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stuckat.core.errors import WriteError

_FILE_TYPES = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.stuckat-{secrets.token_hex(4)}")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _located(path: Path, follow_link: bool) -> Path:
    """Resolve the links among a path's folders, and its last name too if that is to be followed."""
    if follow_link:
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


@contextmanager
def writing(path: Path, draft: Path | None = None) -> Iterator[None]:
    """Blame `path` for an error that names no file, a folder above it, or its draft."""
    try:
        yield
    except OSError as error:
        if error.errno is None and "written" not in str(error):
            raise
        own = _located(path, follow_link=False)
        named = _located(Path(os.fsdecode(error.filename)), False) if error.filename else own
        if not (own.is_relative_to(named) or named.is_relative_to(draft or own)):
            raise
        if isinstance(error, WriteError):
            raise WriteError(error.errno, error.strerror, str(path)) from None
        # NumPy has no number for a short write, and mkdir says that a file in its way exists.
        number = {None: errno.ENOSPC, errno.EEXIST: errno.ENOTDIR}.get(error.errno, error.errno)
        raise WriteError(number, os.strerror(number or 0), str(path)) from None


def check_replaceable(path: Path) -> None:
    """Raise `OSError` if `path` leads to a folder, a FIFO, a socket or a device."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return
    if not stat.S_ISREG(mode):
        found = _FILE_TYPES.get(stat.S_IFMT(mode), "a device")
        problem = f"it is {found} and not a regular file, so not even --force replaces it"
        raise WriteError(errno.EINVAL, problem, str(path))


def check_folder(path: Path) -> None:
    """Raise `OSError` if `path` leads to anything but a folder."""
    if path.exists() and not path.is_dir():
        problem = "it is not a folder, and will not be overwritten by one, even with --force"
        raise WriteError(errno.ENOTDIR, problem, str(path))


def copy_access(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and access list of `old`, as far as we are allowed to."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    if new.stat().st_gid != status.st_gid:
        # Another group must not inherit the old one's rights, so it gets those of everyone else.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    elif sys.platform == "linux":
        name = "system.posix_acl_access"
        with suppress(OSError):
            os.removexattr(new, name)
        with suppress(OSError):
            os.setxattr(new, name, os.getxattr(old, name))
    if stat.S_IMODE(new.stat().st_mode) != mode:  # Some file systems have one mode, and no chmod.
        new.chmod(mode)


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


@contextmanager
def new_file(path: Path, *, follow_link: bool = True) -> Iterator[Path]:
    """Yield a scratch path, and move it onto `path` if the block ends without an error.

    Args:
        path: Where the file goes. Its folders are made if need be.
        follow_link: If `path` is a symbolic link, replace the file that it leads to. Otherwise the
            link itself is replaced.
    """
    if follow_link:
        check_replaceable(path)
    draft = _sibling(path := _located(path, follow_link))
    with writing(path, draft):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch(0o600 if _is_plain_file(path) else 0o666, exist_ok=False)
            yield draft
            _flush(draft)
            if not path.is_symlink():
                check_replaceable(path)
            if _is_plain_file(path):
                copy_access(path, draft)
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


def carry_file(source: Path, target: Path) -> None:
    """Make a hard link, so that nothing is copied and a program may go on writing; else a copy."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)
        if not source.is_symlink():
            copy_access(source, target)


def _carry_entries(old: Path, new: Path, dropped: Collection[str] = ()) -> None:
    """Give the folder `new` whatever `old` holds and it lacks, at any depth."""
    for entry in old.iterdir():
        target = new / entry.name
        if entry.name in dropped:
            continue
        if entry.is_symlink() or not entry.is_dir():
            if not os.path.lexists(target):
                carry_file(entry, target)
        elif entry.is_mount():  # Removing the old folder would empty it.
            raise WriteError(errno.EBUSY, "it is a mount point, which cannot be moved", str(entry))
        elif target.exists():
            _carry_entries(entry, target)
        else:
            target.mkdir(0o700)
            _carry_entries(entry, target)
            shutil.copystat(entry, target)
            copy_access(entry, target)


@contextmanager
def new_folder(path: Path, dropped: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, and put it in place of `path` if the block ends without an error.

    The old folder's files are kept, but for those that are written again and those in `dropped`.
    """
    check_folder(path)
    draft = _sibling(path := _located(path, follow_link=True))
    try:
        with writing(path, draft):
            draft.mkdir(0o700 if path.exists() else 0o777, parents=True)
            yield draft
        for file in filter(_is_plain_file, draft.iterdir()):
            _flush(file)
        if not path.exists():
            draft.rename(path)
            return
        _carry_entries(path, draft, dropped)
        copy_access(path, draft)
        if _exchange(draft, path):
            old = draft.rename(_sibling(path))
        else:
            # Killed between these renames, we leave the old folder whole under its hidden name.
            old = path.rename(_sibling(path))
            draft.rename(path)
        _carry_entries(old, path, dropped)  # what another program made in the meantime
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _lock(file: Path, on_wait: Callable[[], None]) -> int:
    """Give an open descriptor that holds the lock of the file that now has this name."""
    while True:
        try:
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except PermissionError:  # It may be another user's.
            descriptor = os.open(file, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            with suppress(OSError):  # A file system may have no locks.
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    on_wait()
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), file.lstat()):
                    return os.dup(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def locked(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    """Wait until no other process is in this block for the same path.

    The lock is a hidden file beside the path, which other users and machines see too. `filelock`
    would leave that file behind. Here its holder removes it, and whoever waited on it starts again.
    """
    path = _located(path, follow_link=True)
    file = path.with_name(f".{path.name}.stuckat.lock")
    with writing(path, file):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = _lock(file, on_wait)
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        os.close(descriptor)


def check_writable(path: Path, *, follow_link: bool = True) -> None:
    """Raise `OSError` now if `path` could not be made later, after the work."""
    folder = next(parent for parent in _located(path, follow_link).parents if parent.exists())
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
