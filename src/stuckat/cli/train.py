"""`stuckat train`: train one run, with a fault or without, and print its outcome.

This module parses the options. Most have the same names as the keys of a study's TOML file, and
`study/spec/settings.py` checks the values of both. `study/run/single.py` does the training.
"""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.output import print_json, spell
from stuckat.core.errors import OptionError
from stuckat.core.extras import require_extra

if TYPE_CHECKING:
    from stuckat.injector.site import FaultSite

# Each option's type, metavar and help. Click is given no defaults, so that the defaults in
# `study/spec/settings.py` apply.
_TRAINING_OPTIONS = {
    "model": (str, "NAME", "GPT-2's size: tiny, small or medium.  [default: tiny]"),
    "text": (
        str,
        "TEXT",
        "The text to train on: sotu (State of the Union addresses), wikitext-2, wikitext-103, "
        "or a file.  [default: sotu]",
    ),
    "tokenizer": (
        str,
        "NAME",
        "bytes (one token per byte), or gpt2 (GPT-2's tokens).  [default: bytes for tiny]",
    ),
    "steps": (int, "N", "Number of optimizer steps.  [default: 200 for tiny]"),
    "batch": (int, "N", "Sequences in a step, on each rank.  [default: 8]"),
    "context": (int, "N", "Tokens in a sequence.  [default: 64 for tiny]"),
    "learning_rate": (float, "X", "Peak learning rate.  [default: 0.002 for tiny]"),
    "clip": (float, "X", "Largest gradient norm; 0 for no clipping.  [default: 1]"),
    "loss_scale": (float, "X", "First loss scale, in FP16 only.  [default: 1024]"),
    "function": (str, "FILE:NAME", "Your own training function, in place of GPT-2."),
    "seed": (int, "N", "Seed of the weights and the batches.  [default: 0]"),
    "evaluations": (int, "N", "Number of times to evaluate the model.  [default: 10]"),
    "twins": (
        int,
        "N",
        "Number of extra runs with no fault, but with every weight moved by one ulp. They show "
        "how much rounding alone changes the result.  [default: 4]",
    ),
    "threads": (int, "N", "Number of torch's threads. It can change rounding.  [default: 1]"),
    "device": (str, "NAME", "auto, cpu or cuda.  [default: auto]"),
}
_FAULT_OPTIONS = {
    "mode": (
        str,
        "MODE",
        "How to inject the fault. 'exact' sends the model's operands through the faulty gates. "
        "'replay' copies errors that were recorded for whole dot products, and 'replay:mask' "
        "those recorded for single results. 'matched:chain', 'matched:mask' and 'matched:flip' "
        "corrupt the same outputs as 'exact', but with the errors of 'replay', the errors of "
        "'replay:mask', or a flip of one random bit.  [default: exact; replay for bit_flip]",
    ),
    "phase": (
        str,
        "PHASE",
        "The part of a step in which the fault acts: fwd_outputs (the forward pass), "
        "bwd_grad_inputs or bwd_grad_weights (the two kinds of gradient).  [default: all]",
    ),
    "layer": (
        str,
        "LAYER",
        "The layers in which the fault acts: a name, a glob, or one of the kinds attention, mlp, "
        "norm and linear.  [default: all]",
    ),
    "rate": (float, "X", "The chance that the fault acts in a step.  [default: 1]"),
    "duty": (
        float,
        "X",
        "The chance that the fault acts in one operation of such a step. Below 1, it is a marginal "
        "defect.  [default: 1]",
    ),
    "start": (int, "N", "The first step in which the fault may act.  [default: 0]"),
    "stop": (int, "N", "The step from which the fault no longer acts."),
    "density": (float, "X", "In replay: the chance that the fault corrupts an element."),
    "spread": (
        float,
        "X",
        "In replay: the share of each chosen layer's tiles to corrupt. A tile is a block of a "
        "matmul's output that one core computes.  [default: one tile of one layer]",
    ),
    "chip": (
        str,
        "CHIP",
        "The simulated chip: a100, h100, or CORESxROWSxCOLS for that many cores, each with a grid "
        "of units. Each core's capacities may follow, as in "
        "h100,register_file_bytes=4096,cache_bytes=8192.  [default: 1x16x16]",
    ),
    "place": (str, "CORE,ROW,COL", "Where the faulty unit is on the chip.  [default: 0,0,0]"),
    "site_seed": (int, "N", "Seed of the fault's random choices.  [default: 0]"),
    "rank": (int, "N", "The faulty rank, under torchrun.  [default: 0]"),
}


