"""Asking a language model at an OpenAI-compatible endpoint. A failure is counted, never raised."""

import string
from collections import Counter
from collections.abc import Sequence

from stuckat.core.extras import require_extra
from stuckat.dse.llm.replies import ANSWERED, BAD_REPLY, NOT_ASKED, REPLIED, Reply, letter_in

_PATIENCE = 5  # failures to reply in a row, after which it is asked only once in so many times
_RETRIES = 1  # of a question that the rules can answer instead
_INSISTENT_RETRIES = 5  # of a question that must be asked


class Endpoint:
    """A language model, with a count of how asking it has gone."""

    def __init__(self, url: str, model: str, timeout_s: float, max_tokens: int) -> None:
        require_extra("dse", "openai")
        from stuckat.dse.llm.chat import Chat  # The client takes a second to import.

        self._chat = Chat(url, model, timeout_s, max_tokens)
        self._failures = 0
        self._last_problems: dict[str, str] = {}
        self.counts = Counter[str]()

    def ask(self, prompt: str, *, insist: bool = False) -> Reply:
        """The caller adds the outcome to `counts`, once it knows whether the reply is of use."""
        if not insist and self._failures >= _PATIENCE and (self._failures + 1) % _PATIENCE:
            reply = Reply(NOT_ASKED)
        else:
            reply = self._chat.ask(prompt, _INSISTENT_RETRIES if insist else _RETRIES)
        self._failures = 0 if reply.how in REPLIED else self._failures + 1
        if reply.problem:
            self._last_problems[reply.how] = reply.problem
        return reply

    def choose(
        self, question: str, options: Sequence[str], *, insist: bool = False
    ) -> tuple[int | None, str]:
        """Give the index of the option that the model chose, if any, and how asking went."""
        lines = [
            f"{letter}) {option}"
            for letter, option in zip(string.ascii_uppercase, options, strict=False)
        ]
        reply = self.ask("\n".join([question, *lines, "Answer with one letter."]), insist=insist)
        at = letter_in(reply.text, len(options))
        how = BAD_REPLY if reply.how == ANSWERED and at is None else reply.how
        self.counts[how] += 1
        return at, how

    def summary(self) -> str:
        """Count each outcome, and give the last problem of each kind."""
        parts = []
        for how, count in self.counts.most_common():
            part = f"{count:,} {how.replace('_', ' ')}"
            problem = self._last_problems.get(how)
            parts.append(f"{part} (last: {problem})" if problem else part)
        return f"the LLM: {', '.join(parts) or 'never asked'}"
