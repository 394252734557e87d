"""Atomic writing: it keeps permissions and other people's files, and replaces only regular files.

`new_file` and `new_folder` yield a draft, which is a hidden path that is renamed into place when
the block ends. Each test reads the modes, owners and contents back from the file system.
"""

import os
import stat
import struct
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stuckat
from stuckat.core.errors import OptionError
from stuckat.core.files import atomic as files
from stuckat.core.files.atomic import new_file, new_folder


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@given(st.integers(0, 0o777).map(lambda mode: mode | 0o400))
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(tmp_path_factory, mode):
    (path := tmp_path_factory.mktemp("modes") / "file").write_text("old")
    path.chmod(mode)
    with new_file(path) as draft:
        draft.write_text("new")
        assert mode_of(draft) & 0o077 == 0
    assert (path.read_text(), mode_of(path)) == ("new", mode)


def test_a_new_file_gets_the_same_mode_as_one_that_is_written_directly(tmp_path):
    (tmp_path / "plain").write_text("")
    with new_file(tmp_path / "atomic") as draft:
        draft.write_text("")
    assert mode_of(tmp_path / "atomic") == mode_of(tmp_path / "plain")


@pytest.mark.parametrize("may_chown", [True, False])
def test_a_replaced_file_keeps_its_group_or_else_loses_its_group_permissions(
    tmp_path, monkeypatch, may_chown
):
    (path := tmp_path / "file").write_text("old")
    path.chmod(0o640)
    # Pick a group other than the file's own. 12345 is arbitrary, and only root may use it.
    group = max({*os.getgroups()} - {path.stat().st_gid}, default=12345)
    try:
        os.chown(path, -1, group)
    except OSError:
        pytest.skip("this user has only one group")
    if not may_chown:
        monkeypatch.setattr(os, "chown", lambda *_: None)  # The draft's group cannot be changed.
    with new_file(path) as draft:
        draft.write_text("new")
    assert (path.stat().st_gid == group, mode_of(path)) == (
        may_chown,
        0o640 if may_chown else 0o600,
    )


def test_an_access_list_is_kept(tmp_path):
    """Copying the mode is not enough: with an access list, its group bits are only a mask."""
    (path := tmp_path / "file").write_text("old")
    no_id = 2**32 - 1
    # This is Linux's binary form of the list: the version, 2, and then the entries. Each entry is
    # (tag, rights, ID), for the owner, one named user, the group, the mask and others.
    entries = [(1, 6, no_id), (2, 4, 12345), (4, 0, no_id), (16, 4, no_id), (32, 0, no_id)]
    rights = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", rights)
    except (OSError, AttributeError):
        pytest.skip("this file system has no access lists")
    with new_file(path) as draft:
        draft.write_text("new")
    assert os.getxattr(path, "system.posix_acl_access") == rights


# Public `save` methods, each as a function that writes one JSON file to a path.
SAVERS = {
    "site": lambda path: stuckat.FaultSite(stuckat.BitFlip([30])).save(path),
    "detector": lambda path: stuckat.detect.Detector("cusum").save(path),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_save_methods_keep_a_mode_and_a_link_and_never_replace_a_fifo(tmp_path, save):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (mode_of(tmp_path / "file"), (tmp_path / "file").read_text()[0]) == (0o600, "{")
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(OSError, match="it is a FIFO"):
        save(tmp_path / "fifo")
    assert (tmp_path / "fifo").is_fifo()


def test_a_recording_does_not_replace_a_file_that_appeared_while_it_ran(tmp_path):
    import torch

    def record():
        model = torch.nn.Linear(4, 4)
        with stuckat.record(model, path):
            model(torch.ones(4, 4))
            path.write_text("from the user")

    path = tmp_path / "trace.arrow"
    with pytest.raises(stuckat.StuckatError, match="is not a readable trace"):
        record()
    assert path.read_text() == "from the user"


def test_files_that_are_made_while_a_folder_is_replaced_are_kept(tmp_path, monkeypatch):
    """The user adds "early" while the draft is open, and "late" just before the folders swap."""
    (folder := tmp_path / "folder").mkdir()
    (folder / "notes").mkdir()
    (folder / "stale").touch()
    exchange = files._exchange

    def add_a_file_then_exchange(*paths):
        (folder / "notes" / "late").write_text("from the user")
        return exchange(*paths)

    monkeypatch.setattr(files, "_exchange", add_a_file_then_exchange)
    with new_folder(folder, dropped=["stale"]) as draft:
        assert mode_of(draft) == 0o700
        (draft / "new").touch()
        (folder / "early").write_text("from the user")
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    assert names == ["early", "new", "notes", "notes/late"]
    assert list(tmp_path.iterdir()) == [folder]


def test_a_lock_that_removes_its_file_still_admits_one_holder_at_a_time(tmp_path):
    """`locked` deletes its lock file on release, which could let two waiting threads in at once.

    Four threads each add 1 to a counter 100 times. If two ever held the lock together, an addition
    would be lost.
    """
    (counter := tmp_path / "counter").write_text("0")

    def count():
        for _ in range(100):
            with files.locked(counter, on_wait=lambda: None):
                counter.write_text(str(int(counter.read_text()) + 1))

    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (counter.read_text(), list(tmp_path.iterdir())) == ("400", [counter])


def test_an_output_is_checked_again_when_it_is_written(tmp_path):
    """The path is free at the first check, but the user puts a file there during the writing."""
    from stuckat.core.files.outputs import FileKind, OutputFile

    def write():
        with output.draft() as draft:
            draft.write_text("from stuckat")
            path.write_text("from the user")

    path = tmp_path / "file"
    # This kind recognises no file as stuckat's own, so replacing any file needs --force.
    output = OutputFile(path, FileKind("a file from stuckat", recognises=lambda _: False))
    output.check()
    with pytest.raises(OptionError, match="--force"):
        write()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("from the user", [path])
