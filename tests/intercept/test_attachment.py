"""`inject` and `watch` keep working while the model and the process change around them.

The tests replace layers, register operations, and add threads and other models. They use two faults
from tests/injector/rigs.py. `UNSIGNED` is a stuck sign bit that turns A @ B into |A| @ B, and
`SIGN` flips the sign of some of a layer's results. The oracles are the fault-free result, and the
rows that each test expects in `run.events`. `labels_of` counts those rows by (step, layer, phase).

`on_alarm=id` makes an alarm do nothing, apart from being listed in `monitor.alarms`.
"""

import copy
import threading

import pytest
import torch
from torch import nn

import stuckat
from rigs import SIGN, UNSIGNED, filled, labels_of, whole_numbers
from stuckat.detect import watch

pytestmark = pytest.mark.filterwarnings("error:the fault")


def network():
    """Give a model of two linear layers, an optimizer that changes nothing, and an input."""
    model = filled(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    return model, torch.optim.SGD(model.parameters(), lr=0), whole_numbers(4, 4)


@pytest.mark.parametrize("fault", [UNSIGNED, {"fault": SIGN}])
def test_a_layer_that_is_replaced_while_the_model_is_attached_is_followed(fault):
    model, _, x = network()
    with watch(model, on_alarm=id):
        model[1] = nn.Linear(4, 4)
        with stuckat.inject(model, layer="1", **fault) as run:
            model(x)
            model[1] = nn.Sequential(nn.Linear(4, 4))
            model(x)
    assert labels_of(run.events) == {(0, "1", "fwd_outputs"): 1, (1, "1.0", "fwd_outputs"): 1}


def test_an_operation_that_is_registered_while_the_model_is_watched_is_reported():
    model, _, x = network()
    with watch(model, on_alarm=id):

        @torch.library.custom_op("stuckat_tests::late", mutates_args=())
        def late(x: torch.Tensor) -> torch.Tensor:
            return x + 1

        model[0].register_forward_pre_hook(lambda _, inputs: late(*inputs))
        with (
            pytest.warns(UserWarning, match="stuckat_tests::late"),
            stuckat.inject(model, **UNSIGNED),
        ):
            model(x)


def test_another_threads_matmul_during_an_update_is_healthy():
    model, _, x = network()
    products = []

    class Slow(torch.optim.SGD):
        def step(self):
            loader = threading.Thread(target=lambda: products.append(x @ x))
            loader.start()
            loader.join()

    optimizer = Slow(model.parameters())
    with stuckat.inject(model, optimizer=optimizer, **UNSIGNED):
        model(x)
        optimizer.step()
    assert torch.equal(products[0], x @ x)


def test_a_second_model_is_corrupted_only_when_it_takes_the_injected_models_output():
    model, _, x = network()
    teacher = copy.deepcopy(model[0])
    healthy = teacher(x)
    with stuckat.inject(model, **UNSIGNED) as run:
        for _ in range(2):
            teacher(model(x))
            assert torch.equal(teacher(x), healthy)
    assert run.events["layer"].to_pylist().count("<outside>") == 2


def test_an_optimizer_that_never_steps_is_reported_by_exact_mode_and_by_a_watcher():
    """Both `inject` and `watch` must warn. Exact mode sends operands through the faulty gates."""
    model, optimizer, x = network()
    with (
        pytest.warns(UserWarning, match="its optimizer never stepped") as warned,
        watch(model, optimizer, "recompute"),  # This check cannot see the fault, so it is quiet.
        stuckat.inject(model, optimizer=optimizer, **UNSIGNED),
    ):
        model(model(x))
    assert len(warned) == 2


def test_matmuls_are_intercepted_only_around_the_steps_that_need_it():
    """Faults act in steps 2 and 50. We intercept matmuls with a kernel under BackendSelect."""
    model, optimizer, x = network()
    intercepted = []
    sites = [
        stuckat.FaultSite(SIGN, start=step, stop=step + 1, phase="fwd_outputs") for step in (2, 50)
    ]
    with stuckat.inject(model, sites, optimizer=optimizer) as run:
        for _ in range(51):
            intercepted += [
                torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")
            ]
            model(x)
            optimizer.step()
    # Interception starts in the fault's step, and stops after 32 idle steps.
    assert intercepted == [False] * 2 + [True] * 32 + [False] * 16 + [True]
    assert run.events["outcome"].to_pylist() == ["hit"] * 2


def test_a_parameter_that_starts_infinite_raises_no_alarm_and_hides_no_later_nan():
    model, _, x = network()
    model.mask = nn.Parameter(torch.tensor([0, -torch.inf]))
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, on_alarm=id) as monitor:
        for step in range(3):
            model(x).sum().backward()
            model[1].weight.grad[0, 0] = torch.nan if step == 2 else 0
            optimizer.step()
    assert [(alarm.detector, alarm.step, alarm.layer) for alarm in monitor.alarms] == [
        ("weights", 2, "1")
    ]


def test_a_parametrized_linear_is_checked():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)))
    x = torch.randn(4, 4)
    with (
        watch(model, detectors="checksum", on_alarm=id) as monitor,
        stuckat.inject(model, UNSIGNED["fault"], chip=stuckat.Chip(1, 2, 2)),
    ):
        model(x)
    assert [alarm.layer for alarm in monitor.alarms] == ["0"]
