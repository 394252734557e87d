"""A command replaces only what the same kind of command wrote, unless it is given --force."""

import contextlib
import os
import re
import shutil
import stat
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import stuckat
from stuckat.cli.main import main
from support import ROOT, run

RELEASED = ROOT / "tests" / "released" / "samples" / "1"
TINY = "--steps 2 --evaluations 1 --batch 1 --context 8"
SPEC = """
[training]
function = "own_training.py:train"
steps = 4
twins = 1
evaluations = 1
[[sweep]]
name = "flips"
faults = ["bit_flip"]
format = "fp32"
mode = "replay"
"""

# Each command that writes a file that the user names, with that file. The first test checks that
# `FILES`, `INSIDE` and `DATABASES` together cover every command that has `--out`.
FILES = {
    "db export --db db --out out.csv": "out.csv",
    "db export --db db --table units --out out.json": "out.json",
    "db export --db db --table faults --out out.parquet": "out.parquet",
    "db report --db db --out out.html": "out.html",
    "db safety --db db --out out.csv": "out.csv",
    "atpg fma_e5m2 --no-compact --jobs 1 --out out.csv": "out.csv",
    "detect losses.csv --out out.png": "out.png",
    "detect losses.csv --out out.svg": "out.svg",
    "detect losses.csv --out out.pdf": "out.pdf",
    "dse explore --budget 2 --out out.jsonl": "out.jsonl",
    "dse questions --out out.jsonl": "out.jsonl",
    "dse report search.jsonl --out out.html": "out.html",
}
# Commands that choose their files' names themselves, with patterns that match those files.
INSIDE = {
    "dse report search.jsonl": ["search.html"],
    "study report study": ["study/report.html"],
    f"train {TINY} --out out": ["out/log.csv", "out/result.json", "out/curves.png"],
    "study run spec.toml --jobs 1 --out out": [
        "out/runs.csv",
        "out/runs.parquet",
        "out/plan.parquet",
        "out/report.html",
    ],
    "dse compare --method random --budget 2 --seeds 1 --jobs 1 --out out": ["out/random-*.json"],
}
# Commands that write a signature database, into the folder "out".
DATABASES = [
    "extract fma_e5m2 --sample 5 --vectors 9 --no-confirm --jobs 1 --out out",
    "db export --replay-only --db db --out out",
]


class Here:
    """A stand-in for a pool of workers, which runs each task in this process."""

    def run(self, work, tasks, *_):
        return enumerate(map(work, tasks))


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASED / "database", "db")
    shutil.copytree(RELEASED / "study", "study")
    shutil.copy(RELEASED / "search.jsonl", ".")
    shutil.copy(ROOT / "tests" / "study" / "own_training.py", ".")
    Path("spec.toml").write_text(SPEC)
    Path("losses.csv").write_text("loss\n" + "".join(f"{3 - n / 99}\n" for n in range(60)))
    monkeypatch.setattr("stuckat.dse.research.questions.COUNTS", {"bottleneck": 4})
    monkeypatch.setattr(
        "stuckat.study.run.campaign.open_workers", lambda *_, **__: contextlib.nullcontext(Here())
    )


def succeeds(command):
    result = run(*command.split())
    assert result.exit_code == 0, result.stderr


