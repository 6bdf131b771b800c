"""A reply's text, as its tokens arrive."""

from collections.abc import Collection, Sequence

from scanfold.engine.text.core import Core
from scanfold.engine.text.marks import split_unsure

BROKEN = "\ufffd"


class TextStream:
    """Gives out whole characters only, and nothing that may turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: Core,
        eos_ids: Collection[int],
        stop_strings: Sequence[str],
        context: Sequence[int],
        hidden: Collection[int],
    ) -> None:
        self._stops = (stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings)
        if not all(isinstance(stop, str) and stop for stop in self._stops):
            raise ValueError("A stop string is empty or is not text. Remove it.")
        self._tokenizer, self._eos_ids, self._hidden = tokenizer, eos_ids, hidden
        # What came before may decide a first space. Half a character there would spoil the bytes after it.
        recent = [int(token) for token in context[-8:] if int(token) not in hidden]
        self._before = next(recent[i:] for i in range(9) if BROKEN not in tokenizer.decode(recent[i:], False))
        self._pending: list[int] = []  # ids that have given no text yet
        self._held = ""
        self.stopped = False  # by an EOS id or a stop string

    def push(self, token: int) -> str:
        """The text that this token makes final, which is often none."""
        if self.stopped:
            return ""
        if int(token) in self._eos_ids:
            text, self.stopped = self.finish(), True
            return text
        if int(token) in self._hidden:
            return ""
        self._pending.append(int(token))
        if not (text := self._pending_text()) or text.endswith(BROKEN):
            return ""
        self._before, self._pending = self._pending, []
        return self._release(text)

    def _pending_text(self) -> str:
        """A stray byte can change what came before it, for which the library's own stream raises an error."""
        before, both = (self._tokenizer.decode(ids, False) for ids in (self._before, self._before + self._pending))
        return both.removeprefix(before) if both.startswith(before) else self._tokenizer.decode(self._pending, False)

    def finish(self) -> str:
        """The text still held back when the reply ends. Half a character becomes U+FFFD, as in `decode`."""
        if self.stopped:
            return ""
        text = self._release(self._pending_text()) + self._held
        self._held, self._pending = "", []
        return text

    def _release(self, new: str) -> str:
        text = self._held + new
        # The stop string that is complete first wins, so the result does not depend on how tokens cut the text.
        if found := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        certain, self._held = split_unsure(text, self._stops)
        return certain
