"""`stuckat atpg`, which writes test vectors for a design and proves its other faults untestable."""

import csv
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stuckat.cli import options
from stuckat.cli.designs import design_options, load_designs
from stuckat.cli.output import print_json, print_table
from stuckat.cli.startup import prepare_for_tables
from stuckat.core.errors import OptionError
from stuckat.core.files.outputs import FileKind, OutputFile, csv_header
from stuckat.gates.atpg.limits import DEFAULT_CONFLICTS
from stuckat.gates.netlist.fault_models import FaultModel

if TYPE_CHECKING:
    from stuckat.gates.atpg.generation import Tests
    from stuckat.gates.netlist.faults import FaultList
    from stuckat.gates.netlist.graph import Netlist

# A prefix keeps spreadsheets from taking hex for numbers. Its capital X tells our file from a
# stimulus that the user wrote, which has the same columns and must not be replaced.
_PREFIX = "0X"
_LABELS = ["id", "instance", "source"]
_VERDICT_COLUMNS = [*_LABELS, "net", "verdict", "vector"]
_ENHANCED, _ON_CAPTURE = "enhanced-scan", "launch-on-capture"
# How a scan chain applies a pair of vectors, with what a user should know about the result.
_SCHEMES = {
    _ENHANCED: "The tests need enhanced scan, which loads any two states in a row.",
    _ON_CAPTURE: "The tests are for launch-on-capture. Each takes two rows, and the second row's "
    "scan_in is the state that the first row leaves.",
}


def _holds_our_vectors(path: Path) -> bool:
    with path.open(encoding="utf-8") as file:
        row = re.compile(rf"{_PREFIX}[0-9a-f]+(,{_PREFIX}[0-9a-f]+)*\n")
        file.readline()
        return {bool(row.fullmatch(line)) for line in file} == {True}


_VECTORS = FileKind("a file of vectors from `stuckat atpg`", _holds_our_vectors)
_VERDICTS = FileKind(
    "a file of verdicts from `stuckat atpg`", lambda path: csv_header(path) == _VERDICT_COLUMNS
)


def _write_verdicts(path: Path, netlist: "Netlist", faults: "FaultList", tests: "Tests") -> None:
    from stuckat.core.files.tables import escape_formula
    from stuckat.signatures_db.storage.record import fault_labels

    labels = fault_labels(netlist, faults, faults.collapsed)
    columns = [map(escape_formula, labels[name].to_pylist()) for name in _LABELS]
    names = netlist.names or ("",) * len(netlist)
    columns.append(map(escape_formula, (names[net] for net in faults.nets(faults.collapsed))))
    vectors = ["" if index < 0 else index for index in tests.vector_of.tolist()]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_VERDICT_COLUMNS)
        writer.writerows(zip(*columns, tests.verdicts, vectors, strict=True))


def _scheme_for(design: "Netlist", model: FaultModel, scheme: str | None) -> str | None:
    """Check the value of --scheme against a design, and return the scheme to use, if any."""
    has_state = bool(design.flip_flops)
    if scheme and not model.has_memory:
        raise OptionError(
            f"--scheme says how a pair of vectors is applied, and a {model} fault needs only one; "
            "leave it out, or give --fault-model transition"
        )
    if scheme and not has_state:
        raise OptionError(f"{design.unit} has no flip-flops to scan; leave out --scheme")
    if scheme == _ON_CAPTURE and design.clock is not None:
        raise OptionError(
            f"{design.unit} has clock gates, latches or both clock edges, and {_ON_CAPTURE} takes "
            "only plain flip-flops; leave out --scheme to use enhanced scan"
        )
    return (scheme or _ENHANCED) if has_state and model.has_memory else None


def _load_netlist(
    names: tuple[str, ...],
    settings: dict[str, Any],
    *,
    model: FaultModel,
    scan: bool,
    scheme: str | None,
    seed: int,
    confirm: bool,
) -> tuple["Netlist", str | None]:
    """Load the netlist that `stuckat extract` would simulate, and check it as that command does.

    Returns:
        The netlist, and the scheme by which pairs of vectors are scanned into it, if they are.
    """
    from stuckat.core.workers.progress import print_status
    from stuckat.extractor.preparation import StimulusOptions, drive
    from stuckat.extractor.revisions import bundled_netlists, revision_of
    from stuckat.gates.atpg.generation import check_unclocked

    units, user_designs = load_designs(names, settings)
    if len(units) + len(user_designs) > 1:
        raise OptionError("atpg takes one design: a unit, a file of gates, or Verilog files")
    inputs = StimulusOptions(scan=scan, seed=seed)
    design = user_designs[0].revision if user_designs else revision_of(units[0], bundled_netlists())
    scheme, revision = _scheme_for(design.netlist, model, scheme), inputs.simulated(design)
    check_unclocked(revision.netlist)
    if user_designs and user_designs[0].mapped:
        revision = drive(user_designs[0], revision, inputs).checked(against_rtl=confirm)
        for note in revision.notes:
            print_status(f"{revision.netlist.unit}: {note}")
    return revision.netlist, scheme


