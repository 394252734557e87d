"""`stuckat train`: one training run, with a fault or without."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, spell
from stuckat.core.errors import OptionError
from stuckat.core.extras import require_extra

if TYPE_CHECKING:
    from stuckat.injector.site import FaultSite

# A spec has the same keys. Each is a type, a metavar and a line of help.
_TRAINING = {
    "model": (str, "NAME", "GPT-2's size: tiny, small or medium.  [default: tiny]"),
    "text": (str, "TEXT", "sotu, wikitext-2, wikitext-103, or a file.  [default: sotu]"),
    "tokenizer": (str, "NAME", "bytes or gpt2.  [default: bytes for tiny]"),
    "steps": (int, "N", "Steps of the optimizer.  [default: 200 for tiny]"),
    "batch": (int, "N", "Sequences a step, on each rank.  [default: 8]"),
    "context": (int, "N", "Tokens in a sequence.  [default: 64 for tiny]"),
    "learning_rate": (float, "X", "At its peak.  [default: 0.002 for tiny]"),
    "clip": (float, "X", "The gradients' largest norm; 0 for no clipping.  [default: 1]"),
    "loss_scale": (float, "X", "In FP16.  [default: 1024]"),
    "function": (str, "FILE:NAME", "Your own training function, in place of GPT-2."),
    "seed": (int, "N", "Seed of the weights and the batches.  [default: 0]"),
    "evaluations": (int, "N", "Times that perplexity and distance are measured.  [default: 10]"),
    "twins": (int, "N", "Nudged twins to judge the run against.  [default: 4]"),
    "threads": (int, "N", "Torch's threads. The last bits depend on it.  [default: 1]"),
    "device": (str, "NAME", "auto, cpu or cuda.  [default: auto]"),
}
_SITE = {
    "mode": (
        str,
        "MODE",
        "exact, replay, replay:mask, or matched:chain, :mask or :flip.  [default: exact]",
    ),
    "phase": (str, "PHASE", "fwd_outputs, bwd_grad_inputs or bwd_grad_weights.  [default: all]"),
    "layer": (str, "LAYER", "A name, a glob, or attention, mlp, norm or linear.  [default: all]"),
    "rate": (float, "X", "The chance that the fault acts in a step.  [default: 1]"),
    "start": (int, "N", "Its first step.  [default: 0]"),
    "stop": (int, "N", "The step after its last."),
    "density": (float, "X", "In replay: the chance that it reaches an element."),
    "spread": (float, "X", "In replay: a share of all tiles, in place of one."),
    "chip": (str, "CHIP", "CORESxROWSxCOLS, a100 or h100.  [default: 1x16x16]"),
    "place": (str, "C,R,C", "The faulty unit's core, row and column.  [default: 0,0,0]"),
    "site_seed": (int, "N", "Seed of the fault's own draws.  [default: 0]"),
    "rank": (int, "N", "The faulty rank, under torchrun.  [default: 0]"),
}


def _listed(command: Callable[..., None]) -> Callable[..., None]:
    for name, (kind, metavar, text) in reversed((_SITE | _TRAINING).items()):
        flag = "--" + name.replace("_", "-")
        command = click.option(flag, type=kind, metavar=metavar, help=text)(command)
    return command


def _site(
    fault: str | None, given: dict[str, Any], databases: tuple[Path, ...]
) -> "FaultSite | None":
    from stuckat.injector.site import FaultSite
    from stuckat.signatures_db.database import open_all
    from stuckat.study.spec.settings import BIT_FLIP, CONDITION_CHECKS, Conditions, site_of

    saved = fault is not None and fault.lower().endswith(".json")
    if given and (fault is None or saved):
        reason = "a saved site has its own" if saved else "give --fault too"
        raise OptionError(f"--{next(iter(given)).replace('_', '-')} describes a fault; {reason}")
    if fault is None:
        return None
    if saved:
        return FaultSite.load(fault, open_all(databases))
    rank = given.pop("rank", 0)
    checked = {"mode": "replay"} if fault == BIT_FLIP else {}
    checked |= {key: CONDITION_CHECKS[key](key, value) for key, value in given.items()}
    return site_of(Conditions(fault=fault, **checked), open_all(databases), rank)  # type: ignore[arg-type]


def _print_verdict(verdict: dict[str, Any], as_json: bool) -> None:
    from stuckat.core.workers.progress import say

    if verdict.get("activations") == 0:
        say("The fault never acted, so this run says nothing of it; check --rate and --place.")
    if verdict.get("unreachable"):
        say("Some operations were out of exact mode's reach, and ran on healthy hardware.")
    if as_json:
        print_json(verdict)
        return
    for name, value in verdict.items():
        click.echo(f"{name:18}{f'{value:.6g}' if isinstance(value, float) else spell(value)}")


@click.command()
@click.option("--fault", metavar="ID", help="An ID, bit_flip, or a saved site's .json file.")
@click.option(
    "--format",
    "fmt",
    default="bf16",
    metavar="NAME",
    help="fp32, fp16, bf16 or fp8.  [default: bf16]",
)
@click.option(
    "--nan-check/--no-nan-check",
    help="Skip an update that is not finite, and halve the loss scale.",
)
@_listed
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write log.csv, result.json and curves.png here.",
)
@options.force
@options.databases
@options.as_json
def train(
    fault: str | None,
    fmt: str,
    nan_check: bool,
    out: Path | None,
    databases: tuple[Path, ...],
    as_json: bool,
    **others: Any,
) -> None:
    """Train GPT-2 with a fault, and judge the run against its healthy twins.

    Under torchrun, keep the `--`, or it takes --start for one of its own options.

    \b
    Examples:
      stuckat train --fault fma_bf16.9ee4f1.n1246.sa1 --start 60 --out run
      torchrun --nproc-per-node 2 -m -- stuckat train --fault bit_flip --rank 1
    """
    require_extra("study", "transformers", "safetensors", "sotu", "matplotlib")
    from stuckat.core.workers.progress import say
    from stuckat.study.run.single_files import check_files, write_files
    from stuckat.study.spec.settings import CONDITION_CHECKS, training_from
    from stuckat.study.spec.sources import located

    chosen, described = (
        {key: others[key] for key in keys if others[key] is not None} for keys in (_TRAINING, _SITE)
    )
    training, fmt = (
        located(training_from(chosen), Path.cwd()),
        CONDITION_CHECKS["format"]("format", fmt),
    )
    site = _site(fault, described, databases)
    if out:
        check_files(out)
    from stuckat.core.workers.ranks import rank_and_world
    from stuckat.study.run.single import train_once

    single = train_once(training, fmt, nan_check, site)
    if rank_and_world()[0]:
        return
    try:
        if out:
            write_files(out, single)
            say(f"wrote log.csv, result.json and curves.png to {out}")
    finally:  # The run may have taken hours, so its verdict is shown even if it cannot be stored.
        _print_verdict(single.verdict(), as_json)
