"""The header of a file of evidence, which describes the alarm, the device and each window.

A *window* is a part of one operation that the device computed: a `Product` or an `AttentionWindow`.
The header gives its settings, and the type and shape of each of its tensors. `checked_header`
applies all the limits, so a file is refused before any of it is decompressed.
"""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from stuckat.core.dtypes import DTYPES, FORMAT_OF
from stuckat.core.errors import OptionError
from stuckat.core.validation import OneOf, WholeNumber, validated
from stuckat.detect.checks.attention_window import GRADIENTS, OUTPUT, AttentionWindow
from stuckat.detect.checks.products import CHECKED_DTYPES, Product
from stuckat.detect.checks.tolerance import Rounding
from stuckat.detect.evidence.judging import Window

MAX_VALUES = 1 << 24  # in one tensor of a matmul
MAX_MACS = 1 << 34  # in one window, which bounds the time that FP64 takes
MAX_BYTES = 1 << 30  # of all the tensors of one file, before compression
MAX_TEXT_CHARS = 4096
STORED_DTYPES = DTYPES | {"int64": torch.int64}

_MAX_LOGITS, _MAX_WINDOWS = 1 << 26, 64
_DTYPE_NAMES = {dtype: name for name, dtype in STORED_DTYPES.items()}

_Text = Annotated[str, Field(max_length=MAX_TEXT_CHARS, strict=True)]
_Count = Annotated[int, WholeNumber(0, 2**62, from_float=False)]
_Index = Annotated[int, WholeNumber(0, 2**40, from_float=False)]
_Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_PositiveSize = Annotated[float, Field(gt=0, allow_inf_nan=False)]


@dataclass(frozen=True, kw_only=True)
class Recording:
    """Which alarm a file belongs to, and which device raised it.

    Attributes:
        step: The step of the alarm.
        rank: The rank of the process.
        check: The check that raised it.
        layer: The layer whose operation was checked, if any.
        phase: That operation's phase, if any.
        score: The check's score.
        host: The machine's name.
        device: The torch device, such as "cuda:3".
        device_name: The device's make, such as "NVIDIA H100".
        device_id: A GPU's UUID, which stays the same when its number changes. A CPU has "".
        torch: The version of torch.
    """

    step: _Count
    rank: _Count
    check: _Text
    layer: _Text | None
    phase: _Text | None
    score: float
    host: _Text
    device: _Text
    device_name: _Text
    device_id: _Text
    torch: _Text


@dataclass(frozen=True)
class TensorHeader:
    """The type and the shape of one stored tensor."""

    dtype: Annotated[str, OneOf(tuple(STORED_DTYPES), any_case=False)]
    shape: Annotated[tuple[_Index, ...], Field(max_length=3)]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * STORED_DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class _RoundingHeader:
    accumulator: Annotated[str, OneOf(("fp32", "fp64"), any_case=False)]
    per_step: _Size
    once: _Size
    of_result: _Size
    underflow: _PositiveSize
    overflow_limit: _Size

    def rounding(self) -> Rounding:
        _, *terms = dataclasses.astuple(self)
        return Rounding(DTYPES[self.accumulator], *terms)


def _flaws_in_tensors(
    tensors: Mapping[str, TensorHeader], dimensions: Mapping[str, int], optional: set[str]
) -> Iterator[str]:
    """Check that a window has the tensors named in `dimensions`, each with so many of those."""
    if set(tensors) - optional != {*dimensions, "wrong"}:
        yield "a window does not have the tensors that it needs"
    if any(len(tensors[name].shape) != count for name, count in dimensions.items()):
        yield "a window's tensors have the wrong number of dimensions"
    for name, tensor in tensors.items():
        if name == "wrong":
            if (tensor.dtype, tensor.shape[1:]) != ("int64", (3,)):
                yield "a window's wrong positions are not rows of three integers"
        elif STORED_DTYPES[tensor.dtype] not in CHECKED_DTYPES or 0 in tensor.shape:
            yield f"a window's {name} is empty, or has the wrong type"


def _broadcasts(tensor: TensorHeader | None, shape: tuple[int, ...]) -> bool:
    if tensor is None:
        return True
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return len(tensor.shape) <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)


@dataclass(frozen=True)
class _MatmulHeader:
    kind: Literal["matmul"]
    rounding: _RoundingHeader
    shape: tuple[_Index, _Index, _Index]
    origin: tuple[_Index, _Index, _Index]
    tensors: dict[str, TensorHeader]

    def flaws(self) -> Iterator[str]:
        """Yield what is wrong with the window. Only the first flaw may be asked for."""
        tensors, dimensions = self.tensors, {"a": 2, "b_transposed": 2, "result": 2}
        yield from _flaws_in_tensors(tensors, dimensions, {"bias", "slack"})
        (rows, k), (columns, b_length) = tensors["a"].shape, tensors["b_transposed"].shape
        if (b_length, tensors["result"].shape) != (k, (rows, columns)) or not all(
            _broadcasts(tensors.get(name), (rows, columns)) for name in ("bias", "slack")
        ):
            yield "the shapes of a matmul's tensors do not fit together"
        ends = zip(self.origin, (1, rows, columns), self.shape, strict=True)
        if any(start + size > end for start, size, end in ends):
            yield "a window lies outside its matmul"
        if is_too_large(rows, columns, k):
            yield (
                f"a matmul may have {MAX_VALUES:,} values in a tensor and {MAX_MACS:,} "
                "multiply-adds, and one has more"
            )

    def window(self, tensors: Mapping[str, Tensor]) -> Window:
        return Product(
            a=tensors["a"],
            b=tensors["b_transposed"].T,
            bias=tensors.get("bias"),
            result=tensors["result"],
            rounding=self.rounding.rounding(),
            shape=self.shape,
            origin=self.origin,
            slack=tensors.get("slack"),
        )


