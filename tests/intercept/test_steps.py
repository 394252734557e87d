"""How `inject`, `watch` and `record` count steps, in training loops of plain torch.

The loops have several optimizers, loss scalers, closures, alarm handlers that raise, or no
optimizer at all. The oracles are the loop's own counter, the optimizer's state, and a `twin`: an
identical model that is trained without a fault.

An alarm handler is the `on_alarm` function of `watch`. With `on_alarm=id`, an alarm is only listed
in `monitor.alarms`. The probe is the detector that runs an extra matmul whose answer is known.
"""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import stuckat
from rigs import EVERYWHERE, PHASES, SIGN, replay, whole_numbers
from stuckat.core.trace import read_trace
from stuckat.detect import watch
from studies import NEGATING

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# Exact mode sends matmuls through faulty gates. Here one of four units makes every sum negative.
EXACT = {"fault": NEGATING, "chip": stuckat.Chip(1, 2, 2)}
# Replay writes errors into results. Here it negates every forward output.
REPLAY = {"fault": SIGN, "phase": "fwd_outputs", **EVERYWHERE}
BF16_SIGN = stuckat.BitFlip([15])
MODES = ["exact", "replay"]
in_both_modes = pytest.mark.parametrize("fault", [EXACT, REPLAY], ids=MODES)
ROWS, WIDTH = 4, 8
FORWARD_MACS = 2 * ROWS * WIDTH * WIDTH  # the multiply-accumulates in one forward pass of `mlp`


class AlarmError(Exception):
    pass


def raise_alarm(alarm):
    raise AlarmError(alarm)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def loss_of(model, step):
    rows = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(step))
    return (model(rows).float() - rows).square().mean()


def weights_of(model):
    return parameters_to_vector(model.parameters()).detach()


def steps_in(table):
    return sorted(set(table["step"].to_pylist()))


def alarms_of(monitor):
    return [(alarm.detector, alarm.step) for alarm in monitor.alarms]


def muon_and_adamw(model):
    muon = torch.optim.Muon([model[0].weight, model[2].weight])
    return [muon, torch.optim.AdamW([model[0].bias, model[2].bias])]


def adamw_per_layer(model, **options):
    return [torch.optim.AdamW(layer.parameters(), **options) for layer in model[::2]]


def train(model, optimizers, steps):
    for step in steps:
        model.zero_grad()
        loss_of(model, step).backward()
        for optimizer in optimizers:
            optimizer.step()


def closure_for(model, step):
    def closure():
        model.zero_grad()
        loss = loss_of(model, step)
        loss.backward()
        return loss

    return closure


@contextlib.contextmanager
def inject_watch_and_record(model, optimizer, folder, fault, **options):
    """Give an injection, a monitor and a recording. The monitor is attached first."""
    with (
        watch(model, optimizer, on_alarm=id) as monitor,
        stuckat.inject(model, **fault, optimizer=optimizer, **options) as run,
        stuckat.record(model, folder / "trace.arrow", optimizer=optimizer) as recording,
    ):
        yield run, monitor, recording


# Several optimizers


@in_both_modes
def test_a_step_ends_when_each_optimizer_has_stepped(fault, tmp_path):
    model, twin = mlp(), mlp()
    optimizers, twins = muon_and_adamw(model), muon_and_adamw(twin)
    train(twin, twins, range(3))
    with inject_watch_and_record(model, optimizers, tmp_path, fault, start=3, stop=4) as (
        run,
        monitor,
        recording,
    ):
        train(model, optimizers, range(3))
        assert torch.equal(weights_of(model), weights_of(twin))
        train(model, optimizers, range(3, 5))
    assert run.step == monitor.step == recording.steps == 5
    assert steps_in(run.events) == [3]
    assert {alarm.step for alarm in monitor.alarms} <= {3}
    assert steps_in(recording.trace.table) == [0, 1, 2, 3, 4]


# Each of Muon's five iterations has three matmuls, for each of the two weights.
MUONS_MATMULS = 2 * 5 * 3


def test_exact_mode_corrupts_muons_matmuls_by_default():
    model = mlp()
    optimizers = muon_and_adamw(model)
    with stuckat.inject(model, **EXACT, optimizer=optimizers, start=1) as run:
        train(model, optimizers, range(2))
    optimizer_events = [row for row in run.events.to_pylist() if row["phase"] == "optimizer"]
    assert [(row["step"], row["layer"]) for row in optimizer_events] == [
        (1, "<outside>")
    ] * MUONS_MATMULS


