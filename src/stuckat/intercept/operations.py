"""Which torch operations multiply matrices, and how to read the matmuls out of each.

`dispatch.py` intercepts every operation for which `may_multiply` is true. Once the operation has
run, an `OperationReader` looks it up in the table `_READERS`. A reader is a function that describes
the operation's operands and results as `Matmul` objects. An operation without a reader runs as
usual, and is reported to the user as unreachable. To support a new operation, add one entry to that
table.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stuckat.intercept.matmuls import (
    Convolution,
    Decoders,
    IntegerMatmulError,
    Matmul,
    MatmulOutput,
    Operand,
    RowReader,
    UnreachableError,
    operands_of,
)
from stuckat.intercept.quantised import (
    PackedWeight,
    int4_rows,
    plain_rows,
    scaled_by_block,
    scaled_by_row,
)
from stuckat.intercept.torch_internals import Operation, argument_names

Arguments = dict[str, Any]  # an operation's arguments, by their names in its schema
# For each tensor that an operation gives, the matmuls that fill it. A grouped matmul has several.
Matmuls = list[list[Matmul]]

# The names of operations that multiply matrices, whether or not we can read them.
_MATMUL_LIKE = re.compile(
    r"(mm|mv)(_|$)|matmul|conv(?!ert)|attention|transformer|rnn|lstm|gru|(^|_)q?(tri)?linear(_|$)"
    r"|[cp]dist|euclidean_dist|cholesky|solve|ormqr|geqrf|affine_grid"
    r"|linalg_(?!vector_norm|cross|check_errors|_powsum)"
)
# Names that match the pattern above, although their operations multiply no matrices.
_LOOKALIKES = re.compile(r"_thnn_fused|flatten_weight|reorder|prepack|unpack|_convert_weight")
_INTEGER_LIBRARIES = re.compile(r"_?quantized|onednn")
# In these libraries, an operation's name shows whether it multiplies matrices. An operation of an
# unknown library may hold a matmul whatever its name.
_KNOWN_LIBRARIES = re.compile(r"aten|mkl(dnn)?|inductor|quantized_decomposed")
_LIBRARIES_WITHOUT_MATMULS = re.compile(r"(rng)?prims?|profiler|fsdp|_?c10d.*|_dtensor|streams")
# These operations' kernels may call plain matmuls, which are then intercepted one by one.
_BUILT_ON_MATMULS = ("_trilinear", "_euclidean_dist", "_foreach_mm", "linear")
_SWIZZLE_32_4_4 = 1  # the number of `F.SwizzleType.SWIZZLE_32_4_4` in an operation's arguments


@functools.cache
def base_name(operation: Operation) -> str:
    """Give an operation's bare name: "addmm" for aten::addmm, aten::addmm_ and aten::addmm.out."""
    return short_name(operation.name())


def short_name(name: str) -> str:
    """Take the namespace and the overload off an operation's full name."""
    return _namespace_and_base(name)[1] or name


def _namespace_and_base(name: str) -> tuple[str, str]:
    namespace, _, rest = name.partition("::")
    return namespace, rest.partition(".")[0].removesuffix("_")


@functools.cache
def may_multiply(name: str) -> bool:
    """Tell whether the operation of this full name is a matmul, holds some, or is unknown to us."""
    namespace, base = _namespace_and_base(name)
    if _KNOWN_LIBRARIES.fullmatch(namespace) or _INTEGER_LIBRARIES.fullmatch(namespace):
        return base in _READERS or bool(_MATMUL_LIKE.search(base) and not _LOOKALIKES.search(base))
    return not _LIBRARIES_WITHOUT_MATMULS.fullmatch(namespace)


@functools.cache
def may_call_matmuls(operation: Operation) -> bool:
    """Tell whether an operation's kernel may call plain matmuls, which we can then intercept."""
    if operation.namespace == "aten":
        return base_name(operation) in _BUILT_ON_MATMULS
    return not _INTEGER_LIBRARIES.fullmatch(operation.namespace)


