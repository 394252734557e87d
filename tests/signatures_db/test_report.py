"""`stuckat db report`, which writes an HTML page about the faults in a signature database.

The page's figures are checked against a naive simulation of every fault. The page gives a line of
Python that injects each fault, and those lines are run. Its list of faults is filtered in a real
browser, if Chromium or Chrome is installed.

A fault's `weight` is the size of its class of equivalent faults. A fault is silent if it gives a
wrong result with no alarm, and masked if no input vector exposed it.
"""

import dataclasses
import json
import re
import shutil
from collections import defaultdict

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import stuckat
from stuckat.extractor.extract import extract
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.netlist.graph import Stage
from stuckat.signatures_db.database import records_of
from stuckat.signatures_db.report import page
from stuckat.signatures_db.report.stages import flip_rates, rank_stages
from support import naive_outputs, random_bits, random_netlist, run, stimulus_of, user_revision

HOSTILE = '</script><img src=x onerror="document.title=1">'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


def record_with_stages(names):
    """Extract every fault of a random circuit whose gates are dealt to these stages in turn."""
    circuit = random_netlist(7, clocked=False, size=40, plain=8)
    netlist = dataclasses.replace(
        circuit,
        stages=tuple(Stage(name=name, source=f"{name}.v:1") for name in names),
        stage_of=tuple(net % len(names) for net in range(len(circuit))),
    )
    vectors = random_bits(0, 50, netlist.input_bits)
    record = extract(
        user_revision(netlist), stimulus_of(vectors), sample=None, seed=0, confirmed=False
    )
    return record, vectors


def report_on(folder, *options):
    result = run("db", "report", *options, "--out", folder / "report.html")
    assert result.exit_code == 0, result.stderr
    return folder / "report.html"


def write_report_on(record, folder):
    page.write_report(
        [page.ReportedUnit(record, folder)], page.REPORT.output(folder / "report.html")
    )
    return folder / "report.html"


def signature_lists(path):
    return json.loads(re.search(r'"application/json">(.*?)</script>', path.read_text())[1])


def test_stage_shares_and_flip_rates_match_a_naive_simulation():
    record, vectors = record_with_stages(["first", "second", "third"])
    netlist = record.netlist
    healthy = naive_outputs(netlist, vectors)
    totals = defaultdict(lambda: defaultdict(float))
    for fault in record.faults.to_pylist():
        faulty = naive_outputs(netlist, vectors, fault_of(fault["id"]))
        flips = (faulty != healthy)[:, netlist.output_bits("data")]
        silent = (flips.any(axis=1) & (faulty[:, netlist.output_bits("alarm")[0]] == 0)).sum()
        stage, weight = totals[fault["stage"]], fault["weight"]
        stage["faults"] += weight
        stage["errors"] += weight * silent
        stage["masked"] += weight * (faulty == healthy).all()
        if silent:
            stage["silent"] += weight
            stage["flips"] += weight * flips.sum(axis=0)
            stage["wrong"] += weight * flips.any(axis=1).sum()

    ranked, all_errors = rank_stages(record), sum(stage["errors"] for stage in totals.values())
    assert [row.name for row in ranked] == sorted(totals, key=lambda name: -totals[name]["errors"])
    for row in ranked:
        stage = totals[row.name]
        assert row.error_share == pytest.approx(stage["errors"] / all_errors)
        assert row.masked == pytest.approx(stage["masked"] / stage["faults"])
        assert row.silent == pytest.approx(stage["silent"] / stage["faults"])
        assert row.catastrophic is None
        rates = flip_rates(record, row.name)
        by_bit = [rates.get(bit, 0) for bit in range(len(stage["flips"]))]
        assert by_bit == pytest.approx(stage["flips"] / stage["wrong"])


def test_a_floating_point_units_figures_match_a_count_over_its_signatures(small_db):
    database = stuckat.open_db(small_db)
    record = next(iter(records_of(database).values()))
    for stage in rank_stages(record):
        rows = record.signatures.filter(pc.field("stage") == stage.name).to_pylist()
        faults = record.sampled.filter(pc.field("stage") == stage.name)["weight"].to_numpy().sum()
        catastrophic = sum(row["weight"] for row in rows if row["severity"] >= 100)
        assert stage.catastrophic == pytest.approx(catastrophic / faults)
        flips = sum(row["weight"] * np.add(row["rises"], row["falls"]) for row in rows)
        wrong = sum(row["weight"] * row["wrong"] for row in rows)
        assert list(flip_rates(record, stage.name).values()) == pytest.approx(flips / wrong)


