"""Find, identify and import the files that a spec names: a text, or the user's training function.

Reading a spec checks these files without running them. A worker later imports the function with
`load_function`. The digests of the file and of the modules that it imports go into the study's
folder, so that results of different code are never mixed.
"""

import ast
import atexit
import contextlib
import dataclasses
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.core.files.atomic import digest
from stuckat.study.spec.settings import Training

NAMED_TEXTS = ("sotu", "wikitext-2", "wikitext-103")
MAX_TEXT_BYTES = 1 << 30
# Closing this stack removes the most recently imported user's file from `sys.modules`.
_current_import = contextlib.ExitStack()
atexit.register(_current_import.close)
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# The modules that training functions imported into this process. Each name maps to the module and
# the digest that its code had when first seen. The digest is None for installed code.
_imported_modules: dict[str, tuple[ModuleType, str | None]] = {}
# The packages that this process had imported before it imported the current function.
_earlier_packages: set[str] = set()


def _file_and_name(function: str) -> tuple[Path, str]:
    file, _, name = function.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise OptionError(f"function must be FILE.py:NAME, such as mine.py:train, not {function!r}")
    return Path(file), name


def _check_defines(file: Path, name: str) -> None:
    """Check that a Python file has something called `name`, without running the file."""
    if not file.is_file():
        raise OptionError(f"there is no file {file}")
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError) as error:
        raise OptionError(f"{file} is not valid Python: {error}") from None
    functions = [node.name for node in nodes if isinstance(node, ast.FunctionDef)]
    variables = [node.id for node in nodes if isinstance(node, ast.Name)]
    imports = [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    if name not in functions + variables + imports:
        raise unknown_name_error(f"function of {file.name}", name, functions)


def with_absolute_paths(training: Training, folder: Path) -> Training:
    """Check the file that `training` names, and make its path absolute, starting from `folder`."""
    if training.function:
        file, name = _file_and_name(training.function)
        file = (folder / file.expanduser()).resolve()
        _check_defines(file, name)
        return dataclasses.replace(training, function=f"{file}:{name}")
    if training.text.lower() in NAMED_TEXTS:
        return dataclasses.replace(training, text=training.text.lower())
    file = (folder / Path(training.text).expanduser()).resolve()
    if not file.is_file():
        raise OptionError(
            f"there is no file {file}; {unknown_name_error('text', training.text, NAMED_TEXTS)}"
        )
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise OptionError(f"{file} is too large: the limit is 1 GiB; use your own function")
    return dataclasses.replace(training, text=str(file))


def source_digest(training: Training) -> str:
    """Identify the training's function or text by its content, so that the file may be moved."""
    if not training.function and training.text in NAMED_TEXTS:
        return training.text
    file, name = (
        _file_and_name(training.function) if training.function else (Path(training.text), "")
    )
    with file.open("rb") as stream:
        return digest(hashlib.file_digest(stream, "sha256").digest(), name)


def _was_found_in(folder: Path, name: str) -> bool:
    """Tell whether the module `name` was imported straight from `folder`.

    A package of a virtual environment that happens to lie inside the folder does not count.
    """
    attributes, package = getattr(sys.modules[name], "__dict__", {}), name.partition(".")[0]
    paths = [attributes.get("__file__"), *attributes.get("__path__", ())]
    return any(
        Path(path) == folder / f"{package}.py" or Path(path).is_relative_to(folder / package)
        for path in filter(None, paths)
    )


def _code_digest(module: ModuleType) -> str | None:
    """Digest a module's code without its comments and layout. An installed module gives None."""
    file = Path(str(getattr(module, "__dict__", {}).get("__file__")))
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    if file.suffix != ".py" or installed or file.is_relative_to(_STANDARD_LIBRARY):
        return None
    try:
        tree = ast.parse(file.read_bytes())
    except OSError:  # A library generated this code, and has deleted the file since.
        return None
    except (SyntaxError, ValueError):
        return "not valid Python"
    # `ast.dump` would do, but newer versions of Python add empty fields to its output.
    parts = []
    for node in ast.walk(tree):
        parts.append(type(node).__name__)
        for name, value in ast.iter_fields(node):
            if value is None:
                continue
            for item in value if isinstance(value, list) else [value]:
                parts.append(name if isinstance(item, ast.AST) else f"{name}={item!a}")
    return digest(*parts)


def imported_code() -> dict[str, str]:
    """Return a digest for each of the user's own modules that the training function imported."""
    for name, module in list(sys.modules.items()) if _earlier_packages else ():
        if name not in _imported_modules and name.partition(".")[0] not in _earlier_packages:
            _imported_modules[name] = module, _code_digest(module)
    return {name: code for name, (_, code) in _imported_modules.items() if code}


def _check_none_is_stale() -> None:
    """Refuse to go on if a module that is still imported has changed on disk.

    A cluster's worker outlives a study. It unloads the modules from the folder of the function's
    file, but keeps those that came from other folders.
    """
    for name, (module, code) in list(_imported_modules.items()):
        if code is None or sys.modules.get(name) is not module:
            del _imported_modules[name]
        elif _code_digest(module) not in (code, None):
            raise OptionError(
                f"{module.__file__} has changed since this worker imported it; restart the workers"
            )


@contextlib.contextmanager
def _importing(file: Path, key: str) -> Iterator[None]:
    """Import a file as the module `key`, with its folder on `sys.path`.

    On leaving, unload that module and the others that were imported from its folder.
    """
    spec = importlib.util.spec_from_file_location(key, file)
    assert spec is not None
    assert spec.loader is not None
    _check_none_is_stale()
    before = set(sys.modules)
    _earlier_packages.clear()
    _earlier_packages.update(before - {name.partition(".")[0] for name in _imported_modules}, [key])
    sys.path.insert(0, str(file.parent))
    importlib.invalidate_caches()
    sys.modules[key] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[key])
        imported_code()  # Take the digests now, before the files can change.
        yield
    finally:
        added = [name for name in set(sys.modules) - before if name.partition(".")[0] not in before]
        neighbours = [name for name in added if _was_found_in(file.parent, name)]
        for name in {key, *neighbours}:
            sys.modules.pop(name, None)
        with contextlib.suppress(ValueError):
            sys.path.remove(str(file.parent))


def load_function(training: Training, launch_id: str) -> Callable[[Any], object]:
    """Import and return the user's training function.

    Args:
        training: The settings that name the function.
        launch_id: A random string that is new for each `stuckat study run`. A new ID makes this
            import the file afresh, so that a study never sees the modules of an earlier one.
    """
    assert training.function
    file, name = _file_and_name(training.function)
    key = f"_stuckat_{digest(str(file), source_digest(training), launch_id)[:16]}"
    if key not in sys.modules:
        _current_import.close()
        _current_import.enter_context(_importing(file, key))
    function: Callable[[Any], object] = getattr(sys.modules[key], name)
    return function