@functools.cache
def operand_names(operation: Operation) -> Sequence[str]:
    """Name the two arguments that an operation multiplies, or give () if it has no reader."""
    name = base_name(operation)
    if operation.namespace != "aten" or name not in _READERS:
        return ()
    first = 1 if _READERS[name] is _read_with_bias else 0  # The bias comes before the operands.
    return _cached_argument_names(operation)[first : first + 2]


@functools.cache
def _cached_argument_names(operation: Operation) -> list[str]:
    return argument_names(operation)


@functools.cache
def _check_dtype(dtype: torch.dtype) -> None:
    """Raise `UnreachableError` unless operands of this type are real floating-point numbers."""
    if dtype.is_complex or dtype == torch.float4_e2m1fn_x2:
        raise UnreachableError(f"{dtype} operands")
    if not dtype.is_floating_point:
        raise IntegerMatmulError(f"{dtype} operands, and there is no integer unit yet")


class OperationReader:
    """Reads the calls of one operation. What does not depend on the call is worked out only once.

    Attributes:
        operation: The operation.
        full_name: Its name with its namespace, such as "aten::mm".
        name: Its `base_name`.
    """

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.full_name, self.name = operation.name(), base_name(operation)
        self._argument_names = _cached_argument_names(operation)
        self._operand_names = operand_names(operation)
        self._read = _READERS[self.name] if self._operand_names else None
        self._is_in_place = self.full_name.partition(".")[0].endswith("_")

    def arguments_of(self, args: Sequence[Any], kwargs: Arguments) -> Arguments:
        """Give a call's positional and keyword arguments by name.

        Call this before the operation runs: if the operation will overwrite its bias, this copies
        the bias.
        """
        named = dict(zip(self._argument_names, args))  # noqa: B905, since `strict=` is slow
        if kwargs:
            named |= kwargs
        if self._read is _read_with_bias:
            shares_memory = "out" in named and named["out"].data_ptr() == named["self"].data_ptr()
            if shares_memory or self._is_in_place:
                named["self"] = named["self"].clone()
        return named

    def matmuls_of(self, arguments: Arguments, result: Any) -> Matmuls:
        """Give the matmuls of a call that has run. Empty matmuls are left out.

        Args:
            arguments: From `arguments_of`.
            result: What the operation returned.

        Raises:
            UnreachableError: There is no reader, or the operands are not dense real floats.
        """
        if self._read is None:
            if _INTEGER_LIBRARIES.fullmatch(self.operation.namespace):
                raise IntegerMatmulError("a quantised matmul, and there is no integer unit yet")
            raise UnreachableError("its matmuls are inside one kernel")
        a, b = arguments[self._operand_names[0]], arguments[self._operand_names[1]]
        for operand in (a,) if self._read is _read_packed_weight else (a, b):
            if operand.is_nested or operand.layout is not torch.strided:
                raise UnreachableError("operands that are not dense")
            _check_dtype(operand.dtype)
        is_empty = 0 in a.shape or 0 in b.shape
        return [] if is_empty else self._read(self.operation, a, b, arguments, result)


def _read_plain(_: Operation, a: Tensor, b: Tensor, __: Arguments, result: Tensor) -> Matmuls:
    return [[Matmul(*operands_of(a, b), MatmulOutput(result))]]


def _read_with_bias(
    operation: Operation, a: Tensor, b: Tensor, arguments: Arguments, result: Tensor
) -> Matmuls:
    name, beta = base_name(operation), arguments.get("beta", 1)
    roundings = 0
    if name == "addr":
        roundings = 1
        operands = (Operand(a, a[None, :, None]), Operand(b, b[None, :, None]))
    elif name == "addbmm":  # one sum runs through the whole batch
        rows, columns = a.permute(1, 0, 2)[None], b.permute(2, 0, 1)[None]
        operands, roundings = (Operand(a, rows), Operand(b, columns)), len(a)
    else:
        operands = operands_of(a, b)
    out = MatmulOutput(
        tensor=result,
        alpha=arguments.get("alpha", 1),
        bias=arguments["self"] if beta else None,
        beta=beta,
        why_no_formula="its matmul is fused with other work" if "activation" in name else None,
        roundings=roundings,
    )
    return [[Matmul(*operands, out)]]


