"""`make gpu-check`, as far as it can be tested without a GPU.

Small test files stand in for the CUDA tests. They have the marker but need no device, so they can
pass, fail, skip, crash and hang as those would. The GPU is always hidden.
"""

import os
import subprocess
import sys
import time

import psutil
import pytest

import gpu_check
from gpu_check import Results
from support import ROOT

MARKER = "@pytest.mark." + "cuda"  # in two parts, or the check would collect this file too
PLAN = {"rows": ["A", "B"], "columns": ["Training"], "caption": "A caption."}


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def judged(folder, monkeypatch, *, processes=1, **bodies):
    """Run a CUDA test with each of these names and bodies, and return the summary and problems."""
    tests = "".join(f"{MARKER}\ndef test_{name}():\n    {body}\n" for name, body in bodies.items())
    (folder / "pytest.ini").write_text("[pytest]\nmarkers = cuda\n")
    (folder / "test_a.py").write_text(f"import os, pytest\n{tests}def test_unmarked():\n    1 / 0")
    (folder / "test_without_cuda.py").write_text("import a_simulator_that_is_missing")
    monkeypatch.setattr(gpu_check, "_cores", lambda: processes)
    return gpu_check.judge_tests(
        gpu_check.run_tests(folder, "cuda", time.monotonic() + 300), "cuda"
    )


def test_each_marked_test_runs_once_however_the_tests_are_shared(tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    bodies = {name: f"os.mkdir({str(ran / name)!r})" for name in "abc"}  # fails a second time
    ran.mkdir()
    assert judged(tmp_path, monkeypatch, processes=2, **bodies) == (
        "Of 3 CUDA tests, 3 passed.",
        [],
    )
    assert sorted(path.name for path in ran.iterdir()) == list("abc")


def test_failures_crashes_and_files_that_do_not_load_are_named(tmp_path, monkeypatch):
    (tmp_path / "test_b.py").write_text(f"import a_missing_package\n# {MARKER}")
    bodies = {"good": "pass", "bad": "assert 0", "crash": "os._exit(7)", "later": "pass"}
    summary, problems = judged(tmp_path, monkeypatch, **bodies)
    assert summary == "Of 4 CUDA tests, 1 passed, 1 failed, 2 did not finish."
    assert problems == [
        "A process of the CUDA tests ended with the status 7.",
        "`test_b.py` could not be collected.",
        "`test_a.py::test_bad` failed.",
        "`test_a.py::test_crash` began, and did not end.",
        "2 of the tests did not finish.",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_skip_fails_the_check_only_if_there_was_no_gpu(tmp_path, monkeypatch, has_gpu):
    pretend = f"import torch; torch.cuda.is_available = lambda: {has_gpu}"
    summary, problems = judged(tmp_path, monkeypatch, a=pretend, b="pytest.skip('no torchao')")
    assert summary.endswith("skipping 1: no torchao." if has_gpu else "1 found no GPU.")
    assert problems == ([] if has_gpu else ["1 of the tests were skipped for want of a GPU."])


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_finding_no_test_fails_the_check(tmp_path, device):
    results = gpu_check.run_tests(tmp_path, device, time.monotonic())
    assert gpu_check.judge_tests(results, device)[1] == ["No CUDA test ran."]


def test_at_the_time_limit_a_child_and_its_children_stop_and_their_results_stay(monkeypatch):
    script = (
        "import subprocess, sys, time\n"
        "child = subprocess.Popen(['sleep', '600'])\n"
        "with open(sys.argv[-1], 'w') as file: file.write('{\"pid\": %d}\\n{\"half' % child.pid)\n"
        "time.sleep(600)"
    )
    wait = subprocess.Popen.wait

    def wait_once_it_has_written(child, timeout):  # However slow the machine is, time then ends.
        while child.poll() is None and not os.path.getsize(child.args[-1]):  # noqa: PTH202
            time.sleep(0.01)
        return wait(child, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait_once_it_has_written)
    results = gpu_check.run_children("measurements", [["-c", script]], "cpu", time.monotonic())
    assert results.problems == ["The measurements ran out of time."]
    (record,) = results.records
    for _ in range(1000):
        try:
            if psutil.Process(record["pid"]).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    pytest.fail("the child's own child still runs")


@pytest.mark.parametrize(
    ("cells", "last_row", "problem"),
    [
        ([], "| B | not measured |", "Some costs were not measured."),
        ([{"row": "B", "column": "Training", "error": "oops"}], "| B | failed |", "B, in training"),
    ],
)
def test_the_table_shows_what_was_measured_and_what_was_not(cells, last_row, problem):
    records = [PLAN, {"row": "A", "column": "Training", "text": "2 ms"}, *cells]
    lines, (found,) = gpu_check.cost_table(Results(records))
    assert lines == ["A caption.", "", "|  | Training |", "| --- | --: |", "| A | 2 ms |", last_row]
    assert found.startswith(problem)


@pytest.mark.slow
def test_one_message_names_all_missing_and_old_packages_and_the_missing_gpu(monkeypatch, capsys):
    monkeypatch.setitem(gpu_check.PROJECT, "dependencies", ["absent>=1", "numpy>=99", "rich>=2"])
    assert gpu_check.main([]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.count("Error") == 1
    assert "missing or too old: 'absent>=1' 'numpy>=99'\n  There is no GPU: torch 2." in printed.err


def test_the_make_target_only_runs_the_script():
    command = ["make", "--dry-run", "--always-make", "--silent", "gpu-check", "PYTHON=/my/python"]
    assert subprocess.check_output(command, cwd=ROOT) == b'"/my/python" tools/gpu_check.py\n'


def test_no_test_asks_for_a_gpu_by_itself_which_would_hide_it_from_the_check():
    question = "cuda.is_" + "available()"
    files = [path for path in ROOT.glob("tests/**/test_*.py") if question in path.read_text()]
    assert files == [], f"give such tests {MARKER}"


@pytest.mark.slow
def test_a_trial_on_the_cpu_collects_every_cuda_test_and_fills_the_table(tmp_path):
    command = [sys.executable, ROOT / "tools" / "gpu_check.py", "--device", "cpu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    assert "| GPU | None. This is only a trial of the check, on the CPU. |" in lines
    (summary,) = (line.split() for line in lines if line.startswith("| Tests"))
    assert int(summary[4]) == int(summary[7]) > 100  # "Of N CUDA tests, N found no GPU."
    assert [line.count("× |") for line in lines[-4:]] == [3] * 4  # noqa: RUF001
