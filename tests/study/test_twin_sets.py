"""No run is judged against a twin of other code, other data or another kind of machine.

A faulty run's *twins* are the fault-free runs that it is compared with, and the *clean twin* is the
same training without the fault. Kinds of machine that round differently each get their own *set* of
twins. Most tests use a fault that changes no bit, so every run must equal its clean twin.
"""

import contextlib
import itertools
import json
import shutil
import sys

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.core.workers.cluster import NO_WORKER
from stuckat.study.training.results import read_result
from studies import HARMLESS, MASKED, NEGATING, changing_spec, contents_of, in_process, rows_of
from support import run

# The source of settings_of_mine.py. Its two blanks are the training's target, and the condition on
# which an update is skipped.
MODULE = "TARGET = {}\n\ndef skips(total):\n    return {}\n"


class Machines:
    """Stands in for a cluster whose workers take the tasks in turn, in this process.

    Args:
        patch: A `MonkeyPatch`.
        machines: For each worker, a letter for its kind of machine and its rounding error.
        leaves_after: The number of tasks after which the first worker leaves the cluster.
    """

    def __init__(self, patch, machines, leaves_after=None):
        self.patch, self.machines, self.jobs = patch, dict(enumerate(machines)), []
        self.turns, self.leaves_after = itertools.count(), leaves_after

    def run(self, work, tasks, avoid):
        for index, task in enumerate(tasks):
            if (turn := next(self.turns)) == self.leaves_after and len(self.machines) > 1:
                del self.machines[0]
            if not (free := [key for key in self.machines if str(key) not in avoid[index]]):
                yield index, NO_WORKER
                continue
            kind, rounding = self.machines[number := free[turn % len(free)]]
            self.patch.setenv("TEST_ROUNDING", str(rounding))
            self.patch.setenv("TEST_WORKER", str(number))
            self.patch.setattr("stuckat.core.workers.cluster._number", number)
            self.patch.setattr(
                "stuckat.study.training.machines.machine_kind", lambda _, k=kind: k * 12
            )
            reply = work(task)
            self.jobs += task.jobs if reply.results else ()
            yield index, reply


# B rounds differently from A. LIKE_A is another kind of machine, but rounds as A does.
A, B, LIKE_A = ("a", 0), ("b", 1e-5), ("c", 0)


