"""`watch` on real training runs: its alarms, warnings, checkpoints and callbacks.

Faults are injected at a known step, layer and rank, which the alarms must name. Watched training
must end with the same weights, bit for bit, as unwatched training. A statistic's alarms during a
run are compared with those that it finds offline in the same signal.

`CHECKS` are the three checks on the arithmetic. "probe" runs an extra matmul with a known answer,
while "checksum" and "recompute" verify one of the model's matmuls in each step. A statistic, such
as "cusum", looks for a change in a signal such as the loss. A handler is an `on_alarm` function.

`NEGATING` is a stuck gate that makes a unit's sums negative, and `EXPLODING` makes them huge or
NaN. Both are injected in exact mode, which sends the model's operands through the faulty gates.
`SIGN` flips sign bits, and is injected by replay, which copies errors into a tensor.
"""

import contextlib
import copy
import functools
import io
import json
import math
import runpy
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import stuckat
from rigs import EVERYWHERE, PHASES, SIGN, UNSIGNED, checkpointed, gpt2, loss_of
from stuckat.detect import calibrate, watch
from studies import EXPLODING, NEGATING
from support import ROOT, torchrun

pytestmark = pytest.mark.filterwarnings("error::UserWarning:stuckat")
CHECKS = ["probe", "checksum", "recompute"]


def ignore(alarm):
    """Do nothing. As a handler, this keeps alarms from becoming warnings."""


def trained(model, detectors, steps=10, autocast=None, fault=None, on_alarm=ignore, **options):
    """Train a model, and return its monitor and its final weights as one vector.

    If `detectors` is None, the model is not watched. A `fault` is injected in exact mode, with
    `options` passed on to `inject`.
    """
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters())
    with contextlib.ExitStack() as stack:
        monitor = detectors and stack.enter_context(
            watch(model, optimizer, detectors, on_alarm=on_alarm)
        )
        if fault:
            options = {"mode": "exact", "chip": stuckat.Chip(1, 4, 4)} | options
            stack.enter_context(stuckat.inject(model, fault, optimizer=optimizer, **options))
        for step in range(steps):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = loss_of(model, step)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return monitor, nn.utils.parameters_to_vector(model.parameters()).detach()


def selectively_checkpointed(model):
    """Turn on activation checkpointing that saves matmul results and recomputes all else."""

    def policy(_, operation, *__, **___):
        saved = "mm" in operation.name()
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    return model


@pytest.mark.parametrize(
    ("wrap", "autocast"),
    [
        (lambda model: model, None),
        (lambda model: model, torch.bfloat16),
        (checkpointed, None),
        (lambda model: checkpointed(model, reentrant=True), None),
        (selectively_checkpointed, None),
    ],
)
def test_the_checks_run_in_every_step_and_leave_healthy_training_as_it_is(wrap, autocast):
    monitor, weights = trained(wrap(gpt2()), CHECKS, autocast=autocast)
    assert torch.equal(weights, trained(wrap(gpt2()), None, autocast=autocast)[1])
    assert monitor.alarms == ()
    assert monitor._checks.done == {"probe": 10, "checksum": 10, "recompute": 10}


@pytest.mark.parametrize("phase", [None, "bwd_grad_inputs", "bwd_grad_weights"])
def test_the_checks_leave_faulty_training_as_it_is(phase):
    options = {"fault": NEGATING, "steps": 9, "phase": phase}
    monitor, weights = trained(gpt2(), CHECKS, **options)
    assert torch.equal(weights, trained(gpt2(), None, **options)[1])
    assert {"checksum", "recompute"} <= {alarm.detector for alarm in monitor.alarms}


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_finds_a_faulty_unit_in_its_first_step(check):
    monitor, _ = trained(gpt2(), check, steps=6, fault=NEGATING, start=4, place=(0, 2, 3))
    assert {(alarm.detector, alarm.step, alarm.rank) for alarm in monitor.alarms} == {
        (check, 4, 0),
        (check, 5, 0),
    }


def test_an_alarm_names_the_faulty_layer_and_the_layers_are_checked_in_turn():
    layer = "transformer.h.1.mlp.c_fc"
    monitor, _ = trained(gpt2(), "checksum", steps=18, fault=NEGATING, layer=layer)
    assert {alarm.layer for alarm in monitor.alarms} == {layer}
    # In 18 steps, each of the 9 layers has two turns.
    assert len({alarm.step for alarm in monitor.alarms}) == 2
    assert f"checksum at step {monitor.alarms[0].step}, rank 0, layer '{layer}'" in str(
        monitor.alarms[0]
    )


def test_on_a_chip_of_one_unit_the_probe_sees_a_fault_and_recomputing_cannot():
    """The only unit makes the same error again when a matmul is recomputed, so both agree."""
    options = {key: UNSIGNED[key] for key in ("fault", "chip")}
    monitor, _ = trained(gpt2(), CHECKS, steps=1, **options)
    assert "probe" in {alarm.detector for alarm in monitor.alarms}
    assert "recompute" not in {alarm.detector for alarm in monitor.alarms}


