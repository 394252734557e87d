"""Measure what replay costs on a small GPT-2, and compare it with MRFI and PyTorchFI.

Replay is the mode of injection that copies a fault's recorded errors into a tensor. MRFI and
PyTorchFI, the *peers*, are other fault injectors, and corrupt only the forward pass. Each figure is
the time of a faulty pass divided by that of a clean pass next to it, as the median of many rounds.
The exit code is 1 if replay is slower than one of its targets.
"""

import contextlib
import copy
import warnings
from typing import Any

import torch
from mrfi import MRFI, EasyConfig
from pytorchfi.core import fault_injection
from torch import Tensor, nn
from transformers import GPT2Config, GPT2Model
from transformers.pytorch_utils import Conv1D

import stuckat
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress
from timing import median_ratio, seconds

BATCH, CONTEXT, WIDTH, BLOCKS = 4, 128, 256, 4
ROUNDS, SLOW_ROUNDS = 61, 3  # A peer gets SLOW_ROUNDS if one pass takes over half a second.
SHARE = 0.01  # of the linear layers' outputs, in the case `MANY`
# The three cases: a fault that never starts, one that corrupts 16 x 16 outputs in each step, and
# one that corrupts outputs in every linear layer.
IDLE, TILE, MANY = "idle", "one tile a step", "1% of all outputs"
TARGETS = {IDLE: 1.02, TILE: 1.05, MANY: 1.3}  # the highest ratio that we aim for
REPLAY_OPTIONS: dict[str, dict[str, Any]] = {
    IDLE: {"start": 10**9},
    TILE: {"density": 1},
    MANY: {"layer": "linear", "phase": "fwd_outputs", "spread": 1, "density": SHARE},
}