def snapshot():
    """Give every path below the working folder, with its type, mode, and content."""
    return {
        path: (path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in Path().rglob("*")
    }


def is_refused(command):
    """Assert that a command fails before it does any work, changes no file, and names --force."""
    before, result = snapshot(), run(*command.split())
    assert (result.exit_code, result.stdout, snapshot()) == (2, "", before)
    # One line on stderr means that no progress was shown, and so no work was done.
    assert re.fullmatch(r"Error: .*--force.*\n", result.stderr), result.stderr


def test_every_command_with_out_has_force_and_is_tested_here():
    def commands(path, command):
        yield " ".join(path), {name for option in command.params for name in option.opts}
        for name, inner in getattr(command, "commands", {}).items():
            yield from commands([*path, name], inner)

    writers = {name: options for name, options in commands([], main) if "--out" in options}
    assert len(writers) >= 9
    assert [name for name, options in writers.items() if "--force" not in options] == []
    tested = [*FILES, *INSIDE, *DATABASES]
    assert [name for name in writers if not any(line.startswith(name) for line in tested)] == []


@pytest.mark.slow
@pytest.mark.parametrize(("command", "name"), FILES.items())
def test_a_users_file_needs_force_and_the_commands_own_does_not(command, name):
    (path := Path(name)).write_text("step,loss\n0,my own\n")
    path.chmod(0o600)
    is_refused(command)
    succeeds(f"{command} --force")
    succeeds(command)
    assert b"my own" not in path.read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.slow
@pytest.mark.parametrize(("command", "patterns"), INSIDE.items())
def test_a_file_whose_name_we_chose_is_never_lost_nor_written_through_a_link(command, patterns):
    succeeds(command)
    paths = [next(Path().glob(pattern)) for pattern in patterns]
    outside = {}
    for index, path in enumerate(paths):
        # Move the command's own file aside, to be the target of a link below. The command may
        # replace such a file, so only the link can be the reason for a refusal.
        target = path.rename(f"outside{index}")
        outside[target] = target.stat().st_ino
        path.write_text("my own")
        is_refused(command)
        path.unlink()
        shutil.copy(target, path)
    for path, target in zip(paths, outside, strict=True):
        path.unlink()
        path.symlink_to(target.absolute())
    if "compare" in command:  # It would reuse linked scores and write nothing, so link elsewhere.
        paths[0].unlink()
        paths[0].symlink_to(Path("losses.csv").absolute())
    is_refused(command)
    succeeds(f"{command} --force")
    assert not any(path.is_symlink() for path in paths)
    assert {target: target.stat().st_ino for target in outside} == outside
    for path in paths:
        path.chmod(0o600)
    succeeds(command)
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600}


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
@pytest.mark.parametrize(
    ("command", "name"), [*FILES.items(), ("study report study", "study/report.html")]
)
def test_not_even_force_replaces_a_fifo_or_a_folder_by_a_file(command, name, make):
    make(name)
    before = snapshot()
    result = run(*command.split(), "--force")
    assert (result.exit_code, snapshot()) == (2, before)
    assert re.search("it is a (FIFO|folder)|is a directory", result.stderr)


def test_a_device_is_never_replaced():
    try:  # A null device of the test's own, so that a failure harms nothing.
        os.mknod("out.html", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    except PermissionError:
        pytest.skip("this user cannot make a device")
    is_refused("dse report search.jsonl --out out.html --force")


@pytest.mark.parametrize("command", [*DATABASES, *(line for line in INSIDE if "--out" in line)])
def test_not_even_force_replaces_a_file_by_a_folder(command):
    Path("out").write_text("my own")
    is_refused(f"{command} --force")


@pytest.mark.parametrize("command", DATABASES)
def test_force_puts_a_database_beside_the_users_files(command):
    Path("out/chapters").mkdir(parents=True)
    Path("out/chapters/one.tex").write_text("my own")
    Path("out/link").symlink_to("nowhere")
    is_refused(command)
    before = snapshot()
    succeeds(f"{command} --force")
    succeeds(command)
    assert before.items() <= snapshot().items()
    assert stuckat.open_db("out").units["unit"].to_pylist() == ["fma_e5m2"]


@pytest.mark.parametrize(
    "command",
    [
        "db export --db db --out study/runs.parquet",
        "db export --db db --out study/runs.csv",
        "db export --db db --out study/study.json",
        "dse report search.jsonl --out other.jsonl",
        "dse report search.jsonl --out study/report.html",
        "dse questions --out other.jsonl",
        "dse explore --budget 2 --seed 7 --out other.jsonl",
        "study run spec.toml --out db",
    ],
)
def test_one_commands_output_is_safe_from_another(command):
    shutil.copy("search.jsonl", "other.jsonl")
    if "report.html" in command:
        succeeds("study report study")
    is_refused(command)


def test_a_picture_or_a_table_that_the_user_made_from_ours_is_not_ours():
    from matplotlib.figure import Figure

    for suffix in ("png", "svg", "pdf"):
        Figure().savefig(f"out.{suffix}")
        is_refused(f"detect losses.csv --out out.{suffix}")
    succeeds(command := "db export --db db --out out.parquet")
    table = pq.read_table("out.parquet")
    for edited in (table.drop(["stage"]), table.append_column("verdict", table["id"])):
        pq.write_table(edited, "out.parquet")
        is_refused(command)


def test_force_never_replaces_the_commands_own_input():
    before = snapshot()
    for command in (
        "dse report search.jsonl --out search.jsonl",
        "db export --replay-only --db db --out db",
    ):
        assert (run(*command.split(), "--force").exit_code, snapshot()) == (2, before)


def test_a_link_that_the_user_names_is_followed_under_the_same_rule():
    Path("link.csv").symlink_to("losses.csv")
    is_refused(command := "db export --db db --out link.csv")
    Path("losses.csv").write_text("")
    succeeds(command)
    assert Path("link.csv").is_symlink()
    assert Path("losses.csv").read_text().startswith("id,")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "name"),
    [("dse report search.jsonl", "search.html"), ("study report study", "study/report.html")],
)
def test_a_report_without_a_tag_as_the_first_release_wrote_it_is_replaced(command, name):
    succeeds(command)
    page = Path(name).read_text()
    untagged, count = re.subn('<meta name="generator".*\n', "", page)
    Path(name).write_text(untagged)
    succeeds(command)
    assert (count, Path(name).read_text()) == (1, page)


