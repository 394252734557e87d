"""Every kind of file that the first release stored still opens, with nothing lost.

The files are in `samples/1`. The oracles are the same files as plain pyarrow, `csv` or `json` reads
them, and values that are written out here. Never regenerate a sample. When a format changes, add a
new sample and keep the old one.
"""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

import stuckat
from stuckat.core.study_tables import DETECTIONS, read_runs
from stuckat.core.trace import read_trace
from stuckat.dse.research.questions import read_questions
from stuckat.dse.search.trajectory import read_trajectory
from stuckat.study.spec.reading import read_spec
from stuckat.study.training.results import read_result
from support import run

FIRST_RELEASE = Path(__file__).parent / "samples" / "1"
SIGNATURE = stuckat.open_db().signature("fma_bf16.9ee4f1.n1246.sa1")


def csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", ["database", "own_database", "replay_database"])
def test_a_database_keeps_every_stored_value_and_passes_its_check(name):
    stored = pa.ipc.open_file(FIRST_RELEASE / name / "signatures.arrow").read_all()
    found = stuckat.open_db(FIRST_RELEASE / name).signatures
    assert len(found) == len(stored) == (12 if name == "own_database" else 17)
    for column in ("stage", "weight", "wrong"):
        assert found[column].to_pylist() == stored[column].to_pylist()
    assert run("db", "check", "--db", FIRST_RELEASE / name).exit_code == 0


@pytest.mark.parametrize(
    ("name", "options"),
    [("database", {}), ("database", {"mode": "exact"}), ("replay_database", {})],
)
def test_a_stored_signature_can_be_injected(name, options):
    db, model = stuckat.open_db(FIRST_RELEASE / name), torch.nn.Linear(64, 64)
    fault = db.signature("fma_e5m2.9efe99.n115.sa1")
    assert fault["activation"] == 18 / 64
    with stuckat.emulate(model, "fp8"), stuckat.inject(model, fault, db=db, **options) as faulty:
        for step in range(4):
            x = torch.arange(4096.0).add(step).square().sin().view(64, 64).requires_grad_()
            model(x).square().sum().backward()
    assert sum(faulty.events["elements"].to_pylist()) > 0


def test_a_trace_keeps_its_description_tiles_and_digest():
    trace = read_trace(FIRST_RELEASE / "trace.arrow")
    assert (trace.description, len(trace.tiles)) == ("a sample", 2)
    assert trace.digest[:16] == "a32ae4110e380a6d"


@pytest.mark.parametrize(
    ("name", "fault", "options"),
    [
        ("bias", stuckat.GradientBias(5e-5), {}),
        ("flip", stuckat.BitFlip([30]), {}),
        (
            "exact",
            SIGNATURE,
            {"mode": "exact", "chip": stuckat.Chip(2, 4, 8), "place": (1, 2, 3), "rank": 1},
        ),
        (
            "replay",
            SIGNATURE,
            {"layer": "mlp", "phase": "bwd_grad_weights", "start": 2, "stop": 9, "rate": 0.5}
            | {"density": 0.25, "profile": "mask", "seed": 3},
        ),
    ],
)
def test_a_fault_site_keeps_its_fault_and_options(name, fault, options):
    loaded = stuckat.FaultSite.load(FIRST_RELEASE / f"{name}.site.json")
    assert loaded == stuckat.FaultSite(fault, **options)


def test_a_saved_detector_resumes_with_its_threshold_and_score():
    detector = stuckat.detect.Detector.load(FIRST_RELEASE / "detector.json")
    assert (detector.name, detector.threshold) == ("cusum", pytest.approx(4.578377))
    shifted = np.sin(np.arange(40.0, 48) ** 2 * 31) + 3
    assert [detector.update(x) for x in shifted] == [False, *[True] * 7]
    assert detector.score == pytest.approx(12.445163)


def test_a_monitor_loads_a_saved_state_and_keeps_all_of_it():
    state, model = json.loads((FIRST_RELEASE / "monitor.json").read_text()), torch.nn.Linear(4, 4)
    optimizer, detectors = torch.optim.Adam(model.parameters()), [("cusum", "grad_norm")]
    with stuckat.detect.watch(model, optimizer, detectors=["bandit", *detectors]) as monitor:
        monitor.load_state_dict(state)
        assert monitor.step == 5
        saved = json.loads(json.dumps(monitor.state_dict()))
    for detector in saved["states"]:  # Version 2 of a detector's state adds only its envelope.
        del detector["run"]["envelope"]
        detector["version"] = 1
    assert saved == state


def test_a_studys_spec_keeps_its_settings():
    spec = read_spec(FIRST_RELEASE / "study.toml")
    assert (spec.title, spec.training.steps, spec.detect.clean_runs) == ("A sample", 24, 8)
    assert [(sweep.name, sweep.sample) for sweep in spec.sweeps] == [("sampled", 3)]


def test_a_study_keeps_its_runs_and_scorecard_and_can_be_reported(tmp_path):
    folder = shutil.copytree(FIRST_RELEASE / "study", tmp_path / "study")
    runs, stored = read_runs(folder / "runs.parquet").to_pylist(), csv_rows(folder / "runs.csv")
    assert [row["outcome"] for row in runs] == ["changed", "crashed", "unchanged"]
    for row, csv_row in zip(runs, stored, strict=True):
        assert {key: "" if row[key] is None else str(row[key]) for key in csv_row} == csv_row
    found = read_runs(folder / "detections.parquet", DETECTIONS)
    assert len(found) == len(csv_rows(folder / "detections.csv")) > 100
    first_run = read_result(folder / "runs" / "000000.parquet")
    assert first_run.last("perplexity") == runs[0]["perplexity"]
    assert run("study", "report", folder).exit_code == 0
    page = (folder / "report.html").read_text()
    assert all(text in page for text in (runs[0]["fault"], "recommended", "data:image"))
    # The report states the rule by which that release judged the runs, and not today's rule.
    assert "further from it than any nudged twin" in page
    assert run("dse", "evaluate", "--study", folder).exit_code == 0


def test_a_search_keeps_its_evaluations_and_can_be_reported(tmp_path):
    stored = [
        json.loads(line) for line in (FIRST_RELEASE / "search.jsonl").read_text().splitlines()
    ]
    steps = read_trajectory(FIRST_RELEASE / "search.jsonl").steps
    assert len(steps) == len(stored) == 10
    for step, line in zip(steps, stored, strict=True):
        assert (step.number, step.move.reason) == (line["evaluation"], line["reason"])
        assert {key: line[key] for key in step.result.values} == step.result.values
        assert {key: line[key] for key in step.result.design} == step.result.design
    assert (
        run("dse", "report", FIRST_RELEASE / "search.jsonl", "--out", tmp_path / "x.html").exit_code
        == 0
    )


def test_questions_keep_their_kinds_and_answers():
    stored = [
        json.loads(line) for line in (FIRST_RELEASE / "questions.jsonl").read_text().splitlines()
    ]
    questions = read_questions(FIRST_RELEASE / "questions.jsonl")
    found = [(question.kind, question.answer) for question in questions]
    assert found == [(line["kind"], line["answer"]) for line in stored]
    assert {kind for kind, _ in found} == {"bottleneck", "prediction", "tuning"}
