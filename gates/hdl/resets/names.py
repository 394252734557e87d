"""What a port's name says about whether it is a reset, and about its active level."""

import re
from typing import NamedTuple

_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+")
_RST = r"(?<!fi)(?<!bu)(?<!wo)(?<!thi)rst"
_RESET = re.compile(
    rf"(?P<before>[a-z]*?)(?:reset|{_RST}|(?<![a-mo-z])por)(?P<after>[nbl]?)(?:i|in)?"
)
# As in `rstacc`, but not in `bursts`, or in a read channel's `rstart` and `rstrb`.
_WITHIN_A_WORD = re.compile(rf"reset|{_RST}(?!art|at|all|ep|op|r[bo])|^res[nb]?$")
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
_CLEARING = re.compile(r"[ans]?(?:clr|clear|init|flush|restart)[nb]?|rn")
_ENABLING = re.compile(r"[a-z]?(?:en|ena|enable|valid|vld|ready|rdy)|ce|we|mask|sel|stall")


class Name(NamedTuple):
    is_reset: bool  # as `rst_ni` and `accRst` are, and `burst` and `reset_done` are not
    is_plain: bool = False  # it says no more than that: `aresetn` or `sys_rst`, but not `acc_rst`
    level: int | None = None  # the active level, if the name marks one
    mentions_reset: bool = False  # as `soft_reset_req`, `rstacc` and `res_n` do
    may_clear: bool = False  # as `clr` or `flush` may
    is_enable: bool = False


def read_name(name: str) -> Name:
    words = [word.lower() for word in _BOUNDARY.split(name) if word]
    matches = [(at, found) for at, word in enumerate(words) if (found := _RESET.fullmatch(word))]
    # `reset_done` is about a reset, but `rst_data_n` is the reset of the data.
    is_about = bool(matches) and words[-1] not in _LOW
    if not matches or (is_about and any(map(_ABOUT.fullmatch, words[matches[-1][0] + 1 :]))):
        return Name(
            is_reset=False,
            mentions_reset=bool(matches) or any(map(_WITHIN_A_WORD.search, words)),
            may_clear=any(map(_CLEARING.fullmatch, words)),
            is_enable=not matches and any(map(_ENABLING.fullmatch, words)),
        )
    at, found = matches[-1]
    before, after = words[:at], words[at + 1 :]
    starts_low = found["before"] in ("n", "na", "nh", "np", "ns", "nsys", "npo") or "n" in before
    is_low = starts_low or found["after"] or _LOW.intersection(after)
    is_plain = _PLAIN_START.fullmatch(found["before"]) and {*before, *after} <= _PLAIN | _LOW
    if words[at] == "preset" and not is_low:  # It usually loads a value; APB's reset is `presetn`.
        is_plain = False
    level = 0 if is_low else 1 if _HIGH.intersection(after) else None
    return Name(is_reset=True, is_plain=bool(is_plain), level=level)