def test_every_file_of_a_released_study_is_recognised():
    from stuckat.study.storage.destination import prepare_folder

    prepare_folder(Path("study"))


@pytest.mark.slow
def test_a_study_writes_through_no_link_in_its_folder():
    succeeds(command := "study run spec.toml --jobs 1 --out out")
    Path("elsewhere").mkdir()
    shutil.rmtree("out/runs")
    Path("out/runs").symlink_to("../elsewhere")
    is_refused(command)
    manifest = Path("out/study.json").rename("study.json")
    Path("out/study.json").symlink_to("../study.json")
    inode = manifest.stat().st_ino
    succeeds(f"{command} --force")
    assert (list(Path("elsewhere").iterdir()), manifest.stat().st_ino) == ([], inode)


def test_not_even_force_replaces_a_commands_own_input():
    Path("out").mkdir()
    Path("out/log.csv").write_text(text := "step,loss\n" + "1,2\n" * 50)
    Path("link.csv").symlink_to("db/signatures.arrow")
    for command in (
        "train --text out/log.csv --steps 2 --out out --force",
        "db export --db db --out link.csv --force",
    ):
        result = run(*command.split())
        assert (result.exit_code, "which it reads" in result.stderr) == (2, True)
    assert Path("out/log.csv").read_text() == text
    assert run("db", "summary", "--db", "db").exit_code == 0


@pytest.mark.slow
def test_a_resumed_study_keeps_its_tables_private():
    succeeds(command := "study run spec.toml --jobs 1 --out out")
    for table in (tables := [Path("out/runs.csv"), Path("out/runs.parquet")]):
        table.chmod(0o600)
    Path("out/runs/000000.parquet").unlink()
    succeeds(command)
    assert [table.stat().st_mode & 0o777 for table in tables] == [0o600, 0o600]
    assert not list(Path("out").glob(".*.access"))


def test_force_puts_a_study_beside_the_users_files():
    Path("out").mkdir()
    Path("out/notes.txt").write_text("my own")
    is_refused(command := "study run spec.toml --jobs 1 --out out")
    succeeds(f"{command} --force")
    assert Path("out/notes.txt").read_text() == "my own"
    assert Path("out/runs.parquet").exists()


def test_not_even_force_gives_a_study_the_users_own_subfolder():
    Path("out/work").mkdir(parents=True)
    Path("out/work/thesis.tex").write_text("my own")
    is_refused("study run spec.toml --out out --force")


@pytest.mark.slow
def test_force_resumes_a_searchs_own_log_and_starts_another_one_afresh():
    succeeds("dse explore --budget 3 --out log.jsonl")
    succeeds("dse explore --budget 2 --out log.jsonl --force")
    assert len(Path("log.jsonl").read_text().splitlines()) == 3
    succeeds("dse explore --budget 2 --seed 1 --out log.jsonl --force")
    succeeds("dse explore --budget 2 --seed 1 --out fresh.jsonl")
    assert Path("log.jsonl").read_text() == Path("fresh.jsonl").read_text()


@pytest.mark.parametrize("evaluation", [1, 2])
def test_a_file_that_appears_during_a_search_is_left_alone(monkeypatch, evaluation):
    from stuckat.dse.search import trajectory

    def intruding(settings, step, better):
        if step.number == evaluation:
            Path("log.jsonl").write_text("my own")
        return encode_line(settings, step, better)

    encode_line = trajectory._encode_line
    monkeypatch.setattr(trajectory, "_encode_line", intruding)
    assert run("dse", "explore", "--budget", 3, "--out", "log.jsonl").exit_code == 2
    assert Path("log.jsonl").read_text() == "my own"


def test_a_log_that_appears_during_training_is_left_alone_and_the_verdict_is_shown(monkeypatch):
    from stuckat.study.run import single

    def intruding(*arguments):
        Path("log.csv").write_text("my own")
        return train_once(*arguments)

    train_once = single.train_once
    monkeypatch.setattr(single, "train_once", intruding)
    result = run("train", *TINY.split(), "--out", ".")
    assert (result.exit_code, "perplexity" in result.stdout) == (2, True)
    assert (Path("log.csv").read_text(), Path("result.json").exists()) == ("my own", False)
