"""`record`, which samples tiles of the operands of a model's matmuls into a trace.

A trace is a file of tiles. A tile holds 4 rows of A and 4 columns of B, over up to 64 positions of
the inner dimension. The tests look each recorded tile up in the true operands. They also check that
every layer, phase and step gets tiles in proportion to its multiply-accumulates (MACs).
"""

import copy
import gc
import pickle
from collections import Counter
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from stuckat.core.errors import OptionError
from stuckat.core.trace import TraceError, read_trace
from stuckat.injector.recording.recorder import UnrecordedWarning, record

FORWARD, INPUTS, WEIGHTS = "fwd_outputs", "bwd_grad_inputs", "bwd_grad_weights"

pytestmark = pytest.mark.filterwarnings(
    "error::stuckat.injector.recording.recorder.UnrecordedWarning"
)


@pytest.fixture(autouse=True)
def _seeded_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.arrow"


class Model(nn.Module):
    """A module with the given parts, whose forward pass is `function(self, *inputs)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def rows(path):
    return read_trace(path).table.to_pylist()


def labels(path):
    return {(tile["layer"], tile["phase"]) for tile in rows(path)}


def locate_tile(tile, a, b):
    """Check a tile against the true (batch, m, k) and (batch, k, n) operands.

    Returns:
        The tile's position in their product, as (batch, row, column).
    """
    a, b = (
        operand.detach().double().reshape(-1, *operand.shape[-2:]).numpy() for operand in (a, b)
    )
    assert (tile["m"], tile["k"], tile["n"]) == (*a.shape[1:], b.shape[2])
    start, length = tile["offset"], tile["length"]
    assert length == min(64, tile["k"] - start)
    for name, whole in (("a", a), ("b", b)):
        finite = whole[np.isfinite(whole)]
        assert tile[f"{name}_rms"] == pytest.approx(np.sqrt(np.mean(finite**2)), rel=1e-6)
        assert tile[f"{name}_max"] == pytest.approx(np.abs(finite).max(), rel=1e-6)

    def matches(matrix, block):
        assert not block[:, length:].any()
        runs = (np.arange(len(matrix))[:, None] + np.arange(4)) % len(matrix)
        window = matrix[:, start : start + length].astype(np.float32)
        return runs[(window[runs] == block[:, :length]).all(axis=(1, 2))]

    found = [
        (batch, i[0], j[0])
        for batch in range(len(a))
        for i in matches(a[batch], np.reshape(tile["a"], (4, 64)))
        for j in matches(b[batch].T, np.reshape(tile["b"], (64, 4)).T)
        if np.allclose(
            tile["c"], (a[batch, i, :start] @ b[batch, :start][:, j]).ravel(), rtol=1e-7, atol=1e-12
        )
    ]
    assert found
    return found[0]


def check_tiles(path, operands):
    """Check a trace's tiles against the operands of their phase, and return their positions."""
    tiles = rows(path)
    assert {tile["phase"] for tile in tiles} == set(operands)
    return [locate_tile(tile, *operands[tile["phase"]]) for tile in tiles]


def assert_share(count, total, share):
    """Check that `count` is within four standard deviations of `share` of the total."""
    assert abs(count - total * share) < 4 * np.sqrt(total * share * (1 - share))


