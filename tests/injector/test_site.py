"""Saving and loading a `FaultSite` (a fault with its options), and the messages for a bad file."""

import dataclasses
import json

import pytest

import stuckat
from rigs import MILD, train

# A file as the first release wrote it. Every later release must load it.
VERSION_1 = """{"kind": "fault site", "version": 1, "fault": {"bit_flip": [3, 7]}, "seed": 5,
"rank": 0, "layer": ["mlp"], "phase": ["bwd_grad_inputs"], "start": 1, "stop": null, "rate": 0.5,
"density": 0.25, "spread": null, "profile": "mask", "mode": "replay"}"""


@pytest.mark.parametrize("fault", [MILD, stuckat.BitFlip(range(9)), stuckat.GradientBias(5e-5)])
def test_a_saved_site_replays_exactly(tmp_path, fault):
    options = {"seed": 4, "layer": ["mlp", "norm"], "start": 1, "rate": 0.7}
    site = stuckat.FaultSite(fault, **options)
    site.save(tmp_path / "site.json")
    assert stuckat.FaultSite.load(tmp_path / "site.json") == site
    first = train(fault, **options)
    assert train(str(tmp_path / "site.json")) == first
    assert train(dataclasses.replace(site, seed=5))[2] != first[2]


def test_a_saved_site_keeps_its_chips_capacities(tmp_path):
    site = stuckat.FaultSite(MILD, chip=stuckat.Chip(2, register_file_bytes=256, cache_bytes=4096))
    site.save(tmp_path / "site.json")
    assert stuckat.FaultSite.load(tmp_path / "site.json") == site


@pytest.mark.parametrize("chip", [stuckat.Chip(), stuckat.Chip.a100(), stuckat.Chip.h100()])
def test_a_chip_that_was_saved_without_capacities_is_the_same_chip_today(tmp_path, chip):
    layout = {"cores": chip.cores, "rows": chip.rows, "cols": chip.cols}
    stored = {"kind": "fault site", "version": 1, "fault": {"signature": MILD.id}, "mode": "exact"}
    (tmp_path / "site.json").write_text(json.dumps(stored | {"chip": layout}))
    assert stuckat.FaultSite.load(tmp_path / "site.json").chip == chip


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_loads_in_any_encoding_that_an_editor_may_save(tmp_path, encoding):
    (tmp_path / "site.json").write_text(VERSION_1, encoding, newline="\r\n")
    options = {"layer": "mlp", "phase": "bwd_grad_inputs", "start": 1, "rate": 0.5, "density": 0.25}
    expected = stuckat.FaultSite(stuckat.BitFlip([7, 3]), seed=5, **options)
    assert stuckat.FaultSite.load(tmp_path / "site.json") == expected


def test_a_site_is_refused_by_a_database_whose_signature_has_another_stimulus(tmp_path, small_db):
    own, bundled = stuckat.open_db(small_db), set(stuckat.open_db().signatures["id"].to_pylist())
    identifier = next(name for name in own.signatures["id"].to_pylist() if name in bundled)
    stuckat.FaultSite(own.signature(identifier)).save(tmp_path / "site.json")
    assert stuckat.FaultSite.load(tmp_path / "site.json", own).fault == own.signature(identifier)
    with pytest.raises(stuckat.StuckatError, match="another stimulus_digest"):
        stuckat.FaultSite.load(tmp_path / "site.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "upgrade stuckat"),
        ({"kind": "trace"}, "not a fault site"),
        ({"rte": 1}, "unknown key 'rte'; the nearest are rate"),
        ({"rate": "0,5"}, "site.json: rate must be between 0 and 1"),
        ({"fault": "fma_bf16"}, 'fault must be an object with a "signature"'),
        ({"rate": 10**400}, "rate must be between 0 and 1"),
        ({"version": "1"}, "version must be a number"),
        ({"mode": "exat"}, "unknown mode 'exat'.*the nearest is exact"),
        ({"layer": []}, "layer is an empty list"),
        ({"chip": {"cores": 1}}, 'chip must be "default", or an object with just'),
        ({"fault": {"signature": 3}}, "an ID is text"),
        ({"fault": {"bit_flip": [64]}}, "from 0 to 63"),
        ({"fault": {"gradient_bias": None}}, "finite number"),
        ("{", "not valid JSON"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, change, message):
    text = change if isinstance(change, str) else json.dumps(json.loads(VERSION_1) | change)
    (tmp_path / "site.json").write_text(text)
    with pytest.raises(stuckat.StuckatError, match=message):
        stuckat.FaultSite.load(tmp_path / "site.json")
