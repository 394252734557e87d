"""What design exploration takes from the published studies, and docs/reliability.md's tables."""

import dataclasses
import json
from pathlib import Path

import scorecard_tables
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
EVIDENCE, PAGE = ROOT / "dse" / "reliability" / "published.json", ROOT / "docs" / "reliability.md"


def current_evidence() -> Evidence:
    """Harm is taken on one kind of chip, and coverage on the one with many cores."""
    runs = [*study_tables.published_rows(), *rows_of(scorecard_tables.FOLDER / "runs.csv", RUNS)]
    runs = [row for row in runs if row["chip"] == scorecard_tables.ONE_CORE]
    return evidence_of(runs, rows_of(scorecard_tables.FOLDER / "coverage.csv", COVERAGE), open_db())


def _harm() -> Rows:
    yield "Faults", "Severity", "Activation", "Harmful"
    for kind, (harmful, faults) in published().harm.items():
        yield *kind.split("/"), f"{harmful:.3g} of {faults}"


def _protections() -> Rows:
    evaluator = Evaluator(model=Model(), reliability=Reliability(open_db(), published()))
    usual = evaluator(A100)
    yield "One change to the A100", "Area", "`sdc`", "95% interval"
    for name, choices in PROTECTIONS.items():
        for choice in (each for each in choices if each != A100[name]):
            found = evaluator({**A100, name: choice})
            more = found.values["area_mm2"] / usual.values["area_mm2"] - 1
            interval = "{:.2f} to {:.2f}".format(*found.sdc_interval)
            yield f"`{name}={choice}`", f"{more:+.1%}", f"{found.values['sdc']:.2f}", interval


def with_current_tables(page: str) -> str:
    return with_tables(page, {"harm": _harm, "protections": _protections})


if __name__ == "__main__":
    stored = dataclasses.asdict(current_evidence())
    lines = (f" {json.dumps(key)}: {json.dumps(each)}" for key, each in stored.items())
    EVIDENCE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"rewrote {EVIDENCE} and {PAGE}")
