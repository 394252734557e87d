"""Measure the cost of exact mode, which sends a model's own operands through the faulty gates.

The first measurement is the time of a faulty training step of a small GPT-2, relative to a clean
one. The second is how many multiply-adds (MACs) exact mode simulates in a second, compared with
Verilator on the same gates. The exit code is 1 if a step is slower than its target.
"""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import stuckat
from peers import serial_loop
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress
from stuckat.gates.exact.schedule import depth_first
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.signature import record_of
from timing import median_ratio, seconds

BATCH, CONTEXT, WIDTH, BLOCKS, VOCABULARY = 8, 128, 256, 4, 256
ROUNDS = 15
MAX_RATIO = 2.0  # the target for a faulty step's time, relative to a clean step's
VERILATOR_VECTORS = 4096
# A block has 4 linear layers of 3 matmuls each, and attention has 6. The output layer has 3.
MATMULS_PER_STEP = 18 * BLOCKS + 3
FAULTS = {  # The unit and the RTL stage of each fault. The target applies to the first two.
    "systolic_bf16": ("systolic_bf16", "multiply"),
    "tensor_h100_bf16": ("tensor_h100_bf16", "multiply"),
    "systolic_bf16, along a row": ("systolic_bf16", "operand_a"),
}
# For each kind of step: whether it uses autocast, and its dropout. Without dropout, torch runs
# attention as one fused kernel.
STEPS = {
    "BF16": (True, 0.1),
    "FP32": (False, 0.1),
    "BF16, fused": (True, 0.0),
    "FP32, fused": (False, 0.0),
}


def training_step(
    autocast: bool, dropout: float, width: int = WIDTH
) -> tuple[torch.nn.Module, torch.optim.Optimizer, Callable[[], None]]:
    """Build a small GPT-2, and return it with its optimizer and a function that trains one step.

    Args:
        autocast: Whether the model runs in BF16, and not in FP32.
        dropout: The probability of each of the model's dropouts.
        width: The model's width.
    """
    torch.manual_seed(0)
    sizes = {"n_embd": width, "n_layer": BLOCKS, "n_head": 4, "n_positions": CONTEXT}
    others = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    drops = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), dropout)
    model = GPT2LMHeadModel(GPT2Config.from_dict(sizes | others | drops))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    tokens = torch.randint(VOCABULARY, (BATCH, CONTEXT))

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = torch.nn.functional.cross_entropy(model(tokens).logits.mT, tokens)
        torch.autograd.backward(loss)
        optimizer.zero_grad(set_to_none=False)  # so that no step spoils the weights
        optimizer.step()

    return model, optimizer, step


def step_ratio(fault: stuckat.Signature, autocast: bool, dropout: float) -> float:
    """Divide a faulty step's time by a clean step's. Exit if the fault changed too few matmuls."""
    model, optimizer, step = training_step(autocast, dropout)
    run = stuckat.inject(model, fault, optimizer=optimizer, mode="exact")

    def faulty() -> float:
        with run:
            return seconds(step)

    for _ in range(2):  # warms up
        step()
        faulty()
    result = median_ratio(lambda: seconds(step), faulty, ROUNDS)
    hits = run.events["outcome"].to_pylist().count("hit") / (ROUNDS + 2)
    if hits < 0.8 * MATMULS_PER_STEP:
        raise SystemExit(f"{fault} changed only {hits:.0f} matmuls in a step")
    return result


