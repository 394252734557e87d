"""`inject`'s option `target`, which puts faults in any module's output, or in stored weights.

Most tests use a fault that flips signs, so that the expected result is known exactly. A `twin` is a
copy of the model that has no fault injected.
"""

import copy
import io

import pytest
import torch
from torch import nn

import stuckat
from rigs import EVERYWHERE, MILD, SIGN, filled, gpt2, labels_of, loss_of, whole_numbers

pytestmark = pytest.mark.filterwarnings("error:the fault")


def network():
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    return filled(nn.Sequential(nn.Embedding(9, 4), block, nn.Linear(4, 4)))


TOKENS = torch.arange(6)


@pytest.mark.parametrize("layer", ["0", "1", "1.1", ""])
def test_the_named_modules_output_is_corrupted_and_nothing_within_it(layer):
    model, twin = network(), network()
    twin.get_submodule(layer).register_forward_hook(lambda _, __, output: -output)
    with stuckat.inject(model, SIGN, target="outputs", layer=layer, **EVERYWHERE) as run:
        assert torch.equal(model(TOKENS), twin(TOKENS))
    assert labels_of(run.events) == {(0, layer, "fwd_outputs"): 1}


def test_without_a_name_the_outputs_of_the_innermost_modules_are_drawn_even_in_training():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with stuckat.inject(model, MILD, target="outputs", density=1, optimizer=optimizer) as run:
        for _ in range(30):
            model(TOKENS).sum().backward()
            optimizer.step()
    assert {label[1:] for label in labels_of(run.events)} == {
        (layer, "fwd_outputs") for layer in ("0", "1.0", "1.1", "2")
    }


def test_the_gradient_that_an_activation_passes_back_can_be_corrupted():
    model, x = nn.Sequential(nn.ReLU()), whole_numbers(4, 4).requires_grad_()
    with stuckat.inject(model, SIGN, target="outputs", phase="bwd_grad_inputs", **EVERYWHERE):
        model(x).sum().backward()
    assert torch.equal(x.grad, -(x > 0).float())


def test_of_a_hugging_face_models_outputs_the_first_is_corrupted():
    model = gpt2().eval()
    clean = model.transformer(TOKENS[None])
    with stuckat.inject(model, SIGN, target="outputs", layer="transformer", **EVERYWHERE):
        faulty = model.transformer(TOKENS[None])
    assert type(faulty) is type(clean)
    assert torch.equal(faulty.last_hidden_state, -clean.last_hidden_state)


def changed(model, twin):
    """Return the name and the index of each weight that differs between two models."""
    pairs = zip(model.named_parameters(), twin.parameters(), strict=True)
    return {(name, *at) for (name, a), b in pairs for at in (a != b).nonzero().tolist()}


@pytest.mark.parametrize("failing", [False, True])
def test_one_stored_weight_is_wrong_in_every_call_and_is_restored_on_exit(failing):
    model, seen = gpt2().eval(), []
    twin = copy.deepcopy(model)
    try:
        with stuckat.inject(model, SIGN, target="weights", layer="mlp") as run:
            for step in range(3):
                assert loss_of(model, step) != loss_of(twin, step)
                seen.append(changed(model, twin))
            if failing:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        pass
    ((name, row, column),) = seen[0]
    assert seen == [seen[0]] * 3
    assert not changed(model, twin)
    assert run.events.select(["layer", "tile_row", "tile_column", "elements"]).to_pylist() == 3 * [
        {
            "layer": name.removesuffix(".weight"),
            "tile_row": row // 16 * 16,
            "tile_column": column // 16 * 16,
            "elements": 1,
        }
    ]


@pytest.mark.parametrize("closure", [False, True])
def test_in_training_the_model_reads_wrong_weights_and_the_optimizer_updates_the_right_ones(
    closure,
):
    model, x = filled(nn.Linear(4, 4, bias=False)), whole_numbers(4, 4)
    expected, optimizer = (
        model.weight.detach().clone(),
        torch.optim.SGD(model.parameters(), lr=2**-6),
    )

    def backward():
        optimizer.zero_grad()
        (model(x).square() / 2).sum().backward()

    with stuckat.inject(model, SIGN, target="weights", optimizer=optimizer, stop=2, **EVERYWHERE):
        for sign in (-1, -1, 1):
            optimizer.step(backward if closure else backward())
            expected -= 2**-6 * (x @ (sign * expected).T).T @ x
            torch.testing.assert_close(model.weight.detach(), expected)


