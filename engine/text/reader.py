"""Taking a reply apart, as it arrives, into thinking, content and tool calls. How it is cut up makes no difference."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Generator, Sequence

from scanfold.engine.text import calls
from scanfold.engine.text.calls import Call, Schemas
from scanfold.engine.text.dialects import HARMONY, Dialect
from scanfold.engine.text.marks import any_of, split_unsure

# The parsers are written as if they had the whole text. Each `yield` waits for more of it.
Waiting = Generator[None, None, str]
NOT_A_CALL = ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError


@dataclasses.dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = dataclasses.field(default_factory=list)


class Reader:
    """Whatever is not a call of one of the tools is given out as content, so nothing is lost.

    Args:
        schemas: the tools that may be called. With none, marks of calls are only text.
        thinking: whether the prompt has begun the thinking.
        forced: the answer is one call, as plain JSON.
        most_calls: later ones are dropped.
    """

    def __init__(
        self, dialect: Dialect, schemas: Schemas, thinking: bool = False, forced: bool = False, most_calls: int = 1024
    ) -> None:
        self._dialect, self._schemas, self._forced, self._most_calls = dialect, schemas, forced, most_calls
        self._text, self._space, self._ended, self._new = "", "", False, Parts()
        self.calls = 0
        self._parser = self._harmony() if dialect is HARMONY else self._tagged(thinking)

    def push(self, text: str, last: bool = False) -> Parts:
        """What this text makes certain."""
        self._text, self._ended, self._new = self._text + text, last, Parts()
        next(self._parser, None)
        return self._new

    def _until(self, marks: Sequence[str], take: Callable[[str], object]) -> Waiting:
        """Hand over the text before the first of the marks. Returns that mark, or "" at the end."""
        pattern = any_of(marks)
        while not (found := pattern.search(text := self._text)) and not self._ended:
            certain, self._text = split_unsure(text, marks)
            take(certain)
            yield
        take(text[: found.start()] if found else text)
        self._text = text[found.end() :] if found else ""
        return found[0] if found else ""

    def _begins(self, mark: str) -> Waiting:
        """Take the mark if it comes next, after any white space."""
        while mark.startswith(rest := self._text.lstrip()) and rest != mark and not self._ended:
            yield
        self._text = rest.removeprefix(mark) if rest.startswith(mark) else self._text
        return mark if rest.startswith(mark) else ""

    def _skip_newlines(self) -> Waiting:
        while not self._text.lstrip("\n") and not self._ended:
            yield
        self._text = self._text.lstrip("\n")
        return ""

    def _writer(self, field: str) -> Callable[[str], None]:
        """White space waits for what follows it, because before a mark it belongs to the mark."""

        def write(text: str) -> None:
            words = (text := self._space + text).rstrip()
            self._space = text[len(words) :]
            setattr(self._new, field, getattr(self._new, field) + words)

        return write

    def _add_calls(self, parse: Callable[[], list[Call]], text: str) -> None:
        try:
            found = parse()
        except NOT_A_CALL:
            found = []
        if not found or not all(call.name in self._schemas for call in found):
            return self._writer("content")(text)
        self._new.calls += found[: max(self._most_calls - self.calls, 0)]
        self.calls, self._space = self.calls + len(found), ""

    def _forced_call(self) -> Waiting:
        body = list[str]()
        yield from self._until([], body.append)
        self._add_calls(lambda: calls.hermes("".join(body), {}), "".join(body))
        return ""

    def _tagged(self, thinking: bool) -> Waiting:
        dialect = self._dialect
        if thinking or (yield from self._begins(dialect.thinking[0])):
            yield from self._skip_newlines()
            yield from self._until(dialect.thinking[1:], self._writer("reasoning"))
            self._space = yield from self._skip_newlines()
        if self._forced:
            return (yield from self._forced_call())
        while opening := (yield from self._until([dialect.opening] * bool(self._schemas), self._writer("content"))):
            yield from self._call(opening)
        self._new.content += "" if self.calls else self._space
        return ""

    def _call(self, opening: str) -> Waiting:
        body = list[str]()
        closing = yield from self._until([self._dialect.closing], body.append)
        self._add_calls(lambda: self._dialect.parse("".join(body), self._schemas), opening + "".join(body) + closing)
        return closing

    def _harmony(self) -> Waiting:
        while (yield from self._message()):
            self._space = ""
        return ""

    def _message(self) -> Waiting:
        """One of harmony's: a header that names a channel and perhaps a recipient, and a body."""
        ends, pieces = ("<|end|>", "<|call|>", "<|return|>"), list[str]()
        opened, header = (yield from self._until(["<|message|>"], pieces.append)), "".join(pieces)
        if not opened:
            self._new.content += "" if "<|" in header else header
            return ""
        if recipient := re.search(r"to=(?:functions\.)?([^\s<]+)", header):
            body = list[str]()
            end = yield from self._until(ends, body.append)
            self._add_calls(lambda: [Call.of(recipient[1], "".join(body))], "".join(body))
            return end
        if "<|channel|>analysis" in header:
            return (yield from self._until(ends, self._writer("reasoning")))
        return (yield from self._forced_call() if self._forced else self._until(ends, self._writer("content")))
