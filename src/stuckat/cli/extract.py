"""`stuckat extract`, which simulates the faults of designs and stores their signatures.

A signature records the errors that one fault causes. The command loads the designs, has
`extractor/preparation.py` make input vectors (a stimulus) for each, and hands both to
`extractor/extract.py`. It then adds the results to a database, and prints a report on each design.
It checks its options and its destination first, because the simulation can take minutes.
"""

import contextlib
import dataclasses
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.designs import design_options, load_designs
from stuckat.cli.output import print_json
from stuckat.cli.startup import prepare_for_tables
from stuckat.core.errors import OptionError, join_names
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel

if TYPE_CHECKING:
    from stuckat.core.workers.cluster import Workers
    from stuckat.extractor.extract import EngineName
    from stuckat.extractor.user_design.loading import UserDesign
    from stuckat.gates.hdl.built_in_units import BuiltInDesign
    from stuckat.signatures_db.storage.merging import Changes

DEFAULT_SAMPLE = 2000
MAX_STRIKES = 100_000
LOW_COVERAGE = 0.7  # Random inputs expose more of a plain datapath's faults than this.


def _describe_changes(changes: "Changes") -> str:
    """Say what became of a database's units, as in "added A; kept B, C"."""
    groups = dataclasses.asdict(changes)
    return "; ".join(f"{verb} {join_names(names)}" for verb, names in groups.items() if names)


def _open_cluster(
    jobs: int, scheduler: str | None
) -> contextlib.AbstractContextManager["Workers | None"]:
    """Connect to the cluster at `scheduler`. Without one, its slow imports are avoided."""
    if not scheduler:
        return contextlib.nullcontext()
    from stuckat.core.workers.cluster import open_workers

    return open_workers(jobs, scheduler)


def _low_coverage_advice(unit: str, coverage: float, *, proved: bool) -> str:
    advice = (
        f"Random inputs exposed only {coverage:.1%} of the faults of {unit}, so the figures say "
        "little about the rest. To drive it as your own testbench does, record a waveform and give "
        "--stimulus RUN.vcd."
    )
    return advice if proved else f"{advice} To find the faults that no input exposes, give --prove."


