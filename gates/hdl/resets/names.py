"""What a port's name says about whether it is a reset, and about its active level.

A name is only a hint. `detection.py` weighs it against what the port does to the flip-flops.
"""

import re
from typing import NamedTuple

# A name splits into words at underscores, digits and the humps of camelCase.
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+")
# Matches `rst`, except in "first", "burst", "worst" and "thirst".
_RST = r"(?<!fi)(?<!bu)(?<!wo)(?<!thi)rst"
# Matches a whole word that means a reset (`por` is a power-on reset). The letters joined to its
# front and back may mark it as active low, as in `nrst` and `aresetn`.
_RESET_WORD = re.compile(
    rf"(?P<before>[a-z]*?)(?:reset|{_RST}|(?<![a-mo-z])por)(?P<after>[nbl]?)(?:i|in)?"
)
# Finds a reset within a longer word such as `rstacc`, but not in `bursts`, or in a read channel's
# `rstart` and `rstrb`.
_RESET_WITHIN_A_WORD = re.compile(rf"reset|{_RST}(?!art|at|all|ep|op|r[bo])|^res[nb]?$")
_ACTIVE_LOW_WORDS = {"n", "ni", "nin", "b", "l", "neg", "low", "bar"}
_ACTIVE_HIGH_WORDS = {"h", "high", "pos"}
# A name still suggests the design's main reset if its other words are all in `_PLAIN_WORDS`, and if
# any letters joined to the front of the word for a reset match `_PLAIN_PREFIX`, as in `aresetn`.
_PLAIN_WORDS = {
    "i",
    "in",
    "io",
    "sys",
    "core",
    "hw",
    "por",
    "sync",
    "async",
    "s",
    "m",
    "axi",
    "axis",
}
_PLAIN_PREFIX = re.compile(r"n?[ahps]?")
# When one of these follows the word for a reset, as in `reset_vector`, the port has to do with a
# reset but is not one.
_ABOUT_A_RESET = re.compile(
    r"val(ue)?|vec(tor)?|addr(ess)?|pc|data|state|status|cause|mask|sel|count|cnt"
    r"|en(able)?|req(uest)?|ack|done|busy"
)
_CLEAR_WORD = re.compile(r"[ans]?(?:clr|clear|init|flush|restart)[nb]?|rn")
_ENABLE_WORD = re.compile(r"[a-z]?(?:en|ena|enable|valid|vld|ready|rdy)|ce|we|mask|sel|stall")


class NameHints(NamedTuple):
    """What a port's name suggests.

    Attributes:
        is_reset: It names a reset, as `rst_ni` and `accRst` do. `burst` and `reset_done` do not.
        is_main_reset: It names the design's main reset, as `aresetn` and `sys_rst` do, and not that
            of one part, as `acc_rst` does.
        level: The active level, if the name marks one.
        mentions_reset: It does not name a reset but contains a word for one, as `soft_reset_req`,
            `rstacc` and `res_n` do.
        may_clear: It names something that may clear state, such as `clr` or `flush`.
        is_enable: It names an enable or a mask, such as `en`, `valid` or `we`.
    """

    is_reset: bool
    is_main_reset: bool = False
    level: int | None = None
    mentions_reset: bool = False
    may_clear: bool = False
    is_enable: bool = False


def _is_only_about_a_reset(later_words: list[str]) -> bool:
    """Whether the words after the word for a reset show that the port is something else.

    `reset_done` is no reset. But `rst_data_n` ends in an active-low mark, so it is the reset of
    the data.
    """
    if later_words and later_words[-1] in _ACTIVE_LOW_WORDS:
        return False
    return any(map(_ABOUT_A_RESET.fullmatch, later_words))


def read_name(name: str) -> NameHints:
    """Split a port's name into words, and return what they suggest."""
    words = [word.lower() for word in _WORD_BOUNDARY.split(name) if word]
    matches = [
        (index, match) for index, word in enumerate(words) if (match := _RESET_WORD.fullmatch(word))
    ]
    if not matches or _is_only_about_a_reset(words[matches[-1][0] + 1 :]):
        return NameHints(
            is_reset=False,
            mentions_reset=bool(matches) or any(map(_RESET_WITHIN_A_WORD.search, words)),
            may_clear=any(map(_CLEAR_WORD.fullmatch, words)),
            is_enable=not matches and any(map(_ENABLE_WORD.fullmatch, words)),
        )
    reset_index, reset_word = matches[-1]
    earlier_words, later_words = words[:reset_index], words[reset_index + 1 :]
    starts_low = (
        reset_word["before"] in ("n", "na", "nh", "np", "ns", "nsys", "npo") or "n" in earlier_words
    )
    is_low = starts_low or reset_word["after"] or _ACTIVE_LOW_WORDS.intersection(later_words)
    is_main_reset = (
        _PLAIN_PREFIX.fullmatch(reset_word["before"])
        and {*earlier_words, *later_words} <= _PLAIN_WORDS | _ACTIVE_LOW_WORDS
    )
    # A port called `preset` usually loads a value. The APB bus's reset is `presetn`.
    if words[reset_index] == "preset" and not is_low:
        is_main_reset = False
    level = 0 if is_low else 1 if _ACTIVE_HIGH_WORDS.intersection(later_words) else None
    return NameHints(is_reset=True, is_main_reset=bool(is_main_reset), level=level)