@pytest.mark.parametrize(("m", "k", "n"), [(70, 150, 130), (80, 80, 80), (1, 3, 2)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_linears_tiles_come_from_its_true_operands(path, m, k, n, dtype):
    model, x, g = nn.Linear(k, n), torch.randn(m, k, requires_grad=True), torch.randn(m, n)
    with record(model, path, tiles=48) as recording:
        with torch.autocast("cpu", enabled=dtype == "bfloat16"):
            y = model(x)
        y.backward(g.to(y.dtype))
    x, w, g = (tensor.to(y.dtype) for tensor in (x, model.weight, g))
    check_tiles(path, {FORWARD: (x, w.T), INPUTS: (g, w), WEIGHTS: (g.T, x)})
    assert recording.macs == dict.fromkeys((FORWARD, INPUTS, WEIGHTS), m * k * n)
    assert {tile["dtype"] for tile in rows(path)} == {dtype}


def test_a_square_weight_on_the_left_is_still_a_weight(path):
    model = Model(lambda self, x: self.w @ x, w=nn.Parameter(torch.randn(8, 8)))
    x, g = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    with record(model, path, tiles=32):
        model(x).backward(g)
    check_tiles(path, {FORWARD: (model.w, x), INPUTS: (model.w.T, g), WEIGHTS: (g, x.T)})


def pruned(layer):
    return prune.random_unstructured(layer, "weight", 0.5)


@pytest.mark.parametrize("disguise", [parametrizations.weight_norm, pruned])
@pytest.mark.parametrize("saving", [nullcontext, partial(torch.autograd.graph.save_on_cpu, True)])
def test_a_computed_weight_is_still_a_weight(path, disguise, saving):
    model = disguise(nn.Linear(8, 8))
    x, g = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    with record(model, path, tiles=32), saving():
        model(x).backward(g)
    check_tiles(path, {FORWARD: (x, model.weight.T), INPUTS: (g, model.weight), WEIGHTS: (g.T, x)})


def with_a_learned_first_row(self):
    x = torch.randn(8, 8)
    x[0] = self.a.bias
    return x


@pytest.mark.parametrize(
    "source",
    [
        lambda self: self.x,
        lambda self: self.embed(self.tokens),
        lambda self: self.a.weight.new_empty(8, 8).normal_(),
        with_a_learned_first_row,
    ],
)
def test_a_detached_input_that_was_made_from_a_parameter_or_buffer_is_not_a_weight(path, source):
    parts = {"embed": nn.Embedding(8, 8), "a": nn.Linear(8, 8), "b": nn.Linear(8, 8)}
    model = Model(lambda self: self.b(self.a(source(self).detach())), **parts)
    model.register_buffer("x", torch.randn(8, 8))
    model.register_buffer("tokens", torch.arange(8))
    with record(model, path, tiles=1) as recording:
        model().sum().backward()
    # Each matmul has 8**3 = 512 MACs. Only layer `b` needs the gradient of its input.
    assert recording.macs == {FORWARD: 1024, INPUTS: 512, WEIGHTS: 1024}


@pytest.mark.parametrize(
    ("product", "operands"),
    [
        (torch.bmm, lambda a, b: (a, b)),
        (lambda a, b: torch.einsum("bik,bkj->bij", a, b), lambda a, b: (a, b)),
        (lambda a, b: torch.ones(3, 5, 6).baddbmm_(a, b, alpha=2), lambda a, b: (a, b)),
        (lambda a, b: a[0] @ b[0, :, 0], lambda a, b: (a[0], b[0, :, :1])),
        (lambda a, b: a[0, 0] @ b[0, :, 0], lambda a, b: (a[0, :1], b[0, :, :1])),
        (
            lambda a, b: torch.addr(torch.ones(5, 6), a[0, :, 0], b[0, 0]),
            lambda a, b: (a[0, :, :1], b[0, :1]),
        ),
        (
            lambda a, b: torch.addbmm(torch.ones(5, 6), a, b),
            lambda a, b: (torch.hstack([*a]), torch.vstack([*b])),
        ),
    ],
)
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_every_kind_of_product_is_seen(path, product, operands, mode):
    a, b = torch.randn(3, 5, 70), torch.randn(3, 70, 6)
    with record(nn.Identity(), path, tiles=12), mode():
        product(a, b)
    check_tiles(path, {FORWARD: operands(a, b)})
    assert labels(path) == {("<outside>", FORWARD)}


def unfolded(images, groups, **geometry):
    patches = functional.unfold(images, **geometry)  # (images, channels x taps, positions)
    return torch.stack([part.mT.flatten(0, 1) for part in patches.chunk(groups, dim=1)])


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_convolutions_tiles_come_from_its_unfolded_patches(path, groups, transposed):
    shape = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    kind = partial(nn.ConvTranspose2d, output_padding=(1, 0)) if transposed else nn.Conv2d
    model, x = kind(24, 26, groups=groups, **shape), torch.randn(2, 24, 9, 7, requires_grad=True)
    with record(model, path, tiles=48):
        y = model(x)
        y.backward(g := torch.randn_like(y))
    w = torch.stack(model.weight.flatten(1).chunk(groups))
    if transposed:
        a, g, w = unfolded(x, groups, kernel_size=1), unfolded(g, groups, **shape), w.mT
    else:
        a, g = unfolded(x, groups, **shape), unfolded(g, groups, kernel_size=1)
    check_tiles(path, {FORWARD: (a, w.mT), INPUTS: (g, w), WEIGHTS: (g.mT, a)})
    gradient = a.mT @ g if transposed else g.mT @ a
    assert torch.allclose(gradient.flatten(), model.weight.grad.flatten(), atol=1e-4)


@pytest.mark.parametrize(("kind", "axes"), [(nn.Conv1d, 1), (nn.Conv3d, 3)])
def test_a_first_convolution_has_no_input_gradient(path, kind, axes):
    model = kind(2, 3, 2, padding=1)
    with record(model, path, tiles=8) as recording:
        model(torch.randn(5, 2, *[4] * axes)).sum().backward()
    # batch x output positions x output channels x input channels x kernel size
    macs = 5 * 5**axes * 3 * 2 * 2**axes
    assert recording.macs == {FORWARD: macs, INPUTS: 0, WEIGHTS: macs}


def attend(self, x):
    q, k, v = self.qkv(x)[:, None].chunk(3, dim=-1)
    return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0])


