"""Read a language model's reply: whether it finished, and which option it chose.

`chat.py` hands each reply's JSON to `parse_reply`, which drops the reasoning that some models write
before their answer. `client.py` then finds the answer to a multiple-choice question with
`chosen_option`.
"""

import re
import string
from typing import Any, NamedTuple

# The outcomes of a request. A search's log stores these words.
ANSWERED = "answered"
BAD_REPLY = "bad_reply"  # The model finished, but gave nothing that we can use.
CUT_OFF = "cut_off"  # The reply ended before the model had finished.
TIMEOUT = "timeout"
RATE_LIMIT = "rate_limit"
REFUSED = "refused"  # The server sent an error, or something that is not a chat completion.
UNREACHABLE = "unreachable"
NOT_ASKED = "not_asked"  # Nothing was sent, because the server has kept failing.
FINISHED = (ANSWERED, BAD_REPLY)  # The model said all that it meant to say.
REPLIED = (*FINISHED, CUT_OFF)  # The server and the model are working.

# The values of `finish_reason` with which servers say that the model ended its own turn.
_NORMAL_ENDINGS = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls")
_THOUGHT_START = re.compile(r"<(?:think|thinking|thought)>|\[THINK\]|<\|channel\|>analysis")
_THOUGHT_END = re.compile(
    r"</(?:think|thinking|thought)>|\[/THINK\]|<\|channel\|>final<\|message\|>"
)
# The words that introduce an answer, such as "the answer is" or "\boxed".
_ANSWER = r"(?:\b(?i:answer) (?i:is)|\b(?i:answer)\W*:|\\boxed(?:\{\\text\w*)?|<answer>)"
# An option's letter: a capital that does not begin "I would", "I think" or "I'd", or a small letter
# at the end of a line.
_LETTER = r"\W*(?i:option )?([A-Z]\b(?!['\u2019]| would| think)|[a-z](?=\W*$))"
# The ways of naming an option, from the most explicit to the least: "The answer is B", a line with
# only "B", "The best choice is B", a line that opens with "B)", and a "B" anywhere.
_STATED_ANSWER = re.compile(_ANSWER + _LETTER, re.M)
_BARE_LINE = re.compile(r"^\W*(?i:option )?([A-Za-z])\W*$", re.M)
_STATED_CHOICE = re.compile(rf"\b(?i:choice|option) (?i:is){_LETTER}", re.M)
_LISTED = re.compile(r"^\W*(?i:option )?([A-Za-z])(?:[).:*\]]| - |\s*$)", re.M)
# An "A" or an "I" before a word is taken for an English word, unless that next word is "is".
_MENTIONED = re.compile(r"(?<![\w'\u2019-])([B-HJ-Z]|[AI](?! (?!is\b)\w))(?![\w'\u2019-])")
# A mere mention does not count in a text with one of these words, as in "It cannot be A".
_DENIAL = re.compile(r"\b(?:no|not|cannot|never|neither|wrong|incorrect)\b|n\Wt\b", re.I)


class Reply(NamedTuple):
    """The result of one request to a language model."""

    outcome: str  # One of the constants above, such as `ANSWERED`.
    text: str = ""  # What the model said after thinking. It is empty unless the model answered.
    problem: str = ""  # What went wrong, in words for the user.


def parse_reply(completion: Any, max_tokens: int | None) -> Reply:
    """Read a chat completion, and keep only what the model said after thinking.

    Thinking may come in a field of its own, or between tags such as `<think>`. Some chat templates
    open that tag in the prompt, so that the reply only closes it. If such a reply is cut off it has
    no tag at all, and only the server's `finish_reason` or count of tokens shows that it is not an
    answer.

    Args:
        completion: The reply's parsed JSON. If it is not a chat completion, an error such as
            `KeyError` or `TypeError` is raised.
        max_tokens: The limit on tokens that the request set, if any.
    """
    choice = completion["choices"][0]
    message, ending = choice["message"], str(choice.get("finish_reason") or "stop").lower()
    # A reply of exactly `max_tokens` was cut off there. A longer one is from a server that ignores
    # the limit, and may be complete.
    tokens_used = (completion.get("usage") or {}).get("completion_tokens")
    if ending == "length" or (max_tokens is not None and tokens_used == max_tokens):
        problem = "a reply ran out of tokens; raise --llm-max-tokens, or the server's own limit"
        return Reply(CUT_OFF, problem=problem)
    if ending not in _NORMAL_ENDINGS:
        return Reply(CUT_OFF, problem=f"the server ended a reply, for the reason {ending}")
    content = message.get("content")
    if content is None and (message.get("refusal") or message.get("tool_calls")):
        return Reply(BAD_REPLY)
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text") or None
    *thoughts, text = _THOUGHT_END.split(content or "")
    has_thought = thoughts or message.get("reasoning") or message.get("reasoning_content")
    if content is None or _THOUGHT_START.search(text) or (has_thought and not text.strip()):
        return Reply(CUT_OFF, problem="a reply ended before its answer began")
    return Reply(ANSWERED, text.strip())


def chosen_option(text: str, count: int) -> int | None:
    """Find which of `count` options a reply's text chooses, and give its index.

    The most explicit way of naming an option wins. Among several statements of the answer, the last
    counts. The result is None if the text names no option, several, or one that was not offered.
    """
    letters = (
        _STATED_ANSWER.findall(text)[-1:]
        or _BARE_LINE.findall(text)
        or _STATED_CHOICE.findall(text)[-1:]
        or _LISTED.findall(text)
        or ([] if _DENIAL.search(text) else _MENTIONED.findall(text))
    )
    indices = {string.ascii_uppercase.index(letter.upper()) for letter in letters}
    return indices.pop() if len(indices) == 1 and max(indices) < count else None