def _scales_of(arguments: Arguments) -> list[Tensor]:
    """List A's scales and then B's. `F.scaled_mm` gives each a list, and older names one tensor."""
    return [
        scale
        for argument in (arguments["scale_a"], arguments["scale_b"])
        for scale in ([argument] if isinstance(argument, Tensor) else argument)
    ]


def _fp8_decoders(readers: Sequence[RowReader | None], arguments: Arguments) -> Decoders | None:
    if len(readers) != 2 or readers[0] is None or readers[1] is None:
        return None
    is_fast = arguments.get("use_fast_accum")
    return Decoders(readers[0], readers[1], fp8_sums="fast" if is_fast else "promoted")


def _read_scaled(
    _: Operation, a: Tensor, b: Tensor, arguments: Arguments, result: Tensor
) -> Matmuls:
    """Read an FP8 matmul."""
    scales, operands = _scales_of(arguments), operands_of(a, b)
    is_per_tensor_or_per_row = len(scales) == 2 and all(
        scale.dtype == torch.float32
        and scale.numel() in (1, size)
        and 1 in (*scale.shape, scale.numel())
        for scale, size in zip(scales, result.shape, strict=True)
    )
    readers: list[RowReader | None] = []
    if is_per_tensor_or_per_row:
        readers += map(scaled_by_row, operands, scales)
    elif len(scales) == 2:
        # `torch._scaled_mm` does not say how its scales lie, and only NVIDIA's kernels tile them.
        usual = [a.is_cuda and torch.version.hip is None]
        for operand, scale, name in zip(operands, scales, ("swizzle_a", "swizzle_b"), strict=True):
            is_tiled = list(arguments.get(name, usual)) == [_SWIZZLE_32_4_4]
            readers.append(scaled_by_block(operand, scale, is_tiled=is_tiled))
    out = MatmulOutput(
        tensor=result, bias=arguments.get("bias"), decoders=_fp8_decoders(readers, arguments)
    )
    if is_per_tensor_or_per_row and result.dtype.itemsize > 1:
        out = out._replace(scales=[scales[0].reshape(-1, 1), scales[1].reshape(1, -1)])
    else:
        out = out._replace(why_no_formula="scales for blocks, or an FP8 result")
    return [[Matmul(*operands, out)]]


def _group_scales(
    operand: Operand, scales: Tensor, group: int, span: slice | None
) -> RowReader | None:
    """Read one group's part of an operand of a grouped matmul, if it has a scale for each row.

    Args:
        operand: The part.
        scales: The scales of the whole operand.
        group: The group's number. Without offsets, the part holds every group.
        span: The part's rows, if the offsets cut the rows of this operand.
    """
    if scales.dtype != torch.float32:
        return None
    if span is not None:
        return scaled_by_row(operand, scales[span]) if scales.dim() == 1 else None
    if scales.numel() % operand.rows:
        return None
    by_group = scales.reshape(-1, operand.rows)
    return scaled_by_row(operand, by_group if operand.stored.dim() == 3 else by_group[group])


