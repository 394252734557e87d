"""Faults, small models and a training loop that the injector's tests share.

Many tests need a fault whose effect can be written down exactly. There are two:

- In replay, which writes errors directly into tensors, `SIGN` with the options `EVERYWHERE` negates
  a whole FP32 tensor.
- In exact mode, which sends operands through faulty gates, `UNSIGNED` makes every matmul `A @ B`
  compute `|A| @ B`.
"""

import contextlib
import functools
from collections import Counter

import pyarrow.compute as pc
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stuckat
from stuckat.injector.faults import look_up
from stuckat.signatures_db.database import current_units

DB = stuckat.open_db()
PHASES = ("fwd_outputs", "bwd_grad_inputs", "bwd_grad_weights")
SIGN = stuckat.BitFlip([31])  # flips the sign of an FP32 value
EVERYWHERE = {"spread": 1, "density": 1}  # makes replay corrupt every element of every chosen layer


def find(unit, condition):
    """Among a unit's signatures that meet a condition, return the one that is most often wrong."""
    table = current_units(DB)[unit].signatures.filter(condition)
    return DB.signature(table.sort_by([("activation", "descending")])["id"][0].as_py())


def _only_in_the_mantissa():
    """Return the most active BF16 FMA fault that never flips the sign or the exponent."""
    rows = DB.signatures.filter(pc.field("unit") == "fma_bf16").to_pylist()
    # `rises` and `falls` count the flips of each bit. BF16's exponent starts at bit 7.
    mild = [row for row in rows if not any(row["rises"][7:] + row["falls"][7:])]
    return DB.signature(max(mild, key=lambda row: row["activation"])["id"])


MILD = _only_in_the_mantissa()  # a real fault that acts often, but never crashes a run
replay = functools.partial(stuckat.inject, mode="replay")


def fault_on(unit, port, bit, stuck_at):
    """Return the ID of the fault that holds one bit of an input port at `stuck_at`."""
    netlist = current_units(DB)[unit].netlist
    net = next(found for found in netlist.inputs if found.name == port).nets[bit]
    return f"{netlist.name}.n{net}.sa{stuck_at}"


# Options for `inject`. The chip has a single unit, and the sign bit of its input `a` is stuck at 0.
UNSIGNED = {
    "fault": fault_on("fma_fp32", "a", 31, 0),
    "mode": "exact",
    "chip": stuckat.Chip(1, 1, 1),
}

# The same, but the sign bit is inverted for one operation, which negates one product.
ONE_NEGATED = UNSIGNED | {"fault": look_up(UNSIGNED["fault"].replace(".sa0", ".flip"), DB, None)}


class Calling(nn.Module):
    """A module without weights that calls a function, so that `inject` can be used on it."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def on_chip(function, fault, *args, **options):
    """Call a function with a fault in exact mode, and return its result and the events."""
    model = Calling(function)
    with stuckat.inject(model, fault, **{"mode": "exact"} | options) as run:
        return model(*args), run.events


def whole_numbers(*shape, seed=0):
    """Return a tensor of small whole numbers, whose sums of products are exact in any order."""
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(seed)).float()


def filled(model):
    """Set a model's parameters to small whole numbers, and return the model."""
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(whole_numbers(*parameter.shape, seed=seed + 10))
    return model


def passthrough(size, dtype=torch.float32):
    """Return a frozen linear layer whose output equals its input."""
    layer = nn.Linear(size, size, bias=False, dtype=dtype).requires_grad_(False)
    layer.weight.copy_(torch.eye(size))
    return layer


def gpt2(device="cpu", **settings):
    """Return a tiny GPT-2 with two blocks, and with the same weights each time."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False, **settings)
    return GPT2LMHeadModel(config).to(device)


def checkpointed(model, reentrant=False):
    """Put each block of a GPT-2 under activation checkpointing, and return the model."""
    for block in model.transformer.h:
        block.forward = lambda x, *rest, run=block.forward, **more: checkpoint(
            lambda x: run(x, *rest, **more), x, use_reentrant=reentrant
        )
    return model


def loss_of(model, step):
    """Return a language model's loss on random tokens, which depend only on the step."""
    tokens = torch.randint(50, (3, 12), generator=torch.Generator().manual_seed(step))
    tokens = tokens.to(next(model.parameters()).device)
    return model(tokens, labels=tokens).loss


def train(fault=None, *, model=None, steps=range(6), micro_batches=1, **options):
    """Train a model, by default `gpt2()`, and pass the fault and the other options to `inject`.

    Returns:
        The losses, the events (None without a fault), and all the final weights as one list.
    """
    model = model or gpt2()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = fault and stuckat.inject(model, fault, optimizer=optimizer, **options)
    losses = []
    with run or contextlib.nullcontext():
        for step in steps:
            for part in range(micro_batches):
                loss = loss_of(model, step + 100 * part)
                loss.backward()
                losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
    return losses, run and run.events, nn.utils.parameters_to_vector(model.parameters()).tolist()


train_replayed = functools.partial(train, mode="replay")


def llama(device="cpu", **settings):
    """Return a tiny Llama with two blocks, and with the same weights each time."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes | heads | settings, use_cache=False)).to(device)


def labels_of(events, *more):
    """Count the events by their step, layer and phase, and by any `more` columns."""
    columns = ["step", "layer", "phase", *more]
    return Counter(tuple(row.values()) for row in events.select(columns).to_pylist())