def first_element(netlist: Netlist) -> Netlist:
    """Cut out the logic of a systolic array's first element. Its registers become the ports."""
    stages = (netlist.stages[netlist.stage_of[net]].name for net in netlist.flip_flops)
    registers = {
        net: name
        for net, name in zip(netlist.flip_flops, stages, strict=True)
        if "g_row[0].g_col[0]" in name
    }
    outputs = [
        netlist.fanin[net][0] for net, name in registers.items() if name.endswith("accumulator")
    ]
    gates = depth_first(netlist, outputs, list(registers))
    number = {net: index for index, net in enumerate([*registers, *gates])}
    return dataclasses.replace(
        netlist,
        kinds=("input",) * len(registers) + tuple(netlist.kinds[net] for net in gates),
        fanin=((),) * len(registers)
        + tuple(tuple(number[pin] for pin in netlist.fanin[net]) for net in gates),
        stage_of=(0,) * len(number),
        inputs=(Port(name="state", nets=tuple(range(len(registers)))),),
        outputs=(Port(name="next", nets=tuple(number[net] for net in outputs)),),
    )


def mac_rates(fault: stuckat.Signature) -> tuple[float, float]:
    """Return two rates in MACs a second on one core: exact mode's, and Verilator's.

    For exact mode, we count all the time that it adds to a matmul. For Verilator, we count only the
    simulation of the same gates, which have one stuck net and are driven from C++.
    """
    netlist = record_of(fault).netlist
    products = 1 if netlist.flip_flops else len(netlist.ports_with("a"))
    netlist = first_element(netlist) if netlist.flip_flops else netlist
    bits = np.random.default_rng(0).integers(
        0, 2, (VERILATOR_VECTORS, netlist.input_bits), np.uint8
    )
    stimulus = Stimulus([bits], width=netlist.input_bits, origin="random")
    verilator = serial_loop(
        netlist, [Fault(len(netlist) // 2, GATE_OUTPUT, 1)], stimulus, every_site=False
    )
    layer, x = torch.nn.Linear(1024, 1024).bfloat16(), torch.randn(1024, 1024).bfloat16()
    threads, run = torch.get_num_threads(), stuckat.inject(layer, fault, mode="exact")

    def best_of_three(work: Callable[[], object]) -> float:
        work()
        return min(seconds(work) for _ in range(3))

    torch.set_num_threads(1)
    ours, theirs = [], []
    with torch.no_grad():
        for _ in range(ROUNDS):
            with run:
                faulty = best_of_three(lambda: layer(x))
            ours.append(faulty - best_of_three(lambda: layer(x)))
            theirs.append(verilator()[0])
    torch.set_num_threads(threads)
    our_macs = 1024**3 / 256  # The faulty unit is one of the default chip's 256.
    their_macs = VERILATOR_VECTORS * products
    return our_macs / statistics.median(ours), their_macs / statistics.median(theirs)


def main() -> None:
    """Print both measurements, and exit with an error if a step misses its target."""
    db = stuckat.open_db()
    faults = {name: db.sample(unit, stage=stage, seed=3) for name, (unit, stage) in FAULTS.items()}
    targeted = list(faults)[:2]
    speeds = {name: mac_rates(faults[name]) for name in targeted}
    rows: list[dict[str, Any]] = [{"fault in": name} for name in faults]
    with progress("timing exact mode", len(faults) * len(STEPS)) as advance:
        for row, fault in zip(rows, faults.values(), strict=True):
            for name, settings in STEPS.items():
                row[name] = step_ratio(fault, *settings)
                advance(1)
    print(
        "\nThe time of a faulty step, relative to a clean one. "
        f"GPT-2 has {BLOCKS} blocks of width {WIDTH}, and takes {BATCH} x {CONTEXT} tokens."
    )
    print_table(rows, list(rows[0]), **dict.fromkeys(STEPS, "{:.2f}x".format))
    for name, (ours, verilator) in speeds.items():
        print(f"{name}: {ours:.1e} MACs a second on one core, {ours / verilator:,.0f}x Verilator")
    too_slow = [
        f"{row['fault in']} in {name}"
        for row in rows[:2]
        for name in STEPS
        if row[name] > MAX_RATIO
    ]
    if too_slow:
        raise SystemExit(f"slower than the target of {MAX_RATIO}x: {'; '.join(too_slow)}")


if __name__ == "__main__":
    main()
