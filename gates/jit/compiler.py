"""Compile kernels for this CPU with LLVM, cache their machine code on disk, and call them.

`Kernel` takes a Python function that is written with the types of `language.py`. `Library` takes
LLVM's intermediate representation (IR) as text, such as `gates/exact/straight_line.py` writes for
a unit's gates. Set `$STUCKAT_CPU` to compile for another CPU, such as `haswell` or `generic`.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import struct
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numpy.typing import NDArray

from stuckat.core.files.atomic import digest, new_file
from stuckat.core.files.cache import cache_root
from stuckat.core.workers.progress import print_status, progress
from stuckat.gates.jit.fingerprint import fingerprint
from stuckat.gates.jit.language import WORD, Array, Flow

_CHECKSUM_BYTES = 32
# Every kernel has one C parameter: the address of its arguments, which are packed as 64-bit words.
_KERNEL_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_ctypes_address, _first_byte_of = ctypes.addressof, ctypes.c_char.from_buffer
_compiling = threading.Lock()


def target_cpu() -> tuple[str, str]:
    """Give the name and the features of the CPU that kernels are compiled for."""
    if name := os.environ.get("STUCKAT_CPU"):
        return name, ""
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    cpu, features = target_cpu()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


def _compile(source: str, machine: Any, *, optimise: bool) -> bytes:
    """Compile LLVM IR to the bytes of an object file."""
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    if optimise:
        tuning = binding.create_pipeline_tuning_options(speed_level=2)
        # The kernels are vectorised by hand and their scalar loops are short, so LLVM's loop
        # transformations have nothing to gain.
        tuning.loop_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
    code: bytes = machine.emit_object(module)
    return code


def _cached(key: str, make: Callable[[], bytes]) -> bytes:
    """Load the machine code for `key` from the cache, or call `make` and store what it returns.

    A cached file holds a SHA-256 checksum and then the code, and a damaged file is replaced. The
    cache only saves time, so a failure to read or write it is not an error.
    """
    path = (
        cache_root() / "kernels" / digest(key, *target_cpu(), str(binding.llvm_version_info))[:32]
    )
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest() == stored[:_CHECKSUM_BYTES]:
            return stored[_CHECKSUM_BYTES:]
        print_status(f"making {path} in the cache again, because it has changed")
    code = make()
    with contextlib.suppress(OSError), new_file(path) as draft:
        draft.write_bytes(hashlib.sha256(code).digest() + code)
    return code


class Library:
    """Compiled functions, whose machine code stays in memory for as long as this object lives.

    Args:
        key: Names the code in the cache. Different sources must have different keys.
        source: Returns the LLVM IR. It is called only if the cache does not have the code.
        optimise: Whether to run LLVM's optimisation passes before generating code.
        title: The progress message to show while compiling, or None to show nothing.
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
        """Return the address of the function with this name."""
        return int(self._engine.get_function_address(function))


@functools.cache
def _find_openmp_parallel() -> Callable[[Any, bytes, int, int], None] | None:
    """Return `GOMP_parallel` from the OpenMP runtime that torch has loaded, if there is one.

    Torch's threads busy-wait between its operations, so threads of our own would have to compete
    with them for the cores. Kernels therefore run on torch's threads.
    """
    parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


class Memory:
    """A kernel argument for an array that is known only by its address, such as a tensor's data.

    Args:
        address: Where the first element is. Nothing checks a kernel's accesses.
        itemsize: The size of an element, in bytes.
        owner: The object that owns the memory, which this one keeps alive.
    """

    __slots__ = ("_owner", "address", "itemsize")

    def __init__(self, address: int, itemsize: int, owner: object) -> None:
        self.address, self.itemsize, self._owner = address, itemsize, owner

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Memory":
        """Wrap a contiguous array, so that its address is looked up once and not at every call."""
        return cls(address_of(values), values.itemsize, values)


def address_of(values: NDArray[Any]) -> int:
    """Return the address of a contiguous array's first element."""
    try:  # This takes a third of the time that `values.ctypes.data` takes.
        return _ctypes_address(_first_byte_of(values))  # type: ignore[arg-type]
    except (TypeError, ValueError):  # The array is read-only or empty.
        assert values.flags.c_contiguous
        return values.ctypes.data


