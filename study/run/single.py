"""Train one run and its twins in this process, for `stuckat train`.

The *clean twin*, which is the same training without the fault, is trained first. The faulty run
then starts from the clean twin's checkpoint. Last come the *nudged twins*, which have no fault but
have every weight moved by one ulp, to measure rounding noise. Under torchrun, every rank does all
of this in step with the others. `single_files.py` writes the results.
"""

import contextlib
import gc
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import torch

from stuckat.core.errors import OptionError
from stuckat.core.files.atomic import scratch_folder
from stuckat.core.workers.progress import progress
from stuckat.core.workers.ranks import rank_and_world, start_process_group
from stuckat.injector.faults import is_transient
from stuckat.injector.site import FaultSite
from stuckat.study.analysis.outcomes import judge, noise_thresholds
from stuckat.study.run import twins
from stuckat.study.run.worker import reads_nan_check, train
from stuckat.study.spec.settings import Conditions, Training
from stuckat.study.training.job import Job
from stuckat.study.training.machines import device_for
from stuckat.study.training.results import Result
from stuckat.study.training.text import write_windows


@dataclass(frozen=True, slots=True, kw_only=True)
class SingleRun:
    """The results of `stuckat train`.

    Attributes:
        twin: The clean twin.
        faulty: The run with the fault, from the fault's start, or None if there was no fault.
        nudged: The nudged twins, which are trained only if there is a fault.
    """

    twin: Result
    faulty: Result | None = None
    nudged: tuple[Result, ...] = ()

    def verdict(self) -> dict[str, Any]:
        """Return what the command prints: the outcome and its figures, or just the perplexity."""
        perplexity, machine = self.twin.last("perplexity"), self.twin.machine
        if self.faulty is None:
            return {"perplexity": perplexity, "machine": machine}
        verdict = judge(self.faulty, noise_thresholds(self.twin, self.nudged))
        return verdict | {"clean_perplexity": perplexity, "machine": machine}

    def log(self) -> pa.Table:
        """Return a row for each step from 0. Those before the fault's start are the twin's."""
        if self.faulty is None:
            return self.twin.curves
        before = self.twin.curves.slice(0, int(self.faulty.column("step")[0]))
        whole = pa.concat_tables([before, self.faulty.curves])
        return whole.append_column("clean_loss", self.twin.curves["loss"][: len(whole)])


@contextlib.contextmanager
def _process_group(training: Training) -> Iterator[None]:
    """Start torch's process group under torchrun, and shut it down on leaving."""
    device = device_for(training.device)
    if "RANK" not in os.environ or rank_and_world()[1] == 1:
        yield
        return
    start_process_group(device)
    try:
        yield
        # A group that is still in use at exit aborts the process. A DDP model uses the group, and
        # lies in a reference cycle, so only the garbage collector frees it.
        torch.distributed.barrier()
        gc.collect()
    finally:
        torch.distributed.destroy_process_group()


def _check_site(training: Training, site: FaultSite) -> None:
    """Refuse a fault whose start, rank or layer this training does not have."""
    if site.start >= training.steps:
        raise OptionError(f"start is {site.start}, and the last step is {training.steps - 1}")
    if site.rank >= (world := rank_and_world()[1]):
        raise OptionError(f"there is no rank {site.rank} among {world}; start more with torchrun")
    if site.layer and not training.function:
        from stuckat.study.training.gpt2 import check_layer

        for layer in site.layer:
            check_layer(training, layer, replays=site.mode == "replay")


def train_once(training: Training, fmt: str, nan_check: bool, site: FaultSite | None) -> SingleRun:
    """Train one run, with its twins if it has a fault.

    Every rank keeps its own copy of the twin's checkpoints, so the ranks need no shared folder.

    Args:
        training: What to train.
        fmt: The number format to emulate.
        nan_check: Whether to skip an update whose loss or gradients are not finite.
        site: The fault with where and when it acts, or None to train one healthy run.
    """
    if site:
        _check_site(training, site)

    def run(title: str, job: Job, site: FaultSite | None = None) -> Result:
        rank, _ = rank_and_world()
        if rank > 0:  # Only rank 0 shows a progress bar.
            result = train(job, site)
        else:
            with progress(title, training.steps - job.conditions.start) as advance:
                result = train(job, site, advance)
        if site is None:
            twins.check_healthy(job, result)
        return result

    with _process_group(training), scratch_folder() as scratch:
        job = Job(
            training=training,
            conditions=Conditions(format=fmt, nan_check=nan_check),
            text=scratch / "text.npy",
            checkpoint_folder=scratch,
            checkpoint_steps=(site.start,) if site else (),
            has_transients=site is not None and is_transient(site.fault),
        )
        if not training.function:
            write_windows(training, job.text)
        twin = run("clean twin" if site else "training", job)
        if training.function and nan_check and not reads_nan_check(job):
            raise OptionError(twins.IGNORED_NAN_CHECK)
        if site is None:
            return SingleRun(twin=twin)
        resumed = twins.resumed_job(job, site.start, None)
        if training.function:
            control = run("resuming without the fault", resumed)
            twins.check_control(control, twin)
        faulty = run("with the fault", resumed, site)
        nudged = []
        for seed in range(training.twins):
            title = f"nudged twin {seed + 1} of {training.twins}"
            nudged.append(run(title, twins.resumed_job(job, site.start, seed)))
        return SingleRun(twin=twin, faulty=faulty, nudged=tuple(nudged))
