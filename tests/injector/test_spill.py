"""The temporary file that holds a long log: what it keeps, where it is, and when it goes."""

import errno
import os
import stat
import tempfile
from pathlib import Path

import pytest

from stuckat.injector import spill
from stuckat.injector.spill import SpilledBlocks

BLOCKS = [bytes([number]) * (40 + number) for number in range(9)]


@pytest.fixture(autouse=True)
def files(monkeypatch, tmp_path):
    """Leave room for two of `BLOCKS` in memory, and list the temporary files that are opened."""
    opened, open_file = [], tempfile.TemporaryFile

    def listed(**options):
        opened.append(open_file(**options))
        return opened[-1]

    monkeypatch.setattr(spill, "_MAX_BYTES_IN_MEMORY", 100)
    monkeypatch.setattr(tempfile, "TemporaryFile", listed)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return opened


def holding(blocks):
    spilled = SpilledBlocks()
    assert not any([spilled.append(block) for block in blocks])  # noqa: C419
    return spilled


def contents(spilled):
    return [spilled[index] for index in range(len(spilled))]


def test_a_few_blocks_need_no_file(files):
    assert contents(holding(BLOCKS[:2])) == BLOCKS[:2]
    assert not files


def test_the_file_is_private_has_no_name_and_is_closed_with_its_owner(files, tmp_path):
    spilled = holding(BLOCKS)
    assert contents(spilled) == BLOCKS
    (file,) = files
    status = os.fstat(file.fileno())
    assert (status.st_size, stat.S_IMODE(status.st_mode)) == (sum(map(len, BLOCKS[2:])), 0o600)
    assert not list(tmp_path.iterdir())
    del spilled
    assert file.closed


def test_a_full_disk_loses_nothing_is_reported_once_and_is_used_again_later(monkeypatch, files):
    spilled, write = holding(BLOCKS[:3]), os.pwrite
    room = len(BLOCKS[2]) + 10

    def write_while_there_is_room(descriptor, data, offset):
        if offset >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: room - offset], offset)

    monkeypatch.setattr(os, "pwrite", write_while_there_is_room)
    first, second = (spilled.append(block) for block in BLOCKS[3:5])
    assert "No space left" in first
    assert "TMPDIR" in first
    assert second is None
    room = 10_000
    for block in BLOCKS[5:]:
        spilled.append(block)
    assert contents(spilled) == BLOCKS
    assert os.fstat(files[0].fileno()).st_size == sum(map(len, [BLOCKS[2], *BLOCKS[5:]]))


def test_a_missing_folder_loses_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    spilled = SpilledBlocks()
    (problem,) = filter(None, map(spilled.append, BLOCKS))
    assert "gone" in problem
    assert contents(spilled) == BLOCKS


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_and_its_parent_do_not_overwrite_each_other():
    spilled = holding(BLOCKS[:5])
    parent_has_written, signal = os.pipe()
    if not (child := os.fork()):
        is_right = False
        try:
            os.read(parent_has_written, 1)
            spilled.append(b"child" * 20)
            is_right = contents(spilled) == [*BLOCKS[:5], b"child" * 20]
        finally:
            os._exit(0 if is_right else 1)
    spilled.append(BLOCKS[5])
    os.write(signal, b"!")
    _, status = os.waitpid(child, 0)
    os.close(signal)
    os.close(parent_has_written)
    assert (status, contents(spilled)) == (0, BLOCKS[:6])


@pytest.mark.parametrize(
    ("file_system", "chosen", "folder"),
    [("tmpfs", False, "/var/tmp"), ("tmpfs", True, "/tmp"), ("ext4", False, "/tmp")],
)
def test_a_tmp_in_ram_is_avoided_unless_the_user_chose_it(monkeypatch, file_system, chosen, folder):
    mounts = f"/dev/sda / ext4 rw 0 0\nnone /tmp {file_system} rw 0 0\nnone /run/tmp tmpfs rw 0 0\n"
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", "/tmp")
        patch.setattr(os, "environ", {"TMPDIR": "/tmp"} if chosen else {})
        patch.setattr(os, "access", lambda *_: True)
        patch.setattr(Path, "exists", lambda _: True)
        patch.setattr(Path, "read_bytes", lambda _: mounts.encode())
        found = spill._folder_on_disk()
    assert found == folder
