"""Save and restore training state as safetensors and JSON, so that loading it runs no code.

A study first trains without a fault, and saves a checkpoint at each step where a fault starts. The
faulty runs, and the healthy runs that they are compared with, resume from those checkpoints. A file
holds the tensors, and its metadata has a JSON description of the lists and dicts around them.
"""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from stuckat.core.errors import OptionError, StudyError
from stuckat.core.files.atomic import new_file

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict, "Counter": Counter}


class Stateful(Protocol):
    """Anything with torch's two methods for state, such as a model, optimizer or scheduler."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _to_json(value: object, tensors: dict[str, Tensor]) -> object:
    """Describe a value in JSON's types. Its tensors are put into `tensors`, and named by key."""
    if isinstance(value, Tensor):
        if type(value.data) is not Tensor:
            raise OptionError("a study cannot checkpoint sharded tensors; use one process or DDP")
        copy_options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", **copy_options)
        return {"tensor": key}
    if isinstance(value, dict):
        kind = "Counter" if isinstance(value, Counter) else "dict"
        return {kind: [_to_json(item, tensors) for item in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_to_json(item, tensors) for item in value]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise OptionError(
        f"a state_dict holds a {type(value).__name__}; a study can checkpoint only tensors, "
        "numbers, text, and lists and dicts of those"
    )


def _from_json(stored: Any, file: Any) -> Any:
    """Undo `_to_json`, taking the tensors from an open safetensors `file`."""
    if not isinstance(stored, dict):
        return stored
    [(kind, content)] = stored.items()
    if kind == "tensor":
        return file.get_tensor(content)
    items = [_from_json(item, file) for item in content]
    return _CONTAINERS[kind](dict(items) if kind in ("dict", "Counter") else items)


def save(path: Path, value: object) -> None:
    """Write a value made of tensors, numbers, text, lists, tuples and dicts to `path`."""
    tensors: dict[str, Tensor] = {}
    layout = json.dumps(_to_json(value, tensors))
    with new_file(path) as draft:
        try:
            save_file(tensors, draft, {"layout": layout})
        except SafetensorError as error:
            raise StudyError(f"cannot write {path}: {error}") from None


def load(path: Path) -> Any:
    """Read the value that `save` wrote to `path`. Its tensors are on the CPU."""
    try:
        with safe_open(path, "pt") as file:
            return _from_json(json.loads(file.metadata()["layout"]), file)
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise StudyError(
            f"cannot read {path} ({error}); delete {path.parent} to have it made again"
        ) from None


def save_state(path: Path, holders: Sequence[Stateful]) -> None:
    """Write the `state_dict` of each of the `holders` to one file at `path`."""
    save(path, [holder.state_dict() for holder in holders])


def restore_state(path: Path, holders: Sequence[Stateful]) -> None:
    """Load what `save_state` wrote to `path` into the same `holders`, in the same order."""
    for holder, state in zip(holders, load(path), strict=True):
        holder.load_state_dict(state)
