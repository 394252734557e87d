"""`stuckat extract`: from designs to a database, with a report on each."""

import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.designs import design_options, load_designs
from stuckat.cli.output import print_json
from stuckat.core.errors import OptionError, listed

if TYPE_CHECKING:
    from stuckat.extractor.extract import EngineName
    from stuckat.signatures_db.storage.merging import Changes

DEFAULT_SAMPLE = 2000


def _described(changes: "Changes") -> str:
    groups = dataclasses.asdict(changes)
    return "; ".join(f"{verb} {listed(names)}" for verb, names in groups.items() if names)


@click.command()
@click.argument("names", metavar="DESIGN...", nargs=-1)
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DB",
    help="A new folder, or a database to add to. A unit that it already has is replaced.",
)
@options.force
@click.option("--all", "every", is_flag=True, help="Simulate every collapsed fault.")
@click.option(
    "--sample",
    type=click.IntRange(1),
    metavar="N",
    help=f"Simulate N faults of each unit, drawn uniformly.  [default: {DEFAULT_SAMPLE}]",
)
@click.option(
    "--vectors",
    type=click.IntRange(1, 2**30),
    metavar="N",
    help="Use N random vectors, or the first N of --stimulus.",
)
@click.option(
    "--stimulus",
    "file",
    type=options.stimulus_file,
    help="A trace from stuckat.record, or a CSV of vectors.  [default: the bundled GPT-2 trace "
    "for floating-point inputs, and random bits]",
)
@options.engine
@click.option("--no-confirm", is_flag=True, help="Skip Verilator, and mark the rows unconfirmed.")
@click.option("--remap", is_flag=True, help="Run Yosys even if the RTL has a frozen netlist.")
@options.jobs
@options.scheduler
@options.seed
@options.as_json
@design_options
def extract(
    names: tuple[str, ...],
    out: Path,
    every: bool,
    sample: int | None,
    vectors: int | None,
    file: Path | None,
    engine: "EngineName",
    no_confirm: bool,
    remap: bool,
    jobs: int,
    scheduler: str | None,
    seed: int,
    as_json: bool,
    **described: Any,
) -> None:
    """Simulate stuck-at faults, write their signatures to a database, and report on them.

    A DESIGN is a built-in unit, a .bench circuit, or Verilog and SystemVerilog files. Every
    signature's witnesses are replayed in Verilator with its fault injected. If one disagrees,
    nothing is written and the exit code is 1.

    \b
    Examples:
      stuckat extract fma_bf16 --all --out my_db
      stuckat extract alu.sv adder.sv -G Width=16 --tie test_i=0 --out my_db
    """
    from stuckat.cli.report import print_report, report_of
    from stuckat.core.workers.cluster import open_workers
    from stuckat.core.workers.progress import say
    from stuckat.extractor import extract as extractor
    from stuckat.extractor.revisions import revision_of
    from stuckat.extractor.stimulus.selection import make_stimulus
    from stuckat.extractor.user_design.loading import check_design
    from stuckat.signatures_db.database import bundled_records
    from stuckat.signatures_db.storage import folder, merging

    if every and sample is not None:
        raise OptionError("--all and --sample exclude each other; give one")
    if scheduler and engine != "fast":
        raise OptionError("a cluster runs only the fast engine; leave out --engine or --scheduler")
    if out.resolve() == folder.BUNDLED:
        raise OptionError(f"{out} is the bundled database; `make rtl` regenerates it")
    merging.check_addition(out)
    units, own = load_designs(names, described)
    revisions = [design.revision for design in own]
    revisions += [revision_of(unit, [] if remap else bundled_records()) for unit in units]
    named = [revision.netlist.unit for revision in revisions]
    if twice := [name for name in named if named.count(name) > 1]:
        raise OptionError(f"two designs are named {twice[0]}; extract them into separate databases")
    merging.check_addition(out, [revision.netlist.name for revision in revisions])
    stimuli = [make_stimulus(each, file=file, vectors=vectors, seed=seed) for each in revisions]
    for index, design in enumerate(own):
        revisions[index] = check_design(design, stimuli[index], against_rtl=not no_confirm)
    with open_workers(jobs, scheduler) as workers:
        records = [
            extractor.extract(
                revision,
                stimulus,
                sample=None if every else sample or DEFAULT_SAMPLE,
                seed=seed,
                jobs=jobs,
                engine=engine,
                confirmed=not no_confirm,
                cluster=workers if scheduler else None,
            )
            for revision, stimulus in zip(revisions, stimuli, strict=True)
        ]
    changes = merging.add_records(out, records)
    reports = [report_of(record) for record in records]
    if as_json:
        print_json(reports)
    else:
        for report in reports:
            print_report(report)
    total = sum(len(record.signatures) for record in records)
    say(f"wrote {total:,} {'unconfirmed' if no_confirm else 'confirmed'} signatures to {out}")
    for record in records:
        if (record.info["rtl_check"] or "").startswith("not compared"):
            say(f"Those of {record.name} are confirmed on a netlist that nothing has checked.")
    if changes.replaced or changes.kept or changes.removed:
        say(f"In {out}: {_described(changes)}.")
    if own:
        where = f"--db {shlex.quote(str(out))}"
        say(f"For more: `stuckat db blocks {where}` and `stuckat db list --undetected {where}`.")
        say(
            "The database holds your netlist and your stimulus. To share signatures without them: "
            f"`stuckat db export --replay-only {where} --out DIR`."
        )
