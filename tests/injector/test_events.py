"""The log of events: it keeps every row in its order, in memory that does not grow with the steps.

The oracle for the log is a list of dicts, sorted by Python. For whole runs, the oracle is the same
run with the log's usual limits, which so short a run never reaches. `small_limits` lowers them, so
that draws are closed in every step and nearly every row goes to the temporary file.
"""

import contextlib
import errno
import gc
import os
import sys
import threading
import tracemalloc
import warnings
from unittest import mock

import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stuckat
from rigs import MILD, PHASES, SIGN, UNSIGNED
from stuckat.injector import events, spill
from stuckat.injector.events import EVENT_SCHEMA, EventLog
from stuckat.injector.replay import draws, handler

ROW = {"site": 0, "fault": "f", "rank": 0, "layer": "l", "phase": "p", "outcome": "hit"}
names = st.none() | st.sampled_from(["", "a", "tête"])
counts = st.integers(0, 2**63 - 1)
rows = st.fixed_dictionaries(
    dict.fromkeys(["site", "rank"], st.integers(0, 1))
    | dict.fromkeys(["fault", "layer", "phase", "outcome", "operation", "chip"], names)
    | dict.fromkeys(["fault_format", "tensor_format"], names)
    | dict.fromkeys(["elements", "non_finite"], counts)
    | dict.fromkeys(["tile_row", "tile_column", "strike"], st.none() | counts)
    | {"recomputed": st.booleans()}
    | {"max_error": st.floats(), "severity": st.none() | st.floats()}
    | {"step": st.integers(0, 5), "mode": st.sampled_from(["exact", "matched", "replay"])}
)


@contextlib.contextmanager
def small_limits():
    with (
        mock.patch.multiple(events, _BLOCK_BYTES=3 * events._RECORD.itemsize, _BATCH_ROWS=7),
        mock.patch.multiple(spill, _MAX_BYTES_IN_MEMORY=200),
        mock.patch.multiple(draws, _MAX_NEW_DRAWS=0),
    ):
        yield


def text_of(table):
    """Write a table out, so that NaN equals NaN and zeros of two signs differ."""
    assert table.schema == EVENT_SCHEMA
    return repr(table.to_pylist())


@given(st.lists(rows, max_size=20), st.lists(rows, max_size=4), st.integers(0, 6))
def test_rows_come_back_unchanged_by_step_with_those_of_replay_last(logged, provisional, middle):
    ordered = sorted(logged + provisional, key=lambda row: (row["step"], row["mode"] == "replay"))
    with small_limits():
        log = EventLog()
        for row in logged:
            log.add_row(**row)
        for steps in (events.ALL_STEPS, range(middle), range(middle, 6)):
            wanted = [row for row in ordered if row["step"] in steps]
            expected = pa.Table.from_pylist(wanted, EVENT_SCHEMA)
            assert text_of(log.table(steps, provisional)) == text_of(expected)


def test_reading_some_steps_unpacks_only_their_blocks():
    log = EventLog()
    for step in range(40_000):
        log.add_row(step=step, mode="exact", **ROW)
    with mock.patch.object(events, "_decompress", wraps=events._decompress) as decompress:
        assert log.table(range(9000, 9002))["step"].to_pylist() == [9000, 9001]
    assert decompress.call_count == 1


def test_threads_that_log_and_read_at_once_lose_no_row():
    def add_rows(layer):
        for step in range(1000):
            log.add_row(**ROW | {"layer": f"{layer} {step % 300}"}, step=step, mode="exact")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with small_limits(), mock.patch.object(events, "_BATCH_ROWS", 1000):
            log = EventLog()
            threads = [threading.Thread(target=add_rows, args=[layer]) for layer in "abc"]
            for thread in threads:
                thread.start()
            early = log.table()
            for thread in threads:
                thread.join()
            late = log.table()
    finally:
        sys.setswitchinterval(interval)
    early, late = (
        [(row["step"], row["layer"]) for row in table.to_pylist()] for table in (early, late)
    )
    assert sorted(late) == [(n, f"{layer} {n % 300}") for n in range(1000) for layer in "abc"]
    assert len(set(early) & set(late)) == len(early)


class Partial(nn.Module):
    """A small model with a norm, and with a layer that never runs."""

    def __init__(self):
        super().__init__()
        self.used = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
        self.unused = nn.Linear(4, 4)

    def forward(self, x):
        return self.used(x)


def outcome_of(fault, *, lag, with_optimizer, steps=40, **options):
    """Run a model, with each backward pass `lag` steps late. Return the events and the warnings."""
    torch.manual_seed(0)
    model, losses = Partial(), []
    # With no gradients, the optimizer changes no weight that a late backward pass needs.
    optimizer = torch.optim.SGD(model.parameters()) if with_optimizer else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with stuckat.inject(model, fault, optimizer=optimizer, **options) as run:
            for step in range(steps):
                losses.append(model(torch.randn(4, 4)).square().sum())
                if step >= lag:  # The oldest and the newest loss take turns.
                    losses.pop(-(step % 2)).backward()
                    model.zero_grad()
                if optimizer:
                    optimizer.step()
    return text_of(run.events), [str(warning.message) for warning in caught]