def language_model(run=lambda module, x: module(x), attention=attend):
    model = Model(
        lambda self, tokens: self.head(run(self.block, self.embed(tokens)).tanh()),
        embed=nn.Embedding(8, 8),
        block=Model(attention, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8)),
        head=nn.Linear(8, 8, bias=False),
    )
    model.head.weight = model.embed.weight
    return model


def checkpointed_inside(self, x, reentrant):
    return checkpoint(partial(attend, self), x, use_reentrant=reentrant)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("build", "passes"),
    [
        (language_model, 1),
        (partial(language_model, run=partial(checkpoint, use_reentrant=True)), 2),
        (partial(language_model, run=partial(checkpoint, use_reentrant=False)), 2),
        (partial(language_model, attention=partial(checkpointed_inside, reentrant=True)), 2),
        (partial(language_model, attention=partial(checkpointed_inside, reentrant=False)), 2),
    ],
)
def test_layers_and_phases_get_tiles_in_proportion_to_their_macs(path, build, passes, autocast):
    """`passes` is how often the block runs forward. MACs are counted in units of 8**3."""
    model, unit = build(), 8**3
    with record(model, path, tiles=300) as recording:
        with torch.autocast("cpu", enabled=autocast), set_checkpoint_early_stop(False):
            loss = model(torch.arange(8)[None]).float().square().sum()
        loss.backward()
    expected = {("block", FORWARD): 2 * passes, ("block", INPUTS): 4}
    for layer, size, runs in (("block.qkv", 3, passes), ("block.out", 1, passes), ("head", 1, 1)):
        expected |= {(layer, FORWARD): size * runs, (layer, INPUTS): size, (layer, WEIGHTS): size}
    assert recording.macs == {FORWARD: (6 * passes + 1) * unit, INPUTS: 9 * unit, WEIGHTS: 5 * unit}
    counts = Counter((tile["layer"], tile["phase"]) for tile in rows(path))
    assert set(counts) == set(expected)
    for label, macs in expected.items():
        assert_share(counts[label], 300, macs / sum(expected.values()))


def test_a_recomputation_that_stops_early_leaves_later_labels_right(path):
    model = language_model(run=partial(checkpoint, use_reentrant=False))
    with record(model, path, tiles=50) as recording:
        for _ in range(2):
            model(torch.arange(8)[None]).sum().backward()
        torch.ones(16, 16) @ torch.ones(16, 16)
    assert recording.steps == 2
    assert {tile["layer"] for tile in rows(path) if tile["k"] == 16} == {"<outside>"}


class HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w + 1

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g @ w.T, x.T @ g


