"""Measure what it costs to plan and report a study of 10,000 runs, and one of 1,000.

Training so many runs would take hours. So this script trains a small study, and copies its runs'
files. A large study can share the small one's *twins*, the fault-free runs that each faulty run is
compared with. The table of results is deleted first, so the report takes its slower path and judges
every run again. The exit code is 1 if the larger study takes more time or memory than its target.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from stuckat import open_db
from stuckat.cli.output import print_table
from stuckat.core.study_tables import write_runs
from stuckat.core.workers.parallel import available_cores
from stuckat.study.analysis.estimates import grouped
from stuckat.study.analysis.table import planned_table
from stuckat.study.run.campaign import run_study
from stuckat.study.spec.plan import plan
from stuckat.study.spec.reading import read_spec
from stuckat.study.storage.folder import Folder
from timing import measure_command

MAX_SECONDS, MAX_MEGABYTES = 60, 2048
SPEC = """
[training]
batch = 1
twins = 2
[[sweep]]
sample = {draws}
units = ["fma", "systolic", "tensor_h100"]
oversample = {{ catastrophic = 6 }}
format = ["fp16", "bf16"]
phase = ["fwd_outputs", "bwd_grad_inputs", "bwd_grad_weights"]
rate = [0.1, 1.0]
start = [0, 100]
place = "random"
nan_check = [false, true]
paired = ["nan_check"]
"""


def write_spec(folder: Path, runs: int) -> Path:
    """Write the TOML file of a study with `runs` runs, two for each fault, and return its path."""
    (path := folder / f"{runs}.toml").write_text(SPEC.format(draws=runs // 2))
    return path


def main() -> int:
    """Print the costs of both studies, and return the exit code."""
    rows = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        small = read_spec(write_spec(scratch, 48))
        table = run_study(
            small, scratch / "real", databases=(), jobs=available_cores(), scheduler=None
        )
        real = grouped(table.to_pylist(), "format", "start")
        for size in (1000, 10_000):
            spec = read_spec(write_spec(scratch, size))
            planning = measure_command(["study", "run", str(spec.path), "--dry-run"], cores=1)
            folder = Folder(shutil.copytree(scratch / "real", scratch / str(size)))
            folder.table.unlink()
            write_runs(folder.plan, planned := planned_table(plan(spec, open_db()), spec.training))
            for row in planned.to_pylist():
                # Copy a real run that has the same format and first step, and so the same twins.
                alike = real[row["format"], row["start"]]
                source = Folder(scratch / "real").run(alike[row["run"] % len(alike)]["run"])
                shutil.copy(source, folder.run(row["run"]))
            reporting = measure_command(["study", "report", str(folder.path)], cores=1)
            rows.append(
                {
                    "runs": size,
                    "plan_s": planning.seconds,
                    "report_s": reporting.seconds,
                    "total_s": planning.seconds + reporting.seconds,
                    "MB": round(max(planning.megabytes, reporting.megabytes)),
                }
            )
    ratios = {key: rows[1][key] / rows[0][key] for key in rows[0]}
    print_table([*rows, ratios | {"runs": "ratio"}], list(ratios))
    return int(rows[1]["total_s"] > MAX_SECONDS or rows[1]["MB"] > MAX_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
