"""The signatures of transient faults, which merge the strikes on one site.

A *strike* inverts a net for one cycle, and is followed until its *horizon*. The columns are checked
against the naive simulator in `support.py`, and on small designs whose answers are known.
"""

import dataclasses
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from outcome_oracle import WORST_FIRST, flagged_netlist, flips_read, judge

from stuckat.core.errors import OptionError
from stuckat.extractor.audit import audit
from stuckat.extractor.extract import extract
from stuckat.gates.netlist.fault_models import FLIP, TRANSIENT
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault, fault_of
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import BLOCK
from stuckat.gates.simulate.strike_plan import plan_strikes
from stuckat.signatures_db.database import Database
from stuckat.signatures_db.masks import errors_of, sample_masks, stored_plan
from stuckat.signatures_db.storage.schema import STRIKE_COLUMNS
from support import (
    make_netlist,
    naive_run,
    numbers,
    random_bits,
    random_netlist,
    stimulus_of,
    user_revision,
)


def struck(netlist, bits, *, sample=None, **options):
    revision, stimulus = user_revision(netlist), stimulus_of(bits)
    return extract(revision, stimulus, sample=sample, confirmed=False, model=TRANSIENT, **options)


def rows_by_net(record):
    rows = record.signatures.to_pylist() + record.masked.to_pylist()
    return {fault_of(row["id"]).gate: row for row in rows}


def data(*nets):
    return Port(name="y", nets=nets, role="data")


@dataclasses.dataclass
class Strike:
    """What the naive simulator shows within one strike's horizon. Cycles count from the strike."""

    cycle: int
    outputs: np.ndarray
    flips: np.ndarray
    outcomes: dict
    own_alarms: list
    in_state: list


def naive_strikes(netlist, bits, site, plan, window):
    golden, states = naive_run(netlist, bits)
    for turn in range(plan.strikes):
        (fault,) = plan.round(turn, [site])
        cycles = slice(fault.cycle, fault.cycle + plan.horizon)
        faulty, faulty_states = naive_run(netlist, bits[: cycles.stop], fault)
        in_state = [a != b for a, b in zip(states[cycles], faulty_states[cycles], strict=True)]
        assert len(in_state) == plan.horizon
        runs = golden[cycles], faulty[cycles]
        yield Strike(fault.cycle, runs[1], flips_read(*runs), *judge(*runs, window), in_state)


def check_fates(row, strikes):
    silent = ["silent" in strike.outcomes.values() for strike in strikes]
    latencies = [min(strike.outcomes) for strike in strikes if strike.outcomes]
    lifetimes = [[*strike.in_state, False].index(False) for strike in strikes]
    assert {name: row[name] for name in STRIKE_COLUMNS} == {
        "strikes": len(strikes),
        "strikes_seen": len(latencies),
        "strikes_silent": sum(silent),
        "strikes_detected": sum(
            bool(strike.own_alarms) and not is_silent
            for strike, is_silent in zip(strikes, silent, strict=True)
        ),
        "strikes_latent": sum(strike.in_state[-1] and not strike.outcomes for strike in strikes),
        "strikes_cut_off": sum(strike.in_state[-1] for strike in strikes),
        "latency_mean": pytest.approx(np.mean(latencies)) if latencies else None,
        "latency_max": max(latencies, default=None),
        "lifetime_mean": pytest.approx(np.mean(lifetimes)),
        "lifetime_max": max(lifetimes),
    }


def check_errors(row, strikes):
    counts = Counter(outcome for strike in strikes for outcome in strike.outcomes.values())
    assert {name: row[name] or 0 for name in WORST_FIRST} == {n: counts[n] for n in WORST_FIRST}
    assert row["activation"] == np.mean([bool(strike.outcomes) for strike in strikes])
    worst = min(counts, key=WORST_FIRST.index)
    assert row["outcome"] == worst
    expected = [
        (strike.cycle, strike.cycle + cycle, numbers(strike.outputs[[cycle]])[0])
        for strike in strikes
        for cycle, outcome in strike.outcomes.items()
        if (cycle in strike.own_alarms if worst == "detected" else outcome == worst)
    ]
    assert expected[:3] == [
        (cycle, witness["vector"], int(witness["output"], 16))
        for cycle, witness in zip(row["witness_strikes"], row["witnesses"], strict=True)
    ]
    # (strikes, cycles, 2 results): whether each result is wrong.
    wrong = np.array([strike.flips[:, :16].reshape(-1, 2, 8).any(axis=2) for strike in strikes])
    assert row["footprint"] == wrong.sum(axis=(0, 1)).tolist()
    if wrong.any():
        in_shape = wrong.any(axis=(0, 1))
        assert row["density"] == pytest.approx(wrong.any(axis=1)[:, in_shape].mean())