class Copying(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.clone() if func is torch.ops.aten.mm.default else result


@pytest.mark.parametrize(
    ("product", "mode"), [(HandWritten.apply, nullcontext), (torch.mm, Copying)]
)
def test_custom_functions_and_other_dispatch_modes_keep_their_labels(path, product, mode):
    w = nn.Parameter(torch.randn(8, 8))
    model = nn.Sequential(Model(lambda self, x: product(x, self.w).clone(), w=w))
    x, g = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8)
    with record(model, path, tiles=32), mode():
        model(x).backward(g)
    check_tiles(path, {FORWARD: (x, w), INPUTS: (g, w.T), WEIGHTS: (x.T, g)})
    assert {tile["layer"] for tile in rows(path)} == {"0"}


def test_the_matmuls_of_a_gradient_penalty_have_backward_phases(path):
    model, x = nn.Linear(8, 8), torch.randn(8, 8, requires_grad=True)
    with record(model, path, tiles=1) as recording:
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert recording.macs == {FORWARD: 512, INPUTS: 512, WEIGHTS: 512}


def test_a_transformer_layer_is_reached_in_inference(path):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with record(model, path, tiles=1) as recording, torch.inference_mode():
        model(torch.randn(1, 5, 8))
    assert recording.macs[FORWARD] == 5 * 8 * (24 + 8 + 16 + 16) + 2 * 5 * 5 * 8
    assert torch.backends.mha.get_fastpath_enabled()


def test_edges_and_a_short_last_block_get_their_share(path):
    a, b = torch.randn(2, 5, 80), torch.randn(2, 80, 3)
    with record(nn.Identity(), path, tiles=400):
        a @ b
    for positions, size in zip(
        np.transpose(check_tiles(path, {FORWARD: (a, b)})), (2, 5, 3), strict=True
    ):
        for position in range(size):
            assert_share((positions == position).sum(), 400, 1 / size)
    assert_share(sum(tile["offset"] == 64 for tile in rows(path)), 400, 16 / 80)


