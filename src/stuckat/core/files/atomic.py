"""Writing files and folders so that a crash leaves the old version or the new one, whole.

A new version is first written as a draft, under a hidden name beside the old one, and is then
renamed into place. If there is an old version, the draft is private to its owner until it takes
over that version's permissions. A new file may replace a regular file, but never a folder, a FIFO,
a socket or a device. `outputs.py` decides which regular files a command may replace. This module
also has a file lock, a temporary folder and a hash, for code that writes files.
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


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.stuckat-{secrets.token_hex(4)}")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _resolve(path: Path, follow_link: bool) -> Path:
    """Resolve the symbolic links in a path. Its last part is resolved only with `follow_link`."""
    if follow_link:
        return Path(os.path.realpath(path))
    return Path(os.path.realpath(path.parent), path.name)


@contextmanager
def reporting_write_errors(path: Path, draft: Path | None = None) -> Iterator[None]:
    """Report an `OSError` in the block as a `WriteError` that names `path`, not its draft.

    This applies to an error about `path`, a folder above it or `draft`, and to one that names no
    file. An error about any other file passes unchanged.
    """
    try:
        yield
    except OSError as error:
        if error.errno is None and "written" not in str(error):
            raise
        target = _resolve(path, follow_link=False)
        failed_path = (
            _resolve(Path(os.fsdecode(error.filename)), False) if error.filename else target
        )
        if not (target.is_relative_to(failed_path) or failed_path.is_relative_to(draft or target)):
            raise
        if isinstance(error, WriteError):
            raise WriteError(error.errno, error.strerror, str(path)) from None
        # Two errors get a more telling code. NumPy gives none for a short write, which means a full
        # disk. And mkdir says "File exists" when a file stands where a folder should be.
        code = {None: errno.ENOSPC, errno.EEXIST: errno.ENOTDIR}.get(error.errno, error.errno)
        raise WriteError(code, os.strerror(code or 0), str(path)) from None


def check_replaceable(path: Path) -> None:
    """Raise `OSError` if `path` leads to a folder, a FIFO, a socket or a device."""
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return
    if not stat.S_ISREG(mode):
        file_type = _FILE_TYPES.get(stat.S_IFMT(mode), "a device")
        problem = f"it is {file_type} and not a regular file, so not even --force replaces it"
        raise WriteError(errno.EINVAL, problem, str(path))


def check_folder(path: Path) -> None:
    """Raise `OSError` if `path` leads to anything but a folder."""
    if path.exists() and not path.is_dir():
        problem = "it is not a folder, and will not be overwritten by one, even with --force"
        raise WriteError(errno.ENOTDIR, problem, str(path))


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the owner, group, mode and access list of `old`, as far as we are allowed to."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)
    if new.stat().st_gid != status.st_gid:
        # The group could not be kept. The new group gets only the rights that everyone else has
        # too.
        others_as_group = (mode & stat.S_IRWXO) << 3
        mode &= ~stat.S_IRWXG | others_as_group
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
    path = _resolve(path, follow_link)
    draft = _hidden_sibling(path)
    with reporting_write_errors(path, draft):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.touch(0o600 if _is_plain_file(path) else 0o666, exist_ok=False)
            yield draft
            _flush(draft)
            if not path.is_symlink():
                check_replaceable(path)
            if _is_plain_file(path):
                copy_permissions(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one system call. Give False where there is no such call."""
    if sys.platform not in ("linux", "darwin"):
        return False
    libc = ctypes.CDLL(None)
    swap, working_folder = 2, -100  # RENAME_EXCHANGE and RENAME_SWAP are both 2; AT_FDCWD
    old, new = os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(working_folder, old, working_folder, new, swap) == 0)
    return hasattr(libc, "renamex_np") and bool(libc.renamex_np(old, new, swap) == 0)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link `source` as `target`, or copy it if the file system refuses the link.

    A link copies no data, and a program that has the file open can go on writing to it.
    """
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)
        if not source.is_symlink():
            copy_permissions(source, target)


def _copy_missing_entries(old: Path, new: Path, dropped: Collection[str] = ()) -> None:
    """Copy each entry of `old` that `new` lacks, at any depth, except for those in `dropped`."""
    for entry in old.iterdir():
        target = new / entry.name
        if entry.name in dropped:
            continue
        if entry.is_symlink() or not entry.is_dir():
            if not os.path.lexists(target):
                link_or_copy(entry, target)
        elif entry.is_mount():  # Removing the old folder would empty it.
            raise WriteError(errno.EBUSY, "it is a mount point, which cannot be moved", str(entry))
        elif target.exists():
            _copy_missing_entries(entry, target)
        else:
            target.mkdir(0o700)
            _copy_missing_entries(entry, target)
            shutil.copystat(entry, target)
            copy_permissions(entry, target)


@contextmanager
def new_folder(path: Path, dropped: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty folder, and put it in place of `path` if the block ends without an error.

    Args:
        path: Where the folder goes. Files in the old folder are kept, unless the block writes them
            again.
        dropped: Names in the old folder that are not to be kept.
    """
    check_folder(path)
    path = _resolve(path, follow_link=True)
    draft = _hidden_sibling(path)
    try:
        with reporting_write_errors(path, draft):
            draft.mkdir(0o700 if path.exists() else 0o777, parents=True)
            yield draft
        for file in filter(_is_plain_file, draft.iterdir()):
            _flush(file)
        if not path.exists():
            draft.rename(path)
            return
        _copy_missing_entries(path, draft, dropped)
        copy_permissions(path, draft)
        if _exchange(draft, path):
            old = draft.rename(_hidden_sibling(path))
        else:
            # A crash between these renames leaves the old folder whole under its hidden name.
            old = path.rename(_hidden_sibling(path))
            draft.rename(path)
        # Another program may have added files to the old folder in the meantime.
        _copy_missing_entries(old, path, dropped)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _acquire_lock(file: Path, on_wait: Callable[[], None]) -> int:
    """Lock a file, and give the open descriptor that holds the lock.

    Each holder deletes the file when it releases the lock. So a process that has waited may find
    that it has locked a deleted file, and then tries again.
    """
    while True:
        try:
            descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except PermissionError:  # Another user may have made the lock file.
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
    """Let only one process at a time into this block for the same path.

    The lock is a hidden file beside the path, so other users and machines see it too. Its holder
    deletes it on leaving, which the `filelock` package would not do.

    Args:
        path: The file or folder to guard. It need not exist.
        on_wait: Called before waiting, if another process holds the lock.
    """
    path = _resolve(path, follow_link=True)
    file = path.with_name(f".{path.name}.stuckat.lock")
    with reporting_write_errors(path, file):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = _acquire_lock(file, on_wait)
    try:
        yield
    finally:
        with suppress(OSError):
            file.unlink()
        os.close(descriptor)


def check_writable(path: Path, *, follow_link: bool = True) -> None:
    """Raise `OSError` if `path` cannot be created, so that a command fails before it does its work.

    Args:
        path: The file or folder that will be written.
        follow_link: If `path` is a symbolic link, check where it leads.
    """
    folder = next(parent for parent in _resolve(path, follow_link).parents if parent.exists())
    try:
        # The trial file's name is as long as the draft's will be, in case that is too long.
        tempfile.NamedTemporaryFile(dir=folder, prefix=f".{path.name}.stuckat-").close()
    except OSError as error:
        raise WriteError(error.errno, error.strerror, str(path)) from None


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. Its path has no spaces, since those break make and Yosys's ABC."""
    system_temp = str(Path(tempfile.gettempdir()).resolve())
    with tempfile.TemporaryDirectory(
        dir=system_temp if len(system_temp.split()) == 1 else "/tmp"
    ) as name:
        yield Path(name)


def digest(*parts: str | bytes) -> str:
    """Give the SHA-256 of some parts, in hex. Each part's length is hashed along with it."""
    total = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        total.update(len(data).to_bytes(8, "little") + data)
    return total.hexdigest()
