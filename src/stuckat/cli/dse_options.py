"""The options that several `stuckat dse` commands share.

Each `with_...` decorator adds a group of options to a command, builds one object from their values,
and passes the command that object in their place. `dse.py` and `dse_research.py` use them.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from stuckat.cli import options
from stuckat.cli.db_selection import open_stuck_at
from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.core.extras import require_extra

Command = Callable[..., None]

settings = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    help="Change one parameter of the A100, as in --set cores=64. Repeat it for several. The sizes "
    "are links (to other devices), cores, sublanes (partitions of a core), systolic_dim (the side "
    "of each systolic array), vector_width, sram_kb (per core), global_buffer_mb and mem_channels. "
    "The protections against faults are protect_arrays, protect_alus, protect_registers, "
    "protect_sram and protect_buffer. Each can be none or duplication. The arrays can also have "
    "checksums, and the registers, SRAM and buffer can have parity or secded.",
)
limits = click.option(
    "--at-most",
    "limits",
    multiple=True,
    metavar="NAME=LIMIT",
    help="Set an upper limit on ttft (time to first token), tpot (time per output token), area or "
    "sdc (risk of silent corruption). Give it as a share of the A100's figure, "
    "as in area=110%, or with a unit, as in area=750mm2 or ttft=30ms. Repeat it for several.",
)

# Each field of `Workload` has an option of the same name.
_WORKLOAD_HELP = {
    "width": "Set the model's hidden size.",
    "heads": "Set the number of attention heads.",
    "ffn": "Set the inner size of the MLP.  [default: 4 times the hidden size]",
    "batch": "Set the number of sequences in a batch.",
    "prompt": "Set the number of tokens in each prompt.",
    "token": "Measure the time per output token after this many tokens have been generated.",
    "tp": "Split the layer over this many devices, by tensor parallelism.",
}
_model_options = options.combine(
    click.option(
        "--gpu-model",
        type=click.Choice(["tiles", "roofline"], case_sensitive=False),
        default="tiles",
        show_default=True,
        help="Choose the timing model. The tiles model follows how each matmul is divided among "
        "the cores. The roofline model uses only peak rates.",
    ),
    click.option(
        "--workload",
        default="gpt3-175b",
        metavar="NAME",
        help="Time a layer of this model: gpt3-175b, gpt3-13b or gpt3-6.7b. The options from "
        "--width to --tp change its dimensions.  [default: gpt3-175b]",
    ),
    *(
        click.option(f"--{name}", type=int, metavar="N", help=text)
        for name, text in _WORKLOAD_HELP.items()
    ),
)
_evaluator_options = options.combine(
    click.option(
        "--simulator",
        metavar="COMMAND",
        help="Get the times and the area from this command, instead of the built-in GPU model. It "
        "is run once for each design, reads the design as JSON, and prints its figures as JSON.",
    ),
    click.option(
        "--db",
        "databases",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="DB",
        help="Compute sdc, the risk of silent corruption, with this signature database's units as "
        "well as the bundled ones. A unit replaces a bundled one of the same name. Repeat the "
        "option for several databases.",
    ),
    click.option(
        "--unit",
        "units",
        multiple=True,
        metavar="PART=UNIT",
        help="Compute sdc as if a part were made of this unit from the database. PART is arrays, "
        "for the systolic arrays, or alus, for the vector units.  "
        "[default: arrays=systolic_fp16, alus=fma_fp32]",
    ),
    click.option(
        "--study",
        "studies",
        multiple=True,
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        metavar="DIR",
        help="Compute sdc from this study's figures for how often faults do harm, and how often "
        "the checks find them. Where it has fewer than 20 faults of one kind, stuckat's published "
        "runs make up the rest.",
    ),
)
_llm_options = options.combine(
    click.option(
        "--llm",
        metavar="URL",
        help="Use the language model at this OpenAI-compatible endpoint, such as "
        "http://HOST:PORT/v1. If it needs a key, put that in the variable STUCKAT_LLM_KEY.",
    ),
    click.option(
        "--llm-model", metavar="NAME", help="Ask the endpoint for the model of this name."
    ),
    click.option(
        "--llm-timeout",
        type=click.FloatRange(0.01, 3600),
        default=60,
        metavar="SECONDS",
        help="Wait this long for each reply.  [default: 60]",
    ),
    click.option(
        "--llm-max-tokens",
        type=click.IntRange(1),
        default=32768,
        metavar="N",
        help="Allow this many tokens in a reply, including the model's thinking.  [default: 32768]",
    ),
)


def with_model(command: Command) -> Command:
    """Add the options of the GPU model and its workload, and pass the command a `model`."""

    @functools.wraps(command)
    def wrapped(workload: str, gpu_model: str, **arguments: Any) -> None:
        require_extra("dse", "scipy", "moocore")
        from stuckat.dse.gpu.layer import Model
        from stuckat.dse.gpu.workload import WORKLOADS

        if workload.lower() not in WORKLOADS:
            raise unknown_name_error("workload", workload, WORKLOADS)
        dimensions = {name: arguments.pop(name) for name in _WORKLOAD_HELP}
        overrides = {name: value for name, value in dimensions.items() if value is not None}
        if "width" in overrides:
            overrides.setdefault("ffn", 4 * overrides["width"])
        layer = dataclasses.replace(WORKLOADS[workload.lower()], **overrides)
        command(model=Model(workload=layer, tiled=gpu_model == "tiles"), **arguments)

    decorated: Command = _model_options(wrapped)
    return decorated


def with_evaluator(command: Command) -> Command:
    """Add all the options that decide a design's figures, and pass the command an `evaluator`."""

    @functools.wraps(command)
    def wrapped(
        model: Any,
        simulator: str | None,
        databases: tuple[Path, ...],
        studies: tuple[Path, ...],
        units: tuple[str, ...],
        **arguments: Any,
    ) -> None:
        from stuckat.core.workers.progress import print_status
        from stuckat.dse.design.evaluator import Evaluator
        from stuckat.dse.design.space import parse_pairs
        from stuckat.dse.reliability.evidence import read_evidence
        from stuckat.dse.reliability.risk import DEFAULT_UNITS, Reliability
        from stuckat.signatures_db.database import open_all

        if simulator is not None and not model.tiled:
            raise OptionError("--simulator takes the place of --gpu-model; give only one of them")
        db = open_stuck_at(databases, "the explorer's risks")
        evidence = read_evidence(studies, db)
        reliability = Reliability(db, evidence, parse_pairs(units, "part", list(DEFAULT_UNITS)))
        if databases and (unused := reliability.units_if_unused(db)):
            raise OptionError(
                "--db has no effect, because no part of the GPU is made of "
                f"{', '.join(unused[:8])}. Choose a part with --unit arrays={unused[0]} or "
                f"--unit alus={unused[0]}"
            )
        if databases or units:
            ratio = reliability.a100_risk_over(Reliability(open_all(()), evidence))
            print_status(
                f"sdc is now relative to an A100 made of these units, whose risk is {ratio:.3g} "
                "times that of an A100 made of the default units. The choice of units does not "
                "change the times or the area."
            )
        evaluator = Evaluator(model=model, reliability=reliability, simulator=simulator)
        command(evaluator=evaluator, **arguments)

    return with_model(_evaluator_options(wrapped))


def with_llm(command: Command) -> Command:
    """Add the options of a language model, and pass the command an `llm`, or None without them."""

    @functools.wraps(command)
    def wrapped(
        llm: str | None,
        llm_model: str | None,
        llm_timeout: float,
        llm_max_tokens: int,
        **arguments: Any,
    ) -> None:
        from stuckat.dse.llm.client import Endpoint

        if (llm is None) != (llm_model is None):
            raise OptionError("give both --llm and --llm-model")
        endpoint = None
        if llm is not None:
            endpoint = Endpoint(llm, llm_model or "", llm_timeout, llm_max_tokens)
        command(llm=endpoint, **arguments)

    decorated: Command = _llm_options(wrapped)
    return decorated