def _flatten(arguments: tuple[Any, ...], words: list[int], sizes: list[int]) -> None:
    """Append each argument's value or address to `words`, and its element size to `sizes`.

    An integer has size 0. A tuple contributes its members in order.
    """
    # Small matmuls wait for this loop, so the commonest types come first and are tested exactly.
    for argument in arguments:
        kind = type(argument)
        if kind is int:
            words.append(argument)
            sizes.append(0)
        elif kind is Memory:
            words.append(argument.address)
            sizes.append(argument.itemsize)
        elif isinstance(argument, np.ndarray):
            words.append(address_of(argument))
            sizes.append(argument.itemsize)
        elif isinstance(argument, tuple):
            _flatten(argument, words, sizes)
        else:
            words.append(int(argument))
            sizes.append(0)


class _Compiled(NamedTuple):
    """A kernel's machine code for one combination of constants and element sizes."""

    function: Any  # takes the packed arguments
    pack: Callable[..., bytes]
    library: Library  # keeps the machine code in memory

    def run(self, threads: int, *words: int) -> None:
        """Run the code on up to `threads` threads."""
        if threads > 1 and (parallel := _find_openmp_parallel()):
            parallel(self.function, self.pack(*words), threads, 0)
        else:
            self.function(self.pack(*words))


class Kernel:
    """A decorator that compiles `body(flow, *parameters, **constants)` to machine code.

    Call the result with integers, contiguous integer arrays, and named tuples of those. The body
    sees the integers as `Value`s and the arrays as `Array`s. Keyword arguments are compile-time
    constants, which the body sees as plain Python integers.

    The kernel is compiled on first use, once for each combination of constants and element sizes.
    It runs without the GIL, and returns results only by writing to its arrays.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._compiled: dict[object, _Compiled] = {}

    def __call__(self, *arguments: Any, **constants: int) -> None:
        self._run(1, arguments, constants)

    def on_threads(self, threads: int, *arguments: Any, **constants: int) -> None:
        """Run the kernel on up to `threads` threads at once, each with the same arguments.

        The body must divide the work itself, as `Flow.each_shared` does. If no OpenMP runtime is
        loaded, it runs once, on the calling thread.
        """
        self._run(threads, arguments, constants)

    def prepared(self, *arguments: Any, **constants: int) -> Callable[..., None]:
        """Return a quicker way to call the kernel again and again with arguments like these.

        It takes the number of threads, and then an integer for each argument, which for an array is
        its address. The caller must keep the arrays alive, and their element sizes the same.
        """
        return self._compiled_for(arguments, [], constants).run

    def _run(self, threads: int, arguments: tuple[Any, ...], constants: dict[str, int]) -> None:
        words: list[int] = []
        self._compiled_for(arguments, words, constants).run(threads, *words)

    def _compiled_for(
        self, arguments: tuple[Any, ...], words: list[int], constants: dict[str, int]
    ) -> _Compiled:
        """Find or compile the code for some arguments, and append their values to `words`."""
        sizes: list[int] = []
        _flatten(arguments, words, sizes)
        key = (*sizes, *constants.items())
        if (compiled := self._compiled.get(key)) is None:
            library = _kernel_library(functools.partial(self._body, **constants), arguments, sizes)
            function = _KERNEL_TYPE(library.address("kernel"))
            compiled = _Compiled(function, struct.Struct(f"{len(words)}Q").pack, library)
            compiled = self._compiled.setdefault(key, compiled)
        return compiled


def _nesting(argument: Any) -> Any:
    """Describe how an argument is made of named tuples, without its values."""
    return (type(argument), *map(_nesting, argument)) if isinstance(argument, tuple) else None


def _kernel_library(
    body: Callable[..., None], arguments: tuple[Any, ...], sizes: list[int]
) -> Library:
    """Load or compile a kernel. If its body has no fingerprint, its IR is the key in the cache."""
    source = functools.cache(lambda: _kernel_ir(body, arguments, sizes))
    key = fingerprint(_kernel_ir, body, _nesting(arguments), sizes)
    return Library(key or source(), source, optimise=True)


def _kernel_ir(body: Callable[..., None], arguments: tuple[Any, ...], sizes: list[int]) -> str:
    """Run a kernel's body once on symbolic parameters, and return the LLVM IR that it writes."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD.as_pointer()]), "kernel")
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)  # The entry block is reserved for variables.
    code = ir.IRBuilder(start)
    words, slots = Array(code, function.args[0]), iter(enumerate(sizes))

    def parameter_for(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return type(argument)(*map(parameter_for, argument))
        slot, size = next(slots)
        if not size:
            return words[slot]
        return Array(code, code.inttoptr(words[slot].ir, ir.IntType(8 * size).as_pointer()))

    body(Flow(code), *map(parameter_for, arguments))
    code.ret_void()
    return str(module)
