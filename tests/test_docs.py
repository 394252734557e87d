"""The manual is current: its figures match the published tables, and it covers the whole API."""

import inspect
import operator
import re
import subprocess
import sys

import pytest

import dse_tables
import scorecard_tables
import stuckat
import study_tables
from fault_tables import PAGE, with_current_tables
from page_tables import rows_of
from stuckat import open_db
from stuckat.core.study_tables import RUNS
from stuckat.dse.reliability.evidence import published
from stuckat.study.analysis.table import planned_table
from stuckat.study.spec.plan import plan
from stuckat.study.spec.reading import read_spec
from study_tables import database_behind
from support import ROOT


def test_the_tables_of_fault_statistics_are_current():
    page = PAGE.read_text()
    assert page.count("<!-- table") == 7
    assert page == with_current_tables(page), "run `make figures`"


def test_the_published_table_is_of_the_published_spec_and_the_docs_give_its_figures():
    spec = read_spec(study_tables.TABLE.with_name("study.toml"))
    rows = study_tables.published_rows()
    planned = planned_table(plan(spec, database_behind(rows)), spec.training).to_pylist()
    assert len(rows) >= 400
    assert [{key: row[key] for key in planned[0]} for row in rows] == planned
    assert not any(row["error"] for row in rows)
    for page in study_tables.PAGES:
        text = page.read_text()
        assert "<!-- table" in text
        assert text == study_tables.with_current_tables(text), "run `make figures`"


@pytest.mark.slow
def test_the_scorecard_is_of_its_spec_and_exploration_has_the_published_evidence():
    spec = read_spec(scorecard_tables.FOLDER.with_suffix(".toml"))
    rows = rows_of(scorecard_tables.FOLDER / "runs.csv", RUNS)
    planned = planned_table(plan(spec, database_behind(rows)), spec.training).to_pylist()
    assert [{key: row[key] for key in planned[0]} for row in rows] == planned
    assert dse_tables.current_evidence() == published(), "run `make figures`"
    for tables in (scorecard_tables, dse_tables):
        text = tables.PAGE.read_text()
        assert "-->\n| " in text
        assert text == tables.with_current_tables(text), "run `make figures`"


@pytest.mark.parametrize("spec", ["demo.toml", "smoke.toml", "own_function/study.toml"])
def test_the_example_studies_are_valid(spec):
    assert len(plan(read_spec(ROOT / "examples" / spec), open_db())) >= 8


@pytest.mark.slow
def test_the_fpnew_example_prints_the_figures_that_the_docs_give(tmp_path):
    command = [sys.executable, ROOT / "examples" / "fpnew.py"]
    rows = subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()[-9:]
    page = (ROOT / "docs" / "results" / "faults.md").read_text()
    shown = [
        f"| {' | '.join(row.split()[-2:])} |" in page for row in rows if "collapsed" not in row
    ]
    assert shown == [True] * 8


def test_the_readmes_links_lead_to_files_and_headings_that_exist():
    """`make docs` checks the links of every other page, but the README is not in the site."""
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text())
    assert len(links) > 20
    for path, anchor in links:
        assert (ROOT / path).is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs


def api_reference():
    """Give the entries of the API reference: each name, "()" if users never construct it, and the
    members that are shown."""
    page = (ROOT / "docs" / "reference" / "api.md").read_text()
    return re.findall(r"^\.\. auto\w+:: ([\w.]+)(\(\))?\n(?: +:members: (.*))?", page, re.MULTILINE)


def test_the_api_reference_has_every_public_name():
    public = {f"stuckat.{name}" for name in stuckat.__all__ if name != "detect"}
    public |= {f"stuckat.detect.{name}" for name in stuckat.detect.__all__}
    assert {name for name, _, _ in api_reference()} == public


def test_the_api_reference_describes_every_argument():
    shown = []
    for name, not_constructed, members in api_reference():
        if not not_constructed and not name.endswith("Error"):
            shown.append(name)
        shown += [f"{name}.{member}" for member in members.split(", ") if member]
    undescribed = []
    for name in shown:
        function = operator.attrgetter(name.removeprefix("stuckat."))(stuckat)
        if callable(function):
            described = re.findall(r"^ +\**(\w+):", inspect.getdoc(function), re.MULTILINE)
            arguments = inspect.signature(function).parameters.keys() - {"self", *described}
            undescribed += [f"{name}({argument})" for argument in arguments]
    assert undescribed == []
