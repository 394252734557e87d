"""Run one share of the CUDA tests for `gpu_check.py`, and record each outcome at once.

The tests are dealt to several of these processes in turn, so pytest-xdist is not needed. The
records are lines of JSON, of three kinds:

- `planned` is the number of CUDA tests in all the shares together.
- `test` names a test. Its `outcome` is first "started", and in a later record "passed", "failed",
  "skipped" (with `why`) or "found no GPU".
- `uncollected` names a file that could not be imported, or that skipped itself as a whole.

A failure also has `details`, which is pytest's account of it.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import pytest


def _has_gpu() -> bool:
    import torch  # Imported late, so that the tests' conftest.py can first limit its threads.

    return torch.cuda.is_available()


class ShareRecorder:
    """A pytest plugin that keeps the share `index` of `count`, and appends records to `path`."""

    def __init__(self, path: Path, index: int, count: int) -> None:
        self._path, self._index, self._count = path, index, count
        self._reports: list[pytest.TestReport] = []  # of the running test's phases

    def _record(self, **record: Any) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(uncollected=report.nodeid, details=report.longreprtext)

    @pytest.hookimpl(trylast=True)  # after `-m` has chosen the CUDA tests
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self._record(planned=len(items))
        items[:] = items[self._index :: self._count]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._record(test=nodeid, outcome="started")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        reports, self._reports = self._reports, []
        if failure := next((report for report in reports if report.failed), None):
            self._record(test=nodeid, outcome="failed", details=f"{nodeid}\n{failure.longreprtext}")
        elif not (skip := next((report for report in reports if report.skipped), None)):
            self._record(test=nodeid, outcome="passed")
        elif not _has_gpu():
            self._record(test=nodeid, outcome="found no GPU")
        else:
            why = skip.longrepr[2] if isinstance(skip.longrepr, tuple) else "expected to fail"
            self._record(test=nodeid, outcome="skipped", why=why.removeprefix("Skipped: "))


def main() -> int:
    """Run the share. The exit code is 0 unless pytest itself failed: the records tell the rest."""
    parser = argparse.ArgumentParser(description="Run one share of the CUDA tests.")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--share", type=int, nargs=2, required=True, metavar=("INDEX", "COUNT"))
    parser.add_argument("--records", type=Path, required=True)
    options = parser.parse_args()
    flags = [
        "-m",
        "cuda",
        "--tb=short",
        "--continue-on-collection-errors",
        "-p",
        "no:cacheprovider",
    ]
    code = pytest.main([*flags, *options.files], [ShareRecorder(options.records, *options.share)])
    ended_well = (
        pytest.ExitCode.OK,
        pytest.ExitCode.TESTS_FAILED,
        pytest.ExitCode.NO_TESTS_COLLECTED,
    )
    return 0 if code in ended_well else int(code)


if __name__ == "__main__":
    sys.exit(main())
