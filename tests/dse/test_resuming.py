"""The check that a resumed search makes on its simulator.

A search must resume if the simulator still gives the logged figures, even with noise, and must stop
if the simulator has changed. A log from the first release must resume too.
"""

import shlex
import shutil
import sys

import numpy as np
import pytest

from stuckat.core.errors import OptionError
from stuckat.dse.design.evaluation import OBJECTIVES, Evaluation
from stuckat.dse.design.space import A100
from stuckat.dse.search.loop import Move, Step
from stuckat.dse.search.repeatability import check_repeatable
from support import ROOT, run

# `factor` is an expression that scales both times. Each run of the simulator adds one byte to the
# file that its argument names. The file's size thus counts the runs, and seeds each run's noise.
SIMULATOR = """
import json, random, sys
design = json.load(sys.stdin)
with open(sys.argv[1], "a+") as calls:
    calls.write(".")
    random.seed(calls.tell())
factor = {factor}
print(json.dumps({{
    "ttft_s": factor / design["cores"],
    "tpot_s": factor / design["mem_channels"],
    "area_mm2": 3 * design["cores"] + 20 * design["mem_channels"],
}}))
"""
NOISE = "random.gauss(1, 0.02)"


def explore(folder, budget, factor, *options):
    """Search with `SIMULATOR`. Give the result, and the simulator's runs in `folder` so far."""
    script, calls = folder / "simulator.py", folder / "calls"
    script.write_text(SIMULATOR.format(factor=factor))
    command = shlex.join([sys.executable, "-S", str(script), str(calls)])
    arguments = "--out", folder / "log.jsonl", "--budget", budget, "--simulator", command
    return run("dse", "explore", *arguments, *options), calls.stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "budget", "options"),
    [
        ("1", "0.5", 20, []),
        ("1", "0.5", 20, ["--force"]),
        ("1", "1.0001", 4, []),
        ("1", "1 if design['cores'] == 108 else 0.9", 20, []),
        (NOISE, f"0.5 * {NOISE}", 20, []),
    ],
    ids=[
        "halved",
        "halved, with --force",
        "slightly changed, after the search finished",
        "changed for all but the A100",
        "halved and noisy",
    ],
)
def test_a_changed_simulator_is_refused_and_the_log_is_kept(
    tmp_path, before, after, budget, options
):
    explore(tmp_path, 4, before, "--method", "random")
    logged = (tmp_path / "log.jsonl").read_bytes()
    result, _ = explore(tmp_path, budget, after, "--method", "random", *options)
    assert (result.exit_code, (tmp_path / "log.jsonl").read_bytes()) == (2, logged)
    assert "the simulator has changed" in result.stderr
    assert explore(tmp_path, 5, before, "--method", "random")[0].exit_code == 0


def test_resuming_costs_one_evaluation_which_the_budget_does_not_count(tmp_path):
    assert explore(tmp_path, 3, "1")[1] == 3
    result, calls = explore(tmp_path, 6, "1 + 1e-12")
    assert (result.exit_code, calls) == (0, 7)
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 6


def test_noise_is_seldom_taken_for_a_change_and_does_not_hide_a_large_one(tmp_path):
    generator = np.random.default_rng(0)

    def evaluation(factor):
        values = [*factor * generator.normal(1, 0.02, 2), 1, 1]
        return Evaluation(design=A100, values=dict(zip(OBJECTIVES, values, strict=True)))

    def is_refused(factor):
        steps = [Step(1, Move(design=A100), evaluation(1))]
        try:
            check_repeatable(steps, lambda _: evaluation(factor), "the simulator", tmp_path)
        except OptionError:
            return True
        return False

    assert sum(is_refused(1) for _ in range(500)) <= 5
    assert sum(is_refused(0.7) for _ in range(500)) >= 495


def test_a_search_of_the_first_release_resumes(tmp_path):
    stored = ROOT / "tests" / "released" / "samples" / "1" / "search.jsonl"
    out = tmp_path / "log.jsonl"
    shutil.copy(stored, out)
    options = "--protection", "--at-most", "area=110%", "--budget", 12
    assert run("dse", "explore", "--out", out, *options).exit_code == 0
    assert out.read_text().startswith(stored.read_text())
    assert len(out.read_text().splitlines()) == 12