def _read_grouped(
    _: Operation, a: Tensor, b: Tensor, arguments: Arguments, result: Tensor
) -> Matmuls:
    """Split a grouped matmul, as in a mixture of experts, into one matmul for each group.

    The offsets say where each group ends. If B has a matrix for each group, they cut the rows of A.
    If A has a matrix for each group, they cut the columns of B. Otherwise they cut the inner
    dimension.
    """
    parts, spans = [(a, b, result)], [slice(None)]
    if (offsets := arguments.get("offs")) is not None:
        spans = [slice(*ends) for ends in itertools.pairwise([0, *offsets.tolist()])]
        if b.dim() == 3:
            parts = [(a[span], b[group], result[span]) for group, span in enumerate(spans)]
        elif a.dim() == 3:
            parts = [(a[group], b[:, span], result[:, span]) for group, span in enumerate(spans)]
        else:
            parts = [(a[:, span], b[span], result[group]) for group, span in enumerate(spans)]
    has_bias = arguments.get("bias") is not None
    scales = _scales_of(arguments) if "scale_a" in arguments else []
    why = "scales or a bias for each group" if scales or has_bias else None
    matmuls = []
    for group, (rows, columns, part) in enumerate(parts):
        if not rows.numel() or not columns.numel():
            continue
        operands, readers = operands_of(rows, columns), []
        if len(scales) == 2 and not has_bias:
            cuts = a.dim() < b.dim(), b.dim() < a.dim()
            readers = [
                _group_scales(operand, scale, group, spans[group] if is_cut else None)
                for operand, scale, is_cut in zip(operands, scales, cuts, strict=True)
            ]
        out = MatmulOutput(part, why_no_formula=why, decoders=_fp8_decoders(readers, arguments))
        matmuls.append(Matmul(*operands, out))
    return [matmuls] if matmuls else []


def _read_packed_weight(
    operation: Operation, a: Tensor, b: Tensor, arguments: Arguments, result: Tensor
) -> Matmuls:
    """Read a weight-only kernel, which widens its integer weight to floating point."""
    inputs, (n, k) = Operand(a, a), (result.shape[-1], a.shape[-1])
    if "scales" in arguments:  # INT8, with one scale for each output
        decoders = Decoders(plain_rows(inputs), scaled_by_row(Operand(b, b), arguments["scales"]))
    else:
        packed = [arguments[name] for name in _cached_argument_names(operation)[1:]]
        decoders = Decoders(plain_rows(inputs), int4_rows(operation, a, n, packed), b_macs=k)
    # The kernel and the decoder may each round the widened weight, or keep it in FP32.
    out = MatmulOutput(tensor=result, decoders=decoders, roundings=2)
    return [[Matmul(inputs, PackedWeight(decoders.b, (n, k), a.dtype), out)]]


def _geometry(arguments: Arguments) -> Convolution:
    names = ("weight", "stride", "padding", "dilation", "transposed", "output_padding", "groups")
    return Convolution(*(arguments[name] for name in names))


def _read_convolution(
    _: Operation, inputs: Tensor, __: Tensor, arguments: Arguments, result: Tensor
) -> Matmuls:
    convolution, bias = _geometry(arguments), arguments["bias"]
    out = MatmulOutput(
        tensor=result,
        matrices=functools.partial(convolution.output, inputs=inputs),
        bias=None if bias is None else bias.view(-1, *[1] * (inputs.dim() - 2)),
        folded=convolution.is_transposed,
        convolution=convolution,
    )
    return [[Matmul(*convolution.forward(inputs), out)]]


def _read_convolution_backward(
    _: Operation, gradient: Tensor, inputs: Tensor, arguments: Arguments, results: Sequence[Tensor]
) -> Matmuls:
    convolution = _geometry(arguments)
    output = functools.partial(MatmulOutput, convolution=convolution)
    outputs = (
        output(results[0], convolution.input_gradient, folded=not convolution.is_transposed),
        output(results[1], convolution.kernel_gradient),
    )
    gradients = zip(
        convolution.gradients(gradient, inputs), outputs, arguments["output_mask"], strict=False
    )
    return [[Matmul(*operands, out)] for operands, out, wanted in gradients if wanted]


# The reader of each operation, by the operation's base name. A reader takes the operation, its two
# operands, all of its arguments, and its result.
_READERS: dict[str, Callable[[Operation, Tensor, Tensor, Arguments, Any], Matmuls]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm"), _read_plain),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "addr"), _read_with_bias),
    "_addmm_activation": _read_with_bias,
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), _read_scaled),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), _read_grouped),
    **dict.fromkeys(("_weight_int8pack_mm", "_weight_int4pack_mm"), _read_packed_weight),
    "_weight_int4pack_mm_for_cpu": _read_packed_weight,
    **dict.fromkeys(("convolution", "_convolution"), _read_convolution),
    "convolution_backward": _read_convolution_backward,
}