@pytest.mark.slow
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32), horizon=st.integers(3, 12), window=st.integers(0, 2))
def test_the_columns_match_naive_simulation_of_each_strike(seed, horizon, window):
    netlist, bits = flagged_netlist(seed, clocked=True, size=18), random_bits(seed, 24, 6)
    record = struck(netlist, bits, seed=seed, strikes=4, horizon=horizon, alarm_window=window)
    plan, database = stored_plan(record, record.load_stimulus()), Database([record], TRANSIENT)
    assert (record.info["strikes"], record.info["horizon"]) == (4, horizon)
    for net, row in rows_by_net(record).items():
        strikes = list(naive_strikes(netlist, bits, fault_of(row["id"]), plan, window))
        check_fates(row, strikes)
        assert ("outcome" in row) == any(strike.outcomes for strike in strikes)
        if "outcome" in row:
            check_errors(row, strikes)
            assert row["strikes_wrong"] == sum(strike.flips[:, :16].any() for strike in strikes)
        if row.get("wrong") and net % 12 == 0:
            results = np.vstack([strike.flips[:, :16].reshape(-1, 8) for strike in strikes])
            errors = errors_of(database.signature(row["id"]))
            masks = dict(zip(errors.masks.tolist(), errors.counts.tolist(), strict=True))
            assert masks == Counter(numbers(results[results.any(axis=1)]))
            assert errors.exposure == row["density"]


def test_in_a_shift_register_latency_and_lifetime_are_the_distance_to_the_end():
    # Nets 1 to 150 are the stages. The strikes are spread over three blocks of cycles.
    netlist = make_netlist(1, [("dff", net) for net in range(150)], [], output_ports=(data(150),))
    rows = rows_by_net(struck(netlist, random_bits(0, 3 * BLOCK, 1), strikes=7))
    assert len(rows) == 151
    for net, row in rows.items():
        assert [row[name] for name in STRIKE_COLUMNS] == [7, 7, 7, 0, 0, 0, *[150 - net] * 4]
        assert (row["activation"], row["silent"], row["wrong"]) == (1, 7, 7)
        vectors = [witness["vector"] for witness in row["witnesses"]]
        assert vectors == [cycle + 150 - net for cycle in row["witness_strikes"]]


def test_every_strike_has_the_same_horizon_however_long_its_error_lives():
    # Flip-flops 1 and 2 keep their values for ever, and only the second is an output.
    netlist = make_netlist(1, [("dff", 1), ("dff", 2)], [], output_ports=(data(2),))
    horizon = BLOCK + 77
    record = struck(netlist, random_bits(0, 3 * BLOCK + 5, 1), strikes=5, horizon=horizon)
    unread, hidden, shown = (rows_by_net(record)[net] for net in range(3))
    assert [unread[name] for name in STRIKE_COLUMNS] == [5, 0, 0, 0, 0, 0, None, None, 0, 0]
    lives = [horizon, horizon]
    assert [hidden[name] for name in STRIKE_COLUMNS] == [5, 0, 0, 0, 5, 5, None, None, *lives]
    assert [shown[name] for name in STRIKE_COLUMNS] == [5, 5, 5, 0, 0, 5, 0, 0, *lives]
    assert shown["wrong"] == 5 * horizon


@pytest.mark.parametrize(
    ("window", "horizon", "outcome"),
    [(2, 50, "silent"), (3, 50, "detected"), (2, 4, "silent"), (2, 3, "undecided")],
)
def test_a_late_alarm_counts_within_both_the_window_and_the_horizon(window, horizon, outcome):
    # The input is always 0. An error in it is an output a cycle later, and an alarm 3 cycles after.
    ports = data(1), Port(name="error", nets=(4,), role="alarm")
    netlist = make_netlist(1, [("dff", net) for net in range(4)], [], output_ports=ports)
    bits = np.zeros((2 * BLOCK + 9, 1), np.uint8)
    row = rows_by_net(struck(netlist, bits, strikes=6, horizon=horizon, alarm_window=window))[0]
    assert row["outcome"] == outcome
    assert row["strikes_silent"] == 6 * (outcome == "silent")
    assert row["strikes_detected"] == 6 * (outcome == "detected")


