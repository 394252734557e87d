"""What the tests of studies share: faults with an obvious effect, small specs, and fake workers."""

import contextlib
import shutil
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from rigs import fault_on
from stuckat.core.workers.cluster import NO_WORKER, worker_name
from stuckat.study.training.results import CURVES, Result
from support import netlist_of

HERE = Path(__file__).parent


def _result_bit_stuck_high(bit):
    netlist = netlist_of("fma_fp32")
    return f"{netlist.name}.n{netlist.output_nets[bit]}.sa1"


EXPLODING = _result_bit_stuck_high(30)  # Every sum is huge or NaN.
NEGATING = _result_bit_stuck_high(31)  # Every sum is negative.
# The top exponent bit of the addend c is stuck at 0. No addend in these tests is large enough to
# set that bit, so the fault changes nothing.
MASKED = fault_on("fma_fp32", "c", 30, 0)
# A sweep of eight runs: two faults, two starting steps, and the NaN check off and on.
GRID = f"""
[[sweep]]
name = "grid"
faults = ["{EXPLODING}", "{NEGATING}"]
format = "fp32"
chip = "1x2x2"
start = [0, 5]
nan_check = [false, true]
"""


def own_spec(folder, function="train", sweeps=GRID, top=""):
    """Write a spec for a `function` of own_training.py into `folder`, and return its path."""
    folder.mkdir(exist_ok=True)
    shutil.copy(HERE / "own_training.py", folder)
    training = f'function = "own_training.py:{function}"\nsteps = 12\ntwins = 2\nevaluations = 3'
    (folder / "spec.toml").write_text(f"{top}\n[training]\n{training}\n{sweeps}")
    return folder / "spec.toml"


# This fault is active in each run but changes no bit, so each run must end exactly as training
# without a fault does.
HARMLESS = f"""
[[sweep]]
faults = ["{MASKED}"]
format = "fp32"
phase = "bwd_grad_weights"
start = 2
site_seed = [0, 1, 2, 3]
"""


def changing_spec(folder, function="train", sweeps=HARMLESS, steps=8):
    """Write a spec for a `function` of changing_training.py, and return the command to run it."""
    folder.mkdir(exist_ok=True)
    shutil.copy(HERE / "changing_training.py", folder)
    (folder / "target.txt").write_text("1")
    training = f'function = "changing_training.py:{function}"\nsteps = {steps}\ntwins = 1'
    (folder / "spec.toml").write_text(f"[training]\n{training}\nevaluations = 2\n{sweeps}")
    return "study", "run", folder / "spec.toml", "--out", folder / "out"


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows_of(folder):
    """Read a study's table. NaN becomes "nan", so that equal rows compare equal."""
    rows = pq.read_table(folder / "runs.parquet").to_pylist()
    return [{key: cell if cell == cell else "nan" for key, cell in row.items()} for row in rows]


def listening_hosts(*processes):
    """Return the addresses on which some processes and their descendants accept connections."""
    hosts = set()
    for process in [*processes, *(c for p in processes for c in p.children(recursive=True))]:
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            hosts |= {sock.laddr.ip for sock in sockets if sock.status == psutil.CONN_LISTEN}
    return hosts


class Here:
    """Stands in for the workers, and runs their tasks in this process, which saves start-up time.

    Attributes:
        jobs: Every job that it has been given.
    """

    def __init__(self):
        self.jobs = []

    def run(self, work, tasks, avoid=()):
        for index, task in enumerate(tasks):
            if avoid and worker_name() in avoid[index]:
                yield index, NO_WORKER
            else:
                self.jobs += task.jobs
                yield index, work(task)


@contextlib.contextmanager
def in_process(monkeypatch):
    """Have studies train their runs in this process, and yield the `Here` that does it."""
    with monkeypatch.context() as patch:
        workers = Here()
        patch.setattr(
            "stuckat.study.run.campaign.open_workers", lambda *_: contextlib.nullcontext(workers)
        )
        yield workers


def result_of(losses, *, start=0, perplexity=10.0, distance=0.0, **columns):
    """Make up a run's result from its `losses`, and from a value per step for other `columns`."""
    plain = {"grad_norm": 1.0, "skipped": False, "active": True, "elements": 1, "unreachable": 0}
    rows = [
        plain
        | {"step": start + index, "loss": loss}
        | {name: values[index] for name, values in columns.items()}
        for index, loss in enumerate(losses)
    ]
    rows[-1] |= {"perplexity": perplexity, "distance": distance}
    return Result(curves=pa.Table.from_pylist(rows, CURVES))