def _with_fault_and_training_options(command: Callable[..., None]) -> Callable[..., None]:
    for name, (kind, metavar, text) in reversed((_FAULT_OPTIONS | _TRAINING_OPTIONS).items()):
        flag = "--" + name.replace("_", "-")
        command = click.option(flag, type=kind, metavar=metavar, help=text)(command)
    return command


def _fault_site(
    fault: str | None, settings: dict[str, Any], databases: tuple[Path, ...]
) -> "FaultSite | None":
    """Combine `--fault` with the `settings` for where and when it acts. No fault gives None."""
    from stuckat.injector.site import FaultSite
    from stuckat.signatures_db.database import open_all
    from stuckat.study.spec.settings import BIT_FLIP, conditions_from, site_of

    is_saved_site = fault is not None and fault.lower().endswith(".json")
    if settings and (fault is None or is_saved_site):
        reason = "the .json file already sets it" if is_saved_site else "give --fault too"
        flag = "--" + next(iter(settings)).replace("_", "-")
        raise OptionError(f"{flag} describes a fault; {reason}")
    if fault is None:
        return None
    if is_saved_site:
        return FaultSite.load(fault, open_all(databases))
    rank = settings.pop("rank", 0)
    if fault == BIT_FLIP:  # A bit flip has no gates, so it cannot take the default of exact mode.
        settings.setdefault("mode", "replay")
    conditions = dataclasses.replace(conditions_from(settings), fault=fault)
    return site_of(conditions, open_all(databases), rank)


def _print_verdict(verdict: dict[str, Any], as_json: bool) -> None:
    from stuckat.core.workers.progress import print_status

    if verdict.get("activations") == 0:
        print_status(
            "The fault never acted, so this run says nothing about it; check --rate and --place."
        )
    if verdict.get("unreachable"):
        print_status(
            "The fault could not be injected into some operations, so they ran without it."
        )
    if as_json:
        print_json(verdict)
        return
    for name, value in verdict.items():
        text = f"{value:.6g}" if isinstance(value, float) else spell(value)
        click.echo(f"{name:18}{text}")


@click.command()
@click.option(
    "--fault",
    metavar="ID",
    help="A fault's ID, of any fault model; bit_flip for a random bit flip; or a .json file from "
    "FaultSite.save, which holds a fault and its options.",
)
@click.option(
    "--format",
    "fmt",
    default="bf16",
    metavar="NAME",
    help="The number format to train in: fp32, fp16, bf16 or fp8.  [default: bf16]",
)
@click.option(
    "--nan-check/--no-nan-check",
    help="Skip an update that is not finite, and halve the loss scale.",
)
@_with_fault_and_training_options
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
    **settings: Any,
) -> None:
    """Train GPT-2 with a fault, and compare it with the same run without the fault.

    Under torchrun, keep the `--`, or torchrun takes --start for one of its own options.

    \b
    Examples:
      stuckat train --fault fma_bf16.9ee4f1.n1246.sa1 --start 60 --out run
      torchrun --nproc-per-node 2 -m -- stuckat train --fault bit_flip --rank 1
    """
    require_extra("study", "transformers", "safetensors", "sotu", "matplotlib")
    from stuckat.core.workers.progress import print_status
    from stuckat.study.run.single_files import check_files, write_files
    from stuckat.study.spec.settings import conditions_from, training_from
    from stuckat.study.spec.sources import with_absolute_paths

    def options_given(names: Iterable[str]) -> dict[str, Any]:
        return {name: settings[name] for name in names if settings[name] is not None}

    training = with_absolute_paths(training_from(options_given(_TRAINING_OPTIONS)), Path.cwd())
    fmt = conditions_from({"format": fmt}).format
    site = _fault_site(fault, options_given(_FAULT_OPTIONS), databases)
    if out:
        check_files(out)
    from stuckat.core.workers.ranks import rank_and_world
    from stuckat.study.run.single import train_once

    single = train_once(training, fmt, nan_check, site)
    rank, _ = rank_and_world()
    if rank > 0:  # Only rank 0 writes and prints.
        return
    try:
        if out:
            write_files(out, single)
            print_status(f"wrote log.csv, result.json and curves.png to {out}")
    finally:  # The run may have taken hours, so its verdict is shown even if it cannot be stored.
        _print_verdict(single.verdict(), as_json)