def test_without_a_clock_every_vector_is_a_strike():
    netlist, bits = flagged_netlist(1, clocked=False), random_bits(0, BLOCK + 30, 6)
    record, golden = struck(netlist, bits), naive_run(netlist, bits)[0]
    assert (record.info["strikes"], record.info["horizon"]) == (len(bits), None)
    assert len(record.masked) > 0 < len(record.signatures)
    for row in rows_by_net(record).values():
        outcomes, _ = judge(golden, naive_run(netlist, bits, fault_of(row["id"]))[0], 0)
        counts, latency = Counter(outcomes.values()), 0 if outcomes else None
        fates = [len(bits), len(outcomes), counts["silent"], counts["detected"], 0, 0]
        assert [row[name] for name in STRIKE_COLUMNS] == [*fates, latency, latency, 0, 0]
        if outcomes:
            assert row["activation"] == len(outcomes) / len(bits)
            assert row["witness_strikes"] == [witness["vector"] for witness in row["witnesses"]]


def test_rows_depend_neither_on_jobs_nor_on_the_other_sites_nor_on_a_cluster():
    class Workers:
        def run(self, work, tasks):
            return [(index, work(task)) for index, task in enumerate(tasks)][::-1]

    netlist, bits = random_netlist(2, clocked=True, size=700), random_bits(0, 2 * BLOCK + 50, 6)
    options = {"strikes": 3, "horizon": 40, "alarm_window": 2}
    every = struck(netlist, bits, **options)
    for other in ({"jobs": 2}, {"cluster": Workers()}):
        again = struck(netlist, bits, **options, **other)
        assert (again.signatures, again.masked) == (every.signatures, every.masked)
    few, rows = struck(netlist, bits, sample=40, **options), rows_by_net(every)
    assert len(few.signatures) > 5
    for net, row in rows_by_net(few).items():
        assert row | {"probability": 1} == rows[net] | {"probability": 1}
    with_errors = [row["id"] for row in few.signatures.to_pylist() if row["wrong"]]
    assert sorted(sample_masks(few)["id"].to_pylist()) == sorted(with_errors)
    assert audit(few, simulate=True, jobs=1) is None
    other_horizon = dataclasses.replace(few, info={**few.info, "horizon": 41})
    assert audit(other_horizon, simulate=True, jobs=1) is not None


def with_reset(role):
    ports = Port(name="x", nets=(0,)), Port(name="rst", nets=(1,), role=role)
    return make_netlist(2, [("dff", 0)], [], input_ports=ports, output_ports=(data(2),))


@given(
    seed=st.integers(0, 2**32),
    cycles=st.sampled_from([9, 60, BLOCK, BLOCK + 40]),
    strikes=st.sampled_from([1, 7, 100]),
    horizon=st.integers(1, 8),
    role=st.sampled_from(["reset", "reset_n"]),
)
def test_strikes_avoid_resets_and_leave_room_for_the_horizon(seed, cycles, strikes, horizon, role):
    bits = random_bits(seed, cycles, 2)
    bits[0, 1] = idle = role == "reset_n"
    eligible = np.flatnonzero(bits[: cycles - horizon + 1, 1] == idle)
    plan = plan_strikes(with_reset(role), stimulus_of(bits), seed, strikes=strikes, horizon=horizon)
    assert plan.strikes == min(strikes, len(eligible))
    sites = [Fault(net, GATE_OUTPUT, FLIP) for net in range(50)]
    drawn = np.array([plan.cycles(turn, sites) for turn in range(plan.strikes)])
    assert np.isin(drawn, eligible).all()
    for turn, struck_cycles in enumerate(drawn):
        span = plan.span(turn)
        assert span.start <= struck_cycles.min() <= struck_cycles.max() <= span.stop - horizon
    if strikes >= len(eligible):
        assert (eligible == drawn.T).all()


def test_each_site_has_cycles_of_its_own_and_all_cycles_are_equally_likely():
    # 3 strikes do not divide the 10 eligible cycles evenly.
    stimulus = stimulus_of(np.zeros((14, 2), np.uint8))
    plan = plan_strikes(with_reset("reset"), stimulus, 0, strikes=3, horizon=5)
    sites = [Fault(net, GATE_OUTPUT, FLIP) for net in range(20_000)]
    drawn = np.concatenate([plan.cycles(turn, sites) for turn in range(3)])
    assert np.bincount(drawn) / len(drawn) == pytest.approx([0.1] * 10, abs=0.005)


@pytest.mark.parametrize(
    ("level", "options", "message"),
    [
        (1, {}, "toy is in reset in all of the 11 cycles"),
        (0, {"horizon": 21}, "--horizon 21: the stimulus of toy has only 20 cycles"),
        (0, {"alarm_window": 10}, "--alarm-window 10: a strike is followed for only 10 cycles"),
    ],
)
def test_a_plan_that_could_show_nothing_is_refused(level, options, message):
    stimulus = stimulus_of(np.full((20, 2), level, np.uint8))
    with pytest.raises(OptionError, match=message):
        plan_strikes(with_reset("reset"), stimulus, 0, **options)
