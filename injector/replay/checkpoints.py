"""Keeping corrupted weights out of state dicts, deep copies and pickles.

Torch's own methods are wrapped for as long as a block is open. A hook on a module would itself stay
in every copy and pickle of the model.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from stuckat.injector.replay.corruption import is_plain, memory_of
from stuckat.intercept.torch_internals import replaced, shard_of

Method = Callable[..., Any]

_within_state_dict = ContextVar("within_state_dict", default=False)


def _addresses(tensor: Tensor) -> range:
    """Give the bytes of memory that this rank's part of a tensor spans."""
    values = shard_of(tensor).data
    if not is_plain(values) or not values.numel():
        return range(0)
    return range(values.data_ptr(), values.data_ptr() + memory_of(values).nbytes)


def _copy_shared_entries(state: dict[str, Any], weights: Sequence[Tensor]) -> None:
    """Replace each entry that shares memory with one of the weights by a copy.

    Tied weights share one copy, since that is how `save_pretrained` knows them. A parameter itself,
    which `keep_vars` asks for, is left in place.
    """
    at_risk = set(map(_addresses, weights))
    copies: dict[object, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            own = _addresses(value)
            if any(own.start < other.stop and other.start < own.stop for other in at_risk):
                if (view := (own, value.shape, value.stride())) not in copies:
                    copies[view] = value.clone()
                state[name] = copies[view]


@contextmanager
def healthy_checkpoints(
    at_risk: Callable[[], Sequence[Tensor]],
    briefly_healthy: Callable[[Tensor | None], AbstractContextManager[None]],
) -> Iterator[None]:
    """Within the block, whatever is saved or copied of a model has its healthy weights.

    Args:
        at_risk: Gives the weights that are corrupt, or may become so.
        briefly_healthy: Opens a block in which one weight is healthy, or with None, all are.
    """

    def wrap_state_dict(state_dict: Method) -> Method:
        @functools.wraps(state_dict)
        def healthy_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if _within_state_dict.get():  # A module calls this for each of its children.
                return state_dict(module, *args, **kwargs)
            token = _within_state_dict.set(True)
            try:
                with briefly_healthy(None):
                    state = state_dict(module, *args, **kwargs)
                    _copy_shared_entries(state, at_risk())
                    return state
            finally:
                _within_state_dict.reset(token)

        return healthy_state_dict

    def wrap_deepcopy(deepcopy: Method) -> Method:
        def healthy_deepcopy(weight: Tensor, memo: dict[int, Any]) -> Any:
            with briefly_healthy(weight):
                return deepcopy(weight, memo)

        return healthy_deepcopy

    def wrap_reduce(reduce: Method) -> Method:
        def healthy_reduce(weight: Tensor, protocol: int) -> Any:
            rebuild, (values, *others) = reduce(weight, protocol)
            if any(weight is other for other in at_risk()):
                with briefly_healthy(weight):  # `torch.save` reads the values only at its end.
                    values = values.clone()
            return rebuild, (values, *others)

        return healthy_reduce

    with (
        replaced(nn.Module, "state_dict", wrap_state_dict),
        replaced(nn.Parameter, "__deepcopy__", wrap_deepcopy),
        replaced(nn.Parameter, "__reduce_ex__", wrap_reduce),
    ):
        yield
