"""A fault site that the first release saved still corrupts the same layers, phases and tiles.

Replay draws those from the site's seed. The oracle is `samples/1/draws.json`, which holds that
release's draws for four models.
"""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import stuckat
from rigs import gpt2, llama, loss_of

FIRST_RELEASE = Path(__file__).with_name("samples") / "1"
SITE = {
    "kind": "fault site",
    "version": 1,
    "fault": {"signature": "fma_bf16.9ee4f1.n1246.sa1"},
    "seed": 11,
    "density": 0.25,
    "profile": "mask",
    "mode": "replay",
}


def vision():
    """Return a model with convolutions, a batch norm and one of torch's transformer layers."""
    encoder = nn.TransformerEncoderLayer(40, 2, 48, batch_first=True)
    return nn.Sequential(
        nn.Conv2d(3, 20, 3), nn.BatchNorm2d(20), nn.Conv2d(20, 24, 1), nn.Flatten(2), encoder
    )


# For each model: a function that builds it, and one that computes its loss in a step.
MODELS = {
    "gpt2": (gpt2, loss_of),
    "gpt2, eager attention": (lambda: gpt2(attn_implementation="eager"), loss_of),
    "llama": (lambda: llama(num_key_value_heads=4), loss_of),
    "vision": (vision, lambda model, _: model(torch.randn(2, 3, 7, 10)).sum()),
}


def draws(name, folder):
    """Train a model for 60 steps under `SITE`, and list where each event happened."""
    build, loss_in = MODELS[name]
    (folder / "site.json").write_text(json.dumps(SITE))
    optimizer = torch.optim.SGD((model := build()).parameters(), lr=0)
    with stuckat.inject(model, folder / "site.json", optimizer=optimizer) as run:
        for step in range(60):
            loss_in(model, step).backward()
            optimizer.step()
            optimizer.zero_grad()
    columns = run.events.select(["step", "layer", "phase", "tile_row", "tile_column"])
    return [" ".join(map(str, row.values())) for row in columns.to_pylist()]


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_site_corrupts_the_same_places_as_in_the_first_release(name, tmp_path):
    assert draws(name, tmp_path) == json.loads((FIRST_RELEASE / "draws.json").read_text())[name]
