"""What a study's report says, and what it leaves out, for made-up tables of runs.

test_campaign.py checks the report of a study that was really trained.
"""

import html
import re
import shutil

import pyarrow as pa
import pytest
from scipy.stats import binomtest

from stuckat.core.study_tables import DETECTIONS, PERMANENT_STUCK_AT, RUNS, read_runs, write_runs
from stuckat.study.report.page import write_report
from stuckat.study.report.plots import example_figure
from stuckat.study.spec.reading import Sweep
from stuckat.study.spec.settings import training_from
from stuckat.study.storage.folder import Folder, Manifest, write_manifest
from studies import result_of
from support import ROOT

RELEASED_STUDY = ROOT / "tests" / "released" / "samples" / "1" / "study"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
SAMPLE = Sweep(name="mine", axes={}, sample=1, units={"fma": 1.0})
GRID = Sweep(name="mine", axes={}, faults=("bit_flip",))
# One row of a study's table for each kind of run. "activations" counts the steps in which the fault
# was active, and a "weight" below 1 marks a fault that was sampled more often than it occurs.
UNCHANGED = (
    {"sweep": "mine", "weight": 1.0, "unit": "fma_bf16", "stage": "add", "severity": "major"}
    | {"format": "bf16", "nan_check": False, "mode": "exact", "phase": "all", "layer": "all"}
    | {"rate": 1.0, "start": 0, "chip": "1x16x16", "place": "0,0,0", "site_seed": 0}
    | {"expected_activations": 200, "activations": 200, "elements": 1, "unreachable": 0}
    | {"outcome": "unchanged", "failure_mode": "none", "identical": False, "change": 0.001}
    | {"tolerance": 0.01, "drift_limit": 0.01, "skipped_steps": 0, "same_machine": True}
    | PERMANENT_STUCK_AT
)
CHANGED = UNCHANGED | {"outcome": "changed", "failure_mode": "silent degradation", "change": 0.25}
CRASHED = UNCHANGED | {"outcome": "crashed", "change": float("nan"), "activations": 3}
NEVER_ACTED = UNCHANGED | {"activations": 0, "identical": True, "change": 0.0}
ERROR = UNCHANGED | {"outcome": "error", "error": "a bug", "activations": None}


def report_on(path, runs, sweep=SAMPLE):
    """Write a study whose table has these `runs`, each with its own fault, and return its page."""
    folder = Folder(path)
    manifest = Manifest(
        title="A study",
        training=training_from({}),
        detect=None,
        databases=[],
        sweeps={sweep.name: sweep.description()},
        identity={},
    )
    write_manifest(folder, manifest)
    rows = [{"run": n, "draw": n, "fault": f"fault{n}"} | row for n, row in enumerate(runs)]
    write_runs(folder.table, pa.Table.from_pylist(rows, RUNS))
    return write_report(path).read_text()


def words_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def findings_in(page):
    items = re.search(r'<ul class="findings">(.*?)</ul>', page, re.DOTALL)[1]
    return [words_of(item) for item in items.split("<li>")[1:]]


def breakdowns_in(page):
    return re.findall(r"<th>By (\w+)<", page)


@pytest.fixture(scope="module")
def released_report(tmp_path_factory):
    """The report on a real study of three runs, which has curves and detectors."""
    folder = shutil.copytree(RELEASED_STUDY, tmp_path_factory.mktemp("released") / "study")
    return write_report(folder)


def test_the_findings_give_the_counts_the_chance_of_harm_and_the_worst_case(tmp_path):
    runs = [*[CRASHED] * 2, CHANGED, CHANGED | {"change": 0.5}, *[UNCHANGED] * 16, NEVER_ACTED]
    low, high = binomtest(4, 20).proportion_ci(method="exact")
    assert (round(low, 3), round(high, 3)) == (0.057, 0.437)
    counts, chance, worst = findings_in(report_on(tmp_path, runs))
    assert counts == (
        "Of the 20 runs in which a fault acted, 2 crashed, 2 ended with a changed perplexity and "
        "16 were unchanged."
    )
    assert "an estimated 20% chance of changing or crashing its run" in chance
    assert "interval 5 to 44%, from 20 runs" in chance
    assert "50.0% above that of the same training without the fault (run 3)" in worst


def test_the_chance_of_harm_is_weighted_and_the_counts_are_not(tmp_path):
    runs = [CRASHED | {"weight": 0.2}] * 10 + [UNCHANGED | {"weight": 1.8}] * 10
    counts, chance, _ = findings_in(report_on(tmp_path, runs))
    assert "10 crashed and 10 were unchanged; some faults were oversampled" in counts
    assert "an estimated 10% chance" in chance


@pytest.mark.parametrize(
    ("runs", "sweep", "said"),
    [
        ([CRASHED] * 9, SAMPLE, "too few comparable runs to estimate how often a fault does harm."),
        ([CRASHED | {"weight": 0.2}] * 30, SAMPLE, "too few comparable runs"),
        ([CRASHED | {"draw": 0}] * 30, SAMPLE, "too few comparable runs"),
        ([CRASHED] * 30, GRID, "picked in the spec and not sampled"),
    ],
)
def test_no_chance_of_harm_is_given_where_it_would_mislead(tmp_path, runs, sweep, said):
    """The cases: under ten runs, only oversampled faults, one fault repeated, and named faults."""
    _, chance, _ = findings_in(report_on(tmp_path, runs, sweep))
    assert said in chance
    assert "%" not in chance


