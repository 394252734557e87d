"""What a port's name says about whether it is a reset, and about its active level."""

import re
from typing import NamedTuple

_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+")
_RESET = re.compile(
    r"(?P<before>[a-z]*?)(?:reset|(?<!fi)(?<!bu)(?<!wo)(?<!thi)rst|(?<![a-mo-z])por)"
    r"(?P<after>[nbl]?)(?:i|in)?"
)
_LOW = {"n", "ni", "nin", "b", "l", "neg", "low", "bar"}
_HIGH = {"h", "high", "pos"}
# Words, and letters joined to the front, that leave a name as the design's one main reset.
_PLAIN = {"i", "in", "io", "sys", "core", "hw", "por", "sync", "async", "s", "m", "axi", "axis"}
_PLAIN_START = re.compile(r"n?[ahps]?")
# After the word for a reset, these name something that has to do with one.
_ABOUT = re.compile(
    r"val(ue)?|vec(tor)?|addr(ess)?|pc|data|state|status|cause|mask|sel|count|cnt"
    r"|en(able)?|req(uest)?|ack|done|busy"
)
_CLEARING = re.compile(r"[ans]?(?:clr|clear|init|flush|restart|res)[nb]?|rn")
_ENABLING = re.compile(r"[a-z]?(?:en|ena|enable|valid|vld|ready|rdy)|ce|we|mask|sel|stall")


class Name(NamedTuple):
    is_reset: bool  # as `rst_ni` and `accRst` are, and `burst` and `reset_done` are not
    is_plain: bool = False  # it says no more than that: `aresetn` or `sys_rst`, but not `acc_rst`
    level: int | None = None  # the active level, if the name marks one
    may_clear: bool = False  # as `clr` or `soft_reset_req` may
    is_enable: bool = False


def read_name(name: str) -> Name:
    words = [word.lower() for word in _BOUNDARY.split(name) if word]
    matches = [(at, found) for at, word in enumerate(words) if (found := _RESET.fullmatch(word))]
    if not matches or any(map(_ABOUT.fullmatch, words[matches[-1][0] + 1 :])):
        return Name(
            is_reset=False,
            may_clear=bool(matches) or any(map(_CLEARING.fullmatch, words)),
            is_enable=not matches and any(map(_ENABLING.fullmatch, words)),
        )
    at, found = matches[-1]
    before, after = words[:at], words[at + 1 :]
    starts_low = found["before"] in ("n", "na", "nh", "np", "ns", "nsys", "npo") or "n" in before
    is_low = starts_low or found["after"] or _LOW.intersection(after)
    is_plain = _PLAIN_START.fullmatch(found["before"]) and {*before, *after} <= _PLAIN | _LOW
    level = 0 if is_low else 1 if _HIGH.intersection(after) else None
    return Name(is_reset=True, is_plain=bool(is_plain), level=level)
