"""The options that the `stuckat dse` commands share, each group turned into one argument."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from stuckat.cli import options
from stuckat.core.errors import OptionError, unknown_name
from stuckat.core.extras import require_extra

Command = Callable[..., None]

settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Change the A100: links, cores, sublanes, systolic_dim, vector_width, sram_kb, "
    "global_buffer_mb, mem_channels, or protect_ and arrays, alus, registers, sram or buffer.",
)
limits = click.option(
    "--at-most",
    "limits",
    multiple=True,
    metavar="NAME=MOST",
    help="Bound ttft, tpot, area or sdc: area=110% of the A100's, area=750mm2 or ttft=30ms.",
)
_DIMENSIONS = {
    "width": "The model's width.",
    "heads": "Attention heads.",
    "ffn": "The MLP's width.  [default: 4 times the model's]",
    "batch": "Sequences in a batch.",
    "prompt": "Tokens in a prompt.",
    "token": "The output token that is timed.",
    "tp": "Devices that share the layer.",
}


def _with(command: Command, *decorators: Callable[[Command], Command]) -> Command:
    return functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), command)


def with_model(command: Command) -> Command:
    """Give the command `model`."""

    @functools.wraps(command)
    def wrapped(workload: str, gpu_model: str, **given: Any) -> None:
        require_extra("dse", "scipy", "moocore")
        from stuckat.dse.gpu.layer import Model
        from stuckat.dse.gpu.workload import WORKLOADS

        if workload.lower() not in WORKLOADS:
            raise unknown_name("workload", workload, WORKLOADS)
        own = {name: value for name in _DIMENSIONS if (value := given.pop(name)) is not None}
        if "width" in own:
            own.setdefault("ffn", 4 * own["width"])
        chosen = dataclasses.replace(WORKLOADS[workload.lower()], **own)
        command(model=Model(workload=chosen, tiled=gpu_model == "tiles"), **given)

    return _with(
        wrapped,
        click.option(
            "--gpu-model",
            type=click.Choice(["tiles", "roofline"], case_sensitive=False),
            default="tiles",
            show_default=True,
            help="Count tiles and waves, or only peak rates.",
        ),
        click.option(
            "--workload",
            default="gpt3-175b",
            metavar="NAME",
            help="gpt3-175b (the default), gpt3-13b or gpt3-6.7b. The next options change it.",
        ),
        *(
            click.option(f"--{e}", type=int, metavar="N", help=own)
            for e, own in _DIMENSIONS.items()
        ),
    )


def with_evaluator(command: Command) -> Command:
    """Give the command `evaluator`."""

    @functools.wraps(command)
    def wrapped(
        model: Any,
        simulator: str | None,
        databases: tuple[Path, ...],
        studies: tuple[Path, ...],
        units: tuple[str, ...],
        **given: Any,
    ) -> None:
        from stuckat.core.workers.progress import say
        from stuckat.dse.design.evaluator import Evaluator
        from stuckat.dse.design.space import pairs_of
        from stuckat.dse.reliability.evidence import read_evidence
        from stuckat.dse.reliability.risk import UNITS, Reliability
        from stuckat.signatures_db.database import open_all

        if simulator is not None and not model.tiled:
            raise OptionError("--simulator takes the place of --gpu-model; give one of them")
        db = open_all(databases)
        evidence = read_evidence(studies, db)
        reliability = Reliability(db, evidence, pairs_of(units, "part", [*UNITS]))
        if databases and (unused := reliability.unused(db)):
            raise OptionError(
                f"no part of a GPU is made of {', '.join(unused[:8])}; say which is, with "
                f"--unit arrays={unused[0]} or --unit alus={unused[0]}"
            )
        if databases or units:
            ratio = reliability.reference_over(Reliability(open_all(()), evidence))
            say(
                f"sdc is relative to an A100 of these units, whose risk is {ratio:.3g} times that "
                "with the default ones; the times and the area do not follow the units"
            )
        evaluator = Evaluator(model=model, reliability=reliability, simulator=simulator)
        command(evaluator=evaluator, **given)

    return with_model(
        _with(
            wrapped,
            click.option(
                "--simulator",
                metavar="COMMAND",
                help="Get times and area from this command, which reads JSON and prints JSON.",
            ),
            options.databases,
            click.option(
                "--unit",
                "units",
                multiple=True,
                metavar="PART=UNIT",
                help="Build the arrays or the alus from this unit.  "
                "[default: arrays=systolic_fp16, alus=fma_fp32]",
            ),
            click.option(
                "--study",
                "studies",
                multiple=True,
                type=click.Path(exists=True, file_okay=False, path_type=Path),
                metavar="DIR",
                help="Take the faults' harm, and the checks' coverage, from this study. Where it "
                "has under 20 faults of a class, our published runs make up the rest.",
            ),
        )
    )


def with_llm(command: Command) -> Command:
    """Give the command `llm`, which may be None."""

    @functools.wraps(command)
    def wrapped(
        llm: str | None,
        llm_model: str | None,
        llm_timeout: float,
        llm_max_tokens: int,
        **given: Any,
    ) -> None:
        from stuckat.dse.llm.client import Endpoint

        if (llm is None) != (llm_model is None):
            raise OptionError("give both --llm and --llm-model")
        endpoint = None
        if llm is not None:
            endpoint = Endpoint(llm, llm_model or "", llm_timeout, llm_max_tokens)
        command(llm=endpoint, **given)

    return _with(
        wrapped,
        click.option(
            "--llm",
            metavar="URL",
            help="An OpenAI-compatible endpoint, as http://HOST:PORT/v1. "
            "Its key is read from STUCKAT_LLM_KEY.",
        ),
        click.option("--llm-model", metavar="NAME", help="The model to ask for there."),
        click.option(
            "--llm-timeout",
            type=click.FloatRange(0.01, 3600),
            default=60,
            metavar="S",
            help="Seconds to wait for a reply.  [default: 60]",
        ),
        click.option(
            "--llm-max-tokens",
            type=click.IntRange(1),
            default=32768,
            metavar="N",
            help="The most tokens in a reply, the model's thinking included.  [default: 32768]",
        ),
    )
