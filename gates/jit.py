"""Writing small kernels in Python syntax, and compiling them for this CPU with LLVM.

A kernel computes with 64-bit integers and with vectors of eight of them. LLVM maps a vector to one
512-bit register where the CPU has them, and to narrower ones elsewhere. `$STUCKAT_CPU` names
another CPU to compile for, such as `haswell` or `generic`.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import binding, ir
from numpy.typing import NDArray

VECTOR_WORDS = 8
_WORD = ir.IntType(64)
_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(_WORD, VECTOR_WORDS)

Operand: TypeAlias = "Value | int"


def _arithmetic(instruction: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        return Value(left.code, getattr(left.code, instruction)(left.ir, left.like(right)))

    return apply


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        return Value(left.code, left.code.icmp_unsigned(sign, left.ir, left.like(right)))

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """An unsigned word, or a vector of them, that exists when the kernel runs."""

    code: ir.IRBuilder
    ir: ir.Value

    __add__ = _arithmetic("add")
    __sub__ = _arithmetic("sub")
    __mul__ = _arithmetic("mul")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")

    def like(self, other: Operand) -> Any:
        """Give `other` in LLVM's terms; a Python integer takes this value's type."""
        return other.ir if isinstance(other, Value) else self.ir.type(other)

    def _intrinsic(self, name: str, result: Any, *more: Any) -> "Value":
        name += ".v8i64" if self.ir.type == _VECTOR else ".i64"
        arguments = [self.ir, *more]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        module = self.code.module
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.code, self.code.call(function, arguments))

    def popcount(self) -> "Value":
        return self._intrinsic("llvm.ctpop", self.ir.type)

    def trailing_zeros(self) -> "Value":
        return self._intrinsic("llvm.cttz", self.ir.type, ir.IntType(1)(0))

    def total(self) -> "Value":
        """Add a vector's words, modulo 2**64."""
        return self._intrinsic("llvm.vector.reduce.add", _WORD)

    def broadcast(self) -> "Value":
        """Fill a vector with this word."""
        single = self.code.insert_element(_VECTOR(ir.Undefined), self.ir, _INT32(0))
        firsts = ir.VectorType(_INT32, VECTOR_WORDS)(0)
        return Value(self.code, self.code.shuffle_vector(single, single, firsts))


@dataclass(frozen=True, eq=False)
class Array:
    """Flat, unchecked memory. Indices count elements."""

    code: ir.IRBuilder
    pointer: ir.Value

    def _at(self, index: Operand) -> Any:
        return self.code.gep(self.pointer, [index.ir if isinstance(index, Value) else _WORD(index)])

    def __add__(self, offset: Operand) -> "Array":
        return Array(self.code, self._at(offset))

    def __getitem__(self, index: Operand) -> Value:
        loaded = self.code.load(self._at(index))
        return Value(self.code, loaded if loaded.type == _WORD else self.code.zext(loaded, _WORD))

    def __setitem__(self, index: Operand, value: Operand) -> None:
        self.code.store(value.ir if isinstance(value, Value) else _WORD(value), self._at(index))

    def as_int32(self) -> "Array":
        """View the memory as non-negative 32-bit integers, for reading."""
        return Array(self.code, self.code.bitcast(self.pointer, _INT32.as_pointer()))

    def _vector_pointers(self, words: int) -> list[Any]:
        starts = range(0, words, VECTOR_WORDS)
        return [self.code.bitcast(self._at(start), _VECTOR.as_pointer()) for start in starts]

    def vectors(self, words: int) -> list[Value]:
        """Load the first `words` words."""
        pointers = self._vector_pointers(words)
        return [Value(self.code, self.code.load(pointer, align=8)) for pointer in pointers]

    def store(self, vectors: list[Value]) -> None:
        pointers = self._vector_pointers(len(vectors) * VECTOR_WORDS)
        for vector, pointer in zip(vectors, pointers, strict=True):
            self.code.store(vector.ir, pointer, align=8)


@dataclass(frozen=True, eq=False)
class Flow:
    """Loops, branches and variables."""

    code: ir.IRBuilder

    def variable(self, initial: Operand) -> Array:
        """Make a word that can change: an array of one element."""
        entry = self.code.function.entry_basic_block
        with self.code.goto_block(entry):
            cell = Array(self.code, self.code.alloca(_WORD))
        cell[0] = initial
        return cell

    def when(self, condition: Value) -> AbstractContextManager[object]:
        branch: AbstractContextManager[object] = self.code.if_then(condition.ir)
        return branch

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.code.append_basic_block() for _ in range(3))
        self.code.branch(test)
        self.code.position_at_end(test)
        self.code.cbranch(condition().ir, body, after)
        self.code.position_at_end(body)
        yield
        self.code.branch(test)
        self.code.position_at_end(after)

    @contextmanager
    def each(self, count: Operand) -> Iterator[Value]:
        """Loop over 0, 1, ... `count` - 1."""
        index, limit = self.variable(0), self.variable(count)
        with self.repeat_while(lambda: limit[0] > index[0]):
            yield index[0]
            index[0] += 1


def target_cpu() -> tuple[str, str]:
    """Give the name and the features of the CPU that kernels are compiled for."""
    if chosen := os.environ.get("STUCKAT_CPU"):
        return chosen, ""
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


class Kernel:
    """Decorates `body(flow, *parameters)`, where each parameter is a `Value` or an `Array`.

    Call the result with integers and contiguous arrays. It compiles on first use, and runs
    without the GIL.
    """

    _compiling = threading.Lock()

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._types = [kind for kind in body.__annotations__.values() if kind in (Value, Array)]
        self._function: Callable[..., None] | None = None

    def __call__(self, *arguments: int | NDArray[Any]) -> None:
        if self._function is None:
            with self._compiling:
                self._function = self._function or self._compile()
        assert all(each.flags.c_contiguous for each in arguments if isinstance(each, np.ndarray))
        self._function(
            *(each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments)
        )

    def _source(self) -> str:
        module = ir.Module()
        module.triple = binding.get_process_triple()
        types = [_WORD if kind is Value else _WORD.as_pointer() for kind in self._types]
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), "kernel")
        entry, start = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(entry).branch(start)  # the entry block holds only variables
        code = ir.IRBuilder(start)
        parameters = zip(self._types, function.args, strict=True)
        self._body(Flow(code), *(kind(code, argument) for kind, argument in parameters))
        code.ret_void()
        return str(module)

    def _compile(self) -> Callable[..., None]:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        cpu, features = target_cpu()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)
        module = binding.parse_assembly(self._source())
        module.data_layout = str(machine.target_data)
        module.verify()
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        self._engine = binding.create_mcjit_compiler(module, machine)  # owns the machine code
        self._engine.finalize_object()
        types = [ctypes.c_uint64 if kind is Value else ctypes.c_void_p for kind in self._types]
        return ctypes.CFUNCTYPE(None, *types)(self._engine.get_function_address("kernel"))
