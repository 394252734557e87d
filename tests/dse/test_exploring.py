"""Searches through the command line: their budgets, logs, limits and results."""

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

KEYS = ("ttft_s", "tpot_s", "area_mm2")
SIMULATOR = """
import json, sys
d = json.load(sys.stdin)
print("a line of its own log")
print(json.dumps({
    "ttft_s": 1 / (d["cores"] * d["systolic_dim"] ** 2) ** 0.5 + d["tp"] / 1000 / d["links"],
    "tpot_s": 1 / d["mem_channels"],
    "area_mm2": d["cores"] * d["vector_width"] / 8 + 20 * d["mem_channels"] + d["systolic_dim"],
}, indent=1))
"""


def explore(out, budget, *options):
    result = run("dse", "explore", "--out", out, "--budget", budget, *options)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in out.read_text().splitlines()]


def beating(lines):
    return [line for line in lines if all(line[key] < lines[0][key] for key in KEYS)]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    explore(path := tmp_path_factory.mktemp("search") / "log.jsonl", 40)
    return path


def test_twenty_evaluations_are_all_that_run_and_find_eight_better_designs(tmp_path, monkeypatch):
    seen, real = [], Evaluator.performance
    monkeypatch.setattr(Evaluator, "performance", lambda own, d: seen.append(d) or real(own, d))
    lines = explore(tmp_path / "log.jsonl", 20, "--seed", 7)
    assert [{name: line[name] for name in PARAMETERS} for line in lines] == seen
    assert (len(seen), seen[0]) == (20, A100)
    assert len(beating(lines)) >= 8
    assert beating(lines) == [line for line in lines if line["better"]]
    assert all(line.keys() == lines[0].keys() and line["reason"] for line in lines)
    moves = [line for line in lines if line["kind"] == "move"]
    assert all(
        line["predicted"]["area_mm2"] == pytest.approx(line["area_mm2"], 0.02) for line in moves
    )
    again = [part for name in SIZES for part in ("--set", f"{name}={lines[-1][name]}")]
    assert json.loads(run("dse", "evaluate", *again, "--json").stdout).items() <= lines[-1].items()


def test_a_reason_names_the_changes_and_a_bottleneck_that_they_mostly_relieve(log):
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert {line["kind"] for line in lines} >= {"start", "probe", "move"}
    relieved = {key: [] for key in KEYS}
    for line in (each for each in lines if each["kind"] == "move"):
        parent = lines[line["parent"] - 1]
        changed = {(n, str(parent[n]), str(line[n])) for n in SIZES if parent[n] != line[n]}
        assert set(re.findall(r"(\w+) (\d+) → (\d+)", line["reason"])) == changed
        share, short, part = re.match(r"(\d+)% of (\w+) is (\w+)", line["reason"]).groups()
        key = next(each for each in KEYS if each.startswith(short))
        assert parent["parts"][key][part] / parent[key] == pytest.approx(
            int(share) / 100, abs=0.006
        )
        movable = {e: own for e, own in parent["parts"][key].items() if e != "latency"}
        assert part in sorted(movable, key=movable.get)[-2:]
        relieved[key].append(line["parts"][key][part] < parent["parts"][key][part])
    assert all(len(own) >= 5 and sum(own) > len(own) / 2 for own in relieved.values())


@pytest.mark.parametrize("kind", ["undo", "remeasure"])
def test_a_move_that_goes_wrong_is_undone_or_measured_again(tmp_path, kind):
    kinked = SIMULATOR.replace("20 * d[", '300 * (d["mem_channels"] > 9) + 20 * d[')
    options = command_for(tmp_path, kinked) if kind == "undo" else ()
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
            assert max(abs(last["predicted"][key] / last[key] - 1) for key in KEYS) > 0.15


def test_a_hundred_evaluations_reach_nine_tenths_of_the_true_hypervolume():
    options = "--method", "lumina", "--budget", 100, "--seeds", 3, "--jobs", 1, "--json"
    assert json.loads(run("dse", "compare", *options).stdout)[0]["hypervolume"] >= 0.9


def test_a_method_that_plans_by_its_budget_does_not_go_on_with_another(tmp_path):
    explore(out := tmp_path / "log.jsonl", 4, "--method", "grid")
    result = run("dse", "explore", "--out", out, "--method", "grid", "--budget", 8)
    assert "differs in its budget" in result.stderr


@pytest.mark.parametrize("method", METHODS)
def test_a_log_that_was_cut_in_a_line_resumes_to_the_same_search(tmp_path, method):
    budget, options = 11 if method == "bayes" else 30, ("--method", method, "--seed", 3)
    lines = explore(whole := tmp_path / "whole.jsonl", budget, *options)
    assert len({tuple(line[name] for name in SIZES) for line in lines}) == len(lines) == budget
    assert all(line[name] in values for line in lines for name, values in SIZES.items())
    (cut := tmp_path / "cut.jsonl").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    explore(cut, budget, *options)
    assert cut.read_bytes() == whole.read_bytes()


