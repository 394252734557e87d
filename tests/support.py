"""Helpers that the tests share: builders of designs and stimuli, and a naive simulator.

The simulator, `naive_outputs`, is the oracle for the fast engine. It evaluates one gate at a time,
and shares no code with that engine.
"""

import dataclasses
import functools
import operator
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from stuckat.cli.main import main
from stuckat.extractor.revisions import Revision, revision_of
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.gates.netlist.fault_models import FAULT_TYPES, STUCK_AT
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, FaultList
from stuckat.gates.netlist.graph import Netlist, Port, Stage
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.database import bundled_records

ROOT = Path(__file__).resolve().parent.parent
SMALL = {
    "systolic_e5m2": {"Rows": 2, "Cols": 2},
    "cache_secded": {"Ways": 2, "Sets": 4, "DataBits": 32, "TagBits": 3},
    "regfile": {"Registers": 4},
}
_COMBINE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


def outside_data(name):
    """Give the folder of a data set that the repository does not hold, or skip the test."""
    folder = Path(os.environ.get("STUCKAT_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not folder.is_dir():
        pytest.skip(f"the outside data set {name!r} is absent; set STUCKAT_TEST_DATA")
    return folder


def quick_only_for(cases, is_quick):
    """Mark a parametrised test as slow in all of its `cases` but those that `is_quick` accepts."""
    return [pytest.param(case, marks=() if is_quick(case) else pytest.mark.slow) for case in cases]


def run(*arguments):
    """Run a stuckat command in this process."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def torchrun(folder):
    """Give the command and the environment that start two ranks on the CPU."""
    # Files stand in for torchrun's TCP store, which would listen on every interface.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    return [*command, f"--rdzv-endpoint={folder}/meeting"], os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


def netlist_of(unit):
    return revision_of(built_in_unit(unit), bundled_records()).netlist


def user_revision(netlist):
    return Revision(
        netlist=netlist,
        family="user",
        parameters={},
        clock=None,
        source_digest="",
        mapped_by="test",
    )


def stimulus_for(unit, **options):
    return make_stimulus(revision_of(built_in_unit(unit), bundled_records()), **options)


def resized(unit, **parameters):
    """Give a built-in unit with other parameters, and with ports of the sizes that those imply."""
    design = built_in_unit(unit)
    parameters = {**design.parameters, **(parameters or SMALL[unit])}
    counts = {"a_i": "Rows", "b_i": "Cols", "y_o": "Cols"} if design.family == "systolic" else {}

    def buses(side):
        return tuple(
            dataclasses.replace(bus, columns=bus.columns[: parameters[counts[bus.port]]])
            if bus.port in counts
            else bus
            for bus in side
        )

    return dataclasses.replace(
        design, parameters=parameters, inputs=buses(design.inputs), outputs=buses(design.outputs)
    )


def edited(design, folder, file, old, new):
    """Copy a design's sources into `folder`, and replace `old` with `new` in one of the files."""
    folder.mkdir(exist_ok=True)
    sources = tuple(Path(shutil.copy(source, folder)) for source in design.sources)
    text = (folder / file).read_text()
    assert old in text
    (folder / file).write_text(text.replace(old, new))
    return dataclasses.replace(design, sources=sources)


def make_netlist(inputs, gates, outputs, *, input_ports=None, output_ports=None):
    """Build a netlist from (kind, pins...) tuples. The gates are numbered after the inputs."""
    kinds = ("input",) * inputs + tuple(gate[0] for gate in gates)
    return Netlist(
        unit="toy",
        kinds=kinds,
        fanin=((),) * inputs + tuple(tuple(gate[1:]) for gate in gates),
        stage_of=(0,) * len(kinds),
        stages=(Stage(name="all"),),
        inputs=input_ports or (Port(name="x", nets=tuple(range(inputs))),),
        outputs=output_ports or (Port(name="y", nets=tuple(outputs)),),
    )


def random_netlist(seed, *, clocked, size=25, plain=0):
    """Build a random netlist, with wide gates, constants, unused nets and repeated pins.

    Its inputs include a row number of two bits. Its outputs, which may share nets, are two E5M2
    results, a status bit and an alarm. If `plain` is given, that many bits without a format take
    the place of the results. Three of them come before the status bit, and the rest come last.
    """
    rng = random.Random(seed)
    inputs, gates = 6, []
    kinds = ["and", "nand", "or", "nor", "xor", "xnor"] * 3 + ["not", "buf", "zero", "one"]
    for net in range(inputs, inputs + size):
        kind = "dff" if clocked and net % 5 == 2 else rng.choice(kinds)
        pins = {"not": 1, "buf": 1, "dff": 1, "zero": 0, "one": 0}.get(kind, rng.choice([2, 2, 4]))
        low, high = (0, inputs + size) if kind == "dff" else (max(0, net - 9), net)
        gates.append((kind, *(rng.randrange(low, high) for _ in range(pins))))
    nets = [rng.randrange(inputs + size) for _ in range(18)]
    flags = (
        Port(name="status", nets=(nets[16],)),
        Port(name="alarm", nets=(nets[17],), role="alarm"),
    )
    outputs = (Port(name="y", nets=tuple(nets[:16]), role="result", format="e5m2"), *flags)
    if plain:
        more = tuple(rng.randrange(inputs + size) for _ in range(plain - 3))
        outputs = (
            Port(name="low", nets=tuple(nets[:3]), role="data"),
            *flags,
            Port(name="high", nets=more, role="data"),
        )
    return make_netlist(
        inputs,
        gates,
        nets,
        input_ports=(Port(name="row", nets=(0, 1), role="row"), Port(name="x", nets=(2, 3, 4, 5))),
        output_ports=outputs,
    )


def random_bits(seed, vectors, width):
    return np.random.default_rng(seed).integers(0, 2, (vectors, width), dtype=np.uint8)


def stimulus_of(bits):
    return Stimulus([bits], width=bits.shape[1], origin="test")


def every_fault(netlist, model=STUCK_AT):
    listed = FaultList(netlist, model)
    return listed.faults(np.arange(len(listed)))


def _settle(netlist, inputs, state, fault, at_site):
    """Evaluate every gate once, and give the outputs and the flip-flops' next state."""

    def seen(gate, pin, value):
        return at_site(value) if fault and (fault.gate, fault.pin) == (gate, pin) else value

    values = []
    for net, (kind, nets) in enumerate(zip(netlist.kinds, netlist.fanin, strict=True)):
        if kind == "input":
            value = inputs[net]
        elif kind == "dff":
            value = state.get(net, 0)
        elif kind in ("zero", "one"):
            value = inputs[0] * 0 + (kind == "one")
        else:
            pins = [seen(net, pin, values[source]) for pin, source in enumerate(nets)]
            plain = {"nand": "and", "nor": "or", "xnor": "xor", "not": "buf"}.get(kind, kind)
            value = functools.reduce(_COMBINE.get(plain), pins) ^ (plain != kind)
        values.append(seen(net, GATE_OUTPUT, value))
    outputs = [seen(bit, OUTPUT_PORT, values[net]) for bit, net in enumerate(netlist.output_nets)]
    return outputs, {net: seen(net, 0, values[netlist.fanin[net][0]]) for net in netlist.flip_flops}


# What a faulty site shows. These are the textbook's formulas, and not the product's truth tables.
_SHOWS = {
    "sa0": lambda now, before: now & 0,
    "sa1": lambda now, before: now | 1,
    "str": lambda now, before: now & before,
    "stf": lambda now, before: now | before,
    "flip": lambda now, before: now ^ 1,
}


def naive_run(netlist, bits, fault=None, acts=None):
    """Simulate a netlist with plain flip-flops, gate by gate. Each row of `bits` is one cycle.

    `acts` marks the cycles in which the fault acts. By default that is its own cycle if it has one,
    and otherwise all. Returns each cycle's outputs, and the state that each cycle leaves.
    """
    shows = fault and _SHOWS[FAULT_TYPES[fault.type].suffix]
    if acts is None:
        acts = np.full(len(bits), True)
        if fault and fault.cycle >= 0:
            acts = np.arange(len(bits)) == fault.cycle
    if not netlist.flip_flops:

        def in_all_vectors(now):
            return np.where(acts, shows(now, np.concatenate([now[:1], now[:-1]])), now)

        outputs, _ = _settle(netlist, bits.T, {}, fault, in_all_vectors)
        return np.array(outputs, np.uint8).T, [{}] * len(bits)
    rows, states, driven = [], [{}], []

    def in_this_cycle(now):
        driven.append(now)
        return shows(now, driven[-2:][0]) if acts[len(rows)] else now

    for vector in bits.tolist():
        outputs, state = _settle(netlist, vector, states[-1], fault, in_this_cycle)
        rows.append(outputs)
        states.append(state)
    return np.array(rows, np.uint8), states[1:]


def naive_outputs(netlist, bits, fault=None, acts=None):
    """Return only the outputs of `naive_run`."""
    return naive_run(netlist, bits, fault, acts)[0]


def numbers(bits):
    """Read each row of bits as an integer, with the least significant bit first."""
    return [sum(int(bit) << place for place, bit in enumerate(row)) for row in bits]