def test_the_first_tiles_of_a_trace_cover_the_run_as_evenly_as_all_do(path):
    model = nn.Linear(4, 4)
    with record(model, path, tiles=400) as recording:
        for _ in range(20):
            model(torch.ones(4, 4))
    steps = np.array([tile["step"] for tile in rows(path)])
    assert (recording.steps, set(steps)) == (20, set(range(20)))
    for count in (100, 400):
        for quarter in range(4):
            assert_share((steps[:count] // 5 == quarter).sum(), count, 1 / 4)


def test_a_step_spans_accumulated_batches_when_there_is_an_optimizer(path):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with record(model, path, optimizer=optimizer, tiles=100):
        for step in range(3):
            for _ in range(2):
                model(torch.full((4, 4), step + 2.0)).sum().backward()
            optimizer.step()
    assert {(tile["step"], tile["b_max"]) for tile in rows(path) if tile["phase"] == WEIGHTS} == {
        (step, step + 2.0) for step in range(3)
    }


def test_scales_skip_nan_and_inf_and_do_not_overflow(path):
    a = torch.tensor([[3e37, -4e37, torch.nan, torch.inf]]).repeat(70_000, 1)
    with record(nn.Identity(), path, tiles=1):
        a @ torch.full((4, 1), torch.nan)
    (tile,) = rows(path)
    scales = [tile[name] for name in ("a_rms", "a_max", "b_rms", "b_max")]
    assert scales == pytest.approx([12.5**0.5 * 1e37, 4e37, 0, 0])
    assert np.array_equal(tile["a"][:4], a[0], equal_nan=True)


def test_training_and_the_global_generators_are_untouched(path):
    def train(context):
        torch.manual_seed(1)
        np.random.seed(1)
        layers = nn.Conv1d(2, 4, 3), nn.SiLU(), nn.Dropout(), nn.LayerNorm(6), nn.Linear(6, 3)
        model = nn.Sequential(*layers)
        optimizer = torch.optim.AdamW(model.parameters())
        with context(model, optimizer=optimizer):
            for _ in range(3):
                model(torch.randn(5, 2, 8)).square().mean().backward()
                optimizer.step()
        weights = nn.utils.parameters_to_vector(model.parameters())
        return weights.tolist(), torch.rand(1).item(), np.random.rand()

    assert train(partial(record, path=path, tiles=8)) == train(lambda *_, **__: nullcontext())


def test_the_seed_alone_decides_the_sample(path):
    model, x = nn.Linear(70, 9), torch.randn(9, 70)

    def digest(seed):
        with record(model, path, tiles=8, seed=seed, description="why") as recording:
            model(x)
        assert read_trace(path).description == "why"
        return recording.trace.digest

    assert digest(1) == digest(1) != digest(2)


def test_the_objects_in_memory_do_not_grow_with_the_run(path):
    model, x, sizes = nn.Linear(4, 4), torch.ones(4, 4), []
    with record(model, path, tiles=2):
        for steps in (10, 60):
            for _ in range(steps):
                model(x).sum().backward()
            gc.collect()
            sizes.append(len(gc.get_objects()))
    assert sizes[1] - sizes[0] < 30


def test_the_model_can_be_copied_while_it_is_recorded(path):
    model = nn.Sequential(nn.Linear(4, 4))
    with record(model, path, tiles=8):
        copy.deepcopy(pickle.loads(pickle.dumps(model)))(torch.ones(4, 4))
    assert labels(path) == {("<outside>", FORWARD)}


@pytest.mark.parametrize(
    ("work", "named"),
    [
        (lambda x: torch.cdist(x, x), "cdist"),
        (lambda x: torch.linalg.inv(x), "linalg_inv"),
        (lambda x: x.long() @ x.long(), "mm .torch.int64 operands"),
        (lambda x: x.to_sparse() @ x, "not dense"),
    ],
)
def test_what_cannot_be_reached_is_named(path, work, named):
    x = torch.eye(4)
    with pytest.warns(UnrecordedWarning, match=named), record(nn.Identity(), path, tiles=1):
        work(x @ x)
    with pytest.raises(TraceError, match=f"out of reach.*{named}"), record(nn.Identity(), path):
        work(x)


def test_a_backward_pass_whose_forward_pass_was_not_seen_is_not_recorded(path):
    model = nn.Linear(4, 4)
    loss = model(torch.ones(4, 4)).sum()
    with pytest.raises(TraceError, match="forward matmul was not seen"), record(model, path):
        loss.backward()


def test_an_optimizers_own_matmuls_have_a_phase_of_their_own(path):
    class Whitening(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            model.weight @ model.weight

    model = nn.Linear(4, 4)
    optimizer = Whitening(model.parameters())

    with record(model, path, optimizer=optimizer, tiles=40) as recording:
        model(torch.ones(4, 4))
        optimizer.step()
    assert recording.macs == {FORWARD: 64, INPUTS: 0, WEIGHTS: 0, "optimizer": 64}
    assert labels(path) == {("", FORWARD), ("<outside>", "optimizer")}


def test_recording_nothing_is_an_error(path):
    with pytest.raises(TraceError, match="no matmul ran"), record(nn.Linear(4, 4), path):
        torch.ones(0, 4) @ torch.ones(4, 4)
    assert not list(path.parent.iterdir())


def test_a_crash_writes_nothing_and_leaves_torch_as_it_was(path):
    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="cannot be multiplied"), record(model, path, tiles=1):
        model(model(torch.ones(4, 4))[:, :3])
    assert not list(path.parent.iterdir())
    assert not nn.modules.module._global_forward_hooks
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(
    "option",
    [{"tiles": tiles} for tiles in (0, 65_537, 2.0, True, "8")]
    + [{"seed": 0.5}, {"description": None}, {"optimizer": "adam"}],
)
def test_a_bad_option_is_refused_before_training(path, option):
    with pytest.raises(OptionError, match=f"^{next(iter(option))} must be"):
        record(nn.Identity(), path, **option).__enter__()


@pytest.mark.parametrize(
    ("name", "message"),
    [("other.arrow", "not a readable trace"), (".", "not a readable trace")]
    + [(name, "cannot write") for name in ("other.arrow/run.arrow", "x" * 250)],
    ids=["foreign", "folder", "under-a-file", "long"],
)
def test_a_bad_path_is_refused_before_training(tmp_path, name, message):
    (tmp_path / "other.arrow").write_bytes(b"ARROW1 and precious")
    with pytest.raises(TraceError, match=message):
        record(nn.Identity(), tmp_path / name).__enter__()
