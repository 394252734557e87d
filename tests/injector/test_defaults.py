"""Which mode and chip a fault gets when none is named, and what a saved `FaultSite` keeps.

A *site* is a fault with its options. Exact mode sends the model's operands through the faulty gates
of a simulated chip. Replay copies errors into tensors, and uses no chip.
"""

import dataclasses
import json

import pyarrow.compute as pc
import pytest
import torch
from torch import nn

import stuckat
from rigs import DB, MILD, SIGN, UNSIGNED, filled, find, train, whole_numbers
from stuckat.injector.exact import device_check
from stuckat.injector.faults import source_of
from stuckat.injector.hardware import unit_of

STORAGE = find("cache", pc.field("wrong") > 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "options", "mode"),
    [
        *(
            (DB.sample(unit), {}, "exact")
            for unit in ("fma_e4m3", "systolic_bf16", "tensor_h100_bf16")
        ),
        (MILD.id, {"layer": "mlp", "rate": 0.5, "phase": "fwd_outputs"}, "exact"),
        (UNSIGNED["fault"], {}, "exact"),
        (MILD, {"density": 0.5}, "replay"),
        (MILD, {"spread": 0.5}, "replay"),
        (MILD, {"profile": "chain"}, "replay"),
        (MILD, {"target": "outputs"}, "replay"),
        (MILD, {"mode": "replay"}, "replay"),
        (STORAGE, {}, "exact"),
        (STORAGE, {"density": 0.5}, "replay"),
        (SIGN, {}, "replay"),
        (stuckat.GradientBias(1), {}, "replay"),
    ],
)
def test_a_gates_fault_is_exact_unless_an_option_for_replay_is_given(fault, options, mode):
    (site,) = stuckat.inject(nn.Linear(2, 2), fault, **options).sites
    assert site == stuckat.FaultSite(fault, **options)
    assert (site.mode, site.chip) == (mode, stuckat.Chip() if mode == "exact" else None)


def test_the_default_is_exact_mode_on_the_small_chip_and_the_events_say_so():
    default = train(MILD, steps=range(2))
    assert default == train(MILD, steps=range(2), mode="exact", chip=stuckat.Chip(1, 16, 16))
    events = train([MILD, SIGN], steps=range(2))[1].select(["site", "mode", "chip"]).to_pylist()
    assert {tuple(row.values()) for row in events} == {(0, "exact", "1x16x16"), (1, "replay", None)}


def test_the_default_chip_depends_on_the_device_but_an_explicit_chip_does_not(tmp_path):
    free, fixed = stuckat.FaultSite(MILD), stuckat.FaultSite(MILD, chip=stuckat.Chip())
    for site, chip in ((free, stuckat.Chip.h100()), (fixed, stuckat.Chip())):
        site.save(tmp_path / "site.json")
        for same in (
            dataclasses.replace(site, seed=1),
            stuckat.FaultSite.load(tmp_path / "site.json"),
        ):
            assert same.for_device(is_accelerator=True).chip == chip
    # `inject` chooses the chip for good, so that it no longer depends on the device.
    (settled,) = stuckat.inject(nn.Linear(2, 2), free).sites
    assert settled.for_device(is_accelerator=True).chip == stuckat.Chip()


def test_a_place_that_only_a_gpus_chip_has_is_refused_on_the_cpu():
    site = stuckat.FaultSite(MILD, place=(300, 0, 0))
    assert site.for_device(is_accelerator=True).place == (300, 0, 0)
    with pytest.raises(stuckat.StuckatError, match=r"no place \(300, 0, 0\)"):
        stuckat.inject(nn.Linear(2, 2), site)


@pytest.mark.parametrize(
    ("fault", "mode"), [(MILD, {}), (STORAGE, {}), (STORAGE, {"mode": "replay"})]
)
def test_a_site_that_was_saved_in_replay_or_without_a_mode_is_replayed(tmp_path, fault, mode):
    stored = {"kind": "fault site", "version": 1, "fault": {"signature": fault.id}, **mode}
    (tmp_path / "site.json").write_text(json.dumps(stored))
    assert stuckat.FaultSite.load(tmp_path / "site.json").mode == "replay"


def test_a_site_from_the_first_release_never_selects_an_expert(tmp_path):
    """The experts belong to the root module, whose name in the events is the empty string."""

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts, self.head = nn.Parameter(torch.ones(2, 4, 4)), nn.Linear(4, 4)

        def forward(self, x):
            return self.head(x @ self.experts)

    stored = {"kind": "fault site", "version": 1, "fault": {"bit_flip": [31]}}
    (tmp_path / "old.json").write_text(json.dumps(stored))
    stuckat.FaultSite.load(tmp_path / "old.json").save(tmp_path / "again.json")
    stuckat.FaultSite(SIGN).save(tmp_path / "new.json")
    for name, layers in (("old", {"head"}), ("again", {"head"}), ("new", {"", "head"})):
        with stuckat.inject(model := Mixture(), tmp_path / f"{name}.json") as run:
            for _ in range(12):
                model(torch.ones(4, 4))
        assert set(run.events["layer"].to_pylist()) == layers


def test_a_device_on_which_exact_mode_differs_from_the_cpu_is_refused(monkeypatch):
    """The device "cpu:1" stands in for a broken GPU, because this test skips the writes to it."""
    unit, write = unit_of(*source_of(MILD)), device_check.write
    device_check.check_device(unit, torch.device("cpu", 0))
    calls = iter(range(4))  # The first two writes are those on the device, and they are skipped.
    monkeypatch.setattr(device_check, "write", lambda *args: next(calls) < 2 or write(*args))
    with pytest.raises(stuckat.StuckatError, match="other results on cpu:1 than on the CPU"):
        device_check.check_device(unit, torch.device("cpu", 1))


def test_with_all_defaults_watch_catches_a_fault_in_its_first_step():
    model, x = filled(nn.Linear(16, 16)), whole_numbers(16, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with (
        stuckat.detect.watch(model, optimizer, on_alarm=id) as monitor,
        stuckat.inject(model, "fma_bf16.9ee4f1.n1246.sa1", optimizer=optimizer, start=2),
    ):
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
    assert monitor.alarms[0].step == 2


def test_replacing_an_option_chooses_the_default_mode_anew():
    site = stuckat.FaultSite(MILD, seed=3)
    for change in ({"density": 0.5}, {"mode": "replay"}, {"layer": "norm"}, {"rate": 0.5}):
        assert dataclasses.replace(site, **change) == stuckat.FaultSite(MILD, seed=3, **change)


def test_by_default_a_fault_in_a_norm_is_replayed_or_refused():
    """`layer="norm"` selects replay, but the name of a LayerNorm module is refused."""
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    assert stuckat.inject(model, MILD, layer="norm").sites[0].mode == "replay"
    with pytest.raises(stuckat.StuckatError, match=r"'1' is a norm.*mode='replay'"):
        stuckat.inject(model, MILD, layer=["0", "1"])
