"""From a request for completions to prompts, and from their replies to OpenAI's choices."""

import codecs
from typing import Any

import scanfold as sf
from scanfold.server.chat import LEAST_LOGPROB, answer_rule
from scanfold.server.guard import Refusal
from scanfold.server.protocol import Completion
from scanfold.server.service import Run


class Offsets:
    """Where in a choice's text each token begins. One that gives no text, such as an added BOS, takes no room."""

    def __init__(self) -> None:
        self._decoder, self._at = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def next(self, data: bytes, shown: bool) -> int:
        start = self._at
        self._at += len(self._decoder.decode(data)) if shown else 0
        return start


class TextChoices:
    whole, chunk, prefix = "text_completion", "text_completion", "cmpl"

    def __init__(self, run: Run, body: Completion) -> None:
        self._body, self._tokenizer = body, run.service.tokenizer
        given: Any = body.prompt
        self._prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        self._ids = [
            self._tokenizer.encode(p, body.add_special_tokens) if isinstance(p, str) else p for p in self._prompts
        ]
        if not all(self._ids):
            raise Refusal(400, "A prompt is empty. Give at least one token.", "prompt")
        self._offsets: dict[int, Offsets] = {}
        rule, scores_prompt = answer_rule(body.response_format), body.echo and body.logprobs is not None
        options = {"top_logprobs": body.logprobs or 0, "grammar": rule and sf.Grammar(f"start: {rule}")}
        run.submit(body, self._ids, "prompt", prompt_logprobs=scores_prompt, **options)

    def first_chunks(self) -> list[dict[str, Any]]:
        return []

    def choice(self, index: int, new: sf.Result) -> dict[str, Any]:
        """For a part of a streamed reply, or for the whole of another."""
        echoes, text = self._body.echo and index not in self._offsets, ""
        prompt, ids = self._prompts[index // self._body.n], self._ids[index // self._body.n] * echoes
        if echoes:
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(ids, skip_special_tokens=False)
        offsets = self._offsets.setdefault(index, Offsets())
        logprobs = None if self._body.logprobs is None else self._logprobs(ids, text, new, offsets)
        return {"index": index, "text": text + new.text, "logprobs": logprobs, "finish_reason": new.finish_reason}

    def _logprobs(self, ids: list[int], echo: str, new: sf.Result, offsets: Offsets) -> dict[str, Any]:
        tokens = ids + new.tokens
        values: list[Any] = [max(x, LEAST_LOGPROB) for x in new.prompt_logprobs[: len(ids)] + new.logprobs]
        others = new.prompt_top_logprobs[: len(ids)] + new.top_logprobs or [[]] * len(tokens)
        tops: list[Any] = [
            {self._name(other): max(x, LEAST_LOGPROB) for other, x in [(token, value), *reversed(top)]}
            for token, value, top in zip(tokens, values, others, strict=True)
        ]
        if ids:  # nothing predicts the first token
            values[0] = tops[0] = None
        starts = []
        for place, token in enumerate(tokens):
            shown = bool(self._tokenizer.decode([token])) or (place < len(ids) and self._name(token) in echo)
            starts.append(offsets.next(self._tokenizer.token_bytes(token), shown))
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": starts,
        }

    def _name(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