@pytest.mark.parametrize("fault", [EXACT, {"fault": BF16_SIGN, **EVERYWHERE}], ids=MODES)
def test_a_fault_in_the_optimizers_phase_changes_only_muons_update(fault):
    model, twin = mlp(), mlp()
    train(twin, muon_and_adamw(twin), range(1))
    optimizers = muon_and_adamw(model)
    with stuckat.inject(model, **fault, optimizer=optimizers, phase="optimizer") as run:
        train(model, optimizers, range(1))
    assert run.events["phase"].to_pylist() == ["optimizer"] * MUONS_MATMULS
    for (name, weight), healthy in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert torch.equal(weight.grad, healthy.grad)
        assert torch.equal(weight, healthy) == name.endswith("bias")


def test_replay_leaves_muon_alone_by_default():
    model = mlp()
    optimizers = muon_and_adamw(model)
    with replay(model, SIGN, optimizer=optimizers, **EVERYWHERE) as run:
        train(model, optimizers, range(20))
    assert set(run.events["phase"].to_pylist()) == set(PHASES)


def test_a_trace_with_muons_matmuls_reads_back(tmp_path):
    model = mlp()
    optimizers = muon_and_adamw(model)
    with stuckat.record(model, tmp_path / "trace.arrow", optimizer=optimizers) as recording:
        train(model, optimizers, range(2))
    assert recording.macs["optimizer"] == 2 * MUONS_MATMULS * WIDTH**3
    assert recording.macs["fwd_outputs"] == 2 * FORWARD_MACS
    rows = read_trace(recording.path).table.to_pylist()
    optimizer_labels = {(row["step"], row["layer"]) for row in rows if row["phase"] == "optimizer"}
    assert optimizer_labels == {(0, "<outside>"), (1, "<outside>")}


@in_both_modes
@pytest.mark.parametrize("order", [1, -1], ids=["rare one last", "rare one first"])
def test_steps_stop_waiting_for_an_optimizer_that_steps_more_rarely(fault, order, tmp_path):
    model = mlp()
    often, rarely = optimizers = adamw_per_layer(model)
    with inject_watch_and_record(model, optimizers, tmp_path, fault, start=4, stop=5) as (
        run,
        monitor,
        recording,
    ):
        for step in range(8):
            # Only the second step of `often` shows that `rarely` has missed its turn.
            assert step == 1 or run.step == monitor.step == step
            is_healthy = torch.equal(model[0](torch.eye(WIDTH)), model[0].weight.T + model[0].bias)
            assert is_healthy == (step != 4)
            train(model, [often, rarely][::order] if step % 3 == 2 else [often], [step])
    assert recording.steps == often.state[model[0].weight]["step"] == 8


def test_one_broken_weight_raises_one_alarm_though_its_optimizer_steps_rarely():
    model = mlp()
    often, rarely = optimizers = adamw_per_layer(model)
    with watch(model, optimizers, "weights", on_alarm=id) as monitor:
        for step in range(9):
            for weight in model.parameters():
                weight.grad = torch.ones_like(weight)
            if step % 3 == 2:
                model[2].bias.grad[0] = math.nan
                rarely.step()
            often.step()
    assert [(alarm.step, alarm.layer) for alarm in monitor.alarms] == [(2, "2")]


# Loss scalers


@in_both_modes
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_counts_once_if_a_scaler_skips_one_of_two_optimizers(fault, fused, tmp_path):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizers = adamw_per_layer(model, fused=fused)
    with inject_watch_and_record(model, optimizers, tmp_path, fault, start=4) as (
        run,
        monitor,
        recording,
    ):
        for step in range(5):
            assert run.step == monitor.step == step
            model.zero_grad()
            scaler.scale(loss_of(model, step)).backward()
            if step in (1, 2):
                model[0 if step == 1 else 2].weight.grad[0, 0] = math.inf
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
    assert [optimizers[n].state[model[2 * n].weight]["step"] for n in (0, 1)] == [4, 4]
    assert (recording.steps, steps_in(run.events)) == (5, [4])
    assert {alarm.step for alarm in monitor.alarms} <= {4}