@pytest.mark.parametrize("check", ["probe", "checksum"])
def test_a_handler_that_raises_stops_the_fault_before_it_reaches_the_weights(check):
    def stop(alarm):
        raise LookupError(alarm.step)

    model = gpt2()
    with pytest.raises(LookupError, match="3"):
        trained(model, check, fault=NEGATING, start=3, on_alarm=stop)
    weights = nn.utils.parameters_to_vector(model.parameters())
    assert torch.equal(weights, trained(gpt2(), None, steps=3)[1])


def test_without_a_handler_each_detector_warns_once():
    with pytest.warns(UserWarning, match="first alarm from probe at step 1") as warned:
        trained(gpt2(), "probe", steps=3, fault=NEGATING, start=1, on_alarm=None)
    assert len(warned) == 1


def test_a_copy_of_a_watched_model_is_not_watched():
    model = nn.Sequential(nn.Linear(4, 4))
    with watch(model, torch.optim.SGD(model.parameters())) as monitor:
        torch.save(model, io.BytesIO())
        copy.deepcopy(model)(torch.ones(2, 4))
        assert not monitor._checks.done


def test_a_detector_that_never_ran_warns_on_closing_and_an_unknown_name_is_refused():
    model = nn.Sequential(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    monitor = watch(model, optimizer, ["probe", "spike"])
    copy.deepcopy(model)(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    with pytest.warns(UserWarning, match="probe never ran|spike saw no loss") as warned:
        monitor.close()
    assert len(warned) == 2
    with pytest.raises(stuckat.StuckatError, match=r"the nearest (is|are) checksum"):
        watch(model, optimizer, "chekcsum")


def test_an_idle_detector_warns_at_the_end_of_the_third_step_and_never_again():
    model = nn.Sequential(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, ["probe", "checksum", "spike"]):
        optimizer.step()
        optimizer.step()
        with pytest.warns(UserWarning, match="never ran|saw no loss") as warned:
            optimizer.step()
        assert [str(warning.message).split()[0] for warning in warned] == [
            "probe",
            "checksum",
            "spike",
        ]
        with warnings.catch_warnings(action="error"):
            optimizer.step()


def test_an_error_in_the_block_suppresses_warnings_of_idle_detectors():
    model = nn.Sequential(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    monitor = watch(model, optimizer)
    optimizer.step()
    with warnings.catch_warnings(action="error"), pytest.raises(LookupError), monitor:
        raise LookupError


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_by_default_a_non_finite_weight_raises_one_alarm_that_names_its_layer(value):
    model = gpt2()
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, on_alarm=ignore) as monitor:
        for step in range(6):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            if step == 3:
                model.transformer.h[1].mlp.c_fc.weight.grad[2, 5] = value
            optimizer.step()
            alarms = [
                (alarm.step, alarm.layer) for alarm in monitor.alarms if alarm.detector == "weights"
            ]
            assert alarms == ([(3, "transformer.h.1.mlp.c_fc")] if step >= 3 else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [{"fault": NEGATING, "chip": stuckat.Chip(1, 4, 4)}, {"fault": SIGN, **EVERYWHERE}],
    ids=["exact", "replay"],
)
def test_matmuls_that_the_checks_run_appear_in_no_event_and_no_trace(fault, tmp_path):
    def run_with(detectors):
        model = gpt2()
        optimizer = torch.optim.SGD(model.parameters())
        with (
            watch(model, optimizer, detectors, on_alarm=ignore),
            stuckat.inject(model, **fault, optimizer=optimizer, layer="linear") as run,
            stuckat.record(model, tmp_path / "trace.arrow", optimizer=optimizer) as recording,
        ):
            for step in range(6):
                loss_of(model, step).backward()
                optimizer.step()
        return run.events.to_pylist(), recording.macs, recording.trace.digest

    assert run_with(CHECKS) == run_with("weights")


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("check", ["checksum", "recompute"])
def test_a_check_finds_a_replayed_fault_in_the_step_in_which_it_checks_that_matmul(check, phase):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters())
    with (
        watch(model, optimizer, check, on_alarm=ignore) as monitor,
        stuckat.inject(model, SIGN, optimizer=optimizer, phase=phase, start=3, density=0.5),
    ):
        for _ in range(6):
            model(torch.randn(8, 8, requires_grad=True)).square().sum().backward()
            optimizer.step()
    (alarm,) = monitor.alarms  # The layer's three matmuls take turns, so one step in three alarms.
    assert (alarm.layer, alarm.step >= 3) == ("0", True)


def watch_regression(detectors, steps, seed=0, resume_at=None, bias_from=None):
    """Watch a linear model, and return the monitor and the mean of Adam's moment in each step.

    The means are computed here, without stuckat. At the step `resume_at`, a new monitor takes over
    from a checkpoint. From the step `bias_from`, the gradients are shifted.
    """
    torch.manual_seed(seed)
    model = nn.Linear(16, 1)
    optimizer, means = torch.optim.Adam(model.parameters(), lr=0), []
    with watch(model, optimizer, detectors, on_alarm=ignore) as monitor:
        for step in range(steps):
            if resume_at and step == resume_at:
                saved = json.loads(json.dumps(monitor.state_dict()))
                monitor.close()
                monitor = watch(model, optimizer, detectors, on_alarm=ignore)
                monitor.load_state_dict(saved)
            loss = (model(torch.randn(8, 16)) * torch.randn(8, 1)).mean()
            monitor.observe(loss)
            optimizer.zero_grad()
            loss.backward()
            if bias_from is not None and step >= bias_from:
                model.weight.grad += 1
            optimizer.step()
            moments = [
                optimizer.state[weight]["exp_avg"].flatten() for weight in model.parameters()
            ]
            means.append(float(torch.cat(moments).mean()))
    monitor.close()  # The `with` block closes only the first monitor.
    return monitor, means


def test_a_statistic_alarms_at_the_same_step_online_offline_and_after_a_checkpoint():
    detector = calibrate("cusum", [watch_regression("nan", 80, seed)[1] for seed in range(1, 21)])
    monitor, means = watch_regression(detector, 80, bias_from=50)
    assert 50 <= monitor.alarms[0].step == detector.first_alarm(means)
    detector.reset()
    resumed, _ = watch_regression(copy.deepcopy(detector), 80, resume_at=48, bias_from=50)
    assert [alarm.step for alarm in resumed.alarms] == [alarm.step for alarm in monitor.alarms]
    with pytest.raises(stuckat.StuckatError, match="cusum on moment_mean"):
        watch_regression(("cusum", "loss"), 1)[0].load_state_dict(monitor.state_dict())


def test_a_step_that_a_loss_scaler_skips_is_counted_and_raises_no_alarm():
    model = nn.Linear(4, 4)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 2.0**18)
    with watch(model, optimizer, [*CHECKS, ("nan", "grad_norm"), "bound"]) as monitor:
        for _ in range(6):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(2, 4)).float().sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (monitor.step, monitor.alarms) == (6, ())
    assert scaler.get_scale() < 2**16


