"""Saving and restoring training state as safetensors and JSON, so that loading runs no code."""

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
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _flattened(value: object, tensors: dict[str, Tensor]) -> object:
    if isinstance(value, Tensor):
        if type(value.data) is not Tensor:
            raise OptionError("a study cannot checkpoint sharded tensors; use one process or DDP")
        fresh: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
        tensors[key := str(len(tensors))] = value.detach().to("cpu", **fresh)
        return {"tensor": key}
    if isinstance(value, dict):
        kind = "Counter" if isinstance(value, Counter) else "dict"
        return {kind: [_flattened(each, tensors) for each in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_flattened(each, tensors) for each in value]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise OptionError(
        f"a state_dict holds a {type(value).__name__}; a study can checkpoint only tensors, "
        "numbers, text, and lists and dicts of those"
    )


def _restored(stored: Any, file: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    [(kind, content)] = stored.items()
    if kind == "tensor":
        return file.get_tensor(content)
    items = [_restored(each, file) for each in content]
    return _CONTAINERS[kind](dict(items) if kind in ("dict", "Counter") else items)


def save(path: Path, value: object) -> None:
    tensors: dict[str, Tensor] = {}
    layout = json.dumps(_flattened(value, tensors))
    with new_file(path) as draft:
        try:
            save_file(tensors, draft, {"layout": layout})
        except SafetensorError as error:
            raise StudyError(f"cannot write {path}: {error}") from None


def load(path: Path) -> Any:
    try:
        with safe_open(path, "pt") as file:
            return _restored(json.loads(file.metadata()["layout"]), file)
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise StudyError(
            f"cannot read {path} ({error}); delete {path.parent} to have it made again"
        ) from None


def save_state(path: Path, holders: Sequence[Stateful]) -> None:
    save(path, [each.state_dict() for each in holders])


def restore_state(path: Path, holders: Sequence[Stateful]) -> None:
    for holder, state in zip(holders, load(path), strict=True):
        holder.load_state_dict(state)
