"""A study with `[detect]`: which alarms count, and the tables that score the detectors.

*Clean runs* have no fault and other seeds, and serve to calibrate the detectors and count false
alarms. The *clean twin* is a faulty run's own training without the fault. The *probe* is the
detector that runs an extra matmul with a known answer.
"""

import json
import re

import numpy as np
import pyarrow.parquet as pq
import pytest

from stuckat.detect import calibrate
from stuckat.study.analysis.scorecard import _first_useful_alarm, _from_checks, _from_command
from stuckat.study.training.results import read_result
from studies import EXPLODING, GRID, NEGATING, in_process, own_spec, result_of, rows_of
from support import run

SWEEP = f"""
[detect]
clean_runs = 18
false_alarm = 0.1

[[sweep]]
faults = ["{EXPLODING}", "{NEGATING}"]
format = "fp32"
chip = "1x2x2"
start = 5
"""


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    spec = own_spec(folder, sweeps=SWEEP)
    spec.write_text(spec.read_text().replace("steps = 12", "steps = 40"))
    with in_process(pytest.MonkeyPatch()):
        result = run("study", "run", spec, "--out", folder / "out")
    assert result.exit_code == 0, result.stderr
    return folder / "out"


def detections(folder, detector):
    rows = pq.read_table(folder / "detections.parquet").to_pylist()
    return [row for row in rows if row["detector"] == detector]


@pytest.mark.slow
def test_only_the_probe_is_credited_with_an_alarm_in_the_step_of_the_first_nan(scored):
    assert [row["outcome"] for row in rows_of(scored)] == ["crashed", "changed"]
    delays = {
        name: [row["delay"] for row in detections(scored, name) if row["run"] in (0, 1)]
        for name in ("recommended", "probe", "checksum", "nan")
    }
    assert delays == {
        "recommended": [0, 0],
        "probe": [0, 0],
        "checksum": [None, 0],
        "nan": [None] * 2,
    }


def test_detectors_are_calibrated_on_half_of_the_clean_runs_and_tried_on_the_rest(scored):
    clean = [read_result(path).column("moment_mean") for path in sorted(scored.glob("clean/*/*"))]
    assert len({series[0] for series in clean}) == 18
    detector = calibrate("cusum", clean[:9], 0.1)
    found = [row["step"] for row in detections(scored, "cusum") if row["run"] is None]
    assert found == [detector.first_alarm(series) for series in clean[9:]]
    checks = [row for row in detections(scored, "recommended") if row["run"] is None]
    assert [row["step"] for row in checks] == [None] * 9
    assert checks[0]["overhead"] > 0


def test_the_coverage_table_gives_recall_by_unit_and_the_report_counts_the_finds(scored):
    rows = {row["detector"]: row for row in pq.read_table(scored / "coverage.parquet").to_pylist()}
    checksum = rows["checksum"]
    assert (checksum["unit"], checksum["harmful_runs"], checksum["harmful"]) == ("fma_fp32", 2, 0.5)
    assert (rows["recommended"]["harmful"], rows["recommended"]["false_alarm"]) == (1, 0)
    page = (scored / "report.html").read_text()
    cells = re.search(r"<tr><td>checksum\n(.*?)</tr>", page, re.DOTALL)[1]
    assert re.findall(r"\d+ of \d+", cells) == ["0 of 1", "1 of 1"]  # the crash, then the change


def test_an_alarm_before_the_fault_or_in_the_clean_twin_too_does_not_count():
    """The fault starts at step 2, the loss is NaN from step 6, and a score of 9 is an alarm."""
    detector = _from_checks("", ("checksum",))
    whole = result_of([2.0] * 6 + [np.nan] * 2, checksum=[9, 0, 0, 9, 9, 0, 9, 9])

    def first(twin_alarms):
        return _first_useful_alarm(detector, whole, {"checksum": np.isin(range(8), twin_alarms)}, 2)

    assert (first([]), first([3]), first([3, 4])) == (3, 4, None)


def test_the_row_for_stuckat_detect_has_the_alarms_that_the_command_prints(scored, tmp_path):
    assert len(detections(scored, "stuckat detect")) == 9 + 2
    losses, norms = np.random.default_rng(0).lognormal(0, 0.05, (2, 120))
    losses[70], norms[90:] = 1e3, 1e4 * norms[90:]
    table = np.column_stack([range(120), losses, norms])
    np.savetxt(
        tmp_path / "log.csv", table, delimiter=",", header="step,loss,grad_norm", comments=""
    )
    printed = json.loads(run("detect", tmp_path / "log.csv", "--json").stdout)
    found = _from_command(("loss", "grad_norm"), 0.05).alarms(result_of(losses, grad_norm=norms))
    for column, step in (("loss", 70), ("grad_norm", 90)):
        rows = [row for row in printed if row["column"] == column and row["alarms"]]
        assert found[column].argmax() == min(row["first_alarm"] for row in rows) == step


def test_too_few_clean_runs_are_refused_with_the_number_needed(tmp_path):
    spec = own_spec(tmp_path, sweeps=f"[detect]\nclean_runs = 30\n{GRID}")
    assert "needs clean_runs of 38 or more" in run("study", "run", spec, "--dry-run").stderr