class Gpt2(nn.Module):
    """A GPT-2 that takes embeddings, because PyTorchFI probes a model with random floats."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"n_embd": WIDTH, "n_layer": BLOCKS, "n_head": 4, "n_positions": CONTEXT}
        config = sizes | {"vocab_size": 2, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
        self.body = GPT2Model(GPT2Config.from_dict(config))

    def forward(self, embedded: Tensor) -> Any:
        return self.body(inputs_embeds=embedded).last_hidden_state


def replay_ratio(
    model: nn.Module, batch: Tensor, case: str, profile: str, *, training: bool
) -> float:
    """Return the time of a pass under replay, divided by that of a clean pass.

    The `inject` block is entered anew in each round, so that the clean pass runs without our hooks.

    Args:
        model: The model.
        batch: Its input.
        case: What to corrupt: `IDLE`, `TILE` or `MANY`.
        profile: Where replay takes its errors from: whole dot products ("chain"), or the bits that
            flipped in single results ("mask").
        training: Whether a pass is a whole training step, and not only the forward pass.
    """
    optimizer = torch.optim.AdamW(model.parameters(), lr=0) if training else None
    fault = stuckat.open_db().sample("fma_fp32", stage="multiply", seed=1)
    run = stuckat.inject(model, fault, optimizer=optimizer, profile=profile, **REPLAY_OPTIONS[case])

    def step() -> None:
        with torch.set_grad_enabled(training):
            output = model(batch)
        if optimizer:
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    def second_pass() -> float:
        step()  # One step can leave work for the next, so only a second step is typical.
        return seconds(step)

    def faulty() -> float:
        with run:
            return second_pass()

    result = median_ratio(second_pass, faulty, ROUNDS)
    changed = sum(run.events["elements"].to_pylist()) / ROUNDS / 2
    outputs = BATCH * CONTEXT * BLOCKS * 9 * WIDTH  # A block's linear outputs total 9 * WIDTH.
    expected = {IDLE: 0, TILE: 256, MANY: SHARE * outputs}[case]
    if not 0.5 * expected <= changed <= 1.1 * expected:
        raise SystemExit(f"{case}: {changed:.0f} elements changed in a step, not {expected:.0f}")
    return result


def with_mrfi(model: nn.Module, case: str) -> Any:
    """Return a copy of the model in which MRFI corrupts as many outputs as the case asks for."""
    first = {"module_fullname": ["body.h.0.mlp.c_fc"]}
    fault = {
        "type": "activation_out",
        "error_mode": {"method": "FloatFixedBitFlip", "bit": 10, "floattype": "float32"},
        **(first if case == TILE else {"module_type": ["Conv1D"]}),
        "selector": (
            {"method": "RandomPositionByNumber", "n": 256}
            if case == TILE
            else {"method": "RandomPositionByRate", "rate": SHARE}
        ),
    }
    return MRFI(copy.deepcopy(model), EasyConfig({"faultinject": [] if case == IDLE else [fault]}))


def with_pytorchfi(model: nn.Module, case: str) -> Any:
    """Return a copy of the model in which PyTorchFI corrupts as many outputs as the case asks."""
    probe = fault_injection(model, BATCH, [CONTEXT, WIDTH], [Conv1D], use_cuda=False)
    places = []
    for layer, (*_, columns) in enumerate(probe.get_output_size()):
        size = BATCH * CONTEXT * columns
        count = {IDLE: 0, TILE: 256 if layer == 0 else 0, MANY: int(SHARE * size)}[case]
        index = torch.unravel_index(torch.randint(size, (count,)), (BATCH, CONTEXT, columns))
        places.append(torch.stack([torch.full((count,), layer), *index]))
    layers, batch, down, across = torch.cat(places, dim=1).tolist()
    nothing, values = [None] * len(layers), [0.0] * len(layers)
    faulty = probe.declare_neuron_fi(
        layer_num=layers, batch=batch, dim1=down, dim2=across, dim3=nothing, value=values
    )
    faulty.register_forward_pre_hook(lambda *_: probe.reset_current_layer())
    return faulty


@torch.no_grad()
def peer_ratio(model: nn.Module, batch: Tensor, case: str, faulty: Any) -> float:
    """Return the time of a peer's faulty forward pass, divided by that of a clean one."""
    if torch.equal(faulty(batch), model(batch)) != (case == IDLE):
        raise SystemExit(f"{case}: a peer did not corrupt the model as it was told to")
    rounds = SLOW_ROUNDS if seconds(lambda: faulty(batch)) > 0.5 else ROUNDS
    return median_ratio(
        lambda: seconds(lambda: model(batch)), lambda: seconds(lambda: faulty(batch)), rounds
    )


def main() -> None:
    """Print the ratio for each case, and exit with an error if replay misses a target."""
    warnings.filterwarnings("ignore", "the fault")  # The idle fault warns that it did nothing.
    torch.manual_seed(0)
    model, batch = Gpt2().eval(), torch.randn(BATCH, CONTEXT, WIDTH)
    rows: list[dict[str, Any]] = []
    with progress("timing injection", len(TARGETS)) as advance:
        for case in TARGETS:
            with contextlib.redirect_stdout(None):
                peers = {"MRFI": with_mrfi(model, case), "PyTorchFI": with_pytorchfi(model, case)}
            rows.append(
                {
                    "case": case,
                    **{
                        f"{profile}, {kind}": replay_ratio(
                            model, batch, case, profile, training=training
                        )
                        for profile in ("chain", "mask")
                        for kind, training in (("training", True), ("forward", False))
                    },
                    **{name: peer_ratio(model, batch, case, peer) for name, peer in peers.items()},
                }
            )
            advance(1)
    print(
        "\nThe time of a faulty pass, relative to a clean one. "
        f"GPT-2 has {BLOCKS} blocks of width {WIDTH}, and takes {BATCH} x {CONTEXT} tokens."
    )
    title, *columns = rows[0]
    print_table(rows, [title, *columns], **dict.fromkeys(columns, "{:.3f}x".format))
    worst = {row[title]: max(row[name] for name in columns[:4]) for row in rows}
    missed = [
        f"'{case}' is slower than the target of {target}x"
        for case, target in TARGETS.items()
        if worst[case] > target
    ]
    if missed:
        raise SystemExit("; ".join(missed))


if __name__ == "__main__":
    main()
