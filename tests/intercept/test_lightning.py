"""`inject`, `watch` and `record` under Lightning's trainer: steps, precision and checkpoints.

The oracles are the trainer's `global_step`, and a `twin`: a second, identical run that has no fault
or was never interrupted.

The probe is the detector that runs an extra matmul whose right answer is known. `on_alarm=id` makes
an alarm do nothing, apart from being listed in `monitor.alarms`.
"""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import stuckat
from rigs import EVERYWHERE, ONE_NEGATED
from stuckat.detect.checks import schedule as checks
from studies import NEGATING

lightning = pytest.importorskip("lightning.pytorch")

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning",
    "ignore::FutureWarning:lightning",
    "error:.*(never ran|saw no|the fault|stuckat):UserWarning",
)
# Exact mode sends matmuls through faulty gates. Here one of four units makes every sum negative.
EXACT = {"fault": NEGATING, "chip": stuckat.Chip(1, 2, 2)}
# Replay writes errors into results. Here it flips bit 15 of every forward output.
REPLAY = {"fault": stuckat.BitFlip([15]), "phase": "fwd_outputs", **EVERYWHERE}
in_both_modes = pytest.mark.parametrize("fault", [EXACT, REPLAY], ids=["exact", "replay"])
ROWS, WIDTH = 4, 8
DATA = torch.randn(24 * ROWS, WIDTH, generator=torch.Generator().manual_seed(0))


class Autoencoder(lightning.LightningModule):
    """A module without a `forward`: its `training_step` calls the layers directly."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.decoder = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.losses = []

    def loss_of(self, rows):
        return (self.decoder(self.encoder(rows).tanh()).float() - rows).square().mean()

    def training_step(self, rows, number):
        loss = self.loss_of(rows)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Validated(Autoencoder):
    def validation_step(self, rows, number):
        self.loss_of(rows)


class Alternating(Autoencoder):
    """Each of two optimizers has its own forward and backward pass, as in a GAN.

    The decoder's optimizer steps only once in `decoder_every` batches.
    """

    def __init__(self, decoder_every=1):
        super().__init__()
        self.automatic_optimization, self.decoder_every = False, decoder_every

    def training_step(self, rows, number):
        decoder_steps = number % self.decoder_every == 0
        for optimizer in self.optimizers()[: 2 if decoder_steps else 1]:
            optimizer.zero_grad()
            self.manual_backward(super().training_step(rows, number))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters()) for part in (self.encoder, self.decoder)]


def trainer_with(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=False, **quiet, **options
    )


def fit(module, *callbacks, resume=None, **options):
    trainer = trainer_with(*callbacks, **options)
    validation = DataLoader(DATA[:ROWS], ROWS) if isinstance(module, Validated) else None
    trainer.fit(module, DataLoader(DATA, ROWS), validation, ckpt_path=resume)
    return trainer


def callbacks_for(fault, detectors=("probe", "checksum", "weights", "nan"), **options):
    """Give a callback that injects the fault, and one that watches with these detectors."""
    return (
        stuckat.LightningInjectionCallback(**fault, **options),
        stuckat.detect.LightningWatchCallback(list(detectors), on_alarm=id),
    )


def steps_in(table):
    return sorted(set(table["step"].to_pylist()))


def first_difference(module, twin):
    """Give the index of the first loss that differs from the fault-free twin's."""
    pairs = enumerate(zip(module.losses, twin.losses, strict=True))
    return next(index for index, (loss, healthy) in pairs if loss != healthy)


def probed_steps(watching):
    """List the steps in which the probe raised an alarm."""
    return [alarm.step for alarm in watching.monitor.alarms if alarm.detector == "probe"]


def weights_of(module):
    return parameters_to_vector(module.parameters()).detach()


def scaled_fp16(scale):
    scaler = torch.amp.GradScaler("cpu", scale)
    return [lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)]


