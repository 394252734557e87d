"""Importing a package's public names only when they are first used.

A package calls `import_public_name` from its `__getattr__`, so that the command line starts without
loading torch.
"""

import importlib
from collections.abc import Mapping


def import_public_name(package: str, module_of: Mapping[str, str], name: str) -> object:
    """Import the module that defines a public name, and give the object of that name.

    Args:
        package: The package's full name.
        module_of: The module of each public name, relative to the package. A name that maps to
            itself is a subpackage.
        name: The attribute that was asked for.
    """
    if name not in module_of:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    module = importlib.import_module(f"{package}.{module_of[name]}")
    return module if module_of[name] == name else getattr(module, name)
