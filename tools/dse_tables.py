"""Update the figures that `stuckat dse` takes from the published studies, and their tables.

This counts the harmful and the detected faults in `examples/published`, and stores the counts in
`dse/reliability/published.json`. It then rewrites the two tables in docs/reference/reliability.md.
"""

import dataclasses
import json
from pathlib import Path

import study_tables
from page_tables import Rows, rows_of, with_tables
from stuckat import open_db
from stuckat.core.study_tables import COVERAGE, RUNS
from stuckat.dse.design.evaluator import Evaluator
from stuckat.dse.design.space import A100, PROTECTIONS
from stuckat.dse.gpu.layer import Model
from stuckat.dse.reliability.evidence import Evidence, evidence_of, published
from stuckat.dse.reliability.risk import Reliability

ROOT = Path(__file__).resolve().parent.parent
EVIDENCE = ROOT / "dse" / "reliability" / "published.json"
# These are the tables of the scorecard of release 0.1.0. A stored search can be resumed only with
# the figures that it began with, so they do not follow today's scorecard.
SCORECARD = ROOT / "examples" / "published" / "explorer"
ONE_CORE = "1x16x16"
PAGE = ROOT / "docs" / "reference" / "reliability.md"


def current_evidence() -> Evidence:
    """Count the harmful and the detected faults in the two published studies.

    Harm is counted only on the simulated chip with one core, so that all the runs are comparable.
    The share of faults that the checks find comes from the chip with the most cores.
    """
    runs = [*study_tables.published_rows(), *rows_of(SCORECARD / "runs.csv", RUNS)]
    runs = [run for run in runs if run["chip"] == ONE_CORE]
    return evidence_of(runs, rows_of(SCORECARD / "coverage.csv", COVERAGE), open_db())


def _harm_table() -> Rows:
    yield "Kind of unit", "Severity", "The fault acts", "Faults that did harm"
    for fault_class, (harmful, faults) in published().harm.items():
        yield *fault_class.split("/"), f"{harmful:.3g} of {faults}"


def _protections_table() -> Rows:
    evaluator = Evaluator(model=Model(), reliability=Reliability(open_db(), published()))
    a100_area = evaluator(A100).values["area_mm2"]
    yield "Change to the A100", "Change in area", "`sdc`", "95% interval of `sdc`"
    for name, choices in PROTECTIONS.items():
        for choice in choices:
            if choice == A100[name]:
                continue
            result = evaluator({**A100, name: choice})
            growth = result.values["area_mm2"] / a100_area - 1
            interval = "{:.2f} to {:.2f}".format(*result.sdc_interval)
            yield f"`{name}={choice}`", f"{growth:+.1%}", f"{result.values['sdc']:.2f}", interval


def with_current_tables(page: str) -> str:
    """Give the text `page` with both its tables computed anew."""
    return with_tables(page, {"harm": _harm_table, "protections": _protections_table})


if __name__ == "__main__":
    evidence = dataclasses.asdict(current_evidence())
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in evidence.items())
    EVIDENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"rewrote {EVIDENCE} and {PAGE}")
