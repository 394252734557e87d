"""Compiling kernels for this CPU with LLVM, and keeping the machine code in the cache.

`$STUCKAT_CPU` names another CPU to compile for, such as `haswell` or `generic`.
"""

import array
import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numpy.typing import NDArray

from stuckat.core.files.atomic import digest, new_file
from stuckat.core.files.cache import cache_root
from stuckat.core.workers.progress import progress, say
from stuckat.gates.jit.language import WORD, Array, Flow

_CHECKSUM_BYTES = 32
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # of a kernel: its arguments, as words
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


def _compile(source: str, machine: Any, *, optimise: bool) -> bytes:
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if optimise:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        # The kernels' vectors are explicit, and their scalar loops short.
        tuning.loop_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
    code: bytes = machine.emit_object(module)
    return code


def _cached(key: str, make: Callable[[], bytes]) -> bytes:
    """Give the cached code if it is whole. The cache only saves time, so it may be unwritable."""
    path = (
        cache_root() / "kernels" / digest(key, *target_cpu(), str(binding.llvm_version_info))[:32]
    )
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
        say(f"making {path} in the cache again, because it has changed")
    code = make()
    with contextlib.suppress(OSError), new_file(path) as draft:
        draft.write_bytes(hashlib.sha256(code).digest() + code)
    return code


class Library:
    """Machine code, in memory for as long as this lives. `key` must determine the source.

    With a `title`, compiling shows as progress.
    """

    def __init__(
        self, key: str, source: Callable[[], str], *, optimise: bool, title: str | None = None
    ) -> None:
        def make() -> bytes:
            with progress(title) if title else contextlib.nullcontext():
                return _compile(source(), machine, optimise=optimise)

        with _compiling:
            machine = _target_machine()
            code = _cached(key, make)
            self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
            self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


@functools.cache
def _team() -> Callable[[int, int, int, int], None] | None:
    """Find the OpenMP runtime that torch has loaded. Its threads spin between torch's operations,
    so threads of our own would have to fight them for the cores."""
    start = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if start is not None:
        start.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        start.restype = None
    return start


class Memory:
    """An argument that stands for an array: unchecked memory, and what keeps it alive."""

    __slots__ = ("_owner", "address", "itemsize")

    def __init__(self, address: int, itemsize: int, owner: object) -> None:
        self.address, self.itemsize, self._owner = address, itemsize, owner

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Memory":
        return cls(_address(values), values.itemsize, values)


def _address(values: NDArray[Any]) -> int:
    try:  # a third of the time of `ctypes.data`
        return ctypes.addressof(ctypes.c_char.from_buffer(values))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # it is read-only, or empty
        assert values.flags.c_contiguous
        return values.ctypes.data


def _flatten(arguments: tuple[Any, ...], words: list[int], sizes: list[int]) -> None:
    """List each argument's value or address, and the size of its elements, or 0."""
    for each in arguments:
        if type(each) is int:
            words.append(each)
            sizes.append(0)
        elif isinstance(each, tuple):
            _flatten(each, words, sizes)
        elif isinstance(each, np.ndarray | Memory):
            words.append(each.address if isinstance(each, Memory) else _address(each))
            sizes.append(each.itemsize)
        else:
            words.append(int(each))
            sizes.append(0)


class Kernel:
    """Decorates `body(flow, *parameters, **constants)`.

    Call the result with integers, contiguous integer arrays, and named tuples of those: the body
    sees them as `Value`s and `Array`s. It is compiled for each choice of constants on first use,
    and runs without the GIL.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._compiled: dict[object, tuple[Library, int]] = {}

    def __call__(self, *arguments: Any, **constants: int) -> None:
        self.on_threads(1, *arguments, **constants)

    def on_threads(self, threads: int, *arguments: Any, **constants: int) -> None:
        """Run the body on up to so many threads at once. It must share the work out itself."""
        words: list[int] = []
        sizes: list[int] = []
        _flatten(arguments, words, sizes)
        if (key := (*sizes, *constants.items())) not in self._compiled:
            source = _source(functools.partial(self._body, **constants), arguments, sizes)
            library = Library(source, lambda: source, optimise=True)
            self._compiled.setdefault(key, (library, library.address("kernel")))
        _, address = self._compiled[key]
        packed = array.array("Q", words)
        if threads > 1 and (team := _team()):
            team(address, packed.buffer_info()[0], threads, 0)
        else:
            _SIGNATURE(address)(packed.buffer_info()[0])


def _source(body: Callable[..., None], arguments: tuple[Any, ...], sizes: list[int]) -> str:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD.as_pointer()]), "kernel")
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)  # the entry block holds only variables
    code = ir.IRBuilder(start)
    words, places = Array(code, function.args[0]), iter(enumerate(sizes))

    def stand_in(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return type(argument)(*map(stand_in, argument))
        place, size = next(places)
        if not size:
            return words[place]
        return Array(code, code.inttoptr(words[place].ir, ir.IntType(8 * size).as_pointer()))

    body(Flow(code), *map(stand_in, arguments))
    code.ret_void()
    return str(module)