@in_both_modes
@pytest.mark.parametrize("micro_batches", [1, 3])
def test_steps_match_lightnings_global_step_though_forward_is_never_called(fault, micro_batches):
    options = {"max_steps": 5, "accumulate_grad_batches": micro_batches}
    injecting, watching = callbacks_for(fault, start=3, stop=4)
    trainer = fit(module := Autoencoder(), injecting, watching, **options)
    fit(twin := Autoencoder(), **options)
    assert injecting.run.step == watching.monitor.step == trainer.global_step == 5
    assert steps_in(injecting.events) == [3]
    assert first_difference(module, twin) == 3 * micro_batches
    assert probed_steps(watching) == ([3] if fault is EXACT else [])


@in_both_modes
def test_validation_adds_no_step_and_an_idle_fault_changes_nothing(fault):
    """The fault would start in step 7, but training ends after step 6."""
    options = {"max_steps": 7, "val_check_interval": 2}
    injecting, watching = callbacks_for(fault, start=7)
    with pytest.warns(UserWarning, match="REACHED NOTHING"):
        trainer = fit(module := Validated(), injecting, watching, **options)
    fit(twin := Validated(), **options)
    assert injecting.run.step == watching.monitor.step == trainer.global_step == 7
    assert torch.equal(weights_of(module), weights_of(twin))
    assert watching.monitor.alarms == ()


@in_both_modes
@pytest.mark.parametrize("kind", [Autoencoder, Alternating])
def test_a_resumed_run_ends_as_an_unbroken_one_does(fault, kind, tmp_path):
    options = {"limit_train_batches": 3}
    fault = fault | {"start": 1, "stop": 8, "rate": 0.8}
    unbroken, unbroken_watching = callbacks_for(fault)
    fit(twin := kind(), unbroken, unbroken_watching, max_epochs=3, **options)
    fit(kind(), *callbacks_for(fault), max_epochs=1, **options).save_checkpoint(tmp_path / "last")
    injecting, watching = callbacks_for(fault)
    fit(module := kind(), injecting, watching, max_epochs=3, resume=tmp_path / "last", **options)
    assert torch.equal(weights_of(module), weights_of(twin))
    assert steps_in(injecting.events) == [step for step in steps_in(unbroken.events) if step >= 3]
    # In its first step, the resumed run does not know the layers yet, and checks the first one.
    resumed_alarms, unbroken_alarms = (
        [alarm for alarm in callback.monitor.alarms if alarm.step > 3]
        for callback in (watching, unbroken_watching)
    )
    assert resumed_alarms == unbroken_alarms != []


@in_both_modes
def test_under_bf16_mixed_the_fault_and_the_probe_both_use_bf16(fault, monkeypatch):
    probed, probe = [], checks.probe

    def note_dtype_and_probe(dtype, *args):
        probed.append(dtype)
        return probe(dtype, *args)

    monkeypatch.setattr(checks, "probe", note_dtype_and_probe)
    injecting, watching = callbacks_for(fault, start=2)
    fit(Autoencoder(), injecting, watching, max_steps=4, precision="bf16-mixed")
    assert probed == [torch.bfloat16] * 6  # Every second step has two probes.
    assert set(injecting.events["tensor_format"].to_pylist()) == {"bf16"}
    assert probed_steps(watching) == ([2, 3] if fault is EXACT else [])


@in_both_modes
def test_with_two_optimizers_a_step_ends_when_both_have_stepped(fault):
    injecting, watching = callbacks_for(fault, start=2, stop=3)
    fit(module := Alternating(), injecting, watching, max_epochs=1, limit_train_batches=4)
    fit(twin := Alternating(), max_epochs=1, limit_train_batches=4)
    assert injecting.run.step == watching.monitor.step == 4
    assert steps_in(injecting.events) == [2]
    assert first_difference(module, twin) == 2 * 2  # Each step before the fault has two losses.
    assert probed_steps(watching) == ([2] if fault is EXACT else [])


def test_a_resumed_run_keeps_its_step_if_one_optimizer_steps_more_rarely(tmp_path):
    options = {"limit_train_batches": 5}
    first = callbacks_for(EXACT)
    fit(Alternating(3), *first, max_epochs=1, **options).save_checkpoint(tmp_path / "last")
    injecting, watching = callbacks_for(EXACT)
    fit(Alternating(3), injecting, watching, max_epochs=2, resume=tmp_path / "last", **options)
    assert steps_in(injecting.events)[0] == probed_steps(watching)[0] == 5
    assert injecting.run.step == watching.monitor.step == 10