@pytest.mark.parametrize("with_optimizer", [False, True])
@pytest.mark.parametrize("lag", [0, 7])
@pytest.mark.parametrize(
    ("fault", "options", "warning"),
    [
        (SIGN, {"phase": PHASES}, "never reached, such as 'unused'"),
        (SIGN, {"phase": PHASES[1], "layer": "used"}, "such as bwd_grad_inputs of 'used.0'"),
        (SIGN, {"layer": "unused", "spread": 1, "rate": 0.5}, "REACHED NOTHING in 2"),
        (SIGN, {"layer": "used", "spread": 1, "density": 0}, "changed nothing in"),
        ([stuckat.FaultSite(SIGN, phase=PHASES), stuckat.FaultSite(**UNSIGNED)], {}, "unused"),
    ],
)
def test_a_log_on_disk_gives_the_same_events_and_warnings(
    fault, options, warning, lag, with_optimizer
):
    expected = outcome_of(fault, lag=lag, with_optimizer=with_optimizer, **options)
    with small_limits():
        assert outcome_of(fault, lag=lag, with_optimizer=with_optimizer, **options) == expected
    assert warning in expected[1][0]


def test_a_backward_pass_long_after_its_forward_pass_is_logged_in_that_step():
    model, x = nn.LayerNorm(4), torch.randn(4, 4, requires_grad=True)
    with (
        small_limits(),
        mock.patch.object(handler, "_MAX_REMEMBERED_STEPS", 2),
        stuckat.inject(model, SIGN, phase=PHASES[1]) as run,
    ):
        first = model(x)
        for _ in range(9):
            model(x).sum().backward()
        assert run.events["outcome"].to_pylist() == ["not_reached"] + ["hit"] * 9
        first.sum().backward()
        assert run.events["outcome"].to_pylist() == ["hit"] * 10
        assert run.events["step"].to_pylist() == list(range(10))


def test_pieces_read_during_and_after_the_block_add_up_to_the_whole():
    model, pieces = nn.Linear(4, 4), []
    faults = [SIGN, stuckat.FaultSite(**UNSIGNED)]
    with small_limits():
        with stuckat.inject(model, faults, first_step=5) as run:
            for step in range(5, 25):
                model(torch.randn(4, 4))
                pieces.append(run.events_between(step, step + 1))
        assert run.events["mode"].to_pylist() == ["exact", "replay"] * 20
        assert pa.concat_tables(pieces) == run.events
        assert pa.concat_tables(run.events_between(n, n + 8) for n in (0, 8, 16, 24)) == run.events
        assert run.events_between(9, 9) == run.events_between(9, 2) == EVENT_SCHEMA.empty_table()


@pytest.mark.parametrize(("start", "stop", "name"), [(-1, 2, "start"), (0, 1.5, "stop")])
def test_a_bad_step_is_refused_by_name(start, stop, name):
    with pytest.raises(stuckat.StuckatError, match=f"{name} must be a whole number"):
        stuckat.inject(nn.Linear(4, 4), SIGN).events_between(start, stop)


def test_a_full_disk_gives_one_warning_and_loses_no_event():
    expected, _ = outcome_of(SIGN, lag=0, with_optimizer=True, layer="used.2")
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with small_limits(), mock.patch.object(os, "pwrite", side_effect=full):
        found, (warning,) = outcome_of(SIGN, lag=0, with_optimizer=True, layer="used.2")
    assert found == expected
    assert warning.startswith("the log of events cannot be written to a temporary file")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the fault")
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_nothing_in_a_block_grows_with_the_steps(with_optimizer):
    model, x = Partial(), torch.randn(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0) if with_optimizer else None
    faults = [
        stuckat.FaultSite(MILD, phase=PHASES, profile="mask"),
        stuckat.FaultSite(SIGN, target="weights", layer="used"),
        stuckat.GradientBias(1e-3),
        stuckat.FaultSite(**UNSIGNED, layer="used.2"),
    ]

    def memory_after(steps):
        for _ in range(steps):
            model(x).sum().backward()
            if optimizer:
                optimizer.step()
            model.zero_grad()
        gc.collect()
        sys._clear_type_cache()  # It holds on to some thousands of attribute names.
        return tracemalloc.get_traced_memory()[0]

    with (
        small_limits(),
        mock.patch.object(events, "_BLOCK_BYTES", 64 * events._RECORD.itemsize),
        mock.patch.object(handler, "_MAX_REMEMBERED_STEPS", 4),
        stuckat.inject(model, faults, optimizer=optimizer),
    ):
        memory_after(60)
        tracemalloc.start()
        try:
            before, after = memory_after(20), memory_after(200)
        finally:
            tracemalloc.stop()
    # The latest rows and the index of these tiny blocks take up to 7 kB. That is all that may grow.
    assert after - before < 10_000
