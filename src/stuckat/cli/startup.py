"""Settings of the Python interpreter that shorten a command's fixed cost.

They affect the whole process. So they are applied only if stuckat is the program, and not if
another program, such as a test runner, calls one of its commands.
"""

import atexit
import gc
import sys

# Python's default is 700. A netlist and its faults are hundreds of thousands of small objects that
# live until the end, and with that default the collector walks over them again and again.
_ALLOCATIONS_PER_COLLECTION = 50_000

_is_the_program = False


class _PandasHider:
    """An entry for `sys.meta_path` that makes pandas look as if it were not installed."""

    def find_spec(self, fullname: str, path: object, target: object = None, /) -> None:
        if fullname == "pandas":
            raise ModuleNotFoundError(name=fullname)


def _skip_last_collection() -> None:
    # pyslang reports its objects on stderr as leaks, unless the last collection frees them.
    if "pyslang" not in sys.modules:
        gc.freeze()


def claim_process() -> None:
    """Note that stuckat is the program, and spare it the search for garbage when it exits.

    Exit handlers still run, and the standard streams are still flushed.
    """
    global _is_the_program
    _is_the_program = True
    atexit.register(_skip_last_collection)


def prepare_for_tables() -> None:
    """Set the process up for a command that works on netlists and Arrow tables.

    A command that trains must not call this. It may run a user's code, which may need PyArrow to
    know pandas, and rarer collections would keep tensors on the GPU for longer.
    """
    if not _is_the_program:
        return
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    import pyarrow as pa

    # When PyArrow makes its first array, it imports pandas just to ask whether the values are a
    # Series. That takes longer than importing NumPy and PyArrow together. It tries only once, so
    # pandas is hidden for that one call, and other libraries can still import it.
    sys.meta_path.insert(0, hider := _PandasHider())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(hider)
