"""`inject`: replaying a signature on the outputs of a model's layers."""

import numbers
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from stuckat.core.errors import OptionError
from stuckat.core.seeds import check_seed, uniform
from stuckat.injector.layers import find_layers, without_fast_path
from stuckat.injector.patterns import Pattern, Strike
from stuckat.injector.steps import StepCounter, in_backward
from stuckat.signatures_db.database import Database
from stuckat.signatures_db.signature import Signature

PHASE = "fwd_outputs"

_EVENTS = pa.schema(
    [
        ("step", pa.int64()),
        ("layer", pa.string()),
        ("phase", pa.string()),
        ("signature", pa.string()),
        ("format", pa.string()),
        ("dtype", pa.string()),
        ("tile_row", pa.int64()),
        ("tile_column", pa.int64()),
        ("elements", pa.int64()),
        ("non_finite", pa.int64()),
        ("max_error", pa.float64()),
    ]
)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Schedule:
    seed: int
    start: int
    stop: int | None
    first_step: int
    rate: float
    density: float | None

    def __post_init__(self) -> None:
        steps = {"start": self.start, "stop": self.stop or 0, "first_step": self.first_step}
        for name, step in steps.items():
            if not isinstance(step, numbers.Integral) or int(step) < 0:
                raise OptionError(
                    f"{name} must be a whole number of steps, 0 or more, not {step!r}"
                )
        check_seed(self.seed)
        if self.stop is not None and self.stop <= self.start:
            raise OptionError(f"stop ({self.stop}) must come after start ({self.start})")
        for name, share in {"rate": self.rate, "density": self.density or 0}.items():
            if not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
                raise OptionError(f"{name} must lie between 0 and 1, not {share!r}")

    def layer_at(self, step: int, layers: Sequence[str]) -> str | None:
        """Give the layer that the fault strikes in a step, or None if it rests."""
        if step < self.start or (self.stop is not None and step >= self.stop):
            return None
        chance, pick = uniform(self.seed, "steps", 2, start=2 * step)
        return layers[int(pick * len(layers))] if chance < self.rate else None


class Injection:
    """A fault in a model, for the length of a `with` block. Get one from `inject`."""

    _active: ClassVar[set[tuple[int, str, int]]] = set()  # models, with a fault and a seed in each

    def __init__(
        self,
        steps: StepCounter,
        layers: dict[str, nn.Module],
        signature: Signature,
        schedule: _Schedule,
    ) -> None:
        self._steps, self._layers = steps, layers
        self._signature, self._schedule = signature, schedule
        self._pattern = Pattern(signature, schedule.density)
        self._names = {id(module): name for name, module in layers.items()}
        self._exits = ExitStack()
        self._events: list[dict[str, Any]] = []
        self._targets: dict[int, str | None] = {}  # of the latest step
        self._drawn: set[str | None] = set()
        self._called: set[str] = set()

    @property
    def events(self) -> pa.Table:
        """A row for each time that the fault struck a layer's output."""
        return pa.Table.from_pylist(self._events, _EVENTS)

    @property
    def _step(self) -> int:
        return self._schedule.first_step + self._steps.current

    def __enter__(self) -> Self:
        key = (id(self._steps.model), self._signature.id, self._schedule.seed)
        if key in self._active:
            raise OptionError(
                f"{self._signature} is already in this model with this seed, and the two would "
                "undo each other's flips; give the second another seed"
            )
        self._active.add(key)
        self._exits.callback(self._active.discard, key)
        self._exits.enter_context(without_fast_path())
        # The hook is global: one on a layer would stay in every copy and checkpoint of the model.
        self._exits.enter_context(register_module_forward_hook(self._hook))
        self._exits.enter_context(self._steps.attached())
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._exits.close()
        if error_type is None and (problem := self._problem()):
            warnings.warn(f"the fault {self._signature} {problem}", stacklevel=2)

    def _problem(self) -> str | None:
        if not self._events:
            return (
                "changed nothing: no chosen layer ran in a step in which it was active; check "
                "layer, start, stop and rate, and call this very model, without torch.compile"
            )
        if not any(event["elements"] for event in self._events):
            return (
                f"changed nothing: it struck {len(self._events)} times, but its density is too "
                "low or its flips were rounded away"
            )
        if idle := [name for name in self._layers if name in self._drawn - self._called]:
            return f"lost some steps to layers that never ran, such as {idle[0]!r}; narrow `layer`"
        return None

    def _hook(self, module: nn.Module, _inputs: object, output: Any) -> Any:
        if (name := self._names.get(id(module))) is None:
            return None
        if self._steps.optimizer is None and in_backward():
            raise OptionError(
                "with activation checkpointing, pass optimizer= to inject: a recomputed layer "
                "cannot tell which call of the model it repeats"
            )
        self._called.add(name)
        if self._step not in self._targets:
            self._targets = {self._step: self._schedule.layer_at(self._step, list(self._layers))}
            self._drawn.update(self._targets.values())
        if name != self._targets[self._step]:
            return None
        if isinstance(output, tuple):  # attention gives its weights too
            return (self._corrupt(name, output[0]), *output[1:])
        return self._corrupt(name, output)

    def _corrupt(self, name: str, output: torch.Tensor) -> torch.Tensor:
        if type(output) is not torch.Tensor or output.is_nested or not output.is_floating_point():
            raise OptionError(f"layer {name!r} must give a plain floating-point tensor")
        if torch._C._are_functorch_transforms_active():
            raise OptionError("a fault cannot be injected under torch.func; use backward()")
        if output.numel() == 0:
            return output
        shape = tuple(output.shape) or (1,)
        # The draw depends on the step alone, so a checkpointed layer is struck alike both times.
        strike = self._pattern.draw(
            output.numel() // shape[-1], shape[-1], self._schedule.seed, f"tile {self._step}"
        )
        index = np.unravel_index(strike.rows * shape[-1] + strike.columns, shape)
        where = tuple(torch.from_numpy(axis).to(output.device) for axis in index)
        corrupted = output.clone()
        # Autograd sees only the copy, as it would on a faulty chip: gradients pass unchanged.
        elements = corrupted.detach().view(shape)
        before = elements[where]
        elements[where] = after = self._pattern.flip(before, strike.masks)
        if not in_backward():
            self._log(name, strike, before, after)
        return corrupted

    def _log(self, name: str, strike: Strike, before: torch.Tensor, after: torch.Tensor) -> None:
        old, new = (each.cpu().double().numpy() for each in (before, after))
        changed = old.view(np.uint64) != new.view(np.uint64)
        finite = np.isfinite(old) & np.isfinite(new)
        self._events.append(
            {
                "step": self._step,
                "layer": name,
                "phase": PHASE,
                "signature": self._signature.id,
                "format": self._pattern.format.name,
                "dtype": str(before.dtype).removeprefix("torch."),
                "tile_row": strike.corner[0],
                "tile_column": strike.corner[1],
                "elements": int(changed.sum()),
                "non_finite": int((np.isfinite(old) & ~finite).sum()),
                "max_error": float(np.abs(new[finite] - old[finite]).max(initial=0)),
            }
        )


