"""One run and its twins, in this process, or in step with the other ranks of torchrun."""

import contextlib
import dataclasses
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
from stuckat.injector.site import FaultSite
from stuckat.study.analysis.outcomes import judge, yardstick_of
from stuckat.study.run import twins
from stuckat.study.run.worker import reads_nan_check, train
from stuckat.study.spec.settings import Conditions, Training
from stuckat.study.training.job import Job
from stuckat.study.training.machines import device_for
from stuckat.study.training.results import Result
from stuckat.study.training.text import write_windows


@dataclass(frozen=True, slots=True, kw_only=True)
class Single:
    clean: Result
    faulty: Result | None = None
    nudged: tuple[Result, ...] = ()

    def verdict(self) -> dict[str, Any]:
        own = {"clean_perplexity": self.clean.last("perplexity"), "machine": self.clean.machine}
        if self.faulty is None:
            return {"perplexity": own["clean_perplexity"], "machine": own["machine"]}
        return judge(self.faulty, yardstick_of(self.clean, self.nudged)) | own

    def log(self) -> pa.Table:
        """Give the whole run, whose steps before the fault's start are the twin's."""
        if self.faulty is None:
            return self.clean.curves
        before = self.clean.curves.slice(0, int(self.faulty.column("step")[0]))
        whole = pa.concat_tables([before, self.faulty.curves])
        return whole.append_column("clean_loss", self.clean.curves["loss"][: len(whole)])


@contextlib.contextmanager
def _ranks(training: Training) -> Iterator[None]:
    device = device_for(training.device)
    if "RANK" not in os.environ or rank_and_world()[1] == 1:
        yield
        return
    start_process_group(device)
    try:
        yield
        # A group that is still in use at exit aborts the process, and a DDP model is in a cycle.
        torch.distributed.barrier()
        gc.collect()
    finally:
        torch.distributed.destroy_process_group()


def _check(training: Training, site: FaultSite) -> None:
    if site.start >= training.steps:
        raise OptionError(f"start is {site.start}, and the last step is {training.steps - 1}")
    if site.rank >= (world := rank_and_world()[1]):
        raise OptionError(f"there is no rank {site.rank} among {world}; start more with torchrun")
    if site.layer and not training.function:
        from stuckat.study.training.gpt2 import check_layer

        for layer in site.layer:
            check_layer(training, layer, replays=site.mode == "replay")


def train_once(training: Training, fmt: str, nan_check: bool, site: FaultSite | None) -> Single:
    """Every rank keeps its own copy of the twin, so they need no shared folder."""
    if site:
        _check(training, site)

    def run(title: str, job: Job, site: FaultSite | None = None) -> Result:
        if rank_and_world()[0]:
            result = train(job, site)
        else:
            with progress(title, training.steps - job.conditions.start) as advance:
                result = train(job, site, advance)
        if site is None:
            twins.check_healthy(job, result)
        return result

    with _ranks(training), scratch_folder() as scratch:
        job = Job(
            training=training,
            conditions=Conditions(format=fmt, nan_check=nan_check),
            text=scratch / "text.npy",
            twin=scratch,
            saves=(site.start,) if site else (),
        )
        if not training.function:
            write_windows(training, job.text)
        single = Single(clean=run("clean twin" if site else "training", job))
        if training.function and nan_check and not reads_nan_check(job):
            raise OptionError(twins.IGNORED_NAN_CHECK)
        if site is None:
            return single
        resumed = twins.resumed(job, site.start, None)
        if training.function:
            control = run("resuming without the fault", resumed)
            twins.check_control(control, single.clean)
        faulty = run("with the fault", resumed, site)
        nudged = [
            run(f"nudged twin {at + 1} of {training.twins}", twins.resumed(job, site.start, at))
            for at in range(training.twins)
        ]
        return dataclasses.replace(single, faulty=faulty, nudged=tuple(nudged))