def test_the_callbacks_resume_at_the_step_of_a_checkpoint_that_was_saved_without_them(tmp_path):
    options = {"limit_train_batches": 3}
    fit(Alternating(), max_epochs=1, **options).save_checkpoint(tmp_path / "last")
    injecting, watching = callbacks_for(EXACT)
    fit(Alternating(), injecting, watching, max_epochs=2, resume=tmp_path / "last", **options)
    assert steps_in(injecting.events) == probed_steps(watching) == [3, 4, 5]


def test_callbacks_that_are_reused_in_a_second_trainer_start_again_at_step_zero():
    injecting, watching = callbacks_for(EXACT)
    for _ in range(2):
        fit(Autoencoder(), injecting, watching, max_steps=3)
        assert steps_in(injecting.events) == probed_steps(watching) == [0, 1, 2]


def test_the_watched_loss_is_unscaled_and_a_step_that_overflows_is_counted(monkeypatch):
    observed, plugins = [], scaled_fp16(2.0**22)
    monkeypatch.setattr(stuckat.detect.Monitor, "observe", lambda _, loss: observed.append(loss))
    watching = stuckat.detect.LightningWatchCallback()
    fit(module := Autoencoder(), watching, max_steps=8, plugins=plugins)
    assert [float(loss) for loss in observed] == module.losses
    assert plugins[0].scaler.get_scale() < 2**22
    assert (watching.monitor.step, watching.monitor.alarms) == (8, ())


def test_a_batch_that_the_module_skips_under_a_loss_scaler_is_a_step():
    class Skipping(Autoencoder):
        def training_step(self, rows, number):
            return None if number == 1 else super().training_step(rows, number)

    injecting, watching = callbacks_for(EXACT, ["probe"], start=3)
    trainer = fit(Skipping(), injecting, watching, max_steps=4, plugins=scaled_fp16(1.0))
    assert injecting.run.step == watching.monitor.step == trainer.global_step == 4
    assert probed_steps(watching) == [3]


def test_a_handler_that_raises_stops_training_before_the_update_and_both_detach():
    """The handler is the `on_alarm` function. Both callbacks must let go of the model."""

    def stop(alarm):
        raise LookupError(alarm.step)

    injecting = stuckat.LightningInjectionCallback(**EXACT, start=3)
    watching = stuckat.detect.LightningWatchCallback(on_alarm=stop)
    fit(twin := Autoencoder(), max_steps=3)
    with pytest.raises(LookupError, match="3"):
        fit(module := Autoencoder(), injecting, watching, max_steps=9)
    assert torch.equal(weights_of(module), weights_of(twin))
    assert torch.equal(module.loss_of(DATA), twin.loss_of(DATA))
    module.trainer.optimizers[0].step()
    assert injecting.run.step == watching.monitor.step == 3


def test_a_fit_can_be_recorded_if_its_optimizer_is_made_beforehand(tmp_path):
    module = Autoencoder()
    optimizer = module.configure_optimizers()
    module.configure_optimizers = lambda: optimizer
    with stuckat.record(module, tmp_path / "trace.arrow", optimizer=optimizer) as recording:
        fit(module, max_steps=3, accumulate_grad_batches=2)
    layer_macs = 3 * 2 * ROWS * WIDTH * WIDTH  # for three steps of two micro-batches
    assert recording.steps == 3
    assert recording.macs == {
        "fwd_outputs": 2 * layer_macs,
        "bwd_grad_inputs": layer_macs,
        "bwd_grad_weights": 2 * layer_macs,
    }
    assert set(recording.trace.table["layer"].to_pylist()) == {"encoder", "decoder"}


def test_a_transient_fault_strikes_each_step_once_and_spares_validation():
    def strikes(module, **options):
        injecting = stuckat.LightningInjectionCallback(**ONE_NEGATED)
        fit(module, injecting, max_steps=6, accumulate_grad_batches=2, **options)
        return injecting.events

    events = strikes(Autoencoder())
    assert events["step"].to_pylist() == list(range(6))
    assert events["strike"].null_count == 0
    assert strikes(Validated(), val_check_interval=4) == events