def test_an_overflow_under_fused_adamw_counts_as_a_step_and_raises_no_alarm():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", 2.0**24)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    signals = ["grad_norm", "moment_mean", "moment_max", "loss"]
    statistics = [("nan", signal) for signal in signals] + [("published_bound", "grad_norm")]
    with watch(model, optimizer, ["probe", "checksum", "weights", *statistics]) as monitor:
        for step in range(12):
            with torch.autocast("cpu", torch.float16):
                monitor.observe(loss := loss_of(model, step))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (monitor.step, monitor.alarms) == (12, ())
    assert 0 < optimizer.state[model[0].weight]["step"] < 10


def test_leaving_the_block_removes_every_hook_from_the_scaler_and_the_optimizer(tmp_path):
    model, step = mlp(), torch.amp.GradScaler.step
    optimizer = torch.optim.AdamW(model.parameters())
    with inject_watch_and_record(model, optimizer, tmp_path, EXACT) as (run, monitor, _):
        train(model, [optimizer], range(1))
    optimizer.step()
    assert run.step == monitor.step == 1
    assert torch.amp.GradScaler.step is step
    assert not optimizer._optimizer_step_pre_hooks | optimizer._optimizer_step_post_hooks


# Closures, and handlers that raise


@in_both_modes
def test_all_of_lbfgss_evaluations_are_one_step(fault, tmp_path):
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    with inject_watch_and_record(model, optimizer, tmp_path, fault, start=2) as (
        run,
        monitor,
        recording,
    ):
        for step in range(3):
            optimizer.step(closure_for(model, step))
    assert run.step == monitor.step == recording.steps == 3
    assert steps_in(run.events) == [2]
    assert {alarm.step for alarm in monitor.alarms} <= {2}
    evaluations = optimizer.state[model[0].weight]["func_evals"]
    assert evaluations > 6
    assert recording.macs["fwd_outputs"] == evaluations * FORWARD_MACS


def test_a_matmul_in_a_closures_loss_is_not_in_the_optimizer_phase(tmp_path):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with stuckat.record(model, tmp_path / "trace.arrow", optimizer=optimizer) as recording:
        optimizer.step(lambda: (model(torch.ones(ROWS, WIDTH)) @ torch.eye(WIDTH)).sum().backward())
    assert "optimizer" not in recording.macs
    assert recording.macs["fwd_outputs"] == FORWARD_MACS + ROWS * WIDTH * WIDTH


WAYS_TO_STEP = {
    "plain": lambda optimizer, closure: (closure(), optimizer.step()),
    "closure": lambda optimizer, closure: optimizer.step(closure),
    "keyword": lambda optimizer, closure: optimizer.step(closure=closure),
}


@pytest.mark.parametrize("fault", [EXACT, {"fault": SIGN, **EVERYWHERE}], ids=MODES)
@pytest.mark.parametrize(
    ("kind", "call"), [("AdamW", "plain"), ("AdamW", "keyword"), ("LBFGS", "closure")]
)
def test_a_handler_that_raises_stops_wrong_gradients_before_they_reach_the_weights(
    fault, kind, call
):
    model = mlp()[:1]  # With one layer, the weight's gradient is checked in every third step.
    optimizer = getattr(torch.optim, kind)(model.parameters())
    fault = fault | {"phase": "bwd_grad_weights", "start": 1, "stop": 2}
    with (
        stuckat.inject(model, **fault, optimizer=optimizer) as run,
        watch(model, optimizer, "checksum", on_alarm=raise_alarm) as monitor,
    ):
        WAYS_TO_STEP[call](optimizer, closure_for(model, 0))
        before = weights_of(model)
        for _ in range(2):  # the step is checked again when it is tried again
            with pytest.raises(AlarmError, match="checksum at step 1"):
                WAYS_TO_STEP[call](optimizer, closure_for(model, 1))
            assert torch.equal(weights_of(model), before)
            assert run.step == monitor.step == 1
            # A matmul outside the model is not mistaken for one of the interrupted optimizer's.
            rows = whole_numbers(WIDTH, WIDTH)
            assert torch.equal(rows @ torch.eye(WIDTH), rows)
        run.skip_step()
        monitor.skip_step()
        WAYS_TO_STEP[call](optimizer, closure_for(model, 2))
        assert run.step == monitor.step == 3
    assert not torch.equal(weights_of(model), before)