@click.command()
@click.argument("names", metavar="DESIGN...", nargs=-1)
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DB",
    help="Write to this new folder, or add to this database. If the database already has a unit of "
    "the same name, its faults of the same model are replaced.",
)
@options.force
@options.fault_model
@click.option(
    "--all",
    "all_faults",
    is_flag=True,
    help="Simulate all faults, instead of a sample. Equivalent faults are still simulated once.",
)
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
    help="Use N random vectors or, with --stimulus, the first N vectors of that file.",
)
@click.option(
    "--stimulus",
    "file",
    type=options.stimulus_file,
    help="Take the inputs from this file: a VCD or FST waveform of your testbench, a model's "
    "operands from stuckat.record, or a CSV of vectors.  [default: operands from GPT-2's training "
    "for floating-point inputs, and random bits for the others]",
)
@options.scope
@options.scan
@click.option(
    "--prove",
    is_flag=True,
    help="Seek a test for each fault that the stimulus left masked, with a SAT solver, and mark "
    "those that no input can expose as untestable.",
)
@click.option(
    "--alarm-window",
    type=click.IntRange(0),
    default=0,
    metavar="CYCLES",
    help="Count an error as detected if the design raises its alarm at most this many cycles "
    "later. An error whose window runs past the stimulus is undecided, and not silent.  "
    "[default: 0]",
)
@click.option(
    "--strikes",
    type=click.IntRange(1, MAX_STRIKES),
    metavar="N",
    help="For transient faults in a clocked design: strike each site in N cycles, one at a time. "
    "Without a clock, every vector is a strike.  [default: 32]",
)
@click.option(
    "--horizon",
    type=click.IntRange(1),
    metavar="CYCLES",
    help="Follow each of those strikes for this many cycles. An error that is still hidden in the "
    "state then counts as latent.  [default: 1,024 plus the alarm window, and at most half of the "
    "stimulus]",
)
@options.engine
@click.option(
    "--no-confirm",
    is_flag=True,
    help="Skip the checks in Verilator. The signatures are then marked as unconfirmed.",
)
@click.option(
    "--remap",
    is_flag=True,
    help="Map a built-in unit to gates again with Yosys, instead of using its bundled netlist.",
)
@options.jobs
@options.scheduler
@options.seed
@options.as_json
@design_options
def extract(
    names: tuple[str, ...],
    out: Path,
    model: FaultModel,
    all_faults: bool,
    sample: int | None,
    vectors: int | None,
    file: Path | None,
    scope: str | None,
    scan: bool,
    prove: bool,
    alarm_window: int,
    strikes: int | None,
    horizon: int | None,
    engine: "EngineName",
    no_confirm: bool,
    remap: bool,
    jobs: int,
    scheduler: str | None,
    seed: int,
    as_json: bool,
    **design_settings: Any,
) -> None:
    """Simulate the faults of designs, and write their signatures to a database.

    A DESIGN is a built-in unit, a .bench circuit, or a set of Verilog and SystemVerilog files. The
    command prints each design's fault coverage, and the blocks that cause most silent errors.

    A signature records the errors that one fault causes, with up to three witnesses: input vectors
    that expose the fault. Verilator confirms the signature by running those with the fault
    injected. If Verilator gives other outputs for any, nothing is written and the exit status is 1.

    \b
    Examples:
      stuckat extract fma_bf16 --all --out my_db
      stuckat extract cache_secded --fault-model transient --out my_db
      stuckat extract alu.sv adder.sv -G Width=16 --tie test_i=0 --out my_db
      stuckat extract cpu.v --stimulus run.vcd --scope tb.dut --out my_db
    """
    prepare_for_tables()
    from stuckat.cli.report import design_report, print_report
    from stuckat.core.extras import require_extra
    from stuckat.core.workers.progress import print_status
    from stuckat.extractor import extract as extractor
    from stuckat.extractor.preparation import StimulusOptions, drive
    from stuckat.extractor.revisions import bundled_netlists, revision_of
    from stuckat.extractor.stimulus.selection import is_generated
    from stuckat.signatures_db.storage import folder, merging

    if all_faults and sample is not None:
        raise OptionError("--all and --sample exclude each other; give one")
    if scheduler and engine != "fast":
        raise OptionError("a cluster runs only the fast engine; leave out --engine or --scheduler")
    if out.resolve() == folder.BUNDLED:
        raise OptionError(f"{out} is the bundled database; `make rtl` regenerates it")
    if (strikes or horizon) and model.is_permanent:
        raise OptionError("--strikes and --horizon are for --fault-model transient; add that")
    if prove:
        require_extra("rtl", "pysat")
    if scan and alarm_window:
        raise OptionError(
            "a scan view has no alarm and no clock; leave out --scan or --alarm-window"
        )
    inputs = StimulusOptions(file=file, scope=scope, vectors=vectors, seed=seed, scan=scan)
    merging.check_addition(out)
    units, user_designs = load_designs(names, design_settings)
    revisions = [design.revision for design in user_designs]
    frozen = bundled_netlists() if units and not remap else []
    revisions += [revision_of(unit, frozen) for unit in units]
    revisions = [inputs.simulated(revision) for revision in revisions]
    unit_names = [revision.netlist.unit for revision in revisions]
    for name in unit_names:
        if unit_names.count(name) > 1:
            raise OptionError(f"two designs are named {name}; extract them into separate databases")
    if (strikes or horizon) and not any(revision.netlist.flip_flops for revision in revisions):
        raise OptionError(
            f"without a clock, as in {unit_names[0]}, every vector is a strike that lasts one "
            "cycle; leave out --strikes and --horizon"
        )
    merging.check_addition(out, [revision.netlist.name for revision in revisions], model)
    sources: list[UserDesign | BuiltInDesign] = [*user_designs, *units]
    designs = [
        drive(source, revision, inputs) for source, revision in zip(sources, revisions, strict=True)
    ]
    stimuli = [design.stimulus for design in designs]
    revisions = [design.checked(against_rtl=not no_confirm) for design in designs]
    with _open_cluster(jobs, scheduler) as cluster:
        records = [
            extractor.extract(
                revision,
                stimulus,
                sample=None if all_faults else sample or DEFAULT_SAMPLE,
                seed=seed,
                jobs=jobs,
                engine=engine,
                confirmed=not no_confirm,
                cluster=cluster,
                alarm_window=alarm_window,
                model=model,
                strikes=strikes,
                horizon=horizon,
            )
            for revision, stimulus in zip(revisions, stimuli, strict=True)
        ]
    if prove:
        from stuckat.extractor import proofs

        records = [proofs.prove(record, unsampled=False, jobs=jobs) for record in records]
    changes = merging.add_records(out, records)
    reports = [design_report(record) for record in records]
    if as_json:
        print_json(reports)
    else:
        for report in reports:
            print_report(report)
    total = sum(len(record.signatures) for record in records)
    print_status(
        f"wrote {total:,} {'unconfirmed' if no_confirm else 'confirmed'} signatures to {out}"
    )
    for record in records:
        if (record.info["rtl_check"] or "").startswith("not compared"):
            print_status(
                f"The signatures of {record.name} are confirmed on its netlist, but that netlist "
                "was not compared with the RTL."
            )
    # Most strikes are masked on any stimulus, so their coverage says nothing about this one.
    judges_stimulus = model.is_permanent and not scan
    for report, stimulus in zip(reports[: len(user_designs)], stimuli, strict=False):
        if judges_stimulus and is_generated(stimulus) and report["coverage"] < LOW_COVERAGE:
            print_status(_low_coverage_advice(report["unit"], report["coverage"], proved=prove))
    if changes.replaced or changes.kept or changes.removed:
        print_status(f"In {out}: {_describe_changes(changes)}.")
    for key in changes.outdated:
        print_status(
            f"{key} is of another netlist than the one that was just extracted. To compare the "
            "fault models, extract it again."
        )
    if user_designs:
        db_option = f"--db {shlex.quote(str(out))}"
        view = db_option if model is STUCK_AT else f"--fault-model {model} {db_option}"
        print_status(f"To rank all the blocks, run `stuckat db blocks {view}`.")
        print_status(f"To list the undetected faults, run `stuckat db list --undetected {view}`.")
        print_status(
            "The database holds your netlist and your stimulus. To share its signatures without "
            f"them, run `stuckat db export --replay-only {db_option} --out DIR`."
        )
