"""The cache: a folder is filled once, and filled again if anything in it is damaged.

The cached folder holds a tiny program, a link to it and a data file. Each test damages the folder
in one way. Afterwards the program must run and print its answer, and the data must be whole.
"""

import shutil
import subprocess
import sys

import pytest

from stuckat.core.files.cache import cached_folder


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path))


def fill(folder):
    (folder / "program").write_text("#!/bin/sh\necho 42\n")
    (folder / "program").chmod(0o755)
    (folder / "share").mkdir()
    (folder / "share" / "table.mem").write_text("01 02 03\n")
    (folder / "link").symlink_to("program")


def replace_with_a_file(folder):
    shutil.rmtree(folder)
    folder.touch()


DAMAGE = {
    "truncated": lambda folder: (folder / "program").write_text("#!/bin/sh\n"),
    "altered": lambda folder: (folder / "program").write_text("#!/bin/sh\necho 43\n"),
    "missing": lambda folder: (folder / "program").unlink(),
    "not executable": lambda folder: (folder / "program").chmod(0o644),
    "altered data": lambda folder: (folder / "share" / "table.mem").write_text("01 02 04\n"),
    "missing data": lambda folder: shutil.rmtree(folder / "share"),
    "missing link": lambda folder: (folder / "link").unlink(),
    # The manifest, ".finished", is the cache's list of checksums.
    "empty manifest": lambda folder: (folder / ".finished").write_text(""),
    "malformed manifest": lambda folder: (folder / ".finished").write_text("[]"),
}


def is_intact(folder):
    printed = subprocess.run([folder / "link"], capture_output=True).stdout
    return (printed, (folder / "share" / "table.mem").read_text()) == (b"42\n", "01 02 03\n")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder_is_made_again_with_one_line_that_says_so(damage, capsys):
    folder = cached_folder("tool", fill)
    assert capsys.readouterr().err == ""
    DAMAGE[damage](folder)
    assert is_intact(cached_folder("tool", fill))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"making {folder} in the cache again, because ")
    cached_folder("tool", lambda _: pytest.fail("a whole folder was made again"))


def test_a_file_in_place_of_the_folder_is_replaced():
    replace_with_a_file(cached_folder("tool", fill))
    assert is_intact(cached_folder("tool", fill))


def test_a_folder_whose_filling_failed_is_filled_again():
    with pytest.raises(ZeroDivisionError):
        cached_folder("tool", lambda folder: fill(folder) or 1 / 0)  # writes the files, then raises
    assert is_intact(cached_folder("tool", fill))


# Prints an empty line when it is ready, and waits for stdin to close. It then asks for the folder,
# and prints "filled" if it is the process that repairs the folder.
REPAIR_SCRIPT = """
import sys, time
from stuckat.core.files.cache import cached_folder

def fill(folder):
    print("filled")
    (folder / "program").write_text("half")
    time.sleep(0.2)
    (folder / "program").write_text("whole")

print(flush=True)
sys.stdin.read()
print((cached_folder("tool", fill) / "program").read_text())
"""


def test_when_several_processes_find_damage_one_repairs_it_and_all_get_an_intact_folder():
    DAMAGE["truncated"](cached_folder("tool", fill))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", REPAIR_SCRIPT], **pipes) for _ in range(3)]
    # Wait until every process is ready, and then release them all at once.
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()
    printed = sorted(process.stdout.read().split() for process in processes)
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert printed == [["filled", "whole"], ["whole"], ["whole"]]
