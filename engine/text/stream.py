"""A reply's text, as its tokens arrive."""

from collections.abc import Collection, Sequence

import tokenizers


class TextStream:
    """Gives out whole characters only, and nothing that may turn out to begin a stop string."""

    def __init__(
        self,
        tokenizer: tokenizers.CompiledTokenizer,
        eos_ids: Collection[int],
        stop_strings: Sequence[str],
        context: Sequence[int],
        hidden: Collection[int],
    ) -> None:
        self._stops = (stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings)
        if not all(isinstance(stop, str) and stop for stop in self._stops):
            raise ValueError("A stop string is empty or is not text. Remove it.")
        self._tokenizer, self._eos_ids, self._hidden = tokenizer, eos_ids, hidden
        self._ids = [int(token) for token in context[-8:] if int(token) not in hidden]
        self._decoder = tokenizer.decode_stream(self._ids, skip_special_tokens=False)
        self._decoded = len(tokenizer.decode(self._ids, False))  # characters of `_ids` that are accounted for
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
        self._ids.append(int(token))
        return self._release(self._decoder.step(int(token)) or "")

    def finish(self) -> str:
        """The text still held back when the reply ends. Half a character becomes U+FFFD, as in `decode`."""
        if self.stopped:
            return ""
        text = self._release(self._tokenizer.decode(self._ids, False)[self._decoded :]) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        self._decoded += len(new)
        text = self._held + new
        # The stop string that is complete first wins, so the result does not depend on how tokens cut the text.
        if found := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        beginnings = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
        final = next(beginnings, len(text))
        self._held = text[final:]
        return text[:final]