@click.command()
@click.argument("names", metavar="DESIGN", nargs=-1)
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="VECTORS.csv",
    help="Write the vectors to this file, which `extract` and `simulate` take as --stimulus.",
)
@click.option(
    "--verdicts",
    type=click.Path(dir_okay=False, path_type=Path),
    callback=lambda _context, _option, path: path and OutputFile(path, _VERDICTS, True),
    metavar="VERDICTS.csv",
    help="Also write each fault's ID, source line, net, verdict and vector to this file.",
)
@options.fault_model
@click.option(
    "--scan",
    is_flag=True,
    help="Treat flip-flops as inputs and outputs, as a scan chain does. A clocked design needs it.",
)
@click.option(
    "--scheme",
    type=click.Choice(list(_SCHEMES), case_sensitive=False),
    help="With --scan, how the two vectors of a transition test get their states. Enhanced scan "
    "loads both. Launch-on-capture loads the first, and a clock edge makes the second.  "
    f"[default: {_ENHANCED}]",
)
@click.option(
    "--conflicts",
    type=click.IntRange(1, 10**9),
    default=DEFAULT_CONFLICTS,
    show_default=True,
    metavar="N",
    help="Give up on a fault when a call of the SAT solver reaches this many conflicts.",
)
@click.option(
    "--time-limit",
    type=click.IntRange(1, 10**9),
    default=3600,
    show_default=True,
    metavar="SECONDS",
    help="Stop searching and compacting after this long. Undecided faults count as aborted.",
)
@click.option(
    "--compact/--no-compact",
    default=True,
    show_default=True,
    help="Spend time on making the vectors few.",
)
@click.option(
    "--no-confirm", is_flag=True, help="Do not compare the netlist with your RTL in Verilator."
)
@options.jobs
@options.seed
@options.as_json
@design_options
@options.force
def atpg(
    names: tuple[str, ...],
    out: Path,
    verdicts: OutputFile | None,
    model: FaultModel,
    scan: bool,
    scheme: str | None,
    conflicts: int,
    time_limit: int,
    compact: bool,
    no_confirm: bool,
    jobs: int,
    seed: int,
    as_json: bool,
    **design_settings: Any,
) -> None:
    """Find a test for each fault, or prove that it has none.

    DESIGN is a built-in unit, a file of gates such as a .bench circuit, or one or more Verilog
    files. The command counts the collapsed faults that its vectors detect at any output, those
    that a SAT solver has proved untestable, and those on which it gave up (aborted).

    A stuck-at or transient fault needs one vector. A transition fault needs two in a row, so keep
    those vectors in their order.

    \b
    Examples:
      stuckat atpg fma_bf16 --out tests.csv
      stuckat atpg cpu.v --scan --out tests.csv --verdicts faults.csv
      stuckat atpg fma_bf16 --fault-model transition --out pairs.csv
    """
    prepare_for_tables()
    from stuckat.core.extras import require_extra
    from stuckat.core.workers.progress import print_status
    from stuckat.gates.atpg.generation import Verdict, generate_tests
    from stuckat.gates.netlist.faults import FaultList
    from stuckat.gates.simulate.vector_csv import write_chunks

    require_extra("rtl", "pysat")
    vectors = OutputFile(out, _VECTORS, named_by_user=True)
    vectors.check()
    if verdicts:
        if verdicts.path.resolve() == out.resolve():
            raise OptionError(f"--out and --verdicts both name {out}; give two files")
        verdicts.check()
    netlist, scheme = _load_netlist(
        names,
        design_settings,
        model=model,
        scan=scan,
        scheme=scheme,
        seed=seed,
        confirm=not no_confirm,
    )
    faults = FaultList(netlist, model)
    tests = generate_tests(
        netlist,
        faults.faults(faults.collapsed),
        seed=seed,
        jobs=jobs,
        conflicts=conflicts,
        time_limit=time_limit,
        compact=compact,
        launch_on_capture=scheme == _ON_CAPTURE,
    )
    with vectors.draft() as draft:
        with draft.open("w", encoding="utf-8", newline="") as file:
            write_chunks(file, netlist.inputs, [tests.vectors], prefix=_PREFIX)
        if verdicts:
            with verdicts.draft() as verdicts_draft:
                _write_verdicts(verdicts_draft, netlist, faults, tests)

    counts = {verdict.value: tests.verdicts.count(verdict) for verdict in Verdict}
    report = {"faults": len(tests.verdicts), **counts, "vectors": len(tests.vectors)}
    if as_json:
        print_json(report)
    else:
        print_table([{"unit": netlist.name, **report}], ["unit", *report])
    print_status(f"wrote the vectors to {out}")
    if scheme:
        print_status(_SCHEMES[scheme])
    if tests.timed_out:
        print_status(
            f"The time limit of {time_limit:,} s was reached, so another run may give another "
            "result. Raise --time-limit to finish."
        )
    elif counts[Verdict.ABORTED]:
        print_status(
            "An aborted fault may or may not have a test. Raise --conflicts to decide more."
        )
