"""Transient faults in exact mode: one strike in an active step, drawn evenly over its operations.

`ONE_NEGATED` negates one product, on a chip with a single FMA. So a matmul has as many operations
as multiply-adds, and torch's own count of those is the oracle for the draw.
"""

import warnings
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn import functional

import stuckat
from rigs import DB, ONE_NEGATED, Calling, checkpointed, gpt2, llama, loss_of
from stuckat.gates.exact.tiling import tiling_of
from stuckat.injector.exact import faulty_chip
from stuckat.injector.exact.strikes import Strikes
from stuckat.injector.hardware import unit_of
from stuckat.signatures_db.database import current_units

pytestmark = pytest.mark.filterwarnings("ignore:the fault .* changed nothing")
FORWARD, INPUTS, WEIGHTS = "fwd_outputs", "bwd_grad_inputs", "bwd_grad_weights"


def funnel():
    """Return layers that have 8, 32 and 24 multiply-adds for each row."""
    return nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 8), nn.Linear(8, 3))


SIZES = {"0": 8, "1": 32, "2": 24}


def run_steps(model, step, count, *, trains=True, **options):
    """Call `step(number)` in each of `count` steps, and return the events as dicts."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0) if trains else None
    with stuckat.inject(model, **ONE_NEGATED | options, optimizer=optimizer) as run:
        for number in range(count):
            result = step(number)
            if trains:
                result.sum().backward()
                optimizer.step()
    return run.events.to_pylist()


def assert_in_proportion(found, sizes):
    counts, total = Counter(found), sum(sizes.values())
    assert counts.keys() <= sizes.keys()
    expected = [len(found) * size / total for size in sizes.values()]
    assert stats.chisquare([counts[key] for key in sizes], expected).pvalue > 1e-3


def test_each_product_of_a_step_is_as_likely_as_any_other_to_be_the_one_negated():
    """The products are distinct powers of two, so the results show which one was negated."""
    powers, found = 2.0 ** torch.arange(5), []
    model = Calling(
        lambda: [torch.ones(1, 5) @ powers[:, None], torch.ones(2, 5) @ powers.repeat(2, 1).T]
    )
    events = run_steps(model, lambda _: found.append(model()), 251, trains=False)
    errors = torch.stack([31 - torch.cat([y.flatten() for y in ys]) for ys in found])[1:]
    assert errors.count_nonzero(1).tolist() == [1] * 250
    products = errors.argmax(1) * 5 + (errors.amax(1) / 2).log2().long()
    assert_in_proportion(products.tolist(), dict.fromkeys(range(25), 1))
    assert [row["step"] for row in events] == list(range(251))
    assert [row["strike"] for row in events[1:]] == [p - 5 * (p >= 5) for p in products.tolist()]


def test_steps_whose_shapes_change_are_struck_once_and_evenly():
    model = funnel()
    events = run_steps(model, lambda step: model(torch.ones(1 + step * 3 % 5, 2)), 200)
    assert [row["step"] for row in events] == list(range(200))
    sizes = {
        (layer, phase): size
        for layer, size in SIZES.items()
        for phase in (FORWARD, INPUTS, WEIGHTS)
    }
    del sizes["0", INPUTS]
    assert_in_proportion([(row["layer"], row["phase"]) for row in events], sizes)


def test_a_call_with_no_like_one_before_it_is_struck_once_and_evenly():
    """Gradients are on in every second call, so that no step can go by the count of the last."""
    model = funnel()

    def call(step):
        with torch.set_grad_enabled(step % 2 == 0):
            model(torch.ones(3, 2))

    events = run_steps(model, call, 150, trains=False)
    assert [row["step"] for row in events] == list(range(150))
    assert_in_proportion([row["layer"] for row in events], SIZES)


def test_strikes_keep_to_their_steps_layers_and_phases():
    model, options = funnel(), {"layer": ["0", "2"], "phase": WEIGHTS, "start": 3, "rate": 0.3}
    events = run_steps(model, lambda _: model(torch.ones(3, 2)), 150, **options)
    site = stuckat.FaultSite(**ONE_NEGATED, **options)
    assert [row["step"] for row in events] == [step for step in range(150) if site.draws(step)]
    assert_in_proportion(
        [(row["layer"], row["phase"]) for row in events], {("0", WEIGHTS): 8, ("2", WEIGHTS): 24}
    )


@pytest.fixture
def unevenness(monkeypatch):
    """Return a function that runs some steps, and measures how far each one's draw is from even.

    No strike is let happen, so that each matmul's chance can be read. The measure is the share of
    the strikes that would have to move (the total variation distance). A miss counts in full.
    """
    chances = {}

    def draw(self, step, name, operations, rest):
        chances.setdefault(step, []).append((operations, operations / max(operations + rest, 1)))

    def measure(model, step, count=2, **options):
        monkeypatch.setattr(Strikes, "_draw", draw)
        with pytest.warns(UserWarning, match="struck nothing"):
            run_steps(model, step, count, **options)
        distances = []
        for matmuls in chances.values():
            waiting, distance, total = 1.0, 0.0, sum(operations for operations, _ in matmuls)
            for operations, chance in matmuls:
                distance += abs(waiting * chance - operations / total) / 2
                waiting *= 1 - chance
            assert waiting == 0
            distances.append(distance)
        return distances

    return measure


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("make", [gpt2, llama, lambda: gpt2(attn_implementation="eager")])
def test_a_transformers_first_step_is_nearly_even_and_the_next_one_wholly(make, trains, unevenness):
    model = make()
    first, second = unevenness(
        model, lambda step: loss_of(model, step), trains=trains, chip=stuckat.Chip(1, 4, 4)
    )
    assert first < 0.03
    assert second < 1e-9


def test_the_count_includes_recomputations_and_micro_batches(unevenness):
    model = checkpointed(gpt2())

    def two_passes(step):
        loss_of(model, step).backward()
        return loss_of(model, step)

    first, second = unevenness(model, two_passes)
    assert first > 0.4
    assert second < 1e-9


def test_a_longer_sequence_than_the_last_is_nearly_even(unevenness):
    model = llama()
    _, *later = unevenness(
        model, lambda step: model(torch.zeros(2, (16, 5, 23)[step]).long()).logits, 3
    )
    assert max(later) < 0.05


def test_a_convolutional_networks_first_step_is_nearly_even(unevenness):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, 2, 1)),
        *(nn.Conv2d(16, 16, 3, padding=1, groups=4), nn.Flatten(), nn.Linear(256, 100)),
    )
    assert max(unevenness(model, lambda _: model(torch.ones(2, 3, 16, 16)))) < 0.01


def test_an_inactive_step_keeps_the_fused_transformer_layer_and_misleads_no_strike(unevenness):
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    with torch.no_grad():
        healthy, found = model(x), []
        distances = unevenness(model, lambda _: found.append(model(x)), 3, trains=False, start=1)
    assert torch.equal(found[0], healthy)
    assert max(distances) < 0.1


def test_layers_that_never_run_cost_no_strike_unless_they_come_last():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
            self.head = nn.Linear(4, 4)

        def forward(self, x):
            return self.head(self.experts[0](x))

    def outcomes(trains):
        step, seeds = lambda _: model(torch.ones(2, 4)), range(5)
        return {run_steps(model, step, 1, trains=trains, seed=n)[0]["outcome"] for n in seeds}

    model = Routed()
    assert "not_reached" not in outcomes(trains=False)
    model.spare = nn.Linear(4, 40)
    assert "not_reached" not in outcomes(trains=True)
    with pytest.warns(UserWarning, match="struck nothing in 1 of its 1 active steps"):
        assert "not_reached" in outcomes(trains=False)


def test_a_resumed_step_that_is_struck_elsewhere_warns():
    model = funnel()

    def two_passes(_):
        model(torch.ones(3, 2)).sum().backward()
        return model(torch.ones(3, 2))

    def place(row):
        return row["layer"], row["phase"], row["strike"]

    whole, moved = run_steps(model, two_passes, 10), 0
    for step in range(1, 9):
        with warnings.catch_warnings(record=True, action="always") as caught:
            first, second = run_steps(model, two_passes, 2, first_step=step)
        assert place(second) == place(whole[step + 1])
        is_moved = place(first) != place(whole[step])
        assert any("elsewhere" in str(warning.message) for warning in caught) == is_moved
        moved += is_moved
    assert 0 < moved < 8


def test_attention_in_blocks_is_struck_once(monkeypatch):
    monkeypatch.setattr(faulty_chip, "_MOST_SCORES", 16 * 16)
    x = torch.randn(1, 4, 16, 8, generator=torch.Generator().manual_seed(0))
    model, found = Calling(lambda: functional.scaled_dot_product_attention(x, x, x)), []
    events = run_steps(model, lambda _: found.append(model()), 40, trains=False)
    assert [row["step"] for row in events] == list(range(40))
    for row, output in zip(events, found, strict=True):
        ((_, head, _),) = (output != model()).any(-1).nonzero().tolist()
        assert row["strike"] // (16 * 16 * 8) == head
    assert {row["strike"] // (16 * 16 * 8) for row in events} == {0, 1, 2, 3}


def test_a_masked_strike_is_logged_and_a_unit_without_work_is_reported():
    model = Calling(lambda: torch.zeros(2, 2) @ torch.zeros(2, 2))
    with pytest.warns(UserWarning, match="all its 3 strikes were masked"):
        events = run_steps(model, lambda _: model(), 3, trains=False)
    assert [(row["outcome"], row["strike"] in range(8)) for row in events] == [("masked", True)] * 3
    with pytest.warns(UserWarning, match="REACHED NOTHING: the unit at"):
        events = run_steps(
            model, lambda _: model(), 2, trains=False, chip=stuckat.Chip(9), place=(8, 0, 0)
        )
    assert [(row["outcome"], row["strike"]) for row in events] == [("not_reached", None)] * 2


@pytest.mark.parametrize("name", ["fma_bf16", "systolic_bf16"])
@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 3), *[st.integers(1, 40)] * 3),
    cores=st.integers(1, 5),
    row=st.integers(0, 15),
)
def test_operations_are_counted_as_the_unit_counts_them(name, shape, cores, row):
    unit = unit_of(record := current_units(DB)[name], f"{record.name}.n3.sa0")
    chip, place = stuckat.Chip(cores, 16, 16), (cores - 1, row, 2)
    tiling = tiling_of(chip, place[0], unit.cells(chip, place), shape[:3])
    assert faulty_chip.count_operations(unit, chip, place, shape) == unit.operations(
        tiling, shape[3]
    )


@pytest.mark.parametrize("name", ["regfile", "systolic_bf16", "tensor_h100_bf16"])
def test_every_family_is_struck_once_in_each_step_that_gives_it_work(name):
    """The storage is larger than a matmul's operands, so most matmuls miss its faulty array."""
    model, fault = funnel(), f"{current_units(DB)[name].name}.n20.flip"
    chip = stuckat.Chip(1, 16, 16, register_file_bytes=2048, cache_bytes=4096)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*struck nothing")
        events = run_steps(
            model, lambda step: model(torch.ones(17 + step % 5, 2)), 12, fault=fault, chip=chip
        )
    assert [row["step"] for row in events] == list(range(12))
    assert sum(row["strike"] is not None for row in events) > 7