def run_on(machines, command, **options):
    """Run a command on made-up `machines`. The result's `jobs` lists what they trained."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stuckat.study.report.page._examples", lambda *_: [])  # Drawing is slow.
        workers = Machines(patch, machines, **options)
        patch.setattr(
            "stuckat.study.run.campaign.open_workers", lambda *_: contextlib.nullcontext(workers)
        )
        result = run(*command)
    result.jobs = workers.jobs
    return result


def interrupt(out, *numbers):
    """Make a finished study look interrupted: delete its table, and the runs with these numbers."""
    for path in [out / "runs.parquet", *(out / "runs" / f"{n:06}.parquet" for n in numbers)]:
        path.unlink()


def assert_harmless(out):
    found = [(row["outcome"], row["identical"], row["change"]) for row in rows_of(out)]
    assert found == [("unchanged", True, 0)] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed", "machine", "finished"),
    [
        ((3, False), A, False),
        ((3, False), A, True),
        ((1.001, False), B, False),
        ((1, "not total.isfinite()"), A, False),  # No healthy run would reveal this change.
    ],
)
def test_a_changed_module_is_refused_and_nothing_is_lost(tmp_path, changed, machine, finished):
    """`changed` fills the blanks of `MODULE` anew, and the study is then resumed on `machine`."""
    command, module = changing_spec(tmp_path, "with_a_module"), tmp_path / "settings_of_mine.py"
    module.write_text(MODULE.format(1, False))
    with in_process(pytest.MonkeyPatch()):
        assert run(*command).exit_code == 0
    if not finished:
        interrupt(tmp_path / "out", 1, 2)
    before = contents_of(tmp_path / "out")
    module.write_text(MODULE.format(*changed) + "# longer")
    with in_process(pytest.MonkeyPatch()):
        result = run(*command) if machine is A else run_on([machine], command)
        assert result.exit_code == 2
        assert "imports settings_of_mine, whose code has changed" in result.stderr
        assert contents_of(tmp_path / "out") == before
        module.write_text("# The same code, with a comment.\n" + MODULE.format(1, False))
        assert run(*command).exit_code == 0
    assert_harmless(tmp_path / "out")


@pytest.mark.slow
def test_a_worker_that_holds_an_outdated_module_from_another_folder_says_so(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (module := tmp_path / "settings_of_mine.py").write_text(MODULE.format(1, False))
    try:
        assert run_on([A], changing_spec(tmp_path / "first", "with_a_module")).exit_code == 0
        module.write_text(MODULE.format(30, False))
        result = run_on([A], changing_spec(tmp_path / "second", "with_a_module"))
    finally:
        del sys.modules["settings_of_mine"]
    assert "has changed since this worker imported it; restart the workers" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "machine", "said"),
    [("1.0001", A, "no longer trains as it did"), ("3", B, "Rounding does not explain that")],
)
def test_changed_data_is_refused_on_resuming(tmp_path, target, machine, said):
    command = changing_spec(tmp_path, "with_a_file")
    assert run_on([A], command).exit_code == 0
    interrupt(tmp_path / "out", 1, 2)
    (tmp_path / "target.txt").write_text(target)
    result = run_on([machine], command)
    assert (result.exit_code, said in result.stderr) == (2, True)
    assert not any(job.conditions.fault for job in result.jobs)
    (tmp_path / "target.txt").write_text("1")
    assert run_on([machine], command).exit_code == 0
    assert_harmless(tmp_path / "out")


@pytest.mark.slow
def test_data_that_changes_while_the_study_runs_stops_it_before_a_wrong_result(tmp_path):
    command = changing_spec(tmp_path, "with_a_file")
    (tmp_path / "next.txt").write_text("3")
    assert "a worker no longer repeats the clean twin" in run_on([A], command).stderr
    assert len(list(tmp_path.glob("out/runs/*"))) == 2
    (tmp_path / "target.txt").write_text("1")
    assert run_on([A], command).exit_code == 0
    assert_harmless(tmp_path / "out")


@pytest.mark.parametrize(
    ("function", "said"),
    [("unseeded", "did not repeat itself"), ("held_out_differs_by_worker", "no longer repeats")],
)
def test_a_function_that_is_not_deterministic_is_refused(tmp_path, function, said):
    result = run_on([A, A], changing_spec(tmp_path, function))
    assert (result.exit_code, said in result.stderr) == (2, True)


@pytest.mark.slow
def test_another_kind_of_machine_resumes_with_twins_of_its_own(tmp_path):
    command = changing_spec(tmp_path)
    assert run_on([A], command).exit_code == 0
    interrupt(tmp_path / "out", 1, 2)
    assert run_on([B], command).exit_code == 0
    assert_harmless(tmp_path / "out")
    rows = rows_of(tmp_path / "out")
    assert [row["twins"][0] for row in rows] == list("abba")
    assert rows[0]["perplexity"] != rows[1]["perplexity"]
    assert "each kind of machine has its own set" in (tmp_path / "out" / "report.html").read_text()

    spec = tmp_path / "spec.toml"
    spec.write_text(spec.read_text().replace("twins = 1", "twins = 2"))
    assert "no worker rounds as that machine did" in run_on([B], command).stderr
    assert run_on([B, A], command).exit_code == 0


@pytest.mark.slow
def test_a_machine_that_gives_the_same_twin_to_the_bit_shares_its_set(tmp_path):
    command = changing_spec(tmp_path)
    assert run_on([A], command).exit_code == 0
    interrupt(tmp_path / "out", 1)
    assert len(run_on([LIKE_A], command).jobs) == 2  # the clean twin again, and the run
    assert {row["twins"] for row in rows_of(tmp_path / "out")} == {"a" * 12}


@pytest.mark.slow
def test_a_deleted_twin_and_damaged_checkpoints_are_made_again(tmp_path):
    command = changing_spec(tmp_path)
    assert run_on([A], command).exit_code == 0
    interrupt(tmp_path / "out", 1)
    next(tmp_path.glob("out/twins/*/fp32.parquet")).unlink()
    next(tmp_path.glob("out/work/*/fp32/before-*")).write_text("damaged")
    assert run_on([A], command).exit_code == 0
    assert_harmless(tmp_path / "out")


@pytest.mark.slow
@settings(max_examples=5)
@given(st.lists(st.sampled_from([A, B, LIKE_A]), min_size=2, max_size=4), st.integers(0, 12))
def test_harmless_runs_equal_their_twins_on_any_mixed_cluster_that_loses_a_worker(
    tmp_path_factory, machines, leaves_after
):
    folder = tmp_path_factory.mktemp("mixed")
    assert run_on(machines, changing_spec(folder), leaves_after=leaves_after).exit_code == 0
    assert_harmless(folder / "out")


@pytest.mark.slow
def test_each_kind_is_scored_as_it_would_be_alone_and_no_clean_seed_counts_twice(tmp_path):
    sweeps = "[detect]\nclean_runs = 8\nfalse_alarm = 0.2\n" + HARMLESS
    sweeps = sweeps.replace(json.dumps([MASKED]), json.dumps([NEGATING])) + 'chip = "1x2x2"'
    found = {}
    for name, machines in {"a": [A], "b": [B], "both": [A, B]}.items():
        command = changing_spec(tmp_path / name, sweeps=sweeps, steps=24)
        assert run_on(machines, command).exit_code == 0
        found[name] = pq.read_table(tmp_path / name / "out" / "detections.parquet").to_pylist()
    rows = rows_of(tmp_path / "both" / "out")
    assert {row["twins"][0] for row in rows} == {"a", "b"}
    for row in rows:
        alone, number = row["twins"][0], row["run"]
        assert row == rows_of(tmp_path / alone / "out")[number]
        ours, theirs = (
            [alarm for alarm in found[key] if alarm["run"] == number] for key in ("both", alone)
        )
        assert ours == theirs
    for path in tmp_path.glob("both/out/clean/*/*"):
        alone = tmp_path / path.parent.name[0] / path.relative_to(tmp_path / "both")
        assert read_result(path).last("loss") == read_result(alone).last("loss")
    assert len(found["both"]) == len(found["a"])


@pytest.mark.slow
def test_a_gpu_that_does_not_repeat_itself_may_resume_only_within_its_noise(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "stuckat.study.training.training_run.describe_machine", lambda *_: "A GPU (CUDA)"
    )
    command = changing_spec(tmp_path, "noisy")
    assert run_on([A], command).exit_code == 0
    interrupt(tmp_path / "out", 1)
    (tmp_path / "again").touch()
    checkpoints = contents_of(tmp_path / "out" / "work")
    (tmp_path / "target.txt").write_text("1.2")
    assert "no longer trains as it did" in run_on([A], command).stderr
    (tmp_path / "target.txt").write_text("1")
    assert run_on([A], command).exit_code == 0
    assert {row["outcome"] for row in rows_of(tmp_path / "out")} == {"unchanged"}
    assert contents_of(tmp_path / "out" / "work") == checkpoints
    interrupt(tmp_path / "out", 1)
    shutil.rmtree(tmp_path / "out" / "work")
    assert "this GPU does not repeat its training" in run_on([A], command).stderr