def inject(
    model: nn.Module,
    fault: str | Signature,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    db: Database | None = None,
    seed: int = 0,
    layer: str | Sequence[str] | None = None,
    phase: str | None = None,
    start: int = 0,
    stop: int | None = None,
    first_step: int = 0,
    rate: float = 1.0,
    density: float | None = None,
    profile: str | None = None,
    mode: str = "replay",
) -> Injection:
    """Replay a signature on a model's layer outputs, within a `with` block.

    `fault` is a signature, or an ID in `db` or the bundled database. A step is one step of
    `optimizer`, or without one a call of the model; they count from `first_step`. In each step
    from `start` and before `stop`, with probability `rate`, the fault strikes one tile of one of
    the layers that `layer` names (names or globs; by default, every matmul layer). There, each
    element of the signature's shape gets one of its masks with probability `density`, which is by
    default the signature's own.

    The only `phase` is "fwd_outputs", the only `profile` "mask" and the only `mode` "replay". None
    means any phase and the best profile, so name them to pin them. All draws follow from `seed`
    and the step; torch's generators are not used. Bad arguments raise `StuckatError` here.
    """
    if phase not in (None, PHASE):
        raise OptionError(f"phase {phase!r} is not available; faults strike {PHASE!r}")
    if profile not in (None, "mask"):
        raise OptionError(f"profile {profile!r} is not available; use 'mask'")
    if mode != "replay":
        raise OptionError(f"mode {mode!r} is not available; use 'replay'")
    steps = StepCounter(model, optimizer)
    if db is not None and not isinstance(db, Database):
        raise OptionError(f"db must be a Database; pass stuckat.open_db({db!r})")
    schedule = _Schedule(
        seed=seed, start=start, stop=stop, first_step=first_step, rate=rate, density=density
    )
    layers = find_layers(model, layer)
    if isinstance(fault, str):
        fault = (db or Database([])).signature(fault)
    elif not isinstance(fault, Signature):
        raise OptionError(f"fault must be an ID or a Signature, not {type(fault).__name__}")
    return Injection(steps, layers, fault, schedule)
