"""Compiling kernels for this CPU with LLVM, and keeping the machine code in the cache.

`$STUCKAT_CPU` names another CPU to compile for, such as `haswell` or `generic`.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import binding, ir

from stuckat.core.files import cache_root, digest, new_file
from stuckat.gates.jit import WORD, Array, Flow, Value

_CHECKSUM_BYTES = 32
_compiling = threading.Lock()


def target_cpu() -> tuple[str, str]:
    """Give the name and the features of the CPU that kernels are compiled for."""
    if chosen := os.environ.get("STUCKAT_CPU"):
        return chosen, ""
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu, features = target_cpu()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


def _compile(source: str, machine: Any) -> bytes:
    module = binding.parse_assembly(source)
    module.data_layout = str(machine.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    # The kernels' vectors are explicit, and their scalar loops short.
    tuning.loop_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    code: bytes = machine.emit_object(module)
    return code


def _machine_code(source: str, machine: Any) -> bytes:
    """Give the cached code if it is whole. The cache only saves time, so it may be unwritable."""
    key = digest(source, *target_cpu(), str(binding.llvm_version_info))
    path = cache_root() / "kernels" / key[:32]
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
    code = _compile(source, machine)
    with contextlib.suppress(OSError), new_file(path) as draft:
        draft.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _flatten(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        yield from _flatten(argument) if isinstance(argument, tuple) else [argument]


class Kernel:
    """Decorates `body(flow, *parameters, **constants)`.

    Call the result with integers, contiguous integer arrays, and named tuples of those: the body
    sees them as `Value`s and `Array`s. It is compiled for each choice of constants on first use,
    and runs without the GIL.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._compiled: dict[object, Callable[..., None]] = {}
        self._engines: list[Any] = []  # they own the machine code

    def __call__(self, *arguments: Any, **constants: int) -> None:
        flat = list(_flatten(arguments))
        sizes = tuple(each.itemsize if isinstance(each, np.ndarray) else 0 for each in flat)
        if (key := (sizes, *constants.items())) not in self._compiled:
            with _compiling:
                body = functools.partial(self._body, **constants)
                self._compiled[key] = self._load(_source(body, arguments, sizes), len(sizes))
        assert all(each.flags.c_contiguous for each in flat if isinstance(each, np.ndarray))
        self._compiled[key](
            *(each.ctypes.data if isinstance(each, np.ndarray) else int(each) for each in flat)
        )

    def _load(self, source: str, parameters: int) -> Callable[..., None]:
        machine = _target_machine()
        code = _machine_code(source, machine)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        self._engines.append(engine)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * parameters)
        return signature(engine.get_function_address("kernel"))


def _source(body: Callable[..., None], arguments: tuple[Any, ...], sizes: tuple[int, ...]) -> str:
    module = ir.Module()
    module.triple = binding.get_process_triple()
    types = [ir.IntType(8 * size).as_pointer() if size else WORD for size in sizes]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), "kernel")
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)  # the entry block holds only variables
    code = ir.IRBuilder(start)
    parameters = iter(function.args)

    def stand_in(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return type(argument)(*map(stand_in, argument))
        return (Array if isinstance(argument, np.ndarray) else Value)(code, next(parameters))

    body(Flow(code), *map(stand_in, arguments))
    code.ret_void()
    return str(module)