def test_a_log_saved_by_an_editor_goes_on(log, tmp_path):
    first = b"\xef\xbb\xbf" + b"\r\n\r\n".join(log.read_bytes().splitlines()[:12])
    (saved := tmp_path / "saved.jsonl").write_bytes(first)
    assert run("dse", "explore", "--out", saved, "--budget", 40).exit_code == 0
    assert saved.read_bytes().replace(b"\n\n", b"\n") == log.read_bytes()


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
def test_another_file_is_left_alone(log, tmp_path, edit, options, message):
    (out := tmp_path / "log.jsonl").write_text(text := edit(log.read_text()))
    result = run("dse", "explore", "--out", out, "--budget", 50, *options)
    assert (result.exit_code, out.read_text()) == (2, text)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("limit", "least", "most"), [("area<=110%", 1, 1.1), ("area=420 mm²", 0, 0.6)]
)
def test_the_best_designs_keep_a_limit_and_use_it(tmp_path, limit, least, most):
    command = "dse", "explore", "--out", tmp_path / "log.jsonl", "--at-most", limit, "--json"
    areas = [each["area_mm2"] / 700.3 for each in json.loads(run(*command, "--budget", 60).stdout)]
    assert least < max(areas) <= most


def test_from_another_start_the_a100_is_paid_for_and_not_moved_from(tmp_path):
    lines = explore(tmp_path / "log.jsonl", 40, "--set", "cores=8", "--set", "mem_channels=1")
    assert [line["kind"] for line in lines[:3]] == ["reference", "start", "probe"]
    assert len(lines) == 40
    assert all(line["parent"] != 1 for line in lines)
    assert beating(lines)


def test_with_protection_designs_are_safer_as_well(tmp_path):
    lines = explore(tmp_path / "log.jsonl", 40, "--protection", "--at-most", "sdc=25%")
    better = [line for line in beating(lines) if line["sdc"] <= 0.25]
    assert len(better) >= 8
    assert better == [line for line in lines if line["better"]]


def command_for(tmp_path, source):
    (script := tmp_path / "my simulator; true.py").write_text(source)
    return "--simulator", shlex.join([sys.executable, "-S", str(script)])


def test_a_simulator_stands_in_for_the_model(tmp_path):
    lines = explore(tmp_path / "log.jsonl", 16, *command_for(tmp_path, SIMULATOR))
    assert all(line["tpot_s"] == pytest.approx(1 / line["mem_channels"]) for line in lines)
    assert lines[0]["area_mm2"] == 108 * 4 + 100 + 16
    assert beating(lines)


def test_a_simulators_parts_keep_their_sizes_and_the_rest_is_named(tmp_path):
    reply = dict.fromkeys(KEYS, 4) | {"parts": {"ttft_s": {"links": 1, "checks": 2}}}
    options = command_for(tmp_path, f"print({json.dumps(reply)!r})")
    found = json.loads(run("dse", "evaluate", "--json", *options).stdout)
    assert (found["ttft_s"], found["parts"]["ttft_s"]) == (4, {"links": 1, "checks": 2, "other": 1})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise SystemExit(3)", "exited with 3"),
        ("print('done')", "it ends with 'done'"),
        ("""print('{"ttft_s": NaN}')""", "ttft_s must be a positive number"),
    ],
)
def test_a_failing_simulator_is_named(tmp_path, source, message):
    result = run("dse", "evaluate", *command_for(tmp_path, source))
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_report_is_one_file_with_every_reason_as_text(log, tmp_path):
    (own := tmp_path / "log.jsonl").write_text(log.read_text().replace("the start", "<b>mine"))
    assert run("dse", "report", own).exit_code == 0
    page, lines = own.with_suffix(".html").read_text(), explore(log, 40)
    assert all(each.startswith(("#", "data:")) for each in re.findall('(?:src|href)="(.*?)"', page))
    assert "&lt;b&gt;mine" in page
    assert f"{len(beating(lines))} of 40 evaluated designs beat" in page
    assert lines[-1]["reason"] in page


def test_a_comparison_scores_the_very_search_that_explore_does(log, tmp_path):
    options = "--method", "lumina", "--method", "hill", "--budget", 20, "--budget", 40, "--seeds", 1
    command = "dse", "compare", *options, "--jobs", 1, "--out", tmp_path, "--json"
    rows, again = json.loads(run(*command).stdout), run(*command)
    assert (json.loads(again.stdout), "searches (0)" in again.stderr) == (rows, True)
    lines = explore(log, 40)
    assert [row["better"] for row in rows[::2]] == [len(beating(lines[:n])) for n in (20, 40)]
    assert 1 > rows[2]["hypervolume"] > rows[0]["hypervolume"] > rows[1]["hypervolume"]


def test_kept_scores_with_an_altered_digit_are_made_again(tmp_path):
    options = "--method", "hill", "--budget", 20, "--seeds", 1, "--jobs", 1, "--json"
    command = "dse", "compare", *options, "--out", tmp_path
    rows = run(*command).stdout
    (kept,) = tmp_path.iterdir()
    whole = kept.read_text()
    kept.write_text(whole.replace('"scores": [[', '"scores": [[1'))
    assert (run(*command).stdout, kept.read_text()) == (rows, whole)
