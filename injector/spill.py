"""Keeps blocks of bytes out of memory, for the event log of a long run.

The first blocks stay in memory, so a short run opens no file. Later ones go to a temporary file
that has no name and that only its owner may read. The system frees that file when it is closed,
which happens when its `SpilledBlocks` is collected, or when the process ends in any way.
"""

import os
import tempfile
import weakref
from array import array
from pathlib import Path

_MAX_BYTES_IN_MEMORY = 1 << 19


def _folder_on_disk() -> str:
    """Return the temporary folder, or /var/tmp if the user chose none and /tmp is held in RAM."""
    folder, mounts = tempfile.gettempdir(), Path("/proc/mounts")
    if folder != "/tmp" or "TMPDIR" in os.environ or not mounts.exists():
        return folder
    is_in_memory = b" /tmp tmpfs " in mounts.read_bytes()
    return "/var/tmp" if is_in_memory and os.access("/var/tmp", os.W_OK) else folder


class SpilledBlocks:
    """A list of blocks of bytes that only grows. One thread at a time may append to it.

    A block that cannot be written, as when the disk is full, stays in memory. So none is lost.
    """

    def __init__(self) -> None:
        self._in_memory: dict[int, bytes] = {}  # by the block's index
        self._bytes_in_memory = 0
        # For each block, its file's descriptor, its offset and its size. An array takes a tenth of
        # the memory that a list of tuples would.
        self._places = array("q")
        # The file that is being written, the process that opened it, and the end of its blocks.
        self._descriptor, self._owner, self._end = -1, -1, 0
        self._has_failed = False

    def __len__(self) -> int:
        return len(self._places) // 3

    def __getitem__(self, index: int) -> bytes:
        if index in self._in_memory:
            return self._in_memory[index]
        descriptor, offset, size = self._places[3 * index : 3 * index + 3]
        return os.pread(descriptor, size, offset)

    def append(self, block: bytes) -> str | None:
        """Add a block. The first time that one cannot be written, return the text of a warning."""
        problem = None
        if self._bytes_in_memory + len(block) > _MAX_BYTES_IN_MEMORY:
            try:
                self._places.extend(self._write(block))
                return None
            except OSError as error:
                if not self._has_failed:
                    problem = (
                        f"the log of events cannot be written to a temporary file ({error}), so it "
                        "grows in memory; free some space, or set TMPDIR to another folder"
                    )
                self._has_failed = True
        self._in_memory[len(self)] = block
        self._bytes_in_memory += len(block)
        self._places.extend((-1, 0, len(block)))
        return problem

    def _write(self, block: bytes) -> tuple[int, int, int]:
        """Write a block to this process's file, and return its entry for `_places`."""
        # A forked process can read the blocks that it inherited. It must write to a file of its
        # own, since its parent goes on writing to the first one.
        if self._owner != os.getpid():
            file = tempfile.TemporaryFile(buffering=0, dir=_folder_on_disk())  # noqa: SIM115
            weakref.finalize(self, file.close).atexit = False  # An exit handler may still read it.
            self._descriptor, self._owner, self._end = file.fileno(), os.getpid(), 0
        start, written = self._end, 0
        while written < len(block):
            written += os.pwrite(self._descriptor, block[written:], start + written)
        self._end += written
        return self._descriptor, start, written