@pytest.mark.parametrize(
    ("runs", "said"),
    [
        ([CRASHED], "each crashed after its fault had acted in at most 3 steps"),
        ([UNCHANGED | {"identical": True}], "bit for bit"),
        ([CHANGED | {"change": -0.2}, UNCHANGED], "No final perplexity rose by more than"),
        ([CHANGED | {"change": 3.1}], "4.1 times that of"),
        ([CHANGED | {"change": 99.0}], "100 times that of"),
        ([NEVER_ACTED, ERROR], "the fault never acted in 1 run and 1 run ended in an error"),
    ],
)
def test_the_last_finding_fits_whatever_happened(tmp_path, runs, said):
    assert said in findings_in(report_on(tmp_path, runs))[-1]


def test_three_findings_and_the_curves_come_before_any_table(released_report):
    page = released_report.read_text()
    assert len(findings_in(page)) == 3
    assert page.index('class="findings"') < page.index("<img") < page.index("<table")


def test_a_crash_is_marked_in_its_picture_even_if_every_loss_is_finite():
    crash = result_of([2.0] * 3, start=10, perplexity=float("nan"))
    loss_panel = example_figure(result_of([2.0] * 20), crash, []).axes[0]
    marks = [line for line in loss_panel.lines if line.get_label() == "not finite"]
    assert [list(line.get_xdata()) for line in marks] == [[12]]


def test_a_breakdown_needs_two_values_that_have_enough_runs(tmp_path):
    # The two formats have 10 runs each. The starts have 19 and 1, and each stage has 1.
    runs = [
        UNCHANGED | {"format": ("fp16", "bf16")[n % 2], "start": n // 19, "stage": f"stage{n}"}
        for n in range(20)
    ]
    page = report_on(tmp_path, runs)
    assert breakdowns_in(page) == ["format"]
    assert "no breakdown by phase, rate, unit or severity, because all the runs have" in page
    assert "no breakdown by start or stage, because there are too few runs" in page


def test_a_small_part_of_a_breakdown_gets_counts_in_place_of_shares(tmp_path):
    runs = [UNCHANGED] * 10 + [UNCHANGED | {"format": "fp16"}] * 10 + [CRASHED | {"format": "fp8"}]
    assert "fp8 1 Too few runs for a share: 1 crashed." in words_of(report_on(tmp_path, runs))


def test_a_chance_of_harm_is_for_one_duty_and_a_runs_command_has_its_duty(tmp_path):
    page = report_on(tmp_path, [CRASHED | {"duty": 1e-3}] * 12 + [UNCHANGED] * 12)
    assert "stuck-at faults at duty 0.001), a fault that acts has an estimated 100%" in page
    assert "<span>--duty</span> <span>0.001</span>" in page


def test_a_rare_outcome_is_not_rounded_to_never(tmp_path):
    page = report_on(tmp_path, [CRASHED, *[UNCHANGED] * 299])
    assert "an estimated <1% chance" in findings_in(page)[1]


def test_a_small_study_shows_no_interval(released_report):
    page = released_report.read_text()
    assert breakdowns_in(page) == []
    assert re.findall(r"\d+ to \d+%", words_of(page)) == []


def test_the_detectors_are_broken_down_by_a_column_that_has_enough_runs(tmp_path):
    folder = Folder(shutil.copytree(RELEASED_STUDY, tmp_path / "study"))
    first = read_runs(folder.table).to_pylist()[0] | {"weight": 1.0}
    runs = [first | {"run": n, "draw": n, "stage": ("add", "round")[n % 2]} for n in range(20)]
    alarms = [{"run": n, "delay": 0 if n % 2 else None} for n in range(20)] + [{"overhead": 0.1}]
    write_runs(folder.table, pa.Table.from_pylist(runs, RUNS))
    rows = [{"detector": "probe"} | alarm for alarm in alarms]
    write_runs(folder.detections, pa.Table.from_pylist(rows, DETECTIONS))
    page = write_report(folder.path).read_text()
    words = words_of(page[page.index("Each detector, by stage") :])
    assert re.search(r"add 0 of 10 .* round 10 of 10", words)


def test_counts_of_zero_are_left_out(tmp_path):
    runs = [UNCHANGED | {"nan_check": check, "draw": 0} for check in (False, True)] + [CHANGED]
    page = report_on(tmp_path, runs)
    outcomes = page[page.index('id="outcomes"') : page.index('id="harmful"')]
    assert "0" not in " ".join([*findings_in(page), words_of(outcomes)]).split()
    headings = re.findall(r'<th class="n">([^<]*)', outcomes)
    assert headings == ["Changed", "Unchanged", "unchanged"]  # The last is the NaN check's table.


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_the_page_fits_a_phone_and_its_pictures_load(released_report):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER)
        tab = browser.new_page(viewport={"width": 390, "height": 800})
        tab.goto(released_report.as_uri())
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
        widths = tab.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert min(widths) > 0
