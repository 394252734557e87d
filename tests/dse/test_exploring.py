"""Whole searches, run with `stuckat dse explore`, `report` and `compare`.

The tests cover a search's budget of evaluations, its log, the user's limits, an outside simulator,
and how good the designs are that the search finds.

Each line of a log is one evaluated design, and its `kind` says why the design was tried. A "probe"
measures the effect of some parameters. A "move" changes an earlier design, its `parent`, to relieve
a bottleneck. After a bad move, an "undo" takes one change back, and a "remeasure" tries one alone.
"""

import itertools
import json
import re
import shlex
import sys

import pytest

from stuckat.dse.design.evaluator import Evaluator
from stuckat.dse.design.space import A100, PARAMETERS, SIZES
from stuckat.dse.search.methods import METHODS
from support import run

PERFORMANCE = ("ttft_s", "tpot_s", "area_mm2")
SIMULATOR = """
import json, sys
design = json.load(sys.stdin)
print("a line of its own log")
print(json.dumps({
    "ttft_s": 1 / (design["cores"] * design["systolic_dim"] ** 2) ** 0.5
        + design["tp"] / 1000 / design["links"],
    "tpot_s": 1 / design["mem_channels"],
    "area_mm2": design["cores"] * design["vector_width"] / 8
        + 20 * design["mem_channels"] + design["systolic_dim"],
}, indent=1))
"""


def explore(out, budget, *options):
    """Run a search that must succeed, and give the lines of its log."""
    result = run("dse", "explore", "--out", out, "--budget", budget, *options)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in out.read_text().splitlines()]