@dataclass(frozen=True)
class _AttentionHeader:
    kind: Literal["attention"]
    rounding: _RoundingHeader
    target: Annotated[str, OneOf((OUTPUT, *GRADIENTS), any_case=False)]
    scale: _PositiveSize
    last_visible: Annotated[int, WholeNumber(-(2**40), 2**40, from_float=False)] | None
    partial_sums: _Index
    origin: tuple[_Index, _Index, _Index]
    tensors: dict[str, TensorHeader]

    def flaws(self) -> Iterator[str]:
        """Yield what is wrong with the window. Only the first flaw may be asked for."""
        tensors, dimensions = self.tensors, {"query": 3, "key": 2, "value": 2, "result": 2}
        if self.target != OUTPUT:
            dimensions |= {"output": 3, "grad_output": 3, "logsumexp": 2}
        yield from _flaws_in_tensors(tensors, dimensions, {"bias"})
        (heads, queries, features), (keys, width) = tensors["query"].shape, tensors["value"].shape
        results = (
            (heads * queries, width),
            (heads * queries, features),
            (keys, features),
            (keys, width),
        )
        shapes = {
            "key": (keys, features),
            "output": (heads, queries, width),
            "grad_output": (heads, queries, width),
            "logsumexp": (heads, queries),
            "result": results[(OUTPUT, *GRADIENTS).index(self.target)],
        }
        fits = all(
            tensor.shape == shapes.get(name, tensor.shape) for name, tensor in tensors.items()
        )
        if not fits or not _broadcasts(tensors.get("bias"), (heads, queries, keys)):
            yield "the shapes of attention's tensors do not fit together"
        logits = heads * queries * keys
        if logits > _MAX_LOGITS or logits * (features + width) > MAX_MACS:
            yield (
                f"attention may have {_MAX_LOGITS:,} logits and {MAX_MACS:,} multiply-adds, and "
                "one window has more"
            )

    def window(self, tensors: Mapping[str, Tensor]) -> Window:
        return AttentionWindow(
            target=self.target,
            query=tensors["query"],
            key=tensors["key"],
            value=tensors["value"],
            bias=tensors.get("bias"),
            scale=self.scale,
            last_visible=self.last_visible,
            output=tensors.get("output"),
            grad_output=tensors.get("grad_output"),
            logsumexp=tensors.get("logsumexp"),
            result=tensors["result"],
            rounding=self.rounding.rounding(),
            partial_sums=self.partial_sums,
            origin=self.origin,
        )


@dataclass(frozen=True)
class Header:
    """All that a file says about its tensors."""

    recording: Recording
    windows: Annotated[
        list[Annotated[_MatmulHeader | _AttentionHeader, Field(discriminator="kind")]],
        Field(min_length=1, max_length=_MAX_WINDOWS),
    ]

    @property
    def tensors(self) -> list[TensorHeader]:
        """The tensors of all the windows, in the order in which they are stored."""
        return [tensor for window in self.windows for tensor in window.tensors.values()]


def is_too_large(rows: int, columns: int, k: int) -> bool:
    """Tell whether a window of a matmul is past the limits of a file."""
    return max(rows * k, columns * k, rows * columns) > MAX_VALUES or rows * columns * k > MAX_MACS


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undo `expand`, by keeping one index of each dimension along which a tensor only repeats."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def described(window: Window, wrong: Tensor) -> tuple[dict[str, Any], list[Tensor]]:
    """Return a window's entry in the header, and its tensors in the order of that entry.

    Args:
        window: The window.
        wrong: The positions of its wrong outputs.
    """
    fields = {name: value for name, value in window._asdict().items() if value is not None}
    tensors = {name: fields.pop(name) for name in list(fields) if isinstance(fields[name], Tensor)}
    tensors |= {name: _without_repeats(tensors[name]) for name in {"bias", "slack"} & {*tensors}}
    if isinstance(window, Product):
        # A column that repeats is then a run of bytes that repeats, which compresses well.
        fields["kind"], tensors["b_transposed"] = "matmul", tensors.pop("b").T
    else:
        fields |= {"kind": "attention", "last_visible": window.last_visible}
    tensors["wrong"], rounding = wrong, window.rounding
    fields["rounding"] = rounding._asdict() | {"accumulator": FORMAT_OF[rounding.accumulator]}
    fields["tensors"] = {
        name: {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape}
        for name, tensor in tensors.items()
    }
    return fields, list(tensors.values())


def checked_header(text: str) -> Header:
    """Parse a header's JSON. Raise a `StuckatError` if it is not valid, or is past a limit."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        raise OptionError("its header is not JSON") from None
    header: Header = validated(Header, data)
    for window in header.windows:
        for flaw in window.flaws():
            raise OptionError(flaw)
    if (total := sum(tensor.bytes for tensor in header.tensors)) > MAX_BYTES:
        raise OptionError(f"its tensors take {total:,} bytes, and the limit is {MAX_BYTES:,}")
    return header