@pytest.mark.parametrize("call", WAYS_TO_STEP)
def test_a_step_that_the_probe_stopped_is_probed_again_and_other_matmuls_stay_healthy(call):
    model, rows = mlp(), whole_numbers(WIDTH, WIDTH)
    optimizer, before = torch.optim.AdamW(model.parameters()), weights_of(model)
    with (  # noqa: PT031
        pytest.warns(UserWarning, match="its optimizer never stepped"),
        stuckat.inject(model, **EXACT, optimizer=optimizer),
        watch(model, optimizer, "probe", on_alarm=raise_alarm),
    ):
        for _ in range(2):
            with pytest.raises(AlarmError, match="probe at step 0"):
                WAYS_TO_STEP[call](optimizer, closure_for(model, 0))
            assert torch.equal(rows @ torch.eye(WIDTH), rows)
    assert torch.equal(weights_of(model), before)


@in_both_modes
@pytest.mark.parametrize("scaled", [False, True])
def test_every_counter_still_counts_a_step_whose_alarm_handler_raises(fault, scaled, tmp_path):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", enabled=scaled)
    optimizer, stopped = torch.optim.AdamW(model.parameters()), []
    with (
        watch(model, optimizer, "nan", on_alarm=raise_alarm) as monitor,
        inject_watch_and_record(model, optimizer, tmp_path, fault, start=3) as (
            run,
            other,
            recording,
        ),
    ):
        for step in range(4):
            assert monitor.step == run.step == other.step == step
            monitor.observe(math.nan if step == 1 else 1.0)
            scaler.scale(loss_of(model, step)).backward()
            try:
                scaler.step(optimizer)
            except AlarmError:
                stopped.append(step)
            scaler.update()
    assert (stopped, steps_in(run.events), recording.steps) == ([1], [3], 4)


def test_a_subclass_that_calls_its_parents_step_counts_once(tmp_path):
    class Clipped(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = mlp()
    torch.optim.SGD(model.parameters())  # Once an SGD exists, SGD's own `step` runs hooks too.
    optimizer = Clipped(model.parameters())
    with inject_watch_and_record(model, optimizer, tmp_path, EXACT) as (run, monitor, recording):
        for step, call in enumerate(WAYS_TO_STEP.values()):
            call(optimizer, closure_for(model, step))
    assert run.step == monitor.step == recording.steps == 3


# Without an optimizer


@in_both_modes
def test_each_outermost_call_of_the_model_or_of_a_part_is_a_step(fault, tmp_path):
    model, rows = mlp(), whole_numbers(ROWS, WIDTH)
    parts = [model, model[0], model[1], model[2], model]
    healthy = [part(rows) for part in parts]
    with (
        inject_watch_and_record(model, None, tmp_path, fault, layer="2", start=3, stop=4) as (
            run,
            _,
            recording,
        ),
        torch.inference_mode(),
    ):
        same = [torch.equal(part(rows), out) for part, out in zip(parts, healthy, strict=True)]
    assert same == [True, True, True, False, True]
    assert steps_in(run.events) == [3]
    # Step 2 calls only the Tanh, which has no matmul to record.
    assert (recording.steps, steps_in(recording.trace.table)) == (5, [0, 1, 3, 4])


@in_both_modes
def test_without_an_optimizer_an_alarm_comes_within_the_faulty_call(fault):
    model = mlp().eval()
    with (
        stuckat.inject(model, **fault, start=4, stop=5),
        watch(model, on_alarm=id) as monitor,
        torch.no_grad(),
    ):
        for step in range(7):
            loss_of(model, step)
            assert {alarm.step for alarm in monitor.alarms} == ({4} if step >= 4 else set())


def test_without_an_optimizer_a_statistic_alarms_as_soon_as_it_observes_the_loss():
    """A statistic is a detector that watches a signal. "spike" looks for a jump in the loss."""
    model = mlp().eval()
    with watch(model, None, "spike", on_alarm=raise_alarm) as monitor, torch.no_grad():
        with replay(model, stuckat.BitFlip([30]), layer="2", start=70, stop=71, **EVERYWHERE):
            for step in range(70):
                monitor.observe(loss_of(model, step))
            loss = loss_of(model, 70)
            with pytest.raises(AlarmError, match="spike at step 70"):
                monitor.observe(loss)
            loss_of(model, 71)
        assert alarms_of(monitor) == [("spike", 70)]


def test_without_an_optimizer_a_restored_monitor_resumes_its_count_of_steps():
    model = mlp()
    with watch(model, None, "nan") as first:
        for step in range(3):
            first.observe(loss_of(model, step))
    with watch(model, None, "nan", on_alarm=id) as second:
        second.load_state_dict(first.state_dict())
        second.observe(loss_of(model, 3) * math.nan)
    assert alarms_of(second) == [("nan", 3)]