def test_weights_that_the_user_loads_meanwhile_are_kept_and_autocast_sees_the_fault():
    model, x = filled(nn.Linear(4, 4, bias=False)), whole_numbers(4, 4)
    with torch.autocast("cpu"):
        clean = model(x)
        with stuckat.inject(model, SIGN, target="weights", **EVERYWHERE):
            assert torch.equal(model(x), -clean)
        assert torch.equal(model(x), clean)
    with stuckat.inject(model, SIGN, target="weights", **EVERYWHERE):
        model(x)
        model.load_state_dict({"weight": torch.full((4, 4), 0.5)})
    assert model.weight.eq(0.5).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "inputs"}, "unknown target 'inputs'; choose from outputs, weights"),
        ({"target": "weights", "phase": "fwd_outputs"}, "leave out phase"),
        ({"target": "weights", "layer": "1.1"}, "unknown layer '1.1'"),
        ({"target": "outputs", "phase": "bwd_grad_weights"}, "choose the phase"),
        ({"target": "outputs", "mode": "exact"}, "leave out .*target"),
        ({"target": "outputs", "fault": stuckat.GradientBias(1)}, "leave out .*target"),
        ({"phase": "optimizer"}, "needs optimizer="),
    ],
)
def test_options_that_do_not_fit_a_target_are_refused(options, message):
    with pytest.raises(stuckat.StuckatError, match=message):
        stuckat.inject(network(), **{"fault": MILD} | options)


@pytest.mark.parametrize("meanwhile", ["update", "convert", "nest"])
def test_weights_are_restored_whatever_happens_within_the_block(meanwhile):
    model, x = filled(nn.Linear(4, 4, bias=False)), whole_numbers(4, 4)
    expected, optimizer = model.weight.detach().clone(), torch.optim.SGD(model.parameters(), lr=1)
    given = {"optimizer": optimizer} if meanwhile == "nest" else {}
    with stuckat.inject(model, SIGN, target="weights", **given, **EVERYWHERE):
        if meanwhile == "nest":
            with stuckat.inject(
                model, stuckat.BitFlip([23]), target="weights", **given, **EVERYWHERE
            ):
                model(x)
                optimizer.step()
        elif meanwhile == "update":
            model(x).sum().backward()
            optimizer.step()
            expected -= x.sum(0)
        else:
            model(x)
            model.bfloat16()
    assert torch.equal(model.weight.float(), expected)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


COPIES = {
    "state_dict": lambda model: model.state_dict()["1.0.weight"],
    "submodule": lambda model: model[1][0].state_dict(prefix="own.")["own.weight"],
    "deepcopy": lambda model: copy.deepcopy(model)[1][0].weight,
    "torch.save": lambda model: saved_and_loaded(model)[1][0].weight,
}


@pytest.mark.parametrize("has_optimizer", [False, True])
@pytest.mark.parametrize("how", COPIES)
def test_a_checkpoint_has_the_healthy_weights_and_taking_it_changes_nothing(how, has_optimizer):
    def train(take):
        model, results, copies = network(), [], []
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        options = {"optimizer": optimizer if has_optimizer else None, "start": 1, **EVERYWHERE}
        with stuckat.inject(model, SIGN, target="weights", layer="1.0", **options) as run:
            for _ in range(2):
                copies.append(take(model))
                results.append(model(TOKENS))
                copies.append(take(model))
                results[-1].sum().backward()
                results.append(model[0].weight.grad.clone())
                optimizer.step()
            results.append(model(TOKENS))
            assert not torch.equal(model[1][0].weight, healthy)
            assert all(torch.equal(weight, healthy) for weight in copies)
        return results, run.events.to_pylist()

    healthy = network()[1][0].weight
    results, events = train(COPIES[how])
    expected, expected_events = train(lambda _: healthy)
    assert all(map(torch.equal, results, expected))
    assert events == expected_events


def test_save_pretrained_writes_the_healthy_models_file_with_its_weights_still_tied(tmp_path):
    model, methods = gpt2(), (dict(vars(nn.Module)), dict(vars(nn.Parameter)))
    model.save_pretrained(tmp_path / "healthy")
    with stuckat.inject(model, SIGN, target="weights", layer="lm_head", **EVERYWHERE):
        with stuckat.inject(model, stuckat.BitFlip([23]), target="weights", **EVERYWHERE):
            loss_of(model, 0)
            model.save_pretrained(tmp_path / "nested")
        loss_of(model, 0)
        model.save_pretrained(tmp_path / "faulty")
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
    for name in ("state_dict", "__deepcopy__", "__reduce_ex__"):
        assert [own.get(name) for own in methods] == [
            vars(cls).get(name) for cls in (nn.Module, nn.Parameter)
        ]