def better_than_a100(lines):
    """Pick the lines whose design beats the first line's in both times and in area."""
    return [line for line in lines if all(line[key] < lines[0][key] for key in PERFORMANCE)]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Give the log of a default search with 40 evaluations."""
    path = tmp_path_factory.mktemp("search") / "log.jsonl"
    explore(path, 40)
    return path


def test_a_budget_of_twenty_is_kept_and_finds_eight_better_designs(tmp_path, monkeypatch):
    evaluated, real_performance = [], Evaluator.performance

    def recording_performance(evaluator, design):
        evaluated.append(design)
        return real_performance(evaluator, design)

    monkeypatch.setattr(Evaluator, "performance", recording_performance)
    lines = explore(tmp_path / "log.jsonl", 20, "--seed", 7)
    assert [{name: line[name] for name in PARAMETERS} for line in lines] == evaluated
    assert (len(evaluated), evaluated[0]) == (20, A100)
    assert len(better_than_a100(lines)) >= 8
    assert better_than_a100(lines) == [line for line in lines if line["better"]]
    assert all(line.keys() == lines[0].keys() and line["reason"] for line in lines)
    moves = [line for line in lines if line["kind"] == "move"]
    assert all(
        line["predicted"]["area_mm2"] == pytest.approx(line["area_mm2"], 0.02) for line in moves
    )
    # A line of the log holds all that `evaluate` prints for the same design.
    settings = [word for name in SIZES for word in ("--set", f"{name}={lines[-1][name]}")]
    printed = json.loads(run("dse", "evaluate", *settings, "--json").stdout)
    assert printed.items() <= lines[-1].items()


def test_a_moves_reason_names_its_changes_and_a_bottleneck_that_they_usually_relieve(log):
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert {line["kind"] for line in lines} >= {"start", "probe", "move"}
    relieved = {key: [] for key in PERFORMANCE}
    moves = [line for line in lines if line["kind"] == "move"]
    for line in moves:
        parent = lines[line["parent"] - 1]
        changed = {
            (name, str(parent[name]), str(line[name]))
            for name in SIZES
            if parent[name] != line[name]
        }
        assert set(re.findall(r"(\w+) (\d+) → (\d+)", line["reason"])) == changed
        share, short, part = re.match(r"(\d+)% of (\w+) is (\w+)", line["reason"]).groups()
        key = next(name for name in PERFORMANCE if name.startswith(short))
        assert parent["parts"][key][part] / parent[key] == pytest.approx(
            int(share) / 100, abs=0.006
        )
        # The bottleneck is one of the two largest parts. No parameter can change the latency.
        movable = {
            name: amount for name, amount in parent["parts"][key].items() if name != "latency"
        }
        assert part in sorted(movable, key=movable.get)[-2:]
        relieved[key].append(line["parts"][key][part] < parent["parts"][key][part])
    for successes in relieved.values():
        assert len(successes) >= 5
        assert sum(successes) > len(successes) / 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["undo", "remeasure"])
def test_a_move_that_goes_wrong_is_undone_or_measured_again(tmp_path, kind):
    # With more than nine channels the area jumps, so such a design is larger than predicted.
    kinked = SIMULATOR.replace("20 * design[", '300 * (design["mem_channels"] > 9) + 20 * design[')
    options = simulator_options(tmp_path, kinked) if kind == "undo" else ()
    lines = explore(tmp_path / "log.jsonl", 40, *options)
    assert kind in [line["kind"] for line in lines]
    for last, line in itertools.pairwise(lines):
        parent = lines[(line["parent"] or 1) - 1]
        changed = [name for name in SIZES if line[name] != parent[name]]
        if line["kind"] == "undo":
            assert (parent, len(changed)) == (last, 1)
            assert last["area_mm2"] > lines[0]["area_mm2"] > line["predicted"]["area_mm2"]
        if line["kind"] == "remeasure":
            assert (line["parent"], len(changed)) == (last["parent"], 1)
            assert max(abs(last["predicted"][key] / last[key] - 1) for key in PERFORMANCE) > 0.15


@pytest.mark.slow
def test_a_hundred_evaluations_reach_nine_tenths_of_the_true_hypervolume():
    options = "--method", "lumina", "--budget", 100, "--seeds", 3, "--jobs", 1, "--json"
    assert json.loads(run("dse", "compare", *options).stdout)[0]["hypervolume"] >= 0.9


def test_a_method_that_plans_by_its_budget_does_not_resume_with_another_budget(tmp_path):
    out = tmp_path / "log.jsonl"
    explore(out, 4, "--method", "grid")
    result = run("dse", "explore", "--out", out, "--method", "grid", "--budget", 8)
    assert "differs in its budget" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_log_that_was_cut_off_mid_line_resumes_to_the_same_search(tmp_path, method):
    budget = 11 if method == "bayes" else 30
    options = "--method", method, "--seed", 3
    whole, cut = tmp_path / "whole.jsonl", tmp_path / "cut.jsonl"
    lines = explore(whole, budget, *options)
    assert len({tuple(line[name] for name in SIZES) for line in lines}) == len(lines) == budget
    assert all(line[name] in values for line in lines for name, values in SIZES.items())
    cut.write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    explore(cut, budget, *options)
    assert cut.read_bytes() == whole.read_bytes()


def test_a_log_that_an_editor_has_saved_still_resumes(log, tmp_path):
    # This copy has a byte-order mark, Windows line endings, blank lines and no final newline.
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(log.read_bytes().splitlines()[:12]))
    assert run("dse", "explore", "--out", saved, "--budget", 40).exit_code == 0
    assert saved.read_bytes().replace(b"\n\n", b"\n") == log.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda text: text, ["--seed", 1], "differs in its seed"),
        (lambda text: text, ["--tp", 4, "--at-most", "area=90%"], "its limits, workload"),
        (lambda text: "my notes", [], "line 1 of"),
        (lambda text: '{"version": 1, "scores": []}', [], "line 1 of"),
        (lambda text: text.replace('"ttft_s": 0.', '"ttft_s": 1.', 1), [], "line 1 of"),
        (lambda text: text.replace('"links": 12', '"links": 6', 1), [], "line 1 of"),
        (lambda text: text, ["--at-most", "ttft=30"], "needs a unit: % of the A100's, or ms"),
        (lambda text: text, ["--at-most", "sdc=20"], "needs a unit"),
        (lambda text: text.replace('"evaluation": 3,', '"evaluation": 4,'), [], "line 3 of"),
        (lambda text: text.replace('"version": 1', '"version": 2'), [], "upgrade stuckat"),
    ],
)
def test_a_search_that_cannot_resume_says_why_and_leaves_the_file_alone(
    log, tmp_path, edit, options, message
):
    out, text = tmp_path / "log.jsonl", edit(log.read_text())
    out.write_text(text)
    result = run("dse", "explore", "--out", out, "--budget", 50, *options)
    assert (result.exit_code, out.read_text()) == (2, text)
    assert message in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "least", "most"), [("area<=110%", 1, 1.1), ("area=420 mm²", 0, 0.6)]
)
def test_the_best_designs_stay_within_an_area_limit_and_use_the_room_it_gives(
    tmp_path, limit, least, most
):
    command = "dse", "explore", "--out", tmp_path / "log.jsonl", "--at-most", limit, "--json"
    best = json.loads(run(*command, "--budget", 60).stdout)
    areas = [design["area_mm2"] / 700.3 for design in best]  # As shares of the A100's.
    assert least < max(areas) <= most


def test_from_another_start_the_a100_costs_one_evaluation_and_is_never_a_parent(tmp_path):
    lines = explore(tmp_path / "log.jsonl", 40, "--set", "cores=8", "--set", "mem_channels=1")
    assert [line["kind"] for line in lines[:3]] == ["reference", "start", "probe"]
    assert len(lines) == 40
    assert all(line["parent"] != 1 for line in lines)
    assert better_than_a100(lines)


def test_a_search_with_protection_finds_designs_that_are_also_safer(tmp_path):
    lines = explore(tmp_path / "log.jsonl", 40, "--protection", "--at-most", "sdc=25%")
    better = [line for line in better_than_a100(lines) if line["sdc"] <= 0.25]
    assert len(better) >= 8
    assert better == [line for line in lines if line["better"]]


def simulator_options(tmp_path, source):
    """Save `source` as a simulator, and give the options that run it."""
    script = tmp_path / "my simulator; true.py"  # The name must reach Python as one word.
    script.write_text(source)
    return "--simulator", shlex.join([sys.executable, "-S", str(script)])


def test_a_users_simulator_replaces_the_gpu_model(tmp_path):
    lines = explore(tmp_path / "log.jsonl", 16, *simulator_options(tmp_path, SIMULATOR))
    assert all(line["tpot_s"] == pytest.approx(1 / line["mem_channels"]) for line in lines)
    assert lines[0]["area_mm2"] == 108 * 4 + 100 + 16
    assert better_than_a100(lines)


def test_a_simulators_parts_are_kept_and_the_remainder_is_called_other(tmp_path):
    reply = dict.fromkeys(PERFORMANCE, 4) | {"parts": {"ttft_s": {"links": 1, "checks": 2}}}
    options = simulator_options(tmp_path, f"print({json.dumps(reply)!r})")
    figures = json.loads(run("dse", "evaluate", "--json", *options).stdout)
    assert figures["ttft_s"] == 4
    assert figures["parts"]["ttft_s"] == {"links": 1, "checks": 2, "other": 1}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise SystemExit(3)", "exited with 3"),
        ("print('done')", "it ends with 'done'"),
        ("""print('{"ttft_s": NaN}')""", "ttft_s must be a positive number"),
    ],
)
def test_a_failing_simulator_is_reported_with_the_reason(tmp_path, source, message):
    result = run("dse", "evaluate", *simulator_options(tmp_path, source))
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_report_is_self_contained_and_escapes_the_reasons(log, tmp_path):
    edited = tmp_path / "log.jsonl"
    edited.write_text(log.read_text().replace("the start", "<b>mine"))
    assert run("dse", "report", edited).exit_code == 0
    page, lines = edited.with_suffix(".html").read_text(), explore(log, 40)
    assert all(url.startswith(("#", "data:")) for url in re.findall('(?:src|href)="(.*?)"', page))
    assert "&lt;b&gt;mine" in page
    assert f"{len(better_than_a100(lines))} of 40 evaluated designs beat" in page
    assert lines[-1]["reason"] in page


@pytest.mark.slow
def test_compare_scores_the_same_search_that_explore_runs_and_reuses_saved_scores(log, tmp_path):
    options = "--method", "lumina", "--method", "hill", "--budget", 20, "--budget", 40, "--seeds", 1
    command = "dse", "compare", *options, "--jobs", 1, "--out", tmp_path, "--json"
    rows, again = json.loads(run(*command).stdout), run(*command)
    assert (json.loads(again.stdout), "searches (0)" in again.stderr) == (rows, True)
    lines = explore(log, 40)
    assert [row["better"] for row in rows[::2]] == [
        len(better_than_a100(lines[:n])) for n in (20, 40)
    ]
    assert 1 > rows[2]["hypervolume"] > rows[0]["hypervolume"] > rows[1]["hypervolume"]


@pytest.mark.slow
def test_saved_scores_that_were_altered_are_computed_again(tmp_path):
    options = "--method", "hill", "--budget", 20, "--seeds", 1, "--jobs", 1, "--json"
    command = "dse", "compare", *options, "--out", tmp_path
    rows = run(*command).stdout
    (saved,) = tmp_path.iterdir()
    whole = saved.read_text()
    saved.write_text(whole.replace('"scores": [[', '"scores": [[1'))
    assert (run(*command).stdout, saved.read_text()) == (rows, whole)


def test_the_help_lists_each_command_with_its_whole_summary():
    for group in ((), ("dse",)):
        _, commands = run(*group, "--help").stdout.split("Commands:")
        assert "..." not in commands
