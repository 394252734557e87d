"""The figures in the manual are those that the published tables and the examples give today."""

import inspect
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
    assert page.count("<!-- table") == 6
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


def test_the_fpnew_example_prints_the_figures_that_the_docs_give(tmp_path):
    command = [sys.executable, ROOT / "examples" / "fpnew.py"]
    rows = subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()[-9:]
    page = (ROOT / "docs" / "results" / "faults.md").read_text()
    shown = [
        f"| {' | '.join(row.split()[-2:])} |" in page for row in rows if "collapsed" not in row
    ]
    assert shown == [True] * 8


def public_callables():
    """Give every public function and class, and the classes' own public methods."""
    for package in (stuckat, stuckat.detect):
        for name in package.__all__:
            if callable(public := getattr(package, name)):
                yield name, public
            if inspect.isclass(public):
                for method, function in inspect.getmembers(public, callable):
                    overrides = any(hasattr(base, method) for base in public.__mro__[1:])
                    if not method.startswith("_") and not overrides:
                        yield f"{name}.{method}", function


def test_the_public_api_documents_every_argument():
    undocumented = []
    for name, function in public_callables():
        if inspect.isclass(function) and issubclass(function, Exception):
            continue
        described = re.findall(r"^ +\**(\w+):", inspect.getdoc(function) or "", re.MULTILINE)
        arguments = inspect.signature(function).parameters.keys() - {"self"}
        undocumented += [f"{name}({argument})" for argument in arguments - set(described)]
    assert undocumented == []
