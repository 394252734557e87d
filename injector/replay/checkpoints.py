"""Keeps corrupted weights out of state dicts, deep copies and pickles of a model.

`inject` with `target="weights"` corrupts weights in memory. While any such block is open,
`stored_weights.py` uses `healthy_checkpoints`, which wraps three of torch's own methods. A hook on
the model would not work, because the hook itself would stay in every copy and pickle.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from stuckat.injector.replay.corruption import is_dense_float, memory_of
from stuckat.intercept.torch_internals import shard_of, wrap_attribute

Method = Callable[..., Any]

_within_state_dict = ContextVar("within_state_dict", default=False)


def _addresses(tensor: Tensor) -> range:
    """Return the range of byte addresses that this rank's part of a tensor spans."""
    values = shard_of(tensor).data
    if not is_dense_float(values) or not values.numel():
        return range(0)
    return range(values.data_ptr(), values.data_ptr() + memory_of(values).nbytes)


def _copy_shared_entries(state: dict[str, Any], weights: Sequence[Tensor]) -> None:
    """In a state dict, replace each entry that shares memory with one of `weights` by a copy.

    Tied weights get one shared copy, because `save_pretrained` recognises them by their memory. An
    entry that is the parameter itself, as `keep_vars=True` asks for, is left in place.
    """
    at_risk = set(map(_addresses, weights))
    copies: dict[object, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            span = _addresses(value)
            if any(span.start < other.stop and other.start < span.stop for other in at_risk):
                view = span, value.shape, value.stride()
                if view not in copies:
                    copies[view] = value.clone()
                state[name] = copies[view]


@contextmanager
def healthy_checkpoints(
    at_risk: Callable[[], Sequence[Tensor]],
    briefly_healthy: Callable[[Tensor | None], AbstractContextManager[None]],
) -> Iterator[None]:
    """Within the block, whatever is saved or copied of a model has its healthy weights.

    Args:
        at_risk: Returns the weights that are corrupt, or may become so.
        briefly_healthy: Returns a context manager within which the given weight has its healthy
            values. Given None, it does that for all weights.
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
                # `torch.save` reads the values only after this has returned, so it needs a copy.
                with briefly_healthy(weight):
                    values = values.clone()
            return rebuild, (values, *others)

        return healthy_reduce

    with (
        wrap_attribute(nn.Module, "state_dict", wrap_state_dict),
        wrap_attribute(nn.Parameter, "__deepcopy__", wrap_deepcopy),
        wrap_attribute(nn.Parameter, "__reduce_ex__", wrap_reduce),
    ):
        yield