@pytest.mark.filterwarnings("ignore:the fault")
@pytest.mark.parametrize("kind", ["bundled", "own", "export"])
def test_each_kind_of_python_line_injects_its_fault(kind, small_db, tmp_path):
    awkward = tmp_path / 'it\'s a "db"'
    if kind == "own":
        shutil.copytree(small_db, awkward)
    if kind == "export":
        assert (
            run("db", "export", "--replay-only", "--db", small_db, "--out", awkward).exit_code == 0
        )
    options = ["--unit=cache_secded"] if kind == "bundled" else ["--db", awkward, "--unit=fma_e4m3"]
    (unit,) = signature_lists(report_on(tmp_path, *options))
    # A cache has faults that never changed a result, which need other arguments.
    assert set(unit["changed"]) == ({0, 1} if kind == "bundled" else {1})
    for changed in set(unit["changed"]):
        fault = unit["prefix"] + unit["fault"][unit["changed"].index(changed)]
        line = f'stuckat.inject(model, "{fault}"{unit["inject"][changed]})'
        with eval(line, {"stuckat": stuckat, "model": torch.nn.Linear(4, 4)}) as injection:
            assert str(injection.sites[0].fault) == fault


def test_a_design_without_a_floating_point_result_gets_no_python_line(tmp_path):
    (unit,) = signature_lists(write_report_on(record_with_stages(["only"])[0], tmp_path))
    assert unit["inject"] == [None, None]


def test_a_users_names_stay_text(tmp_path):
    path = write_report_on(record_with_stages([HOSTILE.replace(".", "")])[0], tmp_path)
    assert "<img" not in path.read_text()
    assert signature_lists(path)[0]["stage"]["values"] == [HOSTILE.replace(".", "")]


def test_the_page_says_what_its_limits_cut_off(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_SIGNATURES", 5)
    monkeypatch.setattr(page, "MAX_STAGES", 1)
    record, _ = record_with_stages(["first", "second", "third"])
    path = write_report_on(record, tmp_path)
    most_active = sorted(record.signatures["activation"].to_pylist(), reverse=True)[:5]
    assert signature_lists(path)[0]["activation"] == pytest.approx(most_active)
    assert "Only the 5 most active" in path.read_text()
    assert "Another 2 stages" in path.read_text()


def test_an_unknown_unit_gets_a_suggestion_and_nothing_is_written(small_db, tmp_path):
    result = run("db", "report", "--db", small_db, "--unit=fma_bf61", "--out", tmp_path / "r.html")
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert "fma_bf16" in result.stderr


@pytest.mark.skipif(not BROWSER, reason="needs Chromium or Chrome")
def test_a_browser_filters_the_list_as_db_list_does(small_db, tmp_path):
    from playwright.sync_api import sync_playwright

    def ids_from_db_list(*filters):
        rows = json.loads(run("db", "list", "--db", small_db, "--json", *filters).stdout)
        assert 0 < len(rows) <= 100
        return {row["id"] for row in rows}

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        tab = browser.new_page(viewport={"width": 390, "height": 800})

        def ids_on_the_page():
            return {line.split('"')[1] for line in tab.locator("#rows pre").all_text_contents()}

        tab.goto(report_on(tmp_path, "--db", small_db).as_uri())
        assert len(ids_on_the_page()) == 100
        tab.click("#more")
        assert len(ids_on_the_page()) == 200
        tab.click("a[data-unit=fma_bf16][data-stage=multiply]")
        filters = ["--unit=fma_bf16", "--stage=multiply"]
        assert ids_on_the_page() == ids_from_db_list(*filters)
        tab.select_option("[name=severity]", "major")
        major = ids_from_db_list(*filters, "--severity=major")
        assert ids_on_the_page() == major
        tab.fill("[name=text]", ".SA1")
        assert ids_on_the_page() == {fault for fault in major if fault.endswith(".sa1")}
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