def test_the_callback_watches_a_hugging_face_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    settings = TrainingArguments(tmp_path, max_steps=5, gradient_accumulation_steps=2, **quiet)
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (80, 8))]
    watching = stuckat.detect.WatchCallback(["probe", "nan"], on_alarm=ignore)
    fault = stuckat.InjectionCallback(EXPLODING, mode="exact", start=3)
    Trainer(gpt2(), settings, train_dataset=data, callbacks=[watching, fault]).train()
    alarms = [(alarm.detector, alarm.step) for alarm in watching.monitor.alarms]
    assert alarms[:2] == [("probe", 3), ("nan", 3)]


@pytest.mark.slow
def test_only_the_faulty_rank_fails_the_arithmetic_checks_though_both_ranks_diverge(tmp_path):
    command, environment = torchrun(tmp_path)
    script = Path(__file__).with_name("two_ranks.py")
    subprocess.run(
        [*command, script, tmp_path, EXPLODING], env=environment, check=True, timeout=600
    )
    healthy, faulty = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert not healthy["finite"]
    assert [alarm["detector"] for alarm in healthy["alarms"]] == ["weights"]
    # Step 7 checks the first layer's forward matmul, the last one whose operands are finite.
    first = {(alarm["detector"], alarm["rank"]) for alarm in faulty["alarms"] if alarm["step"] <= 7}
    assert first - {("weights", 1)} == {("probe", 1), ("checksum", 1)}
    # A pass that only one rank suspects is run again by both, and changes neither's training.
    for report, alarms in ((healthy, []), (faulty, [6])):
        assert (report["reruns"]["alarms"], report["reruns"]["passes"].count(6)) == (alarms, 2)
        assert report["reruns"]["state"] == report["no reruns"]["state"]


def test_the_example_rolls_back_and_ends_as_a_clean_run_does(capsys):
    runpy.run_path(ROOT / "examples" / "roll_back.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "at step 47, rank 0" in printed
    assert "rolled back to step 30" in printed
    assert "Unwatched, the weights are the clean run's: False" in printed
    assert "Watched, the weights are the clean run's: True" in printed


def test_a_calibrated_detector_joins_a_resumed_run_at_the_right_step_and_is_not_modified():
    def losses(seed):
        return 1 + 5 * 0.98 ** np.arange(200) + np.random.default_rng(seed).normal(0, 0.05, 200)

    detector = stuckat.detect.calibrate("cusum", map(losses, range(40)))
    before, model = detector.state_dict(), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    options = {"first_step": 150, "on_alarm": ignore}
    with stuckat.detect.watch(model, optimizer, (detector, "loss"), **options) as monitor:
        for loss in losses(99)[150:] + (np.arange(50) >= 40):  # The loss rises by 1 at step 190.
            monitor.observe(loss)
            optimizer.step()
    assert 190 <= monitor.alarms[0].step <= 195
    assert detector.state_dict() == before
